"""Convert IR to unevaluated sympy expressions, as sympy's simplifications would change values."""

import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from itertools import pairwise

import sympy
from sympy.codegen import numpy_nodes
from sympy.functions.elementary.piecewise import ExprCondPair

from ptxexpr.frontend.sympy_graph import Expr
from ptxexpr.frontend.sympy_rules import CLASSES
from ptxexpr.frontend.text.printer import simple_fraction
from ptxexpr.ir.program import NAMED_CONSTANT, NUMBER, VARIABLE, Node, Program
from ptxexpr.ops.registry import ALL_OPS, CONSTANT_SPELLINGS, SYMPY_CONSTANTS, TEXT_CONSTANTS
from ptxexpr.passes.const_fold import fold_constants

_TAKE_BOOLEANS = {"and", "or", "xor", "not"}
_RETURN_BOOLEANS = _TAKE_BOOLEANS | {"lt", "le", "gt", "ge", "eq", "ne"}
# Sympy has no class for exactly these operators, and their expansions repeat operands.
_REPEAT_OPERANDS = {"cbrt", "floordiv", "xor", "trunc", "round", "fmod", "copysign", "erfcx"}
_DIVISIONS = {"div", "floordiv", "logbase"}  # these become a product with an inverse
_IRRATIONALS = {
    value: getattr(sympy, name)
    for name, value in SYMPY_CONSTANTS.items()
    if math.isfinite(value) and not value.is_integer()
}


def to_sympy(program: Program, *, keep_parameters: bool) -> Iterator[Expr]:
    """Yield an expression for each formula of a program with no macros.

    Only a NUMBER becomes a Float. With `keep_parameters`, if the Floats would read back repeated or
    reordered, they are first listed in a Piecewise branch that is never taken. `from_sympy` reads
    that branch as their declaration.
    """
    for nodes in program.formulas():
        values = _expressions(nodes, program.variables)
        if keep_parameters and not _preserves_number_order(nodes):
            numbers = [x for x, node in zip(values, nodes, strict=True) if node[0] == NUMBER]
            declaration = _raw(ExprCondPair, _raw(sympy.Add, *numbers), sympy.false)
            yield _raw(sympy.Piecewise, declaration, _raw(ExprCondPair, values[-1], sympy.true))
        else:
            yield values[-1]


def _preserves_number_order(nodes: Sequence[Node]) -> bool:
    """Return whether the formula's expression has each NUMBER once, in the nodes' order."""
    spans: list[range] = []  # for each node, the indices of the NUMBERs in its expression
    count = 0
    for code, operands, _ in nodes:
        parts = [spans[operand] for operand in operands if spans[operand]]
        if parts and ALL_OPS[code].name in _REPEAT_OPERANDS:
            return False
        if any(left.stop != right.start for left, right in pairwise(parts)):
            return False
        own = range(count, count := count + (code == NUMBER))
        spans.append(range(parts[0].start, parts[-1].stop) if parts else own)
    return spans[-1] == range(count)


def _expressions(nodes: Sequence[Node], names: Sequence[str]) -> list[Expr]:
    """Return the sympy expression for each node of a formula."""
    values: list[Expr] = []
    conditions: dict[int, Expr] = {}  # the Boolean form of each node that is a truth value
    folded: dict[int, float] = {}  # the value of each node that depends on no variable

    def condition(node: int) -> Expr:
        return (
            conditions[node] if node in conditions else _raw(sympy.Ne, values[node], sympy.S.Zero)
        )

    for i, (code, operands, value) in enumerate(nodes):
        if code == VARIABLE:
            values.append(sympy.Symbol(names[int(value)]))
            continue
        if code == NAMED_CONSTANT:
            folded[i] = TEXT_CONSTANTS[names[int(value)]]
            values.append(_constant(CONSTANT_SPELLINGS[names[int(value)]]))
            continue
        if not operands:
            folded[i] = value
            values.append(_number(value, code == NUMBER))
            continue
        op, arguments = ALL_OPS[code], [values[operand] for operand in operands]
        a, b, c, *_ = *(folded.get(operand, 2.0) for operand in operands), 0.0, 0.0
        if op.name in _DIVISIONS and not math.isfinite(fold_constants(code, 2.0, b, c)):
            arguments[1] = _unevaluated(arguments[1])
        if op.name == "where":
            expr = _where(condition(operands[0]), *arguments[1:])
        elif op.name in _RETURN_BOOLEANS:
            arguments = list(map(condition, operands)) if op.name in _TAKE_BOOLEANS else arguments
            conditions[i] = _raw(CLASSES[op][0], *arguments)
            expr = _where(conditions[i], sympy.S.One, sympy.S.Zero)
        elif op.name in _SPECIAL:
            expr = _SPECIAL[op.name](*arguments)
        else:
            expr = _raw(CLASSES[op][0], *arguments)
        if all(operand in folded for operand in operands):
            folded[i] = fold_constants(code, a, b, c)
            is_misread = op.name == "atan2" or (op.name == "pow" and a == 0)  # by sympy's evalf
            if is_misread or not (all(map(math.isfinite, (folded[i], a, b, c))) or expr.is_Atom):
                expr = _unevaluated(expr)
        hash(expr)  # cache the hash bottom-up, or sympy would compute it recursively
        values.append(expr)
    return values


def _unevaluated(constant: Expr) -> Expr:
    """Stop sympy's printers from evaluating a constant, which can raise at a pole or never end."""
    return sympy.UnevaluatedExpr(constant)


def _raw(kind: Expr, *arguments: Expr) -> Expr:
    """Construct a sympy node without running its constructor.

    Even with evaluate=False, many classes examine or rewrite their arguments.
    """
    if kind is not ExprCondPair:
        arguments = tuple(_unevaluated(x) if x is sympy.nan else x for x in arguments)
    if kind is sympy.Pow and arguments[0].is_Piecewise:  # the LaTeX printer fails on this base
        arguments = _raw(sympy.Mul, sympy.S.One, arguments[0]), arguments[1]
    if kind is sympy.Xor:  # Xor keeps its arguments in a set, so it cannot hold one twice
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


def _where(condition: Expr, yes: Expr, no: Expr) -> Expr:
    branches = _raw(ExprCondPair, yes, condition), _raw(ExprCondPair, no, sympy.true)
    return _raw(sympy.Piecewise, *branches)


def _negated(x: Expr) -> Expr:
    """Return -x, without changing the sign of a Float, since that may be a parameter."""
    return -x if x.is_Rational and not x.is_zero else _raw(sympy.Mul, sympy.S.NegativeOne, x)


def _product(a: Expr, b: Expr) -> Expr:
    return _raw(sympy.Mul, _factor(a), _factor(b))


def _quotient(a: Expr, b: Expr) -> Expr:
    return _raw(sympy.Mul, _factor(a), _raw(sympy.Pow, b, sympy.S.NegativeOne))


def _factor(x: Expr) -> Expr:
    """Wrap `x` as 1*x if `from_sympy` would otherwise move it to the denominator of a product."""
    divides = x.is_Pow and x.exp.is_Rational and x.exp.p < 0
    rounds = x.is_Rational and x.q.bit_count() > 1
    return _raw(sympy.Mul, sympy.S.One, x) if divides or rounds else x


def _floordiv(a: Expr, b: Expr) -> Expr:
    rest = _raw(sympy.Mod, a, b)
    quotient = _quotient(_raw(sympy.Add, a, _negated(rest)), b)
    rounded = _raw(sympy.floor, _raw(sympy.Add, quotient, sympy.S.Half))
    result = _where(_raw(sympy.Eq, _raw(sympy.Abs, rest), sympy.oo), sympy.S.NegativeOne, rounded)
    return _where(_raw(sympy.Eq, b, sympy.S.Zero), _quotient(a, b), result)


def _sum(a: Expr, b: Expr) -> Expr:
    return _raw(sympy.Add, a, b)


def _odd(x: Expr, function: Callable[[Expr], Expr]) -> Expr:
    """Return sign(x)*function(|x|)."""
    return _raw(sympy.Mul, _raw(sympy.sign, x), function(_raw(sympy.Abs, x)))


def _round(size: Expr) -> Expr:
    """Round a number that is not negative. Only an even number and a half is 1/2 modulo 2."""
    whole, rest = _raw(sympy.floor, size), _raw(sympy.Mod, size, sympy.Integer(2))
    is_lower = _raw(sympy.Lt, _raw(sympy.frac, size), sympy.S.Half)
    is_down = _raw(sympy.Or, is_lower, _raw(sympy.Eq, rest, sympy.S.Half))
    return _where(is_down, whole, _raw(sympy.ceiling, size))


def _copysign(a: Expr, b: Expr) -> Expr:
    """Take the sign from atan2(b, -1), which unlike b < 0 tells -0 from 0."""
    size, angle = _raw(sympy.Abs, a), _raw(sympy.atan2, b, sympy.S.NegativeOne)
    return _where(_raw(sympy.Lt, angle, sympy.S.Zero), _negated(size), size)


def _softplus(x: Expr) -> Expr:
    return _raw(numpy_nodes.logaddexp, x, sympy.S.Zero)


# Builders for the operators that are not simply a call of their sympy class.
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
    # Sympy's own would read back as the imaginary part of, say, sqrt(-1), where ours is NaN.
    "im": lambda x: _product(sympy.S.Zero, _raw(sympy.Heaviside, x, sympy.S.Half)),
    "square": lambda x: _raw(sympy.Pow, x, sympy.Integer(2)),
    "cube": lambda x: _raw(sympy.Pow, x, sympy.Integer(3)),
    "sigmoid": lambda x: _quotient(sympy.S.One, _sum(sympy.S.One, _raw(sympy.exp, _negated(x)))),
    "softplus": _softplus,
    "clip": lambda x, low, high: _raw(sympy.Min, _raw(sympy.Max, x, low), high),
    "trunc": lambda x: _odd(x, lambda size: _raw(sympy.floor, size)),
    "round": lambda x: _odd(x, _round),
    "fmod": lambda a, b: _odd(a, lambda size: _raw(sympy.Mod, size, _raw(sympy.Abs, b))),
    "copysign": _copysign,
    "lgamma": lambda x: _raw(sympy.log, _raw(sympy.Abs, _raw(sympy.gamma, x))),
    "digamma": lambda x: _raw(sympy.polygamma, sympy.S.Zero, x),
    "erfcx": lambda x: _product(_raw(sympy.exp, _SPECIAL["square"](x)), _raw(sympy.erfc, x)),
    "lambertw": lambda x, branch: _raw(sympy.LambertW, x, *[branch] * (branch is not sympy.S.Zero)),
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
