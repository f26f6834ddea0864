"""Source to bytecode: every pass in turn, and for a large population on several threads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ptxexpr.ir import Integers, Nodes, Program, shares
from ptxexpr.jit.loops import Loop
from ptxexpr.passes.bytecode import MOST_WORDS, Assembly, Bytecode, assemble, assemble_into
from ptxexpr.passes.expand import expand
from ptxexpr.passes.resolve import Resolution, Resolver, resolve_into
from ptxexpr.passes.simplify import Simplification, simplify, simplify_into

# There is room at the first try for so many words a node, and for so many nodes from powers.
_USUAL_WORDS, _GROWTH = 2, 500


class _Work(NamedTuple):
    nodes: Nodes
    first: int  # of the formulas, which are as many as `assembly` has room for
    resolution: Resolution
    simplification: Simplification
    assembly: Assembly
    ends: Integers  # 0, and the length of the formula in hand
    made: Integers  # the number of words, which is 0 if there was no room, and of slots


def simplified(source: Program, resolver: Resolver) -> Program:
    return simplify(resolver(expand(source)))


def encode(source: Program, resolver: Resolver, places: Sequence[int]) -> Bytecode:
    """`places` are the variables' columns."""
    program = expand(source)
    longest, starts = program.longest(), program.nodes.starts

    def prepare(share: tuple[int, int]) -> _Work:
        first, stop = share
        simplification = Simplification.room_for(longest + _GROWTH, longest, 1)
        words = _USUAL_WORDS * int(starts[stop] - starts[first] + stop - first)
        assembly = Assembly.room_for(len(simplification.out.codes), stop - first, places, words)
        ends, made = np.zeros((2, 2), np.int64)
        return _Work(
            program.nodes, first, resolver.room_for(longest), simplification, assembly, ends, made
        )

    def finish(work: _Work) -> Bytecode:
        if work.made[0] and not work.simplification.lacks_powers():
            return work.assembly.finish(*work.made.tolist())
        part = program.between(work.first, work.first + len(work.assembly.starts))
        return assemble(simplified(part, resolver), places)

    calls = _encode.each(program.size, shares(starts), lambda share: (prepare(share),))
    return Bytecode.join([finish(work) for (work,) in calls])


@Loop
def _encode(work: _Work) -> None:
    """Each formula goes through every pass before the next, so their memory stays in cache."""
    nodes, base, resolution, simplification, assembly, ends, made = work
    columns, opcodes, facts, words, literals, starts, counts = assembly
    size = most_slots = 0
    for formula in range(len(starts)):
        first, stop = nodes.starts[base + formula], nodes.starts[base + formula + 1]
        ends[1], operands = stop - first, nodes.operands[first:stop]
        written = Nodes(nodes.codes[first:stop], operands, nodes.values[first:stop], ends)
        resolve_into(written, resolution)
        resolved = Nodes(resolution.out_codes, operands, resolution.out_values, ends)
        if not simplify_into(resolved, simplification):
            return
        if size + MOST_WORDS * simplification.out.starts[1] + 2 > len(words):
            return
        start = starts[formula : formula + 1]
        rest = Assembly(columns, opcodes, facts, words[size:], literals[size:], start, counts)
        length, slots = assemble_into(simplification.out, rest)
        starts[formula] += size
        size, most_slots = size + length - 1, max(most_slots, slots)  # over the closing word
    made[0], made[1] = size + 1 if size else 0, most_slots
