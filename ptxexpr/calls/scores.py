"""Scores and their gradients, with or without linear scaling."""

from typing import NamedTuple

import numpy as np

from ptxexpr.backends.transfer import to_host
from ptxexpr.calls import linear_scaling
from ptxexpr.calls.derivatives import by_parameters
from ptxexpr.calls.formulas import Formulas
from ptxexpr.calls.linear_scaling import MIN_SHARE, Lines
from ptxexpr.calls.scorer import Scorer
from ptxexpr.errors import DataError
from ptxexpr.ir.program import Floats
from ptxexpr.losses.builtin import Objective, run_on_host
from ptxexpr.losses.gram import Gram, Problems
from ptxexpr.losses.reductions import L2, LOGISTIC, MOMENTS, UNSCALED, Reduction
from ptxexpr.util.strided import Array

_MIN_SLOPE = np.finfo(np.float64).tiny


class _Scored(NamedTuple):
    scores: Array
    lines: Lines | None = None
    scaling: Floats | None = None  # that applies the lines


def scores(scorer: Scorer, objective: Objective, *, centred: bool = False) -> tuple[Array, ...]:
    """Return the scores, which may be queued on a GPU; and any lines' slopes and intercepts.

    `centred` adds a point of each line, at the predictions' mean, which has lost no digits to the
    intercept: its abscissa, and its ordinate.
    """
    values, lines, _ = _score(scorer, objective)
    if lines is None:
        return (values,)
    y_mean, (slope, centre, offset, *_) = scorer.sample.moments.mean, lines
    with np.errstate(all="ignore"):
        intercept = y_mean - slope * centre + offset
        if not centred:
            return values, slope, intercept
        mean = centre - np.where(slope != 0, offset / slope, 0)
        return values, slope, intercept, mean, y_mean + (offset + slope * (mean - centre))


def gradient(scorer: Scorer, objective: Objective, formulas: Formulas) -> tuple[Floats, Floats]:
    """Return the scores, and their derivatives as (formulas, parameters).

    Any line is held still, as it is at its best, where moving it changes nothing.
    """
    queued, lines, scaling = _score(scorer, objective)
    values, loss, reduction = to_host(queued), objective.loss, objective.loss.reduction
    with np.errstate(all="ignore"):
        if loss.d_finish:
            factors = run_on_host(loss.d_finish, values, scorer.normalizers(loss))
            factors = factors * (lines.slope if lines else 1.0)
        else:  # the correlation grows as the residuals about the line shrink
            assert lines
            reduction, sizes = L2, lines.deviation * np.sqrt(scorer.sample.moments.variation)
            signs = np.sign(lines.correlation) if objective.scaled else 1
            factors = np.where(sizes > 0, -0.5 * signs / sizes, 0)
    factors = np.where(np.isfinite(values), factors, np.nan)
    return values, _gradient(scorer, formulas, reduction, objective.setting, scaling, factors)


def _score(scorer: Scorer, objective: Objective) -> _Scored:
    loss, setting, is_scaled, is_absolute = objective
    if loss.reduction is LOGISTIC:
        low, high = np.min(scorer.sample.bounds), np.max(scorer.sample.bounds)
        if low < 0 or high > 1:
            raise DataError(f"log_loss needs y from 0 to 1, but it goes from {low} to {high}")
    if not is_scaled and loss.reduction is not MOMENTS:
        return _Scored(scorer.scores(loss, setting))

    with np.errstate(all="ignore"):
        lines, (mean, _, variation) = linear_scaling.fit_lines(scorer), scorer.sample.moments
        offsets = (lines.offset + mean, 0.0) if is_absolute else (lines.offset, mean)
        scaling = linear_scaling.scaling(lines.slope, lines.centre, *offsets)
        if loss.reduction is MOMENTS:
            total = abs(lines.correlation) if is_scaled else lines.correlation
        elif loss.reduction is not L2:
            total = scorer.totals(loss.reduction, setting, scaling)[..., 0]
        elif (is_close := lines.squares < MIN_SHARE * variation).any():
            exact = scorer.totals(L2, setting, scaling, rare=True)[..., 0]
            total = np.where(is_close, exact, lines.squares)
        else:
            total = lines.squares
        if is_scaled:  # by a line that float64 must be able to hold
            is_lost = (abs(lines.slope) < _MIN_SLOPE) & (lines.correlation != 0)
            total = np.where(np.isfinite(lines.slope) & ~is_lost, total, np.nan)
    values = loss.finish_on_host(total[..., None], scorer.normalizers(loss))[..., 0]
    return _Scored(values, lines, scaling)


def _gradient(
    scorer: Scorer,
    formulas: Formulas,
    reduction: Reduction,
    setting: float,
    scaling: Floats | None,
    factors: Floats,
) -> Floats:
    """Differentiate each formula's total, as `Gram` has it, and multiply that by its factor."""
    count, result = formulas.count, np.zeros((formulas.count, formulas.width))
    if not result.size:
        return result
    parameters = scorer.parameters
    derived = scorer.under(
        by_parameters(formulas, scorer.job.plan, marks_constant_rows=True), parameters
    )
    occurs, gram = derived.output_map() > 0, Gram(gradient=reduction)
    problems = Problems.of(
        gram,
        np.arange(count),
        occurs.sum(1),
        np.array(np.broadcast_to(parameters, (count, parameters.shape[1])), order="C"),
        np.tile(UNSCALED, (count, 1)) if scaling is None else scaling,
    )
    scorer.arguments.progress.expect(count * scorer.sample.rows)
    sums = np.delete(derived.products(gram, problems, setting), problems.offsets[1:] - 1)
    with np.errstate(all="ignore"):
        result[occurs] = sums * factors.repeat(problems.widths)
    return result
