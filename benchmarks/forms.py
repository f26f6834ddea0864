"""The standard trees in the forms that searches hold them in."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

import ptxexpr as px
from benchmarks import workloads
from benchmarks.workloads import Tree

OPERATORS = [*workloads.BINARY, *workloads.UNARY]
_CODES = {"x": px.VARIABLE, "c": px.CONSTANT} | {name: i for i, name in enumerate(OPERATORS)}
_SIGNS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}


def prefix_arrays(trees: Sequence[Tree]) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[str]]:
    """The arguments of `Population.from_prefix`, in NumPy's default types."""
    formulas = [workloads.prefix(tree) for tree in trees]
    lengths = np.array([len(nodes) for nodes in formulas])
    codes = np.zeros((len(trees), lengths.max()), np.int64)
    values = np.zeros(codes.shape)
    for i, nodes in enumerate(formulas):
        codes[i, : len(nodes)] = [_CODES[node[0]] for node in nodes]
        values[i, : len(nodes)] = [node[1] if len(node) > 1 else 0 for node in nodes]
    return codes, values, lengths, OPERATORS


def expression(tree: Tree) -> Any:
    """As sympy builds it, with its usual simplifications."""
    import sympy

    op, *children = tree
    if op in ("x", "c"):
        return sympy.Symbol(f"x{children[0]}") if op == "x" else sympy.Float(children[0])
    return (_SIGNS.get(op) or getattr(sympy, op))(*map(expression, children))
