"""Merges what the losses need to know of the targets, from chunks of the rows on many workers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ptxexpr.backends.transfer import to_host
from ptxexpr.data.grouped_sample import GroupSummary, GroupTotals
from ptxexpr.data.sample import Moments, Summary, no_rows, to_indices
from ptxexpr.data.store import ColumnStore
from ptxexpr.ir.program import Floats, Integers
from ptxexpr.runtime.job import Arguments
from ptxexpr.util.lazy import lazy

if TYPE_CHECKING:
    from ptxexpr.distributed.shards import Shards

# For each chunk that has any, the indices of its chosen rows; or None for all of them.
Selection: TypeAlias = dict[int, Integers | None]


class _Part(NamedTuple):
    """A chunk's `Summary`."""

    rows: int
    exponent: int
    weight_sum: float
    moments: Moments
    squares: Floats
    bounds: tuple[Floats, Floats]


class MergedGroups(GroupSummary):
    def __init__(self, parts: Sequence[GroupTotals], chunks: Selection) -> None:
        super().__init__(totals := GroupTotals.merge(parts), int(totals.sizes.sum()))
        self.chunks = chunks  # that have rows
        self._shifts = [part.exponents - totals.exponents for part in parts]

    def total(self, sums: Sequence[Any], arguments: Arguments) -> Floats:
        """Add the parts' weighted sums of a pass, in their order, each on its group's scale."""
        tasks, groups = np.arange(len(sums[0])), arguments.groups
        if (problems := arguments.problems) is not None:
            tasks, groups = problems.offsets.searchsorted(tasks, "right") - 1, problems.groups
        own = (
            tasks % self.group_count if groups is None else to_host(groups).take(tasks, mode="clip")
        )
        with np.errstate(all="ignore"):
            pairs = zip(sums, self._shifts, strict=True)
            return np.asarray(sum(np.ldexp(x.T, shifts[own]).T for x, shifts in pairs))


class MergedSummary(Summary):
    def __init__(self, parts: Sequence[_Part], chunks: Selection) -> None:
        super().__init__(sum(part.rows for part in parts), parts[0].squares.shape)
        self._parts, self.chunks = parts, chunks
        self.exponent = max(part.exponent for part in parts)

    def total(self, sums: Sequence[Any], _: Arguments | None = None) -> Floats:
        """Add the parts' weighted sums, in their order."""
        with np.errstate(all="ignore"):
            pairs = zip(sums, self._parts, strict=True)
            return np.asarray(sum(np.ldexp(x, part.exponent - self.exponent) for x, part in pairs))

    @lazy
    def weight_sum(self) -> float:
        return float(self.total([part.weight_sum for part in self._parts]))

    @lazy
    def unchecked_moments(self) -> Moments:
        weight_sums, moments = [p.weight_sum for p in self._parts], [p.moments for p in self._parts]
        with np.errstate(all="ignore"):
            mean = max(self._parts, key=lambda part: (part.exponent, part.weight_sum)).moments.mean
            gaps = [
                weight_sum * (own.mean - mean)
                for weight_sum, own in zip(weight_sums, moments, strict=True)
            ]
            mean = mean + self.total(gaps) / self.weight_sum
            residues, squares = [], []
            for weight_sum, own in zip(weight_sums, moments, strict=True):
                residues.append(own.residue + weight_sum * (own.mean - mean))
                squares.append(own.variation + residues[-1] ** 2 / weight_sum)
            residue = self.total(residues)
            return Moments(mean, residue, self.total(squares) - residue**2 / self.weight_sum)

    @lazy
    def squares(self) -> Floats:
        return self.total([part.squares for part in self._parts])

    @lazy
    def bounds(self) -> tuple[Floats, Floats]:
        lows, highs = zip(*(part.bounds for part in self._parts), strict=True)
        return np.min(lows, 0), np.max(highs, 0)


def summarise(shards: Shards, rows: object) -> MergedSummary:
    """Summarise the rows that `rows=` names."""
    return MergedSummary(*_ask(shards, rows, _part))


def summarise_groups(shards: Shards, rows: object) -> MergedGroups:
    assert shards.groups
    return MergedGroups(*_ask(shards, rows, partial(_group_totals, shards.groups.labels)))


def _ask(shards: Shards, rows: object, function: Callable[..., Any]) -> tuple[list[Any], Selection]:
    """Return the answers of the chunks that have some of these rows with weight, and their rows."""
    chunks: Selection = dict.fromkeys(np.flatnonzero(np.diff(starts := shards.starts)).tolist())
    if rows is not None:
        indices = np.sort(to_indices(rows, int(starts[-1]), "rows"))
        runs = np.split(indices, np.searchsorted(indices, starts[1:-1]))
        chunks = {chunk: run - starts[chunk] for chunk, run in enumerate(runs) if len(run)}
    parts = dict(zip(chunks, shards.ask(function, None, chunks), strict=True))
    if not (counted := [chunk for chunk in chunks if parts[chunk]]):
        raise no_rows()
    return [parts[i] for i in counted], {i: chunks[i] for i in counted}


def _group_totals(
    labels: NDArray[Any], store: ColumnStore, _: None, rows: Integers | None
) -> GroupTotals | None:
    own = renumbered(store, labels).select_grouped(rows)
    return None if own is None else own.totals


def renumbered(store: ColumnStore, labels: NDArray[Any]) -> ColumnStore:
    """Give a chunk's store the groups of all the chunks, before it first sorts its rows."""
    assert store.groups
    store.groups = store.groups.among(labels)
    return store


def _part(store: ColumnStore, _: None, rows: Integers | None) -> _Part | None:
    if (own := store.select(rows)) is None:
        return None
    return _Part(
        own.rows, own.exponent, own.weight_sum, own.unchecked_moments, own.squares, own.bounds
    )
