"""Convert well-formed formulas in prefix (Polish) notation, given as arrays, to IR."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.frontend.check_prefix import errors_of
from ptxexpr.frontend.dialects import Vocabulary
from ptxexpr.frontend.source import Errors, Source, name_variables
from ptxexpr.frontend.text.reader import macros_of
from ptxexpr.ir.program import (
    CODE,
    LITERAL,
    MAX_ARITY,
    MAX_NAMES,
    VARIABLE,
    Integers,
    Nodes,
    Program,
    arities,
    partition,
    put,
)
from ptxexpr.ir.trees import Trees, columns_needed
from ptxexpr.jit.loops import Loop, helper

# A pseudo-opcode for a back-reference: its value is the position where an earlier subtree began.
REFERENCE = 255

_RE = CODE["re"]
# The fields of a stack entry, which is an operator whose operands are still being read.
(
    _CODE,  # its opcode
    _POSITION,  # its position in the prefix formula
    _COUNT,  # the number of operands read so far
    _OPERANDS,  # the first of MAX_ARITY node indices
) = range(4)


class PrefixArrays(NamedTuple):
    """Holds many prefix formulas in flat arrays."""

    codes: NDArray[np.uint8]  # IR opcodes, and REFERENCE
    values: NDArray[Any]
    offsets: Integers  # (formulas,): where each formula begins in `codes` and `values`
    sizes: NDArray[Any]  # (formulas,)
    valid: NDArray[np.bool_]  # (formulas,): the others become so many NaNs


class Conversion(NamedTuple):
    """Holds one thread's lookup table and scratch arrays."""

    arity: NDArray[np.uint8]  # by IR opcode
    stack: NDArray[np.int32]
    node_at: NDArray[np.int32]  # the IR node of the subtree that begins at each position

    @staticmethod
    def allocate(arity: NDArray[np.uint8], longest: int) -> "Conversion":
        scratch = np.empty((longest, _OPERANDS + MAX_ARITY), np.int32), np.empty(longest, np.int32)
        return Conversion(arity, *scratch)


def convert(
    prefix: PrefixArrays, arity: NDArray[np.uint8], columns: int
) -> tuple[Nodes, list[int]]:
    """Convert the formulas; return the nodes, and the indices of the used columns."""
    out = Nodes.allocate(int(prefix.sizes.sum()), len(prefix.sizes))
    prefix.sizes.cumsum(out=out.starts[1:], dtype=np.int64)
    longest, used = int(prefix.sizes.max(initial=0)), np.zeros(columns, np.bool_)

    def prepare(span: tuple[int, int]) -> tuple[Any, ...]:
        return prefix, *span, Conversion.allocate(arity, longest), out, used

    _convert.each(partition(out.starts), prepare)
    return out, used.nonzero()[0].tolist()


@Loop
def _convert(
    prefix: PrefixArrays,
    first: int,
    stop: int,
    work: Conversion,
    out: Nodes,
    used: NDArray[np.bool_],
) -> None:
    for formula in range(first, stop):
        row = prefix.codes, prefix.values, prefix.offsets[formula], prefix.valid[formula]
        convert_into(row, work, out, formula, used)


@helper
def convert_into(
    row: tuple[NDArray[Any], NDArray[Any], int, bool],
    work: Conversion,
    out: Nodes,
    formula: int,
    used: NDArray[np.bool_],
) -> None:
    """Convert one formula, given as (codes, values, start, valid), and mark its columns."""
    (codes, values, start, valid), (arity, stack, node_at) = row, work
    base, size, top = out.starts[formula], 0, -1
    for position in range(out.starts[formula + 1] - base):
        if not valid:
            put(out, base + position, LITERAL, 0, 0, 0, math.nan)
            continue
        code, value = codes[start + position], float(values[start + position])
        if code == REFERENCE:
            put(out, base + size, _RE, node_at[int(value)], 0, 0, 0.0)
        elif arity[code]:
            top += 1
            stack[top, _CODE], stack[top, _POSITION], stack[top, _COUNT] = code, position, 0
            stack[top, _OPERANDS + 1] = stack[top, _OPERANDS + 2] = 0
            continue
        else:
            put(out, base + size, code, 0, 0, 0, value)
            if code == VARIABLE and not used[int(value)]:  # test first: threads share `used`
                used[int(value)] = True
        node_at[position] = size
        size += 1
        while top >= 0:
            stack[top, _OPERANDS + stack[top, _COUNT]] = size - 1
            stack[top, _COUNT] += 1
            if stack[top, _COUNT] < arity[stack[top, _CODE]]:
                break
            a, b, c = (
                stack[top, _OPERANDS],
                stack[top, _OPERANDS + 1],
                stack[top, _OPERANDS + 2],
            )
            put(out, base + size, stack[top, _CODE], a, b, c, 0.0)
            node_at[stack[top, _POSITION]] = size
            size, top = size + 1, top - 1


def from_trees(trees: Trees, dialect: Vocabulary, variables: tuple[str, ...] | None) -> Source:
    """Convert trees that are on the host."""
    (count, width), macros = trees.codes.shape, macros_of(dialect)
    flat = trees.codes.reshape(-1), trees.values.reshape(-1)
    prefix = PrefixArrays(*flat, np.arange(count) * width, trees.sizes, trees.numbers >= 0)
    nodes, used = convert(prefix, arities(macros), columns_needed(trees.numbers, trees.details))
    names = tuple(labels := column_labels(used, dialect, variables))
    if len(used) < len(labels) or len(used) > MAX_NAMES:
        nodes, names = name_variables(nodes, labels)
    errors = errors_of(trees.numbers, trees.details)
    return source_of(Program(nodes, names, (), macros), dialect, variables, errors)


def column_labels(
    used: list[int], dialect: Vocabulary, variables: tuple[str, ...] | None
) -> list[str]:
    """List the column names up to the last used column, with "" for the unused ones."""
    labels = [""] * (used[-1] + 1 if used else 0)
    for column in used:
        labels[column] = dialect.column(column) if variables is None else variables[column]
    return labels


def source_of(
    program: Program, dialect: Vocabulary, variables: tuple[str, ...] | None, errors: Errors
) -> Source:
    numbered = frozenset(program.variables if variables is None else ())
    return Source(program, dialect, numbered=numbered, errors=errors)
