"""Parse tokens into IR nodes with the shunting-yard algorithm.

The stacks are explicit, so nesting needs no recursion. The text is never executed.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.frontend.text.lexer import END, FLOAT, INTEGER, LEXEME
from ptxexpr.frontend.text.lexicon import (
    BINARY,
    BRACKET,
    CLOSE,
    COMMA,
    COMPARISON,
    DEFAULTED,
    FIXED,
    INFIX_PRECEDENCE,
    INVALID,
    KIND,
    LEAF,
    NAME,
    NOT,
    NUMPY,
    OPEN,
    OPERATOR,
    OR,
    PIECEWISE,
    POINT,
    POWER,
    PREFIX_PRECEDENCE,
    QUOTED,
    ROLE,
    SCALAR_TYPE,
    SUPERSCRIPT,
    TAKES_SIGNED_BASE,
    UNARY,
    VALUE,
    VARIADIC,
)
from ptxexpr.ir.program import (
    CODE,
    LITERAL,
    MAX_ARITY,
    MAX_NODES,
    NAMED_CONSTANT,
    NUMBER,
    VARIABLE,
    Integers,
    Nodes,
    put,
)
from ptxexpr.jit.loops import Loop, helper

# Each step returns a status: negative for what it expects next, or else one of the error codes.
_WANT_OPERAND, _WANT_OPERATOR = -2, -1
(
    NO_ERROR,
    INVALID_CHARACTER,
    UNEXPECTED_END,
    UNCLOSED_BRACKET,
    EXPECTED_VALUE,
    EXPECTED_OPERATOR,
    EXPECTED_BRANCH,
    EXPECTED_BRANCH_END,
    BAD_BRANCH,
    BAD_FIXED,
    UNKNOWN_FUNCTION,
    WRONG_ARITY,
    MISPLACED_NOT,
    STRAY_COMMA,
    TWO_SUPERSCRIPTS,
    UNMATCHED_CLOSER,
    MISMATCHED_CLOSER,
    TOO_MANY_NODES,
    TOO_MANY_BRACKETS,
) = range(19)

# An open bracket sits on the operator stack with one of these in place of a precedence.
(
    _SENTINEL,  # the bottom of the stack
    _GROUP,  # a bracketed subexpression
    _CALL,  # a function's arguments
    _PIECEWISE_CALL,  # the branches of Piecewise
    _BRANCH,  # one (value, condition) of Piecewise
) = range(-5, 0)
# The fields of an entry on the operator stack.
_PRECEDENCE, _CODE, _ARITY = range(3)
_TOKEN = _CODE  # for a bracket, the index of its token
_HEIGHT = _ARITY  # for a bracket, the height of the operand stack when it was opened
# The fields of `Parser.state`.
(
    _BASE,  # the index in `out` of the formula's first node
    _NODES,  # the number of nodes emitted for the formula
    _OPERAND_COUNT,  # the height of the operand stack
    _TOP,  # the index of the operator stack's top entry
    _BRACKETS,  # the number of brackets opened so far
    _CURSOR,  # the last token consumed; after an error, the token to blame
    _DETAIL,  # after an error, the opening bracket's token or the number of arguments
) = range(7)
_NEG, _RE = CODE["neg"], CODE["re"]


class Parser(NamedTuple):
    """Holds the parser's input, output and workspace."""

    tokens: NDArray[np.int32]
    numbers: NDArray[np.float64]
    entries: NDArray[np.int32]  # each lexeme's `lexicon.Entry`
    constants: NDArray[np.float64]  # the same rows, for their VALUE
    out: Nodes  # has capacity for two nodes per token. A name's value is its lexeme id.
    named: NDArray[np.bool_]  # receives whether each lexeme is a name in some node of `out`
    operands: NDArray[np.int32]  # the operand stack, of node indices
    operators: NDArray[np.int32]  # the operator stack, with rows (precedence, opcode, arity)
    state: Integers
    where_code: int  # the dialect's opcodes for `where` and `and`
    and_code: int


@Loop
def parse(p: Parser, starts: Integers, error_table: Integers) -> None:
    """Parse each formula, whose tokens begin at `starts[formula]`, into `p.out`.

    A formula with an error becomes NaN, and its row of `error_table`, of shape (formulas, 3),
    receives (error code, token, detail).
    """
    state = p.state
    for formula in range(len(starts)):
        state[_BASE] = p.out.starts[formula]
        state[_NODES] = state[_OPERAND_COUNT] = state[_TOP] = state[_BRACKETS] = 0
        p.operators[0, _PRECEDENCE] = _SENTINEL
        status, token = _WANT_OPERAND, starts[formula]
        while status < 0:
            state[_CURSOR], lexeme = token, p.tokens[token, LEXEME]
            if lexeme == END:
                status = _finish(p) if status == _WANT_OPERATOR else UNEXPECTED_END
            elif lexeme > FLOAT and p.entries[lexeme, KIND] == INVALID:
                status = INVALID_CHARACTER
            elif status == _WANT_OPERAND:
                status = _parse_operand(p, token, lexeme)
            else:
                status = _parse_operator(p, token, lexeme)
            if state[_NODES] > MAX_NODES:
                status = TOO_MANY_NODES
            token = state[_CURSOR] + 1
        if status != NO_ERROR:
            error_table[formula, 0], error_table[formula, 1] = status, state[_CURSOR]
            error_table[formula, 2] = state[_DETAIL]
            state[_NODES] = 0
            _emit(p, LITERAL, 0, 0, 0, math.nan)
        p.out.starts[formula + 1] = state[_BASE] + state[_NODES]
        for node in range(state[_BASE], state[_BASE] + state[_NODES]):
            # Threads share `named`, so they write only what changes.
            is_name = p.out.codes[node] in (VARIABLE, NAMED_CONSTANT)
            if is_name and not p.named[int(p.out.values[node])]:
                p.named[int(p.out.values[node])] = True


@helper
def _parse_operand(p: Parser, token: int, lexeme: int) -> int:
    """Consume a token where an operand is expected: a leaf, a bracket or a prefix operator."""
    kind, top = p.entries[lexeme, KIND], p.operators[p.state[_TOP], _PRECEDENCE]
    if kind == OPEN:
        return _open_bracket(p, _BRANCH if top == _PIECEWISE_CALL else _GROUP, token)
    if top == _PIECEWISE_CALL:
        return EXPECTED_BRANCH
    if lexeme in (INTEGER, FLOAT):
        return _push_number(p, token, 1.0)
    if _is_signed_base(p, token):
        return _push_number(p, token + 1, -1.0)
    if _is_numpy_scalar(p, token):
        p.state[_CURSOR] = token + 2  # skip `np.float64`, which leaves a bracketed number
        return _WANT_OPERAND
    if kind in (NAME, PIECEWISE, FIXED) and p.entries[p.tokens[token + 1, LEXEME], KIND] == OPEN:
        if kind == FIXED:
            return _parse_fixed(p, token + 1)
        if kind == NAME and max(_code(p, lexeme, 1), _code(p, lexeme, 2), _code(p, lexeme, 3)) < 0:
            return UNKNOWN_FUNCTION
        p.state[_CURSOR] = token + 1
        return _open_bracket(p, _CALL if kind == NAME else _PIECEWISE_CALL, token + 1)
    if kind in (NAME, PIECEWISE, FIXED, QUOTED):
        _push(p, _emit(p, p.entries[lexeme, LEAF], 0, 0, 0, float(lexeme)))
        return _WANT_OPERATOR

    precedence = p.entries[lexeme, PREFIX_PRECEDENCE]
    if precedence < 0:
        return EXPECTED_VALUE
    if precedence == NOT and top > NOT:
        return MISPLACED_NOT
    if p.entries[lexeme, UNARY] != _RE:
        _push_operator(p, precedence, p.entries[lexeme, UNARY], 1)
    return _WANT_OPERAND


@helper
def _field(p: Parser, token: int, field: int) -> int:
    return int(p.entries[p.tokens[token, LEXEME], field])


@helper
def _is_number(p: Parser, token: int) -> bool:
    return p.tokens[token, LEXEME] in (INTEGER, FLOAT)


@helper
def _sign(p: Parser, token: int) -> int:
    """Return -1 for a minus sign, 1 for a plus sign, and 0 for any other token."""
    code = _field(p, token, UNARY) if _field(p, token, KIND) == OPERATOR else -1
    return int(code == _RE) - int(code == _NEG)


@helper
def _push_number(p: Parser, token: int, sign: float) -> int:
    code = LITERAL if p.tokens[token, LEXEME] == INTEGER else NUMBER
    _push(p, _emit(p, code, 0, 0, 0, sign * p.numbers[token >> 1]))
    p.state[_CURSOR] = token
    return _WANT_OPERATOR


@helper
def _is_signed_base(p: Parser, token: int) -> bool:
    """Return whether `-1.5 ^` starts here, in a dialect where that minus is part of the base."""
    return (
        _sign(p, token) < 0
        and _is_number(p, token + 1)
        and _field(p, token + 2, ROLE) == TAKES_SIGNED_BASE
    )


@helper
def _is_numpy_scalar(p: Parser, token: int) -> bool:
    """Return whether `np.float64(-1.5)` starts here, in a dialect that allows it."""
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
def _parse_fixed(p: Parser, opening: int) -> int:
    """Read the bracketed, optionally signed number after `fixed` as one literal."""
    sign = _sign(p, opening + 1)
    p.state[_CURSOR] = number = opening + 1 + abs(sign)
    if not _is_number(p, number):
        return BAD_FIXED
    p.state[_CURSOR], closer = number + 1, p.tokens[number + 1, LEXEME]
    if p.entries[closer, KIND] != CLOSE:
        return BAD_FIXED
    if p.entries[closer, BRACKET] != p.entries[p.tokens[opening, LEXEME], BRACKET]:
        p.state[_DETAIL] = opening
        return MISMATCHED_CLOSER
    value = p.numbers[number >> 1]
    _push(p, _emit(p, LITERAL, 0, 0, 0, -value if sign < 0 else value))
    return _WANT_OPERATOR


@helper
def _parse_operator(p: Parser, token: int, lexeme: int) -> int:
    """Consume a token after an operand: an infix operator, a superscript, a comma or a closer."""
    kind, precedence = p.entries[lexeme, KIND], p.entries[lexeme, INFIX_PRECEDENCE]
    if kind not in (CLOSE, COMMA):
        if p.operators[p.state[_TOP], _PRECEDENCE] == _PIECEWISE_CALL:
            return EXPECTED_BRANCH_END
        if kind == SUPERSCRIPT:
            if p.entries[p.tokens[token + 1, LEXEME], KIND] == SUPERSCRIPT:
                p.state[_CURSOR] = token + 1
                return TWO_SUPERSCRIPTS
            exponent = _emit(p, LITERAL, 0, 0, 0, p.constants[lexeme, VALUE])
            _push(p, _emit(p, p.entries[lexeme, BINARY], _pop(p), exponent, 0, 0.0))
            return _WANT_OPERATOR
        if kind not in (OPERATOR, NAME) or precedence < 0:
            return EXPECTED_OPERATOR

    # Powers are right-associative. A comparison stays on the stack until its chain ends.
    _reduce(p, OR if kind in (CLOSE, COMMA) else precedence + (precedence in (POWER, COMPARISON)))
    if kind == CLOSE:
        return _close_bracket(p, lexeme)
    if kind == COMMA:
        return _WANT_OPERAND if p.operators[p.state[_TOP], _PRECEDENCE] > _GROUP else STRAY_COMMA
    _push_operator(p, precedence, p.entries[lexeme, BINARY], 2)
    return _WANT_OPERAND


@helper
def _finish(p: Parser) -> int:
    _reduce(p, OR)
    if p.state[_TOP] == 0:
        return NO_ERROR
    p.state[_CURSOR] = p.operators[p.state[_TOP], _TOKEN]
    return UNCLOSED_BRACKET


@helper
def _open_bracket(p: Parser, bracket: int, token: int) -> int:
    _push_operator(p, bracket, token, p.state[_OPERAND_COUNT])
    p.state[_BRACKETS] += 1
    return TOO_MANY_BRACKETS if p.state[_BRACKETS] > MAX_NODES else _WANT_OPERAND


@helper
def _close_bracket(p: Parser, lexeme: int) -> int:
    state, top = p.state, p.state[_TOP]
    if top == 0:
        return UNMATCHED_CLOSER
    bracket, opening = p.operators[top, _PRECEDENCE], p.operators[top, _TOKEN]
    if p.entries[p.tokens[opening, LEXEME], BRACKET] != p.entries[lexeme, BRACKET]:
        state[_DETAIL] = opening
        return MISMATCHED_CLOSER
    state[_TOP] = top - 1
    first = p.operators[top, _HEIGHT]
    count = state[_OPERAND_COUNT] - first
    if bracket == _BRANCH and count != 2:
        state[_CURSOR] = opening
        return BAD_BRANCH
    if bracket == _PIECEWISE_CALL:  # nested `where`s: the first branch that holds, else NaN
        result = _emit(p, LITERAL, 0, 0, 0, math.nan)
        while state[_OPERAND_COUNT] > first:
            condition = _pop(p)
            result = _emit(p, p.where_code, condition, _pop(p), result, 0.0)
        _push(p, result)
    elif bracket == _CALL and not _emit_call(p, p.tokens[opening - 1, LEXEME], first, count):
        state[_CURSOR], state[_DETAIL] = opening - 1, count
        return WRONG_ARITY
    return _WANT_OPERATOR


@helper
def _code(p: Parser, lexeme: int, count: int) -> int:
    """Return the opcode of a function for exactly `count` operands, or -1."""
    return int(p.entries[lexeme, UNARY + count - 1]) if count <= MAX_ARITY else -1


@helper
def _emit_call(p: Parser, lexeme: int, first: int, count: int) -> bool:
    """Replace the operands from `first` on by a call; return False if their count is wrong."""
    operands, result = p.operands, int(p.operands[first])
    if _code(p, lexeme, count) >= 0:
        b, c = operands[first + 1] if count > 1 else 0, operands[first + 2] if count > 2 else 0
        result = _emit(p, _code(p, lexeme, count), result, b, c, 0.0)
    elif count > 1 and p.entries[lexeme, VARIADIC] >= 0:
        for i in range(first + 1, first + count):
            result = _emit(p, p.entries[lexeme, VARIADIC], result, operands[i], 0, 0.0)
    elif count == 1 and p.entries[lexeme, DEFAULTED] >= 0:
        default = _emit(p, LITERAL, 0, 0, 0, p.constants[lexeme, VALUE])
        result = _emit(p, p.entries[lexeme, DEFAULTED], result, default, 0, 0.0)
    else:
        return False
    p.state[_OPERAND_COUNT] = first
    _push(p, result)
    return True


@helper
def _reduce(p: Parser, min_precedence: int) -> None:
    """Pop and emit operators of at least `min_precedence`, down to the innermost open bracket."""
    state, stack = p.state, p.operators
    while stack[state[_TOP], _PRECEDENCE] >= min_precedence:
        top = state[_TOP]
        precedence, code, arity = stack[top, _PRECEDENCE], stack[top, _CODE], stack[top, _ARITY]
        state[_TOP] -= 1
        last = _pop(p)
        if code == _NEG and LITERAL <= p.out.codes[state[_BASE] + last] <= NUMBER:
            p.out.values[state[_BASE] + last] *= -1  # fold the minus into the number
            result = last
        elif arity == 1:
            result = _emit(p, code, last, 0, 0, 0.0)
        else:
            first = _pop(p)
            result = _emit(p, code, first, last, 0, 0.0)
            # Expand the chain a < b < c to (a < b) and (b < c).
            while precedence == COMPARISON == stack[state[_TOP], _PRECEDENCE]:
                first, last = _pop(p), first
                link = _emit(p, stack[state[_TOP], _CODE], first, last, 0, 0.0)
                result = _emit(p, p.and_code, link, result, 0, 0.0)
                state[_TOP] -= 1
        _push(p, result)


@helper
def _emit(p: Parser, code: int, a: int, b: int, c: int, value: float) -> int:
    """Append a node to the current formula; return its index within the formula."""
    node = int(p.state[_NODES])
    put(p.out, p.state[_BASE] + node, code, a, b, c, value)
    p.state[_NODES] = node + 1
    return node


@helper
def _push(p: Parser, node: int) -> None:
    p.operands[p.state[_OPERAND_COUNT]] = node
    p.state[_OPERAND_COUNT] += 1


@helper
def _pop(p: Parser) -> int:
    p.state[_OPERAND_COUNT] -= 1
    return int(p.operands[p.state[_OPERAND_COUNT]])


@helper
def _push_operator(p: Parser, precedence: int, code: int, arity: int) -> None:
    p.state[_TOP] = top = p.state[_TOP] + 1
    p.operators[top, _PRECEDENCE], p.operators[top, _CODE], p.operators[top, _ARITY] = (
        precedence,
        code,
        arity,
    )
