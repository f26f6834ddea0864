"""Define the partial derivatives that are too long to write inline in `ops.registry`.

A partial derivative takes the operator's result `y`, and then its operands. It is only ever traced
to IR, so `call` here names an operator of the registry and not a C function.

Each keeps its relative accuracy where the textbook form cancels, as 1 - tanh(x)² does. Each is NaN
outside its operator's domain, and 0 at an infinity where the operator has a finite limit.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from ptxexpr.ops.machine import Flag, Real, call, floor, isnan, sqrt, square, where

# The asymptotic series of digamma: B(2n)/2n for n = 7 down to 1, with B the Bernoulli numbers.
_DIGAMMA = 1 / 12, -691 / 32760, 1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12
_DIGAMMA_SHIFT = 10  # added to the argument, which makes the first omitted term at most 4e-17
_ERFCX_LEVELS = 24  # of the continued fraction, which is then right to 53 bits above 4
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


def _digamma_rise(x: Real, step: Real) -> Real:
    """Return ψ(x + step) - ψ(x), as ψ(x) is ψ(x + 1) - 1/x."""
    return call("digamma_step", x, step, x) + step / (x + step) / x


def _reciprocal_slope(pole: Real, p: Real, q: Real) -> Real:
    """Return (-1)^pole·beta(p, q), the slope of a ratio of gammas where its divisor has a pole."""
    return (1 - 4 * call("frac", 0.5 * pole)) * call("beta", p, q)


def _is_pole(x: Real) -> Flag:
    return (x <= 0) & (floor(x) == x)


def beta(y: Real, a: Real, b: Real) -> tuple[Real, Real]:
    total = a + b
    # Where gamma(a + b) has a pole the result is 0, and its slope is that of 1/gamma, scaled.
    residue = (1 - 4 * call("frac", 0.5 * total)) * call("factorial", -total)
    at_zero = residue * call("gamma", a) * call("gamma", b)
    is_zero = _is_pole(total) & (y == 0)
    return where(is_zero, at_zero, -y * _digamma_rise(a, b)), where(
        is_zero, at_zero, -y * _digamma_rise(b, a)
    )


def binomial(y: Real, n: Real, k: Real) -> tuple[Real, Real]:
    """Return the partials. Where gamma(k + 1) or gamma(n - k + 1) has a pole, take their limits."""
    rest = n - k
    by_rest, by_k = (
        where(_is_pole(x + 1), _reciprocal_slope(x + 1, n + 1, -x), 0) for x in (rest, k)
    )
    # For a whole k it is a polynomial in n, and is ±binomial(k - n - 1, k), which has no pole here.
    is_mirrored = (n < 0) & (floor(k) == k)
    by_n = -y * where(is_mirrored, _digamma_rise(-n, k), call("digamma_step", n, -k, n))
    difference = call("digamma_step", n, -k, k)
    is_zero = _is_pole(rest + 1) & (y == 0)  # as rounding may have put `rest` on the pole
    return (
        where(_is_pole(k + 1), 0, where(is_zero, by_rest, by_n)),
        where(is_zero | _is_pole(k + 1), by_k - by_rest, y * difference),
    )


def erfcx(y: Real, x: Real) -> Real:
    """Return 2xy - 2/√π, which for a large x cancels, and is -2y times a continued fraction."""
    fraction = x
    for k in range(_ERFCX_LEVELS, 1, -1):
        fraction = x + (k / 2) / fraction
    return where(x > 4, -y / fraction, 2 * x * y - 2 / math.sqrt(math.pi))


def lambertw(y: Real, x: Real, _: Real) -> tuple[Real, float]:
    return where(y == 0, 1, y / (1 + y) / x), 0


def bessel(name: str, lower: int, higher: int) -> Callable[..., tuple[float, Real]]:
    """Build the partials of a Bessel function, from the signs of its two neighbouring orders."""
    return lambda y, n, x: (
        0,
        lower / 2 * call(name, n - 1, x) + higher / 2 * call(name, n + 1, x),
    )


def larger(a: Real, b: Real) -> tuple[Real, Real]:
    """Return the partials of max(a, b): (1, 0), (0, 1), or (½, ½) for a tie."""
    first = call("heaviside", a - b, 0.5)
    return first, 1 - first


def clip(y: Real, x: Real, low: Real, high: Real) -> tuple[Real, Real, Real]:
    """Return the partials of min(max(x, low), high). A tie goes to the earlier operand."""
    is_lowered, is_raised = defined(y, call("gt", call("max", x, low), high)), call("lt", x, low)
    return (1 - is_lowered) * (1 - is_raised), (1 - is_lowered) * is_raised, is_lowered


def branches(condition: Real) -> tuple[float, Real, Real]:
    """Return the partials of where(condition, yes, no)."""
    otherwise = call("eq", condition, 0)
    return 0, 1 - otherwise, otherwise


def _polynomial(x: Real, coefficients: tuple[float, ...]) -> Real:
    first, second, *rest = coefficients
    return functools.reduce(lambda total, c: total * x + c, rest, first * x + second)
