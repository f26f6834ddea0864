"""Scoring whole populations: `python -m benchmarks.population [--quick] [--only=gpu,host,...]`.

Times are the median wall clock of whole calls, until the losses are on the host. GPops are nodes
times rows, counted on the trees as they are written. Scores of the standard population over all
the rows are checked before they are timed; only the tests check the other paths.
"""

import gc
import os
import statistics
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

import ptxexpr as px
from benchmarks import forms, workloads
from benchmarks.harness import Row, installed, median_seconds, memory_in_use, run_scenarios, seconds
from ptxexpr.cuda import discovery
from ptxexpr.jit.threads import thread_count

_CHECKED, _DISTINCT_ROWS = 50, 131_072


class Work:
    """The standard population, and a tenth or less of everything for a quick run."""

    def __init__(self, quick: bool) -> None:
        self.quick = quick
        self.trees = workloads.population(200 if quick else 10_000)
        self.arrays = forms.prefix_arrays(self.trees)
        self.nodes = int(self.arrays[2].sum())
        self.population = px.Population.from_prefix(*self.arrays)
        self.gpu = discovery.SYSTEM.default_device()
        self._expected: dict[int, list[np.ndarray]] = {}

    @cached_property
    def expressions(self) -> list[Any]:
        return [forms.expression(tree) for tree in self.trees[:2000]]

    def dataset(self, rows: int, dtype: str = "float32", **options: Any) -> px.Dataset:
        """Beyond `_DISTINCT_ROWS` they repeat, so that NumPy can check the losses in a second."""
        x, y = workloads.table(min(rows, _DISTINCT_ROWS), dtype)
        return px.Dataset(np.resize(x, (rows, x.shape[1])), np.resize(y, rows), **options)

    def check(self, losses: np.ndarray, rows: int) -> None:
        """Against NumPy in float64, on the formulas whose values a nudge to X hardly moves."""
        if (rows := min(rows, _DISTINCT_ROWS)) not in self._expected:
            x, y = (array.astype(float) for array in workloads.table(rows))
            with np.errstate(all="ignore"):
                exact, nudged = (
                    np.array([workloads.reference(tree, table) for tree in self.trees[:_CHECKED]])
                    for table in (x, x * (1 + 1e-6 * np.arange(1, 1 + workloads.COLUMNS)))
                )
                expected = np.mean((exact - y) ** 2, axis=1)
                tame = np.mean((exact - nudged) ** 2, axis=1) < 1e-8 * expected
            self._expected[rows] = [expected, tame]
        expected, tame = self._expected[rows]
        assert tame.sum() >= 10
        np.testing.assert_allclose(losses[:_CHECKED][tame], expected[tame], rtol=1e-3)

    def time(self, call: Callable[[], object], repeats: int) -> float:
        return median_seconds(call, 1 if self.quick else repeats)


def timing(label: str, time: float, operations: int, target: str = "") -> Row:
    return label, f"{1e3 * time:.3f}", f"{operations / time:.2e}", target


def gpu(work: Work) -> Iterator[Row]:
    yield "Work", "ms", "GPops/s", "Target"
    cases: list[tuple[int, dict[str, Any], str]] = [
        (128, {}, ""),
        (1024, {}, "0.35 ms"),
        (1024, {"fast_math": True}, ""),
        (1024, {"dtype": "float64"}, ""),
        (131_072, {}, "3e12"),
        (131_072, {"fast_math": True}, "6e12"),
        (131_072, {"dtype": "float64"}, ""),
        (1_310_720, {}, ""),
    ]
    for rows, options, target in cases:
        data = work.dataset(rows)
        call = partial(px.score, work.population, data, engine="interpreted", **options)
        work.check(call(), rows)
        label = ", ".join([f"{rows:,} rows", *(k if v is True else v for k, v in options.items())])
        yield timing(label, work.time(call, 101 if rows < 10**4 else 9), work.nodes * rows, target)

    tenfold = px.Population.concatenate([work.population] * 10)
    for rows in 1024, 131_072, 1_310_720:
        call = partial(px.score, tenfold, work.dataset(rows), engine="interpreted")
        work.check(call()[-len(work.trees) :], rows)
        yield timing(
            f"{rows:,} rows, 10 times the formulas", work.time(call, 3), 10 * work.nodes * rows
        )

    data, operations = work.dataset(1024), work.nodes * 1024
    free = px.Population.from_prefix(*work.arrays, parameters="constants")
    work.check(px.score(free, data, params=free.constants), 1024)
    batch = np.random.default_rng(0).choice(131_072, 1024)
    for label, call in {
        "new params": partial(px.score, free, data, params=free.constants),
        "linear scaling": partial(px.score, work.population, data, linear_scaling=True),
        "as a minibatch": partial(px.score, work.population, work.dataset(131_072), rows=batch),
    }.items():
        yield timing(f"1,024 rows, {label}", work.time(call, 51), operations)

    def anew() -> Any:
        return px.score(px.Population.from_prefix(*work.arrays), data)

    work.check(anew(), 1024)
    yield timing("1,024 rows, new from prefix arrays", work.time(anew, 51), operations, "8 ms")


def host(work: Work) -> Iterator[Row]:
    yield "Work", "µs a formula", "Target"
    texts, expressions = list(map(workloads.text, work.trees)), work.expressions
    for label, build, count, target in [
        ("Population from sympy", partial(px.Population, expressions), len(expressions), "25"),
        ("Population from strings", partial(px.Population, texts), len(texts), "30"),
        (
            "Population.from_prefix",
            partial(px.Population.from_prefix, *work.arrays),
            len(texts),
            "",
        ),
    ]:
        yield label, f"{1e6 * work.time(build, 9) / count:.2f}", target

    import sympy

    table, _ = workloads.table(1000)
    symbols, unseen = (
        sympy.symbols(f"x:{workloads.COLUMNS}"),
        expressions[: 20 if work.quick else 200],
    )
    for label, call, target in [
        (
            "`evaluate` of an unseen sympy formula, 1,000 host rows",
            lambda e: px.evaluate(e, table),
            "1000",
        ),
        ("`lambdify` of the same, not called", lambda e: sympy.lambdify(symbols, e), ""),
    ]:
        times = [seconds(partial(call, expr)) for expr in unseen]
        yield label, f"{1e6 * statistics.median(times):.0f}", target


def cpu(work: Work) -> Iterator[Row]:
    yield f"16,384 rows, {thread_count()} threads", "ms", "GPops/s", "Against pyoperon"
    rows = 16_384
    data, out = work.dataset(rows, device="cpu"), np.empty((len(work.trees), rows), np.float32)
    work.check(px.score(work.population, data), rows)
    times = {
        "score": work.time(partial(px.score, work.population, data), 9),
        "score, new from prefix arrays": work.time(
            lambda: px.score(px.Population.from_prefix(*work.arrays), data), 9
        ),
        "evaluate": work.time(partial(px.evaluate, work.population, data, out=out), 9),
        "score, float64": work.time(partial(px.score, work.population, data, dtype="float64"), 3),
    }
    x, y = workloads.table(rows)
    work.check(np.mean((out[:_CHECKED] - y.astype(float)) ** 2, axis=1), rows)
    peer = None
    if operon := installed("pyoperon"):
        x = np.asfortranarray(x)  # which the peer reads in place
        columns = operon.Dataset(x)
        names = {f"x{variable.Index}": variable.Hash for variable in columns.Variables}
        trees = [operon.InfixParser.Parse(workloads.text(tree), names) for tree in work.trees]
        ours = out[:_CHECKED].copy()
        arguments = trees, columns, operon.Range(0, rows), out.reshape(-1), thread_count()
        peer = work.time(partial(operon.EvaluateTrees, *arguments), 5)
        if np.isclose(out[:_CHECKED], ours, 1e-2, equal_nan=True).mean() < 0.95:
            raise AssertionError("pyoperon computed something else")
        times["pyoperon's EvaluateTrees"] = peer
    for label, time in times.items():
        yield timing(label, time, work.nodes * rows, f"{peer / time:.1f}x" if peer else "")


def evolved(work: Work) -> Iterator[Row]:
    """The populations in $PTXEXPR_CORPUS, on their own rows repeated."""
    yield "Population", "Nodes", "Reading, µs each", "1,024 rows, ms", "131,072 rows, GPops/s"
    for path in sorted(Path(os.environ.get("PTXEXPR_CORPUS", "")).glob("populations/*.npz")):
        stored = np.load(path)
        texts = stored["text"].item().decode().splitlines()
        build = partial(px.Population, texts, dialect=path.stem)
        population, times = build(), []
        for rows in 1024, 131_072:
            x = np.resize(stored["X"], (rows, stored["X"].shape[1])).astype(np.float32)
            times.append(work.time(partial(px.score, population, px.Dataset(x, x[:, 0])), 9))
        nodes = int(population.sizes.sum())
        reading = 1e6 * work.time(build, 5) / len(texts)
        speed = nodes * 131_072 / times[1]
        yield path.stem, f"{nodes:,}", f"{reading:.1f}", f"{1e3 * times[0]:.3f}", f"{speed:.2e}"


def memory(work: Work) -> Iterator[Row]:
    """Each generation has other members, constants and columns."""
    yield "After generation", "Host, MB", "Device, MB"
    (codes, values, lengths, operators), rng = work.arrays, np.random.default_rng(0)
    data, last = work.dataset(1024), 20 if work.quick else 1000
    for generation in range(1, last + 1):
        members = rng.integers(len(codes), size=len(codes))
        chosen, shifted = codes[members], values[members] + generation
        new = np.where(chosen == px.VARIABLE, shifted % workloads.COLUMNS, shifted / generation)
        px.score(px.Population.from_prefix(chosen, new, lengths[members], operators), data)
        if generation in (last // 10, last // 2, last):
            gc.collect()
            yield f"{generation:,}", *memory_in_use(work.gpu)


if __name__ == "__main__":
    run_scenarios([gpu, host, cpu, evolved, memory], Work, need_a_gpu=[gpu])
