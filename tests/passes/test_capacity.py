"""The bounds on a differentiated tree, against what the passes make of the worst trees."""

import itertools

import numpy as np
import pytest

import ptxexpr as px
from ptxexpr.ir.program import CODE, LATE, LITERAL, MACRO, NUMBER, VARIABLE, Program, arities
from ptxexpr.ir.trees import Grammar
from ptxexpr.ops.registry import OP
from ptxexpr.passes import capacity, pipeline
from ptxexpr.passes.autodiff import Wrt
from ptxexpr.passes.bind_names import Resolver, Role
from ptxexpr.passes.const_fold import prepare_late
from ptxexpr.passes.cse import NO_CSE
from ptxexpr.passes.emit_bytecode import BytecodeBuffer

DEPTH = 6
# Parameters have the most derivatives, and these literals the longest rewrites.
LEAVES = (NUMBER, 1.0), (LITERAL, -15.0), (LITERAL, 4.0)


def chain(code, arity, position, leaf):
    """Applies an operator again and again, to the last result at this position and to leaves."""
    nodes = [(VARIABLE, (), 0)]
    for _ in range(DEPTH):
        operands = [*range(len(nodes), len(nodes) + arity - 1)]
        operands.insert(position, len(nodes) - 1)
        nodes += [(leaf[0], (), leaf[1])] * (arity - 1) + [(code, tuple(operands), 0)]
    return nodes


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("dialect", [None, "gplearn", "pysr"])
def test_the_bounds_hold_for_every_operator(dialect, strict):
    macros = px.Population(["1"], dialect=dialect)._formulas.source.program.macros
    assert bool(macros) == bool(dialect)
    k = 2 * DEPTH
    wrt = Wrt((k,), tuple(range(k)), k + 1, strict)
    options = pipeline.EncodeOptions(Resolver(["x"], [Role.VARIABLE], k), (0,), wrt)
    prepare_late(LATE)
    for code in range(MACRO, MACRO + len(macros)) if dialect else map(CODE.get, OP):
        arity = int(arities(macros)[code])
        trees = [chain(code, arity, *how) for how in itertools.product(range(arity), LEAVES)]
        bounds = capacity.of_derivatives(Grammar(frozenset([code]), macros), len(trees[0]), strict)
        workspace = pipeline.Workspace.allocate(macros, options, bounds.inlined, 1, 0, bounds.nodes)
        for tree in trees:
            target, done = BytecodeBuffer.allocate(bounds.words, 1), np.zeros(1, np.bool_)
            buffers = workspace, NO_CSE, target, np.empty((1, wrt.width), np.int32), done
            pipeline._encode(pipeline._Task(Program.of([tree], ["x"]).nodes, 0, *buffers))
            assert done[0] and not (target.codes & ~bounds.codes).any(), code
