"""Simplifies formulas: constant folding, algebraic rewrites, value numbering and scheduling.

A formula is evaluated as written, so an identity is used only if it holds for every input, NaN, the
infinities and both zeros included: x*1 is x, but x + 0, x*0 and x - x all stay.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.ir.program import ARITY, CODE, LITERAL, OUT_OF_SPACE, Indices, Nodes, Program, join
from ptxexpr.jit.loops import Loop, helper, read_only
from ptxexpr.ops.powers import MAX_EXPONENT, SHORT_EXPONENTS, expand_power
from ptxexpr.passes.rewrites import expands, is_invertible, rewrite
from ptxexpr.passes.tracing import trace
from ptxexpr.passes.value_numbering import (
    OP,
    SIZE,
    A,
    ValueGraph,
    clear,
    fold_or_intern,
    intern,
    remapped_operands,
    schedule,
)

_ADD, _SUB, _MUL, _DIV, _NEG = (CODE[name] for name in ("add", "sub", "mul", "div", "neg"))
_POW, _RE, _LOG, _LOGBASE = (CODE[name] for name in ("pow", "re", "log", "logbase"))
_TIMES, _CHAIN = CODE["times"], CODE["chain"]
_ARITY = tuple(ARITY)
_SHORT_EXPONENTS = tuple(map(float, SHORT_EXPONENTS))
# Past this graph size, a power whose expansion is long calls pow instead.
_MAX_NODES_TO_EXPAND = 200_000
# The exponents of the default power table. Tracing all 2,048 that can be expanded would take a
# second, so a call that meets another one extends the table for itself and runs again.
_COMMON_EXPONENTS = frozenset([*range(-16, 17), *(n + 0.5 for n in range(-5, 5))]) - {0}
# Spare nodes in a graph, so that a formula with many powers seldom has to be run again.
HEADROOM = 256
_MAX_REWRITE_NODES = 3  # that `_rewrite` turns one node into
_MISSING_POWER = -2  # returned in place of a node


class PowerTable(NamedTuple):
    """Holds x**e as a formula of multiplications, for some whole and half exponents e."""

    bodies: Nodes
    # Each exponent's formula in `bodies`, or -1. The key is 2·(exponent + LARGEST_EXPONENT).
    body_index: NDArray[np.int32]
    margin: int  # the most graph nodes that simplifying one node can add


@functools.cache
def _power(exponent: float) -> Nodes:
    [nodes] = trace(lambda x: expand_power(x, float(exponent)), 1)
    return Program.of([nodes], ["x"]).nodes


@functools.lru_cache(maxsize=32)
def _power_table(exponents: frozenset[float]) -> PowerTable:
    ordered = sorted(exponents)
    body_index = np.full(4 * MAX_EXPONENT + 1, -1, np.int32)
    keys = [int(2 * (exponent + MAX_EXPONENT)) for exponent in ordered]
    body_index[keys] = range(len(keys))
    bodies = join([_power(exponent) for exponent in ordered])
    margin = int(np.diff(bodies.starts).max(initial=_MAX_REWRITE_NODES))
    return PowerTable(bodies.frozen(), read_only(body_index), margin)


class SimplifyScratch(NamedTuple):
    """Holds the simplifier's power table and one thread's working memory."""

    powers: PowerTable
    missed: NDArray[np.bool_]  # by key: set for each power that was needed and is not in `powers`
    graph: ValueGraph
    remap: Indices  # input node -> graph node; after the formula's entries, those of a power's body

    @staticmethod
    def allocate(
        max_nodes: int, times: int = 1, powers: PowerTable | None = None, headroom: int = HEADROOM
    ) -> "SimplifyScratch":
        """Allocate for formulas of up to `max_nodes` nodes. A retry raises `times` to get more."""
        powers = powers or _power_table(_COMMON_EXPONENTS)
        graph = ValueGraph.allocate(times * (max_nodes + 2 * powers.margin + headroom))
        return SimplifyScratch(
            powers,
            np.zeros(len(powers.body_index), np.bool_),
            graph,
            np.empty(len(graph.values) + powers.margin, np.int32),
        )

    def extended_powers(self) -> PowerTable | None:
        """Return the power table plus the powers that a run missed, or None if it missed none."""
        if 1 not in self.missed.tobytes():
            return None
        keys = np.flatnonzero(self.missed | (self.powers.body_index >= 0))
        return _power_table(frozenset((keys / 2 - MAX_EXPONENT).tolist()))


def simplify(program: Program) -> Program:
    """Simplify every formula. Names must already be resolved, and macros inlined."""
    powers = None
    times = 1
    while True:
        work = SimplifyScratch.allocate(program.longest(), times, powers)
        out = Nodes.allocate(times * program.size + len(work.graph.values), len(program))
        fits = _simplify(program.nodes, work, out)
        extended = work.extended_powers()
        if fits and not extended:
            return program.with_nodes(out.trimmed())
        times, powers = times if fits else 2 * times, extended or powers


@Loop
def _simplify(nodes: Nodes, work: SimplifyScratch, out: Nodes) -> bool:
    """Write the simplified formulas to `out`; return False if a buffer was too small."""
    for formula in range(len(nodes.starts) - 1):
        start, base = nodes.starts[formula], out.starts[formula]
        root, _ = build_graph(nodes, start, nodes.starts[formula + 1] - start, work)
        if root == OUT_OF_SPACE or base + work.graph.counts[SIZE] > len(out.codes):
            return False
        out.starts[formula + 1] = base + schedule(work.graph, root, work.remap, out, base)
    return True


@helper
def build_graph(nodes: Nodes, start: int, length: int, work: SimplifyScratch) -> tuple[int, bool]:
    """Build one formula's value graph.

    Return its root, or OUT_OF_SPACE; and whether the table had every power that it needed.
    """
    powers, _, graph, remap = work
    clear(graph)
    node, has_powers = OUT_OF_SPACE, True
    for index in range(start, start + length):
        if max(graph.counts[SIZE] + powers.margin, length) >= len(graph.values):
            return OUT_OF_SPACE, has_powers
        code, node = int(nodes.codes[index]), -1
        a, b, c = remapped_operands(nodes, index, remap, 0)
        if code == _POW:
            node = _expand_power(work, a, b, length)
            has_powers = has_powers and node != _MISSING_POWER
        if node < 0:
            if a >= 0:
                code, a, b = _rewrite(graph, code, a, b, c)
            node = a if code == _RE else fold_or_intern(graph, code, a, b, c, nodes.values[index])
        remap[index - start] = node
    return node, has_powers


@helper
def _literal_value(graph: ValueGraph, node: int) -> float:
    """Return a literal's value, or NaN for any other node."""
    return graph.values[node] if node >= 0 and graph.nodes[node, OP] == LITERAL else math.nan


@helper
def _rewrite(graph: ValueGraph, code: int, a: int, b: int, c: int) -> tuple[int, int, int]:
    """Return (code, a, b) of a cheaper or more accurate operation, or of the same one.

    The identity operator `re` means that the result is node `a` itself.
    """
    nodes, left, right = graph.nodes, _literal_value(graph, a), _literal_value(graph, b)
    if code == _TIMES and (is_invertible(left) or is_invertible(right)):
        code = _MUL
    # Hoist negations out of the product, where they may cancel.
    if code == _TIMES and _NEG in (nodes[a, OP], nodes[b, OP]):
        negated = (nodes[a, OP] == _NEG) != (nodes[b, OP] == _NEG)
        product = fold_or_intern(graph, code, _strip_neg(graph, a), _strip_neg(graph, b), -1, 0.0)
        return _NEG if negated else _RE, product, -1
    if code == _CHAIN and right == 1 and _literal_value(graph, c) == 1:
        return _RE, a, -1
    code, a, b = _rewrite_literals(graph, code, a, b, c)
    if code == _LOGBASE:  # so that the logarithm of a constant folds
        a = fold_or_intern(graph, _LOG, a, -1, -1, 0.0)
        b = fold_or_intern(graph, _LOG, b, -1, -1, 0.0)
        code, a, b = _rewrite_literals(graph, _DIV, a, b, c)

    if code == _NEG and nodes[a, OP] == _NEG:
        return _RE, int(nodes[a, A]), -1
    if code == _ADD and nodes[b, OP] == _NEG:
        return _SUB, a, int(nodes[b, A])
    if code == _ADD and nodes[a, OP] == _NEG:
        return _SUB, b, int(nodes[a, A])
    return code, a, b


@helper
def _rewrite_literals(graph: ValueGraph, code: int, a: int, b: int, c: int) -> tuple[int, int, int]:
    """Apply `rewrite` to graph nodes."""
    left, right = _literal_value(graph, a), _literal_value(graph, b)
    code, first, new_right = rewrite(code, left, right, graph.nodes[a, OP] == LITERAL)
    if right == right and new_right != right:
        b = intern(graph, LITERAL, -1, -1, -1, new_right)
    if _ARITY[code] == 1:
        return code, a if first == 0 else b if first == 1 else c, -1
    return code, a, b


@helper
def _strip_neg(graph: ValueGraph, node: int) -> int:
    return int(graph.nodes[node, A]) if graph.nodes[node, OP] == _NEG else node


@helper
def _expand_power(work: SimplifyScratch, base: int, exponent: int, remap_base: int) -> int:
    """Inline the multiplications for a whole or half power, and return the resulting node.

    Return -1 if the power is to stay a call to pow, or _MISSING_POWER if the table lacks it.
    `remap_base` is the index of the first unused entry of `remap`.
    """
    powers, missed, graph, remap = work
    left, right = _literal_value(graph, base), _literal_value(graph, exponent)
    if not expands(left, right):
        return -1
    if graph.counts[SIZE] > _MAX_NODES_TO_EXPAND and right not in _SHORT_EXPONENTS:
        return -1
    key = int(2 * (right + MAX_EXPONENT))
    if powers.body_index[key] < 0:
        missed[key] = True
        return _MISSING_POWER

    bodies, body, node = powers.bodies, powers.body_index[key], base
    remap[remap_base] = base
    for index in range(bodies.starts[body] + 1, bodies.starts[body + 1]):
        a, b, c = remapped_operands(bodies, index, remap, remap_base)
        node = fold_or_intern(graph, int(bodies.codes[index]), a, b, c, bodies.values[index])
        remap[remap_base + index - bodies.starts[body]] = node
    return node
