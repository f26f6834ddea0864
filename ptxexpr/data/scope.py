"""What the formulas' names mean in one call. A name that could mean two things is refused."""

from collections.abc import Collection, Iterator
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from ptxexpr.data.adapters import ColumnSource, Named
from ptxexpr.errors import DataError, did_you_mean, listing
from ptxexpr.frontend.ambiguity import calls_for_names, slips_for_constants, unmistakable
from ptxexpr.frontend.dialects import PLAIN
from ptxexpr.frontend.source import Source

_MOST_NAMES_COMPARED = 20_000
_ADVICE = {
    "e": "; for Euler's number write E",
    "I": "; as the imaginary unit, I is unsupported",
}


class Scope(NamedTuple):
    source: Source
    table: ColumnSource
    parameters: Collection[str]
    variables: tuple[str, ...] | None

    def column(self, name: str) -> int | None:
        """Find the place of the column that a name in the formulas means."""
        table, place = self.table, self.table.find(name)
        if place is not None and self.variables and name in self.source.constants:
            self._check_declared(name)
        if not table.ordered or not (name in self.source.numbered or self._is_numbered(name)):
            return place
        number = self.source.dialect.place(name)
        assert number is not None
        if place not in (None, number):
            raise self._renumbered(name, number, f"the name of the data's column {place}")
        if number >= len(table):
            if name not in self.source.numbered:
                return None
            raise DataError(
                f"formula {self.source.first_user(name)} uses column {number}, but the data has "
                f"{len(table)} column(s), which are numbered from 0"
            )
        if place is None and isinstance(table, Named) and name not in self.source.numbered:
            label = table.labels[number]
            if label is not None and self._is_numbered(label):
                raise self._renumbered(name, number, f"the data calls that column {label!r}")
        return number

    def _is_numbered(self, name: str) -> bool:
        """Tell whether this is a tool's name for a column's place, such as gplearn's X0."""
        dialect = self.source.dialect
        is_frame = isinstance(self.table, Named) and not self.table.declared
        if dialect.name == PLAIN.name or self.variables or not is_frame:
            return False
        is_free = name != dialect.alias and name not in self.parameters
        return is_free and dialect.place(name) is not None

    def _renumbered(self, name: str, number: int, conflict: str) -> DataError:
        return DataError(
            f"{name!r} is column {number} to the formulas, but {conflict}; to go by name, give the "
            "formulas the columns' names as variables=[...], or to go by place, pass an array"
        )

    def _check_declared(self, name: str) -> None:
        if name not in (self.variables or ()):
            raise DataError(
                f"{name!r} is a constant, as it is not in variables, but the data has a column of "
                f"that name; add it to variables, or write {unmistakable(name)} for the constant"
            )

    def check_constant(self, name: str) -> None:
        """Check that a name which is neither a column nor a parameter means a constant."""
        if name not in self.source.constants or name in (self.variables or ()):
            raise self._missing(name)
        self.source.raise_first(slips_for_constants(self.source, self._names()))

    def check_members(self, by_place: Collection[str]) -> None:
        """Check what depends on the single formulas. `by_place` is that of their `Binding`."""
        source, names = self.source, self.source.program.variables
        if source.notes:
            source.raise_first(calls_for_names(source, self._names()))
        if not by_place or not (source.notes or source.dialect.name != PLAIN.name):
            return
        # A tool that prints the columns' names does not also number them.
        by_name = source.noted("by_name") if source.dialect.name == PLAIN.name else []
        named = [n for n in names if self.table.find(n) is not None and not self._has_number(n)]
        if by_name or named:
            users, places = source.uses(by_place)
            for place in np.flatnonzero(np.isin(users, [*by_name, *source.uses(named)[0]]))[:1]:
                raise self._missing(names[places[place]], int(users[place]))

    def _has_number(self, name: str) -> bool:
        return self.source.dialect.place(name) is not None

    def _names(self) -> Iterator[str]:
        return chain(self.parameters, self.table.names())

    def _user(self, member: int) -> str:
        return f"formula {member}" if len(self.source.program) > 1 else "the formula"

    def _missing(self, name: str, member: int | None = None) -> DataError:
        known = islice(self._names(), _MOST_NAMES_COMPARED)
        advice = "" if name == "e" else did_you_mean(name, known)
        columns = listing(map(repr, self.table.names())) or "no named columns"
        user = self._user(self.source.first_user(name) if member is None else member)
        return DataError(
            f"{user} uses {name!r}, which is neither a column nor a parameter"
            f"{advice or _ADVICE.get(name, '')}\nThe data has {columns}{self.table.hint}"
        )
