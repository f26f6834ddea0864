"""Takes the rows a chunk at a time, so that a call fits in its memory.

Chunks that cross the bus go in two lanes, each a thread with a stream of its own, so that one
chunk's upload overlaps another's kernel and download. A third lane was no faster.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeAlias, TypeVar

from ptxexpr.cuda.device import Device, entered
from ptxexpr.errors import OutOfMemoryError
from ptxexpr.jit.threads import pipeline
from ptxexpr.ptx.tile_loop import PADDING
from ptxexpr.runtime.job import SCRATCH_BYTES
from ptxexpr.util import interrupts
from ptxexpr.util.chunks import Chunk, Chunks
from ptxexpr.util.strided import Shape

R = TypeVar("R")
# The bytes that a chunk of this shape takes, given its `Job.scratch`.
Need: TypeAlias = Callable[[Shape, int], int]

# What a chunk takes where memory is no limit: one that crosses the bus, and one that does not.
CROSSING_BYTES, STAYING_BYTES = 64 * 2**20, 256 * 2**20
_LANES = 2
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


class Schedule(NamedTuple):
    boxes: Chunks
    lanes: int
    scratch: int

    def run(
        self,
        device: Device | None,
        work: Callable[[Chunk], R],
        collect: Callable[[R], object] = lambda _: None,
    ) -> None:
        """`work` runs inside `with device:`, and `collect` gets its results in order."""

        def in_lane(box: Chunk) -> R:
            assert device
            with device.aside():
                return work(box)

        with interrupts.deferred() if len(self.boxes) > 1 else contextlib.nullcontext():
            with entered(device):
                # The first goes alone: it links the kernels and uploads the code for them all.
                for box in islice(self.boxes, None if self.lanes == 1 else 1):
                    collect(work(box))
                    if device:
                        device.synchronize()
                    interrupts.check()
            if self.lanes > 1:
                pipeline(in_lane, islice(self.boxes, 1, None), collect, self.lanes)


def schedule(
    device: Device | None,
    shape: Shape,
    need: Need,
    budget: int | None,
    *,
    crosses: bool,
    shared: int = 0,
    fewest_rows: int = 1,
) -> Schedule:
    """`shared` bytes serve all the chunks. Those of a 1-D shape are multiples of `PADDING` rows,
    unless `fewest_rows` allows less and the memory demands it."""
    need, crosses = functools.cache(need), crosses and device is not None
    size, usual = need(shape, SCRATCH_BYTES), CROSSING_BYTES if crosses else STAYING_BYTES
    if size <= usual and fits(device, budget, shared + size):
        return Schedule(Chunks(shape, math.prod(shape)), 1, SCRATCH_BYTES)

    def cost(boxes: Chunks, scratch: int) -> int:
        return max(need(boxes[0].shape, scratch), need(boxes[-1].shape, scratch))

    def largest(most: int, scratch: int, rows: int, fewest: int) -> Chunks:
        while (size := cost(boxes := Chunks(shape, rows), scratch)) > most and rows > fewest:
            rows = min(rows * max(most, 0) // size, rows * 7 // 8)
            rows = max(rows - rows % PADDING if rows > PADDING else rows, fewest)
        return boxes

    boxes = largest(usual + cost(Chunks(shape, PADDING), 0), 0, math.prod(shape), PADDING)
    lanes = _lanes(boxes, crosses)
    wanted = shared + lanes * cost(boxes, SCRATCH_BYTES)
    if (memory := _room(device, budget, wanted)) == wanted:
        return Schedule(boxes, lanes, SCRATCH_BYTES)

    rows = boxes[0].size
    for lanes, fewest in [(_LANES, PADDING)] * crosses + [(1, fewest_rows)]:
        share = (memory - shared) // lanes
        scratch = min(max(share // 4, 0), SCRATCH_BYTES)
        if cost(boxes := largest(share, scratch, rows, fewest), scratch) <= share:
            return Schedule(boxes, min(lanes, _lanes(boxes, crosses)), scratch)
    where = "in host memory" if device is None else f"on cuda:{device.ordinal}"
    limit = "memory_budget leaves" if memory == budget else "there is room for"
    raise OutOfMemoryError(
        f"the smallest chunk takes {shared + cost(boxes, 0):,} bytes {where}, but {limit} "
        f"{memory:,}; allow more, or pass fewer formulas at a time"
    )


def fits(device: Device | None, budget: int | None, size: int) -> bool:
    return _room(device, budget, size) == size


def _room(device: Device | None, budget: int | None, wanted: int) -> int:
    """How many of these bytes a call may take."""
    wanted = wanted if budget is None else min(wanted, budget)
    if device is None:
        return min(wanted, _host_memory() // 2, _available() if wanted > STAYING_BYTES else wanted)
    with device:
        return device.allocator.room(wanted)


def _lanes(boxes: Chunks, crosses: bool) -> int:
    return max(min(len(boxes) - 1, _LANES), 1) if crosses else 1


def _available() -> int:
    """On the host, with a margin."""
    with contextlib.suppress(OSError, ValueError):
        [kilobytes] = re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())
        return int(kilobytes) * 1024 * 3 // 4
    return _host_memory()


@functools.cache
def _host_memory() -> int:
    limits = [2**62]
    with contextlib.suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(OSError, ValueError):
        limits.append(int(_CONTAINER_LIMIT.read_text()))
    return min(limits)
