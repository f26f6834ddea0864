"""Whether the GPU compiles a job or interprets it. The results have the same bits either way."""

import math
import os

from ptxexpr.engines.job import Job, Plan
from ptxexpr.engines.packing import CHUNK_BYTES
from ptxexpr.errors import LimitError
from ptxexpr.options import Engine

# In instructions, as `compile_costs` counts them.
_WORTH_COMPILING = 10_000
MOST_TO_COMPILE = 30_000

# In seconds, from `python -m benchmarks.engines`. docs/performance.md has its tables.
_KERNEL, _INSTRUCTION = 0.05, 1e-4  # to compile one formula
_WRITING, _LINKING = 2e-5, 2e-4  # an instruction of a batch; linking is shared by the cores
_CALL, _COPIED_BYTE = 1e-4, 1e-12  # what interpreting adds for data that is in no table
_WORD = 5e-14  # and for each word of bytecode and row
# Work that has been repeated tends to go on. This is how many times over it is expected to.
_HORIZON = 10
_CORES = os.cpu_count() or 1


def should_compile(job: Job, engine: Engine) -> bool:
    """Under "auto", once the calls so far have lost a tenth of what compiling would take."""
    plan = job.plan
    if engine == "interpreted":
        return False
    if engine == "compiled":
        _check_sizes(plan)
        return True
    if plan.compiled:
        return True

    rows, words = math.prod(job.shape), len(plan.bytecode(job.places).words)
    plan.forgone += rows * words * _WORD
    if plan.count == 1 and job.table is None:
        copied = rows * len(job.columns) * job.format.dtype.itemsize
        plan.forgone += _CALL + copied * _COPIED_BYTE if copied <= CHUNK_BYTES else math.inf
    # Counting instructions takes time too, so first count each word as one.
    if _HORIZON * plan.forgone >= _compile_seconds(plan, words):
        costs = plan.compile_costs
        repaid = _HORIZON * plan.forgone >= _compile_seconds(plan, int(costs.sum()))
        plan.compiled = repaid and costs.max() <= _WORTH_COMPILING
    return plan.compiled


def _compile_seconds(plan: Plan, instructions: int) -> float:
    if plan.count == 1:
        return _KERNEL + instructions * _INSTRUCTION
    return _KERNEL + instructions * (_WRITING + _LINKING / _CORES)


def _check_sizes(plan: Plan) -> None:
    largest = int(plan.compile_costs.argmax())
    if (cost := plan.compile_costs[largest]) > MOST_TO_COMPILE:
        whose = f"formula {largest}: its" if plan.count > 1 else "the formula's"
        raise LimitError(
            f"{whose} kernel would have about {cost:,} instructions, and the limit for "
            f"engine='compiled' is {MOST_TO_COMPILE:,}; engine='auto' will interpret it"
        )
