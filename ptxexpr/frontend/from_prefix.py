"""Formulas as arrays in prefix order, where an operator comes before its operands, to IR."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.errors import FormulaError, InputTypeError, PtxExprError
from ptxexpr.frontend.dialects import Vocabulary
from ptxexpr.frontend.source import Source, name_variables
from ptxexpr.frontend.text.diagnostics import advice_on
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

# The codes of leaves in a caller's arrays. They are public, and so can never change.
VARIABLE_CODE, CONSTANT_CODE, FIXED_CODE = -1, -2, -3
# In place of a node's code: the subtree that began at the place that the value gives.
REFERENCE = 255
MAX_COLUMNS, USUAL_COLUMNS = 1_000_000, 4096

_BAD_LENGTH, _BAD_CODE, _BAD_COLUMN, _INCOMPLETE, _LEFT_OVER = range(1, 6)
_RE = CODE["re"]
# The fields of an operator that waits for operands, which follow them.
_CODE, _PLACE, _COUNT, _OPERANDS = range(4)


class Prefix(NamedTuple):
    codes: Integers  # counted from FIXED_CODE, they are places in a table of the IR's codes
    values: NDArray[np.float64]
    offsets: Integers  # where each formula begins
    lengths: Integers  # 0 for one that is to be NaN


class Conversion(NamedTuple):
    table: NDArray[np.uint8]
    arity: NDArray[np.uint8]
    stack: NDArray[np.int32]
    made: NDArray[np.int32]  # the node of the subtree that begins at each place

    @staticmethod
    def allocate(table: Sequence[int], arity: NDArray[np.uint8], longest: int) -> "Conversion":
        room = np.empty((longest, _OPERANDS + MAX_ARITY), np.int32), np.empty(longest, np.int32)
        return Conversion(read_only(np.array(table, np.uint8)), arity, *room)


def convert(
    prefix: Prefix, table: Sequence[int], arity: NDArray[np.uint8], columns: int
) -> tuple[Nodes, list[int], Integers]:
    """The nodes, the columns in use, and (kind, place) for each formula's mistake.

    A formula with a mistake becomes NaN.
    """
    for array in prefix:
        array.setflags(write=False)
    sizes = np.maximum(prefix.lengths, 1)
    out = Nodes.allocate(int(sizes.sum()), len(sizes))
    sizes.cumsum(out=out.starts[1:])
    longest = int(sizes.max(initial=0))
    used, mistakes = np.zeros(columns, np.bool_), np.zeros((len(sizes), 2), np.int64)

    def prepare(share: tuple[int, int]) -> tuple[Any, ...]:
        return prefix, *share, Conversion.allocate(table, arity, longest), out, used, mistakes

    _convert.each(len(out.codes), partition(out.starts), prepare)
    return out, used.nonzero()[0].tolist(), mistakes


@Loop
def _convert(
    prefix: Prefix,
    first: int,
    stop: int,
    work: Conversion,
    out: Nodes,
    used: NDArray[np.bool_],
    mistakes: Integers,
) -> None:
    codes, values, offsets, lengths = prefix
    for formula in range(first, stop):
        base, given = out.starts[formula], (codes, values, offsets[formula], lengths[formula])
        mistake, place = convert_into(given, work, out, base, used)
        if mistake:
            mistakes[formula, 0], mistakes[formula, 1] = mistake, place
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
    """Writes one formula from `base` on, and gives the kind and the place of any mistake."""
    (codes, values, start, length), (table, arity, stack, made) = formula, work
    mistake, size, top, place = _INCOMPLETE if length else _BAD_LENGTH, 0, -1, 0
    for place in range(length):
        given, value = codes[start + place], float(values[start + place])
        if not mistake or not FIXED_CODE <= given < FIXED_CODE + len(table):
            mistake = _BAD_CODE if mistake else _LEFT_OVER
            break
        code = table[given - FIXED_CODE]
        if code == REFERENCE:
            put(out, base + size, _RE, made[int(value)], 0, 0, 0.0)
        elif arity[code]:
            top += 1
            stack[top, _CODE], stack[top, _PLACE], stack[top, _COUNT] = code, place, 0
            stack[top, _OPERANDS + 1] = stack[top, _OPERANDS + 2] = 0
            continue
        elif code == VARIABLE and not (0 <= value < len(used) and int(value) == value):
            mistake = _BAD_COLUMN
            break
        else:
            put(out, base + size, code, 0, 0, 0, value)
            if code == VARIABLE and not used[int(value)]:  # threads share this memory
                used[int(value)] = True
        made[place] = size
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
            made[stack[top, _PLACE]] = size
            size, top = size + 1, top - 1
        mistake = 0 if top < 0 else mistake
    return mistake, place


def from_arrays(
    codes: NDArray[Any],
    values: NDArray[Any],
    lengths: NDArray[Any],
    operators: tuple[str, ...],
    dialect: Vocabulary,
    variables: tuple[str, ...] | None,
) -> Source:
    """For a caller's arrays, of which nothing is trusted."""
    check_arrays(codes, values, lengths)
    (count, width), table = codes.shape, table_for(operators, dialect)
    prefix = Prefix(
        np.require(codes, np.int64, ["C", "A"]).reshape(-1),
        np.require(values, np.float64, ["C", "A"]).reshape(-1),
        np.arange(count) * width,
        np.where((lengths > 0) & (lengths <= min(width, MAX_NODES)), lengths, 0).astype(np.int64),
    )
    macros = macros_of(dialect)
    columns = MAX_COLUMNS if variables is None else len(variables)
    nodes, used, mistakes = convert(prefix, table, arities(macros), min(columns, USUAL_COLUMNS))
    if columns > USUAL_COLUMNS and _BAD_COLUMN in mistakes[:, 0]:
        nodes, used, mistakes = convert(prefix, table, arities(macros), columns)

    def explain(member: int) -> PtxExprError:
        mistake, place = mistakes[member]
        if mistake == _BAD_LENGTH and MAX_NODES < lengths[member] <= width:
            return too_large()
        if mistake == _BAD_LENGTH:
            return FormulaError(f"its length is {lengths[member]}, and not from 1 to {width}")
        if mistake == _INCOMPLETE:
            return FormulaError(f"an operator lacks operands when its {place + 1} node(s) end")
        if mistake == _LEFT_OVER:
            return FormulaError(f"it is whole after {place} of its {lengths[member]} nodes")
        if mistake == _BAD_COLUMN:
            found, wanted = values[member, place], f"a whole number from 0 to {columns - 1:,}"
            return FormulaError(f"node {place} is a variable of column {found}, not of {wanted}")
        return FormulaError(
            f"node {place} has the code {codes[member, place]}, which is not px.VARIABLE, "
            f"px.CONSTANT, px.FIXED or the place of one of the {len(operators)} operator(s)"
        )

    errors = {i: explain(i) for i in mistakes[:, 0].nonzero()[0].tolist()}
    names = tuple(labels := labels_for(used, dialect, variables))
    if errors or len(used) < len(labels) or len(used) > MAX_NAMES:
        nodes, names = name_variables(nodes, labels)
    return source_of(Program(nodes, names, (), macros), dialect, variables)._replace(errors=errors)


@functools.lru_cache(maxsize=64)
def table_for(operators: tuple[str, ...], dialect: Vocabulary) -> tuple[int, ...]:
    return LITERAL, NUMBER, VARIABLE, *(operator_code(name, dialect) for name in operators)


def labels_for(
    used: list[int], dialect: Vocabulary, variables: tuple[str, ...] | None
) -> list[str]:
    """The names of the columns up to the last in use, and "" for those that are not."""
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
    if name in INFIXES:
        return dialect.of_sign(INFIXES[name][0]).code
    if name not in dialect.functions:
        raise FormulaError(f"unsupported operator {name!r}{advice_on(name, dialect)}")
    return dialect.functions[name].code
