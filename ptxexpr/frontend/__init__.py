"""Formulas as users give them, turned into IR."""

import math
import numbers
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ptxexpr.errors import InputTypeError
from ptxexpr.frontend.dialects import PLAIN, Vocabulary
from ptxexpr.frontend.source import Errors, Source, concatenate
from ptxexpr.frontend.text.reader import macros_of, parse
from ptxexpr.ir.program import LITERAL, NUMBER, Node, Program
from ptxexpr.util import forks
from ptxexpr.util.scalars import to_float


def read(formula: object, dialect: Vocabulary = PLAIN) -> Source:
    """The IR of one string, sympy expression or plain number. Raises its mistake."""
    source = read_all([formula], dialect)
    for error in source.errors.values():
        raise error
    return source


def read_all(formulas: Sequence[object], dialect: Vocabulary) -> Source:
    """The IR of any mixture of them. A formula with a mistake becomes NaN."""
    # Sympy is slow to import, and a caller who has an expression has imported it.
    symbolic = getattr(sys.modules.get("sympy"), "Basic", ())
    readers = {
        kind: parse if issubclass(kind, str) else _convert if issubclass(kind, symbolic) else _rest
        for kind in set(map(type, formulas))
    }
    if len(distinct := set(readers.values())) < 2:
        reader: Any = next(iter(distinct), _rest)
        source: Source = reader(formulas, dialect)
        return source.within_limit()
    groups: dict[Any, list[int]] = {}
    for i, formula in enumerate(formulas):
        groups.setdefault(readers[type(formula)], []).append(i)
    parts = [reader([formulas[i] for i in group], dialect) for reader, group in groups.items()]
    order = np.argsort(np.concatenate(list(groups.values())))
    return concatenate(parts).take(order).within_limit()


def _convert(expressions: Sequence[Any], dialect: Vocabulary) -> Source:
    source: Source = forks.load("ptxexpr.frontend.from_sympy").convert(expressions, dialect)
    return source


def _rest(formulas: Sequence[Any], dialect: Vocabulary) -> Source:
    """Plain numbers, and what is no formula."""
    leaves: list[list[Node]] = []
    errors: Errors = {}
    for i, formula in enumerate(formulas):
        if isinstance(formula, numbers.Real):
            whole = isinstance(formula, numbers.Rational)
            leaves.append([(LITERAL if whole else NUMBER, (), to_float(formula))])
        else:
            leaves.append([(LITERAL, (), math.nan)])
            errors[i] = InputTypeError(
                f"a formula is one string or one sympy expression, not a {type(formula).__name__}"
            )
    return Source(
        Program(Program.of(leaves, ()).nodes, (), (), macros_of(dialect)), dialect, errors=errors
    )
