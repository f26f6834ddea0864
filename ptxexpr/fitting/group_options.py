"""Checks `per_group=` and `group_params=`."""

from collections.abc import Iterable
from numbers import Integral
from typing import NamedTuple

import numpy as np

from ptxexpr.backends.transfer import to_host
from ptxexpr.calls.formulas import Formulas
from ptxexpr.calls.free_names import FreeFormulas
from ptxexpr.data.columns import to_column
from ptxexpr.data.params import is_named, named_params
from ptxexpr.errors import DataError, InputTypeError, OptionError, did_you_mean
from ptxexpr.options import check_names
from ptxexpr.util.strided import Array, View, is_dense, with_leading_axis

Keys = tuple[str, ...] | tuple[int, ...]


def check_keys(per_group: object, group: object, is_scaled: bool) -> Keys | None:
    """Return the names or the constants' numbers that `per_group` lists, or None for all."""
    if group is not None:
        raise OptionError("group gives a formula one group, and per_group all of them; choose one")
    if is_scaled:
        raise OptionError(
            "per_group takes no linear_scaling; write a slope and an intercept into the formula, "
            "and list those that each group has its own of"
        )
    if per_group is True:
        return None
    if isinstance(per_group, str | set | frozenset) or not isinstance(per_group, Iterable):
        kind = type(per_group).__name__
        raise InputTypeError(f"per_group must be a list of names, in order, or True, not a {kind}")
    if is_named(per_group):
        raise InputTypeError("per_group lists names only; give their starts as group_params")
    if not (keys := list(per_group)):
        raise OptionError("per_group lists no parameter; leave it out to share them all")
    if not all(isinstance(key, Integral) and not isinstance(key, bool) for key in keys):
        return check_names(keys, "per_group")
    if len(set(keys)) < len(keys):
        raise OptionError("per_group lists a constant more than once")
    return tuple(map(int, keys))


def with_defaults(formulas: Formulas, params: object, keys: Keys | None) -> object:
    """Give `params` a start of 1 for the listed names that it lacks, which also declares them."""
    names = [key for key in keys or () if isinstance(key, str)]
    if formulas.parameters is not None:
        names = [name for name in names if name in (formulas.named or ()) and params is not None]
    if not names or not (params is None or is_named(params)):
        return params
    given = named_params(params, None, formulas.count)
    return given | {name: 1.0 for name in names if name not in given}


class PerGroup(NamedTuple):
    """Says which parameters each group has its own of, and where they start."""

    columns: tuple[int, ...]  # among the declared parameters
    starts: Array | None  # (formulas or 1, groups, columns), dense and in float64

    @staticmethod
    def of(
        keys: Keys | None, starts: object, free: Formulas, width: int, groups: int
    ) -> "PerGroup":
        """Check them against formulas that have declared so many parameters."""
        if isinstance(free, FreeFormulas):
            free.check_shared("per_group")
        columns = tuple(range(width) if keys is None else (_column(k, free, width) for k in keys))
        if starts is None:
            return PerGroup(columns, None)
        if is_named(starts):
            raise InputTypeError(
                "group_params must be an array, in the order of the groups' labels"
            )
        array, shape = to_column(starts, "group_params"), (groups, len(columns))
        if array.shape not in (shape, (free.count, *shape)):
            raise DataError(
                f"group_params must have the shape {shape}, or {(free.count, *shape)} for each "
                f"formula to have its own, not {array.shape}"
            )
        if not (isinstance(array, View) and array.dtype == np.float64 and is_dense(array)):
            array = np.require(to_host(array), np.float64, ("C", "A"))
        return PerGroup(columns, with_leading_axis(array) if array.shape == shape else array)

    def between(self, first: int, stop: int) -> "PerGroup":
        """Select a range of the formulas, for another process."""
        if self.starts is None:
            return self
        starts = to_host(self.starts)
        return self._replace(starts=starts if len(starts) == 1 else starts[first:stop])


def _column(key: str | int, free: Formulas, width: int) -> int:
    if free.named is None and isinstance(key, int):
        if not 0 <= key < width:
            raise OptionError(
                f"per_group lists constant {key}, but the formulas have at most {width}, which are "
                "numbered from 0"
            )
        return key
    if free.named is None:
        raise OptionError(
            f"per_group names {key!r}, but the parameters are the constants; list their numbers"
        )
    if not isinstance(key, str):
        raise OptionError(f"the parameters have names, so per_group must list those, not {key}")
    if key not in free.named:
        advice = did_you_mean(key, free.named)
        raise OptionError(f"per_group names {key!r}, which is not among the parameters{advice}")
    if free.count and key not in free.source.program.variables:
        advice = did_you_mean(key, free.source.program.variables)
        raise DataError(f"per_group names {key!r}, which no formula uses{advice}")
    return free.named.index(key)
