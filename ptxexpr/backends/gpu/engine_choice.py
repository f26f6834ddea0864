"""Whether a GPU compiles a job or interprets it. The results have the same bits either way."""

import math
from dataclasses import dataclass

from ptxexpr.errors import LimitError
from ptxexpr.ir.program import Integers
from ptxexpr.options import Engine
from ptxexpr.ptx.cost import compile_costs
from ptxexpr.runtime.batch import Batch
from ptxexpr.runtime.job import Job
from ptxexpr.runtime.plan import Plan, TreePlan
from ptxexpr.runtime.sinks import Store
from ptxexpr.util.tuning import TUNING

# In instructions, as `compile_costs` counts them.
_MAX_FOR_AUTO = 10_000
MAX_INSTRUCTIONS = 30_000

# In seconds, from `python -m benchmarks break_even sizes`. docs/performance.json has the runs.
_KERNEL_SECONDS = 0.07  # to compile any kernel
_INSTRUCTION_SECONDS = 1e-4  # and for each of its instructions
_PACKING_SECONDS = 1.6e-4  # that interpreting adds for columns that are in no table
_PACKED_BYTE_SECONDS = 1e-12
# A formula's kernel is cheap and stays on disk, so it is made on the promise of this many times
# the work so far.
_HORIZON = 10


@dataclass
class _Account:
    """What interpreting one formula has cost, beyond what its own kernel would have."""

    lost_seconds: float = 0.0
    compiled: bool = False


def choose(job: Job, batch: Batch) -> Engine:
    """Under "auto", compile one formula once that is repaid; never a population, unless fused.

    Only `Store` counts earlier calls: the formula that keeps coming back to `evaluate`.
    """
    plan = job.plan
    if job.engine == "interpreted" or plan.output_shape or isinstance(plan, TreePlan):
        return "interpreted"
    if job.engine == "compiled":
        _check_sizes(plan.fused or plan)
        return "compiled"
    if plan.count > 1 and not plan.fused:
        return "interpreted"

    stores = isinstance(job.sink, Store)
    account = _account(job, batch) if stores else _Account()
    if not account.compiled:
        rows = batch.targets.rows if batch.targets else batch.rows
        account.lost_seconds += (
            math.inf if plan.reused else rows * plan.nodes * TUNING.interpreted_node_seconds
        )
        if stores and batch.table is None:
            size = rows * len(batch.columns) * batch.format.dtype.itemsize
            fits = size <= TUNING.local_chunk_bytes
            account.lost_seconds += (
                _PACKING_SECONDS + size * _PACKED_BYTE_SECONDS if fits else math.inf
            )
        affordable = (_HORIZON * account.lost_seconds - _KERNEL_SECONDS) / _INSTRUCTION_SECONDS
        # Counting instructions takes time too, so first count each node as one.
        limit = min(affordable, _MAX_FOR_AUTO)
        account.compiled = affordable >= plan.nodes and _costs(plan.fused or plan)[0] <= limit
    return "compiled" if account.compiled else "interpreted"


def has_compiled(job: Job, batch: Batch) -> bool:
    """Tell whether `choose` last said to compile this `Store`."""
    return _account(job, batch).compiled if job.engine == "auto" else job.engine == "compiled"


def _account(job: Job, batch: Batch) -> _Account:
    return job.plan.cached((_Account, batch.format, job.fast, batch.column_indices), _Account)


def _costs(plan: Plan) -> Integers:
    def count() -> Integers:
        return compile_costs(plan.program, plan.encoding().code.slots)

    return plan.cached(compile_costs, count)


def _check_sizes(plan: Plan) -> None:
    costs = _costs(plan)
    if costs.max() > MAX_INSTRUCTIONS:
        whose = f"formula {costs.argmax()}: its" if plan.count > 1 else "the formula's"
        raise LimitError(
            f"{whose} kernel would have about {costs.max():,} instructions, and the limit for "
            f"engine='compiled' is {MAX_INSTRUCTIONS:,}; engine='auto' will interpret it"
        )
