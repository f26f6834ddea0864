"""Read `lambdify`'s arguments: nested names, and formulas in lists, matrices and the like."""

import math
import re
from collections import Counter
from itertools import chain, repeat
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import sympy

from ptxexpr.errors import FormulaError, InputTypeError, did_you_mean
from ptxexpr.frontend import from_sympy, read_all
from ptxexpr.frontend.calculus import ELEMENTS, name_of
from ptxexpr.frontend.dialects import Vocabulary
from ptxexpr.frontend.source import Source
from ptxexpr.frontend.sympy_graph import Expr

# A name, or the patterns that an argument's items are unpacked into.
Pattern: TypeAlias = "str | tuple[Pattern, ...]"
# The form of a result: a formula's index, an array of consecutive ones, or a list, tuple or dict of
# such forms.
Template: TypeAlias = Any
# For each argument that holds elements, the way to those that are used, by their names: for each
# axis an index, and the length that it must have or else -1.
Elements: TypeAlias = dict[str, dict[str, list[tuple[int, int]]]]

_ELEMENT = re.compile(r"(.+)\[(-?\d+(?:, -?\d+)*)\]")
_ARRAYS = sympy.MatrixBase, sympy.NDimArray, np.ndarray
_CONTAINERS = sympy.IndexedBase, sympy.MatrixSymbol, sympy.DeferredVector
_NAMED = sympy.Symbol, *_CONTAINERS, *ELEMENTS


class Function(NamedTuple):
    patterns: tuple[Pattern, ...]  # one for each positional argument
    elements: Elements
    source: Source
    template: Template


def read_function(args: Any, expr: Any, dialect: Vocabulary) -> Function:
    """Read both, and raise unless every name in `expr` is an argument or an element of one."""
    leaves: list[tuple[str, Expr]] = []
    if isinstance(args, str):
        args = [name.strip() for name in args.split(",")]
    pattern = _pattern(args, leaves)
    names = [name for name, _ in leaves]
    aliases = {arg: name for name, arg in leaves if isinstance(arg, from_sympy.ALIASED)}
    for name, count in Counter(names).items():
        if count > 1:
            raise FormulaError(f"args has {name!r} more than once")

    formulas: list[object] = []
    template = _template(expr, formulas)
    source = read_all(formulas, dialect, aliases)
    for error in source.errors.values():
        raise error
    known = source.constants.union(names)
    elements: Elements = {name: {} for name, arg in leaves if isinstance(arg, _CONTAINERS)}
    for name in source.program.variables:
        if name in known:
            continue
        if not (element := _ELEMENT.fullmatch(name)) or element[1] not in names:
            raise FormulaError(
                f"the formula uses {name!r}, which is not in args{did_you_mean(name, names)}"
            )
        indexes, arg = map(int, element[2].split(", ")), dict(leaves)[element[1]]
        shape = arg.shape if isinstance(arg, sympy.MatrixSymbol) else ()
        lengths = chain((int(n) if n.is_Integer else -1 for n in shape), repeat(-1))
        elements.setdefault(element[1], {})[name] = list(zip(indexes, lengths, strict=False))
    for name in elements.keys() & source.program.variables:
        raise FormulaError(f"the argument {name!r} holds elements, so the formula must index it")
    patterns = (pattern,) if isinstance(pattern, str) else pattern
    return Function(patterns, elements, source.with_inputs(tuple(names)), template)


def _pattern(arg: Any, leaves: list[tuple[str, Expr]]) -> Pattern:
    if isinstance(arg, from_sympy.ALIASED):
        name = from_sympy.alias(arg)
    elif isinstance(arg, _NAMED):
        name = name_of(arg)
    elif isinstance(arg, str):
        name = arg
    elif sympy.utilities.iterables.iterable(arg, exclude=(set, frozenset, sympy.Set)):
        return tuple(_pattern(each, leaves) for each in arg)
    else:
        raise InputTypeError(
            f"args must be symbols, in lists or tuples that fix their order, not a "
            f"{type(arg).__name__}"
        )
    leaves.append((name, arg))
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
