"""Runs every pass in turn, from parsed IR to bytecode; on several threads for many formulas."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.ir.bytecode import Bytecode
from ptxexpr.ir.program import OUT_OF_SPACE, Macro, Nodes, Program, partition
from ptxexpr.jit.loops import Loop, converge, helper
from ptxexpr.passes.autodiff import Wrt, allocate_scratch, differentiate_into
from ptxexpr.passes.bind_names import NameTable, Resolver, resolve_into
from ptxexpr.passes.const_fold import prepare_late
from ptxexpr.passes.cse import NO_CSE, CommonSubexpressions, substitute
from ptxexpr.passes.emit_bytecode import (
    MAX_WORDS_PER_NODE,
    AssemblerScratch,
    BytecodeBuffer,
    assemble_into,
    compact,
)
from ptxexpr.passes.inline import InlineScratch, expand, inline_into, inlined_starts
from ptxexpr.passes.simplify import HEADROOM, SimplifyScratch, build_graph, simplify
from ptxexpr.passes.sweeps import MARGIN, AutodiffScratch
from ptxexpr.passes.value_numbering import schedule
from ptxexpr.util.strided import Array

# The size of the bytecode buffer on the first attempt. It doubles on each retry.
_INITIAL_WORDS_PER_NODE = 2


class EncodeOptions(NamedTuple):
    """Holds everything that bytecode depends on besides the formulas."""

    resolver: Resolver
    # The data column of each variable, and then of each common subexpression.
    column_indices: tuple[int, ...]
    wrt: Wrt | None = None
    cse: CommonSubexpressions = NO_CSE

    @property
    def growth(self) -> int:
        """Estimate the factor by which differentiation multiplies the number of nodes."""
        return self.wrt.growth if self.wrt else 1


class Encoding(NamedTuple):
    code: Bytecode
    outputs: Array  # (formulas, wrt.width) in int32, beside the code; see `autodiff.differentiate`


class Workspace(NamedTuple):
    """Holds the passes' tables, and the buffers in which one thread encodes one formula."""

    inliner: InlineScratch
    resolution: NameTable
    resolved: Nodes
    autodiff: AutodiffScratch
    differentiated: Nodes  # empty unless derivatives are wanted
    simplifier: SimplifyScratch
    scheduled: Nodes
    assembler: AssemblerScratch

    @staticmethod
    def allocate(
        macros: tuple[Macro, ...],
        options: EncodeOptions,
        max_nodes: int,
        times: int = 1,
        headroom: int = HEADROOM,
        grown_nodes: int = 0,
    ) -> Workspace:
        """Allocate for formulas of up to `max_nodes` nodes after inlining.

        They may have `grown_nodes` later, which by default is estimated. A retry raises `times` to
        get more.
        """
        grown_nodes = grown_nodes or times * options.growth * max_nodes
        simplifier = SimplifyScratch.allocate(grown_nodes, times, headroom)
        nodes = len(simplifier.graph.values)
        return Workspace(
            InlineScratch.allocate(macros, max_nodes),
            options.resolver.resolution,
            Nodes.allocate(max_nodes, 0),
            allocate_scratch(options.wrt, max_nodes),
            Nodes.allocate(grown_nodes + MARGIN if options.wrt else 0, 0),
            simplifier,
            Nodes.allocate(nodes, 0),
            AssemblerScratch.allocate(nodes, options.column_indices),
        )


def simplified(source: Program, resolver: Resolver) -> Program:
    """Inline macros, resolve names and simplify; return the IR."""
    return simplify(resolver(expand(source)))


def encode(program: Program, options: EncodeOptions) -> Encoding:
    """Compile a program to bytecode, retrying any range that needs more space."""
    prepare_late(program.late)
    starts, growth = inlined_starts(program), options.growth
    max_nodes = int(starts[-1] if len(program) < 2 else np.diff(starts).max())
    outputs = np.empty((len(program), options.wrt.width if options.wrt else 0), np.int32)

    def prepare(span: tuple[int, int], times: int = 1) -> tuple[_Task]:
        first, stop = span
        words = _INITIAL_WORDS_PER_NODE * growth * int(starts[stop] - starts[first] + stop - first)
        workspace = Workspace.allocate(program.macros, options, max_nodes, times)
        target = BytecodeBuffer.allocate(
            times * words + MAX_WORDS_PER_NODE * (len(workspace.scheduled.codes) + 1), stop - first
        )
        buffers = workspace, options.cse, target, outputs[first:stop], np.zeros(1, np.bool_)
        return (_Task(program.nodes, first, *buffers),)

    def finish(share: _Task) -> Bytecode:
        times = 1
        while not share.done[0]:
            times *= 2
            run = share.first, share.first + len(share.outputs)
            [(share,)] = _encode.each([run], lambda run: prepare(run, times))  # noqa: B023
        return share.target.finish()

    calls = _encode.each(partition(starts, growth), prepare)
    return Encoding(Bytecode.join([finish(share) for (share,) in calls]), outputs)


class _Task(NamedTuple):
    """Holds one thread's range of formulas and its buffers."""

    source: Nodes
    first: int  # index of the first formula; there are `len(outputs)` of them
    workspace: Workspace
    cse: CommonSubexpressions
    target: BytecodeBuffer
    outputs: NDArray[np.int32]
    done: NDArray[np.bool_]  # (1,): stays False if a buffer was too small


@Loop
def _encode(task: _Task) -> None:
    source, first, workspace, cse, target, outputs, done = task
    for formula in range(len(outputs)):
        nodes = source.starts[first + formula], source.starts[first + formula + 1]
        if not encode_into(source, nodes, workspace, cse, target, outputs, formula):
            return
        compact(target, formula)
    done[0] = True


@helper
def encode_into(
    source: Nodes,
    nodes: tuple[int, int],
    workspace: Workspace,
    cse: CommonSubexpressions,
    target: BytecodeBuffer,
    outputs: NDArray[np.int32],
    formula: int,
) -> bool:
    """Run every pass on the formula whose (start, stop) in `source` is `nodes`.

    Finishing a formula before the next starts keeps its nodes in cache. Return whether it was
    encoded, which it is unless a buffer was too small.
    """
    inliner, resolution, resolved, autodiff, differentiated, simplifier, scheduled, assembler = (
        workspace
    )
    start, stop = nodes
    length = stop - start
    if len(inliner.macros.bodies.codes):
        length = inline_into(source, start, stop, inliner, resolved, 0)
        resolve_into(resolved, 0, length, resolution, resolved, 0)
    else:
        resolve_into(source, start, stop, resolution, resolved, 0)
    converge()
    if len(differentiated.codes) and length != OUT_OF_SPACE:
        length = differentiate_into(
            resolved, 0, length, autodiff, differentiated, 0, outputs, formula
        )
        resolved = differentiated
    converge()
    root = build_graph(resolved, 0, length, simplifier)
    converge()
    if root == OUT_OF_SPACE:
        return False
    if cse.columns:
        substitute(simplifier.graph, cse, simplifier.remap)
    length = schedule(simplifier.graph, root, simplifier.remap, scheduled, 0)
    converge()
    return assemble_into(scheduled, 0, length, assembler, target, formula)
