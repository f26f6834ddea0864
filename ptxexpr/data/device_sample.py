"""Samples that are selected, packed and summarised on the GPU that holds their Dataset."""

import functools
from typing import NamedTuple

from ptxexpr.backends.forests import table_on
from ptxexpr.backends.gpu import gather, rows
from ptxexpr.backends.gpu.backend import backend_of
from ptxexpr.backends.gpu.rows import Selection, SourceTargets
from ptxexpr.cuda import copies, mapped, streams
from ptxexpr.cuda.device import Device
from ptxexpr.data.sample import Moments, Sample, blank_statistics
from ptxexpr.ir.program import Floats
from ptxexpr.losses.reductions import Domain
from ptxexpr.losses.statistics import MEAN, PASSES, RESIDUE, SQUARES, VARIATION, WEIGHT_SUM
from ptxexpr.ops.machine import FORMATS
from ptxexpr.ptx.statistics import CHECK_DOMAIN, CHECK_RANGE
from ptxexpr.runtime.backend import LocalBackend
from ptxexpr.runtime.batch import Table, Targets
from ptxexpr.util.lazy import lazy
from ptxexpr.util.strided import Array, Shape, View


class Resident(NamedTuple):
    """Describes all the rows of a Dataset that one GPU holds."""

    device: Device
    table: Table
    targets: SourceTargets
    target_shape: Shape


class _Read(NamedTuple):
    statistics: Floats  # (NUM_STATISTICS, *targets)
    bounds: Floats  # (2, *targets)


@functools.lru_cache(maxsize=64)
def _count_only(device: Device, rows: int, target_shape: Shape) -> Array:
    """Return the statistics that all unweighted minibatches of one size share."""
    return table_on(blank_statistics(target_shape, rows), backend_of(device))


class DeviceSample(Sample):
    """Reads its statistics back only if the host asks for them."""

    def __init__(self, source: Resident, selection: Selection, whole: Sample | None = None) -> None:
        """Queue the copying of the selected rows. `whole` is the sample of all that have weight."""
        device, table, targets, target_shape = source
        super().__init__(count := selection.rows, target_shape)
        columns = table.array
        assert isinstance(columns, View)
        self._device, self._format, self._whole = device, FORMATS[columns.dtype], whole
        self._checks = 0
        if whole is None and count == table.rows:  # so the table serves as it is
            columns = columns._replace(shape=(0, columns.shape[1]))
        else:
            table = gather.empty_table(device, columns.shape[0], count, self._format)
        self.table, self._packed = table, selection.take(device, columns, table, targets)
        self._is_plain = is_plain = targets.weights is None and selection.is_counted
        self.targets = Targets.on_device(self._packed, target_shape, count, count * is_plain)

    def check_targets(self, domain: Domain) -> None:
        if self._whole and self._whole.is_within(domain):
            return
        if self.is_kept or streams.may_wait():
            super().check_targets(domain)
        else:
            self._checks, self._statistics = CHECK_DOMAIN[domain], {}

    def _compute(self, backend: LocalBackend, moments: bool, squares: bool) -> Array:
        if self.is_kept or backend.ordinal != self._device.ordinal:
            return super()._compute(backend, moments, squares)
        if self._is_plain and not (moments or squares or self._checks):
            return _count_only(self._device, self.rows, self.target_shape)
        passes, checks = (PASSES, self._checks | CHECK_RANGE) if moments else (1, self._checks)
        with self._device:
            return rows.statistics(self._device, self._packed, self._format, passes, checks)[0]

    @lazy
    def _read(self) -> _Read:
        with (device := self._device):
            arrays = rows.statistics(device, self._packed, self._format, PASSES)
            on_host = [copies.to_host(device, array) for array in arrays]
            mapped.raise_fault(device)
        return _Read(*(array.T.reshape(-1, *self.target_shape) for array in on_host))

    @lazy
    def weight_sum(self) -> float:
        return float(self._read.statistics[WEIGHT_SUM, ...].max())

    @lazy
    def unchecked_moments(self) -> Moments:
        return Moments(*(self._read.statistics[i, ...] for i in (MEAN, RESIDUE, VARIATION)))

    @lazy
    def squares(self) -> Floats:
        return self._read.statistics[SQUARES, ...]

    @lazy
    def bounds(self) -> tuple[Floats, Floats]:
        return self._read.bounds[0, ...], self._read.bounds[1, ...]
