"""Division and square roots for several float32 rows at once, with no branch between the rows.

For `div.rn` and `sqrt.rn`, ptxas refines an approximation and then branches on the operands' range,
once for each row. These are the same refinements, which round correctly, with one branch for all
the rows. That halves the code, of which the hot part must fit in a 32 KB instruction cache.
"""

from collections.abc import Callable

from ptxexpr.ops.machine import FLOAT32, Primitive, Real, fma
from ptxexpr.ptx.machine import Lanes, OptimisticMachine

# The smallest magnitude at which the residual of a refinement is exact. Any other operand or result
# that is out of range leads to an infinity or a 0 on the way, as the approximations flush
# subnormals. The result is then NaN or below this bound.
_MIN_MAGNITUDE = 2.0**-100


class BranchlessMachine(OptimisticMachine):
    """Expands float32 division and roots, and sets `needs_slow_path` for operands out of range."""

    def primitive(self, name: Primitive, *operands: Lanes) -> Lanes:
        if self.format is FLOAT32 and name in ("div", "sqrt"):
            return self.run(self._divide if name == "div" else self._sqrt, *operands)
        return super().primitive(name, *operands)

    def fast_path(
        self, flag: Lanes, general: Callable[[], Lanes], usual: Callable[[], Lanes]
    ) -> Lanes:
        self.require_slow_path(flag)
        return usual()

    def _divide(self, a: Real, b: Real) -> Real:
        inverse = Real(self, self.approximate("rcp", b.handle))
        inverse = fma(inverse, fma(inverse, -b, 1), inverse)
        quotient = a * inverse
        quotient = fma(inverse, fma(quotient, -b, a), quotient)
        for magnitude in abs(a), abs(quotient):
            self.require_slow_path((~(magnitude >= _MIN_MAGNITUDE)).handle)
        return quotient

    def _sqrt(self, x: Real) -> Real:
        inverse = Real(self, self.approximate("rsqrt", x.handle))
        root = abs(x) * inverse  # or a negative subnormal would have the root +inf
        root = fma(fma(-root, root, x), inverse * 0.5, root)
        self.require_slow_path((~(root >= _MIN_MAGNITUDE**0.5)).handle)
        return root
