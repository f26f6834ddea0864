"""Constant-fold exp, log, sin and cos in float64, almost always correctly rounded.

Users expect exp(1) to be E and log(9)/log(3) to be 2, which `ops.polynomials` misses. A math
library gets those right, but the GPU's and the host's differ. These functions carry 70 bits or more
in double-double arithmetic, and give the same bits everywhere.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from ptxexpr.ops import polynomials as poly
from ptxexpr.ops.machine import FLOAT64, Bits, Format, Operand, Real, call, clamp, fma, where

# Taylor coefficients, lowest power first. _SIN and _COS are series in the square of the angle.
_EXP = [Fraction(1, math.factorial(n)) for n in range(19)]
_SIN, _COS = (
    [Fraction((-1) ** n, math.factorial(2 * n + odd)) for n in range(12)] for odd in (1, 0)
)
_DOUBLE_DOUBLE_TERMS = 6  # later terms are small enough to sum in plain float64
_NEAR_ZERO = 2.0**-30  # for |log(x)| below this, the polynomial is already almost exact


class _DoubleDouble(NamedTuple):
    """Represents the unevaluated sum high + low, where `high` is the rounded value."""

    high: Real
    low: Real

    @staticmethod
    def sum(a: Real, b: Operand) -> "_DoubleDouble":
        """Return a + b exactly, by Knuth's TwoSum."""
        high = a + b
        part = high - a
        return _DoubleDouble(high, (a - (high - part)) + (b - part))

    def plus(self, high: Operand, low: Operand) -> "_DoubleDouble":
        estimate = _DoubleDouble.sum(self.high, high)
        return _DoubleDouble.sum(estimate.high, estimate.low + self.low + low)

    def times(self, high: Real, low: Operand) -> "_DoubleDouble":
        """Multiply by high + low, without renormalising the result."""
        product = self.high * high
        return _DoubleDouble(
            product, fma(self.high, low, fma(self.low, high, fma(self.high, high, -product)))
        )


def _series(x: _DoubleDouble, coefficients: Sequence[Fraction]) -> _DoubleDouble:
    """Evaluate a polynomial, lowest power first, by Horner's rule."""
    tail = poly.horner(x.high, [float(c) for c in coefficients[: _DOUBLE_DOUBLE_TERMS - 1 : -1]])
    total = _DoubleDouble(tail, 0 * tail)
    for c in coefficients[_DOUBLE_DOUBLE_TERMS - 1 :: -1]:
        total = total.times(*x).plus(float(c), float(c - Fraction(float(c))))
    return total


def _reduce(x: Real, period: Sequence[float]) -> tuple[Bits, _DoubleDouble]:
    """Return k and r with x = k·period + r, where `period` is a sum of two or three terms."""
    (bits, k), (first, second, *third) = poly.nearest_multiple(x, period, FLOAT64), period
    product = k * -second
    error = fma(k, -sum(third), fma(k, -second, -product))
    return bits, _DoubleDouble(product, error).plus(fma(k, -first, x), 0)


def _exponential(x: Real) -> tuple[Bits, _DoubleDouble]:
    """Return k and e^x/2^k."""
    k, r = _reduce(clamp(x, poly.EXP_RANGE[FLOAT64]), poly.LN2[FLOAT64])
    return k, _series(r, _EXP)


def exp(x: Real) -> Real:
    k, power = _exponential(x)
    return poly.ldexp(power.high, k, FLOAT64)


def log(x: Real) -> Real:
    """Refine the polynomial's logarithm by one step of Newton's method."""
    estimate = poly.log(x)
    k, inverse = _exponential(-estimate)
    high, low = inverse.times(poly.ldexp(x, k, FLOAT64), 0)
    refined = estimate + ((high - 1) + low)
    return where((abs(estimate) > _NEAR_ZERO) & (abs(estimate) < math.inf), refined, estimate)


def _sine(x: Real, quadrants: int) -> Real:
    """Return sin(|x| + quadrants·π/2)."""
    k, r = _reduce(abs(x), poly.HALF_PI[FLOAT64])
    square, k = r.times(*r), k + quadrants
    high, low = _series(square, _SIN).times(*r)
    return poly.flip_sign(where(k.test(1), _series(square, _COS).high, high + low), k, 1, FLOAT64)


@poly.trigonometric(lambda x: call("sin", x))
def sin(x: Real, fmt: Format) -> Real:
    return poly.flip_sign(_sine(x, 0), Bits.of(x), fmt.bits - 1, fmt)


@poly.trigonometric(lambda x: call("cos", x))
def cos(x: Real, _: Format) -> Real:
    return _sine(x, 1)


FUNCTIONS = {"exp": exp, "log": log, "sin": sin, "cos": cos}
