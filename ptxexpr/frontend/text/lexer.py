"""Splits texts into tokens, and gives each distinct word a number. It knows no word's meaning."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.ir.program import MAX_NAMES, Integers, too_many_names
from ptxexpr.jit.loops import Loop, helper

SUPERSCRIPT_DIGITS = "⁰¹²³⁴⁵⁶⁷⁸⁹"
# Beyond ASCII, these stand alone. Any other character may be part of a name.
SYMBOLS = "−–‐‑×·⋅∙∗÷∕⁄≤⩽≥⩾≠∧∨¬√∞"
_INVISIBLE = "\u200b\u2060\ufeff"

# The first words, which have no text: the end of a formula, and the two kinds of number.
END, INTEGER, FLOAT = range(3)
# The fields of a token.
WORD, START, VALUE = range(3)

_ALONE, _SPACE, _DIGIT, _LETTER, _RAISED_DIGIT, _RAISED_SIGN, _DOUBLES, _TAKES_EQUALS = range(8)
_POINT, _PLUS, _HYPHEN, _MINUS, _EQUALS, _TICK, _BACKSLASH, _RETURN, _NEWLINE, _BLANK = map(
    ord, ".+-−=`\\\r\n "
)
_EXPONENTS = ord("e"), ord("E")
_MOST_WORDS = 2 * MAX_NAMES + 1000  # each name may also be quoted


class Tokens(NamedTuple):
    fields: NDArray[np.int32]  # a word, where it starts in its text, and a number's place
    starts: Integers  # of each text's tokens
    numbers: NDArray[np.float64]
    words: list[str]


class _Text(NamedTuple):
    characters: NDArray[np.uint32]
    classes: NDArray[np.uint8]


class _Words(NamedTuple):
    table: NDArray[np.int32]  # a hash table of word numbers
    spans: Integers  # where each was first seen


def scan(texts: Sequence[str]) -> Tokens:
    joined = "".join(texts)
    characters = np.frombuffer(joined.encode("utf-32-le", "surrogatepass"), np.uint32)
    bounds = np.cumsum([0, *map(len, texts)])
    most = min(len(joined), _MOST_WORDS) + FLOAT + 2
    words = _Words(np.zeros(2 << most.bit_length(), np.int32), np.zeros((most, 2), np.int64))
    fields = np.empty((len(joined) + len(texts), VALUE + 1), np.int32)
    starts, digits = np.zeros(len(bounds), np.int64), np.empty(2 * len(joined), np.uint8)
    count, written = _scan.over(len(joined))(
        _Text(characters, _classes()), bounds, words, fields, starts, digits
    )
    if count == most:
        raise too_many_names()
    numbers = np.array(list(map(float, digits[:written].tobytes().split())), np.float64)
    spelt = [joined[start:stop] for start, stop in words.spans[:count].tolist()]
    return Tokens(fields, starts, numbers, spelt)


@functools.cache
def _classes() -> NDArray[np.uint8]:
    classes = np.full(0x10000, _LETTER, np.uint8)
    for kind, characters in {
        _ALONE: [c for c in map(chr, range(128)) if not c.isidentifier()] + list(SYMBOLS),
        _SPACE: [*filter(str.isspace, map(chr, range(0x3001))), *_INVISIBLE],
        _DIGIT: "0123456789",
        _RAISED_DIGIT: SUPERSCRIPT_DIGITS,
        _RAISED_SIGN: "⁺⁻",
        _DOUBLES: "*/&|",
        _TAKES_EQUALS: "<>=!",
    }.items():
        classes[list(map(ord, characters))] = kind
    return classes


@Loop
def _scan(
    text: _Text,
    bounds: Integers,
    words: _Words,
    fields: NDArray[np.int32],
    starts: Integers,
    digits: NDArray[np.uint8],  # the numbers, with blanks between them, for `float` to read
) -> tuple[int, int]:
    """Returns how many words there are, and how much of `digits` is written."""
    tokens = numbers = written = 0
    count = FLOAT + 1
    for formula in range(len(bounds) - 1):
        at, stop = bounds[formula], bounds[formula + 1]
        while at < stop:
            first, kind = text.characters[at], _class(text, at, stop)
            if kind == _SPACE or (first == _BACKSLASH and _ends_line(text, at + 1, stop)):
                at += 1
                continue
            if kind == _DIGIT or (first == _POINT and _class(text, at + 1, stop) == _DIGIT):
                end = _number_end(text, at, stop)
                word = INTEGER if end == _run_end(text, at, stop, _DIGIT) else FLOAT
                for i in range(at, end):
                    digits[written] = text.characters[i] if text.characters[i] < 128 else _HYPHEN
                    written += 1
                digits[written] = _BLANK
                written += 1
                numbers += 1
            else:
                end = _word_end(text, at, stop, kind)
                word = _number_of(text, at, end, words, count)
                count += word == count
                if count == len(words.spans):
                    return count, 0
            fields[tokens, WORD], fields[tokens, START] = word, at - bounds[formula]
            fields[tokens, VALUE] = numbers - 1
            tokens, at = tokens + 1, end
        fields[tokens, WORD] = END
        tokens += 1
        starts[formula + 1] = tokens
    return count, written


@helper
def _at(text: _Text, at: int, stop: int) -> int:
    return int(text.characters[at]) if at < stop else 0


@helper
def _class(text: _Text, at: int, stop: int) -> int:
    character = _at(text, at, stop)
    return int(text.classes[character]) if character < len(text.classes) else _LETTER


@helper
def _run_end(text: _Text, at: int, stop: int, kind: int) -> int:
    while _class(text, at, stop) == kind:
        at += 1
    return at


@helper
def _ends_line(text: _Text, at: int, stop: int) -> bool:
    return _at(text, at + (_at(text, at, stop) == _RETURN), stop) == _NEWLINE


@helper
def _number_end(text: _Text, at: int, stop: int) -> int:
    at = _run_end(text, at, stop, _DIGIT)
    if _at(text, at, stop) == _POINT:
        at = _run_end(text, at + 1, stop, _DIGIT)
    if _at(text, at, stop) in _EXPONENTS:
        exponent = at + 1 + (_at(text, at + 1, stop) in (_PLUS, _HYPHEN, _MINUS))
        if _class(text, exponent, stop) == _DIGIT:
            return _run_end(text, exponent, stop, _DIGIT)
    return at


@helper
def _word_end(text: _Text, at: int, stop: int, kind: int) -> int:
    first, end = _at(text, at, stop), at + 1
    if kind == _LETTER:
        while _DIGIT <= _class(text, end, stop) <= _LETTER:
            end += 1
    elif kind in (_RAISED_DIGIT, _RAISED_SIGN):
        end = _run_end(text, end, stop, _RAISED_DIGIT)
    elif kind in (_DOUBLES, _TAKES_EQUALS):
        end += _at(text, end, stop) == (first if kind == _DOUBLES else _EQUALS)
    elif first == _TICK:
        while end < stop and text.characters[end] != _TICK:
            end += 1
        return end + 1 if end < stop else at + 1
    return end


@helper
def _number_of(text: _Text, start: int, stop: int, words: _Words, new: int) -> int:
    """A word's number, which is `new` if this is its first use."""
    characters, mixed, mask = text.characters, 0, len(words.table) - 1
    for i in range(start, stop):
        mixed = (mixed + int(characters[i])) * 0x9E3779B1 >> 7 & 0xFFFFFFF
    while words.table[mixed & mask]:
        word = words.table[mixed & mask]
        seen, same = words.spans[word, 0], 0
        if words.spans[word, 1] - seen == stop - start:
            while start + same < stop and characters[seen + same] == characters[start + same]:
                same += 1
            if start + same == stop:
                return int(word)
        mixed += 1
    words.table[mixed & mask] = new
    words.spans[new, 0], words.spans[new, 1] = start, stop
    return new
