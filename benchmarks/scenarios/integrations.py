"""Times other tools with and without ptxexpr. A search is timed whole and once, from one seed."""

import random
from functools import partial
from typing import Any

import numpy as np

import ptxexpr as px
from benchmarks import checks, workloads
from benchmarks.harness import checked_seconds, seconds, timed
from benchmarks.results import Results
from benchmarks.scenarios.fitting import fit_check
from benchmarks.work import Work, table

_FUNCTIONS = "add", "sub", "mul", "div", "sqrt", "log", "sin", "cos"


def _regressors() -> tuple[Any, Any]:
    """Return gplearn's estimator class and ours."""
    from gplearn import genetic

    from ptxexpr.integrations.gplearn import SymbolicRegressor

    return genetic.SymbolicRegressor, SymbolicRegressor


def _program(model: Any) -> list[Any]:
    return [getattr(node, "name", node) for node in model._program.program]


def gplearn(work: Work) -> Results:
    """Time whole fits by gplearn, stock and with ptxexpr."""
    size = work.size({"generations": 10}, {"generations": 2, "population_size": 50})
    stock, ours = (
        partial(kind, function_set=_FUNCTIONS, random_state=0, **size) for kind in _regressors()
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


def ties(work: Work) -> Results:
    """Count how often a tie that rounding breaks leads gplearn's search to another program."""
    seeds, size = work.size((30, 500), (1, 20))
    with work.process_pool() as pool:
        for label, weighted, options in [
            ("The defaults", False, {}),
            ("8 functions and sample weights", True, {"function_set": _FUNCTIONS}),
            (
                "8 functions, max_samples=0.7",
                False,
                {"function_set": _FUNCTIONS, "max_samples": 0.7},
            ),
        ]:
            compare = partial(_ends_alike, weighted=weighted, population_size=size, **options)
            yield {"settings": label, "seeds": seeds, "same": sum(pool.map(compare, range(seeds)))}


def _ends_alike(seed: int, *, weighted: bool, **options: Any) -> bool:
    (x, y), (stock, ours) = workloads.table(200, float), _regressors()
    options |= {"generations": 10, "random_state": seed}
    models = stock(**options), ours(device="cpu", **options)
    first, second = (_program(model.fit(x, y, x[:, 7] if weighted else None)) for model in models)
    return first == second


def deap(work: Work) -> Results:
    """Time whole searches by DEAP, with compiled trees on NumPy and with BatchMap."""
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


def dask(work: Work) -> Results:
    """Time scores and fits on two worker processes, which share this machine's GPU or cores."""
    import dask.array as da
    import distributed

    from ptxexpr.integrations.dask import replicate

    free, (few, many) = work.population(parameters="constants"), work.size((1024, 131_072), (64, 0))
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    # A quick run uses threads, as starting the processes would take most of its time.
    with distributed.Client(n_workers=2, processes=not work.quick, protocol="tcp://", **options):
        for rows, shared in [(few, "formulas"), (few, "rows"), (many, "rows")][: work.size(3, 2)]:
            x, y = table(rows)
            local, chunks = px.Dataset(x, y), da.from_array(x, chunks=(rows // 2, -1))
            remote = px.Dataset(chunks, y) if shared == "rows" else replicate(x, y)
            functions = {px.score: work.reference(rows).losses()}
            functions |= {px.fit: fit_check(work.trees, rows)} if rows == few else {}
            for function, check in functions.items():
                yield {
                    "call": function.__name__,
                    "rows": rows,
                    "shared": shared,
                    "local_seconds": work.time(partial(function, free, local), check),
                    "seconds": work.time(partial(function, free, remote), check),
                }
