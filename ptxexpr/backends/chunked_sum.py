"""Sums over rows that are streamed or exceed a budget. The host merges the chunks in order."""

import math
from typing import NamedTuple

import numpy as np

from ptxexpr.backends import packing, scheduling, transfer
from ptxexpr.ir.program import Floats
from ptxexpr.runtime.backend import LocalBackend
from ptxexpr.runtime.batch import PADDING, Batch, PackedTargets, Table, Targets
from ptxexpr.runtime.job import Arguments, Job
from ptxexpr.runtime.sinks import Reduce
from ptxexpr.util.chunks import Chunk
from ptxexpr.util.strided import Array, Shape


class ChunkedSum(NamedTuple):
    backend: LocalBackend
    job: Job  # with a `Reduce` or a `Gram`

    def __call__(self, batch: Batch, arguments: Arguments, out: Array | None = None) -> Array:
        assert batch.targets
        backend, targets, totals = self.backend, batch.targets, list[Floats]()
        schedule = self._schedule(batch, targets, arguments)
        job = self.job.unfinished()._replace(scratch=schedule.scratch)

        def run(chunk: Chunk) -> Floats:
            is_whole = targets.packed and chunk.size == targets.rows
            part = batch if is_whole else self._pack(batch, targets, chunk)
            return transfer.to_host(backend.prepare(job, part)(part, arguments))

        def merge(part: Floats) -> None:
            with np.errstate(all="ignore"):
                combine = np.maximum if job.takes_maximum else np.add
                totals[:] = [combine(totals[0], part) if totals else part]

        schedule.run(backend, run, merge)
        return finished(self.job, totals[0], arguments, out)

    def _pack(self, batch: Batch, targets: Targets, chunk: Chunk) -> Batch:
        """Make a batch of a chunk of the targets' rows, in a table of their own."""
        first, stop, fmt = chunk.first, chunk.first + chunk.size, batch.format
        if (adjacent := _as_range(batch, targets, chunk)) is not None:
            table = self.backend.pack(batch.part(adjacent).columns, chunk.shape, fmt)
        else:
            rows = (
                np.arange(first, stop) if targets.indices is None else targets.indices[first:stop]
            )
            table = self.backend.pack(batch.columns, batch.shape, fmt, rows)
        own = targets.between(first, stop)
        own = own._replace(packed=self.backend.pack_targets(own, fmt))
        groups = batch.groups and batch.groups.between(first, stop)
        return batch._replace(targets=own, groups=groups).in_table(table, self.job.plan.in_order)

    def _schedule(
        self, batch: Batch, targets: Targets, arguments: Arguments
    ) -> scheduling.Schedule:
        backend, fmt = self.backend, batch.format

        def need(shape: Shape, scratch: int) -> int:
            job, rows = self.job._replace(scratch=scratch), math.prod(shape)
            size = backend.workspace_bytes(job, batch._replace(shape=shape), arguments)
            if targets.packed and rows == targets.rows:
                return size
            copies = 0
            if len(batch.shape) == 1:
                columns = batch.part(Chunk.at_origin((min(rows, batch.shape[0]),))).columns
                copies = backend.bytes_to_read(columns, fmt)
            if len(batch.shape) > 1 or targets.indices is not None:
                copies = max(copies, packing.bytes_to_take(batch.columns, rows))
            size += Table.bytes_for(len(batch.columns), rows, fmt)
            return size + copies + PackedTargets.bytes_for(rows, targets.count)

        return scheduling.schedule(
            backend,
            (targets.rows,),
            need,
            self.job.budget,
            uses_host=True,
            fixed_bytes=backend.code_bytes(self.job, batch),
            min_rows=PADDING,
        )


def finished(job: Job, totals: Floats, arguments: Arguments, out: Array | None) -> Array:
    """End an executable whose totals are on the host: apply the job's loss, and fill any `out`."""
    if isinstance(job.sink, Reduce) and job.sink.loss:
        assert arguments.statistics is not None
        totals = job.sink.loss.finish_on_host(totals, transfer.to_host(arguments.statistics))
    if out is None:
        return totals
    transfer.copy(totals, out)
    return out


def _as_range(batch: Batch, targets: Targets, chunk: Chunk) -> Chunk | None:
    """Find the same rows as a chunk of the batch's, if they are adjacent there."""
    if len(batch.shape) > 1 or targets.indices is None:
        return None if len(batch.shape) > 1 else chunk
    chosen = targets.indices[chunk.slices]
    return Chunk((int(chosen[0]),), chunk.shape, 0) if (np.diff(chosen) == 1).all() else None
