"""Reads trees that are lists of Python objects in prefix order, as gplearn's and DEAP's are."""

import builtins
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ptxexpr.api import evaluate
from ptxexpr.dialect import DialectLike, check_dialect
from ptxexpr.errors import FormulaError
from ptxexpr.frontend.dialects import PLAIN, PLAIN_PREFIX
from ptxexpr.frontend.prefix import VARIABLE_CODE
from ptxexpr.ir import MAX_ARITY, Floats, Integers
from ptxexpr.population import Population

# Their names in these modules, where they differ from ours.
_OTHER_NAMES = {
    "truediv": "div",
    "divide": "div",
    "subtract": "sub",
    "multiply": "mul",
    "negative": "neg",
    "absolute": "abs",
    "not_": "not",
    "less": "lt",
    "greater": "gt",
}
_MODULES = math, np, operator, builtins
# Around these a protected function tends to switch. They are no powers of 10, so as to be on one
# side of such a threshold however it is written.
_SIZES = 0, 1, 2, 0.5, *(3.1 * 10.0**n for n in (-30, *range(-13, 13), 30))
_MOST_PROBES, _TOLERANCE = 5000, 1e-9


def translate(name: str, function: Any, arity: int, dialect: DialectLike) -> str:
    """The dialect's name for what a Python function computes.

    A function of Python's or NumPy's is known for what it is. Any other needs an operator of its
    name, and must agree with that on a few thousand arguments.
    """
    for own in (*PLAIN.functions, *_OTHER_NAMES):
        # Python's xor is bitwise.
        if own != "xor" and any(function is getattr(module, own, None) for module in _MODULES):
            known = PLAIN.functions[_OTHER_NAMES.get(own, own)]
            if known.arity == arity:
                return PLAIN_PREFIX + known.name
    vocabulary = check_dialect(dialect)
    signature = f"{name}({', '.join('abcdefghijklmnopqrstuvwxyz'[:arity])})"
    cure = f"dialect=px.Dialect({{{signature!r}: ...}}, base={vocabulary.name!r})"
    if arity > MAX_ARITY:
        raise FormulaError(f"cannot translate {signature}, as an operator has up to 3 operands")
    if (namesake := vocabulary.functions.get(name)) is None or namesake.arity != arity:
        raise FormulaError(f"cannot translate the function {name!r}; give its formula as {cure}")
    if difference := _difference(name, function, arity, dialect):
        raise FormulaError(f"the function {difference}; give its formula as {cure}")
    return name


def _difference(name: str, function: Any, arity: int, dialect: DialectLike) -> str | None:
    """Arguments at which the function raises an error, or is not real, tell nothing."""
    values = [sign * float(size) for size in _SIZES for sign in (1, -1)]
    points = np.array(list(itertools.product(values, repeat=arity)))
    points = np.random.default_rng(0).permutation(points)[:_MOST_PROBES]
    codes, columns = [[0, *[VARIABLE_CODE] * arity]], [[0, *range(arity)]]
    formula = Population.from_prefix(codes, columns, [1 + arity], [name], dialect=dialect)
    [ours] = evaluate(formula, points, device="cpu").tolist()
    compared = False
    for point, own in zip(points.tolist(), ours, strict=True):
        if (theirs := _attempt(function, point)) is None:
            continue
        compared = True
        both_nan = math.isnan(own) and math.isnan(theirs)
        if not (both_nan or math.isclose(own, theirs, rel_tol=_TOLERANCE, abs_tol=1e-14)):
            call = f"{name}({', '.join(f'{x:g}' for x in point)})"
            return f"{call} is {theirs!r}, but the dialect's operator of that name gives {own!r}"
    return None if compared else f"{name!r} could not be called with numbers, to check it"


def _attempt(function: Callable[..., Any], point: list[float]) -> float | None:
    """With numbers; and if it cannot take those, with arrays."""
    for arguments in point, [np.array([x]) for x in point]:
        try:
            with np.errstate(all="ignore"):
                result = np.asarray(function(*arguments))
            return None if np.iscomplexobj(result) else float(result.item())
        except ArithmeticError:
            return None
        except Exception:  # the user's own code, which may fail in any way
            continue
    return None


def to_prefix(
    trees: Sequence[Sequence[Any]], read: Callable[[Any], tuple[int, float]]
) -> tuple[Integers, Floats, Integers]:
    """`read` gives a node's code and value."""
    lengths = np.fromiter(map(len, trees), np.int64, len(trees))
    nodes: Iterable[Any] = itertools.chain.from_iterable(trees)
    pairs = np.fromiter(itertools.chain.from_iterable(map(read, nodes)), np.float64)
    used = np.arange(lengths.max(initial=0)) < lengths[:, None]
    codes, values = np.zeros(used.shape, np.int64), np.zeros(used.shape)
    codes[used], values[used] = pairs[::2], pairs[1::2]
    return codes, values, lengths
