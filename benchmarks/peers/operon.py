"""Parses, evaluates, fits and searches for trees with pyoperon, on the CPU in float32."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np

from benchmarks import checks
from benchmarks.machine import thread_count

# More rows or trees would leave a search of some seconds only a handful of generations.
_SEARCH_ROWS = 1000
_TREES_PER_THREAD, _MAX_TREES = 125, 1000
_LEAST_NOISE = 1e-3  # in standard deviations of y, lest it pay for nodes that fit its own rounding
_DECIMALS = 60  # to print any float32 in full


class Operon:
    """Runs Operon on one table. Trees refer to columns by hashed name, so they suit any table."""

    def __init__(self, x: np.ndarray, y: np.ndarray) -> None:
        import pyoperon

        self._api = pyoperon
        self._table = np.asfortranarray(np.column_stack([x, y]))  # which it reads in place
        self._data, self._rows = pyoperon.Dataset(self._table), pyoperon.Range(0, len(x))
        *inputs, self._target = sorted(self._data.Variables, key=lambda variable: variable.Index)
        self._names = {f"x{variable.Index}": variable.Hash for variable in inputs}

    def parse(self, texts: Sequence[str]) -> list[Any]:
        parse, names = self._api.InfixParser.Parse, self._names
        return [parse(text, names) for text in texts]

    def allocate(self, trees: Sequence[Any]) -> np.ndarray:
        return np.empty((len(trees), len(self._table)), np.float32)

    def evaluate(self, trees: list[Any], out: np.ndarray | None = None) -> np.ndarray:
        """Return (trees, rows) predictions, computed on as many threads as ptxexpr has."""
        out = self.allocate(trees) if out is None else out
        threads = min(thread_count(), len(trees))
        self._api.EvaluateTrees(trees, self._data, self._rows, out.reshape(-1), threads)
        return out

    def with_free_constants(self, tree: Any) -> Any:
        """Freeze the tree's weights on variables, so that Operon fits what ptxexpr does."""
        nodes = tree.Nodes
        for node in nodes:
            node.Optimize = node.IsConstant
        return self._api.Tree(nodes).UpdateNodes()

    def fit(self, trees: Sequence[Any], iterations: int) -> list[tuple[Any, Any]]:
        """Fit on one thread; return each fitted tree with its summary."""
        api, problem, dispatch = self._api, self._problem(), self._api.DispatchTable()
        method = api.LMOptimizer(dispatch, problem, iterations, 0)
        optimise, rng = api.CoefficientOptimizer(method), api.RandomGenerator(0)
        return [optimise(rng, tree) for tree in trees]

    def description_lengths(self, trees: Sequence[Any], noise: float) -> list[float]:
        """Return each tree's description length, under Gaussian noise of this deviation."""
        api, problem, dispatch = self._api, self._problem(), self._api.DispatchTable()
        measure = api.MinimumDescriptionLengthEvaluator(problem, dispatch, "gauss")
        measure.Sigma, individual, lengths = [noise], api.Individual(), []
        for individual.Genotype in trees:
            lengths.append(measure(api.RandomGenerator(0), individual)[0])
        return lengths

    def _problem(self) -> Any:
        problem = self._api.Problem(self._data)
        problem.TrainingRange, problem.Target = self._rows, self._target
        problem.InputHashes = list(self._names.values())
        return problem


class Regressor:
    """Runs pyoperon's SymbolicRegressor on accuracy and length, with its constants optimised.

    It searches on a sample of the rows, and its front is then fitted to all. Columns far from 1 in
    magnitude are divided by a power of 10. The pick is by description length, as by default. That
    needs the noise's deviation, which it would take to be 1. Here it is the front's least RMSE.
    """

    def __init__(self, operators: Iterable[str], max_size: int, seconds: int, seed: int) -> None:
        from pyoperon import sklearn

        symbols = {*operators, "constant", "variable"}
        symbols |= {"square"} if "pow" in symbols else set()
        self._seed = seed
        self._search = sklearn.SymbolicRegressor(
            allowed_symbols=",".join(sorted(symbols & sklearn._KNOWN_SYMBOLS.keys())),
            objectives=["r2", "length"],
            max_length=max_size,
            population_size=min(_TREES_PER_THREAD * thread_count(), _MAX_TREES),
            optimizer_iterations=5,
            generations=10**9,
            max_evaluations=10**15,
            max_time=seconds,
            n_threads=thread_count(),
            random_state=seed,
        )

    def fit(self, x: np.ndarray, y: np.ndarray) -> Self:
        self._x_units, self._y_unit = _units(x), float(_units(y))
        x, y = x / self._x_units, y / self._y_unit
        rows = np.random.default_rng(self._seed).permutation(len(y))[:_SEARCH_ROWS]
        front, operon = self._search.fit(x[rows], y[rows]).pareto_front_, Operon(x, y)
        trees = [tree for tree, _ in operon.fit([each["tree"] for each in front], 10)]
        least = np.nanmin(checks.mse(operon.evaluate(trees), y)) ** 0.5
        lengths = operon.description_lengths(trees, max(least, _LEAST_NOISE * y.std()))
        self._tree = trees[np.argmin(np.where(np.isfinite(lengths), lengths, np.inf))]
        return self

    def predict(self, x: np.ndarray) -> np.ndarray:
        scaled = self._search.evaluate_model(self._tree, x / self._x_units)
        return self._y_unit * scaled.astype(float)

    def sympy(self) -> Any:
        import sympy

        names = [f"(x{i}/{unit})" for i, unit in enumerate(self._x_units)]
        text = self._search.get_model_string(self._tree, _DECIMALS, names)
        short = re.sub(r"\d+\.\d+", lambda number: repr(float(number[0])), text)
        return self._y_unit * sympy.sympify(short)


def _units(columns: np.ndarray) -> np.ndarray:
    """Return 1 for each column whose median magnitude is 0.01 to 100, or else its power of 10."""
    typical = np.median(abs(columns), axis=0)
    exponents = np.log10(np.where(typical > 0, typical, 1))
    return 10.0 ** np.where(abs(exponents) > 2, exponents.round(), 0)
