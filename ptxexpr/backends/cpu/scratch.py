"""The memory that the CPU kernels work in. Each thread lays out its own share, in native code."""

from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.ir.bytecode import (
    ACCUMULATOR,
    COLUMN,
    GLOBAL_SLOT,
    KINDS,
    NUM_SHARED_SLOTS,
    REGISTER,
    SCALAR,
    SHARED_SLOT,
)
from ptxexpr.ir.program import MAX_ARITY, Integers
from ptxexpr.jit.loops import address, helper, pointer
from ptxexpr.jit.vector_machine import SIMD_BYTES

# The entries of `Scratch.blocks`. The columns' come after these, and then the slots'. The next
# result goes to the spare block, and the accumulator's entry only points at another.
HELD, SPARE, IN_REGISTER, FIRST_COLUMN = range(4)
MORE_BLOCKS = len([SPARE, IN_REGISTER])  # that have memory, besides the slots'
_NUM_KINDS = len(KINDS)
_LINE_WORDS = SIMD_BYTES // 8  # which keep two threads' counts out of one cache line


class Scratch(NamedTuple):
    """A thread's own."""

    blocks: Integers  # the address of each operand's block
    steps: Integers  # of the value in each of those blocks
    firsts: Integers  # by kind of operand: the entry of operand 0
    copies: Integers  # where each column is copied to, when it cannot be read in place
    outputs: int  # the entry of a formula's output 0
    scalars: NDArray[Any]  # a vector for each operand, and one for a load
    wide: int  # the address of any blocks of float64 that the sink needs


class Layout(NamedTuple):
    """Says where the parts of a thread's share start, in bytes."""

    rows: int  # of a block
    slots: int
    scalars: int
    wide: int
    blocks: int
    copies: Integers  # (columns,)
    size: int

    @staticmethod
    def of(rows: int, itemsize: int, slots: int, wide: int, copied: list[bool]) -> "Layout":
        """Make room for `wide` blocks of float64, and for a block of each column that is copied.

        Any other column is copied only for its last rows, which do not fill a vector.
        """
        block, entries = rows * itemsize, FIRST_COLUMN + len(copied) + slots
        tables = 8 * (2 * entries + _NUM_KINDS + len(copied))
        sizes = [tables + -tables % SIMD_BYTES, (MAX_ARITY + 1) * SIMD_BYTES, wide * 8 * rows]
        sizes.append((MORE_BLOCKS + slots) * (SIMD_BYTES + block))
        sizes += [block if each else SIMD_BYTES for each in copied]
        scalars, first_wide, blocks, *copies, size = accumulate(sizes)
        return Layout(rows, slots, scalars, first_wide, blocks, np.array(copies, np.int64), size)


class Arena(NamedTuple):
    """Holds all the threads' shares, uninitialised."""

    layout: Layout
    memory: NDArray[Any]
    done: Integers  # (threads, any): in column 0, the values that each has computed

    @staticmethod
    def allocate(layout: Layout, threads: int, dtype: np.dtype[Any]) -> "Arena":
        memory = np.empty((threads * layout.size + SIMD_BYTES) // dtype.itemsize, dtype)
        return Arena(layout, memory, np.zeros((threads, _LINE_WORDS), np.int64))


@helper
def scratch_of(arena: Arena, thread: int) -> Scratch:
    """Fill in the tables of a thread's share. A block has room for one vector before it."""
    layout, like = arena.layout, arena.memory
    base = address(like) + -address(like) % SIMD_BYTES + thread * layout.size
    first_slot = FIRST_COLUMN + len(layout.copies)
    entries, outputs = first_slot + layout.slots, first_slot + NUM_SHARED_SLOTS
    firsts = pointer(base, np.int64)
    blocks, block = firsts[_NUM_KINDS:], base + layout.blocks + SIMD_BYTES
    steps, copies = blocks[entries:], blocks[2 * entries :]
    firsts[ACCUMULATOR], firsts[REGISTER], firsts[COLUMN] = HELD, IN_REGISTER, FIRST_COLUMN
    firsts[SCALAR], firsts[SHARED_SLOT], firsts[GLOBAL_SLOT] = 0, first_slot, outputs
    for entry in range(entries):
        blocks[entry], steps[entry] = block, 1
        if entry in (SPARE, IN_REGISTER) or entry >= first_slot:
            block += SIMD_BYTES + layout.rows * like.itemsize
    for column in range(len(layout.copies)):
        copies[column] = base + layout.copies[column]
    scalars = pointer(base + layout.scalars, like.dtype)
    return Scratch(blocks, steps, firsts, copies, outputs, scalars, base + layout.wide)
