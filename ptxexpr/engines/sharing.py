"""Adds a population's common subexpressions to its table, where the rows are enough to repay it.

They are evaluated anew in each call, and as any formulas are, so every result keeps its bits.
"""

import functools

import numpy as np

from ptxexpr import forks
from ptxexpr.cuda.device import Device
from ptxexpr.engines import chunks, interpreted, packing, tiled
from ptxexpr.engines.job import Job, Plan, Table
from ptxexpr.ir import CODE, VARIABLE, Floats, Program, join
from ptxexpr.jit.threads import thread_count
from ptxexpr.ops.table import OPS
from ptxexpr.passes.commons import Commons, choose
from ptxexpr.passes.encode import simplified
from ptxexpr.passes.resolve import Resolver, Role
from ptxexpr.progress import SILENT
from ptxexpr.ptx.cost import instructions
from ptxexpr.strided import View

# In nodes × rows, what a GPU and a core evaluate while the host looks at one node of a sample.
_GPU_WORK, _CORE_WORK = 400_000, 800
# The sample takes this share of the time that the formulas have been evaluated for. It is one of
# these sizes, in nodes, and a call must be worth a tenth of the least to repay the wider table.
_SHARE, _SAMPLES = 0.04, (2000, 3500, 12_000, 50_000)
_MOST_COLUMNS, _MOST_HOST_BYTES = 128, 512 * 2**20
_NODES_FOR_A_VARIABLE = 200  # as each of their columns is copied
# In instructions: what every operator costs besides its own, and what one of `fast_math` does.
_DISPATCH, _APPROXIMATION = 3, 4


def with_commons(job: Job, device: Device | None) -> Job | None:
    """The same work over a wider table, if the job has one and that is worth it."""
    plan, variables = job.plan, len(job.columns)
    if job.budget or not job.table or plan.nodes < _NODES_FOR_A_VARIABLE * variables:
        return None
    rate = _GPU_WORK if device else _CORE_WORK * thread_count()
    if (affordable := _SHARE * plan.nodes * job.table.rows / rate) < _SAMPLES[0] / 10:
        return None
    plan.affordable += affordable
    column_bytes = packing.bytes_for(1, job.table.rows, job.format)
    most_bytes = device.allocator.most_kept if device else _MOST_HOST_BYTES
    most = min(most_bytes // column_bytes - variables, _MOST_COLUMNS)
    if most < 1 or plan.affordable < _SAMPLES[0]:
        return None

    sample = max(size for size in _SAMPLES if size <= plan.affordable)
    how = min(sample, plan.nodes), most, job.fast and device is not None
    if not (split := plan.keep((_split, *how), lambda: _split(plan, *how))):
        return None
    columns, rest = split
    if not chunks.fits(device, None, columns.count * column_bytes + 2 * job.scratch):
        return None
    try:
        wider = _widen(job._replace(plan=columns, parameters=np.empty((1, 0))), device)
    except MemoryError:  # another thread was first
        return None
    return job._replace(plan=rest, columns=(), places=rest.in_order, table=wider)


def _split(plan: Plan, nodes: int, most: int, fast: bool) -> list[Plan]:
    """One for the variables and the common subexpressions, and one for the rest; or neither."""
    sample, names = plan.source.sample(nodes), plan.resolver.variables
    scale = plan.nodes / max(sample.size, 1)
    chosen = choose(simplified(sample, plan.resolver), scale, _costs(fast), most)
    if not len(chosen):
        return []
    variables = Program.of([[(VARIABLE, (), place)] for place in range(len(names))], names)
    program = variables.with_nodes(join([variables.nodes, chosen.nodes]))
    columns = Plan(program, Resolver(names, [Role.VARIABLE] * len(names)))
    return [columns, Plan(plan.source, plan.resolver, None, Commons.of(chosen))]


def _widen(job: Job, device: Device | None) -> Table:
    """A table of the job's predictions. They fill its padding too, which repeats the last row."""
    assert job.table
    array, rows = job.table
    wider, padded = packing.empty(device, job.plan.count, rows, job.format), array.shape[1]
    whole = Table(array, padded)
    job = job._replace(shape=(padded,), table=whole, progress=SILENT)
    if device and isinstance(wider.array, View):
        with device:
            tiled.predict(device, job, interpreted.pieces, wider.array)
    else:
        given = packing.columns_of(whole, job.shape, job.places)
        forks.load("ptxexpr.engines.cpu").predict(job, given, wider.array)
    return wider


@functools.cache
def _costs(fast: bool) -> Floats:
    """By code."""
    costs = instructions().astype(np.float64) + _DISPATCH
    costs[VARIABLE:] = 0
    costs[[CODE[op.name] for op in OPS if op.fast and fast]] = _DISPATCH + _APPROXIMATION
    return costs
