"""Constant-fold the C library's elementary functions in float64, almost always correctly rounded.

Users expect exp(1) to be E and 10**-3 to be 0.001, which `ops.polynomials` misses. A math library
gets those right, but the GPU's and the host's differ. These functions carry about 80 bits in
double-double arithmetic, and give the same bits everywhere. Each is a few steps around four
subroutines: an exponential, a logarithm, a sine and an arctangent.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

from ptxexpr.ops import polynomials as poly
from ptxexpr.ops.double_double import Wide, constant, repeat, subroutine
from ptxexpr.ops.machine import FLOAT64, Bits, Real, clamp, copysign, floor, fma, where

# Taylor coefficients, lowest power first. _SIN and _ATANH are of f(x)/x, in powers of x².
_EXP = [Fraction(1, math.factorial(n)) for n in range(19)]
_SIN = [Fraction((-1) ** n, math.factorial(2 * n + 1)) for n in range(11)]
_ATANH = [Fraction(1, 2 * n + 1) for n in range(16)]
_MAX_ATANH = 0.172  # the largest |x| for which that series has terms enough

LN2 = poly.LN2[FLOAT64]
_HALF_PI = poly.HALF_PI[FLOAT64]
_ROUNDER = poly.rounding_constant(FLOAT64)
_MAX_EXPONENT = 1200.0  # beyond this, exp(x) is 0 or inf even after a caller has scaled it
_TINY = 2.0**-27  # below this, x + x³/3 rounds to x
_HUGE = 2.0**60  # above this, 1 is negligible beside x²

# The first 1,219 bits of 2/π, and the same as 23 digits in base 2⁵³.
_TWO_OVER_PI_BITS = int(
    "517cc1b727220a94fe13abe8fa9a6ee06db14acc9e21c820ff28b1d5ef5de2b0db92371d2126e970032497750"
    "4e8c90e7f0ef58e5894d39f74411afa975da24274ce38135a2fbf209cc8eb1cc1a99cfa4e422fc5defc941d8f"
    "fc4bffef02cc07f79788c5ad05368fb69b3f6793e584dba7a31fb34f2ff516ba93dd63f5f2f8bd9e839cfbc52"
    "9497535fdafd88fc6ae842b0198237e3db5d5f",
    16,
)
_TWO_OVER_PI = [float(_TWO_OVER_PI_BITS >> 53 * i & 2**53 - 1) for i in reversed(range(23))]


def _series(x: Wide, coefficients: Sequence[Fraction], wide_terms: int) -> Wide:
    """Evaluate a polynomial by Horner's rule. Terms after the first few are summed in float64."""
    total = Wide.of(poly.horner(x.high, [float(c) for c in coefficients[: wide_terms - 1 : -1]]))
    for c in coefficients[wide_terms - 1 :: -1]:
        total = total * x + (float(c), float(c - Fraction(float(c))))
    return total


def _round(x: Real) -> Real:
    return floor(x + 0.5)


def ldexp(x: Real, k: Real) -> Real:
    """Return 2^k·x, for a whole k from -2044 to 2046."""
    return poly.ldexp(x, Bits.of(k + _ROUNDER), FLOAT64)


def _exponent(x: Real) -> Real:
    """Return the whole e with x/2^e in [√½, √2), for a finite x > 0."""
    is_small = x < 1  # and so perhaps subnormal
    bits = Bits.of(where(is_small, x * 2.0**64, x))
    biased = (bits + (FLOAT64.encode(1.0) - FLOAT64.encode(math.sqrt(0.5)))) >> 52
    offset = _ROUNDER + FLOAT64.bias
    return (biased + FLOAT64.encode(_ROUNDER)).to_real() - where(is_small, offset + 64, offset)


def _reduce(x: Real, k: Real, period: Sequence[float]) -> Wide:
    """Return x - k·period, where that is small and `period` is a sum of two or three terms."""
    first, second, *third = period
    product = k * -second
    return Wide(product, fma(k, -sum(third), fma(k, -second, -product))) + fma(k, -first, x)


# Exponentials and powers


def exponential(x: Wide) -> tuple[Wide, Real]:
    """Return m and a whole k with e^x = m·2^k, where m is close to 1."""
    x = x.unless(abs(x.high) > _MAX_EXPONENT, copysign(_MAX_EXPONENT, x.high))
    k = _round(x.high * (1 / LN2[0]))
    return _scaled_exponential(x, k), k


@subroutine
def _scaled_exponential(x: Wide, k: Real) -> Wide:
    return _series(_reduce(x.high, k, LN2) + x.low, _EXP, 8)


def _exp(x: Wide) -> Real:
    m, k = exponential(x)
    return ldexp(m.high, k)


def exp(x: Real) -> Real:
    return _exp(Wide.of(x))


def exp2(x: Real) -> Real:
    return _exp(Wide.of(x) * LN2)


def expm1(x: Real) -> Real:
    m, k = exponential(Wide.of(where(x < -100, -100, x)))
    result = ldexp((m - ldexp(constant(x, 1), -k)).high, k)
    return copysign(where(abs(x) < 2.0**-32, fma(0.5 * x, x, x), result), x)


def pow(x: Real, y: Real) -> Real:
    m, k = exponential(logarithm(Wide.of(abs(x))) * y)
    # A power can lie halfway between two floats, as 10**23 does. Rounding the low part to a
    # multiple of 2⁻⁷⁰ drops its error, so that the tie goes to the even one.
    snap = _ROUNDER * 2.0**-70
    size = where((abs(x) == 1) | (y == 0), 1, ldexp(m.high + (m.low + snap - snap), k))
    is_whole = floor(y) == y
    signed = where(is_whole & (2 * floor(0.5 * y) != y), copysign(size, x), size)
    return where((x < 0) & (x > -math.inf) & ~is_whole, math.nan, signed)


def cbrt(x: Real) -> Real:
    return copysign(_exp(logarithm(Wide.of(abs(x))) / 3), x)


def hypot(x: Real, y: Real) -> Real:
    larger = where(abs(x) > abs(y), abs(x), abs(y))
    scale = where(larger > 2.0**300, 2.0**-600, where(larger < 2.0**-300, 2.0**600, 1))
    a, b = Wide.of(x * scale), Wide.of(y * scale)
    result = (a * a + b * b).sqrt().rounded() / scale
    return where((abs(x) == math.inf) | (abs(y) == math.inf), math.inf, result)


def _hyperbolic(x: Real) -> tuple[Wide, Wide, Real]:
    """Return e^|x|/2^k, e^-|x|/2^k and k."""
    m, k = exponential(Wide.of(abs(x)))
    return m, Wide.of(ldexp(constant(x, 1), clamp(-2 * k, 200))) / m, k


def sinh(x: Real) -> Real:
    growing, decaying, k = _hyperbolic(x)
    return _odd(x, ldexp((growing - decaying).high, k - 1))


def cosh(x: Real) -> Real:
    growing, decaying, k = _hyperbolic(x)
    return ldexp((growing + decaying).high, k - 1)


def tanh(x: Real) -> Real:
    growing, decaying, _ = _hyperbolic(x)
    return _odd(x, ((growing - decaying) / (growing + decaying)).rounded())


def _odd(x: Real, size: Real) -> Real:
    """Finish an odd function whose slope at 0 is 1, given its value at |x|."""
    return where(abs(x) < _TINY, x, copysign(size, x))


# Logarithms


@subroutine
def logarithm(x: Wide) -> Wide:
    """Return log(x) = e·log(2) + 2·atanh((m - 1)/(m + 1)), where x = m·2^e."""
    e = _exponent(x.high)
    m = Wide(ldexp(x.high, -e), ldexp(x.low, -e))
    s = (m - 1) / (m + 1)
    result = Wide.of(e) * LN2 + (_series(s * s, _ATANH, 5) * s).scaled(2)
    special = where(x.high == 0, -math.inf, where(x.high < 0, math.nan, x.high))
    return result.unless(~((x.high > 0) & (x.high < math.inf)), special)


def log(x: Real) -> Real:
    return logarithm(Wide.of(x)).high


def log2(x: Real) -> Real:
    return (logarithm(Wide.of(x)) * poly.LOG2_E[FLOAT64]).rounded()


def log10(x: Real) -> Real:
    return (logarithm(Wide.of(x)) * poly.LOG10_E[FLOAT64]).rounded()


def log1p(x: Real) -> Real:
    return where((abs(x) < 2.0**-54) | (x == math.inf), x, logarithm(Wide.of(x) + 1).high)


def _area(x: Real, offset: float) -> Real:
    """Return log(x + √(x² + offset)), for x ≥ 0."""
    wide, is_huge = Wide.of(x), x > _HUGE
    result = logarithm(((wide * x + offset).sqrt() + x).unless(is_huge, x))
    return result.unless(is_huge & (x < math.inf), result + LN2).high


def asinh(x: Real) -> Real:
    return _odd(x, _area(abs(x), 1))


def acosh(x: Real) -> Real:
    return where(x < 1, math.nan, _area(x, -1))


def atanh(x: Real) -> Real:
    size = Wide.of(abs(x))
    return _odd(x, 0.5 * logarithm((size + 1) / (1 - size)).high)


# Circular functions


def _quarter_turns(x: Real) -> tuple[Real, Wide]:
    """Return k and r with x = k·π/2 + r and |r| ≤ π/4, for x ≥ 0. Of k only k mod 4 is right.

    A huge x is multiplied by 2/π digit by digit, and whole turns are dropped (Payne and Hanek).
    """
    is_huge = x > poly.MAX_ANGLE[FLOAT64]

    def add_digit(i: Real, scaled: Real, k: Real, rest: Wide) -> tuple[Real, Real, Real, Wide]:
        digit, scaled = zero, scaled * 2.0**-53
        for place, each in enumerate(_TWO_OVER_PI):
            digit = where(i == place, each, digit)
        product = scaled * digit
        for part in product, fma(scaled, digit, -product):
            rest = rest + fma(_round(0.25 * part), -4, part)
            whole = _round(rest.high)
            k, rest = k + whole, rest - whole
        return i + 1, scaled, k, rest

    zero = constant(x, 0)
    *_, huge_k, rest = repeat(
        lambda i, *_: is_huge & (i < len(_TWO_OVER_PI)), add_digit, zero, x, zero, Wide.of(zero)
    )
    k = _round(x * (1 / _HALF_PI[0]))
    return where(is_huge, huge_k, k), _reduce(x, k, _HALF_PI).unless(is_huge, rest * _HALF_PI[:2])


def reduced_sine(r: Wide) -> Wide:
    """Return sin(r), for |r| ≤ π/4."""
    return _series(r * r, _SIN, 5) * r


@subroutine
def shifted_sine(x: Real, quadrants: Real) -> Wide:
    """Return sin(|x| + quadrants·π/2)."""
    k, r = _quarter_turns(abs(x))
    sine, quadrant = reduced_sine(r), Bits.of(k + quadrants + _ROUNDER)
    result = sine.unless(quadrant.test(1), (1 - sine * sine).sqrt())
    return result.unless(quadrant.test(2), -result)


def _sine(x: Real, quadrants: int) -> Wide:
    return shifted_sine(x, constant(x, quadrants))


def sin(x: Real) -> Real:
    return _sine(x, 0).rounded() * copysign(1, x)


def cos(x: Real) -> Real:
    return _sine(x, 1).rounded()


def tan(x: Real) -> Real:
    return (_sine(x, 0) / _sine(x, 1)).rounded() * copysign(1, x)


@subroutine
def _angle(y: Wide, x: Wide) -> Wide:
    """Return atan2(|y|, x), by halving the angle until the series converges quickly."""
    is_obtuse = copysign(1, x.high) < 0
    ratio = y / x
    size = abs(ratio.high)
    tangent = ratio.scaled(copysign(1, ratio.high)).unless(size < 2.0**-60, size)
    tangent, multiple = repeat(
        lambda t, _: t.high > _MAX_ATANH,
        lambda t, multiple: (t / ((t * t + 1).sqrt() + 1), 2 * multiple),
        tangent.unless(size > 2.0**100, 2.0**100),
        constant(x.high, 1),
    )
    angle: Wide = (_series(-(tangent * tangent), _ATANH, 5) * tangent).scaled(multiple)
    return angle.unless(is_obtuse, (2 * _HALF_PI[0], 2 * _HALF_PI[1]) - angle)


def atan(x: Real) -> Real:
    wide = Wide.of(x)
    return copysign(_angle(wide, Wide.of(constant(x, 1))).rounded(), x)


def atan2(y: Real, x: Real) -> Real:
    # The scaling keeps the quotient's residual from underflowing.
    scale = where(abs(x) + abs(y) < 1, 2.0**200, 1)
    is_diagonal = abs(x) == abs(y)  # where 0/0 and inf/inf lie
    rise = where(is_diagonal & (y != 0), 1, y * scale)
    run = where(is_diagonal, copysign(1, x), x * scale)
    return copysign(_angle(Wide.of(rise), Wide.of(run)).rounded(), y)


def asin(x: Real) -> Real:
    wide = Wide.of(x)
    return copysign(_angle(wide, (1 - wide * x).sqrt()).rounded(), x)


def acos(x: Real) -> Real:
    wide = Wide.of(x)
    return _angle((1 - wide * x).sqrt(), wide).rounded()


# Remainders


def fmod(x: Real, y: Real) -> Real:
    """Divide exactly, by long division with up to 53 bits of the quotient at a step."""
    size = abs(y)
    is_defined = (abs(x) < math.inf) & (size > 0)

    def subtract(rest: Real) -> tuple[Real]:
        shift = _exponent(rest) - _exponent(size) - 52
        multiple = ldexp(size, where(shift > 0, shift, 0))
        rest = fma(-floor(rest / multiple), multiple, rest)
        return (where(rest < 0, rest + multiple, rest),)  # as the quotient may have rounded up

    [rest] = repeat(lambda rest: is_defined & (rest >= size), subtract, abs(x))
    return where(is_defined, copysign(rest, x), math.nan)


# By their names in C.
# fmt: off
FUNCTIONS: dict[str, Callable[..., Real]] = {function.__name__: function for function in (
    exp, exp2, expm1, pow, cbrt, hypot, sinh, cosh, tanh, log, log2, log10, log1p, asinh, acosh,
    atanh, sin, cos, tan, atan, atan2, asin, acos, fmod,
)}
# fmt: on
