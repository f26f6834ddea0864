"""Classify lexemes for the parser: their kind, precedence and opcodes in a dialect."""

import functools
import re
import struct
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.frontend.dialects import PLAIN, Function, Vocabulary
from ptxexpr.frontend.text import libraries
from ptxexpr.frontend.text.lexer import SUPERSCRIPT_DIGITS, bounds_of, scan
from ptxexpr.ir.program import ARITY, CODE, LITERAL, MAX_ARITY, NAMED_CONSTANT, VARIABLE, Floats
from ptxexpr.ops.registry import TEXT_CONSTANTS

# Precedence levels, from lowest to highest.
CONDITIONAL, OR, AND, NOT, COMPARISON, SUM, PRODUCT, SIGN, POWER = range(9)
# Operator tables of (name, precedence, symbols). The usual symbol comes first.
PREFIX = (
    ("not", NOT, "not"),
    ("not", SIGN, "~ ! ¬"),
    ("neg", SIGN, "- − – ‐ ‑"),
    ("sqrt", SIGN, "√"),
    ("re", SIGN, "+"),
)
INFIX = (
    ("or", OR, "or | || ∨"),
    ("and", AND, "and & && ∧"),
    ("lt", COMPARISON, "<"),
    ("le", COMPARISON, "<= ≤ ⩽"),
    ("gt", COMPARISON, ">"),
    ("ge", COMPARISON, ">= ≥ ⩾"),
    ("eq", COMPARISON, "=="),
    ("ne", COMPARISON, "!= ≠"),
    ("add", SUM, "+"),
    ("sub", SUM, "- − – ‐ ‑"),
    ("mul", PRODUCT, "* × · ⋅ ∙ ∗"),
    ("div", PRODUCT, "/ ÷ ∕ ⁄"),
    ("floordiv", PRODUCT, "//"),
    ("mod", PRODUCT, "%"),
    ("pow", POWER, "** ^"),
)
# The same tables as mappings from a symbol to (name, precedence).
PREFIXES, INFIXES = (
    {
        symbol: (name, precedence)
        for name, precedence, symbols in table
        for symbol in symbols.split()
    }
    for table in (PREFIX, INFIX)
)
PIECEWISE_NAME = "Piecewise"
FIXED_NAME = "fixed"  # fixed(2.5) is a number that is never a parameter
CLOSERS = {"(": ")", "[": "]"}
_TO_ASCII = str.maketrans(SUPERSCRIPT_DIGITS + "⁺⁻" + "₀₁₂₃₄₅₆₇₈₉", "0123456789+-0123456789")

# The kinds of lexeme.
(
    INVALID,  # has a character that the syntax does not allow
    NAME,  # a variable, a constant or a function
    PIECEWISE,
    FIXED,
    QUOTED,  # a name in backticks
    OPERATOR,
    SUPERSCRIPT,  # an exponent, as in x²
    OPEN,
    CLOSE,
    COMMA,
    QUALIFIED,  # a library's function or constant, such as np.sin
) = range(11)
_SPECIAL_FORMS = {PIECEWISE_NAME: PIECEWISE, FIXED_NAME: FIXED}
# The roles that lexemes have in other tools' notations.
(
    NO_ROLE,
    TAKES_SIGNED_BASE,  # the ^ of -1.5 ^ x
    EQUALS,  # as in clip(x, min=0, max=None), as are the next three
    LOWER,
    UPPER,
    NONE,
    # The rest are rare, and take the extended parser.
    IF,
    ELSE,
    SUBSCRIPT,  # the bracket of a name such as x[:, 1]
    LIBRARY,
    BOUNDED,  # a function such as clip
    SCALAR_TYPE,  # as in np.float64(1.5)
) = range(12)
_ROLES = {"if": IF, "else": ELSE, "=": EQUALS, "None": NONE}
_ROLES |= {"min": LOWER, "a_min": LOWER, "max": UPPER, "a_max": UPPER}
_SCALAR_TYPES = "np.float32", "np.float64", "np.int32", "np.int64"
# A function's opcode may be this plus an index into `libraries.TEMPLATES`.
TEMPLATE = 256
_INDEX = " *(?:0|[1-9][0-9]*) *"
_SUBSCRIPT = re.compile(rf"([^ \[]+)\[((?:(?: *: *|{_INDEX}),)*{_INDEX})\]")


class Entry(NamedTuple):
    """Describes a lexeme, as one row of the parser's table. A field that does not apply is -1."""

    kind: int
    prefix: int = -1  # its precedence as a prefix operator
    infix: int = -1  # its precedence as an infix operator; for a bracket, the index in CLOSERS
    variadic: int = -1  # the opcode to fold over two or more operands
    defaulted: int = -1  # the opcode for a call with one operand, with `value` as the second
    unary: int = -1  # the opcodes for exactly 1, 2 and 3 operands
    binary: int = -1
    ternary: int = -1
    role: int = NO_ROLE
    leaf: int = VARIABLE  # the opcode of a name that is not called
    value: float = 0  # the default operand, or the value of a superscript or a library's constant


# The columns of the parser's table, which are the indices of the fields of `Entry`.
KIND, PREFIX_PRECEDENCE, INFIX_PRECEDENCE, VARIADIC, DEFAULTED, UNARY, BINARY = range(7)
BRACKET, ROLE, LEAF = INFIX_PRECEDENCE, *map(Entry._fields.index, ("role", "leaf"))
_ROW = struct.Struct(f"{len(Entry._fields) - 1}id")  # C ints, and then the value as a double
VALUE = _ROW.size // 8 - 1  # its column when a row is read as float64


def table(lexemes: Sequence[str], dialect: Vocabulary) -> tuple[NDArray[np.int32], Floats]:
    """Return the parser's table, with a row for each lexeme, both as int32 and as float64."""
    rows = {lexeme: _row(lexeme, dialect) for lexeme in set(lexemes)}
    packed = b"".join(map(rows.__getitem__, lexemes))
    entries = np.ndarray((len(lexemes), _ROW.size // 4), np.int32, packed)
    return entries, entries.view(np.float64)


@functools.lru_cache(maxsize=4096)
def _row(lexeme: str, dialect: Vocabulary) -> bytes:
    return _ROW.pack(*lookup(lexeme, dialect))


@functools.lru_cache(maxsize=4096)
def lookup(lexeme: str, dialect: Vocabulary) -> Entry:
    """Return a lexeme's entry in a dialect, including its role in that tool's own notation."""
    if dialect.numpy_scalars and lexeme in _SCALAR_TYPES:
        return Entry(QUALIFIED, role=SCALAR_TYPE, leaf=-1)
    usual = _base_entry(lexeme, dialect)
    if lexeme in _ROLES:
        usual = usual._replace(role=_ROLES[lexeme])
    if usual.ternary == CODE["clip"] or (usual.kind == QUALIFIED and lexeme.endswith(".clip")):
        usual = usual._replace(role=BOUNDED)
    if lexeme in TEXT_CONSTANTS:
        usual = usual._replace(leaf=NAMED_CONSTANT)
    if lexeme in dialect.infix_names:
        return usual._replace(infix=OR)
    if dialect.signed_bases and lexeme == "^":
        return usual._replace(role=TAKES_SIGNED_BASE)
    return usual


def _base_entry(lexeme: str, dialect: Vocabulary) -> Entry:
    if lexeme in PREFIXES or lexeme in INFIXES:
        (op1, prefix), (op2, infix) = (t.get(lexeme, ("", -1)) for t in (PREFIXES, INFIXES))
        unary, binary = (dialect.for_symbol(name).code if name else -1 for name in (op1, op2))
        return Entry(OPERATOR, prefix, infix, unary=unary, binary=binary)
    for bracket, pair in enumerate(CLOSERS.items()):
        if lexeme in pair:
            return Entry(OPEN if lexeme in CLOSERS else CLOSE, infix=bracket)
    if lexeme == ",":
        return Entry(COMMA)
    if len(lexeme) > 1 and lexeme[0] == "`":
        return Entry(QUOTED)
    if lexeme.endswith("]"):
        role = SUBSCRIPT if is_subscripted(lexeme, dialect) else NO_ROLE
        return _base_entry("[", dialect)._replace(role=role)
    if (library := lexeme.rpartition("."))[0] in libraries.LIBRARIES:
        return _library_entry(library[0], library[2])
    if lexeme and lexeme[-1] in SUPERSCRIPT_DIGITS:
        power = dialect.for_symbol("pow").code
        return Entry(SUPERSCRIPT, binary=power, value=float(lexeme.translate(_TO_ASCII)))
    if not lexeme or find_invalid_character(lexeme) is not None:
        return Entry(INVALID)
    if (function := dialect.function(lexeme)) is None:
        return Entry(_SPECIAL_FORMS.get(lexeme, NAME))

    codes = [function.code if arity == function.arity else -1 for arity in range(1, MAX_ARITY + 1)]
    if takes_base(function):
        codes[1] = CODE["logbase"]
    variadic = function.code if function.variadic else -1
    defaulted = -1 if function.default is None else function.code
    unary, binary, ternary = codes
    value = function.default or 0
    return Entry(NAME, -1, -1, variadic, defaulted, unary, binary, ternary, value=value)


def takes_base(function: Function) -> bool:
    """Tell whether this is log(x, base). Mathematica's Log has its base first, so it is not."""
    return function.code == CODE["log"] and function.name == "log"


def _library_entry(library: str, name: str) -> Entry:
    if name in libraries.CONSTANTS:
        return Entry(QUALIFIED, role=LIBRARY, leaf=LITERAL, value=libraries.CONSTANTS[name])
    codes = [-1] * MAX_ARITY
    for form in libraries.LIBRARIES[library].get(name, ()):
        if isinstance(form, str):
            codes[ARITY[CODE[form]] - 1] = CODE[form]
        else:
            codes[form[0] - 1] = TEMPLATE + libraries.TEMPLATES.index(form[1])
    unary, binary, ternary = codes
    return Entry(QUALIFIED, unary=unary, binary=binary, ternary=ternary, role=LIBRARY, leaf=-1)


def is_subscripted(text: str, dialect: Vocabulary) -> bool:
    """Tell whether this is a name with indices, such as x[:, 1], and not a call such as exp[1]."""
    if not (match := _SUBSCRIPT.fullmatch(text)) or find_invalid_character(match[1]) is not None:
        return False
    entry, count = lookup(match[1], dialect), match[2].count(",") + 1
    is_call = count in arities_of(entry) or (count > 1 and entry.variadic >= 0)
    return entry.kind == NAME and (":" in match[2] or not is_call)


def arities_of(entry: Entry) -> list[int]:
    """List how many operands a function takes, up to MAX_ARITY."""
    codes = max(entry.unary, entry.defaulted), entry.binary, entry.ternary
    return [count for count, code in enumerate(codes, 1) if code >= 0]


def name_of(lexeme: str) -> str:
    """Return the name that a lexeme spells. Indices are spaced as Python and sympy print them."""
    if lexeme[0] == "`":
        return lexeme[1:-1]
    return lexeme.replace(" ", "").replace(",", ", ") if lexeme[-1] == "]" else lexeme


def is_name(text: str) -> bool:
    """Return whether `text` can be written as a name without backticks."""
    tokens = scan([text], bounds_of([text]))
    return text in tokens.lexemes and lookup(text, PLAIN).kind in (NAME, FIXED)


def find_invalid_character(lexeme: str) -> int | None:
    """Return the offset of the first character that a name may not have, or None.

    A name is a Python identifier, except that subscript digits are allowed and superscript letters
    are not.
    """
    for offset, character in enumerate("" if lexeme == "∞" else lexeme.translate(_TO_ASCII)):
        is_superscript = unicodedata.decomposition(character).startswith("<super>")
        if is_superscript or not ("_" * (offset > 0) + character).isidentifier():
            return offset
    return None
