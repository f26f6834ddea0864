"""A kernel that runs bytecode, for formulas too large to compile.

A thread takes one row at a time through the whole bytecode. Its slots are in global memory, so
nothing limits a formula's size or its number of columns. Each handler is the operator's own
lowering, which is why this kernel and a formula's give the same bits.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.ir import VARIABLE
from ptxexpr.ops.machine import Format
from ptxexpr.ops.table import OPS, Op
from ptxexpr.passes.bytecode import WORDS
from ptxexpr.ptx.builder import Builder
from ptxexpr.ptx.machine import PtxMachine
from ptxexpr.ptx.module import Module, Signature
from ptxexpr.ptx.types import POINTER, S32, S64, TYPES, U32, U64, Value, immediate
from ptxexpr.strided import STORAGE, Shape, View

_SIGNATURE = Signature(
    {
        "rows": U64,
        "axes": U64,
        "count": U64,  # of instructions
        "result": S32,
        "out": POINTER,  # dense
        "slots": POINTER,  # (slots, threads)
        "instructions": POINTER,
        "scalars": POINTER,
        "lengths": POINTER,  # of the axes, innermost first
        "columns": POINTER,  # see `describe_columns`
    }
)


class InterpreterKernel(NamedTuple):
    format: Format

    def generate(self, arch: str) -> Module:
        return _Generator(self.format).generate().finish(arch)


def describe_columns(views: Sequence[View], strides: Sequence[Shape]) -> NDArray[np.int64]:
    """For each column: its pointer, its type's place in `STORAGE`, its strides innermost first."""
    rows = [
        (view.address, STORAGE.index(view.dtype), *reversed(steps))
        for view, steps in zip(views, strides, strict=True)
    ]
    return np.array(rows, np.int64)


class _Generator:
    def __init__(self, fmt: Format) -> None:
        self._k = k = Builder("interpreter", _SIGNATURE)
        self._machine = PtxMachine(k, fmt)
        self._real = self._machine.real
        self._thread, self._threads = k.grid()
        self._slots = k.index(k.param("slots"), self._thread, self._real.size)
        self._slot_stride = k.cvt(S64, k.mul(self._threads, self._real.size))

    def generate(self) -> Builder:
        k, real = self._k, self._real
        with k.loop(self._thread, k.param("rows"), self._threads) as row:
            with k.loop(immediate(U64, 0), k.param("count"), 1) as number:
                instruction = k.index(k.param("instructions"), number, 4 * WORDS)
                code, slot, *operands = (k.load(S32, instruction, 4 * i) for i in range(WORDS))
                target, *sources = map(self._locate, (slot, *operands))
                handlers = [partial(self._operate, op, target, sources) for op in OPS]
                handlers.insert(VARIABLE, partial(self._fetch, target, operands[0], row))
                k.switch(k.cvt(U32, code), handlers)
            result = k.load(real, self._locate(k.param("result")), read_only=False)
            k.store(k.index(k.param("out"), row, real.size), result)
        return k

    def _locate(self, operand: Value) -> Value:
        k = self._k
        scalar = k.index(k.param("scalars"), k.cvt(U64, k.logic("not", operand)), self._real.size)
        slot = k.index(self._slots, k.cvt(U64, operand), self._slot_stride)
        return k.select(k.compare("lt", operand, 0), scalar, slot)

    def _operate(self, op: Op, target: Value, sources: Sequence[Value]) -> None:
        k = self._k
        k.comment(op.name)
        operands = [
            (k.load(self._real, source, read_only=False),) for source in sources[: op.arity]
        ]
        k.store(target, *self._machine.run(op.lower, *operands))

    def _fetch(self, target: Value, column: Value, row: Value) -> None:
        k = self._k
        k.comment("a column")
        axes = k.param("axes")
        entry = k.index(k.param("columns"), k.mul(k.cvt(U64, column), k.add(axes, 2)), 8)
        address, rest = k.variable(k.cvta(k.load(POINTER, entry))), k.variable(row)
        with k.loop(immediate(U64, 0), axes, 1) as axis:
            length = k.load(U64, k.index(k.param("lengths"), axis, 8))
            stride = k.load(S64, k.index(entry, axis, 8), 16)
            k.assign(address, k.index(address, k.rem(rest, length), stride))
            k.assign(rest, k.div(rest, length))

        def convert(storage: np.dtype[Any]) -> None:
            k.store(target, self._machine.convert(k.load(TYPES[storage], address), storage))

        k.switch(k.load(U32, entry, 8), [partial(convert, storage) for storage in STORAGE])
