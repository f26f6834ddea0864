"""Evaluates the loss beside the best point, where a parameter's derivative cannot be trusted.

The fit's derivatives take 0·∞ as 0, so one that is 0 on every row may be wrong, as that of
1/(1/a + 1/x) is at a = 0. A probe tries a value above the parameter's, and then one below.
"""

import math

from ptxexpr.fitting.lm_state import PROBED, SLOPE, STEP, Solver, State, rounded
from ptxexpr.jit.loops import helper

# Probe states: what is known of a parameter's derivative at the best point. All but the first and
# the last call for a probe.
_TRUSTED = 0
_ZERO = 1  # it is 0 on every row
_ZERO_PROBED_ABOVE = 2  # it is 0, and a larger value of the parameter was no better
_UNDEFINED = 3  # it is not finite on some row
_NOT_FINITE_ABOVE = 4  # it is undefined, and a larger value has no finite loss
_FINITE_ABOVE = 5  # it is undefined, and a larger value has a finite loss
_UNRESOLVED = 6  # it is undefined, and both sides have been probed

_PROBE_STEP = 2.0**-10  # relative to the parameter; absolute if the parameter is 0


@helper
def find_suspects(state: State) -> None:
    """Set the probe states from the derivatives at the best point."""
    for i in range(state.width):
        squares = state.scalars[SLOPE] * state.squares[i] * state.scalars[SLOPE]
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
    probed = STEP
    for i in range(state.width):
        value, probe_state = state.x_best[i], state.probe_states[i]
        if probed < 0 and _TRUSTED < probe_state < _UNRESOLVED:
            probed, change = i, _PROBE_STEP * (abs(value) if value != 0 else 1.0)
            value += change if probe_state in (_ZERO, _UNDEFINED) else -change
            if solver.bounds:
                value = min(max(rounded(value, solver.is_float32), state.lower[i]), state.upper[i])
        state.x_trial[state.param_index[i]] = value
    state.scalars[PROBED] = probed
    return probed >= 0


@helper
def record_failure(state: State, probed: int, is_finite: bool) -> None:
    """Update a parameter's probe state after a probe that did not reduce the loss.

    A parameter with no finite loss on either side, such as a whole exponent of a negative base, is
    at an isolated point of the formula's domain. It is optimal there, with or without a derivative.
    """
    old, new = int(state.probe_states[probed]), _UNRESOLVED
    if old == _ZERO:
        new = _ZERO_PROBED_ABOVE
    elif old == _UNDEFINED:
        new = _FINITE_ABOVE if is_finite else _NOT_FINITE_ABOVE
    elif old == _ZERO_PROBED_ABOVE or (old == _NOT_FINITE_ABOVE and not is_finite):
        new = _TRUSTED
    state.probe_states[probed] = new
