"""Finds formulas whose text could mean one of the given names, but was read as something else."""

from collections.abc import Iterable

import numpy as np

from ptxexpr.errors import DataError
from ptxexpr.frontend.source import Errors, Source
from ptxexpr.ops.registry import CONSTANT_SPELLINGS

# How to write a constant so that no name is like it.
_UNMISTAKABLE = {
    "E": "exp(1)",
    "pi": "acos(-1)",
    "oo": "1/0",
    "nan": "0/0",
    "true": "1",
    "false": "0",
}


def unmistakable(constant: str) -> str:
    return _UNMISTAKABLE.get(CONSTANT_SPELLINGS[constant], "its value")


def slips_for_constants(source: Source, names: Iterable[str]) -> Errors:
    """Report each use of a constant that is not given, beside a name such as e for E."""
    if not source.constants:
        return {}
    given, errors = set(names), Errors()
    folded = {_without_spaces(name).casefold(): name for name in sorted(given)}
    for constant in sorted(source.constants - given):
        if (other := folded.get(constant.casefold())) is not None:
            error = DataError(
                f"{constant!r} could be the constant or a slip for {other!r}; write `{other}` in "
                f"backticks for that, or {unmistakable(constant)} for the constant"
            )
            errors |= dict.fromkeys(np.unique(source.uses([constant])[0]).tolist(), error)
    return errors


def calls_for_names(source: Source, names: Iterable[str]) -> Errors:
    """Report each call such as gamma[3], where that or gamma is a given name."""
    members, errors = source.noted("subscripts"), Errors()
    known = {_without_spaces(name): name for name in names} if members else {}
    for member in members:
        for call in source.notes[member].subscripts:
            function, _, argument = call[:-1].partition("[")
            if call in known or (function in known and argument.lstrip("-").isdecimal()):
                errors[member] = DataError(
                    f"{call} would call {function}, but {known.get(call, function)!r} is also a "
                    f"given name; write `{call}` in backticks for a name, or "
                    f"{function}({argument}) for the function"
                )
    return errors


def _without_spaces(name: str) -> str:
    return "".join(name.split())
