"""One kernel for several formulas, each as straight-line code."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from ptxexpr.ir.program import Node, Program
from ptxexpr.ptx.div_sqrt import BranchlessMachine
from ptxexpr.ptx.machine import Lanes, PtxMachine
from ptxexpr.ptx.module import Module
from ptxexpr.ptx.tile_loop import Frame, Variant
from ptxexpr.ptx.types import F64, U32, Value, immediate

# A multiprocessor's instruction cache holds only a formula or two, so its warps must share them.
_WARPS, _MOST_REGISTERS = 16, 128


class BatchKernel(NamedTuple):
    program: Program
    places: tuple[int, ...]  # of its variables in the table
    variant: Variant

    def generate(self, arch: str) -> Module:
        frame = Frame("batch", self.variant, 1, _WARPS)
        k = frame.k

        def begin(formula: Value) -> Callable[[], Lanes]:
            def predict() -> Lanes:
                result = tuple(k.register(frame.machine.real) for _ in range(frame.lanes))
                cases = [partial(self._case, frame, n, result) for n in self.program.formulas()]
                k.switch(formula, dict(enumerate(cases)))
                return result

            return predict

        frame.run(begin)
        return k.finish(arch, _MOST_REGISTERS)

    def _case(self, frame: Frame, nodes: Sequence[Node], result: Lanes) -> None:
        """A thread's rows together; and again one at a time, if any needs a rare path."""
        k, machine = frame.k, BranchlessMachine(frame.k, self.variant.format, self.variant.fast)

        def compute(machine: PtxMachine, lane: Value | None) -> Lanes:
            return machine.formula(
                self.program,
                nodes,
                lambda variable: frame.column(immediate(U32, self.places[variable]), lane),
                lambda parameter: frame.scalar(frame.parameters(), parameter * F64.size),
            )

        machine.assign(result, compute(machine, None))
        if machine.needs_slow_path is not None:
            lanes = immediate(U32, 0), immediate(U32, frame.lanes)
            with k.when(machine.needs_slow_path), k.loop(*lanes, 1, unroll=False) as lane:
                machine.assign(result, result[1:] + compute(frame.machine, lane))
