"""The GPU engine that runs any formulas through one kernel."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from ptxexpr.backends.gpu.tile_launch import Piece
from ptxexpr.cuda.copies import to_device_together
from ptxexpr.cuda.device import Device
from ptxexpr.cuda.kernel import Generator, load
from ptxexpr.cuda.memory import allocate, zeros
from ptxexpr.ir.bytecode import NUM_SHARED_SLOTS, Bytecode
from ptxexpr.losses.reductions import Reduction
from ptxexpr.ptx.interpreter import SLOT_BYTES, InterpreterKernel, needs_complete
from ptxexpr.ptx.tile_loop import PADDING, Variant
from ptxexpr.runtime.job import Job
from ptxexpr.util.strided import View

# Each warp of the grid has far slots of its own, so formulas that need any get a smaller grid.
_MOST_FAR_BLOCKS = 8192
# Beyond so many times the tasks that run at once, blocks stay and take them from a queue.
_WAVES = 16
_COUNTER = np.dtype(np.uint32)


class _Resident(NamedTuple):
    words: View
    spans: View
    complete: bool  # whether it needs the kernel that has every operator
    spill_bytes: int
    source: Bytecode


def pieces(device: Device, job: Job, variant: Variant) -> list[Piece]:
    kernel = partial(InterpreterKernel, variant)
    return [piece(device, job, kernel, job.plan.count, variant.reduction)]


def piece(
    device: Device,
    job: Job,
    kernel: Callable[[bool], Generator],
    count: int,
    reduction: Reduction | None = None,
) -> Piece:
    """`kernel` is told whether it must have every operator. It will run `count` formulas."""
    code = job.plan.keep((_Resident, device, job.places), lambda: _upload(device, job))
    # A rare operator in the loss needs the larger kernel's registers as well.
    rare = reduction is not None and needs_complete(reduction.codes, differentiated=False)
    whole = Piece(load(device, kernel(code.complete or rare)), 0, count, code.source)
    far = code.words  # as any pointer will do where there are no far slots
    tasks, blocks = _most_tasks(job, count), whole.kernel.resident_blocks
    if code.spill_bytes:
        blocks = min(_far_blocks(job, code.spill_bytes, count), blocks)
        far = allocate(device, (blocks, code.spill_bytes), np.dtype(np.uint8))
    if tasks > blocks * (1 if code.spill_bytes else _WAVES):
        whole = whole._replace(most_blocks=blocks, queue=zeros(device, (1,), _COUNTER))

    def arguments(first: int) -> tuple[int, ...]:
        spans = code.spans.address + first * code.spans.strides[0]
        return code.words.address, spans, far.address, code.spill_bytes

    return whole._replace(arguments=arguments)


def code_bytes(device: Device, job: Job) -> int:
    """What is yet to be placed on the device."""
    code = job.encoding(device).code
    return 0 if isinstance(code.words, View) else int(code.words.nbytes + code.spans.nbytes)


def bytes_for(device: Device, job: Job, count: int | None = None) -> int:
    """What a piece takes besides the code; by default one for all of the plan's formulas."""
    size = _far_bytes(job.encoding(device).code)
    return _COUNTER.itemsize + (size and size * _far_blocks(job, size, count or job.plan.count))


def _far_bytes(code: Bytecode) -> int:
    return max(code.slots - NUM_SHARED_SLOTS, 0) * SLOT_BYTES


def _far_blocks(job: Job, size: int, count: int) -> int:
    return max(1, min(job.scratch // size, _MOST_FAR_BLOCKS, _most_tasks(job, count)))


def _most_tasks(job: Job, count: int) -> int:
    return count * math.ceil(math.prod(job.shape) / PADDING)


def _upload(device: Device, job: Job) -> _Resident:
    words, spans, codes, _ = code = job.encoding(device).code
    if not isinstance(words, View):
        words, spans = to_device_together(device, words, spans)
        device.synchronize()  # as other streams will read them
    complete = needs_complete(codes.nonzero()[0].tolist(), differentiated=bool(job.plan.wrt))
    return _Resident(words, spans, complete, _far_bytes(code), code)
