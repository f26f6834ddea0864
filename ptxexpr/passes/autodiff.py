"""Reverse-mode differentiation: a formula becomes one with OUTPUTs, its value and its derivatives.

A node's adjoint is the derivative of the result by that node. Each operator hands its own adjoint
down to its operands, and only along paths that end at something wanted. This pass walks the formula
and copies in the templates of `passes.adjoints`, which hold the calculus. It runs before
`simplify`, so that a power is still one operator.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.ir.program import (
    ARITY,
    CODE,
    LITERAL,
    OUT_OF_SPACE,
    OUTPUT,
    PARAMETER,
    VARIABLE,
    Indices,
    Integers,
    Nodes,
    Program,
    put,
)
from ptxexpr.jit.loops import Loop, helper, read_only
from ptxexpr.ops.registry import OPS
from ptxexpr.passes.adjoints import (
    ADJOINT,
    ADJOINT_MAGNITUDE,
    ARGUMENTS,
    FINISH,
    JOIN,
    JOIN_MAGNITUDE,
    LIVE,
    LOGARITHMIC,
    LONGEST_TEMPLATE,
    MAGNITUDE,
    MAGNITUDES,
    MOVES,
    NOT_FINITE,
    OPERANDS,
    RESULT,
    WARY,
    template_of,
    templates,
)

_ADD, _MUL = CODE["add"], CODE["mul"]
_ARITY = tuple(ARITY)
# There is room at the first try for so many nodes for each one written.
USUAL_GROWTH, _STRICT_GROWTH = 6, 20
MARGIN = LONGEST_TEMPLATE + 8  # of nodes, which must be free before each template
_BITS = 63
_ABSENT, _ZERO = -2, -1  # in `totals`
# The nodes that stand for facts about a node of the formula; -1 before there is one. The last three
# are only for strict derivatives.
_ADJOINT, _ADJOINT_MAGNITUDE, _MAGNITUDE, _MOVES, _FACTS = range(5)


class Wrt(NamedTuple):
    """What to differentiate by: each variable's and each parameter's column, or -1."""

    variables: tuple[int, ...]
    parameters: tuple[int, ...]
    width: int  # the number of columns
    # Whether each derivative is right or NaN. If not, 0·∞ is 0, which is several times faster. That
    # suits a fit, which checks each step and each zero by its loss.
    strict: bool = True
    marked: bool = False  # whether a strict derivative is -0 on a row that nothing wanted moves

    @property
    def growth(self) -> int:
        return _STRICT_GROWTH if self.strict else USUAL_GROWTH


class Differentiation(NamedTuple):
    templates: Nodes
    logarithmic: Indices  # as `LOGARITHMIC`
    columns: Indices  # of the variables, and then of the parameters
    first_parameter: int
    strict: bool
    marked: bool
    # For each node, a bit for each column that it varies with. Columns share the bits, which at
    # worst takes a stationary node for a moving one.
    masks: Integers
    facts: NDArray[np.int32]  # (nodes, _FACTS)
    arguments: Indices  # the node for each of a template's variables
    moved: Indices  # where each node of a template has gone
    totals: Indices  # the node for each column's derivative

    @staticmethod
    def allocate(wrt: Wrt | None, longest: int) -> "Differentiation":
        """Without `wrt` it is only there to have the type."""
        variables, parameters, width, strict, marked = wrt or Wrt((), (), 0, False)
        return Differentiation(
            templates(OPS if wrt else (), strict),
            LOGARITHMIC,
            read_only(np.array([*variables, *parameters], np.int32)),
            len(variables),
            strict,
            marked,
            np.empty(longest, np.int64),
            np.empty((longest, _FACTS), np.int32),
            *(np.empty(length, np.int32) for length in (ARGUMENTS, LONGEST_TEMPLATE, width)),
        )


def differentiate(program: Program, wrt: Wrt, outputs: NDArray[np.int32]) -> Program:
    """`program` must be resolved, and have no macros.

    It fills `outputs`, (formulas, columns), with which OUTPUT each is, or 0 if it does not occur.
    """
    run, room = _differentiate.over(program.size), wrt.growth * program.size + 2 * MARGIN
    work = Differentiation.allocate(wrt, program.longest())
    while not run(program.nodes, work, out := Nodes.allocate(room, len(program)), outputs):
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
        if size == OUT_OF_SPACE:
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
    """Write one formula from `base` on; return its length, or NO_ROOM."""
    totals, room = work.totals, len(out.codes) - base - MARGIN
    if length >= room:
        return OUT_OF_SPACE
    logarithmic = _copy(nodes, start, length, work, out, base)
    one, zero = length, length + 1
    size = _emit(out, base, one, LITERAL, 0, 0, 1.0)
    size = _emit(out, base, zero, LITERAL, 0, 0, 0.0)
    still = zero  # whether a node that holds nothing wanted counts as moving
    if work.strict:
        work.arguments[RESULT] = length - 1
        still, size = _instantiate(work, out, base, size, NOT_FINITE, zero)
        work.arguments[WARY] = one if logarithmic else still
        size = _sweep_forwards(work, out, base, size, length, still)
    size = _sweep_backwards(work, out, base, size, length, still)
    if size >= room:
        return OUT_OF_SPACE

    size, number = _emit(out, base, size, OUTPUT, length - 1, 0, 0.0), 0
    for column in range(len(totals)):
        outputs[formula, column] = 0
        if totals[column] != _ABSENT:
            if size >= room:
                return OUT_OF_SPACE
            total, number = zero if totals[column] == _ZERO else totals[column], number + 1
            if work.strict and not work.marked:
                total, size = _add(out, base, size, total, zero)
            size = _emit(out, base, size, OUTPUT, total, 0, float(number))
            outputs[formula, column] = number
    return size


@helper
def _copy(
    nodes: Nodes, start: int, length: int, work: Differentiation, out: Nodes, base: int
) -> bool:
    """Copy the formula and fill its masks; return whether a logarithm in it can move."""
    masks, totals, logarithmic = work.masks, work.totals, False
    for column in range(len(totals)):
        totals[column] = _ABSENT
    for i in range(length):
        code, masks[i] = int(nodes.codes[start + i]), 0
        for fact in range(_FACTS):
            work.facts[i, fact] = -1
        put(out, base + i, code, 0, 0, 0, nodes.values[start + i])
        for j in range(_ARITY[code]):
            operand = nodes.operands[start + i, j]
            out.operands[base + i, j] = operand
            if masks[operand] and _follows(work, code, j):
                masks[i] |= masks[operand]
                logarithmic = logarithmic or work.logarithmic[code] >> j & 1 == 1
        column = _column(work, out, base + i)
        if column >= 0:
            masks[i], totals[column] = 1 << column % _BITS, _ZERO
    return logarithmic


@helper
def _sweep_forwards(
    work: Differentiation, out: Nodes, base: int, size: int, length: int, still: int
) -> int:
    """Write each node's magnitude and whether it moves; return the new size.

    A node moves on a row if an operand does, along an edge that is live there. Otherwise it is
    stationary: constant for all nearby values of what is wanted.
    """
    masks, facts, one = work.masks, work.facts, length
    for i in range(length):
        code, moves = int(out.codes[base + i]), -1
        _bind(work, out, base, i, masks[i], one, still)
        facts[i, _MAGNITUDE], size = _instantiate(
            work, out, base, size, template_of(code, 0, MAGNITUDE), one
        )
        for j in range(_ARITY[code]):
            operand = out.operands[base + i, j]
            if masks[operand] and _follows(work, code, j):
                live, size = _instantiate(work, out, base, size, template_of(code, j, LIVE), one)
                if _is_full(out, base, size):
                    return size
                size = _emit(out, base, size, _MUL, facts[operand, _MOVES], live, 0.0)
                moves, size = _add(out, base, size, moves, size - 1)
        facts[i, _MOVES] = one if moves < 0 else moves
    return size


@helper
def _sweep_backwards(
    work: Differentiation, out: Nodes, base: int, size: int, length: int, still: int
) -> int:
    """Hand the adjoints down from the result to the totals; return the new size."""
    masks, facts, arguments, one, zero = work.masks, work.facts, work.arguments, length, length + 1
    facts[length - 1, _ADJOINT], facts[length - 1, _ADJOINT_MAGNITUDE] = one, zero
    if _column(work, out, base + length - 1) >= 0:
        work.totals[_column(work, out, base + length - 1)] = one
    for i in range(length - 1, -1, -1):
        code = int(out.codes[base + i])
        for j in range(_ARITY[code] if facts[i, _ADJOINT] >= 0 else 0):
            operand = out.operands[base + i, j]
            if masks[operand] and _has(work, template_of(code, j, ADJOINT)):
                _bind(work, out, base, i, masks[operand], one, still)
                arguments[ADJOINT] = facts[i, _ADJOINT]
                arguments[ADJOINT_MAGNITUDE] = facts[i, _ADJOINT_MAGNITUDE]
                arguments[LIVE] = one
                for kind in range(LIVE if work.strict else ADJOINT, MAGNITUDE):
                    arguments[kind], size = _instantiate(
                        work, out, base, size, template_of(code, j, kind), arguments[kind]
                    )
                size = _accumulate(work, out, base, size, operand, length - 1)
                if _is_full(out, base, size):
                    return size
    return size


@helper
def _accumulate(
    work: Differentiation, out: Nodes, base: int, size: int, node: int, result: int
) -> int:
    """Add the adjoint in `work.arguments` to a node's, or its column's; return the new size."""
    facts, arguments, column = work.facts, work.arguments, _column(work, out, base + node)
    term, magnitude = arguments[ADJOINT], arguments[ADJOINT_MAGNITUDE]
    if column >= 0:
        arguments[RESULT] = result
        term, size = _instantiate(work, out, base, size, FINISH, term)
        work.totals[column], size = _add(out, base, size, work.totals[column], term)
        return size
    if facts[node, _ADJOINT] >= 0:
        arguments[RESULT] = facts[node, _ADJOINT]
        arguments[MAGNITUDE] = facts[node, _ADJOINT_MAGNITUDE]
        term, size = _instantiate(work, out, base, size, JOIN, term)
        magnitude, size = _instantiate(work, out, base, size, JOIN_MAGNITUDE, magnitude)
    facts[node, _ADJOINT], facts[node, _ADJOINT_MAGNITUDE] = term, magnitude
    return size


@helper
def _bind(
    work: Differentiation, out: Nodes, base: int, node: int, mask: int, one: int, still: int
) -> None:
    """Make a node and its operands the arguments. Only the columns in `mask` count as moving."""
    arguments, facts = work.arguments, work.facts
    arguments[RESULT], arguments[MAGNITUDE] = node, facts[node, _MAGNITUDE]
    for j in range(_ARITY[out.codes[base + node]]):
        operand = out.operands[base + node, j]
        arguments[OPERANDS + j] = operand
        if work.strict:
            arguments[MAGNITUDES + j] = facts[operand, _MAGNITUDE]
            arguments[MOVES + j] = facts[operand, _MOVES] if work.masks[operand] & mask else still
            if (
                out.codes[base + operand] == LITERAL
                and 0 < abs(out.values[base + operand]) < math.inf
            ):
                arguments[MOVES + j] = one  # as it cannot absorb, which then folds away


@helper
def _instantiate(
    work: Differentiation, out: Nodes, base: int, size: int, template: int, default: int
) -> tuple[int, int]:
    """Copy a template in; return its root, or `default` if it is empty, and the new size."""
    bodies, moved, root = work.templates, work.moved, int(default)
    if _is_full(out, base, size):
        return root, size
    first = bodies.starts[template]
    for at in range(first, bodies.starts[template + 1]):
        code, value = int(bodies.codes[at]), bodies.values[at]
        if code == VARIABLE:
            root = int(work.arguments[int(value)])
        else:
            root, size = size, _emit(out, base, size, code, 0, 0, value)
            for j in range(_ARITY[code]):
                out.operands[base + root, j] = moved[bodies.operands[at, j]]
        moved[at - first] = root
    return root, size


@helper
def _is_full(out: Nodes, base: int, size: int) -> bool:
    return bool(base + size + MARGIN >= len(out.codes))


@helper
def _has(work: Differentiation, template: int) -> bool:
    return bool(work.templates.starts[template + 1] > work.templates.starts[template])


@helper
def _follows(work: Differentiation, code: int, place: int) -> bool:
    """Return whether an operator can move when this operand does."""
    return _has(work, template_of(code, place, ADJOINT)) or _has(
        work, template_of(code, place, LIVE)
    )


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
    return size, _emit(out, base, size, _ADD, total, term, 0.0)


@helper
def _emit(out: Nodes, base: int, size: int, code: int, a: int, b: int, value: float) -> int:
    put(out, base + size, code, a, b, 0, value)
    return size + 1
