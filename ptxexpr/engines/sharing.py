"""Adds a population's common subexpressions to its table, where the rows are enough to repay it.

They are evaluated as any formulas are, so every result keeps its bits.
"""

import functools
from typing import NamedTuple

import numpy as np

from ptxexpr import forks
from ptxexpr.cuda.device import Device
from ptxexpr.engines import chunks, interpreted, packing, tiled
from ptxexpr.engines.job import Job, Plan, Table
from ptxexpr.ir import VARIABLE, Floats, Program, join
from ptxexpr.jit.threads import thread_count
from ptxexpr.passes.commons import Commons, choose
from ptxexpr.passes.encode import simplified
from ptxexpr.passes.resolve import Resolver, Role
from ptxexpr.ptx.cost import instructions
from ptxexpr.strided import View

# In nodes × rows, what a GPU and a core evaluate while the host looks at one node of a sample.
_GPU_WORK, _CORE_WORK = 400_000, 800
# The sample takes this share of the evaluation's time. A smaller one than this would find little.
_SHARE, LEAST_SAMPLE, _MOST_SAMPLE = 0.1, 2000, 50_000
_MOST_COLUMNS = 128
_MOST_HOST_BYTES = 512 * 2**20
_NODES_FOR_A_VARIABLE = 200  # as each of their columns is copied
_NO_PARAMETERS = np.empty((1, 0))
_DISPATCH = 3  # what an operator costs besides its own instructions


class _Split(NamedTuple):
    columns: Plan | None  # the variables, and then the common subexpressions, if there are any
    rest: Plan | None


def with_commons(job: Job, device: Device | None) -> Job | None:
    """The same work over a wider table, if the job has one and that is worth it."""
    if job.budget or not job.table:
        return None
    plan, (array, rows), variables = job.plan, job.table, len(job.columns)
    affordable = _SHARE * plan.nodes * rows / (_GPU_WORK if device else _CORE_WORK * thread_count())
    sample = int(min(affordable, _MOST_SAMPLE))
    if sample < LEAST_SAMPLE or plan.nodes < _NODES_FOR_A_VARIABLE * variables:
        return None
    column_bytes = packing.bytes_for(1, rows, job.format)
    most_bytes = device.allocator.most_kept if device else _MOST_HOST_BYTES
    if (most := min(most_bytes // column_bytes - variables, _MOST_COLUMNS)) < 1:
        return None
    columns, rest = plan.keep(
        (_Split, sample.bit_length(), most), lambda: _split(plan, sample, most)
    )
    if not (
        columns
        and rest
        and chunks.fits(device, None, columns.count * column_bytes + 2 * job.scratch)
    ):
        return None

    # The padding is evaluated too, and so goes on repeating the last row.
    whole, wider = (
        Table(array, array.shape[1]),
        packing.empty(device, columns.count, rows, job.format),
    )
    filling = Job(
        columns, job.format, (whole.rows,), (), job.places, _NO_PARAMETERS, job.fast, whole
    )
    if device and isinstance(wider.array, View):
        with device:
            tiled.predict(device, filling, interpreted.pieces, wider.array)
    else:
        given = packing.columns_of(whole, filling.shape, job.places)
        forks.load("ptxexpr.engines.cpu").predict(filling, given, wider.array)
    return job._replace(plan=rest, columns=(), places=rest.in_order, table=wider)


def _split(plan: Plan, nodes: int, most: int) -> _Split:
    source, names = plan.source, plan.resolver.variables
    members = np.arange(0, plan.count, -(-plan.nodes // nodes))
    members = members[source.sizes()[members] <= nodes]
    sample = simplified(source.take(members), plan.resolver)
    chosen = choose(sample, plan.count / max(len(members), 1), _costs(), most)
    if not len(chosen):
        return _Split(None, None)
    variables = Program.of([[(VARIABLE, (), place)] for place in range(len(names))], names)
    program = variables.with_nodes(join([variables.nodes, chosen.nodes]))
    columns = Plan(program, Resolver(names, [Role.VARIABLE] * len(names)))
    return _Split(columns, Plan(source, plan.resolver, None, Commons.of(chosen)))


@functools.cache
def _costs() -> Floats:
    """By code."""
    costs = instructions().astype(np.float64) + _DISPATCH
    costs[VARIABLE:] = 0
    return costs
