"""What becomes of a block of predictions, as native functions that the kernels call by address.

Each is compiled when it is first wanted, in some hundredths of a second, so a new loss does not
recompile a kernel. Their arguments are those of `Block`.
"""

import functools
from typing import Any, NamedTuple

from llvmlite import ir

from ptxexpr.backends.cpu.vectors import element, load_wide, merge_into
from ptxexpr.jit.compiler import compile_emitted
from ptxexpr.jit.vector_machine import LlvmMachine, stack_slot
from ptxexpr.losses.reductions import UNSCALED, Reduction, rescale
from ptxexpr.ops.machine import FLOAT64, Format, Real

_WORD = ir.IntType(64)


class Block(NamedTuple):
    rows: Any
    out: Any  # an address, as are the other arrays
    predictions: Any
    prediction_step: Any
    targets: Any
    weights: Any
    weight_step: Any
    line: Any  # the numbers that `rescale` takes
    setting: Any  # the only float

    @staticmethod
    def types() -> list[Any]:
        return [*[_WORD] * (len(Block._fields) - 1), ir.DoubleType()]

    def numbers(self, machine: LlvmMachine, b: Any) -> list[Real]:
        """Return the setting, and then the line's."""
        line = [b.load(_double(b, self.line, index)) for index in range(len(UNSCALED))]
        return [Real(machine, machine.spread(number)) for number in (self.setting, *line)]

    def pair(self, machine: LlvmMachine, b: Any, fmt: Format, index: Any) -> tuple[Real, Real]:
        """Load a vector of predictions, and their targets."""
        p = load_wide(machine, b, fmt, (self.predictions, self.prediction_step), index)
        return p, load_wide(machine, b, FLOAT64, (self.targets, _WORD(1)), index)


@functools.cache
def totals(reduction: Reduction, fmt: Format, scaled: bool) -> int:
    """Return the address of a function that adds a block to the totals at `out`."""

    def emit(b: Any, *arguments: Any) -> None:
        block, machine = Block(*arguments), LlvmMachine(b, FLOAT64)
        setting, *line = block.numbers(machine, b)
        sums = [stack_slot(b, machine.constant(0)) for _ in range(reduction.count)]
        with machine.loop(b.udiv(block.rows, _WORD(machine.lanes))) as i:
            both = block.pair(machine, b, fmt, i)
            terms = reduction.terms(*(rescale(*both, *line) if scaled else both), setting)
            weight = load_wide(machine, b, FLOAT64, (block.weights, block.weight_step), i)
            for total, term in zip(sums, terms, strict=True):
                b.store(reduction.merge(Real(machine, b.load(total)), term, weight).handle, total)
        for index, total in enumerate(sums):
            merge_into(b, reduction, b.load(total), _double(b, block.out, index))

    return compile_emitted(emit, Block.types())


def _double(b: Any, address: Any, index: int) -> Any:
    return element(b, address, ir.DoubleType(), _WORD(index))
