"""Resolve the formulas' names against the data of one call, and reject ambiguous ones."""

from collections.abc import Collection, Iterator
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from ptxexpr.data.adapters import ColumnSource, Named
from ptxexpr.errors import DataError, did_you_mean, listing
from ptxexpr.frontend.ambiguity import ambiguous_calls, ambiguous_constants, unambiguous
from ptxexpr.frontend.dialects import PLAIN
from ptxexpr.frontend.source import Source

_MAX_NAMES_COMPARED = 20_000  # bounds the search for a "did you mean" suggestion
_ADVICE = {
    "e": "; for Euler's number write E",
    "I": "; as the imaginary unit, I is unsupported",
}


class Scope(NamedTuple):
    """Looks up the formulas' names among the columns, the parameters and the constants."""

    source: Source
    table: ColumnSource
    parameters: Collection[str]
    variables: tuple[str, ...] | None

    def find(self, name: str) -> int | None:
        """Return the index of the column that has this name, as the dialect's tool prints it."""
        table = self.table
        if (index := table.find(name)) is not None or table.is_unnamed:
            return index
        labels = self.source.dialect.respellings(name, table.names())
        if len(labels) > 1:
            raise DataError(
                f"{name!r} could be the column {labels[0]!r} or {labels[1]!r}; write the one that "
                "is meant in backticks"
            )
        return table.find(labels[0]) if labels else None

    def column(self, name: str) -> int | None:
        """Return the index of the column that a name means, or None if it means no column."""
        table, index = self.table, self.find(name)
        if index is not None and self.variables and name in self.source.constants:
            self._check_declared(name)
        if not table.ordered or not (name in self.source.numbered or self._is_positional(name)):
            return index
        position = self.source.dialect.column_index(name)
        assert position is not None
        if index not in (None, position):
            raise self._conflict(name, position, f"the name of the data's column {index}")
        if position >= len(table):
            if name not in self.source.numbered:
                return None
            raise DataError(
                f"formula {self.source.first_user(name)} uses column {position}, but the data has "
                f"{len(table)} column(s), which are numbered from 0"
            )
        if index is None and isinstance(table, Named) and name not in self.source.numbered:
            label = table.labels[position]
            if label is not None and self._is_positional(label):
                raise self._conflict(name, position, f"the data calls that column {label!r}")
        return position

    def _is_positional(self, name: str) -> bool:
        """Return whether a name such as gplearn's X0 selects a frame's column by position."""
        dialect = self.source.dialect
        is_frame = isinstance(self.table, Named) and not self.table.declared
        if dialect.name == PLAIN.name or self.variables or not is_frame:
            return False
        is_free = name != dialect.alias and name not in self.parameters
        return is_free and dialect.column_index(name) is not None

    def _conflict(self, name: str, index: int, conflict: str) -> DataError:
        return DataError(
            f"{name!r} is column {index} to the formulas, but {conflict}; to go by name, give the "
            "formulas the columns' names as variables=[...], or to go by place, pass an array"
        )

    def _check_declared(self, name: str) -> None:
        if name not in (self.variables or ()):
            raise DataError(
                f"{name!r} is a constant, as it is not in variables, but the data has a column of "
                f"that name; add it to variables, or write {unambiguous(name)} for the constant"
            )

    def check_constant(self, name: str) -> None:
        """Check that a name which is neither a column nor a parameter means a constant."""
        if name not in self.source.constants or name in (self.variables or ()):
            raise self._missing_name_error(name)
        self.source.raise_first(ambiguous_constants(self.source, self._names()))

    def check_formulas(self, positional: Collection[str]) -> None:
        """Check for ambiguities that depend on the individual formulas, and not only on the names.

        `positional` is `Binding.positional`: the names that were bound by position.
        """
        source, names = self.source, self.source.program.variables
        if source.notes:
            source.raise_first(ambiguous_calls(source, self._names()))
        if not positional or not (source.notes or source.dialect.name != PLAIN.name):
            return
        # No tool mixes column names with positional ones such as X0, so report those as missing.
        by_name = source.with_note_field("by_name") if source.dialect.name == PLAIN.name else []
        named = [n for n in names if self.find(n) is not None and not self._has_position(n)]
        if by_name or named:
            users, name_indices = source.uses([n for n in positional if self.find(n) is None])
            for leaf in np.flatnonzero(np.isin(users, [*by_name, *source.uses(named)[0]]))[:1]:
                raise self._missing_name_error(names[name_indices[leaf]], int(users[leaf]))

    def _has_position(self, name: str) -> bool:
        return self.source.dialect.column_index(name) is not None

    def _names(self) -> Iterator[str]:
        return chain(self.parameters, self.table.names())

    def _describe_formula(self, formula: int) -> str:
        return f"formula {formula}" if len(self.source.program) > 1 else "the formula"

    def _missing_name_error(self, name: str, formula: int | None = None) -> DataError:
        known = islice(self._names(), _MAX_NAMES_COMPARED)
        advice = "" if name == "e" else did_you_mean(name, known)
        if spaced := next((n for n in self.table.names() if n.replace(" ", "_") == name), None):
            advice = f"; write `{spaced}`, in backticks, for that column"
        if "[" in name and name.partition("[")[0] in self.parameters:
            advice = f"; params takes each element by its own name, such as {name!r}"
        columns = listing(map(repr, self.table.names())) or "no named columns"
        user = self._describe_formula(self.source.first_user(name) if formula is None else formula)
        return DataError(
            f"{user} uses {name!r}, which is neither a column nor a parameter"
            f"{advice or _ADVICE.get(name, '')}\nThe data has {columns}{self.table.hint}\n"
            "For a parameter, give it a value in params, or fit it with parameters='free'"
        )
