"""The CPU engine."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ptxexpr import interrupts
from ptxexpr.cpu import derivatives, kernel, sinks
from ptxexpr.cpu.tasks import Tasks
from ptxexpr.engines.job import Job, Question, Request, Targets
from ptxexpr.ir import MAX_ARITY, Integers
from ptxexpr.jit import crew
from ptxexpr.jit.compiler import compile_task
from ptxexpr.jit.machine import VECTOR_BYTES
from ptxexpr.jit.threads import share, thread_count
from ptxexpr.ops.reductions import UNSCALED
from ptxexpr.products import Members, Products
from ptxexpr.progress import Progress
from ptxexpr.strided import address_of, collapse

_Sink: TypeAlias = kernel.Sink | derivatives.Sink

# A block is long enough to hide the cost of dispatch, unless all the blocks would then leave L2.
_BLOCK_BYTES = 4096
_ALL_BLOCKS_BYTES = 512 * 1024
# In rows × instructions: what repays waking a thread; the most in a task; and what a thread does
# in a turn, which takes some hundredths of a second. Between turns Ctrl-C is seen.
_LEAST_WORK, _MOST_WORK, _TURN = 500_000, 20_000_000, 60_000_000
_BRIEF_TURNS = 4  # for each thread
_TASKS_FOR_A_THREAD = 32  # so that none is idle for long at the end
# Totals are taken over segments that depend on the rows alone, and not on the number of threads.
# The columns of a short one stay in L2.
_LEAST_SPAN, _MOST_SEGMENTS = 4096, 64
# Derivatives keep many values alive, so their blocks are shorter. Only an enormous formula shortens
# them further, as that changes how the other formulas' products are rounded.
_DERIVATIVE_BLOCKS = 2048, 32 * 2**20

_NOTHING = np.zeros((0, 0))
_NO_TARGETS, _NO_OUTPUTS = (_NOTHING, np.zeros(0), 0, 0.0), np.zeros((0, 0), np.int32)
_NOBODY = Members.of(Products(), np.arange(0), np.arange(0), _NOTHING, _NOTHING)
_kernels: dict[tuple[object, np.dtype[Any]], Callable[[Any], tuple[crew.Task, object]]] = {}


class _Call(NamedTuple):
    """Of a kernel, by one thread."""

    task: crew.Task
    memory: object  # all that it uses, as any signal's handler may raise and leave it running
    done: Integers  # as in `Scratch`


def predict(job: Job, columns: Sequence[NDArray[Any]], out: NDArray[Any]) -> None:
    """Fills a dense line of `out` for each formula, from aligned columns of the job's dtype."""
    start, pitch = address_of(out), out.strides[0]
    sink: _Sink
    if job.plan.wrt:
        unused = 0, 0, False, _NOBODY, *_NO_TARGETS
        sink = derivatives.Sink(start, pitch, job.encoding(None).outputs, *unused)
    else:
        sink = kernel.Sink(start, pitch, 0, *_NO_TARGETS, _NOTHING[None])
    _run(job, columns, sink, out, None)


def total(job: Job, request: Request, placed: Targets) -> NDArray[np.float64]:
    """(formulas, targets, totals), over the job's table."""
    reduction, setting, scaling, targets = request
    parts = np.zeros((segments(job), job.plan.count, targets, reduction.count))
    sink = kernel.Sink(
        address_of(parts),
        parts[0, 0].nbytes,
        sinks.totals(reduction, job.format, scaling is not None),
        *_on_host(placed),
        float(setting),
        np.tile(UNSCALED, (1, targets, 1)) if scaling is None else scaling,
    )
    _run_table(job, sink, parts)
    with np.errstate(all="ignore"):
        totals: NDArray[np.float64] = parts.max(0) if reduction.largest else parts.sum(0)
    return totals


def products(job: Job, question: Question, placed: Targets) -> NDArray[np.float64]:
    """The members' sums, over the job's table."""
    kind, members, setting = question
    parts = np.zeros((segments(job), members.offsets[-1]))
    sink = derivatives.Sink(
        address_of(parts),
        parts.strides[0],
        _NO_OUTPUTS,
        sinks.columns(kind, job.format),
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


def _on_host(placed: Targets) -> tuple[NDArray[np.float64], NDArray[np.float64], int]:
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
        kernel.Code(code.words, starts.copy(), job.parameters),
        kernel.Columns(
            np.array([address_of(column) for column in columns], np.int64),
            np.array(strides, np.int64).reshape(len(columns), len(lengths)),
            np.array(lengths, np.int64),
        ),
        sink,
    )
    # A contiguous column is copied only for its last rows, which do not fill a vector.
    copied = [steps != (dtype.itemsize,) for steps in strides]
    blocks = code.slots + kernel.MORE_BLOCKS
    longest, together = _DERIVATIVE_BLOCKS if plan.wrt else (_BLOCK_BYTES, _ALL_BLOCKS_BYTES)
    vectors = max(1, min(longest, together // (blocks + sum(copied))) // VECTOR_BYTES)
    block = vectors * VECTOR_BYTES // dtype.itemsize
    wide = derivatives.WIDE_BLOCKS * 8 * block // VECTOR_BYTES if plan.wrt else 0
    sizes = [MAX_ARITY + 1, wide, *[vectors] * blocks]
    sizes += [vectors if each else 1 for each in copied]

    function = derivatives.run if plan.wrt else kernel.run
    offsets = VECTOR_BYTES * np.cumsum([0, *sizes])

    def new_scratch() -> kernel.Scratch:
        memory = _filled(offsets.item(-1), dtype)
        addresses = address_of(memory) + offsets[:-1]
        homes, done = np.empty(len(columns), np.int64), np.zeros(1, np.int64)
        slots, copies = addresses[2 : blocks + 2], addresses[blocks + 2 :]
        return kernel.Scratch(slots, copies, homes, memory, addresses.item(1), done)

    def prepare(tasks: Tasks) -> _Call:
        scratch = new_scratch()
        task, memory = _kernels[function, dtype]((*arguments, scratch, block, tasks))
        return _Call(task, (memory, columns, out), scratch.done)

    tasks, number, threads = _tasks(job, (stops - starts).cumsum(), block, span)
    if (function, dtype) not in _kernels:  # on this thread, where Ctrl-C can break in
        example = *arguments, new_scratch(), block, tasks
        _kernels[function, dtype] = compile_task(function, example)
    _work_through(tasks, number, threads, prepare, job.progress)


def _work_through(
    tasks: Tasks, number: int, threads: int, prepare: Callable[[Tasks], _Call], progress: Progress
) -> None:
    """This thread takes turns, so that it sees Ctrl-C. For brief work it hires one of the few
    crews, which start soonest. Otherwise Python's threads take turns too."""

    def take_turns(own: Iterator[object]) -> None:
        call = prepare(tasks)
        for _ in own:
            call.done[0] = 0
            call.task.run()
            progress.advance(call.done.item())

    def while_any_is_left() -> Iterator[None]:
        while tasks.taken.item() < number:
            interrupts.check()
            yield

    def with_crew(workers: crew.Crew) -> None:
        calls = []
        try:
            for _ in range(min(threads, number) - 1):
                calls.append(call := prepare(tasks._replace(most=number)))
                workers.post([call.task], call)
            take_turns(while_any_is_left())
        finally:
            tasks.taken[0] = number  # after an interrupt, takes the rest away
        workers.wait()
        progress.advance(sum(call.done.item() for call in calls))

    turns = math.ceil(number / tasks.most)
    if threads > 1 and turns <= _BRIEF_TURNS * threads:
        with interrupts.deferred(), crew.hired() as workers:
            if workers.has_helpers:
                with_crew(workers)
                return
    share(take_turns, range(min(turns + threads - 1, number)))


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
