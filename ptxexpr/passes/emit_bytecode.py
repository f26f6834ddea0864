"""Simplified IR to bytecode: gives each value a home, and each operator an instruction."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.ir.bytecode import (
    ACCUMULATOR,
    COLUMN,
    COMMUTATIVE,
    END,
    FORMS,
    GLOBAL_SLOT,
    HEAD,
    KINDS,
    LOAD,
    LONG,
    NUM_SHARED_SLOTS,
    REGISTER,
    SCALAR,
    SHARED_SLOT,
    SHORT,
    Bytecode,
)
from ptxexpr.ir.program import (
    ARITY,
    CODE,
    LITERAL,
    MAX_ARITY,
    NUMBER,
    OUTPUT,
    PARAMETER,
    VARIABLE,
    Indices,
    Integers,
    Nodes,
)
from ptxexpr.jit.loops import atomic_add, atomic_max, helper, read_only

# For a node: a store, a long instruction and its operands.
MAX_WORDS_PER_NODE = 2 + MAX_ARITY

_ARITY, _KINDS, _RE = tuple(ARITY), len(KINDS), CODE["re"]
# What is known of each node: its last user, and the kind and the operand that reach it. The last
# field is no node's: it is a stack of free slots.
_LAST_USE, _KIND, _OPERAND, _FREE = range(4)
_WORDS, _SLOTS = range(2)

# A kind and an operand of that kind.
Home = tuple[int, int]
_HELD = ACCUMULATOR, 0


@helper
def _key(store: int, a: int, b: int, c: int) -> int:
    return ((store * _KINDS + a) * _KINDS + b) * _KINDS + c


# By code and key; 0 where there is no short form. An operand that is not there counts as held.
_OPCODES = np.zeros((LOAD + 1, _KINDS ** (1 + MAX_ARITY)), np.uint8)
for _opcode, (_code, _kinds, _store) in enumerate(FORMS, SHORT):
    _OPCODES[_code, _key(_store, *(*_kinds, ACCUMULATOR, ACCUMULATOR)[:MAX_ARITY])] = _opcode
read_only(_OPCODES)


class Assembly(NamedTuple):
    columns: Indices  # of each variable
    opcodes: NDArray[np.uint8]
    facts: NDArray[np.int32]

    @staticmethod
    def allocate(longest: int, places: Sequence[int]) -> "Assembly":
        facts = np.empty((longest, _FREE + 1), np.int32)
        return Assembly(read_only(np.array(places, np.int32)), _OPCODES, facts)


class Target(NamedTuple):
    """What becomes a `Bytecode`."""

    words: NDArray[np.int32]
    literals: NDArray[np.float64]  # the same memory
    spans: Integers
    codes: NDArray[np.bool_]
    tally: NDArray[Any]  # the words that are taken, and the most slots of a formula

    @staticmethod
    def allocate(words: int, formulas: int) -> "Target":
        literals = np.empty(words)
        return Target(
            literals.view(np.int32).reshape(words, 2),
            literals,
            np.empty((formulas, 2), np.int64),
            np.zeros(len(ARITY), np.bool_),
            np.zeros(2, np.int64),
        )

    def finish(self) -> Bytecode:
        size, slots = self.tally.tolist()
        return Bytecode(self.words[:size], self.spans, self.codes, slots)


@helper
def compact(target: Target, formula: int) -> None:
    """Gives back the words that the last formula did not need, if the target is a thread's own."""
    target.tally[_WORDS] = target.spans[formula, 1]


@helper
def assemble_into(
    nodes: Nodes, start: int, length: int, work: Assembly, target: Target, formula: int
) -> bool:
    """Writes one formula. Returns whether there was room."""
    (columns, opcodes, facts), (words, literals, spans, codes, tally) = work, target
    size = atomic_add(tally, _WORDS, MAX_WORDS_PER_NODE * (length + 1))
    if size + MAX_WORDS_PER_NODE * (length + 1) > len(words):
        return False
    outputs = 0
    for i in range(length):
        code, value = nodes.codes[start + i], nodes.values[start + i]
        if not codes[code]:  # threads share this memory
            codes[code] = True
        size += code in (LITERAL, NUMBER)
        outputs += code == OUTPUT
        facts[i, _LAST_USE] = i
        for j in range(_ARITY[code]):
            facts[nodes.operands[start + i, j], _LAST_USE] = i
    first = size

    held = -1  # the node that the accumulator has
    slots = free = literal = 0  # the outputs' slots are not counted here
    for i in range(length):
        code, value = nodes.codes[start + i], nodes.values[start + i]
        if code == VARIABLE:
            facts[i, _KIND], facts[i, _OPERAND] = COLUMN, columns[int(value)]
        elif code == PARAMETER:
            facts[i, _KIND], facts[i, _OPERAND] = SCALAR, int(value)
        elif code in (LITERAL, NUMBER):
            literal -= 1
            literals[first + literal] = value
            facts[i, _KIND], facts[i, _OPERAND] = SCALAR, literal
        elif code == OUTPUT and nodes.operands[start + i, 0] == held:
            facts[held, _KIND], facts[held, _OPERAND] = GLOBAL_SLOT, int(value)
            facts[held, _LAST_USE], held = length, i
            size = _select(
                opcodes, words, size, LOAD, (GLOBAL_SLOT, int(value)), _HELD, _HELD, _HELD
            )
        else:
            kind, operand = REGISTER if held < 0 else ACCUMULATOR, 0
            if held >= 0 and facts[held, _LAST_USE] > i:
                kind = REGISTER
                if _stores_before(nodes, start, facts, i, facts[held, _LAST_USE]):
                    slot = facts[free - 1, _FREE] if free else slots
                    slots, free = max(slots, slot + 1), max(free - 1, 0)
                    kind = SHARED_SLOT if slot < NUM_SHARED_SLOTS else GLOBAL_SLOT
                    operand = slot if kind == SHARED_SLOT else slot - NUM_SHARED_SLOTS + outputs
                facts[held, _KIND], facts[held, _OPERAND] = kind, operand
            a = _home(nodes, start + i, 0, held, facts)
            b = _home(nodes, start + i, 1, held, facts)
            c = _home(nodes, start + i, 2, held, facts)
            # An output that has a home already is copied.
            size = _select(
                opcodes, words, size, _RE if code == OUTPUT else code, (kind, operand), a, b, c
            )
            if code == OUTPUT:
                size = _select(
                    opcodes, words, size, LOAD, (GLOBAL_SLOT, int(value)), _HELD, _HELD, _HELD
                )
            for j in range(_ARITY[code]):
                used = nodes.operands[start + i, j]
                if facts[used, _LAST_USE] == i and facts[used, _KIND] >= SHARED_SLOT:
                    far = facts[used, _KIND] == GLOBAL_SLOT
                    facts[free, _FREE] = facts[used, _OPERAND] + (NUM_SHARED_SLOTS - outputs) * far
                    facts[used, _KIND] = ACCUMULATOR  # so that it is freed only once
                    free += 1
            held, facts[i, _KIND], facts[i, _OPERAND] = i, ACCUMULATOR, 0
    if held < 0:
        leaf = int(facts[0, _KIND]), int(facts[0, _OPERAND])
        size = _select(opcodes, words, size, LOAD, _HELD, leaf, _HELD, _HELD)
    spans[formula, 0], spans[formula, 1] = first, _write(words, size, END, _HELD)
    atomic_max(tally, _SLOTS, max(slots, NUM_SHARED_SLOTS) + outputs if outputs else slots)
    return True


@helper
def _stores_before(nodes: Nodes, start: int, facts: NDArray[np.int32], i: int, last: int) -> bool:
    """Whether an operator after the i-th node, up to `last`, has to store the accumulator."""
    held = i
    for later in range(i + 1, last + 1):
        if _ARITY[nodes.codes[start + later]]:
            if facts[held, _LAST_USE] > later:
                return True
            held = later
    return False


@helper
def _home(nodes: Nodes, at: int, place: int, held: int, facts: NDArray[np.int32]) -> Home:
    """Of a node's operand."""
    node = nodes.operands[at, place]
    if place >= _ARITY[nodes.codes[at]] or node == held:
        return _HELD
    return int(facts[node, _KIND]), int(facts[node, _OPERAND])


@helper
def _select(
    opcodes: NDArray[np.uint8],
    words: NDArray[np.int32],
    size: int,
    code: int,
    store: Home,
    a: Home,
    b: Home,
    c: Home,
) -> int:
    """Writes the fewest instructions that do this, and gives the new number of words."""
    if code in COMMUTATIVE and a[0] > b[0]:
        a, b = b, a
    opcode = opcodes[code, _key(store[0], a[0], b[0], c[0])]
    if not opcode:  # then the store goes first, and with it the load of an operand if that helps
        loaded, others = _HELD, (b[0] != ACCUMULATOR) + (c[0] != ACCUMULATOR)
        if others == _ARITY[code] - 1 and opcodes[code, _key(ACCUMULATOR, ACCUMULATOR, b[0], c[0])]:
            loaded, a = a, _HELD
        if store[0] or loaded[0]:
            load = opcodes[LOAD, _key(store[0], loaded[0], ACCUMULATOR, ACCUMULATOR)]
            size = _short(words, size, load, store, loaded, _HELD, _HELD)
        opcode, store = opcodes[code, _key(ACCUMULATOR, a[0], b[0], c[0])], _HELD
    if opcode:
        return _short(words, size, opcode, store, a, b, c)
    size = _write(words, size, LONG + _ARITY[code], (ACCUMULATOR, code))
    size = _write(words, _write(words, size, 0, a), 0, b)
    return _write(words, size, 0, c) if _ARITY[code] == MAX_ARITY else size


@helper
def _short(
    words: NDArray[np.int32], size: int, opcode: int, store: Home, a: Home, b: Home, c: Home
) -> int:
    first = size
    words[first, 0] = words[first, 1] = 0
    for home in store, a, b, c:
        if home[0] > REGISTER:
            size = _write(words, size, 0, home)
    words[first, 0] += opcode * HEAD
    return max(size, first + 1)


@helper
def _write(words: NDArray[np.int32], size: int, opcode: int, home: Home) -> int:
    words[size, 0], words[size, 1] = opcode * HEAD + home[0], home[1]
    return size + 1
