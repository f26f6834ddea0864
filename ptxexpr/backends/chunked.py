"""The back end that runs a job of any size on a local one, a chunk of the rows at a time."""

from typing import Any

import numpy as np

from ptxexpr.backends import scheduling
from ptxexpr.backends.chunked_store import ChunkedStore
from ptxexpr.backends.chunked_sum import ChunkedSum
from ptxexpr.runtime.backend import Backend, Executable, LocalBackend
from ptxexpr.runtime.batch import Batch
from ptxexpr.runtime.job import Arguments, Job
from ptxexpr.runtime.sinks import Store
from ptxexpr.util.strided import Array


class Chunked(Backend):
    """Takes batches and results on either side of the bus, and keeps within a job's budget."""

    def __init__(self, inner: LocalBackend) -> None:
        self.inner = inner

    def __enter__(self) -> object:
        return self.inner.__enter__()

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        self.inner.__exit__(kind, error, traceback)

    def prepare(self, job: Job, batch: Batch) -> Executable:
        job = self.inner.choose_engine(job, batch)
        if isinstance(job.sink, Store):
            return ChunkedStore(self.inner, job)
        if batch.targets and batch.targets.packed and job.budget is None:
            return self.inner.prepare(job, batch)
        return ChunkedSum(self.inner, job)

    def output_map(self, job: Job, batch: Batch, arguments: Arguments) -> Array:
        return self.inner.output_map(job, batch, arguments)

    def resident(self, job: Job, batch: Batch, extra_bytes: int) -> tuple[LocalBackend, Job] | None:
        """Shrink the job's scratch memory, if that makes it fit."""
        if not (batch.targets and batch.targets.packed and self.inner.resident(job, batch, 0)):
            return None
        fixed = extra_bytes + self.inner.code_bytes(job, batch)
        for scratch in job.scratch, job.scratch // 16, job.scratch // 256:
            job = job._replace(scratch=scratch)
            size = fixed + self.inner.workspace_bytes(job, batch, Arguments(np.empty((1, 0))))
            if scheduling.fits(self.inner, job.budget, size):
                return self.inner, job
        return None
