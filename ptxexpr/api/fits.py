"""`fit` and its result."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from ptxexpr import options
from ptxexpr.api.call import calling
from ptxexpr.api.dataset import Dataset
from ptxexpr.api.dialect import DialectLike
from ptxexpr.api.population import Population
from ptxexpr.api.reading import read
from ptxexpr.api.sampled import Call, Delivery
from ptxexpr.calls.formulas import Formulas
from ptxexpr.data.params import on_host
from ptxexpr.errors import host_memory
from ptxexpr.fitting import model, multistart
from ptxexpr.fitting.lm_step import FitStatus
from ptxexpr.options import Engine, Names, Parameters, Settings
from ptxexpr.util import pickles
from ptxexpr.util.lazy import lazy


class FitResult:
    """What `fit` found. Its arrays have a line for each formula, unless it was given just one.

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

    def __init__(self, model: Callable[[], Formulas], /, **fields: Any) -> None:
        """Only for `fit`."""
        vars(self).update(fields, _model=model)

    @lazy
    def population(self) -> Population:
        """The formulas with their fitted values in them, and any line, so that they predict y."""
        with host_memory():
            return Population._of(self._model())

    def __repr__(self) -> str:
        if isinstance(self.status, FitStatus):
            return f"<FitResult: {self.status.name} at {self.params}, loss {self.loss:.6g}>"
        counts = np.bincount(on_host(self.status, "status")).tolist()
        ends = (f"{n:,} {FitStatus(code).name}" for code, n in enumerate(counts) if n)
        return f"<FitResult: {', '.join(ends) or 'no formulas'}>"

    def __getstate__(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name != "_model"}
        return pickles.seal({"fields": fields | {"population": self.population}})

    def __setstate__(self, envelope: dict[str, Any]) -> None:
        with pickles.unsealed(envelope) as state:
            vars(self).update(state["fields"])


def fit(
    formulas: object,
    data: Dataset,
    *,
    params: object = None,
    iterations: int = 10,
    restarts: int = 0,
    tolerance: float | None = None,
    seed: "int | np.random.Generator | None" = None,
    linear_scaling: bool = False,
    rows: object = None,
    variables: Names = None,
    parameters: Names | Literal["constants"] = None,
    dialect: DialectLike = None,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    engine: Engine = "auto",
    fast_math: bool = False,
    out: object = None,
    stream: object = None,
    memory_budget: float | None = None,
    progress: bool = False,
) -> FitResult:
    """Fits every formula's parameters to a Dataset's y by least squares, all at once.

    Args:
        formulas: A `Population` or a list of formulas; or one formula.
        data: A `Dataset` that has a y.
        params: Where to start. By default constants start as written, and named parameters at 1.
            If no parameters are declared, the keys of a mapping are fitted, or else the constants.
        iterations: The most Levenberg-Marquardt steps to try. Each is one pass over the rows.
        restarts: So many more fits of each formula, from random starts. The best is kept.
        tolerance: A fit ends once no step promises to lower its loss by this share. The default is
            1e-7 in float32 and 1e-15 in float64.
        seed: For the restarts.
        linear_scaling: Fit slope·formula + intercept, with the least-squares line at every step.
        out: For the result's `params`.

    The other arguments are those of `score`, but a fit is interpreted under any `engine`. No
    formula's result is worse than its start, and none depends on the other formulas.
    """
    settings = Settings.of(dtype, device, engine, fast_math)._replace(engine="interpreted")
    scaled = options.check_flag(linear_scaling, "linear_scaling")
    variables = options.check_names(variables, "variables")
    written, batch = read(
        formulas, variables, options.check_parameters(parameters), dialect, params
    )
    with calling(settings, "fit", stream, memory_budget, progress) as settings:
        recipe = multistart.FitOptions.of(iterations, restarts, tolerance, seed, scaled)
        call, free = Call.of(data, variables, rows, settings), written.with_parameters(params)
        call.check_one_target("fit")
        given = np.ones(free.width) if params is None and free.named else params
        deliver = Delivery(call, free.count, out, batch=batch, tail=(free.width,))
        fits = call.run(partial(multistart.fit, recipe), given, free, written)
        columns = data._schema.column_names(variables)
        loss, *line = fits.scores
        slope, intercept = [deliver(each.copy()) for each in line[:2]] or [None, None]
        return FitResult(
            partial(model.model, written if free.named is None else free, fits, columns),
            params=deliver(fits.values.copy(), out),
            parameters=free.parameters,
            loss=deliver(loss.copy()),
            status=deliver(fits.status) if batch else FitStatus(fits.status[0]),
            iterations=deliver(fits.iterations) if batch else int(fits.iterations[0]),
            slope=slope,
            intercept=intercept,
        )
