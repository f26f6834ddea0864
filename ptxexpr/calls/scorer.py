"""Runs the passes over a sample's rows that scores, gradients and fits take."""

import copy
from collections.abc import Hashable
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ptxexpr.backends import transfer
from ptxexpr.backends.deduplicated import Deduplicated
from ptxexpr.data.sample import Summary
from ptxexpr.data.store import ColumnStore
from ptxexpr.ir.program import Floats
from ptxexpr.losses.builtin import Loss, Normalizers
from ptxexpr.losses.gram import Gram, Problems
from ptxexpr.losses.reductions import Reduction
from ptxexpr.runtime.backend import Backend, Executable
from ptxexpr.runtime.batch import Batch
from ptxexpr.runtime.job import Arguments, Job
from ptxexpr.runtime.plan import Plan
from ptxexpr.runtime.sinks import Reduce
from ptxexpr.util.strided import Array, reshaped

_MAX_EXECUTABLES = 16


class Scorer:
    """Holds formulas that are bound to a sample of a Dataset, and their executables."""

    def __init__(
        self,
        backend: Backend,
        job: Job,
        batch: Batch,
        arguments: Arguments,
        sample: Summary,
        executables: dict[Hashable, Executable] | None = None,
    ) -> None:
        self.backend, self.job, self.batch = backend, job, batch
        self.arguments, self.sample = arguments, sample
        self.executables = {} if executables is None else executables

    @staticmethod
    def over(
        store: ColumnStore, rows: object, job: Job, batch: Batch, arguments: Arguments
    ) -> "Scorer":
        """Narrow a batch of the whole store to the sample that `rows=` names."""
        sample = store.sample(rows, job.budget)
        if sample.table:
            batch = batch.in_table(sample.table, batch.column_indices)
        else:
            batch = Batch.of(batch.format, batch.shape, batch.columns)
        job = job._replace(budget=job.budget and job.budget - sample.size)
        batch = batch._replace(targets=sample.targets)
        return Scorer(Deduplicated(store.backend), job, batch, arguments, sample)

    @property
    def parameters(self) -> Floats:
        """The values that the formulas are scored with: (formulas or 1, parameters)."""
        return transfer.to_host(self.arguments.parameters)

    def under(self, plan: Plan, parameters: Floats, *, cse: bool = False) -> Self:
        """Return a scorer for as many other formulas, over the same columns."""
        other = copy.copy(self)
        other.job, other.executables = self.job._replace(plan=plan, cse=cse), {}
        other.arguments = self.arguments._replace(parameters=parameters)
        return other

    def normalizers(self, loss: Loss) -> Normalizers:
        variation = self.sample.moments.variation if loss.uses_variation else None
        return Normalizers(self.sample.weight_sum, variation)

    def scores(self, loss: Loss, setting: float) -> Array:
        """Queue a pass that gives finished scores, (formulas, *targets), wherever it runs."""
        parameters, progress = self.arguments.parameters, self.arguments.progress
        arguments = Arguments(parameters, setting, None, self.normalizers(loss), None, progress)
        shape = self.job.count, *self.sample.target_shape
        return reshaped(self._reduce(loss.reduction, loss, arguments, False), shape)

    def totals(
        self, reduction: Reduction, setting: float, scaling: Floats | None, *, rare: bool = False
    ) -> Floats:
        """Return (formulas, *targets, totals). A `rare` pass is not worth compiling for.

        `scaling` is for `rescale`: (formulas, *targets, 4).
        """
        shape = self.job.count, *self.sample.target_shape
        if scaling is not None and self.job.count:
            scaling = np.require(scaling.reshape(self.job.count, -1, 4), requirements=["C", "W"])
        arguments = self.arguments._replace(setting=setting, scaling=scaling)
        totals = transfer.to_host(self._reduce(reduction, None, arguments, rare))
        return totals.reshape(*shape, reduction.count)

    def first_row(self) -> Floats:
        """Return each formula's prediction on the sample's first row."""
        job, batch = self.job._replace(engine="interpreted"), self.batch.first_row()
        values = np.empty(job.result_shape(batch), batch.format.dtype)
        with self.backend:
            self.backend.prepare(job, batch)(batch, Arguments(self.arguments.parameters), values)
        return values.reshape(job.count).astype(np.float64)

    def output_map(self) -> NDArray[np.int32]:
        with self.backend:
            return self.backend.output_map(self.job, self.batch)

    def products(self, gram: Gram, problems: Problems, setting: float = 0.0) -> Floats:
        """Return the problems' sums. The plan must be of derivatives."""
        job = self.job._replace(sink=gram, problems=problems)
        arguments = self.arguments._replace(
            parameters=problems.parameters, setting=setting, problems=problems
        )
        with self.backend:
            return transfer.to_host(self.backend.prepare(job, self.batch)(self.batch, arguments))

    def _reduce(
        self, reduction: Reduction, loss: Loss | None, arguments: Arguments, rare: bool
    ) -> Array:
        if not self.job.count:
            return np.empty(0)
        key = reduction, arguments.scaling is not None, loss, rare
        arguments.progress.expect(self.job.count * self.sample.rows)
        with self.backend:
            if (executable := self.executables.get(key)) is None:
                sink = Reduce(reduction, key[1], bool(self.sample.target_shape))
                engine = "interpreted" if rare else self.job.engine
                job = self.job._replace(sink=sink, engine=engine, loss=loss)
                executable = self.backend.prepare(job, self.batch)
                if len(self.executables) < _MAX_EXECUTABLES:
                    self.executables[key] = executable
            return executable(self.batch, arguments)
