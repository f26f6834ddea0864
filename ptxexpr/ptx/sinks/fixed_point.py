"""Adds up the products of float32 columns in integers, for GPUs that are weak in float64.

Each column of a tile, times the root of its weights, is rounded to float32, and then to 28 bits of
its largest element. In norm, that moves it about as far as the derivatives' own rounding did. The
products of the 128 rows then add up in an int64 with no error at all. So the sums are still those
of a true Gram matrix, as the solver needs: an error in the sums themselves would count as its
square root in the derivatives.

The residuals need more than a small error in norm, as a parameter may depend on the small ones
alone. So a tile on which one of them would keep too few bits is left to float64.
"""

import functools
from collections.abc import Sequence
from contextlib import nullcontext

from ptxexpr.ops.machine import FLOAT32
from ptxexpr.ptx.builder import Case
from ptxexpr.ptx.conversions import HIGH_FRACTION_BITS, magnitude, narrow
from ptxexpr.ptx.machine import Lanes, broadcast
from ptxexpr.ptx.sinks.products import Column, Partial, Products, Weights
from ptxexpr.ptx.types import F32, F64, LOCAL, S32, S64, U32, Value, immediate
from ptxexpr.ptx.warp import pick, sum_each, warp_max

_BITS = 28  # of an element's magnitude, so that 128 products stay below 2^63
_RESIDUAL_BITS = 8  # that each must keep, unless it is 0
_MAX_WIDTH = 127
# The biased exponents that a column's largest element may have. Below them underflow would show.
_LEAST, _MOST = 40, 2 * FLOAT32.bias


class FixedPointProducts(Products):
    """Holds a column as an int32 for each row, and then the exponent of their unit."""

    def add_if_in_range(
        self, width: Value, extra: Sequence[Lanes], weights: Weights, give_up: Case
    ) -> None:
        """Do what `add_matrix` does with float64 columns; or give up, with nothing changed.

        That is for a column that is 0, tiny, huge or not finite on this tile, and for residuals
        that are too unequal. Those are the last of `extra`.
        """
        k, loop, zero = self._k, self._loop, immediate(U32, 0)
        assert loop.tile_rows << 2 * _BITS <= 2**63
        with k.when(k.compare("ge", width, _MAX_WIDTH + 1)):
            give_up()
        self._exponents = k.reserve(LOCAL, (_MAX_WIDTH + 1) * S32.size)
        roots, outputs = self._roots(weights), (immediate(U32, 1), k.add(width, 1), 1)

        def weighted(column: Lanes) -> Lanes:
            return loop.machine.primitive("mul", column, roots)

        last = [weighted(tuple(narrow(k, x) for x in column)) for column in extra]
        exponents = [self._exponent(column, give_up) for column in last]
        if last:
            with k.when(k.vote_any(self._loses_a_row(last[-1], exponents[-1]))):
                give_up()
        k.store(self._exponent_address(zero), immediate(S32, 0))  # which is loaded and not used
        with k.loop(*outputs, unroll=False) as index:
            exponent = self._exponent(weighted(self._slots.load_output(index)), give_up)
            k.store(self._exponent_address(index), exponent)
        with k.loop(*outputs, unroll=False) as index:
            exponent = k.load(S32, self._exponent_address(index))
            *integers, _ = self._quantised(weighted(self._slots.load_output(index)), exponent)
            bits = tuple(k.bitcast(F32, k.cvt(U32, each)) for each in integers)
            loop.store(loop.thread_address(self._slots.slots_address(), index, F32), bits)
        self.add_matrix(width, list(map(self._quantised, last, exponents)), None)

    def load(self, index: Value) -> Column:
        k = self._k
        integers = (k.cvt(S32, k.bitcast(U32, x)) for x in self._slots.load_output(index))
        return *integers, k.load(S32, self._exponent_address(index))

    def dot(self, weighted: Column, column: Column) -> Partial:
        k, total = self._k, immediate(S64, 0)
        for a, b in zip(weighted[:-1], column[:-1], strict=True):
            total = k.mad_wide(a, b, total)
        return total, k.add(weighted[-1], column[-1])

    def across_warp(self, parts: Sequence[Partial]) -> Value:
        k, lane, (totals, exponents) = self._k, self._loop.lane, zip(*parts, strict=True)
        low, high = k.halves(k.cvt(F64, sum_each(k, lane, totals)))
        scaled = k.add(
            high, k.shift("shl", k.cvt(U32, pick(k, lane, exponents)), HIGH_FRACTION_BITS)
        )
        return k.join(F64, low, k.select(k.compare("eq", high, 0), high, scaled))

    def _roots(self, weights: Weights) -> Lanes:
        """Return those of the weights, with NaN for one that is too small for a float32."""
        k, one = self._k, immediate(F32, 1)
        roots = self.variables((one,))
        with k.when(weights.apply) if weights.apply else nullcontext():
            for root, wide in zip(roots, weights.load(), strict=True):
                weight = narrow(k, wide)
                is_lost = k.compare("lt", weight, immediate(F32, 2.0 ** (_LEAST - FLOAT32.bias)))
                is_lost = k.logic("and", is_lost, k.compare("ne", magnitude(k, wide), 0))
                value = k.select(k.compare("eq", weight, one), one, k.approximate("sqrt", weight))
                k.assign(root, k.select(is_lost, immediate(F32, float("nan")), value))
        return roots

    def _exponent(self, column: Lanes, give_up: Case) -> Value:
        """Return that of the unit in which the whole warp's rows of a column are to be counted."""
        k = self._k
        largest = warp_max(k, functools.reduce(k.max, self._magnitudes(column)))
        biased = k.shift("shr", largest, FLOAT32.fraction_bits)
        with k.when(k.vote_any(k.compare("ge", k.sub(biased, _LEAST), _MOST + 1 - _LEAST))):
            give_up()
        return k.sub(k.cvt(S32, biased), FLOAT32.bias - 1 + _BITS)

    def _loses_a_row(self, residuals: Lanes, exponent: Value) -> Value:
        """Test whether one of the thread's rows would keep too few bits in this unit."""
        k = self._k
        below = (k.sub(each, 1) for each in self._magnitudes(residuals))  # 0 wraps to the largest
        biased = k.cvt(U32, k.add(exponent, FLOAT32.bias + _RESIDUAL_BITS))
        least = k.shift("shl", biased, FLOAT32.fraction_bits)
        return k.compare("lt", functools.reduce(k.min, below), least)

    def _magnitudes(self, column: Lanes) -> list[Value]:
        """Return the bits of each |x|. These order as the numbers do, with NaN last."""
        return [self._k.logic("and", self._k.bitcast(U32, x), 2**31 - 1) for x in column]

    def _quantised(self, column: Lanes, exponent: Value) -> Column:
        k = self._k
        biased = k.cvt(U32, k.sub(immediate(S32, FLOAT32.bias), exponent))
        scale = k.bitcast(F32, k.shift("shl", biased, FLOAT32.fraction_bits))
        rows = broadcast(column, self._loop.thread_rows)
        return *(k.round(k.mul(x, scale)) for x in rows), exponent

    def _exponent_address(self, index: Value) -> Value:
        return self._k.element(self._exponents, index, S32.size)
