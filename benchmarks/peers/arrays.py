"""Turns the formulas of `workloads.SINGLE` into functions over array libraries."""

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import workloads


def columns_of(text: str, table: Any) -> dict[str, Any]:
    """Return contiguous copies of the columns that the formula uses, by name."""
    return {name: table[:, int(name[1:])].copy() for name in _names_in(text)}


def as_python(text: str, module: Any) -> Callable[..., Any]:
    """Return the formula as written, as a Python function that calls the module's functions."""
    text = text.replace("sqrt(2*pi)", repr(float(np.sqrt(2 * np.pi))))
    scope = {name: getattr(module, name) for name in workloads.UNARY}
    function: Callable[..., Any] = eval(f"lambda {', '.join(_names_in(text))}: {text}", scope)
    return function


def by_numpy(text: str, table: np.ndarray) -> Any:
    """Evaluate the formula on each row with NumPy, in float64."""
    return as_python(text, np)(*columns_of(text, table.astype(float)).values())


def lambdified(text: str, module: str) -> Any:
    import sympy

    return sympy.lambdify(sympy.symbols(_names_in(text)), sympy.sympify(text).evalf(), module)


def fused(text: str, cupy: Any) -> Any:
    return cupy.fuse(kernel_name="f")(as_python(text, cupy))


def _names_in(text: str) -> list[str]:
    return [f"x{i}" for i in range(workloads.COLUMNS) if f"x{i}" in text]
