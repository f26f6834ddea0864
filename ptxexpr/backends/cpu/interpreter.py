"""The CPU kernel: runs bytecode, an instruction at a time, over cache-sized blocks of rows.

A value is the address of a block. So a load moves no data, and a store swaps two addresses. A value
that is the same on every row is computed for one vector, which lies just before its block.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.backends.cpu.intrinsics import (
    FOLLOWERS,
    LEADERS,
    all_true,
    operate,
    operate_twice,
    spread,
)
from ptxexpr.backends.cpu.scratch import FIRST_COLUMN, HELD, SPARE, Arena, Scratch, scratch_of
from ptxexpr.backends.cpu.work_queue import Tasks, rows_of, take
from ptxexpr.ir.bytecode import (
    ACCUMULATOR,
    END,
    FORMS,
    GUARD,
    LOAD,
    LONG,
    OPCODE_STRIDE,
    REGISTER,
    SCALAR,
    SHORT,
    Form,
)
from ptxexpr.ir.program import CODE, MAX_ARITY, Integers
from ptxexpr.jit.loops import address, call, helper, pointer
from ptxexpr.jit.vector_machine import SIMD_BYTES

# For each short form: its operator, its store, and its operands' kinds. Absent operands are held.
_OPERATORS, _STORES, _FIRST_KINDS, _SECOND_KINDS, _THIRD_KINDS = zip(
    *((code, store, *kinds, 0, 0)[:5] for code, kinds, store in FORMS), strict=True
)
_COPY = CODE["re"]
_LOADED = MAX_ARITY  # the vector for a scalar that is loaded, which must outlast its instruction


def _as_follower(form: Form) -> tuple[int, int]:
    """Return a form's place among `FOLLOWERS` from 1, or else 0; and its other operand's kind."""
    if form.store or form.kinds.count(ACCUMULATOR) != 1:
        return 0, 0
    follower = form.code, form.kinds.index(ACCUMULATOR)
    return (1 + FOLLOWERS.index(follower) if follower in FOLLOWERS else 0), max(form.kinds)


# By opcode; and by operator, its place among `LEADERS` from 1.
_FOLLOWERS, _OTHER_KINDS = zip(*[(0, 0)] * SHORT, *map(_as_follower, FORMS), strict=True)
_LEADERS = tuple(1 + LEADERS.index(code) if code in LEADERS else 0 for code in range(LOAD))
_NUM_FOLLOWERS = len(FOLLOWERS)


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


@helper
def run(
    thread: int, code: Code, columns: Columns, sink: SinkArguments, arena: Arena, tasks: Tasks
) -> None:
    for_each_block(_run_block, thread, code, columns, sink, arena, tasks)


@helper
def for_each_block(
    run_block: Any, thread: int, code: Code, columns: Columns, sink: Any, arena: Arena, tasks: Tasks
) -> None:
    """Take tasks, and call `run_block` for each formula on each block of their rows.

    Only thread 0, the caller's, goes back to Python while tasks are left.
    """
    scratch, block, taken = scratch_of(arena, thread), arena.layout.rows, 0
    while thread or taken < tasks.most:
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
        arena.done[thread, 0] += values
        taken += 1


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
    """Point the columns' blocks at up to `count` rows, and return how many.

    Whole vectors of contiguous rows are read where they lie.
    """
    like = scratch.scalars
    lanes = SIMD_BYTES // like.itemsize
    whole = count >= lanes
    count -= count % lanes * whole
    for i in range(len(columns.addresses)):
        if whole and len(columns.lengths) == 1 and columns.strides[i, 0] == like.itemsize:
            scratch.blocks[FIRST_COLUMN + i] = columns.addresses[i] + row * like.itemsize
        else:
            scratch.blocks[FIRST_COLUMN + i] = scratch.copies[i]
            _gather(columns, i, row, count, pointer(scratch.copies[i], like.dtype))
    return count


@helper
def interpret(
    code: Code, formula: int, scratch: Scratch, vectors: int, direct: int
) -> tuple[int, int]:
    """Return the address and step of a formula's value. Its last operator writes to `direct`."""
    words, blocks, steps = code.words, scratch.blocks, scratch.steps
    own = code.starts[formula], formula // code.sharing
    at = code.starts[formula]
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
        slot = max(_entry(scratch, store, words[at, 1]), SPARE)
        blocks[slot], blocks[SPARE] = blocks[SPARE], blocks[slot]
        steps[slot] = steps[HELD]
        at += store > REGISTER
        long = opcode < SHORT
        a = _fetch(code, own, scratch, kinds[0], words[at, 1], _LOADED * (operator == LOAD))
        at += long | (kinds[0] > REGISTER)
        if operator == LOAD:
            at, blocks[HELD], steps[HELD] = max(at, first + 1), a[0] + SIMD_BYTES * (1 - a[1]), a[1]
            continue
        b = _fetch(code, own, scratch, kinds[1], words[at, 1], 1)
        at += long | (kinds[1] > REGISTER)
        c = _fetch(code, own, scratch, kinds[2], words[at, 1], 2)
        at += opcode - LONG > 2 if long else kinds[2] > REGISTER
        at, block, step = max(at, first + 1), blocks[SPARE], a[1] | b[1] | c[1]
        following, leader = words[at, 0] // OPCODE_STRIDE, _LEADERS[operator]
        is_pair = step * leader * _FOLLOWERS[following] > 0
        if is_pair:
            c = _fetch(code, own, scratch, _OTHER_KINDS[following], words[at, 1], 2)
            at += 1
        if direct and words[at, 0] == END * OPCODE_STRIDE:
            block, step = direct, 1
        blocks[HELD], steps[HELD] = block, step
        if is_pair:
            pair = (leader - 1) * _NUM_FOLLOWERS + _FOLLOWERS[following] - 1
            operate_twice(pair, vectors, block, (a, b, c), scratch.scalars)
        else:
            operate(operator, vectors if step else 1, _held(scratch)[0], (a, b, c), scratch.scalars)
        if operator == GUARD and all_true(vectors, _held(scratch), scratch.scalars):
            break
    return _held(scratch)


@helper
def _held(scratch: Scratch) -> tuple[int, int]:
    return _in_block(scratch.blocks[HELD], scratch.steps[HELD])


@helper
def fill_block(scratch: Scratch, output: int, vectors: int) -> int:
    """Return the address of an output's block, after writing it out if it is one vector."""
    block = int(scratch.blocks[scratch.outputs + output])
    if not scratch.steps[scratch.outputs + output]:
        value = _in_block(block, 0)
        operate(_COPY, vectors, block, (value, value, value), scratch.scalars)
    return block


@helper
def _in_block(block: int, step: int) -> tuple[int, int]:
    return block - SIMD_BYTES * (1 - step), step


@helper
def _entry(scratch: Scratch, kind: int, operand: int) -> int:
    """Find an operand among the blocks. Nothing branches, as kinds are random."""
    return int(scratch.firsts[kind]) + operand * (kind > REGISTER)


@helper
def _fetch(
    code: Code,
    own: tuple[int, int],  # the formula's first word, and its row of the parameters
    scratch: Scratch,
    kind: int,
    operand: int,
    index: int,
) -> tuple[int, int]:
    """Return an operand's address and step. A scalar is first broadcast to vector `index`."""
    if kind != SCALAR:
        slot = _entry(scratch, kind, operand)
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
    """Copy a column's rows from `row` on, one run of the last axis at a time.

    The last vector is filled up with ones, on which no operator is slow.
    """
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
    for j in range(-count % (SIMD_BYTES // target.itemsize)):
        target[count + j] = 1
