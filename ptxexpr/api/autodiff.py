"""`jacobian` and `gradient`."""

from functools import partial
from typing import Any, Literal

from numpy.typing import DTypeLike

from ptxexpr import options
from ptxexpr.api.call import calling
from ptxexpr.api.dataset import Dataset
from ptxexpr.api.dialect import DialectLike
from ptxexpr.api.reading import read
from ptxexpr.api.sampled import Call, Delivery
from ptxexpr.calls import derivatives
from ptxexpr.calls.formulas import Formulas, Outcome, public
from ptxexpr.calls.scorer import Scorer
from ptxexpr.distributed import lazy_results
from ptxexpr.ir.program import Floats
from ptxexpr.losses import builtin
from ptxexpr.options import Engine, Names, Settings


def jacobian(
    formulas: object,
    data: object,
    *,
    wrt: Names | Literal["parameters", "variables"] = "parameters",
    params: object = None,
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
) -> Any:
    """Each formula's derivatives on every row, as (formulas, rows, k); for one formula, (rows, k).

    Args:
        formulas: A `Population` or a list of formulas; or one formula.
        data: In any form that `evaluate` takes.
        wrt: "parameters", in the order of `params`. If none are declared they are the keys of
            `params`, or else the formulas' constants. "variables", in the order of `variables`, or
            else of all the data's columns. Or a list of names of either kind.

    The other arguments are those of `evaluate`, but derivatives are interpreted under any `engine`.
    A derivative by something that a formula lacks is 0.
    """
    settings, by = Settings.of(dtype, device, engine, fast_math), derivatives.check_wrt(wrt)
    variables = options.check_names(variables, "variables")
    held, batch = read(formulas, variables, options.check_parameters(parameters), dialect, params)
    with calling(settings, "jacobian", stream, memory_budget, progress) as settings:
        held = held.with_parameters(params) if by == "parameters" else held
        function = partial(_jacobian, by, variables)
        if lazy_results.is_lazy(data):
            return lazy_results.fill(function, held, data, params, settings, out, batch=batch)
        return public(function(held, data, params, settings, out, batch).result, out)


def _jacobian(
    by: str | tuple[str, ...],
    variables: tuple[str, ...] | None,
    held: Formulas,
    data: object,
    params: object,
    settings: Settings,
    out: object,
    batch: bool,
) -> Outcome:
    bound = held.job(data, params, variables, settings)
    if by == "parameters":
        job = derivatives.by_parameters(held, bound.job)
    elif (names := by if isinstance(by, tuple) else variables or held.variables) is not None:
        job = derivatives.by_names(held, bound, names)
    else:
        job = derivatives.by_columns(held, bound)
    return bound._replace(job=job).fill(settings, out, batch=batch)


def gradient(
    formulas: object,
    data: Dataset,
    *,
    loss: object = "mse",
    params: object = None,
    linear_scaling: bool = False,
    return_score: bool = False,
    rows: object = None,
    delta: float | None = None,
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
) -> Any:
    """The derivatives of each formula's score by its parameters, as (formulas, k) in float64.

    They are summed over the rows where those are, and no Jacobian is stored. A formula whose score
    is not finite has NaN for each of its parameters.

    Args:
        loss: As for `score`, but not "max".
        linear_scaling: With "mse", "rmse", "r2" or "pearson". The line follows the parameters.
        return_score: Return (score, gradient), as optimisers want them. `out` is for the gradient.

    The other arguments are those of `score`, and the parameters are those of `jacobian`.
    """
    settings = Settings.of(dtype, device, engine, fast_math)._replace(engine="interpreted")
    both = options.check_flag(return_score, "return_score")
    scaled = options.check_flag(linear_scaling, "linear_scaling")
    variables = options.check_names(variables, "variables")
    held, batch = read(formulas, variables, options.check_parameters(parameters), dialect, params)
    builtin.check_smooth(chosen := builtin.check_loss(loss, delta, scaled, held.source.dialect))
    with calling(settings, "gradient", stream, memory_budget, progress) as settings:
        call, held = Call.of(data, variables, rows, settings), held.with_parameters(params)
        call.check_one_target("gradient")
        deliver = Delivery(call, held.count, out, batch=batch, tail=(held.width,))
        scores, result = call.run(partial(_gradient, chosen), params, held)
        return (deliver(scores), deliver(result, out)) if both else deliver(result, out)


def _gradient(
    loss: builtin.Loss, scorer: Scorer, _: object, formulas: Formulas
) -> tuple[Floats, Floats]:
    scores, request, factors = builtin.chain_rule(scorer, loss)
    return scores, derivatives.gradient(formulas, scorer, request, factors)
