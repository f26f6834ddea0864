"""Holds a tree's instructions as linked steps, which `encode_trees` orders as it scans.

An operator links its operands' lists in Sethi-Ullman order, the neediest first. While the later
ones are computed, an operand waits in the first slot that they do not need, so slots are known at
once and grow only with the logarithm of a tree's size. Slot 0 is the register.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ptxexpr.ir.bytecode import (
    ACCUMULATOR,
    END,
    GLOBAL_SLOT,
    KIND_BITS,
    LOAD,
    NUM_SHARED_SLOTS,
    OPCODE_STRIDE,
    REGISTER,
    SCALAR,
    SHARED_SLOT,
)
from ptxexpr.jit.loops import helper
from ptxexpr.passes.emit_bytecode import Location, select_instructions

# An entry on the stack is a location: `operand << SHIFT | kind`, with the bytecode's kinds. A
# literal that may still fold has the flag FOLDABLE. A computed value has the kind ACCUMULATOR, and
# its operand is `last step << _NEED_BITS | the slots that its steps need`.
KIND_MASK, FOLDABLE, SHIFT, _NEED_BITS = OPCODE_STRIDE - 1, OPCODE_STRIDE, KIND_BITS + 1, 6
_SCALE, _NEED_MASK = 1 << SHIFT, ((1 << _NEED_BITS) - 1) << SHIFT
ABSENT = SCALAR + FOLDABLE  # an operand that is no obstacle to folding
MAX_SLOTS, MAX_STEPS = (1 << _NEED_BITS) - 1, (1 << 31 - SHIFT - _NEED_BITS) // 8

# The fields of a step: its operator, its three operands' locations, where its result is then
# stored, the next step, and the first of those that lead to it. A step is known by its offset.
_CODE, _A, _B, _C, _STORE, _NEXT, _HEAD, STEP_FIELDS = range(8)
JOIN = LOAD + 1  # a step that does nothing, and is where a body is linked to its operands


@helper
def locate(kind: int, operand: int) -> int:
    return operand * _SCALE + kind


@helper
def _last_step(computed: int) -> int:
    return computed >> SHIFT + _NEED_BITS


@helper
def link(
    stack: Any, steps: Any, top: int, operands: tuple[int, int, int], head: int, need: int
) -> tuple[int, int]:
    """Link the computed operands' steps before step `head`; return the new head and need.

    The steps from `head` on need `need` slots. With -1, the last operand stays in the accumulator.
    Each operand's entry becomes the location where it waits.
    """
    a, b, c = _rank(operands[0], 0), _rank(operands[1], 1), _rank(operands[2], 2)
    least, most = min(a, b, c), max(a, b, c)
    for rank in least, a + b + c - least - most, most:
        if rank >= 0:
            entry = top - (rank & KIND_MASK)
            last, slot = _last_step(stack[entry]), _slot(need)
            steps[last + _STORE], steps[last + _NEXT], stack[entry] = slot, head, slot
            head, need = steps[last + _HEAD], max(need + 1, rank >> SHIFT)
    return head, need


@helper
def _rank(location: int, position: int) -> int:
    """Return a key that sorts computed operands by their need, or -1 for any other."""
    return (location & _NEED_MASK | position) if location & KIND_MASK == ACCUMULATOR else -1


@helper
def _slot(number: int) -> int:
    """Return a slot's location. That of slot -1 is the accumulator."""
    if number > NUM_SHARED_SLOTS:
        return locate(GLOBAL_SLOT, number - 1 - NUM_SHARED_SLOTS)
    return locate(SHARED_SLOT, number - 1) if number > 0 else REGISTER * (number + 1)


@helper
def add_step(
    steps: Any, step: int, code: int, operands: tuple[int, int, int], head: int, need: int
) -> int:
    """Write a step, which is so far the last of its list; return the location of its value."""
    steps[step + _CODE], steps[step + _HEAD] = code, head
    steps[step + _A], steps[step + _B], steps[step + _C] = operands
    return locate(ACCUMULATOR, step * (MAX_SLOTS + 1) + need)


@helper
def after_operands(steps: Any, operands: int, result: int) -> int:
    """Link the steps of a body's operands before its own; return its result's location."""
    join, last = _last_step(operands), _last_step(result)
    if result & KIND_MASK != ACCUMULATOR or steps[join + _HEAD] == join:
        return result
    steps[join + _NEXT], steps[last + _HEAD] = steps[last + _HEAD], steps[join + _HEAD]
    return result - (result & _NEED_MASK) + (operands & _NEED_MASK)


@helper
def emit(opcodes: NDArray[np.uint8], steps: Any, root: int, words: Any, size: int) -> int:
    """Write the instructions of the steps that compute `root`, from word `size` on.

    Return where they end. The first store is dead, and is there because the short forms of two
    leaves have one.
    """
    last = _last_step(root)
    steps[last + _STORE], steps[last + _NEXT] = ACCUMULATOR, -1
    step, store, held = int(steps[last + _HEAD]), REGISTER, ACCUMULATOR
    while step >= 0:
        code = steps[step + _CODE]
        if code != JOIN:
            a, b = _operand(steps[step + _A], held), _operand(steps[step + _B], held)
            c = _operand(steps[step + _C], held)
            size = select_instructions(opcodes, words, size, code, _operand(store, -1), a, b, c)
            store = held = steps[step + _STORE]
        step = steps[step + _NEXT]
    words[size, 0], words[size, 1] = END * OPCODE_STRIDE, 0
    return size + 1


@helper
def _operand(location: int, held: int) -> Location:
    """Unpack a location. The accumulator still has what is `held`."""
    return (location & KIND_MASK) * (location != held), location >> SHIFT
