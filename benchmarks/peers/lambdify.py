"""Fits a formula the usual Python way: with sympy's `lambdify` and SciPy's `least_squares`."""

import functools
import time
from typing import Any, NamedTuple

import numpy as np

from benchmarks import forms, workloads


class Fit(NamedTuple):
    params: Any
    loss: float = np.nan  # if there was nothing to fit, or no way to
    iterations: int = 0
    lambdify_seconds: float = 0.0
    solver_seconds: float = 0.0


def symbolic(tree: workloads.Tree) -> Any:
    """Build the tree in sympy, with the symbols c0, c1, ... for its constants."""
    import sympy

    return forms.expression(forms.with_constants(tree, sympy.numbered_symbols("c")))


def fit(expression: Any, start: list[float], *, rows: int, iterations: int) -> Fit:
    """Fit on the standard table, in the float64 that SciPy's finite differences need."""
    import sympy
    from scipy import optimize

    if not start:
        return Fit(start)
    x, y = _table(rows)
    names = [*sympy.symbols(f"x:{workloads.COLUMNS}"), *sympy.symbols(f"c:{len(start)}")]
    began = time.perf_counter()
    try:
        function = sympy.lambdify(names, expression, "numpy")
        built = time.perf_counter()
        with np.errstate(all="ignore"):
            end = optimize.least_squares(
                lambda values: np.real(function(*x.T, *values)) - y, start, max_nfev=1 + iterations
            )
    except (KeyError, ValueError):  # sympy found a pole, or the formula is not finite
        return Fit(start, solver_seconds=time.perf_counter() - began)
    return Fit(end.x, 2 * end.cost / rows, end.nfev - 1, built - began, time.perf_counter() - built)


@functools.cache
def _table(rows: int) -> list[np.ndarray]:
    return [np.asfortranarray(array, float) for array in workloads.table(rows)]
