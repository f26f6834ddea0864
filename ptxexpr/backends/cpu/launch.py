"""The executable that runs bytecode on the host's cores."""

from __future__ import annotations

import functools
import math
import struct
from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ptxexpr.backends.cpu import (
    autodiff_sinks,
    block_functions,
    fused_store,
    interpreter,
    products,
    vjp_sink,
)
from ptxexpr.backends.cpu.intrinsics import prepare_late
from ptxexpr.backends.cpu.scratch import MORE_BLOCKS, Arena, Layout
from ptxexpr.backends.cpu.work_queue import GroupRows, Tasks
from ptxexpr.backends.cpu.workers import work_through
from ptxexpr.ir.bytecode import Bytecode
from ptxexpr.ir.program import FIRST_LATE, VARIABLE, Floats, Integers
from ptxexpr.jit import faults
from ptxexpr.jit.compiler import range_tasks
from ptxexpr.jit.pool_runtime import Task
from ptxexpr.jit.thread_pool import thread_count
from ptxexpr.jit.vector_machine import SIMD_BYTES
from ptxexpr.losses.gram import Gram, Problems
from ptxexpr.losses.reductions import UNSCALED
from ptxexpr.passes.encode_trees import encode_on_host
from ptxexpr.runtime.backend import Launcher
from ptxexpr.runtime.batch import Batch
from ptxexpr.runtime.job import Arguments, Job
from ptxexpr.runtime.plan import AnyPlan, TreePlan
from ptxexpr.runtime.sinks import Reduce, Store
from ptxexpr.util.progress import SILENT
from ptxexpr.util.strided import Array, View, address_of, collapse, is_aligned_as
from ptxexpr.util.tuning import TUNING

_SinkArguments: TypeAlias = (
    interpreter.SinkArguments
    | autodiff_sinks.SinkArguments
    | fused_store.SinkArguments
    | vjp_sink.SinkArguments
)

# A block is long enough to hide the cost of dispatch, unless all the blocks would then leave L2.
_BLOCK_BYTES = 4096
_ALL_BLOCKS_BYTES = 512 * 1024
# With derivatives only an enormous formula shortens them, as that changes how the other formulas'
# products are rounded.
_ALL_DERIVATIVE_BLOCKS_BYTES = 32 * 2**20
_MIN_THREAD_WORK = 500_000  # in rows × instructions; less does not repay waking a thread
_MAX_DIRECT_WORK = 4 * _MIN_THREAD_WORK  # up to which a launcher does without the thread pool
_TASKS_PER_THREAD = 32  # so that none is idle for long at the end
# Sums are taken over segments that depend on the rows alone, and not on the number of threads.
_MIN_SEGMENT_ROWS = 4096  # whose columns stay in L2
_MAX_SEGMENTS = 64

_EMPTY = np.zeros((0, 0))
_NO_TARGETS, _NO_OUTPUTS = (_EMPTY, np.zeros(0), 0, 0.0), np.zeros((0, 0), np.int32)
_NO_GROUPS = GroupRows(np.zeros(0, np.int64), np.zeros(0, np.int32), False)
_NO_PROBLEMS = Problems.of(Gram(), np.arange(0), np.arange(0), _EMPTY, _EMPTY)

# The launchers' last calls, with their scratch memory. A thread takes one out to use it.
_Idle: TypeAlias = OrderedDict["_Kernel", tuple[memoryview, Callable[[], None], object]]
_idle_direct, _MAX_IDLE_DIRECT = _Idle(), 64
_idle_pooled, _MAX_IDLE_POOLED = _Idle(), 4  # as each has scratch memory for every thread


class CpuExecutable(NamedTuple):
    job: Job

    def __call__(self, batch: Batch, arguments: Arguments, out: Array | None = None) -> Array:
        job, is_store = self.job, isinstance(self.job.sink, Store)
        if out is None:
            out = np.empty(job.result_shape(batch), batch.format.dtype if is_store else np.float64)
        assert isinstance(out, np.ndarray)
        code = _code(job.plan, arguments)
        if is_store:
            _Kernel(job, code, batch).run(batch, arguments, _storing(job, out))
            return out
        if job.layout:
            out.fill(0)
            sink: _SinkArguments = vjp_sink.SinkArguments.of(job, arguments, out)
            _Kernel(job, code, batch, job.layout.span).run(batch, arguments, sink)
            return out

        assert batch.table
        rows, span = _rows_and_span(batch)
        rows = batch.rows if batch.groups else rows
        padded = batch._replace(shape=(rows,))  # whose columns run on into the table's padding
        is_whole = segments(batch) == 1 and out.flags.c_contiguous
        parts = out[None] if is_whole else np.empty((segments(batch), *out.shape))
        parts.fill(0)
        sink = (_multiplying if job.problems else _reducing)(job, batch, arguments, parts)
        _Kernel(job, code, padded, span).run(padded, arguments, sink)
        if not is_whole:
            with np.errstate(all="ignore"):
                (parts.max if job.takes_maximum else parts.sum)(0, out=out)
        if isinstance(job.sink, Reduce) and job.sink.loss:
            assert isinstance(arguments.statistics, np.ndarray)
            out[...] = job.sink.loss.finish_on_host(out, arguments.statistics)
        return out


def _code(plan: AnyPlan, arguments: Arguments) -> Bytecode:
    if not isinstance(plan, TreePlan):
        return (plan.fused or plan).encoding().code
    forest, parameters = arguments.forest, plan.parameter_count(arguments.parameters)
    assert forest
    if (code := forest.derived.of(Bytecode).get(key := (plan, parameters))) is None:
        fault = np.zeros(1, np.int64)
        code = encode_on_host(forest, plan.columns(plan.in_order), parameters, fault)
        if fault:
            raise faults.to_error(fault.item())
        forest.derived.of(Bytecode)[key] = code
    return code


def segments(batch: Batch) -> int:
    rows, span = _rows_and_span(batch)
    return math.ceil(rows / span)


def _rows_and_span(batch: Batch) -> tuple[int, int]:
    """Return the rows, with the padding that fills a vector; and the rows of a segment."""
    rows = batch.task_rows + -batch.task_rows % (SIMD_BYTES // batch.format.dtype.itemsize)
    span = _MIN_SEGMENT_ROWS * math.ceil(rows / (_MIN_SEGMENT_ROWS * _MAX_SEGMENTS))
    return rows, batch.span(span)


def _storing(job: Job, out: NDArray[Any]) -> _SinkArguments:
    start, pitch = address_of(out), out.strides[0]
    if not job.plan.output_shape:
        return _storing_values(job, np.array([start], np.int64), pitch)
    outputs = job.ir_plan.encoding().outputs
    assert isinstance(outputs, np.ndarray)
    return autodiff_sinks.SinkArguments(
        start, pitch, outputs, 0, 0, 0, False, False, _NO_PROBLEMS, *_NO_TARGETS
    )


def _storing_values(job: Job, address: Integers, pitch: int) -> _SinkArguments:
    if job.plan.fused:
        return fused_store.SinkArguments(address, pitch, job.count)
    return interpreter.SinkArguments(address, pitch, 0, *_NO_TARGETS, _EMPTY[None])


def _reducing(job: Job, batch: Batch, arguments: Arguments, parts: Floats) -> _SinkArguments:
    assert isinstance(job.sink, Reduce)
    scaling = arguments.scaling
    assert not isinstance(scaling, View)
    return interpreter.SinkArguments(
        np.array([address_of(parts)], np.int64),
        parts[0, 0].nbytes,
        block_functions.totals(job.sink.reduction, batch.format, job.sink.scaled),
        *_targets(batch, arguments),
        np.tile(UNSCALED, (1, parts.shape[2], 1)) if scaling is None else scaling,
    )


def _multiplying(job: Job, batch: Batch, arguments: Arguments, parts: Floats) -> _SinkArguments:
    gram, size = job.sink, products.tile_size()
    assert isinstance(gram, Gram) and arguments.problems
    return autodiff_sinks.SinkArguments(
        address_of(parts),
        parts.strides[0],
        _NO_OUTPUTS,
        products.extra_columns(gram, batch.format),
        products.tiles(gram.count, batch.format, size) if gram.whole else 0,
        size,
        gram.scaled,
        gram.loss is not None,
        arguments.problems,
        *_targets(batch, arguments),
    )


def _targets(batch: Batch, arguments: Arguments) -> tuple[Floats, Floats, int, float]:
    assert batch.targets and batch.targets.packed
    values, weights, unweighted_rows = batch.targets.packed
    assert isinstance(values, np.ndarray) and isinstance(weights, np.ndarray)
    return values, weights, unweighted_rows, float(arguments.setting)


class _Calls(NamedTuple):
    tasks: list[Task]  # one for each thread
    memory: object  # that they use
    done: Integers  # as in `Arena`


class _Kernel:
    """The interpreter, with its blocks and tasks sized for a job over batches of one form."""

    def __init__(self, job: Job, code: Bytecode, batch: Batch, span: int | None = None) -> None:
        """`span` fixes the length of a segment."""
        plan, self.dtype = job.plan, batch.format.dtype
        itemsize = self.dtype.itemsize
        for late in code.codes[FIRST_LATE:VARIABLE].nonzero()[0].tolist():
            prepare_late(FIRST_LATE + late, self.dtype)
        spans = code.spans[job.problems.formulas] if job.problems else code.spans
        starts, stops = (spans.repeat(job.repeats, 0) if job.repeats > 1 else spans).T
        self._code, self._stores = (code.words, starts.copy()), isinstance(job.sink, Store)
        if _host_table(batch) is None:
            lengths, strides = collapse(batch.shape, batch.columns)
        else:
            lengths, strides = (batch.rows,), [(itemsize,)] * len(batch.columns)
        steps = np.array(strides, np.int64).reshape(len(strides), len(lengths))
        self._layout = steps, np.array(lengths, np.int64)

        copied, several = [each != (itemsize,) for each in strides], bool(plan.output_shape)
        together = _ALL_DERIVATIVE_BLOCKS_BYTES if several else _ALL_BLOCKS_BYTES
        size = min(_BLOCK_BYTES, together // (MORE_BLOCKS + code.slots + sum(copied)))
        rows = max(1, size // SIMD_BYTES) * SIMD_BYTES // itemsize
        wide = autodiff_sinks.WIDE_BLOCKS * several
        self._scratch = Layout.of(rows, itemsize, code.slots, wide, copied)
        module = autodiff_sinks if several else fused_store if plan.fused else interpreter
        self._function: Callable[..., None] = module.run
        self.tasks, self.count, self.threads = _tasks(batch, (stops - starts).cumsum(), rows, span)
        if layout := job.layout:
            cuts = np.append(np.arange(0, plan.count, layout.bundle), plan.count)
            self._function, self.tasks = vjp_sink.run, self.tasks._replace(cuts=cuts, most=1)
            self.count = layout.by_parameter[0] * layout.by_column[0]

    def run(self, batch: Batch, arguments: Arguments, sink: _SinkArguments) -> None:
        """Run all the tasks, on as many threads as pay."""
        tasks = self.tasks
        if batch.groups:
            chosen = arguments.problems.groups if arguments.problems else arguments.groups
            chosen = _NO_GROUPS.chosen if chosen is None else chosen
            assert isinstance(chosen, np.ndarray)
            tasks = tasks._replace(groups=GroupRows(batch.groups.starts, chosen, self._stores))

        calls = self.calls(_addresses(batch), arguments.parameters, sink, tasks, self.threads)
        work_through(tasks.taken, self.count, calls.tasks, calls.done, arguments.progress)

    def calls(
        self, columns: Integers, parameters: Any, sink: _SinkArguments, tasks: Tasks, threads: int
    ) -> _Calls:
        """Make a call for each thread that has a task. `columns` are addresses."""
        threads = max(min(threads, self.count), 1)
        arena = Arena.allocate(self._scratch, threads, self.dtype)
        code = interpreter.Code(*self._code, parameters, len(self._code[1]) // len(parameters))
        arguments = code, interpreter.Columns(columns, *self._layout), sink, arena, tasks
        ranges = list(pairwise(range(threads + 1)))
        return _Calls(*range_tasks(self._function, ranges, arguments), arena.done)


def _host_table(batch: Batch) -> NDArray[Any] | None:
    """Return the table that has the columns, which spares a look at each of them."""
    array = batch.table.array if batch.table else None
    return array if isinstance(array, np.ndarray) else None


def _addresses(batch: Batch) -> Integers:
    if (array := _host_table(batch)) is None:
        return np.array([address_of(column) for column in batch.columns], np.int64)
    return address_of(array) + array.strides[0] * np.array(batch.column_indices, np.int64)


def launcher(job: Job, batch: Batch) -> Launcher | None:
    """Return what repeats a `Store`. A small one takes one write and one native call."""
    plan, dtype = job.ir_plan, batch.format.dtype
    if not all(is_aligned_as(column, dtype) for column in batch.columns):
        return None
    kernel, count = _Kernel(job, (plan.fused or plan).encoding().code, batch), len(batch.columns)
    rows = batch.rows  # as the launcher must not keep the batch's data
    is_direct = rows * plan.nodes <= _MAX_DIRECT_WORK
    idle, limit = (
        (_idle_direct, _MAX_IDLE_DIRECT) if is_direct else (_idle_pooled, _MAX_IDLE_POOLED)
    )
    layout = struct.Struct(f"{count + 2}q{len(plan.resolver.parameters)}d")

    def new_call() -> tuple[memoryview, Callable[[], None], object]:
        """Return the words that all the threads read, what runs the tasks, and its memory."""
        words, calls = _calls_on_words(kernel, job, count, rows, is_direct)
        if is_direct:
            return words.data, calls.tasks[0].bound(), calls
        given = words[count + 1 : count + 2], kernel.count, calls.tasks, calls.done, SILENT
        return words.data, functools.partial(work_through, *given), calls

    def launch(columns: Sequence[int], out: int, parameters: Sequence[float]) -> None:
        words, run, _ = own = idle.pop(kernel, None) or new_call()
        layout.pack_into(words, 0, *columns, out, 0, *parameters)
        run()
        idle[kernel] = own
        if len(idle) > limit:
            idle.popitem(last=False)

    return launch


def one_row_task(job: Job, batch: Batch) -> tuple[Task, Integers, object]:
    """Return a task that runs a `Store` of no columns, the words that it reads, and its memory."""
    code = (job.plan.fused or job.ir_plan).encoding().code
    words, calls = _calls_on_words(_Kernel(job, code, batch), job, 0, 1, True)
    return calls.tasks[0], words, calls


def _calls_on_words(
    kernel: _Kernel, job: Job, count: int, rows: int, is_direct: bool
) -> tuple[Integers, _Calls]:
    """Return words, and the calls of a `Store` that reads them. A direct one takes every task.

    They are the `count` columns' addresses, the result's, the next task, and the parameters.
    """
    words = np.zeros(count + 2 + len(job.plan.resolver.parameters), np.int64)
    columns, out, taken, parameters = np.split(words, [count, count + 1, count + 2])
    sink = _storing_values(job, out, rows * kernel.dtype.itemsize)
    most, threads = (kernel.count, 1) if is_direct else (kernel.tasks.most, kernel.threads)
    tasks = kernel.tasks._replace(taken=taken, most=most)
    return words, kernel.calls(columns, parameters.view(np.float64)[None], sink, tasks, threads)


def _tasks(batch: Batch, ends: Integers, block: int, span: int | None) -> tuple[Tasks, int, int]:
    """Cut the work into tasks; also return their number, and how many threads to use.

    `ends` is the running total of the formulas' words.
    """
    rows, count, words = batch.mean_task_rows, len(ends), ends.item(-1)
    length = (words + len(batch.columns)) / count
    whole = rows * length * count
    threads = min(math.ceil(whole / _MIN_THREAD_WORK), thread_count())
    work = min(whole / (threads * _TASKS_PER_THREAD if threads > 1 else 1), TUNING.cpu_task_work)
    group = min(math.ceil(work / length / min(span or 8 * block, rows)), count)
    span = span or math.ceil(work / length / group / block) * block
    groups = math.ceil(count / group)
    cuts = ends.searchsorted(np.arange(groups + 1) * words // groups, "right")
    number = groups * math.ceil(batch.task_rows / span)
    most = min(max(int(TUNING.cpu_slice_work // (group * min(span, rows) * length)), 1), number)
    unpadded = batch.targets.rows if batch.targets and not batch.groups else rows
    tasks = Tasks(np.zeros(1, np.int64), cuts, batch.task_rows, span, unpadded, most, _NO_GROUPS)
    return tasks, number, threads
