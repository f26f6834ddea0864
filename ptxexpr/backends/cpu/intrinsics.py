"""The subroutines of the CPU kernels that are written as LLVM vectors: operators and products.

A `Source` is an address and a step. `like` is an array, which only gives the dtype.
"""

import functools
from collections.abc import Sequence
from itertools import chain
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir

from ptxexpr.backends.cpu.vectors import Source, load, load_wide, merge_into, store
from ptxexpr.ir.program import FIRST_LATE, MAX_ARITY
from ptxexpr.jit.builder import Type
from ptxexpr.jit.compiler import bind_late, call_late
from ptxexpr.jit.loops import subroutine
from ptxexpr.jit.vector_machine import LlvmMachine, stack_slot
from ptxexpr.losses.reductions import L2
from ptxexpr.ops.machine import FLOAT64, FORMATS, Real, copysign, fma, where
from ptxexpr.ops.registry import ALL_OPS

Pair: TypeAlias = tuple[Any, Any]  # of addresses


@subroutine(returns=False)
def operate(
    b: Any, code: Any, vectors: Any, target: Any, sources: tuple[Source, ...], like: Any
) -> None:
    """Run the operator `code` over so many vectors of rows, and store them at `target`."""
    with b.if_then(b.icmp_signed(">=", code, code.type(FIRST_LATE)), likely=False):
        slot = b.add(code, code.type(_first_slot(like)))
        call_late(b, slot, ir.VoidType(), vectors, target, *chain(*sources))
    with LlvmMachine(b, FORMATS[like]).switch(code) as case:
        for number in range(FIRST_LATE):
            with case(number):
                _apply(b, number, vectors, target, sources, like)


def _apply(
    b: Any, code: int, vectors: Any, target: Any, sources: tuple[Source, ...], like: Any
) -> None:
    machine, op = LlvmMachine(b, FORMATS[like]), ALL_OPS[code]
    with machine.loop(vectors) as i:
        operands = [load(b, machine.vector, source, i) for source in sources[: op.arity]]
        store(b, machine.run(op.lower, *operands), target, i)


_apply_late = subroutine(returns=False)(_apply)


@functools.cache
def prepare_late(code: int, dtype: np.dtype[Any]) -> None:
    """Compile a late operator, which `operate` can run only after this."""
    word, sources = Type.INT64, ((Type.INT64, Type.INT64),) * MAX_ARITY
    bind_late([_first_slot(dtype) + code], _apply_late, code, word, word, sources, dtype)


def _first_slot(dtype: np.dtype[Any]) -> int:
    """Return where a dtype's operators start in the linker's table, after those that fold."""
    return len(ALL_OPS) * (dtype.itemsize // 4)


@subroutine(returns=False)
def spread(b: Any, value: Any, target: Any, like: Any) -> None:
    """Round a float64 to the dtype, and store a vector of it at `target`."""
    machine = LlvmMachine(b, FORMATS[like])
    store(b, machine.spread(b.fptrunc(value, machine.real)), target, target.type(0))


@subroutine(returns=True)
def all_true(b: Any, vectors: Any, flags: Source, like: Any) -> Any:
    """Return 1 if so many vectors of truth values are all 1, and else 0."""
    machine = LlvmMachine(b, FORMATS[like])
    product, mask = stack_slot(b, machine.constant(1)), ir.IntType(machine.lanes)
    with machine.loop(vectors) as i:
        b.store(b.fmul(b.load(product), load(b, machine.vector, flags, i)), product)
    zeros = b.bitcast((Real(machine, b.load(product)) == 0).handle, mask)
    return b.uitofp(b.icmp_unsigned("==", zeros, mask(0)), ir.DoubleType())


@subroutine(returns=False)
def weigh(b: Any, rows: Any, target: Any, column: Source, weights: Source, like: Any) -> None:
    """Store a column times float64 weights at `target`, in float64."""
    machine = LlvmMachine(b, FLOAT64)
    with machine.loop(b.udiv(rows, rows.type(machine.lanes))) as i:
        values = load_wide(machine, b, FORMATS[like], column, i)
        store(b, (values * load_wide(machine, b, FLOAT64, weights, i)).handle, target, i)


@subroutine(returns=False)
def add_dots(b: Any, rows: Any, sums: Pair, wide: Pair, column: Any, like: Any) -> None:
    """Add to two float64 `sums` the dot products of two float64 columns with another `column`."""
    _add_dots(b, rows, sums, wide, column, like, skips=False)


@subroutine(returns=False)
def add_marked_dot(b: Any, rows: Any, total: Any, wide: Any, column: Any, like: Any) -> None:
    """Add one dot product, to which a row adds nothing if `column` is -0 there."""
    _add_dots(b, rows, [total], [wide], column, like, skips=True)


@subroutine(returns=False)
def add_up(b: Any, rows: Any, total: Any, wide: Any) -> None:
    """Add a float64 column to the float64 at `total`."""
    machine = LlvmMachine(b, FLOAT64)
    sums = stack_slot(b, machine.constant(0))
    with machine.loop(b.udiv(rows, rows.type(machine.lanes))) as i:
        b.store(b.fadd(b.load(sums), load(b, machine.vector, (wide, rows.type(1)), i)), sums)
    merge_into(b, L2, b.load(sums), b.inttoptr(total, machine.real.as_pointer()))


def _add_dots(
    b: Any,
    rows: Any,
    sums: Sequence[Any],
    wide: Sequence[Any],
    column: Any,
    like: Any,
    *,
    skips: bool,
) -> None:
    machine, step = LlvmMachine(b, FLOAT64), rows.type(1)
    totals = [stack_slot(b, machine.constant(0)) for _ in wide]
    with machine.loop(b.udiv(rows, rows.type(machine.lanes))) as i:
        second = load_wide(machine, b, FORMATS[like], (column, step), i)
        for total, each in zip(totals, wide, strict=True):
            first = load_wide(machine, b, FLOAT64, (each, step), i)
            if skips:
                first = where((second == 0) & (copysign(1, second) < 0), 0, first)
            b.store(fma(first, second, Real(machine, b.load(total))).handle, total)
    for total, address in zip(totals, sums, strict=True):
        merge_into(b, L2, b.load(total), b.inttoptr(address, machine.real.as_pointer()))
