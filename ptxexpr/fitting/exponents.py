"""Marks the constants that a restart must not move: whole exponents, whose base may be negative."""

from typing import Any

import numpy as np

from ptxexpr.backends import forests
from ptxexpr.calls.formulas import Formulas
from ptxexpr.calls.problems import to_local
from ptxexpr.calls.scorer import Scorer
from ptxexpr.ir.program import CODE, MACRO, NUMBER, arities
from ptxexpr.ir.trees import Trees
from ptxexpr.jit.loops import helper
from ptxexpr.util.strided import Array

_INTEGRAL = 2.0**52  # from here on every float64 is whole


def whole_exponents(scorer: Scorer, formulas: Formulas, width: int) -> Array:
    """Return (formulas, width) flags for the constants as written, in the scorer's local memory."""
    local, forest = scorer.local, formulas.forest
    if forest is None:
        marks = np.zeros(formulas.source.program.size, np.bool_)
        marks[formulas.source.whole_exponents()] = True
        return to_local(scorer, formulas.source.numbers(marks) > 0)

    arity = arities(macros := forest.grammar.macros)
    exponents = np.zeros_like(arity)  # by code: a bit for each operand that is one
    exponents[CODE["pow"]] = 0b10
    exponents[MACRO:] = [sum(1 << operand for operand in macro.exponents()) for macro in macros]
    tables = forests.table_on(arity, local), forests.table_on(exponents, local)
    flags = local.empty((forest.count, width), np.dtype(np.bool_))
    local.parallel_for(_mark, forest.count, forests.on(forest, local), *tables, width, flags)()
    return flags


@helper
def _mark(tree: int, trees: Trees, arity: Any, exponents: Any, width: int, flags: Any) -> None:
    for column in range(width):
        flags[tree, column] = False
    codes, number = trees.codes[tree], 0
    for position in range(trees.sizes[tree] if 0 <= trees.numbers[tree] <= width else 0):
        if codes[position] == NUMBER:
            size = abs(float(trees.values[tree, position]))
            is_whole = size >= _INTEGRAL or size + _INTEGRAL - _INTEGRAL == size
            flags[tree, number] = is_whole and _is_exponent(codes, position, arity, exponents)
            number += 1


@helper
def _is_exponent(codes: Any, position: int, arity: Any, exponents: Any) -> bool:
    """Go back over a node's elder siblings to its parent, and look its place there up."""
    siblings = 0
    for earlier in range(position - 1, -1, -1):
        if arity[codes[earlier]] > siblings:
            return bool(exponents[codes[earlier]] >> siblings & 1)
        siblings += 1 - arity[codes[earlier]]
    return False
