"""The executable that sums products of a formula's outputs, for gradients and fits."""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from ptxexpr.backends.gpu import engines, pacing
from ptxexpr.backends.gpu.pacing import Pacer
from ptxexpr.backends.gpu.tile_launch import DOUBLE, Run, common_arguments, segment_rows
from ptxexpr.cuda import streams
from ptxexpr.cuda.copies import to_device_together
from ptxexpr.cuda.device import Device
from ptxexpr.cuda.kernel import load
from ptxexpr.cuda.memory import allocate, clear, zeros
from ptxexpr.ir.program import Floats, Integers
from ptxexpr.losses.gram import Gram, Problems
from ptxexpr.ops.machine import FLOAT64
from ptxexpr.ptx.cost import reduction_instructions
from ptxexpr.ptx.sinks.gram import GramMergeKernel
from ptxexpr.runtime.batch import Batch
from ptxexpr.runtime.job import Arguments, Job
from ptxexpr.runtime.plan import TreePlan
from ptxexpr.util.strided import Array, View, address_of
from ptxexpr.util.tuning import TUNING

_MAX_SEGMENTS = 2048  # fewer than for a score, as a formula has many sums
_INSTRUCTIONS_PER_SUM = 5  # in float64 and for one row, with its share of the warp's reduction
_MERGING_WARPS = 32_768  # that fill a GPU several times over


class TiledGram:
    """Belongs to one call, as its problems do, and so keeps its scratch memory between passes."""

    def __init__(self, device: Device, job: Job, batch: Batch) -> None:
        assert job.problems and isinstance(job.sink, Gram)
        self._device, self._engine = device, engines.engine_for(device, job, batch)
        self._offsets, (span, self._segments) = job.problems.offsets, _segments(batch)
        [stage], seconds = self._engine.stages, self._seconds(job, batch)
        self._runs = [
            Run.of(device, stage._replace(first=first + i, stop=first + j), batch, span, time)
            for first, stop in _ranges(job, self._offsets, self._segments)
            for i, j, time in pacing.split(seconds[first:stop])
        ]
        size = _part_count(job, batch)
        self._parts = allocate(device, (size,), DOUBLE) if size else None
        self._merge = GramMergeKernel(job.sink.whole, job.sink.count)
        self._scratch: dict[str, int | View] | None = None

    @staticmethod
    def workspace_bytes(job: Job, batch: Batch, arguments: Arguments) -> int:
        size = _part_count(job, batch) * DOUBLE.itemsize
        if arguments.problems:  # which are uploaded, and so is the result
            size += sum(array.nbytes for array in arguments.problems)
            size += math.prod(job.result_shape(batch)) * DOUBLE.itemsize
        return size

    def __call__(self, batch: Batch, arguments: Arguments, out: Array | None = None) -> Array:
        packed = batch.targets and batch.targets.packed
        assert packed and arguments.problems
        device, offsets, parts = self._device, self._offsets, self._parts
        given = arguments.problems
        views = given if isinstance(given.status, View) else to_device_together(device, *given)
        arrays = dict(zip(Problems._fields, views, strict=True))
        if out is None:  # of which only the active problems' sums are written
            out = zeros(device, (int(offsets[-1]),), DOUBLE)
        assert isinstance(out, View)
        self._scratch = self._scratch or self._engine.arguments(arguments)
        named, strides = common_arguments(
            device, self._scratch, batch, arrays.pop("parameters"), arrays.pop("groups")
        )
        named |= arrays | {
            "out_pitch": self._segments,
            "plain_rows": packed.unweighted_rows,
            "targets": address_of(packed.values),
            "weights": address_of(packed.weights),
            "setting": arguments.setting,
        }
        strides |= {name: array.strides[0] for name, array in arrays.items()}
        del strides["spans"], strides["factors"]  # in which the kernel looks each problem up

        pacer = Pacer(device, arguments.progress)
        for run in self._runs:
            sums = address_of(out) + offsets.item(run.first) * DOUBLE.itemsize
            count, size = run.stop - run.first, offsets.item(run.stop) - offsets.item(run.first)
            if batch.groups:  # of which some may be too short to write every segment's sums
                first = 0 if parts else offsets.item(run.first)
                clear(device, (parts or out).part(first, DOUBLE, size * self._segments))
            run.queue(pacer, named | {"out": parts or sums}, strides)
            if parts:
                warps = math.ceil(min(size, _MERGING_WARPS) / count)
                merging = {
                    name: arrays[name].address + run.first * strides[name]
                    for name in ("widths", "offsets", "status")
                }
                merging |= {"parts": parts.address, "out": sums}
                merging |= {"segments": self._segments, "warps": warps}
                load(device, self._merge).launch(count * warps, merging)
        pacer.finish()
        return out

    def _seconds(self, job: Job, batch: Batch) -> Floats:
        """Estimate how long each problem takes over all the rows."""
        assert job.problems and isinstance(job.sink, Gram)
        device, engine = self._device, self._engine
        sums = _INSTRUCTIONS_PER_SUM * np.diff(self._offsets)
        sums += reduction_instructions(job.sink.reduction)
        words = engine.word_counts[job.problems.formulas]
        evaluating = words * pacing.word_seconds(device, batch.format, engine.code)
        return np.asarray(
            batch.task_rows * (evaluating + sums * pacing.instruction_seconds(device, FLOAT64))
        )


def _segments(batch: Batch) -> tuple[int, int]:
    """Return their length and their number."""
    span = batch.span(segment_rows(batch.task_rows, _MAX_SEGMENTS))
    return span, math.ceil(batch.task_rows / span)


def _ranges(job: Job, offsets: Integers, segments: int) -> Iterator[tuple[int, int]]:
    """Cut the problems into ranges whose segments' sums fit in memory, or that hold just one."""
    limit = TUNING.max_tasks / segments
    if segments > 1:
        # The widths of trees that the host has not seen are bounds, so most sums are never touched.
        is_sparse = isinstance(job.plan, TreePlan) and not streams.may_wait()
        size = job.scratch if is_sparse else min(job.scratch, TUNING.max_partial_bytes)
        limit = min(limit, size / (segments * DOUBLE.itemsize))
    cuts = [0]
    while cuts[-1] < len(offsets) - 1:
        fitting = np.searchsorted(offsets, offsets[cuts[-1]] + int(limit), "right") - 1
        cuts.append(max(int(fitting), cuts[-1] + 1))
    return pairwise(cuts)


def _part_count(job: Job, batch: Batch) -> int:
    """Return the most sums that the segments of one range have, or 0 if there is one segment."""
    assert job.problems
    offsets, (_, segments) = job.problems.offsets, _segments(batch)
    if segments == 1:
        return 0
    return segments * max(int(offsets[j] - offsets[i]) for i, j in _ranges(job, offsets, segments))
