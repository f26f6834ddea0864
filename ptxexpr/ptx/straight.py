"""Division and square roots for several float32 rows at once, with no branch between the rows.

For `div.rn` and `sqrt.rn`, ptxas refines an approximation and then branches on the operands' range,
once for each row. These are the same refinements, which round correctly, with one test for all the
rows. That halves the code, of which the busy part must fit in a 32 KB cache.
"""

import functools
import math

from ptxexpr.ops.machine import FLOAT32, Primitive, Real, fma
from ptxexpr.ptx.machine import Lanes, OptimisticMachine

# Operands within these keep every intermediate result a normal number.
_SMALLEST, _LARGEST = 2.0**-60, 2.0**60


class StraightMachine(OptimisticMachine):
    """Sets `doubt` where an operand is out of range. A NaN needs none."""

    def primitive(self, name: Primitive, *operands: Lanes) -> Lanes:
        if self.format is FLOAT32 and name in ("div", "sqrt"):
            return self.run(self._divide if name == "div" else self._root, *operands)
        return super().primitive(name, *operands)

    def _divide(self, a: Real, b: Real) -> Real:
        self._check_range(_LARGEST, a, b)
        inverse = Real(self, self.approximate("rcp", b.handle))
        inverse = fma(inverse, fma(inverse, -b, 1), inverse)
        quotient = a * inverse
        return fma(inverse, fma(quotient, -b, a), quotient)

    def _root(self, x: Real) -> Real:
        self._check_range(math.ldexp(1, 127), x)
        inverse = Real(self, self.approximate("rsqrt", x.handle))
        root = x * inverse
        return fma(fma(-root, root, x), inverse * 0.5, root)

    def _check_range(self, largest: float, *operands: Real) -> None:
        sizes = [size for operand in operands for size in abs(operand).handle]
        least, most = (
            Real(self, (functools.reduce(functools.partial(self._k.extreme, name), sizes),))
            for name in ("min", "max")
        )
        self.distrust(((least < _SMALLEST) | (most > largest)).handle)
