"""Loops over flat arrays, which are written in a subset of Python and run as native code.

`jit.translator` describes the subset. A loop allocates nothing. It takes numbers, C-contiguous
arrays and tuples of them, and returns nothing, a number or a tuple of numbers. It is compiled at
its first call with each combination of types, and runs without the GIL.
"""

from collections.abc import Callable, Sequence
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import numpy as np
from numpy.typing import NDArray

from ptxexpr.jit.thread_pool import TaskGroup, fork_join
from ptxexpr.util import forks

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")
S = TypeVar("S", bound=np.generic)
A = TypeVar("A", bound=tuple[Any, ...])

# The functions that loops may call, and that are inlined from their source.
HELPERS: set[Callable[..., Any]] = set()
# The functions that write their own LLVM IR, each with whether it returns a float64.
SUBROUTINES: dict[Callable[..., Any], bool] = {}


def helper(function: Callable[P, R]) -> Callable[P, R]:
    """Let loops call this function, which keeps to the subset."""
    HELPERS.add(function)
    return function


def subroutine(
    *, returns: bool
) -> Callable[[Callable[Concatenate[Any, P], Any]], Callable[P, Any]]:
    """Let loops on the host call `f(*arguments)`, whose code `f(ir_builder, *arguments)` emits.

    It gets LLVM values for numbers, and for an array only the dtype. It is compiled once for all
    its callers. If it `returns`, that is a float64.
    """

    def register(emit: Any) -> Any:
        SUBROUTINES[emit] = returns
        return emit

    return register


@helper
def atomic_max(array: NDArray[Any], index: int, least: int) -> None:
    """Raise an element to at least `least`. This is atomic on the GPU only."""
    array[index] = max(array[index], least)


def atomic_add(array: NDArray[Any], index: int, count: int) -> int:
    """Add to an element, and return its old value. This is atomic once it is compiled."""
    old = array[index]
    array[index] = old + count
    return int(old)


@helper
def converge() -> None:
    """On the GPU, wait for the threads of the warp that have diverged."""


def address(array: NDArray[Any]) -> int:
    """Return the address of an array's first element, in a loop on the host."""
    raise TypeError("only compiled code can take an address")


def pointer(address: int, dtype: Any) -> Any:
    """Return the memory at an address as an array of unknown length, in a loop on the host."""
    raise TypeError("only compiled code can follow an address")


def call(address: int, returns: Any, *arguments: float) -> Any:
    """Call a C function, in a loop on the host. `returns` is its result's dtype, or None."""
    raise TypeError("only compiled code can call an address")


def read_only(array: NDArray[S]) -> NDArray[S]:
    """Mark an array as a table that threads share, and not as memory that each works in."""
    array.setflags(write=False)
    return array


class Loop(Generic[P, R]):
    """A function that is compiled for the host."""

    def __init__(self, function: Callable[P, R]) -> None:
        self.function: Callable[..., R] = helper(function)

    def __call__(self, *arguments: P.args, **keywords: P.kwargs) -> R:
        if keywords:
            raise TypeError("a loop takes its arguments by position")
        result: R = _compiler().run(self.function, arguments)
        return result

    def over_ranges(self, ranges: Sequence[tuple[int, int]], *arguments: object) -> None:
        """Call `function(i, *arguments)` for each i of each (first, stop).

        Each range has a thread, and there may be 1,024.
        """
        tasks, memory = _compiler().range_tasks(self.function, ranges, arguments)
        fork_join(lambda group: group.submit(tasks, memory), threads=len(tasks))

    def each(self, items: Sequence[T], prepare: Callable[[T], A]) -> list[A]:
        """Call the function with `prepare(item)` for each item, on several threads.

        Return the prepared arguments, to which it must write its results.
        """
        if len(items) == 1:
            _compiler().run(self.function, only := prepare(items[0]))
            return [only]
        calls = []

        def submit_all(group: TaskGroup) -> None:
            for item in items:
                calls.append(arguments := prepare(item))
                task, memory = _compiler().task(self.function, arguments)
                group.submit([task], memory)

        fork_join(submit_all, threads=len(items))
        return calls


def _compiler() -> Any:
    return forks.load("ptxexpr.jit.compiler")  # llvmlite is slow to import
