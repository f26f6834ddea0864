"""Reads a loss as a likelihood, so that a formula's fit and its size can be weighed in nats."""

import math
from typing import Any, NamedTuple

import numpy as np

import ptxexpr as px
from ptxexpr.ir.program import Floats
from ptxexpr.search.problem import Problem, Rows

_SQUARES = "mse", "rmse", "r2", "pearson"
_EXACT, _EXACT_IN_FLOAT32 = 3e-14, 2e-7  # residuals, as shares of y's size
_SEARCHED_IN_FLOAT32 = 3e-6  # the least residual that tells formulas apart, as one of its spread
_NEVER_EXACT = 1e-4  # of its spread, however large an offset y has
_CERTAIN = 1e-3  # nats over all the rows, below which the labels are predicted exactly
_MAX_REPEATS = 4  # of the average row, up to which whole weights count as observations
_STEP = 1e-3  # of the differences that give a loss's slope and curvature


class Likelihood(NamedTuple):
    """Turns a loss into a misfit, which is nats for each observation.

    Most losses measure errors of an unknown scale, and their misfit is `power`·log(loss - least).
    The rest, such as "log_loss", are negative log-likelihoods already, and have a `power` of 0.
    """

    options: dict[str, Any]  # the `loss` and `delta` that the search scores by
    dialect: Any
    power: float
    least: float  # the loss of a perfect model
    exact: float  # the excess over that below which a fit is exact
    rounding: float  # the excess below which float32 cannot tell formulas apart
    observations: float
    start: float  # a constant prediction from which a fit can begin

    @staticmethod
    def of(problem: Problem, rows: Rows) -> "Likelihood":
        """Study the loss at y itself."""
        (_, y, weights), loss = rows, problem.loss
        named = loss if isinstance(loss, str) else None
        options = {"loss": "mse" if named in _SQUARES else loss, "delta": problem.delta}
        errors = _least_errors(y, weights)
        scoring = options | {"dialect": problem.dialect}
        least, *others = _score(y[:, None] + [0, *errors], y, weights, **scoring).tolist()
        # Whole weights count repeats. Any others say only how much the rows matter to each other.
        count = float(weights.sum() if (weights == weights.round()).all() else len(y))
        has_scale = named in (*_SQUARES, "mae", "huber") or min(others[2:]) > least > -math.inf
        if named in ("log_loss", "poisson") or not has_scale:
            exact = _CERTAIN / count if named == "log_loss" else -math.inf
            mean = np.average(y, weights=weights)
            start = math.log(max(mean, 1 / count)) if named == "poisson" else 0.0
            return Likelihood(options, problem.dialect, 0.0, 0.0, exact, exact, count, start)
        exact, rounding = (max(each - least, 4e-16 * abs(least), 1e-300) for each in others[:2])
        count = min(max(count / max(weights.min(), 1), len(y)), _MAX_REPEATS * len(y))
        power, start = 1.0 if named == "mae" else 0.5, float(np.median(y))
        return Likelihood(options, problem.dialect, power, least, exact, rounding, count, start)

    @property
    def is_squares(self) -> bool:
        return isinstance(loss := self.options["loss"], str) and loss == "mse"

    def is_exact(self, loss: float) -> bool:
        return loss - self.least <= self.exact

    def misfit(self, losses: Any, *, in_float32: bool = False) -> Any:
        excess = np.maximum(losses - self.least, self.rounding if in_float32 else self.exact)
        return self.power * np.log(excess) if self.power else excess

    def linearised(self, predictions: Floats, y: Floats) -> tuple[Floats, Floats]:
        """Return the least-squares problem that stands for the loss near some predictions.

        That is each row's residual and weight, as in iteratively reweighted least squares. The
        weights are the loss's curvature.
        """
        if self.is_squares:
            return y - predictions, np.full(len(y), 2.0)
        distances = np.abs(y - predictions)
        step = (0.1 * np.median(distances) or distances.mean() or 1.0) if self.power else _STEP
        nearby = predictions[:, None] + [-step, 0, step]
        before, at, after = _score(
            nearby, y, None, by_row=True, dialect=self.dialect, **self.options
        )
        slopes, curvatures = (after - before) / (2 * step), (after + before - 2 * at) / step**2
        if self.power:
            curvatures = np.maximum(curvatures, np.abs(slopes) / np.maximum(distances, step))
        slopes, curvatures = np.nan_to_num([slopes, curvatures], posinf=0, neginf=0)
        curvatures = np.maximum(curvatures, 0.01 * np.abs(curvatures).mean() or 1.0)
        return -slopes / curvatures, curvatures


def _least_errors(y: Floats, weights: Floats) -> list[float]:
    """Return the largest error that is exact, the least that float32 shows, and ± a small one."""
    roots = np.sqrt(weights / weights.sum())
    size, spread = (float(np.hypot.reduce(roots * a, initial=0)) for a in (y, y - np.median(y)))
    is_single = size < 1e38 and (y.astype("f4") == y).all() and (y != y.round()).any()
    exact = min((_EXACT_IN_FLOAT32 if is_single else _EXACT) * size, _NEVER_EXACT * spread)
    shown, step = (
        max(_SEARCHED_IN_FLOAT32 * spread, _EXACT_IN_FLOAT32 * size),
        _STEP * (spread or 1),
    )
    return [max(exact, 1e-150), max(shown, 1e-150), step, -step]


def _score(predictions: Floats, y: Floats, weights: Floats | None, **options: Any) -> Any:
    """Score each column of a matrix as a prediction."""
    names = [f"p{column}" for column in range(predictions.shape[1])]
    with px.Dataset(predictions, y, weights, variables=names, device="cpu") as data:
        return px.score(names, data, **options)
