"""Defines what the losses need to know of the targets: a row of float64 for each target.

They come from passes that total `terms` about a centre. The first centre is 0, and each pass moves
it to the mean that it finds, within the targets' bounds, so equal targets vary by exactly 0.

The host and the GPU add in one order, which rows of weight 0 at the end do not change. Lane i of 32
adds rows i, i + 32, ... of a segment, and the lanes are merged by halves. The segments' totals are
then added in the same way.
"""

from typing import Any, TypeVar

from ptxexpr.ir.program import Floats
from ptxexpr.ops.machine import Real

T = TypeVar("T", Real, Floats)

(
    WEIGHT_SUM,
    MEAN,  # rounded
    RESIDUE,  # the weighted sum of the values less that mean
    VARIATION,  # their weighted sum of squares about the exact mean
    SQUARES,  # their weighted sum of squares about 0
    NUM_STATISTICS,
) = range(6)

PASSES = 3  # of which the first gives WEIGHT_SUM and SQUARES
SEGMENT_ROWS = 8192
_SMALLEST, _LARGEST = 1e-140, 1e140


def terms(weight: T, y: T, centre: T) -> tuple[T, T, T]:
    """Return a row's part in the sums of the weights, of the deviations and of their squares."""
    deviation = y - centre
    return weight, (weighted := weight * deviation), weighted * deviation


def variation(weight_sum: T, residue: T, squares: T) -> T:
    """Turn the totals of `terms` into the sum of squares about the exact mean."""
    return squares - residue * residue / weight_sum


def is_unsquarable(size: T) -> Any:
    """Tell whether deviations of this size would overflow or vanish when they are squared."""
    return (size != 0) & ~((size > _SMALLEST) & (size < _LARGEST))
