"""Define the loops, subroutines and double-double numbers of folding and the special functions.

Folding is compiled into every encoder, so the size of its code matters more than its speed.
"""

from __future__ import annotations

import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from ptxexpr.ops.machine import Flag, NativeMachine, Operand, Real, fma, sqrt, where

T = TypeVar("T")
Body: TypeAlias = Callable[[Sequence[T]], Sequence[T]]  # emits code from handles to handles


class LoopMachine(NativeMachine[T]):
    """Adds loops and subroutines, which work in float64."""

    @abstractmethod
    def repeat(
        self, condition: Callable[[Sequence[T]], T], step: Body[T], state: Sequence[T]
    ) -> Sequence[T]:
        """Replace `state` by `step(state)` while the condition holds of it, and return it."""

    def subroutine(
        self, name: str, body: Body[T], operands: Sequence[T], large: bool
    ) -> Sequence[T]:
        """Return the pair `body(operands)`. All the calls with one name may share their code."""
        return body(operands)


@dataclass(frozen=True, eq=False)
class Wide:
    """Represents the unevaluated sum high + low, of about 104 bits.

    Only a sum renormalises. So a product, a quotient or a root has the `high` of plain float64,
    which is right at zeros and infinities too, where `low` means nothing.
    """

    high: Real
    low: Real

    @staticmethod
    def of(x: Real) -> Wide:
        return Wide(x, constant(x, 0))

    def _widen(self, other: Number) -> Wide:
        if isinstance(other, Wide):
            return other
        if isinstance(other, Real):
            return Wide.of(other)
        high, low = other if isinstance(other, tuple) else (other, 0)
        return Wide(constant(self.high, high), constant(self.high, low))

    def __add__(self, other: Number) -> Wide:
        return _add(self, self._widen(other))

    def __sub__(self, other: Number) -> Wide:
        return self + -self._widen(other)

    def __rsub__(self, other: float | tuple[float, float]) -> Wide:
        return -self + other

    def __mul__(self, other: Number) -> Wide:
        return _multiply(self, self._widen(other))

    def __truediv__(self, other: Number) -> Wide:
        return _divide(self, self._widen(other))

    def __rtruediv__(self, other: float | tuple[float, float]) -> Wide:
        return self._widen(other) / self

    def __neg__(self) -> Wide:
        return Wide(-self.high, -self.low)

    def sqrt(self) -> Wide:
        return _sqrt(self)

    def scaled(self, power_of_two: Operand) -> Wide:
        return Wide(self.high * power_of_two, self.low * power_of_two)

    def unless(self, flag: Flag, other: Number) -> Wide:
        """Return `other` if the flag holds, and otherwise this number."""
        other = self._widen(other)
        return Wide(where(flag, other.high, self.high), where(flag, other.low, self.low))

    def rounded(self) -> Real:
        return where(abs(self.high) < math.inf, self.high + self.low, self.high)


Number: TypeAlias = Wide | Operand | tuple[float, float]  # a tuple is a constant's high and low


def constant(like: Real, value: float) -> Real:
    """Return a constant on the machine of `like`."""
    return Real(like.machine, like.machine.constant(value))


def _reals(values: Sequence[Real | Wide]) -> Iterator[Real]:
    for value in values:
        yield from (value.high, value.low) if isinstance(value, Wide) else [value]


class _Layout:
    """Converts between a sequence of `Real` and `Wide` values and their machine's handles."""

    def __init__(self, values: Sequence[Real | Wide]) -> None:
        machine = next(_reals(values)).machine
        assert isinstance(machine, LoopMachine)
        self.machine, self._are_wide = machine, [isinstance(value, Wide) for value in values]

    @staticmethod
    def handles(values: Sequence[Real | Wide]) -> list[Any]:
        return [real.handle for real in _reals(values)]

    def values(self, handles: Sequence[Any]) -> list[Any]:
        reals = (Real(self.machine, handle) for handle in handles)
        return [Wide(next(reals), next(reals)) if wide else next(reals) for wide in self._are_wide]


def repeat(
    condition: Callable[..., Flag], step: Callable[..., Sequence[Real | Wide]], *state: Real | Wide
) -> list[Any]:
    """Do `state = step(*state)` while `condition(*state)` holds, and return the state."""
    layout = _Layout(state)
    last = layout.machine.repeat(
        lambda handles: condition(*layout.values(handles)).handle,
        lambda handles: layout.handles(step(*layout.values(handles))),
        layout.handles(state),
    )
    return layout.values(last)


def branch(
    flag: Flag, yes: Callable[[], Sequence[Wide]], no: Callable[[], Sequence[Wide]], count: int = 1
) -> list[Wide]:
    """Return the `count` numbers of `yes()` or of `no()`, and skip the one that no row needs."""
    zero = Real(flag.machine, flag.machine.constant(0))

    def run_once(wanted: Flag, compute: Callable[[], Sequence[Wide]], *old: Wide) -> list[Wide]:
        def step(*_: object) -> list[Real | Wide]:
            return [constant(zero, 1), *compute()]

        return repeat(lambda done, *_: wanted & (done == 0), step, zero, *old)[1:]

    return run_once(~flag, no, *run_once(flag, yes, *[Wide.of(zero)] * count))


def in_float64(function: Callable[..., Real]) -> Callable[..., Real]:
    """Make an operator for any dtype of a function that needs a `LoopMachine` in float64."""

    @functools.wraps(function)
    def lower(*operands: Real) -> Real:
        machine = operands[0].machine
        return Real(machine, machine.in_float64(function, *(x.handle for x in operands)))

    return lower


def subroutine(function: Callable[..., Wide], *, large: bool = True) -> Callable[..., Wide]:
    """Compile a function of `Real` and `Wide` values once for all its callers.

    A GPU inlines one that is not `large`, and any that a loop or another subroutine calls.
    """

    @functools.wraps(function)
    def call(*arguments: Real | Wide) -> Wide:
        layout = _Layout(arguments)
        pair = layout.machine.subroutine(
            f"{function.__module__}.{function.__name__}",
            lambda handles: layout.handles([function(*layout.values(handles))]),
            layout.handles(arguments),
            large,
        )
        return Wide(*(Real(layout.machine, handle) for handle in pair))

    return call


_small_subroutine = functools.partial(subroutine, large=False)


@_small_subroutine
def _add(a: Wide, b: Wide) -> Wide:
    """Add the high parts exactly, by Knuth's TwoSum, and then the low ones."""
    total = a.high + b.high
    part = total - a.high
    error = (a.high - (total - part)) + (b.high - part) + (a.low + b.low)
    high = total + error
    return Wide(high, error - (high - total))


@_small_subroutine
def _multiply(a: Wide, b: Wide) -> Wide:
    product = a.high * b.high
    return Wide(product, fma(a.high, b.low, fma(a.low, b.high, fma(a.high, b.high, -product))))


@_small_subroutine
def _divide(a: Wide, b: Wide) -> Wide:
    quotient = a.high / b.high
    return Wide(quotient, fma(-quotient, b.low, fma(-quotient, b.high, a.high) + a.low) / b.high)


@_small_subroutine
def _sqrt(x: Wide) -> Wide:
    root = sqrt(x.high)
    return Wide(root, where(root == 0, 0, (fma(-root, root, x.high) + x.low) / (2 * root)))
