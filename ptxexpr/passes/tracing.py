"""Traces a Python function of `Real` values, such as a power or a partial derivative, into IR."""

from collections.abc import Callable

from ptxexpr.ir.program import CODE, LITERAL, VARIABLE, Node
from ptxexpr.ops.machine import Operand, OperatorMachine, Real


class _Tracer(OperatorMachine[int]):
    def __init__(self, arity: int) -> None:
        self.nodes: list[Node] = [(VARIABLE, (), index) for index in range(arity)]

    def constant(self, value: float) -> int:
        self.nodes.append((LITERAL, (), value))
        return len(self.nodes) - 1

    def library(self, name: str, *operands: int) -> int:
        self.nodes.append((CODE[name], operands, 0))
        return len(self.nodes) - 1


def trace(function: Callable[..., Operand | tuple[Operand, ...]], arity: int) -> list[list[Node]]:
    """Return one formula for each of the function's results. Variable i is its argument i."""
    tracer = _Tracer(arity)
    results = function(*(Real(tracer, index) for index in range(arity)))
    roots = [
        result.handle if isinstance(result, Real) else tracer.constant(result)
        for result in (results if isinstance(results, tuple) else [results])
    ]
    return [prune(tracer.nodes, root) for root in roots]


def prune(nodes: list[Node], root: int) -> list[Node]:
    """Drop the nodes that `root` does not depend on, and renumber the rest."""
    live = {root}
    for node in range(root, -1, -1):
        live.update(nodes[node][1] if node in live else ())
    new_index = {node: index for index, node in enumerate(sorted(live))}
    return [
        (code, tuple(new_index[operand] for operand in operands), value)
        for code, operands, value in map(nodes.__getitem__, new_index)
    ]
