"""Fits the least-squares line from each formula's predictions to each target."""

from typing import NamedTuple

import numpy as np

from ptxexpr.calls.scorer import Scorer
from ptxexpr.ir.program import Floats
from ptxexpr.losses.reductions import MOMENTS

# A difference of totals is trusted while it is at least this share of them, and so has 10 digits.
MIN_SHARE = 1e-5
# Between these, squares neither overflow nor lose digits.
_SMALL, _LARGE = 1e-120, 1e120
_MAX_PASSES = 4


class Lines(NamedTuple):
    """Each field has the shape (formulas, *targets)."""

    slope: Floats
    centre: Floats  # near the predictions' mean
    offset: Floats  # the line's value there, less the targets' mean
    correlation: Floats
    squares: Floats  # of the residuals
    deviation: Floats  # the root of the predictions' sum of squares about their mean


def scaling(*numbers: Floats | float) -> Floats:
    """Stack the numbers that `rescale` takes along a last axis."""
    stacked = np.empty((*np.shape(numbers[0]), len(numbers)))
    for i, number in enumerate(numbers):
        stacked[..., i] = number
    return stacked


def fit_lines(scorer: Scorer) -> Lines:
    """Fit from moments about a centre near each formula's predictions, so that no offset cancels.

    The first centre is the first row's prediction. The rare formula for which that is too far from
    the mean, or whose squares are out of range, gets a better centre or scale and another pass.
    """
    sample = scorer.sample
    (mean, residue, y_variation), weight_sum = sample.moments, sample.weight_sum
    centre = np.multiply.outer(scorer.first_row(), np.ones(sample.target_shape))
    scale, totals = np.ones_like(centre), np.empty((*centre.shape, MOMENTS.count))
    is_inexact = np.ones(centre.shape, np.bool_)
    for number in range(_MAX_PASSES):
        new = scorer.totals(MOMENTS, 0.0, scaling(scale, centre, 0.0, mean), rare=number > 0)
        np.copyto(totals, new, where=is_inexact[..., None])
        sums, squares, products, sizes = (totals[..., i] for i in range(MOMENTS.count))
        shift, size = sums / weight_sum, sizes / weight_sum
        variation = squares - shift * sums
        extreme = np.isfinite(size) & ((size > _LARGE) | ((size < _SMALL) & (size > 0)))
        is_inexact = extreme | (variation < MIN_SHARE * squares)
        if number == _MAX_PASSES - 1 or not is_inexact.any():
            break
        centre = np.where(is_inexact, centre + shift / scale, centre)
        scale = np.where(extreme, np.ldexp(scale, np.clip(-np.frexp(size)[1], -1000, 1000)), scale)

    # Formulas that are constant get a horizontal line, and those that are not finite get NaN.
    covariation, zero = products - shift * residue, 0 * variation
    slope = np.where(variation > 0, covariation / variation, zero)
    root, varies = np.sqrt(variation), (variation > 0) & (y_variation > 0)
    correlation = np.where(varies, covariation / root / np.sqrt(y_variation), zero)
    return Lines(
        slope * scale,
        centre,
        residue / weight_sum - slope * shift,
        np.clip(correlation, -1, 1),
        y_variation - slope * covariation,
        root / scale,
    )
