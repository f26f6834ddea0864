"""Scores formulas, with or without linear scaling."""

import math
from collections.abc import Callable
from typing import NamedTuple

from ptxexpr.calls import linear_scaling
from ptxexpr.calls.linear_scaling import Lines
from ptxexpr.calls.scorer import Scorer
from ptxexpr.losses.builtin import Objective
from ptxexpr.losses.reductions import LOGISTIC, MOMENTS
from ptxexpr.util.strided import Array, Shape, reshaped, unstack


class Scored(NamedTuple):
    results: tuple[Array, ...]  # as `scores` gives them
    lines: Lines | None  # if the loss or linear scaling needed them


def scores(
    scorer: Scorer,
    objective: Objective,
    *,
    centred: bool = False,
    allocate: Callable[[Shape], Array] | None = None,
) -> tuple[Array, ...]:
    """Queue the scores and, under linear scaling, the lines' slopes and intercepts.

    `centred` adds a point of each line, at the predictions' mean, which has lost no digits to the
    intercept: its abscissa, and its ordinate. Each result is (formulas, *targets). They are parts
    of one array from `allocate`, which is by default in the scorer's local memory.
    """
    return score_with_lines(scorer, objective, centred=centred, allocate=allocate).results


def score_with_lines(
    scorer: Scorer,
    objective: Objective,
    *,
    centred: bool = False,
    allocate: Callable[[Shape], Array] | None = None,
) -> Scored:
    loss, shape = objective.loss, (scorer.job.count, *scorer.sample.target_shape)
    count, allocate = (5 if centred else 3) if objective.scaled else 1, allocate or scorer.empty
    with scorer.backend:
        if loss.reduction is LOGISTIC:
            scorer.sample.check_probabilities()
        if not (objective.scaled or loss.reduction is MOMENTS):
            return Scored((scorer.scores(loss, objective.setting, allocate(shape)),), None)
        results = allocate((count, math.prod(shape)))
        lines = linear_scaling.score(scorer, objective, results)
    return Scored(tuple([reshaped(each, shape) for each in unstack(results)]), lines)
