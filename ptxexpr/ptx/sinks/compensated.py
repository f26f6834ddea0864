"""Keeps a thread's totals in pairs of float32, for GPUs that are weak in float64.

A pair has 48 bits, and the range of a float32. So at the first row that could leave that range, the
warp converts its totals, and goes on in float64 until the task ends.
"""

import functools
from collections.abc import Callable, Sequence

from ptxexpr.ops.double_double import Wide
from ptxexpr.ops.machine import FLOAT32, Machine, Primitive, Real, copysign
from ptxexpr.ptx.builder import Builder
from ptxexpr.ptx.conversions import high_word, magnitude, split
from ptxexpr.ptx.machine import PtxMachine
from ptxexpr.ptx.types import F32, F64, U32, Value, immediate

# Within these, a weighted product of two values keeps all its bits, and no sum of them overflows.
_LEAST, _MOST_VALUE, _MOST_WEIGHT = 2.0**-30, 2.0**50, 2.0**4


class _PairMachine(Machine[Wide]):
    """Has what a sum of products needs."""

    def __init__(self, k: Builder) -> None:
        self.float32 = PtxMachine(k, FLOAT32)

    def constant(self, value: float) -> Wide:
        raise NotImplementedError("pairs have no constants")

    def library(self, name: str, *operands: Wide) -> Wide:
        raise NotImplementedError("pairs have no library")

    def primitive(self, name: Primitive, *operands: Wide) -> Wide:
        operations: dict[Primitive, Callable[..., Wide]] = {
            "add": Wide.__add__,
            "mul": Wide.__mul__,
            "fma": lambda a, b, c: c + a * b,
            "abs": lambda a: a.scaled(copysign(1, a.high)),
        }
        return operations[name](*operands)


class CompensatedTotals:
    """Gives a second meaning to the 64-bit registers that hold the totals of a task.

    A pair's larger part is the high word. So 0 and NaN have the same bits as in float64, and a
    finite pair reads as a finite float64.
    """

    def __init__(self, k: Builder, totals: Sequence[Value]) -> None:
        self._k, self._totals, self._machine = k, totals, _PairMachine(k)
        self._converted = k.variable(immediate(U32, 0))  # a bit for each target

    def are_pairs(self, target: Value) -> Value:
        k = self._k
        return k.compare("eq", k.logic("and", k.shift("shr", self._converted, target), 1), 0)

    def admit(
        self, target: Value, columns: Sequence[Sequence[Value]], weights: Sequence[Value] = ()
    ) -> None:
        """Convert the totals unless the pairs can take these float64 rows, of the whole warp."""
        k = self._k
        is_beyond = [
            self._is_beyond(functools.reduce(k.max, (magnitude(k, x) for x in each)), _MOST_VALUE)
            for each in columns
        ]
        is_beyond += (self._is_beyond(magnitude(k, each), _MOST_WEIGHT) for each in weights)
        with k.when(k.vote_any(functools.reduce(functools.partial(k.logic, "or"), is_beyond))):
            self.convert(target)

    def convert(self, target: Value) -> None:
        """Make the totals float64, if they are not yet."""
        k = self._k
        with k.when(self.are_pairs(target)):
            for total in self._totals:
                k.assign(total, k.add(*(k.cvt(F64, k.bitcast(F32, x)) for x in k.halves(total))))
            bit = k.shift("shl", immediate(U32, 1), target)
            k.assign(self._converted, k.logic("or", self._converted, bit))

    def of(self, x: Value) -> Real:
        """Return a float64 as a pair."""
        return Real(self._machine, split(self._k, x))

    def read(self) -> list[Real]:
        k, float32 = self._k, self._machine.float32
        words = (reversed(k.halves(total)) for total in self._totals)
        pairs = (Wide(*(Real(float32, (k.bitcast(F32, x),)) for x in each)) for each in words)
        return [Real(self._machine, pair) for pair in pairs]

    def write(self, sums: Sequence[Real]) -> None:
        k = self._k
        for total, new in zip(self._totals, sums, strict=True):
            words = (k.bitcast(U32, *part.handle) for part in (new.handle.low, new.handle.high))
            k.assign(total, k.join(F64, *words))

    def _is_beyond(self, size: Value, most: float) -> Value:
        """Test whether a `magnitude` is neither 0 nor in range."""
        k, least = self._k, high_word(_LEAST)
        is_outside = k.compare("ge", k.sub(size, least), high_word(most) - least)
        return k.logic("and", is_outside, k.compare("ne", size, 0))
