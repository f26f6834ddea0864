"""Reads the labels that put a Dataset's rows into groups, and numbers the groups in their order."""

import datetime
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.backends.transfer import to_host
from ptxexpr.cuda.interop import borrow
from ptxexpr.data.adapters import Naming, open_table
from ptxexpr.data.schema import Schema
from ptxexpr.errors import DataError, InputTypeError, listing
from ptxexpr.frontend.dialects import PLAIN
from ptxexpr.ir.program import Indices
from ptxexpr.util import pickles
from ptxexpr.util.strided import Array, Shape, View


class Groups(NamedTuple):
    """Says which group each row is in."""

    labels: NDArray[Any]  # (groups,): sorted, distinct and read-only
    numbers: Indices  # (rows,): the index of each row's label

    @staticmethod
    def of(given: object, data: object, schema: Schema) -> "Groups | None":
        """Read `groups=`. The tables of a 3-D array are groups without it."""
        shape = schema.shape
        if given is None and (len(shape) == 1 or schema.labels is not None):
            return None
        if isinstance(given, str):
            table = open_table(data, Naming(schema.variables, PLAIN), stacked=True)
            if (index := table.find(given)) is None:
                known = listing(map(repr, table.names()))
                raise DataError(f"groups names the column {given!r}, but X has only {known}")
            given = table[index]
        values = np.arange(shape[0]) if given is None else host_labels(given, "groups")
        labels, numbers = _distinct(values.ravel(), "groups")
        return Groups(labels, _for_each_row(numbers.reshape(values.shape), shape))

    @staticmethod
    def load(fields: tuple[NDArray[Any], Indices], shape: Shape) -> "Groups":
        """Take the fields from a pickle."""
        labels, numbers = fields
        if numbers.shape != (math.prod(shape),) or numbers.max(initial=-1) >= len(labels):
            raise pickles.unreadable("its groups do not fit its rows")
        labels.flags.writeable = False
        return Groups(labels, numbers)

    @staticmethod
    def union(parts: list[NDArray[Any]]) -> "Groups":
        """Join the labels of several parts of the rows, which are themselves elsewhere."""
        parts = [part for part in parts if len(part)] or parts
        if len({part.dtype.kind for part in parts}) > 1:  # which NumPy would round, or make text of
            parts = [part.astype(object) for part in parts]
        return Groups(_distinct(np.concatenate(parts), "groups")[0], np.empty(0, np.int32))

    def among(self, labels: NDArray[Any]) -> "Groups":
        """Renumber the groups by their places among more labels."""
        if len(labels) == len(self.labels):
            return self
        wider = self._replace(labels=labels)
        return Groups(labels, wider.find(self.labels)[self.numbers])

    def choose(self, given: object, count: int) -> Array:
        """Check `group=`. Return each formula's group number, or else integer labels on a GPU."""
        is_label = isinstance(given, tuple) and given and not isinstance(given[0], tuple)
        if is_label and any(isinstance(label, tuple) for label in self.labels[:1].tolist()):
            given = [given] * count
        wanted = read_labels(given, "group")
        if wanted.shape not in ((), (count,)):
            raise DataError(
                f"group must be one label, or one for each of the {count} formula(s), but it has "
                f"the shape {wanted.shape}"
            )
        if isinstance(wanted, View) and count and _is_integral(wanted) and self.has_integers:
            return wanted if wanted.shape else wanted._replace(shape=(count,), strides=(0,))
        return np.ascontiguousarray(np.broadcast_to(self.find(to_host(wanted).ravel()), (count,)))

    @property
    def has_integers(self) -> bool:
        """Whether a GPU can look the labels up."""
        return _is_integral(self.labels)

    def find(self, wanted: NDArray[Any]) -> Indices:
        """Return the numbers of the groups that have these labels."""
        labels, count = self.labels, len(self.labels)
        if labels.dtype.kind != wanted.dtype.kind:
            labels, wanted = _as_times(labels), _as_times(wanted)
        if not (count and wanted.dtype.kind == labels.dtype.kind != "O"):
            places = {label: number for number, label in enumerate(labels.tolist())}
            try:
                numbers = np.array([places.get(label, -1) for label in wanted.tolist()], np.int32)
            except TypeError as error:
                raise InputTypeError(f"group holds something that is no label: {error}") from None
            is_known = numbers >= 0
        else:
            is_range = self.has_integers and labels[0] == 0 and labels[-1] == count - 1
            numbers = (wanted if is_range else labels.searchsorted(wanted)).astype(np.int32)
            is_known = labels.take(numbers, mode="clip") == wanted
        if not is_known.all():
            [unknown] = _shown(wanted[~is_known][:1])
            raise DataError(
                f"group holds {unknown}, which is not among the Dataset's groups: "
                f"{listing(_shown(labels[:100]))}"
            )
        return numbers


def read_labels(value: Any, name: str) -> Array:
    """Convert labels of any type. Unlike a column's integers, they must never become floats."""
    if isinstance(value, View):
        return value
    if (view := borrow(value, name)) is not None:
        return view
    nulls = getattr(value, "null_count", 0)  # of Arrow or polars
    if np.ma.is_masked(value) or (nulls() if callable(nulls) else nulls):
        raise _missing(name)
    if isinstance(value, list | tuple) and value and isinstance(value[0], tuple):
        return np.fromiter(value, object, len(value))  # where NumPy would see another axis
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InputTypeError(f"{name} cannot be read as an array: {error}") from error
    if isinstance(value, list | tuple) and array.dtype.kind in "USf":  # as the types may be mixed
        return np.array(value, object)
    return array


def host_labels(value: object, name: str) -> NDArray[Any]:
    return to_host(read_labels(value, name))


def _distinct(values: NDArray[Any], name: str) -> tuple[NDArray[Any], Indices]:
    """Return the sorted labels, and the index of each value among them."""
    if values.dtype.kind != "O":
        labels, numbers = np.unique(values, return_inverse=True)
        if (labels != labels).any():
            raise _missing(name)
    else:
        try:  # by hashing, as sorting all the objects takes far longer
            distinct = set(items := values.tolist())
            if any(map(_is_missing, distinct)):
                raise _missing(name)
            places = {label: number for number, label in enumerate(sorted(distinct))}
        except TypeError as error:
            raise InputTypeError(f"{name} holds labels that cannot be sorted: {error}") from None
        numbers = np.fromiter(map(places.__getitem__, items), np.int32, len(items))
        labels = np.fromiter(places, object, len(places))
        if set(map(type, places)) in ({int}, {float}, {str}):
            plain = np.array(list(places))
            labels = plain if plain.tolist() == labels.tolist() else labels
    labels.flags.writeable = False
    return labels, numbers.astype(np.int32)


def _as_times(labels: NDArray[Any]) -> NDArray[Any]:
    """Convert objects that are dates or durations to NumPy's, which compare across units."""
    if labels.dtype.kind == "O" and labels.size:
        for kind, convert in (datetime.date, np.datetime64), (datetime.timedelta, np.timedelta64):
            if all(isinstance(x, kind) and not getattr(x, "tzinfo", None) for x in labels):
                # Those of pandas would otherwise lose their nanoseconds.
                return np.array([convert(getattr(x, "asm8", x)) for x in labels])
    return labels


def _shown(labels: NDArray[Any]) -> list[str]:
    return list(map(str, labels) if labels.dtype.kind in "mM" else map(repr, labels.tolist()))


def _is_missing(label: object) -> bool:
    if isinstance(label, tuple):
        return any(map(_is_missing, label))
    return label is None or type(label).__name__ == "NAType" or label != label


def _for_each_row(numbers: Indices, shape: Shape) -> Indices:
    """Flatten numbers that are given for each row, or for each entry of the rows' first axis."""
    if numbers.shape == shape[:1]:
        return numbers.repeat(math.prod(shape[1:]))
    if numbers.shape not in (shape, (*shape, 1)):
        rows = f"{shape[0]} rows" if len(shape) == 1 else f"the shape {shape}"
        raise DataError(f"groups has the shape {numbers.shape}, but X has {rows}")
    return numbers.ravel()


def _is_integral(array: Array) -> bool:
    return array.dtype.kind in "iu" and np.can_cast(array.dtype, np.int64)


def _missing(name: str) -> DataError:
    return DataError(f"{name} has a missing value; give each a label")
