"""Tells whether formulas stay finite and moderate between the training rows, and just beyond."""

from collections.abc import Sequence

import numpy as np

import ptxexpr as px
from ptxexpr.search.expressions import Expr, nodes
from ptxexpr.search.likelihood import Floats
from ptxexpr.search.problem import Language, Rows

_KNOWN, _PROBES = 512, 1024  # rows
_REACH = 0.1  # of the way to another row, by which a probe may lie on the far side of a row
_MARGIN = 2  # times the range of its predictions, by which a formula may leave that on a probe


class Probes:
    def __init__(self, rows: Rows, language: Language) -> None:
        table = np.column_stack([rows.X, rows.y])
        known = rows.X[np.r_[table.argmin(axis=0), table.argmax(axis=0), : min(len(table), _KNOWN)]]
        self._data = px.Dataset(np.vstack([known, _near(known)]), device="cpu")
        self._known, self._language = len(known), language

    def are_tame(self, expressions: Sequence[Expr]) -> list[bool]:
        """A divisor that takes both signs has a pole among the rows, even if no probe hits it."""
        divisors = [
            (at, node[2 if node[0] == "div" else 1])
            for at, expression in enumerate(expressions)
            for node in nodes(expression)
            if type(node) is tuple and _divides(node)
        ]
        trees = self._language.operators.encode([*expressions, *(each for _, each in divisors)])
        values = px.evaluate(self._language.trees.read(trees), self._data)
        values, below = np.split(values, [len(expressions)])
        known, probed = np.split(values, [self._known], axis=1)
        with np.errstate(all="ignore"):
            low, high = known.min(axis=1), known.max(axis=1)
            margin = _MARGIN * (high - low)
            is_tame = (probed.min(axis=1) >= low - margin) & (probed.max(axis=1) <= high + margin)
        for (at, _), row in zip(divisors, below, strict=True):
            is_tame[at] &= not row.min() < 0 < row.max()
        return list(map(bool, is_tame))


def _divides(node: Expr) -> bool:
    return bool(
        node[0] == "div" or (node[0] == "pow" and isinstance(node[2], float) and node[2] < 0)
    )


def _near(X: Floats) -> Floats:
    """Make rows between the given ones, and a little beyond. A column of one sign keeps it."""
    rng = np.random.default_rng(0)
    near, far = X[np.arange(_PROBES) % len(X)], X[rng.integers(len(X), size=_PROBES)]
    shares = rng.uniform(-_REACH, 3 * _REACH, near.shape)
    with np.errstate(all="ignore"):
        by_ratio, by_difference = near * (far / near) ** shares, near + shares * (far - near)
    moved = np.where((X > 0).all(axis=0) | (X < 0).all(axis=0), by_ratio, by_difference)
    return np.where(X.min(axis=0) == 0, np.abs(moved), moved)
