"""Serialise a `Source` as plain data that later releases can load, and verify it on loading."""

from dataclasses import replace
from typing import Any

import numpy as np

from ptxexpr.errors import FormulaError
from ptxexpr.frontend.dialects import DIALECTS, PLAIN, Vocabulary
from ptxexpr.frontend.source import Note, Source, named_leaves
from ptxexpr.frontend.text.reader import macros_of
from ptxexpr.ir.program import (
    ARITY,
    CODE,
    LITERAL,
    MACRO,
    MAX_ARITY,
    NAMED_CONSTANT,
    NUMBER,
    UNFOLDED,
    VARIABLE,
    Macro,
    Nodes,
    Program,
    arities,
)
from ptxexpr.ops.registry import OPS, TEXT_CONSTANTS
from ptxexpr.options import Parameters
from ptxexpr.util import pickles

_LEAVES = {
    "<variable>": VARIABLE,
    "<constant>": NAMED_CONSTANT,
    "<literal>": LITERAL,
    "<number>": NUMBER,
}


def _codes(dialect: Vocabulary) -> dict[str, int]:
    """Map stable names to opcodes. Pickles store the names, as opcodes change between releases."""
    macros = {f"{dialect.name}.{name}": i for i, (name, *_) in enumerate(dialect.signatures, MACRO)}
    return {op.name: CODE[op.name] for op in OPS} | macros | _LEAVES


def dump(source: Source) -> dict[str, Any]:
    codes, operands, values, starts = source.program.nodes
    names = {code: name for name, code in _codes(source.dialect).items()}
    used, indices = np.unique(codes, return_inverse=True)
    return {
        **dump_dialect(source.dialect),
        "operators": [names[code] for code in used.tolist()],
        "nodes": indices.astype(np.uint8),
        "operands": operands,
        "values": values,
        "starts": starts,
        "names": source.program.variables,
        "constants": sorted(source.constants),
        "numbered": sorted(source.numbered),
        "errors": {formula: str(error) for formula, error in source.errors.items()},
        "notes": {formula: note._asdict() for formula, note in source.notes.items()},
    }


def dump_dialect(dialect: Vocabulary) -> dict[str, Any]:
    custom = [(name, dump(Source(body))) for name, body in dialect.custom]
    return {"version": pickles.FORMAT, "dialect": dialect.name, "custom": custom}


def load_dialect(stored: dict[str, Any]) -> Vocabulary:
    pickles.check_format(stored["version"])
    if (name := stored.get("dialect", PLAIN.name)) not in DIALECTS:
        raise pickles.unreadable(f"it has the unknown dialect {name!r}")
    custom = tuple(Macro(name, _load(body).program) for name, body in stored.get("custom", ()))
    for _, body in custom:
        is_operator = len(body) == 1 and not body.macros
        is_operator = is_operator and (ARITY[root := body.nodes.codes[-1]] or root == LITERAL)
        _require(is_operator and 0 < len(body.variables) <= MAX_ARITY, "a dialect's operator")
    return replace(DIALECTS[name], custom=custom) if custom else DIALECTS[name]


def load(
    stored: dict[str, Any], variables: tuple[str, ...] | None, parameters: Parameters
) -> Source:
    """Load what `dump` returned in any release.

    `variables` and `parameters` are as the formulas were declared; migrating format 1 needs them.
    """
    source = _load(stored)
    if stored["version"] == 1:
        source = _from_format_1(source, variables, parameters)
    return source


def _load(stored: dict[str, Any]) -> Source:
    known = _codes(dialect := load_dialect(stored))
    for name in set(stored["operators"]) - known.keys():
        raise pickles.unreadable(f"it has the unknown operator {name!r}")
    nodes = Nodes(
        np.array([known[name] for name in stored["operators"]], np.uint8)[stored["nodes"]],
        np.require(stored["operands"], np.int32, ["C", "A"]),
        np.require(stored["values"], np.float64, ["C", "A"]),
        np.require(stored["starts"], np.int64, ["C", "A"]),
    )
    source = Source(
        Program(nodes, tuple(stored["names"]), (), macros_of(dialect)),
        dialect,
        frozenset(stored["constants"]),
        frozenset(stored.get("numbered", ())),
        {formula: FormulaError(message) for formula, message in stored.get("errors", {}).items()},
        {formula: Note(**note) for formula, note in stored.get("notes", {}).items()},
    )
    _verify(source)
    return source


def _verify(source: Source) -> None:
    """Check every invariant that the passes and engines rely on, since they check no bounds."""
    program, names = source.program, source.program.variables
    codes, operands, values, starts = program.nodes
    size = len(codes)
    shapes = codes.shape, operands.shape, values.shape, starts.ndim
    _require(shapes == ((size,), (size, MAX_ARITY), (size,), 1), "an array's shape")
    _require(len(starts) and starts[0] == 0 and starts[-1] == size, "a formula's extent")
    _require(((starts >= 0) & (starts <= size)).all(), "a formula's extent")
    _require((program.sizes() > 0).all(), "a formula's extent")

    earlier = np.arange(size) - starts[:-1].repeat(program.sizes())
    is_used = np.arange(MAX_ARITY) < arities(program.macros)[codes, None]
    limits = np.where(is_used, earlier[:, None], UNFOLDED + 1)
    _require(((operands >= 0) & (operands < limits)).all(), "an operand")

    _require(all(type(name) is str for name in names) and len({*names}) == len(names), "a name")
    _require(np.isin(values[named_leaves(program.nodes)], range(len(names))).all(), "a variable")
    constants = np.unique(values[codes == NAMED_CONSTANT]).astype(np.intp).tolist()
    _require(all(names[index] in TEXT_CONSTANTS for index in constants), "a constant")
    _require(source.constants <= {*TEXT_CONSTANTS, "I"}, "a constant")
    _require(None not in map(source.dialect.column_index, source.numbered), "a column's number")
    _require(all(0 <= i < len(program) for i in (*source.errors, *source.notes)), "an index")


def _require(condition: object, what: str) -> None:
    if not condition:
        raise pickles.unreadable(f"{what} is invalid")


def _from_format_1(
    source: Source, variables: tuple[str, ...] | None, parameters: Parameters
) -> Source:
    """Migrate from format 1, by recording in the nodes what it left implicit."""
    # Format 1 made integer exponents literals when parameters="constants" was declared. Do so for
    # the other formulas too, so that declaring it later gives the same parameter layout.
    if parameters != "constants":
        source = source.with_literals(source.whole_exponents())
    # Format 1 stored named constants as VARIABLEs. They included I, which was NaN unless declared.
    declared = {*(variables or ()), *(parameters if isinstance(parameters, tuple) else ())}
    constants = source.constants - declared
    source = source.with_leaves(constants - {"I"}, NAMED_CONSTANT)
    if "I" in constants and variables is not None:
        source = source.with_values(["I"], np.full((len(source.program), 1), np.nan), LITERAL)
    return source
