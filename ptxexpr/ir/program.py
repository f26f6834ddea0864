"""Defines the intermediate representation: flat, immutable arrays for one formula or for many.

A formula is a sequence of nodes in topological order, whose last node is the result, so every pass
is a loop. Operand indices are relative to the formula's first node, so formulas can be sliced out
of a program or concatenated without being rewritten.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ptxexpr.errors import LimitError
from ptxexpr.jit.loops import helper
from ptxexpr.jit.thread_pool import thread_count
from ptxexpr.ops.registry import ALL_OPS, LATE_OPS, SHORTHAND_OPS
from ptxexpr.util.lazy import lazy
from ptxexpr.util.tuning import TUNING

MAX_NODES = 2_000_000
MAX_NAMES = 100_000
MAX_ARITY = 3
OUT_OF_SPACE = -1  # a pass returns this in place of a length if it needs larger buffers

# A node's code is an index into ALL_OPS, or one of the kinds below, or MACRO plus an index into
# `Program.macros`. Codes change when operators are added, so they must never be stored.
(
    VARIABLE,
    NAMED_CONSTANT,  # a name such as pi in text, which is a constant unless the data has it
    PARAMETER,
    LITERAL,  # a number that is never fitted
    NUMBER,  # a number that `passes.bind_names` turns into a literal or a parameter
    OUTPUT,  # one of several results, numbered by its value; such a formula ends with one
    MACRO,
) = range(len(ALL_OPS), len(ALL_OPS) + 7)
# A flag in the unused first operand of a number. A flagged number is never constant-folded, so it
# gives the bits that it would as a parameter. After `passes.bind_names`, only these are NUMBERs.
UNFOLDED = 1
CODE = {op.name: code for code, op in enumerate(ALL_OPS)}
ARITY = bytes([*(op.arity for op in ALL_OPS), 0, 0, 0, 0, 0, 1])
FIRST_LATE = len(ALL_OPS) - len(LATE_OPS)
LATE = frozenset(range(FIRST_LATE, len(ALL_OPS)))
SHORTHANDS = frozenset(CODE[op.name] for op in SHORTHAND_OPS)
SPECIAL = LATE - SHORTHANDS

# (code, operands, value). A leaf's value is a number, or the index of its name.
Node: TypeAlias = tuple[int, tuple[int, ...], float]
Integers: TypeAlias = NDArray[np.int64]
Indices: TypeAlias = NDArray[np.int32]  # node indices within one formula
Floats: TypeAlias = NDArray[np.float64]


class Nodes(NamedTuple):
    """Holds a program's nodes as a structure of arrays, the form that the passes work on."""

    codes: NDArray[np.uint8]  # (nodes,)
    operands: NDArray[np.int32]  # (nodes, MAX_ARITY), padded with 0
    values: NDArray[np.float64]  # (nodes,)
    starts: Integers  # (formulas + 1,): each formula's first node, and then the node count

    @staticmethod
    def allocate(nodes: int, formulas: int) -> Nodes:
        """Allocate the arrays as one block, which malloc is likelier to reuse than to remap."""
        operands_offset, codes_offset = 8 * nodes, (8 + 4 * MAX_ARITY) * nodes
        memory = np.empty(codes_offset + nodes, np.uint8)
        return Nodes(
            memory[codes_offset:],
            memory[operands_offset:codes_offset].view(np.int32).reshape(nodes, MAX_ARITY),
            memory[:operands_offset].view(np.float64),
            np.zeros(formulas + 1, np.int64),
        )

    def frozen(self) -> Nodes:
        """Make the arrays read-only, in place, and return them."""
        for array in self:
            array.setflags(write=False)
        return self

    def trimmed(self) -> Nodes:
        """Return views that omit the unused capacity after the last formula."""
        size = int(self.starts[-1])
        return Nodes(self.codes[:size], self.operands[:size], self.values[:size], self.starts)


@helper
def put(nodes: Nodes, index: int, code: int, a: int, b: int, c: int, value: float) -> None:
    nodes.codes[index] = code
    nodes.operands[index, 0] = a
    nodes.operands[index, 1] = b
    nodes.operands[index, 2] = c
    nodes.values[index] = value


class Macro(NamedTuple):
    """Defines an operator by a formula, whose variables are the operator's operands."""

    name: str
    body: Program

    def exponents(self) -> set[int]:
        """Return the positions of the operands that the body uses directly as exponents."""
        [nodes] = self.body.formulas()
        exponents = (nodes[operands[1]] for code, operands, _ in nodes if code == CODE["pow"])
        return {int(value) for code, _, value in exponents if code == VARIABLE}


@dataclass(frozen=True, eq=False)
class Program:
    """Holds formulas over named inputs. Programs are equal if their contents are, bit for bit."""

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
        for index, (code, operands, value) in enumerate(n for formula in formulas for n in formula):
            a, b, c, *_ = *operands, 0, 0, 0
            put(nodes, index, code, a, b, c, value)
        return Program(nodes, tuple(variables))

    @lazy
    def starts(self) -> Integers:
        return self.nodes.starts

    @lazy
    def copies(self) -> dict[Any, Any]:
        """Return the cache of device copies of the nodes, keyed by device."""
        return {}

    @lazy
    def late(self) -> frozenset[int]:
        """Return `late_group` of the nodes' codes, and of those in the macros' bodies."""
        # The subtraction wraps, which leaves the highest opcode of any operator as the least.
        least = int((np.uint8(len(ALL_OPS) - 1) - self.nodes.codes).min(initial=255))
        return late_group([len(ALL_OPS) - 1 - least], self.macros)

    def __len__(self) -> int:
        return len(self.starts) - 1

    @property
    def size(self) -> int:
        """Return the number of nodes in all formulas together."""
        return int(self.starts[-1])

    def sizes(self) -> Integers:
        return self.starts[1:] - self.starts[:-1]

    def longest(self) -> int:
        """Return the number of nodes in the longest formula."""
        return self.size if len(self) < 2 else int(self.sizes().max())

    def owners(self, indices: Integers) -> Integers:
        """Return the index of the formula that contains each of these nodes."""
        return np.searchsorted(self.nodes.starts, indices, "right") - 1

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
        """Return the formulas from `first` up to `stop`, without copying their nodes."""
        codes, operands, values, starts = self.nodes
        span = slice(starts[first], starts[stop])
        starts = starts[first : stop + 1] - starts[first]
        return self.with_nodes(Nodes(codes[span], operands[span], values[span], starts))

    def take(self, indices: Integers) -> Program:
        """Return a copy of the formulas with these indices."""
        firsts = self.starts[indices]
        return self.runs(firsts, self.starts[indices + 1] - firsts)

    def sample(self, nodes: int) -> Program:
        """Return evenly spaced formulas that have about `nodes` nodes in total."""
        indices = np.arange(0, len(self), -(-self.size // nodes))
        return self.take(indices[self.sizes()[indices] <= nodes])

    def runs(self, firsts: Integers, sizes: Integers) -> Program:
        """Return ranges of nodes as formulas. Each range must start at a formula's first node."""
        starts = np.concatenate([[0], np.cumsum(sizes)])
        indices = np.repeat(firsts - starts[:-1], sizes) + np.arange(starts[-1])
        codes, operands, values = (np.take(array, indices, axis=0) for array in self.nodes[:3])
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
        """Format a node as one line of ASCII."""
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


def late_group(codes: Iterable[int], macros: Sequence[Macro] = ()) -> frozenset[int]:
    """Return the late operators that these codes and macros may need, derivatives included.

    They are none, the shorthands or all.
    """
    used = LATE.intersection(codes).union(*(macro.body.late for macro in macros))
    return LATE if used & SPECIAL else used and SHORTHANDS


def late_in_kernel(codes: Iterable[int]) -> frozenset[int]:
    """Return the late operators to put in a GPU's kernel for exactly these codes.

    The shorthands come together, so that a search seldom compiles again. A special function takes
    too long to compile for that.
    """
    used = LATE.intersection(codes)
    return used and used | SHORTHANDS


def arities(macros: Sequence[Macro] = ()) -> NDArray[np.uint8]:
    """Return the number of operands for each code, including those of `macros`."""
    return np.frombuffer(ARITY + bytes(len(macro.body.variables) for macro in macros), np.uint8)


def join(parts: Sequence[Nodes]) -> Nodes:
    return Nodes(
        np.concatenate([part.codes for part in parts]),
        np.concatenate([part.operands for part in parts]),
        np.concatenate([part.values for part in parts]),
        np.cumsum(np.concatenate([[0], *(np.diff(part.starts) for part in parts)])),
    )


def partition(starts: Integers, relative_cost: float = 1) -> list[tuple[int, int]]:
    """Split formulas into (first, stop) ranges, one for each thread that is worth waking.

    `relative_cost` is the work per node, as a multiple of the usual.
    """
    formulas, nodes = len(starts) - 1, int(starts[-1])
    if (count := min(int(relative_cost * nodes) // TUNING.nodes_per_thread, formulas)) < 2:
        return [(0, formulas)]
    return even_ranges(starts, min(count, thread_count()))


def even_ranges(starts: Integers, max_ranges: int) -> list[tuple[int, int]]:
    """Split formulas into at most `max_ranges` (first, stop) ranges with similar node counts.

    An empty program gives one empty range.
    """
    cuts = np.searchsorted(starts, np.arange(1, max_ranges) * starts[-1] // max_ranges).tolist()
    return list(pairwise(sorted({0, *cuts, len(starts) - 1}))) or [(0, 0)]


def too_large(what: str = "nodes") -> LimitError:
    return LimitError(
        f"the formula has more than the limit of {MAX_NODES:,} {what}; evaluate it in parts"
    )


def too_many_names() -> LimitError:
    return LimitError(f"the formulas use more than the limit of {MAX_NAMES:,} names")
