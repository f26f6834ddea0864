"""The operators that only derivatives are made of. No formula can name them.

A strict derivative takes each path's product of partials twice: in floating point, and as a sum of
magnitudes (see `ops.magnitudes`). Where the two disagree, the product has met an overflow, an
underflow or 0·∞. If it still has its sign, the magnitude restores it. Otherwise it is 0 if the
magnitude shows it to be negligible, and else NaN.
"""

import math

from ptxexpr.ops.compositions import maximum
from ptxexpr.ops.machine import Flag, Real, copysign, isnan, patch, where
from ptxexpr.ops.polynomials import exp

# A path below this power of the smallest normal number is negligible: 1e-19 in float32 and 1e-154
# in float64. That covers the rows on which the root of an exponential begins to underflow.
_NEGLIGIBLE = 0.5
# Two magnitudes agree to within this power of the format's epsilon, well above their own rounding.
_AGREEMENT = 0.4
_COMPARABLE = 8  # of two terms whose magnitudes are closer than this, neither stands for the sum
_LEAST_DOUBT = -1e30  # a finite magnitude, as -inf stands for no doubt


def times(a: Real, b: Real) -> Real:
    """Return a·b, but 0 if either is, even beside an infinity or NaN."""
    return where((a == 0) | (b == 0), 0, a * b)


def chain(adjoint: Real, partial: Real, live: Real) -> Real:
    """Multiply a path's product by one more partial, or mark the path as dead if `live` is 0.

    A dead path carries no change at all, as a branch not taken does. Its mark is -0, which stays
    through any infinity or NaN. Any other zero is +0, and times an infinity it is NaN. A product
    does not underflow to 0, so that it keeps its sign.
    """
    format, product = adjoint.machine.format, adjoint * partial
    least = copysign(2.0 ** (1 - format.bias - format.fraction_bits), product)
    underflows = (product == 0) & (adjoint != 0) & (partial != 0)
    return where(_is_dead(adjoint) | (live == 0), -0.0, where(underflows, least, product + 0))


def passes(moves: Real, magnitude: Real) -> Real:
    """Return 0 for a factor that absorbs any other, being a stationary exact 0 or ∞; else 1."""
    return where((moves == 0) & (abs(magnitude) == math.inf), 0, 1)


def normal_or(measured: Real, estimate: Real) -> Real:
    """Return the measured magnitude if it is that of a normal number, and else the estimate."""
    return where(_is_normal(measured), measured, estimate)


def sum_magnitude(measured: Real, a: Real, b: Real) -> Real:
    """Return the magnitude of a sum, from what was measured and from those of its terms."""
    cancels = (measured < a) & (abs(a - b) < 1) & _is_normal(a)
    mixed = (abs(measured) < math.inf) & (abs(a - b) < _COMPARABLE)
    return where(_is_normal(measured) | cancels | mixed, measured, maximum(a, b))


def doubt(adjoint: Real, measured: Real, magnitude: Real) -> Real:
    """Return -inf for a product that is dead or agrees with its magnitude; else that magnitude."""
    format = adjoint.machine.format
    agrees = abs(measured - magnitude) < 2 ** (-_AGREEMENT * format.fraction_bits)
    overflows = (measured == math.inf) & (magnitude > -_log_tiny(adjoint) + math.log(4))
    sound = _is_dead(adjoint) | agrees | overflows | (measured == magnitude)
    return where(sound, -math.inf, where(magnitude < _LEAST_DOUBT, _LEAST_DOUBT, magnitude))


def settle(adjoint: Real, doubt: Real, value: Real) -> Real:
    """Return a path's derivative. None in doubt is negligible where the formula's value is NaN."""
    negligible = (doubt < _NEGLIGIBLE * _log_tiny(adjoint)) & ~isnan(value)
    usual = where(doubt == -math.inf, adjoint, where(negligible, 0, math.nan))
    signed = (adjoint != 0) & (abs(adjoint) < math.inf) & (abs(doubt) < math.inf)
    return patch(signed, lambda: copysign(exp(doubt), adjoint), usual)


OPERATORS = times, chain, passes, normal_or, sum_magnitude, doubt, settle


def _is_dead(adjoint: Real) -> Flag:
    return (adjoint == 0) & (copysign(1, adjoint) < 0)


def _is_normal(magnitude: Real) -> Flag:
    return (magnitude > _log_tiny(magnitude)) & (magnitude < math.inf)


def _log_tiny(like: Real) -> float:
    """Return the magnitude of the smallest normal number in the format of `like`."""
    return (1 - like.machine.format.bias) * math.log(2)
