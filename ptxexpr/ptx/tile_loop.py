"""The loop over tasks and tiles that the interpreter and the straight-line kernel share.

A warp takes a task, which is one formula over one segment of the rows, and goes through it a tile
at a time. An `Evaluator` computes each tile's outputs, and a `SinkEmitter` consumes them. Tasks
that run at the same time share a segment, so the columns come from L1 however wide the table is,
and no warp waits for another. The warps that take a task together are a worker, which is usually a
whole block.

The table is column-major, and each column is padded to a multiple of `PADDING` rows by repeating
its last. A thread owns 16 bytes in every 512 of a tile, so it meets its rows in the same order
whatever the tile's length. That is why both kernels' totals have the same bits.

If the rows are sorted by group, each group has whole tiles of its own, and a task's segment is
counted from the first of them. So the sinks only see another range of tiles.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple, Protocol

from ptxexpr.ops.machine import FLOAT32, Format
from ptxexpr.ptx.access_layout import VECTOR_BYTES
from ptxexpr.ptx.builder import WARP, Builder
from ptxexpr.ptx.machine import Lanes, PtxMachine
from ptxexpr.ptx.module import Signature
from ptxexpr.ptx.types import F64, LOCAL, POINTER, SHARED, U32, U64, Type, Value, immediate
from ptxexpr.ptx.warp import lane_id
from ptxexpr.runtime.batch import PADDING

WARP_BYTES = WARP * VECTOR_BYTES  # that a warp moves with one vector load or store

_PARAMETERS = {
    "count": U32,  # the number of formulas
    "tasks": U32,  # the number of tasks, with those of one worker's warps counted as one
    "workers": U32,  # the last block may have more, which do nothing
    "first_segment": U32,  # this launch's first segment, counted likewise
    "queue": POINTER,  # a counter that is 0 before and after; used if workers are fewer than tasks
    "rows": U64,
    "span": U64,  # the rows in a segment
    "table": POINTER,
    "pitch": U32,  # the stride of the table's columns, in units of PADDING rows
    "parameters": POINTER,  # (formulas, parameters) in float64
    "parameters_pitch": U32,  # the stride of their rows, in elements; 0 if the formulas share one
}
_GROUP_PARAMETERS = {
    "group_starts": POINTER,  # as in `GroupRanges`
    "groups": POINTER,  # (count,) in int32
    "has_groups": U32,  # 0 if they take the groups in turn instead
    "repeats": U32,  # so many consecutive ones of the `count` run the same code
    "sharing": U32,  # and so many have one row of `parameters`
}


class Task(NamedTuple):
    """Holds the registers that say what a warp is to compute."""

    formula: Value  # its index among the launch's `count`
    segment: Value
    first: Value  # the segment's first tile
    stop: Value  # the tile after its last


class OutputSlots(Protocol):
    """Gives access to a tile's several outputs, which are in global memory, in row order."""

    def slots_address(self) -> Value:
        """Return the address of the warp's (outputs, rows of a tile) array."""

    def load_output(self, index: Value) -> Lanes:
        """Load the thread's rows of one output."""


class Outputs(NamedTuple):
    """Holds what a formula has computed for one tile."""

    value: Lanes  # for each of the thread's rows, if the formula has one output
    slots: OutputSlots | None = None  # if it has several


class Evaluator(Protocol):
    """Emits the code that computes a formula."""

    def begin(self, formula: Value) -> None:
        """Prepare to run the formula of this index on a task's tiles."""

    def evaluate(self) -> Outputs:
        """Run it on the current tile."""


class SinkEmitter(Protocol):
    """Emits the code that consumes a formula's outputs. `ptx.sinks` has one for each sink."""

    def select(self, task: Task) -> AbstractContextManager[Value]:
        """Enclose a task's code, which it may skip or repeat, and give the formula's index.

        Assigning `task.formula` chooses another row of the parameters.
        """

    def begin(self, task: Task) -> Task:
        """Start a task, and return it with the range of tiles that is left to run."""

    def take(self, task: Task, tile: Value, outputs: Outputs) -> None:
        """Consume one tile's outputs. Assigning `task.stop` to `tile` ends the task early."""

    def end(self, task: Task) -> None:
        """Finish a task."""


class TileLoop:
    """Builds a kernel around the loop, and addresses a thread's part of the current tile."""

    def __init__(
        self,
        entry: str,
        fmt: Format,
        fast: bool,
        parameters: Mapping[str, Type],
        *,
        vectors: int,
        warps: int = 1,
        workers: int = 1,
        grouped: bool = False,
        weak_float64: bool = False,
    ) -> None:
        """Start a kernel that takes these `parameters` besides the loop's own.

        A thread holds `vectors` 16-byte vectors of each value. A block is either one worker, whose
        `warps` run one formula on consecutive segments, or several `workers` of one warp each.
        `grouped` gives each formula the rows of one group.
        """
        self.grouped, parameters = grouped, {**parameters, **(_GROUP_PARAMETERS if grouped else {})}
        threads = workers * warps * WARP
        self.k = k = Builder(entry, Signature({**_PARAMETERS, **parameters}), threads)
        self.machine = PtxMachine(k, fmt, fast)
        self.spares_float64 = weak_float64 and fmt is FLOAT32  # whether the sinks should
        self.lane = lane_id(k) if threads > WARP else k.special("tid.x")
        self.worker, self._in_block = k.special("ctaid.x"), immediate(U32, 0)
        if workers > 1:  # The shuffle tells ptxas that the whole warp has one value.
            self._in_block = k.shfl_lane0(k.div(k.special("tid.x"), WARP))
            self.worker = k.mad(self.worker, workers, self._in_block)
        self.max_workers: Value | None = None  # if it is set before `run`, any more end at once
        self.real = self.machine.real
        self.vector_rows = VECTOR_BYTES // self.real.size
        self.thread_rows = vectors * self.vector_rows
        self.tile_rows = WARP * self.thread_rows
        self._vectors, self._warps, self._workers = vectors, warps, workers

    def reserve_shared(self, size: int) -> Value:
        """Declare `size` bytes of shared memory for each worker, and return its address."""
        return self.k.element(self.k.reserve(SHARED, self._workers * size), self._in_block, size)

    def run(self, evaluator: Evaluator, sink: SinkEmitter) -> None:
        """Emit the kernel's body."""
        k = self.k
        with self._tasks() as task, sink.select(task) as formula:
            evaluator.begin(k.div(formula, k.param("repeats")) if self.grouped else formula)
            remaining = sink.begin(task)
            with k.loop(remaining.first, remaining.stop, 1) as tile:
                self._tile_address = self.thread_address(k.param("table"), tile, self.real)
                sink.take(task, tile, evaluator.evaluate())
            sink.end(task)

    @contextmanager
    def _tasks(self) -> Iterator[Task]:
        """Loop over a worker's tasks.

        A worker of one warp takes its next task from the queue, which keeps the warps that run
        together on the same rows.
        """
        k = self.k
        tasks, workers = k.param("tasks"), k.param("workers")
        if self.max_workers:
            workers = k.min(workers, self.max_workers)
        start = k.select(k.compare("lt", self.worker, workers), self.worker, tasks)
        with k.loop(start, tasks, workers) as index:
            ticket = k.variable(index)
            if self._warps == 1:
                with k.when(k.compare("lt", workers, tasks)):
                    k.assign(ticket, self._take_ticket(tasks))
            segment = k.div(index, k.param("count"))
            self._formula = k.sub(index, k.mul(segment, k.param("count")))
            segment = k.add(segment, k.param("first_segment"))
            if self._warps > 1:
                segment = k.mad(segment, self._warps, k.div(k.special("tid.x"), WARP))
            first = k.mul(segment, tiles := self._count_tiles("span"))
            if self.grouped:
                self._origin, end = self._group_tiles()
                first = k.add(self._origin, first)
            else:
                end = self._count_tiles("rows")
            yield Task(self._formula, segment, first, k.min(k.add(first, tiles), end))
            k.assign(index, k.shfl_lane0(ticket))

    def _group_tiles(self) -> tuple[Value, Value]:
        """Return the first tile of the current task's group, and the one after its last."""
        k, shift = self.k, self.tile_rows.bit_length() - 1
        group = k.variable(k.rem(self._formula, k.param("repeats")))
        with k.when(k.compare("ne", k.param("has_groups"), 0)):
            k.assign(group, k.load(U32, k.element(k.param("groups"), self._formula, U32.size)))
        starts = k.element(k.param("group_starts"), group, U64.size)
        first, stop = (k.load(U64, starts, offset) for offset in (0, U64.size))
        return k.cvt(U32, k.shift("shr", first, shift)), k.cvt(U32, k.shift("shr", stop, shift))

    def within_group(self, tile: Value) -> Value:
        """Count a tile from the first of the current task's group, if it has one."""
        return self.k.sub(tile, self._origin) if self.grouped else tile

    def _take_ticket(self, tasks: Value) -> Value:
        """Increment the queue's counter modulo `tasks`; return its old value in lane 0."""
        k = self.k
        queue, last = k.param("queue"), k.sub(tasks, 1)
        ticket = k.variable(immediate(U32, 0))
        with k.when(k.compare("eq", self.lane, 0)):
            k.atomic_inc(ticket, queue, last)
        return ticket

    def _count_tiles(self, parameter: str) -> Value:
        """Return how many tiles it takes to cover the number of rows in a kernel parameter."""
        k, rows = self.k, self.tile_rows
        return k.cvt(
            U32, k.shift("shr", k.add(k.param(parameter), rows - 1), rows.bit_length() - 1)
        )

    def first_row(self, tile: Value) -> Value:
        """Return the index of a tile's first row, in 64 bits."""
        return self.k.mul(self.k.cvt(U64, tile), self.tile_rows)

    def thread_address(self, column: Value, tile: Value, of: Type) -> Value:
        """Return the address of the thread's first vector in one tile of a column."""
        in_first_tile = self.k.element(column, self.lane, VECTOR_BYTES)
        return self.k.element(in_first_tile, tile, self.tile_rows * of.size)

    def load(self, address: Value, *, read_only: bool = True) -> Lanes:
        """Load the thread's rows of a tile, given the address of its first vector."""
        vectors = (
            self.k.load_vector(self.real, self.vector_rows, address, offset, read_only=read_only)
            for offset in self._vector_offsets(address)
        )
        return tuple(lane for vector in vectors for lane in vector)

    def store(self, address: Value, value: Lanes) -> None:
        """Store the thread's rows of a tile, given the address of its first vector."""
        for index, offset in enumerate(self._vector_offsets(address)):
            vector = value[index * self.vector_rows : (index + 1) * self.vector_rows]
            self.k.store(address, *vector, offset=offset)

    def _vector_offsets(self, address: Value) -> range:
        stride = VECTOR_BYTES if address.type is LOCAL else WARP_BYTES
        return range(0, self._vectors * stride, stride)

    def load_column(self, offset: Value, row: Value | None = None) -> Lanes:
        """Load from the column that begins `offset` × `PADDING` elements into the table.

        Return all of the thread's rows in the current tile, or one `row` of its first vector.
        """
        k, size = self.k, self.real.size
        address = k.element(self._tile_address, offset, PADDING * size)
        if row is None:
            return self.load(address)
        return (k.load(self.real, k.element(address, row, size)),)

    def parameters_address(self) -> Value:
        """Return the address of the current task's row of `parameters`."""
        k = self.k
        row = k.div(self._formula, k.param("sharing")) if self.grouped else self._formula
        index = k.mul(k.cvt(U64, row), k.cvt(U64, k.param("parameters_pitch")))
        return k.index(k.param("parameters"), index, F64.size)

    def load_scalar(self, address: Value, offset: int = 0) -> Value:
        """Load a parameter or a literal, which is a float64 in memory, in the kernel's format."""
        return self.k.cvt(self.real, self.k.load(F64, address, offset))
