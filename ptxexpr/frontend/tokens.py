"""Splits a formula's text into tokens, and points at a place in it."""

import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from ptxexpr.errors import FormulaError, LimitError
from ptxexpr.ir import MAX_NODES, check_size

MAX_CHARACTERS = 50 * MAX_NODES

_SUPERSCRIPT_DIGITS = "⁰¹²³⁴⁵⁶⁷⁸⁹"
_PLAIN = str.maketrans(_SUPERSCRIPT_DIGITS + "⁺⁻−" + "₀₁₂₃₄₅₆₇₈₉", "0123456789+--0123456789")
# Other ways to write the signs that the parser knows.
_SYNONYMS = {
    spelling: sign
    for sign, spellings in {
        "-": "− – ‐ ‑",
        "*": "× · ⋅ ∙ ∗",
        "/": "÷ ∕ ⁄",
        "**": "^",
        "<=": "≤ ⩽",
        ">=": "≥ ⩾",
        "!=": "≠",
        "and": "& && ∧",
        "or": "| || ∨",
        "~": "! ¬",
    }.items()
    for spelling in spellings.split()
}
_WORDS = ("and", "or", "not")
_SIGNS = sorted([*_SYNONYMS, *"+-*/%<>~√", "**", "//", "<=", ">=", "==", "!="], key=len)[::-1]
_INVISIBLE = "\u200b\u2060\ufeff"
_RESERVED = re.escape("".join(_SIGNS) + _SUPERSCRIPT_DIGITS + "⁺⁻∞" + _INVISIBLE)
_NODE_PATTERNS = {
    "number": r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+−]?[0-9]+)?",
    "sign": "|".join(map(re.escape, _SIGNS)),
    "superscript": f"[⁺⁻]?[{_SUPERSCRIPT_DIGITS}]+",
    "name": rf"(?:[A-Za-z0-9_]+|[^\x00-\x7f\s{_RESERVED}]+)++|∞",
    "quoted": "`[^`]*`",
}
_PATTERNS = _NODE_PATTERNS | {
    "open": r"[(\[]",
    "close": r"[)\]]",
    "comma": ",",
    "space": rf"[\s{_INVISIBLE}]+|\\\r?\n",
    "stray": ".",
}
_NODE = re.compile("|".join(_NODE_PATTERNS.values()))
_TOKEN = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _PATTERNS.items()))
_ADVICE = {
    "=": "; write == to compare, and leave out a left side such as 'y ='",
    ".": "; write sin(x) and not np.sin(x), and put a name that holds a dot in `backticks`",
    "`": "; the name that it opens is never closed",
}


class Token(NamedTuple):
    kind: str  # a key of _PATTERNS, or "end"
    text: str  # in its plain spelling
    start: int


def tokenize(text: str) -> Iterator[Token]:
    if len(text) > MAX_CHARACTERS:
        raise LimitError(f"the formula is longer than the limit of {MAX_CHARACTERS:,} characters")
    if len(text) > MAX_NODES:  # counting is far quicker than parsing up to the limit
        if text.count("(") + text.count("[") > MAX_NODES:
            raise LimitError(f"the formula has more than the limit of {MAX_NODES:,} brackets")
        check_size(_NODE.subn("", text, count=MAX_NODES + 1)[1])

    for match in _TOKEN.finditer(text):
        kind, word, start = match.lastgroup or "", match[0], match.start()
        if kind == "space":
            continue
        if kind == "sign":
            word = _SYNONYMS.get(word, word)
        elif kind in ("number", "superscript"):
            word = word.translate(_PLAIN)
        elif kind == "quoted":
            word = word[1:-1]
        elif kind == "stray":
            raise _stray(text, start)
        elif word in _WORDS:
            kind = "sign"
        elif kind == "name" and not word.isascii() and word != "∞":
            _check_name(text, word, start)
        yield Token(kind, word, start)
    yield Token("end", "", len(text.rstrip()))


def _check_name(text: str, name: str, start: int) -> None:
    """A name is what Python allows in one, with subscript digits and no raised letters."""
    for offset, character in enumerate(name.translate(_PLAIN)):
        raised = unicodedata.decomposition(character).startswith("<super>")
        if raised or not ("_" * (offset > 0) + character).isidentifier():
            raise _stray(text, start + offset)


def _stray(text: str, at: int) -> FormulaError:
    character = text[at]
    called = "" if character.isascii() else f" ({unicodedata.name(character, 'unnamed').lower()})"
    return mistake(text, at, f"unexpected {character!r}{called}{_ADVICE.get(character, '')}")


def mistake(text: str, at: int, message: str) -> FormulaError:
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
