"""Defines the bytecode of the accumulator machine that the CPU and GPU interpreters implement.

An instruction may first store the accumulator, and then leaves its own result in it. Leaves are
operands of the instructions that use them, so most values never touch memory.

A word is two int32: a head, `opcode * HEAD + kind`, and an operand of that kind. Only an
instruction's first word has an opcode.

- A short instruction is one of `FORMS`. It has a word for its store and one for each operand,
  except those that are the accumulator or the register. It has at least one word.
- A long instruction has the opcode `LONG + arity`, with the operator's code as its operand. One
  word follows for each of the operator's operands.

A formula's literals are stored as float64 in the words before its first instruction. A formula with
OUTPUT nodes leaves output i in global slot i. It ends at END, or at a `guard` that all rows pass.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.ir.program import CODE, MAX_ARITY
from ptxexpr.jit import host_copies
from ptxexpr.ops.registry import ALL_OPS

# The kinds of operand.
# REGISTER holds a value whose last use comes before the next store.
# A SCALAR of 0 or more is a parameter's index. A negative one is a literal's offset, in words, from
# the formula's first instruction.
# Other values are spilled to slots. The GPU keeps the first NUM_SHARED_SLOTS in shared memory, and
# the rest, numbered from 0 again, in global memory.
KINDS = ACCUMULATOR, REGISTER, COLUMN, SCALAR, SHARED_SLOT, GLOBAL_SLOT = range(6)
NUM_SHARED_SLOTS = 3
KIND_BITS = 3
OPCODE_STRIDE = 1 << KIND_BITS

# Opcodes are numbered after the kinds, so that one number can identify any word. FETCH never occurs
# in bytecode: an interpreter that decodes a page of words at a time inserts it.
END, FETCH = OPCODE_STRIDE, OPCODE_STRIDE + 1
LONG = END  # a base, not an opcode: the first is LONG + 2, which follows FETCH
SHORT = LONG + MAX_ARITY + 1

LOAD = len(ALL_OPS)  # a pseudo-operator that copies its operand to the accumulator
GUARD = CODE["guard"]
# These operators' operands are sorted by kind.
COMMUTATIVE = tuple(CODE[name] for name in ("add", "mul", "times", "trap_mul", "trap_times"))


class Form(NamedTuple):
    """Describes a short instruction (a superinstruction): operator, operand kinds and store."""

    code: int
    kinds: tuple[int, ...]
    store: int = ACCUMULATOR  # where the accumulator is stored first; ACCUMULATOR means no store

    @property
    def words(self) -> int:
        return max(sum(kind > REGISTER for kind in (self.store, *self.kinds)), 1)


def _forms() -> Iterator[Form]:
    """Yield the short forms. Each saves the GPU a dispatch, but takes instruction-cache space."""
    for kind, store in product(KINDS, [ACCUMULATOR, REGISTER, SHARED_SLOT, GLOBAL_SLOT]):
        yield Form(LOAD, (kind,), store)
    unary = [Form(code, (ACCUMULATOR,)) for code, op in enumerate(ALL_OPS) if op.arity == 1]
    yield from (form for form in unary if form.code < GUARD)

    def binary(names: str, pairs: Sequence[tuple[int, int]], *stores: int) -> Iterator[Form]:
        for code, (a, b), store in product(map(CODE.__getitem__, names.split()), pairs, stores):
            yield Form(code, (a, b), store)
            if a != b and code not in COMMUTATIVE:
                yield Form(code, (b, a), store)

    with_accumulator = [(ACCUMULATOR, kind) for kind in KINDS]
    yield from binary("add sub mul div times", with_accumulator, ACCUMULATOR)
    yield from binary("min max gt eq", with_accumulator[REGISTER:GLOBAL_SLOT], ACCUMULATOR)
    leaves = [(COLUMN, COLUMN), (COLUMN, SCALAR)]
    yield from binary("add mul", leaves, REGISTER)
    for slot in REGISTER, SHARED_SLOT:  # the select that ends a protected operator
        for test, value in (slot, ACCUMULATOR), (ACCUMULATOR, slot):
            yield Form(CODE["where"], (test, value, SCALAR))
            yield Form(CODE["where"], (test, SCALAR, value))
    yield from (form for form in unary if form.code >= GUARD)
    yield from binary("trap_mul trap_div trap_times", with_accumulator, ACCUMULATOR)
    yield from binary("trap_mul", leaves, REGISTER)
    yield from (Form(CODE["trap_underflow"], kinds) for kinds in with_accumulator[REGISTER:])


FORMS = tuple(_forms())  # FORMS[i] has the opcode SHORT + i


class Bytecode(NamedTuple):
    """Holds encoded formulas. `words` and `spans` are device arrays if the GPU encoded them."""

    words: Any  # (words, 2) of int32
    spans: Any  # (formulas, 2) of int64: the start and stop of each formula's instructions
    codes: NDArray[np.bool_]  # by node code: whether any formula uses it
    slots: int  # the most spill slots that any formula needs

    @staticmethod
    def join(parts: Sequence["Bytecode"]) -> "Bytecode":
        if len(parts) == 1:
            return parts[0]
        offsets = np.cumsum([0, *(len(part.words) for part in parts)]).tolist()
        return Bytecode(
            host_copies.concatenate([part.words for part in parts]),
            np.concatenate([part.spans + at for part, at in zip(parts, offsets, strict=False)]),
            np.any([part.codes for part in parts], axis=0),
            max(part.slots for part in parts),
        )

    def __str__(self) -> str:
        return "\n\n".join("\n".join(self._listing(*span)) for span in self.spans.tolist())

    def _listing(self, start: int, stop: int) -> Iterator[str]:
        """Disassemble one formula, yielding a line for each instruction."""

        def show(kind: int, operand: int) -> str:
            if kind == SCALAR and operand < 0:
                return repr(self.words[start + operand].view(np.float64).item())
            name = ("acc", "register", "column", "parameter", "slot", "slot")[kind]
            return name + str(operand + NUM_SHARED_SLOTS * (kind == GLOBAL_SLOT)) * (
                kind > REGISTER
            )

        pc, words = 0, self.words[start:stop].tolist()
        while (opcode := words[pc][0] // OPCODE_STRIDE) != END:
            if opcode >= SHORT:
                code, kinds, store = form = FORMS[opcode - SHORT]
                operand_words = iter(words[pc : pc + form.words])
                stored, *shown = (
                    show(kind, next(operand_words)[1] if kind > REGISTER else 0)
                    for kind in (store, *kinds)
                )
                pc += form.words
            else:
                code, stored, arity = words[pc][1], "acc", opcode - LONG
                shown = [show(*word) for word in words[pc + 1 : pc + 1 + arity]]
                pc += 1 + arity
            text = f"{'load' if code == LOAD else ALL_OPS[code].name} {', '.join(shown)}"
            steps = f"store {stored}", text
            yield "; ".join(step for step in steps if step not in ("store acc", "load acc"))
