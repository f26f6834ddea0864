"""Holds single formulas as nested tuples, for the few that the search works on one at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from ptxexpr import CONSTANT, FIXED, VARIABLE
from ptxexpr.api.dialect import check_dialect
from ptxexpr.frontend.check_prefix import ARITY, FIXED_CODE, OPCODE, rules_for
from ptxexpr.ir.program import CODE
from ptxexpr.search.arrays import Trees

# A column's number, a float, or a tuple of an operator's tag and its operands.
Expr: TypeAlias = Any

# The operators whose algebra is known. Their names are their tags, unless a dialect replaces them.
KNOWN = "add", "sub", "mul", "div", "neg", "pow", "sqrt", "exp", "log", "sin", "cos"
_TAGS = {CODE[name]: name for name in KNOWN}


class Free(float):
    """Is a number that is fitted. A plain float is fixed."""

    __slots__ = ()


class UnwritableError(Exception):
    """Reports an expression that needs an operator which the search does not have."""


class Operators:
    """Converts between expressions and the prefix arrays of some operators."""

    def __init__(self, names: Sequence[str], dialect: Any) -> None:
        table = rules_for(tuple(names), check_dialect(dialect), None).table[-FIXED_CODE:]
        self.arities: list[int] = table[:, ARITY].tolist()
        self.tags = [
            _TAGS.get(opcode, f"@{name}")
            for name, opcode in zip(names, table[:, OPCODE].tolist(), strict=True)
        ]
        self.codes = {tag: code for code, tag in enumerate(self.tags)}

    def __contains__(self, tag: str) -> bool:
        return tag in self.codes

    def decode(self, trees: Trees) -> list[Expr]:
        def parse(nodes: Iterator[tuple[int, float]]) -> Expr:
            code, value = next(nodes)
            if code < 0:
                return int(value) if code == VARIABLE else value if code == FIXED else Free(value)
            return self.tags[code], *[parse(nodes) for _ in range(self.arities[code])]

        rows = zip(trees.codes.tolist(), trees.values.tolist(), strict=True)
        return [parse(zip(*row, strict=True)) for row in rows]

    def encode(self, expressions: Sequence[Expr], width: int | None = None) -> Trees:
        """Return arrays that are so wide, or else as wide as the largest expression."""
        codes, values, lengths, table = list[int](), list[float](), list[int](), self.codes

        def write(node: Expr) -> None:
            kind = type(node)
            if kind is tuple:
                codes.append(table[node[0]])
                values.append(0)
                for operand in node[1:]:
                    write(operand)
            else:
                codes.append(VARIABLE if kind is int else CONSTANT if kind is Free else FIXED)
                values.append(node)

        for expression in expressions:
            first = len(codes)
            write(expression)
            lengths.append(len(codes) - first)
        shape = len(lengths), width or max(lengths, default=1)
        trees = Trees(np.full(shape, CONSTANT, np.int8), np.zeros(shape), np.array(lengths, "i4"))
        used = in_use(trees)
        trees.codes[used], trees.values[used] = codes, values
        return trees

    def subtrees(self, trees: Trees, which: Any, starts: Any) -> Trees:
        """Cut out the subtrees that begin at `starts` in the trees `which`."""
        width = trees.codes.shape[1]
        places = np.minimum(starts[:, None] + np.arange(width), width - 1)
        codes, values = trees.codes[which[:, None], places], trees.values[which[:, None], places]
        surplus = np.array([*self.arities, 0, 0, 0])[codes] - 1  # leaves count from the end
        return Trees(codes, values, (surplus.cumsum(axis=1) < 0).argmax(axis=1).astype("i4") + 1)


def in_use(trees: Trees) -> Any:
    """Mark the elements that are nodes, and not padding."""
    return np.arange(trees.codes.shape[1]) < trees.lengths[:, None]


def take(trees: Trees, chosen: Any) -> Trees:
    return Trees(trees.codes[chosen], trees.values[chosen], trees.lengths[chosen])


def join(parts: Sequence[Trees], width: int) -> Trees:
    """Put the trees that have at most `width` nodes into one set of arrays."""
    parts = [
        take(part, part.lengths <= width) if part.codes.shape[1] > width else part for part in parts
    ]
    lengths, first = np.concatenate([part.lengths for part in parts]), 0
    shape = len(lengths), width
    joined = Trees(np.full(shape, CONSTANT, np.int8), np.zeros(shape), lengths.astype("i4"))
    for codes, values, _ in parts:
        where = np.s_[first : first + len(codes), : codes.shape[1]]
        joined.codes[where], joined.values[where] = codes[:, :width], values[:, :width]
        first += len(codes)
    return joined


def nodes(expression: Expr) -> list[Expr]:
    """List the subtrees in prefix order."""
    found, pending = [], [expression]
    while pending:
        found.append(node := pending.pop())
        if type(node) is tuple:
            pending += node[:0:-1]
    return found


def size(expression: Expr) -> int:
    return 1 + sum(map(size, expression[1:])) if type(expression) is tuple else 1


def constants(expression: Expr) -> list[Free]:
    return [node for node in nodes(expression) if type(node) is Free]


def map_leaves(change: Callable[[Any], Expr], expression: Expr) -> Expr:
    """Replace each leaf, from left to right."""
    if type(expression) is not tuple:
        return change(expression)
    return expression[0], *[map_leaves(change, operand) for operand in expression[1:]]


def with_constants(expression: Expr, numbers: Sequence[float]) -> Expr:
    """Replace the `Free` numbers by these, which are fixed unless they are `Free` too."""
    given = iter(numbers)
    return map_leaves(lambda leaf: next(given) if type(leaf) is Free else leaf, expression)


def replaced(expression: Expr, place: int, new: Expr) -> Expr:
    """Replace the subtree at a place in prefix order."""
    if place == 0:
        return new
    at, place = 1, place - 1
    while place >= (skipped := size(expression[at])):
        at, place = at + 1, place - skipped
    return *expression[:at], replaced(expression[at], place, new), *expression[at + 1 :]


def combined(tag: str, first: Expr, *others: Expr) -> Expr:
    """Join expressions by a binary operator, from the left."""
    for other in others:
        first = tag, first, other
    return first
