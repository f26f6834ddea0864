"""Split formulas into tokens, and intern their lexemes as integer ids.

The lexer is the same in every dialect; `lexicon` says what each lexeme means. It cannot tell a
subscript such as a[2] from a call such as exp[2], so it splits both as calls, and gives the "[" the
whole of that text as its lexeme.
"""

import ctypes
import functools
import struct
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.ir.program import MAX_NAMES, Floats, Integers, partition, too_many_names
from ptxexpr.jit.loops import Loop, address, atomic_add, call, helper
from ptxexpr.jit.pool_runtime import address_of_function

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
) = range(2)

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
    _DOT,
) = range(9)
_POINT, _PLUS, _HYPHEN, _MINUS, _EQUALS, _BACKTICK, _BACKSLASH, _RETURN, _NEWLINE, _ZERO, _E = map(
    ord, ".+-−=`\\\r\n0e"
)
_EXPONENT_LETTERS = _E, ord("E")
_OPEN_SQUARE, _CLOSE_SQUARE = map(ord, "[]")
_INDEX_SEPARATORS = tuple(map(ord, ":, "))
_MAX_LEXEMES = 2 * MAX_NAMES + 1000  # each name may occur both bare and in backticks
_NODES_PER_CHARACTER = 0.25  # in a usual formula

# An exponent saturates here, where no formula has enough digits to bring the number back in range.
_MAX_EXPONENT = 10**9
_EXPONENT_DIGITS = 10
_STRTOD = address_of_function(ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None).strtod)


class Tokens(NamedTuple):
    """Holds the tokens of many formulas. Each formula ends with an END token."""

    fields: NDArray[np.int32]  # (capacity, 2): LEXEME and START of each token
    # A number's value is at `token >> 1`. Two numbers in a row, which may collide, are an error.
    numbers: Floats
    starts: Integers  # (formulas,): the index of each formula's first token
    counts: Integers  # (formulas,): the number of its tokens
    ranges: list[tuple[int, int]]  # (first, stop) of the formulas that each thread has read
    lexemes: list[str]  # the text of each lexeme id. Each thread has its own id for one text.
    offsets: list[int]  # where each id first occurs, in the concatenated formulas


class _Text(NamedTuple):
    characters: NDArray[np.uint32]  # the code points of all the formulas, concatenated
    bounds: Integers  # (formulas + 1,): each formula's first character, and then their number
    classes: NDArray[np.uint8]  # the character class of each code point below 0x10000
    strtod: int  # the address of that function of C's


class _LexemeTable(NamedTuple):
    """Holds one thread's hash table, and the list of lexemes that all the threads append to."""

    table: NDArray[np.int32]  # lexeme ids, with linear probing; 0 is an empty slot
    room: Integers  # (1,): counts down the lexemes that it may take, and is 0 after an overflow
    spans: Integers  # (capacity, 2): the start and stop of each lexeme's first occurrence
    used: Integers  # (1,): the number of `spans` in use


def bounds_of(texts: Sequence[str]) -> Integers:
    """Return the offset of each text in their concatenation, and then its length."""
    lengths = struct.pack(f"{len(texts) + 1}q", 0, *map(len, texts))  # NumPy's ways are slower
    return np.add.accumulate(np.frombuffer(lengths, np.int64))


def scan(texts: Sequence[str], bounds: Integers) -> Tokens:
    """Tokenise the texts, with a range of them on each thread. `bounds` is `bounds_of(texts)`."""
    joined, ranges = "".join(texts), partition(bounds, _NODES_PER_CHARACTER)
    tokens = _scan_ranges(joined, bounds, ranges)
    if tokens is None and len(ranges) > 1:  # as threads count a lexeme once each
        tokens = _scan_ranges(joined, bounds, [(0, len(texts))])
    if tokens is None:
        raise too_many_names()
    return tokens


def _scan_ranges(joined: str, bounds: Integers, ranges: list[tuple[int, int]]) -> Tokens | None:
    """Return the tokens, or None if a range has more than its share of the limit on lexemes."""
    characters = np.frombuffer(joined.encode("utf-32-le", "surrogatepass"), np.uint32)
    text, formulas = _Text(characters, bounds, _classes(), _STRTOD), len(bounds) - 1
    share, capacity = min(len(joined), _MAX_LEXEMES // len(ranges)) + 1, len(joined) + formulas
    spans, used = np.empty((FLOAT + 1 + share * len(ranges), 2), np.int64), np.array([FLOAT + 1])
    spans[: FLOAT + 1] = 0
    fields, numbers = np.empty((capacity, START + 1), np.int32), np.empty(capacity // 2)
    out = fields, numbers, np.empty(formulas, np.int64), np.empty(formulas, np.int64)

    def prepare(part: tuple[int, int]) -> tuple[Any, ...]:
        table = np.zeros(2 << share.bit_length(), np.int32)
        length = bounds.item(part[1]) - bounds.item(part[0])
        digits = np.empty(length + _EXPONENT_DIGITS + 3, np.uint8)
        return _LexemeTable(table, np.array([share]), spans, used), text, *part, digits, *out

    if not all(lexemes.room.item() for lexemes, *_ in _scan.each(ranges, prepare)):
        return None
    starts, stops = spans[: used.item()].T.tolist()
    return Tokens(*out, ranges, [joined[a:b] for a, b in zip(starts, stops, strict=True)], starts)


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
        _DOT: ".",
    }.items():
        classes[list(map(ord, characters))] = kind
    return classes


@Loop
def _scan(
    lexemes: _LexemeTable,
    text: _Text,
    first_formula: int,
    stop_formula: int,
    digits: NDArray[np.uint8],
    fields: NDArray[np.int32],
    numbers: Floats,
    starts: Integers,
    counts: Integers,
) -> None:
    """Fill the arrays of `Tokens` for a range of formulas. Stop early if `lexemes` overflows."""
    token = text.bounds[first_formula] + first_formula  # leaves room for all the earlier tokens
    for formula in range(first_formula, stop_formula):
        start = at = previous = text.bounds[formula]  # `previous` is where the last token began
        stop, starts[formula] = text.bounds[formula + 1], token
        while at < stop:
            first, kind = text.characters[at], _class_at(text, at, stop)
            if kind == _SPACE or (first == _BACKSLASH and _ends_line(text, at + 1, stop)):
                at += 1
                continue
            if kind == _DIGIT or (first == _POINT and _is_digit(_peek(text, at + 1, stop))):
                lexeme, end, numbers[token >> 1] = _read_number(text, at, stop, digits)
            else:
                end = _lexeme_end(text, at, stop, kind)
                span = at, end
                if first == _OPEN_SQUARE and _class_at(text, previous, stop) == _LETTER:
                    span = _subscript(text, previous, at, stop)
                lexeme = _intern(text, *span, lexemes)
                if lexeme == END:
                    return
            fields[token, LEXEME], fields[token, START] = lexeme, at - start
            token, previous, at = token + 1, at, end
        fields[token, LEXEME] = END
        token += 1
        counts[formula] = token - starts[formula]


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
def _is_digit(character: int) -> bool:
    return _ZERO <= character <= _ZERO + 9


@helper
def _read_number(
    text: _Text, at: int, stop: int, digits: NDArray[np.uint8]
) -> tuple[int, int, float]:
    """Return the lexeme, the end and the correctly rounded value of the number at `at`.

    It is spelt in `digits` for `strtod`, with a power of ten in place of the locale's point.
    """
    count, power, lexeme = 0, 0, INTEGER
    while at < stop:
        character = text.characters[at]
        if _is_digit(character):
            digits[count], count = character, count + 1
            power -= lexeme == FLOAT
        elif character == _POINT and lexeme == INTEGER:
            lexeme = FLOAT
        else:
            break
        at += 1

    sign = _peek(text, at + 1, stop)
    end, exponent = at + 1 + (sign in (_PLUS, _HYPHEN, _MINUS)), 0
    if _peek(text, at, stop) in _EXPONENT_LETTERS:
        while end < stop and _is_digit(text.characters[end]):
            exponent = min(10 * exponent + text.characters[end] - _ZERO, _MAX_EXPONENT)
            end += 1
            at, lexeme = end, FLOAT
    power += -exponent if sign in (_HYPHEN, _MINUS) else exponent

    digits[count], digits[count + 1] = _E, _HYPHEN if power < 0 else _PLUS
    digits[count + 2 + _EXPONENT_DIGITS], power = 0, abs(power)
    for i in range(count + 1 + _EXPONENT_DIGITS, count + 1, -1):
        digits[i], power = _ZERO + power % 10, power // 10
    return lexeme, at, call(text.strtod, np.float64, address(digits), 0)


@helper
def _lexeme_end(text: _Text, at: int, stop: int, kind: int) -> int:
    first, end = _peek(text, at, stop), at + 1
    if kind == _LETTER:
        while True:  # over the parts of a name such as np.sin
            following = _class_at(text, end, stop)
            if following == _DOT:
                if _class_at(text, end + 1, stop) != _LETTER:
                    break
            elif not _DIGIT <= following <= _LETTER:
                break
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
def _subscript(text: _Text, name: int, bracket: int, stop: int) -> tuple[int, int]:
    """Return the span of a name and its indices, as in x[:, 1], or else that of the bracket."""
    for at in range(bracket + 1, stop):
        character = text.characters[at]
        if character == _CLOSE_SQUARE:
            return name, at + 1
        if not (_is_digit(character) or character in _INDEX_SEPARATORS):
            break
    return bracket, bracket + 1


@helper
def _intern(text: _Text, start: int, stop: int, lexemes: _LexemeTable) -> int:
    """Return the id of the lexeme at `start:stop`, inserting it if absent; or END on overflow."""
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
    lexemes.table[probe & mask] = new = atomic_add(lexemes.used, 0, 1)
    lexemes.room[0] -= 1
    lexemes.spans[new, 0], lexemes.spans[new, 1] = start, stop
    return new if lexemes.room[0] else END
