"""exp, log, sin and cos for constants: in float64, and all but always correctly rounded.

Users expect exp(1) to be E and log(9)/log(3) to be 2, which the polynomials miss. A math library
gets those, but the GPU's and the host's differ. These carry 70 bits or more in pairs of numbers,
and are the same everywhere.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from ptxexpr.ops import polynomials as poly
from ptxexpr.ops.machine import FLOAT64, Bits, Format, Operand, Real, call, clamp, fma, where

# Taylor's, from the lowest power. The last two are in the square of the angle.
_EXP = [Fraction(1, math.factorial(n)) for n in range(19)]
_SIN, _COS = (
    [Fraction((-1) ** n, math.factorial(2 * n + odd)) for n in range(12)] for odd in (1, 0)
)
_WIDE_TERMS = 6  # after which a term is too small for its rounding to matter
_NEAR_ZERO = 2.0**-30  # of a logarithm, whose polynomial is then all but exact


class _Pair(NamedTuple):
    """Their sum, of which `high` is the rounded value."""

    high: Real
    low: Real

    @staticmethod
    def sum(a: Real, b: Operand) -> "_Pair":
        high = a + b
        part = high - a
        return _Pair(high, (a - (high - part)) + (b - part))

    def plus(self, high: Operand, low: Operand) -> "_Pair":
        rough = _Pair.sum(self.high, high)
        return _Pair.sum(rough.high, rough.low + self.low + low)

    def times(self, high: Real, low: Operand) -> "_Pair":
        """Not yet rounded into `high`."""
        product = self.high * high
        return _Pair(
            product, fma(self.high, low, fma(self.low, high, fma(self.high, high, -product)))
        )


def _series(x: _Pair, coefficients: Sequence[Fraction]) -> _Pair:
    tail = poly.horner(x.high, [float(c) for c in coefficients[: _WIDE_TERMS - 1 : -1]])
    total = _Pair(tail, 0 * tail)
    for c in coefficients[_WIDE_TERMS - 1 :: -1]:
        total = total.times(*x).plus(float(c), float(c - Fraction(float(c))))
    return total


def _reduce(x: Real, period: Sequence[float]) -> tuple[Bits, _Pair]:
    (bits, k), (first, second, *third) = poly.periods(x, period, FLOAT64), period
    product = k * -second
    error = fma(k, -sum(third), fma(k, -second, -product))
    return bits, _Pair(product, error).plus(fma(k, -first, x), 0)


def _exponential(x: Real) -> tuple[Bits, _Pair]:
    """k and e^x/2^k."""
    k, r = _reduce(clamp(x, poly.EXP_RANGE[FLOAT64]), poly.LN2[FLOAT64])
    return k, _series(r, _EXP)


def exp(x: Real) -> Real:
    k, power = _exponential(x)
    return poly.scaled(power.high, k, FLOAT64)


def log(x: Real) -> Real:
    """One step of Newton's method."""
    rough = poly.log(x)
    k, inverse = _exponential(-rough)
    high, low = inverse.times(poly.scaled(x, k, FLOAT64), 0)
    better = rough + ((high - 1) + low)
    return where((abs(rough) > _NEAR_ZERO) & (abs(rough) < math.inf), better, rough)


def _sine(x: Real, quarters: int) -> Real:
    """Of |x| and so many quarter turns more."""
    k, r = _reduce(abs(x), poly.HALF_PI[FLOAT64])
    square, k = r.times(*r), k + quarters
    high, low = _series(square, _SIN).times(*r)
    return poly.flip(where(k.test(1), _series(square, _COS).high, high + low), k, 1, FLOAT64)


@poly.circular(lambda x: call("sin", x))
def sin(x: Real, fmt: Format) -> Real:
    return poly.flip(_sine(x, 0), Bits.of(x), fmt.bits - 1, fmt)


@poly.circular(lambda x: call("cos", x))
def cos(x: Real, _: Format) -> Real:
    return _sine(x, 1)


FUNCTIONS = {"exp": exp, "log": log, "sin": sin, "cos": cos}
