"""The emitter of `Gram`, which sums the products of a formula's outputs over each segment.

A second kernel adds the segments' sums up.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np

from ptxexpr.losses.gram import ACTIVE, Gram
from ptxexpr.losses.reductions import L2
from ptxexpr.ops.machine import FLOAT64, Real
from ptxexpr.ptx.access_layout import VECTOR_BYTES
from ptxexpr.ptx.builder import WARP, Builder
from ptxexpr.ptx.machine import Lanes, PtxMachine, broadcast
from ptxexpr.ptx.module import Module, Signature
from ptxexpr.ptx.sinks.base import OUT_PARAMETERS, BaseEmitter
from ptxexpr.ptx.sinks.targets import TARGET_PARAMETERS, load_interleaved, load_scaling
from ptxexpr.ptx.tile_loop import WARP_BYTES, Outputs, Task
from ptxexpr.ptx.types import F64, LOCAL, POINTER, S32, TYPES, U32, U64, Type, Value, immediate
from ptxexpr.ptx.warp import across_warp, sum_each

_STATUS = TYPES[np.dtype(np.int8)]
_NEGATIVE_ZERO = 2**63  # the bits of a float64 -0
_MERGE_PARAMETERS = {
    **dict.fromkeys(["widths", "offsets", "status"], POINTER),  # of `Problems`
    "parts": POINTER,  # as `GramEmitter` writes its `out`
    "out": POINTER,  # (sums,), from the first problem's on
    "segments": U64,
    "warps": U32,  # that share a problem's sums
}


class GramEmitter(BaseEmitter[Gram]):
    """Writes `out`, which is (sums, segments) in float64, from the first problem's sums on.

    A task's `formula` is an index into `Problems`. Each tile's products are added to the
    segment's sums in global memory, in a fixed order.
    """

    reads_slots = True

    @staticmethod
    def parameters(sink: Gram) -> dict[str, Type]:
        problems = ["formulas", "widths", "offsets", "status", "lines"]  # the fields of `Problems`
        problems += ["is_transformed", "factors"] if sink.whole else []
        return OUT_PARAMETERS | TARGET_PARAMETERS | dict.fromkeys(problems, POINTER)

    @contextmanager
    def select(self, task: Task) -> Iterator[Value]:
        """Skip a problem that is not active, and look up the formula of one that is."""
        k = self._k
        status = self._load_field("status", task, _STATUS)
        with k.when(k.compare("eq", k.cvt(S32, status), ACTIVE)):
            yield k.cvt(U32, self._load_field("formulas", task, U64))

    def take(self, task: Task, tile: Value, outputs: Outputs) -> None:
        """Add to the matrix's last rows first, as their columns fill many registers."""
        assert outputs.slots
        k, zero = self._k, immediate(U32, 0)
        self._slots, self._tile = outputs.slots, tile
        offset = k.sub(self._load_field("offsets", task, U64), k.load(U64, k.param("offsets")))
        element = k.mad(offset, k.param("out_pitch"), k.cvt(U64, task.segment))
        self._out = k.index(k.param("out"), element, F64.size)
        self._is_later_tile = k.compare("ne", tile, task.first)
        width = self._load_field("widths", task, U32)
        if self._sink.whole:
            is_transformed = k.cvt(S32, self._load_field("is_transformed", task, _STATUS))
            with k.when(k.compare("ne", is_transformed, 0)):
                self._transform(task, width)
        if self._sink.loss:
            self._take_loss(task, width)
            return
        y = load_interleaved(self._loop, k.param("targets"), tile)
        first, *others = self._extra_columns(task, self._load_output(zero), y)
        if self._sink.gradient:
            weighted = self._variables(first)
            with k.when(k.logic("not", self._is_plain(tile))):
                self._assign(weighted, self._product(weighted, self._load_weights()))
            self._add_last_row(zero, width, weighted, self._dot(weighted, first))
            return
        if self._sink.scaled:
            centred, residuals = others
            self._add_rows(k.add(width, 2), centred, residuals, first)
        self._add_triangle(k.add(width, 1), first)

    def _transform(self, task: Task, width: Value) -> None:
        """Replace the derivatives in their slots, as `Problems` says."""
        k, loop, one = self._k, self._loop, immediate(U32, 1)
        offset = self._load_field("offsets", task, U64)
        entry = k.variable(k.index(k.param("factors"), offset, F64.size))

        triangle = k.shift("shr", k.mad(width, width, width), 1)
        means = k.element(entry, triangle, F64.size)

        def next_entry() -> Value:
            value = k.load(F64, entry)
            k.assign(entry, k.element(entry, one, F64.size))
            return value

        with k.loop(one, k.add(width, 1), 1, unroll=False) as output:
            remainders = tuple(map(k.variable, self._load_output(output)))
            if self._sink.scaled:
                mean = k.load(F64, k.element(means, k.sub(output, 1), F64.size))
                for remainder in remainders:
                    k.assign(remainder, k.sub(remainder, mean))
            with k.loop(one, output, 1, unroll=False) as earlier:
                factor = k.sub(immediate(F64, 0), next_entry())
                with k.when(k.logic("not", k.compare("eq", factor, immediate(F64, 0)))):
                    for remainder, z in zip(remainders, self._load_output(earlier), strict=True):
                        k.assign(remainder, k.mad(factor, z, remainder))
            inverse = next_entry()
            solved = tuple(k.cvt(loop.real, k.mul(each, inverse)) for each in remainders)
            loop.store(loop.thread_address(self._slots.slots_address(), output, loop.real), solved)

    def _take_loss(self, task: Task, width: Value) -> None:
        """Take the loss of two rows at a time, as all at once would overfill registers and cache.

        The weighted slopes and curvatures wait in local memory.
        """
        k, loop, zero = self._k, self._loop, immediate(U32, 0)
        size = loop.thread_rows * F64.size
        self._slopes, total = k.reserve(LOCAL, 2 * size), k.variable(immediate(F64, 0))
        predictions = loop.thread_address(self._slots.slots_address(), zero, loop.real)

        def load_pair(name: str, pair: Value) -> Lanes:
            first = loop.thread_address(k.param(name), self._tile, F64)
            return tuple(k.load_vector(F64, 2, k.element(first, pair, WARP_BYTES)))

        with k.loop(zero, immediate(U32, loop.thread_rows // 2), 1, unroll=False) as pair:
            vector, within = k.div(pair, loop.vector_rows // 2), k.rem(pair, loop.vector_rows // 2)
            at = k.element(k.element(predictions, vector, WARP_BYTES), within, 2 * loop.real.size)
            p = tuple(k.cvt(F64, x) for x in k.load_vector(loop.real, 2, at, read_only=False))
            columns = self._extra_columns(task, p, load_pair("targets", pair))
            weights = k.variable(immediate(F64, 1)), k.variable(immediate(F64, 1))
            with k.when(k.logic("not", self._is_plain(self._tile))):
                self._assign(weights, load_pair("weights", pair))
            slopes, terms, curvatures = (self._product(weights, each) for each in columns)
            k.assign(total, k.add(total, k.add(*terms)))
            at = k.element(self._slopes, pair, VECTOR_BYTES)
            k.store(at, *slopes)
            k.store(at, *curvatures, offset=size)
        self._add_last_row(_triangle(k, width), width, self._load_local(0), total)
        with k.when(k.compare("ne", width, 0)):
            self._add_triangle(width, self._load_output(width))

    def _extra_columns(self, task: Task, p: Lanes, y: Lanes) -> list[Lanes]:
        """Compute the columns that follow the derivatives, from the predictions and the targets."""
        k, machine = self._k, PtxMachine(self._k, FLOAT64)
        scalars = k.param("setting"), *load_scaling(k, k.param("lines"), task.formula)
        setting, *scaling = (Real(machine, (scalar,)) for scalar in scalars)
        columns = self._sink.columns(Real(machine, p), Real(machine, y), setting, scaling)
        return [column.handle for column in columns]

    def _add_triangle(self, order: Value, last: Lanes) -> None:
        """Add to the matrix's first `order` rows, two at a time. `last` is the last one's column.

        One loop serves them all, as the interpreter leaves little room in the instruction cache.
        """
        k = self._k
        row, lower = k.variable(k.sub(order, 1)), self._variables(last)
        with k.block(repeat=True) as leave:
            self._add_rows(row, self._load_output(row), lower)
            with k.when(k.compare("lt", row, 2)):
                leave()
            self._assign(lower, self._load_output(k.sub(row, 1)))
            k.assign(row, k.sub(row, 2))

    def _add_rows(self, row: Value, upper: Lanes, lower: Lanes, *between: Lanes) -> None:
        """Add to a row of the matrix, counted from 0, and to any above it, given their columns.

        `between` are the columns after the derivatives and before those two. Each half of the warp
        writes one row.
        """
        k, lane = self._k, self._loop.lane
        upper, lower = self._variables(upper), self._variables(lower)

        def corner_of(weighted_upper: Lanes, weighted_lower: Lanes) -> Lanes:
            pairs = (weighted_upper, upper), (weighted_lower, upper), (weighted_lower, lower)
            return tuple(self._dot(*pair) for pair in pairs)

        corner = corner_of(upper, lower)
        with (
            nullcontext() if self._sink.loss else k.when(k.logic("not", self._is_plain(self._tile)))
        ):
            weights = self._load_local(1) if self._sink.loss else self._load_weights()
            weighted = self._product(upper, weights), self._product(lower, weights)
            self._assign(corner + upper + lower, corner_of(*weighted) + weighted[0] + weighted[1])

        above = k.sub(row, 1)
        start = k.mad(k.shift("shr", lane, 4), row, _triangle(k, above))
        # Lanes 0, 16 and 24 write the corner's three sums, of which row 0 has only the last.
        writers = k.select(
            k.compare("eq", row, 0), immediate(U32, 1 << 24), immediate(U32, 1 | 1 << 16 | 1 << 24)
        )
        writes = k.compare("ne", k.logic("and", k.shift("shr", writers, lane), 1), 0)
        index = k.add(k.add(start, above), k.logic("and", k.shift("shr", lane, 3), 1))
        self._add(self._address(index), [corner[0], *corner], writes)
        derivatives = k.sub(k.sub(row, k.min(row, 1)), len(between))
        self._add_products(start, [upper, lower], derivatives, *between)

    def _add_last_row(self, start: Value, width: Value, weighted: Lanes, last: Value) -> None:
        """Add to a row alone, given its weighted column and the thread's part of its last sum."""
        k = self._k
        self._add(self._address(k.add(start, width)), [last], k.compare("eq", self._loop.lane, 0))
        self._add_products(start, [weighted], width)

    def _add_products(self, start: Value, rows: list[Lanes], count: Value, *more: Lanes) -> None:
        """Add these rows' products with `count` derivatives and then `more`, from sum `start`."""
        k, one, address = self._k, immediate(U32, 1), self._k.variable(self._address(start))
        writes = k.compare("eq", k.logic("and", self._loop.lane, WARP // len(rows) - 1), 0)
        with k.loop(one, k.add(count, 1), 1, unroll=False) as output:
            column = self._load_output(output)
            self._add(address, [self._dot(each, column) for each in rows], writes)
            k.assign(address, k.index(address, k.param("out_pitch"), F64.size))
        for column in more:
            self._add(address, [self._dot(each, column) for each in rows], writes)
            k.assign(address, k.index(address, k.param("out_pitch"), F64.size))

    def _add(self, address: Value, totals: list[Value], writes: Value) -> None:
        """Sum the totals over the warp, as `sum_each` does, and add the writing lanes' to memory.

        A sum always has the same writer, whose additions keep their order.
        """
        k = self._k
        total = sum_each(k, self._loop.lane, totals)
        with k.when(k.logic("and", writes, self._is_later_tile)):
            k.add_to(address, total)
        with k.when(k.logic("and", writes, k.logic("not", self._is_later_tile))):
            k.store(address, total)

    def _address(self, index: Value) -> Value:
        """Return the address of the segment's part of one of the problem's sums."""
        k = self._k
        return k.index(self._out, k.mul(k.cvt(U64, index), k.param("out_pitch")), F64.size)

    def _dot(self, weighted: Lanes, column: Lanes) -> Value:
        """Return the dot product of two columns over the thread's rows."""
        k, total = self._k, immediate(F64, 0)
        for a, b in zip(weighted, broadcast(column, len(weighted)), strict=True):
            if self._sink.skips_dead_rows:
                bits = k.bitcast(U64, k.variable(b))
                is_dead = k.compare("eq", bits, immediate(U64, _NEGATIVE_ZERO))
                a = k.select(is_dead, immediate(F64, 0), a)
            total = k.mad(a, b, total)
        return total

    def _assign(self, variables: Lanes, values: Lanes) -> None:
        self._loop.machine.assign(variables, values)

    def _product(self, a: Lanes, b: Lanes) -> Lanes:
        return PtxMachine(self._k, FLOAT64).primitive("mul", a, b)

    def _variables(self, column: Lanes) -> Lanes:
        return tuple(map(self._k.variable, broadcast(column, self._loop.thread_rows)))

    def _load_weights(self) -> Lanes:
        return load_interleaved(self._loop, self._k.param("weights"), self._tile)

    def _load_local(self, column: int) -> Lanes:
        """Load a loss's weighted slopes (0) or curvatures (1)."""
        size = self._loop.thread_rows * F64.size
        offsets = range(column * size, (column + 1) * size, VECTOR_BYTES)
        return tuple(x for at in offsets for x in self._k.load_vector(F64, 2, self._slopes, at))

    def _load_field(self, name: str, task: Task, of: Type) -> Value:
        """Load the task's element of one of the arrays of `Problems`."""
        k = self._k
        return k.load(of, k.element(k.param(name), task.formula, of.size))

    def _load_output(self, index: Value) -> Lanes:
        """Load the prediction (0) or a derivative (from 1), in float64."""
        return tuple(self._k.cvt(F64, element) for element in self._slots.load_output(index))


def _triangle(k: Builder, order: Value) -> Value:
    """Count the sums in the matrix's first `order` rows."""
    return k.shift("shr", k.mad(order, order, order), 1)


@dataclass(frozen=True)
class GramMergeKernel:
    """Adds up the segments of the sums that active problems have, each in a block of one warp."""

    whole: bool  # as in `Gram`
    extra_columns: int

    def generate(self, arch: str) -> Module:
        k = Builder("merge_gram", Signature(_MERGE_PARAMETERS), WARP)
        block, lane, warps = k.special("ctaid.x"), k.special("tid.x"), k.param("warps")
        problem, segments = k.div(block, warps), k.param("segments")

        def field(name: str, of: Type) -> Value:
            return k.load(of, k.element(k.param(name), problem, of.size))

        size = k.add(field("widths", U32), self.extra_columns)
        if self.whole:
            size = _triangle(k, size)
        first = k.sub(field("offsets", U64), k.load(U64, k.param("offsets")))
        is_active = k.compare("eq", k.cvt(S32, field("status", _STATUS)), ACTIVE)
        with k.when(is_active), k.loop(k.rem(block, warps), size, warps) as own:
            index, total = k.add(first, k.cvt(U64, own)), k.variable(immediate(F64, 0))
            with k.loop(k.cvt(U64, lane), segments, WARP) as segment:
                part = k.index(k.param("parts"), k.mad(index, segments, segment), F64.size)
                k.assign(total, k.add(total, k.load(F64, part)))
            total = across_warp(k, L2, total)
            with k.when(k.compare("eq", lane, 0)):
                k.store(k.index(k.param("out"), index, F64.size), total)
        return k.finish(arch)
