"""The back end that runs PTX kernels on one GPU."""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ptxexpr.backends import transfer
from ptxexpr.backends.cpu.backend import CPU
from ptxexpr.backends.gpu import device_loop, engine_choice, engines, gather, upload
from ptxexpr.backends.gpu.elementwise import Elementwise, ElementwiseLaunch
from ptxexpr.backends.gpu.gram_launch import TiledGram
from ptxexpr.backends.gpu.tile_launch import TiledReduce, TiledStore
from ptxexpr.backends.gpu.vjp_launch import TiledVjp
from ptxexpr.cuda import mapped, streams
from ptxexpr.cuda.copies import to_device, to_device_together
from ptxexpr.cuda.device import Device
from ptxexpr.cuda.kernel import load
from ptxexpr.cuda.memory import allocate
from ptxexpr.ir.program import Integers
from ptxexpr.losses.builtin import Loss
from ptxexpr.losses.gram import Gram
from ptxexpr.losses.reductions import L2
from ptxexpr.ops.machine import FORMATS, Format
from ptxexpr.ptx.interpreter import SLOT_BYTES
from ptxexpr.ptx.merge import MergeKernel
from ptxexpr.runtime.backend import Executable, Launcher, LocalBackend
from ptxexpr.runtime.batch import Batch, PackedTargets, Table, Targets
from ptxexpr.runtime.job import Arguments, Job
from ptxexpr.runtime.sinks import Reduce, Store, Vjp
from ptxexpr.util import sources
from ptxexpr.util.chunks import Chunk
from ptxexpr.util.strided import Array, Shape, View, address_of

_HOST_PACKED_ELEMENTS = 50_000  # so few are sooner arranged by the host than by a kernel
_TILED: dict[type, type[TiledStore | TiledReduce | TiledGram | TiledVjp]] = {
    Store: TiledStore,
    Reduce: TiledReduce,
    Gram: TiledGram,
    Vjp: TiledVjp,
}


class GpuBackend(LocalBackend):
    node_rate, poll_work, min_shared_rows = 400_000, 2 * 10**9, 262_144
    tile_bytes = SLOT_BYTES

    def __init__(self, device: Device) -> None:
        self.device, self.ordinal, self.name = device, device.ordinal, f"cuda:{device.ordinal}"
        self.max_cse_bytes = device.allocator.max_cached_bytes

    def __enter__(self) -> None:
        self.device.__enter__()

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        device = self.device
        if kind:  # queued kernels may use the caller's memory, which is about to be dropped
            streams.abandon(device)
        device.__exit__()

    def prepare(self, job: Job, batch: Batch) -> Executable:
        if _is_elementwise(job):
            return Elementwise(self.device, job)
        make: Callable[[], Executable] = functools.partial(
            _TILED[type(job.sink)], self.device, job, batch
        )
        if job.problems:  # which belong to one call
            return make()
        rows = (batch.rows, batch.groups.count, batch.task_rows) if batch.groups else batch.rows
        form = batch.format, rows, batch.column_indices, batch.targets and batch.targets.count
        limits = job.budget, job.scratch, job.repeats, job.layout
        return job.plan.cached((self, job.sink, job.fast, job.engine, limits, form), make)

    def output_map(self, job: Job, batch: Batch, arguments: Arguments) -> Array:
        return engines.output_map(self.device, job, batch, arguments)

    def resident(self, job: Job, batch: Batch, extra_bytes: int) -> tuple[LocalBackend, Job] | None:
        """Decline if the package has no source, from which `parallel_for` is compiled."""
        return (self, job) if sources.TEXTS else None

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> Array:
        return allocate(self.device, shape, dtype)

    def upload(self, *arrays: NDArray[Any]) -> Sequence[Array]:
        return to_device_together(self.device, *arrays)

    def available(self, wanted: int, *, budgeted: bool = False) -> int:
        return self.device.allocator.room(wanted, budgeted=budgeted)

    def workspace_bytes(self, job: Job, batch: Batch, arguments: Arguments) -> int:
        size = arguments.parameters.nbytes
        if _is_elementwise(job):
            return size
        if batch.groups:
            size += batch.groups.starts.nbytes + 4 * job.count
        size += engines.workspace_bytes(self.device, job, batch)
        return size + _TILED[type(job.sink)].workspace_bytes(job, batch, arguments)

    def code_bytes(self, job: Job, batch: Batch) -> int:
        return engines.code_bytes(self.device, job, batch.column_indices)

    def readable(self, batch: Batch, job: Job) -> Batch:
        if _is_elementwise(job):
            return batch._replace(columns=upload.columns(self.device, batch.columns, batch.format))
        return batch._replace(
            table=batch.table or self.pack(batch.columns, batch.shape, batch.format)
        )

    def bytes_to_read(self, columns: Sequence[Array], fmt: Format) -> int:
        return upload.bytes_for(columns, fmt)

    def empty_table(self, columns: int, rows: int, fmt: Format) -> Table:
        return gather.empty_table(self.device, columns, rows, fmt)

    def fill_table(self, table: Table, columns: Sequence[Array], chunk: Chunk) -> None:
        views = upload.columns(self.device, columns, _format_of(table))
        gather.fill(self.device, table, views, chunk.shape, chunk.first)

    def bytes_to_fill(self, columns: Sequence[Array], fmt: Format) -> int:
        return self.bytes_to_read(columns, fmt)

    def pack(
        self, columns: Sequence[Array], shape: Shape, fmt: Format, indices: Integers | None = None
    ) -> Table:
        on_device = sum(isinstance(column, View) for column in columns)
        if indices is not None and not 0 < on_device == len(columns):
            columns = transfer.take_rows(columns, shape, fmt, indices)
            shape, indices = indices.shape, None
        rows = math.prod(shape) if indices is None else len(indices)
        if not rows or (rows * len(columns) <= _HOST_PACKED_ELEMENTS and not on_device):
            packed = CPU.pack(columns, shape, fmt, indices).array
            return Table(to_device(self.device, transfer.to_host(packed)), rows)
        table = self.empty_table(len(columns), rows, fmt)
        gather.fill(
            self.device, table, upload.columns(self.device, columns, fmt), shape, 0, indices
        )
        return table

    def pack_targets(self, targets: Targets, fmt: Format) -> PackedTargets:
        return upload.targets(self.device, targets, fmt)

    def choose_engine(self, job: Job, batch: Batch) -> Job:
        return job._replace(engine=engine_choice.choose(job, batch))

    def launcher(self, job: Job, batch: Batch, out: Array) -> Launcher | None:
        if not engine_choice.has_compiled(job, batch):
            return None
        return ElementwiseLaunch(self.device, job, batch, out)

    def parallel_for(
        self, function: Callable[..., Any], count: int, *arguments: object, divergent: bool = False
    ) -> Callable[[], object]:
        return device_loop.parallel_for(self.device, function, count, arguments, divergent)

    def finish(self, loss: Loss, totals: Array, statistics: Array) -> None:
        address, targets = address_of(totals), statistics.shape[0]
        arguments = {"segments": 1, "parts": address, "out": address, "width": targets}
        arguments |= {"pitch": targets, "statistics": address_of(statistics)}
        if count := totals.shape[0]:
            load(self.device, MergeKernel(L2, loss)).launch(count, arguments)

    def fault_record(self) -> Array:
        return mapped.fault_record(self.device)

    def synchronize(self) -> None:
        if streams.may_wait():
            self.device.synchronize()
            mapped.raise_fault(self.device)

    def own_stream(self) -> AbstractContextManager[object]:
        return self.device.private_stream()


@functools.lru_cache(maxsize=64)
def backend_of(device: Device) -> GpuBackend:
    return GpuBackend(device)


def _is_elementwise(job: Job) -> bool:
    """Tell whether one formula's own kernel stores its values, from columns where they lie."""
    is_one = job.plan.count == 1 or job.plan.fused is not None
    return job.engine == "compiled" and is_one and isinstance(job.sink, Store)


def _format_of(table: Table) -> Format:
    return FORMATS[table.array.dtype]
