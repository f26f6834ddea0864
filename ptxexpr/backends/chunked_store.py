"""Fills an array with a job's predictions, on any engine and in chunks where need be."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ptxexpr.backends import packing, results, scheduling, transfer
from ptxexpr.backends.gpu import compiled, gram_launch, interpreted, tile_launch
from ptxexpr.backends.gpu.engine_choice import should_compile
from ptxexpr.cuda.device import Device, entered
from ptxexpr.options import Engine
from ptxexpr.runtime.job import Job
from ptxexpr.util import forks
from ptxexpr.util.chunks import Chunk, broadcast_to
from ptxexpr.util.strided import Array, Shape, View, extent, is_dense, may_overlap

# A job with so few values in all is not worth measuring, if there is this much room for each.
_FEW_VALUES, _AMPLE_BYTES = 2**19, 64


def predict(job: Job, device: Device | None, engine: Engine, out: Array) -> None:
    """`out` is (formulas, *job.shape, *job.tail), on either side of the bus, with any strides."""
    if 0 not in out.shape:
        job.progress.expect(job.plan.count * math.prod(job.shape))
        compiles = device is not None and not job.plan.wrt and should_compile(job, engine)
        _predict(job, device, compiles, out)


def is_direct(out: Array, columns: Sequence[Array]) -> bool:
    """Whether an engine can write straight to `out`, and not over rows that it has yet to read."""
    first, pitch = _line(out), out.strides[0]
    apart = out.shape[0] == 1 or pitch >= math.prod(first.shape) * out.dtype.itemsize
    aligned = isinstance(out, View) or out.flags.aligned
    return is_dense(first) and apart and aligned and not may_overlap(out, columns)


def _predict(job: Job, device: Device | None, compiles: bool, out: Array) -> None:
    direct = isinstance(out, View) == (device is not None) and is_direct(out, job.columns)
    values = math.prod(job.shape) * (job.plan.count + len(job.columns))
    if (
        job.budget is None
        and not job.plan.wrt
        and values < _FEW_VALUES
        and scheduling.fits(device, None, values * _AMPLE_BYTES)
    ):
        with entered(device):
            _fill(job, device, compiles, out, direct)
        return

    schedule = _schedule(job, device, compiles, direct, out)
    if len(schedule.boxes) > 1 and not _is_row_for_row(job, out):
        whole = results.empty(out.shape, out.dtype, out.device if isinstance(out, View) else None)
        _predict(job, device, compiles, whole)
        results.copy(whole, out)
        return
    job = job._replace(scratch=schedule.scratch)

    def fill(box: Chunk) -> None:
        longer = Chunk((*box.corner, *[0] * len(job.tail)), (*box.shape, *job.tail), box.first)
        _fill(job.part(box), device, compiles, longer.of(out), direct)

    schedule.run(device, fill)


def _fill(job: Job, device: Device | None, compiles: bool, out: Array, direct: bool) -> None:
    dtype = job.format.dtype
    near = out if direct else results.empty(out.shape, dtype, device.ordinal if device else None)
    if device is None:
        cpu = forks.load("ptxexpr.backends.cpu.launch")  # Numba is slow to import
        cpu.predict(job, transfer.host_columns(job.columns, dtype), near)
    elif compiles and job.plan.count == 1:
        columns, line = transfer.device_columns(device, job.columns, dtype), _line(near)
        assert isinstance(line, View)
        compiled.run(device, job, columns, line)
        job.progress.advance(math.prod(job.shape))
    else:
        assert isinstance(near, View)
        table = job.table or packing.pack(device, job.columns, job.shape, job.format)
        pieces = compiled.pieces if compiles else interpreted.pieces
        pieces = gram_launch.jacobian_pieces if job.plan.wrt else pieces
        tile_launch.predict(device, job._replace(table=table), pieces, near)
        device.synchronize()
    if not direct:
        results.copy(near, out)


def _schedule(
    job: Job, device: Device | None, compiles: bool, direct: bool, out: Array
) -> scheduling.Schedule:
    dtype, interprets = job.format.dtype, device is not None and not compiles
    in_tiles = interprets or (compiles and job.plan.count > 1)

    def need(shape: Shape, scratch: int) -> int:
        part = job.part(Chunk.at_origin(shape))._replace(scratch=scratch)
        size = transfer.bytes_for(device, part.columns, dtype)
        size += 0 if direct else job.plan.count * math.prod(shape + job.tail) * dtype.itemsize
        if in_tiles and part.table is None:
            size += packing.bytes_for(len(job.columns), math.prod(shape), job.format)
        if device:
            size += tile_launch.bytes_for(part, None) + gram_launch.jacobian_bytes(device, part)
        return size + (interpreted.bytes_for(device, part) if device and interprets else 0)

    crosses = any(isinstance(array, np.ndarray) for array in (*job.columns, out))
    shared = interpreted.code_bytes(device, job) if device and interprets else 0
    return scheduling.schedule(device, job.shape, need, job.budget, crosses=crosses, shared=shared)


def _line(out: Array) -> Array:
    """The first formula's."""
    if isinstance(out, View):
        return out._replace(shape=out.shape[1:], strides=out.strides[1:])
    return out[0, ...]


def _is_row_for_row(job: Job, out: Array) -> bool:
    """Whether writing a row of `out` can change no other row of the columns."""
    line, columns = _line(out), job.columns
    if job.tail:
        return not may_overlap(out, columns)
    steps = [abs(step) for n, step in zip(line.shape, line.strides, strict=True) if n > 1]
    row = Chunk.at_origin((1,) * len(line.shape))
    for column in columns:
        if may_overlap(out, [column]):
            column = broadcast_to(column, line.shape)
            ends = *extent(row.of(out)), *extent(row.of(column))
            if column.strides != line.strides or max(ends) - min(ends) > min(steps):
                return False
    return True
