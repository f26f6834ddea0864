"""Record the shape and column names of a Dataset's data, so that formulas can bind to it later."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ptxexpr.data.adapters import ColumnSource, Named, Naming, Positional, open_table
from ptxexpr.data.broadcasting import broadcast
from ptxexpr.data.columns import to_column
from ptxexpr.errors import DataError, InputTypeError, PtxExprError
from ptxexpr.frontend.dialects import PLAIN
from ptxexpr.util.strided import Array, Shape, View

_PLACEHOLDER = np.array(np.nan, np.float32)  # replaces an invalid column, to keep the indices


class Schema(NamedTuple):
    """Describes a Dataset's columns, without holding them."""

    shape: Shape
    variables: tuple[str, ...] | None  # the names that the caller gave
    labels: list[str | None] | None  # the data's own column names, or None if it has none
    ordered: bool  # see `ColumnSource.ordered`
    flat: bool  # whether the data was a 1-D array
    column_errors: dict[
        int, PtxExprError
    ]  # by index, the error to raise if an invalid column is used

    def check(self, variables: tuple[str, ...] | None) -> None:
        if variables and self.variables and variables != self.variables:
            raise DataError(
                f"variables is {list(variables)}, but the Dataset's columns are already named "
                f"{list(self.variables)}"
            )

    def column_names(self, variables: tuple[str, ...] | None) -> tuple[str, ...]:
        """List the columns' names in order, if they have both an order and names."""
        if self.labels is None or not self.ordered:
            return (self.variables or variables or ()) if self.ordered else ()
        return tuple(f"column {i}" if name is None else name for i, name in enumerate(self.labels))

    def open(self, columns: Sequence[Array], naming: Naming) -> ColumnSource:
        guarded = CheckedColumns(columns, self.column_errors)
        if self.labels is not None:
            table = _Labelled(guarded, self.labels, self.shape, ordered=self.ordered)
            table.declared = self.variables is not None
            return table
        naming = naming._replace(variables=self.variables or naming.variables)
        return Positional(guarded, self.shape, naming, flat=self.flat)


def read(
    data: object, variables: tuple[str, ...] | None
) -> tuple[Schema, list[Array], list[Array]]:
    """Convert all the columns; return the schema, the columns, and those that decide the dtype."""
    table = open_table(data, Naming(variables, PLAIN), stacked=True)
    labels = table.labels if isinstance(table, Named) else None
    columns, typed = [], []
    column_errors: dict[int, PtxExprError] = {}
    for index in range(len(table)):
        try:
            value = table[index]
            column = to_column(value, f"column {labels[index] if labels else index!r}")
        except (DataError, InputTypeError) as error:
            column_errors[index] = type(error)(str(error))  # drop the traceback: it holds the data
            value, column = None, _PLACEHOLDER
        columns.append(column)
        if column.shape or hasattr(value, "dtype") or isinstance(column, View):
            typed.append(column)
    if columns and len(column_errors) == len(columns):
        raise column_errors[0]
    shape = broadcast(table.shapes(), [column for column in columns if column.shape]) or (1,)
    flat = isinstance(table, Positional) and table.flat
    return Schema(shape, variables, labels, table.ordered, flat, column_errors), columns, typed


class CheckedColumns:
    """Wraps a sequence of columns, and raises the recorded error when an invalid one is read."""

    def __init__(self, columns: Sequence[Array], column_errors: dict[int, PtxExprError]) -> None:
        self._columns, self._refusals = columns, column_errors

    def __len__(self) -> int:
        return len(self._columns)

    def __getitem__(self, index: int) -> Array:
        if index in self._refusals:
            raise copy.copy(self._refusals[index])
        return self._columns[index]


class _Labelled(Named):
    def __init__(
        self, columns: CheckedColumns, labels: list[str | None], shape: Shape, *, ordered: bool
    ) -> None:
        super().__init__(columns, labels)
        self._shape, self.ordered = shape, ordered

    def __getitem__(self, index: int) -> Any:
        return self._data[index]

    def shapes(self) -> Iterable[tuple[str, Shape]]:
        return [("the data", self._shape)]
