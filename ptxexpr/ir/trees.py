"""Defines a population in the form that a search breeds it: a row of prefix nodes for each tree.

The shapes do not depend on the contents, so a GPU can take such a population from its arrays to
its scores while the host knows nothing of its formulas.
"""

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ptxexpr.ir.program import Macro, arities
from ptxexpr.util.lazy import lazy

T = TypeVar("T")

ORIGIN = 3  # the detail that is a selected tree's index before any selection


class Trees(NamedTuple):
    """Holds checked trees, as dense arrays that are all on the host or all on one GPU.

    Whatever follows a tree's size in its row is uninitialised. So is the row of a malformed tree,
    which is NaN to every consumer.
    """

    codes: Any  # (trees, width) in uint8: operators, macros, VARIABLE, LITERAL and NUMBER
    values: Any  # (trees, width) in float32 or float64: a column's number, or a number
    sizes: Any  # (trees,) in int32, from 1 to the width
    numbers: Any  # (trees,) in int32: the count of NUMBERs, or a negative error code
    # (trees, 4) in float64: three numbers for the message about a malformed tree, or else first the
    # highest column number plus 1; and then the ORIGIN.
    details: Any


class Grammar(NamedTuple):
    """Bounds what a population's trees may hold. A search has the same one in every generation."""

    codes: frozenset[int]  # of the operators and macros that may occur
    macros: tuple[Macro, ...]

    def __hash__(self) -> int:
        return hash(self.codes)  # which the set caches, while hashing a macro is slow

    @staticmethod
    @functools.lru_cache(maxsize=256)
    def of(codes: frozenset[int], macros: tuple[Macro, ...]) -> "Grammar":
        """Return the one object for these operators."""
        return Grammar(codes, macros)


@functools.lru_cache(maxsize=256)
def most_leaves(grammar: Grammar, nodes: int) -> int:
    """Bound the leaves of a tree that has at most so many nodes."""
    arity = int(arities(grammar.macros)[list(grammar.codes)].max(initial=1))
    return 1 + (nodes - 1) * (arity - 1) // arity


class Counts(NamedTuple):
    """Holds `Trees.sizes` and `Trees.numbers` on the host, in any signed type."""

    sizes: NDArray[Any]
    numbers: NDArray[Any]


class Derived(dict[type, dict[Hashable, Any]]):
    """Caches what has been made from a forest, such as bytecode, in a table for each type."""

    def of(self, kind: type[T]) -> dict[Hashable, T]:
        return self.setdefault(kind, {})


class Forest:
    """Holds trees, what the host knows of them, and what has been derived from them."""

    replayed = False  # whether a CUDA graph writes the trees, which then change at each replay
    code: Derived | None = None  # what calls have derived from trees on the host, for later calls

    def __init__(self, trees: Trees, grammar: Grammar, counts: Counts | None = None) -> None:
        """Wrap trees from `backends.forests.allocate`."""
        self.trees, self.grammar = trees, grammar
        self.count: int
        self.width: int
        self.count, self.width = trees.codes.shape
        on_host = isinstance(trees.codes, np.ndarray)
        self.ordinal: int | None = None if on_host else trees.codes.device  # of their GPU
        # Known from the start or never, so that no shape depends on what was called before.
        self.counts = Counts(trees.sizes, trees.numbers) if on_host else counts
        self.derived = Derived()

    @lazy
    def max_column(self) -> int:
        """Return the highest column number in use, or -1. The trees must be on the host."""
        return columns_needed(*self.trees[-2:]) - 1


def columns_needed(numbers: NDArray[np.int32], details: NDArray[np.float64]) -> int:
    """Return the highest column number of any well-formed tree, plus 1."""
    counts = details[:, 0]
    return int((counts if numbers.min(initial=0) >= 0 else counts[numbers >= 0]).max(initial=0))
