"""Solves the trust-region subproblem: the step p that minimises ‖r + Jp‖² subject to ‖Dp‖ ≤ Δ.

The same source is compiled for the CPU and for the GPU. Symmetric and triangular matrices are
stored as packed lower triangles, row by row.
"""

import math
from typing import NamedTuple

from ptxexpr.ir.program import Floats
from ptxexpr.jit.loops import helper

SUM_ROUNDING = 1e-15  # the relative rounding error of a sum
_RADIUS_TOLERANCE = 0.25  # the subproblem is solved once ‖Dp‖ is within this fraction of Δ
MAX_SOLVES = 10  # factorisations per subproblem

# The radius update, where ρ is the actual reduction over the predicted one.
_POOR_RATIO = 0.25  # the radius shrinks if ρ is below this
_SHRINK_FACTOR = 0.3  # times the smaller of the radius and the step's norm
_GOOD_RATIO = 0.75  # the radius may grow if ρ is above this
_TARGET_MODEL_ERROR = 0.1  # it grows to where |1 - ρ| should reach this
_MIN_GROWTH = 2.0  # the lower bound on the grown radius, as a multiple of the step's norm
_MAX_GROWTH = 1e6  # the upper bound


class Subproblem(NamedTuple):
    """Holds the Gauss-Newton model at one point, and then the arrays that solving it writes."""

    width: int  # the number of columns of J
    normal: Floats  # JᵀJ and then Jᵀr
    scales: Floats  # the diagonal of D²
    step: Floats
    cholesky: Floats
    temp: Floats


@helper
def solve(problem: Subproblem, radius: float, guess: float) -> tuple[float, float, float]:
    """Fill `problem.step`; return ‖Dp‖, the damping λ and the reduction that the model predicts.

    λ is 0 if the Gauss-Newton step lies inside the region, and otherwise such that ‖Dp‖ ≈ Δ. The
    search is Newton's method on 1/‖Dp‖ (Hebden, Moré), starting from the `guess` of λ.
    """
    norm, damping, predicted = 0.0, 0.0, 0.0
    for _ in range(MAX_SOLVES):
        damping = guess
        _cholesky(problem, damping)
        reduction, norm2 = _solve_step(problem)
        norm, predicted = math.sqrt(norm2), reduction + damping * norm2
        if fits_radius(norm, radius, damping):
            break
        inverse = 1 / norm
        for i in range(problem.width):
            problem.temp[i] = problem.scales[i] * problem.step[i] * inverse
        squares = forward_substitute(problem.cholesky, problem.temp, problem.temp, problem.width)
        guess = next_damping(damping, norm, radius, squares)
    return norm, damping, predicted


@helper
def fits_radius(norm: float, radius: float, damping: float) -> bool:
    """Tell whether a step of this ‖Dp‖, found with this λ, solves the subproblem."""
    return norm <= (1 + _RADIUS_TOLERANCE) * radius and (
        damping == 0 or norm >= (1 - _RADIUS_TOLERANCE) * radius
    )


@helper
def next_damping(damping: float, norm: float, radius: float, squares: float) -> float:
    """Take a Newton step in λ. `squares` is ‖L⁻¹D²p‖²/‖Dp‖², where LLᵀ = JᵀJ + λD²."""
    guess = damping + (norm - radius) / radius / squares
    return guess if guess > 0 else 0.0


@helper
def next_radius(radius: float, norm: float, ratio: float) -> float:
    """Return the radius after a step of this ‖Dp‖, which gained this `ratio` of its promise."""
    if not ratio >= _POOR_RATIO:
        return _SHRINK_FACTOR * min(norm, radius)
    if ratio > _GOOD_RATIO:
        growth = min(max(_TARGET_MODEL_ERROR / abs(1 - ratio), _MIN_GROWTH), _MAX_GROWTH)
        return max(radius, growth * norm)
    return radius


@helper
def _cholesky(problem: Subproblem, damping: float) -> None:
    """Factorise JᵀJ + λD² as LLᵀ, storing the reciprocals of L's diagonal.

    A pivot that is lost in rounding gets a reciprocal of 0, so its parameter takes no step.
    """
    normal_row, row = problem.normal, problem.cholesky
    for i in range(problem.width):
        pivot = (
            normal_row[i]
            + damping * problem.scales[i]
            - forward_substitute(problem.cholesky, normal_row, row, i)
        )
        row[i] = 1 / math.sqrt(pivot) if pivot > SUM_ROUNDING * normal_row[i] > 0 else 0.0
        normal_row, row = normal_row[i + 1 :], row[i + 1 :]


@helper
def _solve_step(problem: Subproblem) -> tuple[float, float]:
    """Solve LLᵀp = -Jᵀr into `problem.step`; return -pᵀJᵀr and ‖Dp‖²."""
    step, norm2 = problem.step, 0.0
    reduction = forward_substitute(
        problem.cholesky, problem.normal[packed(problem.width, 0) :], step, problem.width
    )
    for i in range(problem.width - 1, -1, -1):
        row = problem.cholesky[packed(i, 0) :]
        change = -step[i] * row[i]
        step[i] = change
        norm2 += problem.scales[i] * change * change
        for j in range(i):
            step[j] += row[j] * change
    return reduction, norm2


@helper
def forward_substitute(lower: Floats, b: Floats, z: Floats, n: int) -> float:
    """Solve L z = b for the first `n` rows; return ‖z‖². L is stored as `_cholesky` leaves it."""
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
def packed(row: int, column: int) -> int:
    """Return the index of an element of a packed lower triangle."""
    return row * (row + 1) // 2 + column
