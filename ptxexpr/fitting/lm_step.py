"""Levenberg-Marquardt for one formula, from the sums that the engines give it.

It is the trust-region form: a step minimises the linear model within a radius, which follows how
well the model has predicted so far. Each call judges one trial and proposes the next.

This is a loop's helper, which Numba compiles for the CPU and `ptx.loops` for the GPU. Matrices
are lower triangles, a line after a line.
"""

import math
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.ir.program import Floats, Integers
from ptxexpr.jit.loops import helper
from ptxexpr.losses.gram import ACTIVE, Problems


class FitStatus(IntEnum):
    """Why a formula's fit ended."""

    CONVERGED = 0
    ITERATION_LIMIT = ACTIVE  # which is what it has for as long as it runs
    STALLED = 2
    NO_DERIVATIVE = 3
    NO_PARAMETERS = 4
    TOO_MANY_PARAMETERS = 5
    NOT_FINITE = 6


_CONVERGED, _STALLED = FitStatus.CONVERGED.value, FitStatus.STALLED.value
_NO_DERIVATIVE, _NOT_FINITE = FitStatus.NO_DERIVATIVE.value, FitStatus.NOT_FINITE.value

# A member's line of `Solver.tally`: its least loss, from infinity; and its trials, the start among
# them, from 0. Under linear scaling they are counted from -1, as one pass must first find a line.
LOSS, TRIALS = range(2)
# Its line of `Scratch.room` has these facts, and then vectors. _BY_EFFECT is 0 or 1. _PROBED is the
# place of the parameter that the trial probes, or -1 for an ordinary step.
_RADIUS, _LENGTH, _DAMPING, _PREDICTED, _STEEPEST, _BY_EFFECT, _PROBED, FACTS = range(8)
_BEST, _SCALES, _STEP, _SPARE, _STATES, VECTORS = range(6)
# The states of a parameter's derivative at the best values. All but the first and the last call
# for a probe.
_TRUSTED = 0
_ZERO, _ZERO_ABOVE = 1, 2  # on every row; and a larger value has been tried
_UNDEFINED = 3  # on some row
_WALLED_ABOVE, _OPEN_ABOVE = 4, 5  # and a larger value has no finite loss, or has one
_UNEXPLAINED = 6  # and both sides have been tried

# A step that gains less than this share of what was predicted shrinks the radius, by this factor;
_POOR, _SHRINK = 0.25, 0.3
# and one that gains more than this share grows it, to where the model should be this far off.
_GOOD, _BEND, _LEAST_GROWTH, _MOST_GROWTH = 0.75, 0.1, 2.0, 1e6
_FRESH_RADIUS = 0.1  # beside the residuals, once steps are measured by their effect
_SLACK, _MOST_SOLVES = 0.25, 10  # in finding the damping whose step is as long as the radius
# A fit that can go no further has still converged, if no parameter alone promises this share of
# its loss, besides what so many roundings of the predictions account for.
_NEARLY_LEVEL, _ROUNDINGS = 1e-6, 16
# A probe changes a parameter by this share of itself, or by this much from 0.
_PROBE = 2.0**-10
_EPSILON, _NARROW_EPSILON = 2.0**-52, 2.0**-23
_ROUNDING = 1e-15  # of a sum, beside its size


class Scratch(NamedTuple):
    """What needs no first values."""

    sums: Floats  # at the trial parameters, from an engine. They are changed.
    kept: Floats  # as long: JᵀJ and then Jᵀr, at the best parameters
    factor: Floats  # likewise: of the damped JᵀJ, by Cholesky, with its diagonal inverted
    places: NDArray[np.int32]  # (members, derivatives): each one's among the parameters
    room: Floats  # (members, FACTS + VECTORS·derivatives)


class Solver(NamedTuple):
    members: Problems  # with their trial parameters, which end as their best, and their lines
    tally: Floats  # (members, 2)
    outputs: NDArray[np.int32]  # as `Differentiation` has them
    columns: Integers  # of the parameters there, as `Wrt` has them
    scratch: Scratch
    parameters: int  # how many columns there are
    iterations: int
    tolerance: float
    targets: float  # their weighted sum of squares
    noise: float  # the share of a diagonal element that rounding in the derivatives may stand for
    narrow: bool  # whether the parameters are used as float32
    scaled: bool  # as in `Gram`


class _Own(NamedTuple):
    """A member's part of each array."""

    width: int
    trial: Floats
    tally: Floats
    kept: Floats
    factor: Floats
    places: NDArray[np.int32]
    facts: Floats  # the length, the damping and the predicted gain are those of the trial's step
    best: Floats
    scales: Floats  # a step's squared length is the sum of these times its squares
    step: Floats
    spare: Floats
    states: Floats


def advance_all(first: int, stop: int, solver: Solver) -> None:
    for member in range(first, stop):
        advance(member, solver)


@helper
def advance(member: int, solver: Solver) -> None:
    members = solver.members
    if members.status[member] != ACTIVE:
        return
    own, line = _part(solver, member), members.lines[member]
    sums, tally = solver.scratch.sums[members.offsets[member] :], own.tally
    for i in range(own.width):
        own.spare[i] = solver.noise * sums[_at(i, i)]
    slope, centre, rest, last = 1.0, 0.0, 0.0, own.width  # the last line is the residuals'
    if solver.scaled:
        slope, centre, rest = _take_out_line(sums, own.width, line)
        last += 2

    loss, trials = sums[_at(last, last)], tally[TRIALS]
    tally[TRIALS] += 1
    if trials <= 0 and not math.isfinite(loss):
        members.status[member] = _NOT_FINITE
        return
    probed = int(own.facts[_PROBED]) if trials > 0 else -1
    # A probe that gains no more than rounding could has found nothing.
    better = loss < tally[LOSS] - (_negligible_gain(own, solver) if probed >= 0 else 0.0)
    if trials <= 0 or better:
        line[0], line[1], line[2] = slope, centre, rest
    if trials < 0:
        return
    if trials == 0 or (probed >= 0 and better):
        _begin(own, solver, members.formulas[member])
    elif probed >= 0:
        own.states[probed] = _after_probe(int(own.states[probed]), math.isfinite(loss))
    else:
        _resize(own.facts, tally[LOSS] - loss)
    if better:
        tally[LOSS] = loss
        _accept(own, sums, last, slope)

    goes_on = own.facts[_PROBED] < 0 and _propose(own, solver.tolerance, solver.narrow)
    if not goes_on:
        verdict = _verdict(own, solver)
        goes_on = _probe(own) and (verdict != _NO_DERIVATIVE or trials < solver.iterations)
        if not goes_on:
            members.status[member] = verdict
    if not goes_on or trials == solver.iterations:
        for i in range(own.width):
            own.trial[own.places[i]] = own.best[i]


@helper
def _part(solver: Solver, member: int) -> _Own:
    members, scratch = solver.members, solver.scratch
    width, offset, room = members.widths[member], members.offsets[member], scratch.room[member]
    return _Own(
        width,
        members.parameters[member],
        solver.tally[member],
        scratch.kept[offset:],
        scratch.factor[offset:],
        scratch.places[member],
        room,
        room[FACTS + _BEST * width :],
        room[FACTS + _SCALES * width :],
        room[FACTS + _STEP * width :],
        room[FACTS + _SPARE * width :],
        room[FACTS + _STATES * width :],
    )


@helper
def _take_out_line(sums: Floats, width: int, line: Floats) -> tuple[float, float, float]:
    """Leaves the sums of what the best line through the predictions cannot fit, and gives it.

    So the slope and the intercept are always at their best, and need no steps: this is variable
    projection, with Kaufman's Jacobian. The residuals were taken from `line`, which is near.
    """
    ones, predictions, residuals = width, width + 1, width + 2
    shift = sums[_at(predictions, ones)] / sums[_at(ones, ones)]
    slope, rest = line[0], line[2] + line[0] * shift
    rest -= sums[_at(residuals, ones)] / sums[_at(ones, ones)]
    doubt = _ROUNDING * sums[_at(residuals, residuals)]
    least_spread = _ROUNDING * sums[_at(predictions, predictions)]
    for pivot in range(ones, residuals):
        size = sums[_at(pivot, pivot)]
        if pivot == predictions:
            if not size > least_spread:  # they are constant, and a slope of 0 would keep them so
                slope = 1.0
                break
            change = sums[_at(residuals, predictions)] / size
            slope -= change
            doubt += change * least_spread * change
        for i in range(residuals + 1):
            share = sums[_at(max(i, pivot), min(i, pivot))] / size
            for j in range(i + 1 if i != pivot else 0):
                if j != pivot:
                    sums[_at(i, j)] -= share * sums[_at(max(j, pivot), min(j, pivot))]
    # So that no trial wins by the rounding of a difference.
    sums[_at(residuals, residuals)] = abs(sums[_at(residuals, residuals)]) + doubt
    return slope, line[1] + shift, rest


@helper
def _begin(own: _Own, solver: Solver, formula: int) -> None:
    for place in range(solver.parameters):
        if solver.columns[place] >= 0 and solver.outputs[formula, solver.columns[place]] > 0:
            own.places[solver.outputs[formula, solver.columns[place]] - 1] = place
    for fact in range(FACTS):
        own.facts[fact] = 0
    own.facts[_PROBED], square = -1, 0.0
    for i in range(own.width):
        own.scales[i] = 1
        square += own.trial[own.places[i]] * own.trial[own.places[i]]
    own.facts[_RADIUS] = math.sqrt(square) if square > 1 else 1.0  # as far as the start is from 0


@helper
def _resize(facts: Floats, gain: float) -> None:
    gained = gain / facts[_PREDICTED]
    if not gained >= _POOR:
        facts[_RADIUS] = _SHRINK * min(facts[_LENGTH], facts[_RADIUS])
    elif gained > _GOOD:
        growth = min(max(_BEND / abs(1 - gained), _LEAST_GROWTH), _MOST_GROWTH)
        facts[_RADIUS] = max(facts[_RADIUS], growth * facts[_LENGTH])


@helper
def _accept(own: _Own, sums: Floats, last: int, slope: float) -> None:
    """`own.spare` has each derivative's noise. One that is lost in it, or not finite, becomes 0.

    The noise joins the diagonal, so redundant parameters leave the matrix positive definite.
    """
    own.facts[_STEEPEST] = 0
    for i in range(own.width):
        own.best[i] = own.trial[own.places[i]]
        line, kept, noise = sums[_at(i, 0) :], own.kept[_at(i, 0) :], own.spare[i]
        size = slope * (line[i] + noise) * slope
        own.states[i] = _ZERO if noise == 0 else _TRUSTED
        if not math.isfinite(size):
            own.states[i] = _UNDEFINED
        usable = math.isfinite(size) and line[i] > noise
        for j in range(i):
            kept[j] = slope * line[j] * slope if usable and own.kept[_at(j, j)] > 0 else 0.0
        kept[i] = size if usable else 0.0
        pull = slope * sums[_at(last, i)] if usable else 0.0
        own.kept[_at(own.width, i)] = pull
        if kept[i] > 0:  # what this parameter alone promises to gain
            own.facts[_STEEPEST] = max(own.facts[_STEEPEST], pull / size * pull)


@helper
def _propose(own: _Own, tolerance: float, narrow: bool) -> bool:
    """Sets the next trial, and returns whether there is one that is worth making.

    At first all parameters' changes are measured alike, which finds the better minima. If the
    radius then leaves nothing to gain, some parameter may be far touchier than the rest, and hold
    them back. So from then on a change is measured by its effect on the residuals.
    """
    facts = own.facts
    while True:
        if facts[_BY_EFFECT] != 0:
            for i in range(own.width):
                own.scales[i] = max(own.scales[i], own.kept[_at(i, i)])
        _find_step(own)
        # A step that promises little only because it is short is no sign of having arrived.
        cramped = facts[_DAMPING] > 0 and facts[_STEEPEST] > tolerance * own.tally[LOSS]
        least = min(tolerance, _ROUNDING) if cramped else tolerance
        if facts[_PREDICTED] > least * own.tally[LOSS] and _move(own, narrow):
            return True
        if facts[_DAMPING] == 0 or facts[_BY_EFFECT] != 0:
            return False
        facts[_BY_EFFECT] = 1
        facts[_DAMPING] = 0
        facts[_RADIUS] = _FRESH_RADIUS * math.sqrt(own.tally[LOSS])
        for i in range(own.width):
            own.scales[i] = 0


@helper
def _probe(own: _Own) -> bool:
    """Set a trial that moves a parameter whose derivative is suspect; return whether one is.

    The fit's derivatives take 0·∞ as 0, so one that is 0 on every row may be wrong, as that of
    1/(1/a + 1/x) is at a = 0. The loss itself decides, first above the parameter and then below.
    """
    probed = -1
    for i in range(own.width):
        value, state = own.best[i], own.states[i]
        if probed < 0 and _TRUSTED < state < _UNEXPLAINED:
            probed, change = i, _PROBE * (abs(value) if value != 0 else 1.0)
            value += change if state in (_ZERO, _UNDEFINED) else -change
        own.trial[own.places[i]] = value
    own.facts[_PROBED] = probed
    return probed >= 0


@helper
def _after_probe(state: int, finite: bool) -> int:
    """Return a parameter's state after a probe that gained nothing.

    One with no finite loss on either side, such as a whole exponent of a negative base, is at an
    isolated point of the formula's domain. It needs no derivative to be at its best.
    """
    if state == _ZERO:
        return _ZERO_ABOVE
    if state == _UNDEFINED:
        return _OPEN_ABOVE if finite else _WALLED_ABOVE
    if state == _ZERO_ABOVE or (state == _WALLED_ABOVE and not finite):
        return _TRUSTED
    return _UNEXPLAINED


@helper
def _verdict(own: _Own, solver: Solver) -> int:
    """Return the status of a fit that has no step left."""
    for i in range(own.width):
        if own.states[i] >= _UNDEFINED:
            return _NO_DERIVATIVE
    return _CONVERGED if own.facts[_STEEPEST] <= _negligible_gain(own, solver) else _STALLED


@helper
def _negligible_gain(own: _Own, solver: Solver) -> float:
    squares, loss = solver.targets, float(own.tally[LOSS])
    for i in range(own.width):
        if own.kept[_at(i, i)] > 0:
            squares += own.best[i] * own.kept[_at(i, i)] * own.best[i]
    rounding = _ROUNDINGS * (_NARROW_EPSILON if solver.narrow else _EPSILON) * math.sqrt(squares)
    return max(solver.tolerance, _NEARLY_LEVEL) * loss + rounding * math.sqrt(loss)


@helper
def _find_step(own: _Own) -> None:
    """Seeks the damping whose step is as long as the radius, or 0 if even that step is shorter.

    This is Newton's method on 1/length (Hebden, Moré), from the last step's damping.
    """
    facts, radius, damping = own.facts, own.facts[_RADIUS], own.facts[_DAMPING]
    for _ in range(_MOST_SOLVES):
        _factorise(own, damping)
        gain, square = _solve(own)
        length = math.sqrt(square)
        facts[_LENGTH], facts[_DAMPING], facts[_PREDICTED] = (
            length,
            damping,
            gain + damping * square,
        )
        if length <= (1 + _SLACK) * radius and (damping == 0 or length >= (1 - _SLACK) * radius):
            return
        inverse = 1 / length
        for i in range(own.width):
            own.spare[i] = own.scales[i] * own.step[i] * inverse
        damping += (length - radius) / radius / _divide(own.factor, own.spare, own.spare, own.width)
        damping = damping if damping > 0 else 0.0


@helper
def _factorise(own: _Own, damping: float) -> None:
    """A parameter whose pivot is lost in rounding gets an inverse of 0, and so takes no step."""
    kept, line = own.kept, own.factor
    for i in range(own.width):
        pivot = kept[i] + damping * own.scales[i] - _divide(own.factor, kept, line, i)
        line[i] = 1 / math.sqrt(pivot) if pivot > _ROUNDING * kept[i] > 0 else 0.0
        kept, line = kept[i + 1 :], line[i + 1 :]


@helper
def _solve(own: _Own) -> tuple[float, float]:
    """Fills `own.step`. Returns its product with -Jᵀr, and its squared length."""
    step, square = own.step, 0.0
    gain = _divide(own.factor, own.kept[_at(own.width, 0) :], step, own.width)
    for i in range(own.width - 1, -1, -1):
        line = own.factor[_at(i, 0) :]
        change = -step[i] * line[i]
        step[i] = change
        square += own.scales[i] * change * change
        for j in range(i):
            step[j] += line[j] * change
    return gain, square


@helper
def _divide(factor: Floats, vector: Floats, out: Floats, count: int) -> float:
    """Substitutes forwards through so many lines, and returns the result's sum of squares."""
    squares = 0.0
    for i in range(count):
        rest = vector[i]
        for j in range(i):
            rest -= factor[j] * out[j]
        rest *= factor[i]
        out[i] = rest
        squares += rest * rest
        factor = factor[i + 1 :]
    return squares


@helper
def _move(own: _Own, narrow: bool) -> bool:
    """Takes the step from the best values to the trial's. Returns whether any of them changed."""
    moved = False
    for i in range(own.width):
        old = own.best[i]
        new = _rounded(old + own.step[i], narrow)
        changes = math.isfinite(new) and new != _rounded(old, narrow)
        own.trial[own.places[i]] = new if changes else old
        moved = moved or changes
    return moved


@helper
def _rounded(value: float, narrow: bool) -> float:
    return float(np.float32(value)) if narrow else value


@helper
def _at(line: int, column: int) -> int:
    return line * (line + 1) // 2 + column
