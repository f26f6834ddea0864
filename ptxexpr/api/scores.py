"""`score`."""

from functools import partial
from typing import Any, NamedTuple, Unpack

from ptxexpr import options
from ptxexpr.api.call import Call
from ptxexpr.api.dataset import Dataset
from ptxexpr.api.keywords import Keywords, documented
from ptxexpr.calls.sampled import Delivery
from ptxexpr.calls.scorer import Scorer
from ptxexpr.calls.scores import scores
from ptxexpr.errors import OptionError
from ptxexpr.losses.builtin import Objective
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
    delta: float | None = None,
    **keywords: Unpack[Keywords],
) -> Any:
    """Score each formula against a Dataset's y, in float64. No predictions are stored.

    Args:
        formulas: A `Population` or a list of formulas; or one formula, for one number.
        data: A `Dataset` that has a y. If that has several columns, so has the result.
        loss: "mse", "rmse", "mae", "max", "huber" or "log_loss", for which lower is better and a
            formula that is not finite on every row gets +inf. Or "r2" or "pearson", for which
            higher is better and it gets -inf. "log_loss" reads a formula as a logit.
            Or a formula in `prediction` and `target`, whose weighted mean is the score.
        linear_scaling: Score slope·formula + intercept, with each formula's least-squares line.
        return_scaling: With `linear_scaling`, return the named tuple (score, slope, intercept).
        rows: A minibatch: a slice, indices or a mask.
        delta: Where "huber" turns from squares to absolute values. The default is 1.
    """
    is_scaled = options.check_flag(linear_scaling, "linear_scaling")
    if options.check_flag(return_scaling, "return_scaling") and not is_scaled:
        raise OptionError("return_scaling needs linear_scaling=True")
    held, many, _, params, out, scope = call = Call.of("score", formulas, keywords)
    objective = Objective.of(loss, delta, is_scaled, held.dialect)
    with scope as settings:
        sampled = call.sample(data, rows, settings)
        deliver = Delivery(sampled, held.count, out, many=many, tail=sampled.target_shape)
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
    return scores(scorer, objective, allocate=deliver and partial(deliver.allocate, scorer.local))
