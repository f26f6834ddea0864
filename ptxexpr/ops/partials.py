"""The partial derivatives that are too long for the table.

A partial derivative is a function of the operator's result and then its operands. It is only ever
written out as IR, so `call` here names an operator of the table.

Each keeps its relative accuracy where the textbook form cancels, as 1 - tanh(x)² does. Each is NaN
outside its operator's domain, and 0 where the operator levels off at an infinity.
"""

import functools
import math
from typing import NamedTuple

from ptxexpr.ops.machine import Real, call, floor, isnan, sqrt, square, where

# B(2n)/2n for n = 7 down to 1, with Bernoulli's numbers. The next term is 4e-17 at `_FAR_ENOUGH`.
_DIGAMMA = 1 / 12, -691 / 32760, 1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12
_FAR_ENOUGH = 10
# The Taylor series of sinc'(x)/x in x², highest power first. The next term is 8e-19 at 1.
_SINC = tuple((-1) ** n * 2 * n / math.factorial(2 * n + 1) for n in range(9, 0, -1))


class Factors(NamedTuple):
    """A partial derivative that joins the chain a factor at a time, as it alone could underflow."""

    first: Real
    second: Real


def defined(y: Real, partial: Real | float) -> Real:
    return where(isnan(y), y, partial)


def log(y: Real, x: Real, scale: float = 1) -> Real:
    # x exceeds its logarithm, so this is `defined`, in instructions that are faster.
    return scale / abs(call("max", x, y))


def logbase(y: Real, x: Real, base: Real) -> tuple[Real, Real]:
    scale = 1 / call("log", base)
    return defined(y, scale / abs(x)), -(y * scale / base)


def power(y: Real, a: Real, b: Real) -> tuple[Real, Real]:
    return call("times", b, call("pow", a, b - 1)), call("times", y, call("log", a))


def hypot(y: Real, a: Real, b: Real) -> tuple[Real, Real]:
    return where(a == 0, 0, a / y), where(b == 0, 0, b / y)


def atan2(_: Real, y: Real, x: Real) -> tuple[Real, Real]:
    size = call("hypot", x, y)
    far = size == math.inf
    return where(far, 0, x / size / size), where(far, 0, -y / size / size)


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
    far = call("times", 1 / x, call("cos", x) - y)
    return where(abs(x) < 1, x * _polynomial(x * x, _SINC), far)


def digamma(x: Real) -> Real:
    """Accurate beside 1 or itself, whichever is larger. NaN at its poles."""
    positive = where(x > 0, x, 1 - x)
    far = positive + _FAR_ENOUGH
    inverse = 1 / (far * far)
    value = call("log", far) - 0.5 / far - inverse * _polynomial(inverse, _DIGAMMA)
    for step in reversed(range(_FAR_ENOUGH)):
        value -= 1 / (positive + step)
    turn = x - floor(x + 0.5)
    reflected = where(turn == 0, math.nan, value - math.pi * call("cot", math.pi * turn))
    return where(x > 0, value, reflected)


def larger(a: Real, b: Real) -> tuple[Real, Real]:
    """1 for the larger operand and 0 for the other; or a half for each."""
    first = call("heaviside", a - b, 0.5)
    return first, 1 - first


def branches(condition: Real) -> tuple[float, Real, Real]:
    otherwise = call("eq", condition, 0)
    return 0, 1 - otherwise, otherwise


def _polynomial(x: Real, coefficients: tuple[float, ...]) -> Real:
    first, second, *rest = coefficients
    return functools.reduce(lambda total, c: total * x + c, rest, first * x + second)
