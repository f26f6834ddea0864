"""Formulas as users give them, turned into IR."""

import numbers

from ptxexpr.errors import InputTypeError
from ptxexpr.frontend.source import Source
from ptxexpr.frontend.text import parse
from ptxexpr.ir import Writer
from ptxexpr.scalars import to_float


def read(formula: object) -> Source:
    """The IR of a string, a sympy expression or a plain number."""
    if isinstance(formula, Source):
        return formula
    if isinstance(formula, str):
        return parse(formula)
    if isinstance(formula, numbers.Real):
        writer = Writer()
        return Source(writer.finish(writer.literal(to_float(formula))))

    import sympy  # slow to import, and strings do without it

    from ptxexpr.frontend.symbolic import convert

    if isinstance(formula, sympy.Basic):
        return convert(formula)
    raise InputTypeError(
        f"a formula is one string or one sympy expression, not a {type(formula).__name__}"
    )
