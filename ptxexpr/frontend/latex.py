"""Print a formula as LaTeX, whatever its columns are named."""

import re
from typing import Any

import sympy
from sympy.printing.latex import greek_letters_set

# Sympy is left only a letter with a subscript, as it would print "form" as an upright "fo".
_LETTER = re.compile(rf"(?:[A-Za-z]|{'|'.join(sorted(greek_letters_set))})(?:_?[0-9]+|_[A-Za-z])?")
# These mean the same to LaTeX, MathJax and Matplotlib.
_ESCAPES = str.maketrans(
    {character: "\\" + character for character in " #$%_{}"}
    | {"\\": r"\backslash{}", "^": r"{\wedge}", "~": r"{\sim}", "-": r"\text{-}", "&": r"\&"}
    | {"'": r"\text{'}", "`": r"\text{`}", "\n": r"\ ", "\t": r"\ "}
)


def to_latex(expr: Any) -> str:
    """Print a sympy expression, with each name that is more than a letter upright and escaped."""
    names = {
        symbol: rf"\mathrm{{{symbol.name.translate(_ESCAPES)}}}"
        for symbol in expr.free_symbols
        if not _LETTER.fullmatch(symbol.name)
    }
    return str(sympy.latex(expr, symbol_names=names, mul_symbol=r"\,"))
