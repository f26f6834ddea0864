"""Differentiates in reverse mode: a formula gets OUTPUT nodes for its value and derivatives.

A node's adjoint is the derivative of the result by that node. Each operator propagates its adjoint
to its operands, but only along paths that end at an active leaf: one that `Wrt` lists. The sweeps
walk the formula and instantiate the templates of `passes.adjoints`, which hold the calculus. The
pass runs before `simplify`, so that a power is still one operator.

A guarded formula is differentiated twice: with the trapping templates, and after a guard with the
strict ones. Each row takes the first result if it passes the guard, and otherwise the second. So it
does not matter which rows are run together, and an interpreter can skip the second if all pass.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.ir.program import (
    ARITY,
    CODE,
    LITERAL,
    OUT_OF_SPACE,
    OUTPUT,
    Indices,
    Nodes,
    Program,
    put,
)
from ptxexpr.jit.loops import Loop, helper, read_only
from ptxexpr.ops.registry import OPS
from ptxexpr.passes.adjoints import (
    FINISH,
    FINISH_MARKED,
    HAS_LOG,
    LOG_OPERAND_MASKS,
    MAX_TEMPLATE_NODES,
    NOT_FINITE,
    NUM_ARGUMENTS,
    OPERANDS,
    RESULT,
    TRAPPING,
    WATCHED_OPERAND_MASKS,
    template_index,
    templates,
)
from ptxexpr.passes.sweeps import (
    ABSENT,
    MARGIN,
    NODE_ADJOINT,
    NODE_ADJOINT_MAGNITUDE,
    NODE_MAGNITUDE,
    NODE_VALUE,
    NODE_VARIES,
    NUM_FIELDS,
    ZERO,
    AutodiffScratch,
    depends_on,
    emit,
    emit_add,
    forward_sweep,
    instantiate,
    is_full,
    reverse_sweep,
    wrt_column,
)

_WHERE, _GUARD = CODE["where"], CODE["guard"]
_ARITY = tuple(ARITY)
_FAST_GROWTH = 6  # output nodes allocated per input node on the first attempt
_STRICT_GROWTH = 26  # the same, for strict derivatives
UNDEFINED = -1  # in an output map: the formula could not be bound, and so is NaN throughout
_MASK_BITS = 63  # of an int64, without its sign


class Wrt(NamedTuple):
    """Says what to differentiate by: each variable's and parameter's Jacobian column, or -1."""

    variables: tuple[int, ...]
    parameters: tuple[int, ...]
    width: int  # the number of Jacobian columns
    # If True, each derivative is right or NaN. If False, 0·∞ is taken as 0, which is several times
    # faster. That suits a fit, which checks each step and each zero derivative against the loss.
    strict: bool = True
    # If True, a strict derivative is -0 on rows where the formula is locally constant in that leaf.
    marks_constant_rows: bool = False
    guarded: bool = True  # whether a strict derivative tries the trapping templates first

    @property
    def growth(self) -> int:
        return _STRICT_GROWTH if self.strict else _FAST_GROWTH


def allocate_scratch(wrt: Wrt | None, max_nodes: int) -> AutodiffScratch:
    """Allocate for up to `max_nodes` nodes. Without `wrt`, return a typed placeholder."""
    variables, parameters, width, strict, marks, guarded = wrt or Wrt((), (), 0, False)
    return AutodiffScratch(
        templates(OPS if wrt else (), strict),
        LOG_OPERAND_MASKS,
        read_only(np.array([*variables, *parameters], np.int32)),
        len(variables),
        strict,
        strict and guarded,
        FINISH_MARKED if marks else FINISH,
        np.empty(max_nodes, np.int64),
        np.empty((max_nodes, NUM_FIELDS), np.int32),
        *(np.empty(length, np.int32) for length in (NUM_ARGUMENTS, MAX_TEMPLATE_NODES, width)),
    )


def differentiate(program: Program, wrt: Wrt, outputs: NDArray[np.int32]) -> Program:
    """Differentiate every formula, with no guard. Names must be resolved, and macros inlined.

    Fill `outputs`, (formulas, wrt.width), with the number of each derivative's OUTPUT, or 0 where
    the formula does not contain that leaf.
    """
    room = wrt.growth * program.size + 2 * MARGIN
    work = allocate_scratch(wrt._replace(guarded=False), program.longest())
    while not _differentiate(
        program.nodes, work, out := Nodes.allocate(room, len(program)), outputs
    ):
        room *= 2
    return program.with_nodes(out.trimmed())


@Loop
def _differentiate(
    nodes: Nodes, work: AutodiffScratch, out: Nodes, outputs: NDArray[np.int32]
) -> bool:
    """Write the differentiated formulas to `out`; return False if it is too small."""
    for formula in range(len(outputs)):
        start, base = nodes.starts[formula], out.starts[formula]
        length = nodes.starts[formula + 1] - start
        size = differentiate_into(nodes, start, length, work, out, base, outputs, formula)
        if size == OUT_OF_SPACE:
            return False
        out.starts[formula + 1] = base + size
    return True


@helper
def differentiate_into(
    nodes: Nodes,
    start: int,
    length: int,
    work: AutodiffScratch,
    out: Nodes,
    base: int,
    outputs: NDArray[np.int32],
    formula: int,
) -> int:
    """Write one differentiated formula to `out[base:]`; return its length, or OUT_OF_SPACE."""
    if length + MARGIN >= len(out.codes) - base:
        return OUT_OF_SPACE
    has_log = _copy_primal(nodes, start, length, work, out, base)
    one, zero = length, length + 1
    size = emit(out, base, one, LITERAL, 0, 0, 1.0)
    size = emit(out, base, zero, LITERAL, 0, 0, 0.0)
    is_guarded = work.guarded and work.masks[length - 1] != 0
    guard = trapping_outputs = -1
    for bank in range(TRAPPING * is_guarded, -1, -TRAPPING):
        size = _emit_values(work, out, base, size, length, bank, is_guarded)
        constant_varies = zero  # the VARIES flag of a node that depends on no active leaf
        if work.strict and bank != TRAPPING:
            work.arguments[RESULT] = work.node_info[length - 1, NODE_VALUE]
            constant_varies, size = instantiate(work, out, base, size, NOT_FINITE, zero)
            work.arguments[HAS_LOG] = one if has_log else constant_varies
            size = forward_sweep(work, out, base, size, length, constant_varies)
        size = reverse_sweep(work, out, base, size, length, constant_varies, bank)
        first_output = size
        size = _emit_outputs(
            work, out, base, size, length, guard, trapping_outputs, outputs[formula]
        )
        if bank == TRAPPING:
            size = _emit_guard(work, out, base, size, length, first_output)
            guard, trapping_outputs = size - 1, first_output
    return OUT_OF_SPACE if is_full(out, base, size) else size


@helper
def _copy_primal(
    nodes: Nodes, start: int, length: int, work: AutodiffScratch, out: Nodes, base: int
) -> bool:
    """Copy the formula and fill `masks`; return whether a logarithm depends on an active leaf."""
    masks, has_log = work.masks, False
    for i in range(length):
        code, masks[i] = int(nodes.codes[start + i]), 0
        put(out, base + i, code, 0, 0, 0, nodes.values[start + i])
        for j in range(_ARITY[code]):
            operand = nodes.operands[start + i, j]
            out.operands[base + i, j] = operand
            if masks[operand] and depends_on(work, code, j):
                masks[i] |= masks[operand]
                has_log = has_log or work.log_operand_masks[code] >> j & 1 == 1
        column = wrt_column(work, out, base + i)
        if column >= 0:
            masks[i] = 1 << column % _MASK_BITS
    return has_log


@helper
def _emit_values(
    work: AutodiffScratch, out: Nodes, base: int, size: int, length: int, bank: int, anew: bool
) -> int:
    """Reset `node_info` and `totals`, and emit the values if they are wanted `anew`.

    Return the new size.
    """
    node_info, arguments, one = work.node_info, work.arguments, length
    for column in range(len(work.totals)):
        work.totals[column] = ABSENT
    for i in range(length):
        code, value = int(out.codes[base + i]), i
        if anew and not is_full(out, base, size):
            value, size = size, emit(out, base, size, code, 0, 0, out.values[base + i])
            for j in range(_ARITY[code]):
                operand = node_info[out.operands[base + i, j], NODE_VALUE]
                out.operands[base + value, j] = arguments[OPERANDS + j] = operand
            arguments[RESULT] = value
            template = bank + template_index(code, 0, RESULT)
            value, size = instantiate(work, out, base, size, template, value)
        node_info[i, NODE_VALUE], node_info[i, NODE_VARIES] = value, one
        node_info[i, NODE_ADJOINT] = node_info[i, NODE_ADJOINT_MAGNITUDE] = -1
        node_info[i, NODE_MAGNITUDE] = -1
        column = wrt_column(work, out, base + i)
        if column >= 0:
            work.totals[column] = ZERO
    return size


@helper
def _emit_outputs(
    work: AutodiffScratch,
    out: Nodes,
    base: int,
    size: int,
    length: int,
    guard: int,
    earlier: int,
    numbers: Indices,
) -> int:
    """Emit the OUTPUTs of the value and the `totals`, and fill `numbers`; return the new size.

    If there is a `guard`, the rows that pass it keep the outputs that start at node `earlier`.
    """
    number, zero = 0, length + 1
    for column in range(-1, len(work.totals)):
        node = work.totals[column] if column >= 0 else work.node_info[length - 1, NODE_VALUE]
        if column >= 0:
            numbers[column] = 0 if node == ABSENT else number
        if node != ABSENT and not is_full(out, base, size):
            node = zero if node == ZERO else node
            if guard >= 0:
                passed = out.operands[base + earlier + number, 0]
                put(out, base + size, _WHERE, guard, passed, node, 0.0)
                node, size = size, size + 1
            size = emit(out, base, size, OUTPUT, node, 0, float(number))
            number += 1
    return size


@helper
def _emit_guard(
    work: AutodiffScratch, out: Nodes, base: int, size: int, length: int, first_output: int
) -> int:
    """Emit a guard of the sum of all that could hold a trap; return the new size.

    That is the nodes from `first_output` on, and the watched operands that are not leaves and whose
    own operands are not all watched.
    """
    total = -1
    for output in range(size - 1, first_output - 1, -1):
        total, size = emit_add(out, base, size, total, out.operands[base + output, 0])
        if is_full(out, base, size):
            return size
    for i in range(length):
        watched = WATCHED_OPERAND_MASKS[out.codes[base + i]]
        for j in range(_ARITY[out.codes[base + i]] if watched else 0):
            operand = out.operands[base + i, j]
            code = out.codes[base + operand]
            if watched >> j & 1 and WATCHED_OPERAND_MASKS[code] + 1 != 1 << _ARITY[code]:
                total, size = emit_add(out, base, size, total, work.node_info[operand, NODE_VALUE])
                if is_full(out, base, size):
                    return size
    return emit(out, base, size, _GUARD, total, 0, 0.0)
