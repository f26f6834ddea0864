"""Suggest the function that an unknown name was meant to be.

Edit distance is no guide, as many functions are one letter apart: sin, sinc, sinh and sign. So a
suggestion needs a known synonym, or a kind of typo that cannot turn one function into another:
case, underscores, doubled or transposed letters, or the vowels of a long name.
"""

import functools
import re

from ptxexpr.frontend.dialects import PLAIN_PREFIX, Vocabulary
from ptxexpr.frontend.text.lexicon import FIXED_NAME, PIECEWISE_NAME

_SYNONYMS = {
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
_CANONICAL = {other: name for name, others in _SYNONYMS.items() for other in others.split()}
_MIN_LENGTH = 3  # shorter names are not checked for typos
_MAX_LENGTH = 64  # nor are longer ones
_MIN_VOWEL_TYPO_LENGTH = 8  # a name this long is still recognised with the wrong vowels


def intended_function(name: str, dialect: Vocabulary) -> str | None:
    """Return the function that `name` is a synonym or a typo of, if there is exactly one."""
    if canonical := _CANONICAL.get(name.casefold()):
        return canonical
    if not _MIN_LENGTH <= len(name) <= _MAX_LENGTH:
        return None
    index, folded = _index(dialect), _fold(name)
    swaps = [
        folded[:i] + folded[i + 1] + folded[i] + folded[i + 2 :] for i in range(1, len(folded) - 1)
    ]
    for keys in [folded], [_collapse_repeats(folded)], swaps, [_mask_vowels(folded)]:
        found = {code: known for key in keys for code, known in index.get(key, {}).items()}
        if found:
            return found.popitem()[1] if len(found) == 1 else None
    return None


@functools.lru_cache(maxsize=64)
def _index(dialect: Vocabulary) -> dict[str, dict[int, str]]:
    """Map each normalised form of a name to the functions that have it, as {opcode: name}."""
    codes = {name: function.code for name, function in dialect.functions.items()}
    index: dict[str, dict[int, str]] = {}
    for name, code in ({PIECEWISE_NAME: -1, FIXED_NAME: -2} | codes).items():
        folded = _fold(name)
        keys = [folded, _collapse_repeats(folded)]
        if len(name.removeprefix(PLAIN_PREFIX)) >= _MIN_VOWEL_TYPO_LENGTH:
            keys.append(_mask_vowels(folded))
        for key in keys:
            index.setdefault(key, {}).setdefault(code, name)
    return index


def _fold(name: str) -> str:
    return name.casefold().replace("_", "")


def _collapse_repeats(name: str) -> str:
    return re.sub(r"([a-z])\1+", r"\1", name)


def _mask_vowels(name: str) -> str:
    """Replace each run of vowels by "*", which no name contains."""
    return re.sub("[aeiouy]+", "*", _collapse_repeats(name))
