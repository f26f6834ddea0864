"""Source to bytecode: every pass in turn, and for a large population on several threads."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from ptxexpr.ir import Integers, Nodes, Program, shares
from ptxexpr.jit.loops import Loop, zeros
from ptxexpr.jit.threads import spread
from ptxexpr.passes.bytecode import MOST_WORDS, Assembly, Bytecode, assemble, assemble_into
from ptxexpr.passes.expand import expand
from ptxexpr.passes.resolve import Resolution, Resolver, resolve_into
from ptxexpr.passes.simplify import Simplification, simplify, simplify_into

# There is room at the first try for so many words a node, and for so many nodes from powers.
_USUAL_WORDS, _GROWTH = 2, 500


def simplified(source: Program, resolver: Resolver) -> Program:
    return simplify(resolver(expand(source)))


def encode(source: Program, resolver: Resolver, places: Sequence[int]) -> Bytecode:
    """`places` are the variables' columns."""
    parts = [source.between(*share) for share in shares(source.nodes.starts)]
    return Bytecode.join(spread(partial(_encode_part, resolver, places), parts))


def _encode_part(resolver: Resolver, places: Sequence[int], source: Program) -> Bytecode:
    """In one loop, as each return from one makes a thread queue for the GIL."""
    part = expand(source)
    longest = part.longest()
    simplification = Simplification.room_for(longest + _GROWTH, longest, 1)
    nodes = len(simplification.out.codes)
    assembly = Assembly.room_for(nodes, len(part), places, _USUAL_WORDS * (part.size + len(part)))
    size, slots = _encode.over(part.size)(
        part.nodes, resolver.room_for(longest), simplification, assembly, zeros(2, np.int64)
    )
    if size and not simplification.lacks_powers():
        return assembly.finish(size, slots)
    return assemble(simplified(part, resolver), places)


@Loop
def _encode(
    nodes: Nodes,
    resolution: Resolution,
    simplification: Simplification,
    assembly: Assembly,
    ends: Integers,  # 0, and the length of the formula in hand
) -> tuple[int, int]:
    """As `assemble_into`; or no words, if there was no room.

    Each formula goes through every pass before the next, so the passes' memory stays in cache.
    """
    columns, opcodes, facts, words, literals, starts, counts = assembly
    size = most_slots = 0
    for formula in range(len(starts)):
        first, stop = nodes.starts[formula], nodes.starts[formula + 1]
        ends[1], operands = stop - first, nodes.operands[first:stop]
        written = Nodes(nodes.codes[first:stop], operands, nodes.values[first:stop], ends)
        resolve_into(written, resolution)
        resolved = Nodes(resolution.out_codes, operands, resolution.out_values, ends)
        if not simplify_into(resolved, simplification):
            return 0, 0
        if size + MOST_WORDS * simplification.out.starts[1] + 2 > len(words):
            return 0, 0
        start = starts[formula : formula + 1]
        rest = Assembly(columns, opcodes, facts, words[size:], literals[size:], start, counts)
        length, slots = assemble_into(simplification.out, rest)
        starts[formula] += size
        size, most_slots = size + length - 1, max(most_slots, slots)  # over the closing word
    return size + 1 if size else 0, most_slots
