"""Sympy expressions to IR, by way of prefix order.

Sympy hashes, compares and prints by recursion, and without regard to sharing. So the walk knows
a node by its `id` alone, and an error names a class and never prints an expression.
"""

import math
import struct
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import sympy
from mpmath import libmp
from sympy.codegen import cfunctions, numpy_nodes
from sympy.core.function import AppliedUndef
from sympy.functions.elementary.piecewise import ExprCondPair

from ptxexpr.errors import FormulaError, PtxExprError
from ptxexpr.frontend import from_prefix
from ptxexpr.frontend.dialects import PLAIN, Vocabulary
from ptxexpr.frontend.source import Errors, Note, Source, name_variables
from ptxexpr.frontend.text.diagnostics import wrong_count
from ptxexpr.frontend.text.reader import macros_of
from ptxexpr.ir.program import (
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
from ptxexpr.ops.registry import OPS, SYMPY_CONSTANTS, Op
from ptxexpr.util.scalars import to_float

Expr: TypeAlias = Any
Tokens: TypeAlias = bytes  # any number of them, each a packed code and value
# What is to be written: tokens, a subexpression, or a tuple of items in prefix order.
Item: TypeAlias = Any
Stack: TypeAlias = list[Item]  # of which the last comes next
# Takes a node's operands, gives the tokens that begin the node, and stacks what follows those.
Rule: TypeAlias = Callable[[Sequence[Expr], Stack], Tokens]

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

_TOKEN = np.dtype([("code", np.int64), ("value", np.float64)])
_token, _SIZE = struct.Struct("qd").pack, _TOKEN.itemsize
_ADD, _MUL, _DIV, _POW, _LT, _CBRT, _WHERE, _LOGBASE = (
    _token(CODE[name], 0) for name in ("add", "mul", "div", "pow", "lt", "cbrt", "where", "logbase")
)
_ZERO, _ONE, _NAN = (_token(LITERAL, value) for value in (0, 1, math.nan))
_NEGATED = _MUL + _token(LITERAL, -1)
_UNARY = {kind: _token(CODE[op.name], 0) for op in OPS if op.arity == 1 for kind in CLASSES[op]}
_END = object()  # at the bottom of a stack
_TABLE = [0, 0, 0, *range(256)]  # the IR's own codes, after those that only callers' arrays have

_Symbol, _Rational, _Float = sympy.Symbol, sympy.Rational, sympy.Float
_Add, _Mul, _Pow, _Log = sympy.Add, sympy.Mul, sympy.Pow, sympy.log
_MINUS_ONE = sympy.S.NegativeOne
_FRACTIONS = frozenset({_Rational, type(sympy.S.Half)})
_MAY_DIVIDE = _FRACTIONS | {_Pow}
_ARITHMETIC = {_Add, _Mul, sympy.Piecewise, ExprCondPair, sympy.UnevaluatedExpr, type(sympy.I)}


def convert(expressions: Sequence[Expr], dialect: Vocabulary) -> Source:
    """They are sympy's mathematics in every dialect, which only defines undefined functions."""
    walk, macros = _Walk(dialect), macros_of(dialect)
    errors: Errors = {}
    notes: dict[int, Note] = {}
    bounds = [0]
    for number, expr in enumerate(expressions):
        try:
            walk.write(expr)
            if type(expr) is sympy.Eq:
                notes[number] = Note(equation=True)
        except PtxExprError as error:
            errors[number] = error.with_traceback(None)
            walk.tokens[bounds[-1] :] = _NAN
        bounds.append(len(walk.tokens))

    tokens, starts = np.frombuffer(walk.tokens, _TOKEN), np.array(bounds, np.int64) // _SIZE
    arrays = from_prefix.Prefix(
        tokens["code"].copy(), tokens["value"].copy(), starts[:-1], starts[1:] - starts[:-1]
    )
    names = tuple(walk.symbols)
    nodes, _, _ = from_prefix.convert(arrays, _TABLE, arities(macros), len(names))
    if errors or len(names) > MAX_NAMES:
        nodes, names = name_variables(nodes, names)
    return Source(Program(nodes, names, (), macros), dialect, errors=errors, notes=notes)


class _Walk:
    def __init__(self, dialect: Vocabulary) -> None:
        self._dialect, self._rules = dialect, dict(_RULES)
        self.tokens = bytearray()
        self.symbols: dict[str, tuple[Expr, Tokens]] = {}
        self._variables: dict[str, Tokens] = {}  # for plain Symbols, once one has been accepted
        self._leaves: dict[int, Tokens] = {}
        self._imaginary = False  # whether the expression in hand has I

    def write(self, item: Item) -> None:
        """A call costs as much as a node, so the commonest nodes are written here, with no rule.

        They go straight on to their first operand, which saves stacking it.
        """
        tokens, variables, rules = self.tokens, self._variables, self._rules
        start = len(tokens)
        tree_end = start + _SIZE * _NODES_AS_A_TREE
        places: dict[int, int] = {}
        stack: Stack = [_END]
        root, self._imaginary, declared = item, False, _declared_floats(item)
        while True:
            kind = type(item)
            if kind is _Symbol and item.name in variables:
                tokens += variables[item.name]
            elif kind is _Float and declared and id(item) in declared:
                if (place := places.setdefault(id(item), self._place(start))) < self._place(start):
                    tokens += _token(from_prefix.REFERENCE, place)
                else:
                    tokens += self._leaf(item)
            elif kind is _Float:
                sign, mantissa, exponent, bits = item._mpf_
                if mantissa and bits <= 53 and exponent < 900:  # `float` takes ten times as long
                    tokens += _token(NUMBER, math.ldexp(-mantissa if sign else mantissa, exponent))
                else:
                    tokens += self._leaf(item)
            elif item is _END:
                break
            elif len(tokens) > tree_end and (reference := self._refer(item, start, places)):
                tokens += reference
            elif kind is _Mul:
                factors = item._args
                if len(factors) == 2:
                    item, second = factors
                    if item is _MINUS_ONE and type(second) not in _MAY_DIVIDE:
                        tokens += _NEGATED
                        item = second
                        continue
                    if type(item) not in _MAY_DIVIDE and type(second) not in _MAY_DIVIDE:
                        tokens += _MUL
                        stack.append(second)
                        continue
                tokens += _product(factors, stack)
            elif kind is _Add and (terms := item._args):
                if len(terms) == 2:
                    tokens += _ADD
                    item, second = terms
                    stack.append(second)
                    continue
                tokens += _ADD * (len(terms) - 1)
                stack += terms[::-1]
            elif kind in _UNARY and len(operands := item._args) == 1:
                tokens += _UNARY[kind]
                [item] = operands
                continue
            elif kind in rules:
                tokens += rules[kind](item._args, stack)
            elif kind is Tokens:
                tokens += item
            else:
                tokens += self._leaves.get(id(item)) or self._other(item, start, stack)
            item = stack.pop()
        if len(tokens) > start + _SIZE * MAX_NODES:
            raise too_large()
        if self._imaginary and _may_be_real(root):
            raise FormulaError(
                "the imaginary unit I stands where the result may be real, and complex arithmetic "
                "is unsupported; give the symbols real=True and call .expand(complex=True) first"
            )

    def _place(self, start: int) -> int:
        """That of the next token, in the formula whose first is at that byte."""
        return (len(self.tokens) - start) // _SIZE

    def _refer(self, item: Item, start: int, places: dict[int, int]) -> Tokens | None:
        """To an operator's node that has come before. If it has not, its place is noted."""
        if type(item) not in self._rules:
            return None
        if (place := self._place(start)) > MAX_NODES:
            raise too_large()
        if id(item) in places:
            return _token(from_prefix.REFERENCE, places[id(item)])
        places[id(item)] = place
        return None

    def _other(self, item: Item, start: int, stack: Stack) -> Tokens:
        """As a rule, for an item that has none."""
        if type(item) is tuple:
            stack += item[::-1]
            return b""
        if type(item) is _CubeRoot:
            # A rounded 1/3 would cost sympy's cbrt(x), which is x**(1/3), hundreds of ULP.
            again = _token(from_prefix.REFERENCE, self._place(start) + 2)
            stack += _ZERO + _NAN + _CBRT + again, item.base
            return _WHERE + _LT
        if item is sympy.I:
            self._imaginary = True
            return _NAN
        if isinstance(item, AppliedUndef):
            self._rules[type(item)] = _defined(item, self._dialect)
            stack.append(item)
            return b""
        return self._leaves.setdefault(id(item), self._leaf(item))

    def _leaf(self, expr: Expr) -> Tokens:
        if isinstance(expr, _Float):
            return _token(NUMBER, _float_value(expr))
        if isinstance(expr, _Rational):
            return _token(LITERAL, _rational_value(expr))
        if type(expr) in _CONSTANTS:
            return _token(LITERAL, _CONSTANTS[type(expr)])
        if not isinstance(expr, _Symbol):
            raise _unsupported(expr)
        first = expr, _token(VARIABLE, len(self.symbols))
        other, token = self.symbols.setdefault(expr.name, first)
        if (expr.is_Dummy or other.is_Dummy) and other != expr:
            raise FormulaError(
                f"a Dummy and another symbol are both named {expr.name!r}; data is bound by "
                "name, so give each a name of its own"
            )
        if type(expr) is _Symbol:
            self._variables[expr.name] = token
        return token


class _CubeRoot(NamedTuple):
    """An item for the root that is NaN below 0."""

    base: Expr


def _declared_floats(expr: Expr) -> set[int]:
    """Find the ids of the Floats that `exporting` has declared, each of which is one parameter."""
    if type(expr) is not sympy.Piecewise or expr.args[0].cond is not sympy.false:
        return set()
    return {id(x) for x in sympy.preorder_traversal(expr.args[0].expr) if type(x) is _Float}


def _may_be_real(expr: Expr) -> bool:
    """Tell whether I may cancel, which it cannot if it occurs once and only in arithmetic."""
    counts: dict[int, int] = {}  # of I in each subexpression; 2 stands for any doubt
    stack = [expr]
    while stack:
        node = stack[-1]
        if waiting := [operand for operand in node.args if id(operand) not in counts]:
            stack += waiting
            continue
        found = [counts[id(operand)] for operand in stack.pop().args]
        count = max(found) if type(node) is sympy.Piecewise else sum(found) + (node is sympy.I)
        is_arithmetic = type(node) in _ARITHMETIC or (type(node) is _Pow and node.exp is _MINUS_ONE)
        counts[id(node)] = min(count if is_arithmetic else 2 * count, 2)
    return counts[id(expr)] > 1


def _rational_value(number: Expr) -> float:
    p, q = number.p, number.q
    return float(p / q) if -1e300 < p < 1e300 else to_float(Fraction(p, q))


def _float_value(number: Expr) -> float:
    return float(libmp.to_float(number._mpf_, rnd="n"))


def _call(op: Op) -> Rule:
    """The rule for an operator that takes many operands, a default one, or a logarithm's base."""
    head, arity = _token(CODE[op.name], 0), op.arity

    def rule(operands: Sequence[Expr], stack: Stack) -> Tokens:
        count = len(operands)
        if op.default is not None and count == arity - 1:
            return rule([*operands, _token(LITERAL, op.default)], stack)
        stack += operands[::-1]
        if count == arity:
            return head
        if op.variadic and count:
            return head * (count - 1)
        if op.name == "log" and count == 2:
            return _LOGBASE
        raise FormulaError(wrong_count(PLAIN.functions[op.name], count))

    return rule


def _defined(call: Expr, dialect: Vocabulary) -> Rule:
    """The rule for an undefined function that has the name of one of the dialect's operators."""
    function = dialect.functions.get(type(call).__name__)
    if function is None or function.code < MACRO:
        raise _unsupported(call)

    def rule(operands: Sequence[Expr], stack: Stack) -> Tokens:
        if len(operands) != function.arity:
            raise FormulaError(wrong_count(function, len(operands)))
        stack += operands[::-1]
        return _token(function.code, 0)

    return rule


def _unevaluated(operands: Sequence[Expr], stack: Stack) -> Tokens:
    stack += operands
    return b""


def _piecewise(branches: Sequence[Expr], stack: Stack) -> Tokens:
    """The first value whose condition holds, else NaN."""
    stack.append(_NAN)
    for branch in reversed(branches):
        stack += *branch.args, _WHERE
    return b""


def _power(operands: Sequence[Expr], stack: Stack) -> Tokens:
    base, exponent = operands
    if type(exponent) is _Rational and exponent.p == 1 and exponent.q == 3:
        stack.append(_CubeRoot(base))
        return b""
    stack += exponent, base
    return _POW


def _product(factors: Sequence[Expr], stack: Stack) -> Tokens:
    """A product as sympy prints it: x/(3*y), which it holds as (1/3)*x*y**-1, divides once."""
    above: list[Item] = []
    below: list[Item] = []
    by_logarithm = False
    for factor in factors:
        kind = type(factor)
        if kind is _Pow:
            base, exponent = factor._args
            if exponent is _MINUS_ONE:
                below.append(base)
                by_logarithm = by_logarithm or type(base) is _Log
            elif divisor := _divisor(base, exponent):
                below.append(divisor)
            else:
                above.append(factor)
        elif kind in _FRACTIONS and factor.q < _EXACT_INTEGERS > abs(factor.p):
            # Scaled exactly, so that multiplying by the numerator cannot overflow.
            scale = 2 ** (abs(factor.p) - 1).bit_length()
            above.append(_token(LITERAL, factor.p / scale))
            below.append(_token(LITERAL, factor.q / scale))
        else:
            above.append(factor)
    if by_logarithm and (joined := _join_logarithms(factors)):
        return _product(joined, stack)
    items = above or [_ONE]
    head = _MUL * (len(items) - 1)
    if below:
        head = _DIV + head
        if len(below) > 1:
            items.append(_MUL * (len(below) - 1))
        items += below
    items.reverse()
    stack += items
    return head


def _divisor(base: Expr, exponent: Expr) -> Item | None:
    """What a power divides by, if its exponent is a negative fraction. A float keeps its sign."""
    if not isinstance(exponent, _Rational) or exponent.p >= 0:
        return None
    if (exponent.p, exponent.q) == (-1, 3):
        return _CubeRoot(base)
    return _POW, base, _token(LITERAL, -_rational_value(exponent))


def _join_logarithms(factors: Sequence[Expr]) -> list[Item] | None:
    """Sympy holds log(x, 10) as log(x)/log(10), which at 1000 is 2.9999999999999996."""
    logs = [i for i, factor in enumerate(factors) if _is_log(factor)]
    for i, factor in enumerate(factors if logs else ()):
        divides = type(factor) is _Pow and factor.exp is _MINUS_ONE
        if divides and _is_log(factor.base) and factor.base.args[0].is_Integer:
            joined = list(factors)
            joined[logs[-1]] = _LOGBASE, *factors[logs[-1]].args, *factor.base.args
            return joined[:i] + joined[i + 1 :]
    return None


def _is_log(expr: Expr) -> bool:
    return type(expr) is _Log and len(expr.args) == 1


_RULES: dict[type, Rule] = {
    **{kind: _call(op) for op, kinds in CLASSES.items() for kind in kinds},
    _Mul: _product,
    _Pow: _power,
    sympy.Piecewise: _piecewise,
    sympy.UnevaluatedExpr: _unevaluated,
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
