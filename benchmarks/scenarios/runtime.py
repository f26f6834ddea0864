"""Measures what a call costs besides its kernel: transfers, and Python."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import ptxexpr as px
from benchmarks import checks, workloads
from benchmarks.harness import Call
from benchmarks.machine import thread_count
from benchmarks.peers.arrays import by_numpy, columns_of, fused
from benchmarks.results import Results
from benchmarks.work import Work

_WAVES = workloads.SINGLE["waves"]


def bus(work: Work) -> Results:
    """Time one formula from host arrays to a host array, beside numexpr and cupy.fuse.

    The formula is waves, and the table is row-major with 7 columns. numexpr has all the threads,
    and the time of cupy.fuse includes its transfers.
    """
    for rows in work.size([10**5, 10**6, 10**7], [1000]):
        part = workloads.table(min(rows, 10**6))[0][:, :7].copy()
        table, check = np.tile(part, (rows // len(part), 1)), checks.repeats(by_numpy(_WAVES, part))
        for name, layout, call in _from_the_host(work, table):
            taken = work.time(call, check)
            yield {"contender": name, "layout": layout, "rows": rows, "seconds": taken}


def _from_the_host(work: Work, table: np.ndarray) -> Iterator[tuple[str, str, Call]]:
    columns = columns_of(_WAVES, table)
    for layout, data in ("table", table), ("columns", columns):
        yield "ptxexpr", layout, partial(px.evaluate, _WAVES, data)
        yield 'ptxexpr, `device="cuda"`', layout, partial(px.evaluate, _WAVES, data, device="cuda")
    if numexpr := work.installed("numexpr"):
        numexpr.set_num_threads(thread_count())
        views = dict(zip(columns, table.T, strict=True))
        yield "numexpr", "table", partial(numexpr.evaluate, _WAVES, views)
        yield "numexpr", "columns", partial(numexpr.evaluate, _WAVES, columns)
    if cupy := work.installed("cupy"):
        kernel = fused(_WAVES, cupy)
        yield "cupy.fuse", "table", lambda: kernel(*cupy.asarray(table).T).get()
        yield "cupy.fuse", "columns", lambda: kernel(*map(cupy.asarray, columns.values())).get()


def calls(work: Work) -> Results:
    """Time warm calls on 1,000 resident rows, with their synchronise, beside cupy.fuse."""
    cupy, (x, _) = work.installed("cupy"), workloads.table(1000)
    for formula, text in workloads.SINGLE.items():
        contenders = dict(_small_calls(work, text, cupy.asarray(x)))
        times = work.time_in_turns(contenders, checks.repeats(by_numpy(text, x), cupy))
        for name, taken in times.items():
            yield {"contender": name, "formula": formula, "rows": len(x), "seconds": taken}


def _small_calls(work: Work, text: str, table: Any) -> Iterator[tuple[str, Call]]:
    cupy, columns = work.installed("cupy"), columns_of(text, table)
    f, kernel, arrays = px.compile(text), fused(text, cupy), list(columns.values())
    wait = cupy.cuda.get_current_stream().synchronize
    yield "ptxexpr, the same CuPy columns each call", lambda: f(columns)
    yield "cupy.fuse, likewise", lambda: (kernel(*arrays), wait())[0]
    turns = itertools.cycle([columns, columns_of(text, table)])
    yield "ptxexpr, other CuPy columns each call", lambda: f(next(turns))
    yield "ptxexpr, a CuPy table", lambda: f(table)
    if torch := work.installed("torch"):
        tensors = {name: torch.from_dlpack(column) for name, column in columns.items()}
        yield "ptxexpr, PyTorch columns", lambda: f(tensors)
