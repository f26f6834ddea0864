"""Loops over flat arrays, written once and run by Python or by Numba.

Loading Numba takes a second, which one small formula would never repay. So a loop runs as plain
Python until the process has given the loops enough work, and as native code from then on.

A loop allocates nothing. It takes numbers, arrays and named tuples of them, and it only indexes
the arrays and asks for their `len`: Python is handed memoryviews, whose elements are Python's own
numbers. Both ways must give the same bits, and the tests run both.
"""

from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ptxexpr import forks

P = ParamSpec("P")
R = TypeVar("R")

# Functions that loops call, each with what writes its LLVM IR if its own code is not to be used.
HELPERS: dict[Callable[..., Any], Callable[..., Any] | None] = {}

# In nodes or characters. Python takes some tenths of a second over this many.
_PATIENCE = 100_000
_work_done = 0


def helper(function: Callable[P, R]) -> Callable[P, R]:
    """Lets loops call this function, which follows their rules."""
    HELPERS[function] = None
    return function


def emitted_by(emit: Callable[..., Any]) -> Callable[[Callable[P, float]], Callable[P, float]]:
    """Lets loops call any function. Native ones get the float of `emit(builder, *arguments)`."""

    def register(function: Callable[P, float]) -> Callable[P, float]:
        HELPERS[function] = emit
        return function

    return register


class Loop(Generic[P, R]):
    """Every call must pass the same types, down to which arrays are read-only."""

    def __init__(self, function: Callable[P, R]) -> None:
        self._function: Callable[..., R] = function
        self._native: Callable[..., R] | None = None

    def over(self, work: int) -> Callable[P, R]:
        """The function to call for this many nodes or characters."""
        global _work_done
        _work_done += work
        return self._run_native if _work_done > _PATIENCE else self._run_python

    def _run_python(self, *arguments: Any, **_: Any) -> R:
        return self._function(*map(_for_python, arguments))

    def _run_native(self, *arguments: Any, **_: Any) -> R:
        if self._native is None:
            self._native = forks.load("ptxexpr.jit.compiler").compile_for(self._function, arguments)
        return self._native(*arguments)


def zeros(count: int, dtype: DTypeLike) -> NDArray[Any]:
    """Unlike NumPy's, it keeps the GIL, which takes longer to get back from other threads."""
    return np.frombuffer(bytearray(count * np.dtype(dtype).itemsize), dtype)


def _for_python(argument: Any) -> Any:
    if type(argument) is np.ndarray:
        return argument.data
    if isinstance(argument, tuple):
        return tuple.__new__(type(argument), map(_for_python, argument))
    return argument
