"""The kernel that adds up the segments' totals in a fixed order, and finishes a loss."""

from typing import NamedTuple

from ptxexpr.losses.builtin import Loss
from ptxexpr.losses.reductions import Reduction
from ptxexpr.losses.statistics import NUM_STATISTICS, VARIATION, WEIGHT_SUM
from ptxexpr.ops.machine import FLOAT64
from ptxexpr.ptx.builder import WARP, Builder
from ptxexpr.ptx.machine import PtxMachine
from ptxexpr.ptx.module import Module, Signature
from ptxexpr.ptx.types import F64, POINTER, U32, U64, Value, immediate
from ptxexpr.ptx.warp import across_warp

_SIGNATURE = Signature(
    {
        "segments": U64,
        "parts": POINTER,  # (rows, width, segments) in float64; it may be `out`
        "out": POINTER,  # (rows, pitch), of which the first `width` columns are written
        "width": U32,
        "pitch": U32,
        "statistics": POINTER,  # of `width` targets, if there is a loss
    }
)


class MergeKernel(NamedTuple):
    """Gives each total a block of one warp."""

    reduction: Reduction
    loss: Loss | None = None

    def generate(self, arch: str) -> Module:
        k = Builder("merge", _SIGNATURE, WARP)
        machine, segments = PtxMachine(k, FLOAT64), k.param("segments")
        index, lane = k.special("ctaid.x"), k.special("tid.x")
        total = k.variable(immediate(F64, 0))
        with k.loop(k.cvt(U64, lane), segments, WARP) as segment:
            offset = k.mad(k.cvt(U64, index), segments, segment)
            part = k.load(F64, k.index(k.param("parts"), offset, F64.size), read_only=False)
            k.assign(total, *machine.run(self.reduction.merge, (total,), (part,)))
        total = across_warp(k, self.reduction, total)

        with k.when(k.compare("eq", lane, 0)):
            row, column = k.div(index, k.param("width")), k.rem(index, k.param("width"))
            if self.loss:
                total = finish(k, self.loss, total, column)
            offset = k.mad(k.cvt(U64, row), k.cvt(U64, k.param("pitch")), k.cvt(U64, column))
            k.store(k.index(k.param("out"), offset, F64.size), total)
        return k.finish(arch)


def finish(k: Builder, loss: Loss, total: Value, target: Value) -> Value:
    """Turn a total into a score, given its target's row in the parameter `statistics`."""
    row = k.element(k.param("statistics"), target, NUM_STATISTICS * F64.size)
    operands = ((k.load(F64, row, column * F64.size),) for column in (WEIGHT_SUM, VARIATION))
    [score] = PtxMachine(k, FLOAT64).run(loss.score, (total,), *operands)
    return score
