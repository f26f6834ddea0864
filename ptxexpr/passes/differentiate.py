"""Reverse-mode differentiation: a formula becomes one with OUTPUTs, its value and its derivatives.

A node's adjoint is the derivative of the result by that node. Each operator hands its own adjoint
down to its operands, times the table's partial derivatives, and only along paths that end at
something wanted. It runs before `simplify`, so that a power is still one operator.
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.errors import FormulaError
from ptxexpr.ir import (
    ARITY,
    CODE,
    LITERAL,
    MAX_ARITY,
    NO_ROOM,
    OUTPUT,
    PARAMETER,
    VARIABLE,
    Indices,
    Integers,
    Node,
    Nodes,
    Program,
    put,
)
from ptxexpr.jit.loops import Loop, helper, shared
from ptxexpr.ops.machine import Operand, Real
from ptxexpr.ops.table import ALL_OPS, OPS, Op
from ptxexpr.passes.tracing import trace

_ADD, _MUL, _TIMES, _CHAIN = (CODE[name] for name in ("add", "mul", "times", "chain"))
_ARITY = tuple(ARITY)
# There is room at the first try for so many nodes for each one written.
USUAL_GROWTH = 6
# Of the nodes for one operand: in its partial, and in joining that to the chain.
_LONGEST_PARTIAL, _MOST_LINKS = 128, 2 * (MAX_ARITY + 1) + 2
MARGIN = _LONGEST_PARTIAL + _MOST_LINKS  # of nodes, which must be free before each step


class Wrt(NamedTuple):
    """What to differentiate by: each variable's and each parameter's column, or -1."""

    variables: tuple[int, ...]
    parameters: tuple[int, ...]
    width: int  # the number of columns
    # Whether to multiply with `chain`, which is never wrong, or with `times`, which is faster and
    # never doubts. That suits a fit, which checks each step by its loss.
    strict: bool = True


class _Rules(NamedTuple):
    """By `_rule`, and the next for the second factor of a partial that has one."""

    partials: Nodes  # whose variable 0 is the result, and the rest the operands. Empty for 0.
    varies: Integers  # a bit for each operand that the partial changes smoothly with


class Differentiation(NamedTuple):
    rules: _Rules
    columns: Indices  # of the variables, and then of the parameters
    first_parameter: int
    strict: bool
    # For each node, a bit for each column that it varies with. Columns share the bits, which at
    # worst makes `chain` doubt a zero.
    masks: Integers
    adjoints: Indices  # of each node, or -1
    moved: Indices  # where each node of a partial has gone
    totals: Indices  # the node for each column's derivative

    @staticmethod
    def room_for(wrt: Wrt | None, longest: int) -> "Differentiation":
        """Without `wrt` it is only there to have the type."""
        variables, parameters, width, strict = wrt or Wrt((), (), 0)
        return Differentiation(
            _rules(OPS if wrt else ()),
            shared(np.array([*variables, *parameters], np.int32)),
            len(variables),
            strict,
            np.empty(longest, np.int64),
            *(np.empty(length, np.int32) for length in (longest, _LONGEST_PARTIAL, width)),
        )


_BITS = 63
_ABSENT, _ZERO = -2, -1  # in `totals`


def _partials(op: Op) -> list[list[Node]]:
    """Two factors for each of MAX_ARITY operands."""
    if (rule := op.d) is None:
        raise FormulaError(f"the operator {op.name!r} has no rule for its derivative")

    def factors(*arguments: Real) -> tuple[Operand, ...]:
        result = rule(*arguments)
        partials = [*(result if isinstance(result, tuple) else [result]), 0, 0][:MAX_ARITY]
        return tuple(
            x for each in partials for x in (each if isinstance(each, tuple) else (each, 0))
        )

    return [[] if each == [(LITERAL, (), 0)] else each for each in trace(factors, 1 + op.arity)]


@functools.cache
def _rules(ops: tuple[Op, ...]) -> _Rules:
    flat = [each for op in ops for each in _partials(op)]
    flat += [[]] * (_rule(len(ALL_OPS), 0) - len(flat))
    assert all(sum(map(len, flat[i : i + 2])) <= _LONGEST_PARTIAL for i in range(0, len(flat), 2))

    def varies(nodes: list[Node]) -> int:
        bits: list[int] = []
        for code, operands, value in nodes:
            own = 0 if code != VARIABLE else 1 << int(value) - 1 if value else 2**MAX_ARITY - 1
            for place, operand in enumerate(operands):
                jumps = code < len(ops) and not flat[_rule(code, place)]
                own |= 0 if jumps else bits[operand]
            bits.append(own)
        return bits[-1] if bits else 0

    return _Rules(Program.of(flat, ()).nodes, shared(np.array(list(map(varies, flat)), np.int64)))


def differentiate(program: Program, wrt: Wrt, outputs: NDArray[np.int32]) -> Program:
    """`program` must be resolved, and have no macros.

    It fills `outputs`, (formulas, columns), with which OUTPUT each is, or 0 if it does not occur.
    """
    run, room = _differentiate.over(program.size), USUAL_GROWTH * program.size + 2 * MARGIN
    work = Differentiation.room_for(wrt, program.longest())
    while not run(program.nodes, work, out := Nodes.room_for(room, len(program)), outputs):
        room *= 2
    return program.with_nodes(out.trimmed())


@Loop
def _differentiate(
    nodes: Nodes, work: Differentiation, out: Nodes, outputs: NDArray[np.int32]
) -> bool:
    """Returns whether there was room."""
    for formula in range(len(outputs)):
        start, base = nodes.starts[formula], out.starts[formula]
        length = nodes.starts[formula + 1] - start
        size = differentiate_into(nodes, start, length, work, out, base, outputs, formula)
        if size == NO_ROOM:
            return False
        out.starts[formula + 1] = base + size
    return True


@helper
def differentiate_into(
    nodes: Nodes,
    start: int,
    length: int,
    work: Differentiation,
    out: Nodes,
    base: int,
    outputs: NDArray[np.int32],
    formula: int,
) -> int:
    """Writes one formula from `base` on. Gives its length, or NO_ROOM."""
    rules, masks, adjoints, totals = work.rules, work.masks, work.adjoints, work.totals
    room = len(out.codes) - base - MARGIN
    if length >= room:
        return NO_ROOM
    for column in range(len(totals)):
        totals[column] = _ABSENT

    for i in range(length):
        code, masks[i], adjoints[i] = int(nodes.codes[start + i]), 0, -1
        put(out, base + i, code, 0, 0, 0, nodes.values[start + i])
        for j in range(_ARITY[code]):
            out.operands[base + i, j] = nodes.operands[start + i, j]
            if _has_partial(rules, code, j):
                masks[i] |= masks[nodes.operands[start + i, j]]
        column = _column(work, out, base + i)
        if column >= 0:
            masks[i], totals[column] = 1 << column % _BITS, _ZERO

    one = length
    size = _emit(out, base, one, LITERAL, 0, 0, 0, 1.0)
    adjoints[length - 1] = one
    for i in range(length - 1, -1, -1):
        code, adjoint = int(out.codes[base + i]), adjoints[i]
        if adjoint < 0:
            continue
        if size >= room:
            return NO_ROOM
        column = _column(work, out, base + i)
        if column >= 0:
            totals[column], size = _add(out, base, size, totals[column], adjoint)
        for j in range(_ARITY[code]):
            operand = out.operands[base + i, j]
            if masks[operand] and _has_partial(rules, code, j):
                if size >= room:
                    return NO_ROOM
                term = adjoint
                for rule in range(_rule(code, j), _rule(code, j + 1)):
                    term, size = _multiply(work, out, base, size, term, rule, i, operand, one)
                adjoints[operand], size = _add(out, base, size, adjoints[operand], term)

    zero, number = size, 0
    size = _emit(out, base, zero, LITERAL, 0, 0, 0, 0.0)
    size = _emit(out, base, size, OUTPUT, length - 1, 0, 0, 0.0)
    for column in range(len(totals)):
        outputs[formula, column] = 0
        if totals[column] != _ABSENT:
            if size >= room:
                return NO_ROOM
            total, number = zero if totals[column] == _ZERO else totals[column], number + 1
            if work.strict:  # as -0 was only a mark
                total, size = _add(out, base, size, total, zero)
            size = _emit(out, base, size, OUTPUT, total, 0, 0, float(number))
            outputs[formula, column] = number
    return size


@helper
def _multiply(
    work: Differentiation,
    out: Nodes,
    base: int,
    size: int,
    adjoint: int,
    rule: int,
    node: int,
    operand: int,
    one: int,
) -> tuple[int, int]:
    """An adjoint times a factor of a node's partial by an operand; and the new size."""
    (partials, varies), masks, moved = work.rules, work.masks, work.moved
    first, stop = partials.starts[rule], partials.starts[rule + 1]
    if stop == first or (partials.codes[stop - 1] == LITERAL and partials.values[stop - 1] == 1):
        return adjoint, size

    for at in range(first, stop):
        own, value = int(partials.codes[at]), partials.values[at]
        if own == VARIABLE:
            moved[at - first] = out.operands[base + node, int(value) - 1] if value else node
            continue
        moved[at - first] = size
        size = _emit(out, base, size, own, 0, 0, 0, value)
        for j in range(_ARITY[own]):
            out.operands[base + size - 1, j] = moved[partials.operands[at, j]]
    partial = moved[stop - first - 1]
    if not work.strict:
        if adjoint == one:
            return int(partial), size
        return size, _emit(out, base, size, _TIMES, adjoint, partial, 0, 0.0)

    # The product of the operands that move along with this one, and that the partial follows.
    moving = one
    for j in range(_ARITY[out.codes[base + node]]):
        other = out.operands[base + node, j]
        if varies[rule] >> j & 1 and masks[other] & masks[operand]:
            moving, size = size, _emit(out, base, size, _MUL, moving, other, 0, 0.0)
    return size, _emit(out, base, size, _CHAIN, adjoint, partial, moving, 0.0)


@helper
def _rule(code: int, place: int) -> int:
    return 2 * (MAX_ARITY * code + place)


@helper
def _has_partial(rules: _Rules, code: int, place: int) -> bool:
    starts, rule = rules.partials.starts, _rule(code, place)
    return bool(starts[rule + 1] > starts[rule])


@helper
def _column(work: Differentiation, out: Nodes, at: int) -> int:
    """Of a leaf that is wanted, and -1 for any other node."""
    code = out.codes[at]
    if code not in (VARIABLE, PARAMETER):
        return -1
    return int(work.columns[int(out.values[at]) + work.first_parameter * (code == PARAMETER)])


@helper
def _add(out: Nodes, base: int, size: int, total: int, term: int) -> tuple[int, int]:
    """The new total, which is negative before its first term; and the new size."""
    if total < 0:
        return term, size
    return size, _emit(out, base, size, _ADD, total, term, 0, 0.0)


@helper
def _emit(out: Nodes, base: int, size: int, code: int, a: int, b: int, c: int, value: float) -> int:
    put(out, base + size, code, a, b, c, value)
    return size + 1
