"""Writes what a fit found into its formulas, so that they predict as well as its loss says."""

import numpy as np

from ptxexpr.calls.formulas import Formulas
from ptxexpr.fitting.multistart import Fits
from ptxexpr.frontend.source import Source
from ptxexpr.ir.program import LITERAL, NUMBER

# A line is written plainly unless its rounding passes this share of the residuals' size, and also
# that of the targets' size by the larger of so many roundings and this share.
_OF_RESIDUALS, _ROUNDINGS, _OF_TARGETS = 1e-5, 4, 1e-13
_HEADROOM = 1e-3  # beyond this share of the dtype's range, f*slope alone could overflow


def model(formulas: Formulas, fits: Fits, columns: tuple[str, ...]) -> Formulas:
    """Write in the parameters, the names held still and any line, and record the names' roles.

    `columns` become its `variables` if the fit took a name such as x1 for another column than that.
    """
    source, (held, values) = formulas.source, fits.held
    source = source.with_inputs(frozenset(source.program.variables).difference(fits.constants))
    if formulas.named is None:
        source = source.with_numbers(fits.values)
    else:
        source = source.unfolded(formulas.named).with_values(formulas.named, fits.values)
    if held:
        source = source.unfolded(held).with_values(held, values, LITERAL)
    source = source.with_constants(fits.constants)
    if len(fits.scores) > 1:
        source = _with_lines(source, fits)
    declared = formulas.parameters if formulas.named is None else None
    used = frozenset(source.program.variables) - source.numbered
    renamed = (source.dialect.place(n) not in (None, i) for i, n in enumerate(columns) if n in used)
    return Formulas(source, formulas.variables or (columns if any(renamed) else None), declared)


def _with_lines(source: Source, fits: Fits) -> Source:
    """Append f*slope + intercept, or (f*scale - centre)*slope + offset where the dtype needs it.

    The scale brings a slope into the dtype's range, and the centre keeps an offset in f from
    cancelling the intercept. Both are exact in the dtype, and neither is a parameter.
    """
    (loss, slope, intercept, mean, level), info = fits.scores, np.finfo(fits.dtype)
    with np.errstate(all="ignore"):
        is_finite = np.isfinite(slope) & np.isfinite(intercept)
        is_extreme = (
            is_finite & (slope != 0) & ~((info.tiny < abs(slope)) & (abs(slope) < info.max))
        )
        # Two such factors and the rest of the slope reach from the dtype's least to its largest.
        exponent = np.frexp(slope)[1] * is_extreme
        is_doubled = abs(exponent) > 2 * (info.maxexp - 3)
        factor = np.ldexp(1.0, np.clip(exponent // (2 + is_doubled), info.minexp, info.maxexp - 1))
        scale = np.where(is_doubled, factor * factor, factor)

        noise = max(_ROUNDINGS * float(info.eps), _OF_TARGETS) * fits.target_size
        harmless = np.maximum(_OF_RESIDUALS * np.sqrt(loss), noise)
        cancels = is_finite & (float(info.eps) * abs(slope * mean) > harmless)
        cancels |= is_finite & (slope != 0) & (fits.target_size > _HEADROOM * float(info.max))
        centre = (mean * scale).astype(fits.dtype).astype(np.float64)
        offset = np.where(cancels, level + slope * (centre / scale - mean), intercept)
    always = np.ones(len(loss), np.bool_)
    steps = (
        ("mul", LITERAL, factor, is_extreme),
        ("mul", LITERAL, factor, is_doubled),
        ("sub", LITERAL, centre, cancels),
        ("mul", NUMBER, np.where(is_finite, slope / scale, 1), always),
        ("add", NUMBER, np.where(is_finite, offset, 0), always),
    )
    return source.with_steps(steps)
