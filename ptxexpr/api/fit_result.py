"""The result of `fit`."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeAlias

import numpy as np

from ptxexpr.api import display, evaluation, scores
from ptxexpr.api.call import outline
from ptxexpr.api.dataset import Dataset
from ptxexpr.api.fit_origin import Origin
from ptxexpr.api.population import Population
from ptxexpr.calls.formulas import Formulas
from ptxexpr.cuda import streams
from ptxexpr.cuda.array import DeviceArray
from ptxexpr.data.adapters import Naming
from ptxexpr.data.params import on_host
from ptxexpr.data.sample import to_indices
from ptxexpr.errors import DataError, InputTypeError, OptionError, PtxExprError, host_memory
from ptxexpr.fitting.status import FitStatus
from ptxexpr.fitting.uncertainty import Estimates
from ptxexpr.frontend.dialects import PLAIN
from ptxexpr.ir.program import Integers
from ptxexpr.losses.builtin import LOSSES
from ptxexpr.options import Parameters
from ptxexpr.util import forks, pickles

Names: TypeAlias = tuple[tuple[str, ...], Integers]  # as `Origin.naming` gives them

# The fields that have a row for each formula, unless they are None.
_BY_FORMULA = "params", "loss", "status", "iterations", "slope", "intercept", "group_params"
_STATISTICS = "covariance", "stderr", "group_stderr", "rank", "bic", "description_length"


@dataclass
class _State:
    """Holds all that a result has besides its public fields."""

    scoring: tuple[object, float | None]  # the fit's `loss` and `delta`
    columns: tuple[str, ...]  # as in `Origin`
    origin: Origin | None = None  # which a pickle lacks
    is_replayed: bool = False  # whether a graph writes the fields anew at each launch
    # These are made on demand.
    population: Population | None = None
    names: Names | None = None
    estimates: Estimates | None = None
    statistics: dict[str, Any] = field(default_factory=dict)  # those that were asked for

    def lasting_origin(self) -> Origin | None:
        return self.origin.frozen() if self.origin and self.is_replayed else self.origin

    def cache(self) -> "_State":
        """Return where to keep what is made on demand: nowhere, if a graph would outdate it."""
        return replace(self, statistics={}) if self.is_replayed else self


def statistic(name: str, doc: str) -> Any:
    def get(result: "FitResult") -> Any:
        if name not in (state := result._state.cache()).statistics:
            with host_memory():
                state.estimates = state.estimates or result._estimate()
                values = getattr(state.estimates, name)
            state.statistics[name] = values if result._is_many else values[0]
        return state.statistics[name]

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

    def __init__(
        self, origin: Origin, scoring: tuple[object, float | None], /, **fields: Any
    ) -> None:
        """Take the fields from `fit`, which alone calls this."""
        vars(self).update(fields)
        self._state = _State(scoring, origin.columns, origin, streams.is_capturing())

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
        if (state := self._state.cache()).population is None:
            assert state.origin
            with host_memory():
                state.population = Population._of(self._model(state.origin))
        return state.population

    @population.setter
    def population(self, population: Population) -> None:
        self._state.population = population

    def predict(self, X: object, **keywords: Any) -> Any:
        """Evaluate the fitted formulas, with any line: (formulas, rows), or (rows,) for one.

        X and the keywords are as for `evaluate`. An array's columns are those of the fit's data.
        """
        return self._call(evaluation.evaluate, X, keywords)

    def score(
        self, data: Dataset, *, loss: object = None, delta: float | None = None, **keywords: Any
    ) -> Any:
        """Score the fitted formulas, with any line as it was fitted, by default by the fit's loss.

        Huber's `delta` is by default the fit's. The other keywords are as for `px.score`.
        """
        loss, delta = self._scoring(loss, delta)
        return self._call(scores.score, data, keywords | {"loss": loss, "delta": delta})

    def to_frame(self) -> Any:
        """Return a pandas frame with a row for each formula, and named parameters as columns."""
        pandas = forks.load("pandas")
        population, (names, table) = self.population, self._naming()
        columns: dict[str, Any] = {
            "formula": _texts(population),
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

        def take(values: Any) -> Any:
            return values[indices][0] if is_one else values[indices]

        part, state, (names, table) = copy.copy(self), self._state, self._naming()
        for name in _BY_FORMULA:
            if getattr(self, name) is not None:
                setattr(part, name, take(self._rows_of(name)))
        if is_one:
            part.status, part.iterations = FitStatus(int(part.status)), int(part.iterations)
        origin = state.lasting_origin()
        part._state = _State(
            state.scoring,
            state.columns,
            origin and origin.take(indices),
            population=population[indices],
            names=(names, table[indices]),
            estimates=state.estimates and state.estimates.take(indices),
            statistics={name: take(values) for name, values in state.statistics.items()},
        )
        return part

    def __iter__(self) -> Iterator[Self]:
        return map(self[:].__getitem__, range(len(self)))  # which downloads the arrays just once

    def __repr__(self) -> str:
        return self._summary().text()

    def _repr_html_(self) -> str:
        return self._summary().html()

    def _summary(self) -> display.Summary:
        status, loss, params = map(self._rows_of, ("status", "loss", "params"))
        (names, table), shown = self._naming(), np.arange(len(loss))
        counts = enumerate(np.bincount(status).tolist())
        title = ", ".join(f"{n:,} {FitStatus(code).name}" for code, n in counts if n)
        if len(loss) > display.MAX_SHOWN:
            name = self._state.scoring[0]
            is_score = isinstance(name, str) and name in LOSSES and LOSSES[name].worst < 0
            shown = np.argsort(-loss if is_score else loss, kind="stable")[: display.MAX_SHOWN]
            title += f"; the best {display.MAX_SHOWN} are"
        if not self._is_many:
            title = f"{FitStatus(status[0]).name}, loss {loss[0]:.{display.DIGITS}g}"
        texts = display.texts(self.population[shown]._formulas.source)
        rows, lines, form = [], [], f".{display.DIGITS}g"
        for i, text in zip(shown.tolist(), texts, strict=True):
            values = [(names[n], params[i, j]) for j, n in enumerate(table[i].tolist()) if n >= 0]
            named = ", ".join(f"{name} = {value:{form}}" for name, value in values)
            rows.append((str(i), f"{loss[i]:{form}}", FitStatus(status[i]).name, text, named))
            line = f"[{i}] loss {loss[i]:{form}}: {text}" if self._is_many else text
            lines.append(f"{line}  ({named})" if named else line)
        header = "", "loss", "status", "formula", "parameters"
        return display.Summary(f"FitResult: {title or 'no formulas'}", header, rows, lines)

    def __copy__(self) -> Self:
        other = type(self).__new__(type(self))
        vars(other).update(vars(self))
        other._state = replace(self._state, statistics=dict(self._state.statistics))
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copy what a pickle has, and share the data, which a pickle lacks."""
        other = type(self).__new__(type(self))
        other.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        other._state.origin = self._state.lasting_origin()
        other._state.estimates = self._state.estimates
        return other

    def __getstate__(self) -> dict[str, Any]:
        fields = {
            name: value.to_numpy()[()] if isinstance(value, DeviceArray) else value
            for name, value in vars(self).items()
            if not name.startswith("_")
        }
        state = self._state
        fields |= {"_named": self._naming(), "_columns": state.columns, "_scoring": state.scoring}
        return pickles.seal({"fields": fields | state.statistics | {"population": self.population}})

    def __setstate__(self, envelope: dict[str, Any]) -> None:
        with pickles.unsealed(envelope) as state:
            fields = dict(state["fields"])
            self._state = _State(
                fields.pop("_scoring", ("mse", None)),
                fields.pop("_columns", ()),
                population=fields.pop("population"),
                names=fields.pop("_named", None),
                statistics={name: fields.pop(name) for name in _STATISTICS if name in fields},
            )
            vars(self).update(fields)

    @property
    def _is_many(self) -> bool:
        return bool(getattr(self.loss, "shape", ()))

    def _rows_of(self, name: str) -> Any:
        """Return a field on the host, with an axis for the formulas."""
        values = on_host(getattr(self, name), name)
        return values if self._is_many else values[None]

    def _scoring(self, loss: object, delta: float | None) -> tuple[object, float | None]:
        """Fill in the fit's loss, and its delta wherever that loss is used."""
        own_loss, own_delta = self._state.scoring
        if loss is None or (isinstance(loss, str) and loss == own_loss):
            return own_loss, own_delta if delta is None else delta
        return loss, delta

    def _model(self, origin: Origin) -> Formulas:
        return origin.model()

    def _estimate(self) -> Estimates:
        if self._state.origin is None:
            raise DataError(
                "a pickled FitResult has no data, and so only the statistics that were asked for "
                "before; to get the others, fit again from its params with iterations=0"
            )
        return self._state.origin.estimate()

    def _naming(self) -> Names:
        state = self._state.cache()
        if state.names is None and state.origin:
            with host_memory():
                state.names = state.origin.naming()
        if state.names is None:  # Old pickles do not say which names a formula has.
            names = self.parameters if isinstance(self.parameters, tuple) else ()
            state.names = names, np.tile(np.arange(len(names)), (len(self.population), 1))
        return state.names

    def _call(self, function: Callable[..., Any], data: object, keywords: dict[str, Any]) -> Any:
        """Call `evaluate` or `score` on the population, or on its one formula."""
        for name in sorted(keywords.keys() & {"params", "parameters", "dialect", "linear_scaling"}):
            raise OptionError(
                f"a FitResult keeps its formulas and their line as they were fitted, so it takes "
                f"no {name}=; pass its population to px.{function.__name__} for that"
            )
        formulas = (population := self.population)._formulas
        if keywords.get("variables") is None:
            names, columns = formulas.variables, self._state.columns
            is_named = not formulas.forest and set(columns) & set(formulas.source.program.variables)
            if names is None and is_named and outline(data, Naming(None, PLAIN)).is_unnamed:
                names = columns
            keywords = keywords if names is None else keywords | {"variables": names}
        if self._is_many:
            return function(population, data, **keywords)
        return function(formulas.source, data, parameters=formulas.parameters, **keywords)


def _texts(population: Population) -> list[str]:
    """Print the formulas, with the reason in place of any that cannot be."""
    try:
        return list(population.to_text())
    except PtxExprError as error:
        if len(population) == 1:
            return [f"<{error}>"]
        return [_texts(each)[0] for each in population]
