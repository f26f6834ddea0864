"""Sympy expressions to IR, in time proportional to their distinct nodes.

Sympy hashes, compares and prints by recursion, and without regard to sharing. So the walk knows
a node by its `id` alone, and an error names a class and never prints an expression.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, TypeAlias

import sympy
from sympy.codegen import cfunctions, numpy_nodes
from sympy.core.function import AppliedUndef

from ptxexpr.errors import FormulaError
from ptxexpr.frontend.source import Source, apply, piecewise
from ptxexpr.ir import Writer, check_size
from ptxexpr.ops.table import OP, OPS, SYMPY_CONSTANTS
from ptxexpr.scalars import to_float

Expr: TypeAlias = Any

_OPERATORS = {
    getattr(module, name): op
    for op in OPS
    for name in op.sympy.split()
    for module in (sympy, cfunctions, numpy_nodes)
    if hasattr(module, name)
}
_CONSTANTS = {type(getattr(sympy, name)): value for name, value in SYMPY_CONSTANTS.items()}
_CONSTANTS[type(-sympy.oo)] = -math.inf
_EXACT_INTEGERS = 2**24  # in float32
_NEEDS_DOIT = (sympy.Derivative, sympy.Integral, sympy.Sum, sympy.Product, sympy.Limit, sympy.Subs)


def convert(expr: Expr) -> Source:
    return _Converter().convert(expr)


class _Converter:
    def __init__(self) -> None:
        self._writer = Writer()
        self._nodes: dict[int, int] = {}  # the id of an expression -> its node
        self._symbols: dict[str, Expr] = {}

    def convert(self, root: Expr) -> Source:
        stack: list[tuple[Expr, Sequence[Expr] | None]] = [(root, None)]
        while stack:
            expr, children = stack.pop()
            if children is not None:
                operands = [self._nodes[id(child)] for child in children]
                self._nodes[id(expr)] = self._write(expr, operands)
            elif id(expr) not in self._nodes:
                children = _children(expr)
                check_size(len(children))
                stack.append((expr, children))
                stack.extend((child, None) for child in reversed(children))
        return Source(self._writer.finish(self._nodes[id(root)]))

    def _write(self, expr: Expr, operands: list[int]) -> int:
        writer, kind = self._writer, type(expr)
        if kind is sympy.Mul:
            return self._product(expr.args, operands)
        if kind is sympy.Pow:
            return self._power(operands[0], expr.exp, operands[1])
        if kind in _OPERATORS:
            op = _OPERATORS[kind]
            return (
                operands[0] if op.variadic and len(operands) == 1 else apply(writer, op, operands)
            )
        if kind is sympy.Piecewise:
            return piecewise(writer, operands)
        if kind is sympy.UnevaluatedExpr:
            return operands[0]
        if kind in _CONSTANTS:
            return writer.literal(_CONSTANTS[kind])
        if isinstance(expr, sympy.Symbol):
            return self._symbol(expr)
        return writer.literal(to_float(Fraction(expr.p, expr.q) if expr.is_Rational else expr))

    def _symbol(self, symbol: Expr) -> int:
        other: Expr = self._symbols.setdefault(symbol.name, symbol)
        if (symbol.is_Dummy or other.is_Dummy) and other != symbol:
            raise FormulaError(
                f"a Dummy and another symbol are both named {symbol.name!r}; data is bound by "
                "name, so give each a name of its own"
            )
        return self._writer.name(symbol.name)

    def _power(self, base: int, exponent: Expr, exponent_node: int) -> int:
        """Sympy writes cbrt(x) as x**(1/3). A rounded 1/3 would cost it hundreds of ULP."""
        writer = self._writer
        if exponent.is_Rational and (exponent.p, exponent.q) == (1, 3):
            negative = writer.apply(OP["lt"], base, writer.literal(0))
            root = writer.apply(OP["cbrt"], base)
            return writer.apply(OP["where"], negative, writer.literal(math.nan), root)
        return writer.apply(OP["pow"], base, exponent_node)

    def _product(self, factors: Sequence[Expr], nodes: list[int]) -> int:
        """A product as sympy prints it: x/(3*y), which it holds as (1/3)*x*y**-1, divides once."""
        writer = self._writer
        above, below = [], []
        for factor, node in self._join_logarithms(list(zip(factors, nodes, strict=True))):
            if _is_divisor(factor):
                exponent = -factor.exp
                size = self._write(exponent, [])
                below.append(self._power(node, exponent, size))
            elif _is_small_fraction(factor):
                # Scaled exactly, so that multiplying by the numerator cannot overflow.
                scale = 2 ** (abs(factor.p) - 1).bit_length()
                above.append(writer.literal(factor.p / scale))
                below.append(writer.literal(factor.q / scale))
            else:
                above.append(node)
        numerator = self._multiply(above or [writer.literal(1)])
        return writer.apply(OP["div"], numerator, self._multiply(below)) if below else numerator

    def _join_logarithms(self, factors: list[tuple[Expr, int]]) -> list[tuple[Expr, int]]:
        """Sympy holds log(x, 10) as log(x)/log(10), which at 1000 is 2.9999999999999996."""
        logs = [i for i, (factor, _) in enumerate(factors) if _is_log(factor)]
        for i, (factor, _) in enumerate(factors if logs else ()):
            divides = _is_divisor(factor) and factor.exp == -1
            if divides and _is_log(factor.base) and factor.base.args[0].is_Integer:
                log = factors[logs[-1]][0]
                operands = (self._nodes[id(each.args[0])] for each in (log, factor.base))
                factors[logs[-1]] = log, self._writer.apply(OP["logbase"], *operands)
                return factors[:i] + factors[i + 1 :]
        return factors

    def _multiply(self, nodes: list[int]) -> int:
        return nodes[0] if len(nodes) == 1 else apply(self._writer, OP["mul"], nodes)


def _is_divisor(factor: Expr) -> bool:
    if type(factor) is not sympy.Pow:
        return False
    exponent = factor.exp
    return bool((exponent.is_Rational or exponent.is_Float) and exponent.is_negative)


def _is_log(expr: Expr) -> bool:
    return type(expr) is sympy.log and len(expr.args) == 1


def _is_small_fraction(factor: Expr) -> bool:
    return bool(factor.is_Rational and 1 < factor.q < _EXACT_INTEGERS > abs(factor.p))


def _children(expr: Expr) -> Sequence[Expr]:
    """The subexpressions that must be converted first. Refuses what has no operator."""
    kind = type(expr)
    if kind is sympy.Mul:
        return [factor.base if _is_divisor(factor) else factor for factor in expr.args]
    if kind in _OPERATORS or kind is sympy.UnevaluatedExpr:
        return tuple(expr.args)
    if kind is sympy.Piecewise:
        return [part for branch in expr.args for part in branch.args]
    if kind in _CONSTANTS or isinstance(expr, sympy.Symbol | sympy.Rational | sympy.Float):
        return ()

    if isinstance(expr, AppliedUndef):
        advice = "it is an undefined function, so substitute its definition or a Symbol"
    elif isinstance(expr, _NEEDS_DOIT):
        advice = "call .doit() on the expression first"
    elif isinstance(expr, sympy.Poly):
        advice = "call .as_expr() on it first"
    elif isinstance(expr, sympy.Indexed):
        advice = "replace each indexed element with a Symbol"
    else:
        advice = "rewrite it with the operators in docs/operators.md"
    raise FormulaError(f"unsupported function or expression {kind.__name__}; {advice}")
