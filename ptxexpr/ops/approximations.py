"""Lower operators for `fast_math`, to the GPU's `.approx` float32 instructions.

These flush subnormal arguments and results to 0. docs/numerics.md has their errors.
"""

import math
from typing import Any, Literal, Protocol, TypeAlias, cast

from ptxexpr.ops.machine import Real, call, isnan, slow_path

Instruction: TypeAlias = Literal["rcp", "sqrt", "rsqrt", "sin", "cos", "ex2", "lg2"]


class _ApproximateMachine(Protocol):
    def approximate(self, name: Instruction, x: Any) -> Any: ...


def _approximate(name: Instruction, x: Real) -> Real:
    return Real(x.machine, cast(_ApproximateMachine, x.machine).approximate(name, x.handle))


def div(a: Real, b: Real) -> Real:
    return a * _approximate("rcp", b)


def sqrt(x: Real) -> Real:
    return _approximate("sqrt", x)


def sin(x: Real) -> Real:
    return _approximate("sin", x)


def cos(x: Real) -> Real:
    return _approximate("cos", x)


def tan(x: Real) -> Real:
    return div(sin(x), cos(x))


def exp2(x: Real) -> Real:
    return _approximate("ex2", x)


def exp(x: Real) -> Real:
    return exp2(x * math.log2(math.e))


def tanh(x: Real) -> Real:
    return 1 - 2 * _approximate("rcp", exp2(x * (2 * math.log2(math.e))) + 1)


def log2(x: Real) -> Real:
    return _approximate("lg2", x)


def log(x: Real) -> Real:
    return log2(x) * math.log(2)


def log10(x: Real) -> Real:
    return log2(x) * math.log10(2)


def power(a: Real, b: Real) -> Real:
    result = exp2(b * log2(a))
    return slow_path(isnan(result), lambda: call("pow", a, b), result)  # such as (-2)**3 and 0**0
