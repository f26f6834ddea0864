"""Read `lambdify`'s arguments: nested names, and formulas in lists, matrices and the like."""

import math
from collections import Counter
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import sympy

from ptxexpr.errors import FormulaError, InputTypeError, did_you_mean
from ptxexpr.frontend import from_sympy, read_all
from ptxexpr.frontend.calculus import ELEMENTS
from ptxexpr.frontend.dialects import Vocabulary
from ptxexpr.frontend.source import Source
from ptxexpr.frontend.sympy_graph import Expr

# A name, or the patterns that an argument's items are unpacked into.
Pattern: TypeAlias = "str | tuple[Pattern, ...]"
# The form of a result: a formula's index, an array of consecutive ones, or a list, tuple or dict of
# such forms.
Template: TypeAlias = Any

_ARRAYS = sympy.MatrixBase, sympy.NDimArray, np.ndarray
_NAMED = sympy.Symbol, sympy.IndexedBase, sympy.MatrixSymbol, *ELEMENTS


class Function(NamedTuple):
    patterns: tuple[Pattern, ...]  # one for each positional argument
    source: Source
    template: Template


def read_function(args: Any, expr: Any, dialect: Vocabulary) -> Function:
    """Read both, and raise unless every name in `expr` is an argument or an element of one."""
    names: list[str] = []
    aliases: dict[Expr, str] = {}
    if isinstance(args, str):
        args = [name.strip() for name in args.split(",")]
    pattern = _pattern(args, names, aliases)
    for name, count in Counter(names).items():
        if count > 1:
            raise FormulaError(f"args has {name!r} more than once")

    formulas: list[object] = []
    template = _template(expr, formulas)
    source = read_all(formulas, dialect, aliases)
    for error in source.errors.values():
        raise error
    known = source.constants.union(names)
    for name in source.program.variables:
        if name not in known and name.partition("[")[0] not in names:
            raise FormulaError(
                f"the formula uses {name!r}, which is not in args{did_you_mean(name, names)}"
            )
    patterns = (pattern,) if isinstance(pattern, str) else pattern
    return Function(patterns, source.with_inputs(tuple(names)), template)


def _pattern(arg: Any, names: list[str], aliases: dict[Expr, str]) -> Pattern:
    if isinstance(arg, from_sympy.ALIASED):
        name = aliases[arg] = f"{arg}_{arg.dummy_index}" if arg.is_Dummy else str(arg)
    elif isinstance(arg, _NAMED):
        name = from_sympy.name_of(arg)
    elif isinstance(arg, str):
        name = arg
    elif sympy.utilities.iterables.iterable(arg, exclude=(set, frozenset, sympy.Set)):
        return tuple(_pattern(each, names, aliases) for each in arg)
    else:
        raise InputTypeError(
            f"args must be symbols, in lists or tuples that fix their order, not a "
            f"{type(arg).__name__}"
        )
    names.append(name)
    return name


def _template(expr: Any, formulas: list[object]) -> Template:
    if isinstance(expr, sympy.Derivative) and isinstance(expr.expr, _ARRAYS):
        expr = expr.doit()
    if isinstance(expr, sympy.MatrixExpr) and not isinstance(expr, _ARRAYS):
        if not all(length.is_Integer for length in map(sympy.S, expr.shape)):
            raise FormulaError(f"the shape of a matrix must be fixed, not {expr.shape}")
        expr = expr.as_explicit()
    first = len(formulas)
    if isinstance(expr, _ARRAYS):
        shape = tuple(map(int, expr.shape))
        formulas += [expr[index] for index in np.ndindex(shape)]
        return np.arange(first, first + math.prod(shape)).reshape(shape)
    if isinstance(expr, list | tuple | sympy.Tuple):
        items = [_template(each, formulas) for each in expr]
        return items if isinstance(expr, list) else tuple(items)
    if isinstance(expr, dict | sympy.Dict):
        return {key: _template(value, formulas) for key, value in expr.items()}
    formulas.append(expr)
    return first
