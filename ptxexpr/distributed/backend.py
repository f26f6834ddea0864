"""The back end for a Dataset whose rows are partitioned among workers.

Each worker runs its chunks on a back end of its own, and the client merges their sums in order.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from ptxexpr.backends.chunked_sum import finished
from ptxexpr.backends.transfer import to_host
from ptxexpr.calls.bound import job_for
from ptxexpr.calls.formulas import Formulas
from ptxexpr.calls.group_scorer import Grouping, GroupScorer
from ptxexpr.calls.sampled import Cluster, Sampled
from ptxexpr.calls.scorer import Scorer
from ptxexpr.data.groups import Groups
from ptxexpr.data.schema import CheckedColumns
from ptxexpr.data.store import ColumnStore
from ptxexpr.distributed.broadcast import Broadcast
from ptxexpr.distributed.summary import (
    MergedGroups,
    MergedSummary,
    Selection,
    renumbered,
    summarise,
    summarise_groups,
)
from ptxexpr.errors import host_memory
from ptxexpr.ir.program import Floats, Integers
from ptxexpr.options import Engine, Settings
from ptxexpr.runtime.backend import Backend, Executable
from ptxexpr.runtime.batch import Batch
from ptxexpr.runtime.job import Arguments, Job
from ptxexpr.runtime.plan import ColumnIndices, Plan
from ptxexpr.runtime.sinks import Sink
from ptxexpr.util.lazy import lazy
from ptxexpr.util.strided import Array

if TYPE_CHECKING:
    from ptxexpr.distributed.shards import Shards

R = TypeVar("R")


class PartitionedRows(Cluster):
    def __init__(self, shards: Shards) -> None:
        self.shards = shards

    def run(
        self, call: Sampled, function: Callable[..., R], params: object, *formulas: Formulas
    ) -> R:
        bound = call.bind_on_host(formulas[0], params)
        sample: MergedSummary | MergedGroups
        arguments, rows = bound.arguments, call.rows
        if call.grouping:
            sample = self._groups if rows is None else summarise_groups(self.shards, rows)
            arguments = arguments._replace(groups=call.grouping.on_host(call.store).chosen)
        else:
            sample = self._whole if rows is None else summarise(self.shards, rows)
        backend = DaskBackend(self.shards, sample, bound.column_indices, call.settings)
        make = GroupScorer if call.grouping else _ClusterScorer
        scorer = make(backend, bound.job._replace(cse=True), bound.batch, arguments, sample)
        return function(scorer, params, *formulas)

    @lazy
    def _groups(self) -> MergedGroups:
        return summarise_groups(self.shards, None)

    @lazy
    def _whole(self) -> MergedSummary:
        return summarise(self.shards, None)


class DaskBackend(Backend):
    """Sums over a sample of the rows. Its own batches have none of them."""

    def __init__(
        self,
        shards: Shards,
        sample: MergedSummary | MergedGroups,
        column_indices: ColumnIndices,
        settings: Settings,
    ) -> None:
        self._shards, self.sample, self._places, self._settings = (
            shards,
            sample,
            column_indices,
            settings,
        )

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: Any) -> None:
        pass

    def prepare(self, job: Job, batch: Batch) -> Executable:
        def run(batch: Batch, arguments: Arguments, out: Array | None = None) -> Array:
            task = _Sum(job.unfinished().sink, job.engine, job.cse, job.repeats, arguments)
            parts = self.ask(task, job.ir_plan, self.sample.chunks)
            arguments.progress.advance(job.tasks * self.sample.rows)
            totals = np.max(parts, 0) if job.takes_maximum else self.sample.total(parts, arguments)
            return finished(job, totals, arguments, out)

        return run

    def output_map(self, job: Job, batch: Batch, arguments: Arguments) -> Array:
        return job.ir_plan.encoding().outputs

    def resident(self, job: Job, batch: Batch, extra_bytes: int) -> None:
        return None

    def ask(self, task: _Sum | _FirstRow, plan: Plan, chunks: Selection) -> list[Floats]:
        """Run a task on each of these chunks. The plan is sent to each worker just once."""
        shards = self._shards
        sent = plan.cached(shards.key, lambda: Broadcast(shards.client, plan))
        groups = shards.groups if isinstance(self.sample, MergedGroups) else None
        run = partial(_on_chunk, task, self._places, self._settings, groups)
        return shards.ask(run, sent, chunks)


class _ClusterScorer(Scorer):
    backend: DaskBackend

    def first_row(self) -> Floats:
        first, rows = next(iter(self.backend.sample.chunks.items()))
        [values] = self.backend.ask(_FirstRow(self.arguments), self.job.ir_plan, {first: rows})
        return values.copy()  # as Dask's buffers need not be aligned


class _Sum(NamedTuple):
    sink: Sink
    engine: Engine
    cse: bool
    repeats: int
    arguments: Arguments

    def __call__(self, scorer: Scorer) -> Floats:
        job = scorer.job._replace(
            sink=self.sink,
            engine=self.engine,
            cse=self.cse,
            repeats=self.repeats,
            problems=self.arguments.problems,
        )
        with scorer.backend:
            return to_host(scorer.backend.prepare(job, scorer.batch)(scorer.batch, self.arguments))


class _FirstRow(NamedTuple):
    arguments: Arguments

    def __call__(self, scorer: Scorer) -> Floats:
        with scorer.backend:
            return to_host(scorer.first_row()).astype(np.float64)


def _on_chunk(
    task: _Sum | _FirstRow,
    column_indices: ColumnIndices,
    settings: Settings,
    groups: Groups | None,
    store: ColumnStore,
    plan: Plan,
    rows: Integers | None,
) -> Floats:
    with host_memory():
        store = store.under(settings)
        columns = CheckedColumns(store.columns(), store.schema.column_errors)
        batch = store.batch([columns[index] for index in column_indices], column_indices)
        job = job_for(plan, batch, settings, store)
        if groups is None:
            return task(Scorer.over(store, rows, job, batch, task.arguments))
        store, grouping = renumbered(store, groups.labels), Grouping(task.arguments.groups)
        return task(GroupScorer.within(store, rows, grouping, job, batch, task.arguments))
