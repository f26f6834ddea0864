"""Copies columns and targets to a GPU. Everything here needs `with device:`."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.cuda.copies import Pair, upload
from ptxexpr.cuda.device import Device
from ptxexpr.cuda.memory import allocate
from ptxexpr.ops.machine import Format
from ptxexpr.ptx.access_layout import VECTOR_BYTES
from ptxexpr.ptx.sinks.targets import interleave
from ptxexpr.runtime.batch import PADDING, PackedTargets, Targets, padded
from ptxexpr.util.strided import (
    MAX_WASTE,
    STORAGE,
    Array,
    Shape,
    View,
    address_of,
    bytes_at,
    converted,
    dense_strides,
    extent,
)

COLUMN_SLACK = 1024  # bytes for a column's alignment, and for what describes it to a kernel
_ALIGNMENT = 256
_MIN_ROWS_IN_PARTS = 16384  # fewer targets are sooner copied once more than uploaded in parts
_BYTE, _DOUBLE = np.dtype(np.uint8), np.dtype(np.float64)


class _Region(NamedTuple):
    """Host memory that is uploaded as it lies, with the indices of the columns that are in it."""

    low: int
    high: int
    members: list[int]


def columns(device: Device, columns: Sequence[Array], fmt: Format) -> list[View]:
    """Return the columns in device memory. Those of one host table go in one copy."""
    views = {i: column for i, column in enumerate(columns) if isinstance(column, View)}
    if len(views) == len(columns):
        return list(views.values())
    hosted = {
        i: column if _is_readable(column) else converted(column, fmt.dtype)
        for i, column in enumerate(columns)
        if not isinstance(column, View)
    }
    # Each copy's offset in one block; and each column's offset and strides.
    copies: list[Pair] = []
    layouts: dict[int, tuple[int, Shape]] = {}
    size = 0
    for low, high, members in _regions(hosted):
        # A lone column starts a vector. A table keeps its offset in one, and so its alignment.
        size += low % VECTOR_BYTES if len(members) > 1 else 0
        copies.append((size, bytes_at(low, high - low, hosted[members[0]])))
        layouts |= {i: (size + address_of(hosted[i]) - low, hosted[i].strides) for i in members}
        size = _aligned(size + high - low)
    for i in hosted.keys() - layouts.keys():
        copies.append((size, column := hosted[i]))
        layouts[i] = size, dense_strides(column.shape, column.itemsize)
        size = _aligned(size + column.nbytes)

    block = allocate(device, (size,), _BYTE)
    upload(device, [(block.address + offset, array) for offset, array in copies])
    for i, (offset, strides) in layouts.items():
        column, address = hosted[i], block.address + offset
        views[i] = View(address, column.dtype, column.shape, strides, device.ordinal, block)
    return [views[i] for i in range(len(columns))]


def bytes_for(columns: Sequence[Array], fmt: Format) -> int:
    """Bound the device memory that `columns` takes."""
    dtype = fmt.dtype
    hosted = {i: c for i, c in enumerate(columns) if not isinstance(c, View)}
    size = len(columns) * COLUMN_SLACK
    for low, high, members in _regions({i: c for i, c in hosted.items() if _is_readable(c)}):
        size += high - low
        for i in members:
            del hosted[i]
    return size + sum(c.size * (c if _is_readable(c) else dtype).itemsize for c in hosted.values())


def targets(device: Device, given: Targets, fmt: Format) -> PackedTargets:
    """Upload targets and weights, in the order in which the tile loop reads them."""
    if isinstance(given.y, View):
        assert given.packed
        return given.packed
    count, rows = given.count, given.rows
    # Whole tiles go as they are, and without weights if those are all 1. The rest is padded.
    body = rows - rows % PADDING if rows > _MIN_ROWS_IN_PARTS else 0
    end, array = given.padded_from(body), allocate(device, (count + 1, padded(rows)), _DOUBLE)
    starts = [array.address + i * array.strides[0] for i in range(count + 1)]
    parts = [(array.address, end)]
    if body:
        parts = [(at + body * _DOUBLE.itemsize, row) for at, row in zip(starts, end, strict=True)]
        bodies = [*np.atleast_2d(given.y), *([] if given.weights is None else [given.weights])]
        parts += [(at, row[:body]) for at, row in zip(starts, bodies, strict=False)]
    upload(device, [(address, interleave(values, fmt)) for address, values in parts])
    return PackedTargets(array, array._replace(address=starts[count]), given.unweighted_rows)


def _is_readable(column: NDArray[Any]) -> bool:
    """Tell whether a kernel can read its elements as they are."""
    return column.dtype in STORAGE and column.flags.aligned


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def _regions(arrays: dict[int, NDArray[Any]]) -> Iterator[_Region]:
    """Find the stretches of memory that are worth sending whole.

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
        if region.high - region.low <= MAX_WASTE * sum(arrays[i].nbytes for i in region.members):
            yield region
