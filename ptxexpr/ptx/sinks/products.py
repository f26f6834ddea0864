"""Adds the products of a tile's columns to the sums of a Gram matrix, in float64."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple, TypeAlias

from ptxexpr.ops.machine import FLOAT64
from ptxexpr.ptx.builder import WARP, Builder
from ptxexpr.ptx.machine import Lanes, PtxMachine, broadcast
from ptxexpr.ptx.tile_loop import OutputSlots, TileLoop
from ptxexpr.ptx.types import F64, U32, U64, Value, immediate
from ptxexpr.ptx.warp import sum_each

_NEGATIVE_ZERO = 2**63  # the bits of a float64 -0

# The registers that hold a thread's part of a column, and its part of one sum.
Column: TypeAlias = tuple[Value, ...]
Partial: TypeAlias = tuple[Value, ...]


class Weights(NamedTuple):
    load: Callable[[], Lanes]  # in float64
    apply: Value | None = None  # the predicate of a tile that has any; None if all do


class Destination(NamedTuple):
    """Says where a segment's sums are."""

    first: Value  # the address of the first
    pitch: Value  # the stride between them, in elements
    has_sums: Value  # whether an earlier tile has written them


class Products:
    """Walks the lower triangle. A subclass may change how columns are held and multiplied."""

    def __init__(
        self, loop: TileLoop, slots: OutputSlots, out: Destination, skips_dead_rows: bool = False
    ) -> None:
        self._loop, self._k, self._slots, self._out = loop, loop.k, slots, out
        self._skips_dead_rows = skips_dead_rows

    def load(self, index: Value) -> Column:
        """Load the prediction (0) or a derivative (from 1)."""
        return tuple(self._k.cvt(F64, element) for element in self._slots.load_output(index))

    def dot(self, weighted: Column, column: Column) -> Partial:
        """Return the dot product of two columns over the thread's rows."""
        k, total = self._k, immediate(F64, 0)
        for a, b in zip(weighted, broadcast(column, len(weighted)), strict=True):
            if self._skips_dead_rows:
                bits = k.bitcast(U64, k.variable(b))
                is_dead = k.compare("eq", bits, immediate(U64, _NEGATIVE_ZERO))
                a = k.select(is_dead, immediate(F64, 0), a)
            total = k.mad(a, b, total)
        return (total,)

    def across_warp(self, parts: Sequence[Partial]) -> Value:
        """Do what `sum_each` does, and give a float64."""
        return sum_each(self._k, self._loop.lane, [total for (total,) in parts])

    def add_matrix(self, width: Value, extra: Sequence[Column], weights: Weights | None) -> None:
        """Add to the whole triangle of `width` derivatives and then 0, 1 or 3 more columns.

        The last rows go first, as their columns fill many registers.
        """
        k = self._k
        if len(extra) > 1:
            self._add_rows(k.add(width, 2), weights, *extra[1:], extra[0])
        if extra:
            self._add_triangle(k.add(width, 1), weights, extra[0])
        else:
            self._add_triangle(width, weights, self.load(width))

    def add_last_row(self, start: Value, width: Value, weighted: Column, last: Partial) -> None:
        """Add to a row alone, given its weighted column and the thread's part of its last sum."""
        k = self._k
        self._add(self._address(k.add(start, width)), [last], k.compare("eq", self._loop.lane, 0))
        self._add_products(start, [weighted], width)

    def _add_triangle(self, order: Value, weights: Weights | None, last: Column) -> None:
        """Add to the matrix's first `order` rows, two at a time. `last` is the last one's column.

        One loop serves them all, as the interpreter leaves little room in the instruction cache.
        """
        k = self._k
        row, lower = k.variable(k.sub(order, 1)), self.variables(last)
        with k.block(repeat=True) as leave:
            self._add_rows(row, weights, self.load(row), lower)
            with k.when(k.compare("lt", row, 2)):
                leave()
            self._loop.machine.assign(lower, self.load(k.sub(row, 1)))
            k.assign(row, k.sub(row, 2))

    def _add_rows(
        self, row: Value, weights: Weights | None, upper: Column, lower: Column, *between: Column
    ) -> None:
        """Add to a row of the matrix, counted from 0, and to any above it, given their columns.

        `between` are the columns after the derivatives and before those two. Each half of the warp
        writes one row.
        """
        k, lane = self._k, self._loop.lane
        upper, lower = self.variables(upper), self.variables(lower)

        def corner_of(weighted_upper: Column, weighted_lower: Column) -> list[Partial]:
            pairs = (weighted_upper, upper), (weighted_lower, upper), (weighted_lower, lower)
            return [self.dot(*pair) for pair in pairs]

        corner = corner_of(upper, lower)
        if weights:
            with k.when(weights.apply) if weights.apply else nullcontext():
                loaded = weights.load()
                weighted = multiply_float64(k, upper, loaded), multiply_float64(k, lower, loaded)
                new = *corner_of(*weighted), *weighted
                for variables, values in zip((*corner, upper, lower), new, strict=True):
                    self._loop.machine.assign(variables, values)

        above = k.sub(row, 1)
        start = k.mad(k.shift("shr", lane, 4), row, triangle(k, above))
        # Lanes 0, 16 and 24 write the corner's three sums, of which row 0 has only the last.
        writers = k.select(
            k.compare("eq", row, 0), immediate(U32, 1 << 24), immediate(U32, 1 | 1 << 16 | 1 << 24)
        )
        writes = k.compare("ne", k.logic("and", k.shift("shr", writers, lane), 1), 0)
        index = k.add(k.add(start, above), k.logic("and", k.shift("shr", lane, 3), 1))
        self._add(self._address(index), [corner[0], *corner], writes)
        derivatives = k.sub(k.sub(row, k.min(row, 1)), len(between))
        self._add_products(start, [upper, lower], derivatives, *between)

    def _add_products(self, start: Value, rows: list[Column], count: Value, *more: Column) -> None:
        """Add these rows' products with `count` derivatives and then `more`, from sum `start`."""
        k, one, address = self._k, immediate(U32, 1), self._k.variable(self._address(start))
        writes = k.compare("eq", k.logic("and", self._loop.lane, WARP // len(rows) - 1), 0)

        def add(column: Column) -> None:
            self._add(address, [self.dot(each, column) for each in rows], writes)
            k.assign(address, k.index(address, self._out.pitch, F64.size))

        with k.loop(one, k.add(count, 1), 1, unroll=False) as output:
            add(self.load(output))
        for column in more:
            add(column)

    def _add(self, address: Value, parts: list[Partial], writes: Value) -> None:
        """Sum the parts over the warp, and add the writing lanes' sums to memory.

        A sum always has the same writer, whose additions keep their order.
        """
        k, total = self._k, self.across_warp(parts)
        with k.when(k.logic("and", writes, self._out.has_sums)):
            k.add_to(address, total)
        with k.when(k.logic("and", writes, k.logic("not", self._out.has_sums))):
            k.store(address, total)

    def _address(self, index: Value) -> Value:
        """Return the address of the segment's part of one of the problem's sums."""
        k = self._k
        return k.index(self._out.first, k.mul(k.cvt(U64, index), self._out.pitch), F64.size)

    def variables(self, column: Column) -> Column:
        return tuple(map(self._k.variable, broadcast(column, self._loop.thread_rows)))


def multiply_float64(k: Builder, a: Lanes, b: Lanes) -> Lanes:
    return PtxMachine(k, FLOAT64).primitive("mul", a, b)


def triangle(k: Builder, order: Value) -> Value:
    """Count the sums in the matrix's first `order` rows."""
    return k.shift("shr", k.mad(order, order, order), 1)
