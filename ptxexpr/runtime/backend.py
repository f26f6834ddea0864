"""The interface between a call and the hardware.

A `Backend` turns a job into an `Executable`. `LocalBackend`s own memory and run kernels: the CPU,
or one GPU. The other back ends wrap one, to add chunking, deduplication or a cluster.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ptxexpr.ir.program import Integers
from ptxexpr.losses.builtin import Loss
from ptxexpr.ops.machine import Format
from ptxexpr.runtime.batch import Batch, PackedTargets, Table, Targets
from ptxexpr.runtime.job import Arguments, Job
from ptxexpr.util.chunks import Chunk
from ptxexpr.util.strided import Array, Shape

# Runs one formula, given its columns' addresses, its result's address and its parameters.
Launcher: TypeAlias = Callable[[Sequence[int], int, Sequence[float]], None]


class Executable(Protocol):
    """A job's code and launch geometry, for batches of one form. Threads may share it.

    It holds no data. A local back end's only queues work, and leaves any wait to the caller, or
    to `Arguments.progress` between the launches of a long call. Wrappers wait for the parts that
    they merge on the host.
    """

    def __call__(self, batch: Batch, arguments: Arguments, out: Array | None = None) -> Array:
        """Fill `out`, or else a new array, of the shape that `Job.result_shape` gives.

        For a local back end, `out` is in its memory and each formula's part is dense.
        """


class Backend(Protocol):
    def __enter__(self) -> object:
        """Make its device current. Every other method, and its executables, need that."""

    def __exit__(self, *exception: Any) -> None: ...

    def prepare(self, job: Job, batch: Batch) -> Executable:
        """Compile the job, or find it compiled, for batches of the same form as this one."""

    def output_map(self, job: Job, batch: Batch, arguments: Arguments) -> Array:
        """Say which output of a formula each result column is, or 0 if none: (formulas, width)."""

    def resident(
        self, job: Job, batch: Batch, extra_bytes: int
    ) -> "tuple[LocalBackend, Job] | None":
        """Find the local back end that can run the job whole, with so much memory to spare."""


class LocalBackend(Backend, Protocol):
    """Runs jobs whole, on batches that are in its own memory."""

    name: str  # as users give it: "cpu" or "cuda:0"
    ordinal: int | None  # the GPU that has its arrays, as `View.device` does; None for the host
    node_rate: float  # nodes × rows that it evaluates while the host analyses one node
    poll_work: int  # nodes × rows that are worth queuing between two waits
    min_shared_rows: int  # from which the full passes can repay a forest their cost
    tile_bytes: int  # of a column: the least that a task computes, and so what a group is padded to
    max_cse_bytes: int  # of a table that has been widened by common subexpressions

    # Memory

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> Array: ...

    def upload(self, *arrays: NDArray[Any]) -> Sequence[Array]:
        """Return dense host arrays as arrays in its memory, which may be the same ones."""

    def available(self, wanted: int, *, budgeted: bool = False) -> int:
        """Return how many of these bytes are free. `budgeted` is whether a budget applies."""

    def workspace_bytes(self, job: Job, batch: Batch, arguments: Arguments) -> int:
        """Bound what a call takes, besides its batch, its code and the result of a `Store`."""

    def code_bytes(self, job: Job, batch: Batch) -> int:
        """Bound what `prepare` has yet to put in its memory."""

    # Data

    def readable(self, batch: Batch, job: Job) -> Batch:
        """Copy or convert whatever the executable of this `Store` job could not read as it is."""

    def bytes_to_read(self, columns: Sequence[Array], fmt: Format) -> int:
        """Bound the memory that bringing these columns here takes."""

    def empty_table(self, columns: int, rows: int, fmt: Format) -> Table: ...

    def fill_table(self, table: Table, columns: Sequence[Array], chunk: Chunk) -> None:
        """Copy a chunk's columns into its rows of the table; and pad it, after the last."""

    def bytes_to_fill(self, columns: Sequence[Array], fmt: Format) -> int:
        """Bound the memory that `fill_table` takes for these columns."""

    def pack(
        self, columns: Sequence[Array], shape: Shape, fmt: Format, indices: Integers | None = None
    ) -> Table:
        """Make a table of all the rows, or of those at `indices`."""

    def pack_targets(self, targets: Targets, fmt: Format) -> PackedTargets: ...

    # Work

    def choose_engine(self, job: Job, batch: Batch) -> Job:
        """Settle the job's `engine`, once for a whole call."""

    def launcher(self, job: Job, batch: Batch, out: Array) -> Launcher | None:
        """Return what repeats a `Store` on other arrays of the same layout, if one kernel does.

        The columns and `out` are in its memory, and do not overlap.
        """

    def parallel_for(
        self, function: Callable[..., Any], count: int, *arguments: object, divergent: bool = False
    ) -> Callable[[], object]:
        """Return what queues `function(i, *arguments)` for each i; it is one of `jit.loops`.

        `divergent` is for items that take long and each go their own way, such as whole formulas.
        """

    def finish(self, loss: Loss, totals: Array, statistics: Array) -> None:
        """Turn (formulas × targets,) totals into scores, in place."""

    def fault_record(self) -> Array:
        """Return where the current call's loops `faults.report`. The next wait raises the error."""

    def synchronize(self) -> None:
        """Wait for the work that this thread has queued, unless the call is not to wait."""

    def own_stream(self) -> AbstractContextManager[object]:
        """Enter it on a queue that no other thread has, and wait for that at the end."""
