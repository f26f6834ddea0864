"""The emitter of `Vjp`, which adds up the products of derivatives and cotangents."""

from collections.abc import Iterator
from contextlib import contextmanager

from ptxexpr.losses.reductions import L2
from ptxexpr.ops.chain_rule import pull_back
from ptxexpr.ops.machine import FLOAT64
from ptxexpr.ptx.builder import WARP
from ptxexpr.ptx.machine import Lanes, PtxMachine
from ptxexpr.ptx.sinks.base import BaseEmitter
from ptxexpr.ptx.tile_loop import Outputs, Task
from ptxexpr.ptx.types import F64, POINTER, S32, S64, U32, U64, Type, Value, immediate
from ptxexpr.ptx.warp import across_warp
from ptxexpr.runtime.sinks import Vjp


class VjpEmitter(BaseEmitter[Vjp]):
    """Adds to the two parts of a `VjpLayout`, which start at 0. The launch's `count` is of bundles.

    A sum always has the same writer, whose additions keep their order.
    """

    reads_slots = True

    @staticmethod
    def parameters(sink: Vjp) -> dict[str, Type]:
        return {
            "by_parameter": POINTER,
            "by_column": POINTER,
            "segment_stride": S64,  # of `by_parameter`; every stride is in bytes
            "bundle_stride": S64,  # of `by_column`
            "column_stride": S64,
            "cotangents": POINTER,  # (formulas, rows)
            "formula_stride": S64,
            "row_stride": S64,
            "outputs": POINTER,  # as for `StoreSeveralEmitter`
            "width": U32,
            "parameter_count": U32,  # how many of those derivatives are by parameters
            "formula_count": U32,
            "bundle": U32,
            "first_bundle": U32,  # of this launch
        }

    @contextmanager
    def select(self, task: Task) -> Iterator[Value]:
        """Go through the formulas of the task's bundle."""
        k = self._k
        self._bundle = k.add(task.formula, k.param("first_bundle"))
        first = k.mul(self._bundle, k.param("bundle"))
        stop = k.min(k.add(first, k.param("bundle")), k.param("formula_count"))
        with k.loop(first, stop, 1, unroll=False) as formula:
            k.assign(task.formula, formula)
            yield formula

    def take(self, task: Task, tile: Value, outputs: Outputs) -> None:
        assert outputs.slots
        k, loop, formula = self._k, self._loop, self._k.cvt(U64, task.formula)
        first_row = k.add(loop.first_row(tile), k.cvt(U64, k.mul(loop.lane, loop.vector_rows)))
        vectors = range(0, loop.tile_rows, loop.vector_rows * WARP)
        rows = [k.add(first_row, v + i) for v in vectors for i in range(loop.vector_rows)]
        cotangents = self._load_cotangents(formula, rows)
        width = k.param("width")
        own = k.index(k.param("outputs"), k.mul(formula, k.cvt(U64, width)), S32.size)
        with k.loop(immediate(U32, 0), width, 1, unroll=False) as column:
            output = k.load(S32, k.element(own, column, S32.size))
            with k.when(k.compare("ne", output, 0)):
                # A formula with a negative one has no derivatives, and NaN for its value.
                index = k.select(k.compare("lt", output, 0), immediate(S32, 0), output)
                derivatives = outputs.slots.load_output(k.cvt(U32, index))
                pairs = list(zip(cotangents, derivatives, strict=True))
                is_parameter = k.compare("lt", column, k.param("parameter_count"))
                with k.when(is_parameter):
                    self._add_to_parameter(task, column, self._sum(pairs))
                with k.when(k.logic("not", is_parameter)):
                    start = self._column_address(k.sub(column, k.param("parameter_count")))
                    for row, pair in zip(rows, pairs, strict=True):
                        k.add_to(k.index(start, row, F64.size), self._sum([pair]))

    def _load_cotangents(self, formula: Value, rows: list[Value]) -> Lanes:
        """Load those of the thread's rows, with 0 for the padding."""
        k, real = self._k, self._loop.real
        start = k.index(k.param("cotangents"), formula, k.param("formula_stride"))
        cotangents = tuple(k.variable(immediate(real, 0)) for _ in rows)
        for cotangent, row in zip(cotangents, rows, strict=True):
            with k.when(k.compare("lt", row, k.param("rows"))):
                k.assign(cotangent, k.load(real, k.index(start, row, k.param("row_stride"))))
        return cotangents

    def _sum(self, pairs: list[tuple[Value, Value]]) -> Value:
        """Sum the products of cotangents and derivatives, in float64."""
        k, total = self._k, self._k.variable(immediate(F64, 0))
        for pair in pairs:
            wide = ((k.cvt(F64, each),) for each in pair)
            [total] = PtxMachine(k, FLOAT64).run(pull_back, (total,), *wide)
        return total

    def _add_to_parameter(self, task: Task, column: Value, total: Value) -> None:
        k = self._k
        start = k.index(
            k.param("by_parameter"), k.cvt(U64, task.segment), k.param("segment_stride")
        )
        formula, count = k.cvt(U64, task.formula), k.cvt(U64, k.param("parameter_count"))
        address = k.index(start, k.mad(formula, count, k.cvt(U64, column)), F64.size)
        total = across_warp(k, L2, total)
        with k.when(k.compare("eq", self._loop.lane, 0)):
            k.add_to(address, total)

    def _column_address(self, column: Value) -> Value:
        """Return the address of the bundle's sums for one column of the data."""
        k = self._k
        start = k.index(k.param("by_column"), k.cvt(U64, self._bundle), k.param("bundle_stride"))
        return k.index(start, k.cvt(U64, column), k.param("column_stride"))
