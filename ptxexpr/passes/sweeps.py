"""Defines the two sweeps of reverse-mode autodiff over one formula, and their working memory.

Both append nodes to `out[base:]`, where the formula has been copied, by instantiating the templates
of `passes.adjoints`. Once `out` is full they append no more, and `passes.autodiff` asks for room.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.ir.program import (
    ARITY,
    CODE,
    LITERAL,
    PARAMETER,
    VARIABLE,
    Indices,
    Integers,
    Nodes,
    put,
)
from ptxexpr.jit.loops import helper
from ptxexpr.passes.adjoints import (
    ADJOINT,
    ADJOINT_MAGNITUDE,
    JOIN,
    JOIN_MAGNITUDE,
    LIVE,
    MAGNITUDE,
    MAGNITUDES,
    MAX_TEMPLATE_NODES,
    OPERANDS,
    RESULT,
    VARIES,
    template_index,
)

_ADD, _MUL = CODE["add"], CODE["mul"]
_ARITY = tuple(ARITY)
MARGIN = MAX_TEMPLATE_NODES + 8  # nodes that must be free before a template is instantiated
ABSENT = -2  # in `totals`: the formula does not contain the leaf
ZERO = -1  # in `totals`: it does, but no adjoint has reached the leaf
# The columns of `node_info`. Each holds the output node that computes this quantity for an input
# node, or -1 until there is one. The last three are only for strict derivatives.
NODE_VALUE, NODE_ADJOINT, NODE_ADJOINT_MAGNITUDE, NODE_MAGNITUDE, NODE_VARIES, NUM_FIELDS = range(6)


class AutodiffScratch(NamedTuple):
    """Holds the templates, the fields of a `Wrt`, and one thread's working memory."""

    templates: Nodes
    log_operand_masks: Indices  # see `adjoints.LOG_OPERAND_MASKS`
    columns: Indices  # `Wrt.variables`, and then `Wrt.parameters`
    first_parameter: int
    strict: bool
    guarded: bool
    finish: int  # the template that ends a path
    # By node: a bit for each Jacobian column that it depends on. Columns share bits modulo 63,
    # which at worst treats a locally constant node as varying.
    masks: Integers
    node_info: NDArray[np.int32]  # (nodes, NUM_FIELDS)
    arguments: Indices  # template argument -> output node
    remap: Indices  # template node -> output node
    totals: Indices  # Jacobian column -> output node of its derivative, or ABSENT or ZERO


@helper
def forward_sweep(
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
        node_info[i, NODE_MAGNITUDE], size = instantiate(
            work, out, base, size, template_index(code, 0, MAGNITUDE), one
        )
        for j in range(_ARITY[code]):
            operand = out.operands[base + i, j]
            if masks[operand] and depends_on(work, code, j):
                live, size = instantiate(work, out, base, size, template_index(code, j, LIVE), one)
                if is_full(out, base, size):
                    return size
                size = emit(out, base, size, _MUL, node_info[operand, NODE_VARIES], live, 0.0)
                varies, size = emit_add(out, base, size, varies, size - 1)
        node_info[i, NODE_VARIES] = one if varies < 0 else varies
    return size


@helper
def reverse_sweep(
    work: AutodiffScratch,
    out: Nodes,
    base: int,
    size: int,
    length: int,
    constant_varies: int,
    bank: int,
) -> int:
    """Propagate adjoints from the result to the leaves' `totals`; return the new size."""
    masks, node_info, arguments = work.masks, work.node_info, work.arguments
    one, zero = length, length + 1
    node_info[length - 1, NODE_ADJOINT], node_info[length - 1, NODE_ADJOINT_MAGNITUDE] = one, zero
    if wrt_column(work, out, base + length - 1) >= 0:
        work.totals[wrt_column(work, out, base + length - 1)] = one
    for i in range(length - 1, -1, -1):
        code = int(out.codes[base + i])
        for j in range(_ARITY[code] if node_info[i, NODE_ADJOINT] >= 0 else 0):
            operand = out.operands[base + i, j]
            if masks[operand] and _has_template(work, template_index(code, j, ADJOINT)):
                _bind_arguments(work, out, base, i, masks[operand], one, constant_varies)
                arguments[ADJOINT] = node_info[i, NODE_ADJOINT]
                arguments[ADJOINT_MAGNITUDE] = node_info[i, NODE_ADJOINT_MAGNITUDE]
                arguments[LIVE] = one
                for kind in range(LIVE if work.strict else ADJOINT, MAGNITUDE):
                    template = bank + template_index(code, j, kind)
                    arguments[kind], size = instantiate(
                        work, out, base, size, template, arguments[kind]
                    )
                size = _accumulate(work, out, base, size, operand, length - 1, bank)
                if is_full(out, base, size):
                    return size
    return size


@helper
def _accumulate(
    work: AutodiffScratch, out: Nodes, base: int, size: int, node: int, result: int, bank: int
) -> int:
    """Add the adjoint in `work.arguments` to a node's or to a leaf's total; return the new size."""
    node_info, arguments = work.node_info, work.arguments
    column = wrt_column(work, out, base + node)
    term, magnitude = arguments[ADJOINT], arguments[ADJOINT_MAGNITUDE]
    if column >= 0:
        arguments[RESULT] = node_info[result, NODE_VALUE]
        term, size = instantiate(work, out, base, size, bank + work.finish, term)
        work.totals[column], size = emit_add(out, base, size, work.totals[column], term)
        return size
    if node_info[node, NODE_ADJOINT] >= 0:
        arguments[RESULT] = node_info[node, NODE_ADJOINT]
        arguments[MAGNITUDE] = node_info[node, NODE_ADJOINT_MAGNITUDE]
        term, size = instantiate(work, out, base, size, bank + JOIN, term)
        magnitude, size = instantiate(work, out, base, size, bank + JOIN_MAGNITUDE, magnitude)
    node_info[node, NODE_ADJOINT], node_info[node, NODE_ADJOINT_MAGNITUDE] = term, magnitude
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
    arguments[RESULT] = node_info[node, NODE_VALUE]
    arguments[MAGNITUDE] = node_info[node, NODE_MAGNITUDE]
    for j in range(_ARITY[out.codes[base + node]]):
        operand = out.operands[base + node, j]
        arguments[OPERANDS + j] = node_info[operand, NODE_VALUE]
        if work.strict:
            arguments[MAGNITUDES + j] = node_info[operand, NODE_MAGNITUDE]
            arguments[VARIES + j] = (
                node_info[operand, NODE_VARIES] if work.masks[operand] & mask else constant_varies
            )
            if (
                out.codes[base + operand] == LITERAL
                and 0 < abs(out.values[base + operand]) < math.inf
            ):
                # A finite, non-zero literal absorbs nothing, and this lets the test for that fold
                # away.
                arguments[VARIES + j] = one


@helper
def instantiate(
    work: AutodiffScratch, out: Nodes, base: int, size: int, template: int, default: int
) -> tuple[int, int]:
    """Append a template; return its root, or `default` if it is empty, and the new size."""
    bodies, remap, root = work.templates, work.remap, int(default)
    if is_full(out, base, size):
        return root, size
    first = bodies.starts[template]
    for index in range(first, bodies.starts[template + 1]):
        code, value = int(bodies.codes[index]), bodies.values[index]
        if code == VARIABLE:
            root = int(work.arguments[int(value)])
        else:
            root, size = size, emit(out, base, size, code, 0, 0, value)
            for j in range(_ARITY[code]):
                out.operands[base + root, j] = remap[bodies.operands[index, j]]
        remap[index - first] = root
    return root, size


@helper
def is_full(out: Nodes, base: int, size: int) -> bool:
    return bool(base + size + MARGIN >= len(out.codes))


@helper
def _has_template(work: AutodiffScratch, template: int) -> bool:
    return bool(work.templates.starts[template + 1] > work.templates.starts[template])


@helper
def depends_on(work: AutodiffScratch, code: int, position: int) -> bool:
    """Return whether an operator can vary when the operand at `position` does."""
    return _has_template(work, template_index(code, position, ADJOINT)) or _has_template(
        work, template_index(code, position, LIVE)
    )


@helper
def wrt_column(work: AutodiffScratch, out: Nodes, index: int) -> int:
    """Return the Jacobian column of an active leaf, or -1 for any other node."""
    code = out.codes[index]
    if code not in (VARIABLE, PARAMETER):
        return -1
    return int(work.columns[int(out.values[index]) + work.first_parameter * (code == PARAMETER)])


@helper
def emit_add(out: Nodes, base: int, size: int, total: int, term: int) -> tuple[int, int]:
    """Emit total + term, where a negative `total` means none; return the sum and the new size."""
    if total < 0:
        return term, size
    return size, emit(out, base, size, _ADD, total, term, 0.0)


@helper
def emit(out: Nodes, base: int, size: int, code: int, a: int, b: int, value: float) -> int:
    put(out, base + size, code, a, b, 0, value)
    return size + 1
