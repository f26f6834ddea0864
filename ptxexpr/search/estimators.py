"""Define the scikit-learn estimators, which find a formula and then predict by its text."""

import math
import time
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_array, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

import ptxexpr as px
from ptxexpr import options
from ptxexpr.api.dialect import DialectLike
from ptxexpr.data.alignment import check_order, index_of
from ptxexpr.errors import (
    DataError,
    FormulaError,
    InputTypeError,
    MemberError,
    OptionError,
    listing,
)
from ptxexpr.ir.program import Floats
from ptxexpr.losses.builtin import LOSSES
from ptxexpr.search import cluster
from ptxexpr.search.extra import load
from ptxexpr.search.island import Island
from ptxexpr.search.model import Model
from ptxexpr.search.problem import DEFAULT_OPERATORS, Problem
from ptxexpr.search.run import Limits, Outcome, Start, evolve, progress_bar
from ptxexpr.util import forks, pickles
from ptxexpr.util.scalars import is_real

_MAX_PLOTTED_ROWS = 2000
# Under these losses the search finds a function of y's mean, which a regressor's formula undoes.
_INVERSE_LINKS = {
    "poisson": "plain_exp({})",
    "log_loss": "plain_div(1, plain_add(1, plain_exp(-({}))))",
}
_WARNINGS = {
    "time_limit": "time_limit ended the search after {} of its generations, so it will not repeat",
    "workers_lost": "the Dask cluster was lost after {} generations; this is the front so far",
}


class _Search(BaseEstimator):  # type: ignore[misc]
    """Searches for a front of formulas, and gives any of them as numbers, sympy or LaTeX."""

    _front: list[Model]  # as it is shown and evaluated
    _found: list[str]  # its formulas as the search has them, for a warm start

    def __init__(
        self,
        *,
        operators: Sequence[str] | None = None,
        dialect: DialectLike = None,
        max_size: int = 30,
        loss: object = "mse",
        delta: float | None = None,
        time_limit: float | None = 10,
        generations: int | None = None,
        guesses: Iterable[object] = (),
        warm_start: bool = False,
        random_state: Any = None,
        device: str | None = None,
        progress: bool | None = None,
    ) -> None:
        self.operators, self.dialect, self.max_size = operators, dialect, max_size
        self.loss, self.delta = loss, delta
        self.time_limit, self.generations = time_limit, generations
        self.guesses, self.warm_start, self.random_state = guesses, warm_start, random_state
        self.device, self.progress = device, progress

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Search for formulas of X, which is (rows, columns), that predict y, which is (rows,)."""
        limits = self._check_limits()
        is_warm = options.check_flag(self.warm_start, "warm_start") and hasattr(self, "_front")
        if not is_warm:  # the old formulas must not outlive their columns, even if this call fails
            self.__dict__.pop("_front", None)
            self._labels = _labels_of(X)
        check_order([("X", index_of(X)), ("y", index_of(y)), ("weights", index_of(sample_weight))])
        self._check_labels(X)
        for name, dtype in X.dtypes.items() if isinstance(X, pd.DataFrame) else ():
            if dtype.kind in "mM":
                raise DataError(f"the column {name!r} holds times; convert them to numbers first")
        X, y = validate_data(self, X, y, reset=not is_warm, dtype=np.float64)
        weights = _check_weights(sample_weight, len(X))
        problem = self._pose(X, self._to_targets(y, weights, is_warm), weights)
        try:
            guesses = self._read(self.guesses, self.dialect).to_text()
        except (FormulaError, DataError, InputTypeError) as error:
            raise type(error)(f"guesses: {error}") from None
        start = Start(guesses, self._found if is_warm else ())
        outcome = self._search(problem, start, limits.before_front(len(X)))

        self._dialect, self._found = self.dialect, [model.formula for model in outcome.front]
        self._front = [self._as_predicting(model) for model in outcome.front]
        self.best_index_ = int(np.argmin([model.description_length for model in outcome.front]))
        self.n_generations_, self.stop_reason_ = outcome.generations, outcome.reason
        rows = np.arange(len(X)) if weights is None else np.flatnonzero(weights)
        rows = np.random.default_rng(0).choice(rows, min(len(rows), _MAX_PLOTTED_ROWS), False)
        self._plotted = X[rows], y[rows]
        is_planned = outcome.reason == "time_limit" and limits.generations is None
        if outcome.reason in _WARNINGS and not is_planned:
            message = _WARNINGS[outcome.reason].format(outcome.generations)
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return self

    @property
    def equations_(self) -> Any:
        """Return the front as a new frame, with a row for each size that beats all smaller ones."""
        check_is_fitted(self)
        return pd.DataFrame(self._front)[["size", "loss", "description_length", "formula"]]

    def sympy(self, index: int | None = None) -> Any:
        """Return the chosen formula, or a row of `equations_`, over the columns' symbols."""
        formula = self._front_at(index).formula
        expr = self._read([formula], self._dialect).to_sympy(0).doit()
        columns = dict(zip(self._names(), self._columns(), strict=True))
        return expr.xreplace({x: type(x)(columns[x.name]) for x in expr.free_symbols})

    def latex(self, index: int | None = None) -> str:
        """Return what `sympy` does as LaTeX, for math mode."""
        return str(forks.load("ptxexpr.frontend.latex").to_latex(self.sympy(index)))

    def plot(self, X: Any = None, y: Any = None, *, index: int | None = None) -> Any:
        """Draw the front, and the fit of one formula to X and y; return the Matplotlib figure.

        The default is a sample of the training rows. A pickle lacks them, so it needs X and y.
        """
        model, plot = self._front_at(index), load("plot")
        if (X is None) != (y is None):
            raise DataError("plot takes both X and y, or neither")
        rows = getattr(self, "_plotted", None)
        if X is not None:
            check_order([("X", index_of(X)), ("y", index_of(y))])
            self._check_labels(X)
            rows = validate_data(self, X, y, reset=False, dtype=np.float64)
        figure = plot.draw(self._front, self._front.index(model), 2 if rows else 1)
        if rows:
            self._draw_fit(plot, figure.axes[1], self._evaluate(model, rows[0]), rows[1])
        return figure

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_front")

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_plotted"}
        if "_front" in state:
            state["_front"] = [model._asdict() for model in self._front]
        return pickles.seal(state)

    def __setstate__(self, envelope: dict[str, Any]) -> None:
        with pickles.unsealed(envelope) as state:
            if "_front" in state:
                state["_front"] = [Model(**fields) for fields in state["_front"]]
            self.__dict__.update(state)

    def _to_targets(self, y: Any, weights: Floats | None, is_warm: bool) -> Floats:
        """Convert y to the numbers that the loss takes."""
        raise NotImplementedError

    def _draw_fit(self, plot: Any, axes: Any, values: Floats, y: Any) -> None:
        raise NotImplementedError

    def _as_predicting(self, model: Model) -> Model:
        """Turn a formula that the search has found into the one that is shown and evaluated."""
        return model

    def _check_limits(self) -> Limits:
        seconds: Any = math.inf if self.time_limit is None else self.time_limit
        if isinstance(seconds, bool) or not (is_real(seconds) and seconds > 0):
            raise OptionError(f"time_limit must be None or seconds above 0, not {seconds!r}")
        if self.generations is not None and not options.check_count(
            self.generations, "generations"
        ):
            raise OptionError("generations must be None or at least 1")
        return Limits(time.monotonic() + float(seconds), self.generations)

    def _check_labels(self, X: Any) -> None:
        """Refuse reordered columns, as scikit-learn does only if their labels are text."""
        labels = _labels_of(X)
        expected = self._labels or [str(i) for i in range(len(labels))]
        is_reordered = labels != expected and sorted(labels) == sorted(expected)
        if is_reordered and not hasattr(self, "feature_names_in_"):
            raise DataError(f"X's columns must be in their order in fit: {listing(expected)}")

    def _pose(self, X: Floats, targets: Floats, weights: Floats | None) -> Problem:
        operators = DEFAULT_OPERATORS if self.operators is None else self.operators
        if isinstance(operators, str | set | frozenset) or not isinstance(operators, Iterable):
            raise InputTypeError("operators must be a list of names, in order")
        return Problem(
            X=X,
            y=targets,
            weights=weights,
            names=self._names(),
            operators=tuple(operators),
            dialect=self.dialect,
            max_size=options.check_count(self.max_size, "max_size"),
            loss=self.loss,
            delta=self.delta,
        )

    def _search(self, problem: Problem, start: Start, limits: Limits) -> Outcome:
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        is_shown = None if self.progress is None else options.check_flag(self.progress, "progress")
        options.check_device(self.device)
        with progress_bar(limits, is_shown) as report:
            if (client := cluster.current_client()) is None:
                return evolve(Island(problem, seed, self.device), start, limits, report)
            return cluster.evolve_on_cluster(
                client, problem, seed, self.device, start, limits, report
            )

    def _columns(self) -> list[str]:
        """Return the columns' names. A frame's labels that are whole numbers give x0, x1, ..."""
        is_numbered = self._labels and all(map(str.isdecimal, self._labels))
        numbered = [f"x{i}" for i in (self._labels if is_numbered else range(self.n_features_in_))]
        return list(map(str, getattr(self, "feature_names_in_", numbered)))

    def _names(self) -> tuple[str, ...]:
        """Return the columns' names in formulas, whose text cannot hold a backtick."""
        names = [name.replace("`", "'") for name in self._columns()]
        return options.check_names(names, "X") or ()

    def _read(self, formulas: Iterable[object], dialect: DialectLike) -> px.Population:
        return px.Population(formulas, variables=self._names(), dialect=dialect)

    def _front_at(self, index: int | None) -> Model:
        check_is_fitted(self)
        if index is None:
            return self._front[self.best_index_]
        if isinstance(index, bool) or not isinstance(index, int | np.integer):
            raise InputTypeError(f"index must be an integer, not a {type(index).__name__}")
        if not -len(self._front) <= index < len(self._front):
            raise MemberError(f"equations_ has {len(self._front)} rows, and no row {index}")
        return self._front[index]

    def _evaluate(self, model: Model, X: Floats) -> Floats:
        names, dialect = self._names(), self._dialect
        return np.asarray(
            px.evaluate(
                model.formula, X, variables=names, dialect=dialect, dtype="float64", device="cpu"
            )
        )

    def _values(self, X: Any, index: int | None) -> Floats:
        """Check X against the columns of the fit, and evaluate a formula on it."""
        model = self._front_at(index)
        self._check_labels(X)
        return self._evaluate(model, validate_data(self, X, reset=False, dtype=np.float64))


class SymbolicRegressor(RegressorMixin, _Search):  # type: ignore[misc]
    """Find a short formula that predicts a number.

    Args:
        operators: The names or signs that formulas are made of, the dialect's own included.
        dialect: As for `px.Population`.
        max_size: The most nodes in a formula.
        loss: Any that `px.fit` takes.
        delta: For loss="huber".
        time_limit: The seconds for the whole of `fit`, or None. At least one generation runs.
        generations: Stop after so many. With a `random_state`, the search then repeats exactly.
        guesses: Strings or sympy expressions to start from.
        warm_start: Also start from the front of the last fit.
        random_state: As in scikit-learn.
        device: Where to search; on a Dask cluster, on each worker. Predictions are the CPU's.
        progress: Whether to show a bar. By default only on a terminal or in a notebook.
    """

    __module__ = "ptxexpr.search"  # which pickles name

    def predict(self, X: Any, index: int | None = None) -> Floats:
        """Evaluate the chosen formula, or a row of `equations_`, on each row of X: (rows,)."""
        return self._values(X, index)

    def _to_targets(self, y: Any, weights: Floats | None, is_warm: bool) -> Floats:
        return np.asarray(check_array(y, ensure_2d=False, dtype=np.float64, input_name="y"))

    def _as_predicting(self, model: Model) -> Model:
        if not (link := _INVERSE_LINKS.get(str(self.loss))):
            return model
        formula = self._read([link.format(model.formula)], self.dialect).to_text(0)
        return model._replace(formula=formula)

    def _draw_fit(self, plot: Any, axes: Any, values: Floats, y: Any) -> None:
        plot.draw_regression(axes, values, y.astype(np.float64))


class SymbolicClassifier(ClassifierMixin, _Search):  # type: ignore[misc]
    """Find a short formula for the logit of the second of two labels, in sorted order.

    It takes the arguments of `SymbolicRegressor`. `loss` is "log_loss", or a formula in the logit
    `prediction` and in `target`, which is 0 or 1.
    """

    __module__ = "ptxexpr.search"

    def __init__(
        self,
        *,
        operators: Sequence[str] | None = None,
        dialect: DialectLike = None,
        max_size: int = 30,
        loss: object = "log_loss",
        delta: float | None = None,
        time_limit: float | None = 10,
        generations: int | None = None,
        guesses: Iterable[object] = (),
        warm_start: bool = False,
        random_state: Any = None,
        device: str | None = None,
        progress: bool | None = None,
    ) -> None:
        super().__init__(
            operators=operators,
            dialect=dialect,
            max_size=max_size,
            loss=loss,
            delta=delta,
            time_limit=time_limit,
            generations=generations,
            guesses=guesses,
            warm_start=warm_start,
            random_state=random_state,
            device=device,
            progress=progress,
        )

    def decision_function(self, X: Any, index: int | None = None) -> Floats:
        """Evaluate the chosen formula, or a row of `equations_`: the logits, as (rows,)."""
        return self._values(X, index)

    def predict_proba(self, X: Any, index: int | None = None) -> Floats:
        """Return the probability of each of `classes_`: (rows, 2)."""
        return np.asarray(expit(np.outer(self._values(X, index), [-1, 1])))

    def predict(self, X: Any, index: int | None = None) -> Any:
        """Return each row's likelier label: (rows,). Raise where the formula has no value."""
        logits = self._values(X, index)
        if len(rows := np.flatnonzero(np.isnan(logits))):
            raise DataError(
                f"the formula is NaN on the rows {listing(map(str, rows))}, so they have no label; "
                "decision_function gives NaN there"
            )
        return self.classes_[(logits > 0).astype(int)]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def _to_targets(self, y: Any, weights: Floats | None, is_warm: bool) -> Floats:
        if str(self.loss) in LOSSES.keys() - {"log_loss"}:
            raise OptionError(f"loss={self.loss!r} is not for a logit; use 'log_loss' or a formula")
        check_classification_targets(y)
        classes = np.unique(y if weights is None else y[weights > 0])
        if len(classes) != 2:
            found = f"{len(classes)} class{'es' * (len(classes) > 1)}: {listing(map(str, classes))}"
            raise DataError(f"Only binary classification is supported. y has {found}")
        if is_warm and not np.array_equal(classes, self.classes_):
            raise DataError(f"warm_start needs the labels of the last fit, {self.classes_}")
        self.classes_: Any = classes
        return np.asarray(y == classes[1], np.float64)

    def _draw_fit(self, plot: Any, axes: Any, values: Floats, y: Any) -> None:
        plot.draw_classes(axes, expit(values), y, self.classes_)


def _labels_of(X: Any) -> list[str]:
    return list(map(str, X.columns)) if isinstance(X, pd.DataFrame) else []


def _check_weights(weights: Any, rows: int) -> Floats | None:
    if weights is None:
        return None
    checked = np.asarray(
        check_array(weights, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    )
    if checked.shape != (rows,):
        raise DataError(f"sample_weight has the shape {checked.shape}, but X has {rows} rows")
    if (checked < 0).any() or not checked.any():
        raise DataError("sample_weight must have no negative weight, and must not be all zero")
    return checked
