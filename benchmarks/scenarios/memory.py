"""Measures whether a long run leaks memory."""

import gc
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks import workloads
from benchmarks.harness import in_new_process, memory_in_use
from benchmarks.results import Result, Results
from benchmarks.scenarios.new import queue
from benchmarks.work import Work, dataset
from ptxexpr.cuda import discovery

_QUEUED_ROWS = 64


def queued(work: Work) -> Results:
    """Track the memory of a new process over 100,000 generations that nothing waits for.

    Each scores 1,000 new formulas on 64 rows. The device's figure counts every process on the GPU,
    so it is the growth that matters.
    """
    count = work.size(1000, 10)
    trees, last = work.trees[: 2 * count], work.size(100_000, 20)
    yield from in_new_process(partial(_queued, trees, last))


def _queued(trees: list[workloads.Tree], last: int) -> list[Result]:
    """Score the two halves of the trees in turn, on the default stream and then on another."""
    import cupy

    work, data = Work(quick=False), dataset(_QUEUED_ROWS, device="cuda")
    work.trees, half = trees, len(trees) // 2
    arrays = list(map(cupy.asarray, work.narrow_arrays(len(trees))))
    halves = [array[:half] for array in arrays], [array[half:] for array in arrays]
    check = work.reference(_QUEUED_ROWS, half).losses()
    cupy.cuda.Device().synchronize()

    def generation(stream: Any, number: int) -> None:
        losses = queue(halves[(last - number) % 2], data, stream)
        if number == last:
            check(losses.to_numpy())

    streams = {"The default": None, "Another": cupy.cuda.Stream(non_blocking=True)}
    return [
        {"stream": name, **reading}
        for name, stream in streams.items()
        for reading in _watch(partial(generation, stream), last)
    ]


def _watch(step: Callable[[int], None], last: int) -> list[Result]:
    readings = []
    for number in range(1, last + 1):
        step(number)
        if number in (last // 10, last // 2, last):
            gc.collect()
            readings.append({"after": number, **memory_in_use(discovery.SYSTEM.default_device())})
    return readings
