"""Copies columns into a `Table`, on the host or on a GPU."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ptxexpr.backends import scheduling, transfer
from ptxexpr.cuda import discovery
from ptxexpr.cuda.copies import to_device
from ptxexpr.cuda.device import Device, entered
from ptxexpr.cuda.kernel import load
from ptxexpr.cuda.memory import allocate
from ptxexpr.ir.program import Integers
from ptxexpr.jit.threads import spread
from ptxexpr.ops.machine import FORMATS, Format
from ptxexpr.ptx.gather import GatherKernel, describe
from ptxexpr.ptx.tile_loop import PADDING
from ptxexpr.runtime.job import Table
from ptxexpr.util.chunks import Chunk, Chunks, broadcast_to
from ptxexpr.util.progress import Progress
from ptxexpr.util.strided import Array, Shape, View, address_of, collapse, dense_strides

# So few elements are sooner arranged by the host than by a kernel.
_FEW = 50_000
# The host copies this many rows of every column at a time, while a row-major table's are in cache.
_HOST_ROWS = 65536
_CACHE_LINE = 64


def padded(rows: int) -> int:
    return rows + -rows % PADDING


def bytes_for(columns: int, rows: int, fmt: Format) -> int:
    return columns * padded(rows) * fmt.dtype.itemsize


def bytes_to_take(columns: Sequence[Array], rows: int) -> int:
    """The most that `pack` takes besides its table, if it has this many indices."""
    return 8 * (len(columns) + 1) * padded(rows) + len(columns) * transfer.COLUMN_SLACK


def pack(
    device: Device | None,
    columns: Sequence[Array],
    shape: Shape,
    fmt: Format,
    indices: Integers | None = None,
) -> Table:
    """A table of all the rows, or of those at `indices`. Needs `with device:`, if there is one."""
    views = [column for column in columns if isinstance(column, View)]
    if indices is not None and not (device and views and len(views) == len(columns)):
        columns, shape, indices = _taken(columns, shape, fmt, indices), (len(indices),), None
    rows = math.prod(shape) if indices is None else len(indices)
    if device is None or not rows or (rows * len(columns) <= _FEW and not views):
        array = _empty_on_host(len(columns), rows, fmt)
        _copy_on_host(columns, Chunk.at_origin(shape), Table(array, rows))
        return Table(array if device is None else to_device(device, array), rows)
    table = empty(device, len(columns), rows, fmt)
    _gather(device, transfer.device_columns(device, columns, fmt.dtype), shape, table, 0, indices)
    return table


def pack_in_chunks(
    device: Device | None,
    columns: Sequence[Array],
    shape: Shape,
    fmt: Format,
    budget: int | None,
    progress: Progress,
) -> Table:
    """As `pack`, for data of any size. The table is complete when it returns."""
    rows = math.prod(shape)
    progress.expect(rows * len(columns))
    with entered(device):
        if rows * len(columns) <= _FEW and (budget is None or not rows * len(columns)):
            table = pack(device, columns, shape, fmt)
            if device:
                device.synchronize()
            progress.advance(rows * len(columns))
            return table

    def part(box: Chunk) -> list[Array]:
        return [box.of(broadcast_to(column, shape)) for column in columns]

    def need(lengths: Shape, _: int) -> int:
        moved = part(Chunk.at_origin(lengths))
        moved = moved if device else [column for column in moved if isinstance(column, View)]
        return transfer.bytes_for(device, moved, fmt.dtype)

    def work(box: Chunk) -> None:
        if device is None:
            _copy_on_host(part(box), box, table)
        else:
            views = transfer.device_columns(device, part(box), fmt.dtype)
            _gather(device, views, box.shape, table, box.first)
        progress.advance(box.size * len(columns))

    size = bytes_for(len(columns), rows, fmt)
    crosses = not all(isinstance(column, View) for column in columns)
    schedule = scheduling.schedule(device, shape, need, budget, crosses=crosses, shared=size)
    table = empty(device, len(columns), rows, fmt)
    schedule.run(device, work)
    return table


def empty(device: Device | None, columns: int, rows: int, fmt: Format) -> Table:
    if device is None:
        return Table(_empty_on_host(columns, rows, fmt), rows)
    with device:
        return Table(allocate(device, (columns, padded(rows)), fmt.dtype), rows)


def columns_of(table: Table, shape: Shape, places: Iterable[int]) -> list[Array]:
    """As views."""
    array = table.array
    if isinstance(array, np.ndarray):
        return [array[place, : table.rows].reshape(shape) for place in places]
    first = array._replace(shape=shape, strides=dense_strides(shape, array.dtype.itemsize))
    return [first._replace(address=array.address + place * array.strides[0]) for place in places]


def _taken(columns: Sequence[Array], shape: Shape, fmt: Format, indices: Integers) -> list[Array]:
    """Each column at these rows, on the side of the bus where it is."""
    index = np.unravel_index(indices, shape) if len(shape) > 1 else indices
    views = {i: column for i, column in enumerate(columns) if isinstance(column, View)}
    taken: dict[int, Array] = {}
    if views:
        device = discovery.SYSTEM.device(next(iter(views.values())).device)
        with device:
            table = pack(device, list(views.values()), shape, fmt, indices)
        taken = dict(zip(views, columns_of(table, indices.shape, range(len(views))), strict=True))
    return [
        taken[i] if isinstance(column, View) else np.broadcast_to(column, shape)[index]
        for i, column in enumerate(columns)
    ]


def _empty_on_host(columns: int, rows: int, fmt: Format) -> NDArray[Any]:
    size, itemsize = columns * padded(rows), fmt.dtype.itemsize
    memory = np.empty(size + _CACHE_LINE // itemsize, fmt.dtype)
    skip = -address_of(memory) % _CACHE_LINE // itemsize
    return memory[skip : skip + size].reshape(columns, padded(rows))


def _copy_on_host(columns: Sequence[Array], box: Chunk, table: Table) -> None:
    """Into the table's rows of this box; and its padding, if they are the last."""
    array, rows = table
    assert isinstance(array, np.ndarray)
    sources = [transfer.fetched(c) if isinstance(c, View) else c for c in columns]
    lines = array[:, box.first : box.first + box.size].reshape(len(columns), *box.shape)

    def copy(part: Chunk) -> None:
        whole, where = part.shape == box.shape, part.slices or ...
        with np.errstate(all="ignore"):
            for i, source in enumerate(sources):
                lines[i, ...][where] = source if whole else part.of(broadcast_to(source, box.shape))

    spread(copy, list(Chunks(box.shape, _HOST_ROWS)))
    if box.first + box.size == rows:
        array[:, rows:] = array[:, rows - 1 : rows]


def _gather(
    device: Device,
    views: Sequence[View],
    shape: Shape,
    table: Table,
    first: int,
    indices: Integers | None = None,
) -> None:
    """Into the table's rows from `first` on; and its padding, if they are the last."""
    array, rows = table.array, math.prod(shape) if indices is None else len(indices)
    pitch, start = array.shape[1], address_of(array) + first * array.dtype.itemsize
    filled = pitch - first if first + rows == table.rows else rows
    lengths, strides = collapse(shape, views)
    geometry = to_device(device, describe(views, lengths, strides))
    chosen = geometry if indices is None else to_device(device, indices)
    kernel = load(device, GatherKernel(FORMATS[array.dtype]))
    arguments = start, pitch, filled, rows, chosen.address, int(indices is not None)
    blocks = kernel.blocks_for(filled, 16 * kernel.resident_blocks)
    kernel.launch(blocks, (*arguments, len(views), len(lengths), geometry.address))
