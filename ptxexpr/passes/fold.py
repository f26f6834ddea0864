"""Computes an operator on constants, in float64, by running its own lowering on NumPy scalars."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from ptxexpr.ops.machine import Machine, Primitive
from ptxexpr.ops.table import Op
from ptxexpr.scalars import to_float


def fold(op: Op, operands: Sequence[float]) -> float:
    with np.errstate(all="ignore"):
        return float(_Folder().run(op.lower, *map(np.float64, operands)))


def _fma(a: float, b: float, c: float) -> float:
    if not (math.isfinite(a) and math.isfinite(b)) or a == 0 or b == 0:
        return a * b + c
    return to_float(Fraction(a) * Fraction(b) + Fraction(c)) if math.isfinite(c) else c


def _tgamma(x: float) -> float:
    try:
        return math.gamma(x)
    except (OverflowError, ValueError):  # at a pole, or beyond float64
        return math.nan if x <= -1 else math.copysign(math.inf, x)


def _lgamma(x: float) -> float:
    # math.lgamma has few correct digits near its zeros at 1 and 2.
    from mpmath import libmp  # which, unlike mpmath.mp, has no global precision

    if not 0 < x < math.inf:
        return x if math.isnan(x) else math.inf
    return float(libmp.to_float(libmp.mpf_loggamma(libmp.from_float(float(x)), 53, "n")))


# The functions that NumPy lacks, or has under another name.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "fma": _fma,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "xor": np.logical_xor,
    "not": np.logical_not,
    "pow": np.float_power,  # np.pow takes a square root for 0.5, and so gives NaN at -inf
    "erf": math.erf,
    "erfc": math.erfc,
    "tgamma": _tgamma,
    "lgamma": _lgamma,
}


class _Folder(Machine[np.float64]):
    def constant(self, value: float) -> np.float64:
        return np.float64(value)

    def primitive(self, name: Primitive, *operands: np.float64) -> np.float64:
        return self.library(name, *operands)

    def library(self, name: str, *operands: np.float64) -> np.float64:
        return np.float64((_FUNCTIONS.get(name) or getattr(np, name))(*operands))
