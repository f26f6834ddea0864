"""Fills tables on a GPU from columns that are there, of any type and strides."""

import math
from collections.abc import Sequence

from ptxexpr.cuda.copies import to_device
from ptxexpr.cuda.device import Device
from ptxexpr.cuda.kernel import load
from ptxexpr.cuda.memory import allocate
from ptxexpr.ir.program import Integers
from ptxexpr.ops.machine import FLOAT64, FORMATS, Format
from ptxexpr.ptx.gather import GatherKernel, describe
from ptxexpr.ptx.stack import StackKernel
from ptxexpr.runtime.batch import Table, padded
from ptxexpr.util.strided import Shape, View, address_of, collapse

_WAVES = 16


def empty_table(device: Device, columns: int, rows: int, fmt: Format) -> Table:
    return Table(allocate(device, (columns, padded(rows)), fmt.dtype), rows)


def fill(
    device: Device,
    table: Table,
    columns: Sequence[View],
    shape: Shape,
    first: int,
    indices: Integers | None = None,
) -> None:
    """Copy all their rows, or those at `indices`, from row `first` on; and pad after the last."""
    array, rows = table.array, math.prod(shape) if indices is None else len(indices)
    filled = array.shape[1] - first if first + rows == table.rows else rows
    lengths, strides = collapse(shape, columns)
    geometry = to_device(device, describe(columns, lengths, strides))
    chosen = geometry if indices is None else to_device(device, indices)
    kernel = load(device, GatherKernel(FORMATS[array.dtype]))
    arguments = {
        "table": address_of(array) + first * array.dtype.itemsize,
        "pitch": array.shape[1],
        "filled": filled,
        "rows": rows,
        "indices": chosen.address,
        "indexed": int(indices is not None),
        "columns": len(columns),
        "axes": len(lengths),
        "geometry": geometry.address,
    }
    kernel.launch(kernel.blocks_for(filled, _WAVES * kernel.resident_blocks), arguments)


def stack(device: Device, parts: Sequence[View | float], rows: int) -> View:
    """Join matrices of so many rows, and numbers that fill a column, into a dense float64 one."""
    width = sum([part.shape[1] if isinstance(part, View) else 1 for part in parts])
    out = allocate(device, (rows, width), FLOAT64.dtype)
    generator = StackKernel(tuple([p.dtype if isinstance(p, View) else None for p in parts]))
    kernel = load(device, generator)
    blocks = kernel.blocks_for(rows * width, _WAVES * kernel.resident_blocks)
    kernel.launch(blocks, generator.arguments(out, parts))
    return out
