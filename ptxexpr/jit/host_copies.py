"""Copies host arrays on the thread pool, without the GIL."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ptxexpr.jit.pool_runtime import Task, address_of_function
from ptxexpr.jit.thread_pool import TaskGroup, fork_join
from ptxexpr.util.strided import address_of, collapse

_MEMMOVE = address_of_function(ctypes.memmove)
_TASKS_PER_COPY = 8
_MIN_PARALLEL_BYTES = 2**20  # fewer do not repay waking a thread


def submit_copy(group: TaskGroup, target: NDArray[Any], source: NDArray[Any]) -> int:
    """Submit a copy between disjoint, non-empty arrays of one shape and dtype; return a ticket."""
    (*outer, rows), (to, of) = collapse(target.shape, [target, source])
    size = target.itemsize
    if outer and to[-1] == of[-1] == size:
        size, rows, to, of = size * rows, outer.pop(), to[:-1], of[:-1]
    if outer or not group.is_parallel:
        np.copyto(target, source)
        return 0
    a, b, step = address_of(target), address_of(source), -(-rows // _TASKS_PER_COPY)
    tasks = []
    for first in range(0, rows, step):
        count, starts = min(step, rows - first), (a + first * to[0], b + first * of[0])
        if to[0] == of[0] == size:
            tasks.append(Task(_MEMMOVE, *starts, count * size))
        else:
            tasks.append(Task(_MEMMOVE, *starts, size, count, to[0], of[0]))
    return group.submit(tasks, (target, source))


def concatenate(parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Join C-ordered arrays of one dtype along axis 0, with a task for each if they are large."""
    if sum(part.nbytes for part in parts) < _MIN_PARALLEL_BYTES:
        return np.concatenate(parts)
    whole = np.empty((sum(map(len, parts)), *parts[0].shape[1:]), parts[0].dtype)

    def submit_all(group: TaskGroup) -> None:
        address = address_of(whole)
        for part in parts:
            group.submit([Task(_MEMMOVE, address, address_of(part), part.nbytes)], (whole, part))
            address += part.nbytes

    fork_join(submit_all)
    return whole
