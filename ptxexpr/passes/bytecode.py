"""Three-address code for the interpreters, with the slots for its temporaries reused."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ptxexpr.ir import ARITY, LITERAL, MAX_ARITY, PARAMETER, VARIABLE, Program
from ptxexpr.ops.table import OPS

WORDS = 2 + MAX_ARITY


@dataclass(frozen=True, eq=False)
class Bytecode:
    """Instructions of `WORDS` words: a code, the slot to write, and the operands.

    An operand of 0 or more is a slot. A negative one is scalar number `~operand`, where the
    scalars are the parameters and then the literals. VARIABLE's operand is a column number.
    An instruction's slot may also be one of its operands.
    """

    instructions: NDArray[np.int32]
    literals: NDArray[np.float64]
    slots: int
    result: int  # an operand

    def scalars(self, parameters: Sequence[float], dtype: np.dtype[Any]) -> NDArray[Any]:
        with np.errstate(all="ignore"):
            return np.concatenate([parameters, self.literals]).astype(dtype)

    def __str__(self) -> str:
        def show(operand: int) -> str:
            return f"slot{operand}" if operand >= 0 else f"scalar{~operand}"

        lines = [
            f"slot{slot} = column{operands[0]}"
            if code == VARIABLE
            else f"slot{slot} = {OPS[code].name} {', '.join(map(show, operands[: ARITY[code]]))}"
            for code, slot, *operands in self.instructions.tolist()
        ]
        return "\n".join([*lines, f"return {show(self.result)}"])


def assemble(program: Program) -> Bytecode:
    [nodes] = program.formulas()
    last_use = {operand: i for i, (_, operands, _) in enumerate(nodes) for operand in operands}
    words: list[int] = []
    literals: list[float] = []
    homes: list[int] = []  # the operand that holds each node
    free: list[int] = []
    slots = 0
    for i, (code, operands, value) in enumerate(nodes):
        if code == PARAMETER:
            homes.append(~int(value))
            continue
        if code == LITERAL:
            homes.append(~(len(program.parameters) + len(literals)))
            literals.append(value)
            continue
        for operand in dict.fromkeys(operands):
            if last_use[operand] == i and homes[operand] >= 0:
                free.append(homes[operand])
        if not free:
            free.append(slots)
            slots += 1
        homes.append(free.pop())
        sources = [int(value)] if code == VARIABLE else [homes[operand] for operand in operands]
        words += [code, homes[i], *sources, *[0] * (MAX_ARITY - len(sources))]
    instructions = np.array(words, np.int32).reshape(-1, WORDS)
    return Bytecode(instructions, np.array(literals, np.float64), max(slots, 1), homes[-1])
