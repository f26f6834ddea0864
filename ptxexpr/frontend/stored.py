"""A `Source` as plain data that later releases can read."""

from typing import Any

import numpy as np

from ptxexpr.errors import FormulaError
from ptxexpr.frontend.dialects import DIALECTS, PLAIN, Dialect
from ptxexpr.frontend.source import Source
from ptxexpr.frontend.text import macros_of
from ptxexpr.ir import CODE, LITERAL, MACRO, NUMBER, VARIABLE, Nodes, Program

_VERSION = 1


def _codes(dialect: Dialect) -> dict[str, int]:
    """Operators are stored by name, as their codes change with the table."""
    macros = {f"{dialect.name}.{name}": i for i, (name, *_) in enumerate(dialect.signatures, MACRO)}
    return CODE | macros | {"<variable>": VARIABLE, "<literal>": LITERAL, "<number>": NUMBER}


def dump(source: Source) -> dict[str, Any]:
    codes, operands, values, starts = source.program.nodes
    names = {code: name for name, code in _codes(source.dialect).items()}
    used, places = np.unique(codes, return_inverse=True)
    return {
        "version": _VERSION,
        "operators": [names[code] for code in used.tolist()],
        "nodes": places.astype(np.uint8),
        "operands": operands,
        "values": values,
        "starts": starts,
        "names": source.program.variables,
        "constants": sorted(source.constants),
        "dialect": source.dialect.name,
        "numbered": sorted(source.numbered),
        "errors": {member: str(error) for member, error in source.errors.items()},
    }


def too_new() -> FormulaError:
    return FormulaError("this was stored by a newer ptxexpr; upgrade to read it")


def load(stored: dict[str, Any]) -> Source:
    dialect = DIALECTS.get(stored.get("dialect", PLAIN.name))
    known = _codes(dialect or PLAIN)
    if stored["version"] > _VERSION or not (dialect and known.keys() >= set(stored["operators"])):
        raise too_new()
    nodes = Nodes(
        np.array([known[name] for name in stored["operators"]], np.uint8)[stored["nodes"]],
        np.require(stored["operands"], np.int32, ["C", "A"]),
        np.require(stored["values"], np.float64, ["C", "A"]),
        np.require(stored["starts"], np.int64, ["C", "A"]),
    )
    return Source(
        Program(nodes, stored["names"], (), macros_of(dialect)),
        dialect,
        frozenset(stored["constants"]),
        frozenset(stored.get("numbered", ())),
        {member: FormulaError(message) for member, message in stored.get("errors", {}).items()},
    )
