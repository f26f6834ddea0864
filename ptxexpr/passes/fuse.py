"""Fuse formulas into one with several outputs, so that value numbering shares their equal parts."""

import numpy as np

from ptxexpr.ir.program import MAX_ARITY, OUTPUT, Nodes, Program, arities


def fuse(program: Program) -> Program:
    """Return one formula, whose OUTPUT i is the value of formula i."""
    (codes, operands, values, starts), size, count = program.nodes, program.size, len(program)
    is_operand = np.arange(MAX_ARITY) < arities(program.macros)[codes, None]
    shifts = np.repeat(starts[:-1], program.sizes())[:, None] * is_operand
    out = Nodes.allocate(size + count, 1)
    out.codes[:size], out.operands[:size], out.values[:size] = codes, operands + shifts, values
    out.codes[size:], out.operands[size:], out.values[size:] = OUTPUT, 0, np.arange(count)
    out.operands[size:, 0], out.starts[1] = starts[1:] - 1, size + count
    return program.with_nodes(out)
