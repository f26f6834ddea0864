"""Gives each name and each number in a formula its role, once the data is known."""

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


class Resolution(NamedTuple):
    codes: NDArray[np.uint8]  # of each name's leaf
    values: NDArray[np.float64]
    first_free: int  # the first NUMBER's parameter, or -1 if they are literals


class Resolver:
    """Recasts variables as `roles`, one for each name.

    If there are `free` parameters, each formula's NUMBERs become those, after the named ones.
    """

    def __init__(self, names: Sequence[str], roles: Sequence[Role], free: int = 0) -> None:
        self._arguments = names, roles, free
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
        self.roles, self.variables = tuple(roles), tuple(variables)
        self.parameters = (*parameters, *(f"constant {i}" for i in range(free)))
        # Equal for those that do the same to a formula.
        self.key = self.roles, np.array(values).tobytes(), bool(free)
        self.resolution = Resolution(
            read_only(np.array([role._value_ for role in roles], np.uint8)),
            read_only(np.array(values, np.float64)),
            len(parameters) if free else -1,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Resolver, self._arguments

    def __call__(self, program: Program) -> Program:
        out = Nodes.allocate(program.size, 0)
        _resolve.over(program.size)(program.nodes, self.resolution, out)
        nodes = out._replace(starts=program.nodes.starts)
        return Program(nodes, self.variables, self.parameters, program.macros)


@Loop
def _resolve(nodes: Nodes, resolution: Resolution, out: Nodes) -> None:
    for formula in range(len(nodes.starts) - 1):
        start = nodes.starts[formula]
        resolve_into(nodes, start, nodes.starts[formula + 1], resolution, out, start)


@helper
def resolve_into(
    nodes: Nodes, start: int, stop: int, resolution: Resolution, out: Nodes, base: int
) -> None:
    """Writes one formula from `base` on, which may be where it is."""
    codes, values, free = resolution
    for at in range(start, stop):
        code, value = int(nodes.codes[at]), nodes.values[at]
        a, b, c = nodes.operands[at, 0], nodes.operands[at, 1], nodes.operands[at, 2]
        if code in (VARIABLE, NAMED_CONSTANT):
            code, value = int(codes[int(value)]), values[int(value)]
        elif code == NUMBER and free >= 0:
            code, value, free = PARAMETER, float(free), free + 1
        elif code in (NUMBER, LITERAL):
            code = NUMBER if a == UNFOLDED else LITERAL
        put(out, base + at - start, code, a, b, c, value)
