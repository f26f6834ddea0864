"""The back end that computes once what a population's formulas have in common.

Of equal formulas just one runs, and common subexpressions become further columns of the table.
Both are evaluated anew in each call, as any formula is, so every result keeps its bits. How hard
it looks depends on the nodes and the rows alone. Trees are not looked at: their common
subexpressions are taken to be the costly operators of the columns.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ptxexpr.backends import transfer
from ptxexpr.backends.chunked import Chunked
from ptxexpr.cuda import streams
from ptxexpr.ir.program import CODE, VARIABLE, Floats, Integers, Program, join
from ptxexpr.ops.registry import OPS
from ptxexpr.passes.bind_names import Resolver, Role
from ptxexpr.passes.cse import CommonSubexpressions, choose
from ptxexpr.passes.duplicates import first_duplicates
from ptxexpr.passes.pipeline import simplified
from ptxexpr.passes.tabulate import Tabulated
from ptxexpr.ptx.cost import instructions
from ptxexpr.runtime.backend import Executable, LocalBackend
from ptxexpr.runtime.batch import Batch, Table
from ptxexpr.runtime.job import Arguments, Job
from ptxexpr.runtime.plan import AnyPlan, Plan, TreePlan
from ptxexpr.runtime.sinks import Reduce, Store
from ptxexpr.util.strided import Array
from ptxexpr.util.tuning import TUNING

_SAMPLE_NODES = 2000, 3500, 12_000, 50_000  # the sizes of sample that subexpressions are sought in
_TABULATING_NODES = 750  # that take as long to analyse as it takes to start tabulating
_MAX_COLUMNS = 128
_MIN_TREES_PER_COLUMN = 8  # that is tabulated
_DISPATCH_COST = 3  # in instructions, which every operator takes besides its own
_FAST_MATH_COST = 4  # of an approximate operator
_MATCHING_SPEEDUP = 16  # so many nodes are matched in the time that one of a sample takes
_MIN_DUPLICATE_SHARE = 0.05  # of the nodes, to repay copying the distinct formulas


class Deduplicated(Chunked):
    def prepare(self, job: Job, batch: Batch) -> Executable:
        rows = batch.targets.rows if batch.targets else 0
        is_allowed = job.cse and not job.budget and job.engine != "compiled"
        is_allowed = is_allowed and isinstance(job.sink, Reduce)
        nodes = _affordable_nodes(job.plan.nodes, rows, self.inner)
        if is_allowed and nodes >= (
            _TABULATING_NODES if isinstance(job.plan, TreePlan) else _SAMPLE_NODES[0]
        ):
            return _DeduplicatedSum(Chunked(self.inner), job, nodes)
        return super().prepare(job, batch)

    def widened(self, job: Job, batch: Batch, passes: int) -> tuple[Job, Batch] | None:
        """Compute common subexpressions now, if that repays so many passes of the host's."""
        if self.inner.ordinal is not None or job.budget or isinstance(job.plan, TreePlan):
            return None
        nodes = _affordable_nodes(job.plan.nodes, passes * batch.rows, self.inner)
        try:
            return _with_cse(self.inner, job, batch, nodes) if nodes >= _SAMPLE_NODES[0] else None
        except MemoryError:
            return None


def is_worth_analysing(nodes: int, rows: int, backend: LocalBackend) -> bool:
    return _affordable_nodes(nodes, rows, backend) >= _SAMPLE_NODES[0]


def _affordable_nodes(nodes: int, rows: int, backend: LocalBackend) -> float:
    """Return how many nodes the host can analyse in its share of a pass's time."""
    return TUNING.cse_time_share * nodes * rows / backend.node_rate


class _Distinct(NamedTuple):
    plan: Plan  # without the duplicates
    kept: Integers  # the formulas that it has
    indices: Integers  # of each formula among those


class _DeduplicatedSum(NamedTuple):
    backend: Chunked
    job: Job
    affordable_nodes: float

    def __call__(self, batch: Batch, arguments: Arguments, out: Array | None = None) -> Array:
        if (distinct := self._distinct(arguments)) is None:
            return self._run(self.job, batch, arguments, out)
        parameters, scaling = transfer.to_host(arguments.parameters), arguments.scaling
        arguments = arguments._replace(
            parameters=parameters[distinct.kept] if len(parameters) > 1 else parameters,
            scaling=None if scaling is None else transfer.to_host(scaling)[distinct.kept],
        )
        totals = self._run(self.job._replace(plan=distinct.plan), batch, arguments, None)
        totals = transfer.to_host(totals)[distinct.indices]
        assert batch.targets
        arguments.progress.advance((self.job.count - distinct.plan.count) * batch.targets.rows)
        if out is not None:
            transfer.copy(totals, out)
        return totals if out is None else out

    def _distinct(self, arguments: Arguments) -> _Distinct | None:
        """Drop duplicates; not if that would not pay, or if any are given different numbers."""
        plan = self.job.plan
        is_affordable = _MATCHING_SPEEDUP * self.affordable_nodes >= plan.nodes
        if isinstance(plan, TreePlan) or not (
            plan.count > 1 and is_affordable and streams.may_wait()
        ):
            return None
        if not (distinct := plan.cached(_Distinct, lambda: _drop_duplicates(plan))):
            return None
        firsts, given = distinct.kept[distinct.indices], (arguments.parameters, arguments.scaling)
        tables = (transfer.to_host(x) for x in given if x is not None and x.shape[0] > 1)
        return distinct if all(x[firsts].tobytes() == x.tobytes() for x in tables) else None

    def _run(self, job: Job, batch: Batch, arguments: Arguments, out: Array | None) -> Array:
        try:  # and not ask first, as a GPU takes long to tell its free memory
            if widened := _with_cse(self.backend.inner, job, batch, self.affordable_nodes):
                with arguments.progress.attempt():
                    return self.backend.prepare(*widened)(widened[1], arguments, out)
        except MemoryError:
            widened = None
        return self.backend.prepare(job, batch)(batch, arguments, out)


def _with_cse(
    local: LocalBackend, job: Job, batch: Batch, affordable_nodes: float
) -> tuple[Job, Batch] | None:
    """Compute common subexpressions into a wider table; return the same work over that."""
    plan, variables = job.plan, len(batch.columns)
    if not batch.table or plan.nodes < TUNING.cse_nodes_per_column * variables:
        return None
    column_bytes = Table.bytes_for(1, batch.table.rows, batch.format)
    if (limit := min(local.max_cse_bytes // column_bytes - variables, _MAX_COLUMNS)) < 1:
        return None
    how: tuple[Any, ...] = limit, job.fast and local.ordinal is not None
    choose_columns: Callable[..., tuple[Plan, AnyPlan] | None] = _tabulate
    if not isinstance(plan, TreePlan):
        sample = max(size for size in _SAMPLE_NODES if size <= affordable_nodes)
        choose_columns, how = _split, (min(sample, plan.nodes), *how)
    if not (split := plan.cached((choose_columns, *how), lambda: choose_columns(plan, *how))):
        return None
    columns, rest = split
    if local.ordinal is None and local.available(size := columns.count * column_bytes) < size:
        return None  # as the host's allocations seldom fail when they should

    # The padding is computed too, and so repeats the last row.
    wider = local.empty_table(columns.count, batch.table.rows, batch.format)
    whole = batch.in_table(
        Table(batch.table.array, batch.table.array.shape[1]), batch.column_indices
    )
    store = Job(columns, Store(), job.fast)
    streams.hold(columns)
    local.prepare(store, whole)(whole, Arguments(np.empty((1, 0))), wider.array)
    return job._replace(plan=rest, engine="interpreted"), batch.in_table(wider, rest.in_order)


def _drop_duplicates(plan: Plan) -> _Distinct | None:
    firsts = first_duplicates(plan.source)
    kept = np.flatnonzero(firsts == np.arange(plan.count))
    if plan.source.sizes()[kept].sum() > (1 - _MIN_DUPLICATE_SHARE) * plan.nodes:
        return None
    return _Distinct(Plan(plan.source.take(kept), plan.resolver), kept, kept.searchsorted(firsts))


def _split(plan: Plan, nodes: int, limit: int, fast: bool) -> tuple[Plan, Plan] | None:
    """Make one plan for the variables and the common subexpressions, and one for the rest."""
    sample, names = plan.source.sample(nodes), plan.resolver.variables
    scale = plan.nodes / max(sample.size, 1)
    chosen = choose(simplified(sample, plan.resolver), scale, _costs(fast), limit)
    if not len(chosen):
        return None
    variables = Program.of([[(VARIABLE, (), index)] for index in range(len(names))], names)
    program = variables.with_nodes(join([variables.nodes, chosen.nodes]))
    columns = Plan(program, Resolver(names, [Role.VARIABLE] * len(names)))
    return columns, Plan(plan.source, plan.resolver, None, CommonSubexpressions.of(chosen))


def _tabulate(plan: TreePlan, limit: int, fast: bool) -> tuple[Plan, TreePlan] | None:
    """Do as `_split`, for trees."""
    names, limit = plan.resolver.variables, min(limit, plan.count // _MIN_TREES_PER_COLUMN)
    tabulated = Tabulated.choose(plan.grammar, len(names), _costs(fast), limit)
    if not tabulated.codes:
        return None
    resolver = Resolver(names, [Role.VARIABLE] * len(names))
    rest = TreePlan(plan.form, plan.resolver, plan.variable_of, None, tabulated)
    return Plan(tabulated.program(plan.grammar, names), resolver), rest


@functools.cache
def _costs(fast: bool) -> Floats:
    """Estimate the instructions that a node of each code takes."""
    costs = instructions().astype(np.float64) + _DISPATCH_COST
    costs[VARIABLE:] = 0
    costs[[CODE[op.name] for op in OPS if op.fast and fast]] = _DISPATCH_COST + _FAST_MATH_COST
    return costs
