"""Measures how much memory calls take, and whether a long run leaks any."""

import gc
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import ptxexpr as px
from benchmarks import checks, workloads
from benchmarks.harness import device_peak, in_new_process, memory_in_use
from benchmarks.peers.arrays import by_numpy
from benchmarks.results import Result, Results
from benchmarks.scenarios.new import queue
from benchmarks.work import Work, dataset
from ptxexpr.cuda import discovery

_QUEUED_ROWS = 64


def budget(work: Work) -> Results:
    """Time calls on a row-major host table of ten times the memory budget."""
    waves, (rows, times) = workloads.SINGLE["waves"], work.size((10**6, 40), (10**4, 2))
    part = workloads.table(rows)[0][:, :7].copy()
    table, expected = np.tile(part, (times, 1)), by_numpy(waves, part)
    limit = table.nbytes // 10
    options: dict[str, Any] = {"device": "cuda", "memory_budget": limit}
    data = px.Dataset(table, np.tile(expected + 1, times), **options)
    for label, call, check in [
        ("evaluate", partial(px.evaluate, waves, table, **options), checks.repeats(expected)),
        (
            "score",
            partial(px.score, [waves, f"{waves} + 3"], data),
            partial(checks.agree, expected=[1, 4], rtol=2e-5),
        ),
    ]:
        with device_peak(work.gpu) as peak:
            call()
        checks.require(peak[0] <= limit, f"{label} took {peak[0]:,} bytes of {limit:,}")
        sizes = {"table_bytes": table.nbytes, "budget_bytes": limit, "peak_bytes": peak[0]}
        yield {"work": label, **sizes, "seconds": work.time(call, check)}


def fit_memory(work: Work) -> Results:
    """Measure a fit's peak device memory, against rows."""
    population = work.population(parameters="constants")
    for rows in work.size([1024, 16_384, 131_072, 1_310_720], [64]):
        data = dataset(rows)
        with device_peak(work.gpu) as peak:
            px.fit(population, data, iterations=1)
        jacobian = 4 * rows * population.constant_counts.sum()
        yield {"rows": rows, "peak_bytes": peak[0], "jacobian_bytes": jacobian}


def queued(work: Work) -> Results:
    """Track the memory of a new process over 100,000 generations that nothing waits for."""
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


def rounds(work: Work) -> Results:
    """Track the memory of a new process over 100,000 formulas that are each used once."""
    yield from in_new_process(partial(_watch, _round, work.size(100_000, 20)))


def _round(number: int) -> None:
    """Use one new formula. One round in 10 scores a new Dataset, and one in 1,000 compiles."""
    x, formula = np.arange(1000.0), f"x + {number}"
    if number % 10 == 5:
        right = px.score(px.Population([formula]), px.Dataset(x, x, device="cuda")) == number**2
    else:
        engine: Any = "auto" if number % 1000 else "compiled"
        right = px.evaluate(formula, x, device="cuda", engine=engine)[-1] == x[-1] + number
    checks.require(right, f"round {number} is wrong")


def _watch(step: Callable[[int], None], last: int) -> list[Result]:
    readings = []
    for number in range(1, last + 1):
        step(number)
        if number in (last // 10, last // 2, last):
            gc.collect()
            readings.append({"after": number, **memory_in_use(discovery.SYSTEM.default_device())})
    return readings
