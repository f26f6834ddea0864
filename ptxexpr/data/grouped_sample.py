"""A sample's rows sorted by group, and what the losses need to know of each group's targets."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ptxexpr.backends.forests import kept_on
from ptxexpr.data.groups import Groups
from ptxexpr.data.sample import Moments, Sample, Summary, check_spreads
from ptxexpr.ir.program import Floats, Integers
from ptxexpr.losses import statistics
from ptxexpr.losses.statistics import MEAN, NUM_STATISTICS, RESIDUE, SQUARES, VARIATION, WEIGHT_SUM
from ptxexpr.runtime.backend import LocalBackend
from ptxexpr.runtime.batch import GroupRanges, Targets
from ptxexpr.util.lazy import lazy
from ptxexpr.util.strided import Array, Shape

_EMPTY_EXPONENT = -1100  # of a group without rows; it is below that of any weight


class SortedRows(NamedTuple):
    """Lists rows by group, and otherwise in the order in which they were given."""

    indices: Integers
    sizes: Integers  # (groups,)

    @staticmethod
    def of(groups: Groups, indices: Integers | None) -> "SortedRows":
        """Sort the rows at `indices`, or else all."""
        numbers, count = groups.numbers, len(groups.labels)
        numbers = numbers if indices is None else numbers[indices]
        order = np.argsort(numbers.astype(np.min_scalar_type(count)), kind="stable")
        sizes = np.bincount(numbers, minlength=count)
        return SortedRows(order if indices is None else indices[order], sizes)

    def padded(self, multiple: int) -> tuple[Integers, Integers, GroupRanges]:
        """Repeat each group's last row up to a multiple; also return where the others now are."""
        sizes = self.sizes
        padding, repeats = -sizes % multiple, np.ones(len(self.indices), np.int64)
        repeats[sizes.cumsum()[sizes > 0] - 1] += padding[sizes > 0]
        ranges = GroupRanges.of(np.cumsum(np.concatenate([[0], sizes + padding, [0]])))
        return self.indices.repeat(repeats), repeats.cumsum() - repeats, ranges


class GroupTotals(NamedTuple):
    """Holds arrays of (*targets, groups) or (groups,). An empty group has 0, and NaN for bounds."""

    sizes: Integers
    exponents: Integers  # as in `Summary`, but each group has its own
    weight_sums: Floats
    squares: Floats
    moments: Moments
    low: Floats
    high: Floats

    @staticmethod
    def of(y: Floats, weights: Floats, sizes: Integers, exponents: Integers) -> "GroupTotals":
        """Take the passes of `losses.statistics` over rows that are sorted by group."""
        firsts = (sizes.cumsum() - sizes)[sizes > 0]

        def reduce(how: np.ufunc, values: Floats, blank: float = 0.0) -> Floats:
            result = np.full((*values.shape[:-1], len(sizes)), blank)
            result[..., sizes > 0] = how.reduceat(values, firsts, -1)
            return result

        def totals(centre: Floats) -> list[Floats]:
            terms = statistics.terms(weights, y, centre.repeat(sizes, -1))
            return [reduce(np.add, term) for term in terms]

        low, high = reduce(np.minimum, y, math.nan), reduce(np.maximum, y, math.nan)
        with np.errstate(all="ignore"):
            weight_sums, residue, squares = about_zero = totals(mean := np.zeros_like(low))
            for _ in range(1, statistics.PASSES):
                mean = np.clip(mean + residue / weight_sums, low, high)
                _, residue, squares = totals(mean)
            moments = mean, residue, statistics.variation(weight_sums, residue, squares)
        own = Moments(*(np.where(sizes > 0, each, 0.0) for each in moments))
        return GroupTotals(sizes, exponents, weight_sums, about_zero[2], own, low, high)

    @staticmethod
    def merge(parts: Sequence["GroupTotals"]) -> "GroupTotals":
        """Join those of several parts of the rows."""
        sizes, exponents, weight_sums, squares, moments, low, high = zip(*parts, strict=True)
        exponent, sizes_in_all = np.max(exponents, 0), np.sum(sizes, 0)

        def scaled(arrays: Sequence[Floats]) -> Floats:
            """Stack the parts' weighted sums on one scale, along a last axis."""
            return np.asarray(np.ldexp(np.stack(arrays, -1), (np.array(exponents) - exponent).T))

        means, residues, variations = zip(*moments, strict=True)
        weights, mean_of = scaled(weight_sums), np.stack(means, -1)
        heaviest = np.broadcast_to(weights.argmax(-1), means[0].shape)
        mean, total = np.take_along_axis(mean_of, heaviest[..., None], -1), weights.sum(-1)
        with np.errstate(all="ignore"):
            mean = mean + ((weights * (mean_of - mean)).sum(-1) / total)[..., None]
            gaps = scaled(residues) + weights * (mean_of - mean)
            about_mean = scaled(variations) + np.where(weights > 0, gaps * gaps / weights, 0)
            variation = statistics.variation(total, gaps.sum(-1), about_mean.sum(-1))
        merged = Moments(mean[..., 0], gaps.sum(-1), variation)
        bounds = np.fmin.reduce(low), np.fmax.reduce(high)
        return GroupTotals(sizes_in_all, exponent, total, scaled(squares).sum(-1), merged, *bounds)


class GroupSummary(Summary):
    """Has `statistics` of ((groups + 1) × targets, NUM_STATISTICS), which are NaN without rows.

    The last group stands for a label that a GPU did not find. `rows` is what a group takes on
    average, by which work is measured.
    """

    def __init__(self, totals: GroupTotals, rows: int) -> None:
        self.totals, self.exponent = totals, int(totals.exponents.max())
        self.group_rows, self.group_count = totals.sizes, len(totals.sizes)
        super().__init__(max(rows // self.group_count, 1), totals.low.shape[:-1])

    @property
    def weight_sum(self) -> float:
        return float((self.totals.weight_sums * self.scales).sum())

    @property
    def scales(self) -> Floats:
        """The factor that brings each group's weighted sums to the scale of `exponent`."""
        return np.ldexp(1.0, self.totals.exponents - self.exponent)

    @property
    def unchecked_moments(self) -> Moments:
        return self.totals.moments

    @property
    def squares(self) -> Floats:
        return self.totals.squares

    @lazy
    def bounds(self) -> tuple[Floats, Floats]:
        return np.fmin.reduce(self.totals.low, -1), np.fmax.reduce(self.totals.high, -1)

    def _compute(self, backend: LocalBackend, moments: bool, squares: bool) -> Array:
        totals, has_rows = self.totals, self.group_rows > 0
        if moments:
            low, high, mean = totals.low, totals.high, totals.moments.mean
            check_spreads(low[..., has_rows], high[..., has_rows], mean[..., has_rows])
        shape: Shape = self.group_count + 1, math.prod(self.target_shape), NUM_STATISTICS
        table = np.full(shape, math.nan)
        arrays = totals.weight_sums, totals.squares, *totals.moments
        for column, array in zip((WEIGHT_SUM, SQUARES, MEAN, RESIDUE, VARIATION), arrays):  # noqa: B905
            table[:-1, :, column] = np.atleast_2d(np.where(has_rows, array, math.nan)).T
        table = table.reshape(-1, NUM_STATISTICS)
        with backend:
            return kept_on(table, backend) if self.is_kept else backend.upload(table)[0]


class GroupedSample(GroupSummary, Sample):
    """Pads each group to whole tiles with its last row at weight 0, so no tile has two groups."""

    def __init__(self, y: Floats, weights: Floats | None, rows: SortedRows, multiple: int) -> None:
        """`y` and `weights` are those of all the store's rows."""
        indices, places, self.ranges = rows.padded(multiple)
        own, padded, sizes = np.ones(len(places)), np.zeros(len(indices)), rows.sizes
        exponents = np.where(sizes > 0, 0, _EMPTY_EXPONENT)
        if weights is not None:
            own, firsts = weights[rows.indices], (sizes.cumsum() - sizes)[sizes > 0]
            exponents[sizes > 0] = np.frexp(np.maximum.reduceat(own, firsts))[1]
        padded[places] = own = np.ldexp(own, -exponents.repeat(sizes))
        totals = GroupTotals.of(y.take(rows.indices, -1), own, sizes, exponents)
        super().__init__(totals, len(indices))
        self.targets = Targets(y.take(indices, -1), padded, indices)
