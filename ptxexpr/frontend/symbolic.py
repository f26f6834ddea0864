"""Sympy expressions to IR, by way of prefix order.

Sympy hashes, compares and prints by recursion, and without regard to sharing. So the walk knows
a node by its `id` alone, and an error names a class and never prints an expression.
"""

import math
from array import array
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import sympy
from mpmath import libmp
from sympy.codegen import cfunctions, numpy_nodes
from sympy.core.function import AppliedUndef

from ptxexpr.errors import FormulaError, PtxExprError
from ptxexpr.frontend import prefix
from ptxexpr.frontend.dialects import PLAIN, Vocabulary
from ptxexpr.frontend.mistakes import wrong_count
from ptxexpr.frontend.source import Errors, Source, name_variables
from ptxexpr.frontend.text import macros_of
from ptxexpr.ir import (
    CODE,
    LITERAL,
    MACRO,
    MAX_NAMES,
    MAX_NODES,
    NUMBER,
    VARIABLE,
    Program,
    arities,
    too_large,
)
from ptxexpr.ops.table import OPS, SYMPY_CONSTANTS, Op
from ptxexpr.scalars import to_float

Expr: TypeAlias = Any
Token: TypeAlias = tuple[int, float]  # a code and a value
# What an expression is written as: tokens and subexpressions, in prefix order.
Items: TypeAlias = Sequence[Token | Expr]

CLASSES = {
    op: [
        getattr(module, name)
        for name in op.sympy.split()
        for module in (sympy, cfunctions, numpy_nodes)
        if hasattr(module, name)
    ]
    for op in OPS
}
_CONSTANTS = {type(getattr(sympy, name)): value for name, value in SYMPY_CONSTANTS.items()}
_CONSTANTS[type(-sympy.oo)] = -math.inf
_EXACT_INTEGERS = 2**24  # in float32
_NEEDS_DOIT = (sympy.Derivative, sympy.Integral, sympy.Sum, sympy.Product, sympy.Limit, sympy.Subs)
# An expression is walked as a tree, in which every number is one of its own, for this many nodes.
# From there on a subexpression that comes again is referred to, as it may come 2^40 times.
_NODES_AS_A_TREE = 5000

_MUL, _DIV, _POW, _LT, _CBRT, _WHERE, _LOGBASE = (
    (CODE[name], 0.0) for name in ("mul", "div", "pow", "lt", "cbrt", "where", "logbase")
)
_ZERO, _ONE, _NAN = ((LITERAL, value) for value in (0.0, 1.0, math.nan))
_TABLE = [0, 0, *range(256)]  # the IR's own codes, after those that only callers' arrays have
_Pow, _Rational, _Float, _Log = sympy.Pow, sympy.Rational, sympy.Float, sympy.log
_MINUS_ONE = sympy.S.NegativeOne
_FRACTIONS = _Rational, type(sympy.S.Half)
_MAY_DIVIDE = frozenset({_Pow, *_FRACTIONS})


def convert(expressions: Sequence[Expr], dialect: Vocabulary) -> Source:
    """They are sympy's mathematics in every dialect, which only defines undefined functions."""
    walk, macros = _Walk(dialect), macros_of(dialect)
    errors: Errors = {}
    bounds = [0]
    for number, expr in enumerate(expressions):
        try:
            walk.write(expr)
        except PtxExprError as error:
            errors[number] = error.with_traceback(None)
            walk.tokens[2 * bounds[-1] :] = _NAN
        bounds.append(len(walk.tokens) // 2)

    tokens, starts = np.frombuffer(array("d", walk.tokens)), np.array(bounds, np.int64)
    arrays = prefix.Prefix(
        tokens[::2].astype(np.int64), tokens[1::2].copy(), starts[:-1], starts[1:] - starts[:-1]
    )
    names = tuple(walk.symbols)
    nodes, _, _ = prefix.convert(arrays, _TABLE, arities(macros), len(names))
    if errors or len(names) > MAX_NAMES:
        nodes, names, _ = name_variables(nodes, names)
    return Source(Program(nodes, names, (), macros), dialect, errors=errors)


class _Walk:
    def __init__(self, dialect: Vocabulary) -> None:
        self._dialect, self._rules = dialect, dict(_RULES)
        self.tokens: list[float] = []
        self.symbols: dict[str, tuple[Expr, Token]] = {}
        self._leaves: dict[int, Token] = {}

    def write(self, root: Expr) -> None:
        tokens, leaf, start = self.tokens, self._leaves.get, len(self.tokens)
        tree_end, limit = start + 2 * _NODES_AS_A_TREE, start + 2 * MAX_NODES
        places: dict[int, int] = {}
        stack = [root]
        pop, rule_for = stack.pop, self._rules.get
        while stack:
            item = pop()
            kind = type(item)
            if kind is tuple:
                tokens += item
            elif rule := rule_for(kind):
                if len(tokens) > tree_end:
                    if len(tokens) > limit:
                        break
                    if id(item) in places:
                        tokens += prefix.REFERENCE, places[id(item)]
                        continue
                    places[id(item)] = (len(tokens) - start) // 2
                stack += rule(item._args)[::-1]
            elif kind is _Float:
                tokens += NUMBER, _float_value(item)
            elif token := leaf(id(item)):
                tokens += token
            elif kind is _Logarithm:
                stack += item.base, item.x, _LOGBASE
            elif kind is _CubeRoot:
                # A rounded 1/3 would cost sympy's cbrt(x), which is x**(1/3), hundreds of ULP.
                base = prefix.REFERENCE, (len(tokens) - start) // 2 + 2
                stack += (_WHERE, _LT, item.base, _ZERO, _NAN, _CBRT, base)[::-1]
            elif isinstance(item, AppliedUndef):
                self._rules[kind] = _defined(item, self._dialect)
                stack.append(item)
            else:
                tokens += self._leaves.setdefault(id(item), self._leaf(item))
        if len(tokens) > limit:
            raise too_large()

    def _leaf(self, expr: Expr) -> Token:
        if isinstance(expr, _Float):
            return NUMBER, _float_value(expr)
        if isinstance(expr, _Rational):
            return LITERAL, _rational_value(expr)
        if type(expr) in _CONSTANTS:
            return LITERAL, _CONSTANTS[type(expr)]
        if not isinstance(expr, sympy.Symbol):
            raise _unsupported(expr)
        other, token = self.symbols.setdefault(expr.name, (expr, (VARIABLE, len(self.symbols))))
        if (expr.is_Dummy or other.is_Dummy) and other != expr:
            raise FormulaError(
                f"a Dummy and another symbol are both named {expr.name!r}; data is bound by "
                "name, so give each a name of its own"
            )
        return token


class _CubeRoot(NamedTuple):
    """An item for the root that is NaN below 0."""

    base: Expr


def _rational_value(number: Expr) -> float:
    p, q = number.p, number.q
    return float(p / q) if -1e300 < p < 1e300 else to_float(Fraction(p, q))


def _float_value(number: Expr) -> float:
    """As `float`, which takes ten times as long."""
    sign, mantissa, exponent, bits = raw = number._mpf_
    if mantissa and bits <= 53 and -1000 < exponent < 900:
        return math.ldexp(-mantissa if sign else mantissa, exponent)
    return float(libmp.to_float(raw, rnd="n"))


def _call(op: Op) -> Callable[[Any], Items]:
    """The rule for an operator that takes many operands, a default one, or a logarithm's base."""
    head, arity = ((CODE[op.name], 0.0),), op.arity

    def rule(operands: tuple[Expr, ...]) -> Items:
        count = len(operands)
        if count == arity:
            return head + operands
        if op.variadic and count:
            return head * (count - 1) + operands
        if op.name == "log" and count == 2:
            return _LOGBASE, *operands
        if op.default is not None and count == arity - 1:
            return *head, *operands, (LITERAL, op.default)
        raise FormulaError(wrong_count(PLAIN.functions[op.name], count))

    return rule


def _defined(call: Expr, dialect: Vocabulary) -> Callable[[Any], Items]:
    """The rule for an undefined function that has the name of one of the dialect's operators."""
    function = dialect.functions.get(type(call).__name__)
    if function is None or function.code < MACRO:
        raise _unsupported(call)

    def rule(operands: tuple[Expr, ...]) -> Items:
        if len(operands) != function.arity:
            raise FormulaError(wrong_count(function, len(operands)))
        return (function.code, 0.0), *operands

    return rule


def _piecewise(branches: Sequence[Expr]) -> Items:
    """The first value whose condition holds, else NaN."""
    return *(item for branch in branches for item in (_WHERE, *branch.args[::-1])), _NAN


def _power(operands: Sequence[Expr]) -> Items:
    base, exponent = operands
    if type(exponent) is _Rational and exponent.p == 1 and exponent.q == 3:
        return (_CubeRoot(base),)
    return _POW, base, exponent


def _product(factors: Sequence[Expr]) -> Items:
    """A product as sympy prints it: x/(3*y), which it holds as (1/3)*x*y**-1, divides once."""
    if _MAY_DIVIDE.isdisjoint(map(type, factors)):
        return (_MUL,) * (len(factors) - 1) + (tuple(factors) or (_ONE,))
    above: list[Token | Expr] = []
    below: list[Token | Expr] = []
    divisors = 0
    for factor in factors:
        kind = type(factor)
        if kind is _Pow and (divisor := _divisor(*factor._args)):
            below += divisor
            divisors += 1
        elif kind in _FRACTIONS and factor.q < _EXACT_INTEGERS > abs(factor.p):
            # Scaled exactly, so that multiplying by the numerator cannot overflow.
            scale = 2 ** (abs(factor.p) - 1).bit_length()
            above.append((LITERAL, factor.p / scale))
            below.append((LITERAL, factor.q / scale))
            divisors += 1
        else:
            above.append(factor)
    numerator = (_MUL,) * (len(above) - 1) + (tuple(above) or (_ONE,))
    if not divisors:
        return numerator
    if _Log in map(type, below) and (joined := _join_logarithms(factors)):
        return _product(joined)
    return _DIV, *numerator, *(_MUL,) * (divisors - 1), *below


def _divisor(base: Expr, exponent: Expr) -> Items:
    """What a power with a negative number for an exponent divides by; nothing for others."""
    if exponent is _MINUS_ONE:
        return (base,)
    if isinstance(exponent, _Float) and exponent._mpf_[0]:
        return _POW, base, (NUMBER, -_float_value(exponent))
    if not isinstance(exponent, _Rational) or exponent.p >= 0:
        return ()
    if (exponent.p, exponent.q) == (-1, 3):
        return (_CubeRoot(base),)
    return _POW, base, (LITERAL, -_rational_value(exponent))


class _Logarithm(NamedTuple):
    """An item for a logarithm to a base."""

    x: Expr
    base: Expr


def _join_logarithms(factors: Sequence[Expr]) -> list[Expr] | None:
    """Sympy holds log(x, 10) as log(x)/log(10), which at 1000 is 2.9999999999999996."""
    logs = [i for i, factor in enumerate(factors) if _is_log(factor)]
    for i, factor in enumerate(factors if logs else ()):
        divides = type(factor) is _Pow and factor.exp is _MINUS_ONE
        if divides and _is_log(factor.base) and factor.base.args[0].is_Integer:
            joined = list(factors)
            joined[logs[-1]] = _Logarithm(*factors[logs[-1]].args, *factor.base.args)
            return joined[:i] + joined[i + 1 :]
    return None


def _is_log(expr: Expr) -> bool:
    return type(expr) is _Log and len(expr.args) == 1


_RULES: dict[type, Callable[[Any], Items]] = {
    **{kind: _call(op) for op, kinds in CLASSES.items() for kind in kinds},
    sympy.Mul: _product,
    sympy.Pow: _power,
    sympy.Piecewise: _piecewise,
    sympy.UnevaluatedExpr: tuple,
}


def _unsupported(expr: Expr) -> FormulaError:
    if isinstance(expr, AppliedUndef):
        advice = "it is an undefined function, so define it in a px.Dialect or substitute for it"
    elif isinstance(expr, _NEEDS_DOIT):
        advice = "call .doit() on the expression first"
    elif isinstance(expr, sympy.Poly):
        advice = "call .as_expr() on it first"
    elif isinstance(expr, sympy.Indexed):
        advice = "replace each indexed element with a Symbol"
    else:
        advice = "rewrite it with the operators in docs/operators.md"
    return FormulaError(f"unsupported function or expression {type(expr).__name__}; {advice}")
