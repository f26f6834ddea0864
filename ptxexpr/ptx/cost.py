"""Counts instructions and library calls, to estimate costs before a kernel is generated."""

import functools

import numpy as np

from ptxexpr.ir.program import ARITY, CODE, SHORTHANDS, SPECIAL, VARIABLE, Integers, Program
from ptxexpr.losses.reductions import Reduction
from ptxexpr.ops.machine import FLOAT64, Format, Real
from ptxexpr.ops.registry import ALL_OPS, CORE_OPS
from ptxexpr.ptx.builder import Builder
from ptxexpr.ptx.machine import OptimisticMachine, PtxMachine
from ptxexpr.ptx.module import Import, Signature

# ptxas expands these into a short routine with a branch, or into a call.
_EXPANDED = ("div.", "sqrt.", "call")
_EXPANDED_COST = 20  # instructions
# Compile time grows faster than a kernel does, and most of all with loads and with values that
# do not fit in registers. These weights keep the worst formulas that we found near the usual ones.
_LOAD_COST = 16  # instructions
SPECIAL_COST = 3000  # instructions of a special function, which would take long to count
_SLOTS_TO_DOUBLE = 500  # the live values with which a formula's cost doubles


def compile_costs(program: Program, slots: int) -> Integers:
    """Estimate each formula's cost in instructions for one row, with `slots` live values."""
    counts = np.add.reduceat(instructions()[program.nodes.codes], program.nodes.starts[:-1])
    return (counts * (1 + slots / _SLOTS_TO_DOUBLE)).astype(np.int64)


@functools.cache
def instructions() -> Integers:
    """Return how many instructions a node counts as, indexed by its code."""
    return np.array([node_instructions(code) for code in range(len(ARITY))], np.int64)


@functools.cache
def node_instructions(code: int) -> int:
    """Return how many instructions a node of this code counts as."""
    if code == VARIABLE:
        return _LOAD_COST
    if code in SPECIAL:
        return SPECIAL_COST
    if not (code < len(CORE_OPS) or code == CODE["whole_power"] or code in SHORTHANDS):
        return 0
    op, k = ALL_OPS[code], Builder("probe", Signature({}))
    machine = PtxMachine(k, FLOAT64)
    machine.run(op.lower, *[machine.constant(1)] * op.arity)
    return _count(k)


@functools.lru_cache(maxsize=256)
def reduction_instructions(reduction: Reduction) -> int:
    """Count the float64 instructions that add one row to a reduction's totals."""
    k = Builder("probe", Signature({}))
    machine = OptimisticMachine(k, FLOAT64, False)
    one = Real(machine, machine.constant(1))
    for term in reduction.terms(one, one, one):
        reduction.merge(one, term, one)
    return 1 + _count(k)  # with the prediction's conversion


@functools.cache
def library_calls(code: int, fmt: Format, fast: bool = False) -> tuple[Import, ...]:
    """Return the library functions that a node of this code calls even off its slow paths."""
    if code >= len(ALL_OPS):
        return ()
    k = Builder("probe", Signature({}))
    machine = OptimisticMachine(k, fmt, fast)
    machine.operate(code, *[machine.constant(1)] * ALL_OPS[code].arity)
    return k.imports()


@functools.cache
def is_portable(code: int, fmt: Format) -> bool:
    """Tell whether a node of this code has the same bits everywhere, as it calls no library."""
    k = Builder("probe", Signature({}))
    if code < len(ALL_OPS):
        machine = PtxMachine(k, fmt)
        machine.operate(code, *[machine.constant(1)] * ALL_OPS[code].arity)
    return not k.imports()


def _count(k: Builder) -> int:
    return sum(_EXPANDED_COST if line.startswith(_EXPANDED) else 1 for line in k.listing())
