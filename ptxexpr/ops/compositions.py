"""Compose the functions that C lacks, so that they stay accurate over their whole range.

The textbook identities do not: 1/cosh(x) is 0 where sech(x) is still a subnormal number, and
acos(1/x) loses half its digits near 1.
"""

import math

from ptxexpr.ops.machine import Real, call, copysign, floor, fma, isnan, slow_path, sqrt, where
from ptxexpr.ops.polynomials import exp, log, sin

_TINY = 2.0**-30  # below this, 1 + x² rounds to 1 in both formats
_HUGE = 2.0**30  # above this, 1 + x² rounds to x² in both formats
_NEGLIGIBLE = 2.0**-27  # if b/a is below this, hypot(a, b) rounds to a in both formats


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
    """Return the quotient that matches `mod`, unlike floor(a/b), where a/b may round up."""
    rest = call("fmod", a, b)
    quotient = (a - rest) / b - where((rest != 0) & ((rest < 0) ^ (b < 0)), 1, 0)
    lower = floor(quotient)
    rounded = where(quotient - lower > 0.5, lower + 1, lower)
    return where(b == 0, a / b, copysign(rounded, a / b))


def hypot(a: Real, b: Real) -> Real:
    """Return √(a² + b²), skipping the library call where one operand is negligible.

    libdevice's hypot can overflow for the largest float64, however small the other operand is.
    """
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
    result = call("log1p", (1 - x + sqrt(fma(-x, x, 1))) / x)
    return slow_path(x < _TINY, lambda: math.log(2) - log(x), result)


def acsch(x: Real) -> Real:
    abs_x = abs(x)
    return copysign(
        slow_path(abs_x < _TINY, lambda: math.log(2) - log(abs_x), call("asinh", 1 / abs_x)), x
    )


def loggamma(x: Real) -> Real:
    return where(x < 0, math.nan, call("lgamma", x))


def sigmoid(x: Real) -> Real:
    is_tail = x < -40  # where the result rounds to e^x, and e^-x may overflow
    power = exp(where(is_tail, x, -x))
    return where(is_tail, power, 1 / (1 + power))


def _log1p(x: Real) -> Real:
    """Return log(1 + x) for x in [0, 1], adding back what the rounding of the sum loses."""
    total = 1 + x
    return log(total) + (x - (total - 1)) / total


def softplus(x: Real) -> Real:
    return where(x > 0, x, 0) + _log1p(exp(-abs(x)))


def logaddexp(a: Real, b: Real) -> Real:
    high, low = maximum(a, b), minimum(a, b)
    gap = where(a == b, 0, low - high)  # as inf - inf is NaN
    # The exponential would magnify the gap's rounding error, so that is added back (TwoSum).
    part = gap - low
    error, decay = (low - (gap - part)) - (high + part), exp(gap)
    return high + _log1p(where(abs(error) < 1, fma(decay, error, decay), decay))


def clip(x: Real, low: Real, high: Real) -> Real:
    return minimum(maximum(x, low), high)


def round_to_even(x: Real) -> Real:
    whole = floor(abs(x))
    rest, is_odd = abs(x) - whole, 2 * floor(0.5 * whole) != whole
    return copysign(where((rest > 0.5) | ((rest == 0.5) & is_odd), whole + 1, whole), x)
