"""Runs the passes over a sample's rows that scores, gradients and fits take."""

import copy
import math
from collections.abc import Hashable
from typing import Self

import numpy as np

from ptxexpr.backends import transfer
from ptxexpr.backends.cpu.backend import CPU
from ptxexpr.backends.deduplicated import Deduplicated
from ptxexpr.calls.formulas import Prepared
from ptxexpr.cuda import streams
from ptxexpr.data.sample import Summary
from ptxexpr.data.store import ColumnStore
from ptxexpr.ir.trees import Forest
from ptxexpr.losses.builtin import Loss
from ptxexpr.losses.reductions import Reduction
from ptxexpr.runtime.backend import Backend, Executable, LocalBackend
from ptxexpr.runtime.batch import Batch
from ptxexpr.runtime.job import Arguments, Job
from ptxexpr.runtime.plan import AnyPlan
from ptxexpr.runtime.sinks import Reduce, Store
from ptxexpr.util.progress import SILENT
from ptxexpr.util.strided import Array, Shape, View, block_part, reshaped

_MAX_EXECUTABLES = 16
_DOUBLE = np.dtype(np.float64)


class Scorer:
    """Holds formulas that are bound to a sample of a Dataset, and their executables."""

    def __init__(
        self,
        backend: Backend,
        job: Job,
        batch: Batch,
        arguments: Arguments,
        sample: Summary,
        local: LocalBackend = CPU,
        executables: dict[Hashable, Executable] | None = None,
    ) -> None:
        """`local` has what is kept for each formula between passes, and runs the loops over it."""
        self.backend, self.job, self.batch = backend, job, batch
        self.arguments, self.sample, self.local = arguments, sample, local
        self.executables = {} if executables is None else executables

    @staticmethod
    def of(store: ColumnStore, rows: object, prepared: Prepared, arguments: Arguments) -> "Scorer":
        """Resume the passes over a store that has a table, with the executables of earlier ones."""
        (job, column_indices, executables), backend = prepared, store.backend
        if rows is None:
            batch, sample = store.resident(column_indices)
            local = backend if job.budget is None else CPU
            return Scorer(Deduplicated(backend), job, batch, arguments, sample, local, executables)
        scorer = Scorer.over(store, rows, job, store.all_rows(column_indices), arguments)
        if scorer.batch.table and job.budget is None:
            scorer.executables = executables
        return scorer

    @staticmethod
    def over(
        store: ColumnStore, rows: object, job: Job, batch: Batch, arguments: Arguments
    ) -> "Scorer":
        """Narrow a batch of the whole store to the sample that `rows=` names."""
        sample = store.sample(rows, job.budget)
        if sample.table:
            batch = sample.batch(batch.format, batch.column_indices)
        else:
            batch = Batch.of(batch.format, batch.shape, batch.columns)
            batch = batch._replace(targets=sample.targets)
        if job.budget:
            job = job._replace(budget=job.budget - sample.size)
        local = store.backend if sample.table and job.budget is None else CPU
        return Scorer(Deduplicated(store.backend), job, batch, arguments, sample, local)

    def under(
        self, plan: AnyPlan, parameters: Array, *, cse: bool = False, forest: Forest | None = None
    ) -> Self:
        """Return a scorer for as many other formulas, over the same columns."""
        other = copy.copy(self)
        other.job, other.executables = self.job._replace(plan=plan, cse=cse), {}
        other.arguments = self.arguments._replace(
            parameters=parameters, forest=forest or self.arguments.forest
        )
        return other

    def widened(self, passes: int) -> Self:
        """Make columns of the common subexpressions, if that repays so many passes."""
        backend = self.backend
        found = isinstance(backend, Deduplicated) and backend.widened(self.job, self.batch, passes)
        if not found:
            return self
        other = copy.copy(self)
        (other.job, other.batch), other.executables = found, {}
        return other

    @property
    def shape(self) -> Shape:
        """The shape of its scores."""
        return self.job.count, *self.sample.target_shape

    def groups_of(self, formulas: Array) -> Array:
        """Return `Problems.groups` for these formulas. Both are in local memory."""
        return self.local.empty((0,), np.dtype(np.int32))

    def empty(self, shape: Shape) -> Array:
        """Allocate float64 in local memory. Like the passes, this needs `with scorer.backend:`."""
        return self.local.empty(shape, _DOUBLE)

    def matrices(self, rows: int, *widths: int) -> list[Array]:
        """Allocate matrices of these widths as one block."""
        block, matrices, start = self.empty((rows * sum(widths),)), [], 0
        for width in widths:
            matrices.append(block_part(block, start, (rows, width)))
            start += rows * width
        return matrices

    def statistics(self, *, moments: bool = True) -> Array:
        """Return `losses.statistics` of the targets, in local memory."""
        return self.sample.statistics(self.local, moments=moments)

    def scores(self, loss: Loss, setting: float, out: Array) -> Array:
        """Queue a pass that fills `out`, (formulas, *targets), with finished scores."""
        given = self.arguments
        statistics = self.sample.statistics(self.local, moments=loss.uses_variation, squares=False)
        arguments = Arguments(
            given.parameters, setting, None, statistics, None, given.progress, given.forest
        )
        self._reduce(loss.reduction, loss, arguments, out, False)
        return out

    def totals(
        self, reduction: Reduction, setting: float, scaling: Array, *, rare: bool = False
    ) -> Array:
        """Queue a pass that gives (formulas × targets, totals), after `rescale` by `scaling`.

        That is (formulas × targets, 4). A pair whose slope is NaN may be skipped, and a `rare`
        pass skips nearly all, so that it is not worth compiling or optimising for.
        """
        pairs, targets = scaling.shape[0], math.prod(self.sample.target_shape)
        out, scaling = (
            self.empty((pairs, reduction.count)),
            reshaped(scaling, (pairs // targets, targets, 4)),
        )
        arguments = self.arguments._replace(setting=setting, scaling=scaling)
        self._reduce(reduction, None, arguments, out, rare)
        return out

    def may_need(self, scaling: Array) -> bool:
        """Tell whether `totals` may find a pair not to skip. Look only if that is worth a wait."""
        is_long = self.job.plan.nodes * self.sample.rows > self.local.poll_work
        if isinstance(scaling, View) and not (is_long and streams.may_wait()):
            return True
        return not np.isnan(transfer.to_host(scaling)[:, 0]).all()

    def first_row(self) -> Array:
        """Queue each formula's prediction on the sample's first row: (formulas,)."""
        batch, count = self.batch.first_row(), self.job.count
        values = self.local.empty((count, *batch.shape), batch.format.dtype)
        if count:
            if (executable := self.executables.get(Store)) is None:
                backend = self.local if self.local.ordinal is not None else self.backend
                executable = backend.prepare(self.job._replace(engine="interpreted"), batch)
                self.executables[Store] = executable
            executable(batch, self.arguments._replace(progress=SILENT), values)
        return reshaped(values, (count,))

    def _reduce(
        self, reduction: Reduction, loss: Loss | None, arguments: Arguments, out: Array, rare: bool
    ) -> None:
        if not (count := out.shape[0] and self.job.count):
            return
        rows, targets = self.sample.rows, self.sample.target_shape
        key = reduction, loss, rare, rows
        arguments.progress.expect(count * rows)
        if (executable := self.executables.get(key)) is None:
            job = self.job._replace(sink=Reduce(reduction, not loss, bool(targets), loss))
            job = job._replace(engine="interpreted", cse=False) if rare else job
            executable = self.backend.prepare(job, self.batch)
            if len(self.executables) >= _MAX_EXECUTABLES:
                self.executables.clear()
            self.executables[key] = executable
        shape = count, targets[0] if targets else 1, reduction.count
        executable(self.batch, arguments, reshaped(out, shape))
