"""Measures fits. Every constant of the standard population is free."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import ptxexpr as px
from benchmarks import checks, forms, nist
from benchmarks.harness import Check, timed
from benchmarks.machine import thread_count
from benchmarks.peers import lambdify
from benchmarks.peers.operon import Operon
from benchmarks.results import Results
from benchmarks.work import Work, dataset, table
from benchmarks.workloads import Tree

_ROWS, _OWN_ROWS = 1024, 200
_BOUNDS = 0, 5  # within which the constants start
_JITTER = 0.01  # the relative standard deviation that is added to NIST's starts
_ITERATIONS = 10  # the limit for a timed fit
# A contender's formulas a second, and each formula's iterations and last loss.
_Outcome = tuple[float, np.ndarray, np.ndarray]


def fit_check(trees: list[Tree], rows: int, loss: checks.Loss = checks.mse) -> Check:
    """Return a check of a `FitResult` for these trees, on the standard table."""

    def check(result: px.FitResult) -> None:
        used = loss if result.slope is None else checks.scaled_mse
        checks.fitted(trees, rows, result.params, result.loss, used)

    return check


def _fit(formulas: Callable[[], px.Population], data: px.Dataset, **options: Any) -> px.FitResult:
    return px.fit(formulas(), data, iterations=_ITERATIONS, **options)


def fits(work: Work) -> Results:
    """Time fits of 10,000 formulas on the GPU, again and new, and with each option.

    With "own rows" each formula has a group of its own. Each restart counts as a fit.
    """
    from_host = partial(work.population, parameters="constants")
    free, undeclared = from_host(), work.population()
    sizes, usual = work.size(([128, _ROWS, 16_384], _ROWS), ([100], 100))
    cases: list[tuple[int, str, Callable[[], px.Population], dict[str, Any]]] = [
        *((rows, "again", lambda: free, {}) for rows in sizes),
        (usual, "new from host arrays", from_host, {}),
        (usual, "constants not declared", lambda: undeclared, {}),
        (usual, "fast_math", lambda: free, {"fast_math": True}),
        (usual, "float64", lambda: free, {"dtype": "float64"}),
        (usual, "linear scaling", lambda: free, {"linear_scaling": True}),
        (usual, "Huber's loss", lambda: free, {"loss": "huber", "delta": 1.0}),
        (usual, "bounds", lambda: free, {"bounds": _BOUNDS}),
        (usual, "9 restarts", lambda: free, {"restarts": 9, "seed": 0}),
        (_OWN_ROWS, "again", lambda: free, {}),
        (_OWN_ROWS, "own rows", lambda: free, {"group": np.arange(len(free))}),
    ]
    if cupy := work.installed("cupy"):
        arrays = *map(cupy.asarray, work.narrow_arrays(len(free))), forms.OPERATORS
        new = partial(px.Population.from_prefix, *arrays, parameters="constants")
        cases[:0] = ((rows, "new from device arrays", new, {}) for rows in sizes)
    for rows, label, formulas, options in cases:
        data = _tables(len(free), rows) if "group" in options else dataset(rows)
        call = partial(_fit, formulas, data, **options)
        loss = checks.huber if "loss" in options else checks.mse
        with work.apart():
            yield {
                "work": label,
                "rows": rows,
                "fits": len(free) * (1 + options.get("restarts", 0)),
                "seconds": work.time(call, fit_check(work.trees, rows, loss)),
                "iterations": call().iterations.mean(),
            }


def _tables(count: int, rows: int) -> px.Dataset:
    """Return so many groups, each of which has the standard table's rows in an order of its own."""
    orders = np.random.default_rng(0).permuted(np.tile(np.arange(rows), (count, 1)), axis=1)
    return px.Dataset(*(array[orders] for array in table(rows)))


def cpu_fits(work: Work) -> Results:
    """Time fits on the CPU, beside lambdify with SciPy, and pyoperon."""
    new = partial(work.population, parameters="constants")
    data = dataset(_ROWS, device="cpu")
    free, trees = new(), work.trees[: work.size(2000, 30)]
    outcomes: dict[str, _Outcome] = {}
    for label, formulas in ("ptxexpr, again", lambda: free), ("ptxexpr, new", new):
        call = partial(_fit, formulas, data)
        rate, result = len(free) / work.time(call, fit_check(work.trees, _ROWS)), call()
        outcomes[label] = rate, result.iterations[: len(trees)], result.loss[: len(trees)]
    x, y = table(_ROWS)
    start = checks.mse(checks.predictions(trees, x.astype(float)), y)
    if work.installed("scipy"):
        outcomes |= _by_scipy(work, trees)
    if work.installed("pyoperon"):
        outcomes["pyoperon"] = _by_operon(work, trees, start)

    common = np.isfinite([start, *(losses for *_, losses in outcomes.values())]).all(0)
    for label, (rate, iterations, losses) in outcomes.items():
        yield {
            "contender": label,
            "rows": _ROWS,
            "fits_per_second": rate,
            "iterations": iterations[common].mean(),
            "loss_ratio": np.median(losses[common] / start[common]),
        }


def _by_scipy(work: Work, trees: list[Tree]) -> dict[str, _Outcome]:
    fit = partial(lambdify.fit, rows=_ROWS, iterations=_ITERATIONS)
    jobs = list(map(lambdify.symbolic, trees)), list(map(forms.constants, trees))
    with work.process_pool() as pool:
        list(pool.map(fit, *(part[: 4 * thread_count()] for part in jobs)))  # starts them all
        done, taken = timed(lambda: list(pool.map(fit, *jobs, chunksize=8)))
    rate = len(trees) / taken
    params, *numbers = zip(*done, strict=True)
    losses, iterations, building, solving = np.array(numbers)
    some = np.isfinite(losses).nonzero()[0]
    checks.fitted([trees[i] for i in some], _ROWS, [params[i] for i in some], losses[some])
    alone = rate * (1 + building.sum() / solving.sum())
    return {
        "lambdify and SciPy": (rate, iterations, losses),
        "SciPy, less the time in lambdify": (alone, iterations, losses),
    }


def _by_operon(work: Work, trees: list[Tree], start: np.ndarray) -> _Outcome:
    """Time Operon on one thread, and credit it with that rate on every thread."""
    x, y = table(_ROWS)
    peer = Operon(x, y)
    parsed = list(map(peer.with_free_constants, peer.parse(work.texts[: len(trees)])))
    counts = [len(forms.constants(tree)) for tree in trees]
    checks.agree([tree.CoefficientsCount for tree in parsed], counts, 0)
    work.reference(_ROWS, len(trees)).stored(checks.MIN_SHARE)(peer.evaluate(parsed))
    done: list[Any] = []

    def losses() -> np.ndarray:
        return checks.mse(peer.evaluate([tree for tree, _ in done]), y)

    def check(found: list[Any]) -> None:
        done[:] = found
        checks.improved(start, losses())

    rate = len(trees) / work.time(partial(peer.fit, parsed, _ITERATIONS), check)
    return rate * thread_count(), np.array([each.Iterations for _, each in done]), losses()


def quality(work: Work) -> Results:
    """Count how often a fit that is run to convergence ends as low as SciPy's."""
    count = work.size(2000, 20)
    trees, population = work.trees[-count:], work.population(parameters="constants")[-count:]
    x, y = (np.asfortranarray(array, float) for array in table(_ROWS))
    with work.process_pool() as pool:
        fit = partial(forms.least_squares, x=x, y=y)
        peers = {
            method: np.array(list(pool.map(partial(fit, method=method), trees, chunksize=8)))
            for method in ("trf", "lm")
        }
    losses = {}
    for dtype in "float64", "float32":
        result = px.fit(population, px.Dataset(x, y, dtype=dtype), iterations=1000)
        fit_check(trees, _ROWS)(result)
        losses[f"ptxexpr, {dtype}"] = result.loss
    losses |= {f"SciPy's {method}": loss for method, loss in peers.items()}
    usable = np.isfinite(list(peers.values())).all(0)
    for label, loss in losses.items():
        shares = {method: np.mean((loss <= 1.01 * peer)[usable]) for method, peer in peers.items()}
        yield {"solver": label, "formulas": usable.sum(), **shares}


def certified(work: Work) -> Results:
    """Count the digits that fits get right on NIST's problems in PTXEXPR_CORPUS."""
    if not (paths := work.corpus("nist/*.dat")):
        return
    problems = nist.problems(paths[0].parent)[:: work.size(1, 9)]
    for device, jitter in itertools.product(work.devices, (0, _JITTER)):
        rng = np.random.default_rng(0)
        ends = [problem.jittered(jitter, rng).fit(device) for problem in problems]
        digits = np.array([p.digits(end.params) for p, end in zip(problems, ends, strict=True)])
        iterations = np.array([end.iterations for end in ends])
        for start in range(2):
            yield {
                "start": f"{start + 1}, jittered by {jitter:.0%}" if jitter else start + 1,
                "device": device,
                "problems": len(problems),
                "with_5_digits": np.sum(digits[:, start] >= 5),
                "fewest_digits": digits[:, start].min(),
                "median_iterations": np.median(iterations[:, start]),
                "most_iterations": iterations[:, start].max(),
            }
