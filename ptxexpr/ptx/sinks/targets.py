"""How the sinks that compare outputs with targets read the targets, the weights and the scaling."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ptxexpr.losses.reductions import UNSCALED
from ptxexpr.ops.machine import FLOAT32, Format
from ptxexpr.ptx.builder import WARP, Builder
from ptxexpr.ptx.machine import Lanes
from ptxexpr.ptx.tile_loop import WARP_BYTES, TileLoop
from ptxexpr.ptx.types import F64, POINTER, Value

TARGET_PARAMETERS = {
    "targets": POINTER,  # (padded rows,) in float64, in the order of `interleave`
    "weights": POINTER,  # likewise; not read for a tile of plain rows
    "setting": F64,  # the loss's own parameter, such as Huber's delta
}


def interleave(values: NDArray[np.float64], fmt: Format) -> NDArray[Any]:
    """Reorder padded targets or weights so that `load_interleaved` makes only coalesced loads.

    A vector of float32 rows needs two vectors of float64. The result is a view, whose elements
    are then pairs of values.
    """
    if fmt is not FLOAT32:
        return values
    return values.view(np.complex128).reshape(-1, WARP, 2).transpose(0, 2, 1)


def deinterleave(values: NDArray[np.float64], fmt: Format) -> NDArray[np.float64]:
    """Undo `interleave` on dense values, and return them in the same shape."""
    if fmt is not FLOAT32:
        return values
    return values.reshape(-1, 2, WARP, 2).swapaxes(1, 2).reshape(values.shape)


def interleaved_index(k: Builder, row: Value, fmt: Format) -> Value:
    """Emit the index at which `interleave` puts a row: bit 1 moves above the lane's five bits."""
    if fmt is not FLOAT32:
        return row
    lane, pair = k.logic("and", row, 4 * (WARP - 1)), k.logic("and", row, 2)
    others = k.sub(row, k.add(lane, pair))
    return k.add(others, k.mad(pair, WARP, k.shift("shr", lane, 1)))


def load_interleaved(
    loop: TileLoop, column: Value, tile: Value, step: Value | None = None
) -> Lanes:
    """Load the thread's float64 targets or weights in a tile, or only the two of one `step`."""
    k, address, rows = loop.k, loop.thread_address(column, tile, F64), loop.thread_rows
    if step:
        rows, address = 2, k.element(address, step, WARP_BYTES)
    offsets = range(0, rows // 2 * WARP_BYTES, WARP_BYTES)
    return tuple(x for offset in offsets for x in k.load_vector(F64, 2, address, offset))


def load_scaling(k: Builder, array: Value, index: Value) -> list[Value]:
    """Load one row of an (n, 4) array of the coefficients that `rescale` takes."""
    row = k.element(array, index, len(UNSCALED) * F64.size)
    return [k.load(F64, row, column * F64.size) for column in range(len(UNSCALED))]
