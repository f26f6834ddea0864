"""Works on symmetric and triangular matrices, which are stored as lower triangles, row by row.

A factor of J is a lower triangle C with CCᵀ = JᵀJ. An extended one has a further row z, with
Cz = Jᵀr. Then ‖r + Jp‖² is ‖z + Cᵀp‖² plus a constant. For substitution its diagonal is inverted,
and a 0 there leaves that column out.
"""

import math

from ptxexpr.ir.program import Floats
from ptxexpr.jit.loops import helper

SUM_ROUNDING = 1e-15  # the relative rounding error of a sum


@helper
def packed(row: int, column: int) -> int:
    """Return the index of an element of a packed lower triangle."""
    return row * (row + 1) // 2 + column


@helper
def forward_substitute(lower: Floats, b: Floats, z: Floats, n: int) -> float:
    """Solve L z = b for the first `n` rows; return ‖z‖². L's diagonal is inverted."""
    squares = 0.0
    for i in range(n):
        remainder = b[i]
        for j in range(i):
            remainder -= lower[j] * z[j]
        remainder *= lower[i]
        z[i] = remainder
        squares += remainder * remainder
        lower = lower[i + 1 :]
    return squares


@helper
def back_substitute(lower: Floats, z: Floats, n: int) -> None:
    """Replace z by the solution of Lᵀp = -z, for the first `n` rows. L's diagonal is inverted."""
    for i in range(n - 1, -1, -1):
        row = lower[packed(i, 0) :]
        change = -z[i] * row[i]
        z[i] = change
        for j in range(i):
            z[j] += row[j] * change


@helper
def multiply(left: Floats, right: Floats, n: int) -> None:
    """Replace `right` by left·right, for the first `n` rows. Only `left`'s diagonal is inverted."""
    for i in range(n - 1, -1, -1):
        factors, row = left[packed(i, 0) :], right[packed(i, 0) :]
        for j in range(i + 1):
            total = row[j] / factors[i]
            for k in range(j, i):
                total += factors[k] * right[packed(k, j)]
            row[j] = total


@helper
def add_row(factor: Floats, row: Floats, first: int, width: int) -> None:
    """Update an extended factor for one more row of (J, r), by Givens rotations.

    The row is 0 before its element `first`, and is overwritten.
    """
    for k in range(first, width):
        if row[k] != 0:
            diagonal = factor[packed(k, k)]
            norm = math.sqrt(diagonal * diagonal + row[k] * row[k])
            if norm > 0:
                cosine, sine, at = diagonal / norm, row[k] / norm, packed(k, k)
                factor[at] = norm
                for j in range(k + 1, width + 1):
                    at += j
                    old = factor[at]
                    factor[at] = cosine * old + sine * row[j]
                    row[j] = cosine * row[j] - sine * old


@helper
def drop_dependent(factor: Floats, width: int, squares: Floats, error: float, temp: Floats) -> int:
    """Invert an extended factor's diagonal, leaving out dependent columns of J; return the rank.

    `squares` are the columns' sums of squares, and `error` is their relative rounding error. A
    column is dependent if rounding, in it and in the earlier columns that it is compared with,
    accounts for its distance from them. `temp` has width + 1 elements.
    """
    rank = 0
    for i in range(width):
        row = factor[packed(i, 0) :]
        for j in range(i):
            temp[j] = row[j]
        back_substitute(factor, temp, i)
        noise = squares[i]
        for j in range(i):
            noise += temp[j] * squares[j] * temp[j] if temp[j] != 0 else 0.0
        if abs(row[i]) > error * math.sqrt(noise):
            row[i] = 1 / row[i]
            rank += 1
        else:
            row[i] = 0
            for j in range(i + 1, width + 1):
                temp[j], factor[packed(j, i)] = factor[packed(j, i)], 0.0
            add_row(factor, temp, i + 1, width)
    return rank
