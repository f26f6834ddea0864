"""Solves the trust-region subproblem: the step p that minimises ‖r + Jp‖² subject to ‖Dp‖ ≤ Δ.

The same source is compiled for the CPU and for the GPU. `triangles` says how matrices are stored.
"""

import math
from typing import Any, NamedTuple

from ptxexpr.fitting.triangles import (
    SUM_ROUNDING,
    add_row,
    back_substitute,
    drop_dependent,
    forward_substitute,
    packed,
)
from ptxexpr.ir.program import Floats
from ptxexpr.jit.loops import helper

_RADIUS_TOLERANCE = 0.25  # the subproblem is solved once ‖Dp‖ is within this fraction of Δ
_MAX_SOLVES = 10  # factorisations per subproblem
_EXACT_SOLVES = 2  # after so many, any step inside the region will do
_WIDE_BRACKET = 10.0  # bounds on λ that differ by this factor are bisected
# A parameter is held by a penalty, whose weight outweighs all else that acts on it by far.
_PENALTY = 1e50

# The radius update, where ρ is the actual reduction over the predicted one.
POOR_RATIO = 0.25  # the radius shrinks if ρ is below this
_SHRINK_FACTOR = 0.3  # times the smaller of the radius and the step's norm
_GOOD_RATIO = 0.75  # the radius may grow if ρ is above this
_TARGET_MODEL_ERROR = 0.1  # it grows to where |1 - ρ| should reach this
_MIN_GROWTH = 2.0  # the lower bound on the grown radius, as a multiple of the step's norm
_MAX_GROWTH = 1e6  # the upper bound


class Subproblem(NamedTuple):
    """Holds the Gauss-Newton model at one point, and then the arrays that solving it writes."""

    width: int  # the number of columns of J
    model: Floats  # JᵀJ and then Jᵀr; or if `is_factored`, an extended factor of J
    is_factored: bool
    squares: Floats  # of each column of J
    error: float  # as for `drop_dependent`
    scales: Floats  # the diagonal of D²
    # Empty without bounds. Else two vectors: where the first is not 0, the step is the second.
    holds: Any
    step: Floats
    cholesky: Floats  # a factor of JᵀJ + λD², with its diagonal inverted
    temp: Floats  # (width + 1,)


@helper
def solve(
    problem: Subproblem, radius: float, guess: float, may_fall_short: bool
) -> tuple[float, float, float]:
    """Fill `problem.step`; return ‖Dp‖, the damping λ and the reduction that the model predicts.

    λ is 0 if the Gauss-Newton step lies inside the region, and otherwise such that ‖Dp‖ ≈ Δ. The
    search is Newton's method on 1/‖Dp‖ (Hebden, Moré), starting from the `guess` of λ. That is slow
    where J's singular values are far apart, and a GPU waits for its slowest thread. So it is cut
    short by an upper bound on λ, which gives a shorter step in four factorisations at most.

    `may_fall_short` is for holds at steps other than 0, which make the reduction meaningless.
    """
    norm, damping, predicted, step = 0.0, 0.0, 0.0, problem.step
    least, most = 0.0, math.inf  # that the λ of ‖Dp‖ = Δ can be
    for attempt in range(_MAX_SOLVES):
        damping = guess
        reduction = (
            _rotate(problem, damping) if problem.is_factored else _cholesky(problem, damping)
        )
        back_substitute(problem.cholesky, step, problem.width)
        norm2 = 0.0
        for i in range(problem.width):
            norm2 += problem.scales[i] * step[i] * step[i]
        norm, predicted = math.sqrt(norm2), reduction + damping * norm2
        if _fits_radius(
            norm, radius, 0.0 if may_fall_short or attempt >= _EXACT_SOLVES else damping
        ):
            break
        inverse = 1 / norm
        for i in range(problem.width):
            problem.temp[i] = problem.scales[i] * step[i] * inverse
        squares = forward_substitute(problem.cholesky, problem.temp, problem.temp, problem.width)
        guess = least = max(least, _next_damping(damping, norm, radius, squares))
        most = min(most, damping + (reduction / (4 * radius * radius) if norm > radius else 0.0))
        if most < math.inf and not may_fall_short:
            if attempt >= _EXACT_SOLVES:
                guess = most
            elif attempt > 0 and 0 < _WIDE_BRACKET * least < most:
                guess = math.sqrt(least) * math.sqrt(most)
    return norm, damping, predicted


@helper
def clear_redundant(problem: Subproblem, point: Floats, allowed: float) -> bool:
    """Let the undamped step of a factored model also zero redundant terms that are too large.

    The other parameters make up for them. Terms that cancel each other would otherwise leave their
    rounding, of which each may add `allowed` to the loss. Return whether there is any such term.
    """
    factor, others, is_any = problem.cholesky, problem.temp, False
    for i in range(problem.width):
        others[i], row, rounding = 0.0, factor[packed(i, 0) :], problem.error * point[i]
        if row[i] == 0 and allowed < rounding * problem.squares[i] * rounding < math.inf:
            problem.step[i], is_any = -point[i], True
            for j in range(i):
                others[j] -= row[j] * point[i]
    back_substitute(factor, others, problem.width)
    for i in range(problem.width):
        problem.step[i] += others[i]
    return is_any


@helper
def _fits_radius(norm: float, radius: float, damping: float) -> bool:
    """Tell whether a step of this ‖Dp‖, found with this λ, solves the subproblem."""
    return norm <= (1 + _RADIUS_TOLERANCE) * radius and (
        damping == 0 or norm >= (1 - _RADIUS_TOLERANCE) * radius
    )


@helper
def _next_damping(damping: float, norm: float, radius: float, squares: float) -> float:
    """Take a Newton step in λ. `squares` is ‖L⁻¹D²p‖²/‖Dp‖², where LLᵀ = JᵀJ + λD²."""
    guess = damping + (norm - radius) / radius / squares
    return guess if guess > 0 else 0.0


@helper
def next_radius(radius: float, norm: float, ratio: float) -> float:
    """Return the radius after a step of this ‖Dp‖, which gained this `ratio` of its promise."""
    if not ratio >= POOR_RATIO:
        return _SHRINK_FACTOR * min(norm, radius)
    if ratio > _GOOD_RATIO:
        growth = min(max(_TARGET_MODEL_ERROR / abs(1 - ratio), _MIN_GROWTH), _MAX_GROWTH)
        return max(radius, growth * norm)
    return radius


@helper
def _cholesky(problem: Subproblem, damping: float) -> float:
    """Factorise JᵀJ + λD² as LLᵀ, and solve Lz = Jᵀr into `problem.step`; return ‖z‖².

    A pivot that is lost in rounding gets a reciprocal of 0, so its parameter takes no step.
    """
    normal_row, row = problem.model, problem.cholesky
    gradient = problem.model[packed(problem.width, 0) :]
    for i in range(problem.width):
        weight, pull = _weigh(problem, i, normal_row[i], damping)
        pivot = normal_row[i] + weight - forward_substitute(problem.cholesky, normal_row, row, i)
        row[i] = 1 / math.sqrt(pivot) if pivot > SUM_ROUNDING * normal_row[i] > 0 else 0.0
        problem.step[i] = gradient[i] + pull
        normal_row, row = normal_row[i + 1 :], row[i + 1 :]
    return forward_substitute(problem.cholesky, problem.step, problem.step, problem.width)


@helper
def _rotate(problem: Subproblem, damping: float) -> float:
    """Do as `_cholesky` from a factor of J, by adding the rows of √λ·D to it."""
    width, factor, row = problem.width, problem.cholesky, problem.temp
    for i in range(packed(width, width)):
        factor[i] = problem.model[i]
    for i in range(width):
        weight, pull = _weigh(
            problem, i, problem.error * problem.error * problem.squares[i], damping
        )
        if 0 < weight < math.inf:
            for j in range(i, width):
                row[j] = 0
            row[i] = math.sqrt(weight)
            row[width] = pull / row[i]
            add_row(factor, row, i, width)
    drop_dependent(factor, width, problem.squares, problem.error, row)
    squares = 0.0
    for i in range(width):
        problem.step[i] = factor[packed(width, i)]
        squares += problem.step[i] * problem.step[i]
    return squares


@helper
def _weigh(problem: Subproblem, i: int, size: float, damping: float) -> tuple[float, float]:
    """Return what damping and any hold add to a diagonal element of JᵀJ, and to Jᵀr."""
    weight, pull = damping * problem.scales[i], 0.0
    if problem.holds:
        is_held, target = problem.holds
        if is_held[i] != 0:
            weight = _PENALTY * (size + weight)
            pull = -weight * target[i]
    return weight, pull
