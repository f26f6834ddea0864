"""Dask's arrays and frames as pieces of rows, each in a form that any call takes. Imports Dask.

No graph is optimised. Dask would optimise X and y apart, and give each a copy of the tasks that
they share. Two copies of a sort, or of anything random, put different rows side by side.
"""

import math
import operator
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import dask
import dask.array as da
import numpy as np
from numpy.typing import NDArray

from ptxexpr.data.adapters import Named
from ptxexpr.data.broadcasting import broadcast
from ptxexpr.data.columns import is_dask, to_array
from ptxexpr.data.params import on_host
from ptxexpr.errors import DataError
from ptxexpr.util.strided import Shape

# The partitions and their lengths, by the id of each frame or series. None if nothing may be run.
_Counts: TypeAlias = Mapping[int, tuple[list[Any], list[Any]]] | None


class Partitions(NamedTuple):
    parts: Sequence[Any]  # not yet computed
    lengths: Sequence[Any]  # along the first axis; NaN where they are not known
    rest: Shape  # the other axes of the rows
    empty: object  # the same form of data, with no rows

    @property
    def shape(self) -> Shape:
        return sum(self.lengths), *self.rest


def client() -> Any:
    """The one that Dask would compute with, or None."""
    try:
        return sys.modules["distributed"].get_client() if "distributed" in sys.modules else None
    except ValueError:
        return None


def in_a_task() -> bool:
    """One that waited for a task on its own worker might wait for ever."""
    try:
        return "distributed" in sys.modules and sys.modules["distributed"].get_worker() is not None
    except ValueError:
        return False


def computed(*values: Any) -> list[Any]:
    """With everything of Dask's in them computed here, in one go."""
    return list(dask.compute(*map(_whole, values), optimize_graph=False))


def _whole(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _whole(entry) for key, entry in value.items()}
    if not is_dask(value):
        return value
    if _is_frame(value):
        from dask.dataframe.dispatch import concat

        return dask.delayed(concat)(_parts(value))
    join, arguments = (array := _as_dask(value, None)).__dask_postcompute__()
    blocks = np.atleast_1d(array.to_delayed(optimize_graph=False))
    return dask.delayed(join)(blocks.tolist(), *arguments)


def cut(data: Any) -> Partitions:
    """It computes nothing, so some lengths may not be known."""
    return _cut(_entries(data) if isinstance(data, Mapping) else data, None)


def cut_sample(X: Any, y: object, weights: object) -> tuple[Partitions, list[Any], list[Any]]:
    """With the parts of y and the weights for the same rows. It computes unknown lengths."""
    X = _entries(X) if isinstance(X, Mapping) else X
    counts = _count([*(X.values() if isinstance(X, Mapping) else [X]), y, weights])
    rows = _cut(X, counts)
    return rows, _cut_along(y, "y", rows, counts), _cut_along(weights, "weights", rows, counts)


def _entries(data: Mapping[Any, Any]) -> dict[str, Any]:
    table = Named(data, data)
    return {name: table[place] for place, name in enumerate(table.labels) if name is not None}


def _count(values: list[Any]) -> _Counts:
    """In one go, so that a source which they share runs once."""
    parts = {id(value): _parts(value) for value in values if _is_frame(value)}
    lengths = dask.compute(*([*map(dask.delayed(len), each)] for each in parts.values()))
    return {key: (parts[key], own) for key, own in zip(parts, lengths, strict=True)}


def _cut(data: Any, counts: _Counts) -> Partitions:
    if isinstance(data, dict):
        return _cut_mapping(data, counts)
    if hasattr(type(data), "columns"):
        return Partitions(*_partitions(data, counts), (), data._meta)
    array = _as_dask(data, counts)
    if array.ndim not in (1, 2) or math.isnan(sum(array.shape[1:])):
        raise DataError(f"a Dask array must be (rows, columns) or 1-D, not of shape {array.shape}")
    empty = np.empty((0, *array.shape[1:]), array.dtype)
    whole_rows = array.rechunk({1: -1}) if array.ndim > 1 else array
    return Partitions(_parts(whole_rows), array.chunks[0], (), empty)


def _cut_along(values: Any, label: str, pieces: Partitions, counts: _Counts) -> list[Any]:
    if values is None:
        return [None] * len(pieces.parts)
    array = _as_dask(values if is_dask(values) else on_host(values, label), counts)
    if array.shape[: len(pieces.shape)] != pieces.shape:
        raise DataError(f"{label} has the shape {array.shape}, but X's rows have {pieces.shape}")
    return _parts(array.rechunk((tuple(pieces.lengths), *array.shape[1:])))


def assemble(
    function: Callable[[Any], NDArray[Any]], pieces: Partitions, like: Any, axis: int
) -> Any:
    """A Dask array of the function's results, which are `like` that but longer on one axis.

    The function is copied now, so later changes to what it holds are not seen.
    """
    frozen = dask.delayed(pickle.loads)(pickle.dumps(function))
    blocks = [
        da.from_delayed(
            dask.delayed(operator.call)(frozen, part),
            (*like.shape[:axis], length, *like.shape[axis + 1 :]),
            like.dtype,
        )
        for part, length in zip(pieces.parts, pieces.lengths, strict=True)
    ]
    return da.concatenate(blocks, axis, allow_unknown_chunksizes=True)


def _is_frame(value: Any) -> bool:
    """Or a series."""
    return hasattr(type(value), "to_dask_array") and value.ndim > 0


def _as_dask(value: Any, counts: _Counts) -> Any:
    if _is_frame(value):
        like = _to_numpy(value._meta, "a series")
        blocks = [
            da.from_delayed(
                dask.delayed(_to_numpy)(part, "a series"), (n, *like.shape[1:]), like.dtype
            )
            for part, n in zip(*_partitions(value, counts), strict=True)
        ]
        return da.concatenate(blocks, allow_unknown_chunksizes=True)
    if hasattr(type(value), "to_dask_array"):  # one number, such as a series' mean
        return da.from_delayed(dask.delayed(np.asarray)(value.to_delayed(False)), (), value.dtype)
    array = da.asarray(value)
    measures = counts is not None and math.isnan(array.size)
    return array.copy().compute_chunk_sizes() if measures else array


def _parts(value: Any) -> list[Any]:
    parts = value.to_delayed(optimize_graph=False)
    return list(parts.ravel() if isinstance(parts, np.ndarray) else parts)


def _partitions(frame: Any, counts: _Counts) -> tuple[list[Any], list[Any]]:
    """And their lengths."""
    if counts is not None:
        return counts[id(frame)]
    return (parts := _parts(frame)), [math.nan] * len(parts)


def _cut_mapping(entries: dict[str, Any], counts: _Counts) -> Partitions:
    arrays = {}
    for name, value in entries.items():
        if is_dask(value) or np.ndim(value):
            arrays[name] = _as_dask(value if is_dask(value) else _to_numpy(value, name), counts)
            if math.isnan(arrays[name].size):
                raise DataError(
                    f"the lengths of the chunks of column {name!r} are not known; pass a Dask "
                    "DataFrame whole, or call an array's compute_chunk_sizes()"
                )
    _, *rest = shape = broadcast([(name, a.shape) for name, a in arrays.items()], []) or (1,)
    arrays = {name: da.broadcast_to(array, shape) for name, array in arrays.items()}
    lengths = max((array.chunks[0] for array in arrays.values()), key=len)
    columns = {name: _parts(array.rechunk((lengths, *rest))) for name, array in arrays.items()}
    parts = [entries | {name: columns[name][i] for name in arrays} for i in range(len(lengths))]
    empty = entries | {name: np.empty((0, *rest), array.dtype) for name, array in arrays.items()}
    return Partitions(parts, lengths, tuple(rest), empty)


def _to_numpy(value: object, name: str) -> NDArray[Any]:
    """It may hold no numbers, which matters only if a formula uses it."""
    array = to_array(value, f"column {name!r}")
    return array if isinstance(array, np.ndarray) else on_host(array, name)
