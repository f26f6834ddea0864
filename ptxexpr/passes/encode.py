"""Source to bytecode: every pass in turn, and for a large population on several threads."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.ir import NO_ROOM, Macro, Nodes, Program, shares
from ptxexpr.jit.loops import Loop, converge, helper
from ptxexpr.passes.assemble import MOST_WORDS, Assembly, Target, assemble_into, compact
from ptxexpr.passes.bytecode import Bytecode
from ptxexpr.passes.commons import NO_COMMONS, Commons, substitute
from ptxexpr.passes.differentiate import (
    MARGIN,
    Differentiation,
    Wrt,
    differentiate_into,
)
from ptxexpr.passes.expand import Expansion, bounds, expand, expand_into
from ptxexpr.passes.graph import schedule
from ptxexpr.passes.resolve import Resolution, Resolver, resolve_into
from ptxexpr.passes.simplify import Simplification, build, simplify

# There is room at the first try for so many words a node.
_USUAL_WORDS = 2


class Recipe(NamedTuple):
    """What bytecode depends on besides the formulas."""

    resolver: Resolver
    places: tuple[int, ...]  # the variables' columns, and then the common subexpressions'
    wrt: Wrt | None = None
    commons: Commons = NO_COMMONS

    @property
    def growth(self) -> int:
        return self.wrt.growth if self.wrt else 1


class Encoding(NamedTuple):
    code: Bytecode
    outputs: NDArray[np.int32]  # as `differentiate` fills them


class Bench(NamedTuple):
    """The passes' tables, and the memory in which one thread takes a formula through them."""

    expansion: Expansion
    resolution: Resolution
    written: Nodes
    differentiation: Differentiation
    derived: Nodes  # empty unless it differentiates
    simplification: Simplification
    simple: Nodes
    assembly: Assembly

    @staticmethod
    def room_for(macros: tuple[Macro, ...], recipe: Recipe, longest: int, times: int = 1) -> Bench:
        """`longest` is with its macros written out. It is `times` the usual room."""
        most = times * recipe.growth * longest
        simplification = Simplification.room_for(most, times)
        nodes = len(simplification.graph.values)
        return Bench(
            Expansion.room_for(macros, longest),
            recipe.resolver.resolution,
            Nodes.room_for(longest, 0),
            Differentiation.room_for(recipe.wrt, longest),
            Nodes.room_for(most + MARGIN if recipe.wrt else 0, 0),
            simplification,
            Nodes.room_for(nodes, 0),
            Assembly.room_for(nodes, recipe.places),
        )


def simplified(source: Program, resolver: Resolver) -> Program:
    return simplify(resolver(expand(source)))


def encode(program: Program, recipe: Recipe) -> Encoding:
    starts, growth = bounds(program), recipe.growth
    longest = int(starts[-1] if len(program) < 2 else np.diff(starts).max())
    outputs = np.empty((len(program), recipe.wrt.width if recipe.wrt else 0), np.int32)

    def prepare(share: tuple[int, int], times: int = 1) -> tuple[_Share]:
        first, stop = share
        words = _USUAL_WORDS * growth * int(starts[stop] - starts[first] + stop - first)
        bench = Bench.room_for(program.macros, recipe, longest, times)
        target = Target.room_for(
            times * words + MOST_WORDS * (len(bench.simple.codes) + 1), stop - first
        )
        own = bench, recipe.commons, target, outputs[first:stop], np.zeros(1, np.bool_)
        return (_Share(program.nodes, first, *own),)

    def finish(share: _Share) -> Bytecode:
        times = 1
        while not share.done[0]:
            times *= 1 if share.bench.simplification.learn() else 2
            run = share.first, share.first + len(share.outputs)
            [(share,)] = _encode.each(0, [run], lambda run: prepare(run, times))  # noqa: B023
        return share.target.finish()

    calls = _encode.each(growth * program.size, shares(starts, growth), prepare)
    return Encoding(Bytecode.join([finish(share) for (share,) in calls]), outputs)


class _Share(NamedTuple):
    source: Nodes
    first: int  # of the formulas, which are as many as `outputs` has lines
    bench: Bench
    commons: Commons
    target: Target
    outputs: NDArray[np.int32]
    done: NDArray[np.bool_]  # unless it lacked room or a power


@Loop
def _encode(share: _Share) -> None:
    source, first, bench, commons, target, outputs, done = share
    whole = True
    for formula in range(len(outputs)):
        nodes = source.starts[first + formula], source.starts[first + formula + 1]
        fits, has_powers = encode_into(source, nodes, bench, commons, target, outputs, formula)
        if not fits:
            return
        compact(target, formula)
        whole = whole and has_powers
    done[0] = whole


@helper
def encode_into(
    source: Nodes,
    nodes: tuple[int, int],
    bench: Bench,
    commons: Commons,
    target: Target,
    outputs: NDArray[np.int32],
    formula: int,
) -> tuple[bool, bool]:
    """Takes a range of nodes through every pass, so that their memory stays in cache.

    Returns whether there was room, and whether it had all the powers that the formula needs.
    """
    expansion, resolution, written, differentiation, derived, simplification, simple, assembly = (
        bench
    )
    start, stop = nodes
    length = stop - start
    if len(expansion.macros.bodies.codes):
        length = expand_into(source, start, stop, expansion, written, 0)
        resolve_into(written, 0, length, resolution, written, 0)
    else:
        resolve_into(source, start, stop, resolution, written, 0)
    converge()
    if len(derived.codes) and length != NO_ROOM:
        length = differentiate_into(
            written, 0, length, differentiation, derived, 0, outputs, formula
        )
        written = derived
    converge()
    root, whole = build(written, 0, length, simplification)
    converge()
    if root == NO_ROOM:
        return False, whole
    if commons.columns:
        substitute(simplification.graph, commons, simplification.moved)
    length = schedule(simplification.graph, root, simplification.moved, simple, 0)
    converge()
    return assemble_into(simple, 0, length, assembly, target, formula), whole
