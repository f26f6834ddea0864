"""Runs passes whose tasks each take one formula over one group's rows."""

import math
from typing import Any, NamedTuple

import numpy as np

from ptxexpr.backends import transfer
from ptxexpr.backends.chunked import Chunked
from ptxexpr.backends.cpu.backend import CPU
from ptxexpr.calls.scorer import Scorer
from ptxexpr.data.grouped_sample import GroupSummary
from ptxexpr.data.groups import Groups
from ptxexpr.data.store import ColumnStore
from ptxexpr.errors import DataError
from ptxexpr.jit import faults
from ptxexpr.jit.faults import NO_SUCH_GROUP
from ptxexpr.jit.loops import helper
from ptxexpr.losses.builtin import Loss
from ptxexpr.losses.reductions import Reduction
from ptxexpr.losses.statistics import NUM_STATISTICS
from ptxexpr.runtime.backend import LocalBackend
from ptxexpr.runtime.batch import Batch
from ptxexpr.runtime.job import Arguments, Job
from ptxexpr.runtime.sinks import Reduce
from ptxexpr.util.strided import Array, Shape, View, block_part, reshaped


def check_groups(store: ColumnStore | None, keyword: str) -> Groups:
    if store is None or store.groups is None:
        raise DataError(
            f"{keyword} needs a Dataset that has groups; make it as Dataset(X, y, groups=labels), "
            "or of a 3-D X"
        )
    return store.groups


class Grouping(NamedTuple):
    """Says which groups each formula is taken over."""

    chosen: Array | None = None  # as `Groups.choose` gives it; or None for every group

    @staticmethod
    def of(store: ColumnStore | None, labels: object, count: int) -> "Grouping":
        """Check `group=` for so many formulas."""
        return Grouping(check_groups(store, "group").choose(labels, count))

    def on_host(self, store: ColumnStore) -> "Grouping":
        if not isinstance(self.chosen, View):
            return self
        assert store.groups
        return Grouping(store.groups.find(transfer.to_host(self.chosen)))

    def between(self, first: int, stop: int) -> "Grouping":
        """Select a range of the formulas."""
        return self if self.chosen is None else Grouping(transfer.to_host(self.chosen)[first:stop])

    def numbers(self, store: ColumnStore, local: LocalBackend) -> Array | None:
        """Return each formula's group in local memory. A GPU gives a wrong label the empty one."""
        chosen = self.chosen
        with local:
            if not (isinstance(chosen, View) and chosen.device == local.ordinal):
                chosen = self.on_host(store).chosen
                return None if chosen is None else local.upload(transfer.to_host(chosen))[0]
            numbers = local.empty(chosen.shape, np.dtype(np.int32))
            labels, fault = store.device_labels(), local.fault_record()
            wanted = chosen._replace(shape=(*chosen.shape, 1), strides=(*chosen.strides, 0))
            local.parallel_for(_look_up, chosen.shape[0], wanted, labels, numbers, fault)()
        return numbers


class GroupScorer(Scorer):
    """Takes each formula over the group that `arguments.groups` gives it, or else over each group.

    In that case a formula has a task for every group. Each task has its own rows of the totals and
    of the scaling, and may have its own row of the parameters.
    """

    sample: GroupSummary

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.job = self.job._replace(engine="interpreted", cse=False)
        self._repeats = self.sample.group_count if self.arguments.groups is None else 1
        self._statistics: dict[bool, Array] = {}

    @staticmethod
    def within(
        store: ColumnStore,
        rows: object,
        grouping: Grouping,
        job: Job,
        batch: Batch,
        arguments: Arguments,
    ) -> "GroupScorer":
        """Do as `Scorer.over`, with the sample sorted by group."""
        sample = store.grouped(rows, job.budget)
        if sample.table:
            batch = sample.batch(batch.format, batch.column_indices)
        else:
            # Those of a resident batch lack the rows of weight 0.
            columns = store.all_rows(batch.column_indices).columns if store.table else batch.columns
            batch = Batch.of(batch.format, store.shape, columns)._replace(targets=sample.targets)
        if job.budget:
            job = job._replace(budget=job.budget - sample.size)
        local = store.backend if sample.table and job.budget is None else CPU
        batch = batch._replace(groups=sample.ranges)
        arguments = arguments._replace(groups=grouping.numbers(store, local))
        return GroupScorer(Chunked(store.backend), job, batch, arguments, sample, local)

    @property
    def shape(self) -> Shape:
        groups = (self._repeats,) if self.arguments.groups is None else ()
        return self.job.count, *groups, *self.sample.target_shape

    def statistics(self, *, moments: bool = True) -> Array:
        """Give them a row for each target, of each group or else of each formula's group."""
        if (found := self._statistics.get(moments)) is None:
            table, targets = (
                super().statistics(moments=moments),
                math.prod(self.sample.target_shape),
            )
            if (groups := self.arguments.groups) is not None:
                rows = self.sample.group_count + 1, targets * NUM_STATISTICS
                table = take(self.local, reshaped(table, rows), groups)
            count = self._repeats if groups is None else groups.shape[0]
            found = block_part(table, 0, (count * targets, NUM_STATISTICS))
            self._statistics[moments] = found
        return found

    def groups_of(self, formulas: Array) -> Array:
        groups = self.arguments.groups
        assert groups is not None
        taken = take(self.local, reshaped(groups, (*groups.shape, 1)), formulas)
        return reshaped(taken, formulas.shape)

    def scores(self, loss: Loss, setting: float, out: Array) -> Array:
        if size := math.prod(out.shape):
            statistics = self.statistics(moments=loss.uses_variation)
            self._reduce(loss.reduction, None, self.arguments._replace(setting=setting), out, False)
            self.local.finish(loss, reshaped(out, (size,)), statistics)
        return out

    def first_row(self) -> Array:
        """Give 0 for all, as the groups have no row in common to centre predictions on."""
        return self.local.upload(np.zeros(1))[0]

    def _reduce(
        self, reduction: Reduction, loss: Loss | None, arguments: Arguments, out: Array, rare: bool
    ) -> None:
        if not out.shape[0]:
            return
        sink = Reduce(reduction, arguments.scaling is not None, bool(self.sample.target_shape))
        job = self.job._replace(sink=sink, repeats=self._repeats)
        arguments.progress.expect(job.tasks * self.sample.rows)
        shape = job.tasks, math.prod(self.sample.target_shape), reduction.count
        self.backend.prepare(job, self.batch)(self.batch, arguments, reshaped(out, shape))


def take(local: LocalBackend, table: Array, indices: Array) -> Array:
    """Queue a copy of these rows of a matrix. All three are in local memory."""
    if isinstance(table, np.ndarray):
        return table.take(transfer.to_host(indices), 0)
    out = local.empty((indices.shape[0], table.shape[1]), table.dtype)
    local.parallel_for(_take, out.shape[0], table, indices, out, out.shape[1])()
    return out


@helper
def _take(item: int, table: Any, indices: Any, out: Any, width: int) -> None:
    for column in range(width):
        out[item, column] = table[indices[item], column]


@helper
def _look_up(formula: int, wanted: Any, labels: Any, numbers: Any, fault: Any) -> None:
    """Find a formula's label among the sorted ones, by bisection."""
    label, low, high = wanted[formula, 0], 0, len(labels) - 1
    while low < high:
        middle = (low + high) // 2
        if labels[middle] < label:
            low = middle + 1
        else:
            high = middle
    if labels[low] != label:
        low = len(labels)
        faults.report(fault, NO_SUCH_GROUP, formula, 0)
    numbers[formula] = low
