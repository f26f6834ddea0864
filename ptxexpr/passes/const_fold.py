"""Computes an operator on constants, in float64, by running its own lowering.

Where that calls the C library, it gets `ops.const_math` and `ops.const_special` instead. They are
made of primitives alone, so the host and the GPU get the same bits.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from ptxexpr.ir.program import CODE, FIRST_LATE, LATE, SHORTHANDS, late_group, late_in_kernel
from ptxexpr.jit.builder import Type
from ptxexpr.jit.loops import Loop, subroutine
from ptxexpr.ops import const_math, const_special
from ptxexpr.ops.double_double import LoopMachine
from ptxexpr.ops.machine import Machine, Primitive, Real
from ptxexpr.ops.registry import ALL_OPS, COMMON_NAMES, CORE_OPS
from ptxexpr.util import forks

T = TypeVar("T")

_FUNCTIONS = const_math.FUNCTIONS | const_special.FUNCTIONS
EVERY_OPERATOR = frozenset(range(len(ALL_OPS)))
CORE = EVERY_OPERATOR - LATE
# Rewriting or differentiating these operators gives no others.
_COMMON = frozenset(CODE[name] for name in (*COMMON_NAMES, "re", "xor", "logbase"))
_COMMON |= frozenset(range(len(CORE_OPS), FIRST_LATE))  # the internal ones


def tier(codes: Iterable[int]) -> frozenset[int]:
    """Return the operators that a GPU must be able to fold, to encode nodes with these codes.

    There are few answers, so whatever a search goes on to meet, it seldom compiles again.
    """
    used = EVERY_OPERATOR.intersection(codes)
    return (_COMMON if used - SHORTHANDS <= _COMMON else CORE) | late_in_kernel(used)


class _OwnLibrary(Machine[Any]):
    """Has our functions for a library. It is not native, so even `exp` and `sin` call them."""

    def __init__(self, native: LoopMachine[Any]) -> None:
        self._native = native

    def constant(self, value: float) -> Any:
        return self._native.constant(value)

    def primitive(self, name: Primitive, *operands: Any) -> Any:
        return self._native.primitive(name, *operands)

    def library(self, name: str, *operands: Any) -> Any:
        return self._native.run(_FUNCTIONS[name], *operands)

    def in_float64(self, function: Callable[..., Real], *operands: Any) -> Any:
        def body(arguments: Sequence[Any]) -> Sequence[Any]:
            return [self._native.run(function, *arguments)] * 2

        return self._native.subroutine(function.__name__, body, operands, True)[0]


def fold_on(machine: LoopMachine[T], code: int, operands: Sequence[T]) -> T:
    """Emit an operator. Operands beyond its arity are ignored."""
    op = ALL_OPS[code]
    result: T = _OwnLibrary(machine).run(op.lower, *operands[: op.arity])
    return result


@subroutine(returns=True)
def fold(b: Any, code: Any, *operands: Any) -> Any:
    """Compute the operator `code` on three float64 operands. A late one needs `prepare_late`."""
    from ptxexpr.jit.compiler import call_late  # llvmlite is slow to import

    with b.if_then(b.icmp_signed(">=", code, code.type(FIRST_LATE))):
        b.ret(call_late(b, code, operands[0].type, code, *operands))
    return _fold_among(b, range(FIRST_LATE), code, *operands)


@functools.cache
def prepare_late(group: frozenset[int]) -> None:
    """Compile the host's folding of a `late_group`."""
    if group:
        codes, numbers = range(min(group), max(group) + 1), (Type.INT64, *[Type.FLOAT64] * 3)
        forks.load("ptxexpr.jit.compiler").bind_late(codes, _fold_among, codes, *numbers)


@subroutine(returns=True)
def _fold_among(b: Any, codes: range, code: Any, *operands: Any) -> Any:
    from ptxexpr.jit.scalar_machine import LlvmScalarMachine
    from ptxexpr.jit.vector_machine import stack_slot

    native = LlvmScalarMachine(b)
    result = stack_slot(b, native.constant(0))
    with native.switch(code) as case:
        for number in codes:
            with case(number):
                b.store(fold_on(native, number, operands), result)
    return b.load(result)


def fold_constants(code: int, a: float, b: float, c: float) -> float:
    """Call `fold` from Python."""
    prepare_late(late_group([code]))
    return _fold_one(code, a, b, c)


@Loop
def _fold_one(code: int, a: float, b: float, c: float) -> float:
    return float(fold(code, a, b, c))
