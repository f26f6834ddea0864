"""What the engines total over the rows in place of storing predictions, always in float64.

A prediction that is not finite must make some total so, which is how it is noticed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ptxexpr.ops.compositions import maximum, sign
from ptxexpr.ops.machine import Real, clamp, fma, square, where
from ptxexpr.ops.polynomials import exp, log


@dataclass(frozen=True, eq=False)
class Reduction:
    name: str
    terms: Callable[[Real, Real, Real], Sequence[Real]]  # of a prediction, a target and a setting
    count: int = 1
    largest: bool = False  # whether a total is the largest term, and not the weighted sum
    d: Callable[[Real, Real, Real], Real] | None = None  # its one term's, by the prediction
    codes: frozenset[int] = frozenset()  # the table's operators that it needs, if it is a user's

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self.name.upper()

    def merge(self, total: Real, term: Real, weight: Real | None = None) -> Real:
        """Totals start at 0. A weight of 1 gives the same bits as none."""
        if self.largest:
            return maximum(total, term)
        return total + term if weight is None else fma(weight, term, total)


# The numbers with which `rescale` changes nothing, not even the sign of a zero.
UNSCALED = 1.0, 0.0, -0.0, 0.0


def rescale(
    p: Real, y: Real, slope: Real, centre: Real, rest: Real, level: Real
) -> tuple[Real, Real]:
    """A prediction and its target under linear scaling.

    Both lose their large offsets first, and `rest` is the small one that is then left.
    """
    return fma(p - centre, slope, rest), y - level


def _huber(size: Real, delta: Real) -> Real:
    near = where(size > delta, delta, size)
    return near * fma(near, -0.5, size)


def _logistic(logit: Real, y: Real) -> Real:
    """-y·log(σ) - (1 - y)·log(1 - σ), for σ = 1/(1 + e^-logit), which is never formed."""
    decay = exp(-abs(logit))
    rounded = 1 + decay
    log1p = log(rounded) + (decay - (rounded - 1)) / rounded
    return fma(logit, where(logit > 0, 1 - y, -y), log1p)


def _logistic_slope(logit: Real, y: Real, _: Real) -> Real:
    """σ - y, from whichever of σ and 1 - σ is small."""
    decay = exp(-abs(logit))
    small = decay / (1 + decay)
    return where(logit > 0, 1 - y - small, small - y)


L2 = Reduction("l2", lambda p, y, _: [square(p - y)], d=lambda p, y, _: 2 * (p - y))
L1 = Reduction("l1", lambda p, y, _: [abs(p - y)], d=lambda p, y, _: sign(p - y))
LINF = Reduction("linf", lambda p, y, _: [abs(p - y)], largest=True)
HUBER = Reduction(
    "huber",
    lambda p, y, delta: [_huber(abs(p - y), delta)],
    d=lambda p, y, delta: clamp(p - y, delta),
)
LOGISTIC = Reduction("logistic", lambda p, y, _: [_logistic(p, y)], d=_logistic_slope)
MOMENTS = Reduction("moments", lambda p, y, _: [p, p * p, p * y, abs(p)], count=4)
