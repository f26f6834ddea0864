"""Differentiates in reverse mode: a formula gets OUTPUT nodes for its value and derivatives.

A node's adjoint is the derivative of the result by that node. Each operator propagates its adjoint
to its operands, but only along paths that end at an active leaf: one that `Wrt` lists. This pass
walks the formula and instantiates the templates of `passes.adjoints`, which hold the calculus. It
runs before `simplify`, so that a power is still one operator.

A guarded formula is differentiated twice: with the trapping templates, and after a guard with the
strict ones. Each row takes the first result if it passes the guard, and otherwise the second. So it
does not matter which rows are run together, and an interpreter can skip the second if all pass.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.ir.program import (
    ARITY,
    CODE,
    LITERAL,
    OUT_OF_SPACE,
    OUTPUT,
    PARAMETER,
    VARIABLE,
    Indices,
    Integers,
    Nodes,
    Program,
    put,
)
from ptxexpr.jit.loops import Loop, helper, read_only
from ptxexpr.ops.registry import OPS
from ptxexpr.passes.adjoints import (
    ADJOINT,
    ADJOINT_MAGNITUDE,
    FINISH,
    FINISH_MARKED,
    HAS_LOG,
    JOIN,
    JOIN_MAGNITUDE,
    LIVE,
    LOG_OPERAND_MASKS,
    MAGNITUDE,
    MAGNITUDES,
    MAX_TEMPLATE_NODES,
    NOT_FINITE,
    NUM_ARGUMENTS,
    OPERANDS,
    RESULT,
    TRAPPING,
    VARIES,
    WATCHED_OPERAND_MASKS,
    template_index,
    templates,
)

_ADD, _MUL, _WHERE, _GUARD = (CODE[name] for name in ("add", "mul", "where", "guard"))
_ARITY = tuple(ARITY)
_FAST_GROWTH = 6  # output nodes allocated per input node on the first attempt
_STRICT_GROWTH = 26  # the same, for strict derivatives
MARGIN = MAX_TEMPLATE_NODES + 8  # nodes that must be free before a template is instantiated
UNDEFINED = -1  # in an output map: the formula could not be bound, and so is NaN throughout
_MASK_BITS = 63  # of an int64, without its sign
_ABSENT = -2  # in `totals`: the formula does not contain the leaf
_ZERO = -1  # in `totals`: it does, but no adjoint has reached the leaf
# The columns of `node_info`. Each holds the output node that computes this quantity for an input
# node, or -1 until there is one. The last three are only for strict derivatives.
_VALUE, _ADJOINT, _ADJOINT_MAGNITUDE, _MAGNITUDE, _VARIES, _NUM_FIELDS = range(6)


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


class AutodiffScratch(NamedTuple):
    """Holds the templates, the fields of a `Wrt`, and one thread's working memory."""

    templates: Nodes
    log_operand_masks: Indices  # see `adjoints.LOG_OPERAND_MASKS`
    columns: Indices  # `Wrt.variables`, and then `Wrt.parameters`
    first_parameter: int
    strict: bool
    guarded: bool
    finish: int  # the template that ends a path
    # By node: a bit for each Jacobian column that it depends on. Columns share bits modulo
    # _MASK_BITS, which at worst treats a locally constant node as varying.
    masks: Integers
    node_info: NDArray[np.int32]  # (nodes, _NUM_FIELDS)
    arguments: Indices  # template argument -> output node
    remap: Indices  # template node -> output node
    totals: Indices  # Jacobian column -> output node of its derivative, or _ABSENT or _ZERO

    @staticmethod
    def allocate(wrt: Wrt | None, max_nodes: int) -> "AutodiffScratch":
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
            np.empty((max_nodes, _NUM_FIELDS), np.int32),
            *(np.empty(length, np.int32) for length in (NUM_ARGUMENTS, MAX_TEMPLATE_NODES, width)),
        )


def differentiate(program: Program, wrt: Wrt, outputs: NDArray[np.int32]) -> Program:
    """Differentiate every formula, with no guard. Names must be resolved, and macros inlined.

    Fill `outputs`, (formulas, wrt.width), with the number of each derivative's OUTPUT, or 0 where
    the formula does not contain that leaf.
    """
    room = wrt.growth * program.size + 2 * MARGIN
    work = AutodiffScratch.allocate(wrt._replace(guarded=False), program.longest())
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
    size = _emit(out, base, one, LITERAL, 0, 0, 1.0)
    size = _emit(out, base, zero, LITERAL, 0, 0, 0.0)
    is_guarded = work.guarded and work.masks[length - 1] != 0
    guard = trapping_outputs = -1
    for bank in range(TRAPPING * is_guarded, -1, -TRAPPING):
        size = _emit_values(work, out, base, size, length, bank, is_guarded)
        constant_varies = zero  # the VARIES flag of a node that depends on no active leaf
        if work.strict and bank != TRAPPING:
            work.arguments[RESULT] = work.node_info[length - 1, _VALUE]
            constant_varies, size = _instantiate(work, out, base, size, NOT_FINITE, zero)
            work.arguments[HAS_LOG] = one if has_log else constant_varies
            size = _forward_sweep(work, out, base, size, length, constant_varies)
        size = _reverse_sweep(work, out, base, size, length, constant_varies, bank)
        first_output = size
        size = _emit_outputs(
            work, out, base, size, length, guard, trapping_outputs, outputs[formula]
        )
        if bank == TRAPPING:
            size = _emit_guard(work, out, base, size, length, first_output)
            guard, trapping_outputs = size - 1, first_output
    return OUT_OF_SPACE if _is_full(out, base, size) else size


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
            if masks[operand] and _depends_on(work, code, j):
                masks[i] |= masks[operand]
                has_log = has_log or work.log_operand_masks[code] >> j & 1 == 1
        column = _wrt_column(work, out, base + i)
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
        work.totals[column] = _ABSENT
    for i in range(length):
        code, value = int(out.codes[base + i]), i
        if anew and not _is_full(out, base, size):
            value, size = size, _emit(out, base, size, code, 0, 0, out.values[base + i])
            for j in range(_ARITY[code]):
                operand = node_info[out.operands[base + i, j], _VALUE]
                out.operands[base + value, j] = arguments[OPERANDS + j] = operand
            arguments[RESULT] = value
            template = bank + template_index(code, 0, RESULT)
            value, size = _instantiate(work, out, base, size, template, value)
        node_info[i, _VALUE], node_info[i, _VARIES] = value, one
        node_info[i, _ADJOINT] = node_info[i, _ADJOINT_MAGNITUDE] = node_info[i, _MAGNITUDE] = -1
        column = _wrt_column(work, out, base + i)
        if column >= 0:
            work.totals[column] = _ZERO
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
        node = work.totals[column] if column >= 0 else work.node_info[length - 1, _VALUE]
        if column >= 0:
            numbers[column] = 0 if node == _ABSENT else number
        if node != _ABSENT and not _is_full(out, base, size):
            node = zero if node == _ZERO else node
            if guard >= 0:
                put(
                    out,
                    base + size,
                    _WHERE,
                    guard,
                    out.operands[base + earlier + number, 0],
                    node,
                    0.0,
                )
                node, size = size, size + 1
            size = _emit(out, base, size, OUTPUT, node, 0, float(number))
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
        total, size = _emit_add(out, base, size, total, out.operands[base + output, 0])
        if _is_full(out, base, size):
            return size
    for i in range(length):
        watched = WATCHED_OPERAND_MASKS[out.codes[base + i]]
        for j in range(_ARITY[out.codes[base + i]] if watched else 0):
            operand = out.operands[base + i, j]
            code = out.codes[base + operand]
            if watched >> j & 1 and WATCHED_OPERAND_MASKS[code] + 1 != 1 << _ARITY[code]:
                total, size = _emit_add(out, base, size, total, work.node_info[operand, _VALUE])
                if _is_full(out, base, size):
                    return size
    return _emit(out, base, size, _GUARD, total, 0, 0.0)


@helper
def _forward_sweep(
    work: AutodiffScratch, out: Nodes, base: int, size: int, length: int, constant_varies: int
) -> int:
    """Emit each node's magnitude and VARIES flag; return the new size.

    A node varies on a row if an operand does, along an edge that is live there. Otherwise it is
    locally constant: the same for all nearby values of the active leaves.
    """
    masks, node_info, one = work.masks, work.node_info, length
    for i in range(length):
        code, varies = int(out.codes[base + i]), -1
        _bind_arguments(work, out, base, i, masks[i], one, constant_varies)
        node_info[i, _MAGNITUDE], size = _instantiate(
            work, out, base, size, template_index(code, 0, MAGNITUDE), one
        )
        for j in range(_ARITY[code]):
            operand = out.operands[base + i, j]
            if masks[operand] and _depends_on(work, code, j):
                live, size = _instantiate(work, out, base, size, template_index(code, j, LIVE), one)
                if _is_full(out, base, size):
                    return size
                size = _emit(out, base, size, _MUL, node_info[operand, _VARIES], live, 0.0)
                varies, size = _emit_add(out, base, size, varies, size - 1)
        node_info[i, _VARIES] = one if varies < 0 else varies
    return size


@helper
def _reverse_sweep(
    work: AutodiffScratch,
    out: Nodes,
    base: int,
    size: int,
    length: int,
    constant_varies: int,
    bank: int,
) -> int:
    """Propagate adjoints from the result to the leaves' `totals`; return the new size."""
    masks, node_info, arguments, one, zero = (
        work.masks,
        work.node_info,
        work.arguments,
        length,
        length + 1,
    )
    node_info[length - 1, _ADJOINT], node_info[length - 1, _ADJOINT_MAGNITUDE] = one, zero
    if _wrt_column(work, out, base + length - 1) >= 0:
        work.totals[_wrt_column(work, out, base + length - 1)] = one
    for i in range(length - 1, -1, -1):
        code = int(out.codes[base + i])
        for j in range(_ARITY[code] if node_info[i, _ADJOINT] >= 0 else 0):
            operand = out.operands[base + i, j]
            if masks[operand] and _has_template(work, template_index(code, j, ADJOINT)):
                _bind_arguments(work, out, base, i, masks[operand], one, constant_varies)
                arguments[ADJOINT] = node_info[i, _ADJOINT]
                arguments[ADJOINT_MAGNITUDE] = node_info[i, _ADJOINT_MAGNITUDE]
                arguments[LIVE] = one
                for kind in range(LIVE if work.strict else ADJOINT, MAGNITUDE):
                    template = bank + template_index(code, j, kind)
                    arguments[kind], size = _instantiate(
                        work, out, base, size, template, arguments[kind]
                    )
                size = _accumulate(work, out, base, size, operand, length - 1, bank)
                if _is_full(out, base, size):
                    return size
    return size


@helper
def _accumulate(
    work: AutodiffScratch, out: Nodes, base: int, size: int, node: int, result: int, bank: int
) -> int:
    """Add the adjoint in `work.arguments` to a node's or to a leaf's total; return the new size."""
    node_info, arguments, column = (
        work.node_info,
        work.arguments,
        _wrt_column(work, out, base + node),
    )
    term, magnitude = arguments[ADJOINT], arguments[ADJOINT_MAGNITUDE]
    if column >= 0:
        arguments[RESULT] = node_info[result, _VALUE]
        term, size = _instantiate(work, out, base, size, bank + work.finish, term)
        work.totals[column], size = _emit_add(out, base, size, work.totals[column], term)
        return size
    if node_info[node, _ADJOINT] >= 0:
        arguments[RESULT] = node_info[node, _ADJOINT]
        arguments[MAGNITUDE] = node_info[node, _ADJOINT_MAGNITUDE]
        term, size = _instantiate(work, out, base, size, bank + JOIN, term)
        magnitude, size = _instantiate(work, out, base, size, bank + JOIN_MAGNITUDE, magnitude)
    node_info[node, _ADJOINT], node_info[node, _ADJOINT_MAGNITUDE] = term, magnitude
    return size


@helper
def _bind_arguments(
    work: AutodiffScratch,
    out: Nodes,
    base: int,
    node: int,
    mask: int,
    one: int,
    constant_varies: int,
) -> None:
    """Set the template arguments for a node. Only the columns in `mask` count as varying."""
    arguments, node_info = work.arguments, work.node_info
    arguments[RESULT], arguments[MAGNITUDE] = node_info[node, _VALUE], node_info[node, _MAGNITUDE]
    for j in range(_ARITY[out.codes[base + node]]):
        operand = out.operands[base + node, j]
        arguments[OPERANDS + j] = node_info[operand, _VALUE]
        if work.strict:
            arguments[MAGNITUDES + j] = node_info[operand, _MAGNITUDE]
            arguments[VARIES + j] = (
                node_info[operand, _VARIES] if work.masks[operand] & mask else constant_varies
            )
            if (
                out.codes[base + operand] == LITERAL
                and 0 < abs(out.values[base + operand]) < math.inf
            ):
                # A finite, non-zero literal absorbs nothing, and this lets the test for that fold
                # away.
                arguments[VARIES + j] = one


@helper
def _instantiate(
    work: AutodiffScratch, out: Nodes, base: int, size: int, template: int, default: int
) -> tuple[int, int]:
    """Append a template; return its root, or `default` if it is empty, and the new size."""
    bodies, remap, root = work.templates, work.remap, int(default)
    if _is_full(out, base, size):
        return root, size
    first = bodies.starts[template]
    for index in range(first, bodies.starts[template + 1]):
        code, value = int(bodies.codes[index]), bodies.values[index]
        if code == VARIABLE:
            root = int(work.arguments[int(value)])
        else:
            root, size = size, _emit(out, base, size, code, 0, 0, value)
            for j in range(_ARITY[code]):
                out.operands[base + root, j] = remap[bodies.operands[index, j]]
        remap[index - first] = root
    return root, size


@helper
def _is_full(out: Nodes, base: int, size: int) -> bool:
    return bool(base + size + MARGIN >= len(out.codes))


@helper
def _has_template(work: AutodiffScratch, template: int) -> bool:
    return bool(work.templates.starts[template + 1] > work.templates.starts[template])


@helper
def _depends_on(work: AutodiffScratch, code: int, position: int) -> bool:
    """Return whether an operator can vary when the operand at `position` does."""
    return _has_template(work, template_index(code, position, ADJOINT)) or _has_template(
        work, template_index(code, position, LIVE)
    )


@helper
def _wrt_column(work: AutodiffScratch, out: Nodes, index: int) -> int:
    """Return the Jacobian column of an active leaf, or -1 for any other node."""
    code = out.codes[index]
    if code not in (VARIABLE, PARAMETER):
        return -1
    return int(work.columns[int(out.values[index]) + work.first_parameter * (code == PARAMETER)])


@helper
def _emit_add(out: Nodes, base: int, size: int, total: int, term: int) -> tuple[int, int]:
    """Emit total + term, where a negative `total` means none; return the sum and the new size."""
    if total < 0:
        return term, size
    return size, _emit(out, base, size, _ADD, total, term, 0.0)


@helper
def _emit(out: Nodes, base: int, size: int, code: int, a: int, b: int, value: float) -> int:
    put(out, base + size, code, a, b, 0, value)
    return size + 1
