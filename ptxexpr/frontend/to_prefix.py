"""Convert IR to arrays in prefix (Polish) notation."""

import functools

import numpy as np
from numpy.typing import NDArray

from ptxexpr.errors import FormulaError
from ptxexpr.frontend.check_prefix import CONSTANT_CODE, FIXED_CODE, VARIABLE_CODE, operator_code
from ptxexpr.frontend.dialects import PLAIN_PREFIX, Vocabulary
from ptxexpr.frontend.source import Source, named_leaves
from ptxexpr.frontend.text.printer import parameter_order_error
from ptxexpr.ir.program import (
    CODE,
    LITERAL,
    MACRO,
    MAX_NODES,
    NAMED_CONSTANT,
    NUMBER,
    VARIABLE,
    Floats,
    Integers,
    Nodes,
    arities,
    too_large,
)
from ptxexpr.jit.loops import Loop, read_only
from ptxexpr.ops.registry import ALL_OPS, TEXT_CONSTANTS
from ptxexpr.options import Parameters

_RE = CODE["re"]  # the identity, which is dropped from the output
# In place of a caller's code: for an opcode that is not among their operators, and for `re`.
UNLISTED, DROPPED = FIXED_CODE - 1, FIXED_CODE - 2


def to_arrays(
    source: Source,
    operators: tuple[str, ...],
    variables: tuple[str, ...] | None,
    parameters: Parameters,
    width: int | None,
) -> tuple[Integers, Floats, Integers]:
    """Return codes and values of shape (formulas, width), and lengths of shape (formulas,).

    With parameters="constants", the arrays preserve which numbers are parameters, and their order.
    """
    program, arity = source.program, arities(source.program.macros)
    sizes = np.empty(program.size, np.int64)
    _measure(program.nodes, arity, sizes)
    lengths = sizes[program.nodes.starts[1:] - 1]
    if (longest := int(lengths.max(initial=0))) > MAX_NODES:
        raise too_large("nodes as a tree, which cannot share them")
    if width is not None and longest > width:
        raise FormulaError(f"formula {lengths.argmax()} has {longest} nodes; max_len is {width}")

    shape = len(program), longest if width is None else width
    out, stack = (np.full(shape, CONSTANT_CODE), np.zeros(shape)), np.empty(longest + 1, np.int64)
    public = _translate(source, operators, variables, parameters)
    disordered = _flatten(program.nodes, arity, *public, stack, *out)
    if parameters == "constants" and disordered >= 0:
        raise parameter_order_error(disordered, "prefix arrays")
    return *out, lengths


@functools.lru_cache(maxsize=64)
def code_table(operators: tuple[str, ...], dialect: Vocabulary, parameters: Parameters) -> Integers:
    """Return the caller's code for each opcode."""
    table = np.full(MACRO + len(dialect.signatures), UNLISTED)
    for index, name in reversed(list(enumerate(operators))):
        table[operator_code(name, dialect)] = index
    table[[LITERAL, NAMED_CONSTANT]] = FIXED_CODE if parameters == "constants" else CONSTANT_CODE
    table[[NUMBER, VARIABLE, _RE]] = CONSTANT_CODE, VARIABLE_CODE, DROPPED
    return read_only(table)


def _translate(
    source: Source,
    operators: tuple[str, ...],
    variables: tuple[str, ...] | None,
    parameters: Parameters,
) -> tuple[Integers, Floats]:
    """Return each node's code and value in the caller's numbering of operators and columns."""
    program, table = source.program, code_table(operators, source.dialect, parameters)
    codes, values = table[program.nodes.codes], program.nodes.values.copy()
    for node in (codes == UNLISTED).nonzero()[0][:1]:
        code, formula = int(program.nodes.codes[node]), program.owners(node)
        name = ALL_OPS[code].name if code < MACRO else program.macros[code - MACRO].name
        name = name if source.dialect.functions[name].code == code else PLAIN_PREFIX + name
        raise FormulaError(f"formula {formula} uses {name!r}, which is not among the operators")

    indices = {name: index for index, name in enumerate(variables or ())}
    named = frozenset(parameters if isinstance(parameters, tuple) else ())

    def column(name: str) -> float:
        index = source.dialect.column_index(name) if variables is None else indices.get(name)
        return np.nan if index is None or name in named else index

    leaves = named_leaves(program.nodes)
    name_ids, is_input = values[leaves].astype(np.intp), program.nodes.codes[leaves] == VARIABLE
    columns = np.array(list(map(column, program.variables)))[name_ids]
    constants = np.array([TEXT_CONSTANTS.get(name, 0) for name in program.variables])[name_ids]
    for leaf in np.flatnonzero(is_input & np.isnan(columns))[:1]:
        raise FormulaError(
            f"formula {program.owners(leaves[leaf])} uses {program.variables[name_ids[leaf]]!r}, "
            "which has no column number; give the population variables=[...], or a parameter its "
            "value by with_params"
        )
    values[leaves] = np.where(is_input, columns, constants)
    return codes, values


@Loop
def _measure(nodes: Nodes, arity: NDArray[np.uint8], sizes: Integers) -> None:
    """Compute each node's size when expanded to a tree, saturating at MAX_NODES + 1."""
    for formula in range(len(nodes.starts) - 1):
        start = nodes.starts[formula]
        for at in range(start, nodes.starts[formula + 1]):
            size = int(nodes.codes[at] != _RE)
            for i in range(arity[nodes.codes[at]]):
                size += sizes[start + nodes.operands[at, i]]
            sizes[at] = min(size, MAX_NODES + 1)


@Loop
def _flatten(
    nodes: Nodes,
    arity: NDArray[np.uint8],
    codes: Integers,
    values: Floats,
    stack: Integers,
    out_codes: Integers,
    out_values: Floats,
) -> int:
    """Write each formula in preorder; return the first that repeats or reorders NUMBERs, or -1."""
    disordered = last_number = -1
    for formula in range(len(nodes.starts) - 1):
        start, top, size = nodes.starts[formula], 1, 0
        stack[0] = nodes.starts[formula + 1] - 1
        while top:
            top -= 1
            at = stack[top]
            count = int(arity[nodes.codes[at]])
            if nodes.codes[at] == NUMBER:
                if at <= last_number and disordered < 0:
                    disordered = formula
                last_number = at
            if nodes.codes[at] != _RE:
                out_codes[formula, size] = codes[at]
                out_values[formula, size] = 0.0 if count else values[at]
                size += 1
            for i in range(count):
                stack[top + i] = start + nodes.operands[at, count - 1 - i]
            top += count
    return disordered
