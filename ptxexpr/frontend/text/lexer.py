"""Split formulas into tokens, and intern each distinct lexeme as an integer id.

The lexer is the same in every dialect; `lexicon` says what each lexeme means.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.ir.program import MAX_NAMES, Integers, too_many_names
from ptxexpr.jit.loops import Loop, helper

SUPERSCRIPT_DIGITS = "⁰¹²³⁴⁵⁶⁷⁸⁹"
# Non-ASCII characters that are tokens by themselves. Other non-ASCII characters may be in names.
SYMBOLS = "−–‐‑×·⋅∙∗÷∕⁄≤⩽≥⩾≠∧∨¬√∞"
_INVISIBLE = "\u200b\u2060\ufeff"  # zero-width characters, which are skipped as whitespace

# Reserved lexeme ids, which have no text: the end of a formula, and the two kinds of number.
END, INTEGER, FLOAT = range(3)
# The fields of a token, which is a row of `Tokens.fields`.
(
    LEXEME,  # its lexeme's id
    START,  # the offset of its first character in its formula
    VALUE,  # for a number, its index in `Tokens.numbers`
) = range(3)

# Character classes.
(
    _SINGLE,  # a token of one character
    _SPACE,
    _DIGIT,
    _LETTER,
    _SUPERSCRIPT_DIGIT,
    _SUPERSCRIPT_SIGN,
    _MAY_DOUBLE,  # as in ** and //
    _MAY_TAKE_EQUALS,  # as in <= and !=
) = range(8)
_POINT, _PLUS, _HYPHEN, _MINUS, _EQUALS, _BACKTICK, _BACKSLASH, _RETURN, _NEWLINE, _BLANK = map(
    ord, ".+-−=`\\\r\n "
)
_EXPONENT_LETTERS = ord("e"), ord("E")
_MAX_LEXEMES = 2 * MAX_NAMES + 1000  # each name may occur both bare and in backticks


class Tokens(NamedTuple):
    """Holds the tokens of many formulas, concatenated. Each formula ends with an END token."""

    fields: NDArray[np.int32]  # (capacity, 3): LEXEME, START and VALUE of each token
    starts: Integers  # (formulas + 1,): the index of each formula's first token
    numbers: NDArray[np.float64]  # the values of the number tokens, in order
    lexemes: list[str]  # the text of each lexeme id


class _Text(NamedTuple):
    characters: NDArray[np.uint32]  # the code points of all the formulas, concatenated
    classes: NDArray[np.uint8]  # the character class of each code point below 0x10000


class _LexemeTable(NamedTuple):
    table: NDArray[np.int32]  # a hash table of lexeme ids, with linear probing; 0 is an empty slot
    spans: Integers  # (capacity, 2): the start and stop of each lexeme's first occurrence


def scan(texts: Sequence[str]) -> Tokens:
    """Tokenise all the texts in one pass, with one table of lexemes for all of them."""
    joined = "".join(texts)
    characters = np.frombuffer(joined.encode("utf-32-le", "surrogatepass"), np.uint32)
    bounds = np.cumsum([0, *map(len, texts)])
    size = min(len(joined), _MAX_LEXEMES) + FLOAT + 2
    words = _LexemeTable(np.zeros(2 << size.bit_length(), np.int32), np.zeros((size, 2), np.int64))
    fields = np.empty((len(joined) + len(texts), VALUE + 1), np.int32)
    starts, digits = np.zeros(len(bounds), np.int64), np.empty(2 * len(joined), np.uint8)
    count, written = _scan(_Text(characters, _classes()), bounds, words, fields, starts, digits)
    if count == size:
        raise too_many_names()
    numbers = np.array(list(map(float, digits[:written].tobytes().split())), np.float64)
    spellings = [joined[start:stop] for start, stop in words.spans[:count].tolist()]
    return Tokens(fields, starts, numbers, spellings)


@functools.cache
def _classes() -> NDArray[np.uint8]:
    classes = np.full(0x10000, _LETTER, np.uint8)
    for kind, characters in {
        _SINGLE: [c for c in map(chr, range(128)) if not c.isidentifier()] + list(SYMBOLS),
        _SPACE: [*filter(str.isspace, map(chr, range(0x3001))), *_INVISIBLE],
        _DIGIT: "0123456789",
        _SUPERSCRIPT_DIGIT: SUPERSCRIPT_DIGITS,
        _SUPERSCRIPT_SIGN: "⁺⁻",
        _MAY_DOUBLE: "*/&|",
        _MAY_TAKE_EQUALS: "<>=!",
    }.items():
        classes[list(map(ord, characters))] = kind
    return classes


@Loop
def _scan(
    text: _Text,
    bounds: Integers,
    lexemes: _LexemeTable,
    fields: NDArray[np.int32],
    starts: Integers,
    # Receives the numbers as blank-separated ASCII, for `float` to parse.
    digits: NDArray[np.uint8],
) -> tuple[int, int]:
    """Write the tokens; return the number of lexemes and of bytes written to `digits`."""
    tokens = numbers = written = 0
    count = FLOAT + 1
    for formula in range(len(bounds) - 1):
        at, stop = bounds[formula], bounds[formula + 1]
        while at < stop:
            first, kind = text.characters[at], _class_at(text, at, stop)
            if kind == _SPACE or (first == _BACKSLASH and _ends_line(text, at + 1, stop)):
                at += 1
                continue
            if kind == _DIGIT or (first == _POINT and _class_at(text, at + 1, stop) == _DIGIT):
                end = _number_end(text, at, stop)
                lexeme = INTEGER if end == _skip_class(text, at, stop, _DIGIT) else FLOAT
                for i in range(at, end):
                    digits[written] = text.characters[i] if text.characters[i] < 128 else _HYPHEN
                    written += 1
                digits[written] = _BLANK
                written += 1
                numbers += 1
            else:
                end = _lexeme_end(text, at, stop, kind)
                lexeme = _intern(text, at, end, lexemes, count)
                count += lexeme == count
                if count == len(lexemes.spans):
                    return count, 0
            fields[tokens, LEXEME], fields[tokens, START] = lexeme, at - bounds[formula]
            fields[tokens, VALUE] = numbers - 1
            tokens, at = tokens + 1, end
        fields[tokens, LEXEME] = END
        tokens += 1
        starts[formula + 1] = tokens
    return count, written


@helper
def _peek(text: _Text, at: int, stop: int) -> int:
    """Return the code point at `at`, or 0 past the end of the formula."""
    return int(text.characters[at]) if at < stop else 0


@helper
def _class_at(text: _Text, at: int, stop: int) -> int:
    character = _peek(text, at, stop)
    return int(text.classes[character]) if character < len(text.classes) else _LETTER


@helper
def _skip_class(text: _Text, at: int, stop: int, kind: int) -> int:
    while _class_at(text, at, stop) == kind:
        at += 1
    return at


@helper
def _ends_line(text: _Text, at: int, stop: int) -> bool:
    return _peek(text, at + (_peek(text, at, stop) == _RETURN), stop) == _NEWLINE


@helper
def _number_end(text: _Text, at: int, stop: int) -> int:
    at = _skip_class(text, at, stop, _DIGIT)
    if _peek(text, at, stop) == _POINT:
        at = _skip_class(text, at + 1, stop, _DIGIT)
    if _peek(text, at, stop) in _EXPONENT_LETTERS:
        exponent = at + 1 + (_peek(text, at + 1, stop) in (_PLUS, _HYPHEN, _MINUS))
        if _class_at(text, exponent, stop) == _DIGIT:
            return _skip_class(text, exponent, stop, _DIGIT)
    return at


@helper
def _lexeme_end(text: _Text, at: int, stop: int, kind: int) -> int:
    first, end = _peek(text, at, stop), at + 1
    if kind == _LETTER:
        while _DIGIT <= _class_at(text, end, stop) <= _LETTER:
            end += 1
    elif kind in (_SUPERSCRIPT_DIGIT, _SUPERSCRIPT_SIGN):
        end = _skip_class(text, end, stop, _SUPERSCRIPT_DIGIT)
    elif kind in (_MAY_DOUBLE, _MAY_TAKE_EQUALS):
        end += _peek(text, end, stop) == (first if kind == _MAY_DOUBLE else _EQUALS)
    elif first == _BACKTICK:
        while end < stop and text.characters[end] != _BACKTICK:
            end += 1
        return end + 1 if end < stop else at + 1
    return end


@helper
def _intern(text: _Text, start: int, stop: int, lexemes: _LexemeTable, new: int) -> int:
    """Return the id of the lexeme at `start:stop`, inserting it with the id `new` if absent."""
    characters, probe, mask = text.characters, 0, len(lexemes.table) - 1
    for i in range(start, stop):
        probe = (probe + int(characters[i])) * 0x9E3779B1 >> 7 & 0xFFFFFFF
    while lexemes.table[probe & mask]:
        lexeme = lexemes.table[probe & mask]
        seen, same = lexemes.spans[lexeme, 0], 0
        if lexemes.spans[lexeme, 1] - seen == stop - start:
            while start + same < stop and characters[seen + same] == characters[start + same]:
                same += 1
            if start + same == stop:
                return int(lexeme)
        probe += 1
    lexemes.table[probe & mask] = new
    lexemes.spans[new, 0], lexemes.spans[new, 1] = start, stop
    return new
