"""Runs the passes over the rows that scores, gradients and fits take."""

import copy
from abc import ABC, abstractmethod
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ptxexpr.backends import chunked, deduplicated
from ptxexpr.backends.chunked_store import predict
from ptxexpr.backends.gpu import gram_launch
from ptxexpr.backends.packing import columns_of
from ptxexpr.data.sample import Sample, Summary
from ptxexpr.data.store import Store
from ptxexpr.fitting import lm_loop
from ptxexpr.ir.program import Floats
from ptxexpr.options import Engine
from ptxexpr.runtime.job import Job, Plan, Question, Request, Table
from ptxexpr.util.chunks import Chunk
from ptxexpr.util.progress import SILENT


class Scorer(ABC):
    """Formulas that are bound to a sample of a Dataset, wherever its rows are."""

    job: Job
    sample: Summary
    shares = True  # whether a total may take memory for each row, to hold common subexpressions

    def under(self, plan: Plan, parameters: Floats) -> Self:
        """For as many formulas, over the same columns."""
        other = copy.copy(self)
        other.job = self.job._replace(plan=plan, parameters=parameters)
        return other

    def total(self, request: Request, *, again: bool = False) -> Floats:
        """(formulas, *targets, totals). `again` is for a rare pass, which is not worth a compile.

        Any scaling in the request has the same axes for the targets.
        """
        shape = self.job.plan.count, *self.sample.targets, request.reduction.count
        if not self.job.plan.count:
            return np.empty(shape)
        return self._total(request, again).reshape(shape)

    @abstractmethod
    def _total(self, request: Request, again: bool) -> Floats: ...

    @abstractmethod
    def first_row(self) -> Floats:
        """Each formula's prediction there."""

    # The rest are for a differentiated plan.

    @abstractmethod
    def outputs(self) -> NDArray[np.int32]: ...

    @abstractmethod
    def products(self, question: Question) -> Floats: ...

    @abstractmethod
    def descend(self, question: Question, effort: lm_loop.LMOptions) -> lm_loop.LMResult: ...


class LocalScorer(Scorer):
    sample: Sample

    def __init__(self, job: Job, store: Store, rows: object, engine: Engine) -> None:
        """The job is over the whole store."""
        self.sample = sample = store.sample(rows, job.budget)
        self._device, self._engine = store.device, engine
        if (table := sample.table) and (table is not job.table or len(job.shape) > 1):
            columns = columns_of(table, (table.rows,), job.places)
            job = job._replace(shape=(table.rows,), columns=columns, table=table)
        elif not table:
            job = job._replace(places=job.plan.in_order, table=None)
        self.job = job._replace(budget=job.budget - sample.size) if job.budget else job

    def first_row(self) -> Floats:
        job, values = self.job, np.empty((self.job.plan.count, 1), self.job.format.dtype)
        if job.table:
            table = Table(job.table.array, 1)
            job = job._replace(shape=(1,), columns=columns_of(table, (1,), job.places), table=table)
        else:
            places = self.sample.observed.places
            corner = np.unravel_index(0 if places is None else places[0], job.shape)
            job = job.part(Chunk(tuple(map(int, corner)), (1,) * len(corner), 0))
        lines = values.reshape(len(values), *job.shape)
        predict(job._replace(progress=SILENT), self._device, "interpreted", lines)
        return values[:, 0].astype(np.float64)

    def _total(self, request: Request, again: bool) -> Floats:
        observed, engine = self.sample.observed, "interpreted" if again else self._engine
        request = request._replace(targets=observed.targets)
        if request.scaling is not None:
            lines = request.scaling.reshape(self.job.plan.count, observed.targets, -1)
            request = request._replace(scaling=np.require(lines, requirements=["C", "W"]))
        total = deduplicated.total if self.shares else chunked.total
        return total(self.job, self._device, engine, request, observed)

    def outputs(self) -> NDArray[np.int32]:
        return self.job.encoding(self._device).outputs

    def products(self, question: Question) -> Floats:
        return gram_launch.products(self.job, self._device, question, self.sample.observed)

    def descend(self, question: Question, effort: lm_loop.LMOptions) -> lm_loop.LMResult:
        return lm_loop.descend(self.job, self._device, question, self.sample.observed, effort)
