"""Encodes a tree as bytecode in one scan, for formulas that run too briefly to repay `pipeline`.

The scan goes from the right, with a stack of operands. A leaf waits there until an operator uses
it. Each operator folds, or is rewritten, by the rules that `simplify` has, so the results have the
same bits; only nothing is shared. What is left becomes a step in a linked list; see `steps`.

An operator that has a body in `passes.expansions` leaves all its operands in slots. The body is
then scanned as the tree is, with those slots for leaves.
"""

import functools
import math
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.ir.bytecode import (
    ACCUMULATOR,
    COLUMN,
    GLOBAL_SLOT,
    LOAD,
    REGISTER,
    SCALAR,
    SHARED_SLOT,
    Bytecode,
)
from ptxexpr.ir.program import (
    ARITY,
    CODE,
    LITERAL,
    NUMBER,
    OUT_OF_SPACE,
    VARIABLE,
    Integers,
    late_group,
    partition,
)
from ptxexpr.ir.trees import Forest, Grammar, Trees
from ptxexpr.jit import faults
from ptxexpr.jit.loops import Loop, helper, read_only
from ptxexpr.passes.const_fold import fold, prepare_late
from ptxexpr.passes.emit_bytecode import OPCODES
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
from ptxexpr.passes.steps import (
    ABSENT,
    FOLDABLE,
    JOIN,
    KIND_MASK,
    MAX_SLOTS,
    MAX_STEPS,
    SHIFT,
    STEP_FIELDS,
    add_step,
    after_operands,
    emit,
    link,
    locate,
)
from ptxexpr.passes.tabulate import NOTHING_TABULATED, Tabulated

# In place of a count of parameters: NUMBERs are literals; or parameters that are as written.
FOLDED, AS_WRITTEN = -2, -1
_CACHE_LINE = 32  # in int32
_EXTRA_WORDS = 3  # that a tree may take besides those of its nodes

_ADD, _RE, _POW, _WHOLE_POWER = (CODE[name] for name in ("add", "re", "pow", "whole_power"))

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
    def allocate(grammar: Grammar, width: int, *threads: int) -> "Scratch":
        """Allocate enough for any tree; or rows of that, which share no cache line."""
        limits = bounds(grammar, width)
        lengths = limits.entries + FRAME_ENTRIES, (limits.steps + 1) * STEP_FIELDS
        stack, steps = (np.empty((*threads, n + _CACHE_LINE), np.int32) for n in lengths)
        return Scratch(stack, steps, *lengths)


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
    prepare_late(late_group(grammar.codes, grammar.macros))
    trees.sizes.cumsum(out=starts[1:])
    per_node, tables = words_for(grammar, forest.width) // forest.width, Tables.of(grammar, columns)
    literals = np.empty(per_node * starts.item(-1) + _EXTRA_WORDS * forest.count)
    spans = np.empty((forest.count, 2), np.int64)
    target = Target(literals.view(np.int32).reshape(-1, 2), literals, spans, fault)

    cuts = np.array([0, *(stop for _, stop in partition(starts))])
    bases, parts = per_node * starts[cuts] + _EXTRA_WORDS * cuts, len(cuts) - 1
    scratch = Scratch.allocate(grammar, forest.width, parts)
    arguments = cuts, bases, tables, scratch, trees, parameters, target
    _encode_part.over_ranges(list(pairwise(range(parts + 1))), *arguments)
    return describe(grammar, forest.width, target.words, spans)


@Loop
def _encode_part(
    part: int,
    cuts: Integers,
    bases: Integers,
    tables: Tables,
    scratches: Scratch,
    trees: Trees,
    parameters: int,
    target: Target,
) -> None:
    """Encode the trees between two cuts, from the part's first word on."""
    (stacks, steps, stack_length, steps_length), base = scratches, bases[part]
    scratch = Scratch(stacks[part], steps[part], stack_length, steps_length)
    for tree in range(cuts[part], cuts[part + 1]):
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
        target.literals[first - 1], scratch.stack[0] = math.nan, locate(SCALAR, -1)
    root = int(scratch.stack[0])
    if root & KIND_MASK != ACCUMULATOR:
        root = add_step(scratch.steps, 0, LOAD, (root, ACCUMULATOR, ACCUMULATOR), 0, 0)
    stop = emit(tables.opcodes, scratch.steps, root, target.words, first)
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
                leaf = locate(COLUMN, column)
            elif code == NUMBER and parameters >= 0:
                parameter -= 1
                leaf = locate(SCALAR, parameter)
            elif code in (NUMBER, LITERAL):
                literal -= 1
                literals[first + literal] = value
                may_fold = code == LITERAL or parameters == FOLDED
                leaf = locate(SCALAR, literal) + FOLDABLE * may_fold
            elif code == OPERAND:
                leaf = stack[frame - 1 - int(value)]
            elif stack[top] & KIND_MASK in (REGISTER, SHARED_SLOT, GLOBAL_SLOT):
                # The result is an operand, in a slot that is about to be free.
                leaf, top, token = stack[top], top - 1, COPY_TOKEN
            else:
                leaf = after_operands(steps, int(stack[frame + _OPERAND_STEPS]), int(stack[top]))
                top = int(stack[frame + _BOTTOM]) - 1
                token, frame = stack[frame + _RETURN_TOKEN], stack[frame + _CALLER]
            top += 1
            stack[top] = leaf
        if VARIABLE <= code <= RETURN:
            break

        arity = operators[code, NUM_OPERANDS]
        bottom = top - arity + 1
        a, b = int(stack[top]), int(stack[top - 1]) if arity > 1 else ABSENT
        if (a | b * (arity > 1)) & FOLDABLE:
            left, right = _value(literals, first, a), _value(literals, first, b)
            chosen, new = 0, right
            if code == _POW and expands(left, right):
                code = _power_row(operators, right)
            else:
                code, chosen, new = rewrite(code, left, right, bool(a & FOLDABLE))
            if new != right and right == right:  # in a word of its own, as a body may share one
                literal -= 1
                literals[first + literal], b = new, locate(SCALAR, literal) + FOLDABLE
                stack[top - 1] = b
            if arity > operators[code, NUM_OPERANDS]:  # the other operands are dropped
                a, b = stack[top - chosen], ABSENT
                stack[bottom], top, arity = a, bottom, 1

        c = int(stack[bottom]) if arity > 2 else ABSENT
        has_body = operators[code, FIRST_TOKEN] != NO_BODY
        column = _tabulated_column(tables, code, a, b) if tables.variables else 0
        if code == _RE:
            result = a
        elif column:
            result = locate(COLUMN, column)
        elif a & b & c & FOLDABLE and not has_body:
            left, right = _value(literals, first, a), _value(literals, first, b)
            value = fold(code, left, right, _value(literals, first, c))
            literal -= 1
            literals[first + literal] = value if value == value else math.nan
            result = locate(SCALAR, literal) + FOLDABLE
        else:
            head, need = link(stack, steps, top, (a, b, c), step, operators[code, BODY_SLOTS])
            a, b = stack[top], int(stack[top - 1]) if arity > 1 else ACCUMULATOR
            operands = a, b, int(stack[bottom]) if arity > 2 else ACCUMULATOR
            code, first_token = JOIN if has_body else code, operators[code, FIRST_TOKEN]
            result = add_step(steps, step, code, operands, head, max(need, 0))
            step += STEP_FIELDS
            if has_body:
                stack[top + 1 + _BOTTOM], stack[top + 1 + _CALLER] = bottom, frame
                stack[top + 1 + _RETURN_TOKEN], bottom = token, top + 1 + _OPERAND_STEPS
                token, frame = first_token, top + 1
        stack[bottom], top = result, bottom
    return failure


@helper
def _value(literals: Any, first: int, location: int) -> float:
    """Return the value of a literal that may fold, and NaN for any other operand."""
    is_known = location < 0 and location & FOLDABLE
    return float(literals[first + (location >> SHIFT)]) if is_known else math.nan


@helper
def _tabulated_column(tables: Tables, code: int, a: int, b: int) -> int:
    """Return the column that has an operator's result already, or 0."""
    start, width, first = int(tables.tabulated[code]), tables.variables, a >> SHIFT
    if not start or a & KIND_MASK != COLUMN or first >= width:
        return 0
    if tables.expansions.operators[code, NUM_OPERANDS] == 1:
        return start + first
    is_variable = b & KIND_MASK == COLUMN and b >> SHIFT < width
    return start + first * width + (b >> SHIFT) if is_variable else 0


@helper
def _power_row(operators: NDArray[np.int32], exponent: float) -> int:
    """Return the row of a short power's body, or the operator that takes any other exponent."""
    if MIN_SHORT_EXPONENT <= exponent <= MAX_SHORT_EXPONENT:
        row = len(operators) - NUM_POWERS + int(2 * (exponent - MIN_SHORT_EXPONENT))
        if operators[row, FIRST_TOKEN] != NO_BODY:
            return row
    return _WHOLE_POWER
