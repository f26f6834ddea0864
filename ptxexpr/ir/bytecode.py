"""Code for an accumulator machine, which both interpreters run.

An instruction may first store the accumulator. It then leaves its own result there. Leaves are
fused into their users, so most values never touch memory.

A word has 8 bytes: a head, which is `opcode * HEAD + kind`, and an operand of that kind. Only an
instruction's first word has an opcode.

- A short instruction is one of `FORMS`. It has a word for its store and for each of its operands,
  but for those that are the accumulator or the register; and one word at least.
- A long one is `LONG + arity`, with the operator's code as its operand. A word follows for each
  of the operator's operands.

A formula's literals, as float64, are the words before its first instruction. A formula with
OUTPUTs leaves each in the far slot of its number.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.ir.program import CODE, MAX_ARITY
from ptxexpr.jit import crew
from ptxexpr.ops.registry import ALL_OPS

# The kinds of operand. The REGISTER is for a value that is used before the next one is stored.
# A SCALAR of 0 or more is a parameter; a negative one is a literal, counted in words from the
# formula's first instruction. The first slots are NEAR, and the GPU keeps them in shared memory.
# FAR ones are counted from there.
KINDS = ACCUMULATOR, REGISTER, COLUMN, SCALAR, SHARED_SLOT, GLOBAL_SLOT = range(6)
NUM_SHARED_SLOTS = 3
KIND_BITS = 3
HEAD = 1 << KIND_BITS

# Opcodes follow the kinds, so that one number can say what any word is. No word has FETCH: it is
# for an interpreter that reads the words a page at a time.
END, FETCH = HEAD, HEAD + 1
LONG = END  # no opcode itself: the first is LONG + 2, which follows FETCH
SHORT = LONG + MAX_ARITY + 1

LOAD = len(ALL_OPS)  # in place of an operator's code
COMMUTATIVE = CODE["add"], CODE["mul"], CODE["times"]  # their forms have the kinds in order


class Form(NamedTuple):
    code: int
    kinds: tuple[int, ...]
    store: int = ACCUMULATOR  # where the accumulator goes first

    @property
    def words(self) -> int:
        return max(sum(kind > REGISTER for kind in (self.store, *self.kinds)), 1)


def _forms() -> Iterator[Form]:
    """Each saves the GPU a dispatch, but takes room in its instruction cache."""
    for kind, store in product(KINDS, [ACCUMULATOR, REGISTER, SHARED_SLOT, GLOBAL_SLOT]):
        yield Form(LOAD, (kind,), store)
    yield from (Form(code, (ACCUMULATOR,)) for code, op in enumerate(ALL_OPS) if op.arity == 1)

    def binary(names: str, pairs: Sequence[tuple[int, int]], *stores: int) -> Iterator[Form]:
        for code, (a, b), store in product(map(CODE.__getitem__, names.split()), pairs, stores):
            yield Form(code, (a, b), store)
            if a != b and code not in COMMUTATIVE:
                yield Form(code, (b, a), store)

    held = [(ACCUMULATOR, kind) for kind in KINDS]
    yield from binary("add sub mul div times", held, ACCUMULATOR)
    yield from binary("min max gt eq", held[REGISTER:GLOBAL_SLOT], ACCUMULATOR)
    leaves = [(COLUMN, COLUMN), (COLUMN, SCALAR)]
    yield from binary("add mul", leaves, REGISTER)
    for slot in REGISTER, SHARED_SLOT:  # as protected operators end
        for test, value in (slot, ACCUMULATOR), (ACCUMULATOR, slot):
            yield Form(CODE["where"], (test, value, SCALAR))
            yield Form(CODE["where"], (test, SCALAR, value))


FORMS = tuple(_forms())  # from the opcode SHORT on


class Bytecode(NamedTuple):
    """Its first two arrays are on the GPU, if that made them."""

    words: Any  # (words, 2) of int32
    spans: Any  # (formulas, 2) of int64: where each one's instructions start and stop
    codes: NDArray[np.bool_]  # which occur among the nodes
    slots: int

    @staticmethod
    def join(parts: Sequence["Bytecode"]) -> "Bytecode":
        if len(parts) == 1:
            return parts[0]
        offsets = np.cumsum([0, *(len(part.words) for part in parts)]).tolist()
        return Bytecode(
            crew.concatenate([part.words for part in parts]),
            np.concatenate([part.spans + at for part, at in zip(parts, offsets, strict=False)]),
            np.any([part.codes for part in parts], axis=0),
            max(part.slots for part in parts),
        )

    def __str__(self) -> str:
        return "\n\n".join("\n".join(self._listing(*span)) for span in self.spans.tolist())

    def _listing(self, start: int, stop: int) -> Iterator[str]:
        def show(kind: int, operand: int) -> str:
            if kind == SCALAR and operand < 0:
                return repr(self.words[start + operand].view(np.float64).item())
            name = ("acc", "register", "column", "parameter", "slot", "slot")[kind]
            return name + str(operand + NUM_SHARED_SLOTS * (kind == GLOBAL_SLOT)) * (
                kind > REGISTER
            )

        at, words = 0, self.words[start:stop].tolist()
        while (opcode := words[at][0] // HEAD) != END:
            if opcode >= SHORT:
                code, kinds, store = form = FORMS[opcode - SHORT]
                following = iter(words[at : at + form.words])
                stored, *shown = (
                    show(kind, next(following)[1] if kind > REGISTER else 0)
                    for kind in (store, *kinds)
                )
                at += form.words
            else:
                code, stored, arity = words[at][1], "acc", opcode - LONG
                shown = [show(*word) for word in words[at + 1 : at + 1 + arity]]
                at += 1 + arity
            text = f"{'load' if code == LOAD else ALL_OPS[code].name} {', '.join(shown)}"
            steps = f"store {stored}", text
            yield "; ".join(step for step in steps if step not in ("store acc", "load acc"))
