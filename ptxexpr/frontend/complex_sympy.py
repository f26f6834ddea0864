"""Lower a sympy expression that has complex intermediate values to one of reals alone."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import sympy

from ptxexpr.errors import FormulaError
from ptxexpr.frontend import complex_pairs as pairs
from ptxexpr.frontend import orthogonal
from ptxexpr.frontend.calculus import ELEMENTS
from ptxexpr.frontend.complex_pairs import Complex
from ptxexpr.frontend.sympy_graph import Expr, Item, constant, traced
from ptxexpr.ops.machine import Real, call, where


class _Lowered(NamedTuple):
    value: Complex
    is_plain: bool = False  # whether the subexpression is real as it stands
    has_unit: bool = False  # whether it is complex through I, and not only outside a real domain


def lower(root: Expr, unary: Mapping[type, str], resolve: Callable[[Expr], Expr]) -> Item:
    """Return an item that is the expression's value where that is real, and NaN elsewhere.

    `unary` names the operator of each class, and `resolve` writes out a derivative or the like.
    """
    done: dict[int, _Lowered] = {}
    stack = [root := resolve(root)]
    while stack:
        children = list(map(resolve, _children(node := stack[-1])))
        if pending := [child for child in children if id(child) not in done]:
            stack += pending
        elif id(stack.pop()) not in done:
            done[id(node)] = _lower(node, unary.get(type(node)), [done[id(x)] for x in children])
    return done[id(root)].value.to_real().handle


def _children(node: Expr) -> Sequence[Expr]:
    if type(node) is sympy.Piecewise:
        return [part for branch in node.args for part in branch.args]
    return () if isinstance(node, (*ELEMENTS, sympy.Derivative, sympy.Subs)) else node.args


def _lower(node: Expr, name: str | None, operands: list[_Lowered]) -> _Lowered:
    if node is sympy.I:
        return _Lowered(Complex.of(None, constant(1)), has_unit=True)
    kind, values = type(node), [operand.value for operand in operands]
    is_real, has_unit = not any(z.imag for z in values), any(x.has_unit for x in operands)
    leaves_reals = name in pairs.LEAVE_THE_REALS or (kind is sympy.Pow and not node.exp.is_Integer)
    if all(operand.is_plain for operand in operands) and not (leaves_reals or kind in _PARTS):
        return _Lowered(Complex.of(traced(node)), is_plain=True)

    if rule := _RULES.get(kind):
        value = rule(node, *values)
    elif kind in orthogonal.FAMILIES:
        value = orthogonal.polynomial(node, Complex.of(constant(1)), *values[1:])
    elif name and name in pairs.FUNCTIONS and (leaves_reals or not is_real):
        value = pairs.FUNCTIONS[name](*values)
        if value.imag and values[0].real:
            value = pairs.real_first(name, value, *values)
    elif has_unit and isinstance(node, sympy.Function):
        raise FormulaError(f"{kind.__name__} of a complex value is unsupported")
    else:
        arguments = [
            argument if operand.is_plain else operand.value.to_real().handle
            for argument, operand in zip(node.args, operands, strict=True)
        ]
        value = Complex.of(traced(sympy.Basic.__new__(kind, *arguments)))
    return _Lowered(value, has_unit=has_unit and bool(value.imag))


def _power(node: Expr, base: Complex, exponent: Complex) -> Complex:
    if node.exp.is_Integer:
        if base.imag:
            return pairs.whole_power(base, int(node.exp))
        return Complex.of(call("pow", base.re, exponent.re))
    if node.exp.is_Rational and node.exp.q == 2:
        return pairs.whole_power(pairs.FUNCTIONS["sqrt"](base), node.exp.p)
    return pairs.power(base, exponent)


def _log(node: Expr, *values: Complex) -> Complex:
    logs = [pairs.real_first("log", pairs.FUNCTIONS["log"](z), z) for z in values]
    return functools.reduce(operator.truediv, logs)


def _piecewise(node: Expr, *parts: Complex) -> Complex:
    result = Complex.of(constant(math.nan))
    for value, condition in zip(parts[-2::-2], parts[::-2], strict=True):
        result = pairs.select(condition.re != 0, value, result)
    return result


def _equal(a: Complex, b: Complex) -> Real:
    return where((a.re == b.re) & (a.im == b.im), 1, 0)


_PARTS = {
    sympy.arg: lambda node, z: Complex.of(where(abs(z) == 0, math.nan, pairs.arg(z))),
    sympy.conjugate: lambda node, z: z.conjugate(),
}
_RULES: dict[type, Callable[..., Complex]] = {
    **_PARTS,
    sympy.Add: lambda node, *terms: functools.reduce(operator.add, terms),
    sympy.Mul: lambda node, *factors: functools.reduce(operator.mul, factors),
    sympy.Pow: _power,
    sympy.log: _log,
    sympy.Piecewise: _piecewise,
    sympy.UnevaluatedExpr: lambda node, z: z,
    sympy.Eq: lambda node, a, b: Complex.of(_equal(a, b)),
    sympy.Ne: lambda node, a, b: Complex.of(1 - _equal(a, b)),
}
