"""Launches the kernels that `ptx.tiles` frames. Both GPU engines come here with theirs."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ptxexpr.backends.gpu import pacing
from ptxexpr.backends.gpu.pacing import Pacer
from ptxexpr.cuda.copies import download, to_device
from ptxexpr.cuda.device import Device
from ptxexpr.cuda.kernel import Kernel, load
from ptxexpr.cuda.memory import allocate, zeros
from ptxexpr.ir.bytecode import Bytecode
from ptxexpr.ops.machine import FLOAT64
from ptxexpr.ptx.access_layout import VECTOR_BYTES
from ptxexpr.ptx.builder import WARP
from ptxexpr.ptx.cost import reduction_instructions
from ptxexpr.ptx.tile_loop import MAX_TOTALS, PADDING, MergeKernel, Variant
from ptxexpr.runtime.job import Job, PackedTargets, Request
from ptxexpr.util.progress import SILENT
from ptxexpr.util.strided import View, address_of

# A segment's columns and targets stay in L1. Its length depends on the rows alone, so that a
# formula's totals do not depend on the GPU or on the other formulas.
_SPAN, _MOST_SEGMENTS = 1024, 8192
_MANY_ROWS = 64 * _SPAN  # from which segments are twice as long, to start half as many tasks
# Of one launch. This bounds the memory for the segments' totals, at 32 MB for each total.
MAX_TASKS = 2**22
MOST_IN_A_BATCH = 32  # of the formulas of a kernel that cannot be launched for just some of them
_TASKS_TO_FILL_A_GPU = 8192
_INSTRUCTIONS_PER_STORE = 40  # that take as long as storing one element of a result
_DOUBLE, _FLAG = np.dtype(np.float64), np.dtype(np.uint32)


class Piece(NamedTuple):
    """A kernel and the formulas that it runs."""

    kernel: Kernel
    first: int
    formulas: int
    code: Bytecode  # of all the job's formulas, from which their time is estimated
    most_blocks: int = MAX_TASKS
    # Given a run's first formula, the kernel's last arguments. Without them it has one run.
    arguments: Callable[[int], Sequence[int]] | None = None
    queue: View | None = None  # which deals the tasks out, if they are more than `most_blocks`


GpuEngine: TypeAlias = Callable[[Device, Job, Variant], Sequence[Piece]]


def predict(device: Device, job: Job, engine: GpuEngine, out: View) -> None:
    """Fills a dense line of `out` for each formula, from the job's table. It does not wait."""
    assert job.table
    rows, step = job.table.rows, out.strides[0] if job.plan.count > 1 else 0
    pieces, parameters = (
        engine(device, job, Variant(job.format, job.fast)),
        _parameters(device, job),
    )
    aligned = math.gcd(out.address, step) % VECTOR_BYTES == 0
    span = PADDING if job.plan.count * rows < _TASKS_TO_FILL_A_GPU * _SPAN else span_of(rows)
    stores = _INSTRUCTIONS_PER_STORE * math.prod(job.tail) / device.speed.float32_rate
    launcher, most = Launcher(device, job, span, parameters), MAX_TASKS // math.ceil(rows / span)
    for run, seconds in _timed(device, job, _runs(pieces, max(most, 1)), stores):
        arguments = out.address + run.first * step, step // out.dtype.itemsize, rows * aligned
        launcher.launch(run, seconds, arguments)
    launcher.finish()


def total(
    device: Device, job: Job, engine: GpuEngine, request: Request, placed: PackedTargets
) -> NDArray[np.float64]:
    """(formulas, targets, totals), over the job's table."""
    reduction, _, scaling, count = request
    variant = Variant(job.format, job.fast, reduction, scaling is not None, count > 1)
    pieces, step = engine(device, job, variant), _at_a_time(request)
    if count == step:
        return _total(device, job, pieces, request, placed, None if count == 1 else 0)
    groups = []
    for first in range(0, count, step):
        lines = None if scaling is None else scaling[:, first : first + step]
        some = request._replace(scaling=lines, targets=min(step, count - first))
        quiet = job._replace(progress=SILENT) if first else job
        groups.append(_total(device, quiet, pieces, some, placed, first))
    return np.concatenate(groups, axis=1)


def _total(
    device: Device,
    job: Job,
    pieces: Sequence[Piece],
    request: Request,
    placed: PackedTargets,
    first: int | None,  # of the targets, if the kernel is one for several
) -> NDArray[np.float64]:
    assert job.table
    reduction, setting, scaling, targets = request
    parameters, span = _parameters(device, job), span_of(job.table.rows)
    pitch = placed.values.strides[0]
    y = address_of(placed.values) + (first or 0) * pitch
    lines = None if scaling is None else to_device(device, scaling)
    segments = math.ceil(job.table.rows / span)
    totals = np.empty((job.plan.count, targets, reduction.count))
    out = allocate(device, totals.shape, _DOUBLE)
    size = _partial_bytes(job, request)
    parts, failed = None, out  # as any pointer will do for one segment
    if size:
        parts = allocate(device, (size // _DOUBLE.itemsize,), _DOUBLE)
        failed = zeros(device, (job.plan.count,), _FLAG)
    sums = targets * reduction_instructions(reduction) * pacing.instruction_seconds(device, FLOAT64)
    launcher, most = Launcher(device, job, span, parameters), _most_formulas(job, request, segments)
    for run, seconds in _timed(device, job, _runs(pieces, most), sums):
        address, count = out.address + run.first * out.strides[0], run.formulas * totals[0].size
        arguments: list[float] = [parts.address if parts else address, segments, placed.plain_rows]
        arguments += y, address_of(placed.weights), setting
        arguments.append(failed.address + run.first * _FLAG.itemsize)
        arguments += [lines.address + run.first * lines.strides[0]] if lines else []
        arguments += () if first is None else (targets, pitch)
        launcher.launch(run, seconds, arguments)
        if parts:
            load(device, MergeKernel(reduction)).launch(count, (segments, parts.address, address))
    launcher.finish()
    download(device, out.address, totals)
    return totals


def bytes_for(job: Job, request: Request | None) -> int:
    """The device memory that `total` takes, or without a request `predict`."""
    if request is None:
        return job.parameters.nbytes
    size = job.parameters.nbytes + (0 if request.scaling is None else request.scaling.nbytes)
    totals = job.plan.count * (_formula_bytes(request) + _FLAG.itemsize)
    return size + totals + _partial_bytes(job, request)


def span_of(rows: int, most_segments: int = _MOST_SEGMENTS) -> int:
    return _SPAN * max(math.ceil(rows / (_SPAN * most_segments)), 1 + (rows >= _MANY_ROWS))


def _at_a_time(request: Request) -> int:
    """How many of the targets one pass takes."""
    return min(request.targets, MAX_TOTALS // request.reduction.count)


def _formula_bytes(request: Request) -> int:
    """Of its totals in one pass."""
    return _at_a_time(request) * request.reduction.count * _DOUBLE.itemsize


def _most_formulas(job: Job, request: Request, segments: int) -> int:
    """Of a launch."""
    tasks = min(job.scratch // _formula_bytes(request), MAX_TASKS)
    return max(tasks // segments, 1)


def _partial_bytes(job: Job, request: Request) -> int:
    rows = math.prod(job.shape)
    if (segments := math.ceil(rows / span_of(rows))) == 1:
        return 0
    formulas = min(max(_most_formulas(job, request, segments), MOST_IN_A_BATCH), job.plan.count)
    return formulas * segments * _formula_bytes(request)


def _parameters(device: Device, job: Job) -> View | None:
    return to_device(device, job.parameters) if job.parameters.size else None


def _timed(
    device: Device, job: Job, runs: Iterable[Piece], extra: float
) -> Iterator[tuple[Piece, float]]:
    """Cut runs by their formulas until each fits in a launch, and yield each with its seconds.

    `extra` is the seconds that a formula takes for a row besides being evaluated.
    """
    rows = math.prod(job.shape)
    for run in runs:
        word = pacing.word_seconds(device, job.format, run.code)
        # Most jobs are seen to be short without a look at each formula.
        bound = rows * (run.code.words.shape[0] * word + job.plan.count * extra)
        if bound <= pacing.LAUNCH_SECONDS:
            yield run, bound * run.formulas / job.plan.count
            continue
        stop = run.first + run.formulas
        seconds = rows * (
            pacing.word_counts(device, job, run.code)[run.first : stop] * word + extra
        )
        if run.arguments is None:
            yield run, float(seconds.sum())
            continue
        for start, end, time in pacing.split(seconds):
            yield run._replace(first=run.first + start, formulas=end - start), time


def _runs(pieces: Sequence[Piece], most: int) -> Iterator[Piece]:
    for piece in pieces:
        if piece.formulas <= most or piece.arguments is None:
            yield piece
            continue
        for first in range(piece.first, piece.first + piece.formulas, most):
            yield piece._replace(
                first=first, formulas=min(most, piece.first + piece.formulas - first)
            )


class Launcher(Pacer):
    """Launches runs of a job's formulas over segments of `span` rows."""

    def __init__(self, device: Device, job: Job, span: int, parameters: View | None) -> None:
        super().__init__(device, job.progress)
        self._job, self._span, self._parameters = job, span, parameters

    def launch(self, run: Piece, seconds: float, arguments: Sequence[float]) -> None:
        """Queue a run over all the rows; a range of its segments at a time, if it takes long."""
        job, parameters = self._job, self._parameters
        assert job.table
        (array, rows), (lines, width) = job.table, job.parameters.shape
        pitch = width if lines > 1 else 0
        own = parameters.address + run.first * pitch * _DOUBLE.itemsize if parameters else 0
        rest = (
            run.queue.address if run.queue else 0,
            rows,
            self._span,
            address_of(array),
            array.shape[1] // PADDING,
            own,
            pitch,
            *arguments,
            *(run.arguments(run.first) if run.arguments else ()),
        )
        # From here on, a segment is the rows of all of a block's warps.
        length = self._span * run.kernel.block_threads // WARP
        step = segments = math.ceil(rows / length)
        if seconds > pacing.LAUNCH_SECONDS:
            least = self._least_segments(run)
            step = max(int(segments * pacing.LAUNCH_SECONDS / seconds) // least, 1) * least
        for first in range(0, segments, step):
            tasks = run.formulas * min(step, segments - first)
            covered = min(step * length, rows - first * length)
            self.admit(seconds * covered / rows, run.formulas * covered)
            run.kernel.launch(min(tasks, run.most_blocks), (run.formulas, tasks, first, *rest))

    def _least_segments(self, run: Piece) -> int:
        """Return how many segments it takes for a run to keep every multiprocessor busy."""
        device, warps = self._device, run.kernel.block_threads // WARP
        blocks = pacing.least_warps(device, self._job.format) // warps
        return math.ceil(max(blocks, device.speed.multiprocessors) / run.formulas)
