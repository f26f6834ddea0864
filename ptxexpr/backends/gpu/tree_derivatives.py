"""Takes a forest through all the passes on a GPU, to differentiate it, with nothing read back.

Nothing can be retried, so every size is a bound from `passes.capacity`.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from ptxexpr.backends.gpu.device_encoder import Target, upload_cse
from ptxexpr.backends.gpu.device_loop import DeviceLoop
from ptxexpr.cuda import mapped, streams
from ptxexpr.cuda.device import Device
from ptxexpr.frontend.from_prefix import Conversion, convert_into
from ptxexpr.ir.bytecode import NUM_SHARED_SLOTS, Bytecode
from ptxexpr.ir.program import VARIABLE, Nodes, arities
from ptxexpr.ir.trees import Grammar, Trees
from ptxexpr.jit import faults
from ptxexpr.jit.loops import helper, read_only
from ptxexpr.passes import capacity
from ptxexpr.passes.autodiff import UNDEFINED, Wrt
from ptxexpr.passes.bind_names import NameTable, Resolver
from ptxexpr.passes.const_fold import tier
from ptxexpr.passes.cse import NO_CSE, CommonSubexpressions
from ptxexpr.passes.emit_bytecode import BytecodeBuffer
from ptxexpr.passes.pipeline import EncodeOptions, Workspace, encode_into
from ptxexpr.passes.value_numbering import reset
from ptxexpr.runtime.job import Arguments
from ptxexpr.runtime.plan import ColumnIndices, TreePlan

# Large workspaces leave room for few threads. So a first launch has this share of the bound, which
# few trees need more than, and a second one takes those that do.
_USUAL_SHARE = 0.55
_MAX_UNPACED_WIDTH = 128  # of trees that take milliseconds, for as many as run at once


class _Reader(NamedTuple):
    """Holds what one thread needs to turn a tree into IR."""

    conversion: Conversion
    nodes: Nodes
    used: Any  # by column number: all True, so that `convert_into` writes nothing
    max_numbers: int  # that a tree may have


def outline(plan: TreePlan) -> Bytecode:
    """Return bytecode with no contents: bounds on its operators and slots, and a likely length."""
    assert plan.wrt
    bounds = capacity.of_derivatives(plan.grammar, plan.width, plan.wrt.strict)
    length = plan.wrt.growth * plan.width // 2
    starts = length * np.arange(plan.count)
    words = np.broadcast_to(np.int32(0), (length * plan.count, 2))
    spans = np.stack([starts, starts + length], 1)
    return Bytecode(words, spans, bounds.codes, NUM_SHARED_SLOTS + bounds.nodes)


def code_bytes(plan: TreePlan) -> int:
    assert plan.wrt
    return 8 * plan.count * capacity.of_derivatives(plan.grammar, plan.width, plan.wrt.strict).words


def encode(
    device: Device, plan: TreePlan, column_indices: ColumnIndices, call: Arguments
) -> Target:
    """Queue the encoding of a call's forest, unless the call already has."""
    forest = call.forest
    assert forest and plan.wrt
    targets = forest.derived.of(Target)
    if (target := targets.get(key := (plan, column_indices))) is None:
        target = Target.allocate(device, plan.count, plan.wrt.width, code_bytes(plan) // 8)
        form = plan.grammar, plan.width, plan.has_parameters, forest.trees.values.dtype
        loops, no_cse = _loops(device, plan.wrt, plan.variable_of, column_indices, *form)
        streams.hold(no_cse)
        arguments = forest.trees, no_cse, target.code, target.outputs, mapped.fault_record(device)
        for loop in loops:
            loop.queue(plan.count, target.report, *arguments)
        targets[key] = target
    return target


@functools.lru_cache(maxsize=32)
def _loops(
    device: Device,
    wrt: Wrt,
    variable_of: tuple[int, ...],
    column_indices: ColumnIndices,
    grammar: Grammar,
    width: int,
    has_parameters: bool,
    _: object,
) -> tuple[list[DeviceLoop], Any]:
    """Make a loop for each size of workspace. The last argument is the trees' dtype."""
    bounds, columns = capacity.of_derivatives(grammar, width, wrt.strict), len(variable_of)
    reader = _Reader(
        Conversion.allocate(arities(grammar.macros), width),
        Nodes.allocate(width, 0)._replace(starts=np.empty(2, np.int32)),
        read_only(np.ones(columns, np.bool_)),
        len(wrt.parameters) if has_parameters else width,
    )
    # A tree's column numbers take the place of names.
    codes, values = np.full(columns, VARIABLE, np.uint8), np.array(variable_of, np.float64)
    names = NameTable(read_only(codes), read_only(values), 0 if has_parameters else -1)
    options = EncodeOptions(Resolver((), ()), column_indices, wrt)
    usual = min(int(_USUAL_SHARE * bounds.nodes), wrt.growth * width)
    loops, folds = [], tier(bounds.codes.nonzero()[0].tolist())
    paced = width > _MAX_UNPACED_WIDTH
    for nodes in usual, bounds.nodes:
        workspace = Workspace.allocate(grammar.macros, options, bounds.inlined, 1, 0, nodes)
        kept = reader, workspace._replace(resolution=names)
        loops.append(DeviceLoop(device, _differentiate_tree, *kept, paced=paced, folds=folds))
    with streams.detached(device):
        return loops, upload_cse(device, NO_CSE)


def _differentiate_tree(
    tree: int,
    reader: _Reader,
    workspace: Workspace,
    trees: Trees,
    no_cse: CommonSubexpressions,
    target: BytecodeBuffer,
    outputs: Any,
    record: Any,
) -> None:
    """Encode one tree, if no earlier launch has, and it fits in the workspace."""
    if target.spans[tree, 1]:
        return
    is_whole, nodes = trees.numbers[tree] >= 0, reader.nodes
    has_fault = is_whole and _report_fault(tree, trees, reader, workspace.resolution, record)
    is_valid = is_whole and not has_fault
    nodes.starts[0], nodes.starts[1] = 0, trees.sizes[tree] if is_valid else 1
    row = trees.codes[tree], trees.values[tree], 0, is_valid
    convert_into(row, reader.conversion, nodes, 0, reader.used)
    reset(workspace.simplifier.graph)
    encode_into(nodes, (0, nodes.starts[1]), workspace, no_cse, target, outputs, tree)
    for column in range(len(workspace.autodiff.totals) if has_fault else 0):
        outputs[tree, column] = UNDEFINED


@helper
def _report_fault(tree: int, trees: Trees, reader: _Reader, names: NameTable, record: Any) -> bool:
    """Report a parameter or a column that a well-formed tree lacks; return whether there is one."""
    if trees.numbers[tree] > reader.max_numbers:
        faults.report(record, faults.TOO_FEW_PARAMETERS, tree, trees.numbers[tree])
        return True
    for position in range(trees.sizes[tree]):
        if trees.codes[tree, position] == VARIABLE:
            column = int(trees.values[tree, position])
            if column >= len(names.values) or names.values[column] < 0:
                faults.report(record, faults.MISSING_COLUMN, tree, column)
                return True
    return False
