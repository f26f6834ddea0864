"""Convert sympy expressions to IR, by way of prefix notation.

Sympy hashes, compares and prints recursively, and visits a shared subexpression once for each use.
So the traversal identifies nodes by `id` alone, and errors name a class but never print an
expression.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import sympy
from mpmath import libmp
from sympy.core.function import AppliedUndef

from ptxexpr.errors import FormulaError, PtxExprError
from ptxexpr.frontend import calculus, complex_sympy, from_prefix, orthogonal
from ptxexpr.frontend.dialects import Vocabulary
from ptxexpr.frontend.source import Errors, Note, Source, name_variables
from ptxexpr.frontend.sympy_graph import Expr, Item, Shared, Tokens, constant, token, traced
from ptxexpr.frontend.sympy_rules import (
    CLASSES,
    FRACTIONS,
    RULES,
    CubeRoot,
    Rule,
    Stack,
    product,
    rational_value,
)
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
from ptxexpr.ops.registry import OPS, SYMPY_CONSTANTS

_CONSTANTS = {type(getattr(sympy, name)): value for name, value in SYMPY_CONSTANTS.items()}
_CONSTANTS[type(-sympy.oo)] = -math.inf
# Up to this many nodes, an expression is expanded as a tree, so each occurrence of a number is a
# separate leaf. After that, a repeated subexpression becomes a back-reference, as expanding a DAG
# could take 2^40 nodes.
_MAX_TREE_NODES = 5000

_TOKEN = np.dtype([("code", np.int64), ("value", np.float64)])
_SIZE = _TOKEN.itemsize
_ADD, _MUL, _LT, _CBRT, _WHERE = (
    token(CODE[name], 0) for name in ("add", "mul", "lt", "cbrt", "where")
)
_ZERO, _NAN = token(LITERAL, 0), token(LITERAL, math.nan)
_NEGATED = _MUL + token(LITERAL, -1)
_UNARY_NAMES = {kind: op.name for op in OPS if op.arity == 1 for kind in CLASSES[op]}
_PARTS = sympy.re, sympy.im  # which ask for complex arithmetic, unless they are of a name
_UNARY = {kind: token(CODE[name], 0) for kind, name in _UNARY_NAMES.items() if kind not in _PARTS}
_COMPLEX = {type(sympy.I), sympy.arg, sympy.conjugate, *_PARTS}
_END = object()  # the sentinel at the bottom of the stack

_Symbol, _Float, _Add, _Mul = sympy.Symbol, sympy.Float, sympy.Add, sympy.Mul
_NAMES = _Symbol, *calculus.ELEMENTS
ALIASED = sympy.Dummy, AppliedUndef, sympy.Derivative
_MINUS_ONE = sympy.S.NegativeOne
_MAY_DIVIDE = FRACTIONS | {sympy.Pow}


def convert(
    expressions: Sequence[Expr], dialect: Vocabulary, aliases: Mapping[Expr, str] | None = None
) -> Source:
    """Convert the expressions. One with an error becomes NaN, with the error in `Source.errors`.

    Sympy's functions keep their meaning in every dialect. The dialect only supplies definitions for
    undefined functions, such as `sympy.Function("aq")`. `aliases` gives names to undefined
    functions and their derivatives. If it is given, each Dummy is named by its `alias` too.
    """
    writer, macros = _PrefixWriter(dialect, aliases), macros_of(dialect)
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


class _IsComplexError(Exception):
    """Abandons an expression that turns out to need complex arithmetic."""


class _PrefixWriter:
    """Serialises expressions into one buffer of prefix tokens, without recursion."""

    def __init__(self, dialect: Vocabulary, aliases: Mapping[Expr, str] | None) -> None:
        self._dialect, self._aliases = dialect, aliases
        self._rules = {kind: rule for kind, rule in RULES.items() if kind not in _PARTS}
        self.tokens = bytearray()
        self.symbols: dict[str, tuple[Expr, Tokens]] = {}
        self._variables: dict[str, Tokens] = {}  # a fast path for plain Symbols already checked
        self._leaves: dict[int, Tokens] = {}
        self._written_out: dict[int, Expr] = {}  # which also keeps their ids from being reused

    def write(self, expr: Expr) -> None:
        """Append the tokens of one expression."""
        start, declared = len(self.tokens), _declared_floats(expr)
        try:
            self._write(expr, declared)
        except _IsComplexError:
            del self.tokens[start:]
            self._write(complex_sympy.lower(expr, _UNARY_NAMES, self._write_out), declared)

    def _write(self, item: Item, declared: set[int]) -> None:
        """Append an item's tokens. `declared` has the ids of the Floats to write only once.

        A Python call costs as much as a node, so the commonest nodes are handled inline and not by
        a rule. They continue straight to their first operand, which saves a push and a pop.
        """
        tokens, variables, rules = self.tokens, self._variables, self._rules
        start = len(tokens)
        tree_end = start + _SIZE * _MAX_TREE_NODES
        seen: dict[int, int] = {}
        shared: dict[Shared, int] = {}  # which keeps alive all that they hold
        stack: Stack = [_END]
        while True:
            kind = type(item)
            if kind is _Symbol and item.name in variables:
                tokens += variables[item.name]
            elif kind is _Float and declared and id(item) in declared:
                if (first := seen.setdefault(id(item), self._offset(start))) < self._offset(start):
                    tokens += token(from_prefix.REFERENCE, first)
                else:
                    tokens += self._leaf(item)
            elif kind is _Float:
                sign, mantissa, exponent, bits = item._mpf_
                if mantissa and bits <= 53 and exponent < 900:  # `float` takes ten times as long
                    tokens += token(NUMBER, math.ldexp(-mantissa if sign else mantissa, exponent))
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
                tokens += product(factors, stack)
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
            elif kind is Shared:
                if (first := shared.setdefault(item, self._offset(start))) < self._offset(start):
                    tokens += token(from_prefix.REFERENCE, first)
                else:
                    item = item.item
                    continue
            else:
                tokens += self._leaves.get(id(item)) or self._fallback(item, start, stack)
            item = stack.pop()
        if len(tokens) > start + _SIZE * MAX_NODES:
            raise too_large()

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
            return token(from_prefix.REFERENCE, seen[id(item)])
        seen[id(item)] = offset
        return None

    def _fallback(self, item: Item, start: int, stack: Stack) -> Tokens:
        """Act as the rule for an item whose type has none."""
        if type(item) is tuple:
            stack += item[::-1]
            return b""
        if type(item) is CubeRoot:
            # Sympy's cbrt(x) is x**(1/3), and rounding the 1/3 would cost hundreds of ULP. Write
            # where(x < 0, nan, cbrt(x)).
            base_reference = token(from_prefix.REFERENCE, self._offset(start) + 2)
            stack += _ZERO + _NAN + _CBRT + base_reference, item.base
            return _WHERE + _LT
        if type(item) in _COMPLEX:
            if type(item) in _PARTS and isinstance(item.args[0], _NAMES):
                return RULES[type(item)](item.args, stack)
            raise _IsComplexError
        if self._aliases is not None and isinstance(item, ALIASED):
            name = alias(item) if item.is_Dummy else self._aliases.get(item)
            if name is not None:
                return self._leaf(_Symbol(name))
        if (expr := self._write_out(item)) is not item:
            stack.append(expr)
            return b""
        if type(item) in orthogonal.FAMILIES:
            value = orthogonal.polynomial(item, constant(1), *map(traced, item.args[1:]))
            stack.append(value.handle)
            return b""
        if isinstance(item, AppliedUndef):
            self._rules[type(item)] = _macro_rule(item, self._dialect)
            stack.append(item)
            return b""
        return self._leaves.setdefault(id(item), self._leaf(item))

    def _write_out(self, expr: Expr) -> Expr:
        """Return a derivative, a sum or the like written out; and anything else as it is."""
        if not isinstance(expr, calculus.UNEVALUATED):
            return expr
        if id(expr) not in self._written_out:
            result = calculus.written_out(expr)
            is_stuck = isinstance(result, calculus.UNEVALUATED)
            self._written_out[id(expr)] = expr if is_stuck and result == expr else result
        return self._written_out[id(expr)]

    def _leaf(self, expr: Expr) -> Tokens:
        if isinstance(expr, _Float):
            return token(NUMBER, float(libmp.to_float(expr._mpf_, rnd="n")))
        if isinstance(expr, sympy.Rational):
            return token(LITERAL, rational_value(expr))
        if type(expr) in _CONSTANTS:
            return token(LITERAL, _CONSTANTS[type(expr)])
        if not isinstance(expr, _NAMES):
            raise _unsupported(expr)
        name = calculus.name_of(expr)
        other, leaf = self.symbols.setdefault(name, (expr, token(VARIABLE, len(self.symbols))))
        if (expr.is_Dummy or other.is_Dummy) and other != expr:
            raise FormulaError(
                f"a Dummy and another symbol are both named {name!r}; data is bound by "
                "name, so give each a name of its own"
            )
        if type(expr) is _Symbol:
            self._variables[name] = leaf
        return leaf


def alias(expr: Expr) -> str:
    """Return a name for one of `ALIASED` that no symbol has."""
    return f"{expr}_{expr.dummy_index}" if expr.is_Dummy else str(expr)


def _declared_floats(expr: Expr) -> set[int]:
    """Return the ids of the Floats that `to_sympy` declared, each of which is one parameter."""
    if type(expr) is not sympy.Piecewise or expr.args[0].cond is not sympy.false:
        return set()
    return {id(x) for x in sympy.preorder_traversal(expr.args[0].expr) if type(x) is _Float}


def _macro_rule(call: Expr, dialect: Vocabulary) -> Rule:
    """Build the rule for an undefined function that is named after one of the dialect's macros."""
    function = dialect.functions.get(type(call).__name__)
    if function is None or function.code < MACRO:
        raise _unsupported(call)

    def rule(operands: Sequence[Expr], stack: Stack) -> Tokens:
        if len(operands) != function.arity:
            raise FormulaError(arity_message(function, len(operands)))
        stack += operands[::-1]
        return token(function.code, 0)

    return rule


def _unsupported(expr: Expr) -> FormulaError:
    if isinstance(expr, AppliedUndef):
        advice = "it is an undefined function, so define it in a px.Dialect or substitute for it"
    elif isinstance(expr, sympy.Derivative | sympy.Subs):
        advice = "it is of an undefined function, or of one that sympy cannot differentiate"
    elif isinstance(expr, sympy.Integral | sympy.Limit):
        advice = "call .doit() on the expression first"
    elif isinstance(expr, sympy.MatrixBase | sympy.MatrixExpr):
        advice = "px.lambdify takes matrices"
    elif isinstance(expr, sympy.Poly):
        advice = "call .as_expr() on it first"
    else:
        advice = "rewrite it with the operators in docs/operators.md"
    return FormulaError(f"unsupported function or expression {type(expr).__name__}; {advice}")
