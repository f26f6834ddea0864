"""The executables that launch the kernels of `ptx.tile_loop`, to store or to reduce."""

import math
from collections.abc import Iterator, Mapping
from operator import index
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ptxexpr.backends.gpu import engines, pacing
from ptxexpr.backends.gpu.engines import KernelSet, Stage
from ptxexpr.backends.gpu.pacing import Pacer
from ptxexpr.cuda.copies import to_device
from ptxexpr.cuda.device import Device
from ptxexpr.cuda.kernel import Kernel, load
from ptxexpr.cuda.memory import allocate, clear
from ptxexpr.losses.statistics import NUM_STATISTICS
from ptxexpr.ops.machine import FLOAT64, Format
from ptxexpr.ptx.access_layout import VECTOR_BYTES
from ptxexpr.ptx.builder import WARP
from ptxexpr.ptx.cost import reduction_instructions
from ptxexpr.ptx.merge import MergeKernel
from ptxexpr.ptx.sinks.reduce import MAX_TOTALS
from ptxexpr.runtime.batch import PADDING, Batch, Table
from ptxexpr.runtime.job import Arguments, Job
from ptxexpr.runtime.sinks import Reduce
from ptxexpr.util.strided import Array, View
from ptxexpr.util.tuning import TUNING

# A kernel's arguments by name. A view stands for its address, and keeps its memory meanwhile.
Named: TypeAlias = dict[str, Any]

# A segment's columns and targets stay in L1. Its length depends on the rows alone, so that a
# formula's totals do not depend on the GPU or on the other formulas.
_SEGMENT_ROWS = 1024
_MAX_SEGMENTS = 8192
_MANY_ROWS = 64 * _SEGMENT_ROWS  # from which segments are twice as long, to start fewer tasks
_TASKS_TO_FILL_A_GPU = 8192
_INSTRUCTIONS_PER_STORE = 40  # that take as long as storing one element of a result
DOUBLE, _FLAG = np.dtype(np.float64), np.dtype(np.uint32)


class _Launch(NamedTuple):
    blocks: int
    arguments: dict[str, float]
    seconds: float
    values: int  # formulas × rows


class Run(NamedTuple):
    """A range of formulas over all the rows: one launch, or several if that would take long."""

    kernel: Kernel
    first: int
    stop: int
    launches: list[_Launch]

    @staticmethod
    def of(
        device: Device, stage: Stage, batch: Batch, span: int, seconds: float, repeats: int = 1
    ) -> "Run":
        """Cut a stage that takes this long by its segments, which have `span` rows."""
        kernel, rows, count = stage.kernel, batch.task_rows, (stage.stop - stage.first) * repeats
        warps = stage.warps
        step = segments = math.ceil(rows / (length := span * warps))
        if seconds > TUNING.launch_seconds:
            busy = pacing.least_warps(device, batch.format) // warps
            least = math.ceil(max(busy, device.speed.multiprocessors) / count)
            step = max(int(segments * TUNING.launch_seconds / seconds) // least, 1) * least
        launches = []
        for first in range(0, segments, step):
            tasks, covered = (
                count * min(step, segments - first),
                min(step * length, rows - first * length),
            )
            workers = min(tasks, stage.max_workers)
            geometry = {"count": count, "tasks": tasks, "workers": workers, "first_segment": first}
            arguments: dict[str, float] = {"rows": rows, "span": span, **geometry}
            blocks = kernel.blocks_for(workers * warps * WARP, workers)
            values = count * min(covered, max(batch.mean_task_rows - first * length, 0))
            launches.append(_Launch(blocks, arguments, seconds * covered / rows, values))
        return Run(kernel, stage.first, stage.stop, launches)

    def queue(self, pacer: Pacer, arguments: Named, by_formula: Mapping[str, int]) -> None:
        """Launch it. `by_formula` has the stride, in bytes, of each array with a row for each."""
        if first := self.first:
            moved = by_formula.keys() & arguments.keys()
            arguments = arguments | {n: index(arguments[n]) + first * by_formula[n] for n in moved}
        for blocks, geometry, seconds, values in self.launches:
            pacer.admit(seconds, values)
            arguments |= geometry
            self.kernel.launch(blocks, arguments)


def common_arguments(
    device: Device,
    code: Named,
    batch: Batch,
    parameters: Array,
    groups: Array | None,
    tasks: int = 0,
    repeats: int = 1,
) -> tuple[Named, dict[str, int]]:
    """Add what every tile kernel takes to `code`'s arguments; also give `Run.queue`'s strides.

    `tasks` and `repeats` are the job's, if it takes each formula over every group.
    """
    assert batch.table
    (count, width), array = parameters.shape, batch.table.array
    pitch = width if count > 1 else 0
    arguments = {
        "table": array,
        "pitch": array.shape[1] // PADDING,
        "parameters": _on(device, parameters) if width else 0,
        "parameters_pitch": pitch,
        **code,
    }
    strides = {"parameters": pitch * DOUBLE.itemsize, "spans": 16}
    if batch.groups:
        sharing = 1 if count == tasks else repeats
        arguments |= {"repeats": repeats, "sharing": sharing, "groups": _on(device, groups) or 0}
        arguments["group_starts"] = _on(device, batch.groups.local)
        arguments["has_groups"] = groups is not None
        strides["parameters"] *= repeats // sharing
        strides["groups"] = 0 if groups is None else groups.dtype.itemsize
    return arguments, strides


def segment_rows(rows: int, max_segments: int = _MAX_SEGMENTS) -> int:
    multiple = max(math.ceil(rows / (_SEGMENT_ROWS * max_segments)), 1 + (rows >= _MANY_ROWS))
    return _SEGMENT_ROWS * multiple


class TiledStore:
    def __init__(self, device: Device, job: Job, batch: Batch) -> None:
        self._device, self._engine = device, engines.engine_for(device, job, batch)
        self._count, self._tail = job.plan.count, job.plan.output_shape
        rows = batch.task_rows
        fills_gpu = job.plan.count * rows >= _TASKS_TO_FILL_A_GPU * _SEGMENT_ROWS
        span = segment_rows(rows) if fills_gpu else PADDING
        limit = max(TUNING.max_tasks // math.ceil(rows / span), 1)
        storing = _INSTRUCTIONS_PER_STORE * math.prod(self._tail) / device.speed.float32_rate
        self._runs = _runs(device, self._engine, batch, span, limit, storing)

    @staticmethod
    def workspace_bytes(job: Job, batch: Batch, arguments: Arguments) -> int:
        """Count the table that `GpuBackend.readable` makes."""
        return 0 if batch.table else Table.bytes_for(len(batch.columns), batch.rows, batch.format)

    def __call__(self, batch: Batch, arguments: Arguments, out: Array | None = None) -> Array:
        device, dtype = self._device, batch.format.dtype
        if out is None:
            rows = (batch.task_rows,) if batch.groups else batch.shape
            out = allocate(device, (self._count, *rows, *self._tail), dtype)
        assert isinstance(out, View)
        named, strides = common_arguments(
            device, self._engine.arguments(arguments), batch, arguments.parameters, arguments.groups
        )
        stride = out.strides[0] if self._count > 1 else 0
        is_aligned = math.gcd(out.address, stride) % VECTOR_BYTES == 0
        named |= {"out": out, "out_pitch": stride // dtype.itemsize}
        named["plain_rows"] = batch.task_rows if is_aligned else 0
        strides |= {"out": stride, "outputs": 4 * math.prod(self._tail)}
        pacer = Pacer(device, arguments.progress)
        for run in self._runs:
            run.queue(pacer, named, strides)
        pacer.finish()
        return out


class _ReduceGeometry(NamedTuple):
    span: int
    segments: int
    targets: int  # that one pass takes
    formulas: int  # that one run may have
    part_count: int  # of the segments' totals in a run

    @staticmethod
    def of(job: Job, batch: Batch) -> "_ReduceGeometry":
        assert isinstance(job.sink, Reduce) and batch.targets
        span, totals = batch.span(segment_rows(batch.task_rows)), job.sink.reduction.count
        segments, targets = (
            math.ceil(batch.task_rows / span),
            min(batch.targets.count, MAX_TOTALS // totals),
        )
        tasks = min(job.scratch // (targets * totals * DOUBLE.itemsize), TUNING.max_tasks)
        formulas = min(max(tasks // (segments * job.repeats), 1), job.plan.count)
        return _ReduceGeometry(
            span, segments, targets, formulas, formulas * job.repeats * targets * totals * segments
        )


class TiledReduce:
    """Leaves the totals of several segments in scratch memory, for `MergeKernel` to finish."""

    def __init__(self, device: Device, job: Job, batch: Batch) -> None:
        sink = job.sink
        assert isinstance(sink, Reduce)
        self._device, self._engine = device, engines.engine_for(device, job, batch)
        self._shape, self._repeats = job.result_shape(batch), job.repeats
        self._geometry = span, segments, targets, formulas, _ = _ReduceGeometry.of(job, batch)
        self._merge = load(device, MergeKernel(sink.reduction, sink.loss)) if segments > 1 else None
        summing = targets * reduction_instructions(sink.reduction)
        seconds = summing * pacing.instruction_seconds(device, FLOAT64)
        self._runs = _runs(device, self._engine, batch, span, formulas, seconds, job.repeats)

    @staticmethod
    def workspace_bytes(job: Job, batch: Batch, arguments: Arguments) -> int:
        shape = job.result_shape(batch)
        doubles = (
            math.prod(shape) + _ReduceGeometry.of(job, batch).part_count + shape[1] * NUM_STATISTICS
        )
        scaling = 0 if arguments.scaling is None else arguments.scaling.nbytes
        return doubles * DOUBLE.itemsize + scaling + job.tasks * _FLAG.itemsize

    def __call__(self, batch: Batch, arguments: Arguments, out: Array | None = None) -> Array:
        packed = batch.targets and batch.targets.packed
        assert packed
        device, (count, targets, totals), merge = self._device, self._shape, self._merge
        named, strides = common_arguments(
            device,
            self._engine.arguments(arguments),
            batch,
            arguments.parameters,
            arguments.groups,
            count,
            self._repeats,
        )
        (_, segments, step, _, part_count), repeats = self._geometry, self._repeats
        pitch = targets * totals * DOUBLE.itemsize * repeats  # of `out`, between formulas
        out = allocate(device, self._shape, DOUBLE) if out is None else out
        values, named["weights"], named["plain_rows"] = packed
        assert isinstance(out, View) and isinstance(values, View)
        named["out_pitch"], named["setting"] = segments, arguments.setting
        named["target_pitch"], named["all_targets"] = values.strides[0], targets
        scaling, statistics = _on(device, arguments.scaling), _on(device, arguments.statistics)
        if merge:
            parts = allocate(device, (part_count + (count + 1) // 2,), DOUBLE)  # and the flags
            named["failed"] = clear(device, parts.part(part_count, _FLAG, count))
            named["out"], strides["failed"] = parts, _FLAG.itemsize * repeats
        else:
            named["failed"], strides["out"] = 0, pitch

        pacer = Pacer(device, arguments.progress)
        for first in range(0, targets, step):
            result = out.address + first * totals * DOUBLE.itemsize
            named["target_count"] = width = min(step, targets - first)
            named["targets"] = values.address + first * values.strides[0]
            if scaling:
                named["scaling"] = scaling.address + first * scaling.strides[1]
                strides["scaling"] = scaling.strides[0] * repeats
            own = statistics.address + first * statistics.strides[0] if statistics else 0
            named["statistics"] = own
            if not merge:
                named["out"] = result
            for run in self._runs:
                run.queue(pacer, named, strides)
                if merge:
                    merging = {
                        "segments": segments,
                        "parts": parts.address,
                        "out": result + run.first * pitch,
                        "width": width * totals,
                        "pitch": targets * totals,
                        "statistics": own,
                    }
                    merge.launch((run.stop - run.first) * repeats * width * totals, merging)
            pacer.mute()  # as further targets are no further rows
        return out


def _on(device: Device, array: Array | None) -> View | None:
    return array if array is None or isinstance(array, View) else to_device(device, array)


def _runs(
    device: Device,
    engine: KernelSet,
    batch: Batch,
    span: int,
    max_formulas: int,
    sink_seconds: float,
    repeats: int = 1,
) -> list[Run]:
    """Plan the launches. `sink_seconds` is what a row takes besides being evaluated."""
    rows = batch.rows if repeats > 1 else batch.task_rows  # of one formula
    timed = _timed_stages(device, engine, batch.format, rows, max_formulas, sink_seconds)
    return [Run.of(device, stage, batch, span, seconds, repeats) for stage, seconds in timed]


def _timed_stages(
    device: Device,
    engine: KernelSet,
    fmt: Format,
    rows: int,
    max_formulas: int,
    sink_seconds: float,
) -> Iterator[tuple[Stage, float]]:
    """Cut the stages by their formulas until each fits in a launch; yield each with its seconds."""
    word_seconds, count = pacing.word_seconds(device, fmt, engine.code), engine.stages[-1].stop
    # Most jobs are seen to be short without a look at each formula.
    bound = rows * (engine.code.words.shape[0] * word_seconds + count * sink_seconds)
    is_short = bound <= TUNING.launch_seconds
    seconds = None if is_short else rows * (engine.word_counts * word_seconds + sink_seconds)
    for stage in engine.stages:
        for first in range(stage.first, stage.stop, max_formulas):
            stop = min(first + max_formulas, stage.stop)
            if seconds is None:
                yield stage._replace(first=first, stop=stop), bound * (stop - first) / count
                continue
            for start, end, time in pacing.split(seconds[first:stop]):
                yield stage._replace(first=first + start, stop=first + end), time
