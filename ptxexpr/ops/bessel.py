"""Compute Bessel functions of whole order, in the way of `ops.special`.

Orders 0 and -1 come from series. Y and K then recur upwards, which is stable for them, and for J
below x. The rest of J, and all of I, are products of ratios that recur downwards.
"""

import math
from collections.abc import Callable, Sequence

from ptxexpr.ops.const_math import LN2, exponential, ldexp, logarithm, shifted_sine
from ptxexpr.ops.const_special import EULER, INVERSE_ROOT_PI
from ptxexpr.ops.double_double import Wide, branch, constant, in_float64, repeat
from ptxexpr.ops.gamma_family import is_odd
from ptxexpr.ops.machine import Real, copysign, floor, isnan, sqrt, where

MAX_ORDER = 1000  # orders must be below this in size, as a row's time grows with them

_TWO_OVER_PI = 0.6366197723675814, -3.935735335036497e-17
_MIN_HANKEL = 25  # here Hankel's expansion and the power series are both right to 70 bits
_MAX_K_SERIES = 4  # above this, the power series of K cancels too much
_MAX_MODIFIED = 1200.0  # above this, I is inf and K is 0 for every order
_SCALE = 700  # the power of 2 that keeps a recurrence in range while its result is

Pair = Sequence[Wide]  # the values for orders -1 and 0, unless a function says otherwise


def _power_series(x: Real, sign: int, *, second_kind: bool) -> Pair:
    """Return f'(x) and f(x), where f is the sum of t(k) = (sign·x²/4)^k/k!², which is J₀ or I₀.

    For the second kind, each t(k) has the weight log(x/2) + Euler's constant - (1 + … + 1/k).
    """
    one, zero = constant(x, 1), Wide.of(constant(x, 0))
    quarter = (Wide.of(x) * x).scaled(sign / 4)

    def add_term(k: Real, term: Wide, weight: Wide, slope: Wide, total: Wide) -> list[Real | Wide]:
        """Add the term k to f and to x·f'."""
        weighted = term * weight if second_kind else term
        slope = slope + weighted * (2 * k)
        if second_kind:
            slope, weight = slope + term, weight - Wide.of(one) / (k + 1)
        return [k + 1, term * quarter / ((k + 1) * (k + 1)), weight, slope, total + weighted]

    *_, slope, total = repeat(
        lambda k, term, *_: (abs(term.high) > 2.0**-80) & (abs(x) < _MIN_HANKEL),
        add_term,
        zero.high,
        Wide.of(one),
        logarithm(Wide.of(x)) - LN2 + EULER if second_kind else zero,
        zero,
        zero,
    )
    scale = _TWO_OVER_PI if second_kind and sign < 0 else 1
    return slope * scale / x, total * scale


def _hankel(x: Real, *, second_kind: bool) -> Pair:
    """Return J or Y from the asymptotic series P + iQ, turned by the angle x - π/4."""
    one = constant(x, 1)
    sine, cosine = shifted_sine(x, 0 * one), shifted_sine(x, one)
    u, v = (sine - cosine, -(sine + cosine)) if second_kind else (sine + cosine, sine - cosine)
    inverse = Wide.of(one / 8) / x

    def series(order: int) -> list[Wide]:
        def nest(k: Real, p: Wide, q: Wide) -> tuple[Real, Wide, Wide]:
            ratio = inverse * (4 * order - (2 * k - 1) * (2 * k - 1)) / k
            return k - 1, 1 - ratio * q, ratio * p

        terms = where(x >= _MIN_HANKEL, floor(8 + 1100 / x), 0)
        return repeat(lambda k, *_: k > 0, nest, terms, Wide.of(one), Wide.of(0 * one))[1:]

    (p0, q0), (p1, q1), amplitude = series(0), series(1), INVERSE_ROOT_PI / Wide.of(x).sqrt()
    return -(p1 * v + q1 * u) * amplitude, (p0 * u - q0 * v) * amplitude


def _upwards(n: Real, x: Real, pair: Pair, sign: int) -> Wide:
    """Return order n, by f(k + 1) = 2k/x·f(k) + sign·f(k - 1). It is NaN if it overflows."""
    *_, last = repeat(
        lambda k, *_: k < n,
        lambda k, before, last: (k + 1, last, Wide.of(2 * k) / x * last + before.scaled(sign)),
        constant(x, 0),
        *pair,
    )
    result: Wide = last
    return result


def _downwards(low: Real, high: Real, start: Real, x: Real, sign: int) -> Pair:
    """Return 2^_SCALE·f(high)/f(low), and the sum of f(k)/f(low) over k > low, for J or I.

    The ratio f(k)/f(k - 1) is taken as 0 beyond `start`, an error that soon dies out (Miller).
    """
    zero = Wide.of(constant(x, 0))

    def step(k: Real, ratio: Wide, product: Wide, total: Wide) -> tuple[Real, Wide, Wide, Wide]:
        ratio = Wide.of(x) / (ratio * (sign * x) + 2 * k)
        return k - 1, ratio, product.unless(k <= high, product * ratio), ratio * (total + 1)

    *_, product, total = repeat(
        lambda k, *_: k > low, step, floor(start), zero, zero + 2.0**_SCALE, zero
    )
    return product, total


def _of_any_order(n: Real, compute: Callable[[Real], Real], *, alternates: bool) -> Real:
    """Return `compute(|n|)`, negated for a negative odd n if it `alternates`."""
    is_order = (floor(n) == n) & (abs(n) < MAX_ORDER)
    value = compute(where(is_order, abs(n), 0))
    value = where((n < 0) & is_odd(n), -value, value) if alternates else value
    return where(is_order, value, math.nan)


def _first_kind(n: Real, x: Real, value: Real, at_infinity: float) -> Real:
    """Finish J or I, given its value at |x|."""
    value = where(x == 0, where(n == 0, 1, 0), where(abs(x) == math.inf, at_infinity, value))
    return where(isnan(x), x, value * where(is_odd(n), copysign(1, x), 1))


def _second_kind(x: Real, value: Real, at_zero: float) -> Real:
    """Finish Y or K, whose value is NaN at 0 and where it overflows."""
    return where(x == math.inf, 0, where(x >= 0, where(isnan(value), at_zero, value), math.nan))


def _oscillating(x: Real, *, second_kind: bool) -> Pair:
    return branch(
        x < _MIN_HANKEL,
        lambda: _power_series(x, -1, second_kind=second_kind),
        lambda: _hankel(x, second_kind=second_kind),
        2,
    )


@in_float64
def besselj(n: Real, x: Real) -> Real:
    def compute(n: Real) -> Real:
        size = abs(x)
        turn = where(size < n, floor(size), n)  # beyond which J decays with its order
        product, _ = _downwards(turn, n, where(turn < n, n + 16 + 4 * sqrt(n), 0), size, -1)
        value = _upwards(turn, size, _oscillating(size, second_kind=False), -1) * product
        return _first_kind(n, x, value.rounded() * 2.0**-_SCALE, 0)

    return _of_any_order(n, compute, alternates=True)


@in_float64
def bessely(n: Real, x: Real) -> Real:
    def compute(n: Real) -> Real:
        value = _upwards(n, x, _oscillating(x, second_kind=True), -1)
        return _second_kind(x, value.rounded(), -math.inf)

    return _of_any_order(n, compute, alternates=True)


@in_float64
def besseli(n: Real, x: Real) -> Real:
    def compute(n: Real) -> Real:
        size = where(abs(x) < _MAX_MODIFIED, abs(x), _MAX_MODIFIED)
        product, total = _downwards(0 * n, n, sqrt(n * n + 90 * size) + 16, size, 1)
        m, k = exponential(Wide.of(size))  # which is I₀ + 2·(I₁ + I₂ + …)
        value = ldexp((product * m / (total.scaled(2) + 1)).rounded(), k - _SCALE)
        return _first_kind(n, x, value, math.inf)

    return _of_any_order(n, compute, alternates=False)


def _scaled_k(x: Real) -> Pair:
    """Return K·e^x, from the downward recurrence of the confluent function U (Temme's method)."""
    wide, zero = Wide.of(x), Wide.of(constant(x, 0))

    def step(k: Real, ratio: Wide, total: Wide) -> tuple[Real, Wide, Wide]:
        ratio = 1 / ((wide + k).scaled(2) - ratio * ((k + 0.5) * (k + 0.5)))
        return k - 1, ratio, ratio * total * ((k - 0.5) * (k - 0.5)) / k + 1

    steps = where(x >= _MAX_K_SERIES, floor(14 + 260 / x), 0)
    _, ratio, total = repeat(lambda k, *_: k > 0, step, steps, zero, zero)
    k0 = 1 / (wide.scaled(2).sqrt() * INVERSE_ROOT_PI * total)
    return k0 * ((0.5 - ratio.scaled(0.25)) / x + 1), k0


@in_float64
def besselk(n: Real, x: Real) -> Real:
    size = where(x < _MAX_MODIFIED, x, _MAX_MODIFIED)
    is_small = size < _MAX_K_SERIES
    m, k = exponential(Wide.of(-size))

    def near() -> Pair:
        slope, total = _power_series(size, 1, second_kind=True)
        return slope, -total

    def far() -> Pair:
        before, last = (each * m.scaled(2.0**-_SCALE) for each in _scaled_k(size))
        return before, last

    def compute(n: Real) -> Real:
        value = _upwards(n, size, branch(is_small, near, far, 2), 1).rounded()
        return _second_kind(x, ldexp(value, where(is_small, 0, k + _SCALE)), math.inf)

    return _of_any_order(n, compute, alternates=False)
