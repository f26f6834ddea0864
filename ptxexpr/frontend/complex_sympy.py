"""Lower a sympy expression that has complex intermediate values to one of reals alone.

Each subexpression has two readings, and neither depends on what surrounds it. Its real one is its
value as a formula of its own. Its complex one is what `re`, `im`, `arg` and `conjugate` take, and
what is combined with any operand that holds I.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import sympy

from ptxexpr.errors import FormulaError
from ptxexpr.frontend import complex_pairs as pairs
from ptxexpr.frontend import orthogonal
from ptxexpr.frontend.calculus import ELEMENTS
from ptxexpr.frontend.complex_pairs import Complex
from ptxexpr.frontend.sympy_graph import Expr, Item, Shared, constant, traced
from ptxexpr.ops.machine import Real, call, where


class _Lowered(NamedTuple):
    real: Item  # NaN where that reading is not real
    value: Complex
    is_plain: bool = False  # whether `real` is the subexpression as it stands
    has_unit: bool = False  # whether it is complex through I or conjugate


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
    return done[id(root)].real


def _children(node: Expr) -> Sequence[Expr]:
    if type(node) is sympy.Piecewise:
        return [part for branch in node.args for part in branch.args]
    return () if isinstance(node, (*ELEMENTS, sympy.Derivative, sympy.Subs)) else node.args


def _lower(node: Expr, name: str | None, operands: list[_Lowered]) -> _Lowered:
    if node is sympy.I:
        return _Lowered(constant(math.nan).handle, Complex.of(None, constant(1)), has_unit=True)
    kind, value = type(node), _complex_reading(node, name, operands)
    has_unit = kind is sympy.conjugate or any(each.has_unit for each in operands)
    if value is not None and (has_unit or kind in _PARTS):
        real = value.to_real().handle
        return _Lowered(real, value, has_unit=has_unit and kind not in _REAL_VALUED)

    is_plain = all(each.is_plain for each in operands)
    real = node if is_plain else _rebuilt(node, [each.real for each in operands])
    if value is None or not value.imag:
        value = Complex.of(traced(real))
    return _Lowered(real, value, is_plain)


def _rebuilt(node: Expr, operands: list[Item]) -> Item:
    if type(node) is sympy.Piecewise:
        pairs = zip(operands[::2], operands[1::2], strict=True)
        operands = [sympy.Basic.__new__(sympy.Tuple, *pair) for pair in pairs]
    return Shared(sympy.Basic.__new__(type(node), *operands))


def _complex_reading(node: Expr, name: str | None, operands: list[_Lowered]) -> Complex | None:
    """Return the node's value on pairs, or None if that is its real reading."""
    kind, values = type(node), [operand.value for operand in operands]
    is_real, has_unit = not any(z.imag for z in values), any(x.has_unit for x in operands)
    leaves_reals = name in pairs.LEAVE_THE_REALS or (kind is sympy.Pow and not node.exp.is_Integer)
    needs_pairs = has_unit or leaves_reals or not is_real or kind in (*_PARTS, sympy.conjugate)
    if kind in _REAL_VALUED and not (has_unit or kind in _PARTS):
        return None
    if needs_pairs and (rule := _polynomial if kind in orthogonal.FAMILIES else _RULES.get(kind)):
        value: Complex = rule(node, *values)
        return value
    if name and name in pairs.FUNCTIONS and needs_pairs:
        value = pairs.FUNCTIONS[name](*values)
        return pairs.real_first(name, value, *values) if value.imag and values[0].real else value
    if isinstance(node, sympy.Function) and any(x.has_unit and x.value.imag for x in operands):
        raise FormulaError(f"{kind.__name__} of a complex value is unsupported")
    if continued := pairs.CONTINUED.get(kind.__name__):
        return continued(*(traced(operand.real) for operand in operands))
    return None


def _polynomial(node: Expr, degree: Complex, *operands: Complex) -> Any:
    return orthogonal.polynomial(node, Complex.of(constant(1)), *operands)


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


_PARTS = sympy.re, sympy.im, sympy.arg  # which take the complex reading of any operand
_REAL_VALUED = *_PARTS, sympy.Abs, sympy.Eq, sympy.Ne
_RULES: dict[type, Any] = {
    sympy.arg: lambda node, z: Complex.of(where(abs(z) == 0, math.nan, pairs.arg(z))),
    sympy.conjugate: lambda node, z: z.conjugate(),
    sympy.Add: lambda node, *terms: functools.reduce(operator.add, terms),
    sympy.Mul: lambda node, *factors: functools.reduce(operator.mul, factors),
    sympy.Pow: _power,
    sympy.log: _log,
    sympy.Piecewise: _piecewise,
    sympy.UnevaluatedExpr: lambda node, z: z,
    sympy.Eq: lambda node, a, b: Complex.of(_equal(a, b)),
    sympy.Ne: lambda node, a, b: Complex.of(1 - _equal(a, b)),
}
