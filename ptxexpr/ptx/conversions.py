"""Conversions between float32 and float64 by integer instructions.

A `cvt` takes as long as any float64 instruction, which on most cards is as long as 32 or 64 others.
"""

import math
from dataclasses import dataclass

from ptxexpr.ops.double_double import Wide
from ptxexpr.ops.machine import FLOAT32, FLOAT64, Operand, Real, fma
from ptxexpr.ptx.builder import Builder
from ptxexpr.ptx.machine import Lanes, PtxMachine
from ptxexpr.ptx.types import F32, F64, S32, U32, Value, immediate

HIGH_FRACTION_BITS = FLOAT64.fraction_bits - 32  # in the high word of a float64
_SHIFT = FLOAT32.fraction_bits - HIGH_FRACTION_BITS  # that lines a float32's fields up with those
_BIAS = FLOAT64.bias - FLOAT32.bias
_SIGN, _FRACTION = 1 << 31, (1 << FLOAT32.fraction_bits) - 1


@dataclass(frozen=True, eq=False)
class _Widened(Real):
    """A float32 as a float64. Subtracting from it is one instruction, with no conversion."""

    small: Real  # the number over 2^896, whose fields are those of the float32
    scale: Real

    def __sub__(self, other: Operand) -> Real:
        return fma(self.small, self.scale, -other)


def widen(k: Builder, values: Lanes) -> Real:
    """Return float32 values in float64. Subtracting from an infinite one gives NaN."""
    machine = PtxMachine(k, FLOAT64)

    def small(x: Value) -> Value:
        bits = k.bitcast(U32, x)
        shifted = k.cvt(U32, k.shift("shr", k.cvt(S32, bits), _SHIFT))
        high = k.logic("and", shifted, _SIGN | (_SIGN - 1) >> _SHIFT)
        return k.join(F64, k.shift("shl", bits, 32 - _SHIFT), high)

    def scale(x: Value) -> Value:
        is_finite = k.compare("lt", k.abs(x), immediate(F32, math.inf))
        return k.select(is_finite, immediate(F64, 2.0**_BIAS), immediate(F64, math.nan))

    factors = (Real(machine, tuple(map(each, values))) for each in (small, scale))
    return _Widened(machine, tuple(k.cvt(F64, x) for x in values), *factors)


def high_word(value: float) -> int:
    return FLOAT64.encode(value) >> 32


def magnitude(k: Builder, x: Value) -> Value:
    """Return the high word of |x|, a float64. These order as the numbers do, with NaN last."""
    return k.logic("and", k.halves(x)[1], _SIGN - 1)


def split(k: Builder, x: Value) -> Wide:
    """Round a float64 to a sum of two float32, of which the first is nearest to it.

    Truncating would bias every sum of squares alike. The pair is within 2^-126 of a number that is
    smaller than that, and is not finite for one that is too large.
    """
    machine, (low, high) = PtxMachine(k, FLOAT32), k.halves(x)
    least, most = high_word(2.0**-FLOAT32.bias), high_word(2.0 ** (FLOAT32.bias + 1))
    rebiased = k.sub(k.min(k.max(magnitude(k, x), least), most), least)
    unsigned = k.logic("or", k.shift("shl", rebiased, _SHIFT), k.shift("shr", low, 32 - _SHIFT))
    first = k.logic("or", unsigned, k.logic("and", high, _SIGN))
    truncated, unit, other_bits = (
        Real(machine, (each,))
        for each in (
            k.bitcast(F32, first),
            k.bitcast(F32, k.logic("and", first, 2**32 - 1 - _FRACTION)),
            k.cvt(F32, k.logic("and", low, (1 << 32 - _SHIFT) - 1)),
        )
    )
    fraction = other_bits * 2.0**-FLOAT64.fraction_bits
    nearest = fma(fraction, unit, truncated)
    return Wide(nearest, fma(fraction, unit, truncated - nearest))


def narrow(k: Builder, x: Value) -> Value:
    """Round a float64 to float32, within the range of `split`."""
    nearest: Lanes = split(k, x).high.handle
    return nearest[0]
