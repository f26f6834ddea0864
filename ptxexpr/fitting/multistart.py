"""Sends every start of every formula to the solver, a batch at a time, and keeps the best.

The formulas' state stays in the scorer's local memory, where loops set the problems up and compare
their ends. The host only decides how they are laid out.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ptxexpr.calls.problems import width_of
from ptxexpr.calls.scorer import Scorer
from ptxexpr.fitting import lm_loop
from ptxexpr.fitting.lm_state import LOSS, TARGET_SQUARES, TRIALS, Solver
from ptxexpr.fitting.options import MAX_PARAMETERS, FitOptions
from ptxexpr.fitting.status import NO_PARAMETERS, TOO_MANY_PARAMETERS
from ptxexpr.ir.program import Integers
from ptxexpr.jit.loops import helper
from ptxexpr.losses.gram import ACTIVE
from ptxexpr.losses.statistics import MEAN, SQUARES

# A restart must beat the given start's fit by this share, which is more than rounding.
HANDICAP = 1e-6


class Starts(NamedTuple):
    """Holds what the problems start from."""

    given: Any  # (formulas or 1, parameters) in float64
    columns: Any  # (parameters,) in int32: each one's column among those that are fitted, or -1
    outputs: Any  # (formulas, width) in int32; see `autodiff.differentiate`
    width: int
    factors: Any  # as in `FitOptions`
    pinned: Any  # (formulas, width) in bool: what restarts leave alone; or no rows, for nothing
    bounds: Any = ()  # as in `Solver`


class Ends(NamedTuple):
    """Holds each formula's best fit so far."""

    parameters: Any  # (formulas, parameters) in float64
    status: Any  # (formulas,) in int8
    iterations: Any  # (formulas,) in int64
    ranks: Any  # (formulas,) in float64: the solver's loss, with any handicap


def best_of_starts(
    scorer: Scorer, options: FitOptions, starts: Starts, max_widths: Integers
) -> Ends:
    """Queue the fits of a differentiated plan, whose formulas have at most so many derivatives."""
    local, count = scorer.local, scorer.job.count
    ends = Ends(
        scorer.empty((count, starts.given.shape[1])),
        local.empty((count,), np.dtype(np.int8)),
        local.empty((count,), np.dtype(np.int64)),
        scorer.empty((count,)),
    )
    widths = np.minimum(max_widths, MAX_PARAMETERS)
    batches = list(_batches(scorer, options, widths))
    problems = sum(len(formulas) for formulas, _ in batches if widths[formulas[0]])
    scorer.arguments.progress.expect(options.passes * problems * scorer.sample.rows)
    for formulas, first_try in batches:
        job, solver = lm_loop.allocate(scorer, options, formulas, widths[formulas])
        solver = solver._replace(bounds=starts.bounds)
        local.parallel_for(_set_up, job.count, first_try, starts, solver)()
        if widths[formulas[0]]:
            lm_loop.minimize(scorer, job, solver, options.passes)
        local.parallel_for(_keep_best, job.count, first_try, starts, solver, ends)()
        del job, solver  # before the next batch's are allocated
    return ends


def _batches(
    scorer: Scorer, options: FitOptions, widths: Integers
) -> Iterator[tuple[Integers, int]]:
    """Yield the formulas of each batch's problems, and which of its formula's tries the first is.

    The widest go first: a warp's solves are then alike, and a pass ends with its shortest tasks.
    """
    order, tries = np.argsort(-widths.astype(np.int16), kind="stable"), 1 + options.restarts
    limit = lm_loop.batch_bytes(scorer)
    first, parameters = 0, scorer.arguments.parameters.shape[1]
    while first < len(widths) * tries:
        size = lm_loop.bytes_for(options, int(widths[order[first // tries]]), parameters)
        stop = min(first + max(limit // size, 1), len(widths) * tries)
        yield order[np.arange(first, stop) // tries], first % tries
        first = stop


@helper
def _set_up(problem: int, first_try: int, starts: Starts, solver: Solver) -> None:
    given = starts.given[min(solver.problems.formulas[problem], len(starts.given) - 1)]
    start(problem, given, (first_try + problem) % (1 + len(starts.factors)), starts, solver)


@helper
def is_varied(starts: Starts, formula: int, index: int) -> bool:
    """Tell whether a parameter is among those to fit, and occurs in the formula."""
    column = starts.columns[index]
    return bool(column >= 0 and starts.outputs[formula, column] > 0)


@helper
def start(problem: int, given: Any, restart: int, starts: Starts, solver: Solver) -> None:
    """Give a problem its width, its status and its first trial point, from a row of parameters."""
    problems = solver.problems
    formula, line = problems.formulas[problem], problems.lines[problem]
    width = width_of(starts.outputs[formula], starts.width)
    is_fitted = 0 < width <= MAX_PARAMETERS
    problems.widths[problem] = width
    problems.status[problem] = (
        ACTIVE if is_fitted else TOO_MANY_PARAMETERS if width else NO_PARAMETERS
    )
    problems.is_transformed[problem] = 0
    statistics = solver.statistics[formula % len(solver.statistics)]
    solver.records[problem, TARGET_SQUARES] = statistics[SQUARES]
    solver.records[problem, LOSS] = math.inf
    solver.records[problem, TRIALS] = -1 if solver.scaled else 0
    line[0] = line[1] = line[2] = 0.0
    line[3] = statistics[MEAN] if solver.scaled else 0.0

    for index in range(len(starts.columns)):
        value, column = given[index], starts.columns[index]
        if is_fitted and is_varied(starts, formula, index):
            derivative = starts.outputs[formula, column] - 1
            solver.param_index[problem, derivative] = index
            if restart and not (len(starts.pinned) and starts.pinned[formula, column]):
                value = value if value != 0 and math.isfinite(value) else 1.0
                value *= starts.factors[restart - 1, derivative]
            if solver.bounds:
                lower, upper = solver.bounds
                value = _reflected(value, lower[formula, index], upper[formula, index], restart)
        problems.parameters[problem, index] = value


@helper
def _reflected(value: float, lower: float, upper: float, restart: int) -> float:
    """Move a value into its bounds. Restarts fold back inside, so that they do not all coincide."""
    if restart and not lower <= value <= upper:
        excess, span = max(lower - value, value - upper), upper - lower
        depth = excess / (1 + excess / span) if span > 0 else 0.0
        value = lower + depth if value < lower else upper - depth
    return min(max(value, lower), upper)


@helper
def _keep_best(problem: int, first_try: int, starts: Starts, solver: Solver, ends: Ends) -> None:
    """Record the best of a formula's problems, in its first one's item. The earliest wins ties."""
    problems, tries = solver.problems, 1 + len(starts.factors)
    restart = (first_try + problem) % tries
    if restart and problem:
        return
    formula, best = problems.formulas[problem], -1
    for other in range(problem, min(problem + tries - restart, len(problems.formulas))):
        is_given = other == problem and not restart
        rank = solver.records[other, LOSS]
        rank += 0.0 if is_given else HANDICAP * abs(rank)
        if is_given or rank < ends.ranks[formula]:
            best, ends.ranks[formula] = other, rank
    if best >= 0:
        ends.status[formula] = problems.status[best]
        ends.iterations[formula] = max(int(solver.records[best, TRIALS]) - 1, 0)
        for index in range(len(starts.columns)):
            ends.parameters[formula, index] = problems.parameters[best, index]
