"""Stores each formula's outputs for the rows of its own group."""

import math
from typing import Any

import numpy as np

from ptxexpr.backends import packing, scheduling, transfer
from ptxexpr.calls.bound import Bound, Outcome
from ptxexpr.calls.group_scorer import Grouping
from ptxexpr.data.grouped_sample import SortedRows
from ptxexpr.data.sample import to_indices
from ptxexpr.errors import DataError
from ptxexpr.ir.program import Integers
from ptxexpr.jit.loops import helper
from ptxexpr.options import Settings
from ptxexpr.runtime.batch import Batch, GroupRanges, Table
from ptxexpr.runtime.job import Job
from ptxexpr.runtime.sinks import Store
from ptxexpr.util.chunks import Chunk
from ptxexpr.util.progress import SILENT
from ptxexpr.util.strided import (
    Array,
    Shape,
    View,
    device_of,
    is_aligned_as,
    is_dense,
    reshaped,
    with_leading_axis,
)


def store(
    bound: Bound, settings: Settings, out: object, rows: object, group: object, *, many: bool
) -> Outcome:
    """Do as `Bound.store_outputs`, with the rows of the group that `group=` gives each formula."""
    job, batch, arguments, source, *_ = bound
    grouping, tail = Grouping.of(source, group, job.count), job.plan.output_shape
    assert source and source.groups
    listed = source.sorted_rows
    if rows is not None:
        listed = SortedRows.of(source.groups, to_indices(rows, source.rows, "rows"))
    sizes = listed.sizes
    if job.count and not (len(sizes) and sizes.min() == sizes.max()):
        grouping = grouping.on_host(source)
        sizes = sizes[grouping.chosen]
        if sizes.min() < sizes.max():
            raise DataError(
                f"with group= the formulas' groups must be equally long, but they have from "
                f"{sizes.min()} to {sizes.max()} rows"
            )
    shape = job.count, int(sizes.max(initial=0)), *tail
    result, backend = bound.output(settings, out, shape[0 if many else 1 :], batch.format)
    if 0 not in shape:
        arguments.progress.expect(shape[0] * shape[1])
        job = job._replace(sink=Store(several=bool(tail)), engine="interpreted")
        whole, bound = result if many else with_leading_axis(result), bound._replace(job=job)
        with backend:
            if not _store_whole(bound, grouping, listed, whole):
                _store_in_parts(bound, grouping.on_host(source), listed, whole)
            backend.synchronize()
    return Outcome(result, backend, job, batch)


def _store_whole(bound: Bound, grouping: Grouping, listed: SortedRows, out: Array) -> bool:
    """Queue one pass over a copy of all the groups; or return False if there is no room for it."""
    job, batch, arguments, source, *_ = bound
    assert source
    backend, dtype = source.backend, batch.format.dtype
    is_direct = device_of(out) == backend.ordinal and is_dense(out) and is_aligned_as(out, dtype)
    if job.budget or not (is_direct or scheduling.fits(backend, None, 2 * out.nbytes)):
        return False
    if not (copied := source.sorted_table(listed)):
        return False
    table, ranges = copied
    batch = batch._replace(groups=ranges._replace(longest=out.shape[1]))
    batch, numbers = batch.in_table(table, batch.column_indices), grouping.numbers(source, backend)
    executable = backend.prepare(job, batch)
    result = executable(batch, arguments._replace(groups=numbers), out if is_direct else None)
    if isinstance(grouping.chosen, View) and isinstance(result, View):
        flat = reshaped(result, (job.count, width := math.prod(out.shape[1:])))
        backend.parallel_for(_blank, job.count, numbers, ranges.count, flat, width)()
    if not is_direct:
        transfer.copy(result, out)
    return True


def _store_in_parts(bound: Bound, grouping: Grouping, listed: SortedRows, out: Array) -> None:
    """Take a range of the rows of a few groups at a time, and collect the outputs on the host."""
    job, batch, arguments, source, *_ = bound
    assert source and isinstance(grouping.chosen, np.ndarray)
    backend, fmt, multiple = source.backend, batch.format, source.tile_rows
    used, places = np.unique(grouping.chosen, return_inverse=True)
    firsts, collected = (listed.sizes.cumsum() - listed.sizes)[used], np.empty(out.shape, out.dtype)

    def plan(length: int) -> tuple[int, int, int]:
        """Return a group's padded rows, a table's groups, and the bytes of it and a result."""
        rows, size = length + -length % multiple, out.nbytes // out.shape[1] * length
        each = Table.bytes_for(len(batch.columns), rows, fmt)
        each += packing.bytes_to_take(batch.columns, rows)
        count = min(max(size // each, 1), len(used))
        return rows, count, size + count * each

    def over(table: Table, count: int, length: int) -> Batch:
        starts: Integers = np.minimum(np.arange(count + 2), count) * (table.rows // count)
        ranges = GroupRanges(starts, length, starts)
        return batch._replace(groups=ranges).in_table(table, job.plan.in_order)

    def need(shape: Shape, scratch: int) -> int:
        (rows, count, size), own = plan(shape[0]), job._replace(scratch=scratch)
        form = over(Table(np.empty((len(batch.columns), 0)), 0), count, shape[0])
        return size + backend.workspace_bytes(own, form._replace(shape=(rows * count,)), arguments)

    def run(chunk: Chunk) -> None:
        rows, step, _ = plan(length := chunk.size)
        positions = chunk.first + np.minimum(np.arange(rows), length - 1)
        for first in range(0, len(used), step):
            indices = listed.indices[firsts[first : first + step, None] + positions]
            table = backend.pack(batch.columns, batch.shape, fmt, indices.ravel())
            part = over(table, count := len(indices), length)
            is_here = (first <= places) & (places < first + count)
            groups = np.where(is_here, places - first, count).astype(np.int32)
            own = arguments._replace(groups=groups, progress=SILENT)
            values = transfer.to_host(backend.prepare(limited, part)(part, own))
            collected[is_here, chunk.slices[0]] = values[is_here]
        arguments.progress.advance(job.count * length)

    code = backend.code_bytes(job, batch._replace(column_indices=job.plan.in_order))
    schedule = scheduling.schedule(
        backend, out.shape[1:2], need, job.budget, uses_host=True, fixed_bytes=code
    )
    limited: Job = job._replace(scratch=schedule.scratch)
    schedule.run(backend, run)
    transfer.copy(collected, out)


@helper
def _blank(formula: int, numbers: Any, group_count: int, out: Any, width: int) -> None:
    """Give NaN to a formula whose label is no group's."""
    for column in range(width if numbers[formula] == group_count else 0):
        out[formula, column] = math.nan
