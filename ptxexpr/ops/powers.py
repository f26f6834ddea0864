"""Expand integer and half-integer powers into multiplications, within 4 ULP for any exponent."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from ptxexpr.ops import approximations as approx
from ptxexpr.ops.machine import Flag, Operand, Real, floor, fma, sqrt, where

T = TypeVar("T")
_Divide = Callable[[Any, Real], Real]

# `_Compensated` drops second-order errors, which reach half a float32 ULP a little beyond this.
MAX_EXPONENT = 512
# These need only a few plain operations, each adding up to one ULP. Others are compensated.
SHORT_EXPONENTS = frozenset({-1, -0.5, 0.5, 1, 1.5, 2, 2.5, 3, 4})


def expand_power(x: Real, exponent: float) -> Real:
    """Return x**exponent, for a nonzero multiple of ½ with |exponent| ≤ `MAX_EXPONENT`."""
    if exponent == 0.5:
        return sqrt(x)
    if exponent.is_integer():
        if exponent in SHORT_EXPONENTS:
            return _by_squaring(x, int(exponent), Real.__mul__) if exponent > 0 else 1 / x
        base, count = _Compensated(x, None), int(abs(exponent))
    else:
        x = x + 0  # turn -0 into 0, as pow does for a half-integer exponent
        root = sqrt(x)
        if exponent in SHORT_EXPONENTS:
            return expand_power(x, exponent - 0.5) * root if exponent > 0 else 1 / root
        base, count = _Compensated.root(x, root), int(abs(2 * exponent))
    if exponent < 0:
        base = base.reciprocal()
    return _by_squaring(base, count, _Compensated.times).rounded()


def whole_power(x: Real, exponent: Real) -> Real:
    """Return the bits of `expand_power`, for any exponent of its but the `SHORT_EXPONENTS`."""
    return _any_power(x, exponent, operator.truediv, sqrt)


def fast_whole_power(x: Real, exponent: Real) -> Real:
    return _any_power(x, exponent, approx.div, approx.sqrt)


def _any_power(x: Real, exponent: Real, div: _Divide, root: Callable[[Real], Real]) -> Real:
    """Square and multiply for every bit that an exponent may have. Leading zeros leave a 1."""
    is_half = floor(exponent) != exponent
    base = _Compensated.root(x + 0, root(x + 0), div).or_else(is_half, x, 0)
    base = base.reciprocal(div).or_else(exponent < 0, *base)
    count = abs(exponent) * where(is_half, 2, 1)
    result = base.or_else(is_set := count >= MAX_EXPONENT, 1, 0)
    for bit in range(MAX_EXPONENT.bit_length() - 2, -1, -1):
        count = count - where(is_set, 2 << bit, 0)
        result = result.times(result)
        result = result.times(base).or_else(is_set := count >= 1 << bit, *result)
    return result.rounded()


def _by_squaring(base: T, count: int, times: Callable[[T, T], T]) -> T:
    result = base
    for bit in f"{count:b}"[1:]:
        result = times(result, result)
        if bit == "1":
            result = times(result, base)
    return result


class _Compensated(NamedTuple):
    """Holds a rounded value and its accumulated rounding error, which is None if it is exact."""

    value: Real
    error: Real | None

    @staticmethod
    def root(x: Real, root: Real, div: _Divide = operator.truediv) -> "_Compensated":
        return _Compensated(root, div(fma(-root, root, x), 2 * root))

    def or_else(self, keep: Flag, value: Operand, error: Operand | None) -> "_Compensated":
        """Return this number where `keep` holds, and the given one elsewhere."""
        assert self.error is not None
        assert error is not None
        return _Compensated(where(keep, self.value, value), where(keep, self.error, error))

    def times(self, other: "_Compensated") -> "_Compensated":
        product = self.value * other.value
        error = fma(self.value, other.value, -product)
        for a, b in (self, other), (other, self):
            if a.error is not None:
                error = fma(a.error, b.value, error)
        return _Compensated(product, error)

    def reciprocal(self, div: _Divide = operator.truediv) -> "_Compensated":
        inverse = div(1, self.value)
        residual = fma(-self.value, inverse, 1)
        if self.error is not None:
            residual = fma(-self.error, inverse, residual)
        return _Compensated(inverse, residual * inverse)

    def rounded(self) -> Real:
        assert self.error is not None
        # At a zero or an infinity the error means nothing, and the value has the right sign.
        return where(abs(self.error) < abs(self.value), self.value + self.error, self.value)
