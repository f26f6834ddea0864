"""One kernel for several formulas, each as straight-line code."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from ptxexpr.ir import Node, Program
from ptxexpr.ptx.machine import Lanes, spread
from ptxexpr.ptx.module import Module
from ptxexpr.ptx.tiles import Frame, Variant
from ptxexpr.ptx.types import F64, U32, Value, immediate


class BatchKernel(NamedTuple):
    program: Program
    places: tuple[int, ...]  # of its variables in the table
    variant: Variant

    def generate(self, arch: str) -> Module:
        frame = Frame("batch", self.variant, vectors=1)
        k, machine = frame.k, frame.machine

        def compute(nodes: Sequence[Node], result: Lanes) -> None:
            value = machine.formula(
                self.program,
                nodes,
                lambda variable: frame.column(immediate(U32, self.places[variable])),
                lambda parameter: frame.scalar(frame.parameters, parameter * F64.size),
            )
            for variable, lane in zip(result, spread(value, frame.lanes), strict=True):
                k.assign(variable, lane)

        def begin(formula: Value) -> Callable[[], Lanes]:
            def predict() -> Lanes:
                result = tuple(k.register(machine.real) for _ in range(frame.lanes))
                k.switch(formula, [partial(compute, n, result) for n in self.program.formulas()])
                return result

            return predict

        frame.run(begin)
        return k.finish(arch)
