"""The result of `fit`."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np

from ptxexpr.api import evaluation, scores
from ptxexpr.api.dataset import Dataset
from ptxexpr.api.fit_origin import Origin
from ptxexpr.api.population import Population
from ptxexpr.calls.formulas import Formulas
from ptxexpr.cuda import streams
from ptxexpr.cuda.array import DeviceArray
from ptxexpr.data.adapters import is_unnamed_matrix
from ptxexpr.data.params import on_host
from ptxexpr.data.sample import to_indices
from ptxexpr.errors import DataError, InputTypeError, OptionError, PtxExprError, host_memory
from ptxexpr.fitting.lm_step import FitStatus
from ptxexpr.fitting.uncertainty import Estimates
from ptxexpr.ir.program import Integers
from ptxexpr.options import Parameters
from ptxexpr.util import forks, pickles

_STATISTICS = "covariance", "stderr", "rank", "bic", "description_length"
# A repr has so many formulas, of so many characters, with numbers of so many digits.
_MAX_SHOWN, _MAX_LENGTH, _DIGITS = 10, 200, 6


def statistic(name: str, doc: str) -> Any:
    def get(result: "FitResult") -> Any:
        def compute() -> Any:
            values = getattr(result._cached("_estimates", result._estimate), name)
            return values if result._is_many else values[0]

        return result._cached(name, compute)

    return property(get, doc=doc)


class FitResult:
    """What `fit` found. Its arrays have a row for each formula, unless it was given just one.

    They are `DeviceArray`s under `wait=False` on a GPU, or if the Dataset is of device data. Its
    statistics are NumPy arrays, which take more passes over the Dataset when one is first asked
    for. So a result keeps its Dataset alive, and a pickle has only those that were asked for.

    Attributes:
        params: The fitted values in float64, in the order of `parameters`.
        parameters: The names that were fitted, or "constants"; or "free", if the formulas have
            their free names in different orders.
        loss: The fit's loss there, as `score` gives it.
        status: Why the fit ended, as the int8 codes of `FitStatus`.
        iterations: How many steps it tried.
        slope, intercept: Under linear scaling, the line through the predictions. Else None.
        group_params: Under `per_group`, the groups' values: (formulas, groups, len(per_group)).
            `params` has NaN in their place. Else None, as are the next two.
        per_group: The names of those parameters, or the numbers of those constants.
        groups: The groups' labels.
    """

    params: Any
    parameters: Parameters
    loss: Any
    status: Any
    iterations: Any
    slope: Any
    intercept: Any
    group_params: Any = None
    per_group: Any = None
    groups: Any = None

    # The attributes that have a row for each formula, if they are there.
    _BY_FORMULA: tuple[str, ...] = (
        "params",
        "loss",
        "status",
        "iterations",
        "slope",
        "intercept",
        *_STATISTICS,
    )
    _origin: Origin | None = None  # which a pickle lacks
    _is_replayed = False  # whether a graph writes the fields anew at each launch
    _columns: tuple[str, ...] = ()  # as in `Origin`
    _scoring: tuple[object, float | None] = "mse", None  # the fit's `loss` and `delta`

    def __init__(
        self, origin: Origin, scoring: tuple[object, float | None], /, **fields: Any
    ) -> None:
        """Take the fields from `fit`, which alone calls this."""
        vars(self).update(fields, _origin=origin, _columns=origin.columns, _scoring=scoring)
        self._is_replayed = streams.is_capturing()

    covariance = statistic(
        "covariance", "That of `params`, as SciPy's `curve_fit` gives it: (formulas, k, k)."
    )
    stderr = statistic(
        "stderr",
        "The standard errors of `params`: inf for one that the data cannot determine, and NaN for "
        "one that was held, as at a bound.",
    )
    rank = statistic("rank", "How many parameters the data determine, with any line's two.")
    bic = statistic("bic", "The Bayesian information criterion, -2·log L + rank·log n.")
    description_length = statistic(
        "description_length", "That of Bartlett, Desmond and Ferreira, in nats."
    )

    @property
    def population(self) -> Population:
        """The formulas with their fitted values in them, and any line, so that they predict y."""
        population: Population = self._cached("population", lambda: Population._of(self._model()))
        return population

    @population.setter
    def population(self, population: Population) -> None:
        vars(self)["population"] = population

    def predict(self, X: object, **keywords: Any) -> Any:
        """Evaluate the fitted formulas, with any line: (formulas, rows), or (rows,) for one.

        X and the keywords are as for `evaluate`. An array's columns are those of the fit's data.
        """
        return self._call(evaluation.evaluate, X, keywords)

    def score(
        self, data: Dataset, *, loss: object = None, delta: float | None = None, **keywords: Any
    ) -> Any:
        """Score the fitted formulas, with any line as it was fitted, by default by the fit's loss.

        The keywords, such as `rows`, are as for `px.score`.
        """
        if loss is None:
            loss, delta = self._scoring[0], self._scoring[1] if delta is None else delta
        return self._call(scores.score, data, keywords | {"loss": loss, "delta": delta})

    def to_frame(self) -> Any:
        """Return a pandas frame with a row for each formula, and named parameters as columns."""
        pandas = forks.load("pandas")
        population, (names, table) = self.population, self._naming()
        columns: dict[str, Any] = {
            "formula": _texts(population, None),
            "size": on_host(population.sizes, "sizes"),
        }
        for name in "loss", "status", "iterations", "slope", "intercept":
            if getattr(self, name) is not None:
                columns[name] = self._rows_of(name).copy()
        columns["status"] = [FitStatus(code).name for code in columns["status"]]
        values, (rows, slots) = np.full((len(names), len(table)), np.nan), (table >= 0).nonzero()
        values[table[rows, slots], rows] = self._rows_of("params")[rows, slots]
        for name, column in zip(names, values, strict=True):
            while name in columns:
                name += "_"
            columns[name] = column
        return pandas.DataFrame(columns)

    def __len__(self) -> int:
        if not self._is_many:
            raise InputTypeError("the fit of a single formula has no len() and cannot be indexed")
        return len(self.loss)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: Any) -> Self:
        """Select formulas by a slice, indices or a mask; or by an integer, as if fitted alone.

        The part has NumPy arrays of its own.
        """
        count, population = len(self), self.population
        if is_one := isinstance(index, int | np.integer):
            indices = np.array([population._check_index(index)])
        else:
            population._labels.check_mask(index, count)
            indices = to_indices(index, count, "the index")
        part, (names, table) = type(self).__new__(type(self)), self._naming()
        vars(part).update(vars(self), population=population[indices], _is_replayed=False)
        vars(part).update(_named=(names, table[indices]))
        if isinstance(estimates := vars(part).pop("_estimates", None), Estimates):
            vars(part)["_estimates"] = estimates.take(indices)
        for name in self._BY_FORMULA:
            if vars(self).get(name) is not None:
                rows = self._rows_of(name)[indices]
                vars(part)[name] = rows[0] if is_one else rows
        if is_one:
            part.status, part.iterations = FitStatus(int(part.status)), int(part.iterations)
        if self._origin:
            origin = self._origin.frozen() if self._is_replayed else self._origin
            part._origin = origin.take(indices)
        return part

    def __iter__(self) -> Iterator[Self]:
        return map(self[:].__getitem__, range(len(self)))  # which downloads the arrays just once

    def __repr__(self) -> str:
        status, loss, params = map(self._rows_of, ("status", "loss", "params"))
        (names, table), shown = self._naming(), np.arange(len(loss))
        counts = enumerate(np.bincount(status).tolist())
        head = (
            ", ".join(f"{n:,} {FitStatus(code).name}" for code, n in counts if n) or "no formulas"
        )
        if len(loss) > _MAX_SHOWN:
            is_score = isinstance(name := self._scoring[0], str) and name in ("r2", "pearson")
            shown = np.argsort(-loss if is_score else loss, kind="stable")[:_MAX_SHOWN]
            head += f"; the best {_MAX_SHOWN} are"
        lines = (
            [head]
            if self._is_many
            else [f"{FitStatus(status[0]).name}, loss {loss[0]:.{_DIGITS}g}"]
        )
        texts = _texts(self.population[shown], _DIGITS) if len(shown) else []
        for i, text in zip(shown.tolist(), texts, strict=True):
            text = text if len(text) <= _MAX_LENGTH else text[:_MAX_LENGTH] + "..."
            values = [(names[n], params[i, j]) for j, n in enumerate(table[i].tolist()) if n >= 0]
            named = ", ".join(f"{name} = {value:.{_DIGITS}g}" for name, value in values)
            if self._is_many:
                text = f"[{i}] loss {loss[i]:.{_DIGITS}g}: {text}"
            lines.append(f"{text}  ({named})" if named else text)
        return "<FitResult: " + "\n  ".join(lines) + ">"

    def __copy__(self) -> Self:
        other = type(self).__new__(type(self))
        vars(other).update(vars(self))
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copy what a pickle has, and share the data, which a pickle lacks."""
        other = type(self).__new__(type(self))
        other.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        if self._origin:
            other._origin = self._origin.frozen() if self._is_replayed else self._origin
        vars(other)["_estimates"] = vars(self).get("_estimates")
        return other

    def __getstate__(self) -> dict[str, Any]:
        fields = {
            name: value.to_numpy()[()] if isinstance(value, DeviceArray) else value
            for name, value in vars(self).items()
            if not name.startswith("_")
        }
        fields |= {"_named": self._naming(), "_columns": self._columns, "_scoring": self._scoring}
        return pickles.seal({"fields": fields | {"population": self.population}})

    def __setstate__(self, envelope: dict[str, Any]) -> None:
        with pickles.unsealed(envelope) as state:
            vars(self).update(state["fields"])

    @property
    def _is_many(self) -> bool:
        return bool(getattr(self.loss, "shape", ()))

    def _rows_of(self, name: str) -> Any:
        """Return a field on the host, with an axis for the formulas."""
        values = on_host(vars(self)[name], name)
        return values if self._is_many else values[None]

    def _cached(self, name: str, compute: Callable[[], Any]) -> Any:
        if (value := vars(self).get(name)) is None:
            with host_memory():
                value = compute()
            if not self._is_replayed:
                vars(self)[name] = value
        return value

    def _model(self) -> Formulas:
        assert self._origin
        return self._origin.model()

    def _estimate(self) -> Any:
        """Return an object that has the `_STATISTICS`."""
        if self._origin is None:
            raise DataError(
                "a pickled FitResult has no data, and so only the statistics that were asked for "
                "before; to get the others, fit again from its params with iterations=0"
            )
        return self._origin.estimate()

    def _naming(self) -> tuple[tuple[str, ...], Integers]:
        """Return what `Origin.naming` does. Old pickles do not say which names a formula has."""

        def assume_all() -> tuple[tuple[str, ...], Integers]:
            names = self.parameters if isinstance(self.parameters, tuple) else ()
            return names, np.tile(np.arange(len(names)), (len(self.population), 1))

        naming = self._cached("_named", self._origin.naming if self._origin else assume_all)
        return naming[0], naming[1]

    def _call(self, function: Callable[..., Any], data: object, keywords: dict[str, Any]) -> Any:
        """Call `evaluate` or `score` on the population, or on its one formula."""
        for name in sorted(keywords.keys() & {"params", "parameters", "dialect", "linear_scaling"}):
            raise OptionError(
                f"a FitResult keeps its formulas and their line as they were fitted, so it takes "
                f"no {name}=; pass its population to px.{function.__name__} for that"
            )
        formulas = (population := self.population)._formulas
        names = formulas.variables
        is_named = not formulas.forest and set(self._columns) & set(
            formulas.source.program.variables
        )
        if names is None and is_named and _lacks_names(data):
            names = self._columns
        if names is not None and keywords.get("variables") is None:
            keywords = keywords | {"variables": names}
        if self._is_many:
            return function(population, data, **keywords)
        return function(formulas.source, data, parameters=formulas.parameters, **keywords)


def _lacks_names(data: object) -> bool:
    """Tell whether it has several columns, and nothing but their order to know them by."""
    if not isinstance(data, Dataset):
        return is_unnamed_matrix(data)
    schema = data._open().schema
    return schema.labels is None and schema.variables is None and not schema.flat


def _texts(population: Population, digits: int | None) -> list[str]:
    """Print the formulas, with the reason in place of any that cannot be."""
    try:
        return list(population.to_text(digits=digits))
    except PtxExprError as error:
        if len(population) == 1:
            return [f"<{error}>"]
        return [_texts(each, digits)[0] for each in population]
