"""The reductions that the engines take over the rows in float64, instead of storing predictions.

A prediction that is not finite must make some total not finite, which is how it is detected.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ptxexpr.ops.compositions import maximum, sign
from ptxexpr.ops.machine import Real, clamp, fma, where
from ptxexpr.ops.polynomials import exp, log

_KINK_WIDTH = 1e-11  # relative to the target; see `secant`
_TINY = 1e-150  # whose reciprocal a sum still has room for
# A curvature that underflows would hide a parameter, so it is at least this share of the slope.
_LEAST_CURVATURE = 1e-8
# Where a term is straight or curves downwards near others that curve up, a row has this share of
# its `secant`. All of it would shorten the steps, which then converge only linearly.
LEAST_SECANT = 1e-3
_HUBER_REACH = 5  # in deltas: the residual beyond which a row has all of it
# A longer step down in the log of a rate would gain so much less than it promised as to seem poor.
_POISSON_STEP = 6


class Domain(NamedTuple):
    """Bounds the targets that a loss takes."""

    low: float
    high: float
    rule: str  # which an error states


PROBABILITIES = Domain(0, 1, "log_loss needs y from 0 to 1")
COUNTS = Domain(0, math.inf, "poisson needs y of 0 or more")


@dataclass(frozen=True, eq=False)
class Product(Real):
    """A term that remembers its factors, so that adding it to a total can be one operation."""

    factors: tuple[Real, Real]

    @staticmethod
    def of(a: Real, b: Real) -> "Product":
        return Product(a.machine, (a * b).handle, (a, b))


@dataclass(frozen=True, eq=False)
class Reduction:
    """Defines the terms that each row contributes to a few totals, and how they are merged."""

    name: str
    terms: Callable[[Real, Real, Real], Sequence[Real]]  # takes (prediction, target, setting)
    count: int = 1  # the number of terms, and so of totals
    is_max: bool = False  # whether a total is the largest term, and not the weighted sum
    d: Callable[[Real, Real, Real], Real] | None = None  # ∂term/∂prediction, if there is one term
    # For a fit that is not by least squares: that derivative, and a curvature that is not negative.
    newton: Callable[[Real, Real, Real], tuple[Real, Real]] | None = None
    domain: Domain | None = None
    codes: frozenset[int] = frozenset()  # the codes of a user's formula's nodes

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self.name.upper()

    def merge(self, total: Real, term: Real, weight: Real | None = None) -> Real:
        """Merge a term into a total that starts at 0. A weight of 1 gives the same bits as none."""
        if self.is_max:
            return maximum(total, term)
        if isinstance(term, Product):
            a, b = term.factors
            return fma(a if weight is None else weight * a, b, total)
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


def secant(slope: Real, p: Real, y: Real, term: Real | None = None) -> Real:
    """Return the curvature of the parabola that has this slope at p, and its minimum at y.

    That is the weight of iteratively reweighted least squares. It is bounded near y,
    so that one row on a kink cannot drown the others' sums. Given the row's `term`, the
    parabola falls by at least half of that, as a loss need not be least at y.
    """
    distance = fma(abs(y), _KINK_WIDTH, abs(p - y))
    if term is not None:
        distance = maximum(distance, abs(term / slope))
    return where(abs(p - y) > _TINY, abs(slope) / where(distance > _TINY, distance, 1), 0)


def _square(x: Real) -> Real:
    return Product.of(x, x)


def _absolute_newton(p: Real, y: Real, _: Real) -> tuple[Real, Real]:
    return (slope := sign(p - y)), secant(slope, p, y)


def _huber(error: Real, delta: Real) -> Real:
    clipped = where(error > delta, delta, error)
    return Product.of(clipped, fma(clipped, -0.5, error))


def _huber_newton(p: Real, y: Real, delta: Real) -> tuple[Real, Real]:
    """Reweight the far rows, which comes quickly from afar, but not those just past the corner."""
    error = abs(p - y)
    weight = delta / error * where(error > _HUBER_REACH * delta, 1, LEAST_SECANT)
    return clamp(p - y, delta), where(error > delta, weight, 1)


def _logistic(logit: Real, y: Real) -> Real:
    """Compute -y·log(σ) - (1 - y)·log(1 - σ), for σ = 1/(1 + e^-logit), which is never formed."""
    decay = exp(-abs(logit))
    rounded = 1 + decay
    log1p = log(rounded) + (decay - (rounded - 1)) / rounded
    return fma(logit, where(logit > 0, 1 - y, -y), log1p)


def _logistic_newton(logit: Real, y: Real, _: Real) -> tuple[Real, Real]:
    """Compute σ - y, from whichever of σ and 1 - σ is small, and σ·(1 - σ)."""
    decay = exp(-abs(logit))
    small = decay / (1 + decay)
    slope = where(logit > 0, 1 - y - small, small - y)
    return slope, fma(abs(slope), _LEAST_CURVATURE, small * (1 - small))


def _poisson_newton(log_rate: Real, y: Real, _: Real) -> tuple[Real, Real]:
    """Lower the curvature of a rate far above its count, which Newton divides by only e a step."""
    rate = exp(log_rate)
    curvature = where(
        rate > math.exp(_POISSON_STEP + 1) * (y + 1), rate * (1 / _POISSON_STEP), rate
    )
    return rate - y, fma(abs(rate - y), _LEAST_CURVATURE, curvature)


L2 = Reduction("l2", lambda p, y, _: [_square(p - y)], d=lambda p, y, _: 2 * (p - y))
L1 = Reduction(
    "l1", lambda p, y, _: [abs(p - y)], d=lambda p, y, _: sign(p - y), newton=_absolute_newton
)
LINF = Reduction("linf", lambda p, y, _: [abs(p - y)], is_max=True)
HUBER = Reduction(
    "huber",
    lambda p, y, delta: [_huber(abs(p - y), delta)],
    d=lambda p, y, delta: clamp(p - y, delta),
    newton=_huber_newton,
)
LOGISTIC = Reduction(
    "logistic",
    lambda p, y, _: [_logistic(p, y)],
    d=lambda p, y, setting: _logistic_newton(p, y, setting)[0],
    newton=_logistic_newton,
    domain=PROBABILITIES,
)
POISSON = Reduction(
    "poisson",
    lambda p, y, _: [fma(-y, p, exp(p))],
    d=lambda p, y, _: exp(p) - y,
    newton=_poisson_newton,
    domain=COUNTS,
)
MOMENTS = Reduction("moments", lambda p, y, _: [p, _square(p), Product.of(p, y), abs(p)], count=4)
