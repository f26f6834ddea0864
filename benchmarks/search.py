"""The example search: `python -m benchmarks.search [--quick] [--only=laws,generation]`."""

import contextlib
import os
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import ptxexpr as px
from benchmarks import feynman, workloads
from benchmarks.harness import Row, run_scenarios
from docs.examples import search as example

_SIZE, _ROWS, _HELD_OUT, _SECONDS = 4000, 1024, 10_000, 2.0


def _warm_search(size: int, rows: int) -> Iterator[example.Generation]:
    """On a target that it cannot fit exactly, and far enough for its trees to have grown."""
    x, y = workloads.table(rows)
    data, names = px.Dataset(x, y * np.arctan(x[:, 4] - x[:, 5])), [f"x{i}" for i in range(8)]
    generations = example.search(data, names, size, 0)
    for _ in range(20):
        next(generations)
    return generations


def laws(quick: bool) -> Iterator[Row]:
    """The Feynman formulas in $PTXEXPR_CORPUS, without noise. The search sees no held-out row."""
    yield "R² on held-out rows", "Formulas", "Median seconds", "Median generations", "Missed"
    if not (chosen := feynman.laws(Path(os.environ.get("PTXEXPR_CORPUS", "")))[:: 1 + 49 * quick]):
        return
    _warm_search(_SIZE, _ROWS)
    runs = {law.name: _recover(law, seed) for seed, law in enumerate(chosen)}
    for least in 0.999, 0.999999:
        found = [run for run in runs.values() if run[0] > least]
        seconds, generations = (statistics.median([r[i] for r in found] or [0]) for i in (1, 2))
        missed = ", ".join(name for name, run in runs.items() if not run[0] > least)
        yield (
            f"Above {least}",
            f"{len(found)} of {len(runs)}",
            f"{seconds:.2f}",
            generations,
            missed,
        )


def _recover(law: feynman.Law, seed: int) -> tuple[float, float, int]:
    """R², seconds and generations. A generation that ends after the time is up does not count."""
    rng, names = np.random.default_rng(seed), list(law.ranges)
    seen, unseen = law.sample(_ROWS, rng), law.sample(_HELD_OUT, rng)
    y, began, best, seconds, count = law.by_numpy(seen), time.perf_counter(), [], 0.0, 0
    data = px.Dataset(seen, y, dtype="float32")
    for trees, losses in example.search(data, names, _SIZE, seed):
        if (now := time.perf_counter() - began) > _SECONDS and best:
            break
        best.append((losses.min(), trees.take(losses.argmin(keepdims=True))))
        seconds, count = now, count + 1
        if losses.min() < 1e-8 * y.var():
            break
    winner = min(best, key=lambda pair: pair[0])[1].read(names)
    line = px.score(winner, data, linear_scaling=True, return_scaling=True)
    predicted = line.slope * px.evaluate(winner, unseen)[0] + line.intercept
    expected = law.by_numpy(unseen)
    return 1 - np.mean((predicted - expected) ** 2) / expected.var(), seconds, count


def generation(quick: bool) -> Iterator[Row]:
    """The mean of 30 generations, in ms."""
    steps = {
        "Breeding in NumPy": [(example.Breeder, "children")],
        "from_prefix": [(example.Trees, "read")],
        "score": [(px, "score")],
        "fit": [(px, "fit")],
        "Slicing, with_params, to_prefix": [
            (px.Population, name) for name in ("__getitem__", "with_params", "to_prefix")
        ],
    }
    yield "Formulas", "Rows", "In all", *steps, "Selection in NumPy"
    cases = [(_SIZE, _ROWS), (10 * _SIZE, _ROWS), (_SIZE, 128 * _ROWS)]
    for size, rows in [(200, 64)] if quick else cases:
        generations, spent = _warm_search(size, rows), Counter[str]()
        with contextlib.ExitStack() as stack:
            for step, places in steps.items():
                for owner, name in places:
                    timed = _timed(getattr(owner, name), spent, step)
                    stack.enter_context(mock.patch.object(owner, name, timed))
            for _ in range(30):
                _timed(next, spent, "all")(generations)
        times = [spent["all"], *(spent[step] for step in steps), 2 * spent["all"] - spent.total()]
        yield f"{size:,}", f"{rows:,}", *(f"{1e3 * each / 30:.1f}" for each in times)


def _timed(function: Callable[..., Any], spent: Any, step: str) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        began = time.perf_counter()
        result = function(*arguments, **keywords)
        spent[step] += time.perf_counter() - began
        return result

    return call


if __name__ == "__main__":
    run_scenarios([laws, generation], bool, need_a_gpu=[])
