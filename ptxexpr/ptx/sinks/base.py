"""What the sinks' emitters share: their common parameters, and the steps that most leave empty."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import ClassVar, Generic, TypeVar

from ptxexpr.ops.machine import FLOAT64, Real
from ptxexpr.ptx.conversions import widen
from ptxexpr.ptx.machine import Lanes, PtxMachine
from ptxexpr.ptx.tile_loop import SinkEmitter, Task, TileLoop
from ptxexpr.ptx.types import F64, POINTER, U64, Type, Value

S = TypeVar("S")

OUT_PARAMETERS = {
    "out": POINTER,  # each emitter gives its shape
    "out_pitch": U64,  # the stride of its first axis or, for sums, between sums; in elements
    "plain_rows": U64,  # how many of the first rows can be stored as vectors, or need no weights
}


class BaseEmitter(SinkEmitter, Generic[S]):
    """Emits the code of a sink of type `S`. A subclass must define `take`."""

    reads_slots: ClassVar[bool] = False  # whether it takes formulas that have several outputs

    def __init__(self, loop: TileLoop, sink: S) -> None:
        self._loop, self._k, self._sink = loop, loop.k, sink

    @staticmethod
    def parameters(sink: S) -> dict[str, Type]:
        """Return the kernel parameters that the sink adds to the loop's."""
        return OUT_PARAMETERS

    def select(self, task: Task) -> AbstractContextManager[Value]:
        return nullcontext(task.formula)

    def begin(self, task: Task) -> Task:
        return task

    def end(self, task: Task) -> None:
        return

    def _in_float64(self, predictions: Lanes) -> Real:
        k = self._k
        if self._loop.spares_float64:
            return widen(k, predictions)
        return Real(PtxMachine(k, FLOAT64), tuple(k.cvt(F64, x) for x in predictions))

    def _is_plain(self, tile: Value) -> Value:
        """Test whether all of a tile's rows are among the `plain_rows`."""
        k, loop = self._k, self._loop
        return k.compare("le", k.add(loop.first_row(tile), loop.tile_rows), k.param("plain_rows"))

    def _branch_on_plain(self, tile: Value, emit: Callable[[bool], None]) -> None:
        """Emit one version of some code for a plain tile, and another for the rest."""
        k, is_plain = self._k, self._is_plain(tile)
        with k.when(is_plain):
            emit(True)
        with k.when(k.logic("not", is_plain)):
            emit(False)
