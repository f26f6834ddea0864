"""Finds the function that a misspelt name was meant for.

Similarity is no guide, as many functions are one letter apart: sin, sinc, sinh and sign. So a
suggestion needs a known other spelling, or a kind of slip that turns no function into another.
"""

import functools
import re

from ptxexpr.frontend.dialects import PLAIN_PREFIX, Vocabulary
from ptxexpr.frontend.text.lexicon import FIXED_NAME, PIECEWISE_NAME

_OTHER_SPELLINGS = {
    "sin": "sine",
    "cos": "cosine",
    "tan": "tangent tg",
    "cot": "cotangent cotan ctg",
    "sec": "secant",
    "csc": "cosecant cosec",
    "csch": "cosech",
    "asin": "arcsine",
    "acos": "arccosine",
    "atan": "arctangent arctg",
    "log": "logarithm",
    "sqrt": "square_root",
    "cbrt": "cube_root",
    "sign": "sgn signum",
    "abs": "absolute",
    "neg": "negative",
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide true_divide",
    "floordiv": "floor_divide",
    "mod": "modulo",
}
_RESPELT = {other: name for name, others in _OTHER_SPELLINGS.items() for other in others.split()}
_SHORTEST, _LONGEST = 3, 64  # of the names in which a slip is looked for
_LONG = 8  # a name of this length is still recognised with the wrong vowels


def intended_function(name: str, dialect: Vocabulary) -> str | None:
    """Return the one function of the dialect that `name` is a respelling of or a slip for."""
    if respelt := _RESPELT.get(name.casefold()):
        return respelt
    if not _SHORTEST <= len(name) <= _LONGEST:
        return None
    index, folded = _index(dialect), _fold(name)
    swaps = [
        folded[:i] + folded[i + 1] + folded[i] + folded[i + 2 :] for i in range(1, len(folded) - 1)
    ]
    for keys in [folded], [_undouble(folded)], swaps, [_consonants(folded)]:
        found = {code: known for key in keys for code, known in index.get(key, {}).items()}
        if found:
            return found.popitem()[1] if len(found) == 1 else None
    return None


@functools.lru_cache(maxsize=64)
def _index(dialect: Vocabulary) -> dict[str, dict[int, str]]:
    """Map each reduced form of a name to the functions that have it: a spelling for each code."""
    codes = {name: function.code for name, function in dialect.functions.items()}
    index: dict[str, dict[int, str]] = {}
    for name, code in ({PIECEWISE_NAME: -1, FIXED_NAME: -2} | codes).items():
        folded = _fold(name)
        keys = [folded, _undouble(folded)]
        if len(name.removeprefix(PLAIN_PREFIX)) >= _LONG:
            keys.append(_consonants(folded))
        for key in keys:
            index.setdefault(key, {}).setdefault(code, name)
    return index


def _fold(name: str) -> str:
    return name.casefold().replace("_", "")


def _undouble(name: str) -> str:
    return re.sub(r"([a-z])\1+", r"\1", name)


def _consonants(name: str) -> str:
    """Blank out each run of vowels, with a mark that no name has."""
    return re.sub("[aeiouy]+", "*", _undouble(name))
