"""Operations in which all of a warp's threads take part."""

from collections.abc import Sequence

from ptxexpr.losses.reductions import Reduction
from ptxexpr.ops.machine import FLOAT64
from ptxexpr.ptx.builder import WARP, Builder
from ptxexpr.ptx.machine import PtxMachine
from ptxexpr.ptx.types import Value

_DISTANCES = 16, 8, 4, 2, 1  # of a butterfly


def lane_id(k: Builder) -> Value:
    """Return the thread's index in its warp."""
    return k.logic("and", k.special("tid.x"), WARP - 1)


def across_warp(k: Builder, reduction: Reduction, total: Value) -> Value:
    """Merge the threads' float64 totals by a butterfly, which leaves the result in every thread."""
    machine = PtxMachine(k, FLOAT64)
    for distance in _DISTANCES:
        [total] = machine.run(reduction.merge, (total,), (k.shfl_xor(total, distance),))
    return total


def sum_each(k: Builder, lane: Value, totals: Sequence[Value]) -> Value:
    """Sum 1, 2 or 4 float64 totals over the warp, with the bits of `across_warp`.

    Each half or quarter of the threads gets one sum, in order. As a thread hands over the totals
    that it does not keep, they all share their shuffles.
    """
    for distance in _DISTANCES:
        kept = given = totals
        if half := len(totals) // 2:
            is_upper = k.compare("ne", k.logic("and", lane, distance), 0)
            pairs = list(zip(totals[:half], totals[half:], strict=True))
            kept = [k.select(is_upper, upper, lower) for lower, upper in pairs]
            given = [k.select(is_upper, lower, upper) for lower, upper in pairs]
        totals = [k.add(a, k.shfl_xor(b, distance)) for a, b in zip(kept, given, strict=True)]
    [total] = totals
    return total
