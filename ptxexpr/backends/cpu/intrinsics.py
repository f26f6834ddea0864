"""The subroutines of the CPU kernels that are written as LLVM vectors: operators and products.

A `Source` is an address and a step. `like` is an array, which only gives the dtype.
"""

from typing import Any

from ptxexpr.backends.cpu.vectors import Source, load, load_wide, merged, store
from ptxexpr.jit.loops import subroutine
from ptxexpr.jit.vector_machine import LlvmMachine, stack_slot
from ptxexpr.losses.reductions import L2
from ptxexpr.ops.machine import FLOAT64, FORMATS, Real, copysign, fma, where
from ptxexpr.ops.registry import ALL_OPS


@subroutine(returns=False)
def operate(
    b: Any, code: Any, vectors: Any, target: Any, sources: tuple[Source, ...], like: Any
) -> None:
    """Run the operator `code` over so many vectors of rows, and store them at `target`."""
    machine = LlvmMachine(b, FORMATS[like])
    with machine.switch(code) as case:
        for number, op in enumerate(ALL_OPS):
            with case(number), machine.loop(vectors) as i:
                operands = [load(b, machine.vector, source, i) for source in sources[: op.arity]]
                store(b, machine.run(op.lower, *operands), target, i)


@subroutine(returns=False)
def weigh(b: Any, rows: Any, target: Any, column: Source, weights: Source, like: Any) -> None:
    """Store a column times float64 weights at `target`, in float64."""
    machine = LlvmMachine(b, FLOAT64)
    with machine.loop(b.udiv(rows, rows.type(machine.lanes))) as i:
        values = load_wide(machine, b, FORMATS[like], column, i)
        store(b, (values * load_wide(machine, b, FLOAT64, weights, i)).handle, target, i)


@subroutine(returns=True)
def dot(b: Any, rows: Any, wide: Any, column: Any, like: Any) -> Any:
    """Return the float64 dot product of the float64 column at `wide` and the one at `column`."""
    return _dot(b, rows, wide, column, like, skips=False)


@subroutine(returns=True)
def marked_dot(b: Any, rows: Any, wide: Any, column: Any, like: Any) -> Any:
    """Return `dot`, to which a row adds nothing if `column` is -0 there, whatever `wide` is."""
    return _dot(b, rows, wide, column, like, skips=True)


def _dot(b: Any, rows: Any, wide: Any, column: Any, like: Any, *, skips: bool) -> Any:
    machine, step = LlvmMachine(b, FLOAT64), rows.type(1)
    sums = stack_slot(b, machine.constant(0))
    with machine.loop(b.udiv(rows, rows.type(machine.lanes))) as i:
        first = load_wide(machine, b, FLOAT64, (wide, step), i)
        second = load_wide(machine, b, FORMATS[like], (column, step), i)
        if skips:
            first = where((second == 0) & (copysign(1, second) < 0), 0, first)
        b.store(fma(first, second, Real(machine, b.load(sums))).handle, sums)
    return b.bitcast(merged(b, L2, b.load(sums)), machine.real)
