"""Chooses the operators to apply to all columns in advance, for trees that are not looked at.

Any large population has sin(x3) and x1/x2 many times over. Computed once, as further columns of the
table, each is a leaf to `passes.encode_trees`.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.ir.program import MACRO, VARIABLE, Floats, Node, Program, arities
from ptxexpr.ir.trees import Grammar

_MIN_COST = 7  # in instructions; a cheaper operator saves little more than its column costs
_MACRO_COST = 20


class Tabulated(NamedTuple):
    """Lists operators whose columns follow the variables', by operator and then by operands."""

    codes: tuple[int, ...] = ()
    variables: int = 0

    @staticmethod
    def choose(grammar: Grammar, variables: int, costs: Floats, limit: int) -> "Tabulated":
        """Take the costly operators, those of one operand first, within `limit` columns."""
        arity, codes = arities(grammar.macros).tolist(), list[int]()
        cost = {code: _MACRO_COST if code >= MACRO else costs[code] for code in grammar.codes}
        for code in sorted(cost, key=lambda code: (arity[code], -cost[code], code)):
            if (
                cost[code] >= _MIN_COST
                and arity[code] < 3
                and 0 < variables ** arity[code] <= limit
            ):
                codes.append(code)
                limit -= variables ** arity[code]
        return Tabulated(tuple(codes), variables)

    def starts(self, grammar: Grammar) -> NDArray[np.int64]:
        """Return each operator's first column, and then the number of columns."""
        counts = self.variables ** arities(grammar.macros)[list(self.codes)].astype(np.int64)
        return np.cumsum([self.variables, *counts])

    def program(self, grammar: Grammar, names: Sequence[str]) -> Program:
        """Return a formula for each column, the variables included."""
        arity, leaves = arities(grammar.macros), [(VARIABLE, (), i) for i in range(len(names))]
        formulas: list[list[Node]] = [[leaf] for leaf in leaves]
        for code in self.codes:
            for operands in itertools.product(leaves, repeat=arity[code]):
                formulas.append([*operands, (code, tuple(range(len(operands))), 0)])
        return Program(Program.of(formulas, names).nodes, tuple(names), (), grammar.macros)


NOTHING_TABULATED = Tabulated()
