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


def warp_max(k: Builder, x: Value) -> Value:
    """Return the largest of the threads' integers, in every thread."""
    for distance in _DISTANCES:
        x = k.max(x, k.shfl_xor(x, distance))
    return x


def pick(k: Builder, lane: Value, values: Sequence[Value]) -> Value:
    """Of 1, 2 or 4 values, return the one that goes with the thread's result of `sum_each`."""
    for distance in _DISTANCES[: len(values).bit_length() - 1]:
        values = _halve(k, lane, distance, values)[0]
    [value] = values
    return value


def sum_each(k: Builder, lane: Value, totals: Sequence[Value]) -> Value:
    """Sum 1, 2 or 4 totals over the warp, with the bits of `across_warp`.

    Each half or quarter of the threads gets one sum, in order. As a thread hands over the totals
    that it does not keep, they all share their shuffles.
    """
    for distance in _DISTANCES:
        kept, given = _halve(k, lane, distance, totals) if len(totals) > 1 else (totals, totals)
        totals = [k.add(a, k.shfl_xor(b, distance)) for a, b in zip(kept, given, strict=True)]
    [total] = totals
    return total


def _halve(
    k: Builder, lane: Value, distance: int, values: Sequence[Value]
) -> tuple[Sequence[Value], Sequence[Value]]:
    """Return the half of the values that the thread keeps at this step, and the other half."""
    half, is_upper = len(values) // 2, k.compare("ne", k.logic("and", lane, distance), 0)
    pairs = list(zip(values[:half], values[half:], strict=True))
    kept = [k.select(is_upper, upper, lower) for lower, upper in pairs]
    return kept, [k.select(is_upper, lower, upper) for lower, upper in pairs]
