"""Finds the formulas that a population has more than once, as selection leaves many."""

import numpy as np

from ptxexpr.ir.program import MAX_ARITY, Integers, Nodes, Program
from ptxexpr.jit.loops import Loop, helper


def first_duplicates(program: Program) -> Integers:
    """For each formula, the first that has the same nodes, bit for bit. That may be itself."""
    nodes, count = program.nodes, len(program)
    table, firsts = np.full(2 << count.bit_length(), -1, np.int64), np.empty(count, np.int64)
    _match.over(program.size)(nodes, nodes.values.view(np.int64), table, firsts)
    return firsts


@Loop
def _match(nodes: Nodes, bits: Integers, table: Integers, firsts: Integers) -> None:
    mask = len(table) - 1
    for formula in range(len(firsts)):
        mixed = 0
        for node in range(nodes.starts[formula], nodes.starts[formula + 1]):
            own = int(nodes.codes[node]) ^ bits[node] ^ bits[node] >> 21 ^ bits[node] >> 42
            mixed = (mixed * 4099 + (own & 0x7FFFFFFF)) & 0x7FFFFFFF
        at = (mixed * 0x9E3779B1 >> 24) & mask
        while table[at] >= 0 and not _are_alike(nodes, bits, table[at], formula):
            at = (at + 1) & mask
        if table[at] < 0:
            table[at] = formula
        firsts[formula] = table[at]


@helper
def _are_alike(nodes: Nodes, bits: Integers, one: int, other: int) -> bool:
    codes, operands, _, starts = nodes
    shift = starts[other] - starts[one]
    if starts[other + 1] - starts[one + 1] != shift:
        return False
    for node in range(starts[one], starts[one + 1]):
        if codes[node] != codes[node + shift] or bits[node] != bits[node + shift]:
            return False
        for i in range(MAX_ARITY):
            if operands[node, i] != operands[node + shift, i]:
                return False
    return True
