"""Source to bytecode: every pass in turn, and for a large population on several threads."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.ir.bytecode import Bytecode
from ptxexpr.ir.program import OUT_OF_SPACE, Macro, Nodes, Program, partition
from ptxexpr.jit.loops import Loop, converge, helper
from ptxexpr.passes.autodiff import MARGIN, Differentiation, Wrt, differentiate_into
from ptxexpr.passes.bind_names import Resolution, Resolver, resolve_into
from ptxexpr.passes.cse import NO_CSE, CommonSubexpressions, substitute
from ptxexpr.passes.emit_bytecode import (
    MAX_WORDS_PER_NODE,
    Assembly,
    Target,
    assemble_into,
    compact,
)
from ptxexpr.passes.inline import Expansion, bounds, expand, expand_into
from ptxexpr.passes.simplify import HEADROOM, PowerTable, Simplification, build, simplify
from ptxexpr.passes.value_numbering import schedule

# There is room at the first try for so many words a node.
_USUAL_WORDS = 2


class EncodeOptions(NamedTuple):
    """What bytecode depends on besides the formulas."""

    resolver: Resolver
    places: tuple[int, ...]  # the variables' columns, and then the common subexpressions'
    wrt: Wrt | None = None
    commons: CommonSubexpressions = NO_CSE

    @property
    def growth(self) -> int:
        return self.wrt.growth if self.wrt else 1


class Encoding(NamedTuple):
    code: Bytecode
    outputs: NDArray[np.int32]  # as `differentiate` fills them


class Workspace(NamedTuple):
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
    def allocate(
        macros: tuple[Macro, ...],
        recipe: EncodeOptions,
        longest: int,
        times: int = 1,
        powers: PowerTable | None = None,
        headroom: int = HEADROOM,
    ) -> Workspace:
        """`longest` is with its macros written out. It is `times` the usual room."""
        most = times * recipe.growth * longest
        simplification = Simplification.allocate(most, times, powers, headroom)
        nodes = len(simplification.graph.values)
        return Workspace(
            Expansion.allocate(macros, longest),
            recipe.resolver.resolution,
            Nodes.allocate(longest, 0),
            Differentiation.allocate(recipe.wrt, longest),
            Nodes.allocate(most + MARGIN if recipe.wrt else 0, 0),
            simplification,
            Nodes.allocate(nodes, 0),
            Assembly.allocate(nodes, recipe.places),
        )


def simplified(source: Program, resolver: Resolver) -> Program:
    return simplify(resolver(expand(source)))


def encode(program: Program, recipe: EncodeOptions) -> Encoding:
    starts, growth = bounds(program), recipe.growth
    longest = int(starts[-1] if len(program) < 2 else np.diff(starts).max())
    outputs = np.empty((len(program), recipe.wrt.width if recipe.wrt else 0), np.int32)
    powers: PowerTable | None = None  # the default table, until a formula needs another power

    def prepare(share: tuple[int, int], times: int = 1) -> tuple[_Share]:
        first, stop = share
        words = _USUAL_WORDS * growth * int(starts[stop] - starts[first] + stop - first)
        workspace = Workspace.allocate(program.macros, recipe, longest, times, powers)
        target = Target.allocate(
            times * words + MAX_WORDS_PER_NODE * (len(workspace.simple.codes) + 1), stop - first
        )
        own = workspace, recipe.commons, target, outputs[first:stop], np.zeros(1, np.bool_)
        return (_Share(program.nodes, first, *own),)

    def finish(share: _Share) -> Bytecode:
        nonlocal powers
        times = 1
        while not share.done[0]:
            if extended := share.workspace.simplification.extended_powers():
                powers = extended
            else:
                times *= 2
            run = share.first, share.first + len(share.outputs)
            [(share,)] = _encode.each(0, [run], lambda run: prepare(run, times))  # noqa: B023
        return share.target.finish()

    calls = _encode.each(growth * program.size, partition(starts, growth), prepare)
    return Encoding(Bytecode.join([finish(share) for (share,) in calls]), outputs)


class _Share(NamedTuple):
    source: Nodes
    first: int  # of the formulas, which are as many as `outputs` has lines
    workspace: Workspace
    commons: CommonSubexpressions
    target: Target
    outputs: NDArray[np.int32]
    done: NDArray[np.bool_]  # unless it lacked room or a power


@Loop
def _encode(share: _Share) -> None:
    source, first, workspace, commons, target, outputs, done = share
    whole = True
    for formula in range(len(outputs)):
        nodes = source.starts[first + formula], source.starts[first + formula + 1]
        fits, has_powers = encode_into(source, nodes, workspace, commons, target, outputs, formula)
        if not fits:
            return
        compact(target, formula)
        whole = whole and has_powers
    done[0] = whole


@helper
def encode_into(
    source: Nodes,
    nodes: tuple[int, int],
    workspace: Workspace,
    commons: CommonSubexpressions,
    target: Target,
    outputs: NDArray[np.int32],
    formula: int,
) -> tuple[bool, bool]:
    """Takes a range of nodes through every pass, so that their memory stays in cache.

    Returns whether there was room, and whether it had all the powers that the formula needs.
    """
    expansion, resolution, written, differentiation, derived, simplification, simple, assembly = (
        workspace
    )
    start, stop = nodes
    length = stop - start
    if len(expansion.macros.bodies.codes):
        length = expand_into(source, start, stop, expansion, written, 0)
        resolve_into(written, 0, length, resolution, written, 0)
    else:
        resolve_into(source, start, stop, resolution, written, 0)
    converge()
    if len(derived.codes) and length != OUT_OF_SPACE:
        length = differentiate_into(
            written, 0, length, differentiation, derived, 0, outputs, formula
        )
        written = derived
    converge()
    root, whole = build(written, 0, length, simplification)
    converge()
    if root == OUT_OF_SPACE:
        return False, whole
    if commons.columns:
        substitute(simplification.graph, commons, simplification.moved)
    length = schedule(simplification.graph, root, simplification.moved, simple, 0)
    converge()
    return assemble_into(simple, 0, length, assembly, target, formula), whole
