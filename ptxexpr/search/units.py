"""Brings columns of any magnitude near 1 for the search, and formulas back to the user's units."""

from typing import NamedTuple

import numpy as np

from ptxexpr.ir.program import Floats
from ptxexpr.search.expressions import Expr, Free, map_leaves

_MAX_ROWS = 1024
_NARROW = 0.02  # of its size: a column that spreads less is centred


class Units(NamedTuple):
    """Says that the search sees (column - offset)/scale. Both are round decimal numbers."""

    offsets: list[float]
    scales: list[float]

    @staticmethod
    def of(X: Floats, tolerated: float, rng: np.random.Generator) -> "Units":
        """Leave alone the columns whose size is within a factor `tolerated` of 1."""
        X = X[:_MAX_ROWS]
        middles, spreads = np.median(X, axis=0), np.ptp(X, axis=0)
        with np.errstate(all="ignore"):
            steps = 10 ** np.floor(np.log10(spreads))
            is_narrow = (spreads > 0) & (spreads < _NARROW * np.abs(middles))
            offsets = np.where(is_narrow, np.floor(X.min(axis=0) / steps) * steps, 0)
            powers = np.log10(np.quantile(np.abs(X - offsets), 0.7, axis=0))
        is_kept = ~np.isfinite(powers) | (np.abs(powers) <= np.log10(tolerated))
        powers = np.where(is_kept, 0, np.floor(powers + rng.uniform(0.2, 0.7)))
        return Units(offsets.tolist(), [float(f"1e{power:.0f}") for power in powers])

    @staticmethod
    def same(X: Floats) -> "Units":
        return Units([0.0] * X.shape[1], [1.0] * X.shape[1])

    def apply(self, X: Floats) -> Floats:
        return np.asarray((X - self.offsets) / self.scales)

    def to_user(self, expression: Expr) -> Expr:
        def convert(column: int) -> Expr:
            offset, scale = self.offsets[column], self.scales[column]
            shifted = ("add", column, Free(-offset)) if offset else column
            return ("mul", Free(1 / scale), shifted) if scale != 1 else shifted

        return map_leaves(lambda leaf: convert(leaf) if type(leaf) is int else leaf, expression)

    def from_user(self, expression: Expr) -> Expr:
        def convert(column: int) -> Expr:
            offset, scale = self.offsets[column], self.scales[column]
            scaled = ("mul", Free(scale), column) if scale != 1 else column
            return ("add", scaled, Free(offset)) if offset else scaled

        return map_leaves(lambda leaf: convert(leaf) if type(leaf) is int else leaf, expression)
