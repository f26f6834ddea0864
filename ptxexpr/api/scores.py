"""`score`."""

from functools import partial
from typing import Any, Literal, NamedTuple

from numpy.typing import DTypeLike

from ptxexpr import options
from ptxexpr.api.call import calling
from ptxexpr.api.dataset import Dataset
from ptxexpr.api.dialect import DialectLike
from ptxexpr.api.reading import read
from ptxexpr.api.sampled import Call, Delivery
from ptxexpr.calls.scorer import Scorer
from ptxexpr.errors import OptionError
from ptxexpr.ir.program import Floats
from ptxexpr.losses import builtin
from ptxexpr.options import Engine, Names, Settings


class Scaled(NamedTuple):
    """The scores of slope·formula + intercept, and those two: NaN for a non-finite formula."""

    score: Any
    slope: Any
    intercept: Any


def score(
    formulas: object,
    data: Dataset,
    *,
    loss: object = "mse",
    params: object = None,
    linear_scaling: bool = False,
    return_scaling: bool = False,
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
    """Each formula's score against a Dataset's y, in float64. No predictions are stored.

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
        delta: Where "huber" turns from squares to sizes. The default is 1.

    The other arguments are those of `evaluate`. `dtype`, `device` and `memory_budget` default to
    the Dataset's.
    """
    settings = Settings.of(dtype, device, engine, fast_math)
    scales = options.check_flag(linear_scaling, "linear_scaling")
    if options.check_flag(return_scaling, "return_scaling") and not scales:
        raise OptionError("return_scaling needs linear_scaling=True")
    variables = options.check_names(variables, "variables")
    held, batch = read(formulas, variables, options.check_parameters(parameters), dialect, params)
    chosen = builtin.check_loss(loss, delta, scales, held.source.dialect)
    with calling(settings, "score", stream, memory_budget, progress) as settings:
        call = Call.of(data, variables, rows, settings)
        deliver = Delivery(call, held.count, out, batch=batch, tail=call.targets)
        scores, *line = call.run(partial(_scores, chosen), params, held.to_evaluate(params))
        result = deliver(scores, out)
        return Scaled(result, *map(deliver, line)) if return_scaling else result


def _scores(loss: builtin.Loss, scorer: Scorer, *_: object) -> tuple[Floats, ...]:
    return builtin.scores(scorer, loss)
