"""Lays out the solver's state. A problem is one formula with one starting point."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.ir.program import Floats
from ptxexpr.jit.loops import helper
from ptxexpr.losses.gram import Problems

# The columns of `Solver.records`. LOSS is the best loss so far, initially infinite. TRIALS counts
# the points evaluated, including the start. It is initially 0; or -1 under linear scaling, where an
# extra pass first estimates the slope and intercept. TARGET_SQUARES is the targets' weighted sum of
# squares, by which the rounding of the predictions is judged.
LOSS, TRIALS, TARGET_SQUARES, NUM_RECORDS = range(4)
# A problem's row of `Scratch.workspace` starts with NUM_SCALARS scalars.
(
    RADIUS,  # Δ
    STEP_NORM,  # ‖Dp‖
    DAMPING,  # λ
    PREDICTED,  # the reduction of the loss that the model predicts for the step
    COORD_REDUCTION,  # the largest that the model predicts for any one parameter alone
    REGION,  # the trust region's shape
    LINEARITY,  # what is known of whether the formula is linear in its parameters
    CLEARS,  # 1 if the step also zeroes redundant terms
    FORM,  # that of the model
    REVISITS,  # how many times the best point has been evaluated again
    ESCAPES,  # how many steps from the start have left the formula's domain; -inf once one has not
    PROBED,  # the column of J whose parameter the trial probes, or else STEP or REVISIT
    SLOPE,  # of linear scaling at the best point, or 1
    CENTRE,  # the mean prediction there
    NUM_SCALARS,
) = range(15)
STEP, REVISIT = -1, -2
# The model's forms. The last is a factor that is in doubt until another pass has refined it.
NORMAL_EQUATIONS, FACTOR, ROUGH_FACTOR = range(3)
_NUM_VECTORS = 13  # that follow the scalars, in `State`


def workspace_size(width: int) -> int:
    """Return the length of a row of `Scratch.workspace`, for up to so many derivatives."""
    return NUM_SCALARS + _NUM_VECTORS * width + 1


class Scratch(NamedTuple):
    """Holds the solver's arrays that need no initialisation."""

    sums: Floats  # each problem's Gram matrix at its trial point, from an engine; overwritten
    model: Floats  # at the same offsets, and at the best point; see `Subproblem`
    cholesky: Floats  # likewise
    workspace: Floats  # (problems, workspace_size)


class Solver(NamedTuple):
    """Holds the state and the options of a batch of least-squares problems."""

    problems: Problems  # their parameters are the trial points, and finally the best points
    records: Floats  # (problems, NUM_RECORDS)
    param_index: NDArray[np.int32]  # (problems, derivatives): column of J -> parameter
    statistics: Floats  # of the targets, as `losses.statistics` lays them out
    scratch: Scratch
    iterations: int
    tolerance: float
    noise: float  # relative error in the diagonal of JᵀJ from rounding in the derivatives
    is_float32: bool  # whether the engine rounds the parameters to float32
    scaled: bool  # whether linear scaling is on; see `Gram`
    # The lower and upper ones, each (formulas, parameters); or empty, which compiles no code.
    bounds: Any = ()


class State(NamedTuple):
    """Holds one problem's slices of the solver's arrays. `width` is the number of columns of J."""

    width: int
    x_trial: Floats
    records: Floats
    line: Floats  # for the trial point; see `Problems`
    sums: Floats
    model: Floats
    cholesky: Floats
    preconditioner: Floats  # its part of `Problems.factors`
    param_index: NDArray[np.int32]
    scalars: Floats  # the step norm, damping and predicted reduction describe the trial's step
    # These have an element for each column of J.
    x_best: Floats
    scales: Floats  # the diagonal of D², so that ‖Dp‖² is the sum of scales[i]·p[i]²
    step: Floats
    probe_states: Floats
    squares: Floats  # the column's sum of squares at the best point, before any linear scaling
    diagonal: Floats  # that of `sums`, as the engine left it
    means: Floats  # under linear scaling: the column's mean at the best point
    shares: Floats  # and its slope against the predictions
    lower: Floats  # under bounds
    upper: Floats
    holds: Floats  # likewise, as in `Subproblem`
    path: Floats
    temp: Floats  # and one more element


@helper
def state_of(solver: Solver, problem: int) -> State:
    problems, scratch = solver.problems, solver.scratch
    width, offset = problems.widths[problem], problems.offsets[problem]
    scalars = scratch.workspace[problem]
    vectors = scalars[NUM_SCALARS:]
    return State(
        width,
        problems.parameters[problem],
        solver.records[problem],
        problems.lines[problem],
        scratch.sums[offset:],
        scratch.model[offset:],
        scratch.cholesky[offset:],
        problems.factors[offset:],
        solver.param_index[problem],
        scalars,
        vectors,
        vectors[width:],
        vectors[2 * width :],
        vectors[3 * width :],
        vectors[4 * width :],
        vectors[5 * width :],
        vectors[6 * width :],
        vectors[7 * width :],
        vectors[8 * width :],
        vectors[9 * width :],
        vectors[10 * width :],
        vectors[11 * width :],
        vectors[12 * width :],
    )


@helper
def rounded(value: float, is_float32: bool) -> float:
    """Return a parameter's value as the engine takes it."""
    return float(np.float32(value)) if is_float32 else value
