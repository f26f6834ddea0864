"""Spreads work over the cores.

These are Python threads around native code that releases the GIL. Numba's own pools would do, but
one of them aborts when two threads call at once, and another in a forked child.
"""

import collections
import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

from ptxexpr.util import forks, interrupts

T = TypeVar("T")
R = TypeVar("R")


@functools.cache
def thread_count() -> int:
    """As Numba counts them, without the time that importing it takes."""
    if (given := os.environ.get("NUMBA_NUM_THREADS", "")).isdecimal() and int(given):
        return int(given)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_count(), thread_name_prefix="ptxexpr")


forks.in_child(_pool.cache_clear)  # a child has none of the threads


def share(work: Callable[[Iterator[int]], None], starts: range) -> None:
    """Calls `work` on several threads, this one among them. Each start goes to just one."""
    queue, helpers = iter(starts), []
    if len(starts) < 2:
        work(queue)
        return

    def own() -> Iterator[int]:
        for start in queue:
            interrupts.check()
            yield start

    held = [work]  # which a task that was cancelled, and is still in line, must not keep alive
    with interrupts.deferred():
        try:
            # Once the interpreter is shutting down there are no new threads, and this one does all.
            with contextlib.suppress(RuntimeError):
                for _ in range(min(thread_count(), len(starts)) - 1):
                    helpers.append(_pool().submit(lambda: held[0](queue)))
            work(own())
        finally:
            collections.deque(queue, maxlen=0)  # after an interrupt, takes the rest away
            started = _end(helpers)
            held.clear()
    for helper in started:
        helper.result()


def spread(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`map`, on several threads."""
    if len(items) == 1:
        return [function(items[0])]
    results: dict[int, R] = {}
    share(lambda places: results.update((i, function(items[i])) for i in places), range(len(items)))
    return [results[i] for i in range(len(items))]


def pipeline(
    function: Callable[[T], R], items: Iterable[T], collect: Callable[[R], object], threads: int
) -> None:
    """`collect(function(item))` for each item in order, with `function` on other threads."""
    pending: collections.deque[Future[R]] = collections.deque()

    def catch_up(ahead: int) -> None:
        while len(pending) > ahead:
            collect(pending[0].result())
            pending.popleft()
            interrupts.check()

    with interrupts.deferred(), ThreadPoolExecutor(threads, thread_name_prefix="ptxexpr") as pool:
        try:
            for item in items:
                try:
                    pending.append(pool.submit(function, item))
                except RuntimeError:  # the interpreter is shutting down
                    catch_up(0)
                    collect(function(item))
                catch_up(threads)
            catch_up(0)
        finally:
            _end(pending)
            pending.clear()  # or an error's frames, and their memory, would be in a cycle


def _end(tasks: Iterable[Future[Any]]) -> list[Future[Any]]:
    """Those that began, once they are done: the memory that they use must outlive them."""
    started = [task for task in tasks if not task.cancel()]
    try:
        wait(started)
    except BaseException:  # from the handler of a signal that is not deferred
        _end(started)
        raise
    return started
