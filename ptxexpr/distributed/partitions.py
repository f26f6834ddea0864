"""Splits Dask arrays and frames into row partitions that any call accepts. Imports Dask.

Graph optimisation is always off. Dask would optimise X and y separately, and duplicate the tasks
that they share. Two runs of a sort, or of anything random, would then misalign their rows.
"""

import math
import operator
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import dask
import dask.array as da
import numpy as np
from numpy.typing import NDArray

from ptxexpr.data.adapters import Named
from ptxexpr.data.broadcasting import broadcast
from ptxexpr.data.columns import is_dask, to_array
from ptxexpr.data.groups import host_labels
from ptxexpr.data.params import on_host
from ptxexpr.errors import DataError
from ptxexpr.util import forks
from ptxexpr.util.strided import Shape

# id(frame or series) -> (partitions, their lengths); or None if nothing may be computed yet.
_KnownLengths: TypeAlias = Mapping[int, tuple[list[Any], list[Any]]] | None
_Convert: TypeAlias = Callable[[Any, str], NDArray[Any]]


class Partitions(NamedTuple):
    parts: Sequence[Any]  # delayed values
    lengths: Sequence[Any]  # along the first axis; NaN where they are not known
    rest: Shape  # the shape of the rows after the first axis
    empty: object  # data of the same type and columns with no rows, like Dask's `_meta`

    @property
    def shape(self) -> Shape:
        return sum(self.lengths), *self.rest


def client() -> Any:
    """Return the client that Dask would compute with, or None."""
    try:
        return module.get_client() if (module := forks.imported("distributed")) else None
    except ValueError:
        return None


def in_a_task() -> bool:
    """Return whether this runs on a worker, where waiting for another task could deadlock."""
    try:
        return bool(module := forks.imported("distributed")) and module.get_worker() is not None
    except ValueError:
        return False


def computed(*values: Any) -> list[Any]:
    """Return the values with every Dask collection in them computed, by one `dask.compute`."""
    return list(dask.compute(*map(_as_single_task, values), optimize_graph=False))


def _as_single_task(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _as_single_task(entry) for key, entry in value.items()}
    if not is_dask(value):
        return value
    if _is_frame(value):
        from dask.dataframe.dispatch import concat

        return dask.delayed(concat)(_delayed_parts(value))
    join, arguments = (array := _as_dask(value, None)).__dask_postcompute__()
    blocks = np.atleast_1d(array.to_delayed(optimize_graph=False))
    return dask.delayed(join)(blocks.tolist(), *arguments)


def cut(data: Any) -> Partitions:
    """Partition data by rows. Nothing is computed, so some lengths may be NaN."""
    return _partition(_named_columns(data) if isinstance(data, Mapping) else data, None)


def partition_sample(
    X: Any, y: object, weights: object, groups: object
) -> tuple[Partitions, list[Any], list[Any], list[Any]]:
    """Return X's partitions and the matching parts of the others. Compute unknown lengths."""
    X = _named_columns(X) if isinstance(X, Mapping) else X
    known = _compute_lengths([*(X.values() if isinstance(X, Mapping) else [X]), y, weights, groups])
    rows = _partition(X, known)
    if _is_frame(groups):
        groups = _as_dask(groups, known, host_labels)
    return (
        rows,
        _partition_like(y, "y", rows, known),
        _partition_like(weights, "weights", rows, known),
        _partition_like(groups, "groups", rows, known, host_labels),
    )


def _named_columns(data: Mapping[Any, Any]) -> dict[str, Any]:
    table = Named(data, data)
    return {name: table[index] for index, name in enumerate(table.labels) if name is not None}


def _compute_lengths(values: list[Any]) -> _KnownLengths:
    """Compute all partition lengths together, so that a source that frames share runs only once."""
    parts = {id(value): _delayed_parts(value) for value in values if _is_frame(value)}
    lengths = dask.compute(*([*map(dask.delayed(len), each)] for each in parts.values()))
    return {
        key: (parts[key], part_lengths) for key, part_lengths in zip(parts, lengths, strict=True)
    }


def _partition(data: Any, known: _KnownLengths) -> Partitions:
    if isinstance(data, dict):
        return _partition_mapping(data, known)
    if hasattr(type(data), "columns"):
        return Partitions(*_parts_and_lengths(data, known), (), data._meta)
    array = _as_dask(data, known)
    if array.ndim not in (1, 2) or math.isnan(sum(array.shape[1:])):
        raise DataError(f"a Dask array must be (rows, columns) or 1-D, not of shape {array.shape}")
    empty = np.empty((0, *array.shape[1:]), array.dtype)
    whole_rows = array.rechunk({1: -1}) if array.ndim > 1 else array
    return Partitions(_delayed_parts(whole_rows), array.chunks[0], (), empty)


def _partition_like(
    values: Any,
    label: str,
    partitions: Partitions,
    known: _KnownLengths,
    convert: _Convert = on_host,
) -> list[Any]:
    if values is None or (isinstance(values, str) and convert is host_labels):  # a column's name
        return [values] * len(partitions.parts)
    array = _as_dask(
        values if is_dask(values) else da.from_array(convert(values, label), -1), known
    )
    if array.shape[: len(partitions.shape)] != partitions.shape:
        raise DataError(
            f"{label} has the shape {array.shape}, but X's rows have {partitions.shape}"
        )
    return _delayed_parts(array.rechunk((tuple(partitions.lengths), *array.shape[1:])))


def assemble(
    function: Callable[[Any], NDArray[Any]], partitions: Partitions, like: Any, axis: int
) -> Any:
    """Map a function over the partitions, and concatenate the results along `axis` as a Dask array.

    Each result has the dtype of `like`, and its shape except along `axis`. The function is pickled
    now, so later changes to what it refers to have no effect.
    """
    snapshot = dask.delayed(pickle.loads)(pickle.dumps(function))
    blocks = [
        da.from_delayed(
            dask.delayed(operator.call)(snapshot, part),
            (*like.shape[:axis], length, *like.shape[axis + 1 :]),
            like.dtype,
        )
        for part, length in zip(partitions.parts, partitions.lengths, strict=True)
    ]
    return da.concatenate(blocks, axis, allow_unknown_chunksizes=True)


def _is_frame(value: Any) -> bool:
    """Return whether the value is a Dask DataFrame or Series."""
    return hasattr(type(value), "to_dask_array") and value.ndim > 0


def _as_dask(value: Any, known: _KnownLengths, convert: _Convert | None = None) -> Any:
    if _is_frame(value):
        convert = convert or _to_numpy
        like = convert(value._meta, "a series")
        blocks = [
            da.from_delayed(
                dask.delayed(convert)(part, "a series"), (n, *like.shape[1:]), like.dtype
            )
            for part, n in zip(*_parts_and_lengths(value, known), strict=True)
        ]
        return da.concatenate(blocks, allow_unknown_chunksizes=True)
    if hasattr(type(value), "to_dask_array"):  # one number, such as a series' mean
        return da.from_delayed(dask.delayed(np.asarray)(value.to_delayed(False)), (), value.dtype)
    array = da.asarray(value)
    needs_lengths = known is not None and math.isnan(array.size)
    return array.copy().compute_chunk_sizes() if needs_lengths else array


def _delayed_parts(value: Any) -> list[Any]:
    parts = value.to_delayed(optimize_graph=False)
    return list(parts.ravel() if isinstance(parts, np.ndarray) else parts)


def _parts_and_lengths(frame: Any, known: _KnownLengths) -> tuple[list[Any], list[Any]]:
    if known is not None:
        return known[id(frame)]
    return (parts := _delayed_parts(frame)), [math.nan] * len(parts)


def _partition_mapping(entries: dict[str, Any], known: _KnownLengths) -> Partitions:
    arrays = {}
    for name, value in entries.items():
        if is_dask(value) or np.ndim(value):
            arrays[name] = _as_dask(value if is_dask(value) else _to_numpy(value, name), known)
            if math.isnan(arrays[name].size):
                raise DataError(
                    f"the lengths of the chunks of column {name!r} are not known; pass a Dask "
                    "DataFrame whole, or call an array's compute_chunk_sizes()"
                )
    _, *rest = shape = broadcast([(name, a.shape) for name, a in arrays.items()], []) or (1,)
    arrays = {name: da.broadcast_to(array, shape) for name, array in arrays.items()}
    lengths = max((array.chunks[0] for array in arrays.values()), key=len)
    columns = {
        name: _delayed_parts(array.rechunk((lengths, *rest))) for name, array in arrays.items()
    }
    parts = [entries | {name: columns[name][i] for name in arrays} for i in range(len(lengths))]
    empty = entries | {name: np.empty((0, *rest), array.dtype) for name, array in arrays.items()}
    return Partitions(parts, lengths, tuple(rest), empty)


def _to_numpy(value: object, name: str) -> NDArray[Any]:
    """Convert a column to a host array. A non-numeric one is an error only if a formula uses it."""
    array = to_array(value, f"column {name!r}")
    return array if isinstance(array, np.ndarray) else on_host(array, name)
