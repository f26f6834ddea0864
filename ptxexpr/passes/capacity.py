"""Bounds what the passes can make of any tree of a grammar, for an encoder that cannot retry."""

import functools
import math
from collections import Counter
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
    Integers,
    Nodes,
)
from ptxexpr.ir.trees import Grammar
from ptxexpr.ops.registry import OPS
from ptxexpr.passes import adjoints
from ptxexpr.passes.adjoints import (
    ADJOINT,
    ADJOINT_MAGNITUDE,
    LIVE,
    MAGNITUDE,
    RESULT,
    TRAPPING,
    WATCHED_OPERAND_MASKS,
    template_index,
)
from ptxexpr.passes.emit_bytecode import MAX_WORDS, MAX_WORDS_PER_NODE
from ptxexpr.passes.inline import MacroTable
from ptxexpr.passes.simplify import SimplifyScratch

_ADD, _MUL, _WHERE, _GUARD = (CODE[name] for name in ("add", "mul", "where", "guard"))
# What `passes.simplify` can turn one operator into: how many nodes, and of which operators.
_REWRITES = {
    CODE["add"]: (1, "add sub"),
    CODE["mul"]: (1, "mul neg"),
    CODE["div"]: (2, "div mul neg"),
    CODE["times"]: (2, "times mul neg"),
    CODE["trap_mul"]: (1, "trap_mul neg"),
    CODE["trap_div"]: (2, "trap_div trap_mul neg"),
    CODE["trap_times"]: (2, "trap_times neg"),
    CODE["logbase"]: (4, "log log2 log10 div mul neg"),
    CODE["pow"]: (1, "pow whole_power exp"),
}
_Codes = Counter[int]  # how many nodes of each code


class Capacity(NamedTuple):
    """Holds upper bounds for one formula."""

    inlined: int  # the nodes that inlining its macros needs room for
    nodes: int  # more than its nodes at any later stage
    words: int  # of bytecode, that assembling it may reserve
    codes: NDArray[np.bool_]  # by node code: whether its bytecode may use it


@functools.lru_cache(maxsize=64)
def of_derivatives(grammar: Grammar, width: int, strict: bool) -> Capacity:
    """Bound a differentiated tree of up to `width` nodes, as if every leaf were active."""
    rules = _Rules(adjoints.templates(OPS, strict), strict)
    finish = rules.template(adjoints.FINISH) | rules.template(adjoints.FINISH_MARKED)
    output = _Codes([OUTPUT] + [_ADD, _WHERE, OUTPUT] * strict)  # with its share of the guard
    leaf = rules.node(VARIABLE) + finish + _Codes([_ADD] * (1 + strict)) + output
    once = rules.template(adjoints.NOT_FINITE) + _Codes([LITERAL, LITERAL] + [_GUARD] * strict)
    once += output
    # A second use of a node, as only a macro makes, is one more term of its adjoint.
    reuse = rules.template(adjoints.JOIN) + rules.template(adjoints.JOIN_MAGNITUDE) | leaf

    # An operator with n operands adds n nodes to a tree, of which n - 1 are leaves.
    inlined_rate, rates = 0.0, np.zeros(2)
    seen = leaf + once + reuse + _Codes([PARAMETER])
    for code in grammar.codes:
        if code < MACRO:
            arity, body, reuses = ARITY[code], [code], 0
        else:
            macro = grammar.macros[code - MACRO].body
            [nodes], arity = macro.formulas(), len(macro.variables)
            body = [each for each, _, _ in nodes if each != VARIABLE]
            uses = [nodes[i] if nodes[i][0] == VARIABLE else i for _, on, _ in nodes for i in on]
            reuses = len(uses) - len(set(uses))
        made = sum(map(rules.node, body), _Codes())
        size = _size(made) + reuses * _size(reuse) + (arity - 1) * _size(leaf)
        inlined_rate = max(inlined_rate, (len(body) + arity - 1) / max(arity, 1))
        rates, seen = np.maximum(rates, size / max(arity, 1)), seen | made

    codes = np.zeros(len(ARITY), np.bool_)
    codes[[each for code in seen for each in _simplified(code)[1]]] = True
    inlined = MacroTable.of(grammar.macros).longest + math.ceil((width - 1) * inlined_rate)
    most_nodes, most_words = map(math.ceil, _size(once + leaf) + (width - 1) * rates)
    return Capacity(inlined, 1 + most_nodes, MAX_WORDS_PER_NODE + most_words, codes)


class _Rules(NamedTuple):
    """Counts the nodes that `passes.autodiff` emits."""

    templates: Nodes
    strict: bool

    def template(self, index: int) -> _Codes:
        """Count the nodes of a template, in every bank."""
        codes, _, _, starts = self.templates
        banks = range(index, len(starts) - 1, TRAPPING)
        bodies = (codes[starts[each] : starts[each + 1]].tolist() for each in banks)
        return _Codes(code for body in bodies for code in body if code != VARIABLE)

    def node(self, code: int) -> _Codes:
        """Count a node itself, and what both sweeps add for it and its edges."""
        made = _Codes([code] + [code, code] * self.strict)  # with its copy for each bank
        made += _Codes([_ADD] * WATCHED_OPERAND_MASKS[code].bit_count() * self.strict)
        for kind in MAGNITUDE, RESULT:
            made += self.template(template_index(code, 0, kind))
        for edge in range(ARITY[code]):
            for kind in LIVE, LIVE, ADJOINT, ADJOINT_MAGNITUDE:
                made += self.template(template_index(code, edge, kind))
            made += _Codes([_MUL, _ADD] * self.strict)
        return made


def _size(made: _Codes) -> Integers:
    """Bound the nodes that these become when they are simplified, and the words of those."""
    size = np.zeros(2, np.int64)
    for code, count in made.items():
        nodes, codes = _simplified(code)
        size += count * nodes, count * nodes * max(MAX_WORDS[each] for each in codes)
    return size


@functools.cache
def _simplified(code: int) -> tuple[int, set[int]]:
    """Return the most graph nodes that simplifying one node adds, and the codes they may have."""
    nodes, names = _REWRITES.get(code, (1, ""))
    codes = {CODE[name] for name in names.split()} or {code}
    if code == CODE["pow"]:
        powers = SimplifyScratch.allocate(0).powers
        return powers.margin, codes.union(powers.bodies.codes.tolist())
    return nodes, codes
