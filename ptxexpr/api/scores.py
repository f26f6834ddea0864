"""`score`."""

from functools import partial
from typing import Any, NamedTuple, Unpack

from ptxexpr import options
from ptxexpr.api.call import Call
from ptxexpr.api.dataset import Dataset
from ptxexpr.api.keywords import Keywords, documented
from ptxexpr.api.outputs import store_outputs
from ptxexpr.calls import row_terms
from ptxexpr.calls.sampled import Delivery, Sampled
from ptxexpr.calls.scorer import Scorer
from ptxexpr.calls.scores import scores
from ptxexpr.errors import OptionError
from ptxexpr.losses.builtin import Objective
from ptxexpr.losses.reductions import MOMENTS
from ptxexpr.util.strided import Array


class Scaled(NamedTuple):
    """The scores of slope·formula + intercept, and those two: NaN for a non-finite formula."""

    score: Any
    slope: Any
    intercept: Any


@documented
def score(
    formulas: object,
    data: Dataset,
    *,
    loss: object = "mse",
    linear_scaling: bool = False,
    return_scaling: bool = False,
    rows: object = None,
    by_row: bool = False,
    by_group: bool = False,
    group: object = None,
    delta: float | None = None,
    **keywords: Unpack[Keywords],
) -> Any:
    """Score each formula against a Dataset's y, in float64. No predictions are kept.

    Args:
        formulas: A `Population` or a list of formulas; or one formula, for one number.
        data: A `Dataset` that has a y. If that has several columns, so has the result.
        loss: "mse", "rmse", "mae", "max", "huber", "log_loss" or "poisson", for which lower is
            better and a formula that is not finite on every row gets +inf. Or "r2" or "pearson",
            for which higher is better and it gets -inf. "log_loss" reads a formula as a logit, and
            "poisson" as the log of a rate. Or a formula in `prediction` and `target`, whose
            weighted mean is the score.
        linear_scaling: Score slope·formula + intercept, with each formula's least-squares line.
        return_scaling: With `linear_scaling`, return the named tuple (score, slope, intercept).
        rows: A minibatch: a slice, indices or a mask, on the host or the GPU.
        by_row: Return each row's unweighted term of the loss, as (formulas, rows): for "rmse" and
            "r2" the squared residual. It is +inf where it is not finite, and 0 for a weight of 0.
        by_group: Score on each of the Dataset's groups by itself, as (formulas, groups).
        group: The label of the group to score each formula on, or one label for all. Integers may
            be on the GPU.
        delta: Where "huber" turns from squares to absolute values. The default is 1.
    """
    is_scaled = options.check_flag(linear_scaling, "linear_scaling")
    if options.check_flag(return_scaling, "return_scaling") and not is_scaled:
        raise OptionError("return_scaling needs linear_scaling=True")
    held, many, _, params, out, scope = call = Call.of("score", formulas, data, keywords, group)
    objective = Objective.of(loss, delta, is_scaled, held.dialect)
    if (is_by_row := options.check_flag(by_row, "by_row")) and objective.loss.reduction is MOMENTS:
        raise OptionError("loss='pearson' is no mean over the rows, so it has no terms for by_row")
    is_by_group = options.check_flag(by_group, "by_group")
    if is_by_row + is_by_group + (group is not None) > 1:
        raise OptionError("only one of by_row, by_group and group can be given")
    with scope as settings:
        sampled = call.sample(data, rows, settings, group)
        if is_by_row:
            return _by_row(call, sampled, data, objective, return_scaling)
        tail = sampled.target_shape
        if is_by_group:
            sampled = sampled.by_group()
            tail = len(sampled.groups.labels), *tail
        deliver = Delivery(sampled, held.count, out, many=many, tail=tail)
        values, *line = sampled.run(
            partial(_scores, objective, None if sampled.cluster else deliver),
            params,
            held.to_evaluate(params),
        )
        result = deliver(values, out)
        return Scaled(result, *map(deliver, line)) if return_scaling else result


def _scores(
    objective: Objective, deliver: Delivery | None, scorer: Scorer, *_: object
) -> tuple[Array, ...]:
    return scores(scorer, objective, allocate=deliver.allocate if deliver else None)[0]


def _by_row(
    call: Call, sampled: Sampled, data: Dataset, objective: Objective, return_scaling: bool
) -> Any:
    held, many, variables, params, out, _ = call
    formulas, passed = held.to_evaluate(params), list[Array]()
    formulas.check_no_equation()
    if row_terms.needs_first_pass(objective):
        passed += sampled.run(partial(row_terms.first_pass, objective), params, formulas)
    scaling = passed.pop() if passed else None
    compute = partial(row_terms.store_terms, formulas, objective, scaling, variables, many)
    terms, _ = store_outputs(compute, data, params, sampled.settings, out, sampled.rows, many=many)
    if not return_scaling:
        return terms
    deliver = Delivery(sampled, held.count, None, many=many, tail=sampled.target_shape)
    return Scaled(terms, *map(deliver, passed))
