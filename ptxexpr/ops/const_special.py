"""Constant-fold the C library's error and gamma functions, in the way of `ops.const_math`."""

import math
from collections.abc import Callable

from ptxexpr.ops.const_math import LN2, exponential, ldexp, logarithm
from ptxexpr.ops.double_double import Wide, constant, repeat, subroutine
from ptxexpr.ops.machine import Flag, Real, copysign, floor, fma, isnan, where
from ptxexpr.ops.polynomials import horner

INVERSE_ROOT_PI = 0.5641895835477563, 7.66772980658294e-18
_HALF_LOG_TWO_PI = 0.9189385332046728, -3.8782941580672414e-17
EULER = 0.5772156649015329, -4.942915152430645e-18

MAX_ERF_SERIES = 2.5  # above this, erfc's continued fraction converges faster than erf's series
_ERF_STEPS = 64  # with which both are right to 75 bits there
_MAX_ERF = 30.0  # above this, erfc is 0

MIN_STIRLING = 32  # from here on, Stirling's series is right to 75 bits with the terms below
# B(2n)/(2n·(2n - 1)) for n from 8 down to 2, where B is Bernoulli's number.
_STIRLING = -3617 / 122400, 1 / 156, -691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360
_MIN_GAMMA = -200  # below this, gamma is ±0
_NEAR_ROOT = 2.0**-8  # closer than this to 1 or 2, lgamma would lose too many bits by cancellation
# fmt: off
_ZETA = {
    8: 1.0040773561979444, 7: 1.008349277381923, 6: 1.0173430619844492, 5: 1.03692775514337,
    4: 1.0823232337111381, 3: 1.2020569031595942, 2: 1.6449340668482264,
}
# fmt: on


@subroutine
def erf_factor(x: Real) -> Wide:
    """Return erf(x)·√π·e^(x²)/x up to `MAX_ERF_SERIES`, and erfc(x)·√π·e^(x²) above it.

    These are 2·(1 + 2x²/3·(1 + 2x²/5·(1 + …))) and 1/(x + (1/2)/(x + (2/2)/(x + …))).
    """
    is_tail, wide = x > MAX_ERF_SERIES, Wide.of(x)
    first, square = where(is_tail, x, 1), wide * x

    def step(n: Real, total: Wide) -> tuple[Real, Wide]:
        quotient = (square * total).unless(is_tail, 0.5 * n) / total.unless(~is_tail, n + 0.5)
        return n - 1, quotient + first

    _, total = repeat(lambda n, _: n > 0, step, constant(x, _ERF_STEPS), Wide.of(first))
    factor: Wide = total.scaled(2).unless(is_tail, 1 / total)
    return factor


def _erf_parts(x: Real) -> tuple[Flag, Wide, Real, Wide]:
    """Return whether |x| is in the tail; m and k with erfc|x| = m·2^k if it is; and erf|x|."""
    size = where(abs(x) > _MAX_ERF, _MAX_ERF, abs(x))
    m, k = exponential(Wide.of(size) * -size)
    is_tail, m = size > MAX_ERF_SERIES, m * erf_factor(size) * INVERSE_ROOT_PI
    value = m.scaled(ldexp(constant(x, 1), k))
    # Multiplying by x last, in one rounding, keeps a subnormal result accurate.
    near = value * size
    near = near.unless(size < 2.0**-900, fma(value.high, size, value.low * size))
    return is_tail, m, k, near.unless(is_tail, 1 - value)


def erf(x: Real) -> Real:
    return copysign(_erf_parts(x)[-1].rounded(), x)


def erfc(x: Real) -> Real:
    is_tail, m, k, size = _erf_parts(x)
    return where(is_tail & (x > 0), ldexp(m.rounded(), k), (1 - size.scaled(copysign(1, x))).high)


def stirling_series(inverse: Wide) -> Wide:
    """Return log(gamma(z)) - (z - ½)·log(z) + z - log(2π)/2, given 1/z for z ≥ `MIN_STIRLING`."""
    square = inverse.high * inverse.high
    return inverse / 12 + horner(square, _STIRLING) * square * inverse.high


def stirling(x: Wide) -> tuple[Wide, Wide, Real]:
    """Return s, p and k with gamma(x) = e^s·2^k/p, for x ≥ `_MIN_GAMMA`.

    Here e^s is gamma(x + n) by Stirling's series, and p is 2^k·x·(x + 1)···(x + n - 1).
    """
    k = where(x.high < -1, -500, where(x.high < 2.0**-500, 500, 0))  # which keeps p in range
    z, product = repeat(
        lambda z, _: z.high < MIN_STIRLING,
        lambda z, product: (z + 1, product * z),
        x,
        Wide.of(ldexp(constant(k, 1), k)),
    )
    log, series = logarithm(z), stirling_series(1 / z)
    return z * (log - 1) + (series - log.scaled(0.5) + _HALF_LOG_TWO_PI), product, k


def shifted_gamma(x: Real, shift: int) -> Real:
    """Return gamma(x + shift) away from its poles, without rounding the sum. `shift` is 0 or 1."""
    # Far to the left only the sign matters, and it has period 2.
    bounded = where(x < _MIN_GAMMA, x - 2 * floor(0.5 * x) + _MIN_GAMMA, where(x > 200, 200, x))
    s, product, k = stirling(Wide.of(bounded) + shift if shift else Wide.of(bounded))
    m, power = exponential(s)
    return ldexp((m / product).rounded(), power + k)


def tgamma(x: Real) -> Real:
    result = shifted_gamma(x, 0)
    return where((x < 0) & (floor(x) == x), math.nan, where(x == 0, 1 / x, result))


def lgamma(x: Real) -> Real:
    """Return log(gamma(x)) for x ≥ 0, which is all that `loggamma` asks."""
    s, product, k = stirling(Wide.of(abs(x)))
    general = (s - logarithm(product) + Wide.of(k) * LN2).high
    overflows = isnan(general) & ~isnan(x)

    # Taylor's series at 1 or 2, whose coefficients are ±(ζ(n) - 0 or 1)/n.
    past = where(x < 1.5, 0, 1)
    t = 1 + past - x
    series = horner(t, [(zeta - past) * (1 / n) for n, zeta in _ZETA.items()])
    near_root = ((Wide.of(t * series) - past + EULER) * t).rounded() + 0
    return where(abs(t) < _NEAR_ROOT, near_root, where(overflows, math.inf, general))


# By their names in C.
# fmt: off
FUNCTIONS: dict[str, Callable[..., Real]] = {function.__name__: function for function in (
    erf, erfc, tgamma, lgamma,
)}
# fmt: on
