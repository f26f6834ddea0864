"""`jacobian` and `gradient`."""

from functools import partial
from typing import Any, Literal, Unpack

from ptxexpr import options
from ptxexpr.api.call import Call
from ptxexpr.api.dataset import Dataset
from ptxexpr.api.keywords import Keywords, documented
from ptxexpr.api.outputs import store_outputs
from ptxexpr.calls import derivatives, group_outputs
from ptxexpr.calls.bound import Outcome, bind
from ptxexpr.calls.formulas import Formulas
from ptxexpr.calls.free_names import FreeFormulas
from ptxexpr.calls.gradient import gradient as compute_gradient
from ptxexpr.calls.sampled import Delivery
from ptxexpr.calls.tree_binding import Derivatives
from ptxexpr.losses.builtin import Objective
from ptxexpr.options import Names, Settings


@documented
def jacobian(
    formulas: object,
    data: object,
    *,
    wrt: Names | Literal["parameters", "variables"] = "parameters",
    rows: object = None,
    group: object = None,
    **keywords: Unpack[Keywords],
) -> Any:
    """Differentiate each formula on every row: (formulas, rows, k), or for one formula (rows, k).

    A derivative by something that a formula lacks is 0.

    Args:
        formulas: A `Population` or a list of formulas; or one formula.
        data: In any form that `evaluate` takes.
        wrt: "parameters", in the order of `params`. If none are declared they are the keys of
            `params`, or else the formulas' constants. "variables", in the order of `variables`, or
            else of all the data's columns. Or a list of names of either kind.
        rows, group: As for `evaluate`.
    """
    by = derivatives.check_wrt(wrt)
    held, many, variables, params, out, scope = Call.of("jacobian", formulas, data, keywords, group)
    if isinstance(held, FreeFormulas) and isinstance(by, tuple) and set(by) & set(held.names):
        held.check_shared("wrt=[names]")
    with scope as settings:
        held = held.with_parameters(params) if by == "parameters" else held
        compute = partial(_jacobian, held, by, variables, many, group)
        return store_outputs(compute, data, params, settings, out, rows, many=many, group=group)[0]


def _jacobian(
    formulas: Formulas,
    by: str | tuple[str, ...],
    variables: tuple[str, ...] | None,
    many: bool,
    group: object,
    data: object,
    params: object,
    settings: Settings,
    out: object,
    rows: object,
) -> Outcome:
    bound = bind(formulas, data, params, variables, settings, differentiated=Derivatives.STRICT)
    if by == "parameters":
        plan = derivatives.by_parameters(formulas, bound, params)
    elif (names := by if isinstance(by, tuple) else variables or formulas.variables) is not None:
        plan = derivatives.by_names(bound, names)
    else:
        plan = derivatives.by_columns(bound)
    bound = bound._replace(job=bound.job._replace(plan=plan))
    if group is not None:
        return group_outputs.store(bound, settings, out, rows, group, many=many)
    return bound.store_outputs(settings, out, rows, many=many)


@documented
def gradient(
    formulas: object,
    data: Dataset,
    *,
    loss: object = "mse",
    linear_scaling: bool = False,
    return_score: bool = False,
    rows: object = None,
    group: object = None,
    delta: float | None = None,
    **keywords: Unpack[Keywords],
) -> Any:
    """Differentiate each formula's score by its parameters: (formulas, k) in float64.

    The derivatives are summed over the rows where those are, and no Jacobian is stored. A formula
    whose score is not finite has NaN for each of its parameters.

    Args:
        loss: As for `score`, but not "max".
        linear_scaling: With "mse", "rmse", "r2" or "pearson". The line follows the parameters.
        return_score: Return (score, gradient), as optimisers want them. `out` is for the gradient.

    The other arguments are those of `score`, and the parameters are those of `jacobian`.
    """
    both = options.check_flag(return_score, "return_score")
    is_scaled = options.check_flag(linear_scaling, "linear_scaling")
    held, many, _, params, out, scope = call = Call.of("gradient", formulas, data, keywords, group)
    objective = Objective.of(loss, delta, is_scaled, held.dialect)
    objective.check_differentiable()
    with scope as settings:
        sampled = call.sample(data, rows, settings._replace(engine="interpreted"), group)
        sampled = sampled._replace(differentiated=Derivatives.STRICT)
        sampled.check_one_target("gradient")
        held = held.with_parameters(params)
        width = derivatives.count_parameters(held, params)
        deliver = Delivery(sampled, held.count, out, many=many, tail=(width,))
        values, result = sampled.run(partial(compute_gradient, objective), params, held)
        return (deliver(values), deliver(result, out)) if both else deliver(result, out)
