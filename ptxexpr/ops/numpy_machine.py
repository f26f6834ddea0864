"""The abstract machine over float64 NumPy arrays, for a little arithmetic on the host."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ptxexpr.ops.machine import Machine, Primitive

_UFUNCS: dict[Primitive, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "where": np.where,
}


class NumpyMachine(Machine[Any]):
    """Has the primitives that NumPy rounds as the other machines do, and no library."""

    def constant(self, value: float) -> Any:
        return float(value)

    def primitive(self, name: Primitive, *operands: Any) -> Any:
        return _UFUNCS[name](*operands)

    def library(self, name: str, *operands: Any) -> Any:
        raise NotImplementedError(f"NumPy's {name} would differ from the engines'")
