"""The CPU engine."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ptxexpr.cpu.kernel import kernel
from ptxexpr.cpu.machine import VECTOR_BYTES
from ptxexpr.cpu.threads import share, thread_count
from ptxexpr.engines.job import Job
from ptxexpr.strided import collapse

# A slot is long enough to hide the cost of dispatch, unless all the slots would then leave L2.
_SLOT_BYTES = 2048
_ALL_SLOTS_BYTES = 512 * 1024
# A thread's share at a time, in rows × instructions. The least repays waking a thread; the most
# takes some milliseconds, after which Ctrl-C is seen.
_LEAST_WORK, _MOST_WORK = 500_000, 20_000_000


def run(job: Job, columns: Sequence[NDArray[Any]], out: NDArray[Any]) -> None:
    """Fills a dense `out` from aligned host columns of the job's dtype."""
    code, dtype, rows = job.plan.bytecode, job.format.dtype, math.prod(job.shape)
    lengths, strides = collapse(job.shape, columns)
    arguments = (
        code.instructions,
        code.result,
        code.scalars(job.parameters, dtype),
        np.array([column.ctypes.data for column in columns], np.int64),
        np.array(strides, np.int64).reshape(len(columns), len(lengths)),
        np.array(lengths, np.int64),
        out.reshape(-1),
    )
    vectors = max(1, min(_SLOT_BYTES, _ALL_SLOTS_BYTES // code.slots) // VECTOR_BYTES)
    block = vectors * VECTOR_BYTES // dtype.itemsize
    per_row = len(code.instructions) + 1
    work = min(max(rows * per_row // (4 * thread_count()), _LEAST_WORK), _MOST_WORK)
    chunk = math.ceil(work / per_row / block) * block
    compiled = kernel(dtype)

    def evaluate(starts: Iterator[int]) -> None:
        slots = _scratch(code.slots, block, dtype)
        for start in starts:
            compiled(*arguments, slots, start, min(start + chunk, rows))

    share(evaluate, range(0, rows, chunk))


def _scratch(slots: int, block: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Aligned to cache lines, and filled: lanes past the last row are computed too."""
    spare = np.ones(slots * block + VECTOR_BYTES, dtype)
    skip = -spare.ctypes.data % VECTOR_BYTES // dtype.itemsize
    return spare[skip : skip + slots * block].reshape(slots, block)
