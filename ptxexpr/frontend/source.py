"""Define `Source`, the front ends' output: IR whose names are not yet bound to data."""

import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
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
    """Records how a formula was written, where its nodes do not show it. Few formulas have one."""

    equation: bool = False  # whether it was written as `a == b`
    subscripts: tuple[str, ...] = ()  # calls that could be names instead, such as gamma[3]
    by_name: bool = False  # whether its x0 is a name, in a source where `numbered` has x0
    constants: tuple[str, ...] = ()  # names such as pi that became literals but still print by name


class Source(NamedTuple):
    """Holds formulas whose names are not yet bound to data. Every name is used by some formula."""

    program: Program
    dialect: Vocabulary = PLAIN
    constants: frozenset[str] = frozenset()  # the names whose every use is a NAMED_CONSTANT
    numbered: frozenset[str] = frozenset()  # names made up for the column indices in prefix arrays
    errors: Mapping[int, PtxExprError] = {}  # by formula index; each of these formulas is NaN
    notes: Mapping[int, Note] = {}  # by formula index

    def with_program(self, program: Program) -> "Source":
        """Replace the program, and recompute `constants` and `numbered` for its names."""
        constants = TEXT_CONSTANTS.keys() & program.variables
        if constants:
            codes, _, values, _ = program.nodes
            used = np.unique(values[codes == VARIABLE]).astype(np.intp).tolist()
            constants.difference_update(program.variables[index] for index in used)
        numbered = self.numbered.intersection(program.variables)
        return self._replace(program=program, constants=frozenset(constants), numbered=numbered)

    def take(self, indices: Integers) -> "Source":
        """Select formulas by index, and drop the names that they do not use.

        The formulas that are left out have no effect on what the remaining names mean.
        """
        program = self.program.take(indices)
        nodes, names = name_variables(program.nodes, program.variables)
        errors, notes = _take(self.errors, indices), _take(self.notes, indices)
        source = self._replace(errors=errors, notes=notes)
        source = source.with_program(Program(nodes, names, (), program.macros))
        if source.numbered and (by_name := source.with_note_field("by_name")):
            users, name_indices = source.uses(source.numbered)
            numbered = np.unique(name_indices[~np.isin(users, by_name)]).tolist()
            source = source._replace(numbered=frozenset(names[index] for index in numbered))
        return source

    def with_note_field(self, field: str) -> list[int]:
        """List the formulas whose note has this field set."""
        return sorted(formula for formula, note in self.notes.items() if getattr(note, field))

    def raise_first(self, errors: Errors) -> None:
        """Raise the error with the lowest formula index, if `errors` is not empty."""
        if errors:
            error, many = errors[first := min(errors)], len(self.program) > 1
            raise type(error)(f"formula {first}: {error}" if many else str(error))

    def with_errors(self, errors: Errors) -> "Source":
        """Replace the formulas in `errors` by NaN, and record their errors."""
        nan = Program.of([[(LITERAL, (), math.nan)]], ()).nodes
        indices = np.arange(len(self.program))
        indices[list(errors)] = len(self.program)
        longer = self.program.with_nodes(join([self.program.nodes, nan]))
        return (
            self._replace(program=longer).take(indices)._replace(errors={**self.errors, **errors})
        )

    def enforce_node_limit(self) -> "Source":
        """Replace by NaN each formula that exceeds MAX_NODES with the user's macros inlined."""
        if not self.dialect.custom:
            return self
        program, growth = self.program, expanded_sizes(self.dialect)
        if growth.max() * program.longest() <= MAX_NODES:
            return self
        expanded = np.add.reduceat(growth[program.nodes.codes], program.starts[:-1])
        large = np.flatnonzero(expanded > MAX_NODES).tolist()
        return self.with_errors(dict.fromkeys(large, too_large_expanded())) if large else self

    def uses(self, names: Collection[str], *, constants: bool = True) -> tuple[Integers, Integers]:
        """Find the leaves with these names; return each one's formula index and name index.

        With `constants=False`, NAMED_CONSTANT leaves are skipped.
        """
        nodes = self._leaves(names)
        if not constants:
            nodes = nodes[self.program.nodes.codes[nodes] == VARIABLE]
        return self.program.owners(nodes), self.program.nodes.values[nodes].astype(np.int64)

    def first_user(self, name: str) -> int:
        """Return the first formula that uses this name as a variable, or else as a constant."""
        return int(self.uses([name], constants=name in self.constants)[0][0])

    def _leaves(self, names: Collection[str]) -> Integers:
        nodes, wanted = self.program.nodes, frozenset(names)
        chosen = np.array([name in wanted for name in self.program.variables], np.bool_)
        leaves = named_leaves(nodes)
        return leaves[chosen[nodes.values[leaves].astype(np.intp)]]

    def with_leaves(self, names: Collection[str], code: int) -> "Source":
        """Set the opcode of the leaves with these names to VARIABLE or NAMED_CONSTANT."""
        return self.with_program(self._recoded(self._leaves(names), code))

    def with_inputs(self, names: Collection[str]) -> "Source":
        """Mark these names as columns or parameters, which shadow any constants such as pi."""
        shadowed = (TEXT_CONSTANTS.keys() & self.program.variables).intersection(names)
        return self.with_leaves(shadowed, VARIABLE) if shadowed else self

    def with_constants(self, names: Collection[str]) -> "Source":
        """Replace these named constants by literals, so that no column can shadow them."""
        if not names:
            return self
        notes, variables = dict(self.notes), self.program.variables
        for user, index in sorted(set(zip(*map(list, self.uses(names)), strict=True))):
            note = notes.get(int(user), Note())
            notes[int(user)] = note._replace(constants=(*note.constants, variables[index]))
        values = [TEXT_CONSTANTS[name] for name in names]
        table = np.broadcast_to(values, (len(self.program), len(values)))
        return self._replace(notes=notes).with_values(list(names), table, LITERAL)

    def whole_exponents(self) -> Integers:
        """Return the indices of the NUMBER nodes that are exponents and have integer values."""
        program = self.program
        codes, operands, values, starts = program.nodes
        is_exponent = np.zeros((MACRO + len(program.macros), MAX_ARITY), np.bool_)
        is_exponent[CODE["pow"], 1] = True
        for code, macro in enumerate(program.macros, MACRO):
            is_exponent[code, list(macro.exponents())] = True
        uses = (codes == code for code in np.flatnonzero(is_exponent.any(1)).tolist())
        powers = np.flatnonzero(functools.reduce(np.logical_or, uses))
        exponents: Integers = (starts[program.owners(powers), None] + operands[powers])[
            is_exponent[codes[powers]]
        ]
        whole = (codes[exponents] == NUMBER) & (np.floor(values[exponents]) == values[exponents])
        return np.compress(whole, exponents)

    def with_literals(self, nodes: Integers) -> "Source":
        """Make these NUMBER nodes literals, so that they are never parameters."""
        return self._replace(program=self._recoded(nodes, LITERAL))

    def without_folding(self, names: Collection[str] | None = None) -> "Source":
        """Flag the NUMBERs, or else the leaves with these names, as exempt from constant folding.

        The flag on a name takes effect once `with_values` has replaced it by a number.
        """
        nodes, operands = self.program.nodes, self.program.nodes.operands.copy()
        operands[nodes.codes == NUMBER if names is None else self._leaves(names), 0] = UNFOLDED
        return self._replace(program=self.program.with_nodes(nodes._replace(operands=operands)))

    def _recoded(self, leaves: Integers, code: int) -> Program:
        nodes, codes = self.program.nodes, self.program.nodes.codes.copy()
        codes[leaves] = code
        return self.program.with_nodes(nodes._replace(codes=codes))

    def number_counts(self) -> Integers:
        """Count each formula's NUMBERs."""
        codes, _, _, starts = self.program.nodes
        return np.diff(np.searchsorted((codes == NUMBER).nonzero()[0], starts))

    def numbers(self, values: NDArray[np.generic] | None = None) -> Floats:
        """Gather the NUMBERs' values into a table of shape (formulas, max count), padded with 0.

        `values`, of shape (nodes,), is read in place of the nodes' own values if it is given.
        """
        nodes, counts = self.program.nodes, self.number_counts()
        table = np.zeros((len(counts), counts.max(initial=0)))
        table[_ragged(counts)] = (nodes.values if values is None else values)[nodes.codes == NUMBER]
        return table

    def with_numbers(self, table: Floats) -> "Source":
        """Replace the NUMBERs' values, from a table of the form that `numbers` gives."""
        nodes, values = self.program.nodes, self.program.nodes.values.copy()
        values[nodes.codes == NUMBER] = table[_ragged(self.number_counts())]
        return self._replace(program=self.program.with_nodes(nodes._replace(values=values)))

    def with_values(self, names: Sequence[str], table: Floats, code: int = NUMBER) -> "Source":
        """Replace these names by numbers, from a table of shape (formulas, names)."""
        program, known = self.program, {name: column for column, name in enumerate(names)}
        codes, operands, values, starts = program.nodes
        leaves, codes, values = self._leaves(names), codes.copy(), values.copy()
        columns = np.array([known.get(name, -1) for name in program.variables], np.intp)
        codes[leaves] = code
        values[leaves] = table[program.owners(leaves), columns[values[leaves].astype(np.intp)]]
        program = program.with_nodes(Nodes(codes, operands, values, starts))
        return self._replace(program=program).take(np.arange(len(program)))

    def with_slots(
        self, leaves: Integers, slots: Integers, count: int, names: tuple[str, ...] = ()
    ) -> "tuple[Source, tuple[str, ...]]":
        """Replace these leaves by new names, numbered below `count`; also return all the names."""
        (codes, operands, values, starts), old = self.program.nodes, self.program.variables
        names = names or tuple(f"<parameter {slot}>" for slot in range(count))
        codes, operands, values = codes.copy(), operands.copy(), values.copy()
        codes[leaves], operands[leaves], values[leaves] = VARIABLE, 0, len(old) + slots
        nodes, used = name_variables(Nodes(codes, operands, values, starts), (*old, *names))
        return self.with_program(Program(nodes, used, (), self.program.macros)), names

    def append_operations(
        self, steps: Sequence[tuple[str, int, Floats, NDArray[np.bool_]]]
    ) -> "Source":
        """Append binary operations to the formulas, as in result*a + b.

        Each step is (operator name, leaf opcode, values, mask). The values are the second operands,
        and the mask selects the formulas to apply it to. Both have shape (formulas,).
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

    def append_function(self, name: str) -> "Source":
        """Apply a unary operator to each formula's result."""
        codes, operands, values, starts = self.program.nodes
        results = np.zeros((len(self.program), MAX_ARITY), operands.dtype)
        results[:, 0] = self.program.sizes() - 1
        nodes = Nodes(
            np.insert(codes, starts[1:], CODE[name]),
            np.insert(operands, starts[1:], results, axis=0),
            np.insert(values, starts[1:], 0),
            starts + np.arange(len(starts)),
        )
        return self._replace(program=self.program.with_nodes(nodes))


def expanded_sizes(dialect: Vocabulary) -> Integers:
    """Return how many nodes each opcode counts as, towards MAX_NODES."""
    custom = [np.count_nonzero(macro.body.nodes.codes != VARIABLE) for macro in dialect.custom]
    return np.array([1] * (MACRO + len(dialect.definitions)) + custom)


def too_large_expanded() -> LimitError:
    return LimitError(
        f"with its dialect's operators written out, the formula has more than the limit of "
        f"{MAX_NODES:,} nodes; evaluate it in parts"
    )


def _ragged(counts: Integers) -> tuple[Integers, Integers]:
    """Return the row and column indices of a ragged table whose rows have these lengths."""
    rows = np.arange(len(counts)).repeat(counts)
    return rows, np.arange(len(rows)) - (counts.cumsum() - counts)[rows]


def _take(by_formula: Mapping[int, T], indices: Integers) -> dict[int, T]:
    pairs = enumerate(indices.tolist() if by_formula else ())
    return {i: by_formula[formula] for i, formula in pairs if formula in by_formula}


def named_leaves(nodes: Nodes) -> Integers:
    """Find the nodes whose values are the indices of names."""
    return np.flatnonzero((nodes.codes == VARIABLE) | (nodes.codes == NAMED_CONSTANT))


def name_variables(nodes: Nodes, labels: Sequence[str]) -> tuple[Nodes, tuple[str, ...]]:
    """Renumber leaves from indices into `labels` to indices into a tuple of distinct names.

    `labels` may have duplicates and unused entries. Return the new nodes and the names.
    """
    leaves = named_leaves(nodes)
    labelled = nodes.values[leaves].astype(np.intp)
    used = np.bincount(labelled).nonzero()[0].tolist()
    names: dict[str, int] = {}
    table = np.empty(len(labels))
    table[used] = [names.setdefault(labels[label], len(names)) for label in used]
    if len(names) > MAX_NAMES:
        raise too_many_names()
    values = nodes.values.copy()
    values[leaves] = table[labelled]
    return Nodes(nodes.codes, nodes.operands, values, nodes.starts), tuple(names)


def check_same_dialect(dialects: Iterable[Vocabulary]) -> None:
    if len(distinct := set(dialects)) > 1:
        one, other = sorted(map(str, distinct))[:2]
        raise OptionError(
            f"cannot join formulas of the dialects {one} and {other}"
            + ", which are defined differently" * (one == other)
        )


def concatenate(sources: Sequence[Source]) -> Source:
    """Join sources of one dialect, merging their names, errors and notes."""
    check_same_dialect(source.dialect for source in sources)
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
