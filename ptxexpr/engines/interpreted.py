"""The GPU engine that runs any formula through one kernel."""

import math
from collections.abc import Sequence

import numpy as np

from ptxexpr.cuda.device import Device
from ptxexpr.cuda.kernel import load
from ptxexpr.cuda.memory import allocate, to_device
from ptxexpr.engines.job import Job
from ptxexpr.ptx.interpreter import InterpreterKernel, describe_columns
from ptxexpr.strided import View, collapse

# A formula with many values alive at once gets fewer threads.
_SLOT_BYTES = 256 * 2**20


def run(device: Device, job: Job, columns: Sequence[View], out: View) -> None:
    """Fills a dense `out`."""
    code, dtype, rows = job.plan.bytecode, job.format.dtype, math.prod(job.shape)
    lengths, strides = collapse(job.shape, columns)
    kernel = load(device, InterpreterKernel(job.format))
    affordable = _SLOT_BYTES // (code.slots * kernel.block_threads * dtype.itemsize)
    blocks = kernel.blocks_for(rows, most=min(kernel.resident_blocks, affordable))
    buffers = [
        out,
        allocate(device, (code.slots, blocks * kernel.block_threads), dtype),
        to_device(device, code.instructions),
        to_device(device, code.scalars(job.parameters, dtype)),
        to_device(device, np.array(lengths[::-1], np.int64)),
        to_device(device, describe_columns(columns, strides)),
    ]
    counts = rows, len(lengths), len(code.instructions), code.result
    kernel.run(blocks, [*counts, *(buffer.address for buffer in buffers)])
