"""Trace formulas over sympy expressions, for those that no single operator computes.

The result is a graph of `Shared` items, which `from_sympy` writes once each.
"""

import struct
from typing import Any, TypeAlias

from ptxexpr.ir.program import CODE, LITERAL
from ptxexpr.ops.machine import OperatorMachine, Real

Expr: TypeAlias = Any
Tokens: TypeAlias = bytes  # zero or more packed (code, value) pairs, in prefix order
# A unit of pending work: tokens, a subexpression, a `Shared`, or a tuple of items in prefix order.
Item: TypeAlias = Any

token = struct.Struct("qd").pack


class Shared:
    """Wraps an item that is written at its first use, and referred to at the others."""

    __slots__ = ("item",)

    def __init__(self, item: Item) -> None:
        self.item = item


class _Tracer(OperatorMachine[Item]):
    def constant(self, value: float) -> Item:
        return token(LITERAL, value)

    def library(self, name: str, *operands: Item) -> Item:
        return Shared((token(CODE[name], 0), *operands))


_TRACER = _Tracer()


def traced(expr: Expr) -> Real:
    """Return a real expression as a value whose arithmetic builds a graph."""
    return Real(_TRACER, Shared(expr))


def constant(value: float) -> Real:
    return Real(_TRACER, _TRACER.constant(value))
