"""Operations in which all of a warp's threads take part."""

from ptxexpr.losses.reductions import Reduction
from ptxexpr.ops.machine import FLOAT64
from ptxexpr.ptx.builder import WARP, Builder
from ptxexpr.ptx.machine import PtxMachine
from ptxexpr.ptx.types import Value


def lane_id(k: Builder) -> Value:
    """Return the thread's index in its warp."""
    return k.logic("and", k.special("tid.x"), WARP - 1)


def across_warp(k: Builder, reduction: Reduction, total: Value) -> Value:
    """Merge the threads' float64 totals by a butterfly, which leaves the result in every thread."""
    machine = PtxMachine(k, FLOAT64)
    for distance in 16, 8, 4, 2, 1:
        [total] = machine.run(reduction.merge, (total,), (k.shfl_xor(total, distance),))
    return total
