"""Holds the loops of `fitting.projection`, and their state.

A loop's item is a fit, which is one formula of the batch, or a problem, which is one fit and one
group. The problems of a fit are consecutive.
"""

import math
from typing import Any, NamedTuple

from ptxexpr.calls.problems import width_of
from ptxexpr.fitting import schur
from ptxexpr.fitting.lm_state import LOSS, TARGET_SQUARES, TRIALS, Solver
from ptxexpr.fitting.lm_step import MIN_SQUARES, advance
from ptxexpr.fitting.multistart import HANDICAP, Ends, Starts, start
from ptxexpr.fitting.options import MAX_PARAMETERS
from ptxexpr.fitting.schur import Blocks
from ptxexpr.fitting.status import (
    CONVERGED,
    NO_DERIVATIVE,
    NO_PARAMETERS,
    NOT_FINITE,
    STALLED,
    TOO_MANY_PARAMETERS,
)
from ptxexpr.fitting.triangles import packed
from ptxexpr.jit.loops import helper
from ptxexpr.losses.gram import ACTIVE
from ptxexpr.losses.statistics import SQUARES, WEIGHT_SUM

# Statuses are ranked by their codes, but for a fit that is still running.
_UNFINISHED = NO_DERIVATIVE + 0.5

# The kinds of run, in their order. The best one's end is kept.
(
    FIRST,  # from the given start
    # Likewise, but the groups get no step at first, and one more after each of the shared
    # parameters. Fitted in full to a poor start of those, they may settle in the wrong minimum.
    GRADUAL,
    RESTART,
    # From the best end, beside which each group tries every start again, as no one start is best
    # for them all. It goes on only if that helps, or if the best run was cut short.
    LAST,
) = range(4)

# Where the groups' own parameters start from.
(
    GIVEN,  # the caller's values, or a restart from them
    ENDED,  # the best of the earlier runs
    ACCEPTED,  # the best of this run
    FOLLOWED,  # those, moved as the model says they follow the shared parameters' step
    KEPT,  # the best so far for the present trial of the shared parameters
) = range(5)

# The columns of `State.parts`. The first NUM_MAXIMA are merged by their maximum, and the rest by
# their sum. The Schur complement follows them.
_WORST, _STEPS, _SQUARES, NUM_SCALARS = range(4)
NUM_MAXIMA = 2

# The columns of `State.flags`.
_IS_RUNNING, _IS_ACCEPTED, _LEADS, NUM_FLAGS = range(4)  # a run leads if its fit is the best yet


class Level(NamedTuple):
    """Holds the problems of the groups' own parameters, or of the shared ones."""

    starts: Starts
    solver: Solver


class State(NamedTuple):
    """Holds the fits of a batch of formulas."""

    groups: int
    statistics: Any  # of the targets, with a row for each group
    given: Any  # (formulas × groups, parameters): the whole population's starts
    ends: Ends  # the whole population's; its parameters have a row for each group too
    own: Level
    shared: Level
    blocks: Blocks  # its problems' parameters are the trial points
    # By problem:
    losses: Any  # (problems,): at the trial point
    parts: Any  # (problems, NUM_SCALARS + the shared parameters' sums)
    accepted: Any  # (problems, parameters): the best point of this run
    accepted_factors: Any  # the factors of `blocks` there
    # By fit:
    flags: Any  # (fits, NUM_FLAGS) in int8
    summaries: Any  # (fits, NUM_MAXIMA): the merged `parts` at the best point


@helper
def start_shared(fit: int, kind: int, restart: int, state: State) -> None:
    """Begin a run, unless the formula has nothing to gain from one of this kind."""
    starts, solver = state.shared
    problems, flags = solver.problems, state.flags[fit]
    formula = problems.formulas[fit]
    points = state.ends.parameters if kind == LAST else state.given
    start(fit, points[formula * state.groups], restart, starts, solver)
    own, shared = width_of(state.own.starts.outputs[formula], starts.width), problems.widths[fit]
    is_useful, width = kind == FIRST or (own > 0 and shared > 0), own + shared
    is_useful = is_useful or (kind == RESTART and shared > 0)
    is_useful = is_useful or (kind == LAST and own > 0 and len(starts.factors) > 0)
    flags[_IS_RUNNING] = is_useful and 0 < width <= MAX_PARAMETERS
    if not flags[_IS_RUNNING]:
        problems.status[fit] = CONVERGED
    flags[_LEADS] = kind == FIRST or (kind == LAST and state.ends.status[formula] == ACTIVE)
    if kind == FIRST:
        state.ends.status[formula] = TOO_MANY_PARAMETERS if width else NO_PARAMETERS
        state.ends.iterations[formula] = 0
        state.ends.ranks[formula] = math.inf


@helper
def start_own(problem: int, source: int, restart: int, state: State) -> None:
    """Start a fit of a group's own parameters, with the shared ones at their trial point."""
    starts, solver = state.own
    fit, row = problem // state.groups, _row_of(problem, state)
    point, is_fitted = solver.problems.parameters[problem], _is_fitted(problem, state)
    for index in range(len(starts.columns)):
        if starts.columns[index] < 0 or not is_fitted:
            point[index] = state.shared.solver.problems.parameters[fit, index]
        elif source == GIVEN:
            point[index] = state.given[row, index]
        elif source == ENDED:
            point[index] = state.ends.parameters[row, index]
        elif source == KEPT:
            point[index] = state.blocks.problems.parameters[problem, index]
        else:
            point[index] = state.accepted[problem, index]
    if is_fitted and source == FOLLOWED:
        _follow(problem, state, point)
    start(problem, point, restart, starts, solver)
    solver.records[problem, TARGET_SQUARES] = state.statistics[problem % state.groups, SQUARES]
    if not is_fitted:
        solver.problems.status[problem] = CONVERGED


@helper
def _row_of(problem: int, state: State) -> Any:
    """Return a problem's row in the whole population's parameters."""
    return state.own.solver.problems.formulas[problem] * state.groups + problem % state.groups


@helper
def _is_fitted(problem: int, state: State) -> bool:
    has_rows = state.statistics[problem % state.groups, WEIGHT_SUM] > 0
    return bool(has_rows and state.flags[problem // state.groups, _IS_RUNNING])


@helper
def _index_of(problem: int, column: int, state: State) -> Any:
    """Return the index of the parameter that a column of a problem's whole J belongs to."""
    own = state.own.solver.problems.widths[problem]
    if column < own:
        return state.own.solver.param_index[problem, column]
    return state.shared.solver.param_index[problem // state.groups, column - own]


@helper
def _follow(problem: int, state: State, point: Any) -> None:
    problems, step = state.blocks.problems, state.blocks.temp[problem]
    own, width = state.own.solver.problems.widths[problem], problems.widths[problem]
    for i in range(own, width):
        index = _index_of(problem, i, state)
        step[i] = point[index] - state.accepted[problem, index]
    schur.follow(state.accepted_factors[problems.offsets[problem] :], own, width, step)
    for i in range(own):
        point[_index_of(problem, i, state)] += step[i]


@helper
def keep_own(problem: int, is_first: bool, is_restart: bool, state: State) -> None:
    """Keep the end of a group's fit if it is the best for this trial, and ask for its sums."""
    starts, solver = state.own
    problems, part = state.blocks.problems, state.parts[problem]
    loss, status = solver.records[problem, LOSS], solver.problems.status[problem]
    rank = loss + HANDICAP * abs(loss) if is_restart else loss
    if not (is_first or rank <= state.losses[problem]):
        return
    state.losses[problem] = loss
    for index in range(len(starts.columns)):
        problems.parameters[problem, index] = solver.problems.parameters[problem, index]
    shared = state.shared.solver.problems.widths[problem // state.groups]
    problems.widths[problem] = min(solver.problems.widths[problem] + shared, MAX_PARAMETERS)
    problems.status[problem] = ACTIVE if _is_fitted(problem, state) else CONVERGED
    problems.is_transformed[problem] = 0
    part[_WORST], part[_SQUARES] = _severity(status), 0.0
    part[_STEPS] = max(solver.records[problem, TRIALS] - 1, 0.0)
    for i in range(packed(shared + 1, 0) if shared <= MAX_PARAMETERS else 0):
        part[NUM_SCALARS + i] = 0


@helper
def _severity(status: int) -> float:
    return _UNFINISHED if status == ACTIVE else 0.0 if status == NO_PARAMETERS else float(status)


@helper
def eliminate(problem: int, is_last: bool, state: State) -> None:
    """Turn a group's sums into its Schur complement, or else ask for more accurate ones."""
    blocks, part = state.blocks, state.parts[problem]
    problems, squares = blocks.problems, blocks.squares[problem]
    if problems.status[problem] != ACTIVE:
        return
    own, shared, fit = state.own.solver, state.shared.solver.problems, problem // state.groups
    width, sums = problems.widths[problem], blocks.sums[problems.offsets[problem] :]
    if not problems.is_transformed[problem]:
        part[_SQUARES] = own.records[problem, TARGET_SQUARES]
        part[NUM_SCALARS + packed(shared.widths[fit] + 1, 0) - 1] = sums[packed(width, width)]
        for i in range(width):
            index, squares[i] = _index_of(problem, i, state), sums[packed(i, i)]
            value = problems.parameters[problem, index]
            if math.isfinite(squares[i]):
                part[_SQUARES] += value * squares[i] * value
            column = i - own.problems.widths[problem]
            if column >= 0 and squares[i] < MIN_SQUARES:  # so that `advance` sees that it is not 0
                part[NUM_SCALARS + packed(shared.widths[fit], column)] += sums[packed(width, i)]
            if own.bounds:  # An own parameter at its bound does not follow the shared ones.
                (lower, upper), formula = own.bounds, problems.formulas[problem]
                is_inside = lower[formula, index] < value < upper[formula, index]
                if i < own.problems.widths[problem] and not is_inside:
                    squares[i] = math.inf
    if not schur.factorise(problem, blocks):
        if not is_last:
            return
        part[_WORST] = max(part[_WORST], STALLED)
    schur.complement(problem, blocks, shared, fit, part[NUM_SCALARS:])
    problems.status[problem] = CONVERGED


@helper
def step_shared(fit: int, kind: int, state: State) -> None:
    """Judge the shared parameters' trial by the groups' merged sums, and set the next one."""
    solver, ends, flags = state.shared.solver, state.ends, state.flags[fit]
    flags[_IS_ACCEPTED] = False
    if not flags[_IS_RUNNING]:
        return
    problems, total, summary = (
        solver.problems,
        state.parts[fit * state.groups],
        state.summaries[fit],
    )
    formula, width, records = problems.formulas[fit], problems.widths[fit], solver.records[fit]
    loss, before = total[NUM_SCALARS + packed(width, width)], records[LOSS]
    if width:
        for i in range(packed(width + 1, 0)):
            solver.scratch.sums[problems.offsets[fit] + i] = total[NUM_SCALARS + i]
        records[TARGET_SQUARES] = total[_SQUARES]
        advance(fit, solver)
    elif math.isfinite(loss):
        records[LOSS] = loss

    if records[LOSS] != before:
        flags[_IS_ACCEPTED] = True
        summary[_WORST], summary[_STEPS] = total[_WORST], total[_STEPS]
        if flags[_LEADS] or loss + HANDICAP * abs(loss) < ends.ranks[formula]:
            flags[_LEADS], ends.ranks[formula] = True, loss
    if flags[_LEADS] and records[LOSS] == math.inf:
        ends.status[formula] = NOT_FINITE
    elif flags[_LEADS]:
        worst = max(summary[_WORST], _severity(problems.status[fit]))
        ends.status[formula] = ACTIVE if worst == _UNFINISHED else int(worst)
        ends.iterations[formula] = int(records[TRIALS] - 1 if width else summary[_STEPS])
    elif kind == LAST:
        problems.status[fit] = CONVERGED
    flags[_IS_RUNNING] = problems.status[fit] == ACTIVE


@helper
def accept(problem: int, state: State) -> None:
    """Keep a group's part of a trial point that was accepted."""
    problems, flags = state.blocks.problems, state.flags[problem // state.groups]
    if not flags[_IS_ACCEPTED]:
        return
    for index in range(len(state.own.starts.columns)):
        value = state.accepted[problem, index] = problems.parameters[problem, index]
        if flags[_LEADS]:
            state.ends.parameters[_row_of(problem, state), index] = value
    offset = problems.offsets[problem]
    for i in range(packed(problems.widths[problem], 0)):
        state.accepted_factors[offset + i] = state.blocks.factors[offset + i]
