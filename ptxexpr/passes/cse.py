"""Eliminates common subexpressions (CSE) across the formulas of a population.

They are chosen from a sample of the formulas, since counting them in all would take longer than it
saves. Each is computed once into a new data column, and `substitute` makes every formula read that
column.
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
    ValueGraph,
    find,
    intern,
    remapped_operands,
    set_node,
)

_ARITY = tuple(ARITY)
_LOAD_COST = 10.0  # of reading a subexpression's column, in instructions per row
_STORE_COST = 40.0  # of writing it, likewise
_MIN_SAVING_FRACTION = 1e-3  # of the total work, that a column must save to be worth its cache use
_MAX_COST = 1e6  # a shared operand counts once per use, so costs could grow exponentially


class CommonSubexpressions(NamedTuple):
    """Holds the chosen subexpressions, in the form in which `substitute` looks them up."""

    graph: ValueGraph  # the subexpressions and everything that they depend on
    variables: Integers  # by graph node: the variable whose column holds its value, or -1
    columns: int

    @staticmethod
    def of(subexpressions: Program) -> "CommonSubexpressions":
        """Index simplified subexpressions. Their columns are numbered after the variables."""
        graph, nodes = _merged_graph(subexpressions)
        variables, first = np.full(graph.counts[SIZE], -1), len(subexpressions.variables)
        variables[nodes[subexpressions.nodes.starts[1:] - 1]] = first + np.arange(
            len(subexpressions)
        )
        return CommonSubexpressions(graph, variables, len(subexpressions))


NO_CSE = CommonSubexpressions(ValueGraph.allocate(0), np.empty(0, np.int64), 0)


def choose(sample: Program, scale: float, costs: Floats, max_count: int) -> Program:
    """Return up to `max_count` subexpressions that save the most work, as a program.

    `sample` is simplified, and stands for `scale` times as many formulas. `costs` is each
    operator's cost in instructions per row, by code.
    """
    graph, nodes = _merged_graph(sample)
    size = graph.counts[SIZE]
    uses, gains = np.bincount(nodes + 1, minlength=size + 1)[1:], np.zeros(size)
    least = _STORE_COST + _MIN_SAVING_FRACTION * scale * float(costs[sample.nodes.codes].sum())
    _estimate_savings(graph, uses, scale, least, costs, np.zeros((size, 2)), gains)
    best = np.flatnonzero(gains > 0)
    best = best[np.argsort(-gains[best], kind="stable")[:max_count]]

    # Cut a formula that contains each one just after it. `simplify` drops the dead nodes.
    occurrence = np.empty(size + 1, np.int64)
    occurrence[nodes] = np.arange(len(nodes))
    firsts = sample.nodes.starts[sample.owners(occurrence[best])]
    return simplify(sample.runs(firsts, occurrence[best] + 1 - firsts))


def _merged_graph(program: Program) -> tuple[ValueGraph, Indices]:
    """Merge all formulas into one value graph; return it, and each IR node's node in it.

    An IR node that depends on a parameter cannot be shared, and maps to -1.
    """
    graph, moved = ValueGraph.allocate(program.size + 1), np.empty(program.size, np.int32)
    _join(program.nodes, graph, moved)
    return graph, moved


@Loop
def _join(nodes: Nodes, graph: ValueGraph, remap: Indices) -> None:
    for formula in range(len(nodes.starts) - 1):
        start = nodes.starts[formula]
        for index in range(start, nodes.starts[formula + 1]):
            code, remap[index] = int(nodes.codes[index]), -1
            a, b, c = remapped_operands(nodes, index, remap, start)
            if code not in (PARAMETER, NUMBER) and _has_all_operands(code, a, b, c):
                remap[index] = intern(graph, code, a, b, c, nodes.values[index])


@helper
def _has_all_operands(code: int, a: int, b: int, c: int) -> bool:
    return (a >= 0) + (b >= 0) + (c >= 0) == _ARITY[code]


# The columns of `node_info`: the cost of computing a node, and how many of its uses lie inside a
# subexpression that has already been chosen.
_COST, _COVERED_USES = range(2)


@Loop
def _estimate_savings(
    graph: ValueGraph,
    uses: Integers,
    scale: float,
    min_saving: float,
    costs: Floats,
    node_info: Floats,
    gains: Floats,
) -> None:
    """Fill `gains` with each node's estimated saving in instructions per row, less `min_saving`."""
    nodes = graph.nodes
    for node in range(len(uses)):
        cost = costs[nodes[node, OP]]
        for i in range(_ARITY[nodes[node, OP]]):
            cost += node_info[nodes[node, A + i], _COST]
        node_info[node, _COST] = min(cost, _MAX_COST)
    for node in range(len(uses) - 1, -1, -1):
        covered = min(node_info[node, _COVERED_USES], uses[node])
        if uses[node] - covered > 1:  # do not extrapolate from the first use
            cost, expected = node_info[node, _COST], (uses[node] - covered - 1) * scale + 1
            gains[node] = expected * (cost - _LOAD_COST) - cost - min_saving
        for i in range(_ARITY[nodes[node, OP]]):
            node_info[nodes[node, A + i], _COVERED_USES] += (
                float(uses[node]) if gains[node] > 0 else covered
            )


@helper
def substitute(graph: ValueGraph, cse: CommonSubexpressions, matches: Indices) -> None:
    """Replace each common subexpression in `graph` by its variable. `matches` is scratch."""
    nodes = graph.nodes
    for node in range(graph.counts[SIZE]):
        code, a, b, c = nodes[node, OP], nodes[node, A], nodes[node, B], nodes[node, C]
        x, y, z = (
            matches[a] if a >= 0 else -1,
            matches[b] if b >= 0 else -1,
            matches[c] if c >= 0 else -1,
        )
        matches[node] = -1
        if _has_all_operands(code, x, y, z):
            matches[node], _ = find(cse.graph, code, x, y, z, graph.bits[node])
        if matches[node] >= 0 and cse.variables[matches[node]] >= 0:
            graph.values[node] = cse.variables[matches[node]]
            set_node(graph, node, VARIABLE, -1, -1, -1)
        else:
            set_node(graph, node, code, a, b, c)  # recompute its Sethi-Ullman number
