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
_WAVES = 64


def run(device: Device, job: Job, columns: Sequence[View], out: View) -> None:
    """Fills `out`, which may have any strides."""
    program, views, rows = job.plan.program, [*columns, out], math.prod(job.shape)
    lengths, strides = collapse(job.shape, views)
    layout = Layout.of(views, strides, most_lanes(program, job.format))
    generator = FormulaKernel(program, job.format, layout)
    kernel = load(device, generator)
    blocks = kernel.blocks_for(-(-rows // layout.lanes), most=_WAVES * kernel.resident_blocks)
    kernel.run(blocks, generator.arguments(rows, lengths, views, strides, job.parameters))
