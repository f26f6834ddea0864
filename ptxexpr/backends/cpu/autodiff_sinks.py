"""The CPU kernel for differentiated formulas: it stores their outputs, or totals products."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.backends.cpu.interpreter import (
    Code,
    Columns,
    Scratch,
    fill_block,
    for_each_block,
    interpret,
)
from ptxexpr.backends.cpu.intrinsics import add_dots, add_marked_dot, add_up, weigh
from ptxexpr.backends.cpu.vectors import Source
from ptxexpr.backends.cpu.work_queue import Tasks
from ptxexpr.ir.bytecode import NUM_SHARED_SLOTS
from ptxexpr.ir.program import Floats
from ptxexpr.jit.loops import address, call, helper, pointer
from ptxexpr.jit.vector_machine import SIMD_BYTES
from ptxexpr.losses.gram import ACTIVE, MAX_EXTRA_COLUMNS, Problems

# Blocks of float64 to work in, after the scalars: weighted columns, and then the extra ones.
_WEIGHTED_BLOCKS = 2
WIDE_BLOCKS = _WEIGHTED_BLOCKS + MAX_EXTRA_COLUMNS


class SinkArguments(NamedTuple):
    out: int  # the address of (formulas, rows, columns) of derivatives, or of (segments, sums)
    pitch: int  # of its first axis, in bytes
    outputs: NDArray[np.int32]  # for derivatives: the output of each formula and column
    function: int  # from `sinks.columns`, or 0 for derivatives. The rest is for products.
    columns: int  # that it makes
    whole: bool  # as in `Gram`
    has_loss: bool
    members: Problems
    targets: Floats  # (1, rows)
    weights: Floats
    plain_rows: int  # the first rows, whose weights are all 1
    setting: float


@helper
def run(
    code: Code, columns: Columns, sink: SinkArguments, scratch: Scratch, block: int, tasks: Tasks
) -> None:
    for_each_block(_run_block, code, columns, sink, scratch, block, tasks)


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
            fill_block(scratch, NUM_SHARED_SLOTS + output, vectors)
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
            slot = NUM_SHARED_SLOTS + sink.outputs[formula, column]
            source = pointer(fill_block(scratch, slot, vectors), like.dtype)
            for i in range(count):
                target[i * width + column] = source[i]


@helper
def _total(
    sink: SinkArguments, scratch: Scratch, member: int, row: int, count: int, out: int
) -> None:
    members, outputs = sink.members, scratch.blocks[NUM_SHARED_SLOTS:]
    width, pitch = members.widths[member], 8 * count
    if members.is_transformed[member]:
        _transform(
            scratch,
            members.factors[members.offsets[member] :],
            width,
            count,
            sink.columns == MAX_EXTRA_COLUMNS,
        )
    weights = address(sink.weights) + 8 * row, int(row + count > sink.plain_rows)
    y, line = address(sink.targets) + 8 * row, address(members.lines[member])
    extras = scratch.wide + _WEIGHTED_BLOCKS * pitch
    call(sink.function, None, count, extras, outputs[0], 1, y, *weights, line, sink.setting)

    sums = out + 8 * members.offsets[member]
    if sink.whole:
        _add_triangle(sink, scratch, sums, width, count, weights)
    else:
        weigh(count, scratch.wide, (extras, 1), weights, sink.targets)
        for j in range(width):
            add_marked_dot(count, sums + 8 * j, scratch.wide, outputs[1 + j], scratch.scalars)
        last, unused = sums + 8 * width, extras + pitch
        add_dots(count, (last, unused), (scratch.wide, extras), extras, sink.targets)


@helper
def _add_triangle(
    sink: SinkArguments, scratch: Scratch, sums: int, width: int, count: int, weights: Source
) -> None:
    """Add to the matrix's rows two at a time, which then share each column's loads."""
    narrow, wide, derivatives = (
        scratch.scalars,
        sink.targets,
        scratch.blocks[NUM_SHARED_SLOTS + 1 :],
    )
    pitch, unused = 8 * count, address(narrow)  # a scalar's vector, which is done with
    extras, weighted = scratch.wide + _WEIGHTED_BLOCKS * pitch, (scratch.wide, scratch.wide + pitch)
    curvatures = (extras + 2 * pitch, 1) if sink.has_loss else weights
    for i in range(width + sink.columns - 1, -1, -2):
        for own in range(i, max(i - 2, -1), -1):
            target = scratch.wide + (i - own) * pitch
            if own < width:
                weigh(count, target, (derivatives[own], 1), curvatures, narrow)
            else:
                weigh(count, target, (extras + (own - width) * pitch, 1), weights, wide)
        start = sums + 4 * i * (i + 1)
        for j in range(i + 1):
            both = start + 8 * j, start + 8 * (j - i) if j < i else unused
            if j < width:
                add_dots(count, both, weighted, derivatives[j], narrow)
            elif sink.has_loss:
                add_up(count, start + 8 * j, extras + pitch)
            else:
                add_dots(count, both, weighted, extras + (j - width) * pitch, wide)


@helper
def _transform(scratch: Scratch, lower: Floats, width: int, count: int, is_centred: bool) -> None:
    """Replace the derivatives in their blocks, as `Problems` says."""
    derivatives, like = scratch.blocks[NUM_SHARED_SLOTS + 1 :], scratch.scalars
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
