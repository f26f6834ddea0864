"""Defines a population in the form that a search breeds it: a row of prefix nodes for each tree.

The shapes do not depend on the contents, so a GPU can take such a population from its arrays to
its scores while the host knows nothing of its formulas.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

from ptxexpr.ir.program import Macro


class Trees(NamedTuple):
    """Holds checked trees, as dense arrays that are all on the host or all on one GPU.

    Whatever follows a tree's size in its row is uninitialised. So is the row of a malformed tree,
    which is NaN to every consumer.
    """

    codes: Any  # (trees, width) in uint8: operators, macros, VARIABLE, LITERAL and NUMBER
    values: Any  # (trees, width) in float32 or float64: a column's number, or a number
    sizes: Any  # (trees,) in int32, from 1 to the width
    numbers: Any  # (trees,) in int32: the count of NUMBERs, or a negative error code
    details: Any  # (trees, 3) in float64: for the message about a malformed tree


class Grammar(NamedTuple):
    """Bounds what a population's trees may hold. A search has the same one in every generation."""

    codes: frozenset[int]  # of the operators and macros that may occur
    macros: tuple[Macro, ...]


class Forest:
    """Holds trees, what the host knows of them, and what has been derived from them."""

    def __init__(self, trees: Trees, grammar: Grammar) -> None:
        self.trees, self.grammar = trees, grammar
        self.count: int
        self.width: int
        self.count, self.width = trees.codes.shape
        self.derived: dict[Hashable, Any] = {}  # such as bytecode, and copies on other devices
