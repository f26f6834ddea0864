"""What the translator asks of a target. `jit.llvm_builder` and `ptx.loop_builder` provide it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import Enum
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np

from ptxexpr.util.strided import View

Jump: TypeAlias = Callable[[], None]
Unary: TypeAlias = Literal["not", "neg", "abs", "sqrt"]
Binary: TypeAlias = Literal[
    "add", "sub", "mul", "div", "floordiv", "mod", "and", "or", "xor", "shl", "shr"
]
Comparison: TypeAlias = Literal["lt", "le", "eq", "ne"]


class Type(Enum):
    BOOL = "bool"
    INT32 = "int32"
    INT64 = "int64"
    FLOAT32 = "float32"
    FLOAT64 = "float64"
    ADDRESS = "address"


@dataclass(slots=True, eq=False)
class Value:
    """A scalar that is known only at run time."""

    type: Type
    handle: Any  # the builder's own operand


@dataclass(slots=True, eq=False)
class Array:
    """An array whose last axis is dense."""

    address: Value
    dtype: np.dtype[Any]
    lengths: tuple[Value, ...] = ()  # of the leading axes, as far as they are known
    strides: tuple[Value, ...] = ()  # of all axes but the last, in a unit of the builder's choice
    writable: bool = True
    fixed: bool = False  # whether it is an argument of the entry, whose fields never change

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def shape(self) -> tuple[Value, ...]:
        return self.lengths


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Apply `function` to each leaf of nested tuples, and the matching leaves of `others`."""
    if not isinstance(tree, tuple) or isinstance(tree, View):
        return function(tree, *others)
    parts = (map_leaves(function, *each) for each in zip(tree, *others, strict=True))
    return tuple.__new__(type(tree), parts)


def leaves(tree: Any) -> list[Any]:
    """Return the leaves of nested tuples, from left to right."""
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


class Builder(Protocol):
    """Emits one function. Both operands of a binary operation have the same type."""

    @property
    def integer(self) -> Type:
        """Return the type of a Python `int` that needs no more."""

    def comment(self, text: str) -> None: ...

    def constant(self, of: Type, number: float) -> Value: ...

    def unary(self, name: Unary, x: Value) -> Value:
        """Emit "not" of a bool, or one of the others of a float64."""

    def binary(self, name: Binary, a: Value, b: Value) -> Value: ...

    def compare(self, name: Comparison, a: Value, b: Value) -> Value:
        """Compare two numbers. With a NaN operand only "ne" holds."""

    def select(self, flag: Value, yes: Value, no: Value) -> Value: ...

    def convert(self, to: Type, x: Value) -> Value:
        """Round a number to the nearest float, truncate a float64, or widen an integer."""

    def offset(self, array: Array, index: Value) -> Value:
        """Return the address of `array[index]`."""

    def load(self, array: Array) -> Value:
        """Load the first element, as a float64 or an integer."""

    def store(self, array: Array, x: Value) -> None:
        """Convert a number to the array's dtype, and store it in the first element."""

    def lookup(self, table: bytes, index: Value) -> Value: ...

    def variable(self, first: Value) -> Value:
        """Return a new variable. As an operand it stands for whatever was last assigned to it."""

    def snapshot(self, x: Value) -> Value:
        """Return the present value of what may be a variable."""

    def assign(self, variable: Value, x: Value) -> None: ...

    def when(self, flag: Value) -> AbstractContextManager[None]:
        """Run the body if the flag holds."""

    def block(self, *, repeat: bool = False) -> AbstractContextManager[Jump]:
        """Yield the jump to the end of the body, which may repeat until that jump is taken."""
