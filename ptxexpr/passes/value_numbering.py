"""Hash-conses one formula's nodes into a DAG (value numbering), and schedules its evaluation."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.ir.program import ARITY, CODE, LITERAL, OUTPUT, Indices, Integers, Nodes, put
from ptxexpr.jit.loops import helper
from ptxexpr.passes.const_fold import fold

_ADD, _MUL, _GUARD = CODE["add"], CODE["mul"], CODE["guard"]
_ARITY = tuple(ARITY)
# The columns of `ValueGraph.nodes`: the operator's code; three operands, -1 if unused; the
# Sethi-Ullman number; and the node's index in the scheduled output, -1 until it has one.
# The Sethi-Ullman number is the registers needed to evaluate the node, with leaves taking none. For
# a tree it is at most log2(nodes) + 1, however deep the tree is.
OP, A, B, C, _REGISTERS, _OUT_INDEX = range(6)
# The entries of `ValueGraph.counts`: the number of nodes in this formula, in all earlier ones, and
# in all that `find` no longer sees.
SIZE, _ID_BASE, _FORGOTTEN = range(3)
_MAX_ID_BASE = 2**30  # the table is reset past this, before its int32 entries can overflow


class ValueGraph(NamedTuple):
    """Holds a DAG in which no two nodes are equal. It is reused from one formula to the next."""

    nodes: NDArray[np.int32]
    values: NDArray[np.float64]
    bits: Integers  # `values` as integers, so that 0.0 and -0.0 differ and NaN equals itself
    # An open-addressing hash table of id_base + node + 1. The entry of a forgotten node counts as
    # empty, so the table needs no clearing between formulas.
    table: Indices
    counts: Indices

    @staticmethod
    def allocate(nodes: int) -> "ValueGraph":
        values = np.empty(nodes, np.float64)
        return ValueGraph(
            np.empty((nodes, _OUT_INDEX + 1), np.int32),
            values,
            values.view(np.int64),
            np.zeros(2 << nodes.bit_length(), np.int32),
            np.zeros(3, np.int32),
        )


@helper
def reset(graph: ValueGraph) -> None:
    """Initialise a graph whose memory may hold anything."""
    graph.counts[SIZE] = graph.counts[_ID_BASE] = graph.counts[_FORGOTTEN] = 0
    for index in range(len(graph.table)):
        graph.table[index] = 0


@helper
def clear(graph: ValueGraph) -> None:
    """Empty the graph for the next formula, in amortised constant time."""
    forget(graph)
    graph.counts[SIZE], graph.counts[_ID_BASE] = 0, graph.counts[_FORGOTTEN]
    if graph.counts[_ID_BASE] > _MAX_ID_BASE:
        reset(graph)


@helper
def forget(graph: ValueGraph) -> None:
    """Share none of the nodes so far with those that are interned later."""
    graph.counts[_FORGOTTEN] = graph.counts[_ID_BASE] + graph.counts[SIZE]


@helper
def find(graph: ValueGraph, code: int, a: int, b: int, c: int, bits: int) -> tuple[int, int]:
    """Return the node with these contents, or -1; and its bucket. Unused operands are -1."""
    nodes, table = graph.nodes, graph.table
    id_base, forgotten, mask = graph.counts[_ID_BASE], graph.counts[_FORGOTTEN], len(table) - 1
    hashed = code + (a + b) * 4099 + a * b + c * 131 + (bits ^ bits >> 21 ^ bits >> 42)
    bucket = ((hashed & 0x7FFFFFFF) * 0x9E3779B1 >> 24) & mask
    while table[bucket] > forgotten:
        old = table[bucket] - id_base - 1
        if nodes[old, OP] == code and graph.bits[old] == bits and nodes[old, C] == c:
            if nodes[old, A] == a and nodes[old, B] == b:
                return old, bucket
            if code in (_ADD, _MUL) and nodes[old, A] == b and nodes[old, B] == a:
                return old, bucket
        bucket = (bucket + 1) & mask
    return -1, bucket


@helper
def intern(graph: ValueGraph, code: int, a: int, b: int, c: int, value: float) -> int:
    """Return the node with these contents, adding it if there is none."""
    new = graph.counts[SIZE]
    graph.values[new] = value
    old, bucket = find(graph, code, a, b, c, graph.bits[new])
    if old >= 0:
        return old
    graph.table[bucket], graph.counts[SIZE] = graph.counts[_ID_BASE] + new + 1, new + 1
    set_node(graph, new, code, a, b, c)
    return int(new)


@helper
def set_node(graph: ValueGraph, node: int, code: int, a: int, b: int, c: int) -> None:
    """Set a node's operator and operands, and compute its Sethi-Ullman number."""
    nodes, registers = graph.nodes, 0
    nodes[node, OP], nodes[node, A], nodes[node, B], nodes[node, C] = code, a, b, c
    if a >= 0:
        registers = max(nodes[a, _REGISTERS], 1)
        if b >= 0:
            registers = max(registers, nodes[b, _REGISTERS]) + (
                nodes[a, _REGISTERS] == nodes[b, _REGISTERS] > 0
            )
        if c >= 0:
            registers = max(registers, nodes[c, _REGISTERS]) + (registers == nodes[c, _REGISTERS])
    nodes[node, _REGISTERS], nodes[node, _OUT_INDEX] = registers, -1


@helper
def remapped_operands(nodes: Nodes, index: int, remap: Indices, base: int) -> tuple[int, int, int]:
    """Return an IR node's operands as graph nodes, looked up in `remap[base:]`; -1 if unused."""
    arity, operands = _ARITY[nodes.codes[index]], nodes.operands
    return (
        remap[base + operands[index, 0]] if arity > 0 else -1,
        remap[base + operands[index, 1]] if arity > 1 else -1,
        remap[base + operands[index, 2]] if arity > 2 else -1,
    )


@helper
def _is_literal(graph: ValueGraph, node: int) -> bool:
    """Return whether an operand is a literal, or is absent and so no obstacle to folding."""
    return bool(node < 0 or graph.nodes[node, OP] == LITERAL)


@helper
def fold_or_intern(graph: ValueGraph, code: int, a: int, b: int, c: int, value: float) -> int:
    """Intern a node, first folding it to a literal if all its operands are literals."""
    result = code  # a copy, so that where `code` is a constant only its own operator is compiled
    if (
        a >= 0
        and code != OUTPUT
        and _is_literal(graph, a)
        and _is_literal(graph, b)
        and _is_literal(graph, c)
    ):
        values = graph.values
        value = fold(code, values[a], values[max(b, 0)], values[max(c, 0)])
        if value != value:  # the sign and payload of a NaN differ between processors
            value = math.nan
        result, a, b, c = LITERAL, -1, -1, -1
    return intern(graph, result, a, b, c, value)


@helper
def schedule(graph: ValueGraph, root: int, stack: Indices, out: Nodes, base: int) -> int:
    """Write the nodes that the root, OUTPUTs and guards need to `out[base:]`; return their number.

    The order is Sethi-Ullman's: depth first, starting with the operand that needs more registers.
    It keeps few values live at once. One loop serves every output, so that a warp stays together.
    """
    nodes, size, depth = graph.nodes, 0, -1
    output = -1 if nodes[root, OP] == OUTPUT else root - 1
    while depth >= 0 or output < root:
        if depth < 0:
            output += 1
            while output < root and nodes[output, OP] not in (OUTPUT, _GUARD):
                output += 1
            depth, stack[0] = 0, output
        node, next_operand, registers = stack[depth], -1, -1
        arity = _ARITY[nodes[node, OP]]
        for i in range(arity):
            operand = nodes[node, A + i]
            if nodes[operand, _OUT_INDEX] < 0 and nodes[operand, _REGISTERS] > registers:
                next_operand, registers = operand, nodes[operand, _REGISTERS]
        if next_operand >= 0:
            depth += 1
            stack[depth] = next_operand
        else:
            put(out, base + size, nodes[node, OP], 0, 0, 0, graph.values[node])
            for i in range(arity):
                out.operands[base + size, i] = nodes[nodes[node, A + i], _OUT_INDEX]
            nodes[node, _OUT_INDEX] = size
            size, depth = size + 1, depth - 1
    return size
