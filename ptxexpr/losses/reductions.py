"""The reductions that the engines take over the rows in float64, instead of storing predictions.

A prediction that is not finite must make some total not finite, which is how it is detected.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ptxexpr.ops.compositions import maximum, sign
from ptxexpr.ops.machine import Real, clamp, fma, square, where
from ptxexpr.ops.polynomials import exp, log


@dataclass(frozen=True, eq=False)
class Reduction:
    """Defines the terms that each row contributes to a few totals, and how they are merged."""

    name: str
    terms: Callable[[Real, Real, Real], Sequence[Real]]  # takes (prediction, target, setting)
    count: int = 1  # the number of terms, and so of totals
    is_max: bool = False  # whether a total is the largest term, and not the weighted sum
    d: Callable[[Real, Real, Real], Real] | None = None  # ∂term/∂prediction, if there is one term
    codes: frozenset[int] = frozenset()  # the codes of a user's formula's nodes

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self.name.upper()

    def merge(self, total: Real, term: Real, weight: Real | None = None) -> Real:
        """Merge a term into a total that starts at 0. A weight of 1 gives the same bits as none."""
        if self.is_max:
            return maximum(total, term)
        return total + term if weight is None else fma(weight, term, total)


# The coefficients with which `rescale` changes nothing, not even the sign of a zero.
UNSCALED = 1.0, 0.0, -0.0, 0.0


def rescale(
    p: Real, y: Real, slope: Real, centre: Real, intercept: Real, y_mean: Real
) -> tuple[Real, Real]:
    """Return a prediction and its target under linear scaling.

    Both are centred first, to avoid cancellation. `intercept` is the small offset that remains.
    """
    return fma(p - centre, slope, intercept), y - y_mean


def _huber(error: Real, delta: Real) -> Real:
    clipped = where(error > delta, delta, error)
    return clipped * fma(clipped, -0.5, error)


def _logistic(logit: Real, y: Real) -> Real:
    """Compute -y·log(σ) - (1 - y)·log(1 - σ), for σ = 1/(1 + e^-logit), which is never formed."""
    decay = exp(-abs(logit))
    rounded = 1 + decay
    log1p = log(rounded) + (decay - (rounded - 1)) / rounded
    return fma(logit, where(logit > 0, 1 - y, -y), log1p)


def _logistic_derivative(logit: Real, y: Real, _: Real) -> Real:
    """Compute σ - y, from whichever of σ and 1 - σ is small."""
    decay = exp(-abs(logit))
    small = decay / (1 + decay)
    return where(logit > 0, 1 - y - small, small - y)


L2 = Reduction("l2", lambda p, y, _: [square(p - y)], d=lambda p, y, _: 2 * (p - y))
L1 = Reduction("l1", lambda p, y, _: [abs(p - y)], d=lambda p, y, _: sign(p - y))
LINF = Reduction("linf", lambda p, y, _: [abs(p - y)], is_max=True)
HUBER = Reduction(
    "huber",
    lambda p, y, delta: [_huber(abs(p - y), delta)],
    d=lambda p, y, delta: clamp(p - y, delta),
)
LOGISTIC = Reduction("logistic", lambda p, y, _: [_logistic(p, y)], d=_logistic_derivative)
MOMENTS = Reduction("moments", lambda p, y, _: [p, p * p, p * y, abs(p)], count=4)
