"""Holds the rewrites that depend only on literal operands, which every encoder must apply alike.

`left` and `right` are the values of an operator's first two operands, or NaN for one that is not a
literal. An encoder first asks whether a power `expands`, and otherwise calls `rewrite`. What is
then still a `logbase` becomes div(log(a), log(b)), and that division is rewritten in its turn.
"""

import math

from ptxexpr.ir.program import CODE
from ptxexpr.jit.loops import helper
from ptxexpr.ops.powers import MAX_EXPONENT

_MUL, _DIV, _NEG, _POW, _EXP = (CODE[name] for name in ("mul", "div", "neg", "pow", "exp"))
_LOG2, _LOG10, _LOGBASE = (CODE[name] for name in ("log2", "log10", "logbase"))
_RE, _WHERE = CODE["re"], CODE["where"]
_MIN_INVERTIBLE = 2.0**-126  # the smallest normal float32
_MAX_INVERTIBLE = 2.0**125  # below this, the reciprocal is a normal float32 too


@helper
def expands(left: float, right: float) -> bool:
    """Return whether left**right is done by multiplications, as in `ops.powers`.

    A power of a finite literal other than 0 is folded instead.
    """
    if not 0 < abs(right) <= MAX_EXPONENT or 0 < abs(left) < math.inf:
        return False
    return int(2 * right) == 2 * right


@helper
def rewrite(code: int, left: float, right: float, left_is_literal: bool) -> tuple[int, int, float]:
    """Return (code, first, right) of a cheaper or more accurate operation, or of the same one.

    A unary result applies to operand `first`, and the identity `re` means that the result is that
    operand. Any other keeps the operands in their order. Operand 1, if it is a literal, has the
    value `right` from now on.
    """
    if code == _DIV and is_invertible(right) and _is_power_of_two(right):
        code, right = _MUL, 1 / right
    if code == _MUL and abs(left) == 1:
        return _RE if left > 0 else _NEG, 1, right
    if code == _MUL and abs(right) == 1:
        return _RE if right > 0 else _NEG, 0, right
    if code == _POW and left == math.e:  # pow with a rounded e would be x/2 ULP off
        return _EXP, 1, right
    if code == _POW and right == 0:
        return _RE, 1, 1.0
    if code == _LOGBASE and right in (2.0, 10.0):
        return _LOG2 if right == 2 else _LOG10, 0, right
    if code == _WHERE and left_is_literal:
        return _RE, 1 if left != 0 else 2, right
    return code, 0, right


@helper
def is_invertible(value: float) -> bool:
    """Return whether the value and its reciprocal are both normal numbers in float32."""
    return _MIN_INVERTIBLE <= abs(value) < _MAX_INVERTIBLE


@helper
def _is_power_of_two(value: float) -> bool:
    """Apply Muller's test: the first product is exact only if `value` has a single bit."""
    return 4503599627370497.0 * value - 4503599627370496.0 * value == value  # 2⁵² + 1 and 2⁵²
