"""gplearn's SymbolicRegressor, with each generation scored in one batch.

gplearn's own code breeds the programs, so a seed gives the same ones. Its functions run as copies
that see other globals, and so gplearn itself is never changed.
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
from ptxexpr.frontend.from_prefix import CONSTANT_CODE, VARIABLE_CODE
from ptxexpr.integrations import _trees
from ptxexpr.ir.program import Floats
from ptxexpr.util import pickles

__all__ = ["SymbolicRegressor"]

_TESTED = ("0.4.3",)
_LOSSES = {"mean absolute error": "mae", "mse": "mse", "rmse": "rmse", "pearson": "pearson"}
_PREDICTION_BYTES = 128 * 2**20  # at a time, where they are stored


class SymbolicRegressor(genetic.SymbolicRegressor):  # type: ignore[misc]
    """Takes the arguments of `gplearn.genetic.SymbolicRegressor`, of which `n_jobs` has no effect.

    Args:
        dialect: A `px.Dialect(..., base="gplearn")` with a formula for each function that was made
            by `make_function`, under its name.
        dtype: What the programs are computed in. "float32" is faster, and finds other programs.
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
        given = locals()  # which scikit-learn needs to find in the signature, one by one
        stock = genetic.SymbolicRegressor._get_param_names()
        super().__init__(**{name: given[name] for name in stock})
        self.dialect, self.dtype, self.device = dialect, dtype, device

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> "SymbolicRegressor":
        """As gplearn's. Raises a `PtxExprError` for a function that it cannot translate."""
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
        run = _rebound(
            genetic.BaseSymbolic.fit,
            _parallel_evolve=_Evolution(reader, self.dtype, self.device),
            _partition_estimators=lambda count, _: (1, [count], [0, count]),
            Parallel=lambda **_: list,
            delayed=lambda function: function,
        )
        run(self, X, y, sample_weight)
        return self

    def predict(self, X: Any) -> Any:
        """As gplearn's, but in floats as `fit` is, where integers would wrap around."""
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
    """Compute the CRC of the program that predicts."""
    nodes = state["_program"].program if "_program" in state else []
    words = (f"{n.name}/{n.arity}" if isinstance(n, _Function) else f"{n:.17g}" for n in nodes)
    return zlib.crc32(" ".join(words).encode())


class _Reader:
    def __init__(self, dialect: DialectLike) -> None:
        if check_dialect(dialect).name != "gplearn":
            raise OptionError('dialect must be a px.Dialect with base="gplearn"')
        self._dialect, self._operators, self._codes = dialect, list[str](), dict[Any, int]()

    def __call__(self, programs: Sequence[Any]) -> Population:
        arrays = _trees.to_arrays([program.program for program in programs], self.read)
        return Population.from_prefix(*arrays, self._operators, dialect=self._dialect)

    def read(self, node: Any) -> tuple[int, float]:
        if isinstance(node, int):
            return VARIABLE_CODE, node
        if isinstance(node, float):
            return CONSTANT_CODE, node
        if node not in self._codes:
            self._operators.append(self._name(node))
            self._codes[node] = len(self._codes)
        return self._codes[node], 0

    def _name(self, node: Any) -> str:
        function = getattr(node.function, "_obj", node.function)  # out of joblib's wrapper
        stock = _function_map.get(node.name)
        if stock and stock.function is function and self._dialect == "gplearn":
            return str(node.name)
        if np.asarray(function(*np.ones((node.arity, 1)))).dtype == np.bool_:
            raise FormulaError(
                f"the function {node.name!r} gives booleans, which NumPy adds as a logical or; "
                "make it give floats"
            )
        return _trees.translate(node.name, function, node.arity, self._dialect)


class _Unscored(_Program):  # type: ignore[misc]
    """A program while it is bred, which does nothing that takes time for each row."""

    def get_all_indices(self, _: int, __: int, random_state: Any) -> tuple[slice, slice]:
        self._indices_state = random_state.get_state()
        return slice(0), slice(0)

    def raw_fitness(self, *_: object) -> None:
        return None


class _Evolution:
    """Stands in for `_parallel_evolve`, for one fit."""

    def __init__(self, reader: _Reader, dtype: DTypeLike, device: str | None) -> None:
        self._reader, self._make = reader, functools.partial(Dataset, dtype=dtype, device=device)
        self._judge: _Judge | None = None
        # Making a generator takes ten times as long as seeding one, and the numbers are the same.
        self._random = np.random.RandomState(0)
        self._breed = _rebound(
            genetic._parallel_evolve, _Program=_Unscored, check_random_state=self._seeded
        )

    def __call__(
        self, count: int, parents: Any, X: Any, y: Any, weights: Any, seeds: Any, params: Any
    ) -> list[Any]:
        self._judge = self._judge or _Judge(self._make, X, y, weights, params["_metric"])
        programs: list[Any] = self._breed(count, parents, X[:1], None, None, seeds, params)
        drawn = int(params["max_samples"] * len(X))
        for program in programs:
            program.__class__, program._n_samples, program._max_samples = _Program, len(X), drawn
            vars(program).pop("oob_fitness_", None)
        self._judge(programs, self._reader(programs), subsampled=drawn != len(X))
        return programs

    def _seeded(self, seed: int) -> np.random.RandomState:
        self._random.seed(seed)
        return self._random


class _Judge:
    """Gives programs their raw fitness: fused where ours is gplearn's, and else by its metric."""

    def __init__(
        self, make: Callable[..., Dataset], X: Any, y: Any, weights: Any, metric: Any
    ) -> None:
        self._y, self._metric = y, metric
        self._weights = np.ones(len(y)) if weights is None else weights
        same = (name for name in _LOSSES if _fitness_map[name].function is metric.function)
        self._loss = _LOSSES.get(next(same, ""))
        if self._weights.min() < 0 or not self._weights.any():
            self._loss = None
        self._data = make(X, y, weights) if self._loss else make(X)
        # To gplearn, what is not finite on a row of weight 0 is not finite.
        ignored = self._weights == 0
        self._ignored = make(X[ignored], y[ignored]) if self._loss and ignored.any() else None
        self._random = np.random.RandomState(0)

    def __call__(self, programs: list[Any], population: Population, *, subsampled: bool) -> None:
        left = np.arange(len(programs))
        if self._loss and not subsampled:
            scores = score(population, self._data, loss=self._loss)
            if self._ignored:
                scores[np.isinf(score(population, self._ignored))] = np.inf
            for program, fitness in zip(programs, abs(scores), strict=True):
                program.raw_fitness_ = fitness
            left = np.flatnonzero(~np.isfinite(scores))  # gplearn tells NaN from infinity
        step = max(_PREDICTION_BYTES // (8 * len(self._y)), 1)
        for first in range(0, len(left), step):
            members = left[first : first + step]
            predictions = evaluate(population[members], self._data).astype(np.float64, copy=False)
            for member, line in zip(members, predictions, strict=True):
                self._by_metric(programs[member], line, subsampled)

    def _by_metric(self, program: Any, predictions: Floats, subsampled: bool) -> None:
        weights = self._weights.copy()
        if subsampled:
            self._random.set_state(program._indices_state)
            unused = len(weights) - program._max_samples
            rows = sample_without_replacement(len(weights), unused, random_state=self._random)
            others = np.zeros_like(weights)
            others[rows], weights[rows] = weights[rows], 0
            program.oob_fitness_ = self._metric(self._y, predictions, others)
        program.raw_fitness_ = self._metric(self._y, predictions, weights)


def _rebound(function: Any, **names: object) -> Callable[..., Any]:
    """A copy of a function that sees these globals in place of its module's."""
    assert names.keys() <= function.__globals__.keys()
    scope = function.__globals__ | names
    return types.FunctionType(function.__code__, scope, None, function.__defaults__)
