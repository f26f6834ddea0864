"""Tabulates the operators that `passes.encode_trees` writes out, and bounds what it then needs.

Those are a dialect's macros, `logbase` and the short powers. Each body is a tree in the order in
which the encoder scans one: from the right, so that operands come before their operator.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.ir.program import (
    ARITY,
    CODE,
    LITERAL,
    MACRO,
    OUTPUT,
    PARAMETER,
    VARIABLE,
    Floats,
    Node,
    arities,
)
from ptxexpr.ir.trees import Grammar
from ptxexpr.jit.loops import read_only
from ptxexpr.ops.powers import SHORT_EXPONENTS, expand_power
from ptxexpr.passes.tracing import trace

# The codes that only bodies have. An OPERAND's value is its position.
OPERAND, RETURN = PARAMETER, OUTPUT
# The columns of `Expansions.operators`.
NUM_OPERANDS, FIRST_TOKEN, BODY_SLOTS = range(3)
NO_BODY = -1  # in place of a first token, and of the slots
FRAME_ENTRIES = 4  # that a body takes on the operand stack, besides its own
# The first tokens copy a value, by adding -0 to it, and return.
COPY_TOKEN, _COPY = 0, [(LITERAL, -0.0), (CODE["add"], 0.0), (RETURN, 0.0)]
# The rows for short powers follow the operators', one for each half from MIN_SHORT_EXPONENT up.
MIN_SHORT_EXPONENT, MAX_SHORT_EXPONENT = float(min(SHORT_EXPONENTS)), float(max(SHORT_EXPONENTS))
NUM_POWERS = int(2 * (MAX_SHORT_EXPONENT - MIN_SHORT_EXPONENT)) + 1

_POW, _LOGBASE, _LOG, _DIV = (CODE[name] for name in ("pow", "logbase", "log", "div"))
_LOGBASE_BODY: list[Node] = [
    *((VARIABLE, (), i) for i in range(2)),
    *((_LOG, (i,), 0) for i in range(2)),
    (_DIV, (2, 3), 0),
]
# A macro that shares its subexpressions may be far longer as a tree. The full passes take those.
_MAX_BODY_NODES = 1000


class Expansions(NamedTuple):
    operators: NDArray[np.int32]  # (codes + NUM_POWERS, 3)
    codes: NDArray[np.uint8]  # (tokens,)
    values: Floats  # (tokens,)
    literals_per_node: int  # at most


class _Cost(NamedTuple):
    """Bounds what one operator takes, once it is written out."""

    steps: int
    words: int  # of instructions
    literals: int
    entries: int  # of the operand stack, besides its own operands
    slots: int  # if its operands take none


class Bounds(NamedTuple):
    """Bounds what encoding any tree of one width takes."""

    steps: int
    entries: int
    words_per_node: int
    literals_per_node: int
    slots: int  # counting the register
    codes: frozenset[int]  # of the operators that the bytecode may have


@functools.lru_cache(maxsize=64)
def expansions(grammar: Grammar) -> Expansions | None:
    """Tabulate the bodies that the grammar can reach, or return None if one is too long."""
    table = _Tabulator(grammar)
    if not all(map(table.add_operator, grammar.codes)):
        return None
    codes, values = zip(*table.tokens, strict=True)
    tokens = read_only(np.array(codes, np.uint8)), read_only(np.array(values, np.float64))
    return Expansions(read_only(table.operators), *tokens, bounds(grammar, 1).literals_per_node)


@functools.lru_cache(maxsize=256)
def bounds(grammar: Grammar, width: int) -> Bounds:
    """Bound the encoder's needs, for a grammar that has `expansions`."""
    table = _Tabulator(grammar)
    for code in grammar.codes:
        table.add_operator(code)
    costs = [(table.costs[code], int(table.arity[code])) for code in grammar.codes]
    # A tree's operators have one operand for each node but the root.
    steps, words, literals = (
        max((c[i] / arity for c, arity in costs), default=0) for i in range(3)
    )
    entries, slots = (max((cost[i] for cost, _ in costs), default=0) for i in (3, 4))
    # The smallest trees that need 0, 1, 2, ... slots more than their operators do (Sethi, Ullman).
    sizes, has_ternary = [2, 5], any(arity > 2 for _, arity in costs)
    while sizes[-1] <= width:
        sizes.append(1 + (min(2 * sizes[-1], 3 * sizes[-2]) if has_ternary else 2 * sizes[-1]))
    return Bounds(
        math.ceil(steps * width) + 1,
        width + entries,
        math.ceil(words),
        math.ceil(literals) + 1,  # as a leaf may be one too
        slots + len(sizes) - 2,
        frozenset(code for code in table.costs if code < MACRO) - {_LOGBASE, CODE["re"]},
    )


def _plain_cost(code: int) -> _Cost:
    """Count words for a store, the operator and its operands; and a new operand and a result."""
    return _Cost(1, 2 + ARITY[code], 1 + (ARITY[code] > 1), 0, 0)


class _Tabulator:
    def __init__(self, grammar: Grammar) -> None:
        self._macros, self.arity = grammar.macros, arities(grammar.macros)
        self.operators = np.full((len(self.arity) + NUM_POWERS, 3), NO_BODY, np.int32)
        self.operators[:, NUM_OPERANDS] = *self.arity, *[1] * NUM_POWERS
        self.tokens: list[tuple[int, float]] = _COPY.copy()
        self.costs: dict[int, _Cost] = {}

    def add_operator(self, code: int) -> bool:
        """Add an operator's bodies and its cost; return False if a body is too long."""
        if code in self.costs:
            return True
        costs: list[_Cost | None] = []
        if code >= MACRO:
            [nodes] = self._macros[code - MACRO].body.formulas()
            costs.append(self._add_body(code, nodes))
        else:
            costs.append(_plain_cost(code))
        if code == _LOGBASE:
            costs.append(self._add_body(code, _LOGBASE_BODY))
        for exponent in SHORT_EXPONENTS if code == _POW else ():
            [nodes] = trace(functools.partial(expand_power, exponent=float(exponent)), 1)
            row = len(self.arity) + int(2 * (exponent - MIN_SHORT_EXPONENT))
            costs.append(self._add_body(row, nodes))
        if None not in costs:
            self.costs[code] = _Cost._make(map(max, zip(*filter(None, costs), strict=True)))
        return code in self.costs

    def _add_body(self, row: int, nodes: Sequence[Node]) -> _Cost | None:
        if not all(self.add_operator(code) for code, operands, _ in nodes if operands):
            return None
        tokens: list[tuple[int, float]] = []
        pending = [len(nodes) - 1]
        while pending:
            code, operands, value = nodes[pending.pop()]
            tokens.append((code if operands else OPERAND if code == VARIABLE else LITERAL, value))
            pending += reversed(operands)
            if len(tokens) > _MAX_BODY_NODES:
                return None
        arity, slots = int(self.operators[row, NUM_OPERANDS]), self._slots(nodes)
        self.operators[row, FIRST_TOKEN], self.operators[row, BODY_SLOTS] = len(self.tokens), slots
        self.tokens += *reversed(tokens), (RETURN, 0)
        # Besides its operators, a body has a step that joins it to its operands, and may copy.
        tokens += _COPY
        costs = [
            self.costs[code] if code in self.costs else _plain_cost(code)
            for code, _ in tokens
            if code not in (OPERAND, LITERAL, RETURN)
        ]
        return _Cost(
            sum(cost.steps for cost in costs) + 1,
            sum(cost.words for cost in costs),
            sum(cost.literals for cost in costs) + [code for code, _ in tokens].count(LITERAL),
            max(cost.entries for cost in costs) + len(tokens) + FRAME_ENTRIES,
            slots + arity,
        )

    def _slots(self, nodes: Sequence[Node]) -> int:
        """Bound the slots that a body takes, while its operands are in others."""
        needs: list[int] = []
        for code, operands, _ in nodes:
            own = self.costs[code].slots if operands else 0
            computed = sorted((needs[i] for i in operands if nodes[i][1]), reverse=True)
            needs.append(max([own, *(need + held for held, need in enumerate(computed))]))
        return needs[-1]
