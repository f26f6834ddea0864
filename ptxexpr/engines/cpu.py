"""The CPU engine."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ptxexpr.cpu import kernel
from ptxexpr.engines.job import Job, Request, Targets
from ptxexpr.ir import MAX_ARITY
from ptxexpr.jit.compiler import compile_for
from ptxexpr.jit.machine import VECTOR_BYTES
from ptxexpr.jit.threads import share, thread_count
from ptxexpr.ops.reductions import REDUCTIONS
from ptxexpr.strided import address_of, collapse

# A block is long enough to hide the cost of dispatch, unless all the blocks would then leave L2.
_BLOCK_BYTES = 4096
_ALL_BLOCKS_BYTES = 512 * 1024
# A thread's share at a time, in rows × instructions. The least repays waking a thread; the most
# takes some milliseconds, after which Ctrl-C is seen.
_LEAST_WORK, _MOST_WORK = 500_000, 20_000_000
# Totals are taken over segments that depend on the rows alone, and not on the number of threads.
_LEAST_SPAN, _MOST_SEGMENTS = 16384, 64

_NOTHING, _UNSCALED = np.zeros(0), np.array([[1.0, 0.0, 0.0]])
_kernels: dict[np.dtype[Any], Callable[..., None]] = {}


def predict(job: Job, columns: Sequence[NDArray[Any]], out: NDArray[Any]) -> None:
    """Fills a dense line of `out` for each formula, from aligned columns of the job's dtype."""
    pitch = out.strides[0]
    sink = kernel.Sink(address_of(out), pitch, -1, _NOTHING, _NOTHING, 0, 0.0, 0.0, _UNSCALED)
    _run(job, columns, sink, None)


def total(job: Job, request: Request, placed: Targets) -> NDArray[np.float64]:
    """(formulas, totals), over the job's table."""
    assert job.table
    (array, rows), reduction = job.table, request.reduction
    targets, weights, plain_rows = placed
    assert isinstance(array, np.ndarray)
    assert isinstance(targets, np.ndarray) and isinstance(weights, np.ndarray)
    rows += -rows % (VECTOR_BYTES // array.itemsize)
    span = _LEAST_SPAN * math.ceil(rows / (_LEAST_SPAN * _MOST_SEGMENTS))
    parts = np.zeros((math.ceil(rows / span), job.plan.count, reduction.count))
    sink = kernel.Sink(
        address_of(parts),
        parts.itemsize * reduction.count,
        REDUCTIONS.index(reduction),
        targets,
        weights,
        plain_rows,
        float(request.setting),
        float(request.level),
        _UNSCALED if request.scaling is None else request.scaling,
    )
    _run(job._replace(shape=(rows,)), [array[place, :rows] for place in job.places], sink, span)
    with np.errstate(all="ignore"):
        totals: NDArray[np.float64] = parts.max(0) if reduction.largest else parts.sum(0)
    return totals


def _run(job: Job, columns: Sequence[NDArray[Any]], sink: kernel.Sink, span: int | None) -> None:
    """`span` is the length of a segment, if that is not free."""
    plan, dtype, rows = job.plan, job.format.dtype, math.prod(job.shape)
    code = plan.bytecode(plan.in_order)
    lengths, strides = collapse(job.shape, columns)
    arguments = (
        kernel.Code(code.words, code.starts, job.parameters),
        kernel.Columns(
            np.array([address_of(column) for column in columns], np.int64),
            np.array(strides, np.int64).reshape(len(columns), len(lengths)),
            np.array(lengths, np.int64),
        ),
        sink,
    )
    # A contiguous column is copied only for its last rows, which do not fill a vector.
    copied = [steps != (dtype.itemsize,) for steps in strides]
    fitting = _ALL_BLOCKS_BYTES // (code.slots + 1 + sum(copied))
    vectors = max(1, min(_BLOCK_BYTES, fitting) // VECTOR_BYTES)
    block = vectors * VECTOR_BYTES // dtype.itemsize
    sizes = [vectors] * (code.slots + 1) + [vectors if each else 1 for each in copied]

    length = len(code.words) / plan.count + len(columns) / plan.count
    work = min(max(rows * length * plan.count / (4 * thread_count()), _LEAST_WORK), _MOST_WORK)
    group = min(math.ceil(work / length / min(span or 8 * block, rows)), plan.count)
    span = span or math.ceil(work / length / group / block) * block
    groups, unpadded = math.ceil(plan.count / group), job.table.rows if job.table else rows

    def evaluate(tasks: Iterator[int]) -> None:
        memory, addresses = _blocks([MAX_ARITY + 1, *sizes], dtype)
        scratch = kernel.Scratch(
            addresses[1 : code.slots + 2],
            addresses[code.slots + 2 :],
            np.empty(len(columns), np.int64),
            memory,
        )
        for task in tasks:
            segment, number = divmod(task, groups)
            formulas = number * group, min((number + 1) * group, plan.count)
            part = segment * span, min((segment + 1) * span, rows)
            _kernel(*arguments, scratch, block, formulas, part, segment)
            job.progress.advance((formulas[1] - formulas[0]) * (min(part[1], unpadded) - part[0]))

    share(evaluate, range(groups * math.ceil(rows / span)))


def _kernel(*arguments: Any) -> None:
    dtype = arguments[3].scalars.dtype
    if dtype not in _kernels:
        _kernels[dtype] = compile_for(kernel.run, arguments)
    _kernels[dtype](*arguments)


def _blocks(sizes: Sequence[int], dtype: np.dtype[Any]) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """Memory for blocks of so many vectors, and their addresses.

    They are aligned to cache lines, and filled: lanes past the last row are computed too.
    """
    memory = np.ones((sum(sizes) + 1) * VECTOR_BYTES // dtype.itemsize, dtype)
    memory = memory[-address_of(memory) % VECTOR_BYTES // dtype.itemsize :]
    return memory, address_of(memory) + VECTOR_BYTES * np.cumsum([0, *sizes[:-1]])
