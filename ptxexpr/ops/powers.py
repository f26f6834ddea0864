"""Whole and half powers by multiplication, within 4 ULP however many steps they take."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from ptxexpr.ops.machine import Real, fma, sqrt, where

T = TypeVar("T")

# `_Compensated` drops second-order errors, which reach half a float32 ULP a little beyond this.
LARGEST_EXPONENT = 512
# These take a few plain operations, each of which can add one ULP. Others are compensated.
SHORT_EXPONENTS = frozenset({-1, -0.5, 0.5, 1, 1.5, 2, 2.5, 3, 4})


def multiply_out(x: Real, exponent: float) -> Real:
    """x**exponent, for a whole or half exponent other than 0, up to `LARGEST_EXPONENT` in size."""
    if exponent == 0.5:
        return sqrt(x)
    if exponent.is_integer():
        if exponent in SHORT_EXPONENTS:
            return _by_squaring(x, int(exponent), Real.__mul__) if exponent > 0 else 1 / x
        base, count = _Compensated(x, None), int(abs(exponent))
    else:
        x = x + 0  # a half power of -0 is that of 0
        root = sqrt(x)
        if exponent in SHORT_EXPONENTS:
            return multiply_out(x, exponent - 0.5) * root if exponent > 0 else 1 / root
        base, count = _Compensated(root, fma(-root, root, x) / (2 * root)), int(abs(2 * exponent))
    if exponent < 0:
        base = base.reciprocal()
    return _by_squaring(base, count, _Compensated.times).rounded()


def _by_squaring(base: T, count: int, times: Callable[[T, T], T]) -> T:
    result = base
    for bit in f"{count:b}"[1:]:
        result = times(result, result)
        if bit == "1":
            result = times(result, base)
    return result


class _Compensated(NamedTuple):
    """A rounded value, and what rounding has taken from it so far (None for nothing)."""

    value: Real
    error: Real | None

    def times(self, other: "_Compensated") -> "_Compensated":
        product = self.value * other.value
        error = fma(self.value, other.value, -product)
        for a, b in (self, other), (other, self):
            if a.error is not None:
                error = fma(a.error, b.value, error)
        return _Compensated(product, error)

    def reciprocal(self) -> "_Compensated":
        inverse = 1 / self.value
        residual = fma(-self.value, inverse, 1)
        if self.error is not None:
            residual = fma(-self.error, inverse, residual)
        return _Compensated(inverse, residual * inverse)

    def rounded(self) -> Real:
        assert self.error is not None
        # At a zero or an infinity the error means nothing, and the value has the right sign.
        return where(abs(self.error) < abs(self.value), self.value + self.error, self.value)
