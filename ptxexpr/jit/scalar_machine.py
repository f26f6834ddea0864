"""The machine that folds constants on the host, over LLVM's float64 scalars."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from ptxexpr.jit.vector_machine import LlvmMachine, Vector
from ptxexpr.ops.double_double import Body, ScalarMachine
from ptxexpr.ops.machine import FLOAT64


class LlvmScalarMachine(LlvmMachine, ScalarMachine[Vector]):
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

    def repeat(
        self,
        condition: Callable[[Sequence[Vector]], Vector],
        step: Body[Vector],
        state: Sequence[Vector],
    ) -> Sequence[Vector]:
        b = self._b
        before, (top, body, end) = b.block, map(b.append_basic_block, ("while", "do", "done"))
        b.branch(top)
        b.position_at_end(top)
        variables = [b.phi(self.vector) for _ in state]
        b.cbranch(condition(variables), body, end)
        b.position_at_end(body)
        for variable, first, following in zip(variables, state, step(variables), strict=True):
            variable.add_incoming(first, before)
            variable.add_incoming(following, b.block)
        b.branch(top)
        b.position_at_end(end)
        return variables

    def subroutine(
        self, name: str, body: Body[Vector], operands: Sequence[Vector], large: bool
    ) -> Sequence[Vector]:
        module = self._b.module
        if (function := module.globals.get(name)) is None:
            pair = ir.LiteralStructType([self.vector] * 2)
            function = ir.Function(module, ir.FunctionType(pair, [x.type for x in operands]), name)
            function.linkage = "internal"
            function.attributes.add("nounwind")
            if large:
                _leave_unoptimised(function)
            b, caller = self._b, self._b.block
            b.position_at_end(function.append_basic_block())
            result = pair(ir.Undefined)
            for index, part in enumerate(body(function.args)):
                result = b.insert_value(result, part, index)
            b.ret(result)
            b.position_at_end(caller)
        returned = self._b.call(function, operands)
        return [self._b.extract_value(returned, index) for index in range(2)]


def _leave_unoptimised(function: Any) -> None:
    function.attributes.add("noinline")  # without which LLVM refuses the other
    function.attributes.add("optnone")
