"""Alternates passes over the rows with Levenberg-Marquardt steps, until every problem has ended.

Where one back end holds all the rows, the solver's state lives there too, and the host at most
polls the statuses. Otherwise the sums are merged on the host, and the solver runs there.
"""

from typing import Any

import numpy as np

from ptxexpr.backends import transfer
from ptxexpr.calls.problems import lay_out
from ptxexpr.calls.scorer import Scorer
from ptxexpr.cuda import streams
from ptxexpr.fitting import lm_step
from ptxexpr.fitting.lm_state import NUM_RECORDS, Scratch, Solver, workspace_size
from ptxexpr.fitting.options import FitOptions
from ptxexpr.ir.program import Indices, Integers
from ptxexpr.losses.gram import ACTIVE, Problems
from ptxexpr.losses.reductions import UNSCALED
from ptxexpr.ops.machine import FLOAT32, FLOAT64
from ptxexpr.runtime.backend import LocalBackend
from ptxexpr.runtime.job import Job
from ptxexpr.util.tuning import TUNING

# In float32 it is well above the square of the rounding, as few derivatives are rounded just once.
_NOISE = {FLOAT32: 1e-10, FLOAT64: 1e-14}
_TOLERANCES = {FLOAT32: 1e-7, FLOAT64: 1e-15}


def batch_bytes(scorer: Scorer) -> int:
    """Return the memory that the problems which are solved together may take."""
    return min(TUNING.fit_batch_bytes, (scorer.job.budget or 2**62) // 4)


def bytes_for(options: FitOptions, width: int, parameters: int) -> int:
    """Bound the solver's memory for each problem, among problems that are no wider."""
    triangles = 4 * int(options.gram.sizes(np.array(width)))
    return 8 * (triangles + workspace_size(width) + width + parameters + 12)


def allocate(
    scorer: Scorer,
    options: FitOptions,
    formulas: Integers,
    max_widths: Integers,
    groups: Indices | None = None,
) -> tuple[Job, Solver]:
    """Return the job of one pass over these problems, and their solver's uninitialised state."""
    count, width, fmt = len(formulas), int(max_widths.max()), scorer.batch.format
    parameters, empty = scorer.arguments.parameters.shape[1], scorer.empty
    given = empty((count, parameters)), empty((count, len(UNSCALED)))
    job, problems = lay_out(scorer, options.gram, formulas, max_widths, *given, groups=groups)
    sums = job.result_shape(scorer.batch)
    workspace = count, workspace_size(width)
    arrays: tuple[Any, Any, Any] = (
        empty((count, NUM_RECORDS)),
        scorer.local.empty((count, width), np.dtype(np.int32)),
        scorer.statistics(moments=options.scaled),
    )
    return job, Solver(
        problems,
        *arrays,
        Scratch._make(map(empty, (sums, sums, sums, workspace))),
        options.iterations,
        _TOLERANCES[fmt] if options.tolerance is None else options.tolerance,
        _NOISE[fmt],
        fmt is FLOAT32,
        options.scaled,
    )


def minimize(scorer: Scorer, job: Job, solver: Solver, passes: int) -> None:
    """Move the problems' parameters from their starts to their ends, and set their statuses."""
    batch, rows, count = scorer.batch, scorer.sample.rows, job.count
    arrays: tuple[Any, ...] = (
        *solver.problems,
        solver.records,
        solver.param_index,
        *solver.scratch,
        *solver.bounds,
    )
    size = sum(array.nbytes for array in arrays) if scorer.local.ordinal is None else 0
    resident = scorer.backend.resident(job, batch, size) if streams.may_wait() else None
    local, job = resident or (scorer.local, job)
    executable = (local if resident else scorer.backend).prepare(job, batch)
    # Under a budget, a GPU takes the state only for as long as it has room for it.
    live = solver if local is scorer.local else _upload(local, solver)
    problems = live.problems
    arguments = scorer.arguments._replace(parameters=problems.parameters, problems=problems)
    advance = local.parallel_for(lm_step.advance, count, live, divergent=True)

    # Reading the statuses synchronises the stream, and only saves launches that have no work.
    period = 1 if local.ordinal is None else TUNING.max_unpolled_passes
    polls = local.ordinal is None or streams.may_wait()
    for remaining in reversed(range(passes)):
        executable(batch, arguments, live.scratch.sums)
        advance()
        is_polled = polls and remaining and (passes - remaining) % period == 0
        if is_polled and ACTIVE not in transfer.to_host(problems.status):
            arguments.progress.advance(remaining * count * rows)
            break
    if live is not solver:
        transfer.copy(problems.parameters, solver.problems.parameters)
        transfer.copy(problems.status, solver.problems.status)
        transfer.copy(live.records, solver.records)


def _upload(backend: LocalBackend, solver: Solver) -> Solver:
    """Return the state in a back end's memory. The scratch arrays are only allocated."""
    given = *solver.problems, solver.records, solver.param_index, solver.statistics
    *problems, records, param_index, statistics = backend.upload(*given)
    scratch = Scratch._make(backend.empty(array.shape, array.dtype) for array in solver.scratch)
    arrays: dict[str, Any] = {
        "records": records,
        "param_index": param_index,
        "statistics": statistics,
        "bounds": tuple(backend.upload(*solver.bounds)) if solver.bounds else (),
    }
    return solver._replace(problems=Problems._make(problems), scratch=scratch, **arrays)
