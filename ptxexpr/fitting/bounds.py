"""Reads `bounds=`, and lays the bounds out beside the parameters, with the starts moved inside."""

import math
from typing import Any, NamedTuple

import numpy as np

from ptxexpr.backends.transfer import to_host
from ptxexpr.calls.formulas import Formulas
from ptxexpr.calls.free_names import FreeFormulas
from ptxexpr.calls.problems import to_local
from ptxexpr.calls.scorer import Scorer
from ptxexpr.cuda import streams
from ptxexpr.data.columns import to_column
from ptxexpr.data.params import is_named, stack, to_scalar
from ptxexpr.errors import DataError, InputTypeError, OptionError, did_you_mean
from ptxexpr.fitting.lm_state import rounded
from ptxexpr.fitting.multistart import Starts, is_varied
from ptxexpr.jit import faults
from ptxexpr.jit.loops import helper
from ptxexpr.ops.machine import FLOAT32
from ptxexpr.options import name_of
from ptxexpr.util.strided import Array, View, device_of, with_leading_axis

_OPEN = -math.inf, math.inf
# This share of a float32 is 0.6 to 1.2 of the distance to the next, so adding it rounds to that.
_FLOAT32_STEP, _FLOAT32_TINY = 0.6 * 2.0**-23, 2.0**-149


class Bounds(NamedTuple):
    """Holds matrices that broadcast to (formulas, k), in the order of the result's `params`."""

    lower: Array
    upper: Array

    @staticmethod
    def of(bounds: Any, formulas: Formulas, width: int) -> "Bounds":
        """Check all that the host may look at. Only a call that does not wait keeps device data."""
        if is_named(bounds):
            sides = _by_name(bounds, formulas)
        else:
            pair = zip(_pair(bounds, "bounds"), _OPEN, strict=True)
            sides = [_matrix(each, end, formulas.count, width) for each, end in pair]
        lower, upper = (to_host(side) if streams.may_wait() else side for side in sides)
        if isinstance(lower, np.ndarray) and isinstance(upper, np.ndarray):
            is_valid = (lower <= upper) & (lower < math.inf) & (upper > -math.inf)
            for formula, column in np.argwhere(~is_valid)[:1].tolist():
                low, high = (side[formula, column] for side in np.broadcast_arrays(lower, upper))
                raise DataError(
                    f"no number is within the bounds ({low}, {high}); each must be (low, high), "
                    "and an array has -inf or inf where there is none"
                )
        return Bounds(lower, upper)

    def between(self, first: int, stop: int) -> "Bounds":
        """Return those of a range of the formulas, on the host."""
        return Bounds._make(
            side if len(side) == 1 else side[first:stop] for side in map(to_host, self)
        )


def _pair(value: object, label: str) -> tuple[object, object]:
    if not (isinstance(value, tuple | list) and len(value) == 2):
        raise InputTypeError(f"{label} must be one (low, high), with None for an open side")
    if isinstance(value, list) and all(isinstance(each, tuple) for each in value):
        raise InputTypeError(f"{label} must be one (low, high), not a list of a pair for each")
    return value[0], value[1]


def _matrix(side: object, end: float, count: int, width: int) -> Array:
    array = to_column(end if side is None else side, "bounds")
    while len(array.shape) < 2:
        array = with_leading_axis(array)
    rows, columns, *rest = array.shape
    is_padded = rows == count and columns > width > 0  # as `params` may be
    if rest or rows not in (1, count) or not (columns in (1, width) or (is_padded and count > 1)):
        raise DataError(
            f"each side of bounds must be a number, or have the shape ({width},) or "
            f"({count}, {width}), not {to_column(side, 'bounds').shape}"
        )
    return array


def _by_name(bounds: Any, formulas: Formulas) -> list[Array]:
    pairs = {name_of(key) or "": _pair(pair, f"bounds[{key!r}]") for key, pair in bounds.items()}
    if "" in pairs or len(pairs) != len(bounds):
        raise InputTypeError("the keys of bounds must be distinct strings or symbols")
    if formulas.named is None and pairs:
        raise OptionError(
            "bounds has names, but the constants are what is fitted; declare parameters=[...], or "
            "pass one (low, high)"
        )
    names = formulas.names if isinstance(formulas, FreeFormulas) else formulas.named or ()
    for name in pairs:
        if name not in names:
            raise DataError(f"bounds has {name!r}, which is not fitted{did_you_mean(name, names)}")
    sides: list[Array] = []
    for index, end in enumerate(_OPEN):
        given = {name: pair[index] for name, pair in pairs.items() if pair[index] is not None}
        if isinstance(formulas, FreeFormulas) and not formulas.is_shared:
            sides.append(formulas.spread(given, end))
            continue
        scalars = [to_scalar(given.get(n, end), n, formulas.count) for n in formulas.named or ()]
        device = next((device_of(each) for each in scalars if isinstance(each, View)), None)
        sides.append(stack(scalars or [end], None, formulas.count, device))
    return sides


def confine(scorer: Scorer, starts: Starts, bounds: Bounds) -> Starts:
    """Queue the starts' move into the bounds, and give them the bounds of each parameter."""
    local, count = scorer.local, scorer.job.count
    lower, upper, given = scorer.matrices(count, *[starts.given.shape[1]] * 3)
    inside = starts._replace(given=given, bounds=(lower, upper))
    options = scorer.batch.format is FLOAT32, local.fault_record()
    local.parallel_for(_confine, count, starts, *_on_local(scorer, bounds), inside, *options)()
    return inside


def finish(scorer: Scorer, starts: Starts, bounds: Bounds, values: Array, has_names: bool) -> Array:
    """Queue flags for the result's `values` that are at a bound, and clip those of unused names."""
    flags = scorer.local.empty(values.shape, np.dtype(np.bool_))
    arguments = starts, *_on_local(scorer, bounds), has_names, values, flags
    scorer.local.parallel_for(_finish, scorer.job.count, *arguments)()
    return flags


def _on_local(scorer: Scorer, bounds: Bounds) -> list[Any]:
    """Return each side as a dense float64 matrix, and its step from one column to the next."""
    count, device = scorer.job.count, scorer.local.ordinal
    return [(to_local(scorer, stack([], s, count, device)), int(s.shape[1] > 1)) for s in bounds]


@helper
def _at(side: Any, formula: int, column: int) -> float:
    matrix, step = side
    return float(matrix[min(formula, len(matrix) - 1), column * step])


@helper
def _confine(
    formula: int, starts: Starts, low: Any, high: Any, inside: Starts, is_float32: bool, fault: Any
) -> None:
    for index in range(len(starts.columns)):
        value = starts.given[min(formula, len(starts.given) - 1), index]
        lower, upper, column = -math.inf, math.inf, starts.columns[index]
        if is_varied(starts, formula, index):
            lower, upper = _at(low, formula, column), _at(high, formula, column)
            if not (lower <= upper and lower < math.inf and upper > -math.inf):
                faults.report(fault, faults.EMPTY_BOUNDS, formula, column)
                value = math.nan
            elif is_float32 and _float32_from(lower) <= -_float32_from(-upper):
                lower, upper = _float32_from(lower), -_float32_from(-upper)
        inside.bounds[0][formula, index], inside.bounds[1][formula, index] = lower, upper
        inside.given[formula, index] = min(max(value, lower), upper)


@helper
def _float32_from(least: float) -> float:
    """Return the smallest float32 that is at least this; or itself, beyond their range."""
    value = rounded(least, True)
    if -math.inf < value < least:
        return rounded(value + max(_FLOAT32_STEP * abs(value), _FLOAT32_TINY), True)
    return value if math.isfinite(value) else least


@helper
def _finish(
    formula: int, starts: Starts, low: Any, high: Any, has_names: bool, values: Any, flags: Any
) -> None:
    for column in range(starts.width):
        flags[formula, column] = False
        if has_names:
            value = max(values[formula, column], _at(low, formula, column))
            values[formula, column] = min(value, _at(high, formula, column))
    lower, upper = starts.bounds
    for index in range(len(starts.columns)):
        column = starts.columns[index]
        if is_varied(starts, formula, index):
            value = values[formula, column]
            flags[formula, column] = value in (lower[formula, index], upper[formula, index])
