"""Finds the subexpressions that many of a population's formulas have, to compute them only once.

They are chosen from a sample of the formulas, since counting them in all would take longer than
it saves. Each then becomes a column, and `substitute` puts that in its place in every formula.
"""

from typing import NamedTuple

import numpy as np

from ptxexpr.ir.program import (
    ARITY,
    NUMBER,
    PARAMETER,
    VARIABLE,
    Floats,
    Indices,
    Integers,
    Nodes,
    Program,
)
from ptxexpr.jit.loops import Loop, helper
from ptxexpr.passes.simplify import simplify
from ptxexpr.passes.value_numbering import (
    OP,
    SIZE,
    A,
    B,
    C,
    Graph,
    define,
    find,
    intern,
    operands_of,
)

_ARITY = tuple(ARITY)
# In instructions for a row: to read such a column, and to write it.
_LOAD, _STORE = 10.0, 40.0
_LEAST_SHARE = 1e-3  # of the whole work, which one must save for the cache that it takes
_MOST_COST = 1e6  # as a part that is used twice counts twice


class CommonSubexpressions(NamedTuple):
    graph: Graph  # of the subexpressions and all their parts
    variables: Integers  # for each node, the one that has its value, or -1
    columns: int

    @staticmethod
    def of(subexpressions: Program) -> "CommonSubexpressions":
        """They must be simplified. Their variables follow those that they use."""
        graph, nodes = _joined(subexpressions)
        variables, first = np.full(graph.counts[SIZE], -1), len(subexpressions.variables)
        variables[nodes[subexpressions.nodes.starts[1:] - 1]] = first + np.arange(
            len(subexpressions)
        )
        return CommonSubexpressions(graph, variables, len(subexpressions))


NO_CSE = CommonSubexpressions(Graph.allocate(0), np.empty(0, np.int64), 0)


def choose(sample: Program, scale: float, costs: Floats, most: int) -> Program:
    """Those that save most, from simplified formulas that stand for `scale` times as many.

    `costs` are those of the operators, by code.
    """
    graph, nodes = _joined(sample)
    size = graph.counts[SIZE]
    uses, gains = np.bincount(nodes + 1, minlength=size + 1)[1:], np.zeros(size)
    least = _STORE + _LEAST_SHARE * scale * float(costs[sample.nodes.codes].sum())
    _weigh.over(size)(graph, uses, scale, least, costs, np.zeros((size, 2)), gains)
    best = np.flatnonzero(gains > 0)
    best = best[np.argsort(-gains[best], kind="stable")[:most]]

    # Each is written as the beginning of a formula that has it, of which `simplify` drops the rest.
    places = np.empty(size + 1, np.int64)
    places[nodes] = np.arange(len(nodes))
    firsts = sample.nodes.starts[sample.owners(places[best])]
    return simplify(sample.runs(firsts, places[best] + 1 - firsts))


def _joined(program: Program) -> tuple[Graph, Indices]:
    """One graph for all the formulas; and its node for each of theirs, or -1 for one that depends
    on a parameter."""
    graph, moved = Graph.allocate(program.size + 1), np.empty(program.size, np.int32)
    _join.over(program.size)(program.nodes, graph, moved)
    return graph, moved


@Loop
def _join(nodes: Nodes, graph: Graph, moved: Indices) -> None:
    for formula in range(len(nodes.starts) - 1):
        start = nodes.starts[formula]
        for at in range(start, nodes.starts[formula + 1]):
            code, moved[at] = int(nodes.codes[at]), -1
            a, b, c = operands_of(nodes, at, moved, start)
            if code not in (PARAMETER, NUMBER) and _are_known(code, a, b, c):
                moved[at] = intern(graph, code, a, b, c, nodes.values[at])


@helper
def _are_known(code: int, a: int, b: int, c: int) -> bool:
    return (a >= 0) + (b >= 0) + (c >= 0) == _ARITY[code]


# Of a node: what computing it takes, and how many of its uses are inside one that was chosen.
_COST, _HIDDEN = range(2)


@Loop
def _weigh(
    graph: Graph,
    uses: Integers,
    scale: float,
    least: float,
    costs: Floats,
    facts: Floats,
    gains: Floats,
) -> None:
    nodes = graph.nodes
    for node in range(len(uses)):
        cost = costs[nodes[node, OP]]
        for i in range(_ARITY[nodes[node, OP]]):
            cost += facts[nodes[node, A + i], _COST]
        facts[node, _COST] = min(cost, _MOST_COST)
    for node in range(len(uses) - 1, -1, -1):
        hidden = min(facts[node, _HIDDEN], uses[node])
        if uses[node] - hidden > 1:  # of which one only shows that it exists
            cost, expected = facts[node, _COST], (uses[node] - hidden - 1) * scale + 1
            gains[node] = expected * (cost - _LOAD) - cost - least
        for i in range(_ARITY[nodes[node, OP]]):
            facts[nodes[node, A + i], _HIDDEN] += uses[node] if gains[node] > 0 else hidden


@helper
def substitute(graph: Graph, commons: CommonSubexpressions, same: Indices) -> None:
    """Makes variables of a formula's nodes that are common. `same` is room to work in."""
    nodes = graph.nodes
    for node in range(graph.counts[SIZE]):
        code, a, b, c = nodes[node, OP], nodes[node, A], nodes[node, B], nodes[node, C]
        x, y, z = same[a] if a >= 0 else -1, same[b] if b >= 0 else -1, same[c] if c >= 0 else -1
        same[node] = -1
        if _are_known(code, x, y, z):
            same[node], _ = find(commons.graph, code, x, y, z, graph.bits[node])
        if same[node] >= 0 and commons.variables[same[node]] >= 0:
            graph.values[node] = commons.variables[same[node]]
            define(graph, node, VARIABLE, -1, -1, -1)
        else:
            define(graph, node, code, a, b, c)  # as it may need fewer registers now
