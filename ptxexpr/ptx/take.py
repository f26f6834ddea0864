"""The kernels that select rows by indices or a mask that only the GPU has seen.

A selection is a list of candidates, each of which names a row. `CompactKernel` lists those that
count, and `TakeKernel` copies their rows. Both take their geometry by value and upload nothing.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ptxexpr.jit import faults
from ptxexpr.losses.reductions import L1, LINF
from ptxexpr.ops.compositions import maximum
from ptxexpr.ops.machine import FLOAT32, FLOAT64, Format
from ptxexpr.ptx.builder import WARP, Builder
from ptxexpr.ptx.machine import PtxMachine
from ptxexpr.ptx.module import Module, Signature
from ptxexpr.ptx.sinks.targets import interleaved_index
from ptxexpr.ptx.types import F64, POINTER, S64, TYPES, U32, U64, Value, immediate
from ptxexpr.ptx.warp import across_warp, lane_id

_CANDIDATES = {
    "index": POINTER,  # (candidates,) indices or a mask. Unused for a range.
    "first": S64,  # of a range; or the number that a fault gives to element 0 of `index`
    "step": S64,  # of a range; or the stride of `index`, in bytes
    "source_rows": U64,
    "weighted": U32,
    "weights": POINTER,  # (source rows,) in float64
    "tally": POINTER,  # (2,) in float64: how many candidates count, and their largest weight
    "kept": POINTER,  # (candidates,) in uint64: those that count, in order
}
_COMPACT = _CANDIDATES | {
    "candidates": U64,
    "span": U64,  # the candidates of one block: a multiple of WARP
    "tallies": POINTER,  # (blocks, 2) in float64: each block's `tally`
    "scatter": U32,  # 0 to fill `tallies`; then 1 to fill `tally` and `kept`
}
_TAKE = _CANDIDATES | {
    "compacted": U32,  # whether to read `tally` and `kept`
    "rows": U64,  # to take, at most
    "pitch": U64,  # the padded rows of `table` and `packed`
    "columns": U64,
    "source": POINTER,  # (columns, source rows)
    "column_stride": S64,  # of `source`, in bytes
    "row_stride": S64,
    "table": POINTER,  # (columns, pitch)
    "targets": U64,
    "y": POINTER,  # (targets, source rows) in float64
    "y_stride": S64,  # between targets, in bytes
    "y_interleaved": U32,  # whether `y` is in the order of `interleave` for float32
    "packed": POINTER,  # (targets + 1, pitch) in float64 and in that order: y, then the weights
    "fault": POINTER,
}
_EXPONENT_BITS = 0x7FF << 52
_TINY, _BOOST = 2.0**-1000, 2.0**100  # a weight below the one may be subnormal, until it is boosted


class CompactKernel(NamedTuple):
    """Drops the candidates that a mask or a weight of 0 excludes. Each block is one warp.

    An index that is out of range is kept, for `TakeKernel` to report. A weight that is negative
    or not finite makes the largest weight so too.
    """

    index_type: np.dtype[Any] | None  # None for a range

    def generate(self, arch: str) -> Module:
        k = Builder("compact", Signature(_COMPACT), WARP)
        machine, zero, one = PtxMachine(k, FLOAT64), immediate(F64, 0), immediate(F64, 1)
        lane, block = k.cvt(U64, lane_id(k)), k.cvt(U64, k.special("ctaid.x"))
        count, largest, scatters = k.variable(zero), k.variable(zero), _is_set(k, "scatter")

        def weigh(weight: Value) -> None:
            k.assign(largest, *machine.run(maximum, (largest,), (weight,)))

        with k.when(scatters):
            total = k.variable(zero)
            with k.loop(lane, k.cvt(U64, k.special("nctaid.x")), WARP) as other:
                own, weight = k.load_vector(F64, 2, k.index(k.param("tallies"), other, 16))
                k.assign(total, k.add(total, own))
                k.assign(count, k.add(count, k.select(k.compare("lt", other, block), own, zero)))
                weigh(weight)
            k.assign(count, across_warp(k, L1, count))
            tally = across_warp(k, L1, total), across_warp(k, LINF, largest)
            with k.when(k.compare("eq", k.add(block, lane), 0)):
                k.store(k.param("tally"), *tally)

        first = k.mul(block, k.param("span"))
        stop = k.min(k.add(first, k.param("span")), k.param("candidates"))
        with k.loop(first, stop, WARP) as start:
            candidate, flag = k.add(start, lane), k.variable(zero)
            with k.when(k.compare("lt", candidate, stop)), k.block() as skip:
                if self.index_type is not None and self.index_type.kind == "b":
                    byte = k.cvt(U32, _load_index(k, self.index_type, candidate))
                    with k.when(k.compare("eq", byte, 0)):
                        skip()
                row, exists = _row(k, self.index_type, candidate)
                with k.when(k.logic("and", exists, _is_set(k, "weighted"))):
                    weight = k.load(F64, k.index(k.param("weights"), row, F64.size))
                    with k.when(k.compare("eq", weight, zero)):
                        skip()
                    weigh(k.select(k.compare("lt", weight, zero), immediate(F64, math.nan), weight))
                k.assign(flag, one)
            before, in_warp = _prefix_sum(k, flag)
            with k.when(k.logic("and", scatters, k.compare("ne", flag, zero))):
                slot = _to_integer(k, k.add(count, before))
                k.store(k.index(k.param("kept"), slot, U64.size), candidate)
            k.assign(count, k.add(count, in_warp))

        heaviest = across_warp(k, LINF, largest)
        with k.when(k.logic("and", k.logic("not", scatters), k.compare("eq", lane, 0))):
            k.store(k.index(k.param("tallies"), block, 16), count, heaviest)
        return k.finish(arch)


class TakeKernel(NamedTuple):
    """Fills a table and its targets, and pads them with the last row that counts, at weight 0.

    A row that does not exist is reported as a fault, and gets NaN for its columns and targets.
    """

    format: Format
    storage: np.dtype[Any]  # of the source
    index_type: np.dtype[Any] | None  # None for a range

    def generate(self, arch: str) -> Module:
        k = Builder("take", Signature(_TAKE))
        machine, pitch, (thread, threads) = PtxMachine(k, self.format), k.param("pitch"), k.grid()
        rows, compacted = k.variable(k.param("rows")), _is_set(k, "compacted")
        with k.when(compacted):
            k.assign(rows, _to_integer(k, k.load(F64, k.param("tally"))))

        with k.loop(thread, pitch, threads) as slot:
            row, exists = k.variable(immediate(U64, 0)), k.variable(k.compare("ne", rows, 0))
            with k.when(k.compare("eq", k.add(rows, slot), 0)):
                report(k, faults.NO_ROWS)
            with k.when(exists):
                candidate = k.variable(k.min(slot, k.sub(rows, 1)))
                with k.when(compacted):
                    k.assign(candidate, k.load(U64, k.index(k.param("kept"), candidate, U64.size)))
                named, is_valid = _row(k, self.index_type, candidate)
                k.assign(row, k.select(is_valid, named, row))
                k.assign(exists, is_valid)
                with k.when(k.logic("and", k.logic("not", is_valid), k.compare("lt", slot, rows))):
                    report(k, faults.NO_SUCH_ROW, k.add(candidate, k.cvt(U64, k.param("first"))))

            def put(array: str, column: Value, at: Value, value: Value) -> None:
                address = k.index(k.param(array), k.mad(column, pitch, at), value.type.size)
                k.store(address, k.select(exists, value, immediate(value.type, math.nan)))

            source = k.index(k.param("source"), row, k.param("row_stride"))
            with k.loop(immediate(U64, 0), k.param("columns"), 1) as column:
                address = k.index(source, column, k.param("column_stride"))
                element = k.load(TYPES[self.storage], address)
                put("table", column, slot, machine.convert(element, self.storage))

            with k.when(k.compare("ne", k.param("targets"), 0)):
                at, moved = (
                    interleaved_index(k, slot, self.format),
                    interleaved_index(k, row, FLOAT32),
                )
                y = k.index(k.param("y"), k.select(_is_set(k, "y_interleaved"), moved, row), 8)
                with k.loop(immediate(U64, 0), k.param("targets"), 1) as target:
                    put("packed", target, at, k.load(F64, k.index(y, target, k.param("y_stride"))))
                weight = k.select(k.compare("lt", slot, rows), _weight(k, row), immediate(F64, 0))
                put("packed", k.param("targets"), at, weight)
        return k.finish(arch)


def report(k: Builder, kind: int, element: Value | None = None) -> None:
    """Emit what `faults.report` does, to the kernel's parameter `fault`."""
    faults.report(record := [0], kind, 1, 0)
    word = immediate(U64, kind)
    k.store(k.param("fault"), word if element is None else k.mad(element, record[0] - kind, word))


def _row(k: Builder, index: np.dtype[Any] | None, candidate: Value) -> tuple[Value, Value]:
    """Return the row that a candidate names, and whether there is such a row."""
    if index is None:
        row = k.mad(candidate, k.cvt(U64, k.param("step")), k.cvt(U64, k.param("first")))
    elif index.kind == "b":
        row = candidate
    else:
        row = k.cvt(U64, _load_index(k, index, candidate))
        if index.kind == "i":  # as an unsigned number, a negative one is the larger
            row = k.min(row, k.add(row, k.param("source_rows")))
    return row, k.compare("lt", row, k.param("source_rows"))


def _load_index(k: Builder, index: np.dtype[Any], candidate: Value) -> Value:
    return k.load(TYPES[index], k.index(k.param("index"), candidate, k.param("step")))


def _weight(k: Builder, row: Value) -> Value:
    """Return a row's weight over the least power of 2 that exceeds all the selection's; or 1."""
    weight = k.variable(immediate(F64, 1))
    with k.when(_is_set(k, "weighted")):
        own = k.load(F64, k.index(k.param("weights"), row, F64.size))
        largest = k.load(F64, k.param("tally"), F64.size)
        is_tiny = k.compare("lt", largest, immediate(F64, _TINY))
        boost = k.select(is_tiny, immediate(F64, _BOOST), weight)
        power = k.logic("and", k.bitcast(U64, k.mul(largest, boost)), _EXPONENT_BITS)
        ratio = k.div(k.mul(own, boost), k.bitcast(F64, power))
        k.assign(weight, k.mul(ratio, immediate(F64, 0.5)))
    return weight


def _prefix_sum(k: Builder, x: Value) -> tuple[Value, Value]:
    """Return the sum of a float64 over the lanes before this one, and over the whole warp."""
    before = zero = immediate(F64, 0)
    for distance in 1, 2, 4, 8, 16:
        other = k.shfl_xor(x, distance)
        is_upper = k.compare("ne", k.logic("and", lane_id(k), distance), 0)
        before, x = k.add(before, k.select(is_upper, other, zero)), k.add(x, other)
    return before, x


def _to_integer(k: Builder, count: Value) -> Value:
    """Convert a whole float64 from 0 to 2⁵², by making it the mantissa of a sum."""
    return k.logic("and", k.bitcast(U64, k.add(count, immediate(F64, 2.0**52))), 2**52 - 1)


def _is_set(k: Builder, name: str) -> Value:
    return k.compare("ne", k.param(name), 0)
