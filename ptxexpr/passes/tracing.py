"""Writes the IR of a function of `Real` values, such as a power or a partial derivative."""

from collections.abc import Callable

from ptxexpr.ir.program import CODE, LITERAL, VARIABLE, Node
from ptxexpr.ops.machine import Machine, Operand, Primitive, Real


class _Tracer(Machine[int]):
    def __init__(self, arity: int) -> None:
        self.nodes: list[Node] = [(VARIABLE, (), place) for place in range(arity)]

    def constant(self, value: float) -> int:
        self.nodes.append((LITERAL, (), value))
        return len(self.nodes) - 1

    def primitive(self, name: Primitive, *operands: int) -> int:
        return self.library(name, *operands)

    def library(self, name: str, *operands: int) -> int:
        self.nodes.append((CODE[name], operands, 0))
        return len(self.nodes) - 1


def trace(function: Callable[..., Operand | tuple[Operand, ...]], arity: int) -> list[list[Node]]:
    """A formula for each result. Its variables are the places of the arguments."""
    tracer = _Tracer(arity)
    results = function(*(Real(tracer, place) for place in range(arity)))
    roots = [
        result.handle if isinstance(result, Real) else tracer.constant(result)
        for result in (results if isinstance(results, tuple) else [results])
    ]
    return [_needed(tracer.nodes, root) for root in roots]


def _needed(nodes: list[Node], root: int) -> list[Node]:
    needed = {root}
    for node in range(root, -1, -1):
        needed.update(nodes[node][1] if node in needed else ())
    places = {node: place for place, node in enumerate(sorted(needed))}
    return [
        (code, tuple(places[operand] for operand in operands), value)
        for code, operands, value in map(nodes.__getitem__, places)
    ]
