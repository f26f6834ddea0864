"""Define how each class of sympy node is written in prefix notation."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple, TypeAlias

import sympy
from sympy.codegen import cfunctions, numpy_nodes

from ptxexpr.errors import FormulaError
from ptxexpr.frontend.dialects import PLAIN
from ptxexpr.frontend.sympy_graph import Expr, Item, Tokens, token
from ptxexpr.frontend.text.diagnostics import arity_message
from ptxexpr.ir.program import CODE, LITERAL
from ptxexpr.ops.registry import OPS, Op
from ptxexpr.util.scalars import to_float

Stack: TypeAlias = list[Item]  # the last item is written next
# A rule takes a node's operands, returns the node's leading tokens, and pushes what follows them.
Rule: TypeAlias = Callable[[Sequence[Expr], Stack], Tokens]

# The sympy classes that mean each operator.
CLASSES = {
    op: [
        getattr(module, name)
        for name in op.sympy.split()
        for module in (sympy, cfunctions, numpy_nodes)
        if hasattr(module, name)
    ]
    for op in OPS
}
FRACTIONS = frozenset({sympy.Rational, type(sympy.S.Half)})
_MAX_EXACT_INTEGER = 2**24  # float32 holds every integer up to this

_MUL, _DIV, _POW, _WHERE, _LOGBASE = (
    token(CODE[name], 0) for name in ("mul", "div", "pow", "where", "logbase")
)
_ONE, _NAN = token(LITERAL, 1), token(LITERAL, math.nan)
_Rational, _Mul, _Pow, _Log = sympy.Rational, sympy.Mul, sympy.Pow, sympy.log
_MINUS_ONE = sympy.S.NegativeOne


class CubeRoot(NamedTuple):
    """Stands for base**(1/3), which unlike `cbrt` is NaN for a negative base."""

    base: Expr


def rational_value(number: Expr) -> float:
    p, q = number.p, number.q
    return float(p / q) if -1e300 < p < 1e300 else to_float(Fraction(p, q))


def _operator_rule(op: Op) -> Rule:
    """Build the rule for an operator, allowing for variadic calls, defaults and log(x, base)."""
    head, arity = token(CODE[op.name], 0), op.arity

    def rule(operands: Sequence[Expr], stack: Stack) -> Tokens:
        count = len(operands)
        if op.default is not None and count == arity - 1:
            return rule([*operands, token(LITERAL, op.default)], stack)
        stack += operands[::-1]
        if count == arity:
            return head
        if op.variadic and count:
            return head * (count - 1)
        if op.name == "log" and count == 2:
            return _LOGBASE
        raise FormulaError(arity_message(PLAIN.functions[op.name], count))

    return rule


def _dirac_delta(operands: Sequence[Expr], stack: Stack) -> Tokens:
    """Write it, or any of its derivatives, as 0/|sign(x)|, which is NaN at 0."""
    stack.append(operands[0])
    return _DIV + token(LITERAL, 0) + token(CODE["abs"], 0) + token(CODE["sign"], 0)


def _unevaluated(operands: Sequence[Expr], stack: Stack) -> Tokens:
    stack += operands
    return b""


def _piecewise(branches: Sequence[Expr], stack: Stack) -> Tokens:
    """Lower Piecewise to nested `where`s: the first value whose condition holds, else NaN."""
    stack.append(_NAN)
    for branch in reversed(branches):
        stack += *branch.args, _WHERE
    return b""


def _power(operands: Sequence[Expr], stack: Stack) -> Tokens:
    base, exponent = operands
    if type(exponent) is _Rational and exponent.p == 1 and exponent.q == 3:
        stack.append(CubeRoot(base))
        return b""
    stack += exponent, base
    return _POW


def product(factors: Sequence[Expr], stack: Stack) -> Tokens:
    """Lower a product as sympy prints it, with at most one division.

    For example, sympy stores x/(3*y) as (1/3)*x*y**-1.
    """
    numerator: list[Item] = []
    denominator: list[Item] = []
    divides_by_log = False
    for factor in factors:
        kind = type(factor)
        if kind is _Pow:
            base, exponent = factor._args
            if exponent is _MINUS_ONE:
                denominator.append(base)
                divides_by_log = divides_by_log or type(base) is _Log
            elif divisor := _divisor(base, exponent):
                denominator.append(divisor)
            else:
                numerator.append(factor)
        elif kind in FRACTIONS and factor.q < _MAX_EXACT_INTEGER > abs(factor.p):
            # Scale both by a power of two, so that multiplying by the numerator cannot overflow.
            scale = 2 ** (abs(factor.p) - 1).bit_length()
            numerator.append(token(LITERAL, factor.p / scale))
            denominator.append(token(LITERAL, factor.q / scale))
        else:
            numerator.append(factor)
    if divides_by_log and (fused := _fuse_logbase(factors)):
        return product(fused, stack)
    items = numerator or [_ONE]
    head = _MUL * (len(items) - 1)
    if denominator:
        head = _DIV + head
        if len(denominator) > 1:
            items.append(_MUL * (len(denominator) - 1))
        items += denominator
    items.reverse()
    stack += items
    return head


def _divisor(base: Expr, exponent: Expr) -> Item | None:
    """Return base**-exponent if the exponent is a negative rational, and otherwise None.

    A Float exponent is never negated, since it may be a parameter.
    """
    if not isinstance(exponent, _Rational) or exponent.p >= 0:
        return None
    if (exponent.p, exponent.q) == (-1, 3):
        return CubeRoot(base)
    return _POW, base, token(LITERAL, -rational_value(exponent))


def _fuse_logbase(factors: Sequence[Expr]) -> list[Item] | None:
    """Replace the factors log(x) and 1/log(n) by one `logbase`, or return None if there are none.

    Sympy stores log(x, 10) as log(x)/log(10), which at 1000 is 2.9999999999999996.
    """
    logs = [i for i, factor in enumerate(factors) if _is_log(factor)]
    for i, factor in enumerate(factors if logs else ()):
        divides = type(factor) is _Pow and factor.exp is _MINUS_ONE
        if divides and _is_log(factor.base) and factor.base.args[0].is_Integer:
            fused = list(factors)
            fused[logs[-1]] = _LOGBASE, *factors[logs[-1]].args, *factor.base.args
            return fused[:i] + fused[i + 1 :]
    return None


def _is_log(expr: Expr) -> bool:
    return type(expr) is _Log and len(expr.args) == 1


RULES: dict[type, Rule] = {
    **{kind: _operator_rule(op) for op, kinds in CLASSES.items() for kind in kinds},
    _Mul: product,
    _Pow: _power,
    sympy.DiracDelta: _dirac_delta,
    sympy.Piecewise: _piecewise,
    sympy.UnevaluatedExpr: _unevaluated,
}
