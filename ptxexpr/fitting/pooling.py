"""Adds up the groups' totals, in parallel and in a fixed order, and makes one score of them."""

import math
from collections.abc import Callable
from typing import Any

from ptxexpr.calls.scorer import Scorer
from ptxexpr.calls.scores import scores
from ptxexpr.data.grouped_sample import GroupSummary
from ptxexpr.jit.loops import helper
from ptxexpr.losses.builtin import Loss, Objective
from ptxexpr.losses.statistics import MEAN, NUM_STATISTICS, VARIATION, WEIGHT_SUM
from ptxexpr.ops.machine import Real, where
from ptxexpr.util.strided import Array, block_part, reshaped

_FAN_IN = 32  # the rows that one item adds


def totals(scorer: Scorer, objective: Objective) -> Array:
    """Queue a pass over every group; return each formula's total of the loss: (formulas,).

    The scorer's parameters have a row for each formula and group. A total that is not finite
    becomes infinite.
    """
    reduction, (count, groups) = objective.loss.reduction, scorer.shape
    (parts,), _ = scores(scorer, objective._replace(loss=Loss(reduction, _total)))
    parts, merged = reshaped(parts, (count * groups, 1)), scorer.empty((count,))
    for add in adders(scorer, parts, groups, int(reduction.is_max)):
        add()
    scorer.local.parallel_for(_take_total, count, parts, groups, merged)()
    return merged


def _total(total: Real, weight_sum: Real, _: Real) -> Real:
    return where(weight_sum > 0, total, 0)


@helper
def _take_total(formula: int, parts: Any, groups: int, merged: Any) -> None:
    total = parts[formula * groups, 0]
    merged[formula] = total if math.isfinite(total) else math.inf


def finish(scorer: Scorer, loss: Loss, merged: Array) -> None:
    """Turn `totals` into scores in place, by the statistics of all the groups' targets together."""
    pooled = statistics = scorer.statistics(moments=loss.uses_variation)
    groups = statistics.shape[0]
    for _ in range(1 + loss.uses_variation):  # The first round finds the mean.
        earlier, pooled = pooled, scorer.empty(statistics.shape)
        scorer.local.parallel_for(_weigh, groups, statistics, earlier, pooled)()
        for add in adders(scorer, pooled, groups):
            add()
    scorer.local.finish(loss, merged, block_part(pooled, 0, (1, NUM_STATISTICS)))


@helper
def _weigh(group: int, statistics: Any, earlier: Any, parts: Any) -> None:
    """Write a group's part in the sums of the weights, of the targets and of their variation."""
    own, part = statistics[group], parts[group]
    for column in range(NUM_STATISTICS):
        part[column] = 0
    if own[WEIGHT_SUM] > 0:
        offset = own[MEAN] - earlier[0, MEAN] / earlier[0, WEIGHT_SUM]
        part[WEIGHT_SUM], part[MEAN] = own[WEIGHT_SUM], own[WEIGHT_SUM] * own[MEAN]
        part[VARIATION] = own[VARIATION] + offset * own[WEIGHT_SUM] * offset


def adders(
    scorer: Scorer, parts: Array, groups: int, maxima: int = 0
) -> list[Callable[[], object]]:
    """Return the loops that total each run of `groups` rows of a matrix, into its first row.

    The first `maxima` columns take their maximum instead. The others are weighted sums, which the
    first loop brings to one scale. The order depends on `groups` alone.
    """
    assert isinstance(scorer.sample, GroupSummary)
    local, [scales] = scorer.local, scorer.local.upload(scorer.sample.scales)
    (rows, columns), loops, stride = parts.shape, [], 1
    while stride < groups:
        chunks = -(-groups // (stride * _FAN_IN))
        tree = scales, groups, columns, maxima, stride, chunks
        loops.append(local.parallel_for(_add, rows // groups * chunks * columns, parts, *tree))
        stride *= _FAN_IN
    return loops


@helper
def _add(
    item: int,
    parts: Any,
    scales: Any,
    groups: int,
    columns: int,
    maxima: int,
    stride: int,
    chunks: int,
) -> None:
    column, chunk = item % columns, item // columns
    base, first = chunk // chunks * groups, chunk % chunks * _FAN_IN * stride
    total = parts[base + first, column]
    if stride == 1 and column >= maxima:
        total *= scales[first]
    for i in range(1, min(_FAN_IN, (groups - first + stride - 1) // stride)):
        part = parts[base + first + i * stride, column]
        if column >= maxima:
            total += part * scales[first + i] if stride == 1 else part
        else:
            total = max(total, part)
    parts[base + first, column] = total
