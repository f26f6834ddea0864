"""Define complex arithmetic and the elementary functions on pairs of traced reals.

Branch cuts are sympy's, which has no signed zero. Each part comes with the size of the terms that
were added to make it, which tells an imaginary part that has cancelled from one that is small.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ptxexpr.frontend.sympy_graph import constant
from ptxexpr.ops.machine import Flag, Real, call, isnan, sqrt, where

# An imaginary part is rounding error if it is within about half this many ULP of its terms.
_NOISE = 64
_MAX_CANCELLATION = 64  # the terms count for no more than this many times the real part
_MAX_ROUNDED_ANGLE = 8  # up to which the rounding of an angle counts among those terms
_NEWTON_STEPS = 5  # for LambertW


class _Part(NamedTuple):
    value: Real
    size: Real  # the sum of its terms' magnitudes


def _part(value: Real | None) -> _Part | None:
    return None if value is None else _Part(value, abs(value))


def _add(a: _Part | None, b: _Part | None) -> _Part | None:
    return _Part(a.value + b.value, a.size + b.size) if a and b else a or b


def _mul(a: _Part | None, b: _Part | None) -> _Part | None:
    return a and b and _Part(a.value * b.value, a.size * b.size)


def _neg(a: _Part | None) -> _Part | None:
    return a and _Part(-a.value, a.size)


def _div(a: _Part | None, divisor: Real) -> _Part | None:
    return a and _Part(a.value / divisor, a.size / abs(divisor))


def _select(flag: Flag, a: _Part | None, b: _Part | None) -> _Part | None:
    if not (a or b):
        return None
    yes, no = a or (0, 0), b or (0, 0)
    return _Part(where(flag, yes[0], no[0]), where(flag, yes[1], no[1]))


@dataclass(frozen=True, eq=False)
class Complex:
    """Holds a real and an imaginary part. One that is always 0 is None, and so never times inf."""

    real: _Part | None
    imag: _Part | None

    @staticmethod
    def of(re: Real | None, im: Real | None = None) -> Complex:
        return Complex(_part(re), _part(im))

    @property
    def re(self) -> Real:
        return self.real.value if self.real else constant(0)

    @property
    def im(self) -> Real:
        return self.imag.value if self.imag else constant(0)

    def to_real(self) -> Real:
        """Return the real part, or NaN where the imaginary part is more than rounding error."""
        if not self.imag:
            return self.re
        value, size = self.im, call("min", self.imag.size, _MAX_CANCELLATION * abs(self.re))
        return where((value == 0) | (size + abs(value) / _NOISE - size == 0), self.re, math.nan)

    def conjugate(self) -> Complex:
        return Complex(self.real, _neg(self.imag))

    def times_i(self) -> Complex:
        return Complex(_neg(self.imag), self.real)

    def __abs__(self) -> Real:
        if self.real and self.imag:
            return call("hypot", self.re, self.im)
        return abs(self.im if self.imag else self.re)

    def __neg__(self) -> Complex:
        return Complex(_neg(self.real), _neg(self.imag))

    def __add__(self, other: Complex | float) -> Complex:
        z = _lift(other)
        return Complex(_add(self.real, z.real), _add(self.imag, z.imag))

    def __sub__(self, other: Complex | float) -> Complex:
        return self + -_lift(other)

    def __rsub__(self, other: float) -> Complex:
        return _lift(other) - self

    def __mul__(self, other: Complex | float) -> Complex:
        a, b, z = self.real, self.imag, _lift(other)
        return Complex(
            _add(_mul(a, z.real), _neg(_mul(b, z.imag))), _add(_mul(a, z.imag), _mul(b, z.real))
        )

    def __truediv__(self, other: Complex | float) -> Complex:
        z = _lift(other)
        if not z.imag:
            return self._over(z.re)
        if not z.real:
            return -self._over(z.im).times_i()
        modulus = abs(z)  # whose square could overflow
        quotient = (self * z.conjugate()._over(modulus))._over(modulus)
        return select((modulus == math.inf) & (abs(self) < math.inf), _lift(0), quotient)

    def __rtruediv__(self, other: float) -> Complex:
        return _lift(other) / self

    __radd__, __rmul__ = __add__, __mul__

    def _over(self, divisor: Real) -> Complex:
        return Complex(_div(self.real, divisor), _div(self.imag, divisor))


def _lift(z: Complex | float) -> Complex:
    return z if isinstance(z, Complex) else Complex.of(constant(z))


def select(flag: Flag, yes: Complex, no: Complex) -> Complex:
    return Complex(_select(flag, yes.real, no.real), _select(flag, yes.imag, no.imag))


def whole_power(z: Complex, exponent: int) -> Complex:
    """Return z**exponent by repeated squaring."""
    base = result = 1 / z if exponent < 0 else z
    for bit in f"{abs(exponent):b}"[1:]:
        result = result * result * base if bit == "1" else result * result
    return result if exponent else _lift(1)


def power(z: Complex, w: Complex) -> Complex:
    """Return the principal value of z**w."""
    modulus, angle = abs(z), arg(z)
    length, phase = call("pow", modulus, w.re), w.re * angle
    if w.imag:
        length, phase = length * call("exp", -w.im * angle), phase + w.im * call("log", modulus)
    result = select(length == 0, _lift(0), Complex.of(length) * _turn(phase))
    return real_first("pow", result, z, w)


def real_first(name: str, general: Complex, *operands: Complex) -> Complex:
    """Return the real operator's value where it has one, as that is exact at zeros and poles."""
    real = call(name, *(z.re for z in operands))
    flag = ~isnan(real)
    for z in operands:
        flag = flag & (z.im == 0) if z.imag else flag
    return select(flag, Complex.of(real), general)


def arg(z: Complex) -> Real:
    return call("atan2", z.im + 0, z.re + 0)  # adding 0 makes -0 into 0


def _turn(angle: Real) -> Complex:
    """Return exp(I*angle), which at a rounded multiple of π counts as real."""
    slack = call("min", abs(angle), _MAX_ROUNDED_ANGLE)
    cos, sin = call("cos", angle), call("sin", angle)
    return Complex(_Part(cos, abs(cos) + slack * abs(sin)), _Part(sin, abs(sin) + slack * abs(cos)))


def _re(z: Complex) -> Complex:
    """Pass on a NaN in the other part, which may stand for a value that is not real."""
    part = Complex(z.real, None)
    return select(isnan(z.im), _lift(math.nan), part) if z.imag else part


def _exp(z: Complex) -> Complex:
    return Complex.of(call("exp", z.re)) * _turn(z.im) if z.real else _turn(z.im)


def _log(z: Complex) -> Complex:
    return Complex.of(call("log", abs(z)), arg(z))


def _log1p(z: Complex) -> Complex:
    near = call("log1p", z.re * (2 + z.re) + z.im * z.im) / 2
    return select(abs(z) < 0.5, Complex.of(near, arg(1 + z)), _log(1 + z))


def _sqrt(z: Complex) -> Complex:
    if not z.imag:
        return Complex.of(sqrt(call("max", z.re, 0)), sqrt(call("max", -z.re, 0)))
    larger = sqrt(abs(z.re) / 2 + abs(z) / 2)
    smaller = where(z.im == 0, 0, abs(z.im) / larger / 2)
    re, im = where(z.re < 0, smaller, larger), where(z.re < 0, larger, smaller)
    return Complex.of(re, where(z.im < 0, -im, im))


def _hyperbolic(z: Complex, *, odd: bool) -> Complex:
    """Return sinh(z) if `odd`, or else cosh(z)."""
    cosh, sinh = _part(call("cosh", z.re)), _part(call("sinh", z.re) if z.real else None)
    first, second = (sinh, cosh) if odd else (cosh, sinh)
    turn = _turn(z.im) if z.imag else _lift(1)
    return Complex(_mul(first, turn.real), _mul(second, turn.imag))


def _tanh(z: Complex) -> Complex:
    """Use the addition formula, as sinh(z)/cosh(z) would overflow."""
    tanh, tan, sech = call("tanh", z.re), call("tan", z.im), call("sech", z.re)
    divisor = 1 + (tanh * tan) * (tanh * tan)
    re = tanh * (1 + tan * tan) / divisor
    return Complex.of(re if z.real else None, tan * sech * sech / divisor if z.imag else None)


def _asin(z: Complex) -> Complex:
    a, b = _sqrt(1 - z), _sqrt(1 + z)
    re = call("atan2", z.re, a.re * b.re - a.im * b.im)
    return Complex.of(re, call("asinh", a.re * b.im - a.im * b.re))


def _acos(z: Complex) -> Complex:
    a, b = _sqrt(1 - z), _sqrt(1 + z)
    return Complex.of(2 * call("atan2", a.re, b.re), call("asinh", a.im * b.re - a.re * b.im))


def _acosh(z: Complex) -> Complex:
    a, b = _sqrt(z - 1), _sqrt(z + 1)
    return Complex.of(call("asinh", a.re * b.re + a.im * b.im), 2 * call("atan2", a.im, b.re))


def _atanh(z: Complex) -> Complex:
    x = abs(z.re)
    distance = call("hypot", 1 - x, z.im)
    re = call("sign", z.re) * call("log1p", 4 * x / distance / distance) / 4
    return Complex.of(re, (arg(1 + z) - arg(1 - z)) / 2)


def _rotated(function: Callable[[Complex], Complex]) -> Callable[[Complex], Complex]:
    """Turn an odd hyperbolic function into its circular counterpart, or the reverse."""
    return lambda z: -function(z.times_i()).times_i()


# By the name of the operator that each extends.
FUNCTIONS: dict[str, Callable[[Complex], Complex]] = {
    "re": _re,
    "im": lambda z: _re(-z.times_i()),
    "abs": lambda z: Complex.of(abs(z)),
    "sign": lambda z: select(abs(z) == 0, z, z / Complex.of(abs(z))),
    "sqrt": _sqrt,
    "exp": _exp,
    "exp2": lambda z: _exp(z * math.log(2)),
    "log": _log,
    "log1p": _log1p,
    "log2": lambda z: _log(z) / math.log(2),
    "log10": lambda z: _log(z) / math.log(10),
    "sinh": lambda z: _hyperbolic(z, odd=True),
    "cosh": lambda z: _hyperbolic(z, odd=False),
    "tanh": _tanh,
    "sin": _rotated(lambda z: _hyperbolic(z, odd=True)),
    "cos": lambda z: _hyperbolic(z.times_i(), odd=False),
    "tan": _rotated(_tanh),
    "sinc": lambda z: select(abs(z) == 0, _lift(1), FUNCTIONS["sin"](z) / z),
    "asin": _asin,
    "acos": _acos,
    "atan": _rotated(_atanh),
    "asinh": _rotated(_asin),
    "acosh": _acosh,
    "atanh": _atanh,
}


def _add_reciprocals(name: str, of: str) -> None:
    FUNCTIONS[name] = lambda z: 1 / FUNCTIONS[of](z)
    FUNCTIONS[f"a{name}"] = lambda z: FUNCTIONS[f"a{of}"](1 / z)


for _suffix in "", "h":
    for _name, _of in ("sec", "cos"), ("csc", "sin"), ("cot", "tan"):
        _add_reciprocals(_name + _suffix, _of + _suffix)
# These two have a value at 0, where 1/z has none.
FUNCTIONS["acot"] = lambda z: select(abs(z) == 0, _lift(math.pi / 2), FUNCTIONS["atan"](1 / z))
FUNCTIONS["acoth"] = lambda z: select(abs(z) == 0, _lift(math.pi / 2).times_i(), _atanh(1 / z))

# Those whose value can be complex for a real argument.
_LEAVING = "sqrt log log1p log2 log10 asin acos asec acsc acosh atanh acoth asech"
LEAVE_THE_REALS = frozenset(_LEAVING.split())


def _loggamma(x: Real) -> Complex:
    return Complex.of(call("lgamma", x), where(x < 0, math.pi * call("floor", x), 0))


def _bessely(n: Real, x: Real) -> Complex:
    sign = where(x < 0, call("pow", constant(-1), n), 1)
    im = where(x < 0, 2 * sign * call("besselj", n, -x), 0)
    return Complex.of(sign * call("bessely", n, abs(x)), im)


def _besselk(n: Real, x: Real) -> Complex:
    sign = where(x < 0, call("pow", constant(-1), n), 1)
    im = where(x < 0, -math.pi * call("besseli", n, -x), 0)
    return Complex.of(sign * call("besselk", n, abs(x)), im)


def _lambertw(x: Real, branch: Real | None = None) -> Complex:
    """Solve w + log(w) = log(x) + 2πi·branch by Newton's method, where w is not real."""
    k = constant(0) if branch is None else branch
    target = Complex.of(call("log", abs(x)), where(x < 0, math.pi, 0) + 2 * math.pi * k)
    distance = sqrt(-2 * (math.e * x + 1))  # from the branch point, around which there is a series
    p, is_near = Complex.of(None, (2 * k + 1) * distance), (abs(2 * k + 1) == 1) & (distance < 2)
    series = p * (1 + p * (-1 / 3 + p * (11 / 72 - p * (43 / 540)))) - 1
    w = select(is_near, series, target - _log(target) + _log(target) / target)
    for _ in range(_NEWTON_STEPS):
        w = w - (w + _log(w) - target) * w / (1 + w)
    w = select(is_near & (distance < 2.0**-9), series, w)
    real = call("lambertw", x, k)
    return select(isnan(real), Complex.of(w.re, w.im), Complex.of(real))


# By sympy's name, the functions of real operands alone whose values can be complex.
CONTINUED: dict[str, Callable[..., Complex]] = {
    "loggamma": _loggamma,
    "bessely": _bessely,
    "besselk": _besselk,
    "LambertW": _lambertw,
}
