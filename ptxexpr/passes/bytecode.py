"""Code for an accumulator machine, which both interpreters run.

An instruction is a word of 8 bytes: an opcode and an operand. It leaves its result in the
accumulator, and a leaf is fused into its user, so most values never touch memory.

- `LOAD + kind` and `STORE + kind` move a value into and out of the accumulator.
- A short instruction is one of `FORMS`. At most one of its operands is not the accumulator.
- A long one is `LONG + arity`, with the operator's code as its operand. A `LOAD + kind` word
  follows for each of the operator's operands.

A formula's literals, as float64, are the words before its first instruction. A formula with
OUTPUTs leaves each in the far slot of its number.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.ir import (
    ARITY,
    CODE,
    LITERAL,
    MAX_ARITY,
    OUTPUT,
    PARAMETER,
    VARIABLE,
    Integers,
    Nodes,
    Program,
)
from ptxexpr.jit import crew
from ptxexpr.jit.loops import Loop, helper
from ptxexpr.ops.table import ALL_OPS

# The kinds of operand. A SCALAR of 0 or more is a parameter; a negative one is a literal, counted
# in words from the formula's first instruction. The first slots are NEAR, and the GPU keeps them
# in shared memory. FAR ones are counted from there.
KINDS = ACCUMULATOR, COLUMN, SCALAR, NEAR, FAR = range(5)
NEAR_SLOTS = 4

END = 0
LOAD = 1
STORE = LOAD + len(KINDS) - NEAR  # so that STORE + NEAR follows the last load
LONG = STORE + FAR - 1  # and LONG + 2 the last store
SHORT = LONG + MAX_ARITY + 1

# For a node: a store, a long instruction and its operands.
MOST_WORDS = 2 + MAX_ARITY

_MUL = CODE["mul"]
_COMMUTATIVE = CODE["add"], _MUL, CODE["times"]
_ARITY = tuple(ARITY)


class Form(NamedTuple):
    code: int
    kinds: tuple[int, ...]


def _forms() -> list[Form]:
    forms = [Form(code, (ACCUMULATOR,)) for code, op in enumerate(ALL_OPS) if op.arity == 1]
    forms.append(Form(_MUL, (ACCUMULATOR, ACCUMULATOR)))
    binary = [
        CODE[name] for name in ("add", "sub", "mul", "div", "times", "min", "max", "gt", "eq")
    ]
    # Those with a far slot are only for formulas with OUTPUTs. Others seldom need one, and the
    # kernel that scores them is 6% slower for having the handlers.
    for code, kind in [*product(binary, [COLUMN, SCALAR, NEAR]), *product(binary[:5], [FAR])]:
        forms.append(Form(code, (ACCUMULATOR, kind)))
        if code not in _COMMUTATIVE:
            forms.append(Form(code, (kind, ACCUMULATOR)))
    return forms


FORMS = tuple(_forms())  # from the opcode SHORT on
# By code and the kinds of the first and the last operand; 0 where there is no short form.
_OPCODES = np.zeros((len(ARITY), len(KINDS), len(KINDS)), np.uint8)
for _opcode, (_code, _kinds) in enumerate(FORMS, SHORT):
    _OPCODES[_code, _kinds[0], _kinds[-1]] = _opcode
    if _code in _COMMUTATIVE:
        _OPCODES[_code, _kinds[-1], _kinds[0]] = _opcode
_OPCODES[OUTPUT] = _OPCODES[CODE["re"]]  # which copies a value that has a home already


class Bytecode(NamedTuple):
    words: NDArray[np.int32]  # (words, 2). One more ends them, as the GPU fetches ahead.
    starts: Integers  # of each formula's instructions
    counts: Integers  # of the nodes, by code
    slots: int

    @staticmethod
    def join(parts: Sequence["Bytecode"]) -> "Bytecode":
        if len(parts) == 1:
            return parts[0]
        offsets = np.cumsum([0, *(len(part.words) for part in parts)]).tolist()
        return Bytecode(
            crew.concatenate([part.words for part in parts]),
            np.concatenate([part.starts + at for part, at in zip(parts, offsets, strict=False)]),
            np.sum([part.counts for part in parts], axis=0),
            max(part.slots for part in parts),
        )

    def __str__(self) -> str:
        return "\n\n".join(map(self._listing, self.starts.tolist()))

    def _listing(self, start: int) -> str:
        def show(kind: int, operand: int) -> str:
            if kind == SCALAR and operand < 0:
                return repr(self.words[start + operand].view(np.float64).item())
            name = ("acc", "column", "parameter", "slot", "slot")[kind]
            return name + str(operand + NEAR_SLOTS * (kind == FAR)) * (kind != ACCUMULATOR)

        lines, words = [], map(np.ndarray.tolist, self.words[start:])
        for opcode, operand in words:
            if opcode == END:
                break
            if opcode >= SHORT:
                code, kinds = FORMS[opcode - SHORT]
                shown = [show(kind, operand) for kind in kinds]
            elif opcode >= LONG + 2:
                code, following = operand, [next(words) for _ in range(opcode - LONG)]
                shown = [show(load - LOAD, each) for load, each in following]
            else:
                loads = opcode < STORE + NEAR
                move, kind = ("load", opcode - LOAD) if loads else ("store", opcode - STORE)
                lines.append(f"{move} {show(kind, operand)}")
                continue
            lines.append(f"{ALL_OPS[code].name} {', '.join(shown)}")
        return "\n".join(lines)


# What is known of each node: its last user, and the kind and the operand that reach it. The last
# field is no node's: it is a stack of free slots.
_LAST_USE, _KIND, _OPERAND, _FREE = range(4)


class Assembly(NamedTuple):
    columns: Integers  # of each variable
    opcodes: NDArray[np.uint8]
    facts: NDArray[np.int32]
    words: NDArray[np.int32]
    literals: NDArray[np.float64]  # the same memory as `words`
    starts: Integers
    counts: Integers

    @staticmethod
    def room_for(nodes: int, formulas: int, places: Sequence[int], more: int = 0) -> "Assembly":
        """For so many nodes at a time, and for `more` words."""
        words = np.empty((MOST_WORDS * nodes + more + 2, 2), np.int32)
        return Assembly(
            np.array(places, np.int64),
            _OPCODES,
            np.empty((nodes, _FREE + 1), np.int32),
            words,
            words.view(np.float64),
            np.empty(formulas, np.int64),
            np.zeros(len(ARITY), np.int64),
        )

    def finish(self, size: int, slots: int) -> Bytecode:
        return Bytecode(self.words[:size], self.starts, self.counts, slots)


def assemble(program: Program, places: Sequence[int] | None = None) -> Bytecode:
    """`program` must be simplified. `places` are its variables' columns, by default 0, 1, ..."""
    places = range(len(program.variables)) if places is None else places
    assembly = Assembly.room_for(program.size, len(program), places)
    return assembly.finish(*_assemble.over(program.size)(program.nodes, assembly))


@helper
def assemble_into(nodes: Nodes, assembly: Assembly) -> tuple[int, int]:
    """Returns the number of words and of slots."""
    columns, opcodes, facts, words, literals, starts, counts = assembly
    size = most_slots = 0
    for formula in range(len(starts)):
        start, length = nodes.starts[formula], nodes.starts[formula + 1] - nodes.starts[formula]
        outputs = 0
        for i in range(length):
            code, facts[i, _LAST_USE] = nodes.codes[start + i], i
            counts[code] += 1
            size += code == LITERAL
            outputs += code == OUTPUT
            for j in range(_ARITY[code]):
                facts[nodes.operands[start + i, j], _LAST_USE] = i
        starts[formula] = size

        held = -1  # the node that the accumulator has
        slots = free = literal = 0  # the outputs' slots are not counted here
        for i in range(length):
            code, value = nodes.codes[start + i], nodes.values[start + i]
            if code == VARIABLE:
                facts[i, _KIND], facts[i, _OPERAND] = COLUMN, columns[int(value)]
            elif code == PARAMETER:
                facts[i, _KIND], facts[i, _OPERAND] = SCALAR, int(value)
            elif code == LITERAL:
                literal -= 1
                literals[starts[formula] + literal, 0] = value
                facts[i, _KIND], facts[i, _OPERAND] = SCALAR, literal
            elif code == OUTPUT and nodes.operands[start + i, 0] == held:
                size = _write(words, size, STORE + FAR, int(value))
                facts[held, _KIND], facts[held, _OPERAND] = FAR, int(value)
                facts[held, _LAST_USE], held = length, i
            else:
                if held >= 0 and facts[held, _LAST_USE] > i:
                    slot = facts[free - 1, _FREE] if free else slots
                    slots, free = max(slots, slot + 1), max(free - 1, 0)
                    kind = NEAR if slot < NEAR_SLOTS else FAR
                    operand = slot if kind == NEAR else slot - NEAR_SLOTS + outputs
                    facts[held, _KIND], facts[held, _OPERAND] = kind, operand
                    size = _write(words, size, STORE + kind, operand)
                size = _operate(nodes, start + i, held, outputs > 0, opcodes, facts, words, size)
                if code == OUTPUT:
                    size = _write(words, size, STORE + FAR, int(value))
                for j in range(_ARITY[code]):
                    used = nodes.operands[start + i, j]
                    if facts[used, _LAST_USE] == i and facts[used, _KIND] >= NEAR:
                        far = facts[used, _KIND] == FAR
                        facts[free, _FREE] = facts[used, _OPERAND] + (NEAR_SLOTS - outputs) * far
                        facts[used, _KIND] = ACCUMULATOR  # so that it is freed only once
                        free += 1
                held, facts[i, _KIND], facts[i, _OPERAND] = i, ACCUMULATOR, 0
        if held < 0:
            size = _write(words, size, LOAD + facts[0, _KIND], facts[0, _OPERAND])
        size = _write(words, size, END, 0)
        most_slots = max(most_slots, max(slots, NEAR_SLOTS) + outputs if outputs else slots)
    return _write(words, size, END, 0), most_slots


_assemble = Loop(assemble_into)


@helper
def _operate(
    nodes: Nodes,
    at: int,
    held: int,
    has_outputs: bool,
    opcodes: NDArray[np.uint8],
    facts: NDArray[np.int32],
    words: NDArray[np.int32],
    size: int,
) -> int:
    """Writes an operator's instructions, and returns the new number of words."""
    code = nodes.codes[at]
    arity = _ARITY[code]
    if arity < 3:
        a, b = nodes.operands[at, 0], nodes.operands[at, arity - 1]
        first = held if held in (a, b) else a  # what the accumulator is to have
        other = b if a == first else a
        kind = ACCUMULATOR if other == first else facts[other, _KIND]
        opcode = (
            opcodes[code, ACCUMULATOR, kind] if a == first else opcodes[code, kind, ACCUMULATOR]
        )
        if opcode and (kind != FAR or has_outputs):
            if first != held:
                size = _write(words, size, LOAD + facts[a, _KIND], facts[a, _OPERAND])
            return _write(words, size, opcode, facts[other, _OPERAND])

    size = _write(words, size, LONG + arity, code)
    for j in range(arity):
        node = nodes.operands[at, j]
        kind = ACCUMULATOR if node == held else facts[node, _KIND]
        size = _write(words, size, LOAD + kind, facts[node, _OPERAND])
    return size


@helper
def _write(words: NDArray[np.int32], size: int, opcode: int, operand: int) -> int:
    words[size, 0], words[size, 1] = opcode, operand
    return size + 1
