"""Where a Dataset's numbers are: in a table on its device, or wherever the caller has them."""

import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from ptxexpr.backends import packing, scheduling, targets
from ptxexpr.backends.selection import choose_device
from ptxexpr.cuda.device import Device, entered
from ptxexpr.data.binding import Binding
from ptxexpr.data.sample import Sample, no_rows, to_places
from ptxexpr.errors import OptionError
from ptxexpr.ir.program import Floats, Integers
from ptxexpr.ops.machine import FLOAT32, Format
from ptxexpr.options import Settings
from ptxexpr.runtime.job import SCRATCH_BYTES, Job, Places, Plan, Table
from ptxexpr.util.chunks import broadcast_to
from ptxexpr.util.fifo_cache import FifoCache
from ptxexpr.util.progress import SILENT, Progress
from ptxexpr.util.strided import Array, Shape

_MOST_BINDINGS = 16


class Store:
    """Resident if that leaves room to work in, and otherwise streamed. Threads may share it."""

    def __init__(
        self,
        read: Callable[[], Sequence[Array]],
        shape: Shape,
        y: Floats | None,
        weights: Floats | None,
        fmt: Format,
        device: Device | None,
        budget: int | None,
        progress: Progress = SILENT,
        *,
        may_copy: bool = True,
    ) -> None:
        """`read` gives the columns as they are now. A streamed store calls it for every use."""
        self.shape, self.rows, self.format, self.device = shape, math.prod(shape), fmt, device
        self.y, self.weights, self.budget = y, weights, budget  # that is left for the calls
        self.table: Table | None = None
        self.bindings: FifoCache[Hashable, Binding] = FifoCache(_MOST_BINDINGS)
        self._read = read
        self._other: Store | None = None

        columns = read()
        self.width = len(columns)
        self._narrowed = fmt is FLOAT32 and not all(map(_is_single, columns))
        self._whole = self._among(None)
        size = packing.bytes_for(self.width, self.rows, fmt)
        if may_copy and self._fits(size + self._bytes_for(self._whole), budget):
            self.table = packing.pack_in_chunks(device, columns, shape, fmt, budget, progress)
            own = packing.columns_of(self.table, shape, range(self.width))
            self._read = lambda: own
            if self._whole:
                size += self._bytes_for(self._whole)
                self._place(self._whole)
            self.budget = None if budget is None else budget - size

    def columns(self) -> Sequence[Array]:
        """Each has the whole shape."""
        columns = self._read()
        return columns if self.table else [broadcast_to(column, self.shape) for column in columns]

    def under(self, settings: Settings) -> "Store":
        """The same data in the dtype and on the device that a call names. One such copy is kept."""
        fmt, device = settings.format or self.format, self.device
        if settings.place:
            device = choose_device(settings.place, device.ordinal if device else None)
        for each in self, self._other:
            if each and each.format is fmt and each.device is device:
                return each
        if self._narrowed and fmt is not FLOAT32:
            raise OptionError(
                "the Dataset has rounded its data to float32; make another for float64"
            )
        may_copy = self.table is not None and self.budget is None and settings.budget is None
        arrays = self._read, self.shape, self.y, self.weights
        self._other = other = Store(*arrays, fmt, device, self.budget, may_copy=may_copy)
        return other

    def job(
        self,
        plan: Plan,
        columns: Sequence[Array],
        places: Places,
        parameters: Floats,
        settings: Settings,
    ) -> Job:
        """Over those of its columns that are in these places."""
        if self.budget and not settings.budget:
            settings = settings._replace(budget=self.budget)
        job = Job.of(plan, self.format, self.shape, columns, parameters, settings)
        return job._replace(places=places, table=self.table) if self.table else job

    def sample(self, rows: object, budget: int | None) -> Sample:
        """For `rows=`. It is placed, if there is room."""
        if (sample := self.choose(rows)) is None:
            raise no_rows()
        if rows is not None and self.table and self._fits(size := self._bytes_for(sample), budget):
            self._place(sample)
            sample.size = size
        return sample

    def choose(self, rows: object) -> Sample | None:
        return self._whole if rows is None else self._among(to_places(rows, self.rows, "rows"))

    def _among(self, places: Integers | None) -> Sample | None:
        """Those of these rows that have weight, if any have."""
        y, weights = self.y, self.weights
        if y is None:
            return None
        if weights is not None and not (chosen := weights[... if places is None else places]).all():
            places = chosen.nonzero()[0] if places is None else places[chosen != 0]
        if places is not None:
            y, weights = y.take(places, -1), None if weights is None else weights[places]
        return Sample(y, weights, places) if y.size else None

    def _bytes_for(self, sample: Sample | None) -> int:
        if sample is None:
            return 0
        rows, size = sample.rows, targets.bytes_for(sample.rows, sample.observed.targets)
        if sample.observed.places is None:
            return size
        copies = packing.bytes_for(self.width, rows, self.format) * (1 if self.device else 2)
        return size + copies + 8 * rows

    def _fits(self, size: int, budget: int | None) -> bool:
        """With as much again to work in, or as much as a call can use."""
        return scheduling.fits(self.device, budget, size + min(size, 2 * SCRATCH_BYTES))

    def _place(self, sample: Sample) -> None:
        y, weights, places, _ = sample.observed
        sample.table = self.table
        with entered(self.device):
            if places is not None:
                columns = self.columns()
                sample.table = packing.pack(self.device, columns, self.shape, self.format, places)
            placed = targets.place(self.device, self.format, y, weights)
            if self.device and sample is self._whole:
                self.device.synchronize()  # as other streams will read it
        sample.observed = targets.HostTargets(y, weights, None, placed)


def _is_single(column: Array) -> bool:
    """Whether float32 holds it exactly."""
    if isinstance(column, np.ndarray) and not column.shape:
        with np.errstate(all="ignore"):
            return np.array_equal(column.astype(np.float32), column, equal_nan=True)
    return np.can_cast(column.dtype, np.float32)
