"""The rows that a score is taken over, and what the losses need to know of their targets."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple, TypeAlias

import numpy as np

from ptxexpr.backends.forests import table_on
from ptxexpr.backends.transfer import to_host
from ptxexpr.cuda import streams
from ptxexpr.data.columns import to_column
from ptxexpr.errors import DataError, InputTypeError
from ptxexpr.ir.program import Floats, Integers
from ptxexpr.losses import statistics
from ptxexpr.losses.reductions import Domain
from ptxexpr.losses.statistics import MEAN, NUM_STATISTICS, RESIDUE, SQUARES, VARIATION, WEIGHT_SUM
from ptxexpr.ops.machine import Format
from ptxexpr.ptx.builder import WARP
from ptxexpr.runtime.backend import LocalBackend
from ptxexpr.runtime.batch import Batch, Table, Targets
from ptxexpr.runtime.plan import ColumnIndices
from ptxexpr.util.lazy import lazy
from ptxexpr.util.strided import Array, Shape, View

# A checked slice; indices from 0; or indices or a mask on a GPU, whose values are not checked.
Index: TypeAlias = range | Integers | View


class Moments(NamedTuple):
    """Holds each target's weighted moments. For equal values the sums are exactly 0."""

    mean: Floats  # rounded
    residue: Floats  # the sum of the values less that mean
    variation: Floats  # their sum of squares about the exact mean


class Summary(ABC):
    """Gives what the losses need to know of the rows' targets.

    Calls ask only `statistics` and `check_targets`. The properties are what those are made
    from, and what a cluster merges.
    """

    exponent: int  # the weights were divided by this power of 2, so that no total overflows
    is_kept = False  # whether later calls use it too, maybe on other streams

    def __init__(self, rows: int, target_shape: Shape) -> None:
        """`target_shape` is () for a y with one value in each row."""
        self.rows, self.target_shape = rows, target_shape
        self._statistics: dict[tuple[LocalBackend, bool, bool], Array] = {}

    @property
    @abstractmethod
    def weight_sum(self) -> float: ...

    @property
    @abstractmethod
    def unchecked_moments(self) -> Moments: ...

    @property
    @abstractmethod
    def squares(self) -> Floats:
        """Each target's weighted sum of squares."""

    @property
    @abstractmethod
    def bounds(self) -> tuple[Floats, Floats]: ...

    def statistics(
        self, backend: LocalBackend, *, moments: bool = True, squares: bool = True
    ) -> Array:
        """Return `losses.statistics` as (targets, NUM_STATISTICS) in a back end's memory.

        WEIGHT_SUM is always there, SQUARES with `squares`, and the rest with `moments`. After a
        fault they are NaN, or else a target of the sample is.
        """
        if (found := self._statistics.get(key := (backend, moments, squares))) is None:
            found = self._statistics.setdefault(key, self._compute(*key))
        if isinstance(found, View):
            streams.use(found)
        return found

    def check_targets(self, domain: Domain) -> None:
        """Refuse targets outside a loss's domain: now, or by a fault in the next `statistics`."""
        if not self.is_within(domain):
            low, high = self._extremes
            raise DataError(f"{domain.rule}, but it goes from {low} to {high}")

    def is_within(self, domain: Domain) -> bool:
        low, high = self._extremes
        return domain.low <= low and high <= domain.high

    @lazy
    def _extremes(self) -> tuple[float, float]:
        return float(np.min(self.bounds)), float(np.max(self.bounds))

    def _checked_moments(self) -> Moments:
        check_spreads(*self.bounds, (moments := self.unchecked_moments).mean)
        return moments

    def _compute(self, backend: LocalBackend, moments: bool, squares: bool) -> Array:
        table = blank_statistics(self.target_shape, self.weight_sum)
        if squares:
            table[:, SQUARES] = self.squares
        if moments:
            table[:, MEAN], table[:, RESIDUE], table[:, VARIATION] = self._checked_moments()
        with backend:
            return table_on(table, backend) if self.is_kept else backend.upload(table)[0]


def check_spreads(low: Floats, high: Floats, mean: Floats) -> None:
    with np.errstate(all="ignore"):
        sizes = np.ravel(np.maximum(high - mean, mean - low))
    for size in sizes[statistics.is_unsquarable(sizes)]:
        raise DataError(
            f"y varies by {size:.3g}, which is too large or too small to square in float64; "
            "rescale it"
        )


def blank_statistics(target_shape: Shape, weight_sum: float) -> Floats:
    """Return `losses.statistics` that have only the WEIGHT_SUM."""
    table = np.zeros((math.prod(target_shape), NUM_STATISTICS))
    table[:, WEIGHT_SUM] = weight_sum
    return table


class Sample(Summary):
    """Holds the targets of some of a store's rows."""

    targets: Targets
    # Once it is resident: a table of just these rows, and the bytes that this has taken.
    table: Table | None = None
    size = 0

    def batch(self, fmt: Format, column_indices: ColumnIndices) -> Batch:
        """Return these columns of its table, with its targets."""
        table = self.table
        assert table
        columns = table.columns(shape := (table.rows,), column_indices)
        return Batch(fmt, shape, columns, column_indices, table, self.targets)


class HostSample(Sample):
    """Has them on the host: those of the rows at `indices`, or else all. Each has some weight."""

    def __init__(self, y: Floats, weights: Floats | None, indices: Integers | None) -> None:
        super().__init__(y.shape[-1], y.shape[:-1])
        self.exponent = 0 if weights is None else int(np.frexp(weights.max())[1])
        self._y, self._weights = y, None if weights is None else np.ldexp(weights, -self.exponent)
        self.targets = Targets(y, self._weights, indices)

    @lazy
    def weight_sum(self) -> float:
        return float(self.rows if self._weights is None else self._about_zero[0].flat[0])

    @lazy
    def unchecked_moments(self) -> Moments:
        mean, totals, (low, high) = np.zeros(self.target_shape), self._about_zero, self.bounds
        with np.errstate(all="ignore"):
            for _ in range(1, statistics.PASSES):
                mean = np.maximum(np.minimum(mean + totals[1] / totals[0], high), low)
                totals = self._totals(mean)
            return Moments(mean, totals[1], statistics.variation(*totals))

    @lazy
    def squares(self) -> Floats:
        return self._about_zero[2, ...]

    @lazy
    def bounds(self) -> tuple[Floats, Floats]:
        return self._y.min(-1), self._y.max(-1)

    @lazy
    def _about_zero(self) -> Floats:
        return self._totals(np.zeros(self.target_shape))

    def _totals(self, centre: Floats) -> Floats:
        """Total `statistics.terms` in the GPU's order, as (3, *targets)."""
        sums = []
        with np.errstate(all="ignore"):
            for first in range(0, self.rows, statistics.SEGMENT_ROWS):
                rows = slice(first, first + statistics.SEGMENT_ROWS)
                y = self._y[..., rows]
                weights = np.ones(1) if self._weights is None else self._weights[rows]
                terms = np.empty((3, *y.shape))
                terms[0], terms[1], terms[2] = statistics.terms(weights, y, centre[..., None])
                sums.append(_warp_sum(terms))
            return sums[0] if len(sums) == 1 else _warp_sum(np.stack(sums, -1))


def _warp_sum(values: Floats) -> Floats:
    """Sum along the last axis as a warp does: by lanes, which are then merged by halves."""
    *others, length = values.shape
    if length % WARP:
        values = np.concatenate([values, np.zeros((*others, -length % WARP))], -1)
    lanes = values.reshape(*others, -1, WARP).sum(-2).T  # in order, as that axis is not the last
    while half := len(lanes) // 2:
        lanes = lanes[:half] + lanes[half:]
    return np.asarray(lanes[0].T)


def no_rows() -> DataError:
    return DataError("there is no row of nonzero weight to score")


def to_index(index: object, count: int, label: str) -> Index:
    """Check a slice, indices or a mask for `count` items, without reading a GPU's memory."""
    if isinstance(index, slice):
        try:
            return range(*index.indices(count))
        except (TypeError, ValueError) as error:
            raise DataError(f"{label} is not a usable slice: {error}") from None
    chosen = to_column(index, label)
    if len(chosen.shape) != 1 or (chosen.shape[0] and chosen.dtype.kind not in "iub"):
        raise InputTypeError(
            f"{label} must be a slice, or a 1-D array of integers or booleans, not a "
            f"{len(chosen.shape)}-D array of {chosen.dtype}"
        )
    if chosen.dtype.kind == "b" and chosen.shape[0] != count:
        raise DataError(f"{label} is a mask of length {chosen.shape[0]}, and not {count}")
    if not chosen.shape[0]:
        return range(0)
    if isinstance(chosen, View):
        return chosen
    if chosen.dtype.kind == "b":
        return chosen.nonzero()[0]
    for extreme in (low := int(chosen.min())), int(chosen.max()):
        if not -count <= extreme < count:
            raise DataError(f"{label} holds {extreme}, which is out of range for {count}")
    indices = chosen.astype(np.int64)
    return np.where(indices < 0, indices + count, indices) if low < 0 else indices


def to_indices(index: object, count: int, label: str) -> Integers:
    """Return the indices, from 0, that NumPy would take for a slice, indices or a mask."""
    return host_indices(to_index(index, count, label), count, label)


def host_indices(index: Index, count: int, label: str) -> Integers:
    """Finish `to_indices`, for what `to_index` has returned."""
    if isinstance(index, View):
        return to_indices(to_host(index), count, label)
    return np.arange(index.start, index.stop, index.step) if isinstance(index, range) else index
