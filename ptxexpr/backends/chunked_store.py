"""Stores a job's outputs in any array, from columns anywhere, a chunk of the rows at a time."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ptxexpr.backends import scheduling, transfer
from ptxexpr.backends.selection import backend_at
from ptxexpr.runtime.backend import LocalBackend
from ptxexpr.runtime.batch import Batch
from ptxexpr.runtime.job import Arguments, Job
from ptxexpr.util.chunks import Chunk, broadcast_to
from ptxexpr.util.strided import (
    Array,
    Shape,
    View,
    device_of,
    extent,
    is_dense,
    may_overlap,
    without_leading_axis,
)

# A job with so few values in all needs no schedule, if there is this much memory for each.
_FEW_VALUES, _AMPLE_BYTES = 2**19, 64


class ChunkedStore(NamedTuple):
    backend: LocalBackend
    job: Job

    def __call__(self, batch: Batch, arguments: Arguments, out: Array | None = None) -> Array:
        """Fill `out`, which may have any strides, be on either side of the bus and hold columns."""
        backend, job = self
        if out is None:
            out = backend.empty(job.result_shape(batch), batch.format.dtype)
        if 0 in out.shape:
            return out
        direct = device_of(out) == backend.ordinal and is_direct(out, batch.columns)
        values = batch.rows * (job.plan.count + len(batch.columns))
        is_small = job.budget is None and not job.plan.output_shape and values < _FEW_VALUES
        is_in_place = direct and batch.table and job.budget is None and not job.plan.output_shape
        if is_in_place or (is_small and scheduling.fits(backend, None, values * _AMPLE_BYTES)):
            self._store(job, batch, arguments, out, direct)
            return out

        schedule, tail = self._schedule(batch, arguments, out, direct), job.plan.output_shape
        if len(schedule.chunks) > 1 and not _is_row_for_row(batch.columns, out, tail):
            with (owner := backend_at(device_of(out))):
                whole = owner.empty(out.shape, out.dtype)
            transfer.copy(self(batch, arguments, whole), out)
            return out
        job = job._replace(scratch=schedule.scratch)

        def store(chunk: Chunk) -> None:
            self._store(job, batch.part(chunk), arguments, chunk.with_axes(tail).of(out), direct)

        schedule.run(backend, store)
        return out

    def _store(
        self, job: Job, batch: Batch, arguments: Arguments, out: Array, direct: bool
    ) -> None:
        batch = self.backend.readable(batch, job)
        result = self.backend.prepare(job, batch)(batch, arguments, out if direct else None)
        if not direct:
            transfer.copy(result, out)

    def _schedule(
        self, batch: Batch, arguments: Arguments, out: Array, direct: bool
    ) -> scheduling.Schedule:
        (backend, job), fmt = self, batch.format

        def need(shape: Shape, scratch: int) -> int:
            part = batch.part(Chunk.at_origin(shape))
            size = backend.workspace_bytes(job._replace(scratch=scratch), part, arguments)
            size += 0 if direct else math.prod(job.result_shape(part)) * fmt.dtype.itemsize
            return size + backend.bytes_to_read(part.columns, fmt)

        return scheduling.schedule(
            backend,
            batch.shape,
            need,
            job.budget,
            uses_host=any(isinstance(array, np.ndarray) for array in (*batch.columns, out)),
            fixed_bytes=backend.code_bytes(job, batch),
        )


def is_direct(out: Array, columns: Sequence[Array]) -> bool:
    """Tell whether a kernel can write straight to `out`, and not over rows it has yet to read."""
    first, pitch = without_leading_axis(out), out.strides[0]
    apart = out.shape[0] == 1 or pitch >= math.prod(first.shape) * out.dtype.itemsize
    aligned = isinstance(out, View) or out.flags.aligned
    return is_dense(first) and apart and aligned and not may_overlap(out, columns)


def _is_row_for_row(columns: Sequence[Array], out: Array, tail: Shape) -> bool:
    """Tell whether writing a row of `out` can change no other row of the columns."""
    if tail:
        return not may_overlap(out, columns)
    first = without_leading_axis(out)
    steps = [abs(step) for n, step in zip(first.shape, first.strides, strict=True) if n > 1]
    row = Chunk.at_origin((1,) * len(first.shape))
    for column in columns:
        if may_overlap(out, [column]):
            column = broadcast_to(column, first.shape)
            ends = *extent(row.of(out)), *extent(row.of(column))
            if column.strides != first.strides or max(ends) - min(ends) > min(steps):
                return False
    return True
