"""The result of `fit`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ptxexpr.api.population import Population
from ptxexpr.calls.formulas import Formulas
from ptxexpr.cuda import streams
from ptxexpr.cuda.array import DeviceArray
from ptxexpr.data.params import on_host
from ptxexpr.errors import host_memory
from ptxexpr.fitting.lm_step import FitStatus
from ptxexpr.options import Parameters
from ptxexpr.util import pickles


class FitResult:
    """What `fit` found. Its arrays have a row for each formula, unless it was given just one.

    They are `DeviceArray`s under `wait=False` on a GPU, or if the Dataset is of device data.

    Attributes:
        params: The fitted values in float64, in the order of `parameters`.
        parameters: The names that were fitted, or "constants".
        loss: The weighted mean squared error there, as `score` gives it.
        status: Why the fit ended, as the int8 codes of `FitStatus`.
        iterations: How many steps it tried.
        slope, intercept: Under linear scaling, the line through the predictions. Else None.
    """

    params: Any
    parameters: Parameters
    loss: Any
    status: Any
    iterations: Any
    slope: Any
    intercept: Any
    _model: Callable[[], Formulas]
    _is_replayed: bool  # whether a graph writes the fields anew at each launch

    def __init__(self, model: Callable[[], Formulas], /, **fields: Any) -> None:
        """Take the fields from `fit`, which alone calls this."""
        vars(self).update(fields, _model=model, _is_replayed=streams.is_capturing())

    @property
    def population(self) -> Population:
        """The formulas with their fitted values in them, and any line, so that they predict y."""
        population: Population | None = vars(self).get("population")
        if population is None:
            with host_memory():
                population = Population._of(self._model())
            if not self._is_replayed:
                vars(self)["population"] = population
        return population

    @population.setter
    def population(self, population: Population) -> None:
        vars(self)["population"] = population

    def __repr__(self) -> str:
        if not (status := on_host(self.status, "status")).ndim:
            params, loss = on_host(self.params, "params"), on_host(self.loss, "loss").item()
            return f"<FitResult: {FitStatus(status.item()).name} at {params}, loss {loss:.6g}>"
        counts = np.bincount(status).tolist()
        ends = (f"{n:,} {FitStatus(code).name}" for code, n in enumerate(counts) if n)
        return f"<FitResult: {', '.join(ends) or 'no formulas'}>"

    def __getstate__(self) -> dict[str, Any]:
        fields = {
            name: value.to_numpy()[()] if isinstance(value, DeviceArray) else value
            for name, value in vars(self).items()
            if not name.startswith("_")
        }
        return pickles.seal({"fields": fields | {"population": self.population}})

    def __setstate__(self, envelope: dict[str, Any]) -> None:
        with pickles.unsealed(envelope) as state:
            vars(self).update(state["fields"])
