"""The subroutines of the CPU kernels that are written as LLVM vectors: operators and products.

A `Source` is an address and a step. `like` is an array, which only gives the dtype.
"""

import functools
from collections.abc import Sequence
from itertools import chain, product
from typing import Any

import numpy as np
from llvmlite import ir

from ptxexpr.backends.cpu.vectors import Source, load, load_wide, merge_into, store
from ptxexpr.ir.program import CODE, FIRST_LATE, MAX_ARITY
from ptxexpr.jit.builder import Type
from ptxexpr.jit.compiler import bind_late, call_late
from ptxexpr.jit.loops import subroutine
from ptxexpr.jit.vector_machine import LlvmMachine, stack_slot
from ptxexpr.losses.reductions import L2
from ptxexpr.ops.machine import FLOAT64, FORMATS, Real, copysign, fma, where
from ptxexpr.ops.registry import ALL_OPS

# Arithmetic takes less time than storing its result, so two such instructions run as one loop.
# A follower is an operator, and the position in which it takes the leader's result.
LEADERS = tuple(CODE[name] for name in ("add", "sub", "mul", "div", "times"))
FOLLOWERS = (*((code, 0) for code in (*LEADERS, CODE["neg"])), (CODE["sub"], 1), (CODE["div"], 1))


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
    op = ALL_OPS[code]
    _map(b, op.lower, vectors, target, sources[: op.arity], like)


def _map(
    b: Any, function: Any, vectors: Any, target: Any, sources: Sequence[Source], like: Any
) -> None:
    machine = LlvmMachine(b, FORMATS[like])
    with machine.loop(vectors) as i:
        operands = [load(b, machine.vector, source, i) for source in sources]
        store(b, machine.run(function, *operands), target, i)


@subroutine(returns=False)
def operate_twice(
    b: Any, pair: Any, vectors: Any, target: Any, sources: tuple[Source, ...], like: Any
) -> None:
    """Do as `operate` for a leader of the first two sources, and a follower of that and the third.

    `pair` counts through the product of `LEADERS` and `FOLLOWERS`.
    """
    with LlvmMachine(b, FORMATS[like]).switch(pair) as case:
        for number, (leader, follower) in enumerate(product(LEADERS, FOLLOWERS)):
            with case(number):
                both = functools.partial(_compose, leader, *follower)
                _map(b, both, vectors, target, sources, like)


def _compose(leader: int, follower: int, position: int, a: Real, b: Real, c: Real) -> Any:
    operands = [c] * ALL_OPS[follower].arity
    operands[position] = ALL_OPS[leader].lower(a, b)
    return ALL_OPS[follower].lower(*operands)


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
def add_marked_dot(b: Any, rows: Any, total: Any, wide: Any, column: Any, like: Any) -> None:
    """Add to a float64 the dot product of a float64 column with another, but where that is -0."""
    machine, step = LlvmMachine(b, FLOAT64), rows.type(1)
    sums = stack_slot(b, machine.constant(0))
    with machine.loop(b.udiv(rows, rows.type(machine.lanes))) as i:
        first = load_wide(machine, b, FLOAT64, (wide, step), i)
        second = load_wide(machine, b, FORMATS[like], (column, step), i)
        first = where((second == 0) & (copysign(1, second) < 0), 0, first)
        b.store(fma(first, second, Real(machine, b.load(sums))).handle, sums)
    merge_into(b, L2, b.load(sums), b.inttoptr(total, machine.real.as_pointer()))


@subroutine(returns=False)
def add_up(b: Any, rows: Any, total: Any, wide: Any) -> None:
    """Add a float64 column to the float64 at `total`."""
    machine = LlvmMachine(b, FLOAT64)
    sums = stack_slot(b, machine.constant(0))
    with machine.loop(b.udiv(rows, rows.type(machine.lanes))) as i:
        b.store(b.fadd(b.load(sums), load(b, machine.vector, (wide, rows.type(1)), i)), sums)
    merge_into(b, L2, b.load(sums), b.inttoptr(total, machine.real.as_pointer()))
