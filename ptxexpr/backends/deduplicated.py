"""Does once what a population's formulas have in common, where the rows repay looking for it.

Of equal formulas just one runs, and common subexpressions are added to the table. All is evaluated
anew in each call, and as any formulas are, so every result keeps its bits.
"""

import functools
from typing import NamedTuple

import numpy as np

from ptxexpr.backends import chunked, packing, scheduling
from ptxexpr.backends.gpu import interpreted, tile_launch
from ptxexpr.backends.targets import HostTargets
from ptxexpr.cuda.device import Device
from ptxexpr.ir.program import CODE, VARIABLE, Floats, Integers, Program, join
from ptxexpr.jit.threads import thread_count
from ptxexpr.ops.registry import OPS
from ptxexpr.options import Engine
from ptxexpr.passes.bind_names import Resolver, Role
from ptxexpr.passes.cse import CommonSubexpressions, choose
from ptxexpr.passes.duplicates import first_duplicates
from ptxexpr.passes.pipeline import simplified
from ptxexpr.ptx.cost import instructions
from ptxexpr.runtime.job import Job, Plan, Request, Table
from ptxexpr.util import forks
from ptxexpr.util.progress import SILENT
from ptxexpr.util.strided import View

# In nodes × rows, what a GPU and a core evaluate while the host looks at one node of a sample.
_GPU_WORK, _CORE_WORK = 400_000, 800
# The sample takes this share of the time that the formulas have been evaluated for. It is one of
# these sizes, in nodes, and a call must be worth a tenth of the least to repay the wider table.
_SHARE, _SAMPLES = 0.04, (2000, 3500, 12_000, 50_000)
_MOST_COLUMNS, _MOST_HOST_BYTES = 128, 512 * 2**20
_NODES_FOR_A_VARIABLE = 200  # as each of their columns is copied
# In instructions: what every operator costs besides its own, and what one of `fast_math` does.
_DISPATCH, _APPROXIMATION = 3, 4
# So many nodes are matched in the time that one of a sample takes. Twins are left out only if they
# have this share of the nodes, as the others must then be copied.
_MATCHED, _LEAST_TWINS = 16, 0.05


class _Distinct(NamedTuple):
    plan: Plan  # without the twins
    kept: Integers  # the formulas that it has
    places: Integers  # of each formula among those


def total(
    job: Job, device: Device | None, engine: Engine, request: Request, observed: HostTargets
) -> Floats:
    """As `totals.total`."""
    plan, rate = job.plan, _GPU_WORK if device else _CORE_WORK * thread_count()
    earned = _SHARE * plan.nodes * observed.rows / rate
    if job.budget or engine == "compiled" or earned < _SAMPLES[0] / 10:
        return chunked.total(job, device, engine, request, observed)
    plan.affordable += earned

    if distinct := _without_twins(job, request):
        if len(job.parameters) > 1:
            job = job._replace(parameters=job.parameters[distinct.kept])
        if request.scaling is not None:
            request = request._replace(scaling=request.scaling[distinct.kept])
        job = job._replace(plan=distinct.plan)
    found = _total_with_commons(job, device, plan.affordable, request, observed)
    if found is None:
        found = chunked.total(job, device, engine, request, observed)
    return found[distinct.places] if distinct else found


def _total_with_commons(
    job: Job, device: Device | None, affordable: float, request: Request, observed: HostTargets
) -> Floats | None:
    """It tries whether there is room, as asking a GPU for its free memory takes long."""
    try:
        if not (wider := _with_commons(job, device, affordable)):
            return None
        with job.progress.attempt():
            return chunked.total(wider, device, "interpreted", request, observed)
    except MemoryError:
        return None


def _without_twins(job: Job, request: Request) -> _Distinct | None:
    """None also if any twins differ in the numbers that they are given."""
    plan = job.plan
    if plan.count < 2 or _MATCHED * plan.affordable < plan.nodes:
        return None
    if not (distinct := plan.keep(_distinct, lambda: _distinct(plan))):
        return None
    firsts = distinct.kept[distinct.places]
    given = (x for x in (job.parameters, request.scaling) if x is not None and len(x) > 1)
    return distinct if all(x[firsts].tobytes() == x.tobytes() for x in given) else None


def _distinct(plan: Plan) -> _Distinct | None:
    firsts = first_duplicates(plan.source)
    kept = np.flatnonzero(firsts == np.arange(plan.count))
    if plan.source.sizes()[kept].sum() > (1 - _LEAST_TWINS) * plan.nodes:
        return None
    return _Distinct(Plan(plan.source.take(kept), plan.resolver), kept, kept.searchsorted(firsts))


def _with_commons(job: Job, device: Device | None, affordable: float) -> Job | None:
    """The same work over a wider table, if the job has one and that is worth it."""
    plan, variables = job.plan, len(job.columns)
    if not job.table or plan.nodes < _NODES_FOR_A_VARIABLE * variables:
        return None
    column_bytes = packing.bytes_for(1, job.table.rows, job.format)
    most_bytes = device.allocator.max_cached_bytes if device else _MOST_HOST_BYTES
    most = min(most_bytes // column_bytes - variables, _MOST_COLUMNS)
    if most < 1 or affordable < _SAMPLES[0]:
        return None

    sample = max(size for size in _SAMPLES if size <= affordable)
    how = min(sample, plan.nodes), most, job.fast and device is not None
    if not (split := plan.keep((_split, *how), lambda: _split(plan, *how))):
        return None
    columns, rest = split
    if device is None and not scheduling.fits(None, None, columns.count * column_bytes):
        return None
    wider = _widen(job._replace(plan=columns, parameters=np.empty((1, 0))), device)
    return job._replace(plan=rest, columns=(), places=rest.in_order, table=wider)


def _split(plan: Plan, nodes: int, most: int, fast: bool) -> tuple[Plan, Plan] | None:
    """One for the variables and the common subexpressions, and one for the rest."""
    sample, names = plan.source.sample(nodes), plan.resolver.variables
    scale = plan.nodes / max(sample.size, 1)
    chosen = choose(simplified(sample, plan.resolver), scale, _costs(fast), most)
    if not len(chosen):
        return None
    variables = Program.of([[(VARIABLE, (), place)] for place in range(len(names))], names)
    program = variables.with_nodes(join([variables.nodes, chosen.nodes]))
    columns = Plan(program, Resolver(names, [Role.VARIABLE] * len(names)))
    return columns, Plan(plan.source, plan.resolver, None, CommonSubexpressions.of(chosen))


def _widen(job: Job, device: Device | None) -> Table:
    """A table of the job's predictions. They fill its padding too, which repeats the last row."""
    assert job.table
    array, rows = job.table
    wider, padded = packing.empty(device, job.plan.count, rows, job.format), array.shape[1]
    whole = Table(array, padded)
    job = job._replace(shape=(padded,), table=whole, progress=SILENT)
    if device and isinstance(wider.array, View):
        with device:
            tile_launch.predict(device, job, interpreted.pieces, wider.array)
    else:
        given = packing.columns_of(whole, job.shape, job.places)
        forks.load("ptxexpr.backends.cpu.launch").predict(job, given, wider.array)
    return wider


@functools.cache
def _costs(fast: bool) -> Floats:
    """By code."""
    costs = instructions().astype(np.float64) + _DISPATCH
    costs[VARIABLE:] = 0
    costs[[CODE[op.name] for op in OPS if op.fast and fast]] = _DISPATCH + _APPROXIMATION
    return costs
