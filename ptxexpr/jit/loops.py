"""Loops over flat arrays, written once and run by Python or by Numba.

Loading Numba takes a second, which one small formula would never repay. So a loop runs as plain
Python until the process has given the loops enough work, and as native code from then on.

A loop allocates nothing. It takes numbers, arrays and named tuples of them, and it only indexes
the arrays and asks for their `len`: Python is handed memoryviews, whose elements are Python's own
numbers. Both ways must give the same bits, and the tests run both.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np
from numpy.typing import NDArray

from ptxexpr.jit import crew
from ptxexpr.util import forks

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")
S = TypeVar("S", bound=np.generic)
A = TypeVar("A", bound=tuple[Any, ...])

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


@helper
def atomic_max(array: NDArray[Any], place: int, least: int) -> None:
    """On the GPU this is atomic."""
    array[place] = max(array[place], least)


@helper
def atomic_add(array: NDArray[Any], place: int, count: int) -> int:
    """Adds to an element, and gives what it was. On the GPU this is atomic."""
    first = array[place]
    array[place] = first + count
    return int(first)


@helper
def converge() -> None:
    """On the GPU, threads that have parted go on together from here."""


def read_only(array: NDArray[S]) -> NDArray[S]:
    """Made read-only, which tells a table that threads share from the memory that each works in."""
    array.setflags(write=False)
    return array


class Loop(Generic[P, R]):
    """Every call must pass the same types, down to which arrays are read-only."""

    def __init__(self, function: Callable[P, R]) -> None:
        self._function: Callable[..., R] = function
        self._native: Callable[..., R] | None = None
        self._task: Callable[[Any], tuple[crew.Task, object]] | None = None

    def over(self, work: int) -> Callable[P, R]:
        """The function to call for this many nodes or characters."""
        return self.run_native if _is_due_after(work) else self._run_python

    def each(self, work: int, items: Sequence[T], prepare: Callable[[T], A]) -> list[A]:
        """Makes a call for each item, on several threads, and gives their prepared arguments.

        What the loop returns is lost, so it must write its results to those.
        """
        calls, native = [], _is_due_after(work)
        with crew.hired() if native and len(items) > 1 else nullcontext(crew.Crew()) as workers:
            for item in items:
                calls.append(arguments := prepare(item))
                if not native:
                    self._run_python(*arguments)
                    continue
                if self._task is None:
                    compiler = forks.load("ptxexpr.jit.compiler")
                    self._task = compiler.compile_task(self._function, arguments)
                task, memory = self._task(arguments)
                workers.post([task], memory)
        return calls

    def _run_python(self, *arguments: Any, **_: Any) -> R:
        return self._function(*map(_for_python, arguments))

    def run_native(self, *arguments: Any, **_: Any) -> R:
        """However little the work is."""
        if self._native is None:
            self._native = forks.load("ptxexpr.jit.compiler").compile_for(self._function, arguments)
        return self._native(*arguments)


def is_worth_compiling(work: int) -> bool:
    """For another back end. If not, the work is counted by the `Loop` that then does it."""
    return _work_done + work > _PATIENCE and _is_due_after(work)


def _is_due_after(work: int) -> bool:
    global _work_done
    _work_done += work
    return _work_done > _PATIENCE


def _for_python(argument: Any) -> Any:
    if type(argument) is np.ndarray:
        return argument.data
    if isinstance(argument, tuple):
        return tuple.__new__(type(argument), map(_for_python, argument))
    return argument
