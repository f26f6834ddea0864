"""Scores formulas, with or without linear scaling."""

from typing import NamedTuple

import numpy as np

from ptxexpr.calls import linear_scaling
from ptxexpr.calls.linear_scaling import MIN_SHARE, Lines
from ptxexpr.calls.scorer import Scorer
from ptxexpr.errors import DataError
from ptxexpr.ir.program import Floats
from ptxexpr.losses.builtin import Objective
from ptxexpr.losses.reductions import L2, LOGISTIC, MOMENTS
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
    values, lines, _ = score_with_lines(scorer, objective)
    if lines is None:
        return (values,)
    y_mean, (slope, centre, offset, *_) = scorer.sample.moments.mean, lines
    with np.errstate(all="ignore"):
        intercept = y_mean - slope * centre + offset
        if not centred:
            return values, slope, intercept
        mean = centre - np.where(slope != 0, offset / slope, 0)
        return values, slope, intercept, mean, y_mean + (offset + slope * (mean - centre))


def score_with_lines(scorer: Scorer, objective: Objective) -> _Scored:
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
