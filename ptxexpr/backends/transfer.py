"""Brings columns to where an engine runs."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.backends.gpu import compiled
from ptxexpr.cuda import discovery
from ptxexpr.cuda.copies import Pair, to_host, upload
from ptxexpr.cuda.device import Device
from ptxexpr.cuda.memory import allocate
from ptxexpr.ops.machine import FORMATS
from ptxexpr.ptx.access_layout import VECTOR_BYTES
from ptxexpr.util.strided import (
    STORAGE,
    Array,
    Shape,
    View,
    address_of,
    bytes_at,
    dense_strides,
    extent,
)

# For a column's alignment, and for what describes it to a kernel.
COLUMN_SLACK = 1024
# Gathering a strided column on the host costs about as much as sending this many times its bytes.
_MOST_WASTE = 4
_LEAST_GATHERED = 2**22  # on the GPU, in bytes that a download would otherwise waste
_ALIGNMENT = 256
_BYTE = np.dtype(np.uint8)


class _Region(NamedTuple):
    """Host memory that goes up as it lies, with the numbers of the columns that are in it."""

    low: int
    high: int
    members: list[int]


def host_columns(columns: Sequence[Array], dtype: np.dtype[Any]) -> list[NDArray[Any]]:
    """The columns as aligned host arrays of `dtype`. Only those that must be are copied."""
    return [_converted(fetched(c) if isinstance(c, View) else c, dtype) for c in columns]


def device_columns(device: Device, columns: Sequence[Array], dtype: np.dtype[Any]) -> list[View]:
    """The columns in device memory. Those of one host table go up together, as they lie."""
    views = {i: column for i, column in enumerate(columns) if isinstance(column, View)}
    if len(views) == len(columns):
        return list(views.values())
    hosted = {
        i: column if _is_readable(column) else _converted(column, dtype)
        for i, column in enumerate(columns)
        if not isinstance(column, View)
    }
    # Where in one block each copy goes, and each column with what strides.
    copies: list[Pair] = []
    places: dict[int, tuple[int, Shape]] = {}
    size = 0
    for low, high, members in _regions(hosted):
        # A lone column starts a vector. A table keeps its place in one, and so its alignment.
        size += low % VECTOR_BYTES if len(members) > 1 else 0
        copies.append((size, bytes_at(low, high - low, hosted[members[0]])))
        places |= {i: (size + address_of(hosted[i]) - low, hosted[i].strides) for i in members}
        size = _aligned(size + high - low)
    for i in hosted.keys() - places.keys():
        copies.append((size, column := hosted[i]))
        places[i] = size, dense_strides(column.shape, column.itemsize)
        size = _aligned(size + column.nbytes)

    block = allocate(device, (size,), _BYTE)
    upload(device, [(block.address + offset, array) for offset, array in copies])
    for i, (offset, strides) in places.items():
        column, address = hosted[i], block.address + offset
        views[i] = View(address, column.dtype, column.shape, strides, device.ordinal, block)
    return [views[i] for i in range(len(columns))]


def bytes_for(device: Device | None, columns: Sequence[Array], dtype: np.dtype[Any]) -> int:
    """The most that `device_columns` takes on a GPU, or `host_columns` without one."""
    if device is None:
        foreign = [c for c in columns if c.dtype != dtype or not _is_readable(c)]
        extents = [extent(column) for column in columns if isinstance(column, View)]
        size = sum(math.prod(column.shape) for column in foreign) * dtype.itemsize
        return size + sum(high - low for low, high in extents)
    hosted = {i: c for i, c in enumerate(columns) if not isinstance(c, View)}
    size = len(columns) * COLUMN_SLACK
    for low, high, members in _regions({i: c for i, c in hosted.items() if _is_readable(c)}):
        size += high - low
        for i in members:
            del hosted[i]
    return size + sum(c.size * (c if _is_readable(c) else dtype).itemsize for c in hosted.values())


def fetched(view: View) -> NDArray[Any]:
    """A copy on the host."""
    device = discovery.SYSTEM.device(view.device)
    size = math.prod(view.shape) * view.dtype.itemsize
    low, high = extent(view)
    with device:
        if size and view.dtype in FORMATS and high - low > _MOST_WASTE * size + _LEAST_GATHERED:
            scattered, view = view, allocate(device, view.shape, view.dtype)
            compiled.copy(device, scattered, view)
        return to_host(device, view)


def _is_readable(column: Array) -> bool:
    """By a kernel, as it is."""
    return isinstance(column, View) or (column.dtype in STORAGE and column.flags.aligned)


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def _converted(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    if array.dtype == dtype and array.flags.aligned:
        return array
    distinct = array[..., *(slice(None if stride else 1) for stride in array.strides)]
    with np.errstate(all="ignore"):
        return np.broadcast_to(distinct.astype(dtype), array.shape)


def _regions(arrays: dict[int, NDArray[Any]]) -> Iterator[_Region]:
    """The stretches of memory that are worth sending whole.

    Only arrays with the same strides share one, so every chunk of them has the same regions.
    """
    regions: list[_Region] = []
    for strides, (low, high), i in sorted((a.strides, extent(a), i) for i, a in arrays.items()):
        members: list[int] = []
        if regions and low < regions[-1].high and arrays[regions[-1].members[0]].strides == strides:
            low, reach, members = regions.pop()
            high = max(high, reach)
        members.append(i)
        regions.append(_Region(low, high, members))
    for region in regions:
        if region.high - region.low <= _MOST_WASTE * sum(arrays[i].nbytes for i in region.members):
            yield region
