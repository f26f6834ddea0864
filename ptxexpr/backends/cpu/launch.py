"""The CPU engine."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ptxexpr.backends.cpu import autodiff_sinks, block_functions, interpreter
from ptxexpr.backends.cpu.work_queue import Tasks
from ptxexpr.backends.cpu.workers import Call, work_through
from ptxexpr.ir.program import MAX_ARITY, Integers
from ptxexpr.jit import crew
from ptxexpr.jit.compiler import compile_task
from ptxexpr.jit.threads import thread_count
from ptxexpr.jit.vector_machine import VECTOR_BYTES
from ptxexpr.losses.gram import Gram, Problems
from ptxexpr.losses.reductions import UNSCALED
from ptxexpr.runtime.job import Job, PackedTargets, Question, Request
from ptxexpr.util.strided import address_of, collapse

_Sink: TypeAlias = interpreter.Sink | autodiff_sinks.Sink

# A block is long enough to hide the cost of dispatch, unless all the blocks would then leave L2.
_BLOCK_BYTES = 4096
_ALL_BLOCKS_BYTES = 512 * 1024
# In rows × instructions: what repays waking a thread; the most in a task; and what a thread does
# in a turn, which takes some hundredths of a second. Between turns Ctrl-C is seen.
_LEAST_WORK, _MOST_WORK, _TURN = 500_000, 20_000_000, 60_000_000
_TASKS_FOR_A_THREAD = 32  # so that none is idle for long at the end
# Totals are taken over segments that depend on the rows alone, and not on the number of threads.
# The columns of a short one stay in L2.
_LEAST_SPAN, _MOST_SEGMENTS = 4096, 64
# Derivatives keep many values alive, so their blocks are shorter. Only an enormous formula shortens
# them further, as that changes how the other formulas' products are rounded.
_DERIVATIVE_BLOCKS = 2048, 32 * 2**20

_NOTHING = np.zeros((0, 0))
_NO_TARGETS, _NO_OUTPUTS = (_NOTHING, np.zeros(0), 0, 0.0), np.zeros((0, 0), np.int32)
_NOBODY = Problems.of(Gram(), np.arange(0), np.arange(0), _NOTHING, _NOTHING)
_kernels: dict[tuple[object, np.dtype[Any]], Callable[[Any], tuple[crew.Task, object]]] = {}


def predict(job: Job, columns: Sequence[NDArray[Any]], out: NDArray[Any]) -> None:
    """Fills a dense line of `out` for each formula, from aligned columns of the job's dtype."""
    start, pitch = address_of(out), out.strides[0]
    sink: _Sink
    if job.plan.wrt:
        unused = 0, 0, False, _NOBODY, *_NO_TARGETS
        sink = autodiff_sinks.Sink(start, pitch, job.encoding(None).outputs, *unused)
    else:
        sink = interpreter.Sink(start, pitch, 0, *_NO_TARGETS, _NOTHING[None])
    _run(job, columns, sink, out, None)


def total(job: Job, request: Request, placed: PackedTargets) -> NDArray[np.float64]:
    """(formulas, targets, totals), over the job's table."""
    reduction, setting, scaling, targets = request
    parts = np.zeros((segments(job), job.plan.count, targets, reduction.count))
    sink = interpreter.Sink(
        address_of(parts),
        parts[0, 0].nbytes,
        block_functions.totals(reduction, job.format, scaling is not None),
        *_on_host(placed),
        float(setting),
        np.tile(UNSCALED, (1, targets, 1)) if scaling is None else scaling,
    )
    _run_table(job, sink, parts)
    with np.errstate(all="ignore"):
        totals: NDArray[np.float64] = parts.max(0) if reduction.largest else parts.sum(0)
    return totals


def products(job: Job, question: Question, placed: PackedTargets) -> NDArray[np.float64]:
    """The members' sums, over the job's table."""
    kind, members, setting = question
    parts = np.zeros((segments(job), members.offsets[-1]))
    sink = autodiff_sinks.Sink(
        address_of(parts),
        parts.strides[0],
        _NO_OUTPUTS,
        block_functions.columns(kind, job.format),
        kind.count,
        kind.whole,
        members,
        *_on_host(placed),
        float(setting),
    )
    _run_table(job._replace(parameters=members.parameters), sink, parts, members.formulas)
    with np.errstate(all="ignore"):
        sums: NDArray[np.float64] = parts.sum(0)
    return sums


def _on_host(placed: PackedTargets) -> tuple[NDArray[np.float64], NDArray[np.float64], int]:
    targets, weights, plain_rows = placed
    assert isinstance(targets, np.ndarray) and isinstance(weights, np.ndarray)
    return targets, weights, plain_rows


def _rows_and_span(job: Job) -> tuple[int, int]:
    """Of the job's table, with the padding that fills a vector; and of a segment of it."""
    rows = math.prod(job.shape)
    rows += -rows % (VECTOR_BYTES // job.format.dtype.itemsize)
    return rows, _LEAST_SPAN * math.ceil(rows / (_LEAST_SPAN * _MOST_SEGMENTS))


def segments(job: Job) -> int:
    rows, span = _rows_and_span(job)
    return math.ceil(rows / span)


def _run_table(job: Job, sink: _Sink, out: NDArray[Any], members: Integers | None = None) -> None:
    assert job.table
    array, (rows, span) = job.table.array, _rows_and_span(job)
    assert isinstance(array, np.ndarray)
    columns = [array[place, :rows] for place in job.places]
    _run(job._replace(shape=(rows,)), columns, sink, out, span, members)


def _run(
    job: Job,
    columns: Sequence[NDArray[Any]],
    sink: _Sink,
    out: NDArray[Any],
    span: int | None,
    members: Integers | None = None,
) -> None:
    """The sink points into `out`. `span` is the length of a segment, if that is not free.
    `members` are the formulas to run."""
    plan, dtype = job.plan, job.format.dtype
    code = job.encoding(None).code
    starts, stops = (code.spans if members is None else code.spans[members]).T
    lengths, strides = collapse(job.shape, columns)
    arguments = (
        interpreter.Code(code.words, starts.copy(), job.parameters),
        interpreter.Columns(
            np.array([address_of(column) for column in columns], np.int64),
            np.array(strides, np.int64).reshape(len(columns), len(lengths)),
            np.array(lengths, np.int64),
        ),
        sink,
    )
    # A contiguous column is copied only for its last rows, which do not fill a vector.
    copied = [steps != (dtype.itemsize,) for steps in strides]
    blocks = code.slots + interpreter.MORE_BLOCKS
    longest, together = _DERIVATIVE_BLOCKS if plan.wrt else (_BLOCK_BYTES, _ALL_BLOCKS_BYTES)
    vectors = max(1, min(longest, together // (blocks + sum(copied))) // VECTOR_BYTES)
    block = vectors * VECTOR_BYTES // dtype.itemsize
    wide = autodiff_sinks.WIDE_BLOCKS * 8 * block // VECTOR_BYTES if plan.wrt else 0
    sizes = [MAX_ARITY + 1, wide, *[vectors] * blocks]
    sizes += [vectors if each else 1 for each in copied]

    function = autodiff_sinks.run if plan.wrt else interpreter.run
    offsets = VECTOR_BYTES * np.cumsum([0, *sizes])

    def new_scratch() -> interpreter.Scratch:
        memory = _filled(offsets.item(-1), dtype)
        addresses = address_of(memory) + offsets[:-1]
        homes, done = np.empty(len(columns), np.int64), np.zeros(1, np.int64)
        slots, copies = addresses[2 : blocks + 2], addresses[blocks + 2 :]
        return interpreter.Scratch(slots, copies, homes, memory, addresses.item(1), done)

    def prepare(tasks: Tasks) -> Call:
        scratch = new_scratch()
        task, memory = _kernels[function, dtype]((*arguments, scratch, block, tasks))
        return Call(task, (memory, columns, out), scratch.done)

    tasks, number, threads = _tasks(job, (stops - starts).cumsum(), block, span)
    if (function, dtype) not in _kernels:  # on this thread, where Ctrl-C can break in
        example = *arguments, new_scratch(), block, tasks
        _kernels[function, dtype] = compile_task(function, example)
    work_through(tasks, number, threads, prepare, job.progress)


def _tasks(job: Job, ends: Integers, block: int, span: int | None) -> tuple[Tasks, int, int]:
    """With their number and their threads. `ends` is the running total of the formulas' words."""
    rows, count, words = math.prod(job.shape), len(ends), ends.item(-1)
    length = (words + len(job.columns)) / count
    whole = rows * length * count
    threads = min(math.ceil(whole / _LEAST_WORK), thread_count())
    work = min(whole / (threads * _TASKS_FOR_A_THREAD if threads > 1 else 1), _MOST_WORK)
    group = min(math.ceil(work / length / min(span or 8 * block, rows)), count)
    span = span or math.ceil(work / length / group / block) * block
    groups = math.ceil(count / group)
    cuts = ends.searchsorted(np.arange(groups + 1) * words // groups, "right")
    number = groups * math.ceil(rows / span)
    most = min(max(int(_TURN // (group * span * length)), 1), number)
    unpadded = job.table.rows if job.table else rows
    return Tasks(np.zeros(1, np.int64), cuts, rows, span, unpadded, most), number, threads


def _filled(size: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """So many bytes from the start of a cache line. Lanes past the last row are computed too."""
    memory = np.ones((size + VECTOR_BYTES) // dtype.itemsize, dtype)
    return memory[-address_of(memory) % VECTOR_BYTES // dtype.itemsize :]
