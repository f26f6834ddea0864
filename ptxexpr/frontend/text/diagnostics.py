"""Turn the parser's error codes into exceptions that point at the offending character."""

import functools
import unicodedata
from collections.abc import Iterable

from ptxexpr.errors import FormulaError, PtxExprError
from ptxexpr.frontend.dialects import DIALECTS, Function, Vocabulary
from ptxexpr.frontend.text import lexicon, parser
from ptxexpr.frontend.text.lexer import END, LEXEME, START, Tokens
from ptxexpr.frontend.text.spelling import intended_function
from ptxexpr.ir.program import CODE, too_large

_MESSAGES = {
    parser.UNCLOSED_BRACKET: "this {word!r} is never closed",
    parser.EXPECTED_VALUE: "expected a number, a name or '(' here",
    parser.EXPECTED_BRANCH: "Piecewise takes pairs: Piecewise((value, condition), ...)",
    parser.EXPECTED_BRANCH_END: "expected ',' or ')' after a branch of Piecewise",
    parser.BAD_BRANCH: "a branch of Piecewise is (value, condition)",
    parser.BAD_FIXED: "fixed takes a single number, as in fixed(-2.5)",
    parser.MISPLACED_NOT: "'not' would take in all that follows; write Not(...)",
    parser.STRAY_COMMA: "a comma outside a call; the decimal mark is a point",
    parser.TWO_SUPERSCRIPTS: "a superscript is one whole number; write ^(...)",
    parser.UNMATCHED_CLOSER: "this {word!r} closes nothing",
}
_ADVICE = {
    "=": "; write == to compare, and leave out a left side such as 'y ='",
    ".": "; write sin(x) and not np.sin(x), and put a name that holds a dot in `backticks`",
    "`": "; the name that it opens is never closed",
}


def explain(
    text: str, tokens: Tokens, dialect: Vocabulary, error_code: int, token: int, detail: int
) -> PtxExprError:
    """Build the exception for one row of the parser's error table."""
    lexeme_id = tokens.fields[token, LEXEME]
    lexeme = tokens.lexemes[lexeme_id]
    at = len(text.rstrip()) if lexeme_id == END else int(tokens.fields[token, START])
    match error_code:
        case parser.TOO_MANY_NODES:
            return too_large()
        case parser.TOO_MANY_BRACKETS:
            return too_large("brackets")
        case parser.UNEXPECTED_END:
            message = "the formula " + ("ends too early" if at else "is empty")
        case parser.INVALID_CHARACTER:
            at += lexicon.find_invalid_character(lexeme) or 0
            message = _unexpected_message(text[at])
        case parser.EXPECTED_OPERATOR:
            is_operator = lexicon.lookup(lexeme, dialect).kind == lexicon.OPERATOR
            advice = "" if is_operator else "; write * for a product"
            if tools := _names_of(d for d in DIALECTS.values() if lexeme in d.infix_names):
                advice += f", and for (a {lexeme} b) give dialect={tools}"
            message = f"expected an operator here{advice}"
        case parser.UNKNOWN_FUNCTION:
            advice = unknown_function_hint(lexeme, dialect) or "; write * if this is a product"
            message = f"unsupported function {lexeme!r}{advice}"
        case parser.WRONG_ARITY:
            message = arity_message(dialect.functions[lexeme], detail)
        case parser.MISMATCHED_CLOSER:
            opening = tokens.lexemes[tokens.fields[detail, LEXEME]]
            message = f"expected {lexicon.CLOSERS[opening]!r} to close {opening!r}"
        case _:
            message = _MESSAGES[error_code].format(word=lexeme)
    return _error_at(text, at, message)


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
    elif function.code == CODE["log"] or function.default is not None:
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
