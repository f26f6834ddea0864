"""The scores, from the totals that an engine takes over the rows."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ptxexpr.calls.scorer import Scorer
from ptxexpr.data.sample import Summary
from ptxexpr.errors import DataError, OptionError, PtxExprError
from ptxexpr.frontend.dialects import PLAIN, Vocabulary
from ptxexpr.ir.program import Floats
from ptxexpr.losses import custom
from ptxexpr.losses.reductions import HUBER, L1, L2, LINF, LOGISTIC, MOMENTS, Reduction
from ptxexpr.runtime.job import Request
from ptxexpr.util.scalars import is_real, to_float

# A difference of totals is trusted while it is at least this share of them, and so has 10 digits.
_LEAST_SHARE = 1e-5
# Between these, squares neither overflow nor lose digits.
_SMALL, _LARGE = 1e-120, 1e120
_MOST_PASSES = 4
_LEAST_SLOPE = np.finfo(np.float64).tiny


class Loss(NamedTuple):
    reduction: Reduction
    finish: Callable[[Floats, Summary], Floats]  # of the total
    d: Callable[[Floats, Summary], Floats | float] | None = None  # its derivative, from the score
    worst: float = np.inf
    setting: float = 1.0
    scaled: bool = False
    absolute: bool = False  # whether under scaling it needs the values, and not just their gap


def _mean(total: Floats, sample: Summary) -> Floats:
    return total / sample.weight_sum


def _root_mean(total: Floats, sample: Summary) -> Floats:
    return np.sqrt(_mean(total, sample))


def _itself(total: Floats, _: Summary) -> Floats:
    return total


def _r2(squares: Floats, sample: Summary) -> Floats:
    spread = sample.moments.spread
    return np.where(spread != 0, 1 - squares / spread, np.where(squares == 0, 1, 0 * squares))


def _d_mean(_: Floats, sample: Summary) -> float:
    return 1 / sample.weight_sum


def _d_rmse(score: Floats, sample: Summary) -> Floats:
    return np.where(score > 0, 0.5 / sample.weight_sum / score, 0)


def _d_r2(score: Floats, sample: Summary) -> Floats | float:
    return -1 / spread if (spread := sample.moments.spread) else 0


LOSSES = {
    "mse": Loss(L2, _mean, _d_mean),
    "rmse": Loss(L2, _root_mean, _d_rmse),
    "mae": Loss(L1, _mean, _d_mean),
    "max": Loss(LINF, _itself),
    "huber": Loss(HUBER, _mean, _d_mean),
    "r2": Loss(L2, _r2, _d_r2, worst=-np.inf),
    "pearson": Loss(MOMENTS, _itself, worst=-np.inf),
    "log_loss": Loss(LOGISTIC, _mean, _d_mean),
}


class _Line(NamedTuple):
    """The least-squares line from each formula's predictions to each target."""

    slope: Floats
    centre: Floats  # near the predictions' mean
    rest: Floats  # the line's value there, less the targets' level
    correlation: Floats
    squares: Floats  # of the residuals
    deviation: Floats  # the root of the predictions' sum of squares about their mean


def check_loss(name: object, delta: object, scaled: bool, dialect: Vocabulary = PLAIN) -> Loss:
    loss = LOSSES[name] if isinstance(name, str) and name in LOSSES else _custom(name, dialect)
    if scaled and loss.reduction is LOGISTIC:
        raise OptionError("linear_scaling fits a line to y by least squares, which a logit is not")
    if delta is not None:
        if loss.reduction is not HUBER:
            raise OptionError("delta is only for loss='huber'")
        if not (is_real(delta) and 0 < to_float(delta) < math.inf):
            raise OptionError(f"delta must be a finite number above 0, not {delta!r}")
        loss = loss._replace(setting=to_float(delta))
    return loss._replace(scaled=True) if scaled else loss


def _custom(formula: object, dialect: Vocabulary) -> Loss:
    is_text = isinstance(formula, str)
    if not (hasattr(formula, "free_symbols") or (is_text and custom.OPERANDS[0] in str(formula))):
        raise OptionError(
            f"loss must be one of {', '.join(map(repr, LOSSES))}, or a formula in prediction and "
            f"target, not {formula!r}"
        )
    try:
        return Loss(custom.read(formula, dialect), _mean, _d_mean, absolute=True)
    except PtxExprError as error:
        raise type(error)(f"loss: {error}") from None


def check_smooth(loss: Loss) -> None:
    """That it has a gradient here."""
    if loss.reduction is LINF:
        raise OptionError("loss='max' has no gradient here; take the worst row of px.jacobian")
    if loss.scaled and loss.reduction not in (L2, MOMENTS):
        raise OptionError(
            "under linear_scaling only 'mse', 'rmse', 'r2' and 'pearson' have a gradient, as the "
            "line is the best one for those alone"
        )


def scores(scorer: Scorer, loss: Loss, *, centred: bool = False) -> tuple[Floats, ...]:
    """Return the scores; and under linear scaling, the slopes and the intercepts.

    `centred` adds a point of each line, at the predictions' mean, which has lost no digits to the
    intercept: its abscissa, and its ordinate.
    """
    values, _, line = _scores(scorer, loss)
    if line is None:
        return (values,)
    level, (slope, centre, rest, *_) = scorer.sample.moments.level, line
    with np.errstate(all="ignore"):
        intercept = level - slope * centre + rest
        if not centred:
            return values, slope, intercept
        mean = centre - np.where(slope != 0, rest / slope, 0)
        return values, slope, intercept, mean, level + (rest + slope * (mean - centre))


def chain_rule(scorer: Scorer, loss: Loss) -> tuple[Floats, Request, Floats]:
    """The scores; and a total whose gradient, times a factor for each formula, is theirs.

    The line is held still, as it is at its best, where moving it changes nothing.
    """
    values, request, line = _scores(scorer, loss)
    with np.errstate(all="ignore"):
        if loss.d:
            factors = loss.d(values, scorer.sample) * (line.slope if line else 1.0)
        else:  # the correlation grows as the residuals about the line shrink
            assert line
            request = request._replace(reduction=L2)
            sizes = line.deviation * np.sqrt(scorer.sample.moments.spread)
            signs = np.sign(line.correlation) if loss.scaled else 1
            factors = np.where(sizes > 0, -0.5 * signs / sizes, 0)
    return values, request, np.where(np.isfinite(values), factors, np.nan)


def _scores(scorer: Scorer, loss: Loss) -> tuple[Floats, Request, _Line | None]:
    sample = scorer.sample
    request = Request(loss.reduction, loss.setting)
    if loss.reduction is LOGISTIC:
        low, high = np.min(sample.bounds), np.max(sample.bounds)
        if low < 0 or high > 1:
            raise DataError(f"log_loss needs y from 0 to 1, but it goes from {low} to {high}")
    with np.errstate(all="ignore"):
        if not loss.scaled and loss.reduction is not MOMENTS:
            return _finished(scorer.total(request)[..., 0], loss, sample), request, None

        line, (level, _, spread) = _fit_line(scorer), sample.moments
        offsets = (line.rest + level, 0.0) if loss.absolute else (line.rest, level)
        request = request._replace(scaling=_scaling(line.slope, line.centre, *offsets))
        if loss.reduction is MOMENTS:
            total = abs(line.correlation) if loss.scaled else line.correlation
        elif loss.reduction is not L2:
            total = scorer.total(request)[..., 0]
        elif (close := line.squares < _LEAST_SHARE * spread).any():
            total = np.where(close, scorer.total(request, again=True)[..., 0], line.squares)
        else:
            total = line.squares
        if loss.scaled:  # by a line that float64 must be able to hold
            is_lost = (abs(line.slope) < _LEAST_SLOPE) & (line.correlation != 0)
            total = np.where(np.isfinite(line.slope) & ~is_lost, total, np.nan)
        return _finished(total, loss, sample), request, line


def _scaling(*numbers: Floats | float) -> Floats:
    """Those that `rescale` takes, along a last axis."""
    lines = np.empty((*np.shape(numbers[0]), len(numbers)))
    for place, number in enumerate(numbers):
        lines[..., place] = number
    return lines


def _finished(total: Floats, loss: Loss, sample: Summary) -> Floats:
    values = loss.finish(total, sample)
    return np.where(np.isfinite(values), values, loss.worst)


def _fit_line(scorer: Scorer) -> _Line:
    """From moments about a centre near each formula's predictions, so that no offset cancels.

    The first centre is the first row's prediction. The rare formula for which that is too far from
    the mean, or whose squares are out of range, gets a better centre or scale and another pass.
    """
    sample = scorer.sample
    (level, left, spread), weight_sum = sample.moments, sample.weight_sum
    centre = np.multiply.outer(scorer.first_row(), np.ones(sample.targets))
    scale, totals = np.ones_like(centre), np.empty((*centre.shape, MOMENTS.count))
    doubtful = np.ones(centre.shape, np.bool_)
    for number in range(_MOST_PASSES):
        request = Request(MOMENTS, 0.0, _scaling(scale, centre, 0.0, level))
        np.copyto(totals, scorer.total(request, again=number > 0), where=doubtful[..., None])
        sums, squares, products, sizes = (totals[..., i] for i in range(MOMENTS.count))
        shift, size = sums / weight_sum, sizes / weight_sum
        variation = squares - shift * sums
        extreme = np.isfinite(size) & ((size > _LARGE) | ((size < _SMALL) & (size > 0)))
        doubtful = extreme | (variation < _LEAST_SHARE * squares)
        if number == _MOST_PASSES - 1 or not doubtful.any():
            break
        centre = np.where(doubtful, centre + shift / scale, centre)
        scale = np.where(extreme, np.ldexp(scale, np.clip(-np.frexp(size)[1], -1000, 1000)), scale)

    # Formulas that are constant get a level line, and those that are not finite get NaN.
    covariation, zero = products - shift * left, 0 * variation
    slope = np.where(variation > 0, covariation / variation, zero)
    root, varies = np.sqrt(variation), (variation > 0) & (spread > 0)
    correlation = np.where(varies, covariation / root / np.sqrt(spread), zero)
    return _Line(
        slope * scale,
        centre,
        left / weight_sum - slope * shift,
        np.clip(correlation, -1, 1),
        spread - slope * covariation,
        root / scale,
    )
