"""Takes one Levenberg-Marquardt step for one problem, given JᵀJ, Jᵀr and rᵀr at its trial point.

This is the trust-region form: subject to ‖Dp‖ ≤ Δ, a step p minimises the Gauss-Newton model ‖r +
Jp‖². The radius Δ follows the ratio of actual to predicted reduction. Each call accepts or rejects
one trial point and proposes the next.

The model is the normal equations until they are seen to have lost digits that matter, and from
then on a factor of J. The same source is compiled for the CPU and for the GPU.
"""

import math

from ptxexpr.fitting import gauss_newton, probes
from ptxexpr.fitting.active_set import Box, solve_within
from ptxexpr.fitting.lm_state import (
    CENTRE,
    CLEARS,
    COORD_REDUCTION,
    DAMPING,
    ESCAPES,
    FACTOR,
    FORM,
    LINEARITY,
    LOSS,
    NORMAL_EQUATIONS,
    NUM_SCALARS,
    PREDICTED,
    PROBED,
    RADIUS,
    REGION,
    REVISIT,
    REVISITS,
    ROUGH_FACTOR,
    SLOPE,
    STEP,
    STEP_NORM,
    TARGET_SQUARES,
    TRIALS,
    Solver,
    State,
    rounded,
    state_of,
)
from ptxexpr.fitting.precondition import derivative_error
from ptxexpr.fitting.status import CONVERGED, NO_DERIVATIVE, NOT_FINITE, STALLED
from ptxexpr.fitting.triangles import SUM_ROUNDING, packed
from ptxexpr.fitting.trust_region import POOR_RATIO, Subproblem, clear_redundant, next_radius, solve
from ptxexpr.jit.loops import helper
from ptxexpr.losses.gram import ACTIVE

# The values of REGION, in the order that a fit goes through them.
_SPHERICAL, _ELLIPSOIDAL, _EXHAUSTED = range(3)
_ELLIPSOIDAL_RADIUS = 0.1  # the first radius of the ellipsoidal region, as a fraction of ‖r‖
# The values of LINEARITY. A formula is taken as linear, and given whole Gauss-Newton steps, from
# when a step leaves its derivatives as they were until such a step fails.
_UNKNOWN, _LINEAR, _NONLINEAR = range(3)
_MAX_REVISITS = 4
_MAX_ESCAPES = 5  # after which the start is taken to be on the edge of the formula's domain
MIN_SQUARES = 2.0**-1022  # below which a sum of squares has underflowed
_SPOILT_SHARE = 1e-4  # of the loss, which the rounding of a redundant linear term may add

# A fit with no step left has converged if the model predicts no reduction above this fraction of
# the loss, plus what rounding in the predictions accounts for.
_STATIONARY_TOLERANCE = 1e-6
# Terms that cancel have so much rounding that it could excuse any gain. So it excuses only this
# share of the loss, unless the residuals are all rounding, and under this share of the targets.
_SLIGHT_SHARE = 1e-3
_PREDICTION_ULPS = 16  # the rounding error assumed in the predictions
_FLOAT64_EPSILON = 2.0**-52
_FLOAT32_EPSILON = 2.0**-23


@helper
def advance(problem: int, solver: Solver) -> None:
    """Accept or reject a problem's trial point; then set the next one, or the final status."""
    problems = solver.problems
    if problems.status[problem] != ACTIVE:
        return
    state = state_of(solver, problem)
    records, scalars, line = state.records, state.scalars, state.line
    gradient = state.sums[packed(state.width + 2 * solver.scaled, 0) :]
    for i in range(state.width):
        squares = state.sums[packed(i, i)]
        # A column that is too small to square is as useless as one that is too large, and is not 0.
        state.diagonal[i] = math.inf if squares < MIN_SQUARES and gradient[i] != 0 else squares
    loss, slope, centre, offset = state.sums[packed(state.width, state.width)], 1.0, 0.0, 0.0
    if solver.scaled:
        loss, slope, centre, offset = gauss_newton.fit_line(state.sums, state.width, line)

    trials = records[TRIALS]
    records[TRIALS] += 1
    if trials <= 0 and not math.isfinite(loss):
        problems.status[problem] = NOT_FINITE
        return
    if trials < 0:
        line[0], line[1], line[2] = slope, centre, offset
        return
    if trials == 0:
        _gather_bounds(state, solver, problems.formulas[problem])
    is_accepted = _judge(state, solver, loss, trials == 0)
    if is_accepted:
        records[LOSS], scalars[SLOPE], scalars[CENTRE], line[2] = loss, slope, centre, offset
        for i in range(state.width):
            state.x_best[i] = state.x_trial[state.param_index[i]]
        if solver.scaled:
            gauss_newton.take_sums(state, problems.is_transformed[problem] != 0)

    active = scalars[ESCAPES] == _MAX_ESCAPES and probes.step_alone(state, solver)
    if not active:
        active = scalars[PROBED] < 0 and _go_on(state, solver, problem, is_accepted, trials == 0)
    if not active:
        status = _final_status(state, solver)
        problems.is_transformed[problem] = 0  # A probe that succeeds starts the fit anew.
        line[0], line[1] = scalars[SLOPE], scalars[CENTRE]
        active = probes.propose(state, solver) and (
            status != NO_DERIVATIVE or trials < solver.iterations
        )
        if not active:
            problems.status[problem] = status
    if not active or trials == solver.iterations or scalars[PROBED] == REVISIT:
        line[0], line[1] = scalars[SLOPE], scalars[CENTRE]
        for i in range(state.width):
            state.x_trial[state.param_index[i]] = state.x_best[i]


@helper
def _gather_bounds(state: State, solver: Solver, formula: int) -> None:
    if solver.bounds:
        lower, upper = solver.bounds
        for i in range(state.width):
            state.lower[i] = lower[formula, state.param_index[i]]
            state.upper[i] = upper[formula, state.param_index[i]]


@helper
def _judge(state: State, solver: Solver, loss: float, is_start: bool) -> bool:
    """Learn what a trial's loss has to teach; return whether it is the new best point."""
    scalars, reduction = state.scalars, state.records[LOSS] - loss
    probed = STEP if is_start else int(scalars[PROBED])
    if probed == REVISIT:
        return True
    if probed == STEP and not is_start:
        ratio = reduction / scalars[PREDICTED]
        scalars[ESCAPES] = -math.inf if math.isfinite(loss) else scalars[ESCAPES] + 1
        if scalars[LINEARITY] != _LINEAR:
            scalars[RADIUS] = next_radius(scalars[RADIUS], scalars[STEP_NORM], ratio)
            if scalars[LINEARITY] == _UNKNOWN and _has_same_derivatives(state):
                scalars[LINEARITY] = _LINEAR
        elif not ratio >= POOR_RATIO:
            # The step was fitted to the rounding of the terms that it removes. The next is not.
            rounding = _rounding(state, solver)
            if scalars[CLEARS] != 0 and -reduction < rounding * rounding:
                return True
            scalars[LINEARITY] = _NONLINEAR
            if scalars[PREDICTED] <= _min_reduction(state, solver):
                scalars[REGION] = _EXHAUSTED
        return bool(reduction > 0)
    # A probe counts as better only if it reduces the loss by more than rounding could.
    if is_start or reduction > _min_reduction(state, solver):
        for field in range(NUM_SCALARS):
            scalars[field] = 0
        _reset_region(state, True)
        return True
    if scalars[ESCAPES] != _MAX_ESCAPES:
        probes.record_failure(state, probed, math.isfinite(loss))
    return False


@helper
def _has_same_derivatives(state: State) -> bool:
    for i in range(state.width):
        if state.diagonal[i] != state.squares[i] and math.isfinite(state.squares[i]):
            return False
    return True


@helper
def _reset_region(state: State, is_at_trial: bool) -> None:
    """Make the trust region a sphere of radius max(‖x‖, 1), at the trial or the best point."""
    norm2 = 0.0
    for i in range(state.width):
        value = state.x_trial[state.param_index[i]] if is_at_trial else state.x_best[i]
        state.scales[i], norm2 = 1.0, norm2 + value * value
    state.scalars[RADIUS] = math.sqrt(norm2) if norm2 > 1 else 1.0
    state.scalars[REGION], state.scalars[PROBED] = _SPHERICAL, STEP


@helper
def _go_on(state: State, solver: Solver, problem: int, is_accepted: bool, is_start: bool) -> bool:
    """Update the model, and propose a step or a revisit; return False if neither is worth a pass.

    The normal equations give way to a factor of J if they are weak where that matters: for a
    linear formula, for a step that their noise holds back, or before the fit ends.
    """
    scalars, flags = state.scalars, solver.problems.is_transformed
    scalars[PROBED] = STEP
    while True:
        if is_accepted and scalars[FORM] == NORMAL_EQUATIONS:
            gauss_newton.set_normal_equations(state, solver)
        elif is_accepted:
            gauss_newton.set_factor(state, solver, flags[problem] != 0)
            flags[problem] = not solver.is_float32
        has_step = _propose_step(state, solver)
        is_normal = scalars[FORM] == NORMAL_EQUATIONS
        if not is_normal:
            is_in_doubt = not has_step and scalars[FORM] == ROUGH_FACTOR
        elif not has_step or scalars[LINEARITY] == _LINEAR:
            is_in_doubt = gauss_newton.is_weak(state, solver.noise)
        else:
            is_in_doubt = (
                is_accepted
                and not is_start
                and scalars[DAMPING] == 0
                and gauss_newton.is_held_back(state, solver.noise, scalars[PREDICTED])
            )
        if not is_in_doubt or scalars[REVISITS] == _MAX_REVISITS:
            if not has_step:
                probes.find_suspects(state, solver)
            return has_step
        if not has_step:  # Whatever a better model reveals is worth a whole step.
            scalars[LINEARITY] = _LINEAR
            _reset_region(state, False)
        scalars[FORM] = FACTOR
        if not (is_normal and is_accepted):  # The sums of the best point are gone, or used up.
            scalars[PROBED] = REVISIT
            scalars[REVISITS] += 1
            return True


@helper
def _propose_step(state: State, solver: Solver) -> bool:
    """Set the next trial point; or return False, with the undamped step's predicted reduction.

    The trust region starts spherical (D = I), which finds better minima. If its radius then allows
    no useful reduction, the problem may be poorly scaled, with one sensitive parameter holding back
    the rest. From then on the region is ellipsoidal: D² is the largest diagonal of JᵀJ seen since.
    """
    scalars, size, tolerance = state.scalars, abs(state.records[LOSS]), solver.tolerance
    is_factored, slope = scalars[FORM] != NORMAL_EQUATIONS, scalars[SLOPE]
    error = derivative_error(solver.is_float32) * abs(slope)
    holds = (state.holds, state.path) if solver.bounds else ()
    given = state.width, state.model, is_factored, state.squares, error, state.scales, holds
    model = Subproblem(*given, state.step, state.cholesky, state.temp)
    while True:
        for i in range(state.width if scalars[REGION] == _ELLIPSOIDAL else 0):
            squares = slope * state.squares[i] * slope if is_factored else state.model[packed(i, i)]
            state.scales[i] = max(state.scales[i], squares if math.isfinite(squares) else 0.0)
        radius, guess, clears = scalars[RADIUS], scalars[DAMPING], False
        if scalars[LINEARITY] == _LINEAR or scalars[REGION] == _EXHAUSTED:
            radius, guess = math.inf, 0.0
        if solver.bounds:
            box = Box(state.lower, state.upper, state.x_best)
            norm, damping, predicted = solve_within(model, box, radius, guess)
        else:
            norm, damping, predicted = solve(model, radius, guess, False)
        # Under linear scaling the formula's own size is redundant, and no step can remove it.
        if is_factored and scalars[LINEARITY] == _LINEAR and not solver.scaled:
            clears = clear_redundant(model, state.x_best, _SPOILT_SHARE * abs(size - predicted))
        scalars[STEP_NORM], scalars[DAMPING], scalars[PREDICTED] = norm, damping, predicted
        scalars[CLEARS] = clears
        if scalars[REGION] == _EXHAUSTED:
            return False
        # A small predicted reduction does not show convergence if the radius is what limits it.
        radius_limited = damping > 0 and scalars[COORD_REDUCTION] > tolerance * size
        threshold = min(tolerance, SUM_ROUNDING) if radius_limited else tolerance
        if (clears or predicted > threshold * size) and _apply_step(state, solver):
            return True
        if damping == 0:
            return False
        scalars[REGION] += 1
        scalars[DAMPING] = 0
        scalars[RADIUS] = _ELLIPSOIDAL_RADIUS * math.sqrt(max(size, scalars[COORD_REDUCTION]))
        for i in range(state.width):
            state.scales[i] = 0


@helper
def _apply_step(state: State, solver: Solver) -> bool:
    """Set the trial point to the best point plus the step; return whether the two differ."""
    if solver.scaled:
        _follow_line(state, solver)
    moved = False
    for i in range(state.width):
        old, step = state.x_best[i], state.step[i]
        new = rounded(old + step, solver.is_float32)
        if solver.bounds:
            lower, upper = state.lower[i], state.upper[i]
            new = lower if step <= lower - old else upper if step >= upper - old else new
            new = min(max(new, lower), upper)
        changes = math.isfinite(new) and step != 0 and new != rounded(old, solver.is_float32)
        state.x_trial[state.param_index[i]] = new if changes else old
        moved = moved or changes
    return moved


@helper
def _follow_line(state: State, solver: Solver) -> None:
    """Set the trial's line; and for a linear formula, make the step exact.

    The model changes the slope by some factor, which also multiplies the effect of the step. Such
    a step may change the predictions beyond recognition, so the line is moved with them.
    """
    gain, shift, step = 1.0, 0.0, state.step
    if state.scalars[LINEARITY] == _LINEAR:
        for i in range(state.width):
            gain -= state.shares[i] * step[i]
        for i in range(state.width):
            value = state.x_best[i] + step[i] / gain
            if not math.isfinite(value):
                gain = 1.0
            if solver.bounds:  # noqa: SIM102
                if not state.lower[i] <= value <= state.upper[i]:
                    gain = 1.0
        for i in range(state.width):
            step[i] /= gain
            shift += state.means[i] * step[i]
    state.line[0], state.line[1] = state.scalars[SLOPE] * gain, state.scalars[CENTRE] + shift


@helper
def _final_status(state: State, solver: Solver) -> int:
    """Return the status of a fit that has no step left to try."""
    if probes.lacks_derivative(state):
        return NO_DERIVATIVE
    predicted, loss = state.scalars[PREDICTED], abs(float(state.records[LOSS]))
    rounding, slight = _rounding(state, solver), _SLIGHT_SHARE * state.records[TARGET_SQUARES]
    is_exact = loss <= min(rounding * rounding, _SLIGHT_SHARE * slight)
    is_stationary = predicted <= _min_reduction(state, solver) and (
        is_exact or predicted <= max(solver.tolerance, _SLIGHT_SHARE) * loss
    )
    return CONVERGED if is_stationary and state.scalars[FORM] != ROUGH_FACTOR else STALLED


@helper
def _min_reduction(state: State, solver: Solver) -> float:
    """Return the loss reduction below which the tolerance or rounding error accounts for it."""
    loss = abs(float(state.records[LOSS]))
    share = max(solver.tolerance, _STATIONARY_TOLERANCE)
    return share * loss + _rounding(state, solver) * math.sqrt(loss)


@helper
def _rounding(state: State, solver: Solver) -> float:
    """Bound the norm of the rounding errors in the predictions at the best point."""
    squares = state.records[TARGET_SQUARES]
    for i in range(state.width):
        if math.isfinite(state.squares[i]):
            value = state.scalars[SLOPE] * state.x_best[i]
            squares += value * state.squares[i] * value
    epsilon = _FLOAT32_EPSILON if solver.is_float32 else _FLOAT64_EPSILON
    return _PREDICTION_ULPS * epsilon * math.sqrt(squares)
