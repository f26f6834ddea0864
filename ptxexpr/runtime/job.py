"""What an engine is given."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ptxexpr.backends.gpu import device_encoder
from ptxexpr.cuda.device import Device
from ptxexpr.ir.program import Integers, Program
from ptxexpr.losses.gram import Gram, Problems
from ptxexpr.losses.reductions import Reduction
from ptxexpr.ops.machine import FLOAT32, Format
from ptxexpr.options import Settings
from ptxexpr.passes.autodiff import Wrt
from ptxexpr.passes.bind_names import Resolver
from ptxexpr.passes.cse import NO_CSE, CommonSubexpressions
from ptxexpr.passes.pipeline import EncodeOptions, Encoding, encode, simplified
from ptxexpr.ptx.cost import compile_costs
from ptxexpr.util.chunks import Chunk, broadcast_to
from ptxexpr.util.fifo_cache import FifoCache
from ptxexpr.util.lazy import lazy
from ptxexpr.util.progress import SILENT, Progress
from ptxexpr.util.strided import Array, Shape

T = TypeVar("T")
Places = tuple[int, ...]

_MOST_KEPT = 32
SCRATCH_BYTES = 256 * 2**20


class Plan:
    """Formulas whose names have their roles, with what is derived from them on first use."""

    def __init__(
        self,
        source: Program,
        resolver: Resolver,
        wrt: Wrt | None = None,
        commons: CommonSubexpressions = NO_CSE,
        *,
        reused: bool = False,
    ) -> None:
        """With `wrt` the bytecode is that of their derivatives. With `commons` it reads those from
        further columns. Neither is ever compiled."""
        self.source, self.resolver, self.wrt, self._commons = source, resolver, wrt, commons
        self._kept: FifoCache[Hashable, Any] = FifoCache(_MOST_KEPT)
        self.count, self.nodes = len(source), source.size
        self.in_order = tuple(range(len(resolver.variables) + commons.columns))
        # For `choice`: whether many calls are promised; and by the kind of kernel, the seconds that
        # compiling would have saved so far, and whether it was done.
        self.reused = reused
        self.forgone: dict[Hashable, float] = {}
        self.compiled: set[Hashable] = set()
        self.affordable = 0.0  # for `sharing`: the size of sample that its calls have paid for

    def __reduce__(self) -> tuple[Any, ...]:
        """For a process that has the same operator table. It derives the rest anew."""
        assert not self._commons.columns  # which is made where it runs
        return Plan, (self.source, self.resolver, self.wrt)

    @lazy
    def program(self) -> Program:
        """Simplified."""
        return simplified(self.source, self.resolver)

    @lazy
    def compile_costs(self) -> Integers:
        return compile_costs(self.program, self.encoding(self.in_order).code.slots)

    def encoding(self, places: Places, device: Device | None = None) -> Encoding:
        """For a table that has the variables in these columns. The device may make and hold it."""

        def make() -> Encoding:
            recipe = EncodeOptions(self.resolver, places, self.wrt, self._commons)
            if device is None:
                return encode(self.source, recipe)
            return device_encoder.encode(device, self.source, recipe) or self.encoding(places)

        return self.keep((places, device), make)

    def differentiated(self, wrt: Wrt) -> "Plan":
        return self.keep(wrt, lambda: Plan(self.source, self.resolver, wrt))

    def keep(self, key: Hashable, make: Callable[[], T]) -> T:
        """Something that is to last as long as the plan, such as its code on a device."""
        kept: tuple[T] | None = self._kept.get(key)  # in a tuple, as it may be None
        if kept is None:
            self._kept.put(key, kept := (make(),))
        return kept[0]


class Table(NamedTuple):
    """Columns as `ptx.tiles` describes them."""

    array: Array  # (columns, padded rows)
    rows: int


class Job(NamedTuple):
    """Formulas over checked data."""

    plan: Plan
    format: Format
    shape: Shape  # of the data
    columns: Sequence[Array]  # one for each variable; they broadcast to `shape`
    places: Places  # of the columns in `table`, or in the one that they will be copied to
    parameters: NDArray[np.float64]  # (formulas or 1, parameters), dense
    fast: bool = False
    table: Table | None = None  # that holds the columns, if one does already
    budget: int | None = None  # of memory where it runs, in bytes
    progress: Progress = SILENT
    scratch: int = SCRATCH_BYTES  # the most for partial totals, and as much for far slots

    @staticmethod
    def of(
        plan: Plan,
        fmt: Format,
        shape: Shape,
        columns: Sequence[Array],
        parameters: NDArray[np.float64],
        settings: Settings,
    ) -> "Job":
        """Over columns that are in no table."""
        how = settings.fast and fmt is FLOAT32, None, settings.budget, settings.progress
        return Job(plan, fmt, shape, columns, plan.in_order, parameters, *how)

    @property
    def tail(self) -> Shape:
        """The shape of a formula's result for one row."""
        return (self.plan.wrt.width,) if self.plan.wrt else ()

    def encoding(self, device: Device | None) -> Encoding:
        """That the engine there runs. Under a budget the host makes it, as that takes no room."""
        if device is None:
            return self.plan.encoding(self.plan.in_order)
        return self.plan.encoding(self.places, None if self.budget else device)

    def part(self, box: Chunk) -> "Job":
        """For some of the rows."""
        if box.shape == self.shape:
            return self
        columns = [box.of(broadcast_to(column, self.shape)) for column in self.columns]
        return self._replace(
            shape=box.shape, columns=columns, places=self.plan.in_order, table=None
        )


class PackedTargets(NamedTuple):
    """For each row of a table, in float64 and where the table is. Padding has no weight."""

    values: Array  # (targets, padded rows)
    weights: Array
    plain_rows: int  # the first rows, whose weights are all 1


class Request(NamedTuple):
    """Totals to take over a job's table."""

    reduction: Reduction
    setting: float = 0.0
    scaling: NDArray[np.float64] | None = None  # for `rescale`: (formulas, targets, 4)
    targets: int = 1


class Question(NamedTuple):
    """Products to take over a job's table, with a differentiated plan."""

    products: Gram
    members: Problems
    setting: float = 0.0
