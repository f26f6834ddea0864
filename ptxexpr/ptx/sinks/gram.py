"""The emitter of `Gram`, which sums the products of a formula's outputs over each segment.

A second kernel adds the segments' sums up.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from ptxexpr.losses.gram import ACTIVE, Gram
from ptxexpr.losses.reductions import L2
from ptxexpr.ops.machine import FLOAT64, Real
from ptxexpr.ptx.builder import WARP, Builder
from ptxexpr.ptx.machine import Lanes, PtxMachine, broadcast
from ptxexpr.ptx.module import Module, Signature
from ptxexpr.ptx.sinks.base import OUT_PARAMETERS, BaseEmitter
from ptxexpr.ptx.sinks.targets import TARGET_PARAMETERS, load_interleaved, load_scaling
from ptxexpr.ptx.tile_loop import Outputs, Task
from ptxexpr.ptx.types import F64, POINTER, S32, TYPES, U32, U64, Type, Value, immediate
from ptxexpr.ptx.warp import across_warp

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
        out = k.index(k.param("out"), element, F64.size)
        self._is_later_tile = k.compare("ne", tile, task.first)
        width = self._load_field("widths", task, U32)
        if self._sink.whole:
            is_transformed = k.cvt(S32, self._load_field("is_transformed", task, _STATUS))
            with k.when(k.compare("ne", is_transformed, 0)):
                self._transform(task, width)
        columns = self._extra_columns(task)

        triangle = k.shift("shr", k.mad(width, width, width), 1) if self._sink.whole else zero
        element = k.mul(k.cvt(U64, triangle), k.param("out_pitch"))
        self._next_sum = k.variable(k.index(out, element, F64.size))
        for count, column in enumerate(columns, 1):
            weighted = self._add_row(column, width)
            for other in columns[:count]:
                self._add_product(weighted, other)
        if self._sink.whole:
            k.assign(self._next_sum, out)
            with k.loop(immediate(U32, 1), k.add(width, 1), 1, unroll=False) as output:
                self._add_row(self._load_output(output), output)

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

    def _extra_columns(self, task: Task) -> list[Lanes]:
        """Compute the columns that follow the derivatives, from the prediction and the target."""
        k, machine = self._k, PtxMachine(self._k, FLOAT64)
        scalars = k.param("setting"), *load_scaling(k, k.param("lines"), task.formula)
        setting, *scaling = (Real(machine, (scalar,)) for scalar in scalars)
        p = Real(machine, self._load_output(immediate(U32, 0)))
        y = Real(machine, load_interleaved(self._loop, k.param("targets"), self._tile))
        return [column.handle for column in self._sink.columns(p, y, setting, scaling)]

    def _add_row(self, column: Lanes, count: Value) -> Lanes:
        """Add a column's products with the first `count` derivatives; return it weighted."""
        k, loop = self._k, self._loop
        weighted = tuple(map(k.variable, broadcast(column, loop.thread_rows)))
        with k.when(k.logic("not", self._is_plain(self._tile))):
            weights = load_interleaved(loop, k.param("weights"), self._tile)
            for element, weight in zip(weighted, weights, strict=True):
                k.assign(element, k.mul(element, weight))
        with k.loop(immediate(U32, 1), k.add(count, 1), 1, unroll=False) as output:
            self._add_product(weighted, self._load_output(output))
        return weighted

    def _add_product(self, weighted: Lanes, column: Lanes) -> None:
        """Add the dot product of two columns over the tile to the next sum, and move past it."""
        k, total = self._k, immediate(F64, 0)
        for a, b in zip(weighted, broadcast(column, len(weighted)), strict=True):
            if self._sink.skips_dead_rows:
                bits = k.bitcast(U64, k.variable(b))
                is_dead = k.compare("eq", bits, immediate(U64, _NEGATIVE_ZERO))
                a = k.select(is_dead, immediate(F64, 0), a)
            total = k.mad(a, b, total)
        total = k.variable(across_warp(k, L2, total))
        with k.when(k.compare("eq", self._loop.lane, 0)):
            with k.when(self._is_later_tile):
                k.assign(total, k.add(k.load(F64, self._next_sum, read_only=False), total))
            k.store(self._next_sum, total)
        k.assign(self._next_sum, k.index(self._next_sum, k.param("out_pitch"), F64.size))

    def _load_field(self, name: str, task: Task, of: Type) -> Value:
        """Load the task's element of one of the arrays of `Problems`."""
        k = self._k
        return k.load(of, k.element(k.param(name), task.formula, of.size))

    def _load_output(self, index: Value) -> Lanes:
        """Load the prediction (0) or a derivative (from 1), in float64."""
        return tuple(self._k.cvt(F64, element) for element in self._slots.load_output(index))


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
            size = k.shift("shr", k.mad(size, size, size), 1)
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
