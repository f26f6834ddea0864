"""The size of a formula's kernel, known before generating it."""

import functools

import numpy as np
from numpy.typing import NDArray

from ptxexpr.ir import ARITY, VARIABLE, Program
from ptxexpr.ops.machine import FLOAT64
from ptxexpr.ops.table import OPS
from ptxexpr.ptx.builder import Builder
from ptxexpr.ptx.machine import PtxMachine
from ptxexpr.ptx.module import Signature

# ptxas expands these into a short routine with a branch, or into a call.
_EXPANDED = ("div.", "sqrt.", "call")
_EXPANSION = 20
_LOAD = 4


def instruction_count(program: Program) -> int:
    """About how many instructions one row takes, which is what compile time grows with."""
    return int(_counts()[program.codes].sum())


@functools.cache
def _counts() -> NDArray[np.int64]:
    counts = np.zeros(len(ARITY), np.int64)
    counts[VARIABLE] = _LOAD
    for code, op in enumerate(OPS):
        k = Builder("probe", Signature({}))
        machine = PtxMachine(k, FLOAT64)
        machine.run(op.lower, *[machine.constant(1)] * op.arity)
        counts[code] = sum(_EXPANSION if line.startswith(_EXPANDED) else 1 for line in k.listing())
    return counts
