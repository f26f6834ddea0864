"""Data that stays where the engines can read it, from call to call."""

import contextlib
import copy
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ptxexpr import options
from ptxexpr.cuda.device import Device
from ptxexpr.data.columns import to_column
from ptxexpr.data.layout import broadcast, format_of, home_of
from ptxexpr.data.sample import Sample, to_places
from ptxexpr.data.tables import Named, Naming, Numbered, Table, open_table
from ptxexpr.engines.dispatch import choose_device
from ptxexpr.engines.packing import columns_of, pack
from ptxexpr.engines.transfer import fetched
from ptxexpr.errors import DataError, InputTypeError, PtxExprError, host_memory
from ptxexpr.frontend.dialects import PLAIN
from ptxexpr.ops.machine import Format
from ptxexpr.options import Names, Settings
from ptxexpr.strided import Array, Shape, View

_STAND_IN = np.array(np.nan, np.float32)  # for a column that holds no numbers, to keep the places


class Dataset:
    """A copy of X, y and weights that stays on the device. Threads may share it.

    Args:
        X: The columns, in any form that `evaluate` takes.
        y: The target of each row. Only `score` needs it.
        weights: For each row, 0 or more. A row of weight 0 takes no part in a score.
        variables: The names of an array's columns. By default the formulas' dialect names them.
        dtype: "float32" or "float64". By default float32 if all the numeric columns are.
            Targets and weights are always kept in float64.
        device: "cpu", "cuda" or "cuda:1". By default where X is; for host data, the GPU if one
            is usable.
    """

    def __init__(
        self,
        X: object,
        y: object = None,
        weights: object = None,
        *,
        variables: Names = None,
        dtype: DTypeLike | None = None,
        device: str | None = None,
    ) -> None:
        fmt, place = options.check_dtype(dtype), options.check_device(device)
        self._variables = options.check_names(variables, "variables")
        with host_memory():
            table = open_table(X, Naming(self._variables, PLAIN))
            self._labels = table.labels if isinstance(table, Named) else None
            self._ordered, self._flat = table.ordered, isinstance(table, Numbered) and table.flat
            self._refusals: dict[int, PtxExprError] = {}
            columns, typed = self._read(table)
            self._shape = broadcast(table.shapes(), [c for c in columns if c.shape]) or (1,)
            self._y = None if y is None else _per_row(y, "y", self._shape)
            self._weights = None if weights is None else _per_row(weights, "weights", self._shape)
            _check_targets(self._y, self._weights)
            self._home = home_of(typed)
            self._place(choose_device(place, self._home), fmt or format_of(typed), columns)

    def __len__(self) -> int:
        """The number of rows."""
        return self._table.rows

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._format.dtype

    @property
    def device(self) -> str:
        return "cpu" if self._device is None else f"cuda:{self._device.ordinal}"

    def __repr__(self) -> str:
        size = f"{len(self):,} rows and {len(self._columns):,} columns"
        return f"<Dataset of {size}, {self.dtype}, on {self.device}>"

    def __reduce__(self) -> Any:
        raise InputTypeError("a Dataset cannot be pickled or copied; make another from the arrays")

    def _read(self, table: Table) -> tuple[list[Array], list[Array]]:
        """The columns, and those that have a say in the dtype."""
        columns, typed = [], []
        for place in range(len(table)):
            try:
                value = table[place]
                column = to_column(
                    value, f"column {self._labels[place] if self._labels else place!r}"
                )
            except (DataError, InputTypeError) as error:
                self._refusals[place] = error.with_traceback(None)
                value, column = None, _STAND_IN
            columns.append(column)
            if column.shape or hasattr(value, "dtype") or isinstance(column, View):
                typed.append(column)
        if columns and len(self._refusals) == len(columns):
            raise self._refusals[0]
        return columns, typed

    def _place(self, device: Device | None, fmt: Format, columns: list[Array]) -> None:
        self._device, self._format = device, fmt
        with device or contextlib.nullcontext():
            self._table = pack(device, columns, self._shape, fmt)
            if device:
                device.synchronize()  # so that the caller may change the arrays
        self._columns = columns_of(self._table, self._shape, range(len(columns)))
        self._whole: Sample | None = None
        self._other: Dataset | None = None

    def _under(self, settings: Settings) -> "Dataset":
        """The same data in the dtype and on the device that a call names. One such copy is kept."""
        fmt, device = settings.format or self._format, self._device
        if settings.place:
            device = choose_device(settings.place, device.ordinal if device else None)
        for each in self, self._other:
            if each is not None and each._format is fmt and each._device is device:
                return each
        other = Dataset.__new__(Dataset)
        other.__dict__ = copy.copy(self.__dict__)
        other._place(device, fmt, self._columns)
        self._other = other
        return other

    def _check_variables(self, variables: tuple[str, ...] | None) -> None:
        if variables and self._variables and variables != self._variables:
            raise DataError(
                f"variables is {list(variables)}, but the Dataset's columns are already named "
                f"{list(self._variables)}"
            )

    def _open(self, naming: Naming) -> Table:
        columns = _Columns(self._columns, self._refusals)
        if self._labels is not None:
            return _Labelled(columns, self._labels, self._shape, ordered=self._ordered)
        naming = naming._replace(variables=self._variables or naming.variables)
        return Numbered(columns, self._shape, naming, flat=self._flat)

    def _sample(self, rows: object) -> Sample:
        """For `rows=`."""
        if rows is None and self._whole is not None:
            return self._whole
        y, weights, table = self._y, self._weights, self._table
        if y is None:
            raise DataError("the Dataset has no y to score against; make it as Dataset(X, y)")
        places = None if rows is None else to_places(rows, len(self), "rows")
        if weights is not None and not (chosen := weights[... if places is None else places]).all():
            places = chosen.nonzero()[0] if places is None else places[chosen != 0]
        if not len(y if places is None else places):
            raise DataError("there is no row of nonzero weight to score")

        with self._device or contextlib.nullcontext():
            if places is not None:
                table = pack(self._device, self._columns, self._shape, self._format, places)
                y, weights = y[places], None if weights is None else weights[places]
            sample = Sample(self._device, table, y, weights)
        if rows is None:
            self._whole = sample
        return sample


class _Columns:
    def __init__(self, columns: list[Array], refusals: dict[int, PtxExprError]) -> None:
        self._columns, self._refusals = columns, refusals

    def __len__(self) -> int:
        return len(self._columns)

    def __getitem__(self, place: int) -> Array:
        if place in self._refusals:
            raise copy.copy(self._refusals[place])
        return self._columns[place]


class _Labelled(Named):
    def __init__(
        self, columns: _Columns, labels: list[str | None], shape: Shape, *, ordered: bool
    ) -> None:
        super().__init__(columns, labels)
        self._shape, self.ordered = shape, ordered

    def __getitem__(self, place: int) -> Any:
        return self._data[place]

    def shapes(self) -> Iterable[tuple[str, Shape]]:
        return [("the data", self._shape)]


def _per_row(values: object, label: str, shape: Shape) -> NDArray[np.float64]:
    """A flat copy on the host."""
    array = to_column(values, label)
    if array.shape not in (shape, (*shape, 1)):
        rows = f"{shape[0]} rows" if len(shape) == 1 else f"the shape {shape}"
        raise DataError(f"{label} has the shape {array.shape}, but X has {rows}")
    on_host = fetched(array) if isinstance(array, View) else array
    with np.errstate(all="ignore"):
        return on_host.astype(np.float64, order="C").reshape(math.prod(shape))


def _check_targets(y: NDArray[np.float64] | None, weights: NDArray[np.float64] | None) -> None:
    if weights is not None and len(bad := np.flatnonzero(~np.isfinite(weights) | (weights < 0))):
        raise DataError(
            f"weights must be finite and not negative, but row {bad[0]} has {weights[bad[0]]}"
        )
    counted = True if weights is None else weights != 0
    if y is not None and len(bad := np.flatnonzero(~np.isfinite(y) & counted)):
        raise DataError(f"y is {y[bad[0]]} in row {bad[0]}; drop that row, or give it weight 0")
