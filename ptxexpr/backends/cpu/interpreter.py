"""The CPU kernel: runs bytecode, an instruction at a time, over cache-sized blocks of rows.

A value is the address of a block. So a load moves no data, and a store swaps two addresses. A value
that is the same on every row is computed for one vector, which lies just before its block.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.backends.cpu.intrinsics import all_true, operate, spread
from ptxexpr.backends.cpu.work_queue import Tasks, rows_of, take
from ptxexpr.ir.bytecode import (
    ACCUMULATOR,
    COLUMN,
    END,
    FORMS,
    GLOBAL_SLOT,
    GUARD,
    LOAD,
    LONG,
    NUM_SHARED_SLOTS,
    OPCODE_STRIDE,
    REGISTER,
    SCALAR,
    SHORT,
)
from ptxexpr.ir.program import CODE, Integers
from ptxexpr.jit.loops import address, call, helper, pointer
from ptxexpr.jit.vector_machine import SIMD_BYTES

# For each short form: its operator, its store, and its operands' kinds. Absent operands are held.
_OPERATORS, _STORES, _FIRST_KINDS, _SECOND_KINDS, _THIRD_KINDS = zip(
    *((code, store, *kinds, 0, 0)[:5] for code, kinds, store in FORMS), strict=True
)
_COPY = CODE["re"]
MORE_BLOCKS = 2  # after the slots': the register's, and a spare one for the next result


class Code(NamedTuple):
    words: NDArray[np.int32]
    starts: Integers  # of the formulas' instructions
    parameters: NDArray[np.float64]  # (formulas / sharing, parameters)
    sharing: int  # so many consecutive formulas have one row of them


class Columns(NamedTuple):
    addresses: Integers
    strides: Integers  # (columns, axes)
    lengths: Integers  # of the axes


class SinkArguments(NamedTuple):
    out: Integers  # one address: of (formulas, rows) predictions, or (segments, formulas, ...) sums
    pitch: int  # between formulas, in bytes
    function: int  # from `block_functions.totals`, or 0 for predictions. The rest is for totals.
    targets: NDArray[np.float64]  # (targets, rows)
    weights: NDArray[np.float64]
    plain_rows: int  # the first rows, whose weights are all 1
    setting: float
    scaling: NDArray[np.float64]  # (formulas or 1, targets, 4)


class Scratch(NamedTuple):
    """A thread's own."""

    blocks: Integers  # the address of each slot's, the register's, and the one for the next result
    steps: Integers  # of the value in each of those blocks
    copies: Integers  # where each column is copied to, when it cannot be read in place
    homes: Integers  # where each column's current rows are
    scalars: NDArray[Any]  # begins with a vector for each operand, and one for a load
    wide: int  # the address of any blocks of float64 that the sink needs
    done: Integers  # one number: the values so far


@helper
def run(
    code: Code, columns: Columns, sink: SinkArguments, scratch: Scratch, block: int, tasks: Tasks
) -> None:
    for_each_block(_run_block, code, columns, sink, scratch, block, tasks)


@helper
def for_each_block(
    run_block: Any,
    code: Code,
    columns: Columns,
    sink: Any,
    scratch: Scratch,
    block: int,
    tasks: Tasks,
) -> None:
    """Take tasks, and call `run_block` for each formula on each block of their rows."""
    for _ in range(tasks.most):
        segment, (first, last), rows, values = take(tasks)
        if rows[0] >= rows[1]:
            return
        together = 1 if len(tasks.groups.starts) else last - first  # that have the same rows
        while first < last:
            row, stop, origin = rows_of(tasks.groups, first, rows[0], rows[1])
            while row < stop:
                count = fetch_rows(columns, scratch, row, min(block, stop - row))
                for formula in range(first, first + together):
                    run_block(code, sink, scratch, formula, segment, row - origin, count)
                row += count
            first += together
        scratch.done[0] += values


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
    like = scratch.scalars
    lanes = SIMD_BYTES // like.itemsize
    vectors, first = (count + lanes - 1) // lanes, sink.out[0] + formula * sink.pitch
    totals, destination = (
        first + segment * len(code.starts) * sink.pitch,
        first + row * like.itemsize,
    )
    if sink.function and (_has_failed(sink, totals) or _has_failed(sink, first)):
        return
    direct = destination if count >= lanes and not sink.function else 0  # whole vectors go there
    home, step = interpret(code, formula, scratch, vectors, direct)
    if sink.function:
        _total(sink, formula, totals, row, count, home, step)
    elif home != destination:
        for i in range(count):
            pointer(destination, like.dtype)[i] = pointer(home, like.dtype)[i * step]


@helper
def _has_failed(sink: SinkArguments, totals: int) -> bool:
    """Return whether no total is finite. They then stay so, and their values do not matter."""
    for i in range(sink.pitch // 8):  # noqa: SIM110, as loops have no generators
        if math.isfinite(pointer(totals, np.float64)[i]):
            return False
    return True


@helper
def _total(
    sink: SinkArguments, formula: int, out: int, row: int, count: int, home: int, step: int
) -> None:
    weights = address(sink.weights) + 8 * row, int(row + count > sink.plain_rows)
    lines, size = sink.scaling[min(formula, len(sink.scaling) - 1)], sink.pitch // len(sink.targets)
    for target in range(len(sink.targets)):
        y, line = address(sink.targets[target]) + 8 * row, address(lines[target])
        block = count, out + target * size, home, step, y, *weights, line, sink.setting
        call(sink.function, None, *block)


@helper
def fetch_rows(columns: Columns, scratch: Scratch, row: int, count: int) -> int:
    """Point `scratch.homes` at up to `count` rows of each column, and return how many.

    Whole vectors of contiguous rows are read where they lie.
    """
    like = scratch.scalars
    lanes = SIMD_BYTES // like.itemsize
    whole = count >= lanes
    count -= count % lanes * whole
    for i in range(len(columns.addresses)):
        if whole and len(columns.lengths) == 1 and columns.strides[i, 0] == like.itemsize:
            scratch.homes[i] = columns.addresses[i] + row * like.itemsize
        else:
            scratch.homes[i] = scratch.copies[i]
            _gather(columns, i, row, count, pointer(scratch.copies[i], like.dtype))
    return count


@helper
def interpret(
    code: Code, formula: int, scratch: Scratch, vectors: int, direct: int
) -> tuple[int, int]:
    """Return the address and step of a formula's value. Its last operator writes to `direct`."""
    words, blocks = code.words, scratch.blocks
    own = code.starts[formula], formula // code.sharing
    at, held, spare = code.starts[formula], (0, 0), len(blocks) - 1
    while words[at, 0] != END * OPCODE_STRIDE:
        opcode, first = words[at, 0] // OPCODE_STRIDE, at
        if opcode >= SHORT:
            form = opcode - SHORT
            operator, store = _OPERATORS[form], _STORES[form]
            kinds = _FIRST_KINDS[form], _SECOND_KINDS[form], _THIRD_KINDS[form]
        else:
            operator, store, at = words[at, 1], ACCUMULATOR, at + 1
            last = words[at + 2, 0] if opcode - LONG > 2 else ACCUMULATOR
            kinds = words[at, 0], words[at + 1, 0], last
        if store:
            slot = _block(scratch, store, words[at, 1])
            blocks[slot], blocks[spare] = blocks[spare], blocks[slot]
            scratch.steps[slot] = held[1]
            at += store > REGISTER
        long = opcode < SHORT
        a = _fetch(code, own, scratch, held, kinds[0], words[at, 1], 3 * (operator == LOAD))
        at += long or kinds[0] > REGISTER
        if operator == LOAD:
            at, held = max(at, first + 1), a
            continue
        b = _fetch(code, own, scratch, held, kinds[1], words[at, 1], 1)
        at += long or kinds[1] > REGISTER
        c = _fetch(code, own, scratch, held, kinds[2], words[at, 1], 2)
        at = max(at + (opcode - LONG > 2 if long else kinds[2] > REGISTER), first + 1)
        held = _in_block(blocks[spare], a[1] | b[1] | c[1])
        if direct and words[at, 0] == END * OPCODE_STRIDE:
            held = direct, 1
        operate(operator, vectors if held[1] else 1, held[0], (a, b, c), scratch.scalars)
        if operator == GUARD and all_true(vectors, held, scratch.scalars):
            break
    return held


@helper
def fill_block(scratch: Scratch, slot: int, vectors: int) -> int:
    """Return the address of a slot's block, after writing its value out if that is one vector."""
    if not scratch.steps[slot]:
        value = _in_block(scratch.blocks[slot], 0)
        operate(_COPY, vectors, scratch.blocks[slot], (value, value, value), scratch.scalars)
    return int(scratch.blocks[slot])


@helper
def _in_block(block: int, step: int) -> tuple[int, int]:
    return block - SIMD_BYTES * (1 - step), step


@helper
def _block(scratch: Scratch, kind: int, operand: int) -> int:
    if kind == REGISTER:
        return len(scratch.blocks) - MORE_BLOCKS
    return operand + NUM_SHARED_SLOTS * (kind == GLOBAL_SLOT)


@helper
def _fetch(
    code: Code,
    own: tuple[int, int],  # the formula's first word, and its row of the parameters
    scratch: Scratch,
    held: tuple[int, int],
    kind: int,
    operand: int,
    index: int,
) -> tuple[int, int]:
    """Return an operand's address and step. A scalar is first broadcast to vector `index`."""
    if kind == ACCUMULATOR:
        return held
    if kind == COLUMN:
        return scratch.homes[operand], 1
    if kind != SCALAR:
        slot = _block(scratch, kind, operand)
        return _in_block(scratch.blocks[slot], scratch.steps[slot])
    if operand < 0:
        value = pointer(address(code.words), np.float64)[own[0] + operand]
    else:
        value = code.parameters[own[1], operand]
    vector = address(scratch.scalars) + index * SIMD_BYTES
    spread(value, vector, scratch.scalars)
    return vector, 0


@helper
def _gather(columns: Columns, i: int, row: int, count: int, target: Any) -> None:
    """Copy a column's rows from `row` on, one run of the last axis at a time."""
    lengths, strides = columns.lengths, columns.strides[i]
    last = len(lengths) - 1
    done, step = 0, strides[last] // target.itemsize
    while done < count:
        start, rest = columns.addresses[i], row + done
        for axis in range(last, -1, -1):
            start += rest % lengths[axis] * strides[axis]
            rest //= lengths[axis]
        run = min(count - done, lengths[last] - (row + done) % lengths[last])
        source = pointer(start, target.dtype)
        for j in range(run):
            target[done + j] = source[j * step]
        done += run
