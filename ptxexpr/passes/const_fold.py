"""Computes an operator on constants, in float64, by running its own lowering.

Python, native code and the GPU get the same bits from the primitives and from `ops.precise`. The
other functions are those of the host's C library, so the GPU leaves them to the host.
"""

import ctypes
import functools
import operator
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from ptxexpr.jit.loops import emitted_by
from ptxexpr.ops import const_math
from ptxexpr.ops.machine import FLOAT64, BitPrimitive, Machine, NativeMachine, Primitive
from ptxexpr.ops.registry import ALL_OPS

T = TypeVar("T")

_OPERATORS: dict[Primitive, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": np.divide,
    "neg": operator.neg,
    "abs": abs,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "ne": operator.ne,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.not_,
    "where": lambda flag, yes, no: yes if flag else no,
}
_BIT_OPERATORS: dict[BitPrimitive, Callable[..., Any]] = {
    "to_bits": lambda x: struct.unpack("Q", struct.pack("d", x))[0],
    "to_real": lambda x: struct.unpack("d", struct.pack("Q", x))[0],
    "add": lambda a, b: (a + b) % 2**64,
    "sub": lambda a, b: (a - b) % 2**64,
    "and": operator.and_,
    "xor": operator.xor,
    "shl": lambda x, count: (x << count) % 2**64,
    "shr": operator.rshift,
    "test": lambda x, mask: bool(x & mask),
}


@functools.cache
def _c_function(name: str, arity: int) -> Any:
    library = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
    return ctypes.CFUNCTYPE(ctypes.c_double, *[ctypes.c_double] * arity)((name, library))


class _Folder(NativeMachine[Any]):
    def constant(self, value: float) -> Any:
        return float(value)

    def primitive(self, name: Primitive, *operands: Any) -> Any:
        return _OPERATORS[name](*operands) if name in _OPERATORS else self.library(name, *operands)

    def library(self, name: str, *operands: Any) -> Any:
        return _c_function(name, len(operands))(*operands)

    def integer(self, value: int) -> Any:
        return value

    def bit_primitive(self, name: BitPrimitive, *operands: Any) -> Any:
        return _BIT_OPERATORS[name](*operands)

    def patch(self, flag: Any, rare: Callable[[], Any], usual: Any) -> Any:
        return rare() if flag else usual


class _WithoutPolynomials(Machine[Any]):
    """A native machine that does not say that it is one."""

    def __init__(self, native: Machine[Any]) -> None:
        self._native = native

    def constant(self, value: float) -> Any:
        return self._native.constant(value)

    def primitive(self, name: Primitive, *operands: Any) -> Any:
        return self._native.primitive(name, *operands)

    def library(self, name: str, *operands: Any) -> Any:
        return self._native.library(name, *operands)


def fold_on(machine: NativeMachine[T], code: int, operands: Sequence[T]) -> T:
    """Operands beyond the operator's arity are ignored."""
    op = ALL_OPS[code]
    if op.name in const_math.FUNCTIONS:
        return machine.run(const_math.FUNCTIONS[op.name], operands[0])
    result: T = _WithoutPolynomials(machine).run(op.lower, *operands[: op.arity])
    return result


def _emit(b: Any, code: Any, *operands: Any) -> Any:
    from numba.core import cgutils

    from ptxexpr.jit.vector_machine import LlvmMachine

    native = LlvmMachine(b, FLOAT64, size=8)
    vectors = [native.spread(operand) for operand in operands]
    result = cgutils.alloca_once(b, native.vector)
    with native.switch(code) as case:
        for number in range(len(ALL_OPS)):
            with case(number):
                b.store(fold_on(native, number, vectors), result)
    return b.bitcast(b.load(result), native.real)


@emitted_by(_emit)
def fold(code: int, a: float, b: float, c: float) -> float:
    with np.errstate(all="ignore"):
        return float(fold_on(_Folder(), code, (a, b, c)))
