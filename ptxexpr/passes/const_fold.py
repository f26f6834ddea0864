"""Computes an operator on constants, in float64, by running its own lowering.

The host and the GPU get the same bits from the primitives and from `ops.const_math`. The
other functions are those of the host's C library, so the GPU leaves them to the host.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

from ptxexpr.jit.loops import Loop, subroutine
from ptxexpr.ops import const_math
from ptxexpr.ops.machine import FLOAT64, Machine, NativeMachine, Primitive
from ptxexpr.ops.registry import ALL_OPS

T = TypeVar("T")


class _WithoutPolynomials(Machine[Any]):
    """A native machine that does not say that it is one."""

    def __init__(self, native: Machine[Any]) -> None:
        self._native = native

    def constant(self, value: float) -> Any:
        return self._native.constant(value)

    def primitive(self, name: Primitive, *operands: Any) -> Any:
        return self._native.primitive(name, *operands)

    def library(self, name: str, *operands: Any) -> Any:
        return self._native.library(name, *operands)


def fold_on(machine: NativeMachine[T], code: int, operands: Sequence[T]) -> T:
    """Emit an operator. Operands beyond its arity are ignored."""
    op = ALL_OPS[code]
    if op.name in const_math.FUNCTIONS:
        return machine.run(const_math.FUNCTIONS[op.name], operands[0])
    result: T = _WithoutPolynomials(machine).run(op.lower, *operands[: op.arity])
    return result


@subroutine(returns=True)
def fold(b: Any, code: Any, *operands: Any) -> Any:
    """Compute the operator `code` on three float64 operands."""
    from ptxexpr.jit.vector_machine import LlvmMachine, stack_slot  # llvmlite is slow to import

    native = LlvmMachine(b, FLOAT64, size=8)
    vectors = [native.spread(operand) for operand in operands]
    result = stack_slot(b, native.constant(0))
    with native.switch(code) as case:
        for number in range(len(ALL_OPS)):
            with case(number):
                b.store(fold_on(native, number, vectors), result)
    return b.bitcast(b.load(result), native.real)


@Loop
def fold_constants(code: int, a: float, b: float, c: float) -> float:
    """Call `fold` from Python."""
    return float(fold(code, a, b, c))
