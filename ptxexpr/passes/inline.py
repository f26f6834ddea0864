"""Writes macros out, which leaves only the operators of the table."""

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


class Macros(NamedTuple):
    """As arrays."""

    arity: NDArray[np.uint8]  # by code
    growth: Integers  # by code: at most so many nodes take the place of one
    bodies: Nodes
    longest: int  # of the growths

    @staticmethod
    @functools.lru_cache(maxsize=64)
    def of(macros: tuple[Macro, ...]) -> Macros:
        bodies = join([Nodes.allocate(0, 0), *(macro.body.nodes for macro in macros)])
        growth = np.concatenate([np.ones(MACRO, np.int64), np.diff(bodies.starts)])
        return Macros(arities(macros), read_only(growth), bodies.frozen(), int(growth.max()))


class Expansion(NamedTuple):
    macros: Macros
    moved: Indices  # where each node of the formula has gone
    inner: Indices  # and each node of a macro's body

    @staticmethod
    def allocate(macros: tuple[Macro, ...], longest: int) -> Expansion:
        arrays = Macros.of(macros)
        return Expansion(arrays, *(np.empty(n, np.int32) for n in (longest, arrays.longest)))


def expand(program: Program) -> Program:
    if not program.macros:
        return program
    work = Expansion.allocate(program.macros, program.longest())
    out = Nodes.allocate(int(bounds(program)[-1]), len(program))
    _expand.over(program.size)(program.nodes, work, out)
    return Program(out.trimmed(), program.variables, program.parameters)


def bounds(program: Program) -> Integers:
    """Starts that leave each formula room to be written out."""
    if not program.macros:
        return program.nodes.starts
    starts = np.zeros(len(program) + 1, np.int64)
    _bound.over(program.size)(program.nodes, Macros.of(program.macros).growth, starts)
    return starts


@Loop
def _bound(nodes: Nodes, growth: Integers, starts: Integers) -> None:
    size = 0
    for formula in range(len(starts) - 1):
        for at in range(nodes.starts[formula], nodes.starts[formula + 1]):
            size += growth[nodes.codes[at]]
        starts[formula + 1] = size


@Loop
def _expand(nodes: Nodes, work: Expansion, out: Nodes) -> None:
    for formula in range(len(out.starts) - 1):
        start, stop, base = nodes.starts[formula], nodes.starts[formula + 1], out.starts[formula]
        out.starts[formula + 1] = base + expand_into(nodes, start, stop, work, out, base)


@helper
def expand_into(nodes: Nodes, start: int, stop: int, work: Expansion, out: Nodes, base: int) -> int:
    """Writes one formula from `base` on. Gives its length, or NO_ROOM."""
    (arity, growth, bodies, _), moved, inner = work
    size = 0
    for at in range(start, stop):
        code = nodes.codes[at]
        if base + size + growth[code] > len(out.codes):
            return OUT_OF_SPACE
        if code < MACRO:
            put(out, base + size, code, nodes.operands[at, 0], 0, 0, nodes.values[at])
            for i in range(arity[code]):
                out.operands[base + size, i] = moved[nodes.operands[at, i]]
            size += 1
        else:
            first = bodies.starts[code - MACRO]
            for step in range(first, bodies.starts[code - MACRO + 1]):
                if bodies.codes[step] == VARIABLE:
                    inner[step - first] = moved[nodes.operands[at, int(bodies.values[step])]]
                    continue
                put(out, base + size, bodies.codes[step], 0, 0, 0, bodies.values[step])
                for i in range(arity[bodies.codes[step]]):
                    out.operands[base + size, i] = inner[bodies.operands[step, i]]
                inner[step - first] = size
                size += 1
        moved[at - start] = size - 1  # a body ends with an operator
    return size
