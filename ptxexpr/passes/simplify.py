"""Folds constants, shares equal subexpressions and puts the nodes in evaluation order.

A formula is evaluated as written, so an identity is used only if it holds for every input, NaN,
the infinities and both zeros included: x*1 is x, but x + 0, x*0 and x - x all stay.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.ir.program import ARITY, CODE, LITERAL, OUT_OF_SPACE, Indices, Nodes, Program, join
from ptxexpr.jit.loops import Loop, helper, read_only
from ptxexpr.ops.powers import LARGEST_EXPONENT, SHORT_EXPONENTS, multiply_out
from ptxexpr.passes.tracing import trace
from ptxexpr.passes.value_numbering import (
    OP,
    SIZE,
    A,
    Graph,
    apply,
    clear,
    intern,
    operands_of,
    schedule,
)

_ADD, _SUB, _MUL, _DIV, _NEG = (CODE[name] for name in ("add", "sub", "mul", "div", "neg"))
_POW, _EXP, _RE, _WHERE = (CODE[name] for name in ("pow", "exp", "re", "where"))
_LOG, _LOG2, _LOG10, _LOGBASE = (CODE[name] for name in ("log", "log2", "log10", "logbase"))
_TIMES, _CHAIN = CODE["times"], CODE["chain"]
_ARITY = tuple(ARITY)
_SHORT = tuple(map(float, SHORT_EXPONENTS))
# Once a formula is very large, the long powers call pow.
_MOST_NODES_TO_EXPAND = 200_000
# The exponents of the default power table. Tracing all 2,048 that can be expanded would take a
# second, so a call that meets another one extends the table for itself and runs again.
_COMMON_EXPONENTS = frozenset([*range(-16, 17), *(n + 0.5 for n in range(-5, 5))]) - {0}
# Spare nodes in a graph, so that a formula with many powers seldom has to be run again.
HEADROOM = 256
_LONGEST_REWRITE = 3
_LACKING = -2
# Between these, a number and its reciprocal are normal in float32.
_LEAST_ORDINARY, _MOST_ORDINARY = 2.0**-126, 2.0**125
_FRACTION = 2**52 - 1  # those bits of a float64


class PowerTable(NamedTuple):
    """Holds x**e as a formula of multiplications, for some whole and half exponents e."""

    bodies: Nodes
    places: NDArray[np.int32]  # by key: 2·(exponent + LARGEST_EXPONENT). -1 if not among them.
    margin: int  # the most nodes that one of a formula's becomes


@functools.cache
def _power(exponent: float) -> Nodes:
    [nodes] = trace(lambda x: multiply_out(x, float(exponent)), 1)
    return Program.of([nodes], ["x"]).nodes


@functools.lru_cache(maxsize=32)
def _power_table(exponents: frozenset[float]) -> PowerTable:
    ordered = sorted(exponents)
    places = np.full(4 * LARGEST_EXPONENT + 1, -1, np.int32)
    places[[int(2 * (exponent + LARGEST_EXPONENT)) for exponent in ordered]] = range(len(ordered))
    bodies = join([_power(exponent) for exponent in ordered])
    margin = int(np.diff(bodies.starts).max(initial=_LONGEST_REWRITE))
    return PowerTable(bodies.frozen(), read_only(places), margin)


class Simplification(NamedTuple):
    powers: PowerTable
    wanted: NDArray[np.bool_]  # set, by key, for the powers that it lacked
    graph: Graph
    moved: Indices  # the graph's node for each of the formula's, and then of a power's

    @staticmethod
    def allocate(
        longest: int, times: int = 1, powers: PowerTable | None = None, headroom: int = HEADROOM
    ) -> "Simplification":
        powers = powers or _power_table(_COMMON_EXPONENTS)
        graph = Graph.allocate(times * (longest + 2 * powers.margin + headroom))
        return Simplification(
            powers,
            np.zeros(len(powers.places), np.bool_),
            graph,
            np.empty(len(graph.values) + powers.margin, np.int32),
        )

    def extended_powers(self) -> PowerTable | None:
        """Return the power table plus the powers that a run missed, or None if it missed none."""
        if 1 not in self.wanted.tobytes():
            return None
        keys = np.flatnonzero(self.wanted | (self.powers.places >= 0))
        return _power_table(frozenset((keys / 2 - LARGEST_EXPONENT).tolist()))


def simplify(program: Program) -> Program:
    """`program` must be resolved, and have no macros."""
    powers = None
    run, times = _simplify.over(program.size), 1
    while True:
        work = Simplification.allocate(program.longest(), times, powers)
        out = Nodes.allocate(times * program.size + len(work.graph.values), len(program))
        fits = run(program.nodes, work, out)
        extended = work.extended_powers()
        if fits and not extended:
            return program.with_nodes(out.trimmed())
        times, powers = times if fits else 2 * times, extended or powers


@Loop
def _simplify(nodes: Nodes, work: Simplification, out: Nodes) -> bool:
    """Returns whether there was room."""
    for formula in range(len(nodes.starts) - 1):
        start, base = nodes.starts[formula], out.starts[formula]
        root, _ = build(nodes, start, nodes.starts[formula + 1] - start, work)
        if root == OUT_OF_SPACE or base + work.graph.counts[SIZE] > len(out.codes):
            return False
        out.starts[formula + 1] = base + schedule(work.graph, root, work.moved, out, base)
    return True


@helper
def build(nodes: Nodes, start: int, length: int, work: Simplification) -> tuple[int, bool]:
    """Makes one formula's graph. Gives its root or NO_ROOM, and whether it had all the powers."""
    powers, _, graph, moved = work
    clear(graph)
    node, whole = OUT_OF_SPACE, True
    for at in range(start, start + length):
        if max(graph.counts[SIZE] + powers.margin, length) >= len(graph.values):
            return OUT_OF_SPACE, whole
        code, node = int(nodes.codes[at]), -1
        a, b, c = operands_of(nodes, at, moved, 0)
        if code == _POW:
            node = _multiply_out(work, a, b, length)
            whole = whole and node != _LACKING
        if node < 0:
            if a >= 0:
                code, a, b = _rewrite(graph, code, a, b, c)
            node = a if code == _RE else apply(graph, code, a, b, c, nodes.values[at])
        moved[at - start] = node
    return node, whole


@helper
def _known(graph: Graph, node: int) -> float:
    """A literal's value, and NaN for anything else."""
    return graph.values[node] if node >= 0 and graph.nodes[node, OP] == LITERAL else math.nan


@helper
def _rewrite(graph: Graph, code: int, a: int, b: int, c: int) -> tuple[int, int, int]:
    """A cheaper or more accurate operation, or the same one. `re` of a node is that node."""
    nodes, left, right = graph.nodes, _known(graph, a), _known(graph, b)
    if code == _TIMES and (_is_ordinary(left) or _is_ordinary(right)):
        code = _MUL
    if code == _TIMES and _NEG in (nodes[a, OP], nodes[b, OP]):  # outwards, where signs cancel
        flips = (nodes[a, OP] == _NEG) != (nodes[b, OP] == _NEG)
        product = apply(graph, code, _unsigned(graph, a), _unsigned(graph, b), -1, 0.0)
        return _NEG if flips else _RE, product, -1
    if code == _CHAIN and right == 1 and _known(graph, c) == 1:
        return _RE, a, -1
    if code == _DIV and _is_ordinary(right) and not graph.bits[b] & _FRACTION:  # a power of 2
        code, right = _MUL, 1 / right
        b = intern(graph, LITERAL, -1, -1, -1, right)
    if code == _MUL and (abs(left) == 1 or abs(right) == 1):
        sign, a = (left, b) if abs(left) == 1 else (right, a)
        code, b = _RE if sign > 0 else _NEG, -1

    if code == _NEG and nodes[a, OP] == _NEG:
        return _RE, int(nodes[a, A]), -1
    if code == _ADD and nodes[b, OP] == _NEG:
        return _SUB, a, int(nodes[b, A])
    if code == _ADD and nodes[a, OP] == _NEG:
        return _SUB, b, int(nodes[a, A])
    if code == _POW and left == math.e:  # as a power of the rounded e, it would be x/2 ULP off
        return _EXP, b, -1
    if code == _POW and right == 0:
        return _RE, intern(graph, LITERAL, -1, -1, -1, 1.0), -1
    if code == _LOGBASE and right in (2.0, 10.0):
        return _LOG2 if right == 2 else _LOG10, a, -1
    if code == _LOGBASE:  # so that the logarithm of a constant folds
        return _DIV, apply(graph, _LOG, a, -1, -1, 0.0), apply(graph, _LOG, b, -1, -1, 0.0)
    if code == _WHERE and nodes[a, OP] == LITERAL:
        return _RE, b if left != 0 else c, -1
    return code, a, b


@helper
def _unsigned(graph: Graph, node: int) -> int:
    return int(graph.nodes[node, A]) if graph.nodes[node, OP] == _NEG else node


@helper
def _is_ordinary(value: float) -> bool:
    return _LEAST_ORDINARY <= abs(value) < _MOST_ORDINARY


@helper
def _multiply_out(work: Simplification, base: int, exponent: int, spare: int) -> int:
    """The node for a whole or half power; -1 where pow is to be called; or _LACKING.

    `spare` is where the unused part of `moved` begins.
    """
    powers, wanted, graph, moved = work
    left, right = _known(graph, base), _known(graph, exponent)
    if not 0 < abs(right) <= LARGEST_EXPONENT or 0 < abs(left) < math.inf:
        return -1
    if int(2 * right) != 2 * right:
        return -1
    if graph.counts[SIZE] > _MOST_NODES_TO_EXPAND and right not in _SHORT:
        return -1
    key = int(2 * (right + LARGEST_EXPONENT))
    if powers.places[key] < 0:
        wanted[key] = True
        return _LACKING

    bodies, place, node = powers.bodies, powers.places[key], base
    moved[spare] = base
    for at in range(bodies.starts[place] + 1, bodies.starts[place + 1]):
        a, b, c = operands_of(bodies, at, moved, spare)
        node = apply(graph, int(bodies.codes[at]), a, b, c, bodies.values[at])
        moved[spare + at - bodies.starts[place]] = node
    return node
