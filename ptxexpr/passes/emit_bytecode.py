"""Lowers simplified IR to bytecode: allocates spill slots and selects instructions."""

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
    KINDS,
    LOAD,
    LONG,
    NUM_SHARED_SLOTS,
    OPCODE_STRIDE,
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

# The worst case is a store, a long instruction's first word, and a word for each operand.
MAX_WORDS_PER_NODE = 2 + MAX_ARITY
# The same by code. A number takes the word that holds it, and an output one more than an operator.
MAX_WORDS = tuple(
    2 + arity + (code == OUTPUT) if arity else int(code in (LITERAL, NUMBER))
    for code, arity in enumerate(ARITY)
)

_ARITY, _NUM_KINDS, _RE = tuple(ARITY), len(KINDS), CODE["re"]
# The columns of `node_info`: a node's last user, and the kind and operand that locate its value.
# The last column is not indexed by node: it is the stack of free spill slots.
_LAST_USE, _KIND, _OPERAND, _FREE_SLOTS = range(4)
_WORDS, _SLOTS = range(2)  # the entries of `BytecodeBuffer.counters`

# Where a value is: an operand kind, and an operand of that kind.
Location = tuple[int, int]
_IN_ACCUMULATOR = ACCUMULATOR, 0


@helper
def _form_key(store: int, a: int, b: int, c: int) -> int:
    return ((store * _NUM_KINDS + a) * _NUM_KINDS + b) * _NUM_KINDS + c


# The short opcode by operator code and `_form_key`, or 0 if there is no such form. An absent
# operand counts as the accumulator.
OPCODES = np.zeros((LOAD + 1, _NUM_KINDS ** (1 + MAX_ARITY)), np.uint8)
for _opcode, (_code, _kinds, _store) in enumerate(FORMS, SHORT):
    OPCODES[_code, _form_key(_store, *(*_kinds, ACCUMULATOR, ACCUMULATOR)[:MAX_ARITY])] = _opcode
read_only(OPCODES)


class AssemblerScratch(NamedTuple):
    columns: Indices  # by variable: its data column
    opcodes: NDArray[np.uint8]
    node_info: NDArray[np.int32]

    @staticmethod
    def allocate(max_nodes: int, columns: Sequence[int]) -> "AssemblerScratch":
        node_info = np.empty((max_nodes, _FREE_SLOTS + 1), np.int32)
        return AssemblerScratch(read_only(np.array(columns, np.int32)), OPCODES, node_info)


class BytecodeBuffer(NamedTuple):
    """Holds the output arrays of `assemble_into`, which become a `Bytecode`."""

    words: NDArray[np.int32]
    literals: NDArray[np.float64]  # a float64 view of `words`
    spans: Integers
    codes: NDArray[np.bool_]
    counters: NDArray[Any]  # words reserved so far, and the most spill slots of any formula

    @staticmethod
    def allocate(words: int, formulas: int) -> "BytecodeBuffer":
        literals = np.empty(words)
        return BytecodeBuffer(
            literals.view(np.int32).reshape(words, 2),
            literals,
            np.empty((formulas, 2), np.int64),
            np.zeros(len(ARITY), np.bool_),
            np.zeros(2, np.int64),
        )

    def finish(self) -> Bytecode:
        size, slots = self.counters.tolist()
        return Bytecode(self.words[:size], self.spans, self.codes, slots)


@helper
def compact(target: BytecodeBuffer, formula: int) -> None:
    """Release the words that the last formula reserved and did not use.

    No other thread may be writing to `target`.
    """
    target.counters[_WORDS] = target.spans[formula, 1]


@helper
def assemble_into(
    nodes: Nodes,
    start: int,
    length: int,
    work: AssemblerScratch,
    target: BytecodeBuffer,
    formula: int,
) -> bool:
    """Append one formula's bytecode to `target`; return False if it does not fit."""
    (columns, opcodes, node_info), (words, literals, spans, codes, counters) = work, target
    reserved, literal_words, outputs = MAX_WORDS_PER_NODE, 0, 0  # with room for the formula's end
    for i in range(length):
        code, value = nodes.codes[start + i], nodes.values[start + i]
        if not codes[code]:  # test first, as threads share this memory
            codes[code] = True
        reserved += MAX_WORDS[code]
        literal_words += code in (LITERAL, NUMBER)
        if code == OUTPUT:
            outputs = max(outputs, int(value) + 1)
        node_info[i, _LAST_USE] = i
        for j in range(_ARITY[code]):
            node_info[nodes.operands[start + i, j], _LAST_USE] = i
    size = atomic_add(counters, _WORDS, reserved)
    if size + reserved > len(words):
        return False
    first = size = size + literal_words

    in_acc = -1  # the node whose value is in the accumulator
    slots = num_free = literal = 0  # the outputs' slots are not counted here
    for i in range(length):
        code, value = nodes.codes[start + i], nodes.values[start + i]
        if code == VARIABLE:
            node_info[i, _KIND], node_info[i, _OPERAND] = COLUMN, columns[int(value)]
        elif code == PARAMETER:
            node_info[i, _KIND], node_info[i, _OPERAND] = SCALAR, int(value)
        elif code in (LITERAL, NUMBER):
            literal -= 1
            literals[first + literal] = value
            node_info[i, _KIND], node_info[i, _OPERAND] = SCALAR, literal
        elif code == OUTPUT and nodes.operands[start + i, 0] == in_acc:
            node_info[in_acc, _KIND], node_info[in_acc, _OPERAND] = GLOBAL_SLOT, int(value)
            node_info[in_acc, _LAST_USE], in_acc = length, i
            size = _store_output(opcodes, words, size, int(value))
        else:
            kind, operand = REGISTER if in_acc < 0 else ACCUMULATOR, 0
            if in_acc >= 0 and node_info[in_acc, _LAST_USE] > i:
                kind = REGISTER
                if _has_store_before(nodes, start, node_info, i, node_info[in_acc, _LAST_USE]):
                    slot = node_info[num_free - 1, _FREE_SLOTS] if num_free else slots
                    slots, num_free = max(slots, slot + 1), max(num_free - 1, 0)
                    kind = SHARED_SLOT if slot < NUM_SHARED_SLOTS else GLOBAL_SLOT
                    operand = slot if kind == SHARED_SLOT else slot - NUM_SHARED_SLOTS + outputs
                node_info[in_acc, _KIND], node_info[in_acc, _OPERAND] = kind, operand
            a = _operand_location(nodes, start + i, 0, in_acc, node_info)
            b = _operand_location(nodes, start + i, 1, in_acc, node_info)
            c = _operand_location(nodes, start + i, 2, in_acc, node_info)
            # An output whose value is elsewhere is loaded first, by the identity operator.
            size = select_instructions(
                opcodes, words, size, _RE if code == OUTPUT else code, (kind, operand), a, b, c
            )
            if code == OUTPUT:
                size = _store_output(opcodes, words, size, int(value))
            for j in range(_ARITY[code]):
                used = nodes.operands[start + i, j]
                if node_info[used, _LAST_USE] == i and node_info[used, _KIND] >= SHARED_SLOT:
                    is_global = node_info[used, _KIND] == GLOBAL_SLOT
                    node_info[num_free, _FREE_SLOTS] = (
                        node_info[used, _OPERAND] + (NUM_SHARED_SLOTS - outputs) * is_global
                    )
                    node_info[used, _KIND] = ACCUMULATOR  # so that it is freed only once
                    num_free += 1
            in_acc, node_info[i, _KIND], node_info[i, _OPERAND] = i, ACCUMULATOR, 0
    if in_acc < 0:
        leaf = int(node_info[0, _KIND]), int(node_info[0, _OPERAND])
        size = select_instructions(
            opcodes, words, size, LOAD, _IN_ACCUMULATOR, leaf, _IN_ACCUMULATOR, _IN_ACCUMULATOR
        )
    spans[formula, 0], spans[formula, 1] = first, _emit_word(words, size, END, _IN_ACCUMULATOR)
    atomic_max(counters, _SLOTS, max(slots, NUM_SHARED_SLOTS) + outputs if outputs else slots)
    return True


@helper
def _store_output(
    opcodes: NDArray[np.uint8], words: NDArray[np.int32], size: int, slot: int
) -> int:
    """Emit a store of the accumulator to an output's global slot; return the new word count."""
    acc = _IN_ACCUMULATOR
    return select_instructions(opcodes, words, size, LOAD, (GLOBAL_SLOT, slot), acc, acc, acc)


@helper
def _has_store_before(
    nodes: Nodes, start: int, node_info: NDArray[np.int32], i: int, last: int
) -> bool:
    """Return whether an operator in nodes i + 1 to `last` must store the accumulator.

    Such a store would overwrite the register, so a value that is live across it needs a spill slot.
    """
    in_acc = i
    for later in range(i + 1, last + 1):
        if _ARITY[nodes.codes[start + later]]:
            if node_info[in_acc, _LAST_USE] > later:
                return True
            in_acc = later
    return False


@helper
def _operand_location(
    nodes: Nodes, index: int, position: int, in_acc: int, node_info: NDArray[np.int32]
) -> Location:
    """Return the location of the operand at `position` of node `index`."""
    node = nodes.operands[index, position]
    if position >= _ARITY[nodes.codes[index]] or node == in_acc:
        return _IN_ACCUMULATOR
    return int(node_info[node, _KIND]), int(node_info[node, _OPERAND])


@helper
def select_instructions(
    opcodes: NDArray[np.uint8],
    words: NDArray[np.int32],
    size: int,
    code: int,
    store: Location,
    a: Location,
    b: Location,
    c: Location,
) -> int:
    """Emit the fewest instructions for a store and an operation; return the new word count."""
    if code in COMMUTATIVE and a[0] > b[0]:
        a, b = b, a
    opcode = opcodes[code, _form_key(store[0], a[0], b[0], c[0])]
    # No single form fits. Emit the store separately, fused with a load of the first operand if a
    # short form then fits the rest.
    if not opcode:
        loaded, others = _IN_ACCUMULATOR, (b[0] != ACCUMULATOR) + (c[0] != ACCUMULATOR)
        if (
            others == _ARITY[code] - 1
            and opcodes[code, _form_key(ACCUMULATOR, ACCUMULATOR, b[0], c[0])]
        ):
            loaded, a = a, _IN_ACCUMULATOR
        if store[0] or loaded[0]:
            load = opcodes[LOAD, _form_key(store[0], loaded[0], ACCUMULATOR, ACCUMULATOR)]
            size = _emit_short(words, size, load, store, loaded, _IN_ACCUMULATOR, _IN_ACCUMULATOR)
        opcode, store = opcodes[code, _form_key(ACCUMULATOR, a[0], b[0], c[0])], _IN_ACCUMULATOR
    if opcode:
        return _emit_short(words, size, opcode, store, a, b, c)
    size = _emit_word(words, size, LONG + _ARITY[code], (ACCUMULATOR, code))
    size = _emit_word(words, _emit_word(words, size, 0, a), 0, b)
    return _emit_word(words, size, 0, c) if _ARITY[code] == MAX_ARITY else size


@helper
def _emit_short(
    words: NDArray[np.int32],
    size: int,
    opcode: int,
    store: Location,
    a: Location,
    b: Location,
    c: Location,
) -> int:
    """Emit one short instruction; return the new word count."""
    for location in store, a, b, c:
        if location[0] > REGISTER:
            size, opcode = _emit_word(words, size, opcode, location), 0
    return _emit_word(words, size, opcode, _IN_ACCUMULATOR) if opcode else size


@helper
def _emit_word(words: NDArray[np.int32], size: int, opcode: int, location: Location) -> int:
    words[size, 0], words[size, 1] = opcode * OPCODE_STRIDE + location[0], location[1]
    return size + 1
