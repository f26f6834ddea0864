"""The ways in which a fit can end."""

from enum import IntEnum

from ptxexpr.losses.gram import ACTIVE


class FitStatus(IntEnum):
    """Says why a formula's fit ended."""

    CONVERGED = 0
    ITERATION_LIMIT = ACTIVE  # also the status of a fit that is still running
    STALLED = 2
    NO_DERIVATIVE = 3
    NO_PARAMETERS = 4
    TOO_MANY_PARAMETERS = 5
    NOT_FINITE = 6


# As plain integers, for compiled loops.
CONVERGED, _, STALLED, NO_DERIVATIVE, NO_PARAMETERS, TOO_MANY_PARAMETERS, NOT_FINITE = map(
    int, FitStatus
)
