"""A `Source` as plain data that later releases can read."""

from typing import Any

import numpy as np

from ptxexpr.errors import FormulaError
from ptxexpr.frontend.source import Source
from ptxexpr.ir import CODE, LITERAL, VARIABLE, Program

_VERSION = 1
_CODES = CODE | {"<variable>": VARIABLE, "<literal>": LITERAL}
_NAMES = {code: name for name, code in _CODES.items()}


def dump(source: Source) -> dict[str, Any]:
    """Operators are stored by name, as their codes change with the table."""
    program = source.program
    codes, places = np.unique(program.codes, return_inverse=True)
    return {
        "version": _VERSION,
        "operators": [_NAMES[code] for code in codes.tolist()],
        "nodes": places.astype(np.uint8),
        "operands": program.operands,
        "values": program.values,
        "starts": program.starts,
        "names": program.variables,
        "constants": sorted(source.constants),
    }


def load(stored: dict[str, Any]) -> Source:
    if stored["version"] > _VERSION or not _CODES.keys() >= set(stored["operators"]):
        raise FormulaError("this formula was stored by a newer ptxexpr; upgrade to read it")
    codes = np.array([_CODES[name] for name in stored["operators"]], np.uint8)[stored["nodes"]]
    program = Program(
        codes, stored["operands"], stored["values"], stored["starts"], stored["names"], ()
    )
    return Source(program, frozenset(stored["constants"]))
