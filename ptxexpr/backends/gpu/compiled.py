"""The GPU engine that gives formulas kernels of their own.

One formula gets a kernel that reads its columns where they lie. Many are packed into batches.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ptxexpr.backends.gpu import pacing
from ptxexpr.backends.gpu.tile_launch import MOST_IN_A_BATCH, Piece
from ptxexpr.cuda.device import Device
from ptxexpr.cuda.kernel import load
from ptxexpr.ir.program import VARIABLE, Program
from ptxexpr.jit.threads import spread
from ptxexpr.ops.machine import FORMATS
from ptxexpr.passes.bind_names import Resolver, Role
from ptxexpr.ptx.access_layout import Layout
from ptxexpr.ptx.elementwise import FormulaKernel, max_lanes
from ptxexpr.ptx.straight_line import BatchKernel
from ptxexpr.ptx.tile_loop import Variant
from ptxexpr.runtime.job import Job, Plan
from ptxexpr.util.chunks import Chunk, Chunks
from ptxexpr.util.strided import Shape, View, collapse

# Of a batch. Larger ones take longer to compile for each formula, and smaller ones to launch.
_MOST_INSTRUCTIONS = 12_000
# The grid is this many times what the GPU runs at once, so that blocks that finish early are
# replaced and no multiprocessor idles at the end.
_WAVES = 128
_ROW_MULTIPLE = 1024  # of a launch for part of the rows, so that the next one's vectors are aligned


def pieces(device: Device, job: Job, variant: Variant) -> list[Piece]:
    plan, code = job.plan, job.encoding(None).code

    def link(batch: tuple[int, int]) -> Piece:
        program = plan.program.between(*batch)
        with device:
            kernel = load(device, BatchKernel(program, job.places, variant))
        return Piece(kernel, batch[0], len(program), code)

    return plan.keep((device, job.places, variant), lambda: spread(link, _batches(plan)))


def _batches(plan: Plan) -> list[tuple[int, int]]:
    batches, first, instructions = [], 0, 0
    for formula, cost in enumerate(plan.compile_costs.tolist()):
        instructions += cost
        if formula - first == MOST_IN_A_BATCH or (formula and instructions > _MOST_INSTRUCTIONS):
            batches.append((first, formula))
            first, instructions = formula, cost
    return [*batches, (first, plan.count)]


def run(device: Device, job: Job, columns: Sequence[View], out: View) -> None:
    """Fills `out`, which may have any strides, with one formula's predictions."""
    launch = Launch(device, job, [*columns, out])
    launch.start(
        [columns[i].address for i in launch.loaded], out.address, job.parameters[0].tolist()
    )
    device.synchronize()


def copy(device: Device, source: View, target: View) -> None:
    """Between arrays of floats, with any strides."""
    job = Job(_identity(), FORMATS[source.dtype], source.shape, [source], (0,), np.empty((1, 0)))
    run(device, job, [source], target)


@functools.cache
def _identity() -> Plan:
    names = ["result"]
    return Plan(Program.of([[(VARIABLE, (), 0)]], names), Resolver(names, [Role.VARIABLE]))


class Launch:
    """A kernel and its grid, for these views (the columns, then the output) or others like them."""

    def __init__(self, device: Device, job: Job, views: Sequence[View]) -> None:
        program, rows = job.plan.program, math.prod(job.shape)
        lengths, strides = collapse(job.shape, views)
        layout = Layout.of(views, strides, max_lanes(program, job.format))
        generator = FormulaKernel(program, job.format, layout, job.fast)
        self._kernel = kernel = load(device, generator)
        self.loaded = [access.first for access in layout.accesses[:-1]]  # the columns pointed to
        self._device, self._format = device, job.format

        def part(box: Chunk) -> _Part:
            threads = -(-box.size // layout.lanes)
            return _Part(
                kernel.blocks_for(threads, _WAVES * kernel.resident_blocks),
                generator.geometry(box.shape, strides),
                [_offset(box, strides[access.first]) for access in layout.accesses],
                box.size * seconds,
            )

        code = job.encoding(None).code
        seconds = len(code.words) * pacing.word_seconds(device, job.format, code)
        most = max(int(pacing.LAUNCH_SECONDS / seconds) // _ROW_MULTIPLE, 1) * _ROW_MULTIPLE
        boxes = Chunks(lengths, most) if rows > most else [Chunk.at_origin(lengths)]
        self._parts = [part(box) for box in boxes]

    def start(self, pointers: Sequence[int], out: int, parameters: Sequence[float]) -> None:
        """Queue the kernel over all the rows, without waiting for the last launch."""
        scalars = parameters and [*map(self._format.clamp, parameters)]
        if len(self._parts) == 1:  # as on the path of every repeated small call
            blocks, geometry, _, _ = self._parts[0]
            self._kernel.launch(blocks, (*geometry, *pointers, out, *scalars))
            return
        pacer = pacing.Pacer(self._device)
        for blocks, geometry, offsets, seconds in self._parts:
            pacer.admit(seconds)
            moved = map(operator.add, (*pointers, out), offsets)
            self._kernel.launch(blocks, (*geometry, *moved, *scalars))


class _Part(NamedTuple):
    """Describes the launch for a box of the rows."""

    blocks: int
    geometry: list[int]
    offsets: list[int]  # of its pointers from those for the first row, in bytes
    seconds: float


def _offset(box: Chunk, strides: Shape) -> int:
    return sum(index * stride for index, stride in zip(box.corner, strides, strict=True))
