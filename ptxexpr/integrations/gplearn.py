"""Subclass gplearn's SymbolicRegressor to score each generation in one batch.

gplearn's own code breeds the programs, so a seed gives the same ones. Its functions run as copies
with overridden globals, so gplearn itself is never patched.
"""

import functools
import types
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import gplearn
import numpy as np
from gplearn import genetic
from gplearn._program import _Program
from gplearn.fitness import _fitness_map
from gplearn.functions import _Function, _function_map
from numpy.typing import DTypeLike
from sklearn.utils.random import sample_without_replacement
from sklearn.utils.validation import check_is_fitted, validate_data

from ptxexpr import options
from ptxexpr.api.dataset import Dataset
from ptxexpr.api.dialect import Dialect, DialectLike, check_dialect
from ptxexpr.api.evaluation import evaluate
from ptxexpr.api.population import Population
from ptxexpr.api.scores import score
from ptxexpr.data.alignment import check_order, index_of
from ptxexpr.errors import FormulaError, OptionError
from ptxexpr.frontend.check_prefix import CONSTANT_CODE, VARIABLE_CODE
from ptxexpr.integrations import _trees
from ptxexpr.ir.program import Floats
from ptxexpr.util import pickles

__all__ = ["SymbolicRegressor"]

_TESTED = ("0.4.3",)
_LOSSES = {"mean absolute error": "mae", "mse": "mse", "rmse": "rmse", "pearson": "pearson"}
_MAX_PREDICTION_BYTES = 128 * 2**20  # per batch, where the metric runs on the host


class SymbolicRegressor(genetic.SymbolicRegressor):  # type: ignore[misc]
    """Run gplearn's symbolic regression, scoring each generation in one batch.

    It takes the arguments of `gplearn.genetic.SymbolicRegressor`, of which `n_jobs` has no effect.

    Args:
        dialect: A `px.Dialect(..., base="gplearn")` with a formula for each function that was made
            by `make_function`, under its name.
        dtype: The precision of evaluation. "float32" is faster, and finds different programs.
        device: As for `px.Dataset`.
    """

    def __init__(
        self,
        *,
        population_size: int = 1000,
        generations: int = 20,
        tournament_size: int = 20,
        stopping_criteria: float = 0.0,
        const_range: tuple[float, float] | None = (-1.0, 1.0),
        init_depth: tuple[int, int] = (2, 6),
        init_method: str = "half and half",
        function_set: Sequence[Any] = ("add", "sub", "mul", "div"),
        metric: Any = "mean absolute error",
        parsimony_coefficient: float | str = 0.001,
        p_crossover: float = 0.9,
        p_subtree_mutation: float = 0.01,
        p_hoist_mutation: float = 0.01,
        p_point_mutation: float = 0.01,
        p_point_replace: float = 0.05,
        max_samples: float = 1.0,
        feature_names: Sequence[str] | None = None,
        warm_start: bool = False,
        low_memory: bool = False,
        n_jobs: int = 1,
        verbose: int = 0,
        random_state: Any = None,
        dialect: Dialect | None = None,
        dtype: DTypeLike = "float64",
        device: str | None = None,
    ) -> None:
        arguments = locals()  # scikit-learn requires each argument to be named in the signature.
        stock = genetic.SymbolicRegressor._get_param_names()
        super().__init__(**{name: arguments[name] for name in stock})
        self.dialect, self.dtype, self.device = dialect, dtype, device

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> "SymbolicRegressor":
        """Fit as gplearn does. Raise a `PtxExprError` for a function that cannot be translated."""
        if gplearn.__version__ not in _TESTED:
            raise OptionError(
                f"this relies on private functions of gplearn {' or '.join(_TESTED)}, but "
                f"{gplearn.__version__} is installed"
            )
        options.Settings.of(self.dtype, self.device)
        given = {"X": X, "y": y, "sample_weight": sample_weight}
        check_order((name, index_of(value)) for name, value in given.items())
        reader = _Reader(self.dialect or "gplearn")
        for function in self.function_set:
            if isinstance(function, _Function):
                reader.read(function)
        run = _with_globals(
            genetic.BaseSymbolic.fit,
            _parallel_evolve=_Evolution(reader, self.dtype, self.device),
            _partition_estimators=lambda count, _: (1, [count], [0, count]),
            Parallel=lambda **_: list,
            delayed=lambda function: function,
        )
        run(self, X, y, sample_weight)
        return self

    def predict(self, X: Any) -> Any:
        """Predict as gplearn does, but convert X to floats as `fit` does: integers would wrap."""
        check_is_fitted(self, "_program")
        X = validate_data(self, X, reset=False, dtype=(np.float64, np.float32))
        return self._program.execute(X)

    def __getstate__(self) -> dict[str, Any]:
        """Leave the state to the caller's pickler, as it may hold the user's own functions."""
        state = super().__getstate__()
        return {**state, "_ptxexpr_version": pickles.FORMAT, "_ptxexpr_crc32": _checksum(state)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        pickles.check_format(version := (state := dict(state)).pop("_ptxexpr_version"))
        if version > 1 and state.pop("_ptxexpr_crc32", None) != _checksum(state):
            raise pickles.unreadable("its checksum does not match")
        super().__setstate__(state)


def _checksum(state: dict[str, Any]) -> int:
    """Compute the CRC-32 of the best program, which `predict` runs."""
    nodes = state["_program"].program if "_program" in state else []
    tokens = (f"{n.name}/{n.arity}" if isinstance(n, _Function) else f"{n:.17g}" for n in nodes)
    return zlib.crc32(" ".join(tokens).encode())


class _Reader:
    """Convert gplearn programs to a `Population`, by way of prefix arrays."""

    def __init__(self, dialect: DialectLike) -> None:
        if check_dialect(dialect).name != "gplearn":
            raise OptionError('dialect must be a px.Dialect with base="gplearn"')
        self._dialect, self._operators, self._codes = dialect, list[str](), dict[Any, int]()

    def __call__(self, programs: Sequence[Any]) -> Population:
        arrays = _trees.to_arrays([program.program for program in programs], self.read)
        return Population.from_prefix(*arrays, self._operators, dialect=self._dialect)

    def read(self, node: Any) -> tuple[int, float]:
        """Return a node's prefix code and value, registering its operator on first use."""
        if isinstance(node, int):
            return VARIABLE_CODE, node
        if isinstance(node, float):
            return CONSTANT_CODE, node
        if node not in self._codes:
            self._operators.append(self._name(node))
            self._codes[node] = len(self._codes)
        return self._codes[node], 0

    def _name(self, node: Any) -> str:
        """Return the name of the dialect's operator that computes a gplearn function."""
        function = getattr(node.function, "_obj", node.function)  # Remove joblib's wrapper.
        stock = _function_map.get(node.name)
        if stock and stock.function is function and self._dialect == "gplearn":
            return str(node.name)
        if np.asarray(function(*np.ones((node.arity, 1)))).dtype == np.bool_:
            raise FormulaError(
                f"the function {node.name!r} gives booleans, which NumPy adds as a logical or; "
                "make it give floats"
            )
        return _trees.translate(node.name, function, node.arity, self._dialect)


class _UnscoredProgram(_Program):  # type: ignore[misc]
    """Replace `_Program` during breeding, skipping its per-row sampling and scoring."""

    def get_all_indices(self, _: int, __: int, random_state: Any) -> tuple[slice, slice]:
        self._indices_state = random_state.get_state()
        return slice(0), slice(0)

    def raw_fitness(self, *_: object) -> None:
        return None


class _Evolution:
    """Replace gplearn's `_parallel_evolve` for one fit: breed a generation, then score it."""

    def __init__(self, reader: _Reader, dtype: DTypeLike, device: str | None) -> None:
        self._reader, self._make = reader, functools.partial(Dataset, dtype=dtype, device=device)
        self._evaluator: _FitnessEvaluator | None = None
        # Reseeding one generator gives the same numbers as a new one, in a tenth of the time.
        self._random = np.random.RandomState(0)
        self._breed = _with_globals(
            genetic._parallel_evolve, _Program=_UnscoredProgram, check_random_state=self._reseed
        )

    def __call__(
        self, count: int, parents: Any, X: Any, y: Any, weights: Any, seeds: Any, params: Any
    ) -> list[Any]:
        self._evaluator = self._evaluator or _FitnessEvaluator(
            self._make, X, y, weights, params["_metric"]
        )
        programs: list[Any] = self._breed(count, parents, X[:1], None, None, seeds, params)
        n_drawn = int(params["max_samples"] * len(X))
        for program in programs:
            program.__class__, program._n_samples, program._max_samples = _Program, len(X), n_drawn
            vars(program).pop("oob_fitness_", None)
        self._evaluator(programs, self._reader(programs), subsampled=n_drawn != len(X))
        return programs

    def _reseed(self, seed: int) -> np.random.RandomState:
        self._random.seed(seed)
        return self._random


class _FitnessEvaluator:
    """Set raw fitness with a fused loss where one matches gplearn's metric, else on the host."""

    def __init__(
        self, make: Callable[..., Dataset], X: Any, y: Any, weights: Any, metric: Any
    ) -> None:
        self._y, self._metric = y, metric
        self._weights = np.ones(len(y)) if weights is None else weights
        matching = (name for name in _LOSSES if _fitness_map[name].function is metric.function)
        self._loss = _LOSSES.get(next(matching, ""))
        if self._weights.min() < 0 or not self._weights.any():
            self._loss = None
        self._data = make(X, y, weights) if self._loss else make(X)
        # In gplearn, a non-finite prediction spoils the fitness even on a row of weight 0.
        zero_weight = self._weights == 0
        self._zero_weight_data = (
            make(X[zero_weight], y[zero_weight]) if self._loss and zero_weight.any() else None
        )
        self._random = np.random.RandomState(0)

    def __call__(self, programs: list[Any], population: Population, *, subsampled: bool) -> None:
        remaining = np.arange(len(programs))
        if self._loss and not subsampled:
            scores = score(population, self._data, loss=self._loss)
            if self._zero_weight_data:
                scores[np.isinf(score(population, self._zero_weight_data))] = np.inf
            for program, fitness in zip(programs, abs(scores), strict=True):
                program.raw_fitness_ = fitness
            remaining = np.flatnonzero(~np.isfinite(scores))  # gplearn distinguishes NaN from inf.
        step = max(_MAX_PREDICTION_BYTES // (8 * len(self._y)), 1)
        for first in range(0, len(remaining), step):
            indices = remaining[first : first + step]
            predictions = evaluate(population[indices], self._data).astype(np.float64, copy=False)
            for index, row in zip(indices, predictions, strict=True):
                self._apply_metric(programs[index], row, subsampled)

    def _apply_metric(self, program: Any, predictions: Floats, subsampled: bool) -> None:
        """Set one program's fitness by calling gplearn's metric on its (rows,) predictions."""
        weights = self._weights.copy()
        if subsampled:
            self._random.set_state(program._indices_state)
            oob_count = len(weights) - program._max_samples
            rows = sample_without_replacement(len(weights), oob_count, random_state=self._random)
            oob_weights = np.zeros_like(weights)
            oob_weights[rows], weights[rows] = weights[rows], 0
            program.oob_fitness_ = self._metric(self._y, predictions, oob_weights)
        program.raw_fitness_ = self._metric(self._y, predictions, weights)


def _with_globals(function: Any, **names: object) -> Callable[..., Any]:
    """Return a copy of `function` in which `names` override the globals of its module."""
    assert names.keys() <= function.__globals__.keys()
    scope = function.__globals__ | names
    return types.FunctionType(function.__code__, scope, None, function.__defaults__)
