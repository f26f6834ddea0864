"""The frame of the kernels that run many formulas: the interpreter, and compiled batches.

A warp takes a task, which is one formula over one segment of the rows, and goes through it a tile
at a time. It either stores the predictions or totals them. Tasks that run at the same time share
a segment, so the columns come from L1 however wide the table is, and no warp waits for another.

The table has a column after a column, each padded to a multiple of `PADDING` rows by repeating its
last. A thread has 16 bytes in every 512 of a tile, and so meets its rows in the same order whatever
the tile's length. That is why both engines' totals have the same bits.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.ops.machine import FLOAT32, FLOAT64, Format, Real
from ptxexpr.ops.reductions import Reduction, rescale
from ptxexpr.ptx.builder import WARP, Builder
from ptxexpr.ptx.layout import VECTOR_BYTES
from ptxexpr.ptx.machine import Lanes, PtxMachine, spread
from ptxexpr.ptx.module import Module, Signature
from ptxexpr.ptx.types import F64, POINTER, U32, U64, Type, Value, immediate

PADDING = 256
WARP_BYTES = WARP * VECTOR_BYTES

_TASKS = {
    "count": U32,  # of formulas
    "tasks": U32,  # counted by the block
    "rows": U64,
    "span": U64,  # of a segment, in rows
    "table": POINTER,
    "pitch": U32,  # of its columns, in PADDING rows
    "parameters": POINTER,  # float64
    "parameters_pitch": U32,  # in elements; 0 if the formulas share them
    "out": POINTER,  # (formulas, rows) of predictions, or (formulas, totals, segments)
    "out_pitch": U64,  # of its last axis but one, in elements
    "plain_rows": U64,  # the first rows, which can be stored as vectors or need no weights
}
TOTALS = {"targets": POINTER, "weights": POINTER, "setting": F64}  # see `interleave`
_SCALING = {"scaling": POINTER, "level": F64}  # see `rescale`


class Variant(NamedTuple):
    """What such a kernel's text depends on, besides its formulas."""

    format: Format
    fast: bool = False
    reduction: Reduction | None = None  # None stores the predictions
    scaled: bool = False


def interleave(values: NDArray[np.float64], fmt: Format) -> NDArray[Any]:
    """Padded targets or weights, in the order in which a warp loads them whole lines at a time.

    It is a view, whose elements may be pairs of them.
    """
    if fmt is not FLOAT32:
        return values
    return values.view(np.complex128).reshape(-1, WARP, 2).transpose(0, 2, 1)


class Task(NamedTuple):
    formula: Value
    segment: Value
    first: Value  # of the segment's rows
    stop: Value


class Frame:
    def __init__(
        self, entry: str, variant: Variant, vectors: int, warps: int, extra: Mapping[str, Type] = {}
    ) -> None:
        """`vectors` is how many a thread has of each value. A block's `warps` take one formula
        over neighbouring segments. `extra` are the last parameters."""
        parameters = _TASKS | (TOTALS if variant.reduction else {})
        parameters |= _SCALING if variant.scaled else {}
        self.k = k = Builder(entry, Signature(parameters | dict(extra)), threads=warps * WARP)
        self.machine = PtxMachine(k, variant.format, variant.fast)
        self.lane, self.block, self._warps = _lane(k), k.special("ctaid.x"), warps
        self.variant, self._vectors, self._real = variant, vectors, self.machine.real
        self._width = VECTOR_BYTES // self._real.size
        self.lanes = vectors * self._width
        self._wide = PtxMachine(k, FLOAT64)

    @contextmanager
    def tasks(self) -> Iterator[Task]:
        """The loop over a block's tasks."""
        k = self.k
        with k.loop(self.block, k.param("tasks"), k.special("nctaid.x")) as task:
            segment = k.div(task, k.param("count"))
            formula = k.sub(task, k.mul(segment, k.param("count")))
            if self._warps > 1:
                segment = k.mad(segment, self._warps, k.div(k.special("tid.x"), WARP))
            place = k.mul(k.cvt(U64, formula), k.cvt(U64, k.param("parameters_pitch")))
            self.parameters = k.index(k.param("parameters"), place, F64.size)
            first = k.mul(k.cvt(U64, segment), k.param("span"))
            yield Task(
                formula, segment, first, k.min(k.add(first, k.param("span")), k.param("rows"))
            )

    @contextmanager
    def tiles(self, task: Task) -> Iterator[Value]:
        """The loop over a task's tiles, which gives the first row of each."""
        with self.k.loop(task.first, task.stop, self.lanes * WARP) as row:
            self._tile = self._own(self.k.param("table"), row, self._real)
            yield row

    def run(self, begin: Callable[[Value], Callable[[], Lanes]]) -> None:
        """`begin(formula)` starts a task, and gives what computes a tile's predictions."""
        k, reduction = self.k, self.variant.reduction
        with self.tasks() as task:
            formula, segment, first, stop = task
            predict = begin(formula)
            totals = [
                k.variable(immediate(F64, 0)) for _ in range(reduction.count if reduction else 0)
            ]
            with self.tiles(task) as row:
                predictions, plain = spread(predict(), self.lanes), self.is_plain(row)
                for is_plain in True, False:
                    with k.when(plain if is_plain else k.logic("not", plain)):
                        if reduction:
                            self._total(reduction, totals, predictions, formula, row, is_plain)
                        else:
                            self._store(predictions, formula, row, is_plain)
            for number, total in enumerate(totals):
                assert reduction
                line = k.cvt(U64, k.mad(formula, len(totals), number))
                place = k.mad(line, k.param("out_pitch"), k.cvt(U64, segment))
                with k.when(k.compare("lt", first, stop)):  # a block's last warps may have no rows
                    _publish(k, reduction, total, k.index(k.param("out"), place, F64.size))

    def is_plain(self, row: Value) -> Value:
        """Whether the tile that begins here has only plain rows."""
        return self.k.compare("le", self.k.add(row, self.lanes * WARP), self.k.param("plain_rows"))

    def per_row(self, name: str, row: Value) -> Lanes:
        """The thread's "targets" or "weights"."""
        k = self.k
        address = self._own(k.param(name), row, F64)
        pairs = range(0, self.lanes // 2 * WARP_BYTES, WARP_BYTES)
        return tuple(x for offset in pairs for x in k.load_vector(F64, 2, address, offset))

    def line(self, name: str, formula: Value) -> list[Value]:
        """The numbers that `rescale` takes. All but the level are in the parameter of that name."""
        k = self.k
        line = k.element(k.param(name), formula, 3 * F64.size)
        return [*(k.load(F64, line, place * F64.size) for place in range(3)), k.param("level")]

    def load(self, address: Value, *, read_only: bool = True) -> Lanes:
        """A thread's part of a tile, whose first vector is at this address."""
        k, offsets = self.k, range(0, self._vectors * WARP_BYTES, WARP_BYTES)
        vectors = (
            k.load_vector(self._real, self._width, address, offset, read_only=read_only)
            for offset in offsets
        )
        return tuple(lane for vector in vectors for lane in vector)

    def store(self, address: Value, value: Lanes) -> None:
        for number in range(self._vectors):
            vector = value[number * self._width : (number + 1) * self._width]
            self.k.store(address, *vector, offset=number * WARP_BYTES)

    def column(self, place: Value, lane: Value | None = None) -> Lanes:
        """All of the thread's rows, or just one from its first vector."""
        k, size = self.k, self._real.size
        address = k.element(self._tile, k.mul(place, k.param("pitch")), PADDING * size)
        if lane is None:
            return self.load(address)
        return (k.load(self._real, k.element(address, lane, size)),)

    def scalar(self, address: Value, offset: int = 0) -> Value:
        """A parameter or a literal, which is a float64 in memory."""
        return self.k.cvt(self._real, self.k.load(F64, address, offset))

    def _own(self, base: Value, row: Value, of: Type) -> Value:
        """The thread's first vector in the tile that begins at this row."""
        return self.k.element(self.k.index(base, row, of.size), self.lane, VECTOR_BYTES)

    def _store(self, predictions: Lanes, formula: Value, row: Value, whole: bool) -> None:
        k, size = self.k, self._real.size
        place = k.mad(k.cvt(U64, formula), k.param("out_pitch"), row)
        address = self._own(k.param("out"), place, self._real)
        if whole:
            self.store(address, predictions)
            return
        own = k.add(row, k.cvt(U64, k.mul(self.lane, self._width)))
        for lane, prediction in enumerate(predictions):
            step = lane // self._width * self._width * WARP + lane % self._width
            with k.when(k.compare("lt", k.add(own, step), k.param("rows"))):
                k.store(address, prediction, offset=step * size)

    def _total(
        self,
        reduction: Reduction,
        totals: Sequence[Value],
        predictions: Lanes,
        formula: Value,
        row: Value,
        unweighted: bool,
    ) -> None:
        k = self.k

        def real(value: Value) -> Real:
            return Real(self._wide, (value,))

        def load(name: str) -> list[Real]:
            return list(map(real, self.per_row(name, row)))

        scaling = list(map(real, self.line("scaling", formula))) if self.variant.scaled else []
        weights = [None] * self.lanes if unweighted or reduction.largest else load("weights")
        sums, setting = list(map(real, totals)), real(k.param("setting"))
        for prediction, y, weight in zip(predictions, load("targets"), weights, strict=True):
            p = real(k.cvt(F64, prediction))
            terms = reduction.terms(*(rescale(p, y, *scaling) if scaling else (p, y)), setting)
            sums = [reduction.merge(*pair, weight) for pair in zip(sums, terms, strict=True)]
        for total, new in zip(totals, sums, strict=True):
            k.assign(total, *new.handle)


class MergeKernel(NamedTuple):
    """Makes (totals, segments) into (totals,), with a warp for each and in a fixed order."""

    reduction: Reduction

    def generate(self, arch: str) -> Module:
        k = Builder("merge", Signature({"segments": U64, "parts": POINTER, "out": POINTER}), WARP)
        machine, segments = PtxMachine(k, FLOAT64), k.param("segments")
        line, total = k.cvt(U64, k.special("ctaid.x")), k.variable(immediate(F64, 0))
        with k.loop(k.cvt(U64, k.special("tid.x")), segments, WARP) as segment:
            part = k.load(F64, k.index(k.param("parts"), k.mad(line, segments, segment), F64.size))
            k.assign(total, *machine.run(self.reduction.merge, (total,), (part,)))
        _publish(k, self.reduction, total, k.index(k.param("out"), line, F64.size))
        return k.finish(arch)


def _lane(k: Builder) -> Value:
    return k.logic("and", k.special("tid.x"), WARP - 1)


def across_warp(k: Builder, reduction: Reduction, total: Value) -> Value:
    """The total of a warp's totals."""
    machine = PtxMachine(k, FLOAT64)
    for distance in 16, 8, 4, 2, 1:
        [total] = machine.run(reduction.merge, (total,), (k.exchange(total, distance),))
    return total


def _publish(k: Builder, reduction: Reduction, total: Value, address: Value) -> None:
    total = across_warp(k, reduction, total)
    with k.when(k.compare("eq", _lane(k), 0)):
        k.store(address, total)
