"""Takes one Levenberg-Marquardt step for one problem, given JᵀJ, Jᵀr and rᵀr at its trial point.

This is the trust-region form: subject to ‖Dp‖ ≤ Δ, a step p minimises the Gauss-Newton model ‖r +
Jp‖². The radius Δ follows the ratio of actual to predicted reduction. Each call accepts or rejects
one trial point and proposes the next. A problem is one formula with one starting point.

The same source is compiled for the CPU and for the GPU. `trust_region` finds each step, and says
how the matrices are stored.
"""

import math
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.fitting.trust_region import SUM_ROUNDING, Subproblem, next_radius, packed, solve
from ptxexpr.ir.program import Floats
from ptxexpr.jit.loops import helper
from ptxexpr.losses.gram import ACTIVE, Problems
from ptxexpr.losses.statistics import SQUARES


class FitStatus(IntEnum):
    """Says why a formula's fit ended."""

    CONVERGED = 0
    ITERATION_LIMIT = ACTIVE  # also the status of a fit that is still running
    STALLED = 2
    NO_DERIVATIVE = 3
    NO_PARAMETERS = 4
    TOO_MANY_PARAMETERS = 5
    NOT_FINITE = 6


_CONVERGED, _STALLED = FitStatus.CONVERGED.value, FitStatus.STALLED.value
_NO_DERIVATIVE, _NOT_FINITE = FitStatus.NO_DERIVATIVE.value, FitStatus.NOT_FINITE.value

# The columns of `Solver.records`. LOSS is the best loss so far, initially infinite. TRIALS counts
# the points evaluated, including the start. It is initially 0; or -1 under linear scaling, where an
# extra pass first estimates the slope and intercept.
LOSS, TRIALS = range(2)
# A problem's row of `Scratch.workspace` starts with NUM_SCALARS scalars.
(
    _RADIUS,  # Δ
    _STEP_NORM,  # ‖Dp‖
    _DAMPING,  # λ
    _PREDICTED,  # the reduction of the loss that the model predicts for the step
    _COORD_REDUCTION,  # the largest that the model predicts for any one parameter alone
    _ELLIPSOIDAL,  # 1 once the trust region is scaled by the diagonal of JᵀJ, and 0 before
    _PROBED,  # the column of J whose parameter the trial probes, or -1 for an ordinary step
    NUM_SCALARS,
) = range(8)
# NUM_VECTORS vectors follow, each with an element per column of J; see `_ProblemState`.
_X_BEST, _SCALES, _STEP, _TEMP, _PROBE_STATES, NUM_VECTORS = range(6)

# Probe states: what is known of a parameter's derivative at the best point. All but the first and
# the last call for a probe.
_TRUSTED = 0
_ZERO = 1  # it is 0 on every row
_ZERO_PROBED_ABOVE = 2  # it is 0, and a larger value of the parameter was no better
_UNDEFINED = 3  # it is not finite on some row
_NOT_FINITE_ABOVE = 4  # it is undefined, and a larger value has no finite loss
_FINITE_ABOVE = 5  # it is undefined, and a larger value has a finite loss
_UNRESOLVED = 6  # it is undefined, and both sides have been probed

_ELLIPSOIDAL_RADIUS = 0.1  # the first radius of the ellipsoidal region, as a fraction of ‖r‖

# A fit with no step left has converged if no parameter alone predicts a reduction above this
# fraction of the loss, plus what rounding in the predictions accounts for.
_STATIONARY_TOLERANCE = 1e-6
_PREDICTION_ULPS = 16  # the rounding error assumed in the predictions
_PROBE_STEP = 2.0**-10  # relative to the parameter; absolute if the parameter is 0
_FLOAT64_EPSILON = 2.0**-52
_FLOAT32_EPSILON = 2.0**-23


class Scratch(NamedTuple):
    """Holds the solver's arrays that need no initialisation."""

    sums: Floats  # each problem's Gram matrix at its trial point, from an engine; overwritten
    normal: Floats  # at the same offsets: JᵀJ and then Jᵀr, at the best point
    # Likewise: the Cholesky factor of JᵀJ + λD², with its diagonal inverted.
    cholesky: Floats
    workspace: Floats  # (problems, NUM_SCALARS + NUM_VECTORS·derivatives)


class Solver(NamedTuple):
    """Holds the state and the options of a batch of least-squares problems."""

    problems: Problems  # their parameters are the trial points, and finally the best points
    records: Floats  # (problems, 2)
    param_index: NDArray[np.int32]  # (problems, derivatives): column of J -> parameter
    statistics: Floats  # of the targets, as `losses.statistics` lays them out
    scratch: Scratch
    iterations: int
    tolerance: float
    noise: float  # relative error in the diagonal of JᵀJ from rounding in the derivatives
    is_float32: bool  # whether the engine rounds the parameters to float32
    scaled: bool  # whether linear scaling is on; see `Gram`


class _ProblemState(NamedTuple):
    """Holds one problem's slices of the solver's arrays. `width` is the number of columns of J."""

    width: int
    x_trial: Floats
    records: Floats
    normal: Floats
    cholesky: Floats
    param_index: NDArray[np.int32]
    scalars: Floats  # the step norm, damping and predicted reduction describe the trial's step
    x_best: Floats
    scales: Floats  # the diagonal of D², so that ‖Dp‖² is the sum of scales[i]·p[i]²
    step: Floats
    temp: Floats
    probe_states: Floats


@helper
def advance(problem: int, solver: Solver) -> None:
    """Accept or reject a problem's trial point; then set the next one, or the final status."""
    problems = solver.problems
    if problems.status[problem] != ACTIVE:
        return
    state, affine = _state_of(solver, problem), problems.lines[problem]
    sums, records = solver.scratch.sums[problems.offsets[problem] :], state.records
    for i in range(state.width):
        state.temp[i] = solver.noise * sums[packed(i, i)]
    slope, centre, offset, residual_row = 1.0, 0.0, 0.0, state.width
    if solver.scaled:
        slope, centre, offset = _project_out_affine(sums, state.width, affine)
        residual_row += 2

    loss, trials = sums[packed(residual_row, residual_row)], records[TRIALS]
    records[TRIALS] += 1
    if trials <= 0 and not math.isfinite(loss):
        problems.status[problem] = _NOT_FINITE
        return
    probed = int(state.scalars[_PROBED]) if trials > 0 else -1
    # A probe counts as better only if it reduces the loss by more than rounding could.
    better = loss < records[LOSS] - (_min_reduction(state, solver) if probed >= 0 else 0.0)
    if trials <= 0 or better:
        affine[0], affine[1], affine[2] = slope, centre, offset
    if trials < 0:
        return
    if trials == 0 or (probed >= 0 and better):
        _initialise(state)
    elif probed >= 0:
        state.probe_states[probed] = _after_probe(
            int(state.probe_states[probed]), math.isfinite(loss)
        )
    else:
        scalars = state.scalars
        ratio = (records[LOSS] - loss) / scalars[_PREDICTED]
        scalars[_RADIUS] = next_radius(scalars[_RADIUS], scalars[_STEP_NORM], ratio)
    if better:
        records[LOSS] = loss
        _accept_trial(state, sums, residual_row, slope)

    active = state.scalars[_PROBED] < 0 and _propose_step(
        state, solver.tolerance, solver.is_float32
    )
    if not active:
        status = _final_status(state, solver)
        active = _propose_probe(state) and (status != _NO_DERIVATIVE or trials < solver.iterations)
        if not active:
            problems.status[problem] = status
    if not active or trials == solver.iterations:
        for i in range(state.width):
            state.x_trial[state.param_index[i]] = state.x_best[i]


@helper
def _state_of(solver: Solver, problem: int) -> _ProblemState:
    problems, scratch = solver.problems, solver.scratch
    width, offset, row = (
        problems.widths[problem],
        problems.offsets[problem],
        scratch.workspace[problem],
    )
    return _ProblemState(
        width,
        problems.parameters[problem],
        solver.records[problem],
        scratch.normal[offset:],
        scratch.cholesky[offset:],
        solver.param_index[problem],
        row,
        row[NUM_SCALARS + _X_BEST * width :],
        row[NUM_SCALARS + _SCALES * width :],
        row[NUM_SCALARS + _STEP * width :],
        row[NUM_SCALARS + _TEMP * width :],
        row[NUM_SCALARS + _PROBE_STATES * width :],
    )


@helper
def _project_out_affine(sums: Floats, width: int, affine: Floats) -> tuple[float, float, float]:
    """Eliminate linear scaling from the Gram matrix; return the best (slope, centre, offset).

    The slope and the intercept are then always optimal, and need no steps: this is variable
    projection, with Kaufman's Jacobian. The residuals in `sums` were computed with `affine`, the
    previous estimate.
    """
    ones, predictions, residuals = width, width + 1, width + 2
    shift = sums[packed(predictions, ones)] / sums[packed(ones, ones)]
    slope, offset = affine[0], affine[2] + affine[0] * shift
    offset -= sums[packed(residuals, ones)] / sums[packed(ones, ones)]
    error_bound = SUM_ROUNDING * sums[packed(residuals, residuals)]
    min_sum_squares = SUM_ROUNDING * sums[packed(predictions, predictions)]
    for pivot in range(ones, residuals):
        diagonal = sums[packed(pivot, pivot)]
        if pivot == predictions:
            # The predictions are constant, and a slope of 0 would keep them so.
            if not diagonal > min_sum_squares:
                slope = 1.0
                break
            change = sums[packed(residuals, predictions)] / diagonal
            slope -= change
            error_bound += change * min_sum_squares * change
        for i in range(residuals + 1):
            multiplier = sums[packed(max(i, pivot), min(i, pivot))] / diagonal
            for j in range(i + 1 if i != pivot else 0):
                if j != pivot:
                    sums[packed(i, j)] -= multiplier * sums[packed(max(j, pivot), min(j, pivot))]
    # Add the error bound, so that no trial point wins through cancellation error.
    sums[packed(residuals, residuals)] = abs(sums[packed(residuals, residuals)]) + error_bound
    return slope, affine[1] + shift, offset


@helper
def _initialise(state: _ProblemState) -> None:
    """Start from the trial point, with a new trust region."""
    for field in range(NUM_SCALARS):
        state.scalars[field] = 0
    state.scalars[_PROBED], norm2 = -1, 0.0
    for i in range(state.width):
        state.scales[i] = 1
        norm2 += state.x_trial[state.param_index[i]] * state.x_trial[state.param_index[i]]
    # The initial radius is max(‖x₀‖, 1).
    state.scalars[_RADIUS] = math.sqrt(norm2) if norm2 > 1 else 1.0


@helper
def _accept_trial(state: _ProblemState, sums: Floats, residual_row: int, slope: float) -> None:
    """Make the trial point the best point, and save its JᵀJ and Jᵀr.

    On entry `state.temp` holds the rounding noise of each diagonal element. A column of J that is
    below its noise, or not finite, becomes 0. The noise is added to the diagonal, so that the
    matrix stays positive definite when parameters are redundant.
    """
    state.scalars[_COORD_REDUCTION] = 0
    for i in range(state.width):
        state.x_best[i] = state.x_trial[state.param_index[i]]
        row, normal_row, noise = sums[packed(i, 0) :], state.normal[packed(i, 0) :], state.temp[i]
        diagonal = slope * (row[i] + noise) * slope
        state.probe_states[i] = _ZERO if noise == 0 else _TRUSTED
        if not math.isfinite(diagonal):
            state.probe_states[i] = _UNDEFINED
        usable = math.isfinite(diagonal) and row[i] > noise
        for j in range(i):
            normal_row[j] = (
                slope * row[j] * slope if usable and state.normal[packed(j, j)] > 0 else 0.0
            )
        normal_row[i] = diagonal if usable else 0.0
        gradient = slope * sums[packed(residual_row, i)] if usable else 0.0
        state.normal[packed(state.width, i)] = gradient
        if normal_row[i] > 0:  # the reduction predicted for a step along this coordinate alone
            state.scalars[_COORD_REDUCTION] = max(
                state.scalars[_COORD_REDUCTION], gradient / diagonal * gradient
            )


@helper
def _propose_step(state: _ProblemState, tolerance: float, is_float32: bool) -> bool:
    """Set the next trial point; return False if no step is worth trying.

    The trust region starts spherical (D = I), which finds better minima. If its radius then allows
    no useful reduction, the problem may be poorly scaled, with one sensitive parameter holding back
    the rest. From then on the region is ellipsoidal: D² is the largest diagonal of JᵀJ seen since.
    """
    scalars, size = state.scalars, abs(state.records[LOSS])
    model = Subproblem(
        state.width, state.normal, state.scales, state.step, state.cholesky, state.temp
    )
    while True:
        if scalars[_ELLIPSOIDAL] != 0:
            for i in range(state.width):
                state.scales[i] = max(state.scales[i], state.normal[packed(i, i)])
        norm, damping, predicted = solve(model, scalars[_RADIUS], scalars[_DAMPING])
        scalars[_STEP_NORM], scalars[_DAMPING], scalars[_PREDICTED] = norm, damping, predicted
        # A small predicted reduction does not show convergence if the radius is what limits it.
        radius_limited = scalars[_DAMPING] > 0 and scalars[_COORD_REDUCTION] > tolerance * size
        threshold = min(tolerance, SUM_ROUNDING) if radius_limited else tolerance
        if scalars[_PREDICTED] > threshold * size and _apply_step(state, is_float32):
            return True
        if scalars[_DAMPING] == 0 or scalars[_ELLIPSOIDAL] != 0:
            return False
        scalars[_ELLIPSOIDAL] = 1
        scalars[_DAMPING] = 0
        scalars[_RADIUS] = _ELLIPSOIDAL_RADIUS * math.sqrt(max(size, scalars[_COORD_REDUCTION]))
        for i in range(state.width):
            state.scales[i] = 0


@helper
def _propose_probe(state: _ProblemState) -> bool:
    """Perturb one parameter whose derivative is suspect; return False if there is none.

    The fit's derivatives take 0·∞ as 0, so one that is 0 on every row may be wrong, as that of
    1/(1/a + 1/x) is at a = 0. A probe evaluates the loss itself, first above the value and then
    below.
    """
    probed = -1
    for i in range(state.width):
        value, probe_state = state.x_best[i], state.probe_states[i]
        if probed < 0 and _TRUSTED < probe_state < _UNRESOLVED:
            probed, change = i, _PROBE_STEP * (abs(value) if value != 0 else 1.0)
            value += change if probe_state in (_ZERO, _UNDEFINED) else -change
        state.x_trial[state.param_index[i]] = value
    state.scalars[_PROBED] = probed
    return probed >= 0


@helper
def _after_probe(probe_state: int, finite: bool) -> int:
    """Return a parameter's probe state after a probe that did not reduce the loss.

    A parameter with no finite loss on either side, such as a whole exponent of a negative base, is
    at an isolated point of the formula's domain. It is optimal there, with or without a derivative.
    """
    if probe_state == _ZERO:
        return _ZERO_PROBED_ABOVE
    if probe_state == _UNDEFINED:
        return _FINITE_ABOVE if finite else _NOT_FINITE_ABOVE
    if probe_state == _ZERO_PROBED_ABOVE or (probe_state == _NOT_FINITE_ABOVE and not finite):
        return _TRUSTED
    return _UNRESOLVED


@helper
def _final_status(state: _ProblemState, solver: Solver) -> int:
    """Return the status of a fit that has no step left to try."""
    for i in range(state.width):
        if state.probe_states[i] >= _UNDEFINED:
            return _NO_DERIVATIVE
    return (
        _CONVERGED if state.scalars[_COORD_REDUCTION] <= _min_reduction(state, solver) else _STALLED
    )


@helper
def _min_reduction(state: _ProblemState, solver: Solver) -> float:
    """Return the loss reduction below which the tolerance or rounding error accounts for it."""
    squares, loss = solver.statistics[0, SQUARES], abs(float(state.records[LOSS]))
    for i in range(state.width):
        if state.normal[packed(i, i)] > 0:
            squares += state.x_best[i] * state.normal[packed(i, i)] * state.x_best[i]
    rounding = (
        _PREDICTION_ULPS
        * (_FLOAT32_EPSILON if solver.is_float32 else _FLOAT64_EPSILON)
        * math.sqrt(squares)
    )
    return max(solver.tolerance, _STATIONARY_TOLERANCE) * loss + rounding * math.sqrt(loss)


@helper
def _apply_step(state: _ProblemState, is_float32: bool) -> bool:
    """Set the trial point to the best point plus the step; return whether the two differ."""
    moved = False
    for i in range(state.width):
        old = state.x_best[i]
        new = _rounded(old + state.step[i], is_float32)
        changes = math.isfinite(new) and new != _rounded(old, is_float32)
        state.x_trial[state.param_index[i]] = new if changes else old
        moved = moved or changes
    return moved


@helper
def _rounded(value: float, is_float32: bool) -> float:
    return float(np.float32(value)) if is_float32 else value
