"""Convert sympy expressions to IR, by way of prefix notation.

Sympy hashes, compares and prints recursively, and visits a shared subexpression once for each use.
So the traversal identifies nodes by `id` alone, and errors name a class but never print an
expression.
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
from ptxexpr.frontend.text.diagnostics import arity_message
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
Tokens: TypeAlias = bytes  # zero or more packed (code, value) pairs, in prefix order
# A unit of pending work: tokens, a subexpression, or a tuple of items in prefix order.
Item: TypeAlias = Any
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
_CONSTANTS = {type(getattr(sympy, name)): value for name, value in SYMPY_CONSTANTS.items()}
_CONSTANTS[type(-sympy.oo)] = -math.inf
_MAX_EXACT_INTEGER = 2**24  # float32 holds every integer up to this
_NEEDS_DOIT = (sympy.Derivative, sympy.Integral, sympy.Sum, sympy.Product, sympy.Limit, sympy.Subs)
# Up to this many nodes, an expression is expanded as a tree, so each occurrence of a number is a
# separate leaf. After that, a repeated subexpression becomes a back-reference, as expanding a DAG
# could take 2^40 nodes.
_MAX_TREE_NODES = 5000

_TOKEN = np.dtype([("code", np.int64), ("value", np.float64)])
_token, _SIZE = struct.Struct("qd").pack, _TOKEN.itemsize
_ADD, _MUL, _DIV, _POW, _LT, _CBRT, _WHERE, _LOGBASE = (
    _token(CODE[name], 0) for name in ("add", "mul", "div", "pow", "lt", "cbrt", "where", "logbase")
)
_ZERO, _ONE, _NAN = (_token(LITERAL, value) for value in (0, 1, math.nan))
_NEGATED = _MUL + _token(LITERAL, -1)
_UNARY = {kind: _token(CODE[op.name], 0) for op in OPS if op.arity == 1 for kind in CLASSES[op]}
_END = object()  # the sentinel at the bottom of the stack

_Symbol, _Rational, _Float = sympy.Symbol, sympy.Rational, sympy.Float
_Add, _Mul, _Pow, _Log = sympy.Add, sympy.Mul, sympy.Pow, sympy.log
_MINUS_ONE = sympy.S.NegativeOne
_FRACTIONS = frozenset({_Rational, type(sympy.S.Half)})
_MAY_DIVIDE = _FRACTIONS | {_Pow}
_ARITHMETIC = {_Add, _Mul, sympy.Piecewise, ExprCondPair, sympy.UnevaluatedExpr, type(sympy.I)}


def convert(expressions: Sequence[Expr], dialect: Vocabulary) -> Source:
    """Convert the expressions. One with an error becomes NaN, with the error in `Source.errors`.

    Sympy's functions keep their meaning in every dialect. The dialect only supplies definitions for
    undefined functions, such as `sympy.Function("aq")`.
    """
    writer, macros = _PrefixWriter(dialect), macros_of(dialect)
    errors: Errors = {}
    notes: dict[int, Note] = {}
    bounds = [0]
    for formula, expr in enumerate(expressions):
        try:
            writer.write(expr)
            if type(expr) is sympy.Eq:
                notes[formula] = Note(equation=True)
        except PtxExprError as error:
            errors[formula] = error.with_traceback(None)
            writer.tokens[bounds[-1] :] = _NAN
        bounds.append(len(writer.tokens))

    tokens, starts = np.frombuffer(writer.tokens, _TOKEN), np.array(bounds, np.int64) // _SIZE
    codes, values, sizes = tokens["code"].astype(np.uint8), tokens["value"].copy(), np.diff(starts)
    arrays = from_prefix.PrefixArrays(codes, values, starts[:-1], sizes, np.ones(len(sizes), bool))
    names = tuple(writer.symbols)
    nodes, _ = from_prefix.convert(arrays, arities(macros), len(names))
    if errors or len(names) > MAX_NAMES:
        nodes, names = name_variables(nodes, names)
    return Source(Program(nodes, names, (), macros), dialect, errors=errors, notes=notes)


class _PrefixWriter:
    """Serialises expressions into one buffer of prefix tokens, without recursion."""

    def __init__(self, dialect: Vocabulary) -> None:
        self._dialect, self._rules = dialect, dict(_RULES)
        self.tokens = bytearray()
        self.symbols: dict[str, tuple[Expr, Tokens]] = {}
        self._variables: dict[str, Tokens] = {}  # a fast path for plain Symbols already checked
        self._leaves: dict[int, Tokens] = {}
        self._has_imaginary_unit = False  # whether the current expression contains I

    def write(self, item: Item) -> None:
        """Append the tokens of one expression.

        A Python call costs as much as a node, so the commonest nodes are handled inline and not by
        a rule. They continue straight to their first operand, which saves a push and a pop.
        """
        tokens, variables, rules = self.tokens, self._variables, self._rules
        start = len(tokens)
        tree_end = start + _SIZE * _MAX_TREE_NODES
        seen: dict[int, int] = {}
        stack: Stack = [_END]
        root, self._has_imaginary_unit, declared = item, False, _declared_floats(item)
        while True:
            kind = type(item)
            if kind is _Symbol and item.name in variables:
                tokens += variables[item.name]
            elif kind is _Float and declared and id(item) in declared:
                if (first := seen.setdefault(id(item), self._offset(start))) < self._offset(start):
                    tokens += _token(from_prefix.REFERENCE, first)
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
            elif len(tokens) > tree_end and (reference := self._reference(item, start, seen)):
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
                tokens += self._leaves.get(id(item)) or self._fallback(item, start, stack)
            item = stack.pop()
        if len(tokens) > start + _SIZE * MAX_NODES:
            raise too_large()
        if self._has_imaginary_unit and _may_be_real(root):
            raise FormulaError(
                "the imaginary unit I stands where the result may be real, and complex arithmetic "
                "is unsupported; give the symbols real=True and call .expand(complex=True) first"
            )

    def _offset(self, start: int) -> int:
        """Return the next token's index in the formula that begins at byte `start`."""
        return (len(self.tokens) - start) // _SIZE

    def _reference(self, item: Item, start: int, seen: dict[int, int]) -> Tokens | None:
        """Return a back-reference to an operator node in `seen`, or add it and return None."""
        if type(item) not in self._rules:
            return None
        if (offset := self._offset(start)) > MAX_NODES:
            raise too_large()
        if id(item) in seen:
            return _token(from_prefix.REFERENCE, seen[id(item)])
        seen[id(item)] = offset
        return None

    def _fallback(self, item: Item, start: int, stack: Stack) -> Tokens:
        """Act as the rule for an item whose type has none."""
        if type(item) is tuple:
            stack += item[::-1]
            return b""
        if type(item) is _CubeRoot:
            # Sympy's cbrt(x) is x**(1/3), and rounding the 1/3 would cost hundreds of ULP. Write
            # where(x < 0, nan, cbrt(x)).
            base_reference = _token(from_prefix.REFERENCE, self._offset(start) + 2)
            stack += _ZERO + _NAN + _CBRT + base_reference, item.base
            return _WHERE + _LT
        if item is sympy.I:
            self._has_imaginary_unit = True
            return _NAN
        if isinstance(item, AppliedUndef):
            self._rules[type(item)] = _macro_rule(item, self._dialect)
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
    """Stands for base**(1/3), which unlike `cbrt` is NaN for a negative base."""

    base: Expr


def _declared_floats(expr: Expr) -> set[int]:
    """Return the ids of the Floats that `to_sympy` declared, each of which is one parameter."""
    if type(expr) is not sympy.Piecewise or expr.args[0].cond is not sympy.false:
        return set()
    return {id(x) for x in sympy.preorder_traversal(expr.args[0].expr) if type(x) is _Float}


def _may_be_real(expr: Expr) -> bool:
    """Return whether I might cancel, which it cannot if it occurs once and only in arithmetic."""
    counts: dict[int, int] = {}  # occurrences of I by subexpression; 2 means that it might cancel
    stack = [expr]
    while stack:
        node = stack[-1]
        if pending := [operand for operand in node.args if id(operand) not in counts]:
            stack += pending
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


def _operator_rule(op: Op) -> Rule:
    """Build the rule for an operator, allowing for variadic calls, defaults and log(x, base)."""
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
        raise FormulaError(arity_message(PLAIN.functions[op.name], count))

    return rule


def _macro_rule(call: Expr, dialect: Vocabulary) -> Rule:
    """Build the rule for an undefined function that is named after one of the dialect's macros."""
    function = dialect.functions.get(type(call).__name__)
    if function is None or function.code < MACRO:
        raise _unsupported(call)

    def rule(operands: Sequence[Expr], stack: Stack) -> Tokens:
        if len(operands) != function.arity:
            raise FormulaError(arity_message(function, len(operands)))
        stack += operands[::-1]
        return _token(function.code, 0)

    return rule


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
        stack.append(_CubeRoot(base))
        return b""
    stack += exponent, base
    return _POW


def _product(factors: Sequence[Expr], stack: Stack) -> Tokens:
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
        elif kind in _FRACTIONS and factor.q < _MAX_EXACT_INTEGER > abs(factor.p):
            # Scale both by a power of two, so that multiplying by the numerator cannot overflow.
            scale = 2 ** (abs(factor.p) - 1).bit_length()
            numerator.append(_token(LITERAL, factor.p / scale))
            denominator.append(_token(LITERAL, factor.q / scale))
        else:
            numerator.append(factor)
    if divides_by_log and (fused := _fuse_logbase(factors)):
        return _product(fused, stack)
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
        return _CubeRoot(base)
    return _POW, base, _token(LITERAL, -_rational_value(exponent))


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


_RULES: dict[type, Rule] = {
    **{kind: _operator_rule(op) for op, kinds in CLASSES.items() for kind in kinds},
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
