"""Writes macros out, which leaves only the operators of the table."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.ir import MACRO, VARIABLE, Integers, Macro, Nodes, Program, arities, join, put
from ptxexpr.jit.loops import Loop, helper


class Macros(NamedTuple):
    """As arrays."""

    arity: NDArray[np.uint8]  # by code
    growth: Integers  # by code: at most so many nodes take the place of one
    bodies: Nodes

    @staticmethod
    @functools.lru_cache(maxsize=64)
    def of(macros: tuple[Macro, ...]) -> Macros:
        bodies = join([Nodes.room_for(0, 0), *(macro.body.nodes for macro in macros)])
        growth = np.concatenate([np.ones(MACRO, np.int64), np.diff(bodies.starts)])
        return Macros(arities(macros), growth, bodies)


class Expansion(NamedTuple):
    macros: Macros
    out: Nodes
    moved: Integers  # where each node of the formula has gone
    inner: Integers  # and each node of a macro's body

    @staticmethod
    def room_for(macros: tuple[Macro, ...], longest: int, size: int, formulas: int) -> Expansion:
        """`longest` is as written, and `size` as `bounds` gives it."""
        arrays, out = Macros.of(macros), Nodes.room_for(size, formulas)
        return Expansion(
            arrays, out, *(np.empty(n, np.int64) for n in (longest, arrays.growth.max()))
        )


def expand(program: Program) -> Program:
    if not program.macros:
        return program
    size = int(bounds(program)[-1])
    work = Expansion.room_for(program.macros, program.longest(), size, len(program))
    _expand.over(program.size)(program.nodes, work)
    return replace(program, nodes=work.out.trimmed(), macros=())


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
def _expand(nodes: Nodes, work: Expansion) -> None:
    starts = work.out.starts
    for formula in range(len(starts) - 1):
        starts[formula + 1] = starts[formula] + expand_into(nodes, formula, work, starts[formula])


@helper
def expand_into(nodes: Nodes, formula: int, work: Expansion, base: int) -> int:
    """Writes one formula from that place on, and gives its length."""
    (arity, _, bodies), out, moved, inner = work
    start, size = nodes.starts[formula], 0
    for at in range(start, nodes.starts[formula + 1]):
        code = nodes.codes[at]
        if code < MACRO:
            put(out, base + size, code, 0, 0, 0, nodes.values[at])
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
