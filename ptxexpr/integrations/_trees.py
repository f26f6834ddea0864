"""Reads trees that are lists of Python objects in prefix order, as gplearn's and DEAP's are."""

import builtins
import itertools
import math
import operator
import string
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ptxexpr.api.dialect import Dialect, DialectLike, check_dialect
from ptxexpr.api.evaluation import evaluate
from ptxexpr.api.population import Population
from ptxexpr.errors import FormulaError, PtxExprError
from ptxexpr.frontend.check_prefix import VARIABLE_CODE
from ptxexpr.frontend.dialects import PLAIN, PLAIN_PREFIX
from ptxexpr.frontend.text.reader import macros_of
from ptxexpr.ir.program import LITERAL, MACRO, Floats, Integers

# Function names in math, NumPy, operator and builtins -> operator names, where the two differ.
_ALIASES = {
    "truediv": "div",
    "divide": "div",
    "subtract": "sub",
    "multiply": "mul",
    "negative": "neg",
    "absolute": "abs",
    "not_": "not",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    "equal": "eq",
    "not_equal": "ne",
    **{f"logical_{name}": name for name in ("and", "or", "xor", "not")},
}
# Python's xor is bitwise and its factorial takes no float. NumPy's sinc is scaled by π, and its min
# and max are reductions.
_DIFFERENT_SEMANTICS = operator.xor, math.factorial, np.sinc, np.min, np.max
KNOWN_FUNCTIONS = {
    function: PLAIN.functions[_ALIASES.get(name, name)]
    for name in (*PLAIN.functions, *_ALIASES)
    for module in (math, np, operator, builtins)
    if callable(function := vars(module).get(name)) and function not in _DIFFERENT_SEMANTICS
}
# The arguments at which a function is compared with an operator. They avoid thresholds such as
# 1e-3, so that it does not matter whether a test for one uses < or <=.
_PROBE_MAGNITUDES = (
    0,
    1,
    2,
    0.5,
    *(k * 10.0**n for k in (1.3, 3.1, 7.1) for n in (-30, *range(-13, 13), 30)),
)
_NUM_PROBES = 5000  # random points, for a function of several arguments
_TOLERANCE = 1e-9  # relative


def translate(name: str, function: Any, arity: int, dialect: DialectLike) -> str:
    """Return the name of the dialect's operator that computes the same as a Python function.

    A function of Python's or NumPy's is recognised by identity, unless the user's dialect defines
    `name`. Any other needs an operator called `name`, and must agree with it on many arguments.
    """
    vocabulary = check_dialect(dialect)
    known = next((op for candidate, op in KNOWN_FUNCTIONS.items() if candidate is function), None)
    if known and known.arity == arity and all(macro.name != name for macro in vocabulary.custom):
        # Python's min and max drop a second NaN, and so do those of the dialect for DEAP.
        drops_nan = function in (min, max) and vocabulary.name == "deap"
        return known.name if drops_nan else PLAIN_PREFIX + known.name
    if (same_name := vocabulary.functions.get(name)) is None or same_name.arity != arity:
        problem = f"cannot translate the function {name!r}"
    elif mismatch := _find_mismatch(name, function, arity, dialect):
        problem = f"the function {mismatch}"
    else:
        return name
    signature = f"{name}({', '.join(string.ascii_letters[:arity])})"
    try:
        Dialect({signature: "1"}, base=vocabulary.name)
    except PtxExprError as error:
        raise FormulaError(f"{problem}, and a px.Dialect cannot define it: {error}") from None
    remedy = f"dialect=px.Dialect({{{signature!r}: ...}}, base={vocabulary.name!r})"
    raise FormulaError(f"{problem}; give its formula as {remedy}")


def _find_mismatch(name: str, function: Any, arity: int, dialect: DialectLike) -> str | None:
    """Describe a point at which the function and the operator differ, or return None.

    Points at which the function raises an error or returns a complex number are skipped.
    """
    vocabulary, magnitudes = check_dialect(dialect), [np.array(_PROBE_MAGNITUDES)]
    # Probe both sides of each literal in a macro, as it may be a threshold.
    if (code := vocabulary.functions[name].code) >= MACRO:
        nodes = macros_of(vocabulary)[code - MACRO].body.nodes
        numbers = nodes.values[(nodes.codes == LITERAL) & np.isfinite(nodes.values)]
        magnitudes += [numbers * 0.9999, numbers * 1.0001]
    values, rng = (
        np.concatenate([*magnitudes, *(-each for each in magnitudes)]),
        np.random.default_rng(0),
    )
    points = values[:, None] if arity == 1 else rng.choice(values, (_NUM_PROBES, arity))
    codes, columns = [[0, *[VARIABLE_CODE] * arity]], [[0, *range(arity)]]
    formula = Population.from_prefix(codes, columns, [1 + arity], [name], dialect=dialect)
    [results] = evaluate(formula, points, device="cpu").tolist()
    compared = False
    for point, actual in zip(points.tolist(), results, strict=True):
        if (expected := _attempt(function, point)) is None:
            continue
        compared = True
        both_nan = math.isnan(actual) and math.isnan(expected)
        if not (both_nan or math.isclose(actual, expected, rel_tol=_TOLERANCE, abs_tol=1e-14)):
            call = f"{name}({', '.join(f'{x:g}' for x in point)})"
            return (
                f"{call} is {expected!r}, but the dialect's operator of that name gives {actual!r}"
            )
    return None if compared else f"{name!r} could not be called with numbers, to check it"


def _attempt(function: Callable[..., Any], point: list[float]) -> float | None:
    """Call a function with scalars, or failing that with arrays; return None if it has no value."""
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


def to_arrays(
    trees: Sequence[Sequence[Any]], read: Callable[[Any], tuple[int, float]]
) -> tuple[Integers, Floats, Integers]:
    """Return padded (trees, max_len) codes and values, and the trees' lengths.

    `read` returns one node's code and value.
    """
    lengths = np.fromiter(map(len, trees), np.int64, len(trees))
    nodes: Iterable[Any] = itertools.chain.from_iterable(trees)
    pairs = np.fromiter(itertools.chain.from_iterable(map(read, nodes)), np.float64)
    used = np.arange(lengths.max(initial=1)) < lengths[:, None]
    codes, values = np.zeros(used.shape, np.int64), np.zeros(used.shape)
    codes[used], values[used] = pairs[::2], pairs[1::2]
    return codes, values, lengths
