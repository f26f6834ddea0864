"""Transfers, small calls and memory: `python -m benchmarks.runtime [--quick] [--only=bus,...]`.

Times are the median wall clock of whole calls. Results are checked against NumPy first.
"""

import gc
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

import ptxexpr as px
from benchmarks import workloads
from benchmarks.harness import (
    device_peak,
    installed,
    median_seconds,
    memory_in_use,
    run_scenarios,
    seconds,
)
from benchmarks.single import as_python, check, names_in
from ptxexpr.cuda import discovery
from ptxexpr.jit.threads import thread_count

Rows = Iterator[Sequence[object]]
WAVES = workloads.SINGLE["waves"]


def waves(rows: int) -> tuple[Any, dict[str, Any], Any]:
    """A row-major table of 7 columns, those as separate arrays, and the result in float64."""
    part = workloads.table(min(rows, 10**6))[0][:, :7]
    times, expected = rows // len(part), as_python(WAVES, np)(*part.T.astype(float))
    columns = dict(zip(names_in(WAVES), np.tile(part.T.copy(), times), strict=True))
    return np.tile(part.copy(), (times, 1)), columns, np.tile(expected, times)


def bus(quick: bool) -> Rows:
    """`waves` from host arrays to a host array."""
    sizes = [1000] if quick else [100_000, 1_000_000, 10_000_000]
    yield "ms", *(f"{rows:,} rows" for rows in sizes)
    cupy, numexpr = installed("cupy"), installed("numexpr")
    fused = cupy and cupy.fuse(kernel_name="waves")(as_python(WAVES, cupy))

    def contenders(table: Any, columns: Any) -> Iterator[tuple[str, Callable[[], Any]]]:
        yield "ptxexpr, table", partial(px.evaluate, WAVES, table, device="cuda")
        yield "ptxexpr, separate columns", partial(px.evaluate, WAVES, columns, device="cuda")
        if numexpr:
            numexpr.set_num_threads(thread_count())
            views = dict(zip(columns, table.T, strict=True))
            yield "numexpr, table", partial(numexpr.evaluate, WAVES, views)
            yield "numexpr, separate columns", partial(numexpr.evaluate, WAVES, columns)
        if fused:
            yield "cupy.fuse, table", lambda: fused(*cupy.asarray(table).T).get()
            yield (
                "cupy.fuse, separate columns",
                lambda: fused(*map(cupy.asarray, columns.values())).get(),
            )

    cells: dict[str, list[str]] = {}
    for rows in sizes:
        table, columns, expected = waves(rows)
        for name, call in contenders(table, columns):
            check(name, call(), expected, np)
            time = median_seconds(call, 1 if quick else 31 if rows < 10**7 else 3)
            cells.setdefault(name, []).append(f"{1e3 * time:.2f}")
    yield from ([name, *row] for name, row in cells.items())


def calls(quick: bool) -> Rows:
    """Warm calls on 1,000 resident rows, each with its synchronise. The contenders take turns."""
    yield "µs", *workloads.SINGLE
    if (cupy := installed("cupy")) is None:
        return
    torch, table, cells = installed("torch"), cupy.asarray(workloads.table(1000)[0]), {}
    wait = cupy.cuda.get_current_stream().synchronize

    def contenders(text: str, columns: Any) -> Iterator[tuple[str, Callable[[], Any]]]:
        f, fused = px.compile(text), cupy.fuse(kernel_name="f")(as_python(text, cupy))
        arrays = list(columns.values())
        yield "ptxexpr, CuPy columns", lambda: f(columns)
        yield "cupy.fuse, the same", lambda: (fused(*arrays), wait())[0]
        turns = itertools.cycle([columns, {name: c.copy() for name, c in columns.items()}])
        yield "ptxexpr, other CuPy columns each call", lambda: f(next(turns))
        yield "ptxexpr, CuPy table", lambda: f(table)
        if torch:
            tensors = {name: torch.from_dlpack(column) for name, column in columns.items()}
            yield "ptxexpr, PyTorch columns", lambda: f(tensors)

    for text in workloads.SINGLE.values():
        columns = {name: table[:, int(name[1:])].copy() for name in names_in(text)}
        expected = as_python(text, cupy)(*(column.astype(float) for column in columns.values()))
        entries = dict(contenders(text, columns))
        for name, call in entries.items():
            check(name, call(), expected, cupy)
        rounds = [
            [median_seconds(c, 200) for c in entries.values()] for _ in range(1 if quick else 9)
        ]
        for name, time in zip(entries, np.median(rounds, axis=0), strict=True):
            cells.setdefault(name, []).append(f"{1e6 * time:.1f}")
    yield from ([name, *row] for name, row in cells.items())


def budget(quick: bool) -> Rows:
    """A row-major host table of ten times the budget. The peak is the pool's high-water mark."""
    yield "Work", "Table, MB", "Budget, MB", "Peak, MB", "ms", "Table, GB/s"
    part, _, expected = waves(10_000 if quick else 1_000_000)
    times = 2 if quick else 40
    table, y = np.tile(part, (times, 1)), np.tile(expected + 1, times)
    limit = table.nbytes // 10
    data = px.Dataset(table, y, device="cuda", memory_budget=limit)
    for label, call, wanted in [
        (
            "evaluate",
            partial(px.evaluate, WAVES, table, device="cuda", memory_budget=limit),
            expected,
        ),
        ("score", partial(px.score, [WAVES, f"{WAVES} + 3"], data), [1, 4]),
    ]:
        with device_peak(discovery.SYSTEM.device(0)) as peak:
            result = call()
        assert peak[0] <= limit
        assert all(
            np.allclose(each, wanted, 2e-5, 2e-5) for each in result.reshape(-1, len(wanted))
        )
        time = median_seconds(call, 1 if quick else 3)
        sizes = (f"{size / 1e6:,.0f}" for size in (table.nbytes, limit, peak[0]))
        yield label, *sizes, f"{1e3 * time:.0f}", f"{table.nbytes / time / 1e9:.1f}"


def rounds(quick: bool) -> Rows:
    """Each reads a new formula and evaluates it on 1,000 rows. One in 10 makes and scores a
    Dataset instead, and one in 1,000 compiles a kernel."""
    yield "After round", "Host, MB", "Device, MB", "s"
    x, last = np.arange(1000.0), 20 if quick else 100_000
    gpu, elapsed = discovery.SYSTEM.device(0), 0.0

    def one(number: int) -> None:
        formula, engine = f"x + {number}", "auto" if number % 1000 else "compiled"
        if number % 10 == 5:
            assert px.score(px.Population([formula]), px.Dataset(x, x, device="cuda")) == number**2
        else:
            assert px.evaluate(formula, x, device="cuda", engine=engine)[-1] == 999 + number

    for number in range(1, last + 1):
        elapsed += seconds(partial(one, number))
        if number in (last // 10, last // 2, last):
            gc.collect()
            yield f"{number:,}", *memory_in_use(gpu), f"{elapsed:.0f}"


def main() -> None:
    scenarios = bus, calls, budget, rounds
    run_scenarios(scenarios, bool, need_a_gpu=scenarios)


if __name__ == "__main__":
    main()
