"""Scores formulas, with or without linear scaling."""

import math
from collections.abc import Callable

from ptxexpr.calls import linear_scaling
from ptxexpr.calls.linear_scaling import Lines
from ptxexpr.calls.scorer import Scorer
from ptxexpr.losses.builtin import Objective
from ptxexpr.losses.reductions import MOMENTS
from ptxexpr.runtime.backend import LocalBackend
from ptxexpr.util.strided import Array, Shape, block_part


def scores(
    scorer: Scorer,
    objective: Objective,
    *,
    centred: bool = False,
    allocate: Callable[[LocalBackend, Shape], Array] | None = None,
) -> tuple[tuple[Array, ...], Lines | None]:
    """Queue the scores and, under linear scaling, the lines' slopes and intercepts.

    `centred` adds a point of each line, at the predictions' mean, which has lost no digits to the
    intercept: its abscissa, and its ordinate. Each result is (formulas, *targets). They are parts
    of one array, which `allocate` may give for the scorer's local back end. Also return the
    `Lines`, if the loss or linear scaling needed them.
    """
    loss, shape = objective.loss, scorer.shape
    count, size = (5 if centred else 3) if objective.scaled else 1, math.prod(shape)
    has_lines = objective.scaled or loss.reduction is MOMENTS
    with scorer.backend:
        if domain := loss.reduction.domain:
            scorer.sample.check_targets(domain)
        whole = (count, size) if has_lines else shape
        results = allocate(scorer.local, whole) if allocate else scorer.empty(whole)
        if not has_lines:
            return (scorer.scores(loss, objective.setting, results),), None
        lines = linear_scaling.score(scorer, objective, results)
    return tuple([block_part(results, i * size, shape) for i in range(count)]), lines
