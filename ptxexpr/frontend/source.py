"""What the front ends produce: formulas before they meet data."""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from ptxexpr.errors import LimitError, OptionError, PtxExprError
from ptxexpr.frontend.dialects import PLAIN, Vocabulary
from ptxexpr.ir.program import (
    CODE,
    LITERAL,
    MACRO,
    MAX_ARITY,
    MAX_NAMES,
    MAX_NODES,
    NAMED_CONSTANT,
    NUMBER,
    UNFOLDED,
    VARIABLE,
    Floats,
    Integers,
    Nodes,
    Program,
    join,
    too_many_names,
)
from ptxexpr.ops.registry import TEXT_CONSTANTS

T = TypeVar("T")
Errors: TypeAlias = dict[int, PtxExprError]


class Note(NamedTuple):
    """What one formula's nodes do not show about how it was written. Few formulas have one."""

    equation: bool = False  # it is `a == b`
    subscripts: tuple[str, ...] = ()  # its calls that could be names instead, such as gamma[3]
    by_name: bool = False  # its x0 is a name, although a prefix formula beside it numbers columns
    constants: tuple[str, ...] = ()  # names such as pi, which became literals and still print


class Source(NamedTuple):
    """Formulas whose names are not yet bound to data. Every name is used by some formula."""

    program: Program
    dialect: Vocabulary = PLAIN
    constants: frozenset[str] = frozenset()  # the names whose every use is a NAMED_CONSTANT
    numbered: frozenset[str] = frozenset()  # the names that prefix arrays gave to columns' numbers
    errors: Mapping[int, PtxExprError] = {}  # why a formula is NaN
    notes: Mapping[int, Note] = {}

    def with_program(self, program: Program) -> "Source":
        """Replace the program by one whose names, or their uses, may differ."""
        constants = TEXT_CONSTANTS.keys() & program.variables
        if constants:
            codes, _, values, _ = program.nodes
            used = np.unique(values[codes == VARIABLE]).astype(np.intp).tolist()
            constants.difference_update(program.variables[place] for place in used)
        numbered = self.numbered.intersection(program.variables)
        return self._replace(program=program, constants=frozenset(constants), numbered=numbered)

    def take(self, members: Integers) -> "Source":
        """Select formulas. Each means what it would mean alone."""
        program = self.program.take(members)
        nodes, names = name_variables(program.nodes, program.variables)
        errors, notes = _take(self.errors, members), _take(self.notes, members)
        source = self._replace(errors=errors, notes=notes)
        source = source.with_program(Program(nodes, names, (), program.macros))
        if source.numbered and (by_name := source.noted("by_name")):
            users, places = source.uses(source.numbered)
            numbered = np.unique(places[~np.isin(users, by_name)]).tolist()
            source = source._replace(numbered=frozenset(names[place] for place in numbered))
        return source

    def noted(self, field: str) -> list[int]:
        """List the formulas whose note has this field set."""
        return sorted(member for member, note in self.notes.items() if getattr(note, field))

    def raise_first(self, errors: Errors) -> None:
        """Raise the error of the first of these formulas, if there is any."""
        if errors:
            error, many = errors[first := min(errors)], len(self.program) > 1
            raise type(error)(f"formula {first}: {error}" if many else str(error))

    def without(self, errors: Errors) -> "Source":
        """Make these formulas NaN, and record why."""
        nan = Program.of([[(LITERAL, (), math.nan)]], ()).nodes
        members = np.arange(len(self.program))
        members[list(errors)] = len(self.program)
        longer = self.program.with_nodes(join([self.program.nodes, nan]))
        return (
            self._replace(program=longer).take(members)._replace(errors={**self.errors, **errors})
        )

    def within_limit(self) -> "Source":
        """Make a bad member of each formula that custom operators expand past the node limit."""
        program, custom = self.program, self.dialect.custom
        sizes = [np.count_nonzero(macro.body.nodes.codes != VARIABLE) for macro in custom]
        if not custom or max(sizes) * program.longest() <= MAX_NODES:
            return self
        growth = np.array([1] * (MACRO + len(program.macros) - len(custom)) + sizes)
        expanded = np.add.reduceat(growth[program.nodes.codes], program.starts[:-1])
        error = LimitError(
            f"with its dialect's operators written out, the formula has more than the limit of "
            f"{MAX_NODES:,} nodes; evaluate it in parts"
        )
        large = np.flatnonzero(expanded > MAX_NODES).tolist()
        return self.without(dict.fromkeys(large, error)) if large else self

    def uses(self, names: Collection[str], *, constants: bool = True) -> tuple[Integers, Integers]:
        """Find the leaves with these names; return each one's formula and its name's index.

        Without `constants`, a leaf that may mean a constant does not count.
        """
        nodes = self._leaves(names)
        if not constants:
            nodes = nodes[self.program.nodes.codes[nodes] == VARIABLE]
        return self.program.owners(nodes), self.program.nodes.values[nodes].astype(np.int64)

    def first_user(self, name: str) -> int:
        """Find the first formula that needs this name, or else the first that has it."""
        return int(self.uses([name], constants=name in self.constants)[0][0])

    def _leaves(self, names: Collection[str]) -> Integers:
        nodes, wanted = self.program.nodes, frozenset(names)
        chosen = np.array([name in wanted for name in self.program.variables], np.bool_)
        leaves = named_leaves(nodes)
        return leaves[chosen[nodes.values[leaves].astype(np.intp)]]

    def with_leaves(self, names: Collection[str], code: int) -> "Source":
        """Record that these names are each a VARIABLE, or each a NAMED_CONSTANT."""
        return self.with_program(self._recoded(self._leaves(names), code))

    def with_inputs(self, names: Collection[str]) -> "Source":
        """Record that these names are columns or parameters, so that none means a constant."""
        shadowed = (TEXT_CONSTANTS.keys() & self.program.variables).intersection(names)
        return self.with_leaves(shadowed, VARIABLE) if shadowed else self

    def with_constants(self, names: Collection[str]) -> "Source":
        """Record that these names are constants, so that no data can take them over."""
        if not names:
            return self
        notes, variables = dict(self.notes), self.program.variables
        for user, place in sorted(set(zip(*map(list, self.uses(names)), strict=True))):
            note = notes.get(int(user), Note())
            notes[int(user)] = note._replace(constants=(*note.constants, variables[place]))
        values = [TEXT_CONSTANTS[name] for name in names]
        table = np.broadcast_to(values, (len(self.program), len(values)))
        return self._replace(notes=notes).with_values(list(names), table, LITERAL)

    def whole_exponents(self) -> Integers:
        """Find the NUMBER nodes that are exponents and have whole values."""
        program = self.program
        codes, operands, values, starts = program.nodes
        raising = np.zeros((MACRO + len(program.macros), MAX_ARITY), np.bool_)
        raising[CODE["pow"], 1] = True
        for code, macro in enumerate(program.macros, MACRO):
            raising[code, list(macro.exponents())] = True
        uses = (codes == code for code in np.flatnonzero(raising.any(1)).tolist())
        powers = np.flatnonzero(functools.reduce(np.logical_or, uses))
        exponents: Integers = (starts[program.owners(powers), None] + operands[powers])[
            raising[codes[powers]]
        ]
        whole = (codes[exponents] == NUMBER) & (np.floor(values[exponents]) == values[exponents])
        return np.compress(whole, exponents)

    def with_literals(self, nodes: Integers) -> "Source":
        """Make these NUMBER nodes literals, so that they are never parameters."""
        return self._replace(program=self._recoded(nodes, LITERAL))

    def unfolded(self, names: Collection[str] | None = None) -> "Source":
        """Flag as UNFOLDED the NUMBERs, or else these names, for `with_values` to replace."""
        nodes, operands = self.program.nodes, self.program.nodes.operands.copy()
        operands[nodes.codes == NUMBER if names is None else self._leaves(names), 0] = UNFOLDED
        return self._replace(program=self.program.with_nodes(nodes._replace(operands=operands)))

    def _recoded(self, places: Integers, code: int) -> Program:
        nodes, codes = self.program.nodes, self.program.nodes.codes.copy()
        codes[places] = code
        return self.program.with_nodes(nodes._replace(codes=codes))

    def number_counts(self) -> Integers:
        """Count each formula's NUMBERs."""
        codes, _, _, starts = self.program.nodes
        return np.diff(np.searchsorted((codes == NUMBER).nonzero()[0], starts))

    def numbers(self, values: NDArray[np.generic] | None = None) -> Floats:
        """Tabulate each formula's NUMBERs, or their entries in `values`, in rows padded with 0."""
        nodes, counts = self.program.nodes, self.number_counts()
        table = np.zeros((len(counts), counts.max(initial=0)))
        table[_cells(counts)] = (nodes.values if values is None else values)[nodes.codes == NUMBER]
        return table

    def with_numbers(self, table: Floats) -> "Source":
        """Replace the NUMBERs' values, from a table of the form that `numbers` gives."""
        nodes, values = self.program.nodes, self.program.nodes.values.copy()
        values[nodes.codes == NUMBER] = table[_cells(self.number_counts())]
        return self._replace(program=self.program.with_nodes(nodes._replace(values=values)))

    def with_values(self, names: Sequence[str], table: Floats, code: int = NUMBER) -> "Source":
        """Replace these names by numbers, from a table of shape (formulas, names)."""
        program, known = self.program, {name: column for column, name in enumerate(names)}
        codes, operands, values, starts = program.nodes
        places, codes, values = self._leaves(names), codes.copy(), values.copy()
        columns = np.array([known.get(name, -1) for name in program.variables], np.intp)
        codes[places] = code
        values[places] = table[program.owners(places), columns[values[places].astype(np.intp)]]
        program = program.with_nodes(Nodes(codes, operands, values, starts))
        return self._replace(program=program).take(np.arange(len(program)))

    def with_steps(self, steps: Sequence[tuple[str, int, Floats, NDArray[np.bool_]]]) -> "Source":
        """Apply operators to the formulas' results, with a number as the second operand.

        A step is the operator, the number's kind of leaf, its value for each formula, and the
        formulas that take the step.
        """
        (codes, operands, values, starts), sizes = self.program.nodes, self.program.sizes()
        names, leaves, numbers, taken = zip(*steps, strict=True)
        taken_by = np.transpose(taken)
        formula, step = taken_by.nonzero()
        # Each step appends two nodes: the number, then the operator.
        number = sizes[formula] + 2 * (taken_by.cumsum(1)[formula, step] - 1)
        new = Nodes.allocate(2 * len(step), 0)
        new.operands[:], new.values[:] = 0, 0
        new.codes[::2], new.values[::2] = np.take(leaves, step), np.array(numbers)[step, formula]
        new.codes[1::2] = np.take([CODE[name] for name in names], step)
        new.operands[1::2, 0], new.operands[1::2, 1] = number - 1, number
        ends = starts[formula + 1].repeat(2)
        nodes = Nodes(
            np.insert(codes, ends, new.codes),
            np.insert(operands, ends, new.operands, axis=0),
            np.insert(values, ends, new.values),
            starts + 2 * np.concatenate([[0], taken_by.sum(1).cumsum()]),
        )
        return self._replace(program=self.program.with_nodes(nodes))


def _cells(counts: Integers) -> tuple[Integers, Integers]:
    """List the row and column of each cell in use, in a table whose rows have these lengths."""
    rows = np.arange(len(counts)).repeat(counts)
    return rows, np.arange(len(rows)) - (counts.cumsum() - counts)[rows]


def _take(by_member: Mapping[int, T], members: Integers) -> dict[int, T]:
    pairs = enumerate(members.tolist() if by_member else ())
    return {i: by_member[member] for i, member in pairs if member in by_member}


def named_leaves(nodes: Nodes) -> Integers:
    """Find the nodes whose values are the indices of names."""
    return np.flatnonzero((nodes.codes == VARIABLE) | (nodes.codes == NAMED_CONSTANT))


def name_variables(nodes: Nodes, labels: Sequence[str]) -> tuple[Nodes, tuple[str, ...]]:
    """Renumber leaves that index `labels`, which may repeat or go unused, by distinct names."""
    places = named_leaves(nodes)
    labelled = nodes.values[places].astype(np.intp)
    used = np.bincount(labelled).nonzero()[0].tolist()
    names: dict[str, int] = {}
    table = np.empty(len(labels))
    table[used] = [names.setdefault(labels[label], len(names)) for label in used]
    if len(names) > MAX_NAMES:
        raise too_many_names()
    values = nodes.values.copy()
    values[places] = table[labelled]
    return Nodes(nodes.codes, nodes.operands, values, nodes.starts), tuple(names)


def concatenate(sources: Sequence[Source]) -> Source:
    if len(dialects := sorted(map(str, {source.dialect for source in sources}))) > 1:
        one, other = dialects[:2]
        raise OptionError(
            f"cannot join formulas of the dialects {one} and {other}"
            + ", which are defined differently" * (one == other)
        )
    numbered = frozenset[str]().union(*(source.numbered for source in sources))
    labels: list[str] = []
    errors: Errors = {}
    notes: dict[int, Note] = {}
    parts, count = [], 0
    for source in sources:
        nodes, shifted = source.program.nodes, source.program.nodes.values.copy()
        shifted[named_leaves(nodes)] += len(labels)
        parts.append(nodes._replace(values=shifted))
        labels += source.program.variables
        errors |= {count + i: error for i, error in source.errors.items()}
        notes |= {count + i: note for i, note in source.notes.items()}
        if by_name := numbered.intersection(source.program.variables) - source.numbered:
            for user in (count + np.unique(source.uses(by_name)[0])).tolist():
                notes[user] = notes.get(user, Note())._replace(by_name=True)
        count += len(source.program)
    nodes, names = name_variables(join(parts), labels)
    first = sources[0]._replace(numbered=numbered, errors=errors, notes=notes)
    return first.with_program(Program(nodes, names, (), first.program.macros))
