"""Solves the trust-region subproblem within bounds on the parameters, by an active-set method.

The step moves towards the subproblem's solution until a bound blocks it. That parameter is then
held, and the others are solved for again. With no radius in the way, the model predicts no
reduction exactly where the Karush-Kuhn-Tucker conditions hold.
"""

from typing import NamedTuple

from ptxexpr.fitting.triangles import packed
from ptxexpr.fitting.trust_region import Subproblem, solve
from ptxexpr.ir.program import Floats
from ptxexpr.jit.loops import helper

# The values of the first vector in `Subproblem.holds`.
_FREE = 0
_BLOCKED = 1  # it is held at the bound that the step met
_RESTING = 2  # it is held at the bound where it was, unless its multiplier says otherwise


class Box(NamedTuple):
    """Holds a problem's bounds and its best point, with an element for each column of J."""

    lower: Floats
    upper: Floats
    point: Floats


@helper
def solve_within(
    problem: Subproblem, box: Box, radius: float, guess: float
) -> tuple[float, float, float]:
    """Do as `trust_region.solve` does, with a step that stays in the box."""
    (holds, path), step = problem.holds, problem.step
    for i in range(problem.width):
        holds[i], path[i] = _FREE, 0.0
        if not box.lower[i] < box.point[i] < box.upper[i]:
            holds[i] = _FREE if _points_inwards(box, i, -_gradient(problem, i)) else _RESTING
    norm, damping, is_first = 0.0, guess, True
    while True:  # Each parameter is released at most once, and then blocked at most once.
        norm, damping, _ = solve(problem, radius, damping, not is_first)
        blocked, share, is_first = -1, 1.0, False
        for i in range(problem.width):
            end = _clipped(box, i, step[i])
            if holds[i] == _FREE and abs(end) < abs(step[i]):
                part = (end - path[i]) / (step[i] - path[i])
                if blocked < 0 or part < share:
                    blocked, share = i, part
        released = -1
        for i in range(problem.width):
            if holds[i] == _FREE:
                end = path[i] + share * (step[i] - path[i]) if 0 <= blocked != i else step[i]
                path[i] = _clipped(box, i, end)
            elif holds[i] == _RESTING and _points_inwards(box, i, step[i]):
                released = i  # What the penalty leaves of its step has its multiplier's sign.
        if blocked >= 0:
            holds[blocked] = _BLOCKED
        elif released >= 0:
            holds[released] = _FREE
        else:
            break
    for i in range(problem.width):
        step[i] = path[i]
    return norm, damping, _reduction(problem)


@helper
def _points_inwards(box: Box, i: int, change: float) -> bool:
    return bool(_clipped(box, i, change) != 0)


@helper
def _clipped(box: Box, i: int, change: float) -> float:
    return float(min(max(change, box.lower[i] - box.point[i]), box.upper[i] - box.point[i]))


@helper
def _gradient(problem: Subproblem, i: int) -> float:
    """Return an element of Jᵀr."""
    last = problem.model[packed(problem.width, 0) :]
    total = 0.0 if problem.is_factored else last[i]
    for j in range(i + 1 if problem.is_factored else 0):
        total += problem.model[packed(i, j)] * last[j]
    return total


@helper
def _reduction(problem: Subproblem) -> float:
    """Return the reduction that the model predicts for the step."""
    step, last, total = problem.step, problem.model[packed(problem.width, 0) :], 0.0
    for j in range(problem.width):
        own, others = problem.model[packed(j, j)] * step[j], 0.0
        for i in range(j + 1, problem.width):
            others += problem.model[packed(i, j)] * step[i]
        if problem.is_factored:
            total -= (own + others) * (2 * last[j] + own + others)
        else:
            total -= step[j] * (2 * (last[j] + others) + own)
    return total
