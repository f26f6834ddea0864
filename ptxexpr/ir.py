"""The intermediate representation: flat, immutable arrays for one formula or for many.

A formula is a run of nodes in which operands come before their users and the last node is the
result, so every pass is a loop. Operands are counted from the formula's own first node, so
formulas can be sliced out of a program or joined without being rewritten.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ptxexpr.errors import LimitError
from ptxexpr.ops.table import OPS, Op

MAX_NODES = 2_000_000
MAX_NAMES = 100_000
MAX_ARITY = 3

# A node's code is an operator's place in the table, or one of these. Codes change with the
# table, so they must never be stored.
VARIABLE, PARAMETER, LITERAL = range(len(OPS), len(OPS) + 3)
CODE = {op.name: code for code, op in enumerate(OPS)}
ARITY = (*(op.arity for op in OPS), 0, 0, 0)

# A code, the operands, and a leaf's value: a literal's number, or the place of a name.
Node: TypeAlias = tuple[int, tuple[int, ...], float]


@dataclass(frozen=True, eq=False)
class Program:
    """Formulas over named inputs. Programs are equal when their contents are, bit for bit."""

    codes: NDArray[np.uint8]  # (nodes,)
    operands: NDArray[np.int32]  # (nodes, MAX_ARITY), padded with 0
    values: NDArray[np.float64]  # (nodes,)
    starts: NDArray[np.int64]  # (formulas + 1,)
    variables: tuple[str, ...]  # one value for each row
    parameters: tuple[str, ...]  # one value for each call

    def __post_init__(self) -> None:
        for array in self.codes, self.operands, self.values, self.starts:
            array.flags.writeable = False

    @staticmethod
    def of(
        formulas: Sequence[Sequence[Node]], variables: Sequence[str], parameters: Sequence[str] = ()
    ) -> Program:
        nodes = [node for formula in formulas for node in formula]
        padding = [(0,) * (MAX_ARITY - arity) for arity in ARITY]
        return Program(
            np.array([code for code, _, _ in nodes], np.uint8),
            np.array([operands + padding[code] for code, operands, _ in nodes], np.int32),
            np.array([value for _, _, value in nodes], np.float64),
            np.cumsum([0, *map(len, formulas)], dtype=np.int64),
            tuple(variables),
            tuple(parameters),
        )

    def formulas(self) -> Iterator[list[Node]]:
        for start, stop in pairwise(self.starts.tolist()):
            codes, operands, values = (
                array[start:stop].tolist() for array in (self.codes, self.operands, self.values)
            )
            yield [
                (code, tuple(padded[: ARITY[code]]), value)
                for code, padded, value in zip(codes, operands, values, strict=True)
            ]

    @cached_property
    def _contents(self) -> tuple[object, ...]:
        arrays = self.codes, self.operands, self.values, self.starts
        return b"".join(array.tobytes() for array in arrays), self.variables, self.parameters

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
        if code == LITERAL:
            return repr(value)
        if code == VARIABLE:
            return f"variable {self.variables[int(value)]!a}"
        if code == PARAMETER:
            return f"parameter {self.parameters[int(value)]!a}"
        return f"{OPS[code].name} {', '.join(f'%{operand}' for operand in operands)}"


class Writer:
    """Collects one formula for a front end. Each method returns the node that it stands for."""

    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._names: dict[str, int] = {}

    def literal(self, value: float) -> int:
        return self._append((LITERAL, (), value))

    def name(self, name: str) -> int:
        """A named input. It is a variable until `passes.resolve` says otherwise."""
        if name not in self._names:
            if len(self._names) == MAX_NAMES:
                raise LimitError(f"the formula uses more than the limit of {MAX_NAMES:,} names")
            self._names[name] = self._append((VARIABLE, (), len(self._names)))
        return self._names[name]

    def apply(self, op: Op, *operands: int) -> int:
        assert len(operands) == op.arity
        return self._append((CODE[op.name], operands, 0.0))

    def finish(self, root: int) -> Program:
        return Program.of([self._nodes[: root + 1]], list(self._names))

    def _append(self, node: Node) -> int:
        self._nodes.append(node)
        check_size(len(self._nodes))
        return len(self._nodes) - 1


def check_size(nodes: int) -> None:
    if nodes > MAX_NODES:
        raise LimitError(
            f"the formula has more than the limit of {MAX_NODES:,} nodes; evaluate it in parts"
        )
