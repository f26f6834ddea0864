"""Fits a population, judges each end against its start, and makes the result's fields."""

import math
from typing import Any, NamedTuple

import numpy as np

from ptxexpr.backends import forests
from ptxexpr.backends.transfer import to_host
from ptxexpr.calls.derivatives import by_parameters
from ptxexpr.calls.formulas import Formulas
from ptxexpr.calls.problems import OutputMap, known_counts, to_local
from ptxexpr.calls.scorer import Scorer
from ptxexpr.calls.scores import scores
from ptxexpr.cuda import streams
from ptxexpr.data.params import named_params, stack, to_scalar
from ptxexpr.errors import DataError, OptionError
from ptxexpr.fitting.bounds import Bounds, confine, finish
from ptxexpr.fitting.exponents import whole_exponents
from ptxexpr.fitting.multistart import Ends, Starts, best_of_starts, is_varied
from ptxexpr.fitting.options import FitOptions
from ptxexpr.fitting.status import NO_DERIVATIVE, NOT_FINITE
from ptxexpr.ir.trees import Forest
from ptxexpr.jit.loops import helper
from ptxexpr.losses.builtin import LOSSES, Objective
from ptxexpr.losses.statistics import SQUARES, WEIGHT_SUM
from ptxexpr.runtime.plan import NO_PARAMETERS, TreePlan
from ptxexpr.util.strided import Array, reshaped, unstack

_USUAL_PASSES = 20  # that a fit takes, however many it is allowed
_NUM_SCALED_SCORES = 5  # that `calls.scores.scores` gives for a centred line


class Fits(NamedTuple):
    """Holds arrays with a row for each formula, in the scorer's local memory."""

    # The result's fields, which become the caller's.
    values: Array  # (formulas, declared parameters)
    status: Array
    iterations: Array
    loss: Array
    slope: Array | None
    intercept: Array | None
    # What `fitting.model` takes.
    parameters: Array  # (formulas, names and then constants): all that the formulas read
    # Under linear scaling: the centred scores, and the root of the targets' weighted mean square.
    lines: Array
    names: list[str]
    constants: list[str]  # the names that meant constants
    dtype: np.dtype[Any]
    at_bounds: Array | None = None  # flags like `values`, if there are bounds
    # Under `per_group`, (formulas, groups, its parameters): their values, and flags like the above.
    group_values: Array | None = None
    group_at_bounds: Array | None = None


def fit(
    options: FitOptions,
    scorer: Scorer,
    params: object,
    free: Formulas,
    written: Formulas,
    bounds: Bounds | None = None,
) -> Fits:
    """Fit `free`, which is `written` with its parameters declared, and which the scorer has bound.

    The solver's own losses only steer it. The start and the end are judged as `score` would judge
    them, so that the caller finds the same bits, and never a result that is worse than its start.
    """
    count, given = free.count, scorer.arguments.parameters
    if written.parameters is None and free.named and count and not given.nbytes:
        raise DataError(f"no formula uses {free.named[0]!r} or another key of params, to fit")
    is_folded = written.parameters is None and free.named is None
    if is_folded and not written.forest and streams.is_capturing():
        raise OptionError(
            "the host folds the fitted constants of these formulas, which a graph cannot wait for; "
            "declare them with parameters='constants'"
        )
    objective = options.objective
    with scorer.backend:
        if domain := objective.loss.reduction.domain:
            scorer.sample.check_targets(domain)
        wide = scorer.widened(min(options.passes, _USUAL_PASSES) * (1 + options.restarts))
        plan = wide.job.plan
        before = wide.under(plan, to_local(scorer, given))
        differentiated = by_parameters(free, wide, params, strict=False)
        derived = before.under(differentiated, before.arguments.parameters)
        derived.arguments = derived.arguments._replace(setting=objective.setting)
        read_back = streams.may_wait() and not known_counts(derived)
        outputs, max_widths = OutputMap.of(derived, read_back=read_back)
        starts = starts_of(derived, options, free, outputs)
        if bounds:
            starts = confine(derived, starts, bounds)
            before = before.under(plan, starts.given)
        ends = best_of_starts(derived, options, starts, max_widths)

        after = before.under(plan, ends.parameters)
        if is_folded:
            before = _folding(before, written, is_as_written=params is None and not bounds)
            after = _folding(after, written, is_as_written=False)
        tables = _scores(before, objective), _scores(after, objective)
        # The model of a scaled fit needs the mean square, whatever is reported.
        mse = objective._replace(loss=LOSSES["mse"])
        squares = (_scores(after, mse),) if options.scaled and objective != mse else ()

        statistics = scorer.statistics(moments=options.scaled)
        values, fields = scorer.empty((count, starts.width)), scorer.empty((3, count))
        lines = scorer.empty((count, _NUM_SCALED_SCORES + 1 if options.scaled else 0))
        judged = starts, ends, *tables, squares, declared_values(scorer, free, params), statistics
        results = objective.loss.worst, values, fields, lines
        scorer.local.parallel_for(_judge, count, *judged, *results)()
        flags = finish(scorer, starts, bounds, values, free.named is not None) if bounds else None

    loss, slope, intercept = unstack(fields)
    return Fits(
        values,
        ends.status,
        ends.iterations,
        loss,
        slope if options.scaled else None,
        intercept if options.scaled else None,
        ends.parameters,
        lines,
        list(plan.resolver.named),
        list(plan.resolver.constants),
        scorer.batch.format.dtype,
        flags,
    )


def starts_of(scorer: Scorer, options: FitOptions, free: Formulas, outputs: Array) -> Starts:
    wrt, local = scorer.job.plan.wrt, scorer.local
    assert wrt
    columns, factors = local.upload(np.array(wrt.parameters, np.int32), options.factors)
    if options.restarts and free.named is None:
        pinned = whole_exponents(scorer, free, wrt.width)
    else:
        pinned = local.empty((0, 0), np.dtype(np.bool_))
    return Starts(scorer.arguments.parameters, columns, outputs, wrt.width, factors, pinned)


def _folding(scorer: Scorer, written: Formulas, *, is_as_written: bool) -> Scorer:
    """Write the scorer's parameters into formulas that did not declare them.

    `score` folds such constants in float64, which rounds otherwise.
    """
    plan, values = scorer.job.plan, scorer.arguments.parameters
    if not is_as_written:  # Only a forest can take them without a wait.
        written = written.holding(values if written.forest else to_host(values))
    if not isinstance(plan, TreePlan):
        streams.hold(plan := written.plan(plan.resolver.roles))
        return scorer.under(plan, NO_PARAMETERS)
    assert written.forest
    forest = Forest(forests.on(written.forest, scorer.local), plan.grammar)
    return scorer.under(plan.folding(), NO_PARAMETERS, forest=forest)


def _scores(scorer: Scorer, objective: Objective) -> Array:
    """Queue the centred scores, as (scores, formulas)."""
    table = scorer.empty((_NUM_SCALED_SCORES if objective.scaled else 1, scorer.job.count))
    scores(scorer, objective, centred=True, allocate=lambda _, shape: reshaped(table, shape))
    return table


def declared_values(scorer: Scorer, free: Formulas, params: object) -> Array:
    """Return what was given for each declared name, used or not; or no rows, for constants."""
    if free.named is None:
        return scorer.empty((0, 0))
    given = named_params(params, free.named, free.count)
    scalars = [
        math.nan if given[name] is None else to_scalar(given[name], name, free.count)
        for name in free.named
    ]
    return to_local(scorer, stack(scalars, None, free.count, scorer.local.ordinal))


@helper
def settle_status(ends: Ends, formula: int, is_finite: bool) -> None:
    """Make a formula's status agree with whether its loss is finite."""
    if not is_finite:
        ends.status[formula] = NOT_FINITE
    elif ends.status[formula] == NOT_FINITE:  # as only its sums were
        ends.status[formula] = NO_DERIVATIVE


@helper
def write_declared(declared: Any, formula: int, width: int, values: Any) -> None:
    """Fill a formula's row of `values` with its `declared_values`, or with 0 for constants."""
    for column in range(width):
        values[formula, column] = (
            declared[min(formula, len(declared) - 1), column] if len(declared) else 0.0
        )


@helper
def _judge(
    formula: int,
    starts: Starts,
    ends: Ends,
    before: Any,
    after: Any,
    squares: Any,
    declared: Any,
    statistics: Any,
    worst: float,
    values: Any,
    fields: Any,
    lines: Any,
) -> None:
    """Send a formula that is no better back to its start, and write its row of the results."""
    is_better = after[0, formula] < before[0, formula]
    if worst < 0:  # "r2" and "pearson" can hide a gain: near 1, or for a constant y
        is_better = after[0, formula] >= before[0, formula] and after[0, formula] > worst
    for row in range(len(after)):
        score = after[row, formula] if is_better else before[row, formula]
        if row < len(fields):
            fields[row, formula] = score
        if len(after) > 1:
            lines[formula, row] = score
    if len(after) > 1:
        own = statistics[formula % len(statistics)]
        lines[formula, len(after)] = math.sqrt(own[SQUARES] / own[WEIGHT_SUM])
    if squares:
        lines[formula, 0] = squares[0][0, formula]
    settle_status(ends, formula, fields[0, formula] != worst)

    write_declared(declared, formula, starts.width, values)
    for index in range(len(starts.columns)):
        if not is_better:
            ends.parameters[formula, index] = starts.given[
                min(formula, len(starts.given) - 1), index
            ]
        if is_varied(starts, formula, index):
            values[formula, starts.columns[index]] = ends.parameters[formula, index]
