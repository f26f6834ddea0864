"""Parse what formulas take from Python code: subscripts, and calls of libraries' functions."""

import math

from ptxexpr.frontend.text.lexer import LEXEME
from ptxexpr.frontend.text.lexicon import (
    BOUNDED,
    CLOSE,
    COMMA,
    EQUALS,
    KIND,
    LEAF,
    LOWER,
    NAME,
    NONE,
    OPEN,
    QUALIFIED,
    ROLE,
    SCALAR_TYPE,
    SUBSCRIPT,
    UPPER,
    VALUE,
)
from ptxexpr.frontend.text.parser_state import (
    BAD_BOUND,
    CALL,
    CURSOR,
    HEIGHT,
    NO_ERROR,
    NOT_CALLED,
    OPERAND_COUNT,
    PRECEDENCE,
    TOKEN,
    TOP,
    WANT_OPERAND,
    WANT_OPERATOR,
    Parser,
    emit,
    field,
    is_number,
    open_call,
    pop,
    push,
    sign_of,
)
from ptxexpr.ir.program import (
    ARITY,
    LITERAL,
    VARIABLE,
    Nodes,
)
from ptxexpr.jit.loops import helper


@helper
def parse_operand(p: Parser, token: int, lexeme: int) -> int:
    """Consume the start of an operand, or return NO_ERROR if it is in none of these notations."""
    kind, role, top = p.entries[lexeme, KIND], p.entries[lexeme, ROLE], p.state[TOP]
    if kind == NAME and field(p, token + 1, ROLE) == SUBSCRIPT:
        while field(p, p.state[CURSOR], KIND) != CLOSE:
            p.state[CURSOR] += 1
        push(p, emit(p, VARIABLE, 0, 0, 0, float(p.tokens[token + 1, LEXEME])))
        return WANT_OPERATOR
    if kind == QUALIFIED:
        return _parse_qualified(p, token, lexeme)
    if (
        role in (LOWER, UPPER, NONE)
        and p.operators[top, PRECEDENCE] == CALL
        and field(p, p.operators[top, TOKEN] - 1, ROLE) == BOUNDED
    ):
        return _parse_bound(p, token, role, p.state[OPERAND_COUNT] - p.operators[top, HEIGHT])
    return NO_ERROR


@helper
def _parse_qualified(p: Parser, token: int, lexeme: int) -> int:
    """Consume a name such as np.pi, or one such as np.sin with its bracket."""
    if field(p, token + 1, KIND) != OPEN:
        if p.entries[lexeme, LEAF] != LITERAL:
            return NOT_CALLED
        push(p, emit(p, LITERAL, 0, 0, 0, p.constants[lexeme, VALUE]))
        return WANT_OPERATOR
    if p.entries[lexeme, ROLE] == SCALAR_TYPE:
        number = token + 2 + abs(sign_of(p, token + 2))
        if is_number(p, number) and field(p, number + 1, KIND) == CLOSE:
            return WANT_OPERAND  # which leaves a bracketed number
    return open_call(p, token, lexeme)


@helper
def _parse_bound(p: Parser, token: int, role: int, position: int) -> int:
    """Consume `None`, `min=` or `max=` at the start of an argument of clip, counted from 0."""
    if role == NONE:
        if position == 0 or field(p, token + 1, KIND) not in (COMMA, CLOSE):
            return BAD_BOUND
        push(p, emit(p, LITERAL, 0, 0, 0, -math.inf if position == 1 else math.inf))
        return WANT_OPERATOR
    if field(p, token + 1, ROLE) != EQUALS:
        return NO_ERROR
    if role == UPPER and position == 1:
        push(p, emit(p, LITERAL, 0, 0, 0, -math.inf))
    elif position != (1 if role == LOWER else 2):
        return BAD_BOUND
    p.state[CURSOR] = token + 1
    return WANT_OPERAND


@helper
def splice(p: Parser, templates: Nodes, template: int, first: int) -> None:
    """Replace the operands from `first` on by a template of them, which is in postfix order."""
    for node in range(templates.starts[template], templates.starts[template + 1]):
        code, value = int(templates.codes[node]), templates.values[node]
        if code == VARIABLE:
            push(p, p.operands[first + int(value)])
            continue
        c = pop(p) if ARITY[code] > 2 else 0
        b = pop(p) if ARITY[code] > 1 else 0
        a = pop(p) if ARITY[code] > 0 else 0
        push(p, emit(p, code, a, b, c, value))
    p.operands[first], p.state[OPERAND_COUNT] = pop(p), first + 1
