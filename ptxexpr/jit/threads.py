"""Spreads work over the cores.

These are Python threads around native code that releases the GIL. Numba's own pools would do, but
one of them aborts when two threads call at once, and another in a forked child.
"""

import collections
import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def thread_count() -> int:
    """NUMBA_NUM_THREADS, which by default is every core that this process may use."""
    import numba

    return int(numba.config.NUMBA_NUM_THREADS)


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_count(), thread_name_prefix="ptxexpr")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # a child has none of the threads


def share(work: Callable[[Iterator[int]], None], starts: range) -> None:
    """Calls `work` on several threads, this one among them. Each start goes to just one."""
    queue = iter(starts)
    helpers = []
    try:
        # Once the interpreter is shutting down there are no new threads, and this one does it all.
        with contextlib.suppress(RuntimeError):
            for _ in range(min(thread_count(), len(starts)) - 1):
                helpers.append(_pool().submit(work, queue))
        work(queue)
    finally:
        # After an interrupt, take the rest away. The arrays must outlive the helpers that began.
        collections.deque(queue, maxlen=0)
        started = [helper for helper in helpers if not helper.cancel()]
        wait(started)
    for helper in started:
        helper.result()


def spread(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`map`, on several threads."""
    if len(items) == 1:
        return [function(items[0])]
    results: dict[int, R] = {}
    share(lambda places: results.update((i, function(items[i])) for i in places), range(len(items)))
    return [results[i] for i in range(len(items))]
