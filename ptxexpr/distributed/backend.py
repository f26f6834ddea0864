"""Passes over a Dataset whose chunks are on workers. Each takes its sums, which are merged here."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from operator import methodcaller
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.api.dataset import Dataset
from ptxexpr.calls.scorer import LocalScorer, Scorer
from ptxexpr.data.sample import Moments, Summary, no_rows, to_places
from ptxexpr.data.schema import Guarded
from ptxexpr.distributed.broadcast import Broadcast
from ptxexpr.errors import host_memory
from ptxexpr.fitting import lm_loop
from ptxexpr.ir.program import Floats, Integers
from ptxexpr.options import Settings
from ptxexpr.runtime.job import Job, Places, Plan, Question, Request
from ptxexpr.util.lazy import lazy

if TYPE_CHECKING:
    from ptxexpr.distributed.shards import Shards


class _Part(NamedTuple):
    """A chunk's `Summary`."""

    rows: int
    exponent: int
    weight_sum: float
    moments: Moments
    squares: Floats
    bounds: tuple[Floats, Floats]


class _Merged(Summary):
    def __init__(self, parts: Sequence[_Part], chunks: dict[int, Integers | None]) -> None:
        """`chunks` has the places of each part's rows in its chunk, or None for them all."""
        self._parts, self.chunks = parts, chunks
        self.rows, self.targets = sum(part.rows for part in parts), parts[0].squares.shape
        self.exponent = max(part.exponent for part in parts)
        self.weight_sum = float(self.total([part.weight_sum for part in parts]))

    def total(self, sums: Sequence[Any]) -> Floats:
        """Of the parts' weighted sums, in their order."""
        with np.errstate(all="ignore"):
            pairs = zip(sums, self._parts, strict=True)
            return np.asarray(sum(np.ldexp(x, part.exponent - self.exponent) for x, part in pairs))

    @lazy
    def unchecked_moments(self) -> Moments:
        masses, moments = [p.weight_sum for p in self._parts], [p.moments for p in self._parts]
        with np.errstate(all="ignore"):
            level = max(
                self._parts, key=lambda part: (part.exponent, part.weight_sum)
            ).moments.level
            gaps = [
                weight_sum * (own.level - level)
                for weight_sum, own in zip(masses, moments, strict=True)
            ]
            level = level + self.total(gaps) / self.weight_sum
            lefts, squares = [], []
            for weight_sum, own in zip(masses, moments, strict=True):
                lefts.append(own.left + weight_sum * (own.level - level))
                squares.append(own.spread + lefts[-1] ** 2 / weight_sum)
            left = self.total(lefts)
            return Moments(level, left, self.total(squares) - left**2 / self.weight_sum)

    @lazy
    def squares(self) -> Floats:
        return self.total([part.squares for part in self._parts])

    @lazy
    def bounds(self) -> tuple[Floats, Floats]:
        lows, highs = zip(*(part.bounds for part in self._parts), strict=True)
        return np.min(lows, 0), np.max(highs, 0)


class SpreadScorer(Scorer):
    sample: _Merged

    def __init__(
        self, job: Job, places: Places, shards: Shards, rows: object, settings: Settings
    ) -> None:
        """The job's columns have no rows. `places` are theirs in the chunks."""
        self.job, self._places, self._shards, self._settings = job, places, shards, settings
        if rows is not None:
            self.sample = _summarise(shards, _by_chunk(shards.starts, rows))
        elif not isinstance(whole := shards.whole, _Merged):
            chunks = dict.fromkeys(np.flatnonzero(np.diff(shards.starts)).tolist())
            self.sample = shards.whole = _summarise(shards, chunks)
        else:
            self.sample = whole

    def first_row(self) -> Floats:
        first, rows = next(iter(self.sample.chunks.items()))
        return np.asarray(self._ask(methodcaller("first_row"), {first: rows})[0])

    def _total(self, request: Request, again: bool) -> Floats:
        values = self.job.plan.count * self.sample.rows
        self.job.progress.expect(values)
        parts = self._ask(methodcaller("total", request, again=again), self.sample.chunks)
        self.job.progress.advance(values)
        return np.max(parts, 0) if request.reduction.largest else self.sample.total(parts)

    def outputs(self) -> NDArray[np.int32]:
        return self.job.encoding(None).outputs

    def products(self, question: Question) -> Floats:
        # The members bring their own parameters.
        bare = self.under(self.job.plan, self.job.parameters[:1])
        parts = bare._ask(methodcaller("products", question), self.sample.chunks)
        self.job.progress.advance(len(question.members.formulas) * self.sample.rows)
        return self.sample.total(parts)

    def descend(self, question: Question, effort: lm_loop.LMOptions) -> lm_loop.LMResult:
        descending = lm_loop.Descending(self.job, question, effort, self.sample.rows, None)
        return descending.on_host(lambda: self.products(question))

    def _ask(self, call: Callable[[Scorer], Any], chunks: dict[int, Integers | None]) -> list[Any]:
        plan, client = self.job.plan, self._shards.client
        parcel = plan.keep(self._shards.key, lambda: Broadcast(client, plan))
        own = call, self._places, np.array(self.job.parameters), self._settings, self.shares
        return self._shards.ask(functools.partial(_on_chunk, *own), parcel, chunks)


def _by_chunk(starts: Integers, rows: object) -> dict[int, Integers | None]:
    places = np.sort(to_places(rows, int(starts[-1]), "rows"))
    runs = np.split(places, np.searchsorted(places, starts[1:-1]))
    return {chunk: run - starts[chunk] for chunk, run in enumerate(runs) if len(run)}


def _summarise(shards: Shards, chunks: dict[int, Integers | None]) -> _Merged:
    parts = dict(zip(chunks, shards.ask(_part, None, chunks), strict=True))
    if not (counted := [chunk for chunk in chunks if parts[chunk]]):
        raise no_rows()
    return _Merged([parts[i] for i in counted], {i: chunks[i] for i in counted})


def _part(data: Dataset, _: None, rows: Integers | None) -> _Part | None:
    if (own := data._open().choose(rows)) is None:
        return None
    return _Part(
        own.rows, own.exponent, own.weight_sum, own.unchecked_moments, own.squares, own.bounds
    )


def _on_chunk(
    call: Callable[[Scorer], Any],
    places: Places,
    parameters: Floats,
    settings: Settings,
    shares: bool,
    data: Dataset,
    plan: Plan,
    rows: Integers | None,
) -> Any:
    with host_memory():
        store = data._open().under(settings)
        columns = Guarded(store.columns(), data._schema.refusals)
        job = store.job(plan, [columns[place] for place in places], places, parameters, settings)
        scorer = LocalScorer(job, store, rows, settings.engine)
        scorer.shares = shares
        return call(scorer)
