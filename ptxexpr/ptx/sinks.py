"""The interpreter for differentiated formulas: it stores their outputs, or totals products.

A warp finds the outputs of a tile in its far slots, where they lie in the order of the rows.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ptxexpr.losses.gram import ACTIVE, Gram
from ptxexpr.losses.reductions import L2
from ptxexpr.ops.machine import FLOAT64, Format, Real
from ptxexpr.ptx import interpreter
from ptxexpr.ptx.builder import WARP
from ptxexpr.ptx.interpreter import SLOT_BYTES, Interpreter
from ptxexpr.ptx.machine import Lanes, PtxMachine, broadcast
from ptxexpr.ptx.module import Module
from ptxexpr.ptx.tile_loop import TOTALS, Frame, Variant, across_warp
from ptxexpr.ptx.types import F64, POINTER, S32, TYPES, U32, U64, Value, immediate

_MOST_REGISTERS = 80
_STATUS = TYPES[np.dtype(np.int8)]


class JacobianKernel(NamedTuple):
    """Its `out` is (formulas, rows, width)."""

    format: Format
    fast: bool
    complete: bool

    def generate(self, arch: str) -> Module:
        own = {"outputs": POINTER, "width": U32}  # see `Differentiation.outputs`
        frame = interpreter.frame("jacobian", Variant(self.format, self.fast), own)
        k, machine = frame.k, Interpreter(frame, self.complete, differentiated=True)
        with frame.tasks() as task:
            run = machine.begin(task.formula)
            with frame.tiles(task) as tile:
                run()
                k.synchronize_warp()
                self._store(frame, machine.far(), task.formula, frame.row(tile))
                k.synchronize_warp()
        return k.finish(arch, None if self.complete else _MOST_REGISTERS)

    def _store(self, frame: Frame, slots: Value, formula: Value, row: Value) -> None:
        """Neighbouring threads write neighbouring elements, so each reads other threads' rows."""
        k, real = frame.k, frame.machine.real
        width, formula = k.param("width"), k.cvt(U64, formula)
        outputs = k.index(k.param("outputs"), k.mul(formula, k.cvt(U64, width)), S32.size)
        first = k.mad(row, k.cvt(U64, width), k.mul(formula, k.param("out_pitch")))
        out = k.index(k.param("out"), first, real.size)
        rows = k.cvt(U32, k.min(k.sub(k.param("rows"), row), frame.lanes * WARP))
        with k.loop(frame.lane, k.mul(rows, width), WARP) as element:
            own_row = k.div(element, width)
            column = k.sub(element, k.mul(own_row, width))
            output = k.load(U32, k.element(outputs, column, U32.size))
            slot = k.element(slots, output, SLOT_BYTES)
            value = k.load(real, k.element(slot, own_row, real.size), read_only=False)
            value = k.select(k.compare("eq", output, 0), immediate(real, 0), value)
            k.store(k.element(out, element, real.size), value)


class GramKernel(NamedTuple):
    """Its tasks are `Problems`, and its `out` is (sums, segments), from the first one's sums on."""

    format: Format
    fast: bool
    products: Gram
    complete: bool

    def generate(self, arch: str) -> Module:
        own = dict.fromkeys(["formulas", "widths", "offsets", "status", "lines"], POINTER)
        variant = Variant(self.format, self.fast)
        frame = interpreter.frame("products", variant, TOTALS | own)
        k, machine = frame.k, Interpreter(frame, self.complete, differentiated=True)

        def field(name: str, member: Value) -> Value:
            return k.load(U64, k.element(k.param(name), member, U64.size))

        with frame.tasks() as task:
            status = k.load(_STATUS, k.element(k.param("status"), task.formula, _STATUS.size))
            with k.when(k.compare("eq", k.cvt(S32, status), ACTIVE)):
                run = machine.begin(k.cvt(U32, field("formulas", task.formula)))
                with frame.tiles(task) as tile:
                    run()
                    skipped = k.sub(field("offsets", task.formula), k.load(U64, k.param("offsets")))
                    place = k.mad(skipped, k.param("out_pitch"), k.cvt(U64, task.segment))
                    out = k.index(k.param("out"), place, F64.size)
                    sums = _Sums(frame, machine, out, tile, k.compare("ne", tile, task.first))
                    width = k.load(U32, k.element(k.param("widths"), task.formula, U32.size))
                    sums.take(self.products, task.formula, width)
        return k.finish(arch, None if self.complete else _MOST_REGISTERS)


class _Sums:
    """Adds one tile's products to a segment's sums, in a fixed order."""

    def __init__(
        self, frame: Frame, machine: Interpreter, out: Value, tile: Value, begun: Value
    ) -> None:
        self._frame, self._machine, self._k = frame, machine, frame.k
        self._wide = PtxMachine(frame.k, FLOAT64)
        self._out, self._tile, self._begun = out, tile, begun

    def take(self, products: Gram, member: Value, width: Value) -> None:
        """The last lines go first, as their columns fill many registers."""
        k, frame, zero = self._k, self._frame, immediate(U32, 0)
        numbers = k.param("setting"), *frame.line(k.param("lines"), member)
        setting, *line = (Real(self._wide, (number,)) for number in numbers)
        p = Real(self._wide, self._output(zero))
        y = Real(self._wide, frame.per_row(k.param("targets"), self._tile))
        self._skips = products.skips_unmoved_rows
        columns = [column.handle for column in products.columns(p, y, setting, line)]

        triangle = k.shift("shr", k.mad(width, width, width), 1) if products.whole else zero
        self._next = k.variable(self._sum(triangle))
        for number, column in enumerate(columns, 1):
            weighted = self._line(column, width)
            for other in columns[:number]:
                self._add(weighted, other)
        if products.whole:
            k.assign(self._next, self._out)
            with k.loop(immediate(U32, 1), k.add(width, 1), 1, unroll=False) as output:
                self._line(self._output(output), output)

    def _line(self, column: Lanes, derivatives: Value) -> Lanes:
        """Adds a column's products with the first derivatives, and gives it with its weights."""
        k, frame = self._k, self._frame
        weighted = tuple(map(k.variable, broadcast(column, frame.lanes)))
        with k.when(k.logic("not", frame.is_plain(self._tile))):
            weights = frame.per_row(k.param("weights"), self._tile)
            for lane, weight in zip(weighted, weights, strict=True):
                k.assign(lane, k.mul(lane, weight))
        with k.loop(immediate(U32, 1), k.add(derivatives, 1), 1, unroll=False) as number:
            self._add(weighted, self._output(number))
        return weighted

    def _add(self, weighted: Sequence[Value], column: Lanes) -> None:
        k, total = self._k, immediate(F64, 0)
        for a, b in zip(weighted, broadcast(column, len(weighted)), strict=True):
            if self._skips:
                is_mark = k.compare("eq", k.bitcast(U64, k.variable(b)), immediate(U64, 2**63))
                a = k.select(is_mark, immediate(F64, 0), a)
            total = k.mad(a, b, total)
        total = k.variable(across_warp(k, L2, total))
        with k.when(k.compare("eq", self._frame.lane, 0)):
            with k.when(self._begun):
                k.assign(total, k.add(k.load(F64, self._next, read_only=False), total))
            k.store(self._next, total)
        k.assign(self._next, k.index(self._next, k.param("out_pitch"), F64.size))

    def _sum(self, number: Value) -> Value:
        k = self._k
        return k.index(self._out, k.mul(k.cvt(U64, number), k.param("out_pitch")), F64.size)

    def _output(self, number: Value) -> Lanes:
        return tuple(self._k.cvt(F64, lane) for lane in self._machine.output(number))
