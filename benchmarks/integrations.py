"""Other tools and the user's own: `python -m benchmarks.integrations [--quick] [--only=...]`.

A search is timed whole and once, beside the same search without ptxexpr, from the same seed.
"""

import operator
import random
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import ptxexpr as px
from benchmarks import workloads
from benchmarks.harness import Row, installed, run_scenarios, seconds
from benchmarks.population import Work

_FUNCTIONS = "add", "sub", "mul", "div", "sqrt", "log", "sin", "cos"


def _program(model: Any) -> list[Any]:
    return [getattr(node, "name", node) for node in model._program.program]


def gplearn(work: Work) -> Iterator[Row]:
    """10 generations of 1,000 programs, in float64."""
    yield "Rows", "Fit by", "Seconds", "Times stock's speed", "The same program", "Target"
    if not (genetic := installed("gplearn.genetic")):
        return
    from ptxexpr.integrations.gplearn import SymbolicRegressor

    sizes = {"generations": 2, "population_size": 50} if work.quick else {"generations": 10}
    stock, ours = (
        partial(kind, function_set=_FUNCTIONS, random_state=0, **sizes)
        for kind in (genetic.SymbolicRegressor, SymbolicRegressor)
    )
    whole = {
        "stock": stock(),
        "stock, n_jobs=-1": stock(n_jobs=-1),
        "ptxexpr, CPU": ours(device="cpu"),
        **({"ptxexpr, GPU": ours()} if work.gpu else {}),
    }
    drawn = {
        f"{name}, max_samples=0.9, 2 generations": kind(max_samples=0.9, generations=2)
        for name, kind in [("stock", stock), ("ptxexpr", ours)]
    }
    for model in list(whole.values())[1:]:  # starts the workers and the engines
        model.fit(*workloads.table(100, float))
    for rows, models in [(1000, whole), (100_000, whole), (100_000, drawn)]:
        x, y = workloads.table(rows // 100 if work.quick else rows, float)
        times = {name: seconds(partial(model.fit, x, y)) for name, model in models.items()}
        first = next(iter(models))
        for name, taken in times.items():
            same = _program(models[name]) == _program(models[first])
            target = "8x" * (rows > 1000 and name == "ptxexpr, GPU")
            yield f"{len(x):,}", name, f"{taken:.2f}", f"{times[first] / taken:.1f}x", same, target


def ties(work: Work) -> Iterator[Row]:
    """How often a tie that rounding breaks leads gplearn's search elsewhere."""
    yield "10 generations of 500 programs, 200 rows", "Seeds that end in stock's program"
    if not (genetic := installed("gplearn.genetic")):
        return
    from ptxexpr.integrations.gplearn import SymbolicRegressor

    (x, y), seeds = workloads.table(200, float), range(1 if work.quick else 30)
    size = {"generations": 10, "population_size": 20 if work.quick else 500}
    for label, weights, options in [
        ("The defaults", None, {}),
        ("8 functions, sample weights", x[:, 7], {"function_set": _FUNCTIONS}),
        ("8 functions, max_samples=0.7", None, {"function_set": _FUNCTIONS, "max_samples": 0.7}),
    ]:
        stock, ours = (
            [_program(kind(random_state=i, **size, **options).fit(x, y, weights)) for i in seeds]
            for kind in (genetic.SymbolicRegressor, SymbolicRegressor)
        )
        yield label, f"{sum(map(operator.eq, stock, ours))} of {len(seeds)}"


def deap(work: Work) -> Iterator[Row]:
    """eaSimple, 10 generations of 1,000 trees, in float64."""
    yield "Rows", "Compiled trees on NumPy, s", "BatchMap, s", "Gain", "The same best fitness"
    if not installed("deap"):
        return
    from deap import algorithms, base, creator, gp, tools

    from ptxexpr.integrations.deap import BatchMap

    pset, toolbox = gp.PrimitiveSet("main", workloads.COLUMNS), base.Toolbox()
    for function in np.add, np.subtract, np.multiply, np.negative, np.sin, np.cos:
        pset.addPrimitive(function, function.nin)
    pset.addEphemeralConstant("number", partial(random.uniform, -1, 1))
    creator.create("Error", base.Fitness, weights=(-1.0,))
    creator.create("Tree", gp.PrimitiveTree, fitness=creator.Error)
    grow = partial(gp.genHalfAndHalf, min_=2, max_=5)
    toolbox.register("select", tools.selTournament, tournsize=3)
    toolbox.register("mate", gp.cxOnePoint)
    toolbox.register("mutate", gp.mutUniform, expr=grow, pset=pset)

    def error(tree: Any, columns: np.ndarray, y: np.ndarray) -> tuple[float]:
        return (np.mean((gp.compile(tree, pset)(*columns) - y) ** 2),)

    def run(x: np.ndarray, y: np.ndarray, best: list[float], *, batched: bool) -> None:
        random.seed(0)
        toolbox.register("evaluate", error, columns=x.T.copy(), y=y)
        toolbox.register("map", BatchMap(pset, px.Dataset(x, y)) if batched else map)
        trees = [creator.Tree(grow(pset)) for _ in range(50 if work.quick else 1000)]
        trees, _ = algorithms.eaSimple(trees, toolbox, 0.5, 0.1, 10, verbose=False)
        best.append(min(tree.fitness.values[0] for tree in trees))

    run(*workloads.table(100, float), [], batched=True)
    for rows in [100] if work.quick else [1000, 100_000]:
        search = partial(run, *workloads.table(rows, float), best := [])
        stock, ours = (seconds(partial(search, batched=flag)) for flag in (False, True))
        yield f"{rows:,}", f"{stock:.2f}", f"{ours:.2f}", f"{stock / ours:.1f}x", np.isclose(*best)


def custom(work: Work) -> Iterator[Row]:
    """Only the tests check the last two losses."""
    rows = 256 if work.quick else 131_072
    yield f"The standard population, {rows:,} rows", "ms", "Times the first"
    (x, y), score, times = workloads.table(rows), partial(px.score, work.population), {}
    calls = {"mse": partial(score, data := px.Dataset(x, y))}
    for count in 4, 16, 64:
        several = px.Dataset(x, np.column_stack([y + k for k in range(count)]))
        calls[f"{count} targets"] = call = partial(score, several)
        work.check(call()[:, 0], rows)
    work.check(score(data, loss=(square := "(prediction - target)^2")), rows)
    quantile = "max(0.9*(target - prediction), 0.1*(prediction - target))"
    for loss in square, quantile, "log(1 + (prediction - target)^2)":
        calls[loss] = partial(score, data, loss=loss)
    for label, call in calls.items():
        times[label] = work.time(call, 5)
        yield label, f"{1e3 * times[label]:.1f}", f"{times[label] / times['mse']:.1f}"


def dask(work: Work) -> Iterator[Row]:
    """Two worker processes on this machine, which share its GPU or its cores. In ms."""
    yield "The standard population", "In this process", "On the cluster"
    if not (distributed := installed("distributed")):
        return
    import dask.array as da

    from ptxexpr.integrations.dask import replicate

    free = px.Population.from_prefix(*work.arrays, parameters="constants")
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with distributed.Client(n_workers=2, **options):
        for rows, shared in (1024, "formulas"), (1024, "rows"), (131_072, "rows"):
            x, y = workloads.table(rows := min(rows, 2048) if work.quick else rows)
            here, chunks = px.Dataset(x, y), da.from_array(x, chunks=(rows // 2, -1))
            there = px.Dataset(chunks, y) if shared == "rows" else replicate(x, y)
            work.check(px.score(free, there), rows)
            for function in px.score, px.fit:
                if function is px.fit and rows > 1024:
                    continue
                times = (work.time(partial(function, free, data), 3) for data in (here, there))
                label = f"{function.__name__}, {rows:,} rows, sharing out the {shared}"
                yield label, *(f"{1e3 * each:.1f}" for each in times)


if __name__ == "__main__":
    run_scenarios([gplearn, ties, deap, custom, dask], Work, need_a_gpu=[])
