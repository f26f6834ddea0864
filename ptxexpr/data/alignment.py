"""Rows are matched by position, so pandas objects whose labels say otherwise are refused."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ptxexpr.errors import DataError
from ptxexpr.ir import Integers


def index_of(value: Any) -> Any:
    """Return the row labels of a pandas Series or frame, and None for anything else."""
    pandas = sys.modules.get("pandas")
    return value.index if pandas and isinstance(value, pandas.Series | pandas.DataFrame) else None


def indexes_in(data: object, label: str) -> list[tuple[str, Any]]:
    """List the row labels of a pandas object or of a mapping's entries, each with its owner."""
    if isinstance(data, Mapping):
        return [(f"{label}[{key!r}]", index_of(value)) for key, value in data.items()]
    return [(label, index_of(data))]


def check_order(indexes: Iterable[tuple[str, Any]]) -> None:
    """Refuse two indexes that have the same labels in different orders. None is skipped."""
    distinct: list[tuple[str, Any]] = []
    for owner, index in indexes:
        if index is None or any(index.equals(other) for _, other in distinct):
            continue
        for first, other in distinct:
            if _have_same_labels(index, other):
                raise DataError(
                    f"{owner} has the row labels of {first} in another order; to match them by "
                    "label, reorder one with .loc[other.index], or to match them by position, pass "
                    "its .to_numpy()"
                )
        distinct.append((owner, index))


def _have_same_labels(one: Any, other: Any) -> bool:
    if len(one) != len(other) or one.nlevels != other.nlevels:
        return False
    return bool(one.isin(other).all() and other.isin(one).all())


def check_mask(mask: object, label: str, owner: str, index: Any) -> None:
    """Refuse a boolean Series that has the labels of what it selects from in another order."""
    if index_of(mask) is not None and getattr(getattr(mask, "dtype", None), "kind", "") == "b":
        check_order([(owner, index), (label, index_of(mask))])


class FormulaLabels(NamedTuple):
    """The labels of a population's formulas: those of its Series, or else their numbers."""

    index: Any = None  # pandas', if they came in a Series
    numbers: Integers | None = None  # that they had in the population that they were taken from

    def take(self, members: Integers) -> "FormulaLabels":
        if self.index is not None:
            return FormulaLabels(self.index[members])
        return FormulaLabels(None, members if self.numbers is None else self.numbers[members])

    def compared_with(self, other: Any, count: int) -> Any:
        """Return the index that a pandas object with the index `other` must not contradict."""
        if self.index is not None or other is None:
            return self.index
        pandas = sys.modules["pandas"]
        in_order = pandas.RangeIndex(count)
        is_renumbered = self.numbers is None or other.equals(in_order)
        return in_order if is_renumbered else pandas.Index(self.numbers)

    def check_params(self, params: Any, count: int) -> None:
        """Refuse parameters, by formula, whose labels put them in another order."""
        if isinstance(params, Mapping) or (index_of(params) is not None and params.ndim == 2):
            indexes = [each for each in indexes_in(params, "params") if each[1] is not None]
            own = self.compared_with(indexes[0][1], count) if indexes else None
            check_order([("the formulas", own), *indexes])
