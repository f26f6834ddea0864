"""Folds constants, shares equal subexpressions and puts the nodes in evaluation order.

A formula is evaluated as written, so an identity is used only if it holds for every input, NaN,
the infinities and both zeros included: x*1 is x, but x + 0, x*0 and x - x all stay.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.ir import ARITY, CODE, LITERAL, OUTPUT, Integers, Nodes, Program, join
from ptxexpr.jit.loops import Loop, helper
from ptxexpr.ops.powers import LARGEST_EXPONENT, SHORT_EXPONENTS, multiply_out
from ptxexpr.passes.graph import OP, SIZE, A, Graph, apply, clear, schedule, share
from ptxexpr.passes.tracing import trace

_ADD, _SUB, _MUL, _DIV, _NEG = (CODE[name] for name in ("add", "sub", "mul", "div", "neg"))
_POW, _EXP, _RE, _WHERE = (CODE[name] for name in ("pow", "exp", "re", "where"))
_LOG, _LOG2, _LOG10, _LOGBASE = (CODE[name] for name in ("log", "log2", "log10", "logbase"))
_TIMES = CODE["times"]
_ARITY = tuple(ARITY)
_SHORT = tuple(map(float, SHORT_EXPONENTS))
# A power can become this many nodes. Once a formula is very large, the long ones call pow.
_LONGEST_POWER = 128
_MOST_NODES_TO_EXPAND = 200_000


class _Powers(NamedTuple):
    """Whole and half powers of one variable, multiplied out."""

    bodies: Nodes
    places: NDArray[np.int32]  # by key: 2·(exponent + LARGEST_EXPONENT). -1 if not among them.


@functools.cache
def _power(key: int) -> Nodes:
    [nodes] = trace(lambda x: multiply_out(x, key / 2 - LARGEST_EXPONENT), 1)
    assert len(nodes) <= _LONGEST_POWER
    return Program.of([nodes], ["x"]).nodes


def _powers_for(keys: list[int]) -> _Powers:
    places = np.full(4 * LARGEST_EXPONENT + 1, -1, np.int32)
    places[keys] = range(len(keys))
    return _Powers(join([Nodes.room_for(0, 0), *map(_power, keys)]), places)


# Those that formulas have had so far. Tracing them all would take a second.
_powers = _powers_for([])


class Simplification(NamedTuple):
    powers: _Powers
    wanted: NDArray[np.bool_]  # set, by key, for the powers that it lacked
    graph: Graph
    moved: Integers  # the graph's node for each of the formula's, and then of a power's
    out: Nodes

    @staticmethod
    def room_for(longest: int, nodes: int, formulas: int, room: int = 1) -> "Simplification":
        graph, powers = Graph.room_for(room * (longest + 2 * _LONGEST_POWER)), _powers
        return Simplification(
            powers,
            np.zeros(len(powers.places), np.bool_),
            graph,
            np.empty(len(graph.values) + _LONGEST_POWER, np.int64),
            Nodes.room_for(room * nodes + len(graph.values), formulas),
        )

    def lacks_powers(self) -> bool:
        return 1 in self.wanted.tobytes()


def simplify(program: Program) -> Program:
    """`program` must be resolved, and have no macros."""
    global _powers
    run, room = _simplify.over(program.size), 1
    while True:
        attempt = Simplification.room_for(program.longest(), program.size, len(program), room)
        fits = run(program.nodes, attempt)
        if attempt.lacks_powers():
            _powers = _powers_for(np.flatnonzero(attempt.wanted | (_powers.places >= 0)).tolist())
        elif fits:
            return program.with_nodes(attempt.out.trimmed())
        room *= 1 if fits else 2


@helper
def simplify_into(nodes: Nodes, simplification: Simplification) -> bool:
    """Returns whether there was room."""
    powers, wanted, graph, moved, out = simplification
    for formula in range(len(nodes.starts) - 1):
        start, stop = nodes.starts[formula], nodes.starts[formula + 1]
        clear(graph)
        for at in range(start, stop):
            if max(graph.counts[SIZE] + _LONGEST_POWER, stop - start) >= len(graph.values):
                return False
            code = int(nodes.codes[at])
            a, b, c = _operands(nodes, at, moved, 0)
            node = -1
            if code == OUTPUT:
                node = share(graph, code, a, b, c, nodes.values[at])
            elif code == _POW:
                node = _multiply_out(graph, a, b, powers, wanted, moved, stop - start)
            if node < 0:
                if a >= 0:
                    code, a, b = _rewrite(graph, code, a, b, c)
                node = a if code == _RE else apply(graph, code, a, b, c, nodes.values[at])
            moved[at - start] = node

        done = out.starts[formula]
        if done + graph.counts[SIZE] > len(out.codes):
            return False
        root, size = moved[stop - start - 1], 0
        for node in range(root if nodes.codes[stop - 1] == OUTPUT else 0):
            if graph.nodes[node, OP] == OUTPUT:
                size = schedule(graph, node, moved, out, done, size)
        out.starts[formula + 1] = done + schedule(graph, root, moved, out, done, size)
    return True


_simplify = Loop(simplify_into)


@helper
def _operands(nodes: Nodes, at: int, moved: Integers, base: int) -> tuple[int, int, int]:
    arity, operands = _ARITY[nodes.codes[at]], nodes.operands
    return (
        moved[base + operands[at, 0]] if arity > 0 else -1,
        moved[base + operands[at, 1]] if arity > 1 else -1,
        moved[base + operands[at, 2]] if arity > 2 else -1,
    )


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
    if code == _DIV and _has_exact_reciprocal(right):
        code, right = _MUL, 1 / right
        b = share(graph, LITERAL, -1, -1, -1, right)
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
        return _RE, share(graph, LITERAL, -1, -1, -1, 1.0), -1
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
    """Whether this and its reciprocal are normal numbers in float32."""
    return 2.0**-126 <= abs(value) < 2.0**125


@helper
def _has_exact_reciprocal(value: float) -> bool:
    return _is_ordinary(value) and math.frexp(abs(value))[0] == 0.5


@helper
def _multiply_out(
    graph: Graph,
    base: int,
    exponent: int,
    powers: _Powers,
    wanted: NDArray[np.bool_],
    moved: Integers,
    spare: int,  # where the unused part of `moved` begins
) -> int:
    """The node for a whole or half power; or -1 where pow is to be called."""
    left, right = _known(graph, base), _known(graph, exponent)
    if not 0 < abs(right) <= LARGEST_EXPONENT or 2 * right % 1 != 0 or 0 < abs(left) < math.inf:
        return -1
    if graph.counts[SIZE] > _MOST_NODES_TO_EXPAND and right not in _SHORT:
        return -1
    key = int(2 * (right + LARGEST_EXPONENT))
    if powers.places[key] < 0:
        wanted[key] = True
        return -1

    bodies, place, node = powers.bodies, powers.places[key], base
    moved[spare] = base
    for at in range(bodies.starts[place] + 1, bodies.starts[place + 1]):
        a, b, c = _operands(bodies, at, moved, spare)
        node = apply(graph, int(bodies.codes[at]), a, b, c, bodies.values[at])
        moved[spare + at - bodies.starts[place]] = node
    return node
