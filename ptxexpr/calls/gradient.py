"""Differentiates scores by the formulas' parameters."""

import math
from typing import Any, NamedTuple

import numpy as np

from ptxexpr.calls import scores as scoring
from ptxexpr.calls.derivatives import by_parameters
from ptxexpr.calls.formulas import Formulas
from ptxexpr.calls.linear_scaling import CORRELATION, DEVIATION, SLOPE
from ptxexpr.calls.problems import OutputMap, lay_out, to_local, width_of
from ptxexpr.calls.scorer import Scorer
from ptxexpr.jit.loops import helper
from ptxexpr.losses.builtin import Objective
from ptxexpr.losses.gram import ACTIVE, Gram, Problems
from ptxexpr.losses.reductions import L2, UNSCALED
from ptxexpr.losses.statistics import VARIATION
from ptxexpr.util.strided import Array

_SKIPPED = 0  # the status of a formula that has no derivatives to sum


class _State(NamedTuple):
    """Holds the loops' arguments. The arrays are in the scorer's local memory."""

    problems: Problems  # one for each formula
    outputs: Any  # (formulas, columns); see `autodiff.differentiate`
    columns: int
    scores: Any  # (formulas,)
    factors: Any  # (formulas,): the scores, and then their derivatives by the totals
    lines: Any  # `Lines.table`, if `has_lines`
    statistics: Any
    has_lines: bool
    is_correlation: bool
    is_scaled: bool


def gradient(
    objective: Objective, scorer: Scorer, params: object, formulas: Formulas
) -> tuple[Array, Array]:
    """Queue the scores, and their derivatives as (formulas, parameters), in local memory.

    Any line is held still, as it is at its best, where moving it changes nothing.
    """
    loss, local, count = objective.loss, scorer.local, formulas.count
    with scorer.backend:
        (scores, *_), lines = scoring.scores(scorer, objective)
        # The correlation grows as the residuals about the line shrink.
        gram = Gram(gradient=loss.reduction if loss.d_finish else L2)
        plan = by_parameters(formulas, scorer, params, marks_constant_rows=gram.skips_dead_rows)
        result = scorer.empty((count, *plan.output_shape))
        if not result.nbytes:
            return scores, result

        scorer = scorer.under(plan, parameters := to_local(scorer, scorer.arguments.parameters))
        outputs, max_widths = OutputMap.of(scorer, read_back=False)
        table, scaling = lines or [scorer.empty((count, len(UNSCALED)))] * 2
        job, problems = lay_out(scorer, gram, np.arange(count), max_widths, parameters, scaling)
        statistics = scorer.statistics(moments=bool(lines or loss.uses_variation))
        arrays = scores, scorer.empty((count,)), table, statistics
        flags = lines is not None, not loss.d_finish, objective.scaled
        state = _State(problems, outputs, result.shape[1], *arrays, *flags)

        local.parallel_for(_set_up, count, state)()
        scorer.arguments.progress.expect(count * scorer.sample.rows)
        arguments = scorer.arguments._replace(setting=objective.setting, problems=problems)
        sums = scorer.empty(job.result_shape(scorer.batch))
        scorer.backend.prepare(job, scorer.batch)(scorer.batch, arguments, sums)
        if loss.d_finish:
            local.finish(loss._replace(finish=loss.d_finish), state.factors, statistics)
        local.parallel_for(_scatter, count, state, sums, result)()
    return scores, result


@helper
def _set_up(formula: int, state: _State) -> None:
    problems, score = state.problems, state.scores[formula]
    problems.widths[formula] = width = width_of(state.outputs[formula], state.columns)
    problems.status[formula] = ACTIVE if width and math.isfinite(score) else _SKIPPED
    state.factors[formula] = score
    if not state.has_lines:
        line = problems.lines[formula]
        line[0], line[1], line[2], line[3] = UNSCALED


@helper
def _scatter(formula: int, state: _State, sums: Any, result: Any) -> None:
    """Turn the derivatives of a formula's total into those of its score, each in its column."""
    problems, factor, line = state.problems, state.factors[formula], state.lines[formula]
    if state.is_correlation:
        variation = state.statistics[formula % len(state.statistics), VARIATION]
        size, sign = line[DEVIATION] * math.sqrt(variation), 1
        if state.is_scaled:
            sign = int(line[CORRELATION] > 0) - int(line[CORRELATION] < 0)
        factor = -0.5 * sign / size if size > 0 else 0.0
    elif state.has_lines:
        factor *= line[SLOPE]
    for column in range(state.columns):
        output, derivative = state.outputs[formula, column], 0.0
        if output and problems.status[formula] == ACTIVE:
            derivative = sums[problems.offsets[formula] + output - 1] * factor
        elif output:
            derivative = math.nan
        result[formula, column] = derivative
