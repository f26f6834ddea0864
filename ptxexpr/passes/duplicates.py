"""Finds duplicate formulas in a population. Selection in an evolutionary search leaves many."""

import numpy as np

from ptxexpr.ir.program import MAX_ARITY, Integers, Nodes, Program
from ptxexpr.jit.loops import Loop, helper


def first_duplicates(program: Program) -> Integers:
    """Return, for each formula, the index of the first that is bit-identical; it may be its own."""
    nodes, count = program.nodes, len(program)
    table, firsts = np.full(2 << count.bit_length(), -1, np.int64), np.empty(count, np.int64)
    _match(nodes, nodes.values.view(np.int64), table, firsts)
    return firsts


@Loop
def _match(nodes: Nodes, bits: Integers, table: Integers, firsts: Integers) -> None:
    """Fill `firsts`, with `table` as an open-addressing hash table of formulas; -1 is empty."""
    mask = len(table) - 1
    for formula in range(len(firsts)):
        hashed = 0
        for node in range(nodes.starts[formula], nodes.starts[formula + 1]):
            node_hash = int(nodes.codes[node]) ^ bits[node] ^ bits[node] >> 21 ^ bits[node] >> 42
            hashed = (hashed * 4099 + (node_hash & 0x7FFFFFFF)) & 0x7FFFFFFF
        bucket = (hashed * 0x9E3779B1 >> 24) & mask
        while table[bucket] >= 0 and not _are_equal(nodes, bits, table[bucket], formula):
            bucket = (bucket + 1) & mask
        if table[bucket] < 0:
            table[bucket] = formula
        firsts[formula] = table[bucket]


@helper
def _are_equal(nodes: Nodes, bits: Integers, one: int, other: int) -> bool:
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
