"""Compute functions of the C math library as straight-line code, which the CPU runs as vectors.

A GPU calls libdevice for them, and so keeps its interpreter small. The polynomials are made as
those of `ops.polynomials` are, and "Fit" means the same.
"""

import math
from collections.abc import Callable

from ptxexpr.ops.machine import (
    FLOAT32,
    FLOAT64,
    Bits,
    Flag,
    Real,
    clamp,
    copysign,
    floor,
    fma,
    isnan,
    where,
)
from ptxexpr.ops.polynomials import (
    EXP,
    EXP_RANGE,
    HALF_PI,
    LN2,
    exp,
    horner,
    ldexp,
    log,
    reduce_argument,
    rounding_constant,
    split_log,
)

# fmt: off
# (atan(t)/t - 1)/t² as a function of t² on [0, 0.1716]. Fit: 0.02 and 0.02.
_ATAN = {
    FLOAT32: (-0.06451597, 0.107436314, -0.14263946, 0.1999954, -0.3333333),
    FLOAT64: (-0.019174543572021332, 0.03922974453661223, -0.05085383488842831,
              0.058581362519061465, -0.06664509989818045, 0.07692183087342026, -0.0909090457366906,
              0.11111111015146714, -0.1428571428466518, 0.19999999999995513, -0.3333333333333333),
}
# erf(x)/x - 1 as a function of x² on [0, 1]. Fit: 0.01 and 0.03.
_ERF = {
    FLOAT32: (7.875875e-05, -0.00080168643, 0.0051890872, -0.026854211, 0.11283594, -0.37612626,
              0.12837917),
    FLOAT64: (-7.795898827002142e-10, 1.3720064546777686e-08, -1.6208483801871705e-07,
              1.6447424703317362e-06, -1.492473690741966e-05, 0.00012055294904839707,
              -0.0008548325975389692, 0.0052239776071164225, -0.02686617064323777,
              0.11283791670945006, -0.37612638903183543, 0.12837916709551256),
}
# erfc(x)·exp(x²) as a function of (x - 2)/(x + 2), for x in [1, 6]. Fit: 0.1 and 0.054.
_ERFC = {
    FLOAT32: (-0.0013484752, 0.006843287, 0.0038249968, -0.07897179, 0.24165393, -0.42718592,
              0.2553957),
    FLOAT64: (-2.22812957637235e-07, 4.146302183268488e-06, 1.859427387429402e-06,
              -1.4166339069117108e-05, -2.7640727821912852e-05, 2.7560352756678313e-05,
              0.00017436477257256738, 4.355265359817883e-05, -0.0009819771114740715,
              -0.0008471431229415333, 0.006997461739200575, 0.0037328924016564484,
              -0.07897858101571269, 0.24165819424248763, -0.4271858474139585, 0.2553956763105057),
}
# (2·atanh(s)/s - 2 - 2s²/3)/s⁴ as a function of s² on [0, 0.0295]. Fit: 0.01 of a power.
_ATANH = (0.11725771221811145, 0.11705988156500907, 0.13334813971292003, 0.15384594791762352,
          0.1818181833699257, 0.2222222222164882, 0.2857142857142938, 0.4)
# fmt: on
_TWO_THIRDS = 2 / 3, 3.700743415417188e-17  # as a sum


def expm1(x: Real) -> Real:
    fmt = x.machine.format
    k, r = reduce_argument(where(x < -40, -40, clamp(x, EXP_RANGE[fmt])), LN2[fmt], fmt)
    rest, scale = (
        fma(horner(r, EXP[fmt]), r * r, r),
        ((k + fmt.bias) << fmt.fraction_bits).to_real(),
    )
    return where(x > 40, ldexp(rest + 1, k, fmt), copysign(fma(rest, scale, scale - 1), x))


def log1p(x: Real) -> Real:
    """Correct the logarithm of the rounded 1 + x by the first term of its series."""
    u = 1 + x
    return copysign(log(u) + where((u > 0) & (u < math.inf), (x - (u - 1)) / u, 0), x)


def atan(x: Real) -> Real:
    return copysign(_angle(abs(x), 1), x)


def atan2(y: Real, x: Real) -> tuple[Real, Flag]:
    """Return the angle, and where it is not valid: at the origin, and where sums overflow."""
    (high, low, _), size = HALF_PI[x.machine.format], abs(x) + abs(y)
    angle = _angle(abs(y), abs(x))
    angle = where(copysign(1, x) < 0, 2 * high - (angle - 2 * low), angle)
    return copysign(angle, y), (size < 1e-30) | (size == math.inf)


def _angle(y: Real, x: Real | float) -> Real:
    """Return atan(y/x) for y, x ≥ 0, by turning the point to within π/8 of the x axis."""
    fmt = y.machine.format
    is_steep, is_slanted = y > x * (math.sqrt(2) + 1), y > x * (math.sqrt(2) - 1)
    t = where(is_steep, -x, where(is_slanted, y - x, y)) / where(
        is_steep, y, where(is_slanted, y + x, x)
    )
    turn, (high, low, _) = where(is_steep, 1, where(is_slanted, 0.5, 0)), HALF_PI[fmt]
    return fma(turn, high, t + fma(horner(t * t, _ATAN[fmt]), t * t * t, turn * low))


def erf(x: Real) -> Real:
    fmt, a = x.machine.format, abs(clamp(x, 6))
    large = fma(-exp(-(a * a)), horner((a - 2) / (a + 2), _ERFC[fmt]), 1)
    return copysign(where(a < 1, fma(horner(a * a, _ERF[fmt]), a, a), large), x)


def power(a: Real, b: Real, *, for_float32: bool) -> tuple[Real, Flag]:
    """Return a**b, and where it is not valid: at zeros, subnormals and infinities.

    It runs in float64. The error before the last rounding is under 0.3 ULP, so a power that can be
    represented is exact.
    """
    size, is_whole = abs(a), floor(b) == b
    result = exp(b * log(size)) if for_float32 else _accurate_power(size, b)
    signed = where(floor(0.5 * b) == 0.5 * b, result, -result)
    result = where(a < 0, where(is_whole, signed, math.nan), result)
    is_unusual = (size < 2.0**-1022) | (size == math.inf) | (abs(b) > 1e18)
    return where(isnan(a), where(b == 0, 1, a), where(a == 1, 1, result)), is_unusual


def _accurate_power(a: Real, b: Real) -> Real:
    """Return exp(b·log(a)), carrying the logarithm and the exponential's first terms as pairs."""
    high, low = _accurate_log(a)
    product, (ln2, ln2_low) = b * high, LN2[FLOAT64]
    limited = clamp(product, EXP_RANGE[FLOAT64])
    tail = where(limited == product, fma(b, low, fma(b, high, -product)), 0)
    shifted = fma(limited, 1 / ln2, rounding_constant(FLOAT64))
    k = shifted - rounding_constant(FLOAT64)
    r, tail = fma(k, -ln2, limited), fma(k, -ln2_low, tail)
    first, error = _two_sum(r, 0.5 * r * r)
    error = fma(horner(r, EXP[FLOAT64][:-1]), r * r * r, error + fma(0.5 * r, r, -(0.5 * r * r)))
    total = 1 + first
    error = fma(tail, total + error, (1 - total) + first + error)
    return ldexp(total + error, Bits.of(shifted), FLOAT64)


def _accurate_log(x: Real) -> tuple[Real, Real]:
    """Return log(x) as a sum, to about 2⁻⁶⁴ of it: e·log(2) + 2·atanh(s), with s = f/(2 + f)."""
    e, f, _ = split_log(x, rounding_constant(FLOAT64) + FLOAT64.bias, FLOAT64)
    divisor = 2 + f
    s = f * (inverse := 1 / divisor)
    s_low = fma(-s, f, fma(-2, s, f)) * inverse
    square = s * s
    cube = square * s
    cube_low = fma(fma(s, s, -square), s, fma(square, s, -cube))
    third = cube * _TWO_THIRDS[0]
    small = fma(cube, _TWO_THIRDS[0], -third) + fma(cube_low, _TWO_THIRDS[0], cube * _TWO_THIRDS[1])
    small = fma(2 * s_low, fma(square, square + 1, 1), small)  # by the derivative of 2·atanh
    whole, (series, error) = e * LN2[FLOAT64][0], _two_sum(2 * s, third)
    high, lost = _two_sum(whole, series)
    small += fma(e, LN2[FLOAT64][1], fma(e, LN2[FLOAT64][0], -whole)) + error + lost
    return _two_sum(high, fma(horner(square, _ATANH), cube * square, small))


def _two_sum(large: Real, small: Real) -> tuple[Real, Real]:
    """Return a sum and its rounding error, by Dekker's method. `large` may also be 0."""
    total = large + small
    return total, (large - total) + small


# Those that are valid for every argument, by their names in C.
UNARY: dict[str, Callable[[Real], Real]] = {
    "expm1": expm1,
    "log1p": log1p,
    "atan": atan,
    "erf": erf,
}
