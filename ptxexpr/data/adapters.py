"""Adapt every form of `data` to a table of named columns, which are read only on demand."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple, Protocol

import numpy as np

from ptxexpr.data.alignment import index_of
from ptxexpr.data.columns import is_dask, to_array
from ptxexpr.errors import DataError, InputTypeError, listing
from ptxexpr.frontend.dialects import Vocabulary
from ptxexpr.options import name_of
from ptxexpr.util.lazy import lazy
from ptxexpr.util.strided import Array, Shape, View

_PART_OF_AN_ARRAY = re.compile(r"[xX]\[\d+\]|.*\[:, [1-9]\d*\]")  # x[:, 0] may be all of it


class ColumnSource(Protocol):
    """Gives access to the columns of a table by index, and finds their indices by name."""

    hint: str  # advice to append to the error for a missing column
    ordered: bool  # whether the order of the columns is meaningful, unlike that of a mapping
    is_unnamed: bool  # whether it is a table whose columns are known only by their order

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Any: ...

    def find(self, name: str) -> int | None:
        """Return the index of the column with this name, or None."""

    def names(self) -> Iterable[str]: ...

    def shapes(self) -> Iterable[tuple[str, Shape]]:
        """Return (name, shape) pairs. One pair may stand for all the columns of its shape."""


class Naming(NamedTuple):
    """Holds what is needed to name the columns of data that has no names of its own."""

    variables: tuple[str, ...] | None
    dialect: Vocabulary
    unbound: Sequence[str] = ()  # the formulas' names that are not parameters
    constants: Set[str] = frozenset()  # the names that may mean constants, such as pi


def open_table(data: Any, naming: Naming, *, stacked: bool = False) -> ColumnSource:
    """Return the adapter for a mapping, a Series, a frame or an array; if `stacked`, also 3-D."""
    if isinstance(data, Mapping):
        return _Mapping(data)
    if _is_row(data, naming.variables):
        return _Row(data, data.index)
    keys = column_keys(data)
    if keys is not None:
        if any(name_of(key) is not None for key in keys) or not keys:
            return _Frame(data, keys)
        # pandas, with numbered columns
        if naming.variables is None and keys != list(range(len(keys))):
            raise DataError(
                f"the columns are labelled {listing(map(repr, keys))}, so x0, x1, ... could mean "
                "their labels or their places; name them with variables=[...]"
            )
        columns = [data.iloc[:, i] for i in range(len(keys))]
        return Positional(columns, (len(data),), naming)

    array = to_array(data, "the data")
    if len(array.shape) == 2 or (stacked and len(array.shape) == 3):
        return Positional(_ColumnViews(array), array.shape[:-1], naming)
    if len(array.shape) != 1:
        found = f"{len(array.shape)}-D array" if array.shape else type(data).__name__
        raise InputTypeError(
            f"the data must be a mapping of names to arrays, a DataFrame, or a (rows, columns) or "
            f"1-D array, not a {found}"
        )
    return Positional([array], array.shape, naming, flat=True)


def without_rows(data: Any) -> Any:
    """Stand in for an array that is on a GPU or is Dask's, where only its columns' names count."""
    is_lent = hasattr(type(data), "__dlpack__") or hasattr(type(data), "__cuda_array_interface__")
    if (is_lent or is_dask(data)) and hasattr(data, "shape") and column_keys(data) is None:
        return np.empty((0, *data.shape[1:]))
    return data


def _is_row(data: Any, variables: tuple[str, ...] | None) -> bool:
    """Return whether this is a Series with text labels, to be read as one row of a table.

    It is a column instead if `variables` is a single name that is not among its labels.
    """
    if (index := index_of(data)) is None or data.ndim != 1 or index.dtype.kind not in "OUT":
        return False
    is_column = variables is not None and len(variables) == 1 and variables[0] not in index
    return not is_column and any(name_of(label) is not None for label in index)


def _only_variable(unbound: Sequence[str], constants: Set[str]) -> tuple[str, ...] | None:
    """Return the formulas' one variable, to name a 1-D array, or None if they have none."""
    needed = [name for name in unbound if name not in constants]
    if len(needed) > 1:
        raise DataError(
            f"a 1-D array is one column, but the formula needs both {needed[0]!r} and "
            f"{needed[1]!r}; pass a (rows, columns) array or a mapping"
        )
    if needed and _PART_OF_AN_ARRAY.fullmatch(needed[0]):
        raise DataError(
            f"{needed[0]!r} is a column of a (rows, columns) array, but the data is 1-D"
        )
    if not needed and (letters := [name for name in unbound if name == "E"]):
        raise DataError(
            f"{letters[0]!r} could be the constant or the 1-D array; name the array with "
            "variables=[...]"
        )
    return tuple(needed) or None


def column_keys(data: Any) -> list[Any] | None:
    """Return the keys of a structured array, an Arrow table or a pandas or polars frame."""
    if isinstance(data, np.ndarray):
        return list(data.dtype.names) if data.dtype.names else None
    for attribute in "column_names", "columns":
        if hasattr(type(data), attribute):
            if not hasattr(data, "__len__"):
                raise InputTypeError(f"a {type(data).__name__} has no rows yet; collect it first")
            return list(getattr(data, attribute))
    return None


class Named:
    """Adapts data whose columns have names of their own."""

    hint = ""
    ordered = True
    is_unnamed = False
    declared = False  # whether its names were also given as `variables`

    def __init__(self, data: Any, keys: Iterable[Any]) -> None:
        self._data, self.keys = data, list(keys)
        self.labels = [key if type(key) is str else name_of(key) for key in self.keys]
        self._indices = {name: i for i, name in enumerate(self.labels) if name is not None}

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: int) -> Any:
        name = self.labels[index]
        if len(self._indices) < len(self.keys) and name is not None and self._counts[name] > 1:
            raise DataError(f"the data has more than one column named {name!r}; rename or drop one")
        return self._entry(index)

    @lazy
    def _counts(self) -> Counter[str | None]:
        return Counter(self.labels)

    def _entry(self, index: int) -> Any:
        return self._data[self.keys[index]]

    def find(self, name: str) -> int | None:
        return self._indices.get(name)

    def names(self) -> Iterable[str]:
        return self._indices


class _Mapping(Named):
    ordered = False

    def __init__(self, data: Mapping[Any, Any]) -> None:
        super().__init__(data, (key for key in data if name_of(key) is not None))

    def shapes(self) -> Iterable[tuple[str, Shape]]:
        return [(name, _shape_of(self._data[self.keys[i]])) for name, i in self._indices.items()]


class _Frame(Named):
    def shapes(self) -> Iterable[tuple[str, Shape]]:
        data = self._data
        return [("the data", data.shape if isinstance(data, np.ndarray) else (len(data),))]

    def __getitem__(self, index: int) -> Any:
        column = super().__getitem__(index)
        if isinstance(self._data, np.ndarray) and column.shape != self._data.shape:
            raise DataError(f"column {self.labels[index]!r} has several values in each row")
        return column


class _Row(Named):
    """Adapts a pandas Series with text labels, such as one row of a frame."""

    hint = "; a Series with text labels is one row, so for a column pass its .to_numpy()"
    ordered = False

    def shapes(self) -> Iterable[tuple[str, Shape]]:
        return [("the data", (1,))]

    def _entry(self, index: int) -> Any:
        return self._data.iloc[index : index + 1]


class Positional:
    """Adapts columns that have only positions. They are named by `variables` or the dialect."""

    hint = "; name an array's columns with variables=[...]"
    ordered = True

    def __init__(self, columns: Any, shape: Shape, naming: Naming, *, flat: bool = False) -> None:
        """Name the columns. `flat` says that the data was a 1-D array."""
        variables = naming.variables
        if flat and not variables:
            variables = _only_variable(naming.unbound, naming.constants)
        if variables is not None and len(variables) != len(columns):
            raise DataError(
                f"variables has {len(variables)} name(s), but the data has {len(columns)} "
                f"column(s) of {shape[0]} row(s)"
            )
        self._columns, self._shape, self._dialect, self.flat = columns, shape, naming.dialect, flat
        self._indices = None if variables is None else {name: i for i, name in enumerate(variables)}
        self.is_unnamed = variables is None and not flat

    def __len__(self) -> int:
        return len(self._columns)

    def __getitem__(self, index: int) -> Any:
        return self._columns[index]

    def find(self, name: str) -> int | None:
        if self._indices is not None:
            return self._indices.get(name)
        index = self._dialect.column_index(name)
        return index if index is not None and index < len(self._columns) else None

    def names(self) -> Iterable[str]:
        return self._indices or map(self._dialect.column, range(len(self._columns)))

    def shapes(self) -> Iterable[tuple[str, Shape]]:
        return [("the data", self._shape)]


class _ColumnViews:
    """Presents an array as a sequence of column views, along its last axis."""

    def __init__(self, array: Array) -> None:
        self._array = array

    def __len__(self) -> int:
        return self._array.shape[-1]

    def __getitem__(self, i: int) -> Array:
        array = self._array
        if not isinstance(array, View):
            return array[..., i]
        address, dtype, shape, steps, device, owner, _ = array
        return View(address + i * steps[-1], dtype, shape[:-1], steps[:-1], device, owner)


def _shape_of(value: Any) -> Shape:
    """Return the shape of any value, even an unusable column, or () if it has none."""
    shape = getattr(value, "shape", None)
    if isinstance(shape, tuple):
        return tuple(shape)
    if hasattr(value, "__cuda_array_interface__"):
        return tuple(value.__cuda_array_interface__["shape"])
    try:
        return tuple(np.shape(value))
    except (RuntimeError, TypeError, ValueError):
        return ()
