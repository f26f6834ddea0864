"""Evaluates the loss beside the best point, where a parameter's derivative cannot be trusted.

The fit's derivatives take 0·∞ as 0, so one that is 0 on every row may be wrong, as that of
1/(1/a + 1/x) is at a = 0. A probe tries a value above the parameter's, and then one below.
Parameters that are 0 may act only to second order, as in c**2 or a*b, so they are then moved
further, and together.
"""

import math

from ptxexpr.fitting.lm_state import (
    ESCAPES,
    FORM,
    NORMAL_EQUATIONS,
    PROBED,
    SLOPE,
    STEP,
    Solver,
    State,
)
from ptxexpr.fitting.triangles import packed
from ptxexpr.jit.loops import helper

# Probe states: what is known of a parameter's derivative at the best point. All but the first and
# the last call for a probe.
_TRUSTED = 0
_ZERO = 1  # it is 0 on every row
_ZERO_PROBED_ABOVE = 2  # it is 0, and a larger value of the parameter was no better
_FLAT = 3  # it and the parameter are 0, and neither side was better
_FLAT_PROBED_ABOVE = 4  # nor was a value further above
_UNDEFINED = 5  # it is not finite on some row
_NOT_FINITE_ABOVE = 6  # it is undefined, and a larger value has no finite loss
_FINITE_ABOVE = 7  # it is undefined, and a larger value has a finite loss
_UNRESOLVED = 8  # it is undefined, and both sides have been probed

_PROBE_STEP = 2.0**-10  # relative to the parameter; absolute if the parameter is 0
_FAR_PROBE = 2.0**-3


@helper
def find_suspects(state: State, solver: Solver) -> None:
    """Set the probe states from the derivatives at the best point.

    Constant predictions have a slope of either sign, so they do not tell if a bound is in the way.
    """
    for i in range(state.width):
        squares = state.scalars[SLOPE] * state.squares[i] * state.scalars[SLOPE]
        if solver.bounds:
            is_inside = state.lower[i] < state.x_best[i] < state.upper[i]
            if solver.scaled and state.shares[i] == 0 and not is_inside and squares < math.inf:
                squares = 0.0
        state.probe_states[i] = (
            _ZERO if squares == 0 else _TRUSTED if math.isfinite(squares) else _UNDEFINED
        )


@helper
def lacks_derivative(state: State) -> bool:
    """Tell whether some derivative is not finite, and the probes so far have not settled it."""
    for i in range(state.width):  # noqa: SIM110
        if state.probe_states[i] >= _UNDEFINED:
            return True
    return False


@helper
def propose(state: State, solver: Solver) -> bool:
    """Perturb one parameter whose derivative is suspect; return False if there is none."""
    probed, is_far = STEP, False
    for i in range(state.width):
        value, probe_state, change = state.x_best[i], state.probe_states[i], 0.0
        if probed < 0 and _TRUSTED < probe_state < _UNRESOLVED:
            probed, is_far = i, probe_state in (_FLAT, _FLAT_PROBED_ABOVE)
            change = _FAR_PROBE if is_far else _PROBE_STEP * (abs(value) if value != 0 else 1.0)
            change = change if probe_state in (_ZERO, _FLAT, _UNDEFINED) else -change
        elif is_far and value == 0 and probe_state == _ZERO:
            change = _FAR_PROBE
        _move(state, solver, i, change)
    state.scalars[PROBED] = probed
    return probed >= 0


@helper
def step_alone(state: State, solver: Solver) -> bool:
    """Give the next parameter its own Gauss-Newton step; return False if each has had one.

    On the edge of a domain every joint step may leave it, however short, for one parameter's sake.
    """
    scalars, probed = state.scalars, STEP
    for i in range(state.width):
        change = 0.0
        is_next = probed < 0 and i > scalars[PROBED] and scalars[FORM] == NORMAL_EQUATIONS
        if is_next and state.width > 1 and state.model[packed(i, i)] > 0:
            probed, change = i, -state.model[packed(state.width, i)] / state.model[packed(i, i)]
        _move(state, solver, i, change)
    scalars[PROBED] = probed
    if probed < 0:
        scalars[ESCAPES] = -math.inf
    return probed >= 0


@helper
def _move(state: State, solver: Solver, i: int, change: float) -> None:
    value = state.x_best[i] + change if change != 0 else state.x_best[i]
    if solver.bounds:
        value = min(max(value, state.lower[i]), state.upper[i])
    state.x_trial[state.param_index[i]] = value


@helper
def record_failure(state: State, probed: int, is_finite: bool) -> None:
    """Update a parameter's probe state after a probe that did not reduce the loss.

    A parameter with no finite loss on either side, such as a whole exponent of a negative base, is
    at an isolated point of the formula's domain. It is optimal there, with or without a derivative.
    """
    old, new = int(state.probe_states[probed]), _UNRESOLVED
    if old == _ZERO:
        new = _ZERO_PROBED_ABOVE
    elif old == _FLAT or (old == _ZERO_PROBED_ABOVE and state.x_best[probed] == 0):
        new = old + 1
    elif old == _UNDEFINED:
        new = _FINITE_ABOVE if is_finite else _NOT_FINITE_ABOVE
    elif old < _UNDEFINED or (old == _NOT_FINITE_ABOVE and not is_finite):
        new = _TRUSTED
    state.probe_states[probed] = new
