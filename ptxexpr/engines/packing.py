"""Copies columns into a `Table`, on the host or on a GPU."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ptxexpr.cuda.device import Device
from ptxexpr.cuda.kernel import load
from ptxexpr.cuda.memory import allocate, to_device
from ptxexpr.engines import transfer
from ptxexpr.engines.job import Job, Table
from ptxexpr.ir import Integers
from ptxexpr.ops.machine import Format
from ptxexpr.ptx.gather import GatherKernel, describe
from ptxexpr.ptx.tiles import PADDING
from ptxexpr.strided import Array, Shape, View, address_of, collapse, dense_strides

# The most that a call copies at a time of data that is not in a table yet.
CHUNK_BYTES = 256 * 2**20
# So few elements are sooner arranged by the host than by a kernel.
_FEW = 50_000
_CACHE_LINE = 64


def padded(rows: int) -> int:
    return rows + -rows % PADDING


def pack(
    device: Device | None,
    columns: Sequence[Array],
    shape: Shape,
    fmt: Format,
    indices: Integers | None = None,
) -> Table:
    """A table of all the rows, or of those at `indices`. Needs `with device:`, if there is one."""
    rows = math.prod(shape) if indices is None else len(indices)
    if device is None:
        return Table(_on_host(columns, shape, fmt, rows, indices), rows)
    if not rows or (rows * len(columns) <= _FEW and not any(type(c) is View for c in columns)):
        return Table(to_device(device, _on_host(columns, shape, fmt, rows, indices)), rows)
    views = transfer.device_columns(device, columns, fmt.dtype)
    return _on_device(device, views, shape, fmt, 0, rows, indices)


def in_chunks(device: Device, job: Job) -> Iterator[tuple[int, Table]]:
    """Tables that cover a job's rows, each with its first row."""
    rows, row_bytes = math.prod(job.shape), max(len(job.columns), 1) * job.format.dtype.itemsize
    step = max(CHUNK_BYTES // row_bytes // PADDING, 1) * PADDING
    if job.table or rows <= step:
        yield 0, job.table or pack(device, job.columns, job.shape, job.format)
        return
    views = transfer.device_columns(device, job.columns, job.format.dtype)
    for row in range(0, rows, step):
        yield (
            row,
            _on_device(device, views, job.shape, job.format, row, min(step, rows - row), None),
        )


def columns_of(table: Table, shape: Shape, places: Iterable[int]) -> list[Array]:
    """As views."""
    array = table.array
    if isinstance(array, np.ndarray):
        return [array[place, : table.rows].reshape(shape) for place in places]
    first = array._replace(shape=shape, strides=dense_strides(shape, array.dtype.itemsize))
    return [first._replace(address=array.address + place * array.strides[0]) for place in places]


def _on_host(
    columns: Sequence[Array], shape: Shape, fmt: Format, rows: int, indices: Integers | None
) -> NDArray[Any]:
    size, itemsize = len(columns) * padded(rows), fmt.dtype.itemsize
    memory = np.empty(size + _CACHE_LINE // itemsize, fmt.dtype)
    skip = -address_of(memory) % _CACHE_LINE // itemsize
    array = memory[skip : skip + size].reshape(len(columns), padded(rows))
    for line, column in zip(array, transfer.host_columns(columns, fmt.dtype), strict=True):
        if indices is None:
            line[:rows].reshape(shape)[...] = column
        else:
            line[:rows] = np.broadcast_to(column, shape).reshape(-1)[indices]
    array[:, rows:] = array[:, rows - 1 : rows]
    return array


def _on_device(
    device: Device,
    views: Sequence[View],
    shape: Shape,
    fmt: Format,
    first: int,
    rows: int,
    indices: Integers | None,
) -> Table:
    lengths, strides = collapse(shape, views)
    array = allocate(device, (len(views), padded(rows)), fmt.dtype)
    geometry = to_device(device, describe(views, lengths, strides))
    chosen = geometry if indices is None else to_device(device, indices)
    kernel = load(device, GatherKernel(fmt))
    arguments = array.address, padded(rows), rows, first, chosen.address, int(indices is not None)
    blocks = kernel.blocks_for(padded(rows), 16 * kernel.resident_blocks)
    kernel.launch(blocks, (*arguments, len(views), len(lengths), geometry.address))
    return Table(array, rows)
