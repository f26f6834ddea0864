"""Turn the parser's error codes into exceptions that point at the offending character."""

import functools
import unicodedata
from collections.abc import Iterable

from ptxexpr.errors import FormulaError, PtxExprError
from ptxexpr.frontend.dialects import DIALECTS, Function, Vocabulary
from ptxexpr.frontend.text import lexicon, libraries
from ptxexpr.frontend.text import parser_state as state
from ptxexpr.frontend.text.lexer import END, LEXEME, START, Tokens
from ptxexpr.frontend.text.spelling import intended_function
from ptxexpr.ir.program import too_large

_MESSAGES = {
    state.UNCLOSED_BRACKET: "this {word!r} is never closed",
    state.EXPECTED_VALUE: "expected a number, a name or '(' here",
    state.EXPECTED_BRANCH: "Piecewise takes pairs: Piecewise((value, condition), ...)",
    state.EXPECTED_BRANCH_END: "expected ',' or ')' after a branch of Piecewise",
    state.BAD_BRANCH: "a branch of Piecewise is (value, condition)",
    state.BAD_FIXED: "fixed takes a single number, as in fixed(-2.5)",
    state.MISPLACED_NOT: "'not' would take in all that follows; write Not(...)",
    state.STRAY_COMMA: "a comma outside a call; the decimal mark is a point",
    state.TWO_SUPERSCRIPTS: "a superscript is one whole number; write ^(...)",
    state.UNMATCHED_CLOSER: "this {word!r} closes nothing",
    state.MISSING_ELSE: "expected 'else' here, as in a if x > 0 else b",
    state.STRAY_ELSE: "this 'else' has no 'if'",
    state.BAD_BOUND: "the bounds come after the value, and the lower one first",
}
_ADVICE = {
    "=": "; write == to compare, and leave out a left side such as 'y ='",
    ".": f"; the libraries are {', '.join(libraries.LIBRARIES)}, and any other name that holds a "
    "dot goes in `backticks`",
    "`": "; the name that it opens is never closed",
}
_REDUCTIONS = "min max amin amax sum prod mean median std var cumsum diff gradient dot"


def explain(
    text: str, tokens: Tokens, dialect: Vocabulary, error_code: int, token: int, detail: int
) -> PtxExprError:
    """Build the exception for one row of the parser's error table."""
    lexeme_id = tokens.fields[token, LEXEME]
    lexeme = _written(tokens, token)
    at = len(text.rstrip()) if lexeme_id == END else int(tokens.fields[token, START])
    match error_code:
        case state.TOO_MANY_NODES:
            return too_large()
        case state.TOO_MANY_BRACKETS:
            return too_large("brackets")
        case state.UNEXPECTED_END:
            message = "the formula " + ("ends too early" if at else "is empty")
        case state.INVALID_CHARACTER:
            at += lexicon.find_invalid_character(lexeme) or 0
            message = _unexpected_message(text[at])
        case state.EXPECTED_OPERATOR:
            is_operator = lexicon.lookup(lexeme, dialect).kind == lexicon.OPERATOR
            advice = "" if is_operator else "; write * for a product"
            kinds = {lexicon.lookup(_written(tokens, token - i), dialect).kind for i in (0, 1)}
            if kinds == {lexicon.NAME}:
                advice += ", or put a column's name that holds a space in `backticks`"
            if tools := _names_of(d for d in DIALECTS.values() if lexeme in d.infix_names):
                advice += f", and for (a {lexeme} b) give dialect={tools}"
            message = f"expected an operator here{advice}"
        case state.UNKNOWN_FUNCTION | state.NOT_CALLED | state.WRONG_ARITY if "." in lexeme:
            message = _library_message(lexeme, dialect, error_code, detail)
        case state.UNKNOWN_FUNCTION if text[at + len(lexeme) :].startswith("["):
            message = f"unsupported function {lexeme!r}" + (
                unknown_function_hint(lexeme, dialect)
                or "; an index is a whole number from 0, as in params[0] and x[:, 1]"
            )
        case state.UNKNOWN_FUNCTION:
            advice = unknown_function_hint(lexeme, dialect) or "; write * if this is a product"
            message = f"unsupported function {lexeme!r}{advice}"
        case state.WRONG_ARITY:
            function = dialect.function(lexeme)
            assert function
            message = arity_message(function, detail)
        case state.MISMATCHED_CLOSER:
            opening = _written(tokens, detail)
            message = f"expected {lexicon.CLOSERS[opening]!r} to close {opening!r}"
        case _:
            message = _MESSAGES[error_code].format(word=lexeme)
    return _error_at(text, at, message)


def _written(tokens: Tokens, token: int) -> str:
    """Return a token's own text. The lexeme of the bracket in a[2] is all of that."""
    lexeme: str = tokens.lexemes[tokens.fields[token, LEXEME]]
    return "[" if len(lexeme) > 1 and lexeme.endswith("]") else lexeme


def _library_message(lexeme: str, dialect: Vocabulary, error_code: int, count: int) -> str:
    library, _, name = lexeme.rpartition(".")
    if arities := lexicon.arities_of(lexicon.lookup(lexeme, dialect)):
        if error_code == state.NOT_CALLED:
            return f"{lexeme} is a function, and needs its arguments"
        wanted = f"{' or '.join(map(str, arities))} argument{'s' * (arities != [1])}"
        return f"{lexeme} takes {wanted} in a formula, not {count}"
    if name in libraries.CONSTANTS:
        return f"{lexeme} is no function; write * for a product"
    if name in _REDUCTIONS.split():
        other = f"{library}.{name[-3:]}imum(a, b)" if name[-3:] in ("min", "max") else ""
        advice = other and f"; for one of two values write {other}"
        return f"{lexeme} can combine rows, and a formula sees one row at a time{advice}"
    return f"unsupported {'name' if error_code == state.NOT_CALLED else 'function'} {lexeme!r}"


@functools.lru_cache(maxsize=256)
def unknown_function_hint(name: str, dialect: Vocabulary) -> str:
    """Return a hint to append to the error for an unknown function, or "" if there is none."""
    intended = intended_function(name, dialect)
    tools = _names_of(each for each in DIALECTS.values() if name in each.functions)
    advice = f"; it needs dialect={tools}" if tools else ""
    return advice + (f"; did you mean {intended!r}?" if intended else "")


def _names_of(dialects: Iterable[Vocabulary]) -> str:
    return " or ".join(repr(dialect.name) for dialect in dialects)


def arity_message(function: Function, count: int) -> str:
    if function.variadic:
        wanted = "2 or more arguments"
    elif lexicon.takes_base(function) or function.default is not None:
        wanted = "1 or 2 arguments"
    else:
        wanted = f"{function.arity} argument{'s' * (function.arity > 1)}"
    return f"{function.name} takes {wanted}, not {count}"


def _unexpected_message(character: str) -> str:
    named = "" if character.isascii() else f" ({unicodedata.name(character, 'unnamed').lower()})"
    return f"unexpected {character!r}{named}{_ADVICE.get(character, '')}"


def _error_at(text: str, at: int, message: str) -> FormulaError:
    """Build an error that quotes the line around offset `at`, with a caret under it."""
    line_start = text.rfind("\n", 0, at) + 1
    before, after = text[line_start:at], text[at : at + 41].partition("\n")[0].rstrip("\r")
    location = f"column {len(before) + 1}"
    if "\n" in text.strip():
        line = text.count("\n", 0, at) + 1
        location = f"line {line}, {location}"
    before = "..." + before[-40:] if len(before) > 40 else before
    after = after[:40] + "..." if len(after) > 40 else after
    shown = "".join(c if c.isprintable() else " " for c in before + after)
    return FormulaError(
        f"{location}: {message}\n    {shown}\n    {' ' * sum(map(_width, before))}^"
    )


def _width(character: str) -> int:
    if unicodedata.combining(character):
        return 0
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1
