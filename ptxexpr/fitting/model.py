"""Substitutes a fit's results into its formulas, so that they predict with the reported loss."""

from typing import Any

import numpy as np

from ptxexpr.calls.formulas import Formulas
from ptxexpr.data.params import on_host
from ptxexpr.fitting.results import Fits
from ptxexpr.frontend.source import Source
from ptxexpr.ir.program import LITERAL, NUMBER, Floats

# Linear scaling is written as f*slope + intercept unless its rounding error exceeds all of these:
_RESIDUAL_FRACTION = 1e-5  # this fraction of the residuals' root mean square
_TARGET_ULPS = 4  # this many epsilons of the targets' root mean square
_TARGET_FRACTION = 1e-13  # this fraction of the targets' root mean square
# If the targets exceed this fraction of the dtype's largest number, f*slope alone could overflow.
_OVERFLOW_FRACTION = 1e-3


def model(formulas: Formulas, fits: Fits, columns: tuple[str, ...]) -> Formulas:
    """Substitute the fitted and held parameters and any linear scaling, and record names' roles.

    If the fit bound a positional name such as x1 to another column than its number says, `columns`
    become the result's `variables`.
    """
    formulas = formulas.current()
    if formulas.forest and fits.slope is None and not fits.names:
        return formulas.holding(fits.parameters)
    source, values = formulas.source, np.atleast_2d(on_host(fits.parameters, "params"))
    source = source.with_inputs(frozenset(source.program.variables).difference(fits.constants))
    if formulas.named is None:
        source = source.with_numbers(values[:, len(fits.names) :])
    fitted = frozenset(formulas.named or ())
    for code in NUMBER, LITERAL:  # for the names that were fitted, and those that were held
        if chosen := [i for i, n in enumerate(fits.names) if (n in fitted) == (code == NUMBER)]:
            names = [fits.names[i] for i in chosen]
            source = source.without_folding(names).with_values(names, values[:, chosen], code)
    source = source.with_constants(fits.constants)
    if fits.slope is not None:
        lines = np.atleast_2d(on_host(fits.lines, "lines"))
        source = _with_linear_scaling(source, lines, fits.dtype)
    declared = formulas.parameters if formulas.named is None else None
    used = frozenset(source.program.variables) - source.numbered
    renamed = (
        source.dialect.column_index(n) not in (None, i) for i, n in enumerate(columns) if n in used
    )
    return Formulas(source, formulas.variables or (columns if any(renamed) else None), declared)


def with_own_parameters(
    free: Formulas, fits: Fits, columns: tuple[str, ...], keys: tuple[Any, ...]
) -> Formulas:
    """Do as `model` does, but leave the parameters of `per_group` as the declared ones.

    Constant number i is given the name ci, with underscores after it if that is taken.
    """
    if free.named is not None:
        kept = [index for index, name in enumerate(fits.names) if name not in keys]
        values = np.atleast_2d(on_host(fits.parameters, "params"))[:, kept]
        fits = fits._replace(names=[fits.names[index] for index in kept], parameters=values)
        shared = model(free, fits, columns)
        return Formulas(shared.source, shared.variables, keys)
    shared = model(free, fits, columns)
    source, suffix = shared.source.without_folding(), ""
    taken = {*source.program.variables, *columns, *(shared.variables or ())}
    while not taken.isdisjoint(names := tuple(f"c{key}{suffix}" for key in keys)):
        suffix += "_"
    leaves = np.flatnonzero(source.program.nodes.codes == NUMBER)
    numbers = np.arange(len(leaves)) - np.searchsorted(of := source.program.owners(leaves), of)
    slots = np.full(max((free.width, *keys)) + 1, -1)
    slots[list(keys)] = np.arange(len(keys))
    is_own = slots[numbers] >= 0
    source, _ = source.with_slots(leaves[is_own], slots[numbers[is_own]], len(keys), names)
    return Formulas(source, shared.variables, names)


def _with_linear_scaling(source: Source, lines: Floats, dtype: np.dtype[Any]) -> Source:
    """Append f*slope + intercept, or (f*scale - centre)*slope + offset where the dtype needs it.

    The scale brings the slope into the dtype's range. The centre avoids catastrophic cancellation
    between a large mean of f and the intercept. Both are exact in the dtype, and neither is a
    parameter.
    """
    (loss, slope, intercept, mean, value_at_mean, target_size), info = lines.T, np.finfo(dtype)
    with np.errstate(all="ignore"):
        is_finite = np.isfinite(slope) & np.isfinite(intercept)
        is_extreme = (
            is_finite & (slope != 0) & ~((info.tiny < abs(slope)) & (abs(slope) < info.max))
        )
        # Split an out-of-range slope into one or two powers of 2 and a remainder. Together they
        # span the ratio of the dtype's largest number to its smallest.
        exponent = np.frexp(slope)[1] * is_extreme
        needs_two_factors = abs(exponent) > 2 * (info.maxexp - 3)
        factor = np.ldexp(
            1.0, np.clip(exponent // (2 + needs_two_factors), info.minexp, info.maxexp - 1)
        )
        scale = np.where(needs_two_factors, factor * factor, factor)

        noise = max(_TARGET_ULPS * float(info.eps), _TARGET_FRACTION) * target_size
        tolerance = np.maximum(_RESIDUAL_FRACTION * np.sqrt(loss), noise)
        needs_centring = is_finite & (float(info.eps) * abs(slope * mean) > tolerance)
        needs_centring |= (
            is_finite & (slope != 0) & (target_size > _OVERFLOW_FRACTION * float(info.max))
        )
        centre = (mean * scale).astype(dtype).astype(np.float64)
        offset = np.where(
            needs_centring, value_at_mean + slope * (centre / scale - mean), intercept
        )
    always = np.ones(len(loss), np.bool_)
    steps = (
        ("mul", LITERAL, factor, is_extreme),
        ("mul", LITERAL, factor, needs_two_factors),
        ("sub", LITERAL, centre, needs_centring),
        ("mul", NUMBER, np.where(is_finite, slope / scale, 1), always),
        ("add", NUMBER, np.where(is_finite, offset, 0), always),
    )
    return source.append_operations(steps)
