"""IR back to sympy, unevaluated, as sympy's own simplifications would change values."""

import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from itertools import pairwise

import sympy
from sympy.functions.elementary.piecewise import ExprCondPair

from ptxexpr.frontend.from_sympy import CLASSES, Expr
from ptxexpr.frontend.text.printer import simple_fraction
from ptxexpr.ir.program import NAMED_CONSTANT, NUMBER, VARIABLE, Node, Program
from ptxexpr.ops.registry import CONSTANT_SPELLINGS, OPS, SYMPY_CONSTANTS, TEXT_CONSTANTS
from ptxexpr.passes.const_fold import fold

_ARE_CONDITIONS = {"and", "or", "xor", "not"}
_GIVE_CONDITIONS = _ARE_CONDITIONS | {"lt", "le", "gt", "ge", "eq", "ne"}
_REPEAT_OPERANDS = {"cbrt", "floordiv", "xor"}  # as sympy has no class for just what they do
_DIVISIONS = {"div", "floordiv", "logbase"}  # which hold the inverse of their second operand
_IRRATIONALS = {
    value: getattr(sympy, name)
    for name, value in SYMPY_CONSTANTS.items()
    if math.isfinite(value) and not value.is_integer()
}


def to_sympy(program: Program, *, keep_parameters: bool) -> Iterator[Expr]:
    """Export each formula of a program with no macros. Only a NUMBER becomes a Float.

    Under `keep_parameters`, Floats that would read back twice or in another order are first
    listed in a branch that is never taken, which `symbolic` reads as their declaration.
    """
    for nodes in program.formulas():
        values = _expressions(nodes, program.variables)
        if keep_parameters and not _reads_in_order(nodes):
            numbers = [x for x, node in zip(values, nodes, strict=True) if node[0] == NUMBER]
            declaration = _raw(ExprCondPair, _raw(sympy.Add, *numbers), sympy.false)
            yield _raw(sympy.Piecewise, declaration, _raw(ExprCondPair, values[-1], sympy.true))
        else:
            yield values[-1]


def _reads_in_order(nodes: Sequence[Node]) -> bool:
    """Tell whether the formula's expression holds each NUMBER once, in the nodes' order."""
    spans: list[range] = []  # for each node, the indices of the NUMBERs in its expression
    count = 0
    for code, operands, _ in nodes:
        parts = [spans[operand] for operand in operands if spans[operand]]
        if parts and OPS[code].name in _REPEAT_OPERANDS:
            return False
        if any(left.stop != right.start for left, right in pairwise(parts)):
            return False
        own = range(count, count := count + (code == NUMBER))
        spans.append(range(parts[0].start, parts[-1].stop) if parts else own)
    return spans[-1] == range(count)


def _expressions(nodes: Sequence[Node], names: Sequence[str]) -> list[Expr]:
    values: list[Expr] = []
    conditions: dict[int, Expr] = {}  # of the nodes that are 1 where one holds, and else 0
    known: dict[int, float] = {}  # the values of the nodes that hold no variable

    def condition(node: int) -> Expr:
        return (
            conditions[node] if node in conditions else _raw(sympy.Ne, values[node], sympy.S.Zero)
        )

    for i, (code, operands, value) in enumerate(nodes):
        if code == VARIABLE:
            values.append(sympy.Symbol(names[int(value)]))
            continue
        if code == NAMED_CONSTANT:
            known[i] = TEXT_CONSTANTS[names[int(value)]]
            values.append(_constant(CONSTANT_SPELLINGS[names[int(value)]]))
            continue
        if not operands:
            known[i] = value
            values.append(_number(value, code == NUMBER))
            continue
        op, arguments = OPS[code], [values[operand] for operand in operands]
        a, b, c, *_ = *(known.get(operand, 2.0) for operand in operands), 0.0, 0.0
        if op.name in _DIVISIONS and not math.isfinite(fold(code, 2, b, c)):
            arguments[1] = _shielded(arguments[1])
        if op.name == "where":
            expr = _choice(condition(operands[0]), *arguments[1:])
        elif op.name in _GIVE_CONDITIONS:
            arguments = list(map(condition, operands)) if op.name in _ARE_CONDITIONS else arguments
            conditions[i] = _raw(CLASSES[op][0], *arguments)
            expr = _choice(conditions[i], sympy.S.One, sympy.S.Zero)
        elif op.name in _SPECIAL:
            expr = _SPECIAL[op.name](*arguments)
        else:
            expr = _raw(CLASSES[op][0], *arguments)
        if all(operand in known for operand in operands):
            known[i] = fold(code, a, b, c)
            is_misread = op.name == "atan2" or (op.name == "pow" and a == 0)  # by sympy's evalf
            if is_misread or not (all(map(math.isfinite, (known[i], a, b, c))) or expr.is_Atom):
                expr = _shielded(expr)
        hash(expr)  # which sympy keeps, and would otherwise find by recursion
        values.append(expr)
    return values


def _shielded(constant: Expr) -> Expr:
    """Keep sympy's printers from evaluating it. They raise at a pole, or run for ever."""
    return sympy.UnevaluatedExpr(constant)


def _raw(kind: Expr, *arguments: Expr) -> Expr:
    """Even with evaluate=False, many classes examine their arguments, or rewrite them."""
    if kind is not ExprCondPair:
        arguments = tuple(_shielded(x) if x is sympy.nan else x for x in arguments)
    if kind is sympy.Pow and arguments[0].is_Piecewise:  # which the LaTeX printer cannot raise
        arguments = _raw(sympy.Mul, sympy.S.One, arguments[0]), arguments[1]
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
    """Leave a Float its own sign, as it is a parameter."""
    return -x if x.is_Rational and not x.is_zero else _raw(sympy.Mul, sympy.S.NegativeOne, x)


def _product(a: Expr, b: Expr) -> Expr:
    return _raw(sympy.Mul, _factor(a), _factor(b))


def _quotient(a: Expr, b: Expr) -> Expr:
    return _raw(sympy.Mul, _factor(a), _raw(sympy.Pow, b, sympy.S.NegativeOne))


def _factor(x: Expr) -> Expr:
    """Give a product of its own to what would be read as a divisor, and so be moved to the end."""
    divides = x.is_Pow and x.exp.is_Rational and x.exp.p < 0
    rounds = x.is_Rational and x.q.bit_count() > 1
    return _raw(sympy.Mul, sympy.S.One, x) if divides or rounds else x


def _floordiv(a: Expr, b: Expr) -> Expr:
    rest = _raw(sympy.Mod, a, b)
    nearly = _quotient(_raw(sympy.Add, a, _negated(rest)), b)
    rounded = _raw(sympy.floor, _raw(sympy.Add, nearly, sympy.S.Half))
    whole = _choice(_raw(sympy.Eq, _raw(sympy.Abs, rest), sympy.oo), sympy.S.NegativeOne, rounded)
    return _choice(_raw(sympy.Eq, b, sympy.S.Zero), _quotient(a, b), whole)


_SPECIAL: dict[str, Callable[..., Expr]] = {
    "sub": lambda a, b: _raw(sympy.Add, a, _negated(b)),
    "neg": _negated,
    "mul": _product,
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
    # Sympy has no Float for inf, nan or -0, but these overflow and underflow to them.
    if value == 0 and math.copysign(1, value) < 0:
        return sympy.Float("-1e-999", precision=53) if is_float else _negated(sympy.S.Zero)
    if is_float and not math.isfinite(value):
        huge = sympy.Float("-1e999" if value < 0 else "1e999", precision=53)
        return _product(huge, sympy.nan) if math.isnan(value) else huge
    if is_float or not math.isfinite(value):
        return sympy.Float(value, precision=53)
    if value in _IRRATIONALS:
        return _IRRATIONALS[value]
    return sympy.Rational(simple_fraction(value) or Fraction(repr(value)))
