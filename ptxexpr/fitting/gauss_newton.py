"""Makes the Gauss-Newton model at a problem's best point from its sums.

Under linear scaling the slope and the intercept are eliminated. They are then always optimal, and
need no steps: this is variable projection, with Kaufman's Jacobian.
"""

import math

from ptxexpr.fitting import precondition
from ptxexpr.fitting.lm_state import (
    COORD_REDUCTION,
    FACTOR,
    FORM,
    ROUGH_FACTOR,
    SLOPE,
    Solver,
    State,
)
from ptxexpr.fitting.triangles import SUM_ROUNDING, drop_dependent, packed
from ptxexpr.ir.program import Floats
from ptxexpr.jit.loops import helper

# The normal equations are in doubt if a pivot is under this many times the noise that they add.
_WEAK_PIVOT = 1e6
_RIDGE_SHARE = 0.1  # that noise holds a step back if it costs this share of the predicted reduction


@helper
def fit_line(sums: Floats, width: int, line: Floats) -> tuple[float, float, float, float]:
    """Centre the sums, and return the loss with the best (slope, centre, offset).

    Their residuals were computed with `line`, the previous estimate. The predictions' sum of
    squares becomes its reciprocal, or 0 if they are constant.
    """
    ones, predictions, residuals = width, width + 1, width + 2
    totals, weight = sums[packed(ones, 0) :], sums[packed(ones, ones)]
    shift = sums[packed(predictions, ones)] / weight
    offset = line[2] + line[0] * shift - sums[packed(residuals, ones)] / weight
    error_bound = SUM_ROUNDING * sums[packed(residuals, residuals)]
    min_squares = SUM_ROUNDING * sums[packed(predictions, predictions)]
    for i in range(residuals + 1):
        row = sums[packed(i, 0) :]
        mean = (totals[i] if i < ones else row[ones]) / weight
        for j in range(i + 1 if i != ones else 0):
            if j != ones:
                row[j] -= mean * (totals[j] if j < ones else sums[packed(j, ones)])
    loss, squares = sums[packed(residuals, residuals)], sums[packed(predictions, predictions)]
    slope = 1.0  # for constant predictions, which a slope of 0 would keep so
    sums[packed(predictions, predictions)] = 0
    if squares > min_squares:
        change = sums[packed(residuals, predictions)] / squares
        slope, loss = line[0] - change, loss - change * sums[packed(residuals, predictions)]
        error_bound += change * min_squares * change
        sums[packed(predictions, predictions)] = 1 / squares
    # Add the error bound, so that no trial point wins through cancellation error.
    return abs(loss) + error_bound, slope, line[1] + shift, offset


@helper
def _project(state: State, sign: float) -> None:
    """Add (1) or remove (-1) the predictions' part in the centred JᵀJ and Jᵀr."""
    width, sums = state.width, state.sums
    products = sums[packed(width + 1, 0) :]
    for i in range(width + 1):
        row = sums[packed(i if i < width else width + 2, 0) :]
        share = sign * (products[i] if i < width else row[width + 1]) * products[width + 1]
        for j in range(min(i + 1, width)):
            row[j] += share * products[j]


@helper
def take_sums(state: State, is_transformed: bool) -> None:
    """Under linear scaling, note each column's mean and share, and project the predictions out."""
    width, lower = state.width, state.preconditioner
    totals, products = state.sums[packed(width, 0) :], state.sums[packed(width + 1, 0) :]
    for i in range(width):
        total, product, mean = totals[i], products[i], 0.0
        if is_transformed:
            row, mean = lower[packed(i, 0) :], lower[packed(width, i)]
            total, product = total / row[i], product / row[i]
            for j in range(i):
                if row[j] != 0:
                    total, product = total + row[j] * totals[j], product + row[j] * products[j]
        is_finite = math.isfinite(state.diagonal[i])
        state.means[i] = mean + total / totals[width] if is_finite else 0.0
        state.shares[i] = product * products[width + 1] if is_finite else 0.0
    _project(state, -1.0)


@helper
def set_normal_equations(state: State, solver: Solver) -> None:
    """Make JᵀJ and Jᵀr the model.

    A column of J that is below its rounding noise, or not finite, becomes 0. The noise is added to
    the diagonal, so that the matrix stays positive definite when parameters are redundant.
    """
    width, model, slope, largest = state.width, state.model, state.scalars[SLOPE], 0.0
    last = state.sums[packed(width + 2 * solver.scaled, 0) :]
    for i in range(width):
        row, model_row = state.sums[packed(i, 0) :], model[packed(i, 0) :]
        state.squares[i], noise = state.diagonal[i], solver.noise * state.diagonal[i]
        diagonal = slope * (row[i] + noise) * slope
        usable = math.isfinite(diagonal) and row[i] > noise
        for j in range(i):
            model_row[j] = slope * row[j] * slope if usable and model[packed(j, j)] > 0 else 0.0
        model_row[i] = diagonal if usable else 0.0
        gradient = slope * last[i] if usable else 0.0
        model[packed(width, i)] = gradient
        if model_row[i] > 0:
            largest = max(largest, gradient / diagonal * gradient)
    state.scalars[COORD_REDUCTION] = largest


@helper
def set_factor(state: State, solver: Solver, is_transformed: bool) -> None:
    """Make an extended factor of J the model, and a preconditioner from it for the next sums."""
    width, lower, scaled = state.width, state.preconditioner, solver.scaled
    model, factor, diagonal = state.model, state.cholesky, state.diagonal
    # The model lacks what the line can do, but the engine's derivatives are only centred.
    for is_model in range(scaled, -1, -1):
        if scaled and not is_model:
            _project(state, 1.0)
        last = width + 2 * scaled
        precondition.factorise(state.sums, width, last, diagonal, lower, is_transformed, factor)
        if is_model == scaled:
            for i in range(packed(width, width)):
                model[i] = factor[i] * (state.scalars[SLOPE] if i < packed(width, 0) else 1.0)
    promise = 0.0
    for i in range(width):
        squares = (
            state.means[i] * state.sums[packed(width, width)] * state.means[i] if scaled else 0.0
        )
        for j in range(i + 1):
            squares += factor[packed(i, j)] * factor[packed(i, j)]
        state.squares[i] = squares if math.isfinite(diagonal[i]) else math.inf
        promise += model[packed(width, i)] * model[packed(width, i)]
    state.scalars[COORD_REDUCTION], state.scalars[FORM] = promise, FACTOR  # which bounds it
    if not solver.is_float32:
        error = precondition.derivative_error(False)
        drop_dependent(factor, width, state.squares, error, state.temp)
        if not precondition.is_resolved(factor, width, diagonal, lower, is_transformed):
            state.scalars[FORM] = ROUGH_FACTOR
        precondition.set_preconditioner(factor, width, state.squares, lower)
        for i in range(width * scaled):
            lower[packed(width, i)] = state.means[i]


@helper
def is_weak(state: State, noise: float) -> bool:
    """Tell whether the undamped normal equations, just factorised, may have lost a direction."""
    least = _WEAK_PIVOT * noise * state.scalars[SLOPE] * state.scalars[SLOPE]
    for i in range(state.width):
        inverse, squares = state.cholesky[packed(i, i)], state.squares[i]
        if 0 < squares < math.inf and not 0 < inverse * least * squares * inverse < 1:
            return True
    return False


@helper
def is_held_back(state: State, noise: float, predicted: float) -> bool:
    """Tell whether the noise on the diagonal of the normal equations is what limits the step."""
    cost = 0.0
    for i in range(state.width):
        if state.step[i] != 0:
            cost += state.step[i] * state.squares[i] * state.step[i]
    return bool(
        noise * state.scalars[SLOPE] * cost * state.scalars[SLOPE] > _RIDGE_SHARE * predicted
    )
