"""Fits a population under `per_group=`, judges each end against its start, and makes the fields."""

import math
from typing import Any, NamedTuple

import numpy as np

from ptxexpr.backends.transfer import copy, to_host
from ptxexpr.calls.derivatives import by_parameters
from ptxexpr.calls.formulas import Formulas
from ptxexpr.calls.problems import OutputMap, to_local
from ptxexpr.calls.scorer import Scorer
from ptxexpr.calls.scores import scores
from ptxexpr.cuda import streams
from ptxexpr.fitting import pooling, projection, results
from ptxexpr.fitting.bounds import Bounds, confine, finish
from ptxexpr.fitting.group_options import PerGroup
from ptxexpr.fitting.multistart import Ends, Starts, is_varied
from ptxexpr.fitting.options import FitOptions
from ptxexpr.fitting.projection import Subset
from ptxexpr.fitting.results import Fits, settle_status, write_declared
from ptxexpr.jit.loops import helper
from ptxexpr.losses.builtin import Objective
from ptxexpr.losses.statistics import WEIGHT_SUM
from ptxexpr.passes.autodiff import Wrt
from ptxexpr.util.strided import Array, device_of, reshaped


class _Points(NamedTuple):
    """Holds the parameters of every formula and group, and says which are the groups' own."""

    groups: int
    own: Starts
    slots: Any  # (parameters,) in int32: each one's place in `per_group`, or -1
    given: Any  # (formulas × groups, parameters)
    ends: Ends  # whose parameters are like those


def fit(
    options: FitOptions,
    scorer: Scorer,
    params: object,
    free: Formulas,
    per_group: PerGroup,
    bounds: Bounds | None = None,
) -> Fits:
    """Fit `free`, which the scorer has bound to every group.

    The result's `values` and `parameters` have NaN for the groups' own parameters.
    """
    plan, (count, groups), local = scorer.job.plan, scorer.shape, scorer.local
    objective, empty, width = options.objective, scorer.empty, len(per_group.columns)
    with scorer.backend:
        if domain := objective.loss.reduction.domain:
            scorer.sample.check_targets(domain)
        scorer = scorer.under(plan, to_local(scorer, scorer.arguments.parameters))
        scorer.arguments = scorer.arguments._replace(setting=objective.setting)
        whole, own, shared = _split(scorer, options, params, free, per_group.columns)
        if bounds:
            own = own._replace(starts=confine(scorer, own.starts, bounds))
            shared = shared._replace(starts=confine(scorer, shared.starts, bounds))
            scorer = scorer.under(plan, shared.starts.given)
        given, slots = spread(scorer, params, free, per_group, own.starts.bounds)
        status, steps = (local.empty((count,), np.dtype(kind)) for kind in (np.int8, np.int64))
        ends = Ends(empty(given.shape), status, steps, empty((count,)))
        copy(given, ends.parameters)
        projection.best_of_starts(whole, options, own, shared, given, ends)

        totals = (
            pooling.totals(scorer.under(plan, x), objective) for x in (given, ends.parameters)
        )
        points = _Points(groups, own.starts, slots, given, ends)
        group_values, loss = empty((count * groups, width)), empty((count,))
        group_flags = local.empty(group_values.shape, np.dtype(np.bool_))
        judged = points, *totals, scorer.statistics(moments=False)
        local.parallel_for(
            _judge, count * groups, *judged, width, group_values, group_flags, loss
        )()
        pooling.finish(scorer, objective.loss, loss)
        values, parameters = empty((count, own.starts.width)), empty((count, given.shape[1]))
        known = points, shared.starts, results.declared_values(scorer, free, params), loss
        local.parallel_for(_write, count, *known, values, parameters)()
        has_names = free.named is not None
        flags = finish(scorer, shared.starts, bounds, values, has_names) if bounds else None
        fields = values, status, steps, loss, None, None, parameters, empty((count, 0))

    names = list(plan.resolver.named), list(plan.resolver.constants)
    by_group = (reshaped(each, (count, groups, width)) for each in (group_values, group_flags))
    return Fits(*fields, *names, scorer.batch.format.dtype, flags, *by_group)


def score(
    objective: Objective,
    is_by_group: bool,
    scorer: Scorer,
    params: object,
    formulas: Formulas,
    per_group: PerGroup,
) -> tuple[Array, ...]:
    """Queue the scores with each group's own values: (formulas,), or else (formulas, groups)."""
    with scorer.backend:
        scorer = scorer.under(scorer.job.plan, spread(scorer, params, formulas, per_group)[0])
        if is_by_group:
            return scores(scorer, objective)[0]
        totals = pooling.totals(scorer, objective)
        pooling.finish(scorer, objective.loss, totals)
    return (totals,)


def spread(
    scorer: Scorer, params: object, formulas: Formulas, per_group: PerGroup, bounds: Any = ()
) -> tuple[Array, Array]:
    """Queue the parameters of each formula and group, within any bounds; also return the slots."""
    (count, groups), wrt = scorer.shape, by_parameters(formulas, scorer, params, strict=False).wrt
    assert wrt
    places = {column: slot for slot, column in enumerate(per_group.columns)}
    [slots] = scorer.local.upload(np.array([places.get(c, -1) for c in wrt.parameters], np.int32))
    if (starts := per_group.starts) is None:
        starts = scorer.empty((0, 0))
    else:
        starts = starts if device_of(starts) == scorer.local.ordinal else to_host(starts)
        starts = reshaped(starts, (starts.shape[0] * groups, len(places)))
    given = (to_local(scorer, each) for each in (scorer.arguments.parameters, starts))
    out = scorer.empty((count * groups, len(wrt.parameters)))
    scorer.local.parallel_for(_spread, count * groups, groups, slots, *given, bounds, out)()
    return out, slots


@helper
def _spread(
    row: int, groups: int, slots: Any, shared: Any, own: Any, bounds: Any, out: Any
) -> None:
    formula = row // groups
    for index in range(len(slots)):
        value = shared[min(formula, len(shared) - 1), index]
        if len(own) and slots[index] >= 0:
            value = own[row % len(own), slots[index]]
        if bounds:
            value = min(max(value, bounds[0][formula, index]), bounds[1][formula, index])
        out[row, index] = value


def _split(
    scorer: Scorer, options: FitOptions, params: object, free: Formulas, columns: tuple[int, ...]
) -> tuple[Scorer, Subset, Subset]:
    """Differentiate by the own parameters and then the shared ones, and by each kind alone."""
    wrt = by_parameters(free, scorer, params, strict=False).wrt
    assert wrt
    own = [column for column in range(wrt.width) if column in columns]
    shared = [column for column in range(wrt.width) if column not in columns]
    # Or a restart would multiply the first own parameter and the first shared one alike.
    reversed_options = options._replace(factors=options.factors[:, ::-1].copy())
    return (
        _differentiated(scorer, wrt, {column: i for i, column in enumerate(own + shared)}),
        _subset(scorer, options, free, wrt, own),
        _subset(scorer, reversed_options, free, wrt, shared),
    )


def _differentiated(scorer: Scorer, wrt: Wrt, columns: dict[int, int]) -> Scorer:
    """Differentiate by some of `wrt`'s columns, and put each where the mapping says."""
    wrt = wrt._replace(parameters=tuple(columns.get(column, -1) for column in wrt.parameters))
    return scorer.under(scorer.job.plan.differentiated(wrt), scorer.arguments.parameters)


def _subset(
    scorer: Scorer, options: FitOptions, free: Formulas, wrt: Wrt, columns: list[int]
) -> Subset:
    derived = _differentiated(scorer, wrt, {column: column for column in columns})
    outputs, max_widths = OutputMap.of(derived, read_back=streams.may_wait())
    starts = results.starts_of(derived, options, free, outputs)
    return Subset(derived, starts, np.minimum(max_widths, len(columns)))


@helper
def _judge(
    row: int,
    points: _Points,
    before: Any,
    after: Any,
    statistics: Any,
    width: int,
    values: Any,
    at_bounds: Any,
    totals: Any,
) -> None:
    """Send a formula that is no better back to its start, and write one group's values.

    A parameter that the group has no rows for, or that the formula lacks, is NaN.
    """
    formula, group, ends = row // points.groups, row % points.groups, points.ends
    is_better = after[formula] < before[formula]
    for slot in range(width):
        values[row, slot], at_bounds[row, slot] = math.nan, False
    for index in range(len(points.slots)):
        if not is_better:
            ends.parameters[row, index] = points.given[row, index]
        if is_varied(points.own, formula, index) and statistics[group, WEIGHT_SUM] > 0:
            value = values[row, points.slots[index]] = ends.parameters[row, index]
            if points.own.bounds:
                lower, upper = points.own.bounds
                is_inside = lower[formula, index] < value < upper[formula, index]
                at_bounds[row, points.slots[index]] = not is_inside
    if group == 0:
        totals[formula] = after[formula] if is_better else before[formula]


@helper
def _write(
    formula: int,
    points: _Points,
    shared: Starts,
    declared: Any,
    loss: Any,
    values: Any,
    parameters: Any,
) -> None:
    """Write a formula's row of the results that the groups share."""
    point = points.ends.parameters[formula * points.groups]
    settle_status(points.ends, formula, math.isfinite(loss[formula]))
    write_declared(declared, formula, shared.width, values)
    for index in range(len(points.slots)):
        parameters[formula, index] = point[index] if points.slots[index] < 0 else math.nan
        if is_varied(shared, formula, index):
            values[formula, shared.columns[index]] = point[index]
        elif is_varied(points.own, formula, index):
            values[formula, points.own.columns[index]] = math.nan
