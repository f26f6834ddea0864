"""Where a Dataset's numbers are: in a table on its back end, or wherever the caller has them."""

import contextlib
import copy
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from ptxexpr.backends import packing, scheduling
from ptxexpr.backends.forests import kept_on
from ptxexpr.backends.gpu import gather
from ptxexpr.backends.gpu.rows import Selection, SourceTargets
from ptxexpr.backends.selection import choose_backend
from ptxexpr.cuda import copies, discovery, streams
from ptxexpr.data.binding import Binding
from ptxexpr.data.chosen_rows import ChosenRows
from ptxexpr.data.device_sample import DeviceSample, Resident
from ptxexpr.data.grouped_sample import GroupedSample, SortedRows
from ptxexpr.data.groups import Groups
from ptxexpr.data.sample import (
    HostSample,
    Index,
    Sample,
    host_indices,
    no_rows,
    to_index,
    to_indices,
)
from ptxexpr.data.schema import Schema
from ptxexpr.data.snapshots import copy_of
from ptxexpr.data.targets import GivenTargets, HostTargets
from ptxexpr.errors import OptionError
from ptxexpr.ir.program import Integers
from ptxexpr.ops.machine import FLOAT32, FLOAT64, Format
from ptxexpr.options import Settings
from ptxexpr.runtime.backend import LocalBackend
from ptxexpr.runtime.batch import Batch, GroupRanges, PackedTargets, Table
from ptxexpr.runtime.job import SCRATCH_BYTES
from ptxexpr.runtime.plan import ColumnIndices
from ptxexpr.util.chunks import broadcast_to
from ptxexpr.util.fifo_cache import FifoCache
from ptxexpr.util.lazy import lazy
from ptxexpr.util.progress import SILENT, Progress
from ptxexpr.util.strided import Array, View, with_leading_axis

_MAX_BINDINGS = 16
_FEW_BYTES = 2**20  # so few are sooner taken than asked about, as a GPU is slow to tell its room


class Contents(NamedTuple):
    """What a Dataset was made of."""

    schema: Schema
    read: Callable[[], Sequence[Array]]  # the columns as they are now
    targets: GivenTargets | HostTargets
    home: int | None = None  # the GPU that the columns came from, which gets the results
    groups: Groups | None = None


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
        self.schema, self._read, targets, self.home, self.groups = contents
        self.target_shape = targets.target_shape  # None if there is no y
        self.shape = shape = self.schema.shape
        self.rows, self.format, self.backend = math.prod(shape), fmt, backend
        self.budget = budget  # that is left for the calls
        self.table: Table | None = None
        self.bindings: FifoCache[Hashable, Binding] = FifoCache(_MAX_BINDINGS)
        self.token = object()  # stands for it in caches, which must not keep it alive
        self._batches: FifoCache[ColumnIndices, Batch] = FifoCache(_MAX_BINDINGS)
        self._weighted: FifoCache[ColumnIndices, tuple[Batch, Sample]] = FifoCache(_MAX_BINDINGS)
        self._converted: ColumnStore | None = None
        self._grouped: GroupedSample | None = None  # of all the rows, once it is resident
        self._sorted_table: tuple[Table, GroupRanges] | None = None

        columns = self._read()
        self.width = len(columns)
        self._narrowed = fmt is FLOAT32 and not all(map(_fits_float32, columns))
        size = Table.bytes_for(self.width, self.rows, fmt)
        with backend:
            if isinstance(targets, GivenTargets) and not self._can_adopt(targets, size):
                targets = targets.to_host()
            if isinstance(targets, HostTargets):
                self.host_targets = targets
                self._whole = self._among(None)
                size += self._bytes_for(self._whole)
            if isinstance(targets, GivenTargets) or (may_copy and self._fits(size, budget)):
                self.table = packing.pack_in_chunks(backend, columns, shape, fmt, budget, progress)
                own = self.table.columns(shape, range(self.width))
                self._read = lambda: own
                if isinstance(targets, GivenTargets):
                    size += self._adopt(targets)
                elif self._whole:
                    self._pack(self._whole)
                    backend.synchronize()  # as other streams will read it
                self.budget = None if budget is None else budget - size
        if self._whole:
            self._whole.is_kept = True

    @lazy
    def host_targets(self) -> HostTargets:
        """The targets and the weights, downloaded if only the GPU has them."""
        device, table, targets, shape = self._resident
        with device, streams.detached(device):
            return HostTargets.download(targets, shape, table.rows)

    def columns(self) -> Sequence[Array]:
        """Return every column, in the whole shape. A streamed store reads them anew."""
        columns = self._read()
        return columns if self.table else [broadcast_to(column, self.shape) for column in columns]

    def under(self, settings: Settings) -> "ColumnStore":
        """Return the data in the dtype and on the device that a call names. One copy is kept."""
        if not (settings.format or settings.device):
            return self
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
        contents = Contents(self.schema, self._read, self.host_targets, self.home, self.groups)
        with keeping(backend) if may_copy else contextlib.nullcontext():
            other = ColumnStore(contents, fmt, backend, self.budget, may_copy=may_copy)
        self._converted = other
        return other

    def snapshot(self, column_indices: ColumnIndices) -> "ColumnStore":
        """Return a store that streams a copy of these columns, and has no others and no targets."""
        unused = np.zeros((), self.format.dtype)
        columns = [
            copy_of(x) if i in column_indices else unused for i, x in enumerate(self._read())
        ]
        contents = Contents(self.schema, lambda: columns, HostTargets(), self.home)
        return ColumnStore(contents, self.format, self.backend, self.budget, may_copy=False)

    def batch(self, columns: Sequence[Array], column_indices: ColumnIndices) -> Batch:
        """Make a batch of all the rows of some of its columns."""
        if self.table:
            return Batch(self.format, self.shape, columns, column_indices, self.table)
        return Batch.of(self.format, self.shape, columns)

    def all_rows(self, column_indices: ColumnIndices) -> Batch:
        """Return these columns of a store that has a table."""
        if (batch := self._batches.get(column_indices)) is None:
            assert self.table
            batch = self.batch(self.table.columns(self.shape, column_indices), column_indices)
            self._batches.put(column_indices, batch)
        return batch

    def resident(self, column_indices: ColumnIndices) -> tuple[Batch, Sample]:
        """Do as `all_rows`, but for the rows that have weight, and with their targets."""
        if (found := self._weighted.get(column_indices)) is None:
            sample = self.sample(None, None)
            found = sample.batch(self.format, column_indices), sample
            self._weighted.put(column_indices, found)
        return found

    def sample(self, rows: object, budget: int | None) -> Sample:
        """Select the rows that `rows=` names, and pack them if there is room."""
        index = None if rows is None else to_index(rows, self.rows, "rows")
        if (whole := self._whole) is None:
            raise no_rows()
        if index is None:
            return whole
        with self.backend:
            if self._is_for_gpu(index) and (sample := self._on_gpu(index, whole, budget)):
                return sample
            if (sample := self._among(host_indices(index, self.rows, "rows"))) is None:
                raise no_rows()
            if self.table and self._fits(size := self._bytes_for(sample), budget):
                self._pack(sample)
                sample.size = size
        return sample

    def select(self, rows: object) -> Sample | None:
        """Select those of the rows that have weight, for the host; return None if none has."""
        if rows is None and not isinstance(self._whole, DeviceSample):
            return self._whole
        return self._among(None if rows is None else to_indices(rows, self.rows, "rows"))

    def targets_at(self, chosen: ChosenRows) -> tuple[Array, Array | None]:
        """Return these rows' y, as (targets, rows) with dense rows, and their weights as given."""
        if not (self._whole and self._is_for_gpu(chosen.indices)):
            (y, weights), indices = self.host_targets, chosen.on_host()
            assert y is not None
            return np.atleast_2d(y).take(indices, 1), None if weights is None else weights[indices]
        device, _, (all_y, interleaved, factors), _ = self._resident
        selection = chosen.on_device(device)
        source = with_leading_axis(factors) if factors else all_y._replace(shape=(0, self.rows))
        assert isinstance(source, View)
        table = gather.empty_table(device, source.shape[0], selection.rows, FLOAT64)
        packed = selection.take(device, source, table, SourceTargets(all_y, interleaved))
        own = packed._replace(shape=(all_y.shape[0], selection.rows))
        return own, factors and table.columns((selection.rows,), [0])[0]

    # Groups

    def grouped(self, rows: object, budget: int | None) -> GroupedSample:
        """Do as `sample`, but sort the rows by group. Only without a budget is their copy kept."""
        if rows is None and self._grouped:
            return self._grouped
        sample = self._all_sorted if rows is None else self.select_grouped(rows)
        if sample is None:
            raise no_rows()
        backend, count = self.backend, sample.targets.rows
        size = self._target_bytes(count) + self._copy_bytes(count) + sample.ranges.starts.nbytes
        with backend:
            if not (self.table and self._fits(size, budget)):
                return sample
            sample, is_kept = copy.copy(sample), rows is None and budget is None
            with keeping(backend) if is_kept else contextlib.nullcontext():
                self._pack(sample)
                sample.ranges = sample.ranges.on(backend.upload(sample.ranges.starts)[0])
        if is_kept:
            self._grouped = sample
        else:
            sample.size = size
        return sample

    def select_grouped(self, rows: object) -> GroupedSample | None:
        """Do as `select`, but sort the rows by group."""
        (y, weights), groups = self.host_targets, self.groups
        assert y is not None and groups
        if not len((chosen := SortedRows.of(groups, self.weighted(rows))).indices):
            return None
        return GroupedSample(y, weights, chosen, self.tile_rows)

    def weighted(self, rows: object) -> Integers:
        """List those of the rows that have weight."""
        _, weights = self.host_targets
        indices = to_indices(slice(None) if rows is None else rows, self.rows, "rows")
        return indices if weights is None else indices[weights[indices] != 0]

    @lazy
    def sorted_rows(self) -> SortedRows:
        """All the rows, whatever their weights."""
        assert self.groups
        return SortedRows.of(self.groups, None)

    def sorted_table(self, rows: SortedRows) -> tuple[Table, GroupRanges] | None:
        """Copy these rows by group, if there is room. The copy of `sorted_rows` is kept."""
        backend, is_kept = self.backend, rows is self.sorted_rows
        if is_kept and self._sorted_table:
            return self._sorted_table
        indices, _, ranges = rows.padded(self.tile_rows)
        if not (self.table and self._fits(self._copy_bytes(len(indices)), None)):
            return None
        with keeping(backend) if is_kept else contextlib.nullcontext():
            table = self._take(indices)
            ranges = ranges.on(backend.upload(ranges.starts)[0])
        if is_kept:
            self._sorted_table = table, ranges
        return table, ranges

    @property
    def tile_rows(self) -> int:
        return self.backend.tile_bytes // self.format.dtype.itemsize

    @lazy
    def _all_sorted(self) -> GroupedSample | None:
        if sample := self.select_grouped(None):
            sample.is_kept = True
        return sample

    def device_labels(self) -> View:
        """Return the groups' labels, which are integers, as int64 on the store's GPU."""
        streams.use(labels := self._device_labels)
        return labels

    @lazy
    def _device_labels(self) -> View:
        assert self.groups
        labels = kept_on(self.groups.labels.astype(np.int64), self.backend)
        assert isinstance(labels, View)
        return labels

    # Targets on a GPU

    def _can_adopt(self, given: GivenTargets, table_bytes: int) -> bool:
        """Tell whether the GPU has the targets, and room for them however many rows count."""
        if not (self.rows and given.is_on(self.backend.ordinal)):
            return False
        size = table_bytes + 2 * self._target_bytes(self.rows)
        size += 0 if given.weights is None else self._copy_bytes(self.rows)
        return self._fits(size, self.budget)

    def _adopt(self, given: GivenTargets) -> int:
        """Check and pack the targets on the table's GPU; return the bytes that they keep."""
        assert self.table and self.target_shape is not None
        device = discovery.SYSTEM.device(self.backend.ordinal or 0)
        targets, largest = given.to_device(device), 1.0
        self._resident = Resident(device, self.table, targets, self.target_shape)
        selection = Selection.of(device, range(self.rows), self.rows)
        if targets.weights:
            selection, largest = selection.compacted(device, targets.weights).counted(device)
        self._whole = whole = DeviceSample(self._resident, selection) if selection.rows else None
        if not np.isfinite([largest, *np.ravel(whole.bounds if whole else 0)]).all():
            given.to_host()  # which finds the first bad row, and raises
        if targets.weights is None:
            del self._resident  # as the packed targets will serve
            return self._target_bytes(self.rows)
        size = self._target_bytes(self.rows) + self._target_bytes(selection.rows)
        return size + (self._copy_bytes(selection.rows) if selection.rows < self.rows else 0)

    @lazy
    def _resident(self) -> Resident:
        """The rows on the table's GPU. With weights, that takes a copy of y that has them all."""
        whole, device = self._whole, discovery.SYSTEM.device(self.backend.ordinal or 0)
        assert self.table and whole and whole.targets.packed
        if whole.targets.weights is None:
            values = whole.targets.packed.values
            assert isinstance(values, View)
            y = values._replace(shape=(whole.targets.count, values.shape[1]))
            targets = SourceTargets(y, self.format is FLOAT32)
        else:
            all_y, weights = self.host_targets
            assert all_y is not None and weights is not None
            with streams.detached(device):
                y, factors = copies.to_device_together(device, np.atleast_2d(all_y), weights)
            targets = SourceTargets(y, False, factors)
        return Resident(device, self.table, targets, whole.target_shape)

    def _is_for_gpu(self, index: Index) -> bool:
        """Tell whether the GPU should select these rows."""
        ordinal, is_on_device = self.backend.ordinal, isinstance(index, View)
        if self.table is None or ordinal is None:
            return False
        if isinstance(index, View) and index.device != ordinal:
            return False
        assert self._whole
        if self._whole.targets.weights is None:  # the host has none that the GPU lacks
            return True
        return self.budget is None and (is_on_device or not streams.may_wait())

    def _on_gpu(self, index: Index, whole: Sample, budget: int | None) -> Sample | None:
        """Select rows without the host's seeing them; return None if there is no room."""
        device, _, targets, _ = source = self._resident
        selection = Selection.of(device, index, self.rows)
        if selection.is_mask or targets.weights:
            selection = selection.compacted(device, targets.weights)
            if streams.may_wait() and (selection.is_mask or whole.rows < self.rows):
                selection, _ = selection.counted(device)
        if not selection.rows:
            raise no_rows()
        size = self._target_bytes(selection.rows) + self._copy_bytes(selection.rows)
        if (budget is not None or size > _FEW_BYTES) and not self._fits(size, budget):
            return None
        sample = DeviceSample(source, selection, whole)
        sample.size = size
        return sample

    # Targets on the host

    def _among(self, indices: Integers | None) -> Sample | None:
        y, weights = self.host_targets
        if y is None:
            return None
        if (
            weights is not None
            and not (chosen := weights[... if indices is None else indices]).all()
        ):
            indices = chosen.nonzero()[0] if indices is None else indices[chosen != 0]
        if indices is not None:
            y, weights = y.take(indices, -1), None if weights is None else weights[indices]
        return HostSample(y, weights, indices) if y.size else None

    def _bytes_for(self, sample: Sample | None) -> int:
        if sample is None:
            return 0
        size = self._target_bytes(sample.rows)
        return size if sample.targets.indices is None else size + self._copy_bytes(sample.rows)

    def _target_bytes(self, rows: int) -> int:
        return PackedTargets.bytes_for(rows, math.prod(self.target_shape or ()))

    def _copy_bytes(self, rows: int) -> int:
        """Count a table of so many of the rows, and their indices."""
        tables = 2 if self.backend.ordinal is None else 1  # as NumPy gathers into temporaries
        return tables * Table.bytes_for(self.width, rows, self.format) + 8 * rows

    def _fits(self, size: int, budget: int | None) -> bool:
        """Tell whether it leaves as much again to work in, or as much as a call can use."""
        return scheduling.fits(self.backend, budget, size + min(size, 2 * SCRATCH_BYTES))

    def _take(self, indices: Integers) -> Table:
        """Copy these rows of its table."""
        assert self.table
        columns = self.table.columns(shape := (self.rows,), range(self.width))
        return self.backend.pack(columns, shape, self.format, indices)

    def _pack(self, sample: Sample) -> None:
        backend, targets = self.backend, sample.targets
        sample.table = self.table
        if targets.indices is not None:
            sample.table = self._take(targets.indices)
        packed = backend.pack_targets(targets, self.format)
        sample.targets = targets._replace(indices=None, packed=packed)


def keeping(backend: LocalBackend) -> contextlib.AbstractContextManager[None]:
    """Enclose the making of what later calls will read, so that no capture leaves it empty."""
    if backend.ordinal is None:
        return contextlib.nullcontext()
    return streams.detached(discovery.SYSTEM.device(backend.ordinal))


def _fits_float32(column: Array) -> bool:
    """Tell whether float32 holds it exactly."""
    if isinstance(column, np.ndarray) and not column.shape:
        with np.errstate(all="ignore"):
            return np.array_equal(column.astype(np.float32), column, equal_nan=True)
    return np.can_cast(column.dtype, np.float32)
