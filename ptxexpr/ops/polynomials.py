"""Compute exponentials, logarithms and trigonometric functions inline, on GPU and CPU alike.

These are the functions that formulas use most. As straight-line code they vectorise on the CPU and
cost no call on the GPU. They also give log2(8) = 3 exactly, which libdevice does not.

Each polynomial is `mpmath.chebyfit` of the stated function on the stated interval, highest power
first, with its coefficients rounded to the format. "Fit" is the approximation's own contribution to
the error, in ULP, for float32 and float64. docs/numerics.md has the total error.
"""

import functools
import math
from collections.abc import Callable, Sequence

from ptxexpr.ops.machine import (
    FLOAT32,
    FLOAT64,
    Bits,
    Format,
    NativeMachine,
    Operand,
    Real,
    call,
    clamp,
    copysign,
    fast_path,
    fma,
    slow_path,
    where,
)

Unary = Callable[[Real], Real]

# fmt: off
# (e^r - 1 - r)/r² on [-0.347, 0.347]. Fit: 0.02 and 0.003.
EXP = {
    FLOAT32: (0.00019891103, 0.0013933751, 0.0083333105, 0.041666463, 0.16666667, 0.5),
    FLOAT64: (2.091477283224809e-09, 2.510533724466521e-08, 2.755727343657049e-07,
              2.755725511097889e-06, 2.480158732571076e-05, 0.00019841269875048905,
              0.0013888888888883703, 0.00833333333332607, 0.04166666666666667,
              0.1666666666666667, 0.5),
}
# (log(1 + f) - f + f²/2)/f³ on [-0.293, 0.4143]. Fit: 0.06 and 0.08.
_LOG = {
    FLOAT32: (0.06973071, -0.11481477, 0.11685719, -0.12425487, 0.14249009, -0.16667809,
              0.20000717, -0.24999997, 0.3333333),
    FLOAT64: (-0.025073694043188217, 0.05668727386114375, -0.06130617198827789,
              0.053714782791138366, -0.05367871820395109, 0.05837001011160851,
              -0.06265086824235487, 0.06671994483734801, -0.0714222838441313,
              0.0769198726878674, -0.08333345186656083, 0.0909091991419199,
              -0.09999999993927511, 0.11111110908964363, -0.12499999997128863,
              0.14285714287601345, -0.1666666666669726, 0.19999999999993184,
              -0.2499999999999993, 0.33333333333333337),
}
# (sin(r)/r - 1)/r² as a function of r² on [0, 0.63]. Fit: 0.2 and 0.22.
_SIN = {
    FLOAT32: (-0.00019582524, 0.008332723, -0.16666664),
    FLOAT64: (1.591513837397633e-10, -2.5051089888500053e-08, 2.755731589908745e-06,
              -0.00019841269836362113, 0.008333333333330684, -0.16666666666666663),
}
# (cos(r) - 1 + r²/2)/r⁴ as a function of r² on [0, 0.63]. Fit: 0.02 and 0.02.
_COS = {
    FLOAT32: (2.4542564e-05, -0.0013888278, 0.041666664),
    FLOAT64: (-1.1380761312687717e-11, 2.0876120020701785e-09, -2.755731714444461e-07,
              2.480158729851767e-05, -0.001388888888888723, 0.041666666666666664),
}
# (tanh(x)/x - 1)/x² as a function of x² on [0, 0.3907]. Fit: 0.08 and 0.09.
_TANH = {
    FLOAT32: (0.0022925576, -0.00834378, 0.021768868, -0.053959254, 0.13333304, -0.33333334),
    FLOAT64: (6.484104982405479e-06, -3.119892666773488e-05, 9.256923588512033e-05,
              -0.0002375896885211701, 0.0005896603606552671, -0.0014557753532096296,
              0.0035921217436959856, -0.008863235102653483, 0.02186948851898143,
              -0.05396825396789636, 0.13333333333333042, -0.3333333333333333),
}
# fmt: on

# Constants split into sums, for Cody-Waite reduction and extra precision. Each term is the
# remainder after the earlier terms, rounded to the format.
LN2 = {
    FLOAT32: (0.6931472, -1.9046542e-09),
    FLOAT64: (0.6931471805599453, 2.3190468138462996e-17),
}
LOG2_E = {
    FLOAT32: (1.442695, 1.925963e-08),
    FLOAT64: (1.4426950408889634, 2.0355273740931033e-17),
}
LOG10_E = {
    FLOAT32: (0.4342945, -1.010305e-08),
    FLOAT64: (0.4342944819032518, 1.098319650216765e-17),
}
_LOG10_2 = {
    FLOAT32: (0.30103, -1.4320989e-08),
    FLOAT64: (0.3010299956639812, -2.8037281277851704e-18),
}
HALF_PI = {
    FLOAT32: (1.5707964, -4.371139e-08, -1.7151245e-15),
    FLOAT64: (1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33),
}
# For |x| above this, exp(x) is 0 or inf.
EXP_RANGE = {FLOAT32: 105.0, FLOAT64: 746.0}
# For |x| above this, three terms of π/2 are too few, so the math library is called.
MAX_ANGLE = {FLOAT32: 1e5, FLOAT64: 1e12}


def _inline(library: Unary) -> Callable[[Callable[[Real, Format], Real]], Unary]:
    """Make a decorator that uses its function on a `NativeMachine`, and `library` on any other."""

    def decorate(inline: Callable[[Real, Format], Real]) -> Unary:
        def function(x: Real) -> Real:
            native = isinstance(x.machine, NativeMachine)
            return inline(x, x.machine.format) if native else library(x)

        return function

    return decorate


def _trigonometric(library: Unary) -> Callable[[Callable[[Real, Format], Real]], Unary]:
    """Make a decorator like `_inline` that also calls `library` for angles above `MAX_ANGLE`."""

    def decorate(inline: Callable[[Real, Format], Real]) -> Unary:
        @_inline(library)
        def function(x: Real, fmt: Format) -> Real:
            return slow_path(abs(x) > MAX_ANGLE[fmt], lambda: library(x), inline(x, fmt))

        return function

    return decorate


def horner(x: Real, coefficients: Sequence[Operand]) -> Real:
    """Evaluate a polynomial, highest power first, by Horner's rule."""
    first, second, *rest = coefficients
    return functools.reduce(lambda total, c: fma(total, x, c), rest, fma(first, x, second))


def rounding_constant(fmt: Format) -> float:
    """Return the magic number 1.5·2^fraction_bits.

    Adding it to a small number rounds that to an integer, which is left in the low bits of the sum.
    """
    return math.ldexp(1.5, fmt.fraction_bits)


def reduce_argument(x: Real, period: Sequence[float], fmt: Format) -> tuple[Bits, Real]:
    """Return k and r with x = k·period + r and |r| ≤ period/2 (Cody-Waite reduction)."""
    shifted = fma(x, 1 / sum(period), rounding_constant(fmt))  # whose low bits are k
    bits, k = Bits.of(shifted), shifted - rounding_constant(fmt)
    for term in period:
        x = fma(k, -term, x)
    return bits, x


def _exponential(k: Bits, r: Real, fmt: Format) -> Real:
    """Return 2^k·e^r, for |r| ≤ log(2)/2."""
    return ldexp(fma(horner(r, EXP[fmt]), r * r, r) + 1, k, fmt)


def ldexp(x: Real, k: Bits, fmt: Format) -> Real:
    """Return 2^k·x, scaling in two steps, since 2^k may be out of range when the result is not."""
    exponents = k + 2 * fmt.bias
    half = exponents >> 1
    first, second = (e << fmt.fraction_bits for e in (half, exponents - half))
    return x * first.to_real() * second.to_real()


@_inline(lambda x: call("exp", x))
def exp(x: Real, fmt: Format) -> Real:
    return _exponential(*reduce_argument(clamp(x, EXP_RANGE[fmt]), LN2[fmt], fmt), fmt)


@_inline(lambda x: call("exp2", x))
def exp2(x: Real, fmt: Format) -> Real:
    k, r = reduce_argument(clamp(x, EXP_RANGE[fmt] / math.log(2)), (1,), fmt)
    high, low = LN2[fmt]
    return _exponential(k, fma(r, high, r * low), fmt)


@_inline(lambda x: call("tanh", x))
def tanh(x: Real, fmt: Format) -> Real:
    abs_x, square = abs(x), x * x
    small = fma(horner(square, _TANH[fmt]), square * abs_x, abs_x)
    # Clamp, because an infinite divisor would take the slow path of the GPU's division.
    large = 1 - 2 / (exp(2 * where(abs_x > 20, 20, abs_x)) + 1)
    return copysign(where(abs_x < 0.625, small, large), x)


def split_log(x: Real, offset: Operand, fmt: Format) -> tuple[Real, Real, Real]:
    """Return e, f and a small g with log(x) = e·log(2) + f + g, for a normal x > 0.

    `offset` is the rounding constant plus the exponent bias, plus anything else to subtract from e.
    """
    # x = 2^e·(1 + f) with 1 + f in [√½, √2).
    bits, one = Bits.of(x), fmt.encode(1.0)
    exponent = (bits + (one - fmt.encode(math.sqrt(0.5)))) >> fmt.fraction_bits
    f = (bits - (exponent << fmt.fraction_bits) + one).to_real() - 1
    e = (exponent + fmt.encode(rounding_constant(fmt))).to_real() - offset
    return e, f, horner(f, (*_LOG[fmt], -0.5)) * (f * f)


def _logarithm(name: str) -> Callable[[Callable[[Real, Real, Real, Format], Real]], Unary]:
    """Make a decorator that builds a logarithm from a function of the (e, f, g) of `split_log`.

    The logarithm also handles subnormal, zero, negative, infinite and NaN arguments.
    """

    def decorate(join: Callable[[Real, Real, Real, Format], Real]) -> Unary:
        @_inline(lambda x: call(name, x))
        def function(x: Real, fmt: Format) -> Real:
            offset, min_normal = rounding_constant(fmt) + fmt.bias, math.ldexp(1, 1 - fmt.bias)

            def general() -> Real:
                subnormal, shift = x < min_normal, fmt.fraction_bits
                normal = where(subnormal, x * math.ldexp(1, shift), x)
                value = join(*split_log(normal, where(subnormal, offset + shift, offset), fmt), fmt)
                return where(
                    x > 0, where(x < math.inf, value, x), where(x == 0, -math.inf, math.nan)
                )

            is_special = (x < min_normal) | ~(x < math.inf)
            return fast_path(is_special, general, lambda: join(*split_log(x, offset, fmt), fmt))

        return function

    return decorate


@_logarithm("log")
def log(e: Real, f: Real, g: Real, fmt: Format) -> Real:
    high, low = LN2[fmt]
    return fma(e, high, f + fma(e, low, g))


@_logarithm("log2")
def log2(e: Real, f: Real, g: Real, fmt: Format) -> Real:
    high, low = LOG2_E[fmt]
    return e + fma(f, high, fma(g, high, f * low))


@_logarithm("log10")
def log10(e: Real, f: Real, g: Real, fmt: Format) -> Real:
    (high, low), (log10_2_high, log10_2_low) = LOG10_E[fmt], _LOG10_2[fmt]
    small = fma(g, high, fma(f, low, e * log10_2_low))
    return fma(e, log10_2_high, fma(f, high, small))


def _quadrant(x: Real, fmt: Format) -> tuple[Bits, Real, Real]:
    """Return k, sin(r) and cos(r), where |x| = k·π/2 + r."""
    k, r = reduce_argument(abs(x), HALF_PI[fmt], fmt)
    square = r * r
    sine = fma(horner(square, _SIN[fmt]), square * r, r)
    return k, sine, horner(square, (*_COS[fmt], -0.5, 1))


def _flip_sign(x: Real, bits: Bits, position: int, fmt: Format) -> Real:
    """Return -x where bit `position` of `bits` is set, and x elsewhere."""
    top = fmt.bits - 1
    return (Bits.of(x) ^ (bits << top - position) & 1 << top).to_real()


@_trigonometric(lambda x: call("sin", x))
def sin(x: Real, fmt: Format) -> Real:
    k, sine, cosine = _quadrant(x, fmt)
    sin_abs_x = _flip_sign(where(k.test(1), cosine, sine), k, 1, fmt)
    return _flip_sign(sin_abs_x, Bits.of(x), fmt.bits - 1, fmt)


@_trigonometric(lambda x: call("cos", x))
def cos(x: Real, fmt: Format) -> Real:
    k, sine, cosine = _quadrant(x, fmt)
    return _flip_sign(where(k.test(1), sine, cosine), k + 1, 1, fmt)


def _tangent(x: Real, fmt: Format) -> tuple[Real, Real]:
    """Return a numerator and a denominator of tan(x)."""
    k, sine, cosine = _quadrant(x, fmt)
    odd = k.test(1)
    numerator = _flip_sign(where(odd, -cosine, sine), Bits.of(x), fmt.bits - 1, fmt)
    return numerator, where(odd, sine, cosine)


@_trigonometric(lambda x: call("tan", x))
def tan(x: Real, fmt: Format) -> Real:
    numerator, denominator = _tangent(x, fmt)
    return numerator / denominator


@_trigonometric(lambda x: call("cos", x) / call("sin", x))
def cot(x: Real, fmt: Format) -> Real:
    numerator, denominator = _tangent(x, fmt)
    return denominator / numerator
