"""States what a search is to find."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr import Dataset
from ptxexpr.api.dialect import DialectLike
from ptxexpr.errors import OptionError
from ptxexpr.search.expressions import Operators
from ptxexpr.search.grammar import Grammar

DEFAULT_OPERATORS = "add", "sub", "mul", "div", "pow", "sqrt", "exp", "log", "sin", "cos"
_ODDS = {"add": 4, "sub": 4, "mul": 6, "div": 5, "pow": 2.5, "sqrt": 1.5}  # any other has 1
_MAX_SIZE = 200  # which keeps the recursion over expressions shallow
_FEATURE_SIZE = 13


class Problem(NamedTuple):
    """Holds finite float64 arrays on the host, and what the formulas may be made of."""

    X: NDArray[Any]  # (rows, columns)
    y: NDArray[Any]  # (rows,)
    weights: NDArray[Any] | None  # 0 or more, and not all 0
    names: tuple[str, ...]
    operators: tuple[str, ...]
    dialect: DialectLike
    max_size: int
    loss: object
    delta: float | None


class Rows(NamedTuple):
    X: NDArray[Any]
    y: NDArray[Any]
    weights: NDArray[Any]

    def take(self, chosen: Any) -> "Rows":
        return Rows(self.X[chosen], self.y[chosen], self.weights[chosen])

    def on(self, device: str | None, dtype: str) -> Dataset:
        weights = None if (self.weights == 1).all() else self.weights
        return Dataset(self.X, self.y, weights, dtype=dtype, device=device)


def distinct_rows(problem: Problem) -> Rows:
    """Drop rows of weight 0, merge equal ones, and shuffle the rest by their hashes.

    So neither the order of the rows nor whether a weight stands for repeats affects a search.
    """
    weights = np.ones(len(problem.y)) if problem.weights is None else problem.weights
    table = np.column_stack([problem.X, problem.y])[weights > 0] + 0.0
    hashes = np.zeros(len(table), np.uint64)
    for column in table.T.view(np.uint64):
        hashes = (hashes ^ column ^ (column >> 32)) * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> 29
    table, weights = table[order := hashes.argsort(kind="stable")], weights[weights > 0][order]
    firsts = np.flatnonzero(np.r_[True, (table[1:] != table[:-1]).any(axis=1)])
    X = np.ascontiguousarray(table[firsts, :-1])
    return Rows(X, table[firsts, -1], np.add.reduceat(weights, firsts))


class Language(NamedTuple):
    """Holds what a problem's formulas are made of, in each form that the search needs."""

    operators: Operators
    trees: Grammar
    features: Grammar  # of shorter trees
    odds: dict[str, float]  # of the operators, by tag

    @staticmethod
    def of(problem: Problem) -> "Language":
        def grammar(operators: Any, max_size: int) -> Grammar:
            return Grammar(
                operators, len(problem.names), max_size=max_size, dialect=problem.dialect
            )

        names = grammar(problem.operators, problem.max_size).operators
        if problem.max_size > _MAX_SIZE:
            raise OptionError(f"max_size must be at most {_MAX_SIZE}, not {problem.max_size}")
        operators = Operators(names, problem.dialect)
        odds = {tag: _ODDS.get(tag, 1.0) for tag in operators.tags}
        by_name = {name: odds[tag] for name, tag in zip(names, operators.tags, strict=True)}
        grammars = grammar(by_name, problem.max_size), grammar(by_name, _FEATURE_SIZE)
        return Language(operators, *grammars, odds)

    @property
    def has_lines(self) -> bool:
        """Tell whether a tree can be given a slope and an intercept."""
        return "add" in self.operators and "mul" in self.operators
