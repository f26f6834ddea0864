"""Converts the standard trees to prefix arrays and sympy, and fits them with SciPy."""

import operator
import pickle
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

import ptxexpr as px
from benchmarks import workloads
from benchmarks.harness import process_for_each_core
from benchmarks.workloads import Tree

OPERATORS = [*workloads.BINARY, *workloads.UNARY]
_CODES = {"x": px.VARIABLE, "c": px.CONSTANT} | {name: i for i, name in enumerate(OPERATORS)}
_SIGNS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}
_TREES_PER_TASK = 200


def prefix_arrays(trees: Sequence[Tree]) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[str]]:
    """Return the arguments of `Population.from_prefix`, in NumPy's default types."""
    formulas = [workloads.prefix(tree) for tree in trees]
    lengths = np.array([len(nodes) for nodes in formulas])
    codes = np.zeros((len(trees), lengths.max()), np.int64)
    values = np.zeros(codes.shape)
    for i, nodes in enumerate(formulas):
        codes[i, : len(nodes)] = [_CODES[node[0]] for node in nodes]
        values[i, : len(nodes)] = [node[1] if len(node) > 1 else 0 for node in nodes]
    return codes, values, lengths, OPERATORS


def tokens(codes: np.ndarray, values: np.ndarray, lengths: np.ndarray) -> tuple[Any, Any, Any]:
    """Return prefix arrays as a decoder's ids and values, and the `from_tokens` for them."""
    vocabulary = [*OPERATORS, "C", "<eos>", *(f"x{i}" for i in range(workloads.COLUMNS))]
    codes, values = (np.pad(array, ((0, 0), (0, 1))) for array in (codes, values))
    ids = np.where(codes == px.CONSTANT, len(OPERATORS), codes)
    ids[codes == px.VARIABLE] = len(OPERATORS) + 2 + values[codes == px.VARIABLE]
    ids[np.arange(ids.shape[1]) >= lengths[:, None]] = len(OPERATORS) + 1
    options: dict[str, Any] = {"vocabulary": vocabulary, "end": "<eos>", "placeholder": "C"}
    return ids, values, partial(px.Population.from_tokens, **options)


def from_prefix(codes: np.ndarray, values: np.ndarray, lengths: np.ndarray) -> list[Tree]:
    """Return the trees that prefix arrays hold."""

    def read(nodes: Iterator[tuple[int, float]]) -> Tree:
        code, value = next(nodes)
        if code < 0:
            return ("x", int(value)) if code == px.VARIABLE else ("c", value)
        name = OPERATORS[code]
        return (name, *(read(nodes) for _ in range(1 + (name in workloads.BINARY))))

    rows = zip(codes.tolist(), values.tolist(), lengths.tolist(), strict=True)
    return [read(zip(code[:length], value, strict=False)) for code, value, length in rows]


def expression(tree: Tree) -> Any:
    """Build the tree in sympy, with its usual simplifications."""
    import sympy

    op, *children = tree
    if op in ("x", "c"):
        return sympy.Symbol(f"x{children[0]}") if op == "x" else sympy.sympify(children[0])
    return (_SIGNS.get(op) or getattr(sympy, op))(*map(expression, children))


def expressions(trees: Sequence[Tree]) -> list[Any]:
    """Build many trees in sympy, on every core, as each takes milliseconds."""
    import sympy

    if len(trees) <= _TREES_PER_TASK:
        return list(map(expression, trees))
    parts = [trees[i : i + _TREES_PER_TASK] for i in range(0, len(trees), _TREES_PER_TASK)]
    with process_for_each_core() as pool:
        pickles = list(pool.map(_pickled_expressions, parts))
    with sympy.evaluate(False):  # or unpickling would simplify them all over again
        return [each for part in pickles for each in pickle.loads(part)]


def _pickled_expressions(trees: Sequence[Tree]) -> bytes:
    return pickle.dumps(list(map(expression, trees)))


def constants(tree: Tree) -> list[float]:
    return [node[1] for node in workloads.prefix(tree) if node[0] == "c"]


def with_constants(tree: Tree, values: Iterator[Any]) -> Tree:
    """Replace each constant, from the left, with the next of `values`."""
    op, *children = tree
    if op in ("x", "c"):
        return tree if op == "x" else ("c", next(values))
    return (op, *(with_constants(child, values) for child in children))


def least_squares(
    tree: Tree, x: np.ndarray, y: np.ndarray, method: str = "trf", **options: Any
) -> float:
    """Return the MSE at which SciPy's defaults converge, or NaN if they cannot start."""
    from scipy import optimize

    def residuals(values: np.ndarray) -> np.ndarray:
        return workloads.reference(with_constants(tree, iter(values)), x) - y

    with np.errstate(all="ignore"):
        if not ((start := constants(tree)) and np.isfinite(residuals(start)).all()):
            return np.nan
        try:
            return (
                2 * optimize.least_squares(residuals, start, method=method, **options).cost / len(y)
            )
        except ValueError:  # a difference quotient was not finite
            return np.nan
