"""Resolves each name and number to a variable, a parameter or a literal, once the data is known."""

from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.ir.program import (
    LITERAL,
    NAMED_CONSTANT,
    NUMBER,
    PARAMETER,
    UNFOLDED,
    VARIABLE,
    Nodes,
    Program,
    put,
)
from ptxexpr.jit.loops import Loop, helper, read_only
from ptxexpr.ops.registry import TEXT_CONSTANTS


class Role(Enum):
    VARIABLE = VARIABLE
    PARAMETER = PARAMETER
    CONSTANT = LITERAL

    __hash__ = object.__hash__  # Enum's own is Python code, and roles are hashed on every call


class NameTable(NamedTuple):
    """Holds what `resolve_into` substitutes for each name and number."""

    codes: NDArray[np.uint8]  # by name: the code of the leaf that it becomes
    values: NDArray[np.float64]  # by name: its index among variables or parameters, or its constant
    first_free: int  # parameter index of a formula's first NUMBER; -1 if NUMBERs become literals


class Resolver:
    """Rewrites a program so that each name has its role.

    If `num_free` is not 0, each formula's NUMBERs become parameters too, numbered after the named
    ones.
    """

    def __init__(self, names: Sequence[str], roles: Sequence[Role], num_free: int = 0) -> None:
        self._arguments = names, roles, num_free
        variables: list[str] = []
        parameters: list[str] = []
        values: list[float] = []
        for name, role in zip(names, roles, strict=True):
            if role is Role.CONSTANT:
                values.append(TEXT_CONSTANTS[name])
            else:
                group = variables if role is Role.VARIABLE else parameters
                values.append(len(group))
                group.append(name)
        self.roles, self.variables, self.named = tuple(roles), tuple(variables), tuple(parameters)
        self.constants = tuple(n for n, r in zip(names, roles, strict=True) if r is Role.CONSTANT)
        self.parameters = (*parameters, *(f"constant {i}" for i in range(num_free)))
        # Resolvers with equal keys transform a formula's nodes identically.
        self.key = self.roles, np.array(values).tobytes(), bool(num_free)
        self.resolution = NameTable(
            read_only(np.array([role._value_ for role in roles], np.uint8)),
            read_only(np.array(values, np.float64)),
            len(parameters) if num_free else -1,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Resolver, self._arguments

    def __call__(self, program: Program) -> Program:
        out = Nodes.allocate(program.size, 0)
        _resolve(program.nodes, self.resolution, out)
        nodes = out._replace(starts=program.nodes.starts)
        return Program(nodes, self.variables, self.parameters, program.macros)


@Loop
def _resolve(nodes: Nodes, resolution: NameTable, out: Nodes) -> None:
    for formula in range(len(nodes.starts) - 1):
        start = nodes.starts[formula]
        resolve_into(nodes, start, nodes.starts[formula + 1], resolution, out, start)


@helper
def resolve_into(
    nodes: Nodes, start: int, stop: int, resolution: NameTable, out: Nodes, base: int
) -> None:
    """Write one resolved formula to `out[base:]`. It may overwrite its input in place."""
    codes, values, next_free = resolution
    for index in range(start, stop):
        code, value = int(nodes.codes[index]), nodes.values[index]
        a, b, c = nodes.operands[index, 0], nodes.operands[index, 1], nodes.operands[index, 2]
        if code in (VARIABLE, NAMED_CONSTANT):
            code, value = int(codes[int(value)]), values[int(value)]
        elif code == NUMBER and next_free >= 0:
            code, value, next_free = PARAMETER, float(next_free), next_free + 1
        elif code in (NUMBER, LITERAL):
            code = NUMBER if a == UNFOLDED else LITERAL
        put(out, base + index - start, code, a, b, c, value)
