"""Whether the GPU compiles a job or interprets it. The results have the same bits either way."""

import math
from collections.abc import Hashable

from ptxexpr.backends.scheduling import STAYING_BYTES
from ptxexpr.errors import LimitError
from ptxexpr.options import Engine
from ptxexpr.runtime.job import Job, Plan, Request

# In instructions, as `compile_costs` counts them.
_WORTH_COMPILING = 10_000
MOST_TO_COMPILE = 30_000

# In seconds, from `python -m benchmarks break_even sizes`. docs/performance.md has the tables.
_KERNEL, _INSTRUCTION = 0.07, 1e-4  # to compile one formula
_CALL, _COPIED_BYTE = 1.6e-4, 1e-12  # what interpreting adds for data that is in no table
_NODE = 1.5e-14  # and for each node and row
# A formula's kernel is cheap and stays on disk, so it is made on the promise of this many times
# the work so far.
_HORIZON = 10


def should_compile(job: Job, engine: Engine, request: Request | None = None) -> bool:
    """Under "auto", once interpreting has lost enough time. `request` is None for predictions.

    A population never loses any, as the interpreter is as fast as its kernels would be.
    """
    plan = job.plan
    if engine == "compiled":
        _check_sizes(plan)
        return True
    if engine == "interpreted" or plan.count > 1:
        return False
    if (kind := _kind(job, request)) in plan.compiled:
        return True

    rows = math.prod(job.shape)
    lost = math.inf if plan.reused else rows * plan.nodes * _NODE
    if job.table is None and request is None:
        copied = rows * len(job.columns) * job.format.dtype.itemsize
        lost += _CALL + copied * _COPIED_BYTE if copied <= STAYING_BYTES else math.inf
    plan.forgone[kind] = plan.forgone.get(kind, 0) + lost
    affordable = (_HORIZON * plan.forgone[kind] - _KERNEL) / _INSTRUCTION
    # Counting instructions takes time too, so first count each node as one.
    if affordable >= plan.nodes and plan.compile_costs[0] <= min(affordable, _WORTH_COMPILING):
        plan.compiled.add(kind)
    return kind in plan.compiled


def was_compiled(job: Job, engine: Engine) -> bool:
    """What `should_compile` last said of these predictions."""
    return _kind(job, None) in job.plan.compiled if engine == "auto" else engine == "compiled"


def _kind(job: Job, request: Request | None) -> Hashable:
    totals = request and (request.reduction, request.scaling is None, request.targets > 1)
    return job.format, job.fast, job.places, totals


def _check_sizes(plan: Plan) -> None:
    largest = int(plan.compile_costs.argmax())
    if (cost := plan.compile_costs[largest]) > MOST_TO_COMPILE:
        whose = f"formula {largest}: its" if plan.count > 1 else "the formula's"
        raise LimitError(
            f"{whose} kernel would have about {cost:,} instructions, and the limit for "
            f"engine='compiled' is {MOST_TO_COMPILE:,}; engine='auto' will interpret it"
        )
