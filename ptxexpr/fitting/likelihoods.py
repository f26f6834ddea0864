"""Reads losses as negative log-likelihoods, which uncertainties and model selection need."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.data.grouped_sample import GroupSummary
from ptxexpr.data.sample import Summary
from ptxexpr.data.store import ColumnStore
from ptxexpr.errors import DataError, OptionError
from ptxexpr.frontend.source import Source
from ptxexpr.ir.program import LITERAL, Floats, Integers
from ptxexpr.losses.builtin import Objective
from ptxexpr.losses.reductions import L2, LOGISTIC, MOMENTS, POISSON, Reduction

_LEAST_VARIANCE = 1e-280  # for a y of 0; the rows divided by it must be finite


class Totals(NamedTuple):
    """Holds sums over the rows that have weight, for each group or formula."""

    rows: Floats
    weight: Floats
    squares: Floats  # of y, weighted
    log_weights: Floats
    log_factorials: Floats  # of y, weighted; 0 unless y is a count
    nonzeros: Floats  # how many y are not 0


class Likelihood(NamedTuple):
    """Takes a formula as a Gaussian's mean, as a logit, or as the log of a Poisson rate."""

    loss: str  # whose score is linear in the log-likelihood, or for "mse" in the variance

    @staticmethod
    def of(objective: Objective) -> "Likelihood":
        if (loss := _LOSSES.get(objective.loss.reduction)) is None:
            raise OptionError(
                "uncertainties and information criteria need a likelihood, which only least "
                "squares, 'log_loss' and 'poisson' are; for another loss, fit again with rows= "
                "drawn with replacement, and take the spread of the results"
            )
        return Likelihood(loss)

    def stabilised(self, source: Source) -> Source:
        """Apply the function whose squared slope is a row's Fisher information at unit variance.

        The information about the parameters is then JᵀJ, whatever curvature the solver uses.
        """
        if self.loss == "mse":
            return source
        count = len(source.program)
        half, two = (
            [("mul", LITERAL, np.full(count, factor), np.ones(count, np.bool_))]
            for factor in (0.5, 2.0)
        )
        source = source.append_operations(half).append_function("exp")
        source = source.append_function("atan") if self.loss == "log_loss" else source
        return source.append_operations(two)

    def evaluate(self, loss: Floats, totals: Totals, epsilon: float) -> tuple[Floats, Floats]:
        """Return -log L, and the factor from the weighted mean of JJᵀ to the information.

        A Gaussian has its likeliest variance, or else that of rounding y, so that exact fits tie.
        """
        if self.loss != "mse":
            return loss * totals.weight + totals.log_factorials, totals.weight
        floor = np.maximum(epsilon**2 * totals.squares / totals.weight, _LEAST_VARIANCE)
        precision = totals.rows / np.maximum(loss, floor)
        per_row = np.log(2 * np.pi / precision) + np.log(totals.weight) + 1
        return (totals.rows * per_row - totals.log_weights) / 2, precision

    def variance(self, loss: Floats, totals: Totals, rank: Integers) -> Floats:
        """Return the factor from the inverse of the weighted mean of JJᵀ to the covariance."""
        if self.loss != "mse":
            return 1 / totals.weight
        size = np.maximum(loss, totals.squares / totals.weight * np.finfo(np.float64).eps ** 2)
        if ((size < np.finfo(np.float64).tiny) & (totals.nonzeros > 0)).any():
            raise DataError("the residuals are too small to square in float64; rescale y")
        return np.where(totals.rows > rank, loss / (totals.rows - rank), np.inf)

    def observations(self, totals: Totals) -> Floats:
        """Count them. A Gaussian's weights are precisions, and the others' are frequencies."""
        return totals.rows if self.loss == "mse" else totals.weight

    def totals(self, summary: Summary, sums: Floats) -> Totals:
        """Join the rows' summary and their `sums`, with an entry for each group or else just one.

        A Gaussian's weights count only by their ratios, so they stay on the summary's scale.
        """
        known: Any = summary.rows, summary.exponent, summary.weight_sum
        if isinstance(summary, GroupSummary):
            known = summary.totals[:3]
        rows, exponent, weight, squares = np.atleast_1d(*known, summary.squares)
        if self.loss != "mse":
            return Totals(rows, np.ldexp(weight, exponent), squares, *sums)
        return Totals(rows, weight, squares, sums[0] - rows * exponent * math.log(2), *sums[1:])

    def sums(
        self, labels: NDArray[np.generic] | None, store: ColumnStore, _: None, rows: object
    ) -> Floats:
        """Sum the last three `Totals` of a store's rows, as (3, groups): by `labels`, or as one."""
        (y, weights), chosen = store.host_targets, store.weighted(rows)
        assert y is not None
        y, w = y[chosen], np.ones(len(chosen)) if weights is None else weights[chosen]
        factorials = np.zeros(len(y))
        if self.loss == "poisson":
            distinct, inverse = np.unique(y, return_inverse=True)
            factorials = np.array([math.lgamma(n + 1) for n in distinct.tolist()])[inverse]
        groups, count = np.zeros(y.shape, np.int32), 1
        if labels is not None:
            assert store.groups
            groups, count = store.groups.among(labels).numbers[chosen], len(labels)
        terms = np.log(w), w * factorials, y != 0
        return np.array([np.bincount(groups, each, count) for each in terms], np.float64)


_LOSSES: dict[Reduction, str] = {
    L2: "mse",
    MOMENTS: "mse",
    LOGISTIC: "log_loss",
    POISSON: "poisson",
}
