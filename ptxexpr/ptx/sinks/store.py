"""The emitters of `Store`, which writes every row's outputs to global memory."""

from functools import partial

from ptxexpr.ptx.builder import WARP
from ptxexpr.ptx.machine import Lanes
from ptxexpr.ptx.sinks.base import OUT_PARAMETERS, BaseEmitter
from ptxexpr.ptx.tile_loop import Outputs, Task
from ptxexpr.ptx.types import POINTER, S32, U32, U64, Type, Value, immediate
from ptxexpr.runtime.sinks import Store


class StoreEmitter(BaseEmitter[Store]):
    """Stores one value for each row in `out`, which is (formulas, rows)."""

    def take(self, task: Task, tile: Value, outputs: Outputs) -> None:
        tile = self._loop.within_group(tile)
        self._branch_on_plain(tile, partial(self._store, task.formula, tile, outputs.value))

    def _store(self, formula: Value, tile: Value, value: Lanes, as_vectors: bool) -> None:
        k, loop, size = self._k, self._loop, self._loop.real.size
        out = k.index(k.param("out"), k.mul(k.cvt(U64, formula), k.param("out_pitch")), size)
        address = loop.thread_address(out, tile, loop.real)
        if as_vectors:
            loop.store(address, value)
            return
        first_row = k.add(loop.first_row(tile), k.cvt(U64, k.mul(loop.lane, loop.vector_rows)))
        for index, element in enumerate(value):
            vector, position = divmod(index, loop.vector_rows)
            step = vector * loop.vector_rows * WARP + position
            with k.when(k.compare("lt", k.add(first_row, step), k.param("rows"))):
                k.store(address, element, offset=step * size)


class StoreSeveralEmitter(BaseEmitter[Store]):
    """Stores several values for each row in `out`, which is (formulas, rows, width)."""

    reads_slots = True

    @staticmethod
    def parameters(sink: Store) -> dict[str, Type]:
        return OUT_PARAMETERS | {
            # (formulas, width) in int32: each column's output; 0 for zeros, or negative for NaN
            "outputs": POINTER,
            "width": U32,
        }

    def take(self, task: Task, tile: Value, outputs: Outputs) -> None:
        assert outputs.slots
        self._k.synchronize_warp()
        first_row = self._loop.first_row(self._loop.within_group(tile))
        self._transpose(outputs.slots.slots_address(), task.formula, first_row)
        self._k.synchronize_warp()

    def _transpose(self, slots: Value, formula: Value, first_row: Value) -> None:
        """Copy a tile from the slots. To coalesce stores, a thread reads other threads' rows."""
        k, loop, real = self._k, self._loop, self._loop.real
        width, formula = k.param("width"), k.cvt(U64, formula)
        outputs = k.index(k.param("outputs"), k.mul(formula, k.cvt(U64, width)), S32.size)
        first = k.mad(first_row, k.cvt(U64, width), k.mul(formula, k.param("out_pitch")))
        out = k.index(k.param("out"), first, real.size)
        rows = k.cvt(U32, k.min(k.sub(k.param("rows"), first_row), loop.tile_rows))
        with k.loop(loop.lane, k.mul(rows, width), WARP) as element:
            row = k.div(element, width)
            column = k.sub(element, k.mul(row, width))
            output = k.load(S32, k.element(outputs, column, S32.size))
            # A formula with a negative one has no derivatives, and NaN for its value.
            index = k.select(k.compare("lt", output, 0), immediate(S32, 0), output)
            slot = k.element(slots, k.cvt(U32, index), loop.tile_rows * real.size)
            value = k.load(real, k.element(slot, row, real.size), read_only=False)
            value = k.select(k.compare("eq", output, 0), immediate(real, 0), value)
            k.store(k.element(out, element, real.size), value)
