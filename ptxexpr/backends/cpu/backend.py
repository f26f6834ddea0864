"""The back end that runs bytecode on the host's cores."""

import contextlib
import functools
import math
import os
import re
import threading
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ptxexpr.backends import transfer
from ptxexpr.backends.cpu import tables
from ptxexpr.ir.program import Integers
from ptxexpr.jit import faults
from ptxexpr.jit.loops import Loop
from ptxexpr.jit.pool_runtime import MAX_THREADS
from ptxexpr.jit.thread_pool import check_cancelled, thread_count
from ptxexpr.losses.builtin import Loss
from ptxexpr.ops.machine import Format
from ptxexpr.runtime.backend import Executable, Launcher, LocalBackend
from ptxexpr.runtime.batch import Batch, PackedTargets, Table, Targets
from ptxexpr.runtime.job import Arguments, Job
from ptxexpr.util import forks
from ptxexpr.util.chunks import Chunk
from ptxexpr.util.strided import Array, Shape, View, converted, extent
from ptxexpr.util.tuning import TUNING

_LAUNCH = "ptxexpr.backends.cpu.launch"  # which imports llvmlite, and so is loaded on first use
_CORE_NODE_RATE = 800
_ITEMS_PER_TASK, _DIVERGENT_ITEMS_PER_TASK = 16384, 256
_TASKS_PER_SLICE = 4  # for each thread, between two chances for Ctrl-C
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


class _Thread(threading.local):
    def __init__(self) -> None:
        self.fault = np.zeros(1, np.int64)


_thread = _Thread()


class CpuBackend(LocalBackend):
    """Its work is done when a call returns, so there is never anything to wait for."""

    name, ordinal, poll_work, max_cse_bytes = "cpu", None, 0, 512 * 2**20
    min_shared_rows = 4096
    tile_bytes = 128  # `vector_machine.SIMD_BYTES`, whose module imports llvmlite

    def __init__(self) -> None:
        self.node_rate = _CORE_NODE_RATE * thread_count()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: Any) -> None:
        pass

    def prepare(self, job: Job, batch: Batch) -> Executable:
        forks.load(_LAUNCH)
        from ptxexpr.backends.cpu.launch import CpuExecutable

        return CpuExecutable(job)

    def output_map(self, job: Job, batch: Batch, arguments: Arguments) -> Array:
        return job.ir_plan.encoding().outputs

    def resident(self, job: Job, batch: Batch, extra_bytes: int) -> tuple[LocalBackend, Job]:
        return self, job

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> Array:
        try:
            return np.empty(shape, dtype)
        except ValueError as error:  # more bytes than NumPy can count
            raise MemoryError(error) from None

    def upload(self, *arrays: NDArray[Any]) -> Sequence[Array]:
        return arrays

    def available(self, wanted: int, *, budgeted: bool = False) -> int:
        free = _free_memory() if wanted > TUNING.local_chunk_bytes else wanted
        return min(wanted, _total_memory() // 2, free)

    def workspace_bytes(self, job: Job, batch: Batch, arguments: Arguments) -> int:
        if not job.problems:
            return 0
        forks.load(_LAUNCH)
        from ptxexpr.backends.cpu.launch import segments

        return 8 * math.prod(job.result_shape(batch)) * (1 + segments(batch))

    def code_bytes(self, job: Job, batch: Batch) -> int:
        return 0

    def readable(self, batch: Batch, job: Job) -> Batch:
        dtype = batch.format.dtype
        return batch._replace(
            columns=[converted(transfer.to_host(c), dtype) for c in batch.columns]
        )

    def bytes_to_read(self, columns: Sequence[Array], fmt: Format) -> int:
        size = 0
        for column in columns:
            if isinstance(column, View):
                low, high = extent(column)
                size += high - low
            if column.dtype != fmt.dtype or not (isinstance(column, View) or column.flags.aligned):
                size += math.prod(column.shape) * fmt.dtype.itemsize
        return size

    def empty_table(self, columns: int, rows: int, fmt: Format) -> Table:
        return tables.empty_table(columns, rows, fmt)

    def fill_table(self, table: Table, columns: Sequence[Array], chunk: Chunk) -> None:
        tables.fill_table(table, columns, chunk)

    def bytes_to_fill(self, columns: Sequence[Array], fmt: Format) -> int:
        return self.bytes_to_read([column for column in columns if isinstance(column, View)], fmt)

    def pack(
        self, columns: Sequence[Array], shape: Shape, fmt: Format, indices: Integers | None = None
    ) -> Table:
        if indices is not None:
            columns, shape = transfer.take_rows(columns, shape, fmt, indices), indices.shape
        table = self.empty_table(len(columns), math.prod(shape), fmt)
        self.fill_table(table, columns, Chunk.at_origin(shape))
        return table

    def pack_targets(self, targets: Targets, fmt: Format) -> PackedTargets:
        rows = targets.padded_from(0)
        return PackedTargets(rows[:-1], rows[-1], targets.unweighted_rows)

    def choose_engine(self, job: Job, batch: Batch) -> Job:
        return job

    def launcher(self, job: Job, batch: Batch, out: Array) -> Launcher | None:
        forks.load(_LAUNCH)
        from ptxexpr.backends.cpu.launch import launcher

        return launcher(job, batch)

    def parallel_for(
        self, function: Callable[..., Any], count: int, *arguments: object, divergent: bool = False
    ) -> Callable[[], object]:
        loop, step = Loop(function), _DIVERGENT_ITEMS_PER_TASK if divergent else _ITEMS_PER_TASK

        ranges = list(pairwise([*range(0, count, step), count]))
        together = min(_TASKS_PER_SLICE * thread_count(), MAX_THREADS)

        def run() -> None:
            for first in range(0, len(ranges), together):
                check_cancelled()
                loop.over_ranges(ranges[first : first + together], *arguments)

        return run

    def finish(self, loss: Loss, totals: Array, statistics: Array) -> None:
        assert isinstance(totals, np.ndarray) and isinstance(statistics, np.ndarray)
        totals[...] = loss.finish_on_host(totals, statistics)

    def fault_record(self) -> NDArray[np.int64]:
        return _thread.fault

    def synchronize(self) -> None:
        if word := _thread.fault.item():
            _thread.fault[0] = 0
            raise faults.to_error(word)

    def own_stream(self) -> contextlib.AbstractContextManager[object]:
        return self


def _free_memory() -> int:
    """Return three quarters of what the system says is available."""
    with contextlib.suppress(OSError, ValueError):
        [kilobytes] = re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())
        return int(kilobytes) * 1024 * 3 // 4
    return _total_memory()


@functools.cache
def _total_memory() -> int:
    limits = [2**62]
    with contextlib.suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(OSError, ValueError):
        limits.append(int(_CONTAINER_LIMIT.read_text()))
    return min(limits)


CPU = CpuBackend()
