"""Check prefix arrays and copy them to `Trees`, in one loop for the host and for a GPU."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.errors import DataError, FormulaError, InputTypeError, MemberError, PtxExprError
from ptxexpr.frontend.dialects import Vocabulary
from ptxexpr.frontend.source import Errors, expanded_sizes, too_large_expanded
from ptxexpr.frontend.text.diagnostics import unknown_function_hint
from ptxexpr.frontend.text.lexicon import INFIXES
from ptxexpr.frontend.text.reader import macros_of
from ptxexpr.ir.program import LITERAL, MAX_NODES, NUMBER, VARIABLE, arities, too_large
from ptxexpr.ir.trees import ORIGIN, Grammar, Trees
from ptxexpr.jit.loops import helper, read_only
from ptxexpr.util.strided import Array

# The codes of leaves in a caller's arrays. They are public, so their values must never change.
VARIABLE_CODE, CONSTANT_CODE, FIXED_CODE = -1, -2, -3
MAX_COLUMNS = 1_000_000

# The fields of a row of `Rules.table`.
OPCODE, ARITY, _IS_VARIABLE, _EXPANDED_SIZE = range(4)

# The error codes in `Trees.numbers`.
(
    _BAD_LENGTH,
    TOO_LARGE,
    TOO_LARGE_EXPANDED,
    _BAD_CODE,
    _BAD_COLUMN,
    _BAD_INTEGER_COLUMN,
    INCOMPLETE,
    _TRAILING_NODES,
    NO_EVOGP_FUNCTION,
    SEVERAL_OUTPUTS,
    OUT_OF_RANGE,
    TOO_FEW_VALUES,
    BAD_TOKEN,
    NO_END,
    NO_NODES,
    TRAILING_TOKENS,
    EARLY_OPERATOR,
    SEVERAL_TREES,
) = range(-1, -19, -1)
_COLUMN_RANGE = "not of a whole number from 0 to {2:,.0f}"
# The messages, over a tree's `details`.
_MESSAGES: dict[int, tuple[type[PtxExprError], str]] = {
    _BAD_LENGTH: (FormulaError, "its length is {0:.0f}, and not from 1 to {1:.0f}"),
    _BAD_CODE: (
        FormulaError,
        "node {0:.0f} has the code {1:.0f}, which is not px.VARIABLE, px.CONSTANT, px.FIXED or "
        "the place of one of the {2:.0f} operator(s)",
    ),
    _BAD_COLUMN: (FormulaError, "node {0:.0f} is a variable of column {1}, " + _COLUMN_RANGE),
    _BAD_INTEGER_COLUMN: (
        FormulaError,
        "node {0:.0f} is a variable of column {1:.0f}, " + _COLUMN_RANGE,
    ),
    INCOMPLETE: (FormulaError, "an operator lacks operands when its {0:.0f} node(s) end"),
    _TRAILING_NODES: (FormulaError, "it is whole after {0:.0f} of its {1:.0f} nodes"),
    NO_EVOGP_FUNCTION: (
        FormulaError,
        "node {0:.0f} has the type {1:.0f} and the value {2:g}, which is none of EvoGP's functions",
    ),
    SEVERAL_OUTPUTS: (
        FormulaError,
        "the trees have output nodes for several outputs, and a formula has one",
    ),
    OUT_OF_RANGE: (MemberError, "there is no formula {0:.0f} in a population of {1:.0f}"),
    TOO_FEW_VALUES: (DataError, "it has {0:.0f} constant(s), and params had {1:.0f} column(s)"),
    BAD_TOKEN: (FormulaError, "token {0:.0f} has the id {1:.0f}, which the vocabulary lacks"),
    NO_END: (FormulaError, "it is unfinished, as it has no end token"),
    NO_NODES: (FormulaError, "it is empty"),
    TRAILING_TOKENS: (FormulaError, "it is whole before token {0:.0f}"),
    EARLY_OPERATOR: (FormulaError, "token {0:.0f} takes {1:.0f} operand(s), and follows {2:.0f}"),
    SEVERAL_TREES: (FormulaError, "its {0:.0f} nodes leave {1:.0f} values, and not one"),
}


@dataclass(frozen=True, eq=False)
class Rules:
    """Says what the arrays of one search may hold."""

    table: NDArray[Any]  # a row for each of the caller's codes, from FIXED_CODE up, or for each id
    columns: int
    grammar: Grammar


class Given(NamedTuple):
    """Holds what the loop reads."""

    codes: Any  # (trees, width)
    values: Any  # (trees, width)
    lengths: Any  # (trees, any), whose first column counts
    table: Any  # as in `Rules`
    columns: int
    max_len: int  # the width of the caller's arrays, from which padding may have been cut
    integral: bool  # whether the caller's values are integers, for a message


@functools.lru_cache(maxsize=64)
def rules_for(operators: tuple[str, ...], dialect: Vocabulary, columns: int | None) -> Rules:
    """Return the rules for these operators, and for so many `variables` if there are any."""
    listed, macros = [operator_code(name, dialect) for name in operators], macros_of(dialect)
    codes = [LITERAL, NUMBER, VARIABLE, *listed]
    fields = (
        codes,
        arities(macros)[codes],
        np.equal(codes, VARIABLE),
        expanded_sizes(dialect)[codes],
    )
    table = read_only(np.column_stack(fields).astype(np.int32))
    grammar = Grammar.of(frozenset(listed), macros)
    return Rules(table, MAX_COLUMNS if columns is None else columns, grammar)


def operator_code(name: str, dialect: Vocabulary) -> int:
    """Return the opcode of a function name or an infix symbol in a dialect."""
    if name in INFIXES:
        return dialect.for_symbol(INFIXES[name][0]).code
    if name not in dialect.functions:
        raise FormulaError(f"unsupported operator {name!r}{unknown_function_hint(name, dialect)}")
    return dialect.functions[name].code


def check_shapes(codes: Array, values: Array, lengths: Array) -> None:
    if len(codes.shape) != 2 or values.shape != codes.shape or lengths.shape != codes.shape[:1]:
        raise FormulaError(
            "codes and values must have the shape (formulas, max_len), and lengths (formulas,), "
            f"not {codes.shape}, {values.shape} and {lengths.shape}"
        )
    if 0 not in codes.shape and codes.dtype.kind != "i":
        raise InputTypeError(f"codes must hold signed integers, not {codes.dtype}")
    if 0 not in lengths.shape and lengths.dtype.kind not in "iu":
        raise InputTypeError(f"lengths must hold integers, not {lengths.dtype}")


def check_one(tree: int, given: Given, out: Trees, report: Any) -> None:
    """Do as `check_tree`, for the codes that `Population.from_prefix` takes."""
    check_tree(tree, _read_node, given, out, report)


@helper
def _read_node(code: int, value: float, table: Any) -> tuple[int, float]:
    operators = len(table) + FIXED_CODE
    return int(code) - FIXED_CODE if FIXED_CODE <= code < operators else _BAD_CODE, float(operators)


@helper
def check_tree(tree: int, read: Callable[..., Any], given: Given, out: Trees, report: Any) -> None:
    """Check one tree, and write it to `out`.

    `read(code, value, table)` gives a node's row of the table or else an error code, and the last
    of that error's details. Unless `report` is empty, it gets the `Counts` too: (2, trees).
    """
    length = float(given.lengths[tree, 0])
    size, numbers, details = 1, _BAD_LENGTH, (length, float(given.max_len), 0.0)
    if 1 <= length <= given.max_len:
        numbers = TOO_LARGE
        if length <= MAX_NODES:
            numbers, details = _copy_nodes(tree, int(length), read, given, out)
            size = 1 if numbers == TOO_LARGE_EXPANDED else int(length)
    describe(out, tree, size, numbers, details, float(tree))
    if len(report):
        report[0, tree], report[1, tree] = size, numbers


@helper
def describe(out: Trees, tree: int, size: int, numbers: int, details: Any, origin: float) -> None:
    """Write all of a tree but its nodes."""
    out.sizes[tree], out.numbers[tree] = size, numbers
    out.details[tree, 0], out.details[tree, 1], out.details[tree, 2] = details
    out.details[tree, ORIGIN] = origin


@helper
def _copy_nodes(
    tree: int, size: int, read: Callable[..., Any], given: Given, out: Trees
) -> tuple[int, tuple[float, float, float]]:
    """Return the tree's `numbers` and `details`. Only an error branches, as kinds are random."""
    codes, values, table = given.codes[tree], given.values[tree], given.table
    out_codes, out_values, limit = out.codes[tree], out.values[tree], float(given.columns)
    pending, numbers, columns, expanded = 1, 0, 0, 0  # `pending` counts the missing operands
    for node in range(size):
        if not pending:
            return _TRAILING_NODES, (float(node), float(size), 0.0)
        value = float(values[node])
        row, detail = read(codes[node], value, table)
        if row < 0:  # by way of a float, as on the GPU `row` is as wide as the codes
            return int(float(row)), (float(node), float(codes[node]), detail)
        code, is_variable = table[row, OPCODE], table[row, _IS_VARIABLE]
        pending, expanded = pending + table[row, ARITY] - 1, expanded + table[row, _EXPANDED_SIZE]
        column = int(min(max(0.0, value), limit))
        if is_variable > (column == value) & (value < limit):
            error = _BAD_INTEGER_COLUMN if given.integral else _BAD_COLUMN
            return error, (float(node), value, limit - 1)
        out_codes[node], out_values[node] = code, value
        numbers, columns = numbers + (code == NUMBER), max(columns, is_variable * (column + 1))
        expanded = min(expanded, MAX_NODES + 1)
    if pending:
        return INCOMPLETE, (float(size), 0.0, 0.0)
    return TOO_LARGE_EXPANDED if expanded > MAX_NODES else numbers, (float(columns), 0.0, 0.0)


def explain(code: int, *details: float) -> PtxExprError:
    """Return the error of a malformed tree."""
    if code in (TOO_LARGE, TOO_LARGE_EXPANDED):
        return too_large() if code == TOO_LARGE else too_large_expanded()
    kind, message = _MESSAGES[code]
    return kind(message.format(*details))


def errors_of(numbers: NDArray[np.int32], details: NDArray[np.float64]) -> Errors:
    """Map the index of each malformed tree to its error."""
    malformed = np.flatnonzero(numbers < 0).tolist()
    return {tree: explain(numbers.item(tree), *details[tree].tolist()) for tree in malformed}
