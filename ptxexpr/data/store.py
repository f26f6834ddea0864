"""Where a Dataset's numbers are: in a table on its back end, or wherever the caller has them."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from ptxexpr.backends import packing, scheduling
from ptxexpr.backends.selection import choose_backend
from ptxexpr.data.binding import Binding
from ptxexpr.data.sample import Sample, no_rows, to_indices
from ptxexpr.data.schema import Schema
from ptxexpr.errors import OptionError
from ptxexpr.ir.program import Floats, Integers
from ptxexpr.ops.machine import FLOAT32, Format
from ptxexpr.options import Settings
from ptxexpr.runtime.backend import LocalBackend
from ptxexpr.runtime.batch import Batch, PackedTargets, Table
from ptxexpr.runtime.job import SCRATCH_BYTES
from ptxexpr.runtime.plan import ColumnIndices
from ptxexpr.util.chunks import broadcast_to
from ptxexpr.util.fifo_cache import FifoCache
from ptxexpr.util.progress import SILENT, Progress
from ptxexpr.util.strided import Array

_MAX_BINDINGS = 16


class Contents(NamedTuple):
    """What a Dataset was made of."""

    schema: Schema
    read: Callable[[], Sequence[Array]]  # the columns as they are now
    y: Floats | None
    weights: Floats | None
    home: int | None = None  # the GPU that the columns came from, which gets the results


class ColumnStore:
    """Copies the data if that leaves room to work in, or else streams it. Threads may share it."""

    def __init__(
        self,
        contents: Contents,
        fmt: Format,
        backend: LocalBackend,
        budget: int | None,
        progress: Progress = SILENT,
        *,
        may_copy: bool = True,
    ) -> None:
        self.schema, self._read, self.y, self.weights, self.home = contents
        self.shape = shape = self.schema.shape
        self.rows, self.format, self.backend = math.prod(shape), fmt, backend
        self.budget = budget  # that is left for the calls
        self.table: Table | None = None
        self.bindings: FifoCache[Hashable, Binding] = FifoCache(_MAX_BINDINGS)
        self.token = object()  # stands for it in caches, which must not keep it alive
        self._batches: FifoCache[ColumnIndices, Batch] = FifoCache(_MAX_BINDINGS)
        self._converted: ColumnStore | None = None

        columns = self._read()
        self.width = len(columns)
        self._narrowed = fmt is FLOAT32 and not all(map(_fits_float32, columns))
        self._whole = self._among(None)
        size = Table.bytes_for(self.width, self.rows, fmt) + self._bytes_for(self._whole)
        with backend:
            if may_copy and self._fits(size, budget):
                self.table = packing.pack_in_chunks(backend, columns, shape, fmt, budget, progress)
                own = self.table.columns(shape, range(self.width))
                self._read = lambda: own
                if self._whole:
                    self._pack(self._whole)
                    backend.synchronize()  # as other streams will read it
                self.budget = None if budget is None else budget - size

    def columns(self) -> Sequence[Array]:
        """Return every column, in the whole shape. A streamed store reads them anew."""
        columns = self._read()
        return columns if self.table else [broadcast_to(column, self.shape) for column in columns]

    def under(self, settings: Settings) -> "ColumnStore":
        """Return the data in the dtype and on the device that a call names. One copy is kept."""
        fmt, backend = settings.format or self.format, self.backend
        if settings.device:
            backend = choose_backend(settings.device, backend.ordinal)
        for each in self, self._converted:
            if each and each.format is fmt and each.backend is backend:
                return each
        if self._narrowed and fmt is not FLOAT32:
            raise OptionError(
                "the Dataset has rounded its data to float32; make another for float64"
            )
        may_copy = self.table is not None and self.budget is None and settings.budget is None
        contents = Contents(self.schema, self._read, self.y, self.weights, self.home)
        self._converted = other = ColumnStore(
            contents, fmt, backend, self.budget, may_copy=may_copy
        )
        return other

    def batch(self, columns: Sequence[Array], column_indices: ColumnIndices) -> Batch:
        """Make a batch of all the rows of some of its columns."""
        if self.table:
            return Batch(self.format, self.shape, columns, column_indices, self.table)
        return Batch.of(self.format, self.shape, columns)

    def resident(self, column_indices: ColumnIndices) -> tuple[Batch, Sample]:
        """Return these columns of a store that has a table, with the targets of all its rows."""
        sample = self.sample(None, None)
        if (batch := self._batches.get(column_indices)) is None:
            assert sample.table
            batch = Batch(self.format, (), (), (), targets=sample.targets)
            self._batches.put(column_indices, batch := batch.in_table(sample.table, column_indices))
        return batch, sample

    def sample(self, rows: object, budget: int | None) -> Sample:
        """Select the rows that `rows=` names, and pack them if there is room."""
        if (sample := self.select(rows)) is None:
            raise no_rows()
        if rows is not None and self.table:
            with self.backend:
                if self._fits(size := self._bytes_for(sample), budget):
                    self._pack(sample)
                    sample.size = size
        return sample

    def select(self, rows: object) -> Sample | None:
        """Select those of the rows that have weight; return None if none has."""
        return self._whole if rows is None else self._among(to_indices(rows, self.rows, "rows"))

    def _among(self, indices: Integers | None) -> Sample | None:
        y, weights = self.y, self.weights
        if y is None:
            return None
        if (
            weights is not None
            and not (chosen := weights[... if indices is None else indices]).all()
        ):
            indices = chosen.nonzero()[0] if indices is None else indices[chosen != 0]
        if indices is not None:
            y, weights = y.take(indices, -1), None if weights is None else weights[indices]
        return Sample(y, weights, indices) if y.size else None

    def _bytes_for(self, sample: Sample | None) -> int:
        if sample is None:
            return 0
        rows, size = sample.rows, PackedTargets.bytes_for(sample.rows, sample.targets.count)
        if sample.targets.indices is None:
            return size
        copies = 2 if self.backend.ordinal is None else 1  # as NumPy gathers into temporaries
        return size + copies * Table.bytes_for(self.width, rows, self.format) + 8 * rows

    def _fits(self, size: int, budget: int | None) -> bool:
        """Tell whether it leaves as much again to work in, or as much as a call can use."""
        return scheduling.fits(self.backend, budget, size + min(size, 2 * SCRATCH_BYTES))

    def _pack(self, sample: Sample) -> None:
        backend, targets = self.backend, sample.targets
        sample.table = self.table
        if targets.indices is not None:
            sample.table = backend.pack(self.columns(), self.shape, self.format, targets.indices)
        packed = backend.pack_targets(targets, self.format)
        sample.targets = targets._replace(indices=None, packed=packed)


def _fits_float32(column: Array) -> bool:
    """Tell whether float32 holds it exactly."""
    if isinstance(column, np.ndarray) and not column.shape:
        with np.errstate(all="ignore"):
            return np.array_equal(column.astype(np.float32), column, equal_nan=True)
    return np.can_cast(column.dtype, np.float32)
