"""The machine that folds constants on the host, over LLVM's float64 scalars."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from ptxexpr.jit.vector_machine import LlvmMachine, Vector
from ptxexpr.ops.double_double import Body
from ptxexpr.ops.machine import FLOAT64


class LlvmScalarMachine(LlvmMachine):
    """Makes every subroutine a function of its own, as LLVM's time grows with the code.

    Only the small ones, which do the arithmetic, are optimised. That halves the time to compile.
    """

    def __init__(self, b: Any) -> None:
        super().__init__(b, FLOAT64, size=8)
        self.vector, self._words = self.real, ir.IntType(64)
        _leave_unoptimised(b.function)

    def constant(self, value: float) -> Vector:
        return self.real(float(value))

    def integer(self, value: int) -> Vector:
        return self._words(value)

    def _intrinsic(self, name: str, *operands: Vector) -> Vector:
        return self._call(f"llvm.{name}.f64", self.real, operands)

    def subroutine(
        self, name: str, body: Body[Vector], operands: Sequence[Vector], large: bool
    ) -> Sequence[Vector]:
        def emit(arguments: Sequence[Vector]) -> Sequence[Vector]:
            if large:
                _leave_unoptimised(self._b.function)
            return body(arguments)

        return self._call_shared(name, emit, operands)


def _leave_unoptimised(function: Any) -> None:
    function.attributes.add("noinline")  # without which LLVM refuses the other
    function.attributes.add("optnone")
