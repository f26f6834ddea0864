"""The Numba kernel: runs bytecode, an instruction at a time, over cache-sized blocks of rows.

A value is the address of a block. So a load moves no data, and a store swaps two addresses.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.cpu.intrinsics import call, operate, pointer
from ptxexpr.ir import Integers
from ptxexpr.jit.loops import helper
from ptxexpr.jit.machine import VECTOR_BYTES
from ptxexpr.passes.bytecode import (
    ACCUMULATOR,
    COLUMN,
    END,
    FAR,
    FORMS,
    LOAD,
    LONG,
    NEAR,
    NEAR_SLOTS,
    SCALAR,
    SHORT,
    STORE,
)

_FORMS = np.array([(code, kinds[0], kinds[-1]) for code, kinds in FORMS], np.int64)


class Code(NamedTuple):
    words: NDArray[np.int32]
    starts: Integers
    parameters: NDArray[np.float64]  # (formulas or 1, parameters)


class Columns(NamedTuple):
    addresses: Integers
    strides: Integers  # (columns, axes)
    lengths: Integers  # of the axes


class Sink(NamedTuple):
    out: int  # the address of (formulas, rows) of predictions, or of (segments, formulas, ...)
    pitch: int  # between formulas, in bytes
    function: int  # from `sinks.totals`, or 0 for predictions. The rest is for totals.
    targets: NDArray[np.float64]  # (targets, rows)
    weights: NDArray[np.float64]
    plain_rows: int  # the first rows, whose weights are all 1
    setting: float
    scaling: NDArray[np.float64]  # (formulas or 1, targets, 4)


class Scratch(NamedTuple):
    """A thread's own."""

    blocks: Integers  # the address of each slot's, and last of the one for the next result
    copies: Integers  # where each column is copied to, when it cannot be read in place
    homes: Integers  # where each column's current rows are
    scalars: NDArray[Any]  # begins with a vector for each operand and for the accumulator
    wide: int  # the address of any blocks of float64 that the sink needs


def run(
    code: Code,
    columns: Columns,
    sink: Sink,
    scratch: Scratch,
    block: int,
    formulas: tuple[int, int],
    rows: tuple[int, int],
    segment: int,
) -> None:
    like = scratch.scalars
    size = like.itemsize
    lanes = VECTOR_BYTES // size
    row, stop = rows
    while row < stop:
        count = fetch_rows(columns, scratch, row, min(block, stop - row))
        whole = count >= lanes  # and so written where they lie
        for formula in range(formulas[0], formulas[1]):
            destination = sink.out + formula * sink.pitch + row * size
            direct = destination if whole and not sink.function else 0
            home, step = interpret(code, formula, scratch, (count + lanes - 1) // lanes, direct)
            if sink.function:
                totals = sink.out + (segment * len(code.starts) + formula) * sink.pitch
                _total(sink, formula, totals, row, count, home, step)
            elif home != destination:
                for i in range(count):
                    pointer(destination, like)[i] = pointer(home, like)[i * step]
        row += count


@helper
def _total(sink: Sink, formula: int, out: int, row: int, count: int, home: int, step: int) -> None:
    weights = address(sink.weights) + 8 * row, int(row + count > sink.plain_rows)
    lines, size = sink.scaling[min(formula, len(sink.scaling) - 1)], sink.pitch // len(sink.targets)
    for target in range(len(sink.targets)):
        y, line = address(sink.targets[target]) + 8 * row, address(lines[target])
        call(
            sink.function, (count, out + target * size, home, step, y, *weights, line, sink.setting)
        )


@helper
def fetch_rows(columns: Columns, scratch: Scratch, row: int, count: int) -> int:
    """Finds the columns a home for up to so many rows, and returns how many it took.

    Whole vectors of contiguous rows are read where they lie.
    """
    like = scratch.scalars
    lanes = VECTOR_BYTES // like.itemsize
    whole = count >= lanes
    count -= count % lanes * whole
    for i in range(len(columns.addresses)):
        if whole and len(columns.lengths) == 1 and columns.strides[i, 0] == like.itemsize:
            scratch.homes[i] = columns.addresses[i] + row * like.itemsize
        else:
            scratch.homes[i] = scratch.copies[i]
            _gather(columns, i, row, count, pointer(scratch.copies[i], like), like)
    return count


@helper
def interpret(
    code: Code, formula: int, scratch: Scratch, vectors: int, direct: int
) -> tuple[int, int]:
    """The address and the step of a formula's value. Its last operator writes to `direct`."""
    words, blocks, spare = code.words, scratch.blocks, len(scratch.blocks) - 1
    at, held = code.starts[formula], (0, 0)
    while words[at, 0] != END:
        opcode, operand = words[at, 0], words[at, 1]
        at += 1
        if opcode < STORE + NEAR:
            held = _fetch(code, formula, scratch, held, opcode - LOAD, operand, 3)
            continue
        if opcode <= STORE + FAR:
            slot = operand + NEAR_SLOTS * (opcode == STORE + FAR)
            blocks[slot], blocks[spare] = blocks[spare], blocks[slot]
            continue
        if opcode >= SHORT:
            form = _FORMS[opcode - SHORT]
            operator = form[0]
            a = _fetch(code, formula, scratch, held, form[1], operand, 0)
            b = c = _fetch(code, formula, scratch, held, form[2], operand, 1)
        else:
            operator, last = operand, at + opcode - LONG - 1
            a = _fetch(code, formula, scratch, held, words[at, 0] - LOAD, words[at, 1], 0)
            b = _fetch(code, formula, scratch, held, words[at + 1, 0] - LOAD, words[at + 1, 1], 1)
            c = _fetch(code, formula, scratch, held, words[last, 0] - LOAD, words[last, 1], 2)
            at = last + 1
        target = direct if direct and words[at, 0] == END else blocks[spare]
        operate(operator, vectors, target, (*a, *b, *c), scratch.scalars)
        held = target, 1
    return held


@helper
def _fetch(
    code: Code,
    formula: int,
    scratch: Scratch,
    held: tuple[int, int],
    kind: int,
    operand: int,
    place: int,
) -> tuple[int, int]:
    """An operand's address and its step. A scalar is first spread over the vector at `place`."""
    if kind == ACCUMULATOR:
        return held
    if kind == COLUMN:
        return scratch.homes[operand], 1
    if kind != SCALAR:
        return scratch.blocks[operand + NEAR_SLOTS * (kind == FAR)], 1
    if operand < 0:
        value = pointer(address(code.words), code.parameters)[code.starts[formula] + operand]
    else:
        value = code.parameters[min(formula, len(code.parameters) - 1), operand]
    vector = address(scratch.scalars) + place * VECTOR_BYTES
    for lane in range(VECTOR_BYTES // scratch.scalars.itemsize):
        pointer(vector, scratch.scalars)[lane] = value
    return vector, 0


@helper
def _gather(columns: Columns, i: int, row: int, count: int, target: Any, like: Any) -> None:
    """Copies a column's rows from `row` on, one run of the last axis at a time."""
    lengths, strides = columns.lengths, columns.strides[i]
    done, step = 0, strides[-1] // like.itemsize
    while done < count:
        start, rest = columns.addresses[i], row + done
        for axis in range(len(lengths) - 1, -1, -1):
            start += rest % lengths[axis] * strides[axis]
            rest //= lengths[axis]
        run = min(count - done, lengths[-1] - (row + done) % lengths[-1])
        source = pointer(start, like)
        for j in range(run):
            target[done + j] = source[j * step]
        done += run


@helper
def address(array: NDArray[Any]) -> Any:
    return np.int64(array.ctypes.data)
