"""Derivatives and fits: `python -m benchmarks.fitting [--quick] [--only=gpu,cpu,...]`.

Times are the median wall clock of whole calls, until the results are on the host. Every constant
of the standard population is free, and a fit has 10 iterations, in float32, unless a row says
otherwise. Each fit's losses are checked against NumPy before it is timed.
"""

import multiprocessing
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

import ptxexpr as px
from benchmarks import forms, nist, workloads
from benchmarks.harness import Row, device_peak, installed, run_scenarios, seconds
from benchmarks.population import Work
from benchmarks.workloads import Tree
from ptxexpr.jit.threads import thread_count

_CHECKED, _ITERATIONS = 200, 10


def free(work: Work) -> px.Population:
    return px.Population.from_prefix(*work.arrays, parameters="constants")


def check(work: Work, result: px.FitResult, rows: int) -> None:
    """NumPy finds the same losses at the fitted values, but for the few that rounding decides."""
    x, y = (array.astype(float) for array in workloads.table(rows))

    def loss(tree: Tree) -> float:
        p = workloads.reference(tree, x)
        if result.slope is None or not np.isfinite(p).all():
            return np.mean((p - y) ** 2)
        return np.var(y) * (1 - np.nan_to_num(np.corrcoef(p, y)[0, 1]) ** 2)

    trees = work.trees[:_CHECKED]
    with np.errstate(all="ignore"):
        fitted = map(forms.with_constants, trees, map(iter, result.params))
        before, after = np.array([list(map(loss, each)) for each in (trees, fitted)])
    finite = np.isfinite(before)
    assert np.isclose(result.loss[:_CHECKED], after, rtol=1e-2)[finite].mean() > 0.9
    assert (after < before)[finite].mean() > 0.75


def gpu(work: Work) -> Iterator[Row]:
    yield "Work", "ms", "Fits/s", "Iterations run", "Target"
    population, plain = free(work), work.population
    cases: list[tuple[int, str, Callable[[], px.Population], dict[str, Any], str]] = [
        (100, "", lambda: population, {}, ""),
        (1024, "", lambda: population, {}, "300,000"),
        (16_384, "", lambda: population, {}, "30,000"),
        (100, "new from prefix arrays", partial(free, work), {}, ""),
        (1024, "new from prefix arrays", partial(free, work), {}, ""),
        (16_384, "new from prefix arrays", partial(free, work), {}, ""),
        (1024, "constants not declared", lambda: plain, {}, ""),
        (1024, "fast_math", lambda: population, {"fast_math": True}, ""),
        (1024, "float64", lambda: population, {"dtype": "float64"}, ""),
        (1024, "linear scaling", lambda: population, {"linear_scaling": True}, ""),
        (1024, "9 restarts", lambda: population, {"restarts": 9, "seed": 0}, ""),
    ]
    for rows, label, formulas, options, target in cases:
        fit = partial(px.fit, data=work.dataset(rows), iterations=_ITERATIONS, **options)
        check(work, result := fit(formulas()), rows)
        taken = work.time(lambda: fit(formulas()), 15 if rows < 10**4 else 5)  # noqa: B023
        fits = len(work.trees) * (1 + options.get("restarts", 0))
        title = ", ".join(filter(None, [f"{rows:,} rows", label]))
        run = f"{result.iterations.mean():.1f}"
        yield title, f"{1e3 * taken:.2f}", f"{fits / taken:,.0f}", run, target


def derivatives(work: Work) -> Iterator[Row]:
    """The two are checked against each other, as they share no code after the interpreter."""
    yield "Work, 1,024 rows", "ms", "Times a score"
    population, (x, y) = free(work), workloads.table(1024)
    data, some = px.Dataset(x, y), slice(_CHECKED)
    jacobian, start = px.jacobian(population[some], data), population.constants
    with np.errstate(all="ignore"):
        residuals = px.evaluate(population[some], data) - y.astype(float)
        expected = 2 * np.einsum("fr,frk->fk", residuals, jacobian) / len(y)
    gradient = px.gradient(population, data)[some, : jacobian.shape[2]]
    assert np.isclose(gradient, expected, rtol=1e-6, atol=1e-9).mean() > 0.95

    calls = {
        "score": partial(px.score, population, data, params=start),
        "gradient, with the score": partial(px.gradient, population, data, params=start),
    }
    if work.gpu and (cupy := installed("cupy")):
        there = px.Dataset(cupy.asarray(x))
        for wrt, width in ("parameters", start.shape[1]), ("variables", workloads.COLUMNS):
            out = cupy.empty((len(population), len(x), width), x.dtype)
            label = f"jacobian by {wrt}, {out.nbytes / 1e6:.0f} MB on the GPU"
            calls[label] = partial(px.jacobian, population, there, wrt=wrt, out=out)
    times = {label: work.time(call, 15) for label, call in calls.items()}
    for label, taken in times.items():
        yield label, f"{1e3 * taken:.2f}", f"{taken / times['score']:.1f}"


def memory(work: Work) -> Iterator[Row]:
    yield "Rows", "Most on the device, MB", "The Jacobian would be, MB"
    population = free(work)
    for rows in 1024, 16_384, *[131_072, 1_310_720] * (not work.quick):
        data = work.dataset(rows)
        with device_peak(work.gpu) as peak:
            px.fit(population, data, iterations=1)
        jacobian = 4 * rows * population.constant_counts.sum()
        yield f"{rows:,}", f"{peak[0] / 1e6:.0f}", f"{jacobian / 1e6:,.0f}"


def cpu(work: Work) -> Iterator[Row]:
    """A peer's rate counts the formulas that have nothing to fit, as ours does."""
    title = f"1,024 rows, {thread_count()} threads"
    yield title, "Fits/s", "Iterations run", "Median loss, of the start's", "Ours is"
    data, population = work.dataset(1024, device="cpu"), free(work)
    check(work, result := px.fit(population, data), 1024)
    trees = work.trees[: 8 if work.quick else 2000]
    start, ours = px.score(population, data)[: len(trees)], len(population)
    ours /= work.time(lambda: px.fit(free(work), data), 5)
    rows = {"ptxexpr, new from prefix arrays": (ours, result.iterations, result.loss)}
    again = len(population) / work.time(partial(px.fit, population, data), 5)
    rows["ptxexpr, the same population again"] = again, result.iterations, result.loss

    with _processes() as pool:
        jobs = [(_symbolic(tree), forms.constants(tree)) for tree in trees]
        list(pool.map(_lambdify_and_fit, jobs[: 4 * thread_count()]))
        began = time.perf_counter()
        done = list(pool.map(_lambdify_and_fit, jobs, chunksize=8))
        rate = len(trees) / (time.perf_counter() - began)
    losses, iterations, building, fitting = np.array(done).T
    rows["lambdify and SciPy's least_squares"] = rate, iterations, losses
    alone = rate * (1 + building.sum() / fitting.sum())
    rows["The same, less its time in lambdify"] = alone, iterations, losses
    if operon := installed("pyoperon"):
        rows["pyoperon's LMOptimizer"] = _operon(operon, trees)

    # Quality is compared on the formulas that everyone fitted.
    fitted = np.isfinite([losses[: len(trees)] for *_, losses in rows.values()]).all(0).nonzero()
    for label, (rate, iterations, losses) in rows.items():
        run, gain = iterations[fitted].mean(), np.median(losses[fitted] / start[fitted])
        yield label, f"{rate:,.0f}", f"{run:.1f}", f"{gain:.3f}", f"{ours / rate:.1f}x"


@cache
def _table() -> list[np.ndarray]:
    return [np.asfortranarray(array, float) for array in workloads.table(1024)]


def _processes() -> ProcessPoolExecutor:
    """One for each core, with no threads of their own."""
    os.environ.update(dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1"))
    return ProcessPoolExecutor(thread_count(), multiprocessing.get_context("spawn"))


def _symbolic(tree: Tree) -> Any:
    import sympy

    return forms.expression(forms.with_constants(tree, sympy.numbered_symbols("c")))


def _lambdify_and_fit(job: tuple[Any, list[float]]) -> tuple[float, int, float, float]:
    """The loss, the iterations, and the seconds in each. SciPy's differences need float64."""
    import sympy
    from scipy import optimize

    (expression, start), (x, y) = job, _table()
    if not start:
        return np.nan, 0, 0, 0
    names = [*sympy.symbols(f"x:{workloads.COLUMNS}"), *sympy.symbols(f"c:{len(start)}")]
    began = time.perf_counter()
    try:
        function = sympy.lambdify(names, expression, "numpy")
        built = time.perf_counter()
        with np.errstate(all="ignore"):
            fit = optimize.least_squares(
                lambda values: np.real(function(*x.T, *values)) - y, start, max_nfev=1 + _ITERATIONS
            )
    except (KeyError, ValueError):  # sympy found a pole, or the formula is not finite
        return np.nan, 0, 0, time.perf_counter() - began
    return 2 * fit.cost / len(y), fit.nfev - 1, built - began, time.perf_counter() - built


def _operon(operon: Any, trees: Sequence[Tree]) -> tuple[float, np.ndarray, np.ndarray]:
    """With its weights on variables held still, so that it fits the same constants.

    It is timed on one thread, and credited with that rate on each of them.
    """
    table = np.asfortranarray(np.column_stack(workloads.table(1024)))
    columns = operon.Dataset(table)
    *inputs, target = sorted(columns.Variables, key=lambda variable: variable.Index)
    problem, dispatch = operon.Problem(columns), operon.DispatchTable()
    problem.TrainingRange, problem.Target = operon.Range(0, len(table)), target
    problem.InputHashes = [variable.Hash for variable in inputs]
    method = operon.LMOptimizer(dispatch, problem, _ITERATIONS, 0)
    optimise, rng = operon.CoefficientOptimizer(method), operon.RandomGenerator(0)
    names, parsed = {f"x{variable.Index}": variable.Hash for variable in inputs}, []
    for tree in trees:
        nodes = operon.InfixParser.Parse(workloads.text(tree), names).Nodes
        for node in nodes:
            node.Optimize = node.IsConstant
        parsed.append(operon.Tree(nodes).UpdateNodes())
        assert parsed[-1].CoefficientsCount == len(forms.constants(tree))

    fitted, summaries = zip(*(optimise(rng, tree) for tree in parsed), strict=True)
    alone = len(parsed) / seconds(lambda: [optimise(rng, tree) for tree in parsed])
    predictions = np.empty((len(trees), len(table)), table.dtype)
    operon.EvaluateTrees(list(fitted), columns, problem.TrainingRange, predictions.reshape(-1), 1)
    with np.errstate(all="ignore"):
        losses = np.mean((predictions - table[:, -1].astype(float)) ** 2, axis=1)
    return alone * thread_count(), np.array([summary.Iterations for summary in summaries]), losses


def quality(work: Work) -> Iterator[Row]:
    """The share of formulas whose loss ends within 1% of SciPy's, or lower."""
    yield "Run to convergence", "Against SciPy's trf", "Against its lm", "Target"
    trees = work.trees[-8:] if work.quick else work.trees[-2000:]
    x, y = _table()
    with _processes() as pool:
        fits = (partial(forms.least_squares, x=x, y=y, method=name) for name in ("trf", "lm"))
        peers = np.array([list(pool.map(fit, trees, chunksize=8)) for fit in fits])
    usable, population = np.isfinite(peers).all(0), free(work)[-len(trees) :]
    losses = {
        dtype: px.fit(population, px.Dataset(x, y, dtype=dtype), iterations=1000).loss
        for dtype in ("float64", "float32")
    }
    for label, loss in (losses | {"SciPy's trf": peers[0], "SciPy's lm": peers[1]}).items():
        shares = (f"{np.mean((loss <= 1.01 * peer)[usable]):.1%}" for peer in peers)
        yield f"{label}, {usable.sum():,} formulas", *shares, "90%" * (label in losses)


def certified(work: Work) -> Iterator[Row]:
    """The NIST problems in $PTXEXPR_CORPUS."""
    yield "Start", "Problems with 5 digits", "Fewest digits", "Median iterations", "Most"
    problems = nist.problems(Path(os.environ.get("PTXEXPR_CORPUS", "")) / "nist")
    for device in ["cpu", *["cuda"] * bool(work.gpu)] if problems else []:
        results = [problem.fit(device) for problem in problems]
        digits = np.array([p.digits(r.params) for p, r in zip(problems, results, strict=True)])
        for start, own in enumerate(digits.T):
            iterations = [result.iterations[start] for result in results]
            right, counts = (
                f"{sum(own >= 5)} of {len(own)}",
                (np.median(iterations), max(iterations)),
            )
            yield f"{start + 1}, {device}", right, f"{own.min():.1f}", *map(int, counts)


if __name__ == "__main__":
    scenarios = [gpu, derivatives, memory, cpu, quality, certified]
    run_scenarios(scenarios, Work, need_a_gpu=[gpu, memory])
