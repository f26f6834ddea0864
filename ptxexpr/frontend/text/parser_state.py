"""Define the parser's state and error codes, and the steps that work on its stacks."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.frontend.text.lexer import FLOAT, INTEGER, LEXEME
from ptxexpr.frontend.text.lexicon import (
    KIND,
    OPERATOR,
    UNARY,
)
from ptxexpr.ir.program import (
    CODE,
    LITERAL,
    MAX_ARITY,
    MAX_NODES,
    NUMBER,
    Integers,
    Nodes,
    put,
)
from ptxexpr.jit.loops import helper

# Each step returns a status: negative for what it expects next, or else one of the error codes.
WANT_OPERAND, WANT_OPERATOR = -2, -1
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
    MISSING_ELSE,
    STRAY_ELSE,
    NOT_CALLED,
    BAD_BOUND,
) = range(23)

# An open bracket sits on the operator stack with one of these in place of a precedence.
(
    SENTINEL,  # the bottom of the stack
    CONDITION,  # from an `if` to its `else`
    GROUP,  # a bracketed subexpression
    CALL,  # a function's arguments
    PIECEWISE_CALL,  # the branches of Piecewise
    BRANCH,  # one (value, condition) of Piecewise
) = range(-6, 0)
# The fields of an entry on the operator stack.
PRECEDENCE, OPCODE, OPERANDS = range(3)
TOKEN = OPCODE  # for a bracket, the index of its token
HEIGHT = OPERANDS  # for a bracket, the height of the operand stack when it was opened
# The fields of `Parser.state`.
(
    BASE,  # the index in `out` of the formula's first node
    NODES,  # the number of nodes emitted for the formula
    OPERAND_COUNT,  # the height of the operand stack
    TOP,  # the index of the operator stack's top entry
    BRACKETS,  # the number of brackets opened so far
    CURSOR,  # the last token consumed; after an error, the token to blame
    DETAIL,  # after an error, the opening bracket's token or the number of arguments
) = range(7)
NEG, RE = CODE["neg"], CODE["re"]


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


@helper
def field(p: Parser, token: int, field: int) -> int:
    return int(p.entries[p.tokens[token, LEXEME], field])


@helper
def is_number(p: Parser, token: int) -> bool:
    return p.tokens[token, LEXEME] in (INTEGER, FLOAT)


@helper
def sign_of(p: Parser, token: int) -> int:
    """Return -1 for a minus sign, 1 for a plus sign, and 0 for any other token."""
    code = field(p, token, UNARY) if field(p, token, KIND) == OPERATOR else -1
    return int(code == RE) - int(code == NEG)


@helper
def push_number(p: Parser, token: int, sign: float) -> int:
    code = LITERAL if p.tokens[token, LEXEME] == INTEGER else NUMBER
    push(p, emit(p, code, 0, 0, 0, sign * p.numbers[token >> 1]))
    p.state[CURSOR] = token
    return WANT_OPERATOR


@helper
def open_bracket(p: Parser, bracket: int, token: int) -> int:
    push_operator(p, bracket, token, p.state[OPERAND_COUNT])
    p.state[BRACKETS] += 1
    return TOO_MANY_BRACKETS if p.state[BRACKETS] > MAX_NODES else WANT_OPERAND


@helper
def open_call(p: Parser, token: int, lexeme: int) -> int:
    """Consume a function's name, and the bracket after it."""
    if max(code_for(p, lexeme, 1), code_for(p, lexeme, 2), code_for(p, lexeme, 3)) < 0:
        return UNKNOWN_FUNCTION
    p.state[CURSOR] = token + 1
    return open_bracket(p, CALL, token + 1)


@helper
def code_for(p: Parser, lexeme: int, count: int) -> int:
    """Return the opcode of a function for exactly `count` operands, or -1."""
    return int(p.entries[lexeme, UNARY + count - 1]) if count <= MAX_ARITY else -1


@helper
def emit(p: Parser, code: int, a: int, b: int, c: int, value: float) -> int:
    """Append a node to the current formula; return its index within the formula."""
    node = int(p.state[NODES])
    put(p.out, p.state[BASE] + node, code, a, b, c, value)
    p.state[NODES] = node + 1
    return node


@helper
def push(p: Parser, node: int) -> None:
    p.operands[p.state[OPERAND_COUNT]] = node
    p.state[OPERAND_COUNT] += 1


@helper
def pop(p: Parser) -> int:
    p.state[OPERAND_COUNT] -= 1
    return int(p.operands[p.state[OPERAND_COUNT]])


@helper
def push_operator(p: Parser, precedence: int, code: int, arity: int) -> None:
    p.state[TOP] = top = p.state[TOP] + 1
    p.operators[top, PRECEDENCE], p.operators[top, OPCODE], p.operators[top, OPERANDS] = (
        precedence,
        code,
        arity,
    )
