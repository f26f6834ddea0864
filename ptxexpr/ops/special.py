"""Compute special functions from their series, continued fractions and recurrences.

They work in double-double arithmetic whatever the dtype, and round at the end. That needs no fitted
polynomial and no math library, so the CPU, a GPU and constant folding all give the same bits.
Every loop must end for every input, since the CPU runs one for all of a vector's lanes.
"""

import math

from ptxexpr.ops.const_math import exponential, ldexp, logarithm
from ptxexpr.ops.const_special import EULER, INVERSE_ROOT_PI, MAX_ERF_SERIES, erf_factor
from ptxexpr.ops.double_double import Wide, branch, constant, in_float64, repeat
from ptxexpr.ops.machine import Real, clamp, copysign, floor, fma, sqrt, where
from ptxexpr.ops.polynomials import horner, log

_INVERSE_E = 0.36787944117144233, -1.2428753672788363e-17
# With this a, erf(x)² ≈ 1 - exp(-x²·(4/π + a·x²)/(1 + a·x²)) is right up to its term in x⁴.
_ERF_SHAPE = 8 * (math.pi - 3) / (3 * math.pi * (4 - math.pi))
_MAX_STEPS = 8  # of Halley's method, which needs 3 or 4
_CONVERGED = 2.0**-26  # after a relative step below this, the error is about its cube
_EI_SERIES = -4, 48  # outside these, a continued fraction is right to 60 bits


@in_float64
def erfcx(x: Real) -> Real:
    size = abs(x)
    bounded = Wide.of(clamp(x, 27))  # beyond which e^(x²) overflows
    m, k = exponential(bounded * bounded)
    is_tail, factor = size > MAX_ERF_SERIES, erf_factor(size) * INVERSE_ROOT_PI
    # This is e^(x²)·(1 - erf(x)), or on the left 2·e^(x²) - erfcx|x|.
    rest = (factor * x).unless(is_tail, factor).scaled(ldexp(constant(x, 1), -k))
    value = ldexp((m.scaled(where(is_tail, 2, 1)) - rest).high, k)
    value = where(x > MAX_ERF_SERIES, factor.rounded(), value)
    return where(size == math.inf, where(x > 0, 0, size), value)


@in_float64
def erfinv(x: Real) -> Real:
    size = abs(x)
    w = -log(fma(-size, size, 1))
    t = 2 / (math.pi * _ERF_SHAPE) - 0.5 * w
    guess = sqrt(abs(sqrt(t * t + w / _ERF_SHAPE) - t))

    def halley(count: Real, y: Real, _: Real) -> tuple[Real, Real, Real]:
        m, k = exponential(Wide.of(y) * y)
        is_tail, factor = y > MAX_ERF_SERIES, erf_factor(y)
        growth = m.scaled(ldexp(constant(y, 1), k)) / INVERSE_ROOT_PI
        miss = growth * where(is_tail, size - 1, size) + factor.unless(~is_tail, -(factor * y))
        step = 0.5 * miss.high / (1 - 0.5 * miss.high * y)
        return count + 1, y + step, step

    is_tiny = size < 2.0**-30
    _, y, _ = repeat(
        lambda count, y, step: ~is_tiny & (count < _MAX_STEPS) & (abs(step) > _CONVERGED * y),
        halley,
        constant(x, 0),
        guess,
        constant(x, 1),
    )
    slope = 0.5 / Wide.of(constant(x, 1)) / INVERSE_ROOT_PI
    y = where(is_tiny, fma(size, slope.high, size * slope.low), y)
    return copysign(where(size == 1, math.inf, y), x)


@in_float64
def lambertw(x: Real, branch: Real) -> Real:
    """Solve w·e^w = x by Halley's method, from a series at the branch point or an asymptote."""
    is_lower = branch == -1
    p = sqrt(2 * math.e * (Wide.of(x) + _INVERSE_E).high) * where(is_lower, -1, 1)
    near = horner(p, (-43 / 540, 11 / 72, -1 / 3, 1, -1))
    first = log(where(is_lower, -x, 1 + x))
    second = log(where(is_lower, -first, 1 + first))
    far = first - second * where(is_lower, 1 - 1 / first, first / (2 + first))
    is_tiny = ~is_lower & (abs(x) < 2.0**-30)
    guess = where(x < -0.25, near, where(is_tiny, fma(-x, x, x), far))

    def halley(count: Real, w: Real, _: Real) -> tuple[Real, Real, Real]:
        m, k = exponential(Wide.of(-w))
        miss = (Wide.of(w) - m * ldexp(x, k)).high
        step = miss / (w + 1 - (w + 2) * miss / (2 * w + 2))
        return count + 1, w - step, step

    _, w, _ = repeat(
        lambda count, w, step: (count < _MAX_STEPS) & (abs(step) > _CONVERGED * abs(w) / 32),
        halley,
        constant(x, 0),
        guess,
        where(is_tiny | (abs(p) < 2.0**-12), 0, 1),
    )
    w = where(is_lower, where(x == 0, -math.inf, w), where((x == 0) | (x == math.inf), x, w))
    return where((branch == 0) | (is_lower & (x <= 0)), w, math.nan)


@in_float64
def ei(x: Real) -> Real:
    bounded, one = clamp(x, 800), constant(x, 1)  # beyond which the result is 0 or inf

    def series() -> list[Wide]:
        """Sum Euler's constant, log|x| and the terms x^k/(k·k!)."""
        *_, total = repeat(
            lambda k, term, _: abs(term.high) > 2.0**-70,
            lambda k, term, total: (k + 1, term * bounded / (k + 1), total + term / k),
            one,
            Wide.of(bounded),
            logarithm(Wide.of(abs(x))) + EULER,
        )
        return [total]

    def fraction() -> list[Wide]:
        """Evaluate e^x/(x - 1 - 1/(x - 3 - 4/(x - 5 - …))), which for x > 0 is only asymptotic."""
        wide = Wide.of(bounded)
        _, total = repeat(
            lambda k, _: k > 0,
            lambda k, total: (k - 1, wide - (2 * k - 1) - Wide.of(k * k) / total),
            where(x < 0, floor(10 - 160 / where(bounded < -1, bounded, -1)), 12),
            wide - where(x < 0, 0, 25),
        )
        m, k = exponential(wide)
        return [Wide.of(ldexp((m / total).rounded(), k))]

    [value] = branch((x > _EI_SERIES[0]) & (x < _EI_SERIES[1]), series, fraction)
    return where(x == 0, -math.inf, value.high)
