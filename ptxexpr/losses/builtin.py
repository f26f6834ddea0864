"""The losses. Each is one record: what is summed over the rows, and how that becomes a score."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from ptxexpr.errors import OptionError, PtxExprError
from ptxexpr.frontend.dialects import PLAIN, Vocabulary
from ptxexpr.ir.program import Floats
from ptxexpr.losses import custom
from ptxexpr.losses.reductions import HUBER, L1, L2, LINF, LOGISTIC, MOMENTS, POISSON, Reduction
from ptxexpr.losses.statistics import VARIATION, WEIGHT_SUM
from ptxexpr.ops.machine import Real, sqrt, where
from ptxexpr.ops.numpy_machine import NumpyMachine
from ptxexpr.util.scalars import is_real, to_float

# A function of a total or a score, the weights' sum and the targets' variation.
# It runs on any machine.
Finish: TypeAlias = Callable[[Real, Real, Real], Real]

_HOST = NumpyMachine()


class Loss(NamedTuple):
    reduction: Reduction  # each row's term, and its derivative by the prediction
    finish: Finish  # the score, from the total
    d_finish: Finish | None = None  # its derivative by the total, from the score
    worst: float = math.inf  # which takes the place of a score that is not finite
    uses_variation: bool = False

    def score(self, total: Real, weight_sum: Real, variation: Real) -> Real:
        value = self.finish(total, weight_sum, variation)
        return where(abs(value) < math.inf, value, self.worst)

    def finish_on_host(self, totals: Floats, statistics: Floats) -> Floats:
        """Turn totals, (formulas, targets) in any shape, into scores of that shape."""
        return run_on_host(self.score, totals, statistics)


def run_on_host(function: Finish, values: Floats, statistics: Floats) -> Floats:
    """Apply it to (formulas, targets) values in any shape, given `losses.statistics`."""
    table = values.reshape(-1, len(statistics))
    with np.errstate(all="ignore"):
        results = _HOST.run(function, table, statistics[:, WEIGHT_SUM], statistics[:, VARIATION])
    return (results if np.shape(results) == table.shape else np.full(table.shape, results)).reshape(
        values.shape
    )


def _mean(total: Real, weight_sum: Real, _: Real) -> Real:
    return total / weight_sum


def _d_mean(_: Real, weight_sum: Real, __: Real) -> Real:
    return 1 / weight_sum


def _root_mean(total: Real, weight_sum: Real, _: Real) -> Real:
    return sqrt(total / weight_sum)


def _d_root_mean(score: Real, weight_sum: Real, _: Real) -> Real:
    return where(score > 0, 0.5 / weight_sum / score, 0)


def _r2(total: Real, _: Real, variation: Real) -> Real:
    return where(variation != 0, 1 - total / variation, where(total == 0, 1, 0 * total))


def _d_r2(_: Real, __: Real, variation: Real) -> Real:
    return where(variation != 0, -1 / variation, 0)


def _largest(total: Real, weight_sum: Real, _: Real) -> Real:
    return where(weight_sum > 0, total, math.nan)  # as a group may have no rows


def _identity(total: Real, _: Real, __: Real) -> Real:
    return total


LOSSES = {
    "mse": Loss(L2, _mean, _d_mean),
    "rmse": Loss(L2, _root_mean, _d_root_mean),
    "mae": Loss(L1, _mean, _d_mean),
    "max": Loss(LINF, _largest),
    "huber": Loss(HUBER, _mean, _d_mean),
    "r2": Loss(L2, _r2, _d_r2, worst=-math.inf, uses_variation=True),
    "pearson": Loss(MOMENTS, _identity, worst=-math.inf),
    "log_loss": Loss(LOGISTIC, _mean, _d_mean),
    "poisson": Loss(POISSON, _mean, _d_mean),
}


class Objective(NamedTuple):
    """A loss with the options of one call."""

    loss: Loss
    setting: float = 1.0  # Huber's delta
    scaled: bool = False  # whether it is taken after linear scaling
    absolute: bool = False  # whether it needs the prediction and the target, not just their gap

    @staticmethod
    def of(name: object, delta: object, scaled: bool, dialect: Vocabulary = PLAIN) -> "Objective":
        """Check the arguments `loss`, `delta` and `linear_scaling`."""
        is_builtin = isinstance(name, str) and name in LOSSES
        if is_builtin and delta is None and not scaled:
            return _PLAIN[str(name)]
        loss = LOSSES[str(name)] if is_builtin else _custom(name, dialect)
        if scaled and loss.reduction in (LOGISTIC, POISSON):
            link = "a logit" if loss.reduction is LOGISTIC else "the log of a rate"
            raise OptionError(
                f"linear_scaling fits a line to y by least squares, which {link} is not"
            )
        if delta is not None and loss.reduction is not HUBER:
            raise OptionError("delta is only for loss='huber'")
        if delta is not None and not (is_real(delta) and 0 < to_float(delta) < math.inf):
            raise OptionError(f"delta must be a finite number above 0, not {delta!r}")
        return Objective(loss, 1.0 if delta is None else to_float(delta), scaled, not is_builtin)

    def check_differentiable(self) -> None:
        if self.loss.reduction is LINF:
            raise OptionError("loss='max' has no gradient here; take the worst row of px.jacobian")
        if self.scaled and self.loss.reduction not in (L2, MOMENTS):
            raise OptionError(
                "under linear_scaling only 'mse', 'rmse', 'r2' and 'pearson' have a gradient, as "
                "the line is the best one for those alone"
            )

    def check_fittable(self) -> None:
        reduction = self.loss.reduction
        if reduction is LINF:
            raise OptionError(
                "loss='max' is no sum over the rows, and cannot be fitted; a high power comes near "
                "it, as in loss='(prediction - target)**8'"
            )
        if reduction is MOMENTS and not self.scaled:
            raise OptionError(
                "loss='pearson' ignores a formula's scale and offset, so it is fitted only with "
                "linear_scaling=True"
            )
        if self.scaled and reduction.newton:
            raise OptionError(
                "under linear_scaling only 'mse', 'rmse', 'r2' and 'pearson' can be fitted, as the "
                "line is the best one for those alone; give the formula a slope and an intercept"
            )


_PLAIN = {name: Objective(loss) for name, loss in LOSSES.items()}


def _custom(formula: object, dialect: Vocabulary) -> Loss:
    is_text = isinstance(formula, str)
    if not (hasattr(formula, "free_symbols") or (is_text and custom.OPERANDS[0] in str(formula))):
        raise OptionError(
            f"loss must be one of {', '.join(map(repr, LOSSES))}, or a formula in prediction and "
            f"target, not {formula!r}"
        )
    try:
        return Loss(custom.read(formula, dialect), _mean, _d_mean)
    except PtxExprError as error:
        raise type(error)(f"loss: {error}") from None
