"""Measures the search in docs/examples/search.py."""

import statistics
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

import ptxexpr as px
from benchmarks import checks, feynman, workloads
from benchmarks.results import Results
from benchmarks.stages import split
from benchmarks.work import Work
from docs.examples import search as example

_SIZE = 4000  # formulas in a generation
_ROWS = 1024  # that the search sees
_HELD_OUT = 10_000  # rows that its best formula is judged on
_NAMES = [f"x{i}" for i in range(workloads.COLUMNS)]
_STEPS = {
    "breed": ["docs.examples.search:Breeder.children"],
    "from_prefix": ["docs.examples.search:Trees.read"],
    "score": ["ptxexpr:score"],
    "fit": ["ptxexpr:fit"],
    "rearrange": [f"ptxexpr:Population.{n}" for n in ("__getitem__", "with_params", "to_prefix")],
}


def _hard_table(rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the standard X, with a target that the search cannot fit exactly."""
    x, y = workloads.table(rows)
    return x, y * np.arctan(x[:, 4] - x[:, 5])


def _grown(size: int, rows: int, age: int) -> Iterator[example.Generation]:
    """Start a search and advance it by `age` generations."""
    generations = example.search(px.Dataset(*_hard_table(rows)), _NAMES, size, 0)
    for _ in range(age):
        next(generations)
    return generations


def generation(work: Work) -> Results:
    """Split a generation of the example search into its steps."""
    age, count = work.size((20, 30), (3, 3))
    cases = [(_SIZE, _ROWS), (10 * _SIZE, _ROWS), (_SIZE, 128 * _ROWS)]
    for size, rows in work.size(cases, [(200, 64)]):
        generations = _grown(size, rows, age)
        _check(next(generations), rows)
        with split(None, _STEPS) as spent:  # public calls wait for the GPU themselves
            for _ in range(count):
                last = next(generations)
        _check(last, rows)
        yield {"formulas": size, "rows": rows} | {step: t / count for step, t in spent.items()}


def _check(generation: example.Generation, rows: int) -> None:
    """Require that NumPy finds the same losses for the generation's best formulas."""
    import sympy

    (trees, losses), (x, y) = generation, (array.astype(float) for array in _hard_table(rows))
    best = np.argsort(losses)[:10]
    functions = (sympy.lambdify(_NAMES, e) for e in trees.take(best).read(_NAMES).to_sympy())
    with np.errstate(all="ignore"):
        predictions = np.array([function(*x.T) + 0 * y for function in functions])
    checks.agree(losses[best], checks.scaled_mse(predictions, y), 1e-2, share=0.7)


class _Try(NamedTuple):
    r2: float  # on rows that the search did not see
    seconds: float
    generations: int


def laws(work: Work) -> Results:
    """Count how many of Feynman's formulas in PTXEXPR_CORPUS the example search finds."""
    if not (paths := work.corpus("FeynmanEquations.csv")):
        return
    size, limit, step = work.size((_SIZE, 2.0, 1), (200, 0.2, 50))
    _grown(size, _ROWS, 3)  # starts the engine
    chosen = feynman.laws(paths[0].parent)[::step]
    tries = {law.name: _recover(law, seed, size, limit) for seed, law in enumerate(chosen)}
    for threshold in 0.999, 0.999999:
        found = [each for each in tries.values() if each.r2 > threshold]
        yield {
            "r2_above": threshold,
            "laws": len(tries),
            "found": len(found),
            "median_seconds": statistics.median([t.seconds for t in found] or [np.nan]),
            "median_generations": statistics.median([t.generations for t in found] or [np.nan]),
            "missed": [name for name, each in tries.items() if not each.r2 > threshold],
        }


def _recover(law: feynman.Law, seed: int, size: int, limit: float) -> _Try:
    """Search for one law. A generation that ends after `limit` seconds does not count."""
    rng, names = np.random.default_rng(seed), list(law.ranges)
    seen, unseen = law.sample(_ROWS, rng), law.sample(_HELD_OUT, rng)
    y, began, best, seconds = law.by_numpy(seen), time.perf_counter(), [], 0.0
    data = px.Dataset(seen, y, dtype="float32")
    for trees, losses in example.search(data, names, size, seed):
        if (now := time.perf_counter() - began) > limit and best:
            break
        best.append((losses.min(), trees.take(losses.argmin(keepdims=True))))
        seconds = now
        if losses.min() < 1e-8 * y.var():
            break
    winner = min(best, key=lambda pair: pair[0])[1].read(names)
    scaling = px.score(winner, data, linear_scaling=True, return_scaling=True)
    predicted = scaling.slope * px.evaluate(winner, unseen)[0] + scaling.intercept
    expected = law.by_numpy(unseen)
    return _Try(1 - checks.mse(predicted, expected) / expected.var(), seconds, len(best))
