"""Evaluate and differentiate sympy's orthogonal polynomials by their three-term recurrences.

In powers of x their terms cancel, and degree 40 has no correct digit in float32. The recurrences
take any values that have arithmetic, so that they serve real and complex arguments alike.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import sympy

from ptxexpr.errors import FormulaError
from ptxexpr.frontend.complex_pairs import select
from ptxexpr.frontend.sympy_graph import Expr
from ptxexpr.ops.machine import Real, where

Value: TypeAlias = Any

_MAX_DEGREE = 10_000
# Jacobi's explicit sum cancels above this degree, and its recurrences below this parameter.
_MAX_SUMMED, _MIN_JACOBI = 6, -5
_HALF = sympy.S.Half


class Family(NamedTuple):
    # Maps (k, p[k], p[k - 1], *parameters, x) to p[k + 1], for k from 1.
    step: Callable[..., Value]
    first: Callable[..., Value]  # maps (*parameters, x) to p[1]; p[0] is 1
    # Maps (n, *parameters, x) to the derivative by x: a factor, and a polynomial of degree n - 1
    # as its class and its parameters.
    derivative: Callable[..., tuple[Expr, ...]]


def _jacobi_step(k: int, p: Value, q: Value, a: Value, b: Value, x: Value) -> Value:
    s = a + b + 2 * k
    leading = (s + 1) * (s * (s + 2) * x + (a - b) * (a + b))
    return (leading * p - 2 * (a + k) * (b + k) * (s + 2) * q) / (2 * (k + 1) * (s + (1 - k)) * s)


FAMILIES: dict[type, Family] = {
    sympy.chebyshevt: Family(
        lambda k, p, q, x: 2 * x * p - q, lambda x: x, lambda n, x: (n, sympy.chebyshevu)
    ),
    sympy.chebyshevu: Family(
        lambda k, p, q, x: 2 * x * p - q, lambda x: 2 * x, lambda n, x: (2, sympy.gegenbauer, 2)
    ),
    sympy.legendre: Family(
        lambda k, p, q, x: ((2 * k + 1) * x * p - k * q) / (k + 1),
        lambda x: x,
        lambda n, x: (1, sympy.gegenbauer, 3 * _HALF),
    ),
    sympy.gegenbauer: Family(
        lambda k, p, q, a, x: (2 * (a + k) * x * p - (2 * a + (k - 1)) * q) / (k + 1),
        lambda a, x: 2 * a * x,
        lambda n, a, x: (2 * a, sympy.gegenbauer, a + 1),
    ),
    sympy.jacobi: Family(
        _jacobi_step,
        lambda a, b, x: ((a + b + 2) * x + (a - b)) / 2,
        lambda n, a, b, x: ((n + a + b + 1) / 2, sympy.jacobi, a + 1, b + 1),
    ),
    sympy.hermite: Family(
        lambda k, p, q, x: 2 * (x * p - k * q), lambda x: 2 * x, lambda n, x: (2 * n, sympy.hermite)
    ),
    sympy.hermite_prob: Family(
        lambda k, p, q, x: x * p - k * q, lambda x: x, lambda n, x: (n, sympy.hermite_prob)
    ),
    sympy.laguerre: Family(
        lambda k, p, q, x: ((2 * k + 1 - x) * p - k * q) / (k + 1),
        lambda x: 1 - x,
        lambda n, x: (-1, sympy.assoc_laguerre, 1),
    ),
    sympy.assoc_laguerre: Family(
        lambda k, p, q, a, x: ((a + (2 * k + 1) - x) * p - (a + k) * q) / (k + 1),
        lambda a, x: a + 1 - x,
        lambda n, a, x: (-1, sympy.assoc_laguerre, a + 1),
    ),
}


def _fdiff(self: Expr, argindex: int) -> Expr:
    [family], n = type(self).__bases__, _whole(self, self.args[0])
    if argindex < len(self.args):
        raise FormulaError(f"{family.__name__} can only be differentiated by its last argument")
    factor, lower, *parameters = FAMILIES[family].derivative(*self.args)
    return factor * INERT[lower](n - 1, *parameters, self.args[-1]) if n else sympy.S.Zero


# Subclasses that sympy does not multiply out when it substitutes in them or differentiates them.
INERT = {
    kind: type(kind.__name__, (kind,), {"eval": classmethod(lambda *_: None), "fdiff": _fdiff})
    for kind in (*FAMILIES, sympy.assoc_legendre)
}
FAMILIES |= {INERT[kind]: family for kind, family in FAMILIES.items()}


def polynomial(call: Expr, one: Value, *operands: Value) -> Value:
    """Return the value of a call, given those of 1 and of its arguments after the degree."""
    family, degree = FAMILIES[type(call)], _whole(call, call.args[0])
    previous, value = one, family.first(*operands)
    for k in range(1, degree):
        previous, value = value, family.step(k, value, previous, *operands)
    if isinstance(call, sympy.jacobi) and degree > 1:
        return _any_jacobi(call, value, one, *operands)
    return value if degree else one


def _any_jacobi(call: Expr, usual: Value, one: Value, a: Value, b: Value, x: Value) -> Value:
    """Replace the usual recurrence's value where a or b is -1 or less, as it has poles there."""
    n, parameters = int(call.args[0]), call.args[1:3]
    if all((each + 1).is_positive for each in parameters):
        return usual
    is_real = isinstance(x, Real)
    choose: Callable[..., Value] = where if is_real else select
    p, q = (a, b) if is_real else (a.re, b.re)
    if n <= _MAX_SUMMED:
        other = _jacobi_sum(n, one, a, b, x)
    elif any((each - _MIN_JACOBI).is_negative for each in parameters):
        raise FormulaError(
            f"jacobi of a degree above {_MAX_SUMMED} needs a and b to be {_MIN_JACOBI} or more"
        )
    else:
        is_stable = (p >= _MIN_JACOBI) & (q >= _MIN_JACOBI)
        other = choose(is_stable, _jacobi_lowered(n, one, a, b, x), one * math.nan)
    return choose((p > -1) & (q > -1), usual, other)


def _jacobi_sum(n: int, one: Value, a: Value, b: Value, x: Value) -> Value:
    """Sum binomial(n + a, n - k)·binomial(n + b, k)·((x - 1)/2)^k·((x + 1)/2)^(n - k) over k."""
    total = term = one
    for k in range(1, n + 1):
        term = term * (b + (n - k + 1)) * (x - 1) / (2 * k)
        total = total * (a + k) * (x + 1) / (2 * (n - k + 1)) + term
    return total


def _jacobi_lowered(n: int, one: Value, a: Value, b: Value, x: Value) -> Value:
    """Raise the degree from 0 while the parameters fall from a + n and b + n, with no poles."""
    previous, value = one * 0, one
    for k in range(n):
        slope = (a + (n - k)) * (1 + x) - (b + (n - k)) * (1 - x)
        weight = (1 - x) * (1 + x) * (a + b + (2 * n - k + 1)) / 2
        previous, value = value, (slope * value - weight * previous) / (2 * (k + 1))
    return value


def associated_legendre(call: Expr) -> Expr:
    """Rewrite `assoc_legendre(n, m, x)` as a multiple of a Gegenbauer polynomial."""
    n, order, x = call.args
    n, m = _whole(call, n), _whole(call, abs(order))
    if m > n:
        return sympy.S.Zero
    odd_factorial = math.prod(range(1, 2 * m, 2))
    scale = sympy.Rational(1, math.perm(n + m, 2 * m)) if order < 0 else (-1) ** m
    weight = ((1 - x) * (1 + x)) ** (m * _HALF)
    return scale * odd_factorial * weight * INERT[sympy.gegenbauer](n - m, m + _HALF, x)


def _whole(call: Expr, number: Expr) -> int:
    if not (number.is_Integer and 0 <= number <= _MAX_DEGREE):
        raise FormulaError(
            f"the degree of {type(call).__name__} must be a fixed whole number from 0 to "
            f"{_MAX_DEGREE:,}"
        )
    return int(number)
