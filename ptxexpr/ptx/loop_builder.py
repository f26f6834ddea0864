"""The translator's builder for the GPU, over the PTX builder."""

from contextlib import AbstractContextManager

import numpy as np

from ptxexpr.jit.builder import Array, Binary, Comparison, Jump, Type, Unary, Value
from ptxexpr.ptx import types as ptx
from ptxexpr.ptx.builder import Builder
from ptxexpr.ptx.types import ADDRESS, F32, F64, PRED, S32, S64, SHARED, TYPES, U32, U64, immediate

_TO_PTX = {
    Type.BOOL: PRED,
    Type.INT32: S32,
    Type.INT64: S64,
    Type.FLOAT32: F32,
    Type.FLOAT64: F64,
    Type.ADDRESS: ADDRESS,
}
_FROM_PTX = {of: kind for kind, of in _TO_PTX.items()} | {SHARED: Type.ADDRESS}


def wrap(operand: ptx.Value) -> Value:
    """Return a PTX operand as the translator takes it."""
    return Value(_FROM_PTX[operand.type], operand)


class LoopBuilder:
    """Strides count bytes."""

    integer = Type.INT32

    def __init__(self, k: Builder) -> None:
        self._k = k

    def comment(self, text: str) -> None:
        self._k.comment(text)

    def constant(self, of: Type, number: float) -> Value:
        if of is Type.BOOL:
            return wrap(self._k.compare("ne", immediate(S32, int(number)), 0))
        return wrap(immediate(_TO_PTX[of], number))

    def unary(self, name: Unary, x: Value) -> Value:
        k = self._k
        if name == "not":
            return wrap(k.logic(name, x.handle))
        return wrap({"neg": k.neg, "abs": k.abs, "sqrt": k.sqrt}[name](x.handle))

    def binary(self, name: Binary, a: Value, b: Value) -> Value:
        k, x, y = self._k, a.handle, b.handle
        match name:
            case "and" | "or" | "xor":
                return wrap(k.logic(name, x, y))
            case "shl" | "shr":
                return wrap(k.shift(name, k.cvt(S64, x) if name == "shl" else x, k.cvt(U32, y)))
            case "floordiv":
                return wrap(k.shift("shr", x, 1) if y.text == "2" else k.div(x, y))
        emit = {"add": k.add, "sub": k.sub, "mul": k.mul, "div": k.div, "mod": k.rem}[name]
        return wrap(emit(x, y))

    def compare(self, name: Comparison, a: Value, b: Value) -> Value:
        return wrap(self._k.compare(name, a.handle, b.handle))

    def select(self, flag: Value, yes: Value, no: Value) -> Value:
        return wrap(self._k.select(flag.handle, yes.handle, no.handle))

    def convert(self, to: Type, x: Value) -> Value:
        k = self._k
        return wrap(k.truncate(x.handle) if to is Type.INT32 else k.cvt(_TO_PTX[to], x.handle))

    def offset(self, array: Array, index: Value) -> Value:
        k, base = self._k, array.address.handle
        stride = array.strides[0].handle if array.strides else array.itemsize
        if base.type is SHARED:
            return wrap(k.element(base, k.cvt(U32, index.handle), stride))
        if index.type is Type.INT32:
            return wrap(k.element(base, index.handle, stride))
        wide = k.cvt(S64, stride) if isinstance(stride, ptx.Value) else stride
        return wrap(k.index(base, k.cvt(U64, index.handle), wide))

    def load(self, array: Array) -> Value:
        of = TYPES[array.dtype]
        element = self._k.load(of, array.address.handle, read_only=False)
        return wrap(self._k.cvt(F64 if of.kind == "float" else S64 if of is S64 else S32, element))

    def store(self, array: Array, x: Value) -> None:
        self._k.store(array.address.handle, self._k.cvt(TYPES[array.dtype], x.handle))

    def lookup(self, table: bytes, index: Value) -> Value:
        k = self._k
        address = k.element(k.table(table), k.cvt(U32, index.handle), 1)
        return wrap(k.cvt(S32, k.load(TYPES[np.dtype(np.uint8)], address)))

    def variable(self, first: Value) -> Value:
        return wrap(self._k.variable(first.handle))

    def snapshot(self, x: Value) -> Value:
        return self.variable(x)

    def assign(self, variable: Value, x: Value) -> None:
        self._k.assign(variable.handle, x.handle)

    def when(self, flag: Value) -> AbstractContextManager[None]:
        return self._k.when(flag.handle)

    def block(self, *, repeat: bool = False) -> AbstractContextManager[Jump]:
        return self._k.block(repeat=repeat)
