"""Tokens to nodes: a shunting yard, so nesting costs no recursion. Nothing in a text is run."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.frontend.text.lexer import END, FLOAT, INTEGER, VALUE, WORD
from ptxexpr.frontend.text.lexicon import (
    BINARY,
    BRACKET,
    CLOSE,
    COMMA,
    COMPARISON,
    DEFAULTED,
    FIXED,
    INFIX_STRENGTH,
    KIND,
    NAME,
    NOT,
    NUMPY,
    OPEN,
    OPERATOR,
    OR,
    PIECEWISE,
    POINT,
    POWER,
    PREFIX_STRENGTH,
    QUOTED,
    ROLE,
    SCALAR_TYPE,
    STRAY,
    SUPERSCRIPT,
    TAKES_SIGNED_BASE,
    UNARY,
    VARIADIC,
)
from ptxexpr.ir.program import (
    CODE,
    LITERAL,
    MAX_ARITY,
    MAX_NODES,
    NUMBER,
    VARIABLE,
    Integers,
    Nodes,
    put,
)
from ptxexpr.jit.loops import Loop, helper

# What a step gives: what must come next, or a mistake.
_VALUE_NEXT, _OPERATOR_NEXT = -2, -1
(
    NO_MISTAKE,
    STRAY_CHARACTER,
    ENDS_EARLY,
    NEVER_CLOSED,
    EXPECTED_VALUE,
    EXPECTED_OPERATOR,
    EXPECTED_BRANCH,
    AFTER_BRANCH,
    BAD_BRANCH,
    BAD_FIXED,
    UNKNOWN_FUNCTION,
    WRONG_COUNT,
    LOOSE_NOT,
    STRAY_COMMA,
    TWO_SUPERSCRIPTS,
    CLOSES_NOTHING,
    WRONG_CLOSER,
    TOO_MANY_NODES,
    TOO_MANY_BRACKETS,
) = range(19)

# What waits: an operator, by its strength, or one of these brackets. Under them all is _BOTTOM.
_BOTTOM, _GROUP, _CALL, _BRANCHES, _BRANCH = range(-5, 0)
# The fields of an operator that waits. A bracket has its token, and the values there were then.
_STRENGTH, _CODE, _ARITY = range(3)
_TOKEN, _HEIGHT = _CODE, _ARITY
# What `Parser.counts` holds. The last two are for a mistake: its token, and a fact about it.
_BASE, _NODES, _VALUES, _WAITING, _BRACKETS, _AT, _FACT = range(7)
_NEG, _RE = CODE["neg"], CODE["re"]


class Parser(NamedTuple):
    tokens: NDArray[np.int32]
    numbers: NDArray[np.float64]
    meanings: NDArray[np.int32]
    constants: NDArray[np.float64]  # the value of each meaning
    out: Nodes  # with room for two nodes a token. A variable's value is its word.
    values: NDArray[np.int32]  # the stacks, each with room for a formula's tokens
    waiting: NDArray[np.int32]
    counts: Integers
    choice: int  # the dialect's codes for `where` and `and`
    conjunction: int


@Loop
def parse(p: Parser, starts: Integers, mistakes: Integers) -> None:
    """A formula with a mistake becomes NaN, and its row of `mistakes` is (kind, token, fact)."""
    counts = p.counts
    for formula in range(len(starts) - 1):
        counts[_BASE] = p.out.starts[formula]
        counts[_NODES] = counts[_VALUES] = counts[_WAITING] = counts[_BRACKETS] = 0
        p.waiting[0, _STRENGTH] = _BOTTOM
        state, token = _VALUE_NEXT, starts[formula]
        while state < 0:
            counts[_AT], word = token, p.tokens[token, WORD]
            if word == END:
                state = _finish(p) if state == _OPERATOR_NEXT else ENDS_EARLY
            elif word > FLOAT and p.meanings[word, KIND] == STRAY:
                state = STRAY_CHARACTER
            elif state == _VALUE_NEXT:
                state = _before_value(p, token, word)
            else:
                state = _after_value(p, token, word)
            if counts[_NODES] > MAX_NODES:
                state = TOO_MANY_NODES
            token = counts[_AT] + 1
        if state != NO_MISTAKE:
            mistakes[formula, 0], mistakes[formula, 1] = state, counts[_AT]
            mistakes[formula, 2] = counts[_FACT]
            counts[_NODES] = 0
            _node(p, LITERAL, 0, 0, 0, math.nan)
        p.out.starts[formula + 1] = counts[_BASE] + counts[_NODES]


@helper
def _before_value(p: Parser, token: int, word: int) -> int:
    kind, top = p.meanings[word, KIND], p.waiting[p.counts[_WAITING], _STRENGTH]
    if kind == OPEN:
        return _open(p, _BRANCH if top == _BRANCHES else _GROUP, token)
    if top == _BRANCHES:
        return EXPECTED_BRANCH
    if word in (INTEGER, FLOAT):
        return _number(p, token, 1.0)
    if _is_signed_base(p, token):
        return _number(p, token + 1, -1.0)
    if _is_numpy_scalar(p, token):
        p.counts[_AT] = token + 2  # which leaves the number in brackets
        return _VALUE_NEXT
    if kind in (NAME, PIECEWISE, FIXED) and p.meanings[p.tokens[token + 1, WORD], KIND] == OPEN:
        if kind == FIXED:
            return _fixed(p, token + 1)
        if kind == NAME and max(_code(p, word, 1), _code(p, word, 2), _code(p, word, 3)) < 0:
            return UNKNOWN_FUNCTION
        p.counts[_AT] = token + 1
        return _open(p, _CALL if kind == NAME else _BRANCHES, token + 1)
    if kind in (NAME, PIECEWISE, FIXED, QUOTED):
        _push(p, _node(p, VARIABLE, 0, 0, 0, float(word)))
        return _OPERATOR_NEXT

    strength = p.meanings[word, PREFIX_STRENGTH]
    if strength < 0:
        return EXPECTED_VALUE
    if strength == NOT and top > NOT:
        return LOOSE_NOT
    if p.meanings[word, UNARY] != _RE:
        _wait(p, strength, p.meanings[word, UNARY], 1)
    return _VALUE_NEXT


@helper
def _field(p: Parser, token: int, field: int) -> int:
    return int(p.meanings[p.tokens[token, WORD], field])


@helper
def _is_number(p: Parser, token: int) -> bool:
    return p.tokens[token, WORD] in (INTEGER, FLOAT)


@helper
def _sign(p: Parser, token: int) -> int:
    """Return -1 for a minus sign, 1 for a plus sign, and 0 for any other token."""
    code = _field(p, token, UNARY) if _field(p, token, KIND) == OPERATOR else -1
    return int(code == _RE) - int(code == _NEG)


@helper
def _number(p: Parser, token: int, sign: float) -> int:
    code = LITERAL if p.tokens[token, WORD] == INTEGER else NUMBER
    _push(p, _node(p, code, 0, 0, 0, sign * p.numbers[p.tokens[token, VALUE]]))
    p.counts[_AT] = token
    return _OPERATOR_NEXT


@helper
def _is_signed_base(p: Parser, token: int) -> bool:
    """Tell whether `-1.5 ^` starts here, in a dialect where that minus is part of the base."""
    return (
        _sign(p, token) < 0
        and _is_number(p, token + 1)
        and _field(p, token + 2, ROLE) == TAKES_SIGNED_BASE
    )


@helper
def _is_numpy_scalar(p: Parser, token: int) -> bool:
    """Tell whether `np.float64(-1.5)` starts here, in a dialect that prints numbers so."""
    if not (
        _field(p, token, ROLE) == NUMPY
        and _field(p, token + 1, ROLE) == POINT
        and _field(p, token + 2, ROLE) == SCALAR_TYPE
        and _field(p, token + 3, KIND) == OPEN
    ):
        return False
    number = token + 4 + abs(_sign(p, token + 4))
    return _is_number(p, number) and _field(p, number + 1, KIND) == CLOSE


@helper
def _fixed(p: Parser, opening: int) -> int:
    """Read the bracketed, optionally signed number after `fixed` as one literal."""
    sign = _sign(p, opening + 1)
    p.counts[_AT] = number = opening + 1 + abs(sign)
    if not _is_number(p, number):
        return BAD_FIXED
    p.counts[_AT], closer = number + 1, p.tokens[number + 1, WORD]
    if p.meanings[closer, KIND] != CLOSE:
        return BAD_FIXED
    if p.meanings[closer, BRACKET] != p.meanings[p.tokens[opening, WORD], BRACKET]:
        p.counts[_FACT] = opening
        return WRONG_CLOSER
    value = p.numbers[p.tokens[number, VALUE]]
    _push(p, _node(p, LITERAL, 0, 0, 0, -value if sign < 0 else value))
    return _OPERATOR_NEXT


@helper
def _after_value(p: Parser, token: int, word: int) -> int:
    kind, strength = p.meanings[word, KIND], p.meanings[word, INFIX_STRENGTH]
    if kind not in (CLOSE, COMMA):
        if p.waiting[p.counts[_WAITING], _STRENGTH] == _BRANCHES:
            return AFTER_BRANCH
        if kind == SUPERSCRIPT:
            if p.meanings[p.tokens[token + 1, WORD], KIND] == SUPERSCRIPT:
                p.counts[_AT] = token + 1
                return TWO_SUPERSCRIPTS
            exponent = _node(p, LITERAL, 0, 0, 0, p.constants[word])
            _push(p, _node(p, p.meanings[word, BINARY], _pop(p), exponent, 0, 0.0))
            return _OPERATOR_NEXT
        if kind not in (OPERATOR, NAME) or strength < 0:
            return EXPECTED_OPERATOR

    # Powers group from the right, and comparisons wait for the rest of their chain.
    _reduce(p, OR if kind in (CLOSE, COMMA) else strength + (strength in (POWER, COMPARISON)))
    if kind == CLOSE:
        return _close(p, word)
    if kind == COMMA:
        return _VALUE_NEXT if p.waiting[p.counts[_WAITING], _STRENGTH] > _GROUP else STRAY_COMMA
    _wait(p, strength, p.meanings[word, BINARY], 2)
    return _VALUE_NEXT


@helper
def _finish(p: Parser) -> int:
    _reduce(p, OR)
    if p.counts[_WAITING] == 0:
        return NO_MISTAKE
    p.counts[_AT] = p.waiting[p.counts[_WAITING], _TOKEN]
    return NEVER_CLOSED


@helper
def _open(p: Parser, bracket: int, token: int) -> int:
    _wait(p, bracket, token, p.counts[_VALUES])
    p.counts[_BRACKETS] += 1
    return TOO_MANY_BRACKETS if p.counts[_BRACKETS] > MAX_NODES else _VALUE_NEXT


@helper
def _close(p: Parser, word: int) -> int:
    counts, top = p.counts, p.counts[_WAITING]
    if top == 0:
        return CLOSES_NOTHING
    bracket, opening = p.waiting[top, _STRENGTH], p.waiting[top, _TOKEN]
    if p.meanings[p.tokens[opening, WORD], BRACKET] != p.meanings[word, BRACKET]:
        counts[_FACT] = opening
        return WRONG_CLOSER
    counts[_WAITING] = top - 1
    first = p.waiting[top, _HEIGHT]
    count = counts[_VALUES] - first
    if bracket == _BRANCH and count != 2:
        counts[_AT] = opening
        return BAD_BRANCH
    if bracket == _BRANCHES:  # the first value whose condition holds, else NaN
        result = _node(p, LITERAL, 0, 0, 0, math.nan)
        while counts[_VALUES] > first:
            condition = _pop(p)
            result = _node(p, p.choice, condition, _pop(p), result, 0.0)
        _push(p, result)
    elif bracket == _CALL and not _call(p, p.tokens[opening - 1, WORD], first, count):
        counts[_AT], counts[_FACT] = opening - 1, count
        return WRONG_COUNT
    return _OPERATOR_NEXT


@helper
def _code(p: Parser, word: int, count: int) -> int:
    return int(p.meanings[word, UNARY + count - 1]) if count <= MAX_ARITY else -1


@helper
def _call(p: Parser, word: int, first: int, count: int) -> bool:
    """Applies a function to the values from `first` on, if it takes that many."""
    values, result = p.values, int(p.values[first])
    if _code(p, word, count) >= 0:
        b, c = values[first + 1] if count > 1 else 0, values[first + 2] if count > 2 else 0
        result = _node(p, _code(p, word, count), result, b, c, 0.0)
    elif count > 1 and p.meanings[word, VARIADIC] >= 0:
        for i in range(first + 1, first + count):
            result = _node(p, p.meanings[word, VARIADIC], result, values[i], 0, 0.0)
    elif count == 1 and p.meanings[word, DEFAULTED] >= 0:
        default = _node(p, LITERAL, 0, 0, 0, p.constants[word])
        result = _node(p, p.meanings[word, DEFAULTED], result, default, 0, 0.0)
    else:
        return False
    p.counts[_VALUES] = first
    _push(p, result)
    return True


@helper
def _reduce(p: Parser, weakest: int) -> None:
    """Applies the waiting operators of this bracket that bind at least as tightly."""
    counts, waiting = p.counts, p.waiting
    while waiting[counts[_WAITING], _STRENGTH] >= weakest:
        top = counts[_WAITING]
        strength, code, arity = waiting[top, _STRENGTH], waiting[top, _CODE], waiting[top, _ARITY]
        counts[_WAITING] -= 1
        last = _pop(p)
        if code == _NEG and LITERAL <= p.out.codes[counts[_BASE] + last] <= NUMBER:
            p.out.values[counts[_BASE] + last] *= -1  # the sign belongs to the number
            result = last
        elif arity == 1:
            result = _node(p, code, last, 0, 0, 0.0)
        else:
            first = _pop(p)
            result = _node(p, code, first, last, 0, 0.0)
            # a < b < c is a < b and b < c.
            while strength == COMPARISON == waiting[counts[_WAITING], _STRENGTH]:
                first, last = _pop(p), first
                link = _node(p, waiting[counts[_WAITING], _CODE], first, last, 0, 0.0)
                result = _node(p, p.conjunction, link, result, 0, 0.0)
                counts[_WAITING] -= 1
        _push(p, result)


@helper
def _node(p: Parser, code: int, a: int, b: int, c: int, value: float) -> int:
    node = int(p.counts[_NODES])
    put(p.out, p.counts[_BASE] + node, code, a, b, c, value)
    p.counts[_NODES] = node + 1
    return node


@helper
def _push(p: Parser, node: int) -> None:
    p.values[p.counts[_VALUES]] = node
    p.counts[_VALUES] += 1


@helper
def _pop(p: Parser) -> int:
    p.counts[_VALUES] -= 1
    return int(p.values[p.counts[_VALUES]])


@helper
def _wait(p: Parser, strength: int, code: int, arity: int) -> None:
    p.counts[_WAITING] = top = p.counts[_WAITING] + 1
    p.waiting[top, _STRENGTH], p.waiting[top, _CODE], p.waiting[top, _ARITY] = strength, code, arity
