"""Measures what compiling costs and saves, in new processes that have no kernel caches.

The costs by which `engine="auto"` chooses rest on these.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

import ptxexpr as px
from benchmarks import checks, workloads
from benchmarks.harness import Call, Check, checked_seconds, in_new_process
from benchmarks.peers.arrays import by_numpy
from benchmarks.results import Result, Results
from benchmarks.work import Work, table
from ptxexpr.errors import LimitError

_ENGINES = "compiled", "interpreted"


def break_even(work: Work) -> Results:
    """Time compiling one formula, and a call on each engine, against rows.

    Compiling is repaid after its own time, divided by what it saves on each call. The formula is
    waves, on a row-major CuPy table.
    """
    yield from _without_caches(_break_even, work)


def sizes(work: Work) -> Results:
    """Time first and later calls of ever larger formulas, on each engine.

    Each is a sum of standard trees, on 100,000 host rows. A first call includes reading it. An
    engine that refuses the formula has no figure.
    """
    yield from _without_caches(_sizes, work)


def _without_caches(measure: Callable[[Work], Results], work: Work) -> list[Result]:
    call = partial(_in_child, measure, work.quick, work.trees)
    return in_new_process(call, CUDA_CACHE_DISABLE="1", PTXEXPR_CACHE_MB="0")


def _in_child(
    measure: Callable[[Work], Results], quick: bool, trees: list[workloads.Tree]
) -> list[Result]:
    """Run `measure` after the one-time costs: loading the engines and the host's passes."""
    work, (x, y) = Work(quick), table(64)
    work.trees = trees
    px.score(work.texts, px.Dataset(x, y, device="cpu"))
    px.evaluate("sin(x0)", x, device="cpu")
    for engine in _ENGINES:
        px.evaluate("sin(x0)", x, device="cuda", engine=engine)
    return list(measure(work))


def _break_even(work: Work) -> Results:
    """Yield a result for each row count. One kernel serves all, so only the first call compiles."""
    cupy, waves = work.installed("cupy"), workloads.SINGLE["waves"]
    compiling = None
    for rows in work.size([2**k for k in range(10, 26, 3)], [64]):
        check = checks.repeats(by_numpy(waves, table(min(rows, checks.DISTINCT_ROWS))[0]), cupy)
        call = partial(px.evaluate, waves, cupy.asarray(table(rows)[0]))
        interpreted = work.time(partial(call, engine="interpreted"), check)
        first = checked_seconds(partial(call, engine="compiled"), check)
        compiled = work.time(partial(call, engine="compiled"), check)
        compiling = first - compiled if compiling is None else compiling
        yield {
            "rows": rows,
            "compile_seconds": compiling,
            "compiled_seconds": compiled,
            "interpreted_seconds": interpreted,
        }


def _sizes(work: Work) -> Results:
    """Time sums of formulas, on repeats of the rows where each is known to be finite."""
    probe, rows = workloads.table(64, seed=1)[0], work.size(100_000, 64)
    x = np.resize(probe, (rows, workloads.COLUMNS))
    for count in work.size([1, 10, 40, 150, 5000], [1, 3]):
        text = " + ".join(work.texts[:count])
        terms = checks.predictions(work.trees[:count], probe.astype(float))
        total, scale = (np.resize(each.sum(0), rows) for each in (terms, abs(terms)))
        check = partial(
            checks.agree, expected=total, rtol=0, atol=1e-3 * scale, share=checks.MIN_SHARE
        )
        result = {"nodes": px.Population([text]).sizes[0]}
        for engine in "cpu", *_ENGINES:
            options = {"device": "cpu"} if engine == "cpu" else {"device": "cuda", "engine": engine}
            try:
                first, later = _first_and_later(
                    work, partial(px.compile, text, **options), x, check
                )
            except LimitError:
                continue
            result |= {f"{engine}_first_seconds": first, f"{engine}_seconds": later}
        yield result


def _first_and_later(work: Work, read: Call, x: np.ndarray, check: Check) -> tuple[float, float]:
    return checked_seconds(lambda: read()(x), check), work.time(partial(read(), x), check)
