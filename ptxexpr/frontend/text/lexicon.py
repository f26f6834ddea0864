"""What each word of a text means to the parser."""

import functools
import unicodedata
from typing import NamedTuple

from ptxexpr.frontend.dialects import PLAIN, Vocabulary
from ptxexpr.frontend.text.lexer import SUPERSCRIPT_DIGITS, scan
from ptxexpr.ir.program import CODE, MAX_ARITY

# From the loosest binding to the tightest.
OR, AND, NOT, COMPARISON, SUM, PRODUCT, SIGN, POWER = range(8)
# By the operators' names: their strength, and their signs with the usual one first.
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
PREFIXES, INFIXES = (
    {sign: (name, strength) for name, strength, signs in table for sign in signs.split()}
    for table in (PREFIX, INFIX)
)
PIECEWISE_NAME = "Piecewise"
FIXED_NAME = "fixed"  # fixed(2.5) is a number that is never a parameter
CLOSERS = {"(": ")", "[": "]"}
_PLAIN = str.maketrans(SUPERSCRIPT_DIGITS + "⁺⁻" + "₀₁₂₃₄₅₆₇₈₉", "0123456789+-0123456789")

STRAY, NAME, PIECEWISE, FIXED, QUOTED, OPERATOR, SUPERSCRIPT, OPEN, CLOSE, COMMA = range(10)
_SPECIAL_FORMS = {PIECEWISE_NAME: PIECEWISE, FIXED_NAME: FIXED}
# A word's part in how a tool prints numbers: the ^ of -1.5 ^ x, and the words of np.float64(1.5).
NO_ROLE, TAKES_SIGNED_BASE, NUMPY, POINT, SCALAR_TYPE = range(5)
_NUMPY_ROLES = {"np": NUMPY, ".": POINT} | dict.fromkeys(
    ("float32", "float64", "int32", "int64"), SCALAR_TYPE
)


class Meaning(NamedTuple):
    """The parser has these as the rows of an array. -1 is for what a word cannot be."""

    kind: int
    prefix: int = -1  # the strength of a sign before a value
    infix: int = -1  # and between two. For a bracket, which kind it is.
    variadic: int = -1  # the code for two operands or more
    defaulted: int = -1  # the code for one operand, with `value` as the second
    unary: int = -1  # the codes for 1, 2 and 3 operands
    binary: int = -1
    ternary: int = -1
    role: int = NO_ROLE
    value: float = 0


KIND, PREFIX_STRENGTH, INFIX_STRENGTH, VARIADIC, DEFAULTED, UNARY, BINARY = range(7)
BRACKET, ROLE = INFIX_STRENGTH, Meaning._fields.index("role")


@functools.lru_cache(maxsize=4096)
def meaning(word: str, dialect: Vocabulary) -> Meaning:
    """Return what a word means in a dialect, with any part it has in that tool's own notation."""
    usual = _usual_meaning(word, dialect)
    if word in dialect.infix_names:
        return usual._replace(infix=OR)
    if dialect.signed_bases and word == "^":
        return usual._replace(role=TAKES_SIGNED_BASE)
    if dialect.numpy_scalars and word in _NUMPY_ROLES:
        return usual._replace(role=_NUMPY_ROLES[word])
    return usual


def _usual_meaning(word: str, dialect: Vocabulary) -> Meaning:
    if word in PREFIXES or word in INFIXES:
        (before, prefix), (between, infix) = (t.get(word, ("", -1)) for t in (PREFIXES, INFIXES))
        unary, binary = (dialect.of_sign(name).code if name else -1 for name in (before, between))
        return Meaning(OPERATOR, prefix, infix, unary=unary, binary=binary)
    for number, pair in enumerate(CLOSERS.items()):
        if word in pair:
            return Meaning(OPEN if word in CLOSERS else CLOSE, infix=number)
    if word == ",":
        return Meaning(COMMA)
    if len(word) > 1 and word[0] == "`":
        return Meaning(QUOTED)
    if word and word[-1] in SUPERSCRIPT_DIGITS:
        power = dialect.of_sign("pow").code
        return Meaning(SUPERSCRIPT, binary=power, value=float(word.translate(_PLAIN)))
    if not word or stray_character(word) is not None:
        return Meaning(STRAY)
    if (function := dialect.functions.get(word)) is None:
        return Meaning(_SPECIAL_FORMS.get(word, NAME))

    codes = [function.code if arity == function.arity else -1 for arity in range(1, MAX_ARITY + 1)]
    if function.code == CODE["log"]:
        codes[1] = CODE["logbase"]
    variadic = function.code if function.variadic else -1
    defaulted = -1 if function.default is None else function.code
    unary, binary, ternary = codes
    value = function.default or 0
    return Meaning(NAME, -1, -1, variadic, defaulted, unary, binary, ternary, value=value)


def is_name(text: str) -> bool:
    """Whether a formula can hold it as a name, with no backticks."""
    return text in scan([text]).words and meaning(text, PLAIN).kind in (NAME, FIXED)


def stray_character(word: str) -> int | None:
    """Where a word stops being a name.

    A name is what Python allows in one, with subscript digits and no raised letters.
    """
    for offset, character in enumerate("" if word == "∞" else word.translate(_PLAIN)):
        raised = unicodedata.decomposition(character).startswith("<super>")
        if raised or not ("_" * (offset > 0) + character).isidentifier():
            return offset
    return None
