"""Define the internal operators that autodiff emits for the chain rule. No formula can call them.

A strict derivative computes each path's product of partials twice: in floating point, and as a sum
of magnitudes, which are log|value| (see `ops.magnitudes`). If the two disagree, the product has met
an overflow, an underflow or 0·∞, and is called suspect. A suspect product that still has its sign
is rebuilt from the magnitude. Any other is 0 if the magnitude shows it to be negligible, and else
NaN.
"""

import math

from ptxexpr.ops.compositions import maximum
from ptxexpr.ops.machine import Flag, Real, copysign, fma, isnan, slow_path, where
from ptxexpr.ops.polynomials import exp

# A path below this power of the smallest normal number is negligible: 1e-19 in float32 and 1e-154
# in float64. That covers the rows on which the root of an exponential begins to underflow.
_NEGLIGIBLE_POWER = 0.5
# Two magnitudes agree to within this power of the format's epsilon, well above their own rounding.
_TOLERANCE_POWER = 0.4
_COMPARABLE_GAP = 8  # if two terms' magnitudes are closer than this, neither dominates the sum
_MIN_SUSPECT = -1e30  # the lowest magnitude of a suspect product, as -inf means not suspect


def times(a: Real, b: Real) -> Real:
    """Return a·b, or 0 if either factor is 0, even if the other is infinite or NaN."""
    return where((a == 0) | (b == 0), 0, a * b)


def chain(adjoint: Real, partial: Real, live: Real) -> Real:
    """Multiply a path's product by one more partial, or mark the path as dead if `live` is 0.

    A dead path contributes exactly nothing, like a branch that is not taken. It is encoded as -0,
    which survives multiplication by infinity or NaN. Any other zero is +0, which times infinity is
    NaN. A product that would underflow to 0 becomes the smallest subnormal, to keep its sign.
    """
    format, product = adjoint.machine.format, adjoint * partial
    tiny = copysign(2.0 ** (1 - format.bias - format.fraction_bits), product)
    underflows = (product == 0) & (adjoint != 0) & (partial != 0)
    return where(_is_dead(adjoint) | (live == 0), -0.0, where(underflows, tiny, product + 0))


def passes(varies: Real, magnitude: Real) -> Real:
    """Return 0 if an operand absorbs changes in the other operand, and otherwise 1.

    It does so if it is locally constant (`varies` is 0) and is exactly 0 or infinite.
    """
    return where((varies == 0) & (abs(magnitude) == math.inf), 0, 1)


def normal_or(measured: Real, estimate: Real) -> Real:
    """Return the measured magnitude if it is that of a normal number, and else the estimate."""
    return where(_is_normal(measured), measured, estimate)


def sum_magnitude(measured: Real, a: Real, b: Real) -> Real:
    """Return the magnitude of a sum, from its measured magnitude and its terms' `a` and `b`."""
    cancels = (measured < a) & (abs(a - b) < 1) & _is_normal(a)
    mixed = (abs(measured) < math.inf) & (abs(a - b) < _COMPARABLE_GAP)
    return where(_is_normal(measured) | cancels | mixed, measured, maximum(a, b))


def doubt(adjoint: Real, measured: Real, magnitude: Real) -> Real:
    """Return `magnitude` if a path's product is suspect, and otherwise -inf.

    `measured` is log|adjoint|, and `magnitude` is the sum of the partials' magnitudes. The product
    is suspect if these disagree, unless the path is dead or truly overflows.
    """
    format = adjoint.machine.format
    agrees = abs(measured - magnitude) < 2 ** (-_TOLERANCE_POWER * format.fraction_bits)
    overflows = (measured == math.inf) & (magnitude > -_log_min_normal(adjoint) + math.log(4))
    reliable = _is_dead(adjoint) | agrees | overflows | (measured == magnitude)
    return where(reliable, -math.inf, where(magnitude < _MIN_SUSPECT, _MIN_SUSPECT, magnitude))


def settle(adjoint: Real, suspect_magnitude: Real, value: Real) -> Real:
    """Return a path's final derivative, given the result of `doubt` and the formula's value.

    Where the formula's value is NaN, a suspect product is never dropped as negligible.
    """
    negligible = (suspect_magnitude < _NEGLIGIBLE_POWER * _log_min_normal(adjoint)) & ~isnan(value)
    result = where(suspect_magnitude == -math.inf, adjoint, where(negligible, 0, math.nan))
    has_sign = (adjoint != 0) & (abs(adjoint) < math.inf) & (abs(suspect_magnitude) < math.inf)
    return slow_path(has_sign, lambda: copysign(exp(suspect_magnitude), adjoint), result)


def pull_back(total: Real, cotangent: Real, derivative: Real) -> Real:
    """Add cotangent·derivative to a total; or nothing, if the cotangent is 0 or the path dead."""
    return where((cotangent == 0) | _is_dead(derivative), total, fma(cotangent, derivative, total))


OPERATORS = times, chain, passes, normal_or, sum_magnitude, doubt, settle


def _is_dead(adjoint: Real) -> Flag:
    return (adjoint == 0) & (copysign(1, adjoint) < 0)


def _is_normal(magnitude: Real) -> Flag:
    return (magnitude > _log_min_normal(magnitude)) & (magnitude < math.inf)


def _log_min_normal(like: Real) -> float:
    """Return the magnitude of the smallest normal number in the format of `like`."""
    return (1 - like.machine.format.bias) * math.log(2)
