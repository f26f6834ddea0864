"""Gives each name in a formula its role, once the data is known."""

from collections.abc import Sequence
from enum import Enum

import numpy as np

from ptxexpr.ir import LITERAL, PARAMETER, VARIABLE, Program
from ptxexpr.ops.table import TEXT_CONSTANTS


class Role(Enum):
    VARIABLE = VARIABLE
    PARAMETER = PARAMETER
    CONSTANT = LITERAL

    __hash__ = object.__hash__  # Enum's own is Python code, and roles are hashed on every call


def resolve(program: Program, roles: Sequence[Role]) -> Program:
    """`program` with its variables recast as `roles`, one for each."""
    names: dict[Role, list[str]] = {role: [] for role in Role}
    leaf_values = []
    for name, role in zip(program.variables, roles, strict=True):
        leaf_values.append(TEXT_CONSTANTS[name] if role is Role.CONSTANT else len(names[role]))
        names[role].append(name)

    codes, values = program.codes.copy(), program.values.copy()
    named = codes == VARIABLE
    places = values[named].astype(np.intp)
    codes[named] = np.array([role.value for role in roles], np.uint8)[places]
    values[named] = np.array(leaf_values, np.float64)[places]

    variables, parameters = tuple(names[Role.VARIABLE]), tuple(names[Role.PARAMETER])
    return Program(codes, program.operands, values, program.starts, variables, parameters)
