"""Encodes a tree as bytecode in one scan, for formulas that run too briefly to repay `pipeline`.

The scan goes from the right, with a stack of operands. A leaf waits there until an operator uses
it. Each operator folds, or is rewritten, by the rules that `simplify` has, so the results have the
same bits; only nothing is shared. What is left becomes a step in a linked list.

An operator links its operands' lists in Sethi-Ullman order, the neediest first. While the later
ones are computed, an operand waits in the first slot that they do not need, so slots are known at
once and grow only with the logarithm of a tree's size. Slot 0 is the register.

An operator that has a body in `passes.expansions` leaves all its operands in slots. The body is
then scanned as the tree is, with those slots for leaves.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.ir.bytecode import (
    ACCUMULATOR,
    COLUMN,
    END,
    GLOBAL_SLOT,
    KIND_BITS,
    LOAD,
    NUM_SHARED_SLOTS,
    OPCODE_STRIDE,
    REGISTER,
    SCALAR,
    SHARED_SLOT,
    Bytecode,
)
from ptxexpr.ir.program import ARITY, CODE, NUMBER, VARIABLE, Floats, partition
from ptxexpr.ir.trees import Forest, Grammar, Trees
from ptxexpr.jit import faults
from ptxexpr.jit.loops import Loop, helper, read_only
from ptxexpr.passes.const_fold import fold
from ptxexpr.passes.emit_bytecode import OPCODES, Location, select_instructions
from ptxexpr.passes.expansions import (
    BODY_SLOTS,
    FIRST_TOKEN,
    MAX_SHORT_EXPONENT,
    MIN_SHORT_EXPONENT,
    NO_BODY,
    NUM_OPERANDS,
    NUM_POWERS,
    OPERAND,
    RETURN,
    Expansions,
    bounds,
    expansions,
)
from ptxexpr.passes.rewrites import expands, rewrite

# In place of a count of parameters: NUMBERs are literals; or parameters that are as written.
FOLDED, AS_WRITTEN = -2, -1
_EXTRA_WORDS = 3  # that a tree may take besides `Bounds.words_per_node`

_ADD, _RE, _POW, _WHOLE_POWER = (CODE[name] for name in ("add", "re", "pow", "whole_power"))
_RELATIVE_COST = 0.25  # of a node, beside the full passes

# A location is `operand << KIND_BITS | kind`. Besides the bytecode's kinds, there is one for a
# number at an index in the tree's literals, and one for a literal that may still fold.
_POOLED, _FOLDABLE = GLOBAL_SLOT + 1, GLOBAL_SLOT + 2
_KIND_MASK = OPCODE_STRIDE - 1

# The columns of an entry on the stack. A computed operand, whose location is the accumulator, has
# the first and last of its steps, and the slots that they need. A frame, which is under a body's
# entries, has those of its operands; and the token to return to, and the frame before it.
_LOCATION, _NEED, _HEAD, _TAIL, _CALLER = range(5)
_LEAF = 2**30  # the need of an entry that has no steps to link

# The columns of a step: its operator, its three operands' locations, where its result is then
# stored, and the next step. A _JOIN does nothing, and is where a body is linked to its operands.
_CODE, _A, _B, _C, _STORE, _NEXT = range(6)
_JOIN = LOAD + 1


class TreeEncoder(NamedTuple):
    """Holds the encoder's tables and one thread's working memory."""

    expansions: Expansions
    opcodes: NDArray[np.uint8]
    columns: NDArray[np.int32]  # by a tree's column number: its index in the table, or -1
    entries: NDArray[np.int32]
    values: Floats  # by entry: its value if it is _FOLDABLE, and otherwise NaN
    steps: NDArray[np.int32]

    @staticmethod
    def allocate(grammar: Grammar, width: int, columns: Sequence[int]) -> "TreeEncoder":
        tables, (steps, entries, *_) = expansions(grammar), bounds(grammar, width)
        assert tables
        return TreeEncoder(
            tables,
            OPCODES,
            read_only(np.array([*columns, -1], np.int32)),
            np.empty((entries, _CALLER + 1), np.int32),
            np.empty(entries),
            np.empty((steps, _NEXT + 1), np.int32),
        )


class Target(NamedTuple):
    """Holds what `encode_tree` writes to."""

    words: Any
    literals: Any  # a float64 view of `words`
    spans: Any
    fault: Any


def words_for(grammar: Grammar, width: int) -> int:
    """Bound the words of one tree."""
    return bounds(grammar, width).words_per_node * width + _EXTRA_WORDS


def describe(grammar: Grammar, width: int, words: Any, spans: Any) -> Bytecode:
    """Wrap trees' bytecode, with bounds in place of the operators and the slots that it has."""
    *_, slots, codes = bounds(grammar, width)
    occurs = np.zeros(len(ARITY), np.bool_)
    occurs[list(codes)] = True
    return Bytecode(words, spans, occurs, max(slots - 1, 0))


def encode_on_host(forest: Forest, columns: Sequence[int], parameters: int, fault: Any) -> Bytecode:
    """Encode host trees on several threads. The arguments are as for `encode_tree`."""
    (trees, grammar), starts = (forest.trees, forest.grammar), np.zeros(forest.count + 1, np.int64)
    trees.sizes.cumsum(out=starts[1:])
    per_node = bounds(grammar, forest.width).words_per_node
    literals = np.empty(per_node * starts.item(-1) + _EXTRA_WORDS * forest.count)
    spans = np.empty((forest.count, 2), np.int64)
    target = Target(literals.view(np.int32).reshape(-1, 2), literals, spans, fault)

    def prepare(span: tuple[int, int]) -> tuple[Any, ...]:
        base = per_node * starts.item(span[0]) + _EXTRA_WORDS * span[0]
        encoder = TreeEncoder.allocate(grammar, forest.width, columns)
        return *span, encoder, trees, parameters, target, base

    _encode_range.each(partition(starts, _RELATIVE_COST), prepare)
    return describe(grammar, forest.width, target.words, spans)


@Loop
def _encode_range(
    first: int,
    stop: int,
    encoder: TreeEncoder,
    trees: Trees,
    parameters: int,
    target: Target,
    base: int,
) -> None:
    for tree in range(first, stop):
        base = encode_tree(tree, encoder, trees, parameters, target, base)


@helper
def encode_tree(
    tree: int, encoder: TreeEncoder, trees: Trees, parameters: int, target: Target, base: int
) -> int:
    """Write a tree's literals and instructions from word `base` on; return where they end.

    `parameters` is how many each tree is given, or FOLDED or AS_WRITTEN. A tree is NaN if it is
    malformed, or if it needs a column or a parameter that is not there, which is also a fault.
    """
    literals, pooled = target.literals[base:], -1
    if 0 <= parameters < trees.numbers[tree]:
        faults.report(target.fault, faults.TOO_FEW_PARAMETERS, tree, trees.numbers[tree])
    elif trees.numbers[tree] >= 0:
        pooled = _scan(tree, encoder, trees, parameters, literals, target.fault)
    if pooled < 0:
        _put_leaf(encoder, 0, _FOLDABLE, math.nan)
        pooled = 0
    if encoder.entries[0, _NEED] == _LEAF:
        leaf, pooled = _pool(encoder, 0, literals, pooled)
        _put_step(encoder, 0, LOAD, leaf)
        _put_computed(encoder, 0, 0, 0, 0)
    stop = _emit(encoder, target.words, base + pooled, pooled)
    target.spans[tree, 0], target.spans[tree, 1] = base + pooled, stop
    return stop


@helper
def _scan(
    tree: int, encoder: TreeEncoder, trees: Trees, parameters: int, literals: Any, fault: Any
) -> int:
    """Leave the tree's value in entry 0. Return the number of literals, or -1 after a fault."""
    (operators, body_codes, body_values), _, columns, entries, values, steps = encoder
    codes, numbers = trees.codes[tree], trees.values[tree]
    position, parameter = int(trees.sizes[tree]), int(trees.numbers[tree])
    top = token = frame = -1  # `token` is the next of a body's, while one is being scanned
    count = pooled = 0  # of steps, and of literals
    while position > 0 or token >= 0:
        if token < 0:
            position -= 1
            code, value = int(codes[position]), float(numbers[position])
        else:
            code, value = int(body_codes[token]), float(body_values[token])
            token += 1

        if VARIABLE <= code <= NUMBER:  # a leaf
            top, location = top + 1, _FOLDABLE
            if code == VARIABLE:
                column = columns[min(int(value), len(columns) - 1)]
                if column < 0:
                    faults.report(fault, faults.MISSING_COLUMN, tree, int(value))
                    return -1
                location = column * OPCODE_STRIDE + COLUMN
            elif code == OPERAND:
                operand = frame - 1 - int(value)
                location, value = entries[operand, _LOCATION], values[operand]
            elif code == NUMBER and parameters >= 0:
                parameter -= 1
                location = parameter * OPCODE_STRIDE + SCALAR
            elif code == NUMBER and parameters == AS_WRITTEN:
                literals[pooled], location = value, pooled * OPCODE_STRIDE + _POOLED
                pooled += 1
            _put_leaf(encoder, top, location, value)
            continue

        if code == RETURN:
            if entries[top, _LOCATION] & _KIND_MASK not in (REGISTER, SHARED_SLOT, GLOBAL_SLOT):
                token, caller = entries[frame, _LOCATION], entries[frame, _CALLER]
                top, frame = _return(encoder, frame, int(value)), caller
                continue
            # The result is an operand, in a slot that is about to be free. Copy it, then return.
            top, code, token = top + 1, _ADD, token - 1
            _put_leaf(encoder, top, _FOLDABLE, -0.0)

        # Rewrite the operator, and drop the operands that it then does not use.
        arity = operators[code, NUM_OPERANDS]
        bottom, is_literal = top - arity + 1, entries[top, _LOCATION] == _FOLDABLE
        left, right, first = values[top], values[top - 1] if arity > 1 else math.nan, 0
        if code == _POW and expands(left, right):
            code = _power_row(operators, right)
        elif is_literal or right == right:
            code, first, right = rewrite(code, left, right, is_literal)
            if arity > 1:
                values[top - 1] = right
        if arity > operators[code, NUM_OPERANDS]:
            _copy(encoder, bottom, top - first)
            top, arity = bottom, 1
        if code == _RE:
            continue

        if operators[code, FIRST_TOKEN] != NO_BODY:
            _put_step(encoder, count, _JOIN, ACCUMULATOR)
            head, need = _link(encoder, top, arity, count, operators[code, BODY_SLOTS])
            top += 1
            _put_computed(encoder, top, head, count, need)
            entries[top, _LOCATION], entries[top, _CALLER] = token, frame
            token, frame, count = operators[code, FIRST_TOKEN], top, count + 1
            continue

        middle = max(top - 1, bottom)
        if (
            entries[top, _LOCATION] & entries[middle, _LOCATION] & entries[bottom, _LOCATION]
            == _FOLDABLE
        ):
            value = fold(code, values[top], values[middle], values[bottom])
            _put_leaf(encoder, bottom, _FOLDABLE, value if value == value else math.nan)
        else:
            head, need = _link(encoder, top, arity, count, -1)
            _put_step(encoder, count, code, ACCUMULATOR)
            for i in range(arity):
                steps[count, _A + i], pooled = _pool(encoder, top - i, literals, pooled)
            _put_computed(encoder, bottom, head, count, max(need, 0))
            count += 1
        top = bottom
    return pooled


@helper
def _power_row(operators: NDArray[np.int32], exponent: float) -> int:
    """Return the row of a short power's body, or the operator that takes any other exponent."""
    if MIN_SHORT_EXPONENT <= exponent <= MAX_SHORT_EXPONENT:
        row = len(operators) - NUM_POWERS + int(2 * (exponent - MIN_SHORT_EXPONENT))
        if operators[row, FIRST_TOKEN] != NO_BODY:
            return row
    return _WHOLE_POWER


@helper
def _link(encoder: TreeEncoder, top: int, arity: int, head: int, need: int) -> tuple[int, int]:
    """Link the computed operands' steps before step `head`; return the new head and need.

    The steps from `head` on need `need` slots. With -1, the last operand stays in the accumulator.
    """
    entries, steps = encoder.entries, encoder.steps
    while True:
        last, least = -1, _LEAF
        for entry in range(top - arity + 1, top + 1):
            if entries[entry, _NEED] < least:
                last, least = entry, entries[entry, _NEED]
        if last < 0:
            return head, need
        location, tail = _slot(need), entries[last, _TAIL]
        steps[tail, _STORE], steps[tail, _NEXT] = location, head
        entries[last, _LOCATION], entries[last, _NEED] = location, _LEAF
        head, need = entries[last, _HEAD], max(need + 1, least)


@helper
def _slot(number: int) -> int:
    """Return a slot's location. That of slot -1 is the accumulator."""
    if number <= 0:
        return REGISTER if number == 0 else ACCUMULATOR
    if number <= NUM_SHARED_SLOTS:
        return (number - 1) * OPCODE_STRIDE + SHARED_SLOT
    return (number - 1 - NUM_SHARED_SLOTS) * OPCODE_STRIDE + GLOBAL_SLOT


@helper
def _return(encoder: TreeEncoder, frame: int, arity: int) -> int:
    """Replace a body's operands, its frame and its result by that result; return the new top."""
    entries, result = encoder.entries, frame + 1
    if entries[result, _NEED] != _LEAF and entries[frame, _HEAD] != entries[frame, _TAIL]:
        encoder.steps[entries[frame, _TAIL], _NEXT] = entries[result, _HEAD]
        entries[result, _HEAD] = entries[frame, _HEAD]
        entries[result, _NEED] = entries[frame, _NEED]
    _copy(encoder, frame - arity, result)
    return frame - arity


@helper
def _pool(encoder: TreeEncoder, entry: int, literals: Any, pooled: int) -> tuple[int, int]:
    """Return an entry's location for a step, and the new number of literals."""
    if encoder.entries[entry, _LOCATION] != _FOLDABLE:
        return int(encoder.entries[entry, _LOCATION]), pooled
    literals[pooled] = encoder.values[entry]
    return pooled * OPCODE_STRIDE + _POOLED, pooled + 1


@helper
def _put_leaf(encoder: TreeEncoder, entry: int, location: int, value: float) -> None:
    encoder.entries[entry, _LOCATION], encoder.entries[entry, _NEED] = location, _LEAF
    encoder.entries[entry, _HEAD] = encoder.entries[entry, _TAIL] = -1
    encoder.values[entry] = value if location == _FOLDABLE else math.nan


@helper
def _put_computed(encoder: TreeEncoder, entry: int, head: int, tail: int, need: int) -> None:
    row = encoder.entries[entry]
    row[_LOCATION], row[_NEED], row[_HEAD], row[_TAIL] = ACCUMULATOR, need, head, tail
    encoder.values[entry] = math.nan


@helper
def _copy(encoder: TreeEncoder, to: int, entry: int) -> None:
    for column in _LOCATION, _NEED, _HEAD, _TAIL:
        encoder.entries[to, column] = encoder.entries[entry, column]
    encoder.values[to] = encoder.values[entry]


@helper
def _put_step(encoder: TreeEncoder, step: int, code: int, a: int) -> None:
    row = encoder.steps[step]
    row[_CODE], row[_A], row[_B], row[_C] = code, a, ACCUMULATOR, ACCUMULATOR
    row[_STORE], row[_NEXT] = ACCUMULATOR, -1


@helper
def _emit(encoder: TreeEncoder, words: Any, size: int, pooled: int) -> int:
    """Write the instructions for entry 0's steps from word `size` on; return where they end."""
    # The first store is dead. It is there because the short forms of two leaves have one.
    step, store, held = encoder.entries[0, _HEAD], REGISTER, ACCUMULATOR
    while step >= 0:
        row = encoder.steps[step]
        if row[_CODE] != _JOIN:
            a, b = _operand(row[_A], held, pooled), _operand(row[_B], held, pooled)
            c, target = _operand(row[_C], held, pooled), _operand(store, -1, 0)
            size = select_instructions(encoder.opcodes, words, size, row[_CODE], target, a, b, c)
            store = held = row[_STORE]
        step = row[_NEXT]
    words[size, 0], words[size, 1] = END * OPCODE_STRIDE, 0
    return size + 1


@helper
def _operand(location: int, held: int, pooled: int) -> Location:
    """Unpack a location. The accumulator still has what is `held`."""
    kind, operand = location & _KIND_MASK, location >> KIND_BITS
    if kind == _POOLED:
        return SCALAR, operand - pooled
    return ACCUMULATOR if location == held else kind, operand
