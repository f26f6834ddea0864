"""Tells whether formulas stay finite and moderate between the training rows, and just beyond."""

from collections.abc import Sequence
from enum import Enum, auto
from itertools import compress

import numpy as np

import ptxexpr as px
from ptxexpr.ir.program import Floats
from ptxexpr.search.expressions import Expr, nodes
from ptxexpr.search.problem import Language, Rows

_KNOWN, _EXTREMES, _PROBES = 512, 8, 1024  # rows: at random, at each end of y, and made up
_GENTLE = "add", "sub", "mul", "neg", "sqrt", "log", "sin", "cos"  # which make no spike
_BEYOND, _STEEP = 0.15, 0.6  # of a column's range, and of a formula's
_SPIKE = 20  # times its fourth largest value, which a part of a formula may reach
_REACH = 0.1  # of the way to another row, by which a probe may lie on the far side of a row
_MARGIN = 2  # times the range of its predictions, by which a formula may leave that on a probe


class Behaviour(Enum):
    TAME = auto()
    STEEP = auto()  # it changes by much of its range just beyond one end of a column
    WILD = auto()  # it has a pole among the rows, or is not finite or far out on a probe
    SPIKED = auto()  # a part of it is huge on a row or two alone, as if made to fit an outlier


class Probes:
    def __init__(self, rows: Rows, language: Language) -> None:
        X, by_target = rows.X, rows.y.argsort()
        ends = X.argmin(axis=0), X.argmax(axis=0), by_target[:_EXTREMES], by_target[-_EXTREMES:]
        known = X[np.unique(np.concatenate([*ends, np.arange(min(len(X), _KNOWN))]))]
        self._data = px.Dataset(np.vstack([known, _near(known), *_edges(X)]), device="cpu")
        self._known, self._language = len(known), language

    def behaviours(self, expressions: Sequence[Expr]) -> list[Behaviour]:
        found = [Behaviour.TAME] * len(expressions)
        parts = [(at, node) for at, each in enumerate(expressions) for node in nodes(each)]
        spiky = [(at, node) for at, node in parts if type(node) is tuple and node[0] not in _GENTLE]
        divisors = [
            (at, node[2 if node[0] == "div" else 1]) for at, node in spiky if _divides(node)
        ]
        trees = self._language.operators.encode(
            [*expressions, *(node for _, node in divisors + spiky)]
        )
        values = px.evaluate(self._language.trees.read(trees), self._data)
        values, below, inner = np.split(values, np.cumsum([len(expressions), len(divisors)]))
        known, probed, edges = np.split(values, np.cumsum([self._known, _PROBES]), axis=1)
        inside, outside = np.split(edges, 2, axis=1)
        with np.errstate(all="ignore"):
            low, high = known.min(axis=1), known.max(axis=1)
            margin = _MARGIN * (high - low)
            is_near = (probed.min(axis=1) >= low - margin) & (probed.max(axis=1) <= high + margin)
            is_steep = np.abs(outside - inside).max(axis=1) > _STEEP * (high - low)
            sizes = np.sort(np.abs(inner[:, : self._known]), axis=1)
            fourth = sizes[:, -min(4, self._known)]
            is_spiked = (sizes[:, -1] > _SPIKE * fourth) & (self._known >= 2 * _EXTREMES)
        has_pole = (below.min(axis=1) < 0) & (below.max(axis=1) > 0)
        for at in np.flatnonzero(is_steep).tolist():
            found[at] = Behaviour.STEEP
        for at in (
            *np.flatnonzero(~is_near).tolist(),
            *(at for at, _ in compress(divisors, has_pole)),
        ):
            found[at] = Behaviour.WILD
        for at, _ in compress(spiky, is_spiked):
            found[at] = Behaviour.SPIKED
        return found


def _divides(node: Expr) -> bool:
    return bool(
        node[0] == "div" or (node[0] == "pow" and isinstance(node[2], float) and node[2] < 0)
    )


def _edges(X: Floats) -> tuple[Floats, Floats]:
    """Return the rows at each end of each column, and those rows moved outwards along it."""
    inside, columns = X[np.r_[X.argmin(axis=0), X.argmax(axis=0)]], np.arange(X.shape[1])
    low, high, outside = X.min(axis=0), X.max(axis=0), inside.copy()
    step = _BEYOND * (high - low)
    outside[columns, columns] = np.where(
        low >= 0, np.maximum(low - step, low * (1 - _BEYOND)), low - step
    )
    outside[columns + len(columns), columns] = np.where(
        high <= 0, np.minimum(high + step, high * (1 - _BEYOND)), high + step
    )
    return inside, outside


def _near(X: Floats) -> Floats:
    """Make rows between the given ones, and a little beyond. A column of one sign keeps it."""
    rng = np.random.default_rng(0)
    near, far = X[np.arange(_PROBES) % len(X)], X[rng.integers(len(X), size=_PROBES)]
    shares = rng.uniform(-_REACH, 3 * _REACH, near.shape)
    with np.errstate(all="ignore"):
        by_ratio, by_difference = near * (far / near) ** shares, near + shares * (far - near)
    moved = np.where((X > 0).all(axis=0) | (X < 0).all(axis=0), by_ratio, by_difference)
    return np.where(X.min(axis=0) == 0, np.abs(moved), moved)
