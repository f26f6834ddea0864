"""Puts the parser's mistakes into words, and points at their place in the text."""

import functools
import unicodedata
from collections.abc import Iterable

from ptxexpr.errors import FormulaError, PtxExprError
from ptxexpr.frontend.dialects import DIALECTS, Function, Vocabulary
from ptxexpr.frontend.text import lexicon, parser
from ptxexpr.frontend.text.lexer import END, START, WORD, Tokens
from ptxexpr.frontend.text.spelling import intended_function
from ptxexpr.ir.program import CODE, too_large

_MESSAGES = {
    parser.NEVER_CLOSED: "this {word!r} is never closed",
    parser.EXPECTED_VALUE: "expected a number, a name or '(' here",
    parser.EXPECTED_BRANCH: "Piecewise takes pairs: Piecewise((value, condition), ...)",
    parser.AFTER_BRANCH: "expected ',' or ')' after a branch of Piecewise",
    parser.BAD_BRANCH: "a branch of Piecewise is (value, condition)",
    parser.BAD_FIXED: "fixed takes a single number, as in fixed(-2.5)",
    parser.LOOSE_NOT: "'not' would take in all that follows; write Not(...)",
    parser.STRAY_COMMA: "a comma outside a call; the decimal mark is a point",
    parser.TWO_SUPERSCRIPTS: "a superscript is one whole number; write ^(...)",
    parser.CLOSES_NOTHING: "this {word!r} closes nothing",
}
_ADVICE = {
    "=": "; write == to compare, and leave out a left side such as 'y ='",
    ".": "; write sin(x) and not np.sin(x), and put a name that holds a dot in `backticks`",
    "`": "; the name that it opens is never closed",
}


def explain(
    text: str, tokens: Tokens, dialect: Vocabulary, mistake: int, token: int, fact: int
) -> PtxExprError:
    number = tokens.fields[token, WORD]
    word = tokens.words[number]
    at = len(text.rstrip()) if number == END else int(tokens.fields[token, START])
    match mistake:
        case parser.TOO_MANY_NODES:
            return too_large()
        case parser.TOO_MANY_BRACKETS:
            return too_large("brackets")
        case parser.ENDS_EARLY:
            message = "the formula " + ("ends too early" if at else "is empty")
        case parser.STRAY_CHARACTER:
            at += lexicon.stray_character(word) or 0
            message = _unexpected(text[at])
        case parser.EXPECTED_OPERATOR:
            is_sign = lexicon.meaning(word, dialect).kind == lexicon.OPERATOR
            advice = "" if is_sign else "; write * for a product"
            if tools := _choices(each for each in DIALECTS.values() if word in each.infix_names):
                advice += f", and for (a {word} b) give dialect={tools}"
            message = f"expected an operator here{advice}"
        case parser.UNKNOWN_FUNCTION:
            advice = advice_on(word, dialect) or "; write * if this is a product"
            message = f"unsupported function {word!r}{advice}"
        case parser.WRONG_COUNT:
            message = wrong_count(dialect.functions[word], fact)
        case parser.WRONG_CLOSER:
            opening = tokens.words[tokens.fields[fact, WORD]]
            message = f"expected {lexicon.CLOSERS[opening]!r} to close {opening!r}"
        case _:
            message = _MESSAGES[mistake].format(word=word)
    return _pointing(text, at, message)


@functools.lru_cache(maxsize=256)
def advice_on(name: str, dialect: Vocabulary) -> str:
    """A clause about a function that the dialect lacks, or ""."""
    intended = intended_function(name, dialect)
    tools = _choices(each for each in DIALECTS.values() if name in each.functions)
    advice = f"; it needs dialect={tools}" if tools else ""
    return advice + (f"; did you mean {intended!r}?" if intended else "")


def _choices(dialects: Iterable[Vocabulary]) -> str:
    return " or ".join(repr(dialect.name) for dialect in dialects)


def wrong_count(function: Function, count: int) -> str:
    if function.variadic:
        wanted = "2 or more arguments"
    elif function.code == CODE["log"] or function.default is not None:
        wanted = "1 or 2 arguments"
    else:
        wanted = f"{function.arity} argument{'s' * (function.arity > 1)}"
    return f"{function.name} takes {wanted}, not {count}"


def _unexpected(character: str) -> str:
    called = "" if character.isascii() else f" ({unicodedata.name(character, 'unnamed').lower()})"
    return f"unexpected {character!r}{called}{_ADVICE.get(character, '')}"


def _pointing(text: str, at: int, message: str) -> FormulaError:
    """An error that shows the line around `at`, with a caret under that character."""
    line_start = text.rfind("\n", 0, at) + 1
    before, after = text[line_start:at], text[at : at + 41].partition("\n")[0].rstrip("\r")
    place = f"column {len(before) + 1}"
    if "\n" in text.strip():
        line = text.count("\n", 0, at) + 1
        place = f"line {line}, {place}"
    before = "..." + before[-40:] if len(before) > 40 else before
    after = after[:40] + "..." if len(after) > 40 else after
    shown = "".join(c if c.isprintable() else " " for c in before + after)
    return FormulaError(f"{place}: {message}\n    {shown}\n    {' ' * sum(map(_width, before))}^")


def _width(character: str) -> int:
    if unicodedata.combining(character):
        return 0
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1
