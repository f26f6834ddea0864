"""Define arithmetic that traps underflow, and the guard that looks for a trap. Autodiff emits them.

An operator traps by giving NaN where its result has underflowed, and otherwise has the bits of the
usual one. So a value that is computed with these alone is exact if it is 0, and has lost no digits
to underflow. An overflow needs no trap, as it stays infinite until something underflows.
"""

import math
from collections.abc import Callable
from typing import Any

from ptxexpr.ops import approximations
from ptxexpr.ops.machine import Flag, Machine, Operand, OperatorMachine, Real, call, where

# If one of these operators gives 0 or a subnormal number, nothing has been lost.
_CANNOT_UNDERFLOW_NAMES = """add sub neg mod floordiv fmod sqrt cbrt expm1 log log1p log2
log10 sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh abs sign floor ceil trunc
round frac min max clip heaviside copysign re im lt le gt ge eq ne and or xor not where"""
_CANNOT_UNDERFLOW = frozenset(_CANNOT_UNDERFLOW_NAMES.split())
# These are exact where their first operand is 0. Any 0 of the rest may be an underflow.
_EXACT_AT_ZERO = frozenset(["pow", "square", "cube", "atan2", "hypot", "erf"])


def trap_underflow(y: Real, cause: Real) -> Real:
    """Return `y`, or NaN if it is 0 or subnormal although `cause` is not 0."""
    return where(_is_tiny(y) & (cause != 0), math.nan, y)


def trap_mul(a: Real, b: Real) -> Real:
    product = a * b
    return where(_is_tiny(product) & (a != 0) & (b != 0), math.nan, product)


def trap_div(a: Real, b: Real) -> Real:
    return trap_underflow(a / b, a)


def fast_trap_div(a: Real, b: Real) -> Real:
    return trap_underflow(approximations.div(a, b), a)


def trap_times(a: Real, b: Real) -> Real:
    """Return a·b, or +0 if either factor is 0, even if the other is infinite or NaN."""
    product = a * b
    return where((a == 0) | (b == 0), 0, where(_is_tiny(product), math.nan, product))


def guard(x: Real) -> Real:
    """Return 1 if `x` is finite, and else 0.

    An interpreter may end the formula here if that is 1 on all the rows in hand. So what follows
    a guard must leave the outputs of such rows as they are.
    """
    return where(abs(x) < math.inf, 1, 0)


def nonzero(x: Operand) -> Operand:
    """Trace a trap of any 0, exact or not. A constant needs none."""
    return call("trap_underflow", x, 1) if isinstance(x, Real) else x


def apply(name: str, y: Real, *operands: Real) -> Real:
    """Trace the trapping form of an operator, given the usual one's result `y`."""
    if name in ("mul", "div"):
        return call(f"trap_{name}", *operands)
    if name == "times":
        return where(operands[0] == 0, 0, call("trap_mul", *operands))
    if name in _EXACT_AT_ZERO:
        return call("trap_underflow", y, operands[0])
    return y if name in _CANNOT_UNDERFLOW else call("trap_underflow", y, 1)


def run(function: Callable[..., tuple[Operand, ...]], *operands: Real) -> list[Operand]:
    """Trace a function with each of its operators in the trapping form."""
    machine = _TrappingMachine(operands[0].machine)
    results = function(*(Real(machine, operand) for operand in operands))
    return [x.handle if isinstance(x, Real) else x for x in results]


class _TrappingMachine(OperatorMachine[Real]):
    def __init__(self, inner: Machine[Any]) -> None:
        self._inner = inner

    def constant(self, value: float) -> Real:
        return Real(self._inner, self._inner.constant(value))

    def library(self, name: str, *operands: Real) -> Real:
        return apply(name, call(name, *operands), *operands)


def _is_tiny(x: Real) -> Flag:
    return abs(x) < 2.0 ** (1 - x.machine.format.bias)
