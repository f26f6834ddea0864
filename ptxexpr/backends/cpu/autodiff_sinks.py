"""The CPU kernel for differentiated formulas: it stores their outputs, or totals products."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.backends.cpu.interpreter import (
    Code,
    Columns,
    fill_block,
    for_each_block,
    interpret,
)
from ptxexpr.backends.cpu.intrinsics import add_marked_dot
from ptxexpr.backends.cpu.scratch import Arena, Scratch
from ptxexpr.backends.cpu.work_queue import Tasks
from ptxexpr.ir.program import Floats
from ptxexpr.jit.loops import address, call, helper, pointer
from ptxexpr.jit.vector_machine import SIMD_BYTES
from ptxexpr.losses.gram import ACTIVE, MAX_EXTRA_COLUMNS, Problems

WIDE_BLOCKS = MAX_EXTRA_COLUMNS  # of float64, to work in


class SinkArguments(NamedTuple):
    out: int  # the address of (formulas, rows, columns) of derivatives, or of (segments, sums)
    pitch: int  # of its first axis, in bytes
    outputs: NDArray[np.int32]  # for derivatives: the output of each formula and column
    function: int  # from `products.extra_columns`, or 0 for derivatives. The rest is for products.
    tiles: int  # from `products.tiles`, or 0 if only the last row is summed
    tile_size: int
    is_scaled: bool
    has_loss: bool
    members: Problems
    targets: Floats  # (1, rows)
    weights: Floats
    plain_rows: int  # the first rows, whose weights are all 1
    setting: float


@helper
def run(
    thread: int, code: Code, columns: Columns, sink: SinkArguments, arena: Arena, tasks: Tasks
) -> None:
    for_each_block(_run_block, thread, code, columns, sink, arena, tasks)


@helper
def _run_block(
    code: Code,
    sink: SinkArguments,
    scratch: Scratch,
    formula: int,
    segment: int,
    row: int,
    count: int,
) -> None:
    if sink.function and sink.members.status[formula] != ACTIVE:
        return
    lanes = SIMD_BYTES // scratch.scalars.itemsize
    vectors = (count + lanes - 1) // lanes
    interpret(code, formula, scratch, vectors, 0)
    if sink.function:
        for output in range(1 + sink.members.widths[formula]):
            fill_block(scratch, output, vectors)
        _total(sink, scratch, formula, row, count, sink.out + segment * sink.pitch)
    else:
        _store(sink, scratch, formula, row, count, vectors)


@helper
def _store(
    sink: SinkArguments, scratch: Scratch, formula: int, row: int, count: int, vectors: int
) -> None:
    like, width = scratch.scalars, sink.outputs.shape[1]
    target = pointer(sink.out + formula * sink.pitch + row * width * like.itemsize, like.dtype)
    for i in range(count * width):
        target[i] = 0
    for column in range(width):
        if sink.outputs[formula, column]:
            source = pointer(
                fill_block(scratch, sink.outputs[formula, column], vectors), like.dtype
            )
            for i in range(count):
                target[i * width + column] = source[i]


@helper
def _total(
    sink: SinkArguments, scratch: Scratch, member: int, row: int, count: int, out: int
) -> None:
    members, outputs = sink.members, scratch.blocks[scratch.outputs :]
    width, sums = members.widths[member], out + 8 * members.offsets[member]
    if members.is_transformed[member]:
        _transform(
            scratch, members.factors[members.offsets[member] :], width, count, sink.is_scaled
        )
    weights = address(sink.weights) + 8 * row, int(row + count > sink.plain_rows)
    y, line = address(sink.targets) + 8 * row, address(members.lines[member])
    block = count, scratch.wide, outputs[0], 1, y, *weights, line, sink.setting
    call(sink.function, None, *block, sums, width)
    if not sink.tiles:
        for j in range(width):
            add_marked_dot(count, sums + 8 * j, scratch.wide, outputs[1 + j], scratch.scalars)
        return
    curvatures = (scratch.wide + 8 * count, 1) if sink.has_loss else weights
    columns, size = (address(outputs[1:]), scratch.wide, *curvatures), sink.tile_size
    for top in range((width + size - 1) // size):
        for left in range(top + 1):
            call(sink.tiles, None, count, sums, width, top * size, left * size, *columns)


@helper
def _transform(scratch: Scratch, lower: Floats, width: int, count: int, is_centred: bool) -> None:
    """Replace the derivatives in their blocks, as `Problems` says."""
    derivatives, like = scratch.blocks[scratch.outputs + 1 :], scratch.scalars
    remainders, means = pointer(scratch.wide, np.float64), lower[width * (width + 1) // 2 :]
    for i in range(width):
        column, mean = pointer(derivatives[i], like.dtype), means[i] if is_centred else 0.0
        for row in range(count):
            remainders[row] = column[row] - mean
        for j in range(i):
            factor, earlier = lower[j], pointer(derivatives[j], like.dtype)
            for row in range(count if factor != 0 else 0):
                remainders[row] -= factor * earlier[row]
        inverse = lower[i]
        for row in range(count):
            column[row] = remainders[row] * inverse
        lower = lower[i + 1 :]
