"""Compute the relatives of the gamma function, in the way of `ops.special`."""

import math

from ptxexpr.ops.const_math import LN2, exponential, ldexp, logarithm, reduced_sine
from ptxexpr.ops.const_special import MIN_STIRLING, lgamma, shifted_gamma, stirling, stirling_series
from ptxexpr.ops.double_double import Wide, branch, constant, in_float64, repeat, subroutine
from ptxexpr.ops.machine import Flag, Real, copysign, floor, isnan, where
from ptxexpr.ops.polynomials import horner

MAX_POLYGAMMA = 100  # orders must be below this, as a row's time grows with their square

_PI = math.pi, 1.2246467991473532e-16
_MAX_BETA = 4000.0  # if both arguments are above this, beta is far below the smallest float
# B(2k)/(2k)! for k from 11 down to 2, where B is Bernoulli's number.
_BERNOULLI = 854513 / 138, -174611 / 330, 43867 / 798, -3617 / 510, 7 / 6, -691 / 2730, 5 / 66
_BERNOULLI_TERMS = {
    k: number / math.factorial(2 * k)
    for k, number in zip(range(11, 1, -1), (*_BERNOULLI, -1 / 30, 1 / 42, -1 / 30), strict=True)
}


def is_odd(whole: Real) -> Flag:
    return 2 * floor(0.5 * whole) != whole


def _is_whole(x: Real) -> Flag:
    return floor(x) == x


@in_float64
def factorial(x: Real) -> Real:
    return where((x < 0) & _is_whole(x), math.nan, shifted_gamma(x, 1))


@subroutine
def _sin_pi(x: Wide) -> Wide:
    """Return sin(πx)/π, which is exactly 0 at whole numbers."""
    first = floor(x.high + 0.5)
    first = where(_is_whole(x.high), x.high, first)
    second = where(_is_whole(x.low), x.low, floor(x.low + 0.5))
    rest = Wide.of(x.high - first) + (x.low - second)
    half_sine = reduced_sine(rest.scaled(0.5) * _PI)
    value = (half_sine * (1 - half_sine * half_sine).sqrt()).scaled(2) / _PI
    value = value.unless(abs(rest.high) < 2.0**-60, rest)
    return value.unless(is_odd(first) ^ is_odd(second), -value)


def _log_size(x: Wide) -> Wide:
    result: Wide = logarithm(x.scaled(copysign(1, x.high)))
    return result


@subroutine
def _log_gamma(x: Wide) -> Wide:
    """Return log(gamma(x)), for x > 0."""
    s, product, k = stirling(x)
    result: Wide = s - logarithm(product) + Wide.of(k) * LN2
    return result


@in_float64
def log_abs_gamma(x: Real) -> Real:
    def reflected() -> list[Wide]:
        return [-(_log_size(_sin_pi(Wide.of(x))) + _log_gamma(1 - Wide.of(x)))]

    [value] = branch(x < 0, reflected, lambda: [Wide.of(lgamma(x))])
    return where((x <= 0) & _is_whole(x), math.inf, value.high)


def _log_beta(a: Wide, b: Wide) -> Wide:
    """Return log(beta(a, b)), for positive arguments, of which one may be huge.

    With p ≤ q it is log(gamma(p)) less log(gamma(q + p)/gamma(q)). Stirling's series gives the
    second without the cancellation of its two large terms.
    """
    p, q = a.unless(b.high < a.high, b), b.unless(b.high < a.high, a)
    p = p.unless(p.high > _MAX_BETA, _MAX_BETA)
    q, product = repeat(
        lambda q, _: (q.high < MIN_STIRLING) & (q.high > 0),
        lambda q, product: (q + 1, product * (_ratio(p, q) + 1)),
        q,
        Wide.of(constant(q.high, 1)),
    )
    t, total = p / q, q + p
    log1p_by_t = (logarithm(t + 1) / t).unless(
        t.high < 2.0**-22, 1 - t.scaled(0.5) + horner(t.high, (-1 / 4, 1 / 3, 0, 0))
    )
    growth = (p - t.scaled(0.5)) * log1p_by_t + p * (logarithm(total) - 1)
    growth = growth + (stirling_series(1 / total) - stirling_series(1 / q))
    result: Wide = _log_gamma(p) - growth + logarithm(product)
    return result


def _ratio(p: Wide, q: Wide) -> Wide:
    """Return p/q for numbers below 2^500, scaled so that the residual cannot underflow."""
    return p.scaled(2.0**500) / q.scaled(2.0**500)


def _signed_log_beta(a: Wide, b: Wide, total: Wide, shift: int) -> tuple[Wide, Real, Real]:
    """Return log|beta(a + shift, b + shift)|, its sign, and the order of its pole.

    `total` is a + b. A negative order is that of a zero. Unless the order is 0, the logarithm is
    that of the leading coefficient. Reflection makes every argument positive.
    """
    x, y, z = a + shift, b + shift, total + 2 * shift
    zero, is_left = constant(x.high, 0), [each.high <= 0 for each in (x, y, z)]

    def reflect(i: Real, log: Wide, sign: Real, order: Real) -> tuple[Real, Wide, Real, Real]:
        """Multiply by π/sin(πx) for each argument x on the left, or for the sum divide by that."""
        unshifted, power = a.unless(i == 1, b).unless(i == 2, total), where(i == 2, -1, 1)
        is_used = where(i == 0, x.high, where(i == 1, y.high, z.high)) <= 0
        factor = _sin_pi(unshifted)
        is_pole = factor.high == 0
        slope = where(is_odd(unshifted.high) ^ is_odd(unshifted.low), -1, 1)
        factor = factor.unless(is_pole, slope).scaled(where(i == 2, 1, (-1) ** shift))
        factor = factor.unless(~is_used, 1)
        log, sign = log - _log_size(factor).scaled(power), sign * copysign(1, factor.high)
        return i + 1, log, sign, order + where(is_used & is_pole, power, 0)

    is_reflected = is_left[0] | is_left[1]
    _, log, sign, order = repeat(
        lambda i, *_: is_reflected & (i < 3), reflect, zero, Wide.of(zero), zero + 1, zero
    )
    # Name the arguments so that x is on the left if either is. Then what remains is beta(x, y),
    # 1/(y·beta(1 - x, z)), beta(1 - z, y) or 1/((1 - z)·beta(1 - x, 1 - y)).
    x, y = x.unless(is_left[1], y), y.unless(is_left[1], x)
    are_both = is_left[0] & is_left[1]
    is_inverse = are_both | (is_reflected & ~is_left[2])
    first = x.unless(is_reflected, 1 - z.unless(is_inverse, x))
    direct = _log_beta(first, y.unless(is_inverse, z.unless(are_both, 1 - y)))
    inverse = -(direct + logarithm(y.unless(are_both, 1 - z)))
    return log + direct.unless(is_inverse, inverse), sign, order


def _exp(log: Wide) -> Real:
    m, k = exponential(log)
    return ldexp(m.high, k)


@in_float64
def beta(a: Real, b: Real) -> Real:
    log, sign, order = _signed_log_beta(Wide.of(a), Wide.of(b), Wide.of(a) + b, 0)
    at_pole = where((a == 0) | (b == 0), 1 / a + 1 / b, math.nan)
    value = where(order > 0, at_pole, where(order < 0, 0, sign * _exp(log)))
    at_infinity = where((a > 0) & (b > 0), 0, math.nan)
    return where(abs(a + b) < math.inf, value, at_infinity)


@in_float64
def binomial(n: Real, k: Real) -> Real:
    """Return 1/((n + 1)·beta(k + 1, n - k + 1)), or its limit in n."""
    log, sign, order = _signed_log_beta(Wide.of(k), Wide.of(n) - k, Wide.of(n), 1)
    factor, order = (Wide.of(n) + 1).unless(n == -1, 1), order - where(n == -1, 1, 0)
    value = sign * copysign(_exp(-(log + _log_size(factor))), factor.high)
    value = where(order > 0, 0, where(order < 0, math.nan, value))
    at_infinity = where(n == -math.inf, math.nan, where(k == 0, 1, where(k > 0, math.inf, 0)))
    value = where(abs(n - k) < math.inf, value, at_infinity)
    value = where((k < 0) & _is_whole(k), 0, value)
    return where((abs(k) < math.inf) & ~isnan(n), value, math.nan)


def _falling(n: Real, z: Wide) -> Wide:
    """Return n!/z^n, whose factors j/z keep it in range."""
    inverse = 1 / z
    _, product = repeat(
        lambda j, _: j <= n,
        lambda j, product: (j + 1, product * (inverse * j)),
        constant(n, 1),
        Wide.of(constant(n, 1)),
    )
    result: Wide = product
    return result


def _hurwitz(n: Real, x: Wide) -> Wide:
    """Return the sum of n!/(x + k)^(n + 1) over k ≥ 0, for x > 0, by Euler and Maclaurin's formula.

    For n = 0, where that diverges, return -digamma(x).
    """
    z, total = repeat(
        lambda z, _: (z.high < 20 + 2 * n) & (z.high > 0),
        lambda z, total: (z + 1, total + _falling(n, z) / z),
        x,
        Wide.of(constant(n, 0)),
    )
    inverse = 1 / z
    square, series = inverse.high * inverse.high, constant(n, 0)
    for k, coefficient in _BERNOULLI_TERMS.items():
        series = (series + coefficient) * ((n + (2 * k - 1)) * (n + (2 * k - 2)) * square)
    corrections = inverse * (inverse * (n + 1) * (Wide.of(constant(n, 1)) / 12 + series) + 0.5)
    tail = _falling(n - 1, z) / z * (corrections * n + 1)
    result: Wide = total + tail.unless(n == 0, corrections - logarithm(z))
    return result


def _polygamma_sum(n: Real, x: Wide) -> Wide:
    """Sum the terms from x on, which for x < 0 are those from f, and from 1 - f but not 1 - x."""
    zero, mirror, fraction = constant(n, 0), where(is_odd(n), 1, -1), _fraction(x)

    def add_sum(i: Real, total: Wide) -> tuple[Real, Wide]:
        start = x.unless(x.high < 0, fraction).unless(i == 1, 1 - fraction)
        sign = where(i == 0, 1, where(i == 1, mirror, -mirror))
        return i + 1, total + _hurwitz(n, start.unless(i == 2, 1 - x)).scaled(sign)

    count = where(x.high < 0, 3, 1)
    result: Wide = repeat(lambda i, _: i < count, add_sum, zero, Wide.of(zero))[1]
    return result


def _fraction(x: Wide) -> Wide:
    result: Wide = x - floor(x.high) - where(_is_whole(x.high), floor(x.low), 0)
    return result


def _polygamma(n: Real, x: Real) -> Real:
    total, mirror = _polygamma_sum(n, Wide.of(x)), where(is_odd(n), 1, -1)
    # A sum is NaN if it overflows, which it does only beside a pole.
    side = where(is_odd(n), 1, copysign(1, where(x > -0.5, x, x - floor(x + 0.5))))
    value = mirror * where(isnan(total.high), side * math.inf, total.high)
    value = where(x == 0, mirror * side * math.inf, value)
    value = where(x == math.inf, where(n == 0, x, 0), value)
    return where(isnan(x) | ((x < 0) & _is_whole(x)), math.nan, value)


@in_float64
def digamma(x: Real) -> Real:
    return _polygamma(constant(x, 0), x)


@in_float64
def polygamma(n: Real, x: Real) -> Real:
    is_order = _is_whole(n) & (n >= 0) & (n < MAX_POLYGAMMA)
    return where(is_order, _polygamma(where(is_order, n, 0), x), math.nan)


@in_float64
def digamma_step(a: Real, b: Real, c: Real) -> Real:
    """Return digamma(a + b + 1) - digamma(c + 1), with no sum and neither digamma rounded."""
    start, end, step = Wide.of(c) + 1, Wide.of(a) + 1 + b, Wide.of(a) - c + b

    def clearance(x: Wide) -> Real:
        """Return about the distance to the nearest pole."""
        fraction = _fraction(x)
        return where(x.high > 0, x.high, (fraction * (1 - fraction)).high)

    # Even in two words a very short step would cancel, so it takes the slope at its middle.
    is_short, zero = abs(step.high) < 2.0**-27 * clearance(start), constant(a, 0)
    first = end.unless(is_short, start + step.scaled(0.5))

    def add_sum(i: Real, total: Wide) -> tuple[Real, Wide]:
        term = _polygamma_sum(where(is_short, 1, 0), first.unless(i == 1, start))
        return i + 1, total + term.scaled(1 - 2 * i)

    _, total = repeat(lambda i, _: i < where(is_short, 1, 2), add_sum, zero, Wide.of(zero))
    value = where(is_short, (total * step).high, -total.high)
    value = where((clearance(start) == 0) | (clearance(end) == 0), math.nan, value)
    return where((a == math.inf) & (c == a) & (abs(b) < a), 0, value)
