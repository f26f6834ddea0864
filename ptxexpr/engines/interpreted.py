"""The GPU engine that runs any formulas through one kernel."""

import math
from typing import NamedTuple

import numpy as np

from ptxexpr.cuda.device import Device
from ptxexpr.cuda.kernel import load
from ptxexpr.cuda.memory import allocate, to_device
from ptxexpr.engines.job import Job
from ptxexpr.engines.tiled import Piece
from ptxexpr.passes.bytecode import NEAR_SLOTS, Bytecode
from ptxexpr.ptx.interpreter import SLOT_BYTES, InterpreterKernel, needs_complete
from ptxexpr.ptx.tiles import PADDING, Variant
from ptxexpr.strided import View

# Each warp of the grid has far slots of its own, so formulas that need any get a smaller grid.
_MOST_FAR_BYTES, _MOST_FAR_BLOCKS = 256 * 2**20, 16384


class _Resident(NamedTuple):
    words: View
    starts: View
    complete: bool  # whether it needs the kernel that has every operator
    far_bytes: int


def pieces(device: Device, job: Job, variant: Variant) -> list[Piece]:
    plan = job.plan
    code = plan.keep((device, job.places), lambda: _upload(device, plan.bytecode(job.places)))
    piece = Piece(load(device, InterpreterKernel(variant, code.complete)), 0, plan.count)
    far = code.words  # as any pointer will do where there are no far slots
    if code.far_bytes:
        tasks = plan.count * math.ceil(math.prod(job.shape) / PADDING)
        blocks = max(1, min(_MOST_FAR_BYTES // code.far_bytes, _MOST_FAR_BLOCKS, tasks))
        far = allocate(device, (blocks, code.far_bytes), np.dtype(np.uint8))
        piece = piece._replace(most_blocks=blocks)

    def arguments(first: int) -> tuple[int, ...]:
        starts = code.starts.address + first * code.starts.dtype.itemsize
        return code.words.address, starts, far.address, code.far_bytes

    return [piece._replace(arguments=arguments)]


def _upload(device: Device, code: Bytecode) -> _Resident:
    return _Resident(
        to_device(device, code.words),
        to_device(device, code.starts),
        needs_complete(code.counts.nonzero()[0].tolist()),
        max(code.slots - NEAR_SLOTS, 0) * SLOT_BYTES,
    )
