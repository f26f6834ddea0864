"""A `Source` as plain data that later releases can read."""

from dataclasses import replace
from typing import Any

import numpy as np

from ptxexpr.errors import FormulaError
from ptxexpr.frontend.dialects import DIALECTS, PLAIN, Vocabulary
from ptxexpr.frontend.source import Source
from ptxexpr.frontend.text import macros_of
from ptxexpr.ir import CODE, LITERAL, MACRO, NUMBER, VARIABLE, Macro, Nodes, Program

_VERSION = 1


def _codes(dialect: Vocabulary) -> dict[str, int]:
    """Operators are stored by name, as their codes change with the table."""
    macros = {f"{dialect.name}.{name}": i for i, (name, *_) in enumerate(dialect.signatures, MACRO)}
    return CODE | macros | {"<variable>": VARIABLE, "<literal>": LITERAL, "<number>": NUMBER}


def dump(source: Source) -> dict[str, Any]:
    codes, operands, values, starts = source.program.nodes
    names = {code: name for name, code in _codes(source.dialect).items()}
    used, places = np.unique(codes, return_inverse=True)
    return {
        **dump_dialect(source.dialect),
        "operators": [names[code] for code in used.tolist()],
        "nodes": places.astype(np.uint8),
        "operands": operands,
        "values": values,
        "starts": starts,
        "names": source.program.variables,
        "constants": sorted(source.constants),
        "numbered": sorted(source.numbered),
        "errors": {member: str(error) for member, error in source.errors.items()},
    }


def too_new() -> FormulaError:
    return FormulaError("this was stored by a newer ptxexpr; upgrade to read it")


def dump_dialect(dialect: Vocabulary) -> dict[str, Any]:
    custom = [(name, dump(Source(body))) for name, body in dialect.custom]
    return {"version": _VERSION, "dialect": dialect.name, "custom": custom}


def load_dialect(stored: dict[str, Any]) -> Vocabulary:
    if stored["version"] > _VERSION or (name := stored.get("dialect", PLAIN.name)) not in DIALECTS:
        raise too_new()
    custom = tuple(Macro(name, load(body).program) for name, body in stored.get("custom", ()))
    return replace(DIALECTS[name], custom=custom) if custom else DIALECTS[name]


def load(stored: dict[str, Any]) -> Source:
    known = _codes(dialect := load_dialect(stored))
    if not known.keys() >= set(stored["operators"]):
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
