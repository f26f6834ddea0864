"""Parse tokens into IR nodes with the shunting-yard algorithm.

The stacks are explicit, so nesting needs no recursion. The text is never executed.

The parser is compiled in two forms, so that a first call does not wait for notations that its text
lacks. `templates` is empty in the basic form, and whatever it guards is then left out.
"""
# Only an `if` of its own is decided at compile time.
# ruff: noqa: SIM102

import math
from typing import Any

from ptxexpr.frontend.text import notations
from ptxexpr.frontend.text.lexer import END, FLOAT, INTEGER, LEXEME
from ptxexpr.frontend.text.lexicon import (
    BINARY,
    BRACKET,
    CLOSE,
    COMMA,
    COMPARISON,
    CONDITIONAL,
    DEFAULTED,
    ELSE,
    FIXED,
    IF,
    INFIX_PRECEDENCE,
    INVALID,
    KIND,
    LEAF,
    NAME,
    NOT,
    OPEN,
    OPERATOR,
    OR,
    PIECEWISE,
    POWER,
    PREFIX_PRECEDENCE,
    QUOTED,
    ROLE,
    SUPERSCRIPT,
    TAKES_SIGNED_BASE,
    TEMPLATE,
    UNARY,
    VALUE,
    VARIADIC,
)
from ptxexpr.frontend.text.parser_state import (
    BAD_BRANCH,
    BAD_FIXED,
    BASE,
    BRACKETS,
    BRANCH,
    CALL,
    CONDITION,
    CURSOR,
    DETAIL,
    EXPECTED_BRANCH,
    EXPECTED_BRANCH_END,
    EXPECTED_OPERATOR,
    EXPECTED_VALUE,
    GROUP,
    HEIGHT,
    INVALID_CHARACTER,
    MISMATCHED_CLOSER,
    MISPLACED_NOT,
    MISSING_ELSE,
    NEG,
    NO_ERROR,
    NODES,
    OPCODE,
    OPERAND_COUNT,
    OPERANDS,
    PIECEWISE_CALL,
    PRECEDENCE,
    RE,
    SENTINEL,
    STRAY_COMMA,
    STRAY_ELSE,
    TOKEN,
    TOO_MANY_NODES,
    TOP,
    TWO_SUPERSCRIPTS,
    UNCLOSED_BRACKET,
    UNEXPECTED_END,
    UNMATCHED_CLOSER,
    WANT_OPERAND,
    WANT_OPERATOR,
    WRONG_ARITY,
    Parser,
    code_for,
    emit,
    field,
    is_number,
    open_bracket,
    open_call,
    pop,
    push,
    push_number,
    push_operator,
    sign_of,
)
from ptxexpr.ir.program import (
    LITERAL,
    MAX_NODES,
    NAMED_CONSTANT,
    NUMBER,
    VARIABLE,
    Integers,
    Nodes,
)
from ptxexpr.jit.loops import Loop, helper


@Loop
def parse(p: Parser, starts: Integers, error_table: Integers) -> None:
    """Parse each formula, whose tokens begin at `starts[formula]`, into `p.out`.

    A formula with an error becomes NaN, and its row of `error_table`, of shape (formulas, 3),
    receives (error code, token, detail).
    """
    _parse_all(p, starts, error_table, ())


@Loop
def parse_extended(p: Parser, starts: Integers, error_table: Integers, templates: Nodes) -> None:
    """Do as `parse`, and also read conditionals and `notations`."""
    _parse_all(p, starts, error_table, templates)


@helper
def _parse_all(p: Parser, starts: Integers, error_table: Integers, templates: Any) -> None:
    state = p.state
    for formula in range(len(starts)):
        state[BASE] = p.out.starts[formula]
        state[NODES] = state[OPERAND_COUNT] = state[TOP] = state[BRACKETS] = 0
        p.operators[0, PRECEDENCE] = SENTINEL
        status, token = WANT_OPERAND, starts[formula]
        while status < 0:
            state[CURSOR], lexeme = token, p.tokens[token, LEXEME]
            if lexeme == END:
                status = _finish(p, templates) if status == WANT_OPERATOR else UNEXPECTED_END
            elif lexeme > FLOAT and p.entries[lexeme, KIND] == INVALID:
                status = INVALID_CHARACTER
            elif status == WANT_OPERAND:
                status = _parse_operand(p, token, lexeme, templates)
            else:
                status = _parse_operator(p, token, lexeme, templates)
            if state[NODES] > MAX_NODES:
                status = TOO_MANY_NODES
            token = state[CURSOR] + 1
        if status != NO_ERROR:
            error_table[formula, 0], error_table[formula, 1] = status, state[CURSOR]
            error_table[formula, 2] = state[DETAIL]
            state[NODES] = 0
            emit(p, LITERAL, 0, 0, 0, math.nan)
        p.out.starts[formula + 1] = state[BASE] + state[NODES]
        for node in range(state[BASE], state[BASE] + state[NODES]):
            # Threads share `named`, so they write only what changes.
            is_name = p.out.codes[node] in (VARIABLE, NAMED_CONSTANT)
            if is_name and not p.named[int(p.out.values[node])]:
                p.named[int(p.out.values[node])] = True


@helper
def _parse_operand(p: Parser, token: int, lexeme: int, templates: Any) -> int:
    """Consume a token where an operand is expected: a leaf, a bracket or a prefix operator."""
    kind, top = p.entries[lexeme, KIND], p.operators[p.state[TOP], PRECEDENCE]
    if kind == OPEN:
        return open_bracket(p, BRANCH if top == PIECEWISE_CALL else GROUP, token)
    if top == PIECEWISE_CALL:
        return EXPECTED_BRANCH
    if lexeme in (INTEGER, FLOAT):
        return push_number(p, token, 1.0)
    if _is_signed_base(p, token):
        return push_number(p, token + 1, -1.0)
    if templates:
        status = notations.parse_operand(p, token, lexeme)
        if status != NO_ERROR:
            return status
    if kind in (NAME, PIECEWISE, FIXED) and p.entries[p.tokens[token + 1, LEXEME], KIND] == OPEN:
        if kind == FIXED:
            return _parse_fixed(p, token + 1)
        if kind == NAME:
            return open_call(p, token, lexeme)
        p.state[CURSOR] = token + 1
        return open_bracket(p, PIECEWISE_CALL, token + 1)
    if kind in (NAME, PIECEWISE, FIXED, QUOTED):
        push(p, emit(p, p.entries[lexeme, LEAF], 0, 0, 0, float(lexeme)))
        return WANT_OPERATOR

    precedence = p.entries[lexeme, PREFIX_PRECEDENCE]
    if precedence < 0:
        return EXPECTED_VALUE
    if precedence == NOT and top > NOT:
        return MISPLACED_NOT
    if p.entries[lexeme, UNARY] != RE:
        push_operator(p, precedence, p.entries[lexeme, UNARY], 1)
    return WANT_OPERAND


@helper
def _is_signed_base(p: Parser, token: int) -> bool:
    """Return whether `-1.5 ^` starts here, in a dialect where that minus is part of the base."""
    return (
        sign_of(p, token) < 0
        and is_number(p, token + 1)
        and field(p, token + 2, ROLE) == TAKES_SIGNED_BASE
    )


@helper
def _parse_fixed(p: Parser, opening: int) -> int:
    """Read the bracketed, optionally signed number after `fixed` as one literal."""
    sign = sign_of(p, opening + 1)
    p.state[CURSOR] = number = opening + 1 + abs(sign)
    if not is_number(p, number):
        return BAD_FIXED
    p.state[CURSOR], closer = number + 1, p.tokens[number + 1, LEXEME]
    if p.entries[closer, KIND] != CLOSE:
        return BAD_FIXED
    if p.entries[closer, BRACKET] != p.entries[p.tokens[opening, LEXEME], BRACKET]:
        p.state[DETAIL] = opening
        return MISMATCHED_CLOSER
    value = p.numbers[number >> 1]
    push(p, emit(p, LITERAL, 0, 0, 0, -value if sign < 0 else value))
    return WANT_OPERATOR


@helper
def _parse_operator(p: Parser, token: int, lexeme: int, templates: Any) -> int:
    """Consume a token after an operand: an infix operator, a superscript, a comma or a closer."""
    kind, precedence = p.entries[lexeme, KIND], p.entries[lexeme, INFIX_PRECEDENCE]
    if kind not in (CLOSE, COMMA):
        if p.operators[p.state[TOP], PRECEDENCE] == PIECEWISE_CALL:
            return EXPECTED_BRANCH_END
        if kind == SUPERSCRIPT:
            if p.entries[p.tokens[token + 1, LEXEME], KIND] == SUPERSCRIPT:
                p.state[CURSOR] = token + 1
                return TWO_SUPERSCRIPTS
            exponent = emit(p, LITERAL, 0, 0, 0, p.constants[lexeme, VALUE])
            push(p, emit(p, p.entries[lexeme, BINARY], pop(p), exponent, 0, 0.0))
            return WANT_OPERATOR
        if templates:
            if p.entries[lexeme, ROLE] in (IF, ELSE):
                return _parse_conditional(p, token, p.entries[lexeme, ROLE])
        if kind not in (OPERATOR, NAME) or precedence < 0:
            return EXPECTED_OPERATOR

    # Powers are right-associative. A comparison stays on the stack until its chain ends.
    lowest = precedence + (precedence in (POWER, COMPARISON))
    _reduce(p, CONDITIONAL if kind in (CLOSE, COMMA) else lowest, templates)
    if templates:
        if kind in (CLOSE, COMMA) and p.operators[p.state[TOP], PRECEDENCE] == CONDITION:
            return MISSING_ELSE
    if kind == CLOSE:
        return _close_bracket(p, lexeme, templates)
    if kind == COMMA:
        return WANT_OPERAND if p.operators[p.state[TOP], PRECEDENCE] > GROUP else STRAY_COMMA
    push_operator(p, precedence, p.entries[lexeme, BINARY], 2)
    return WANT_OPERAND


@helper
def _parse_conditional(p: Parser, token: int, role: int) -> int:
    """Consume the `if` or the `else` of `a if c else b`, which is right-associative."""
    _reduce(p, OR if role == IF else CONDITIONAL, True)
    if role == IF:
        push_operator(p, CONDITION, token, 0)
    elif p.operators[p.state[TOP], PRECEDENCE] == CONDITION:
        p.state[TOP] -= 1
        push_operator(p, CONDITIONAL, p.where_code, 3)
    else:
        return STRAY_ELSE
    return WANT_OPERAND


@helper
def _finish(p: Parser, templates: Any) -> int:
    _reduce(p, CONDITIONAL, templates)
    if p.state[TOP] == 0:
        return NO_ERROR
    if p.operators[p.state[TOP], PRECEDENCE] == CONDITION:
        return MISSING_ELSE
    p.state[CURSOR] = p.operators[p.state[TOP], TOKEN]
    return UNCLOSED_BRACKET


@helper
def _close_bracket(p: Parser, lexeme: int, templates: Any) -> int:
    state, top = p.state, p.state[TOP]
    if top == 0:
        return UNMATCHED_CLOSER
    bracket, opening = p.operators[top, PRECEDENCE], p.operators[top, TOKEN]
    if p.entries[p.tokens[opening, LEXEME], BRACKET] != p.entries[lexeme, BRACKET]:
        state[DETAIL] = opening
        return MISMATCHED_CLOSER
    state[TOP] = top - 1
    first = p.operators[top, HEIGHT]
    count = state[OPERAND_COUNT] - first
    if bracket == BRANCH and count != 2:
        state[CURSOR] = opening
        return BAD_BRANCH
    if bracket == PIECEWISE_CALL:  # nested `where`s: the first branch that holds, else NaN
        result = emit(p, LITERAL, 0, 0, 0, math.nan)
        while state[OPERAND_COUNT] > first:
            condition = pop(p)
            result = emit(p, p.where_code, condition, pop(p), result, 0.0)
        push(p, result)
    elif bracket == CALL:
        function = p.tokens[opening - 1, LEXEME]
        if templates:
            if code_for(p, function, count) >= TEMPLATE:
                notations.splice(p, templates, code_for(p, function, count) - TEMPLATE, first)
                return WANT_OPERATOR
        if not _emit_call(p, function, first, count):
            state[CURSOR], state[DETAIL] = opening - 1, count
            return WRONG_ARITY
    return WANT_OPERATOR


@helper
def _emit_call(p: Parser, lexeme: int, first: int, count: int) -> bool:
    """Replace the operands from `first` on by a call; return False if their count is wrong."""
    operands, result = p.operands, int(p.operands[first])
    if code_for(p, lexeme, count) >= 0:
        b, c = operands[first + 1] if count > 1 else 0, operands[first + 2] if count > 2 else 0
        result = emit(p, code_for(p, lexeme, count), result, b, c, 0.0)
    elif count > 1 and p.entries[lexeme, VARIADIC] >= 0:
        for i in range(first + 1, first + count):
            result = emit(p, p.entries[lexeme, VARIADIC], result, operands[i], 0, 0.0)
    elif count == 1 and p.entries[lexeme, DEFAULTED] >= 0:
        default = emit(p, LITERAL, 0, 0, 0, p.constants[lexeme, VALUE])
        result = emit(p, p.entries[lexeme, DEFAULTED], result, default, 0, 0.0)
    else:
        return False
    p.state[OPERAND_COUNT] = first
    push(p, result)
    return True


@helper
def _reduce(p: Parser, min_precedence: int, is_extended: Any) -> None:
    """Pop and emit operators of at least `min_precedence`, down to the innermost open bracket."""
    state, stack = p.state, p.operators
    while stack[state[TOP], PRECEDENCE] >= min_precedence:
        top = state[TOP]
        precedence, code, arity = stack[top, PRECEDENCE], stack[top, OPCODE], stack[top, OPERANDS]
        state[TOP] -= 1
        last = pop(p)
        if is_extended:
            if precedence == CONDITIONAL:
                condition = pop(p)
                push(p, emit(p, code, condition, pop(p), last, 0.0))
                continue
        if code == NEG and LITERAL <= p.out.codes[state[BASE] + last] <= NUMBER:
            p.out.values[state[BASE] + last] *= -1  # fold the minus into the number
            result = last
        elif arity == 1:
            result = emit(p, code, last, 0, 0, 0.0)
        else:
            first = pop(p)
            result = emit(p, code, first, last, 0, 0.0)
            # Expand the chain a < b < c to (a < b) and (b < c).
            while precedence == COMPARISON == stack[state[TOP], PRECEDENCE]:
                first, last = pop(p), first
                link = emit(p, stack[state[TOP], OPCODE], first, last, 0, 0.0)
                result = emit(p, p.and_code, link, result, 0, 0.0)
                state[TOP] -= 1
        push(p, result)
