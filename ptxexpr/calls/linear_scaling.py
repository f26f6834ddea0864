"""Fits the least-squares line from each formula's predictions to each target.

The steps between the passes over the rows are loops, with an item for each pair of a formula and a
target. They run where the totals are, and tell the next pass which pairs it may skip.
"""

import math
from typing import Any, NamedTuple

from ptxexpr.calls.scorer import Scorer
from ptxexpr.jit.loops import helper
from ptxexpr.losses.builtin import Objective
from ptxexpr.losses.reductions import L2, MOMENTS, UNSCALED
from ptxexpr.losses.statistics import MEAN, RESIDUE, VARIATION, WEIGHT_SUM
from ptxexpr.ops.machine import FLOAT32
from ptxexpr.util.strided import Array, without_leading_axis

# The columns of `Lines.table`.
(
    SLOPE,
    CENTRE,  # near the predictions' mean
    OFFSET,  # the line's value there, less the targets' mean
    CORRELATION,
    DEVIATION,  # the root of the predictions' sum of squares about their mean
    _SQUARES,  # of the residuals
    _TERMS,  # the size of the sums whose difference those are
    _NUM_COLUMNS,
) = range(8)

# A difference of totals is trusted while it is at least this share of them, and so has 10 digits.
_MIN_SHARE = 1e-5
_SMALL, _LARGE = 1e-120, 1e120  # between which squares neither overflow nor lose digits
_MAX_DOUBLINGS = 1000  # of a scale, in one step
_MAX_PASSES = 4
_MIN_SLOPE = 2.0**-1022  # the smallest normal float64
# Where a score's total comes from.
_CORRELATION, _ABSOLUTE_CORRELATION, _RESIDUALS, _OWN_PASS = range(4)


class Lines(NamedTuple):
    """Holds a row for each pair of a formula and a target, in the scorer's local memory."""

    table: Any  # (pairs, _NUM_COLUMNS)
    scaling: Any  # (pairs, 4): the coefficients with which `rescale` applies the line


def score(scorer: Scorer, objective: Objective, results: Array) -> Lines:
    """Fit the lines, and fill `results`, which is (1, 3 or 5, pairs), as `calls.scores` says.

    A line comes from moments about a centre near the predictions, so that no offset cancels. The
    first centre is the first row's prediction. The rare formula for which that is too far from the
    mean, or whose squares are out of range, gets a better centre or scale and another pass.
    """
    local, pairs, (loss, setting, is_scaled, is_absolute) = (
        scorer.local,
        results.shape[1],
        objective,
    )
    source = _RESIDUALS if loss.reduction is L2 else _OWN_PASS
    if loss.reduction is MOMENTS:
        source = _ABSOLUTE_CORRELATION if is_scaled else _CORRELATION
    # `probes` is the scaling for the next pass of moments, and `rechecks` for the pass that takes
    # the loss itself. In those, a NaN slope makes the pass skip a pair.
    statistics, first_row, width = scorer.statistics(), scorer.first_row(), len(UNSCALED)
    table, scaling, probes, rechecks = scorer.matrices(pairs, _NUM_COLUMNS, width, width, width)

    local.parallel_for(_start, pairs, probes, rechecks, statistics, first_row)()
    for number in range(passes := _passes(scorer)):
        if number and not scorer.may_need(probes):
            break
        totals = scorer.totals(MOMENTS, 0.0, probes, rare=number > 0)
        arrays = table, scaling, probes, rechecks, statistics, totals
        local.parallel_for(_solve, pairs, *arrays, source, is_absolute, number == passes - 1)()
    if source == _OWN_PASS or (source == _RESIDUALS and scorer.may_need(rechecks)):
        totals = scorer.totals(loss.reduction, setting, rechecks, rare=source == _RESIDUALS)
    local.parallel_for(_conclude, pairs, table, statistics, totals, source, is_scaled, results)()
    local.finish(loss, without_leading_axis(results), statistics)
    return Lines(table, scaling)


def _passes(scorer: Scorer) -> int:
    """Bound the passes of moments.

    Squares of float32 are in range. And among n rows of equal weight, the first alone gives a
    variation of 1/n of the squares about it.
    """
    batch = scorer.batch
    packed = batch.targets and batch.targets.packed
    is_unweighted = packed is not None and packed.unweighted_rows == batch.rows
    is_safe = batch.format is FLOAT32 and is_unweighted and 2 * batch.rows * _MIN_SHARE < 1
    return 1 if is_safe else _MAX_PASSES


@helper
def _put(row: Any, slope: float, centre: float, intercept: float, y_mean: float) -> None:
    row[0], row[1], row[2], row[3] = slope, centre, intercept, y_mean


@helper
def _start(pair: int, probes: Any, rechecks: Any, statistics: Any, first_row: Any) -> None:
    targets = len(statistics)
    mean = statistics[pair % targets, MEAN]
    _put(probes[pair], 1.0, float(first_row[min(pair // targets, len(first_row) - 1)]), 0.0, mean)
    _put(rechecks[pair], math.nan, 0.0, 0.0, 0.0)


@helper
def _solve(
    pair: int,
    table: Any,
    scaling: Any,
    probes: Any,
    rechecks: Any,
    statistics: Any,
    totals: Any,
    source: int,
    is_absolute: bool,
    is_last: bool,
) -> None:
    """Find a pair's line from its moments, or else choose a better centre and scale for them."""
    probe, target = probes[pair], statistics[pair % len(statistics)]
    scale, centre = probe[0], probe[1]
    if scale != scale:
        return
    sums, squares, products = totals[pair, 0], totals[pair, 1], totals[pair, 2]
    shift, size = sums / target[WEIGHT_SUM], totals[pair, 3] / target[WEIGHT_SUM]
    variation = squares - shift * sums
    is_extreme = _LARGE < size < math.inf or 0 < size < _SMALL
    if not is_last and (is_extreme or variation < _MIN_SHARE * squares):
        probe[0] = scale * _normalizer(size) if is_extreme else scale
        probe[1] = centre + shift / scale
        return
    probe[0] = math.nan

    # A formula that is constant gets a horizontal line, and one that is not finite gets NaN.
    covariation, root = products - shift * target[RESIDUE], math.sqrt(variation)
    slope = correlation = 0 * variation
    if variation > 0:
        slope = covariation / variation
        if target[VARIATION] > 0:
            correlation = min(max(covariation / root / math.sqrt(target[VARIATION]), -1.0), 1.0)
    line, offset = table[pair], target[RESIDUE] / target[WEIGHT_SUM] - slope * shift
    line[SLOPE], line[CENTRE], line[OFFSET] = slope * scale, centre, offset
    line[CORRELATION], line[DEVIATION] = correlation, root / scale
    line[_SQUARES] = target[VARIATION] - slope * covariation
    line[_TERMS] = max(target[VARIATION], slope * squares * slope)

    intercept, y_mean = (offset + target[MEAN], 0.0) if is_absolute else (offset, target[MEAN])
    _put(scaling[pair], line[SLOPE], centre, intercept, y_mean)
    if source == _OWN_PASS or (source == _RESIDUALS and _is_close(line)):
        _put(rechecks[pair], line[SLOPE], centre, intercept, y_mean)


@helper
def _normalizer(size: float) -> float:
    """Return the power of 2 that brings a positive number nearest to [0.5, 1)."""
    factor, step = 1.0, 0.5 if size >= 1 else 2.0
    for _ in range(_MAX_DOUBLINGS):
        if 0.5 <= size * factor < 1:
            break
        factor *= step
    return factor


@helper
def _is_close(line: Any) -> bool:
    """Tell whether a fit is so close that the moments have too few digits of its residuals."""
    return bool(line[_SQUARES] < _MIN_SHARE * line[_TERMS])


@helper
def _conclude(
    pair: int, table: Any, statistics: Any, totals: Any, source: int, is_scaled: bool, results: Any
) -> None:
    """Write a pair's total, for the loss to finish, and as much of its line as is wanted."""
    line, target = table[pair], statistics[pair % len(statistics)]
    slope, centre, offset, total = line[SLOPE], line[CENTRE], line[OFFSET], line[_SQUARES]
    if source < _RESIDUALS:
        total = line[CORRELATION] if source == _CORRELATION else abs(line[CORRELATION])
    elif source == _OWN_PASS or _is_close(line):
        total = totals[pair, 0]
    is_lost = not math.isfinite(slope) or (abs(slope) < _MIN_SLOPE and line[CORRELATION] != 0)
    results[0, pair] = math.nan if is_scaled and is_lost else total
    if len(results) > 1:
        results[1, pair], results[2, pair] = slope, target[MEAN] - slope * centre + offset
    if len(results) > 3:
        mean = centre - offset / slope if slope != 0 else centre
        results[3, pair], results[4, pair] = mean, target[MEAN] + (offset + slope * (mean - centre))
