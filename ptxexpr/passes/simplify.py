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
from ptxexpr.ops.powers import SHORT_EXPONENTS, expand_power
from ptxexpr.passes.const_fold import prepare_late
from ptxexpr.passes.rewrites import expands, is_invertible, rewrite
from ptxexpr.passes.tracing import trace
from ptxexpr.passes.value_numbering import (
    OP,
    SIZE,
    A,
    ValueGraph,
    clear,
    fold_or_intern,
    forget,
    intern,
    remapped_operands,
    schedule,
)

_ADD, _SUB, _MUL, _DIV, _NEG = (CODE[name] for name in ("add", "sub", "mul", "div", "neg"))
_POW, _RE, _LOG, _LOGBASE = (CODE[name] for name in ("pow", "re", "log", "logbase"))
_TIMES, _CHAIN = CODE["times"], CODE["chain"]
_TRAP_MUL, _TRAP_DIV, _TRAP_TIMES = (CODE[f"trap_{name}"] for name in ("mul", "div", "times"))
_TRAP_UNDERFLOW, _GUARD = CODE["trap_underflow"], CODE["guard"]
_MIN_NORMAL = float(np.finfo(np.float32).tiny)
_ARITY = tuple(ARITY)
_SQRT, _WHOLE_POWER = CODE["sqrt"], CODE["whole_power"]
# Powers with these exponents are written out as multiplications, which other nodes can share. The
# others become `whole_power`, which has the same bits.
_COMMON_EXPONENTS = sorted({*range(-16, 17), *(n + 0.5 for n in range(-5, 5))} - {0})
_SHORT_EXPONENTS = tuple(map(float, SHORT_EXPONENTS))
_MAX_COMMON = max(_COMMON_EXPONENTS)
_MAX_NODES_TO_EXPAND = 200_000  # past this graph size, only the short ones are written out
# Spare nodes in a graph, so that a formula with many powers seldom has to be run again.
HEADROOM = 256


class PowerTable(NamedTuple):
    """Holds x**e as a formula of multiplications, for the common exponents e."""

    bodies: Nodes
    # Each exponent's formula in `bodies`, or -1. The key is 2·(exponent + _MAX_COMMON).
    body_index: NDArray[np.int32]
    margin: int  # the most graph nodes that simplifying one node can add


@functools.cache
def expanded_power(exponent: float) -> Program:
    """Return x**exponent as a formula of multiplications."""
    return Program.of(trace(lambda x: expand_power(x, float(exponent)), 1), ["x"])


@functools.cache
def _power_table() -> PowerTable:
    body_index = np.full(int(4 * _MAX_COMMON) + 1, -1, np.int32)
    keys = [int(2 * (exponent + _MAX_COMMON)) for exponent in _COMMON_EXPONENTS]
    body_index[keys] = range(len(keys))
    bodies = join([expanded_power(exponent).nodes for exponent in _COMMON_EXPONENTS])
    return PowerTable(bodies.frozen(), read_only(body_index), int(np.diff(bodies.starts).max()))


class SimplifyScratch(NamedTuple):
    """Holds the simplifier's power table and one thread's working memory."""

    powers: PowerTable
    graph: ValueGraph
    remap: Indices  # input node -> graph node; after the formula's entries, those of a power's body

    @staticmethod
    def allocate(max_nodes: int, times: int = 1, headroom: int = HEADROOM) -> "SimplifyScratch":
        """Allocate for formulas of up to `max_nodes` nodes. A retry raises `times` to get more."""
        powers = _power_table()
        graph = ValueGraph.allocate(times * (max_nodes + 2 * powers.margin + headroom))
        return SimplifyScratch(powers, graph, np.empty(len(graph.values) + powers.margin, np.int32))


def simplify(program: Program) -> Program:
    """Simplify every formula. Names must already be resolved, and macros inlined."""
    prepare_late(program.late)
    times = 1
    while True:
        work = SimplifyScratch.allocate(program.longest(), times)
        out = Nodes.allocate(times * program.size + len(work.graph.values), len(program))
        if _simplify(program.nodes, work, out):
            return program.with_nodes(out.trimmed())
        times *= 2


@Loop
def _simplify(nodes: Nodes, work: SimplifyScratch, out: Nodes) -> bool:
    """Write the simplified formulas to `out`; return False if a buffer was too small."""
    for formula in range(len(nodes.starts) - 1):
        start, base = nodes.starts[formula], out.starts[formula]
        root = build_graph(nodes, start, nodes.starts[formula + 1] - start, work)
        if root == OUT_OF_SPACE or base + work.graph.counts[SIZE] > len(out.codes):
            return False
        out.starts[formula + 1] = base + schedule(work.graph, root, work.remap, out, base)
    return True


@helper
def build_graph(nodes: Nodes, start: int, length: int, work: SimplifyScratch) -> int:
    """Build one formula's value graph, and return its root or OUT_OF_SPACE."""
    powers, graph, remap = work
    clear(graph)
    node = OUT_OF_SPACE
    for index in range(start, start + length):
        if max(graph.counts[SIZE] + powers.margin, length) >= len(graph.values):
            return OUT_OF_SPACE
        code, node = int(nodes.codes[index]), -1
        a, b, c = remapped_operands(nodes, index, remap, 0)
        if code == _POW and expands(_literal_value(graph, a), _literal_value(graph, b)):
            code, b, node = _expand_power(work, a, b, length)
        if node < 0:
            if a >= 0:
                code, a, b = _rewrite(graph, code, a, b, c)
            node = a if code == _RE else fold_or_intern(graph, code, a, b, c, nodes.values[index])
        remap[index - start] = node
        # What follows a guard shares nothing. It seldom runs, and it overwrites the outputs' slots.
        if nodes.codes[index] == _GUARD:
            forget(graph)
    return node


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
    is_times = code == _TIMES or (code == _TRAP_TIMES and abs(left) != 1 and abs(right) != 1)
    if is_times and _NEG in (nodes[a, OP], nodes[b, OP]):
        negated = (nodes[a, OP] == _NEG) != (nodes[b, OP] == _NEG)
        product = intern(graph, code, _strip_neg(graph, a), _strip_neg(graph, b), -1, 0.0)
        return _NEG if negated else _RE, product, -1
    if code == _CHAIN and right == 1 and _literal_value(graph, c) == 1:
        return _RE, a, -1
    if code == _TRAP_UNDERFLOW and is_invertible(left):
        return _RE, a, -1
    if code == _ADD and right == 0 and nodes[a, OP] == _TRAP_TIMES:  # which is never -0
        return _RE, a, -1
    if code == _GUARD and _has_tiny_literal(graph):
        return _RE, intern(graph, LITERAL, -1, -1, -1, 0.0), -1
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
    """Apply `rewrite` to graph nodes. An operator that traps is rewritten as the usual one is."""
    left, right = _literal_value(graph, a), _literal_value(graph, b)
    usual = _DIV if code == _TRAP_DIV else _MUL if code in (_TRAP_MUL, _TRAP_TIMES) else code
    new, first, new_right = rewrite(usual, left, right, graph.nodes[a, OP] == LITERAL)
    if new != usual:
        code = _TRAP_MUL if code == _TRAP_DIV and new == _MUL else new
    if right == right and new_right != right:
        b = intern(graph, LITERAL, -1, -1, -1, new_right)
    if _ARITY[code] == 1:
        return code, a if first == 0 else b if first == 1 else c, -1
    return code, a, b


@helper
def _has_tiny_literal(graph: ValueGraph) -> bool:
    """Return whether a literal would underflow in float32, which no operator could then trap."""
    for node in range(graph.counts[SIZE]):
        if 0 < abs(_literal_value(graph, node)) < _MIN_NORMAL:
            return True
    return False


@helper
def _strip_neg(graph: ValueGraph, node: int) -> int:
    return int(graph.nodes[node, A]) if graph.nodes[node, OP] == _NEG else node


@helper
def _expand_power(
    work: SimplifyScratch, base: int, b: int, remap_base: int
) -> tuple[int, int, int]:
    """Inline the multiplications for a common power, whose exponent is node `b`.

    Return (code, b, node): the resulting node, or else -1 and the operation that computes it.
    `remap_base` is the index of the first unused entry of `remap`.
    """
    (bodies, body_index, _), graph, remap = work
    exponent = graph.values[b]
    if exponent == 0.5:
        return _SQRT, -1, -1
    body = body_index[int(2 * (exponent + _MAX_COMMON))] if abs(exponent) <= _MAX_COMMON else -1
    is_too_long = graph.counts[SIZE] > _MAX_NODES_TO_EXPAND and exponent not in _SHORT_EXPONENTS
    # A literal base is 0, infinite or NaN here, so `whole_power` is right for a short exponent too.
    if body < 0 or is_too_long or graph.nodes[base, OP] == LITERAL:
        return _WHOLE_POWER, b, -1
    node = base
    remap[remap_base] = base
    for index in range(bodies.starts[body] + 1, bodies.starts[body + 1]):
        operands = remapped_operands(bodies, index, remap, remap_base)
        node = intern(graph, int(bodies.codes[index]), *operands, bodies.values[index])
        remap[remap_base + index - bodies.starts[body]] = node
    return _WHOLE_POWER, b, node
