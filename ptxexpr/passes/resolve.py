"""Gives each name and each number in a formula its role, once the data is known."""

from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.ir import LITERAL, NUMBER, PARAMETER, VARIABLE, Nodes, Program
from ptxexpr.jit.loops import Loop, helper
from ptxexpr.ops.table import TEXT_CONSTANTS


class Role(Enum):
    VARIABLE = VARIABLE
    PARAMETER = PARAMETER
    CONSTANT = LITERAL

    __hash__ = object.__hash__  # Enum's own is Python code, and roles are hashed on every call


class Resolution(NamedTuple):
    codes: NDArray[np.uint8]  # of each name's leaf
    values: NDArray[np.float64]
    first_free: int  # the first NUMBER's parameter, or -1 if they are literals
    out_codes: NDArray[np.uint8]  # of each node
    out_values: NDArray[np.float64]


class Resolver:
    """Recasts variables as `roles`, one for each name.

    If there are `free` parameters, each formula's NUMBERs become those, after the named ones.
    """

    def __init__(self, names: Sequence[str], roles: Sequence[Role], free: int = 0) -> None:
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
        self._first_free = len(parameters) if free else -1
        self._codes = np.array([role._value_ for role in roles], np.uint8)
        self._values = np.array(values, np.float64)

    def __call__(self, program: Program) -> Program:
        resolution = self.room_for(program.size)
        _resolve.over(program.size)(program.nodes, resolution)
        nodes = program.nodes._replace(codes=resolution.out_codes, values=resolution.out_values)
        return Program(nodes, self.variables, self.parameters, program.macros)

    def room_for(self, nodes: int) -> Resolution:
        out = np.empty(nodes, np.uint8), np.empty(nodes, np.float64)
        return Resolution(self._codes, self._values, self._first_free, *out)


@helper
def resolve_into(nodes: Nodes, resolution: Resolution) -> None:
    codes, values, first_free, out_codes, out_values = resolution
    for formula in range(len(nodes.starts) - 1):
        free = first_free
        for at in range(nodes.starts[formula], nodes.starts[formula + 1]):
            code, value = nodes.codes[at], nodes.values[at]
            if code == VARIABLE:
                code, value = codes[int(value)], values[int(value)]
            elif code == NUMBER and free < 0:
                code = LITERAL
            elif code == NUMBER:
                code, value, free = PARAMETER, free, free + 1
            out_codes[at], out_values[at] = code, value


_resolve = Loop(resolve_into)
