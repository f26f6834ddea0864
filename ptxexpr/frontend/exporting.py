"""IR back to sympy, unevaluated, as sympy's own simplifications would change values."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence

import sympy
from sympy.functions.elementary.piecewise import ExprCondPair

from ptxexpr.frontend.symbolic import CLASSES, Expr
from ptxexpr.ir import NUMBER, VARIABLE, Node, Program
from ptxexpr.ops.table import CONSTANT_SPELLINGS, OPS

_ARE_CONDITIONS = {"and", "or", "xor", "not"}
_GIVE_CONDITIONS = _ARE_CONDITIONS | {"lt", "le", "gt", "ge", "eq", "ne"}


def to_sympy(program: Program, constants: Collection[str]) -> Iterator[Expr]:
    """`program` must have no macros."""
    names = [
        _constant(CONSTANT_SPELLINGS[name]) if name in constants else sympy.Symbol(name)
        for name in program.variables
    ]
    return (_expression(nodes, names) for nodes in program.formulas())


def _expression(nodes: Sequence[Node], names: Sequence[Expr]) -> Expr:
    values: list[Expr] = []
    conditions: dict[int, Expr] = {}  # of the nodes that are 1 where one holds, and else 0

    def condition(node: int) -> Expr:
        return (
            conditions[node] if node in conditions else _raw(sympy.Ne, values[node], sympy.S.Zero)
        )

    for i, (code, operands, value) in enumerate(nodes):
        if not operands:
            values.append(names[int(value)] if code == VARIABLE else _number(value, code == NUMBER))
            continue
        op, arguments = OPS[code], [values[operand] for operand in operands]
        if op.name == "where":
            values.append(_choice(condition(operands[0]), *arguments[1:]))
        elif op.name in _GIVE_CONDITIONS:
            arguments = list(map(condition, operands)) if op.name in _ARE_CONDITIONS else arguments
            conditions[i] = _raw(CLASSES[op][0], *arguments)
            values.append(_choice(conditions[i], sympy.S.One, sympy.S.Zero))
        elif op.name in _SPECIAL:
            values.append(_SPECIAL[op.name](*arguments))
        else:
            values.append(_raw(CLASSES[op][0], *arguments))
        hash(values[-1])  # which sympy keeps, and would otherwise find by recursion
    return values[-1]


def _raw(kind: Expr, *arguments: Expr) -> Expr:
    """Even with evaluate=False, many classes examine their arguments, or rewrite them."""
    if kind in (sympy.Add, sympy.Mul, sympy.Pow):  # whose printers fail at a bare NaN
        arguments = tuple(sympy.UnevaluatedExpr(x) if x is sympy.nan else x for x in arguments)
    if kind is sympy.Xor:  # which holds a set of its arguments, and so could not have one twice
        a, b = arguments
        return _raw(sympy.And, _raw(sympy.Or, a, b), _raw(sympy.Not, _raw(sympy.And, a, b)))
    if kind in (sympy.Add, sympy.Mul):
        return kind._from_args(arguments, is_commutative=True)
    expr = sympy.Basic.__new__(kind, *arguments)
    if kind is sympy.Pow:
        expr.is_commutative = True
    elif issubclass(kind, sympy.core.operations.LatticeOp):
        expr._argset = frozenset(arguments)
    return expr


def _choice(condition: Expr, yes: Expr, no: Expr) -> Expr:
    branches = _raw(ExprCondPair, yes, condition), _raw(ExprCondPair, no, sympy.true)
    return _raw(sympy.Piecewise, *branches)


def _negated(x: Expr) -> Expr:
    return -x if x.is_Number and not x.is_zero else _raw(sympy.Mul, sympy.S.NegativeOne, x)


def _quotient(a: Expr, b: Expr) -> Expr:
    inverse = _raw(sympy.Pow, b, sympy.S.NegativeOne)
    return inverse if a is sympy.S.One else _raw(sympy.Mul, a, inverse)


def _floordiv(a: Expr, b: Expr) -> Expr:
    rest = _raw(sympy.Mod, a, b)
    nearly = _quotient(_raw(sympy.Add, a, _negated(rest)), b)
    rounded = _raw(sympy.floor, _raw(sympy.Add, nearly, sympy.S.Half))
    whole = _choice(_raw(sympy.Eq, _raw(sympy.Abs, rest), sympy.oo), sympy.S.NegativeOne, rounded)
    return _choice(_raw(sympy.Eq, b, sympy.S.Zero), _quotient(a, b), whole)


_SPECIAL: dict[str, Callable[..., Expr]] = {
    "sub": lambda a, b: _raw(sympy.Add, a, _negated(b)),
    "neg": _negated,
    "div": _quotient,
    "floordiv": _floordiv,
    "sqrt": lambda x: _raw(sympy.Pow, x, sympy.S.Half),
    "logbase": lambda x, base: _quotient(_raw(sympy.log, x), _raw(sympy.log, base)),
    "cbrt": lambda x: _raw(
        sympy.Mul, _raw(sympy.sign, x), _raw(sympy.Pow, _raw(sympy.Abs, x), sympy.Rational(1, 3))
    ),
    "re": lambda x: x,
}


def _constant(name: str) -> Expr:
    return sympy.Integer(name == "true") if name in ("true", "false") else getattr(sympy, name)


def _number(value: float, is_float: bool) -> Expr:
    if value == 0 and math.copysign(1, value) < 0:  # sympy has only one zero
        return _negated(_number(0.0, is_float))
    if not is_float and value.is_integer():
        return sympy.Integer(int(value))
    return sympy.Float(value, precision=53)
