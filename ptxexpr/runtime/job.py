"""What a back end is asked to do: a `Job` fixes the code, and `Arguments` change with each call."""

from dataclasses import replace
from typing import NamedTuple

from ptxexpr.ir.trees import Forest
from ptxexpr.losses.gram import Problems
from ptxexpr.options import Engine
from ptxexpr.runtime.batch import Batch
from ptxexpr.runtime.plan import AnyPlan, Plan
from ptxexpr.runtime.sinks import Reduce, Sink, Store, VjpLayout
from ptxexpr.util.progress import SILENT, Progress
from ptxexpr.util.strided import Array, Shape

SCRATCH_BYTES = 256 * 2**20


class Job(NamedTuple):
    """Formulas, what is to become of their outputs, and the limits to work within."""

    plan: AnyPlan
    sink: Sink
    fast: bool = False
    engine: Engine = "interpreted"
    budget: int | None = None  # of memory where it runs, in bytes
    problems: Problems | None = None  # for a `Gram`, on the host; only their sizes are fixed
    cse: bool = False  # whether it may take memory for each row, to hold common subexpressions
    scratch: int = SCRATCH_BYTES  # the most for partial sums, and as much for spill slots
    repeats: int = 1  # the batch's groups, if a `Reduce` takes each formula over every one
    layout: VjpLayout | None = None  # for a `Vjp`

    @property
    def count(self) -> int:  # type: ignore[override]
        """The number of formulas to run, with repeats."""
        return len(self.problems.formulas) if self.problems else self.plan.count

    @property
    def ir_plan(self) -> Plan:
        """The plan, for code that a `TreePlan` never reaches."""
        assert isinstance(self.plan, Plan)
        return self.plan

    @property
    def tasks(self) -> int:
        return self.count * self.repeats

    @property
    def takes_maximum(self) -> bool:
        """Whether partial totals are merged by their maximum, and not by their sum."""
        return isinstance(self.sink, Reduce) and self.sink.reduction.is_max

    def unfinished(self) -> "Job":
        """Return the same job without its loss, for a part of the rows."""
        sink = self.sink
        return self._replace(sink=replace(sink, loss=None)) if isinstance(sink, Reduce) else self

    def result_shape(self, batch: Batch) -> Shape:
        if isinstance(self.sink, Store):
            rows = (batch.task_rows,) if batch.groups else batch.shape
            return self.plan.count, *rows, *self.plan.output_shape
        if isinstance(self.sink, Reduce):
            assert batch.targets
            return self.tasks, batch.targets.count, self.sink.reduction.count
        if self.layout:
            return (self.layout.size,)
        assert self.problems
        return (int(self.problems.offsets[-1]),)


class Arguments(NamedTuple):
    """The numbers of one call. Arrays are dense, and on the host or the executable's device."""

    parameters: Array  # (tasks or formulas or 1, parameters) in float64; or a `Gram`'s problems'
    setting: float = 0.0  # of the reduction, such as Huber's delta
    scaling: Array | None = None  # for `rescale`: (tasks, targets, 4); a NaN slope gives NaN
    statistics: Array | None = None  # of the targets, for `Reduce.loss`
    problems: Problems | None = None  # the job's, with their present values
    progress: Progress = SILENT
    forest: Forest | None = None  # the formulas, if the job has a `TreePlan`
    groups: Array | None = None  # (formulas,) in int32, if each has one of the batch's groups
    cotangents: Array | None = None  # for a `Vjp`: (formulas, rows) in the batch's format, strided
