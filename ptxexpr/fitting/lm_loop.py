"""Alternates passes over the rows with Levenberg-Marquardt steps, until every problem has ended.

Where one back end holds all the rows, the solver's state lives there too, and the host only polls
the statuses. Otherwise the sums are merged on the host, and the solver runs there.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ptxexpr.backends import transfer
from ptxexpr.backends.cpu.backend import CPU
from ptxexpr.calls.scorer import Scorer
from ptxexpr.fitting import lm_step
from ptxexpr.fitting.lm_step import Solver
from ptxexpr.ir.program import Floats, Integers
from ptxexpr.losses.gram import ACTIVE, Gram, Problems
from ptxexpr.ops.machine import FLOAT32, FLOAT64
from ptxexpr.runtime.backend import LocalBackend
from ptxexpr.util.tuning import TUNING

# In float32 it is well above the square of the rounding, as few derivatives are rounded just once.
_NOISE = {FLOAT32: 1e-10, FLOAT64: 1e-14}


class LMOptions(NamedTuple):
    """The fields of `Solver` that the caller chooses."""

    iterations: int
    tolerance: float
    targets: float


class LMResult(NamedTuple):
    losses: Floats  # of each problem, by the solver's own sums
    iterations: Integers


def max_passes(gram: Gram, iterations: int) -> int:
    return iterations + 1 + gram.scaled


def bytes_for(gram: Gram, width: int, parameters: int) -> int:
    """Bound the solver's memory for each problem, among problems that are no wider."""
    triangles = 3 * int(gram.sizes(np.array(width)))
    return 8 * (
        triangles + (1 + lm_step.NUM_VECTORS) * width + lm_step.NUM_SCALARS + parameters + 10
    )


def minimize(scorer: Scorer, gram: Gram, problems: Problems, options: LMOptions) -> LMResult:
    """Move the problems' parameters from their starts to their ends, and set their statuses."""
    state, batch, rows = (
        _initial_state(scorer, gram, problems, options),
        scorer.batch,
        scorer.sample.rows,
    )
    job, count = scorer.job._replace(sink=gram, problems=problems), len(problems.formulas)
    arrays = *problems, state.records, state.outputs, state.columns, *state.scratch
    with scorer.backend:
        resident = scorer.backend.resident(job, batch, sum(array.nbytes for array in arrays))
        local, job = resident or (CPU, job)
        executable = (local if resident else scorer.backend).prepare(job, batch)
        live = _upload(local, state)
        arguments = scorer.arguments._replace(
            parameters=live.problems.parameters, problems=live.problems
        )
        advance = local.parallel_for(lm_step.advance, count, live, divergent=True)

        # Reading the statuses synchronises the stream, so short passes are not all polled.
        period = min(max(local.poll_work // (job.plan.nodes * rows), 1), TUNING.max_unpolled_passes)
        for remaining in reversed(range(passes := max_passes(gram, options.iterations))):
            if resident:
                executable(batch, arguments, live.scratch.sums)
            else:
                transfer.copy(executable(batch, arguments), live.scratch.sums)
            advance()
            if (passes - remaining) % period == 0 or not remaining:
                transfer.copy(live.problems.status, problems.status)
                if ACTIVE not in problems.status:
                    arguments.progress.advance(remaining * count * rows)
                    break
        transfer.copy(live.problems.parameters, problems.parameters)
        records = transfer.to_host(live.records)
    iterations = np.maximum(records[:, lm_step.TRIALS] - 1, 0).astype(np.int64)
    return LMResult(records[:, lm_step.LOSS], iterations)


def _initial_state(scorer: Scorer, gram: Gram, problems: Problems, options: LMOptions) -> Solver:
    wrt, fmt = scorer.job.plan.wrt, scorer.batch.format
    assert wrt
    count, width, sums = len(problems.formulas), int(problems.widths.max()), problems.offsets[-1]
    return Solver(
        problems,
        np.tile([math.inf, -1.0 if gram.scaled else 0.0], (count, 1)),
        scorer.output_map(),
        np.array(wrt.parameters, np.int64),
        lm_step.Scratch(
            np.empty(sums),
            np.empty(sums),
            np.empty(sums),
            np.empty((count, width), np.int32),
            np.empty((count, lm_step.NUM_SCALARS + lm_step.NUM_VECTORS * width)),
        ),
        problems.parameters.shape[1],
        *options,
        _NOISE[fmt],
        fmt is FLOAT32,
        gram.scaled,
    )


def _upload(backend: LocalBackend, state: Solver) -> Any:
    """Return the state in a back end's memory. The scratch arrays are only allocated."""
    given = *state.problems, state.records, state.outputs, state.columns
    *problems, records, outputs, columns = backend.upload(*given)
    scratch = (backend.empty(array.shape, array.dtype) for array in state.scratch)
    groups = {"problems": Problems._make(problems), "scratch": lm_step.Scratch._make(scratch)}
    arrays: dict[str, Any] = {"records": records, "outputs": outputs, "columns": columns, **groups}
    return state._replace(**arrays)
