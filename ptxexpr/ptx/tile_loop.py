"""The frame of the kernels that run many formulas: the interpreter, and compiled batches.

A warp takes a task, which is one formula over one segment of the rows, and goes through it a tile
at a time. It either stores the predictions or totals them. Tasks that run at the same time share
a segment, so the columns come from L1 however wide the table is, and no warp waits for another.

The table has a column after a column, each padded to a multiple of `PADDING` rows by repeating its
last. A thread has 16 bytes in every 512 of a tile, and so meets its rows in the same order whatever
the tile's length. That is why both engines' totals have the same bits.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.losses.reductions import UNSCALED, Reduction, rescale
from ptxexpr.ops.machine import FLOAT32, FLOAT64, Format, Real
from ptxexpr.ptx.access_layout import VECTOR_BYTES
from ptxexpr.ptx.builder import WARP, Builder
from ptxexpr.ptx.machine import Lanes, PtxMachine, broadcast
from ptxexpr.ptx.module import Module, Signature
from ptxexpr.ptx.types import F64, LOCAL, POINTER, S64, U32, U64, Type, Value, immediate

PADDING = 256
WARP_BYTES = WARP * VECTOR_BYTES
# Of a formula, over all of a launch's targets. They must fit in the stack that a thread has anyway.
MAX_TOTALS = 64

_TASKS = {
    "count": U32,  # of formulas
    "tasks": U32,  # counted by the block
    "first_segment": U32,  # of this launch, likewise
    "queue": POINTER,  # 0, and 0 again at the end. Only for fewer blocks than tasks.
    "rows": U64,
    "span": U64,  # of a segment, in rows
    "table": POINTER,
    "pitch": U32,  # of its columns, in PADDING rows
    "parameters": POINTER,  # float64
    "parameters_pitch": U32,  # in elements; 0 if the formulas share them
    "out": POINTER,  # (formulas, rows) of predictions, or (formulas, targets, totals, segments)
    "out_pitch": U64,  # of its last axis but one, in elements
    "plain_rows": U64,  # the first rows, which can be stored as vectors or need no weights
}
TOTALS = {"targets": POINTER, "weights": POINTER, "setting": F64}  # see `interleave`
_FAILED = {"failed": POINTER}  # 0 for each formula at first. Unused where there is one segment.
_SCALING = {"scaling": POINTER}  # (formulas, targets, 4); see `rescale`
_SEVERAL = {"target_count": U32, "target_pitch": S64}  # the pitch is in bytes


class Variant(NamedTuple):
    """What such a kernel's text depends on, besides its formulas."""

    format: Format
    fast: bool = False
    reduction: Reduction | None = None  # None stores the predictions
    scaled: bool = False
    several: bool = False  # whether it takes any number of targets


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
    first: Value  # of the segment's tiles
    stop: Value


class Frame:
    def __init__(
        self, entry: str, variant: Variant, vectors: int, warps: int, extra: Mapping[str, Type] = {}
    ) -> None:
        """`vectors` is how many a thread has of each value. A block's `warps` take one formula
        over neighbouring segments. `extra` are the last parameters."""
        parameters = _TASKS | (TOTALS | _FAILED if variant.reduction else {})
        parameters |= (_SCALING if variant.scaled else {}) | (_SEVERAL if variant.several else {})
        self.k = k = Builder(entry, Signature(parameters | dict(extra)), threads=warps * WARP)
        self.machine = PtxMachine(k, variant.format, variant.fast)
        self.block, self._warps = k.special("ctaid.x"), warps
        self.lane = _lane(k) if warps > 1 else k.special("tid.x")
        self.variant, self._vectors, self._real = variant, vectors, self.machine.real
        self._width = VECTOR_BYTES // self._real.size
        self.lanes = vectors * self._width

    @contextmanager
    def tasks(self) -> Iterator[Task]:
        """The loop over a block's tasks. A lone warp takes its next one from the queue, which keeps
        those that run together on the same rows."""
        k = self.k
        tasks, blocks = k.param("tasks"), k.special("nctaid.x")
        with k.loop(self.block, tasks, blocks) as task:
            turn = k.variable(task)
            if self._warps == 1:
                with k.when(k.compare("lt", blocks, tasks)):
                    k.assign(turn, k.take_turn(k.param("queue"), k.sub(tasks, 1)))
            segment = k.div(task, k.param("count"))
            formula = k.sub(task, k.mul(segment, k.param("count")))
            segment = k.add(segment, k.param("first_segment"))
            if self._warps > 1:
                segment = k.mad(segment, self._warps, k.div(k.special("tid.x"), WARP))
            self._formula, first = formula, k.mul(segment, tiles := self._tiles_in("span"))
            yield Task(formula, segment, first, k.min(k.add(first, tiles), self._tiles_in("rows")))
            k.assign(task, k.shfl_lane0(turn))

    def _tiles_in(self, name: str) -> Value:
        k, rows = self.k, self.lanes * WARP
        return k.cvt(U32, k.shift("shr", k.add(k.param(name), rows - 1), rows.bit_length() - 1))

    def parameters(self) -> Value:
        """The formula's."""
        k = self.k
        place = k.mul(k.cvt(U64, self._formula), k.cvt(U64, k.param("parameters_pitch")))
        return k.index(k.param("parameters"), place, F64.size)

    @contextmanager
    def tiles(self, task: Task) -> Iterator[Value]:
        """The loop over a task's tiles, which gives the number of each."""
        with self.k.loop(task.first, task.stop, 1) as tile:
            self._tile = self._own(self.k.param("table"), tile, self._real)
            yield tile

    def row(self, tile: Value) -> Value:
        """Its first."""
        return self.k.mul(self.k.cvt(U64, tile), self.lanes * WARP)

    def run(self, begin: Callable[[Value], Callable[[], Lanes]]) -> None:
        """`begin(formula)` starts a task, and gives what computes a tile's predictions."""
        k, reduction = self.k, self.variant.reduction
        with self.tasks() as task:
            predict = begin(task.formula)
            totals = _Totals(self, reduction, task) if reduction else None
            with self.tiles(totals.unless_failed() if totals else task) as tile:
                predictions, plain = broadcast(predict(), self.lanes), self.is_plain(tile)
                for is_plain in True, False:
                    with k.when(plain if is_plain else k.logic("not", plain)):
                        if totals:
                            totals.add(predictions, tile, unweighted=is_plain)
                        else:
                            self._store(predictions, task.formula, tile, is_plain)
                if totals:
                    totals.stop_if_failed(tile)
            if totals:
                totals.publish()

    def is_plain(self, tile: Value) -> Value:
        """Whether it has only plain rows."""
        k = self.k
        return k.compare("le", k.add(self.row(tile), self.lanes * WARP), k.param("plain_rows"))

    def per_row(self, column: Value, tile: Value) -> Lanes:
        """The thread's targets or weights."""
        k, address = self.k, self._own(column, tile, F64)
        pairs = range(0, self.lanes // 2 * WARP_BYTES, WARP_BYTES)
        return tuple(x for offset in pairs for x in k.load_vector(F64, 2, address, offset))

    def line(self, lines: Value, number: Value) -> list[Value]:
        """The numbers that `rescale` takes."""
        line = self.k.element(lines, number, len(UNSCALED) * F64.size)
        return [self.k.load(F64, line, place * F64.size) for place in range(len(UNSCALED))]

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
        return self.column_at(self.k.mul(place, self.k.param("pitch")), lane)

    def column_at(self, offset: Value, lane: Value | None = None) -> Lanes:
        """The one that begins so many times `PADDING` elements into the table."""
        k, size = self.k, self._real.size
        address = k.element(self._tile, offset, PADDING * size)
        if lane is None:
            return self.load(address)
        return (k.load(self._real, k.element(address, lane, size)),)

    def scalar(self, address: Value, offset: int = 0) -> Value:
        """A parameter or a literal, which is a float64 in memory."""
        return self.k.cvt(self._real, self.k.load(F64, address, offset))

    def _own(self, base: Value, tile: Value, of: Type) -> Value:
        """The thread's first vector in this tile of a column."""
        own = self.k.element(base, self.lane, VECTOR_BYTES)
        return self.k.element(own, tile, self.lanes * WARP * of.size)

    def _store(self, predictions: Lanes, formula: Value, tile: Value, whole: bool) -> None:
        k, size = self.k, self._real.size
        line = k.index(k.param("out"), k.mul(k.cvt(U64, formula), k.param("out_pitch")), size)
        address = self._own(line, tile, self._real)
        if whole:
            self.store(address, predictions)
            return
        own = k.add(self.row(tile), k.cvt(U64, k.mul(self.lane, self._width)))
        for lane, prediction in enumerate(predictions):
            step = lane // self._width * self._width * WARP + lane % self._width
            with k.when(k.compare("lt", k.add(own, step), k.param("rows"))):
                k.store(address, prediction, offset=step * size)


class _Totals:
    """A thread's totals for a task: in registers, or for several targets in local memory.

    The sums are the same either way, so a score does not depend on the other targets.
    """

    def __init__(self, frame: Frame, reduction: Reduction, task: Task) -> None:
        self._frame, self._reduction, self._task = frame, reduction, task
        self._k = k = frame.k
        self._wide = PtxMachine(k, FLOAT64)
        self._memory = k.reserve(LOCAL, MAX_TOTALS * F64.size) if frame.variant.several else None
        self._totals = [k.register(F64) for _ in range(reduction.count)]
        with self._each_target(begun=False):
            for total in self._totals:
                k.assign(total, immediate(F64, 0))

    def add(self, predictions: Lanes, tile: Value, *, unweighted: bool) -> None:
        k, frame, reduction = self._k, self._frame, self._reduction

        def reals(values: Sequence[Value]) -> list[Real]:
            return [Real(self._wide, (value,)) for value in values]

        with self._each_target() as (pair, y):
            scaling = reals(frame.line(k.param("scaling"), pair)) if frame.variant.scaled else []
            weights: Sequence[Real | None] = [None] * frame.lanes
            if not (unweighted or reduction.largest):
                weights = reals(frame.per_row(k.param("weights"), tile))
            setting, *sums = reals([k.param("setting"), *self._totals])
            targets = reals(frame.per_row(y, tile))
            for prediction, target, weight in zip(predictions, targets, weights, strict=True):
                both = Real(self._wide, (k.cvt(F64, prediction),)), target
                terms = reduction.terms(*(rescale(*both, *scaling) if scaling else both), setting)
                sums = [reduction.merge(*each, weight) for each in zip(sums, terms, strict=True)]
            for total, new in zip(self._totals, sums, strict=True):
                k.assign(total, *new.handle)

    def unless_failed(self) -> Task:
        """The task, with no rows if another segment has found that the formula fails."""
        k, task = self._k, self._task
        first = k.variable(task.first)
        if self._memory is None:
            with self._flag() as flag:
                failed = k.compare("ne", k.load(U32, flag, read_only=False), 0)
                with k.when(k.vote_any(failed)):
                    self._fail(first)
        return task._replace(first=first)

    def stop_if_failed(self, tile: Value) -> None:
        """Totals that are not finite stay so, and nothing then depends on which value they have."""
        k = self._k
        if self._memory is None:
            finite = (abs(Real(self._wide, (total,))) < math.inf for total in self._totals)
            with k.when(k.vote_any(*(~functools.reduce(operator.or_, finite)).handle)):
                self._fail(tile)
                with self._flag() as flag:
                    k.atomic_max(flag, immediate(U32, 1))

    def _fail(self, tile: Value) -> None:
        self._k.assign(tile, self._task.stop)
        for total in self._totals:
            self._k.assign(total, immediate(F64, math.nan))

    @contextmanager
    def _flag(self) -> Iterator[Value]:
        k = self._k
        with k.when(k.compare("ne", k.param("out_pitch"), 1)):
            yield k.element(k.param("failed"), self._task.formula, U32.size)

    def publish(self) -> None:
        k, (_, segment, first, stop) = self._k, self._task
        # A block's last warps may have no rows.
        with k.when(k.compare("lt", first, stop)), self._each_target() as (pair, _):
            for number, total in enumerate(self._totals):
                line = k.cvt(U64, k.mad(pair, len(self._totals), number))
                place = k.mad(line, k.param("out_pitch"), k.cvt(U64, segment))
                _publish(k, self._reduction, total, k.index(k.param("out"), place, F64.size))

    @contextmanager
    def _each_target(self, *, begun: bool = True) -> Iterator[tuple[Value, Value]]:
        """Gives the number of the pair of formula and target, and the target's column."""
        k, formula = self._k, self._task.formula
        if self._memory is None:
            yield formula, k.param("targets")
            return
        with k.loop(immediate(U32, 0), k.param("target_count"), 1, unroll=False) as target:
            address = k.element(self._memory, target, len(self._totals) * F64.size)
            for number, total in enumerate(self._totals if begun else ()):
                k.assign(total, k.load(F64, address, number * F64.size))
            y = k.index(k.param("targets"), k.cvt(U64, target), k.param("target_pitch"))
            yield k.mad(formula, k.param("target_count"), target), y
            for number, total in enumerate(self._totals):
                k.store(address, total, offset=number * F64.size)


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
        [total] = machine.run(reduction.merge, (total,), (k.shfl_xor(total, distance),))
    return total


def _publish(k: Builder, reduction: Reduction, total: Value, address: Value) -> None:
    total = across_warp(k, reduction, total)
    with k.when(k.compare("eq", _lane(k), 0)):
        k.store(address, total)
