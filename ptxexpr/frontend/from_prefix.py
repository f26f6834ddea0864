"""Convert formulas in prefix (Polish) notation, given as arrays, to IR."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.errors import FormulaError, InputTypeError, PtxExprError
from ptxexpr.frontend.dialects import Vocabulary
from ptxexpr.frontend.source import Source, name_variables
from ptxexpr.frontend.text.diagnostics import unknown_function_hint
from ptxexpr.frontend.text.lexicon import INFIXES
from ptxexpr.frontend.text.reader import macros_of
from ptxexpr.ir.program import (
    CODE,
    LITERAL,
    MAX_ARITY,
    MAX_NAMES,
    MAX_NODES,
    NUMBER,
    VARIABLE,
    Integers,
    Nodes,
    Program,
    arities,
    partition,
    put,
    too_large,
)
from ptxexpr.jit.loops import Loop, helper, read_only
from ptxexpr.util.strided import Array

# The codes of leaves in a caller's arrays. They are public, so their values must never change.
VARIABLE_CODE, CONSTANT_CODE, FIXED_CODE = -1, -2, -3
# A pseudo-opcode for a back-reference: its value is the position where an earlier subtree began.
REFERENCE = 255
MAX_COLUMNS = 1_000_000
# The first attempt allows this many columns, which keeps the array of used columns small.
INITIAL_COLUMNS = 4096

# Error codes. 0 is success.
_BAD_LENGTH, _BAD_CODE, _BAD_COLUMN, _INCOMPLETE, _TRAILING_NODES = range(1, 6)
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

    codes: Integers  # code - FIXED_CODE is an index into `Conversion.table`
    values: NDArray[np.float64]
    offsets: Integers  # (formulas,): where each formula begins in `codes` and `values`
    lengths: Integers  # (formulas,): 0 marks an invalid length, and the formula becomes NaN


class Conversion(NamedTuple):
    """Holds one thread's lookup tables and scratch arrays."""

    table: NDArray[np.uint8]  # the IR opcode for each of the caller's codes, from FIXED_CODE up
    arity: NDArray[np.uint8]  # by IR opcode
    stack: NDArray[np.int32]
    node_at: NDArray[np.int32]  # the IR node of the subtree that begins at each position

    @staticmethod
    def allocate(table: Sequence[int], arity: NDArray[np.uint8], longest: int) -> "Conversion":
        scratch = np.empty((longest, _OPERANDS + MAX_ARITY), np.int32), np.empty(longest, np.int32)
        return Conversion(read_only(np.array(table, np.uint8)), arity, *scratch)


def convert(
    prefix: PrefixArrays, table: Sequence[int], arity: NDArray[np.uint8], columns: int
) -> tuple[Nodes, list[int], Integers]:
    """Convert the formulas; return the nodes, the indices of the used columns, and the errors.

    The errors have shape (formulas, 2), with rows (error code, position). A formula with an error
    becomes NaN.
    """
    for array in prefix:
        array.setflags(write=False)
    sizes = np.maximum(prefix.lengths, 1)
    out = Nodes.allocate(int(sizes.sum()), len(sizes))
    sizes.cumsum(out=out.starts[1:])
    longest = int(sizes.max(initial=0))
    used, error_table = np.zeros(columns, np.bool_), np.zeros((len(sizes), 2), np.int64)

    def prepare(span: tuple[int, int]) -> tuple[Any, ...]:
        return prefix, *span, Conversion.allocate(table, arity, longest), out, used, error_table

    _convert.each(partition(out.starts), prepare)
    return out, used.nonzero()[0].tolist(), error_table


@Loop
def _convert(
    prefix: PrefixArrays,
    first: int,
    stop: int,
    work: Conversion,
    out: Nodes,
    used: NDArray[np.bool_],
    error_table: Integers,
) -> None:
    codes, values, offsets, lengths = prefix
    for formula in range(first, stop):
        base, arrays = out.starts[formula], (codes, values, offsets[formula], lengths[formula])
        error_code, position = convert_into(arrays, work, out, base, used)
        if error_code:
            error_table[formula, 0], error_table[formula, 1] = error_code, position
            for at in range(base, out.starts[formula + 1]):
                put(out, at, LITERAL, 0, 0, 0, math.nan)


@helper
def convert_into(
    formula: tuple[NDArray[Any], NDArray[Any], int, int],
    work: Conversion,
    out: Nodes,
    base: int,
    used: NDArray[np.bool_],
) -> tuple[int, int]:
    """Convert one formula into `out` from node `base` on; return (error code, position).

    `formula` is (codes, values, start, length). The error code is 0 on success.
    """
    (codes, values, start, length), (table, arity, stack, node_at) = formula, work
    error_code, size, top, position = _INCOMPLETE if length else _BAD_LENGTH, 0, -1, 0
    for position in range(length):
        public_code, value = codes[start + position], float(values[start + position])
        if not error_code or not FIXED_CODE <= public_code < FIXED_CODE + len(table):
            error_code = _BAD_CODE if error_code else _TRAILING_NODES
            break
        code = table[public_code - FIXED_CODE]
        if code == REFERENCE:
            put(out, base + size, _RE, node_at[int(value)], 0, 0, 0.0)
        elif arity[code]:
            top += 1
            stack[top, _CODE], stack[top, _POSITION], stack[top, _COUNT] = code, position, 0
            stack[top, _OPERANDS + 1] = stack[top, _OPERANDS + 2] = 0
            continue
        elif code == VARIABLE and not (0 <= value < len(used) and int(value) == value):
            error_code = _BAD_COLUMN
            break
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
        error_code = 0 if top < 0 else error_code
    return error_code, position


def from_arrays(
    codes: NDArray[Any],
    values: NDArray[Any],
    lengths: NDArray[Any],
    operators: tuple[str, ...],
    dialect: Vocabulary,
    variables: tuple[str, ...] | None,
) -> Source:
    """Validate and convert a caller's arrays.

    `codes` and `values` have shape (formulas, max_len), and `lengths` has shape (formulas,).
    """
    check_arrays(codes, values, lengths)
    (count, width), table = codes.shape, opcode_table(operators, dialect)
    prefix = PrefixArrays(
        np.require(codes, np.int64, ["C", "A"]).reshape(-1),
        np.require(values, np.float64, ["C", "A"]).reshape(-1),
        np.arange(count) * width,
        np.where((lengths > 0) & (lengths <= min(width, MAX_NODES)), lengths, 0).astype(np.int64),
    )
    macros = macros_of(dialect)
    columns = MAX_COLUMNS if variables is None else len(variables)
    nodes, used, error_table = convert(
        prefix, table, arities(macros), min(columns, INITIAL_COLUMNS)
    )
    if columns > INITIAL_COLUMNS and _BAD_COLUMN in error_table[:, 0]:
        nodes, used, error_table = convert(prefix, table, arities(macros), columns)

    def explain(formula: int) -> PtxExprError:
        error_code, position = error_table[formula]
        if error_code == _BAD_LENGTH and MAX_NODES < lengths[formula] <= width:
            return too_large()
        if error_code == _BAD_LENGTH:
            return FormulaError(f"its length is {lengths[formula]}, and not from 1 to {width}")
        if error_code == _INCOMPLETE:
            return FormulaError(f"an operator lacks operands when its {position + 1} node(s) end")
        if error_code == _TRAILING_NODES:
            return FormulaError(f"it is whole after {position} of its {lengths[formula]} nodes")
        if error_code == _BAD_COLUMN:
            found, wanted = values[formula, position], f"a whole number from 0 to {columns - 1:,}"
            return FormulaError(f"node {position} is a variable of column {found}, not of {wanted}")
        return FormulaError(
            f"node {position} has the code {codes[formula, position]}, which is not px.VARIABLE, "
            f"px.CONSTANT, px.FIXED or the place of one of the {len(operators)} operator(s)"
        )

    errors = {i: explain(i) for i in error_table[:, 0].nonzero()[0].tolist()}
    names = tuple(labels := column_labels(used, dialect, variables))
    if errors or len(used) < len(labels) or len(used) > MAX_NAMES:
        nodes, names = name_variables(nodes, labels)
    return source_of(Program(nodes, names, (), macros), dialect, variables)._replace(errors=errors)


@functools.lru_cache(maxsize=64)
def opcode_table(operators: tuple[str, ...], dialect: Vocabulary) -> tuple[int, ...]:
    """Return the IR opcodes for the three kinds of leaf and then for `operators`."""
    return LITERAL, NUMBER, VARIABLE, *(operator_code(name, dialect) for name in operators)


def column_labels(
    used: list[int], dialect: Vocabulary, variables: tuple[str, ...] | None
) -> list[str]:
    """List the column names up to the last used column, with "" for the unused ones."""
    labels = [""] * (used[-1] + 1 if used else 0)
    for column in used:
        labels[column] = dialect.column(column) if variables is None else variables[column]
    return labels


def source_of(program: Program, dialect: Vocabulary, variables: tuple[str, ...] | None) -> Source:
    return Source(
        program, dialect, numbered=frozenset(program.variables if variables is None else ())
    )


def check_arrays(codes: Array, values: Array, lengths: Array) -> None:
    if len(codes.shape) != 2 or values.shape != codes.shape or lengths.shape != codes.shape[:1]:
        raise FormulaError(
            "codes and values must have the shape (formulas, max_len), and lengths (formulas,), "
            f"not {codes.shape}, {values.shape} and {lengths.shape}"
        )
    if 0 not in codes.shape and codes.dtype.kind != "i":
        raise InputTypeError(f"codes must hold signed integers, not {codes.dtype}")
    if 0 not in lengths.shape and lengths.dtype.kind not in "iu":
        raise InputTypeError(f"lengths must hold integers, not {lengths.dtype}")


def operator_code(name: str, dialect: Vocabulary) -> int:
    """Return the opcode of a function name or an infix symbol in a dialect."""
    if name in INFIXES:
        return dialect.for_symbol(INFIXES[name][0]).code
    if name not in dialect.functions:
        raise FormulaError(f"unsupported operator {name!r}{unknown_function_hint(name, dialect)}")
    return dialect.functions[name].code
