"""Translate formulas between IR and the forms that users give: text, sympy and prefix arrays."""

import math
import numbers
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ptxexpr.errors import InputTypeError
from ptxexpr.frontend.dialects import PLAIN, Vocabulary
from ptxexpr.frontend.orders import check_orders
from ptxexpr.frontend.source import Errors, Source, concatenate
from ptxexpr.frontend.text.reader import macros_of, parse
from ptxexpr.ir.program import LITERAL, NUMBER, Node, Program
from ptxexpr.util import forks
from ptxexpr.util.scalars import to_float


def read(formula: object, dialect: Vocabulary = PLAIN) -> Source:
    """Read one string, sympy expression or number into IR, and raise if it is invalid."""
    source = read_all([formula], dialect)
    for error in source.errors.values():
        raise error
    return source


def read_all(
    formulas: Sequence[object], dialect: Vocabulary, aliases: Mapping[Any, str] | None = None
) -> Source:
    """Read any mixture of strings, sympy expressions and numbers into IR.

    An invalid formula becomes NaN, and its error goes in `Source.errors`. `aliases` is as for
    `from_sympy.convert`.
    """
    # Avoid importing sympy, which is slow. A caller who has an expression has already done so.
    basic = getattr(sys.modules.get("sympy"), "Basic", ())
    convert = partial(_sympy, aliases)
    readers = {
        kind: parse if issubclass(kind, str) else convert if issubclass(kind, basic) else _numbers
        for kind in set(map(type, formulas))
    }
    if len(distinct := set(readers.values())) < 2:
        reader: Any = next(iter(distinct), _numbers)
        source: Source = reader(formulas, dialect)
        return check_orders(source.enforce_node_limit())
    groups: dict[Any, list[int]] = {}
    for i, formula in enumerate(formulas):
        groups.setdefault(readers[type(formula)], []).append(i)
    parts = [reader([formulas[i] for i in group], dialect) for reader, group in groups.items()]
    order = np.argsort(np.concatenate(list(groups.values())))
    return check_orders(concatenate(parts).take(order).enforce_node_limit())


def with_placeholder(source: Source, formulas: Sequence[object], name: str) -> Source:
    """Replace each use of a name in the text of these formulas by a NUMBER, which is 1."""
    if name not in source.program.variables:
        return source
    # Sympy has merged equal terms, so that C + C is 2*C.
    error = InputTypeError(f"sympy cannot keep the uses of {name!r} apart; give a string")
    users = np.unique(source.uses([name])[0]).tolist()
    if errors := {i: error for i in users if not isinstance(formulas[i], str)}:
        source = source.with_errors({**errors})
    return source.with_values([name], np.ones((len(formulas), 1)))


def _sympy(
    aliases: Mapping[Any, str] | None, expressions: Sequence[Any], dialect: Vocabulary
) -> Source:
    source: Source = forks.load("ptxexpr.frontend.from_sympy").convert(
        expressions, dialect, aliases
    )
    return source


def _numbers(formulas: Sequence[Any], dialect: Vocabulary) -> Source:
    """Read each number as a formula of one leaf, and record a type error for anything else."""
    leaves: list[list[Node]] = []
    errors: Errors = {}
    for i, formula in enumerate(formulas):
        if isinstance(formula, numbers.Real):
            is_rational = isinstance(formula, numbers.Rational)
            leaves.append([(LITERAL if is_rational else NUMBER, (), to_float(formula))])
        else:
            leaves.append([(LITERAL, (), math.nan)])
            errors[i] = InputTypeError(
                f"a formula is one string or one sympy expression, not a {type(formula).__name__}"
            )
    return Source(
        Program(Program.of(leaves, ()).nodes, (), (), macros_of(dialect)), dialect, errors=errors
    )
