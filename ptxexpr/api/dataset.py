"""Data that stays where the engines can read it, from call to call."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ptxexpr import options
from ptxexpr.api import display
from ptxexpr.api.scope import CallScope
from ptxexpr.backends.selection import choose_backend
from ptxexpr.backends.transfer import to_host
from ptxexpr.calls.sampled import Cluster
from ptxexpr.cuda import streams
from ptxexpr.data import schema
from ptxexpr.data.adapters import Named, Naming, open_table
from ptxexpr.data.alignment import check_order, indexes_in
from ptxexpr.data.broadcasting import common_device, format_of
from ptxexpr.data.columns import holds_dask
from ptxexpr.data.groups import Groups
from ptxexpr.data.schema import Schema
from ptxexpr.data.store import ColumnStore, Contents
from ptxexpr.data.targets import GivenTargets, HostTargets
from ptxexpr.distributed.backend import PartitionedRows
from ptxexpr.errors import (
    ClosedError,
    DataError,
    InputTypeError,
    OptionError,
    did_you_mean,
    host_memory,
    listing,
)
from ptxexpr.frontend.dialects import PLAIN
from ptxexpr.options import DeviceSpec, Names, Settings
from ptxexpr.util import forks, pickles
from ptxexpr.util.strided import Array, View


class Dataset:
    """A copy of X, y and weights that stays on the device. Threads may share it.

    If X is too large for the device or the budget it is not copied, but `streamed`: every call
    reads it where it lies, a chunk at a time.

    Args:
        X: The columns, in any form that `evaluate` takes. With a Dask client, the chunks of Dask's
            arrays and frames stay on the workers, and the keywords below hold there. An array of
            (groups, rows, columns) has a table for each group, and its y is (groups, rows).
        y: The target of each row, or (rows, targets) for several. `evaluate` does not need it.
            Or the name of a column of X, which is then taken out of X.
        weights: For each row, 0 or more, or a column's name as for y. A row of weight 0 takes no
            part in a score.
        groups: Each row's label, of any type that can be sorted; or the name of a column of X.
            It matters only to the calls that name groups.
        variables: The names of an array's columns. By default the formulas' dialect names them.
        dtype: "float32" or "float64". By default float32 if all the numeric columns are.
            Targets and weights are always kept in float64.
        device: "cpu", "cuda" or "cuda:1". By default where X is; for host data, the GPU if one
            is usable.
        memory_budget: The most bytes of that device's memory for the copy and a call together.
            Any copy of y and weights on the host comes on top.
        stream, progress: As for `evaluate`, while the copy is made.
    """

    _store: ColumnStore | None  # None once it is closed
    _cluster: Cluster | None = None  # if that has partitioned the rows, the store has none
    _index: Any = None  # the rows' labels, if they came from pandas
    _dask_y: Any = None  # as it was given, if the rows are on a cluster

    def __init__(
        self,
        X: object,
        y: object = None,
        weights: object = None,
        *,
        groups: object = None,
        variables: Names = None,
        dtype: DTypeLike | None = None,
        device: str | None = None,
        stream: object = None,
        memory_budget: float | None = None,
        progress: bool = False,
    ) -> None:
        asked, names = Settings.of(dtype, device), options.check_names(variables, "variables")
        with CallScope(asked, "Dataset", stream, memory_budget, progress) as settings:
            if isinstance(y, str):
                X, y = _take_column(X, y, "y")
            if isinstance(weights, str):
                X, weights = _take_column(X, weights, "weights")
            self._align(X, y, weights, groups)
            if holds_dask(X):
                forks.load("ptxexpr.distributed.partitions")
                from ptxexpr.distributed import partitions

                if (client := partitions.client()) and not partitions.in_a_task():
                    check_no_stream()
                    keywords: dict[str, Any] = {
                        "dtype": dtype,
                        "device": device,
                        "memory_budget": memory_budget,
                    }
                    self._partition(
                        client, partial(Dataset, variables=names, **keywords), X, y, weights, groups
                    )
                    self._dask_y = y
                    return
                X, y, weights, groups = partitions.computed(X, y, weights, groups)
                self._align(X, y, weights, groups)
            found, columns, typed = schema.read(X, names)
            targets = GivenTargets.of(y, weights, found.shape)
            home, read = common_device(typed), _reader(X, found, columns)
            contents = Contents(found, read, targets, home, Groups.of(groups, X, found))
            self._fill(contents, settings._replace(format=settings.format or format_of(typed)))
        if self.streamed and memory_budget is None:
            warnings.warn(
                f"X is too large to copy to {self.device}, so the Dataset streams it and will see "
                "any change to it; pass memory_budget= to say that this is meant",
                stacklevel=2,
            )

    def __len__(self) -> int:
        """Return the number of rows."""
        return self._rows

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._open().format.dtype

    @property
    def device(self) -> str:
        """Such as "cpu", "cuda:0" or "cluster"."""
        name = self._open().backend.name
        return "cluster" if self._cluster else name

    @property
    def groups(self) -> NDArray[Any] | None:
        """The groups' labels, sorted, which is the order of any result's axis of groups."""
        groups = self._open().groups
        return None if groups is None else groups.labels

    @property
    def y(self) -> Any:
        """The targets, in a read-only float64 array on the host: (rows,) or (rows, targets).

        It is None if there are none. On a cluster it is the Dask array or series that was given.
        """
        store = self._open()
        if isinstance(self._cluster, PartitionedRows) or store.target_shape is None:
            return self._dask_y
        with host_memory():
            values = store.host_targets.y
        assert values is not None
        return np.broadcast_to(values.T.reshape(shape := store.shape + store.target_shape), shape)

    @property
    def streamed(self) -> bool:
        """Whether calls read X itself, and so see changes to it, rather than a copy."""
        if isinstance(self._cluster, PartitionedRows):
            return self._cluster.shards.streamed
        return self._open().table is None

    def close(self) -> None:
        """Free its memory, once any call that is using it has ended."""
        self._store = self._cluster = self._dask_y = None

    def __enter__(self) -> "Dataset":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        if (store := self._store) is None:
            return "<Dataset, closed>"
        size = f"{len(self):,} rows and {store.width:,} columns"
        size += f" in {len(store.groups.labels):,} groups" if store.groups else ""
        where = (
            f"{'streamed to' if self.streamed else 'on'} {'a ' * bool(self._cluster)}{self.device}"
        )
        names = store.schema.labels or store.schema.variables or ()
        columns = listing(repr(name[: display.MAX_LENGTH]) for name in names if name is not None)
        return f"<Dataset of {size}, {self.dtype}, {where}{columns and ': '}{columns}>"

    def __getstate__(self) -> dict[str, Any]:
        """Store plain values and host arrays, which are put on a device anew when loaded."""
        if isinstance(self._cluster, PartitionedRows):
            raise InputTypeError("a Dataset on a cluster cannot be pickled; store its Dask arrays")
        shape, variables, labels, ordered, flat, column_errors = (store := self._open()).schema
        with host_memory():
            columns, targets = list(map(to_host, store.columns())), tuple(store.host_targets)
        state = {
            "header": (shape, variables, labels, ordered, flat),
            "refusals": {i: (isinstance(e, TypeError), str(e)) for i, e in column_errors.items()},
            "columns": columns,
            "targets": targets,
            "groups": store.groups and tuple(store.groups),
            "options": self._options,
        }
        with host_memory():
            return pickles.seal(state)

    def __setstate__(self, envelope: dict[str, Any]) -> None:
        with pickles.unsealed(envelope) as state:
            (dtype, device, budget), columns = state["options"], state["columns"]
            column_errors = {
                index: (InputTypeError if of_type else DataError)(message)
                for index, (of_type, message) in state["refusals"].items()
            }
            found = Schema._make([*state["header"], column_errors])
            (y, weights), shape = state["targets"], found.shape
            for column in columns:
                np.broadcast_to(column, shape)
            for array in y, weights:  # which the engines read without checking bounds
                form = None if array is None else (array.shape[-1], array.dtype, array.flags.carray)
                if form not in (None, (math.prod(shape), np.float64, True)):
                    raise pickles.unreadable("y or the weights do not fit its rows")
            groups = Groups.load(state["groups"], shape) if state.get("groups") else None
        contents = Contents(found, lambda: columns, HostTargets(y, weights), None, groups)
        with CallScope(Settings.of(dtype, device), "Dataset", None, budget, False) as settings:
            self._fill(contents, settings)

    def _align(self, X: object, y: object, weights: object, groups: object) -> None:
        indexes = [*indexes_in(X, "X"), *indexes_in(y, "y"), *indexes_in(weights, "weights")]
        check_order(indexes := indexes + indexes_in(groups, "groups"))
        self._index = next((index for _, index in indexes if index is not None), None)

    def _partition(self, client: Any, make: Callable[..., "Dataset"], *arrays: object) -> None:
        forks.load("ptxexpr.distributed.shards")
        from ptxexpr.distributed.shards import Shards

        shards = Shards(client, make, *arrays)
        (_, width, fmt), shape = shards.form, (0, *shards.rest)
        y = None if shards.targets is None else np.empty((*shards.targets, 0))
        columns = [np.empty(shape, fmt.dtype)] * width
        found = shards.schema._replace(shape=shape)
        contents = Contents(found, lambda: columns, HostTargets(y), None, shards.groups)
        self._fill(contents, Settings(fmt, DeviceSpec("cpu"), "auto", False))
        self._cluster, self._rows = PartitionedRows(shards), int(shards.starts[-1])

    def _fill(self, contents: Contents, settings: Settings) -> None:
        fmt, device, budget = settings.format, settings.device, settings.budget
        assert fmt
        self._options = fmt.dtype.name, device and str(device), budget
        backend = choose_backend(device, contents.home)
        self._store = store = ColumnStore(contents, fmt, backend, budget, settings.progress)
        self._rows = store.rows

    def _open(self) -> ColumnStore:
        """Return the store. Holding it keeps the memory, even if the Dataset is then closed."""
        if (store := self._store) is None:
            raise ClosedError("the Dataset was closed, and its memory is gone; make another")
        return store


def check_no_stream() -> None:
    if streams.STREAM_DEVICE.get():
        raise OptionError("a stream belongs to one process, and cannot be used with Dask")


def _take_column(data: Any, name: str, keyword: str) -> tuple[object, object]:
    """Return the data without the column of this name, and that column."""
    table = open_table(data, Naming(None, PLAIN), stacked=True)
    if not isinstance(table, Named):
        raise DataError(f"{keyword} is {name!r}, but X has no names of its own; pass the column")
    if (index := table.find(name)) is None:
        advice, known = did_you_mean(name, table.names()), listing(map(repr, table.names()))
        raise DataError(f"{keyword} names the column {name!r}, but X has only {known}{advice}")
    column, key = table[index], table.keys[index]
    others = [other for i, other in enumerate(table.keys) if i != index]
    if isinstance(data, Mapping):
        return {other: data[other] for other in others}, column
    if hasattr(type(data), "iloc"):  # of pandas or Dask, where other labels may be repeated
        return data.drop(key, axis=data.ndim - 1), column
    return (data.select(others) if hasattr(type(data), "select") else data[others]), column


def _reader(data: object, known: Schema, columns: list[Array]) -> Callable[[], Sequence[Array]]:
    """Return what reads the columns anew, as one may be a stale conversion, closed or in use."""
    data, unused = dict(data) if isinstance(data, Mapping) else data, [columns]
    sides = [type(column) is View for column in columns]

    def read() -> list[Array]:
        if unused:  # the first call, which the constructor makes
            return unused.pop()
        now, fresh, _ = schema.read(data, known.variables)
        for index in now.column_errors.keys() - known.column_errors.keys():
            raise now.column_errors[index]
        if now[:-1] != known[:-1] or [type(column) is View for column in fresh] != sides:
            raise DataError(
                "X has changed its shape or names since the Dataset that streams it was made"
            )
        return fresh

    return read
