"""Inlines macros, which leaves only built-in operators."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.ir.program import (
    MACRO,
    OUT_OF_SPACE,
    VARIABLE,
    Indices,
    Integers,
    Macro,
    Nodes,
    Program,
    arities,
    join,
    put,
)
from ptxexpr.jit.loops import Loop, helper, read_only


class MacroTable(NamedTuple):
    """Holds a program's macros as flat arrays."""

    arity: NDArray[np.uint8]  # by code
    growth: Integers  # by code: an upper bound on the nodes that replace one node
    bodies: Nodes
    longest: int  # the largest element of `growth`

    @staticmethod
    @functools.lru_cache(maxsize=64)
    def of(macros: tuple[Macro, ...]) -> MacroTable:
        bodies = join([Nodes.allocate(0, 0), *(macro.body.nodes for macro in macros)])
        growth = np.concatenate([np.ones(MACRO, np.int64), np.diff(bodies.starts)])
        return MacroTable(arities(macros), read_only(growth), bodies.frozen(), int(growth.max()))


class InlineScratch(NamedTuple):
    macros: MacroTable
    remap: Indices  # formula node -> output node
    body_remap: Indices  # node of a macro's body -> output node

    @staticmethod
    def allocate(macros: tuple[Macro, ...], max_nodes: int) -> InlineScratch:
        table = MacroTable.of(macros)
        return InlineScratch(table, *(np.empty(n, np.int32) for n in (max_nodes, table.longest)))


def expand(program: Program) -> Program:
    """Return the program with every macro replaced by its body."""
    if not program.macros:
        return program
    work = InlineScratch.allocate(program.macros, program.longest())
    out = Nodes.allocate(int(inlined_starts(program)[-1]), len(program))
    _expand(program.nodes, work, out)
    return Program(out.trimmed(), program.variables, program.parameters)


def inlined_starts(program: Program) -> Integers:
    """Return (formulas + 1,) offsets that leave each formula enough nodes to be inlined."""
    if not program.macros:
        return program.nodes.starts
    starts = np.zeros(len(program) + 1, np.int64)
    _bound(program.nodes, MacroTable.of(program.macros).growth, starts)
    return starts


@Loop
def _bound(nodes: Nodes, growth: Integers, starts: Integers) -> None:
    size = 0
    for formula in range(len(starts) - 1):
        for index in range(nodes.starts[formula], nodes.starts[formula + 1]):
            size += growth[nodes.codes[index]]
        starts[formula + 1] = size


@Loop
def _expand(nodes: Nodes, work: InlineScratch, out: Nodes) -> None:
    for formula in range(len(out.starts) - 1):
        start, stop, base = nodes.starts[formula], nodes.starts[formula + 1], out.starts[formula]
        out.starts[formula + 1] = base + inline_into(nodes, start, stop, work, out, base)


@helper
def inline_into(
    nodes: Nodes, start: int, stop: int, work: InlineScratch, out: Nodes, base: int
) -> int:
    """Write one inlined formula to `out[base:]`; return its length, or OUT_OF_SPACE."""
    (arity, growth, bodies, _), remap, body_remap = work
    size = 0
    for index in range(start, stop):
        code = nodes.codes[index]
        if base + size + growth[code] > len(out.codes):
            return OUT_OF_SPACE
        if code < MACRO:
            put(out, base + size, code, nodes.operands[index, 0], 0, 0, nodes.values[index])
            for i in range(arity[code]):
                out.operands[base + size, i] = remap[nodes.operands[index, i]]
            size += 1
        else:
            first = bodies.starts[code - MACRO]
            for body_node in range(first, bodies.starts[code - MACRO + 1]):
                if bodies.codes[body_node] == VARIABLE:
                    body_remap[body_node - first] = remap[
                        nodes.operands[index, int(bodies.values[body_node])]
                    ]
                    continue
                put(out, base + size, bodies.codes[body_node], 0, 0, 0, bodies.values[body_node])
                for i in range(arity[bodies.codes[body_node]]):
                    out.operands[base + size, i] = body_remap[bodies.operands[body_node, i]]
                body_remap[body_node - first] = size
                size += 1
        remap[index - start] = size - 1  # a body ends with an operator
    return size
