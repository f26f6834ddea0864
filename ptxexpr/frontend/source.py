"""What the front ends produce: formulas before they meet data."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ptxexpr.errors import OptionError, PtxExprError
from ptxexpr.frontend.dialects import PLAIN, Vocabulary
from ptxexpr.ir import (
    CODE,
    LITERAL,
    MACRO,
    MAX_ARITY,
    MAX_NAMES,
    NUMBER,
    VARIABLE,
    Floats,
    Integers,
    Nodes,
    Program,
    join,
    too_many_names,
)

Errors: TypeAlias = dict[int, PtxExprError]


class Source(NamedTuple):
    """Every name is still a variable, and is used by some formula."""

    program: Program
    dialect: Vocabulary = PLAIN
    constants: frozenset[str] = frozenset()  # names that mean a constant unless data has them
    numbered: frozenset[str] = frozenset()  # names that stand for a column's place
    errors: Mapping[int, PtxExprError] = {}  # why a formula is NaN

    def take(self, members: Integers) -> "Source":
        program = self.program.take(members)
        nodes, names, _ = name_variables(program.nodes, program.variables)
        failed = np.isin(members, list(self.errors)).nonzero()[0].tolist()
        return Source(
            Program(nodes, names, (), program.macros),
            self.dialect,
            self.constants.intersection(names),
            self.numbered.intersection(names),
            {i: self.errors[members[i]] for i in failed},
        )

    def without(self, errors: Errors) -> "Source":
        """With these formulas made NaN."""
        nan = Program.of([[(LITERAL, (), math.nan)]], ()).nodes
        members = np.arange(len(self.program))
        members[list(errors)] = len(self.program)
        longer = self.program.with_nodes(join([self.program.nodes, nan]))
        return (
            self._replace(program=longer).take(members)._replace(errors={**self.errors, **errors})
        )

    def users(self, names: Sequence[str]) -> Integers:
        """The formulas that use any of these names."""
        codes, _, values, _ = self.program.nodes
        places = [self.program.variables.index(name) for name in names]
        uses = (codes == VARIABLE) & np.isin(values, places)
        return np.unique(self.program.owners(uses.nonzero()[0]))

    def with_fixed_exponents(self) -> "Source":
        """With each whole NUMBER that is an exponent made a literal."""
        program = self.program
        codes, operands, values, starts = program.nodes
        raising = np.zeros((MACRO + len(program.macros), MAX_ARITY), np.bool_)
        raising[CODE["pow"], 1] = True
        for code, macro in enumerate(program.macros, MACRO):
            raising[code, list(macro.exponents())] = True
        uses = (codes == code for code in np.flatnonzero(raising.any(1)).tolist())
        powers = np.flatnonzero(functools.reduce(np.logical_or, uses))
        exponents = (starts[program.owners(powers), None] + operands[powers])[
            raising[codes[powers]]
        ]
        whole = (codes[exponents] == NUMBER) & (np.floor(values[exponents]) == values[exponents])
        return self.with_literals(exponents[whole]) if whole.any() else self

    def with_literals(self, places: Integers) -> "Source":
        """With the NUMBERs at these nodes made literals, so that they are never parameters."""
        nodes, codes = self.program.nodes, self.program.nodes.codes.copy()
        codes[places] = LITERAL
        return self._replace(program=self.program.with_nodes(nodes._replace(codes=codes)))

    def numbers(self) -> tuple[Floats, Integers]:
        """Each formula's NUMBERs as a row that is padded with 0, and how many it has."""
        places, counts, filled = self._find_numbers()
        table = np.zeros(filled.shape)
        table[filled] = self.program.nodes.values[places]
        return table, counts

    def with_numbers(self, table: Floats) -> "Source":
        """With other NUMBERs, in the form in which `numbers` gives them."""
        nodes, (places, _, filled) = self.program.nodes, self._find_numbers()
        values = nodes.values.copy()
        values[places] = table[filled]
        return self._replace(program=self.program.with_nodes(nodes._replace(values=values)))

    def _find_numbers(self) -> tuple[Integers, Integers, NDArray[np.bool_]]:
        """Their nodes; how many each formula has; and which elements of their table they fill."""
        codes, _, _, starts = self.program.nodes
        places = (codes == NUMBER).nonzero()[0]
        counts = np.diff(np.searchsorted(places, starts))
        return places, counts, np.arange(counts.max(initial=0)) < counts[:, None]

    def with_values(self, names: Sequence[str], table: Floats, code: int = NUMBER) -> "Source":
        """With numbers in place of these names, from a line of the table for each formula."""
        program, known = self.program, {name: column for column, name in enumerate(names)}
        codes, operands, values, starts = program.nodes
        places = (codes == VARIABLE).nonzero()[0]
        columns = np.array([known.get(name, -1) for name in program.variables], np.intp)
        columns = columns[values[places].astype(np.intp)]
        places, codes, values = places[columns >= 0], codes.copy(), values.copy()
        codes[places], values[places] = code, table[program.owners(places), columns[columns >= 0]]
        program = program.with_nodes(Nodes(codes, operands, values, starts))
        return self._replace(program=program).take(np.arange(len(program)))

    def with_lines(self, slopes: Floats, intercepts: Floats) -> "Source":
        """Each formula times a NUMBER, plus another."""
        (codes, operands, values, starts), sizes = self.program.nodes, self.program.sizes()
        added = np.zeros((len(sizes), 4, MAX_ARITY), np.int32)
        added[:, 1::2, :2] = sizes[:, None, None] + np.array([[-1, 0], [1, 2]])
        numbers, ends = np.zeros((len(sizes), 4)), starts[1:].repeat(4)
        numbers[:, 0], numbers[:, 2] = slopes, intercepts
        nodes = Nodes(
            np.insert(codes, ends, np.tile([NUMBER, CODE["mul"], NUMBER, CODE["add"]], len(sizes))),
            np.insert(operands, ends, added.reshape(-1, MAX_ARITY), axis=0),
            np.insert(values, ends, numbers.ravel()),
            starts + 4 * np.arange(len(starts)),
        )
        return self._replace(program=self.program.with_nodes(nodes))


def name_variables(nodes: Nodes, labels: Sequence[str]) -> tuple[Nodes, tuple[str, ...], list[int]]:
    """For variables whose values are places in `labels`, which may repeat or go unused.

    Gives the nodes with the places of their names instead, those names, and the labels in use.
    """
    places = (nodes.codes == VARIABLE).nonzero()[0]
    labelled = nodes.values[places].astype(np.intp)
    used = np.bincount(labelled).nonzero()[0].tolist()
    names: dict[str, int] = {}
    table = np.zeros(len(labels))
    table[used] = [names.setdefault(labels[label], len(names)) for label in used]
    if len(names) > MAX_NAMES:
        raise too_many_names()
    values = nodes.values.copy()
    values[places] = table[labelled]
    return Nodes(nodes.codes, nodes.operands, values, nodes.starts), tuple(names), used


def concatenate(sources: Sequence[Source]) -> Source:
    if len(dialects := sorted(map(str, {source.dialect for source in sources}))) > 1:
        one, other = dialects[:2]
        raise OptionError(
            f"cannot join formulas of the dialects {one} and {other}"
            + ", which are defined differently" * (one == other)
        )
    labels: list[str] = []
    errors: Errors = {}
    parts, count = [], 0
    for source in sources:
        codes, operands, values, starts = source.program.nodes
        shifted = np.where(codes == VARIABLE, values + len(labels), values)
        parts.append(Nodes(codes, operands, shifted, starts))
        labels += source.program.variables
        errors |= {count + i: error for i, error in source.errors.items()}
        count += len(source.program)
    nodes, names, _ = name_variables(join(parts), labels)
    # A name is a constant only if it is to every formula, so none can have a column read as one.
    never = itertools.chain(*(set(s.program.variables) - s.constants for s in sources))
    return Source(
        Program(nodes, names, (), sources[0].program.macros),
        sources[0].dialect,
        frozenset(names).difference(never),
        frozenset().union(*(source.numbered for source in sources)),
        errors,
    )
