"""What a Dataset remembers of its data's form, so that formulas find its columns by name."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ptxexpr.data.adapters import ColumnSource, Named, Naming, Numbered, open_table
from ptxexpr.data.broadcasting import broadcast
from ptxexpr.data.columns import to_column
from ptxexpr.errors import DataError, InputTypeError, PtxExprError
from ptxexpr.frontend.dialects import PLAIN
from ptxexpr.util.strided import Array, Shape, View

_STAND_IN = np.array(np.nan, np.float32)  # for a column that holds no numbers, to keep the places


class Schema(NamedTuple):
    shape: Shape
    variables: tuple[str, ...] | None
    labels: list[str | None] | None  # None if the columns go by their places
    ordered: bool
    flat: bool
    refusals: dict[int, PtxExprError]  # why each column that holds no numbers cannot be used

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
        guarded = Guarded(columns, self.refusals)
        if self.labels is not None:
            table = _Labelled(guarded, self.labels, self.shape, ordered=self.ordered)
            table.declared = self.variables is not None
            return table
        naming = naming._replace(variables=self.variables or naming.variables)
        return Numbered(guarded, self.shape, naming, flat=self.flat)


def read(
    data: object, variables: tuple[str, ...] | None
) -> tuple[Schema, list[Array], list[Array]]:
    """With all the columns, and those that have a say in the dtype."""
    table = open_table(data, Naming(variables, PLAIN))
    labels = table.labels if isinstance(table, Named) else None
    columns, typed = [], []
    refusals: dict[int, PtxExprError] = {}
    for place in range(len(table)):
        try:
            value = table[place]
            column = to_column(value, f"column {labels[place] if labels else place!r}")
        except (DataError, InputTypeError) as error:
            refusals[place] = type(error)(str(error))  # without the frames, which hold the data
            value, column = None, _STAND_IN
        columns.append(column)
        if column.shape or hasattr(value, "dtype") or isinstance(column, View):
            typed.append(column)
    if columns and len(refusals) == len(columns):
        raise refusals[0]
    shape = broadcast(table.shapes(), [column for column in columns if column.shape]) or (1,)
    flat = isinstance(table, Numbered) and table.flat
    return Schema(shape, variables, labels, table.ordered, flat, refusals), columns, typed


class Guarded:
    """Columns of which those that hold no numbers raise their errors."""

    def __init__(self, columns: Sequence[Array], refusals: dict[int, PtxExprError]) -> None:
        self._columns, self._refusals = columns, refusals

    def __len__(self) -> int:
        return len(self._columns)

    def __getitem__(self, place: int) -> Array:
        if place in self._refusals:
            raise copy.copy(self._refusals[place])
        return self._columns[place]


class _Labelled(Named):
    def __init__(
        self, columns: Guarded, labels: list[str | None], shape: Shape, *, ordered: bool
    ) -> None:
        super().__init__(columns, labels)
        self._shape, self.ordered = shape, ordered

    def __getitem__(self, place: int) -> Any:
        return self._data[place]

    def shapes(self) -> Iterable[tuple[str, Shape]]:
        return [("the data", self._shape)]
