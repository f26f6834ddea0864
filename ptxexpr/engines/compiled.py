"""The GPU engine that gives formulas kernels of their own.

One formula gets a kernel that reads its columns where they lie. Many are packed into batches.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from ptxexpr.cuda.device import Device
from ptxexpr.cuda.kernel import load
from ptxexpr.engines.job import Job, Plan
from ptxexpr.engines.tiled import MOST_IN_A_BATCH, Piece
from ptxexpr.ir import VARIABLE, Program
from ptxexpr.jit.threads import spread
from ptxexpr.ops.machine import FORMATS
from ptxexpr.passes.resolve import Resolver, Role
from ptxexpr.ptx.batch import BatchKernel
from ptxexpr.ptx.formula import FormulaKernel, most_lanes
from ptxexpr.ptx.layout import Layout
from ptxexpr.ptx.tiles import Variant
from ptxexpr.strided import View, collapse

# Of a batch. Larger ones take longer to compile for each formula, and smaller ones to launch.
_MOST_INSTRUCTIONS = 12_000
# The grid is this many times what the GPU runs at once, so that blocks that finish early are
# replaced and no multiprocessor idles at the end.
_WAVES = 128


def pieces(device: Device, job: Job, variant: Variant) -> list[Piece]:
    plan = job.plan

    def link(batch: tuple[int, int]) -> Piece:
        program = plan.program.between(*batch)
        with device:
            kernel = load(device, BatchKernel(program, job.places, variant))
        return Piece(kernel, batch[0], len(program))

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
        layout = Layout.of(views, strides, most_lanes(program, job.format))
        generator = FormulaKernel(program, job.format, layout, job.fast)
        self._kernel = kernel = load(device, generator)
        self._blocks = kernel.blocks_for(-(-rows // layout.lanes), _WAVES * kernel.resident_blocks)
        self._geometry = generator.geometry(lengths, strides)
        self.loaded = [access.first for access in layout.accesses[:-1]]  # the columns pointed to
        self._format = job.format

    def start(self, pointers: Sequence[int], out: int, parameters: Sequence[float]) -> None:
        scalars = parameters and map(self._format.clamp, parameters)
        self._kernel.launch(self._blocks, (*self._geometry, *pointers, out, *scalars))
