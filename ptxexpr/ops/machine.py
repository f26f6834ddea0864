"""Define the abstract machine in which operators are written.

An operator is an ordinary Python function of `Real` values. Running it traces the computation: each
`+`, `<` or `fma` is handed to a `Machine`, which emits PTX, LLVM IR or our own IR, or folds
constants. Every primitive rounds once, and no back end may fuse or reorder them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Literal, Self, TypeAlias, TypeVar

import numpy as np

T = TypeVar("T")

# fmt: off
Primitive: TypeAlias = Literal[
    "add", "sub", "mul", "div", "fma", "neg", "abs", "sqrt", "floor", "ceil", "copysign",
    "lt", "le", "eq", "ne", "and", "or", "xor", "not", "where",
]
BitPrimitive: TypeAlias = Literal[
    "to_bits", "to_real", "add", "sub", "and", "xor", "shl", "shr", "test",
]
# fmt: on


@dataclass(frozen=True, eq=False)
class Format:
    """Describes an IEEE 754 binary format. There are two instances, compared by identity."""

    dtype: np.dtype[Any]
    bits: int
    fraction_bits: int
    bias: int

    def __reduce__(self) -> str:
        return f"FLOAT{self.bits}"

    def round(self, value: float) -> np.floating[Any]:
        """Round to the nearest number of this format, or to ±inf beyond its range."""
        with np.errstate(all="ignore"):
            rounded: np.floating[Any] = self.dtype.type(value)
        return rounded

    def clamp(self, value: float) -> float:
        """Return `value`, or ±inf if it overflows this format, since `struct.pack` would raise."""
        return value if abs(value) < 1e38 else float(self.round(value))

    def encode(self, value: float) -> int:
        """Return the bit pattern of `round(value)`."""
        return int(self.round(value).view(f"u{self.dtype.itemsize}"))


FLOAT32 = Format(np.dtype(np.float32), bits=32, fraction_bits=23, bias=127)
FLOAT64 = Format(np.dtype(np.float64), bits=64, fraction_bits=52, bias=1023)
FORMATS = {FLOAT32.dtype: FLOAT32, FLOAT64.dtype: FLOAT64}


class Machine(ABC, Generic[T]):
    """Emits or evaluates operations for one back end, which represents a value by a handle `T`."""

    format: Format = FLOAT64

    @abstractmethod
    def constant(self, value: float) -> T:
        """Return `value`, rounded to the machine's format."""

    @abstractmethod
    def primitive(self, name: Primitive, *operands: T) -> T:
        """Apply an exact or correctly rounded operation. Only "ne" is true for a NaN operand."""

    @abstractmethod
    def library(self, name: str, *operands: T) -> T:
        """Call the C math library function of that name."""

    def in_float64(self, function: Callable[..., Real], *operands: T) -> T:
        """Run a function that may have loops in float64, and round its result to the format."""
        raise NotImplementedError(f"{type(self).__name__} has no loops")

    def run(self, function: Callable[..., Real], *operands: T) -> T:
        """Apply a function of `Real` values to this machine's handles."""
        result: T = function(*(Real(self, operand) for operand in operands)).handle
        return result


class OperatorMachine(Machine[T]):
    """Works in the IR's operators, where a primitive is called by name as any function is."""

    def primitive(self, name: Primitive, *operands: T) -> T:
        return self.library(name, *operands)


class NativeMachine(Machine[T]):
    """Adds bit operations and branches, for the back ends that emit instructions."""

    @abstractmethod
    def integer(self, value: int) -> T:
        """Return an unsigned integer constant as wide as the machine's format."""

    @abstractmethod
    def bit_primitive(self, name: BitPrimitive, *operands: T) -> T:
        """Apply a wrapping unsigned operation. "test" is (a & b) != 0."""

    @abstractmethod
    def slow_path(self, flag: T, rare: Callable[[], T], usual: T) -> T:
        """Return `where(flag, rare(), usual)`, branching around `rare` if no row needs it."""

    def fast_path(self, flag: T, general: Callable[[], T], usual: Callable[[], T]) -> T:
        """Return `general()`, or the fast path `usual()` if `flag` is false on every row.

        The two must agree wherever `flag` is false, so a back end may always take `general`.
        """
        return general()


@dataclass(frozen=True, eq=False, slots=True)
class _Value:
    machine: Machine[Any]
    handle: Any

    def __bool__(self) -> bool:
        raise TypeError("a value is only known when the kernel runs; use where()")


class Flag(_Value):
    """Represents a predicate: one truth value for each row."""

    def _apply(self, name: Primitive, *others: Self) -> Flag:
        handles = (other.handle for other in others)
        return Flag(self.machine, self.machine.primitive(name, self.handle, *handles))

    def __and__(self, other: Self) -> Flag:
        return self._apply("and", other)

    def __or__(self, other: Self) -> Flag:
        return self._apply("or", other)

    def __xor__(self, other: Self) -> Flag:
        return self._apply("xor", other)

    def __invert__(self) -> Flag:
        return self._apply("not")


class Real(_Value):
    """Represents a floating-point value. Python numbers in arithmetic with it become constants."""

    def __add__(self, other: Operand) -> Real:
        return _real("add", self, other)

    def __radd__(self, other: float) -> Real:
        return _real("add", other, self)

    def __sub__(self, other: Operand) -> Real:
        return _real("sub", self, other)

    def __rsub__(self, other: float) -> Real:
        return _real("sub", other, self)

    def __mul__(self, other: Operand) -> Real:
        return _real("mul", self, other)

    def __rmul__(self, other: float) -> Real:
        return _real("mul", other, self)

    def __truediv__(self, other: Operand) -> Real:
        return _real("div", self, other)

    def __rtruediv__(self, other: float) -> Real:
        return _real("div", other, self)

    def __neg__(self) -> Real:
        return _real("neg", self)

    def __abs__(self) -> Real:
        return _real("abs", self)

    def __lt__(self, other: Operand) -> Flag:
        return _flag("lt", self, other)

    def __le__(self, other: Operand) -> Flag:
        return _flag("le", self, other)

    def __gt__(self, other: Operand) -> Flag:
        return _flag("lt", other, self)

    def __ge__(self, other: Operand) -> Flag:
        return _flag("le", other, self)

    def __eq__(self, other: Operand) -> Flag:  # type: ignore[override]
        return _flag("eq", self, other)

    def __ne__(self, other: Operand) -> Flag:  # type: ignore[override]
        return _flag("ne", self, other)


Operand: TypeAlias = Real | float


class Bits(_Value):
    """Represents the bit pattern of a `Real` as an unsigned integer, on a `NativeMachine`."""

    machine: NativeMachine[Any]

    @staticmethod
    def of(x: Real) -> Bits:
        assert isinstance(x.machine, NativeMachine)
        return Bits(x.machine, x.machine.bit_primitive("to_bits", x.handle))

    def to_real(self) -> Real:
        return Real(self.machine, self.machine.bit_primitive("to_real", self.handle))

    def test(self, mask: int) -> Flag:
        return Flag(self.machine, self._apply("test", mask))

    def _apply(self, name: BitPrimitive, other: Bits | int) -> Any:
        handle = other.handle if isinstance(other, Bits) else self.machine.integer(other)
        return self.machine.bit_primitive(name, self.handle, handle)

    def __add__(self, other: Bits | int) -> Bits:
        return Bits(self.machine, self._apply("add", other))

    def __sub__(self, other: Bits | int) -> Bits:
        return Bits(self.machine, self._apply("sub", other))

    def __and__(self, other: Bits | int) -> Bits:
        return Bits(self.machine, self._apply("and", other))

    def __xor__(self, other: Bits | int) -> Bits:
        return Bits(self.machine, self._apply("xor", other))

    def __lshift__(self, count: int) -> Bits:
        return Bits(self.machine, self._apply("shl", count))

    def __rshift__(self, count: int) -> Bits:
        return Bits(self.machine, self._apply("shr", count))


def _handles(operands: tuple[_Value | float, ...]) -> tuple[Machine[Any], list[Any]]:
    machine = next(x.machine for x in operands if isinstance(x, _Value))
    return machine, [x.handle if isinstance(x, _Value) else machine.constant(x) for x in operands]


def _real(name: Primitive, *operands: _Value | float) -> Real:
    machine, handles = _handles(operands)
    return Real(machine, machine.primitive(name, *handles))


def _flag(name: Primitive, *operands: Operand) -> Flag:
    machine, handles = _handles(operands)
    return Flag(machine, machine.primitive(name, *handles))


def fma(a: Operand, b: Operand, c: Operand) -> Real:
    """Return a·b + c, rounded once."""
    return _real("fma", a, b, c)


def sqrt(x: Real) -> Real:
    return _real("sqrt", x)


def floor(x: Real) -> Real:
    return _real("floor", x)


def ceil(x: Real) -> Real:
    return _real("ceil", x)


def copysign(magnitude: Operand, sign: Real) -> Real:
    return _real("copysign", magnitude, sign)


def where(flag: Flag, yes: Operand, no: Operand) -> Real:
    return _real("where", flag, yes, no)


def square(x: Real) -> Real:
    return x * x


def clamp(x: Real, limit: Operand) -> Real:
    """Clamp `x` to [-limit, limit], propagating NaN."""
    return where(x > limit, limit, where(x < -limit, -limit, x))


def isnan(x: Real) -> Flag:
    return x != x


def call(name: str, *operands: Operand) -> Real:
    """Call a function of the C math library: libdevice on the GPU, libm on the CPU."""
    machine, handles = _handles(operands)
    return Real(machine, machine.library(name, *handles))


def slow_path(flag: Flag, rare: Callable[[], Real], usual: Real) -> Real:
    """Return `where(flag, rare(), usual)`, where `rare` is a slow path that is seldom needed."""
    machine = flag.machine
    if isinstance(machine, NativeMachine):
        return Real(machine, machine.slow_path(flag.handle, lambda: rare().handle, usual.handle))
    return where(flag, rare(), usual)


def fast_path(flag: Flag, general: Callable[[], Real], usual: Callable[[], Real]) -> Real:
    """Choose between a general path and a fast path; see `NativeMachine.fast_path`."""
    machine = flag.machine
    assert isinstance(machine, NativeMachine)
    both = (lambda: general().handle), (lambda: usual().handle)
    return Real(machine, machine.fast_path(flag.handle, *both))
