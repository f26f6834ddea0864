"""Reject pandas objects whose row labels disagree in order, since rows are matched by position."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.errors import DataError
from ptxexpr.ir.program import Integers
from ptxexpr.util import forks


def index_of(value: Any) -> Any:
    """Return the row labels of a pandas Series or frame, and None for anything else."""
    pandas = forks.imported("pandas")
    return value.index if pandas and isinstance(value, pandas.Series | pandas.DataFrame) else None


def indexes_in(data: object, label: str) -> list[tuple[str, Any]]:
    """List (description, row labels) for a pandas object, or for each entry of a mapping."""
    if isinstance(data, Mapping):
        return [(f"{label}[{key!r}]", index_of(value)) for key, value in data.items()]
    return [(label, index_of(data))]


def check_order(indexes: Iterable[tuple[str, Any]]) -> None:
    """Raise if two indexes have the same labels in different orders. Skip any that is None."""
    distinct: list[tuple[str, Any]] = []
    for owner, index in indexes:
        if index is None or not len(index):
            continue
        label = index[0]
        first, other = next(
            (each for each in distinct if _have_same_labels(index, each[1], label)), ("", None)
        )
        if other is None:
            distinct.append((owner, index))
        elif not _are_equal(index, other):
            raise DataError(
                f"{owner} has the row labels of {first} in another order; to match them by "
                "label, reorder one with .loc[other.index], or to match them by position, pass "
                "its .to_numpy()"
            )


def _have_same_labels(one: Any, other: Any, first_label: object) -> bool:
    if len(one) != len(other) or one.nlevels != other.nlevels:
        return False
    if one.equals(other):
        return True
    return first_label in other and bool(one.isin(other).all() and other.isin(one).all())


def _are_equal(one: Any, other: Any) -> bool:
    """Compare the labels themselves, whatever dtype holds them."""
    return bool(one.equals(other) or one.astype(object).equals(other.astype(object)))


def check_mask(mask: object, label: str, owner: str, index: Any) -> None:
    """Raise if `mask` is a boolean Series with the labels of `index` in another order."""
    if index_of(mask) is not None and getattr(getattr(mask, "dtype", None), "kind", "") == "b":
        check_order([(owner, index), (label, index_of(mask))])


class FormulaLabels(NamedTuple):
    """Holds the labels of a population's formulas: the index of their Series, or their numbers."""

    # None for 0, 1, ...; or a function that fetches them, as only a GPU may have them
    values: NDArray[Any] | Callable[[], Integers] | None = None
    from_series: bool = False  # if False, `values` are the formulas' indices before any selection

    @staticmethod
    def of(formulas: object) -> "FormulaLabels":
        index = index_of(formulas)
        return FormulaLabels() if index is None else FormulaLabels(index.to_numpy(), True)

    @staticmethod
    def join(parts: Sequence["FormulaLabels"]) -> "FormulaLabels":
        if not all(part.from_series for part in parts):
            return FormulaLabels()
        return FormulaLabels(np.concatenate([part._array().astype(object) for part in parts]), True)

    def _array(self) -> NDArray[Any]:
        return np.asarray(self.values() if callable(self.values) else self.values)

    def take(self, indices: Integers) -> "FormulaLabels":
        return self._replace(values=indices if self.values is None else self._array()[indices])

    def dump(self) -> tuple[list[Any], bool] | None:
        """Return the labels as plain data to pickle, or None unless they are integers or text."""
        labels = [] if self.values is None else self._array().tolist()
        is_plain = labels and set(map(type, labels)) <= {int, str}
        return (labels, self.from_series) if is_plain else None

    @staticmethod
    def load(stored: tuple[list[Any], bool] | None) -> "FormulaLabels":
        return FormulaLabels(np.array(stored[0], object), stored[1]) if stored else FormulaLabels()

    def check_params(self, params: Any, count: int) -> None:
        """Raise if per-formula parameters have the formulas' labels in another order."""
        if isinstance(params, Mapping) or (index_of(params) is not None and params.ndim == 2):
            indexes = [each for each in indexes_in(params, "params") if each[1] is not None]
            if indexes:
                check_order([self._reference_index(indexes[0][1], count), *indexes])

    def check_group(self, group: object, count: int) -> None:
        if (index := index_of(group)) is not None:
            check_order([self._reference_index(index, count), ("group", index)])

    def check_mask(self, mask: object, count: int) -> None:
        if (index := index_of(mask)) is not None:
            check_mask(mask, "the mask", *self._reference_index(index, count))

    def _reference_index(self, other: Any, count: int) -> tuple[str, Any]:
        """Return the (description, index) of the formulas, to check the index `other` against."""
        pandas = sys.modules["pandas"]
        numbers = pandas.RangeIndex(count)
        if self.values is None or (not self.from_series and other.equals(numbers)):
            return "a list of formulas (which are 0, 1, ...; a Series would have its own)", numbers
        return "the formulas", pandas.Index(self._array().tolist())
