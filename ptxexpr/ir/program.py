"""The intermediate representation: flat, immutable arrays for one formula or for many.

A formula is a run of nodes in which operands come before their users and the last node is the
result, so every pass is a loop. Operands are counted from the formula's own first node, so
formulas can be sliced out of a program or joined without being rewritten.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ptxexpr.errors import LimitError
from ptxexpr.jit.loops import helper
from ptxexpr.jit.threads import thread_count
from ptxexpr.ops.registry import ALL_OPS
from ptxexpr.util.lazy import lazy
from ptxexpr.util.tuning import TUNING

MAX_NODES = 2_000_000
MAX_NAMES = 100_000
MAX_ARITY = 3
OUT_OF_SPACE = -1  # what a pass gives in place of a length, if it must be run again in more memory

# A node's code is an operator's place in the table, or a kind of leaf, or MACRO plus a macro's
# place in its program. Codes change with the table, so they must never be stored.
(
    VARIABLE,
    NAMED_CONSTANT,  # a name such as pi in text, which is a constant unless the data has it
    PARAMETER,
    LITERAL,  # a fixed number
    NUMBER,  # a free one, which `passes.resolve` makes a literal or a parameter
    OUTPUT,  # one of several results, whose index is its value. Such a formula ends with one.
    MACRO,
) = range(len(ALL_OPS), len(ALL_OPS) + 7)
# A number has no operands, so its first holds this flag or 0. One that has it never folds, and so
# gives the bits that it would as a parameter. From `passes.resolve` on, just those are NUMBERs.
UNFOLDED = 1
CODE = {op.name: code for code, op in enumerate(ALL_OPS)}
ARITY = bytes([*(op.arity for op in ALL_OPS), 0, 0, 0, 0, 0, 1])

# A code, the operands, and a leaf's value: a number, or the place of a name.
Node: TypeAlias = tuple[int, tuple[int, ...], float]
Integers: TypeAlias = NDArray[np.int64]
Indices: TypeAlias = NDArray[np.int32]  # within one formula
Floats: TypeAlias = NDArray[np.float64]


class Nodes(NamedTuple):
    """A program's arrays, as loops take them."""

    codes: NDArray[np.uint8]  # (nodes,)
    operands: NDArray[np.int32]  # (nodes, MAX_ARITY), padded with 0
    values: NDArray[np.float64]  # (nodes,)
    starts: Integers  # (formulas + 1,), from 0

    @staticmethod
    def allocate(nodes: int, formulas: int) -> Nodes:
        """In one block, which the allocator is then likelier to keep than to map anew each time."""
        operands_at, codes_at = 8 * nodes, (8 + 4 * MAX_ARITY) * nodes
        memory = np.empty(codes_at + nodes, np.uint8)
        return Nodes(
            memory[codes_at:],
            memory[operands_at:codes_at].view(np.int32).reshape(nodes, MAX_ARITY),
            memory[:operands_at].view(np.float64),
            np.zeros(formulas + 1, np.int64),
        )

    def frozen(self) -> Nodes:
        for array in self:
            array.setflags(write=False)
        return self

    def trimmed(self) -> Nodes:
        size = int(self.starts[-1])
        return Nodes(self.codes[:size], self.operands[:size], self.values[:size], self.starts)


@helper
def put(nodes: Nodes, at: int, code: int, a: int, b: int, c: int, value: float) -> None:
    nodes.codes[at] = code
    nodes.operands[at, 0] = a
    nodes.operands[at, 1] = b
    nodes.operands[at, 2] = c
    nodes.values[at] = value


class Macro(NamedTuple):
    """An operator that is defined by a formula, whose variables are its operands."""

    name: str
    body: Program

    def exponents(self) -> set[int]:
        """The operands that it raises something to."""
        [nodes] = self.body.formulas()
        raised = (nodes[operands[1]] for code, operands, _ in nodes if code == CODE["pow"])
        return {int(value) for code, _, value in raised if code == VARIABLE}


@dataclass(frozen=True, eq=False)
class Program:
    """Formulas over named inputs. Programs are equal when their contents are, bit for bit."""

    nodes: Nodes
    variables: tuple[str, ...]  # one value for each row
    parameters: tuple[str, ...] = ()  # one value for each formula and call
    macros: tuple[Macro, ...] = ()

    def __post_init__(self) -> None:
        self.nodes.frozen()

    def __reduce__(self) -> tuple[object, ...]:
        return Program, (self.nodes, self.variables, self.parameters, self.macros)

    @staticmethod
    def of(formulas: Sequence[Sequence[Node]], variables: Sequence[str]) -> Program:
        nodes = Nodes.allocate(sum(map(len, formulas)), len(formulas))
        nodes.starts[1:] = np.cumsum([len(formula) for formula in formulas])
        for at, (code, operands, value) in enumerate(n for formula in formulas for n in formula):
            a, b, c, *_ = *operands, 0, 0, 0
            put(nodes, at, code, a, b, c, value)
        return Program(nodes, tuple(variables))

    @lazy
    def starts(self) -> Integers:
        return self.nodes.starts

    @lazy
    def copies(self) -> dict[Any, Any]:
        """Of its nodes, by the GPU that has them."""
        return {}

    def __len__(self) -> int:
        return len(self.starts) - 1

    @property
    def size(self) -> int:
        """The number of nodes."""
        return int(self.starts[-1])

    def sizes(self) -> Integers:
        return self.starts[1:] - self.starts[:-1]

    def longest(self) -> int:
        return self.size if len(self) < 2 else int(self.sizes().max())

    def owners(self, places: Integers) -> Integers:
        """The formula that each of these nodes is in."""
        return np.searchsorted(self.nodes.starts, places, "right") - 1

    def formulas(self) -> Iterator[list[Node]]:
        arity = arities(self.macros).tolist()
        for start, stop in pairwise(self.nodes.starts.tolist()):
            codes, operands, values = (array[start:stop].tolist() for array in self.nodes[:3])
            yield [
                (code, tuple(padded[: arity[code]]), value)
                for code, padded, value in zip(codes, operands, values, strict=True)
            ]

    def with_nodes(self, nodes: Nodes) -> Program:
        return Program(nodes, self.variables, self.parameters, self.macros)

    def between(self, first: int, stop: int) -> Program:
        """A run of the formulas, with no copy."""
        codes, operands, values, starts = self.nodes
        run = slice(starts[first], starts[stop])
        starts = starts[first : stop + 1] - starts[first]
        return self.with_nodes(Nodes(codes[run], operands[run], values[run], starts))

    def take(self, members: Integers) -> Program:
        firsts = self.starts[members]
        return self.runs(firsts, self.starts[members + 1] - firsts)

    def sample(self, nodes: int) -> Program:
        """Formulas from all over it, with about so many nodes in all."""
        members = np.arange(0, len(self), -(-self.size // nodes))
        return self.take(members[self.sizes()[members] <= nodes])

    def runs(self, firsts: Integers, sizes: Integers) -> Program:
        """Of the nodes, as formulas. Each must begin where a formula does."""
        starts = np.concatenate([[0], np.cumsum(sizes)])
        places = np.repeat(firsts - starts[:-1], sizes) + np.arange(starts[-1])
        codes, operands, values = (np.take(array, places, axis=0) for array in self.nodes[:3])
        return self.with_nodes(Nodes(codes, operands, values, starts))

    @lazy
    def _contents(self) -> tuple[object, ...]:
        data = b"".join(array.tobytes() for array in self.nodes)
        return self.size, data, self.variables, self.parameters, self.macros

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._contents == other._contents

    def __hash__(self) -> int:
        return hash(self._contents)

    def __str__(self) -> str:
        return "\n\n".join(
            "\n".join(f"%{i} = {self.describe(node)}" for i, node in enumerate(nodes))
            for nodes in self.formulas()
        )

    def describe(self, node: Node) -> str:
        """One line of ASCII for a node."""
        code, operands, value = node
        if code in (LITERAL, NUMBER):
            return repr(value)
        if code in (VARIABLE, NAMED_CONSTANT):
            return f"variable {self.variables[int(value)]!a}"
        if code == PARAMETER:
            return f"parameter {self.parameters[int(value)]!a}"
        if code == OUTPUT:
            return f"output {int(value)} is %{operands[0]}"
        name = ALL_OPS[code].name if code < MACRO else self.macros[code - MACRO].name
        return f"{name} {', '.join(f'%{operand}' for operand in operands)}"


def arities(macros: Sequence[Macro] = ()) -> NDArray[np.uint8]:
    """How many operands each code takes."""
    return np.frombuffer(ARITY + bytes(len(macro.body.variables) for macro in macros), np.uint8)


def join(parts: Sequence[Nodes]) -> Nodes:
    return Nodes(
        np.concatenate([part.codes for part in parts]),
        np.concatenate([part.operands for part in parts]),
        np.concatenate([part.values for part in parts]),
        np.cumsum(np.concatenate([[0], *(np.diff(part.starts) for part in parts)])),
    )


def partition(starts: Integers, effort: float = 1) -> list[tuple[int, int]]:
    """Runs of formulas with about equally many nodes, one for each thread that is worth waking.

    `effort` is how many times the usual work a node takes.
    """
    formulas, nodes = len(starts) - 1, int(starts[-1])
    if (count := min(int(effort * nodes) // TUNING.nodes_per_thread, formulas)) < 2:
        return [(0, formulas)]
    return even_ranges(starts, min(count, thread_count()))


def even_ranges(starts: Integers, most: int) -> list[tuple[int, int]]:
    """Runs of formulas with about equally many nodes. No formulas are one empty run."""
    cuts = np.searchsorted(starts, np.arange(1, most) * starts[-1] // most).tolist()
    return list(pairwise(sorted({0, *cuts, len(starts) - 1}))) or [(0, 0)]


def too_large(what: str = "nodes") -> LimitError:
    return LimitError(
        f"the formula has more than the limit of {MAX_NODES:,} {what}; evaluate it in parts"
    )


def too_many_names() -> LimitError:
    return LimitError(f"the formulas use more than the limit of {MAX_NAMES:,} names")
