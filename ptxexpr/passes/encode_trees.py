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

import functools
import math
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
from ptxexpr.ir.program import ARITY, CODE, LITERAL, NUMBER, OUT_OF_SPACE, VARIABLE, partition
from ptxexpr.ir.trees import Forest, Grammar, Trees
from ptxexpr.jit import faults
from ptxexpr.jit.loops import Loop, helper, read_only
from ptxexpr.passes.const_fold import fold
from ptxexpr.passes.emit_bytecode import OPCODES, Location, select_instructions
from ptxexpr.passes.expansions import (
    BODY_SLOTS,
    COPY_TOKEN,
    FIRST_TOKEN,
    FRAME_ENTRIES,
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
from ptxexpr.passes.tabulate import NOTHING_TABULATED, Tabulated

# In place of a count of parameters: NUMBERs are literals; or parameters that are as written.
FOLDED, AS_WRITTEN = -2, -1
_EXTRA_WORDS = 3  # that a tree may take besides those of its nodes

_ADD, _RE, _POW, _WHOLE_POWER = (CODE[name] for name in ("add", "re", "pow", "whole_power"))

# An entry on the stack is a location: `operand << _SHIFT | kind`, with the bytecode's kinds. A
# literal that may still fold has the flag _FOLDABLE. A computed value has the kind ACCUMULATOR, and
# its operand is `last step << _NEED_BITS | the slots that its steps need`.
_KIND_MASK, _FOLDABLE, _SHIFT, _NEED_BITS = OPCODE_STRIDE - 1, OPCODE_STRIDE, KIND_BITS + 1, 6
_SCALE, _NEED_MASK = 1 << _SHIFT, ((1 << _NEED_BITS) - 1) << _SHIFT
_ABSENT = SCALAR + _FOLDABLE  # an operand that is no obstacle to folding
MAX_SLOTS, MAX_STEPS = (1 << _NEED_BITS) - 1, (1 << 31 - _SHIFT - _NEED_BITS) // 8

# The fields of a step: its operator, its three operands' locations, where its result is then
# stored, the next step, and the first of those that lead to it. A step is known by its offset.
_CODE, _A, _B, _C, _STORE, _NEXT, _HEAD, STEP_FIELDS = range(8)
_JOIN = LOAD + 1  # a step that does nothing, and is where a body is linked to its operands
# A body's entries lie on a frame: the entry for its result, the token to return to, the frame
# before, and the operands' steps.
_BOTTOM, _RETURN_TOKEN, _CALLER, _OPERAND_STEPS = range(FRAME_ENTRIES)
_FAULTED, _OVERFLOWED = 1, 2  # how a scan can fail


class Columns(NamedTuple):
    """Says what the table that the bytecode will read has."""

    indices: tuple[int, ...]  # by a tree's column number: its index in the table, or -1
    tabulated: Tabulated = NOTHING_TABULATED


class Tables(NamedTuple):
    expansions: Expansions
    opcodes: NDArray[np.uint8]
    columns: NDArray[np.int32]  # `Columns.indices`, and then -1
    tabulated: NDArray[np.int32]  # by row of `Expansions.operators`: its first column, or 0
    variables: int  # as in `Tabulated`

    @staticmethod
    @functools.lru_cache(maxsize=64)
    def of(grammar: Grammar, columns: Columns) -> "Tables":
        tables, (indices, tabulated) = expansions(grammar), columns
        assert tables
        starts = np.zeros(len(tables.operators), np.int32)
        starts[list(tabulated.codes)] = tabulated.starts(grammar)[:-1]
        arrays = read_only(np.array([*indices, -1], np.int32)), read_only(starts)
        return Tables(tables, OPCODES, *arrays, tabulated.variables)


class Scratch(NamedTuple):
    """Holds one thread's working memory."""

    stack: NDArray[np.int32]
    steps: NDArray[np.int32]
    stack_length: int
    steps_length: int

    @staticmethod
    def allocate(grammar: Grammar, width: int) -> "Scratch":
        """Allocate enough for any tree."""
        limits = bounds(grammar, width)
        lengths = limits.entries + FRAME_ENTRIES, (limits.steps + 1) * STEP_FIELDS
        return Scratch(np.empty(lengths[0], np.int32), np.empty(lengths[1], np.int32), *lengths)


class Target(NamedTuple):
    """Holds what `encode_tree` writes to."""

    words: Any
    literals: Any  # a float64 view of `words`
    spans: Any
    fault: Any


def can_encode(grammar: Grammar, width: int) -> bool:
    """Tell whether every tree of this form is within the encoder's limits."""
    if not expansions(grammar):
        return False
    limits = bounds(grammar, width)
    return limits.steps < MAX_STEPS and limits.slots <= MAX_SLOTS


def words_for(grammar: Grammar, width: int) -> int:
    """Bound the words of one tree."""
    limits = bounds(grammar, width)
    return (limits.literals_per_node + limits.words_per_node) * width + _EXTRA_WORDS


def describe(grammar: Grammar, width: int, words: Any, spans: Any) -> Bytecode:
    """Wrap trees' bytecode, with bounds in place of the operators and the slots that it has."""
    limits, occurs = bounds(grammar, width), np.zeros(len(ARITY), np.bool_)
    occurs[list(limits.codes)] = True
    return Bytecode(words, spans, occurs, max(limits.slots - 1, 0))


def encode_on_host(forest: Forest, columns: Columns, parameters: int, fault: Any) -> Bytecode:
    """Encode host trees on several threads. The arguments are as for `encode_tree`."""
    (trees, grammar), starts = (forest.trees, forest.grammar), np.zeros(forest.count + 1, np.int64)
    trees.sizes.cumsum(out=starts[1:])
    per_node, tables = words_for(grammar, forest.width) // forest.width, Tables.of(grammar, columns)
    literals = np.empty(per_node * starts.item(-1) + _EXTRA_WORDS * forest.count)
    spans = np.empty((forest.count, 2), np.int64)
    target = Target(literals.view(np.int32).reshape(-1, 2), literals, spans, fault)

    def prepare(span: tuple[int, int]) -> tuple[Any, ...]:
        base = per_node * starts.item(span[0]) + _EXTRA_WORDS * span[0]
        scratch = Scratch.allocate(grammar, forest.width)
        return *span, tables, scratch, trees, parameters, target, base

    _encode_range.each(partition(starts), prepare)
    return describe(grammar, forest.width, target.words, spans)


@Loop
def _encode_range(
    first: int,
    stop: int,
    tables: Tables,
    scratch: Scratch,
    trees: Trees,
    parameters: int,
    target: Target,
    base: int,
) -> None:
    for tree in range(first, stop):
        base = encode_tree(tree, tables, scratch, trees, parameters, target, base)


@helper
def encode_tree(
    tree: int,
    tables: Tables,
    scratch: Scratch,
    trees: Trees,
    parameters: int,
    target: Target,
    base: int,
) -> int:
    """Write a tree's literals and instructions from word `base` on.

    Return where they end, or OUT_OF_SPACE if the scratch memory is too small. `parameters` is how
    many each tree is given, or FOLDED or AS_WRITTEN. A tree is NaN if it is malformed, or if it
    needs a column or a parameter that is not there, which is also a fault.
    """
    first, failure = base + trees.sizes[tree] * tables.expansions.literals_per_node, _FAULTED
    if 0 <= parameters < trees.numbers[tree]:
        faults.report(target.fault, faults.TOO_FEW_PARAMETERS, tree, trees.numbers[tree])
    elif trees.numbers[tree] >= 0:
        failure = _scan(tree, tables, scratch, trees, parameters, target, first)
    if failure == _OVERFLOWED:
        return OUT_OF_SPACE
    if failure:
        target.literals[first - 1], scratch.stack[0] = math.nan, _location(SCALAR, -1)
    root = int(scratch.stack[0])
    if root & _KIND_MASK != ACCUMULATOR:
        root = _add_step(scratch.steps, 0, LOAD, (root, ACCUMULATOR, ACCUMULATOR), 0, 0)
    stop = _emit(tables.opcodes, scratch.steps, _last_step(root), target.words, first)
    target.spans[tree, 0], target.spans[tree, 1] = first, stop
    return stop


@helper
def _scan(
    tree: int,
    tables: Tables,
    scratch: Scratch,
    trees: Trees,
    parameters: int,
    target: Target,
    first: int,
) -> int:
    """Leave the tree's value in entry 0, and its literals before word `first`; return 0 if so.

    Each pass takes the leaves up to an operator, and then that operator. Both parts end in one
    store that all their branches share, as that is where the threads of a warp reconverge.
    """
    (operators, body_codes, body_values, _), _, columns, _, _ = tables
    (stack, steps, stack_length, steps_length), literals = scratch, target.literals
    codes, numbers = trees.codes[tree], trees.values[tree]
    position, parameter = int(trees.sizes[tree]), int(trees.numbers[tree])
    top = token = frame = -1  # `token` is the next of a body's, while one is being scanned
    step = literal = failure = 0  # the next step, and the offset of the last literal from `first`
    while True:
        code = VARIABLE
        while position > 0 or token >= 0:
            if top + FRAME_ENTRIES >= stack_length or step + STEP_FIELDS > steps_length:
                failure = _OVERFLOWED
                break
            if token < 0:
                position -= 1
                code, value = int(codes[position]), float(numbers[position])
            else:
                code, value = int(body_codes[token]), float(body_values[token])
                token += 1
            if not VARIABLE <= code <= RETURN:
                break
            if code == VARIABLE:
                column = columns[min(int(value), len(columns) - 1)]
                if column < 0:
                    faults.report(target.fault, faults.MISSING_COLUMN, tree, int(value))
                    failure = _FAULTED
                    break
                leaf = _location(COLUMN, column)
            elif code == NUMBER and parameters >= 0:
                parameter -= 1
                leaf = _location(SCALAR, parameter)
            elif code in (NUMBER, LITERAL):
                literal -= 1
                literals[first + literal] = value
                may_fold = code == LITERAL or parameters == FOLDED
                leaf = _location(SCALAR, literal) + _FOLDABLE * may_fold
            elif code == OPERAND:
                leaf = stack[frame - 1 - int(value)]
            elif stack[top] & _KIND_MASK in (REGISTER, SHARED_SLOT, GLOBAL_SLOT):
                # The result is an operand, in a slot that is about to be free.
                leaf, top, token = stack[top], top - 1, COPY_TOKEN
            else:
                leaf, top = _result(stack, steps, frame), int(stack[frame + _BOTTOM]) - 1
                token, frame = stack[frame + _RETURN_TOKEN], stack[frame + _CALLER]
            top += 1
            stack[top] = leaf
        if VARIABLE <= code <= RETURN:
            break

        arity = operators[code, NUM_OPERANDS]
        bottom = top - arity + 1
        a, b = int(stack[top]), int(stack[top - 1]) if arity > 1 else _ABSENT
        if (a | b * (arity > 1)) & _FOLDABLE:
            left, right = _value(literals, first, a), _value(literals, first, b)
            chosen, new = 0, right
            if code == _POW and expands(left, right):
                code = _power_row(operators, right)
            else:
                code, chosen, new = rewrite(code, left, right, bool(a & _FOLDABLE))
            if new != right and right == right:  # in a word of its own, as a body may share one
                literal -= 1
                literals[first + literal], b = new, _location(SCALAR, literal) + _FOLDABLE
                stack[top - 1] = b
            if arity > operators[code, NUM_OPERANDS]:  # the other operands are dropped
                a, b = stack[top - chosen], _ABSENT
                stack[bottom], top, arity = a, bottom, 1

        c = int(stack[bottom]) if arity > 2 else _ABSENT
        has_body = operators[code, FIRST_TOKEN] != NO_BODY
        column = _tabulated_column(tables, code, a, b) if tables.variables else 0
        if code == _RE:
            result = a
        elif column:
            result = _location(COLUMN, column)
        elif a & b & c & _FOLDABLE and not has_body:
            left, right = _value(literals, first, a), _value(literals, first, b)
            value = fold(code, left, right, _value(literals, first, c))
            literal -= 1
            literals[first + literal] = value if value == value else math.nan
            result = _location(SCALAR, literal) + _FOLDABLE
        else:
            head, need = _link(stack, steps, top, (a, b, c), step, operators[code, BODY_SLOTS])
            a, b = stack[top], int(stack[top - 1]) if arity > 1 else ACCUMULATOR
            operands = a, b, int(stack[bottom]) if arity > 2 else ACCUMULATOR
            code, first_token = _JOIN if has_body else code, operators[code, FIRST_TOKEN]
            result = _add_step(steps, step, code, operands, head, max(need, 0))
            step += STEP_FIELDS
            if has_body:
                stack[top + 1 + _BOTTOM], stack[top + 1 + _CALLER] = bottom, frame
                stack[top + 1 + _RETURN_TOKEN], bottom = token, top + 1 + _OPERAND_STEPS
                token, frame = first_token, top + 1
        stack[bottom], top = result, bottom
    return failure


@helper
def _location(kind: int, operand: int) -> int:
    return operand * _SCALE + kind


@helper
def _last_step(computed: int) -> int:
    return computed >> _SHIFT + _NEED_BITS


@helper
def _value(literals: Any, first: int, location: int) -> float:
    """Return the value of a literal that may fold, and NaN for any other operand."""
    is_known = location < 0 and location & _FOLDABLE
    return float(literals[first + (location >> _SHIFT)]) if is_known else math.nan


@helper
def _tabulated_column(tables: Tables, code: int, a: int, b: int) -> int:
    """Return the column that has an operator's result already, or 0."""
    start, width, first = int(tables.tabulated[code]), tables.variables, a >> _SHIFT
    if not start or a & _KIND_MASK != COLUMN or first >= width:
        return 0
    if tables.expansions.operators[code, NUM_OPERANDS] == 1:
        return start + first
    is_variable = b & _KIND_MASK == COLUMN and b >> _SHIFT < width
    return start + first * width + (b >> _SHIFT) if is_variable else 0


@helper
def _power_row(operators: NDArray[np.int32], exponent: float) -> int:
    """Return the row of a short power's body, or the operator that takes any other exponent."""
    if MIN_SHORT_EXPONENT <= exponent <= MAX_SHORT_EXPONENT:
        row = len(operators) - NUM_POWERS + int(2 * (exponent - MIN_SHORT_EXPONENT))
        if operators[row, FIRST_TOKEN] != NO_BODY:
            return row
    return _WHOLE_POWER


@helper
def _link(
    stack: Any, steps: Any, top: int, operands: tuple[int, int, int], head: int, need: int
) -> tuple[int, int]:
    """Link the computed operands' steps before step `head`; return the new head and need.

    The steps from `head` on need `need` slots. With -1, the last operand stays in the accumulator.
    Each operand's entry becomes the location where it waits.
    """
    a, b, c = _rank(operands[0], 0), _rank(operands[1], 1), _rank(operands[2], 2)
    least, most = min(a, b, c), max(a, b, c)
    for rank in least, a + b + c - least - most, most:
        if rank >= 0:
            entry = top - (rank & _KIND_MASK)
            last, slot = _last_step(stack[entry]), _slot(need)
            steps[last + _STORE], steps[last + _NEXT], stack[entry] = slot, head, slot
            head, need = steps[last + _HEAD], max(need + 1, rank >> _SHIFT)
    return head, need


@helper
def _rank(location: int, position: int) -> int:
    """Return a key that sorts computed operands by their need, or -1 for any other."""
    return (location & _NEED_MASK | position) if location & _KIND_MASK == ACCUMULATOR else -1


@helper
def _slot(number: int) -> int:
    """Return a slot's location. That of slot -1 is the accumulator."""
    if number > NUM_SHARED_SLOTS:
        return _location(GLOBAL_SLOT, number - 1 - NUM_SHARED_SLOTS)
    return _location(SHARED_SLOT, number - 1) if number > 0 else REGISTER * (number + 1)


@helper
def _add_step(
    steps: Any, step: int, code: int, operands: tuple[int, int, int], head: int, need: int
) -> int:
    """Write a step, which is so far the last of its list; return the location of its value."""
    steps[step + _CODE], steps[step + _HEAD] = code, head
    steps[step + _A], steps[step + _B], steps[step + _C] = operands
    return _location(ACCUMULATOR, step * (MAX_SLOTS + 1) + need)


@helper
def _result(stack: Any, steps: Any, frame: int) -> int:
    """Return the location of a body's result, with the steps of its operands linked first."""
    result, operands = int(stack[frame + FRAME_ENTRIES]), int(stack[frame + _OPERAND_STEPS])
    join, last = _last_step(operands), _last_step(result)
    if result & _KIND_MASK != ACCUMULATOR or steps[join + _HEAD] == join:
        return result
    steps[join + _NEXT], steps[last + _HEAD] = steps[last + _HEAD], steps[join + _HEAD]
    return result - (result & _NEED_MASK) + (operands & _NEED_MASK)


@helper
def _emit(opcodes: NDArray[np.uint8], steps: Any, last: int, words: Any, size: int) -> int:
    """Write the instructions of the steps that lead to `last`, from word `size` on.

    Return where they end. The first store is dead, and is there because the short forms of two
    leaves have one.
    """
    steps[last + _STORE], steps[last + _NEXT] = ACCUMULATOR, -1
    step, store, held = int(steps[last + _HEAD]), REGISTER, ACCUMULATOR
    while step >= 0:
        code = steps[step + _CODE]
        if code != _JOIN:
            a, b = _operand(steps[step + _A], held), _operand(steps[step + _B], held)
            c = _operand(steps[step + _C], held)
            size = select_instructions(opcodes, words, size, code, _operand(store, -1), a, b, c)
            store = held = steps[step + _STORE]
        step = steps[step + _NEXT]
    words[size, 0], words[size, 1] = END * OPCODE_STRIDE, 0
    return size + 1


@helper
def _operand(location: int, held: int) -> Location:
    """Unpack a location. The accumulator still has what is `held`."""
    return (location & _KIND_MASK) * (location != held), location >> _SHIFT
