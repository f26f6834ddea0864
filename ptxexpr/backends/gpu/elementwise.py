"""Runs one formula's own kernel, or that of fused ones, which reads its columns where they lie."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ptxexpr.backends.gpu import pacing
from ptxexpr.cuda.copies import to_host
from ptxexpr.cuda.device import Device
from ptxexpr.cuda.kernel import load
from ptxexpr.cuda.memory import allocate
from ptxexpr.ir.program import VARIABLE, Program
from ptxexpr.ops.machine import FORMATS
from ptxexpr.passes.bind_names import Resolver, Role
from ptxexpr.ptx.access_layout import VECTOR_BYTES, Layout
from ptxexpr.ptx.elementwise import FormulaKernel, max_lanes
from ptxexpr.runtime.batch import Batch
from ptxexpr.runtime.job import Arguments, Job
from ptxexpr.runtime.plan import Plan
from ptxexpr.runtime.sinks import Store
from ptxexpr.util.chunks import Chunk, Chunks
from ptxexpr.util.progress import SILENT, Progress
from ptxexpr.util.strided import (
    Array,
    Shape,
    View,
    address_of,
    collapse,
    with_leading_axis,
    without_leading_axis,
)
from ptxexpr.util.tuning import TUNING

# The grid is this many times what the GPU runs at once, so that blocks that finish early are
# replaced and no multiprocessor idles at the end.
_WAVES = 128
_ROW_MULTIPLE = 1024  # of a launch for part of the rows, so that the next one's vectors are aligned


class Elementwise(NamedTuple):
    """The executable. Its kernel depends on the arrays' strides, so each call looks that up."""

    device: Device
    job: Job

    def __call__(self, batch: Batch, arguments: Arguments, out: Array | None = None) -> Array:
        if out is None:
            out = allocate(self.device, self.job.result_shape(batch), batch.format.dtype)
        parameters, progress = arguments.parameters, arguments.progress
        if isinstance(parameters, View):  # as the kernel takes them by value
            parameters = to_host(self.device, parameters)
        launch = ElementwiseLaunch(self.device, self.job, batch, out, progress)
        launch(list(map(address_of, batch.columns)), address_of(out), parameters[0].tolist())
        progress.advance(batch.rows)
        return out


class _Part(NamedTuple):
    """The launch for a chunk of the rows."""

    queue: Callable[..., None]
    offsets: list[int]  # of its pointers from those for the first row, in bytes
    seconds: float


class ElementwiseLaunch:
    """The `Launcher` for these columns and this (formulas, *rows) output, or others like them."""

    def __init__(
        self, device: Device, job: Job, batch: Batch, out: Array, progress: Progress = SILENT
    ) -> None:
        plan, fmt, pitch = job.plan.fused or job.ir_plan, batch.format, out.strides[0]
        views = [x for x in (*batch.columns, without_leading_axis(out)) if isinstance(x, View)]
        lengths, strides = collapse(batch.shape, views)
        is_misaligned = job.plan.fused and pitch % VECTOR_BYTES
        layout = Layout.of(views, strides, 1 if is_misaligned else max_lanes(plan.program, fmt))
        generator = FormulaKernel(plan.program, fmt, layout, job.fast)
        kernel, code = load(device, generator), plan.encoding().code
        self._device, self._progress, self._clamp = device, progress, fmt.clamp
        loaded = [access.first for access in layout.accesses[:-1]]
        self._loaded = None if len(loaded) == len(batch.columns) else loaded

        row_seconds = len(code.words) * pacing.word_seconds(device, fmt, code)
        limit = max(int(TUNING.launch_seconds / row_seconds) // _ROW_MULTIPLE, 1) * _ROW_MULTIPLE
        self._parts = []
        for chunk in Chunks(lengths, limit) if batch.rows > limit else [Chunk.at_origin(lengths)]:
            threads = -(-chunk.size // layout.lanes)
            blocks = kernel.blocks_for(threads, _WAVES * kernel.resident_blocks)
            queue = kernel.bind(
                blocks, generator.geometry(chunk.shape, strides, pitch), generator.inputs()
            )
            offsets = [_offset(chunk, strides[access.first]) for access in layout.accesses]
            self._parts.append(_Part(queue, offsets, chunk.size * row_seconds))

    def __call__(self, columns: Sequence[int], out: int, parameters: Sequence[float]) -> None:
        pointers = columns if self._loaded is None else [columns[i] for i in self._loaded]
        scalars = parameters and [*map(self._clamp, parameters)]
        if len(self._parts) == 1:  # as on the path of every repeated small call
            self._parts[0].queue(*pointers, out, *scalars)
            return
        pacer = pacing.Pacer(self._device, self._progress)
        for queue, offsets, seconds in self._parts:
            pacer.admit(seconds)
            queue(*map(operator.add, (*pointers, out), offsets), *scalars)


def copy(device: Device, source: View, target: View) -> None:
    """Queue a copy between arrays of floats, with any strides."""
    batch = Batch.of(FORMATS[source.dtype], source.shape, [source])
    launch = ElementwiseLaunch(device, _identity(), batch, with_leading_axis(target))
    launch([source.address], target.address, ())


@functools.cache
def _identity() -> Job:
    program = Program.of([[(VARIABLE, (), 0)]], ["result"])
    return Job(Plan(program, Resolver(program.variables, [Role.VARIABLE])), Store())


def _offset(chunk: Chunk, strides: Shape) -> int:
    return sum(index * stride for index, stride in zip(chunk.corner, strides, strict=True))
