"""The GPU engine that gives a formula a kernel of its own."""

import math
from collections.abc import Sequence

from ptxexpr.cuda.device import Device
from ptxexpr.cuda.kernel import load
from ptxexpr.engines.job import Job
from ptxexpr.ptx.formula import FormulaKernel, most_lanes
from ptxexpr.ptx.layout import Layout
from ptxexpr.strided import View, collapse

# The grid is this many times what the GPU runs at once, so that blocks that finish early are
# replaced and no multiprocessor idles at the end.
_WAVES = 128


def run(device: Device, job: Job, columns: Sequence[View], out: View) -> None:
    """Fills `out`, which may have any strides."""
    views = [*columns, out]
    Launch(device, job, views).run([view.address for view in views], job.parameters)


class Launch:
    """A kernel and its grid, for these views (the columns, then the output) or others like them."""

    def __init__(self, device: Device, job: Job, views: Sequence[View]) -> None:
        program, rows = job.plan.program, math.prod(job.shape)
        lengths, strides = collapse(job.shape, views)
        layout = Layout.of(views, strides, most_lanes(program, job.format))
        generator = FormulaKernel(program, job.format, layout)
        self._kernel = kernel = load(device, generator)
        self._blocks = kernel.blocks_for(-(-rows // layout.lanes), _WAVES * kernel.resident_blocks)
        self._geometry = generator.geometry(lengths, strides)
        self._pointers = [access.first for access in layout.accesses]
        self._format = job.format

    def run(self, addresses: Sequence[int], parameters: Sequence[float]) -> None:
        pointers = [addresses[i] for i in self._pointers]
        scalars = map(self._format.clamp, parameters)
        self._kernel.run(self._blocks, (*self._geometry, *pointers, *scalars))
