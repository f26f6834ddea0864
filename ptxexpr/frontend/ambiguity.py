"""Detect constants and calls in a formula that could also mean a column or a parameter."""

from collections.abc import Iterable

import numpy as np

from ptxexpr.errors import DataError
from ptxexpr.frontend.source import Errors, Source
from ptxexpr.ops.registry import CONSTANT_SPELLINGS

_UNAMBIGUOUS = {
    "E": "exp(1)",
    "pi": "acos(-1)",
    "oo": "1/0",
    "nan": "0/0",
    "true": "1",
    "false": "0",
}


def unambiguous(constant: str) -> str:
    """Return a way to write a constant that cannot be mistaken for a name, for an error."""
    return _UNAMBIGUOUS.get(CONSTANT_SPELLINGS[constant], "its value")


def ambiguous_constants(source: Source, names: Iterable[str]) -> Errors:
    """Report each use of a constant that differs from one of `names` only in case or spaces.

    For example, E could be a typo for a column e. A constant that is in `names` is not reported.
    """
    if not source.constants:
        return {}
    given, errors = set(names), Errors()
    folded = {_without_spaces(name).casefold(): name for name in sorted(given)}
    for constant in sorted(source.constants - given):
        if (other := folded.get(constant.casefold())) is not None:
            error = DataError(
                f"{constant!r} could be the constant or a slip for {other!r}; write `{other}` in "
                f"backticks for that, or {unambiguous(constant)} for the constant"
            )
            errors |= dict.fromkeys(np.unique(source.uses([constant])[0]).tolist(), error)
    return errors


def ambiguous_calls(source: Source, names: Iterable[str]) -> Errors:
    """Report each call such as gamma[3] where "gamma[3]" or "gamma" is one of `names`."""
    formulas, errors = source.with_note_field("subscripts"), Errors()
    known = {_without_spaces(name): name for name in names} if formulas else {}
    for formula in formulas:
        for call in source.notes[formula].subscripts:
            function, _, argument = call[:-1].partition("[")
            if call in known or (function in known and argument.lstrip("-").isdecimal()):
                errors[formula] = DataError(
                    f"{call} would call {function}, but {known.get(call, function)!r} is also a "
                    f"given name; write `{call}` in backticks for a name, or "
                    f"{function}({argument}) for the function"
                )
    return errors


def ambiguous_subscripts(source: Source, free: Iterable[str], columns: Iterable[str]) -> Errors:
    """Report the subscripts that parameters="free" could mistake.

    Those are a call such as gamma[3], and a name among the `free` ones that is a part of the data.
    """
    errors = Errors()
    for formula in source.with_note_field("subscripts"):
        for function, _, index in (c[:-1].partition("[") for c in source.notes[formula].subscripts):
            if index.isdecimal():
                errors[formula] = DataError(
                    f"{function}[{index}] could be a free parameter or a call; write it in "
                    f"backticks for the one, or {function}({index}) for the other"
                )
    subscripted = [name for name in free if name.endswith("]")]
    arrays = {"x", "X", *columns} if subscripted else ()
    for name in subscripted:
        if ":" in name or name.partition("[")[0] in arrays:
            error = DataError(
                f"{name!r} looks like a part of the data, but is no column; x[:, 0] and x[0] are "
                "the first column of an array without names, and a formula sees one row at a time"
            )
            errors |= dict.fromkeys(source.uses([name])[0].tolist(), error)
    return errors


def _without_spaces(name: str) -> str:
    return "".join(name.split())
