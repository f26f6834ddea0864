"""Times other tools with and without ptxexpr. A search is timed whole and once, from one seed."""

import random
from functools import partial
from typing import Any

import numpy as np

import ptxexpr as px
from benchmarks import checks, workloads
from benchmarks.harness import checked_seconds, seconds, timed
from benchmarks.results import Results
from benchmarks.work import Work

_FUNCTIONS = "add", "sub", "mul", "div", "sqrt", "log", "sin", "cos"


def _program(model: Any) -> list[Any]:
    return [getattr(node, "name", node) for node in model._program.program]


def gplearn(work: Work) -> Results:
    """Time whole fits by gplearn, stock and with ptxexpr.

    A fit is 10 generations of 1,000 programs in float64, and must end in stock's program. Breeding
    is gplearn's own, and bounds the gain.
    """
    from gplearn import genetic

    from ptxexpr.integrations.gplearn import SymbolicRegressor

    size = work.size({"generations": 10}, {"generations": 2, "population_size": 50})
    stock, ours = (
        partial(kind, function_set=_FUNCTIONS, random_state=0, **size)
        for kind in (genetic.SymbolicRegressor, SymbolicRegressor)
    )
    whole = {"Stock": stock(), "ptxexpr, CPU": ours(device="cpu")}
    whole |= {"ptxexpr, GPU": ours()} if work.has_gpu() else {}
    whole |= {} if work.quick else {"Stock, n_jobs=-1": stock(n_jobs=-1)}
    drawn = {
        f"{name}, max_samples=0.9, 2 generations": kind(max_samples=0.9, generations=2)
        for name, kind in [("Stock", stock), ("ptxexpr", ours)]
    }
    for model in list(whole.values())[1:]:  # starts the engines and the workers
        model.fit(*workloads.table(100, float))
    few, many = work.size((1000, 100_000), (100, 1000))
    for rows, models in (few, whole), (many, whole), (many, drawn):
        x, y = workloads.table(rows, float)
        (name, baseline), *others = models.items()
        case = {"rows": rows, "stock_seconds": seconds(partial(baseline.fit, x, y))}
        yield {"fit_by": name, **case, "seconds": case["stock_seconds"]}
        for name, model in others:
            with work.apart():
                taken = checked_seconds(partial(model.fit, x, y), partial(_same_program, baseline))
                yield {"fit_by": name, **case, "seconds": taken}


def _same_program(stock: Any, model: Any) -> None:
    checks.require(_program(model) == _program(stock), "the search did not end in stock's program")


def deap(work: Work) -> Results:
    """Time whole searches by DEAP, with compiled trees on NumPy and with BatchMap.

    A search is an `eaSimple` of 10 generations of 1,000 trees in float64. Both must end at the same
    best fitness.
    """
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

    def best_fitness(x: np.ndarray, y: np.ndarray, *, batched: bool) -> Any:
        random.seed(0)
        if batched:
            toolbox.register("map", batch := BatchMap(pset, px.Dataset(x, y)))
            toolbox.register("evaluate", batch.evaluate)
        else:
            toolbox.register("map", map)
            toolbox.register("evaluate", error, columns=x.T.copy(), y=y)
        trees = [creator.Tree(grow(pset)) for _ in range(work.size(1000, 50))]
        trees, _ = algorithms.eaSimple(trees, toolbox, 0.5, 0.1, 10, verbose=False)
        return min(tree.fitness.values[0] for tree in trees)

    best_fitness(*workloads.table(100, float), batched=True)  # starts the engine
    for rows in work.size([1000, 100_000], [100]):
        search = partial(best_fitness, *workloads.table(rows, float))
        expected, stock = timed(partial(search, batched=False))
        check = partial(checks.agree, expected=expected, rtol=1e-5)
        taken = checked_seconds(partial(search, batched=True), check)
        yield {"rows": rows, "seconds": taken, "stock_seconds": stock}
