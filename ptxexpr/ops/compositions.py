"""Functions that C lacks, composed so that they stay accurate over their whole range.

The textbook identities do not: 1/cosh(x) is 0 where sech(x) is still a subnormal number, and
acos(1/x) loses half its digits near 1.
"""

import math

from ptxexpr.ops.machine import Real, call, copysign, floor, fma, isnan, patch, sqrt, where
from ptxexpr.ops.polynomials import exp, log, sin

# Beyond these, 1 + x² rounds to 1 or to x² in either format.
_TINY, _HUGE = 2.0**-30, 2.0**30
_NEGLIGIBLE = 2.0**-27


def sign(x: Real) -> Real:
    return where(x > 0, 1, where(x < 0, -1, abs(x)))


def heaviside(x: Real, at_zero: Real) -> Real:
    return where(x > 0, 1, where(x < 0, 0, where(x == 0, at_zero, x)))


def minimum(a: Real, b: Real) -> Real:
    return where((a < b) | isnan(a), a, b)


def maximum(a: Real, b: Real) -> Real:
    return where((a > b) | isnan(a), a, b)


def mod(a: Real, b: Real) -> Real:
    rest = call("fmod", a, b)
    return where(rest == 0, copysign(0, b), where((rest < 0) ^ (b < 0), rest + b, rest))


def floordiv(a: Real, b: Real) -> Real:
    """The quotient that belongs to `mod`. floor(a/b) is not it: a/b may round up to a whole."""
    rest = call("fmod", a, b)
    nearly = (a - rest) / b - where((rest != 0) & ((rest < 0) ^ (b < 0)), 1, 0)
    below = floor(nearly)
    whole = where(nearly - below > 0.5, below + 1, below)
    return where(b == 0, a / b, copysign(whole, a / b))


def hypot(a: Real, b: Real) -> Real:
    """libdevice can overflow for the largest float64, however small the other side is."""
    a, b = abs(a), abs(b)
    return where(b < a * _NEGLIGIBLE, a, where(a < b * _NEGLIGIBLE, b, call("hypot", a, b)))


def sinc(x: Real) -> Real:
    return where(x == 0, 1, where(abs(x) == math.inf, 0, sin(x) / x))


def acot(x: Real) -> Real:
    return call("atan", 1 / (x + 0))  # adding 0 makes -0 into 0


def asec(x: Real) -> Real:
    angle = call("atan", sqrt(fma(x, x, -1)))
    return where(x < 0, math.pi - angle, angle)


def acsc(x: Real) -> Real:
    cotangent = where(abs(x) > _HUGE, abs(x), sqrt(fma(x, x, -1)))
    return copysign(call("atan", 1 / cotangent), x)


def coth(x: Real) -> Real:
    return copysign(1 + 2 / call("expm1", 2 * abs(x)), x)


def sech(x: Real) -> Real:
    decay = exp(-abs(x))
    return 2 * decay / fma(decay, decay, 1)


def csch(x: Real) -> Real:
    return copysign(2 * exp(-abs(x)) / call("expm1", -2 * abs(x)), x)


def acoth(x: Real) -> Real:
    return copysign(0.5 * call("log1p", 2 / (abs(x) - 1)), x)


def asech(x: Real) -> Real:
    usual = call("log1p", (1 - x + sqrt(fma(-x, x, 1))) / x)
    return patch(x < _TINY, lambda: math.log(2) - log(x), usual)


def acsch(x: Real) -> Real:
    size = abs(x)
    return copysign(
        patch(size < _TINY, lambda: math.log(2) - log(size), call("asinh", 1 / size)), x
    )


def loggamma(x: Real) -> Real:
    return where(x < 0, math.nan, call("lgamma", x))
