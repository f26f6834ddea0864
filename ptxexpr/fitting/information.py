"""Sums JᵀJ at a fit's end and inverts it, to the accuracy of J itself.

JᵀJ has the square of J's condition number. So where that loses too many digits, further passes sum
it for J·L⁻ᵀ, with L from the passes before (shifted CholeskyQR). The result is a small matrix R
that has the singular values of J with unit columns. The columns' norms are kept apart from it, and
are never squared, as that could overflow.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.backends import transfer
from ptxexpr.calls.derivatives import by_parameters
from ptxexpr.calls.formulas import Formulas
from ptxexpr.calls.problems import OutputMap, lay_out
from ptxexpr.calls.scorer import Scorer
from ptxexpr.fitting import lm_loop
from ptxexpr.ir.program import Floats, Indices, Integers
from ptxexpr.losses.gram import ACTIVE, Gram
from ptxexpr.losses.reductions import UNSCALED
from ptxexpr.losses.statistics import WEIGHT_SUM

Flags = NDArray[np.bool_]

# By the size of a float. A singular value of J, with unit columns, is rounding if it is below this.
NOISE = {4: 4e-6, 8: 1e-13}
# Likewise. One pass in float64 has all the digits of float32, and each further one adds six.
_MAX_PASSES = {4: 1, 8: 3}
_SHIFT = 1e-12  # above the rounding of the sums, so that L is never singular
_WELL_CONDITIONED = 1e-5  # a smallest eigenvalue from which the inverse has ten digits
# A column whose sum of squares is beyond this or its inverse is summed again, divided or multiplied
# by it. That brings any finite column within range.
_RESCALE = 2.0**600
_EXTREME = 1e295  # a norm beyond this or its inverse leaves no room for a preconditioner


class Block(NamedTuple):
    """Describes the weighted mean of JJᵀ, for formulas that have equally many derivatives."""

    formulas: Integers  # (n,)
    columns: Integers  # (n, width): each derivative's column among the parameters
    is_held: Flags  # (n, width): whether it was left out
    norms: Floats  # (n, width): the roots of the diagonal
    inverse: Floats  # (n, width, width), as `invert` gives it, for a diagonal of 1
    rank: Integers  # (n,)


def blocks(
    wanted: Flags, held: Flags, scorer: Scorer, params: object, formulas: Formulas
) -> list[Block]:
    """Find the wanted formulas' matrices, without the `held` parameters: (formulas, k).

    A parameter whose derivative is not finite is held too, as it was in the fit.
    """
    with scorer.backend:
        given = transfer.to_host(scorer.arguments.parameters)
        given = np.broadcast_to(given, (formulas.count, given.shape[1]))
        plan = by_parameters(formulas, scorer, params, strict=False)
        scorer = scorer.under(plan, scorer.arguments.parameters)
        on_local, widths = OutputMap.of(scorer, read_back=True)
        outputs, dtype, found = transfer.to_host(on_local), scorer.batch.format.dtype, []
        weights = transfer.to_host(scorer.statistics(moments=False))[:, WEIGHT_SUM]
        for chosen, width in by_width(scorer, widths * wanted):
            columns = np.argsort(outputs[chosen], axis=1)[:, -width:]
            is_held = np.take_along_axis(held[chosen], columns, 1)
            roots, norms = roots_of(scorer, chosen, given[chosen], is_held)
            norms /= np.sqrt(weights[chosen % len(weights), None])
            found.append(Block(chosen, columns, is_held, norms, *invert(roots, dtype)))
    return found


def invert(roots: Floats, dtype: np.dtype[Any]) -> tuple[Floats, Integers]:
    """Return the inverses and the ranks of RᵀR, given each R of derivatives in that dtype.

    The row and the column of a parameter that is not determined are infinite. Other entries are
    those of the pseudo-inverse, which are the same however the former are chosen. Rounding is
    judged by columns of length 1, before any projection.
    """
    noise, (_, values, vectors) = NOISE[dtype.itemsize], np.linalg.svd(roots)
    is_null = values <= noise
    scaled = vectors / np.where(is_null, np.inf, values)[..., None]
    inverse = scaled.swapaxes(1, 2) @ scaled
    # Rounding gives a determined parameter a part in the null space too, but no more than this.
    is_free = (vectors**2 * is_null[..., None]).sum(1) > noise**2 * inverse.diagonal(0, 1, 2)
    return np.where(either(is_free), np.inf, inverse), (~is_null).sum(1)


def either(flags: Flags) -> Flags:
    """Mark the entries of square matrices whose row or column is marked."""
    return flags[:, None] | flags[..., None]


def by_width(scorer: Scorer, widths: Integers, groups: int = 1) -> Iterator[tuple[Integers, int]]:
    """Yield the formulas that have each number of derivatives, so few at a time as have room."""
    limit = lm_loop.batch_bytes(scorer)
    for width in np.unique(widths[widths > 0]).tolist():
        chosen = np.flatnonzero(widths == width)
        size = 8 * groups * (3 * (width + 1) ** 2 + scorer.arguments.parameters.shape[1])
        for first in range(0, len(chosen), step := max(limit // size, 1)):
            yield chosen[first : first + step], width


def roots_of(
    scorer: Scorer,
    formulas: Integers,
    parameters: Floats,
    is_held: Flags,
    groups: Indices | None = None,
) -> tuple[Floats, Floats]:
    """Return each R and J's norms, both 0 for held columns. Hold those that are not finite too."""

    def sums_of(some: Integers, factors: Floats | None = None) -> Floats:
        problems = formulas[some], parameters[some], None if groups is None else groups[some]
        return _sums(scorer, *problems, len(identity), factors)

    identity, active = np.eye(is_held.shape[1]), np.arange(len(formulas))
    squares = (sums := sums_of(active)).diagonal(0, 1, 2)
    scales = np.select(
        [is_held, squares < 1 / _RESCALE, squares < _RESCALE], [1, 1 / _RESCALE, 1], _RESCALE
    )
    if scorer.batch.format.dtype != np.float64:  # as any float32 can be squared in float64
        scales[:] = 1
    if len(extreme := np.flatnonzero((scales != 1).any(1))):
        sums[extreme] = sums_of(extreme, identity * scales[extreme, None])
    squares = sums.diagonal(0, 1, 2)
    is_held |= ~np.isfinite(squares)
    is_left_out = is_held | (squares == 0)
    norms = np.sqrt(np.where(is_left_out, 1, squares))
    sums, norms = sums / norms[:, None] / norms[..., None], np.where(is_left_out, 1, norms * scales)
    factors, roots = np.broadcast_to(identity, sums.shape), np.empty_like(sums)
    is_extreme: Any = (np.maximum(norms, 1 / norms) > _EXTREME).any(1)
    for remaining in reversed(range(_MAX_PASSES[scorer.batch.format.dtype.itemsize])):
        is_spare = either(is_left_out[active])
        values, vectors = np.linalg.eigh(np.where(is_spare, identity, sums))
        values, vectors = values.clip(0)[..., None], vectors.swapaxes(1, 2)
        roots[active] = np.sqrt(values) * vectors @ factors.swapaxes(1, 2)
        is_rough = values[:, 0, 0] < _WELL_CONDITIONED
        norms[active[is_rough & is_extreme[active]]] = np.nan
        is_rough &= ~is_extreme[active]
        if not (remaining and is_rough.any()):
            break
        shifted = np.linalg.qr((np.sqrt(values + _SHIFT) * vectors)[is_rough])[1].swapaxes(1, 2)
        factors = np.where(is_spare[is_rough], identity, factors[is_rough] @ shifted)
        active = active[is_rough]
        sums = sums_of(active, norms[active, :, None] * factors)
    norms[np.isinf(norms)] = np.nan
    return np.where(is_left_out[:, None], 0, roots), np.where(is_left_out, 0, norms)


def _sums(
    scorer: Scorer,
    formulas: Integers,
    parameters: Floats,
    groups: Indices | None,
    width: int,
    factors: Floats | None = None,
) -> Floats:
    """Make a pass that sums JᵀJ, or L⁻¹JᵀJL⁻ᵀ for these factors: (formulas, width, width)."""
    count, (rows, columns) = len(formulas), np.tril_indices(width)
    given = scorer.local.upload(parameters, np.tile(np.array(UNSCALED, np.float64), (count, 1)))
    job, problems = lay_out(scorer, Gram(), formulas, np.full(count, width), *given, groups=groups)
    transfer.copy(np.full(count, width, np.int32), problems.widths)
    transfer.copy(np.full(count, ACTIVE, np.int8), problems.status)
    if factors is not None:
        packed, lower = np.zeros(problems.factors.shape), factors[:, rows, columns]
        lower[:, rows == columns] **= -1
        packed.reshape(count, -1)[:, : len(rows)] = lower
        transfer.copy(packed, problems.factors)
        transfer.copy(np.ones(count, np.int8), problems.is_transformed)
    arguments = scorer.arguments._replace(parameters=problems.parameters, problems=problems)
    sums = scorer.empty(job.result_shape(scorer.batch))
    scorer.backend.prepare(job, scorer.batch)(scorer.batch, arguments, sums)
    triangles = transfer.to_host(sums).reshape(count, -1)[:, : len(rows)]
    matrices = np.empty((count, width, width))
    matrices[:, rows, columns] = matrices[:, columns, rows] = triangles
    return matrices
