"""Finds an accurate triangular factor of an ill-conditioned J, from sums alone.

Summing JᵀJ squares J's condition number, so it loses all that is below 1e-7 of a column. Its
Cholesky factor L is still a good preconditioner: the next pass sums the products of L⁻¹j instead,
and L times their factor is a factor of J that is good to rounding. This is shifted CholeskyQR,
iterated. Derivatives in float32 have no more digits than the first sums keep.
"""

import math

from ptxexpr.fitting.triangles import forward_substitute, multiply, packed
from ptxexpr.ir.program import Floats
from ptxexpr.jit.loops import helper

SHIFT = 1e-14  # of the diagonal, which keeps the sums positive definite in spite of rounding
_RESOLVED = 1e3  # a pivot must be so many times its shift, for the shift not to matter
_FLOAT32_ERROR, _FLOAT64_ERROR = 2.0**-22, 2.0**-48


@helper
def derivative_error(is_float32: bool) -> float:
    """Return the relative error below which a column of J is taken for rounding."""
    return _FLOAT32_ERROR if is_float32 else _FLOAT64_ERROR


@helper
def factorise(
    sums: Floats,
    width: int,
    residual_row: int,
    diagonal: Floats,
    lower: Floats,
    is_transformed: bool,
    factor: Floats,
) -> None:
    """Write an extended factor of J, given sums that were transformed by `lower` or not at all.

    `diagonal` is that of the sums before anything was projected out of them. A column that is not
    finite is taken as 0.
    """
    for i in range(width + 1):
        source, row = sums[packed(i if i < width else residual_row, 0) :], factor[packed(i, 0) :]
        is_usable = i == width or 0 < SHIFT * diagonal[i] < math.inf
        for j in range(i):
            row[j] = source[j] if is_usable and factor[packed(j, j)] > 0 else 0.0
        squares = forward_substitute(factor, row, row, i)
        row[i] = 0
        if is_usable and i < width:
            row[i] = 1 / math.sqrt(max(source[i] - squares, 0.0) + SHIFT * diagonal[i])
    for i in range(width):
        if factor[packed(i, i)] > 0:
            factor[packed(i, i)] = 1 / factor[packed(i, i)]
    if is_transformed:
        multiply(lower, factor, width)
    for i in range(width):
        for j in range(0 if math.isfinite(diagonal[i]) else i):
            factor[packed(i, j)] = 0


@helper
def is_resolved(
    factor: Floats, width: int, diagonal: Floats, lower: Floats, is_transformed: bool
) -> bool:
    """Tell whether another pass would add nothing to what `factorise` and `drop_dependent` left."""
    for i in range(width):
        inverse = factor[packed(i, i)] / (lower[packed(i, i)] if is_transformed else 1.0)
        if inverse * (_RESOLVED * SHIFT * diagonal[i]) * inverse > 1:
            return False
    return True


@helper
def set_preconditioner(factor: Floats, width: int, squares: Floats, lower: Floats) -> None:
    """Copy what `drop_dependent` left to `lower`, for the engine to transform the next sums by."""
    for i in range(width):
        source, row = factor[packed(i, 0) :], lower[packed(i, 0) :]
        for j in range(i + 1):
            row[j] = source[j]
        if row[i] == 0:  # It may be independent at the next point.
            row[i] = 1 / math.sqrt(squares[i]) if 0 < squares[i] < math.inf else 1.0
