"""One formula's nodes without duplicates, as `simplify` builds them, and their evaluation order."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.ir.program import ARITY, CODE, LITERAL, OUTPUT, Indices, Integers, Nodes, put
from ptxexpr.jit.loops import helper
from ptxexpr.passes.const_fold import fold

_ADD, _MUL = CODE["add"], CODE["mul"]
_ARITY = tuple(ARITY)
# The fields of a node. Its need is its Sethi-Ullman number: the registers that it takes, with
# leaves for free. Without sharing that is at most log2(nodes) + 1, however deep the formula is.
OP, A, B, C, _NEED, _PLACE = range(6)
# What `Graph.counts` holds: the nodes of this formula, and those of all before it.
SIZE, _EARLIER = range(2)
_MOST_EARLIER = 2**30


class Graph(NamedTuple):
    nodes: NDArray[np.int32]
    values: NDArray[np.float64]
    bits: Integers  # of the values. As bits, 0.0 and -0.0 differ and NaN equals itself.
    # A hash table of nodes, counted from 1 through all formulas, so that it needs no clearing.
    table: Indices
    counts: Indices

    @staticmethod
    def allocate(nodes: int) -> "Graph":
        values = np.empty(nodes, np.float64)
        return Graph(
            np.empty((nodes, _PLACE + 1), np.int32),
            values,
            values.view(np.int64),
            np.zeros(2 << nodes.bit_length(), np.int32),
            np.zeros(2, np.int32),
        )


@helper
def reset(graph: Graph) -> None:
    """For memory that may hold anything."""
    graph.counts[SIZE] = graph.counts[_EARLIER] = 0
    for at in range(len(graph.table)):
        graph.table[at] = 0


@helper
def clear(graph: Graph) -> None:
    graph.counts[_EARLIER] += graph.counts[SIZE]
    graph.counts[SIZE] = 0
    if graph.counts[_EARLIER] > _MOST_EARLIER:
        reset(graph)


@helper
def find(graph: Graph, code: int, a: int, b: int, c: int, bits: int) -> tuple[int, int]:
    """The node with these contents, or -1; and its place in the table. Unused operands are -1."""
    nodes, table = graph.nodes, graph.table
    earlier, mask = graph.counts[_EARLIER], len(table) - 1
    mixed = code + (a + b) * 4099 + a * b + c * 131 + (bits ^ bits >> 21 ^ bits >> 42)
    at = ((mixed & 0x7FFFFFFF) * 0x9E3779B1 >> 24) & mask
    while table[at] > earlier:
        old = table[at] - earlier - 1
        if nodes[old, OP] == code and graph.bits[old] == bits and nodes[old, C] == c:
            if nodes[old, A] == a and nodes[old, B] == b:
                return old, at
            if code in (_ADD, _MUL) and nodes[old, A] == b and nodes[old, B] == a:
                return old, at
        at = (at + 1) & mask
    return -1, at


@helper
def intern(graph: Graph, code: int, a: int, b: int, c: int, value: float) -> int:
    """The node with these contents, which is added if there is none."""
    new = graph.counts[SIZE]
    graph.values[new] = value
    old, at = find(graph, code, a, b, c, graph.bits[new])
    if old >= 0:
        return old
    graph.table[at], graph.counts[SIZE] = graph.counts[_EARLIER] + new + 1, new + 1
    define(graph, new, code, a, b, c)
    return int(new)


@helper
def define(graph: Graph, node: int, code: int, a: int, b: int, c: int) -> None:
    nodes, need = graph.nodes, 0
    nodes[node, OP], nodes[node, A], nodes[node, B], nodes[node, C] = code, a, b, c
    if a >= 0:
        need = max(nodes[a, _NEED], 1)
        if b >= 0:
            need = max(need, nodes[b, _NEED]) + (nodes[a, _NEED] == nodes[b, _NEED] > 0)
        if c >= 0:
            need = max(need, nodes[c, _NEED]) + (need == nodes[c, _NEED])
    nodes[node, _NEED], nodes[node, _PLACE] = need, -1


@helper
def operands_of(nodes: Nodes, at: int, moved: Indices, base: int) -> tuple[int, int, int]:
    """Of one of a program's nodes, where `moved` has the graph's nodes from `base` on."""
    arity, operands = _ARITY[nodes.codes[at]], nodes.operands
    return (
        moved[base + operands[at, 0]] if arity > 0 else -1,
        moved[base + operands[at, 1]] if arity > 1 else -1,
        moved[base + operands[at, 2]] if arity > 2 else -1,
    )


@helper
def literal(graph: Graph, node: int) -> bool:
    """Whether this operand is known: a literal, or not there."""
    return bool(node < 0 or graph.nodes[node, OP] == LITERAL)


@helper
def apply(graph: Graph, code: int, a: int, b: int, c: int, value: float) -> int:
    """As `share`, but an operator on literals is folded."""
    if a >= 0 and code != OUTPUT and literal(graph, a) and literal(graph, b) and literal(graph, c):
        values = graph.values
        value = fold(code, values[a], values[max(b, 0)], values[max(c, 0)])
        if value != value:  # the sign and payload of a NaN differ between processors
            value = math.nan
        code, a, b, c = LITERAL, -1, -1, -1
    return intern(graph, code, a, b, c, value)


@helper
def schedule(graph: Graph, root: int, stack: Indices, out: Nodes, base: int) -> int:
    """Writes the nodes that are needed from `base` on, and gives their number.

    They go depth first and with the needier operand first, which keeps few values alive at once.
    """
    size = 0
    for node in range(0 if graph.nodes[root, OP] == OUTPUT else root, root + 1):
        if node == root or graph.nodes[node, OP] == OUTPUT:
            size = _schedule(graph, node, stack, out, base, size)
    return size


@helper
def _schedule(graph: Graph, root: int, stack: Indices, out: Nodes, start: int, size: int) -> int:
    nodes, depth = graph.nodes, 0
    stack[0] = root
    while depth >= 0:
        node, waiting, need = stack[depth], -1, -1
        arity = _ARITY[nodes[node, OP]]
        for i in range(arity):
            operand = nodes[node, A + i]
            if nodes[operand, _PLACE] < 0 and nodes[operand, _NEED] > need:
                waiting, need = operand, nodes[operand, _NEED]
        if waiting >= 0:
            depth += 1
            stack[depth] = waiting
            continue
        put(out, start + size, nodes[node, OP], 0, 0, 0, graph.values[node])
        for i in range(arity):
            out.operands[start + size, i] = nodes[nodes[node, A + i], _PLACE]
        nodes[node, _PLACE] = size
        size += 1
        depth -= 1
    return size
