"""Writes macros out, which leaves only the operators of the table."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ptxexpr.ir import MACRO, VARIABLE, Integers, Nodes, Program, arities, join, put
from ptxexpr.jit.loops import Loop


def expand(program: Program) -> Program:
    if not program.macros:
        return program
    bodies = join([macro.body.nodes for macro in program.macros])
    growth = np.concatenate([np.ones(MACRO, np.int64), np.diff(bodies.starts)])
    out = Nodes.room_for(int(growth[program.nodes.codes].sum()), len(program))
    moved, inner = np.empty(program.longest(), np.int64), np.empty(growth.max(), np.int64)
    _expand.over(program.size)(program.nodes, arities(program.macros), bodies, out, moved, inner)
    return replace(program, nodes=out.trimmed(), macros=())


@Loop
def _expand(
    nodes: Nodes,
    arity: NDArray[np.uint8],
    bodies: Nodes,
    out: Nodes,
    moved: Integers,  # where each node of the formula has gone
    inner: Integers,  # and each node of a macro's body
) -> None:
    for formula in range(len(nodes.starts) - 1):
        start, base, size = nodes.starts[formula], out.starts[formula], 0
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
        out.starts[formula + 1] = base + size
