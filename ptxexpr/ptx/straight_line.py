"""The kernel that runs one formula over tiles as straight-line code."""

from typing import NamedTuple

from ptxexpr.ir.program import Program
from ptxexpr.ops.machine import Format
from ptxexpr.ptx.div_sqrt import BranchlessMachine
from ptxexpr.ptx.machine import Lanes, PtxMachine
from ptxexpr.ptx.module import Module
from ptxexpr.ptx.sinks import emitter_class
from ptxexpr.ptx.tile_loop import Evaluator, Outputs, TileLoop
from ptxexpr.ptx.types import F64, U32, Value, immediate
from ptxexpr.runtime.sinks import Reduce, Store

# Warps per block. A multiprocessor holds only 16 to 32 blocks, so blocks of one warp would leave
# half or more of its warp slots empty, and one formula needs them to hide the latency of its loads.
# Four can fill them on every GPU, and still spread a short table over many multiprocessors.
_WARPS = 4
_MAX_REGISTERS = 128  # with which 16 warps fit on a multiprocessor, however long the formula is


class StraightLineKernel(NamedTuple):
    """Holds all that the kernel's text depends on, and so is also its key in a cache."""

    program: Program  # one formula, with one output
    column_indices: tuple[int, ...]  # the index of each variable's column in the table
    format: Format
    fast: bool
    sink: Store | Reduce
    weak_float64: bool = False

    def generate(self, arch: str) -> Module:
        emitter = emitter_class(self.sink)
        if len(self.program) != 1:
            raise ValueError(f"a straight-line kernel has one formula, not {len(self.program)}")
        if emitter.reads_slots:
            raise ValueError(f"{self.sink} takes several outputs, which need the interpreter")
        parameters = emitter.parameters(self.sink)
        loop = TileLoop(
            "straight_line",
            self.format,
            self.fast,
            parameters,
            vectors=1,
            warps=_WARPS,
            weak_float64=self.weak_float64,
        )
        loop.run(_StraightLine(loop, self.program, self.column_indices), emitter(loop, self.sink))
        return loop.k.finish(arch, _MAX_REGISTERS)


class _StraightLine(Evaluator):
    def __init__(self, loop: TileLoop, program: Program, columns: tuple[int, ...]) -> None:
        self._loop, self._program, self._columns = loop, program, columns

    def begin(self, formula: Value) -> None:
        return

    def evaluate(self) -> Outputs:
        """Compute a thread's rows together; and again one at a time, if any needs a slow path."""
        k, loop = self._loop.k, self._loop
        machine = BranchlessMachine(k, loop.machine.format, loop.machine.fast)
        result = tuple(k.register(loop.real) for _ in range(loop.thread_rows))
        machine.assign(result, self._compute(machine, None))
        if machine.needs_slow_path is not None:
            rows = immediate(U32, 0), immediate(U32, loop.thread_rows)
            with k.when(machine.needs_slow_path), k.loop(*rows, 1, unroll=False) as row:
                # Registers cannot be indexed, so each row's result is shifted in from the end.
                machine.assign(result, result[1:] + self._compute(loop.machine, row))
        return Outputs(result)

    def _compute(self, machine: PtxMachine, row: Value | None) -> Lanes:
        """Emit the formula for one of the thread's rows, or for all of them."""
        k, loop = self._loop.k, self._loop

        def column(variable: int) -> Lanes:
            offset = k.mul(immediate(U32, self._columns[variable]), k.param("pitch"))
            return loop.load_column(offset, row)

        def parameter(index: int) -> Value:
            return loop.load_scalar(loop.parameters_address(), index * F64.size)

        [nodes] = self._program.formulas()
        return machine.formula(self._program, nodes, column, parameter)
