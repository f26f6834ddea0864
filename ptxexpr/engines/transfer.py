"""Brings columns to where an engine runs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ptxexpr.cuda import discovery
from ptxexpr.cuda.device import Device
from ptxexpr.cuda.memory import allocate, to_device, to_host, upload
from ptxexpr.ptx.layout import VECTOR_BYTES
from ptxexpr.strided import STORAGE, Array, View, address_of, extent

# Gathering a strided column on the host costs about as much as sending this many times its bytes.
_MOST_WASTE = 4
_BYTE = np.dtype(np.uint8)


def host_columns(columns: Sequence[Array], dtype: np.dtype[Any]) -> list[NDArray[Any]]:
    """The columns as aligned host arrays of `dtype`. Only those that must be are copied."""
    return [_converted(fetched(c) if isinstance(c, View) else c, dtype) for c in columns]


def device_columns(device: Device, columns: Sequence[Array], dtype: np.dtype[Any]) -> list[View]:
    """The columns in device memory. Those of one host table go up together, as they lie."""
    views = {i: column for i, column in enumerate(columns) if isinstance(column, View)}
    if len(views) == len(columns):
        return list(views.values())
    hosted = {
        i: column if column.dtype in STORAGE and column.flags.aligned else _converted(column, dtype)
        for i, column in enumerate(columns)
        if not isinstance(column, View)
    }
    for low, high, members in _regions(hosted):
        if high - low > _MOST_WASTE * sum(hosted[i].nbytes for i in members):
            views |= {i: to_device(device, hosted[i]) for i in members}
            continue
        # A lone column starts a vector. A table keeps its place in one, and so its alignment.
        skip = low % VECTOR_BYTES if len(members) > 1 else 0
        region = allocate(device, (skip + high - low,), _BYTE)
        upload(device, region.address + skip, low, high - low)
        for i in members:
            column = hosted[i]
            address = region.address + skip + address_of(column) - low
            views[i] = View(
                address, column.dtype, column.shape, column.strides, device.ordinal, region
            )
    return [views[i] for i in range(len(columns))]


def fetched(view: View) -> NDArray[Any]:
    """A copy on the host."""
    device = discovery.SYSTEM.device(view.device)
    with device:
        return to_host(device, view)


def _converted(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    if array.dtype == dtype and array.flags.aligned:
        return array
    distinct = array[..., *(slice(None if stride else 1) for stride in array.strides)]
    with np.errstate(all="ignore"):
        return np.broadcast_to(distinct.astype(dtype), array.shape)


def _regions(arrays: dict[int, NDArray[Any]]) -> list[tuple[int, int, list[int]]]:
    """The stretches of memory that the arrays cover, each with the arrays that lie in it."""
    regions: list[tuple[int, int, list[int]]] = []
    for (low, high), i in sorted((extent(array), i) for i, array in arrays.items()):
        members: list[int] = []
        if regions and low < regions[-1][1]:
            low, reach, members = regions.pop()
            high = max(high, reach)
        members.append(i)
        regions.append((low, high, members))
    return regions
