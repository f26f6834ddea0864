"""Launches the kernels that `ptx.tiles` frames. Both GPU engines come here with theirs."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ptxexpr.cuda.device import Device
from ptxexpr.cuda.kernel import Kernel, load
from ptxexpr.cuda.memory import allocate, download, to_device
from ptxexpr.engines import packing
from ptxexpr.engines.job import Job, Request
from ptxexpr.ptx.builder import WARP
from ptxexpr.ptx.layout import VECTOR_BYTES
from ptxexpr.ptx.tiles import PADDING, MergeKernel, Variant
from ptxexpr.strided import View, address_of

# A segment's columns and targets stay in L1. Its length depends on the rows alone, so that a
# formula's totals do not depend on the GPU or on the other formulas.
_SPAN, _MOST_SEGMENTS = 1024, 8192
# Of one launch. This bounds the memory for the segments' totals, at 32 MB for each total.
_MOST_TASKS = 2**22
_TASKS_TO_FILL_A_GPU = 8192
_DOUBLE = np.dtype(np.float64)


class Piece(NamedTuple):
    """A kernel and the formulas that it runs."""

    kernel: Kernel
    first: int
    formulas: int
    most_blocks: int = _MOST_TASKS
    # Given a run's first formula, the kernel's last arguments. Without them it has one run.
    arguments: Callable[[int], Sequence[int]] | None = None


GpuEngine: TypeAlias = Callable[[Device, Job, Variant], Sequence[Piece]]


def predict(device: Device, job: Job, engine: GpuEngine, out: View) -> None:
    """Fills a dense `out`."""
    rows, size = math.prod(job.shape), job.format.dtype.itemsize
    pieces, parameters = (
        engine(device, job, Variant(job.format, job.fast)),
        _parameters(device, job),
    )
    aligned = out.address % VECTOR_BYTES == 0 and (
        job.plan.count == 1 or rows * size % VECTOR_BYTES == 0
    )
    for row, table in packing.in_chunks(device, job):
        few = job.plan.count * table.rows < _TASKS_TO_FILL_A_GPU * _SPAN
        span = PADDING if few else _span(table.rows)
        for run in _runs(pieces, math.ceil(table.rows / span)):
            address = out.address + (run.first * rows + row) * size
            arguments = address, rows, table.rows if aligned else 0
            _launch(job._replace(table=table), run, span, parameters, arguments)
    device.synchronize()


def total(device: Device, job: Job, engine: GpuEngine, request: Request) -> NDArray[np.float64]:
    """(formulas, totals), over the job's table."""
    assert job.table
    reduction, (targets, weights, plain_rows), setting, scaling, level = request
    pieces = engine(device, job, Variant(job.format, job.fast, reduction, scaling is not None))
    parameters, span = _parameters(device, job), _span(job.table.rows)
    lines = None if scaling is None else to_device(device, scaling)
    segments = math.ceil(job.table.rows / span)
    totals = np.empty((job.plan.count, reduction.count))
    out = allocate(device, totals.shape, _DOUBLE)
    for run in _runs(pieces, segments):
        address, count = out.address + run.first * out.strides[0], run.formulas * reduction.count
        parts = allocate(device, (count, segments), _DOUBLE) if segments > 1 else None
        arguments = [parts.address if parts else address, segments, plain_rows]
        arguments += address_of(targets), address_of(weights)
        last = (lines.address + run.first * lines.strides[0], level) if lines else ()
        _launch(job, run, span, parameters, [*arguments, setting, *last])
        if parts:
            load(device, MergeKernel(reduction)).launch(count, (segments, parts.address, address))
    download(device, totals, out.address)
    return totals


def _span(rows: int) -> int:
    return _SPAN * math.ceil(rows / (_SPAN * _MOST_SEGMENTS))


def _parameters(device: Device, job: Job) -> View | None:
    return to_device(device, job.parameters) if job.parameters.size else None


def _runs(pieces: Sequence[Piece], segments: int) -> Iterator[Piece]:
    most = max(_MOST_TASKS // segments, 1)
    for piece in pieces:
        if piece.formulas <= most or piece.arguments is None:
            yield piece
            continue
        for first in range(piece.first, piece.first + piece.formulas, most):
            yield piece._replace(
                first=first, formulas=min(most, piece.first + piece.formulas - first)
            )


def _launch(
    job: Job, run: Piece, span: int, parameters: View | None, arguments: Sequence[float]
) -> None:
    assert job.table
    (array, rows), (lines, width) = job.table, job.parameters.shape
    tasks = run.formulas * math.ceil(rows / (span * run.kernel.block_threads // WARP))
    pitch = width if lines > 1 else 0
    own = parameters.address + run.first * pitch * _DOUBLE.itemsize if parameters else 0
    first = (
        run.formulas,
        tasks,
        rows,
        span,
        address_of(array),
        array.shape[1] // PADDING,
        own,
        pitch,
    )
    last = run.arguments(run.first) if run.arguments else ()
    run.kernel.launch(min(tasks, run.most_blocks), (*first, *arguments, *last))
