"""The emitter of `Gram`, which sums the products of a formula's outputs over each segment.

A second kernel adds the segments' sums up.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from ptxexpr.losses.gram import ACTIVE, Gram
from ptxexpr.losses.reductions import L2
from ptxexpr.ops.machine import FLOAT64, Real
from ptxexpr.ptx.access_layout import VECTOR_BYTES
from ptxexpr.ptx.builder import WARP, Builder
from ptxexpr.ptx.machine import Lanes, PtxMachine
from ptxexpr.ptx.module import Module, Signature
from ptxexpr.ptx.sinks.base import OUT_PARAMETERS, BaseEmitter
from ptxexpr.ptx.sinks.fixed_point import FixedPointProducts
from ptxexpr.ptx.sinks.products import Destination, Products, Weights, multiply_float64, triangle
from ptxexpr.ptx.sinks.targets import TARGET_PARAMETERS, load_interleaved, load_scaling
from ptxexpr.ptx.tile_loop import WARP_BYTES, Outputs, Task
from ptxexpr.ptx.types import F64, LOCAL, POINTER, S32, TYPES, U32, U64, Type, Value, immediate
from ptxexpr.ptx.warp import across_warp

_STATUS = TYPES[np.dtype(np.int8)]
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
        assert outputs.slots
        k, loop, zero = self._k, self._loop, immediate(U32, 0)
        self._slots, self._tile, pitch = outputs.slots, tile, k.param("out_pitch")
        offset = k.sub(self._load_field("offsets", task, U64), k.load(U64, k.param("offsets")))
        element = k.mad(offset, pitch, k.cvt(U64, task.segment))
        first = k.index(k.param("out"), element, F64.size)
        self._out = Destination(first, pitch, k.compare("ne", tile, task.first))
        self._products = Products(loop, self._slots, self._out, self._sink.skips_dead_rows)
        width = self._load_field("widths", task, U32)
        if self._sink.whole:
            is_transformed = k.cvt(S32, self._load_field("is_transformed", task, _STATUS))
            with k.when(k.compare("ne", is_transformed, 0)):
                self._transform(task, width)
        if self._sink.loss:
            self._take_loss(task, width)
            return

        def extra_columns() -> list[Lanes]:
            y = load_interleaved(loop, k.param("targets"), tile)
            return self._extra_columns(task, self._slots.load_output(zero), y)

        has_weights = k.logic("not", self._is_plain(tile))
        if self._sink.whole:
            self._add_matrix(width, extra_columns, Weights(self._load_weights, has_weights))
            return
        [column] = extra_columns()
        weighted = self._products.variables(column)
        with k.when(has_weights):
            loop.machine.assign(weighted, multiply_float64(k, weighted, self._load_weights()))
        self._products.add_last_row(zero, width, weighted, self._products.dot(weighted, column))

    def _add_matrix(
        self, width: Value, extra_columns: Callable[[], Sequence[Lanes]], weights: Weights
    ) -> None:
        k = self._k
        with k.block() as done:
            if self._loop.spares_float64:
                with k.block() as give_up:
                    integers = FixedPointProducts(self._loop, self._slots, self._out)
                    integers.add_if_in_range(width, extra_columns(), weights, give_up)
                    done()
            self._products.add_matrix(width, extra_columns(), weights)

    def _transform(self, task: Task, width: Value) -> None:
        """Replace the derivatives in their slots, as `Problems` says."""
        k, loop, one = self._k, self._loop, immediate(U32, 1)
        offset = self._load_field("offsets", task, U64)
        entry = k.variable(k.index(k.param("factors"), offset, F64.size))

        means = k.element(entry, triangle(k, width), F64.size)

        def next_entry() -> Value:
            value = k.load(F64, entry)
            k.assign(entry, k.element(entry, one, F64.size))
            return value

        with k.loop(one, k.add(width, 1), 1, unroll=False) as output:
            remainders = tuple(map(k.variable, self._products.load(output)))
            if self._sink.scaled:
                mean = k.load(F64, k.element(means, k.sub(output, 1), F64.size))
                for remainder in remainders:
                    k.assign(remainder, k.sub(remainder, mean))
            with k.loop(one, output, 1, unroll=False) as earlier:
                factor = k.sub(immediate(F64, 0), next_entry())
                with k.when(k.logic("not", k.compare("eq", factor, immediate(F64, 0)))):
                    for remainder, z in zip(remainders, self._products.load(earlier), strict=True):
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

        with k.loop(zero, immediate(U32, loop.thread_rows // 2), 1, unroll=False) as pair:
            vector, within = k.div(pair, loop.vector_rows // 2), k.rem(pair, loop.vector_rows // 2)
            at = k.element(k.element(predictions, vector, WARP_BYTES), within, 2 * loop.real.size)
            p = tuple(k.load_vector(loop.real, 2, at, read_only=False))
            y = load_interleaved(loop, k.param("targets"), self._tile, pair)
            columns = self._extra_columns(task, p, y)
            weights = k.variable(immediate(F64, 1)), k.variable(immediate(F64, 1))
            with k.when(k.logic("not", self._is_plain(self._tile))):
                loop.machine.assign(weights, self._load_weights(pair))
            slopes, terms, curvatures = (multiply_float64(k, weights, each) for each in columns)
            k.assign(total, k.add(total, k.add(*terms)))
            at = k.element(self._slopes, pair, VECTOR_BYTES)
            k.store(at, *slopes)
            k.store(at, *curvatures, offset=size)
        self._products.add_last_row(triangle(k, width), width, self._load_local(0), (total,))
        with k.when(k.compare("ne", width, 0)):
            self._add_matrix(width, lambda: (), Weights(lambda: self._load_local(1)))

    def _extra_columns(self, task: Task, p: Lanes, y: Lanes) -> list[Lanes]:
        """Compute the columns that follow the derivatives, from the predictions and the targets."""
        k, machine = self._k, PtxMachine(self._k, FLOAT64)
        scalars = k.param("setting"), *load_scaling(k, k.param("lines"), task.formula)
        setting, *scaling = (Real(machine, (scalar,)) for scalar in scalars)
        predictions = self._in_float64(p)
        columns = self._sink.columns(predictions, Real(machine, y), setting, scaling)
        return [column.handle for column in columns]

    def _load_weights(self, step: Value | None = None) -> Lanes:
        return load_interleaved(self._loop, self._k.param("weights"), self._tile, step)

    def _load_local(self, column: int) -> Lanes:
        """Load a loss's weighted slopes (0) or curvatures (1)."""
        size = self._loop.thread_rows * F64.size
        offsets = range(column * size, (column + 1) * size, VECTOR_BYTES)
        return tuple(x for at in offsets for x in self._k.load_vector(F64, 2, self._slopes, at))

    def _load_field(self, name: str, task: Task, of: Type) -> Value:
        """Load the task's element of one of the arrays of `Problems`."""
        k = self._k
        return k.load(of, k.element(k.param(name), task.formula, of.size))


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
            size = triangle(k, size)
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
