"""Define the partial derivatives that are too long to write inline in `ops.registry`.

A partial derivative takes the operator's result `y`, and then its operands. It is only ever traced
to IR, so `call` here names an operator of the registry and not a C function.

Each keeps its relative accuracy where the textbook form cancels, as 1 - tanh(x)² does. Each is NaN
outside its operator's domain, and 0 at an infinity where the operator has a finite limit.
"""

import functools
import math
from typing import NamedTuple

from ptxexpr.ops.machine import Real, call, floor, isnan, sqrt, square, where

# The asymptotic series of digamma: B(2n)/2n for n = 7 down to 1, with B the Bernoulli numbers.
_DIGAMMA = 1 / 12, -691 / 32760, 1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12
_DIGAMMA_SHIFT = 10  # added to the argument, which makes the first omitted term at most 4e-17
# The Taylor series of sinc'(x)/x in x², highest power first. The next term is 8e-19 at 1.
_SINC = tuple((-1) ** n * 2 * n / math.factorial(2 * n + 1) for n in range(9, 0, -1))


class Factors(NamedTuple):
    """Holds a partial derivative as two factors, since their product alone could underflow.

    The chain rule multiplies the adjoint by each in turn.
    """

    first: Real
    second: Real


def defined(y: Real, partial: Real | float) -> Real:
    """Return `partial`, or NaN where the operator's result `y` is NaN."""
    return where(isnan(y), y, partial)


def log(y: Real, x: Real, scale: float = 1) -> Real:
    # x > log(x) and max propagates NaN, so this is a faster form of `defined`.
    return scale / abs(call("max", x, y))


def logbase(y: Real, x: Real, base: Real) -> tuple[Real, Real]:
    scale = 1 / call("log", base)
    return defined(y, scale / abs(x)), -(y * scale / base)


def power(y: Real, a: Real, b: Real) -> tuple[Real, Real]:
    return call("times", b, call("pow", a, b - 1)), call("times", y, call("log", a))


def hypot(y: Real, a: Real, b: Real) -> tuple[Real, Real]:
    return where(a == 0, 0, a / y), where(b == 0, 0, b / y)


def atan2(_: Real, y: Real, x: Real) -> tuple[Real, Real]:
    radius = call("hypot", x, y)
    is_infinite = radius == math.inf
    return where(is_infinite, 0, x / radius / radius), where(is_infinite, 0, -y / radius / radius)


def asin(x: Real) -> Real:
    return 1 / sqrt((1 - x) * (1 + x))


def acsc(x: Real) -> Real:
    return -(1 / abs(x) / sqrt((abs(x) - 1) * (abs(x) + 1)))


def atanh(y: Real, x: Real) -> Real:
    return defined(y, 1 / (1 - x) / (1 + x))


def tanh(x: Real) -> Real:
    decay = call("exp", -2 * abs(x))
    return 4 * decay / square(1 + decay)


def erf(x: Real) -> Real:
    return 2 / math.sqrt(math.pi) * call("exp", -(x * x))


def sinc(y: Real, x: Real) -> Real:
    closed_form = call("times", 1 / x, call("cos", x) - y)
    return where(abs(x) < 1, x * _polynomial(x * x, _SINC), closed_form)


def digamma(x: Real) -> Real:
    """Return ψ(x), with an error that is small relative to max(1, |ψ(x)|), and NaN at poles."""
    positive = where(x > 0, x, 1 - x)
    shifted = positive + _DIGAMMA_SHIFT
    inverse = 1 / (shifted * shifted)
    value = call("log", shifted) - 0.5 / shifted - inverse * _polynomial(inverse, _DIGAMMA)
    for step in reversed(range(_DIGAMMA_SHIFT)):
        value -= 1 / (positive + step)
    fraction = x - floor(x + 0.5)
    reflected = where(fraction == 0, math.nan, value - math.pi * call("cot", math.pi * fraction))
    return where(x > 0, value, reflected)


def larger(a: Real, b: Real) -> tuple[Real, Real]:
    """Return the partials of max(a, b): (1, 0), (0, 1), or (½, ½) for a tie."""
    first = call("heaviside", a - b, 0.5)
    return first, 1 - first


def clip(_: Real, x: Real, low: Real, high: Real) -> tuple[Real, Real, Real]:
    """Return the partials of min(max(x, low), high)."""
    (by_x, by_low), (by_high, by_max) = larger(x, low), larger(call("max", x, low), high)
    return by_x * by_max, by_low * by_max, by_high


def branches(condition: Real) -> tuple[float, Real, Real]:
    """Return the partials of where(condition, yes, no)."""
    otherwise = call("eq", condition, 0)
    return 0, 1 - otherwise, otherwise


def _polynomial(x: Real, coefficients: tuple[float, ...]) -> Real:
    first, second, *rest = coefficients
    return functools.reduce(lambda total, c: total * x + c, rest, first * x + second)
