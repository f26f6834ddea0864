"""Cuts the rows into chunks that fit in memory, and runs them.

Chunks that cross the bus go on two streams, each fed by a thread, so that one chunk's upload
overlaps another's kernel and download. A third stream was no faster.
"""

import functools
import math
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple, TypeAlias, TypeVar

from ptxexpr.cuda.streams import may_wait
from ptxexpr.errors import OutOfMemoryError
from ptxexpr.jit.thread_pool import pipeline
from ptxexpr.runtime.backend import LocalBackend
from ptxexpr.runtime.batch import PADDING
from ptxexpr.runtime.job import SCRATCH_BYTES
from ptxexpr.util.chunks import Chunk, Chunks
from ptxexpr.util.strided import Shape
from ptxexpr.util.tuning import TUNING

R = TypeVar("R")
# The bytes that a chunk of this shape takes, given its `Job.scratch`.
Need: TypeAlias = Callable[[Shape, int], int]

_STREAMS = 2


class Schedule(NamedTuple):
    chunks: Chunks
    streams: int
    scratch: int

    def run(
        self,
        backend: LocalBackend,
        work: Callable[[Chunk], R],
        collect: Callable[[R], object] = lambda _: None,
    ) -> None:
        """Call `work` on each chunk and wait for it, and `collect` its results in order."""

        def on_own_stream(chunk: Chunk) -> R:
            with backend.own_stream():
                return work(chunk)

        # The first goes alone: it links the kernels and uploads the code for them all.
        for chunk in islice(self.chunks, None if self.streams == 1 else 1):
            collect(work(chunk))
            backend.synchronize()
        if self.streams > 1:
            pipeline(on_own_stream, islice(self.chunks, 1, None), collect, self.streams)


def schedule(
    backend: LocalBackend,
    shape: Shape,
    need: Need,
    budget: int | None,
    *,
    uses_host: bool,
    fixed_bytes: int = 0,
    min_rows: int = 1,
) -> Schedule:
    """Find the largest chunks that fit. `fixed_bytes` serve all of them.

    Chunks of a 1-D shape are multiples of `PADDING` rows, unless `min_rows` allows fewer and the
    memory demands it. `uses_host` is whether any of their arrays are in host memory.
    """
    need, crosses = functools.cache(need), uses_host and backend.ordinal is not None
    overlaps = crosses and may_wait()  # as the call waits for its other streams
    usual = TUNING.transferred_chunk_bytes if crosses else TUNING.local_chunk_bytes
    size = need(shape, SCRATCH_BYTES)
    if size <= usual and fits(backend, budget, fixed_bytes + size):
        return Schedule(Chunks(shape, math.prod(shape)), 1, SCRATCH_BYTES)

    def cost(chunks: Chunks, scratch: int) -> int:
        return max(need(chunks[0].shape, scratch), need(chunks[-1].shape, scratch))

    def largest(limit: int, scratch: int, rows: int, fewest: int) -> Chunks:
        while (size := cost(chunks := Chunks(shape, rows), scratch)) > limit and rows > fewest:
            rows = min(rows * max(limit, 0) // size, rows * 7 // 8)
            rows = max(rows - rows % PADDING if rows > PADDING else rows, fewest)
        return chunks

    def streams_for(chunks: Chunks) -> int:
        return max(min(len(chunks) - 1, _STREAMS), 1) if overlaps else 1

    chunks = largest(usual + cost(Chunks(shape, PADDING), 0), 0, math.prod(shape), PADDING)
    wanted = fixed_bytes + streams_for(chunks) * cost(chunks, SCRATCH_BYTES)
    if (memory := _allowed(backend, budget, wanted)) == wanted:
        return Schedule(chunks, streams_for(chunks), SCRATCH_BYTES)

    rows = chunks[0].size
    for streams, fewest in [(_STREAMS, PADDING)] * overlaps + [(1, min_rows)]:
        share = (memory - fixed_bytes) // streams
        scratch = min(max(share // 4, 0), SCRATCH_BYTES)
        if cost(chunks := largest(share, scratch, rows, fewest), scratch) <= share:
            return Schedule(chunks, min(streams, streams_for(chunks)), scratch)
    where = "in host memory" if backend.ordinal is None else f"on {backend.name}"
    limit = "memory_budget leaves" if memory == budget else "there is room for"
    raise OutOfMemoryError(
        f"the smallest chunk takes {fixed_bytes + cost(chunks, 0):,} bytes {where}, but {limit} "
        f"{memory:,}; allow more, or pass fewer formulas at a time"
    )


def fits(backend: LocalBackend, budget: int | None, size: int) -> bool:
    return _allowed(backend, budget, size) == size


def _allowed(backend: LocalBackend, budget: int | None, wanted: int) -> int:
    if budget is None:
        return backend.available(wanted)
    return backend.available(min(wanted, budget), budgeted=True)
