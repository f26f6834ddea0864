"""What an engine is given."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from ptxexpr.ir import Program
from ptxexpr.ops.machine import Format
from ptxexpr.passes.bytecode import Bytecode, assemble
from ptxexpr.ptx.cost import compile_cost
from ptxexpr.strided import Array, Shape


class Plan:
    """A simplified formula, with what is derived from it on first use."""

    def __init__(self, program: Program) -> None:
        self.program = program

    @cached_property
    def bytecode(self) -> Bytecode:
        return assemble(self.program)

    @cached_property
    def compile_cost(self) -> int:
        return compile_cost(self.program, self.bytecode.slots)


class Job(NamedTuple):
    """One formula over checked data, of at least one row."""

    plan: Plan
    format: Format
    shape: Shape
    columns: Sequence[Array]  # one for each variable; they broadcast to `shape`
    parameters: Sequence[float]
