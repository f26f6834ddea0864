"""The kernel that computes `losses.statistics` from packed targets, with the host's bits."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ptxexpr.jit import faults
from ptxexpr.losses import statistics
from ptxexpr.losses.reductions import COUNTS, L1, LINF, PROBABILITIES
from ptxexpr.losses.statistics import MEAN, NUM_STATISTICS, SEGMENT_ROWS, SQUARES
from ptxexpr.ops.compositions import maximum, minimum
from ptxexpr.ops.machine import FLOAT64, Format, Real, isnan
from ptxexpr.ptx.builder import WARP, Builder
from ptxexpr.ptx.machine import PtxMachine
from ptxexpr.ptx.module import Module, Signature
from ptxexpr.ptx.sinks.targets import interleaved_index
from ptxexpr.ptx.take import report
from ptxexpr.ptx.types import F64, POINTER, U32, U64, Value, immediate
from ptxexpr.ptx.warp import across_warp, lane_id
from ptxexpr.runtime.batch import PADDING

# The totals of a pass: those of `statistics.terms`, and then the largest of -y and of y.
_MERGES = L1, L1, L1, LINF, LINF
TOTALS = len(_MERGES)
CHECK_RANGE, CHECK_DOMAIN = 1, {PROBABILITIES: 2, COUNTS: 4}
_SIGNATURE = Signature(
    {
        "packed": POINTER,  # (targets + 1, pitch) in float64, as `TakeKernel` writes it
        "targets": U64,
        "pitch": U64,
        "segments": U64,
        "parts": POINTER,  # (targets, segments, TOTALS) in float64, if there are several segments
        "out": POINTER,  # (targets, NUM_STATISTICS) in float64
        "bounds": POINTER,  # (targets, 2) in float64
        "checks": U32,
        "fault": POINTER,
        "last_pass": U32,
        "first": U32,  # of the passes that this launch makes
        "stop": U32,
        "merging": U32,  # 0 for a block for each target and segment; 1 to merge their `parts`
    }
)


class StatisticsKernel(NamedTuple):
    """Makes every pass in one launch if there is one segment, and else each in two.

    Each block is one warp. A target that has a NaN, or that fails a check, gets NaN throughout.
    """

    format: Format  # which sets the order of the packed rows

    def generate(self, arch: str) -> Module:
        k = Builder("statistics", _SIGNATURE, WARP)
        machine, block = PtxMachine(k, FLOAT64), k.cvt(U64, k.special("ctaid.x"))
        lane, segments = k.cvt(U64, lane_id(k)), k.param("segments")
        target, segment = k.rem(block, k.param("targets")), k.div(block, k.param("targets"))
        out = k.index(k.param("out"), target, NUM_STATISTICS * F64.size)
        parts = k.index(k.param("parts"), k.mul(target, segments), TOTALS * F64.size)
        merging, is_first = k.compare("ne", k.param("merging"), 0), k.compare("eq", lane, 0)
        finishes = k.logic("or", merging, k.compare("eq", segments, 1))
        centre, squares = k.variable(immediate(F64, 0)), k.variable(immediate(F64, 0))
        totals = [k.register(F64) for _ in _MERGES]

        def reals(*values: Value) -> list[Real]:
            return [Real(machine, (value,)) for value in values]

        def accumulate(terms: Sequence[Real]) -> None:
            for total, old, term, how in zip(totals, reals(*totals), terms, _MERGES, strict=True):
                k.assign(total, *how.merge(old, term).handle)

        with k.when(k.compare("ne", k.param("first"), 0)):
            for variable, column in (centre, MEAN), (squares, SQUARES):
                k.assign(variable, k.load(F64, out, column * F64.size, read_only=False))
        with k.loop(k.param("first"), k.param("stop"), 1, unroll=False) as number:
            for total, how in zip(totals, _MERGES, strict=True):
                k.assign(total, immediate(F64, -math.inf if how.is_max else 0))
            with k.when(merging), k.loop(lane, segments, WARP) as each:
                part = k.index(parts, each, TOTALS * F64.size)
                accumulate(reals(*(k.load(F64, part, i * F64.size) for i in range(TOTALS))))
            first = k.mul(segment, SEGMENT_ROWS)
            stop = k.min(k.add(first, SEGMENT_ROWS), k.param("pitch"))
            with k.when(k.logic("not", merging)), k.loop(first, stop, PADDING) as tile:
                for pair in self._load(k, target, tile, lane):
                    weight, y, about = reals(*pair, centre)
                    accumulate([*statistics.terms(weight, y, about), -y, y])
            merged = [across_warp(k, *each) for each in zip(_MERGES, totals, strict=True)]

            with k.when(k.logic("and", k.logic("not", finishes), is_first)):
                for i, total in enumerate(merged):
                    k.store(k.index(parts, segment, TOTALS * F64.size), total, offset=i * F64.size)
            with k.when(finishes):
                k.assign(squares, k.select(k.compare("eq", number, 0), merged[2], squares))
                weight_sum, residue, about, low, high, mean = reals(*merged, centre)
                with k.when(k.compare("ne", number, k.param("last_pass"))):
                    better = maximum(minimum(mean + residue / weight_sum, high), -low)
                    k.assign(centre, *better.handle)
                variation = statistics.variation(weight_sum, residue, about)
                with k.when(is_first):
                    row = weight_sum, mean, residue, variation, *reals(squares)
                    _store(k, number, target, out, row, -low, high)
        return k.finish(arch)

    def _load(self, k: Builder, target: Value, tile: Value, lane: Value) -> list[list[Value]]:
        """Load the weight and the target of each of a lane's rows in a tile, in their order."""
        columns = [k.mad(i, k.param("pitch"), tile) for i in (k.param("targets"), target)]
        rows = [interleaved_index(k, k.add(lane, i), self.format) for i in range(0, PADDING, WARP)]
        return [
            [k.load(F64, k.index(k.param("packed"), k.add(i, row), F64.size)) for i in columns]
            for row in rows
        ]


def _store(
    k: Builder, number: Value, target: Value, out: Value, row: Sequence[Real], low: Real, high: Real
) -> None:
    """Store a target's statistics and bounds; after the last pass, check them first."""
    size, is_bad = maximum(high - row[MEAN], row[MEAN] - low), k.variable(*isnan(high).handle)
    checks = {CHECK_RANGE: (statistics.is_unsquarable(size), faults.UNSQUARABLE_TARGETS)}
    for domain, kind in (PROBABILITIES, faults.NOT_PROBABILITIES), (COUNTS, faults.NOT_COUNTS):
        checks[CHECK_DOMAIN[domain]] = (low < domain.low) | (high > domain.high), kind
    with k.when(
        k.logic("and", k.compare("eq", number, k.param("last_pass")), k.logic("not", is_bad))
    ):
        for bit, (fails, kind) in checks.items():
            is_asked = k.compare("ne", k.logic("and", k.param("checks"), bit), 0)
            with k.when(k.logic("and", is_asked, *fails.handle)):
                report(k, kind)
                k.assign(is_bad, is_asked)
    for column, value in enumerate(row):
        shown = k.select(is_bad, immediate(F64, math.nan), *value.handle)
        k.store(out, shown, offset=column * F64.size)
    k.store(k.index(k.param("bounds"), target, 2 * F64.size), *low.handle, *high.handle)
