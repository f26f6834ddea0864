"""The formulas of `workloads.SINGLE` as functions over array libraries."""

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import workloads


def columns_of(text: str, table: Any) -> dict[str, Any]:
    """Contiguous copies of those that the formula uses."""
    return {name: table[:, int(name[1:])].copy() for name in _names_in(text)}


def as_python(text: str, module: Any) -> Callable[..., Any]:
    """As it is written, with the module's functions."""
    text = text.replace("sqrt(2*pi)", repr(float(np.sqrt(2 * np.pi))))
    scope = {name: getattr(module, name) for name in workloads.UNARY}
    function: Callable[..., Any] = eval(f"lambda {', '.join(_names_in(text))}: {text}", scope)
    return function


def by_numpy(text: str, table: np.ndarray) -> Any:
    """In float64."""
    return as_python(text, np)(*columns_of(text, table.astype(float)).values())


def lambdified(text: str, module: str) -> Any:
    import sympy

    return sympy.lambdify(sympy.symbols(_names_in(text)), sympy.sympify(text).evalf(), module)


def fused(text: str, cupy: Any) -> Any:
    return cupy.fuse(kernel_name="f")(as_python(text, cupy))


def _names_in(text: str) -> list[str]:
    return [f"x{i}" for i in range(workloads.COLUMNS) if f"x{i}" in text]
