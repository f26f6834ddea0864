"""How long a formula's kernel would take to compile, known before generating it."""

import functools

import numpy as np

from ptxexpr.ir import ARITY, VARIABLE, Integers, Program
from ptxexpr.ops.machine import FLOAT64
from ptxexpr.ops.table import OPS
from ptxexpr.ptx.builder import Builder
from ptxexpr.ptx.machine import PtxMachine
from ptxexpr.ptx.module import Signature

# ptxas expands these into a short routine with a branch, or into a call.
_EXPANDED = ("div.", "sqrt.", "call")
_EXPANSION = 20
# Compile time grows faster than a kernel does, and most of all with loads and with values that
# do not fit in registers. These weights keep the worst formulas that we found near the usual ones.
_LOAD = 16
_SLOTS_TO_DOUBLE = 500


def compile_costs(program: Program, slots: int) -> Integers:
    """For each formula, in instructions for one row, given how many values are alive at once."""
    counts = np.add.reduceat(instructions()[program.nodes.codes], program.nodes.starts[:-1])
    return (counts * (1 + slots / _SLOTS_TO_DOUBLE)).astype(np.int64)


@functools.cache
def instructions() -> Integers:
    """What a node of each code counts as."""
    counts = np.zeros(len(ARITY), np.int64)
    counts[VARIABLE] = _LOAD
    for code, op in enumerate(OPS):
        k = Builder("probe", Signature({}))
        machine = PtxMachine(k, FLOAT64)
        machine.run(op.lower, *[machine.constant(1)] * op.arity)
        counts[code] = sum(_EXPANSION if line.startswith(_EXPANDED) else 1 for line in k.listing())
    return counts
