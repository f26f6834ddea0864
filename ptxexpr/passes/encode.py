"""Source to bytecode: every pass in turn, and for a large population on several threads."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.ir import Integers, Macro, Nodes, Program, shares
from ptxexpr.jit.loops import Loop
from ptxexpr.passes.bytecode import MOST_WORDS, Assembly, Bytecode, assemble, assemble_into
from ptxexpr.passes.differentiate import (
    USUAL_GROWTH,
    Differentiation,
    Wrt,
    differentiate,
    differentiate_into,
)
from ptxexpr.passes.expand import Expansion, bounds, expand, expand_into
from ptxexpr.passes.resolve import Resolution, Resolver, resolve_into
from ptxexpr.passes.simplify import Simplification, simplify, simplify_into

# There is room at the first try for so many words a node, and for so many nodes from powers.
_USUAL_WORDS, _GROWTH = 2, 500


class Encoding(NamedTuple):
    code: Bytecode
    outputs: NDArray[np.int32]  # as `Differentiation` has them


class _Work(NamedTuple):
    nodes: Nodes
    first: int  # of the formulas, which are as many as `assembly` has room for
    expansion: Expansion
    expanded: Nodes  # its formula, read-only as a program's are
    resolution: Resolution
    differentiation: Differentiation
    differentiated: Nodes  # its first formula, with read-only operands as a program's are
    simplification: Simplification
    assembly: Assembly
    ends: Integers  # 0, and the length of the formula in hand
    made: Integers  # the number of words, which is 0 if there was no room, and of slots


def simplified(source: Program, resolver: Resolver) -> Program:
    return simplify(resolver(expand(source)))


def encode(
    program: Program, resolver: Resolver, places: Sequence[int], wrt: Wrt | None = None
) -> Encoding:
    """`places` are the variables' columns."""
    starts, growth = bounds(program), USUAL_GROWTH if wrt else 1
    longest = int(starts[-1] if len(program) < 2 else np.diff(starts).max())
    outputs = np.empty((len(program), wrt.width if wrt else 0), np.int32)

    def prepare(share: tuple[int, int]) -> _Work:
        first, stop = share
        most = growth * longest
        derived = _room_for(wrt, longest, outputs[first:stop]) if wrt else _no_room()
        simplification = Simplification.room_for(most + _GROWTH, most, 1)
        words = _USUAL_WORDS * growth * int(starts[stop] - starts[first] + stop - first)
        assembly = Assembly.room_for(len(simplification.out.codes), stop - first, places, words)
        expansion = _to_expand(program.macros, longest) if program.macros else _no_macros()
        passes = *expansion, resolver.room_for(longest), *derived, simplification, assembly
        return _Work(program.nodes, first, *passes, *np.zeros((2, 2), np.int64))

    def finish(work: _Work) -> Bytecode:
        if work.made[0] and not work.simplification.lacks_powers():
            return work.assembly.finish(*work.made.tolist())
        part = resolver(expand(program.between(work.first, work.first + len(work.assembly.starts))))
        part = differentiate(part, wrt, work.differentiation.outputs) if wrt else part
        return assemble(simplify(part), places)

    calls = _encode.each(growth * program.size, shares(starts, growth), lambda s: (prepare(s),))
    return Encoding(Bytecode.join([finish(work) for (work,) in calls]), outputs)


def _to_expand(macros: tuple[Macro, ...], longest: int) -> tuple[Expansion, Nodes]:
    """As `_Work` has them."""
    work = Expansion.room_for(macros, longest, longest, 1)
    return work, Nodes(*map(_read_only, work.out))


@functools.cache
def _no_macros() -> tuple[Expansion, Nodes]:
    return _to_expand((), 0)


def _read_only(array: Any) -> Any:
    (view := array.view()).setflags(write=False)
    return view


def _room_for(
    wrt: Wrt | None, longest: int, outputs: NDArray[np.int32]
) -> tuple[Differentiation, Nodes]:
    """As `_Work` has them."""
    work = Differentiation.room_for(wrt, longest, USUAL_GROWTH * longest + _GROWTH, outputs)
    operands = _read_only(work.out.operands)
    return work, work.out._replace(operands=operands, starts=work.out.starts[:2])


@functools.cache
def _no_room() -> tuple[Differentiation, Nodes]:
    return _room_for(None, 0, np.empty((0, 0), np.int32))


@Loop
def _encode(work: _Work) -> None:
    """Each formula goes through every pass before the next, so their memory stays in cache."""
    base, expansion, expanded, resolution, differentiation, differentiated = work[1:7]
    simplification, assembly, ends, made = work[7:]
    columns, opcodes, facts, words, literals, starts, counts = assembly
    size = most_slots = 0
    for formula in range(len(starts)):
        nodes = work.nodes
        first, stop = nodes.starts[base + formula], nodes.starts[base + formula + 1]
        if len(expansion.out.codes):
            nodes, first, stop = expanded, 0, expand_into(nodes, base + formula, expansion, 0)
        ends[1], operands = stop - first, nodes.operands[first:stop]
        written = Nodes(nodes.codes[first:stop], operands, nodes.values[first:stop], ends)
        resolve_into(written, resolution)
        resolved = Nodes(resolution.out_codes, operands, resolution.out_values, ends)
        if len(differentiation.out.codes):
            if not differentiate_into(resolved, differentiation, formula):
                return
            resolved = differentiated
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
