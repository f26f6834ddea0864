"""Every form of `data` as a table of named columns, read only when a formula asks for them."""

import re
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, Protocol

import numpy as np

from ptxexpr.data.columns import to_array
from ptxexpr.errors import DataError, InputTypeError, listing
from ptxexpr.options import name_of
from ptxexpr.strided import Array, Shape, View

_NUMBERED = re.compile(r"x(0|[1-9][0-9]{0,17})")


class Table(Protocol):
    hint: str  # about its names, for an error

    def __contains__(self, name: str) -> bool: ...

    def __getitem__(self, name: str) -> Any: ...

    def names(self) -> Iterable[str]: ...

    def shapes(self) -> Iterable[tuple[str, Shape]]:
        """The columns' shapes, by name. One may stand for all of the same shape."""


def open_table(
    data: Any, variables: tuple[str, ...] | None, unbound: Sequence[str], constants: Set[str]
) -> Table:
    """`unbound` are the formula's names that are no parameters. Some may mean `constants`."""
    if isinstance(data, Mapping):
        return _Mapping(data)
    keys = _column_keys(data)
    if keys is not None:
        if any(name_of(key) is not None for key in keys) or not keys:
            return _Frame(data, keys)
        # pandas, with numbered columns
        if variables is None and keys != list(range(len(keys))):
            raise DataError(
                f"the columns are labelled {listing(map(repr, keys))}, so x0, x1, ... could mean "
                "their labels or their places; name them with variables=[...]"
            )
        columns = [data.iloc[:, i] for i in range(len(keys))]
        return _Numbered(columns, (len(data),), variables)

    array = to_array(data, "the data")
    if len(array.shape) == 2:
        return _Numbered(_Columns(array), array.shape[:1], variables)
    if len(array.shape) != 1:
        found = f"{len(array.shape)}-D array" if array.shape else type(data).__name__
        raise InputTypeError(
            f"the data must be a mapping of names to arrays, a DataFrame, or a (rows, columns) or "
            f"1-D array, not a {found}"
        )
    return _Numbered([array], array.shape, variables or _only_variable(unbound, constants))


def _only_variable(unbound: Sequence[str], constants: Set[str]) -> tuple[str, ...] | None:
    """The name for a 1-D array."""
    needed = [name for name in unbound if name not in constants]
    if len(needed) > 1:
        raise DataError(
            f"a 1-D array is one column, but the formula needs both {needed[0]!r} and "
            f"{needed[1]!r}; pass a (rows, columns) array or a mapping"
        )
    if not needed and (letters := [name for name in unbound if name in ("E", "I")]):
        raise DataError(
            f"{letters[0]!r} could be the constant or the 1-D array; name the array with "
            "variables=[...]"
        )
    return tuple(needed) or None


def _column_keys(data: Any) -> list[Any] | None:
    """The keys of a structured array, an Arrow table, or a pandas or polars frame."""
    if isinstance(data, np.ndarray):
        return list(data.dtype.names) if data.dtype.names else None
    for attribute in "column_names", "columns":
        if hasattr(type(data), attribute):
            if not hasattr(data, "__len__"):
                raise InputTypeError(f"a {type(data).__name__} has no rows yet; collect it first")
            return list(getattr(data, attribute))
    return None


class _Named:
    hint = ""

    def __init__(self, data: Any, keys: Iterable[Any]) -> None:
        self._data = data
        self._keys: dict[str, Any] = {}
        self._repeated: set[str] = set()
        for key in keys:
            name = key if type(key) is str else name_of(key)
            if name in self._keys:
                self._repeated.add(name)
            elif name is not None:
                self._keys[name] = key

    def __contains__(self, name: str) -> bool:
        return name in self._keys

    def __getitem__(self, name: str) -> Any:
        if name in self._repeated:
            raise DataError(f"the data has more than one column named {name!r}; rename or drop one")
        return self._data[self._keys[name]]

    def names(self) -> Iterable[str]:
        return self._keys


class _Mapping(_Named):
    def __init__(self, data: Mapping[Any, Any]) -> None:
        super().__init__(data, data)

    def shapes(self) -> Iterable[tuple[str, Shape]]:
        return [(name, _shape_of(self._data[key])) for name, key in self._keys.items()]


class _Frame(_Named):
    def shapes(self) -> Iterable[tuple[str, Shape]]:
        data = self._data
        return [("the data", data.shape if isinstance(data, np.ndarray) else (len(data),))]

    def __getitem__(self, name: str) -> Any:
        column = super().__getitem__(name)
        if isinstance(self._data, np.ndarray) and column.shape != self._data.shape:
            raise DataError(f"column {name!r} has several values in each row")
        return column


class _Numbered:
    """Columns that are known by their place: named by `variables`, or else x0, x1, ..."""

    hint = "; name an array's columns with variables=[...]"

    def __init__(self, columns: Any, shape: Shape, variables: tuple[str, ...] | None) -> None:
        if variables is not None and len(variables) != len(columns):
            raise DataError(
                f"variables has {len(variables)} name(s), but the data has {len(columns)} "
                f"column(s) of {shape[0]} row(s)"
            )
        self._columns, self._shape = columns, shape
        self._places = None if variables is None else {name: i for i, name in enumerate(variables)}

    def __contains__(self, name: str) -> bool:
        if self._places is not None:
            return name in self._places
        return bool(_NUMBERED.fullmatch(name)) and int(name[1:]) < len(self._columns)

    def __getitem__(self, name: str) -> Any:
        return self._columns[int(name[1:]) if self._places is None else self._places[name]]

    def names(self) -> Iterable[str]:
        return self._places or (f"x{i}" for i in range(len(self._columns)))

    def shapes(self) -> Iterable[tuple[str, Shape]]:
        return [("the data", self._shape)]


class _Columns:
    """The columns of a 2-D array, as views."""

    def __init__(self, array: Array) -> None:
        self._array = array

    def __len__(self) -> int:
        return self._array.shape[1]

    def __getitem__(self, i: int) -> Array:
        array = self._array
        if not isinstance(array, View):
            return array[:, i]
        address, dtype, (rows, _), (down, across), *_ = array
        return View(address + i * across, dtype, (rows,), (down,), array.device, array.owner)


def _shape_of(value: Any) -> Shape:
    """The shape of a column that may be of no use: text, say, or no array at all."""
    shape = getattr(value, "shape", None)
    if isinstance(shape, tuple):
        return tuple(shape)
    if hasattr(value, "__cuda_array_interface__"):
        return tuple(value.__cuda_array_interface__["shape"])
    try:
        return tuple(np.shape(value))
    except (RuntimeError, TypeError, ValueError):
        return ()
