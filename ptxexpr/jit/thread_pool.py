"""The process's one thread pool, which runs native tasks and Python callables.

A Python thread must win the GIL to start a task and again to end it. In a virtual machine each of
those hand-overs takes up to 0.1 ms, as long as copying a megabyte. So the workers stay in a small
native loop, and take the GIL only for a task that is a Python callable.

Every parallel call is a `fork_join`. It owns a queue for its duration, and the workers steal from
all the queues. The caller does whatever no worker has started, so calls may nest or come from many
threads at once, and they still finish where no thread can be started, as at interpreter exit.

A signal's handler may raise anywhere in the caller's Python code. So the caller takes no lock, each
change to the shared state is one native call, and so is the cancel and join that ends a call.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from ptxexpr.jit.pool_runtime import (
    MAX_THREADS,
    WORD,
    Pool,
    Queue,
    Task,
    address_of_function,
    native,
    new_pool,
)
from ptxexpr.util import forks

T = TypeVar("T")
R = TypeVar("R")


class _Current(threading.local):
    group: TaskGroup | None = None  # whose Python task this thread is running, if it is a worker


_current = _Current()


@functools.cache
def thread_count() -> int:
    """Return how many threads one call may compute on, the caller among them."""
    for name in "PTXEXPR_NUM_THREADS", "NUMBA_NUM_THREADS":
        if (given := os.environ.get(name, "")).isdecimal() and int(given):
            return min(int(given), MAX_THREADS)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MAX_THREADS)


def parallel_for(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Return `function(item)` for each item, computed by the workers and by this thread.

    `function` should release the GIL. An error or an interrupt cancels the calls that have not
    started, and is raised once the others have returned.
    """
    if len(items) == 1:
        return [function(items[0])]
    results: dict[int, R] = {}
    indices, threads = iter(range(len(items))), min(thread_count(), len(items))

    def drain(group: TaskGroup) -> None:
        while not group.cancelled and (index := next(indices, None)) is not None:
            check_cancelled()
            results[index] = function(items[index])

    def body(group: TaskGroup) -> None:
        for _ in range(threads - 1):
            group._submit_python(lambda: drain(group))
        drain(group)
        if group._queue is not None:
            group._queue.skips = True  # as a task that has not started would find nothing to do

    fork_join(body, threads=threads)
    return [results[index] for index in range(len(items))]


def pipeline(
    function: Callable[[T], R], items: Iterable[T], collect: Callable[[R], object], threads: int
) -> None:
    """Call `collect(function(item))` for each item in order, with `function` on the workers.

    `function` may block, as on a GPU: `threads` calls run at once, whatever `thread_count` is.
    """

    def body(group: TaskGroup) -> None:
        pending: list[tuple[int, list[R]]] = []  # each call's ticket, and a cell for its result

        def submit(item: T, cell: list[R]) -> None:
            pending.append((group._submit_python(lambda: cell.append(function(item))), cell))

        def collect_all_but(count: int) -> None:
            while len(pending) > count:
                ticket, cell = pending.pop(0)
                group.wait(ticket)
                collect(cell.pop())

        for item in items:
            submit(item, [])
            collect_all_but(threads)
        collect_all_but(0)

    fork_join(body, threads=threads, blocking=True)


def fork_join(
    body: Callable[[TaskGroup], object], *, threads: int = MAX_THREADS, blocking: bool = False
) -> None:
    """Call `body(group)`, and wait for the tasks that it submits, of which `threads` run at once.

    However this ends, no task is running afterwards. That is why it is no context manager, whose
    `__exit__` an interrupt can skip. For `blocking` tasks, the pool grows by `threads` workers.
    """
    group, threads = TaskGroup(), threads if blocking else min(threads, thread_count())
    # Once the interpreter is finalizing, a worker that asks for the GIL never gets it.
    if threads < (1 if blocking else 2) or sys.is_finalizing():
        body(group)
        return
    if not _pools:
        forks.shielded(_start_pool)
    release = functools.partial(native("release"), _pools[0].address, group._handle, 0)
    try:
        group._open(_pools[0], threads, blocking)
        body(group)
        group.wait()
        release()
    except BaseException:
        # CPython handles signals at calls and loops, so a second one cannot come before the join.
        group.cancelled = True
        release()
        group._errors.clear()  # or their frames, and the memory in those, would be in a cycle
        raise
    finally:
        group._memory.clear()


def check_cancelled() -> None:
    """Raise if this thread is a worker whose caller has failed or been interrupted.

    Only the main thread sees Ctrl-C, so a Python task that runs for long calls this now and then.
    """
    group = _current.group
    while group is not None:
        if group.cancelled:
            raise _Cancelled
        group = group._parent


class _Cancelled(BaseException):
    """Unwinds a worker's task. Its caller raises the error that caused this instead."""


class TaskGroup:
    """Holds the tasks of one `fork_join`. Without a queue, it runs each as it is submitted."""

    def __init__(self) -> None:
        self.cancelled = False
        self._parent = _current.group
        self._queue: Queue | None = None
        self._queue_address = WORD()  # which native code sets, and clears on release
        self._handle = ctypes.addressof(self._queue_address)
        self._errors: list[BaseException] = []
        self._memory: dict[int, object] = {}  # by the index in the ring of its last task

    @property
    def is_parallel(self) -> bool:
        return self._queue is not None

    def submit(self, tasks: Sequence[Task], memory: object) -> int:
        """Queue a few tasks, and keep `memory` alive while they may run. Return their ticket."""
        if (queue := self._queue) is None or not tasks:
            for task in tasks:
                task.run()
            return 0
        ticket: int = queue.submitted + len(tasks)
        assert len(tasks) <= MAX_THREADS
        self.wait(ticket - MAX_THREADS)  # for room in the ring
        self._memory[ticket % MAX_THREADS] = memory
        for number, task in enumerate(tasks, queue.submitted):
            queue.ring[number % MAX_THREADS] = (*task, False)
        native("submit")(self._pool.address, self._handle, len(tasks))
        return ticket

    def wait(self, ticket: int | None = None) -> None:
        """Wait for the tasks up to a ticket's, or for all. Raise the first error of any."""
        if (queue := self._queue) is not None:
            ticket = queue.submitted if ticket is None else ticket
            while queue.retired < ticket and not self._errors:
                check_cancelled()
                native("wait")(self._pool.address, self._handle, ticket)
        if self._errors:
            raise self._errors[0]

    def _open(self, pool: Pool, threads: int, blocking: bool) -> None:
        """Take a free queue, if there is one and it can have its workers."""
        self._pool = pool
        native("acquire")(pool.address, self._handle, 0)
        if self._queue_address:
            queue = Queue.from_address(self._queue_address.value)
            queue.max_running, queue.reserved = threads, threads * blocking
            queue.skips = queue.has_callbacks = False
            if not blocking or pool.grow(thread_count()):
                self._queue = queue

    def _submit_python(self, function: Callable[[], object]) -> int:
        if self._queue is None:
            function()
            return 0
        self._queue.has_callbacks, call = True, (self, function)
        return self.submit([Task(_CALL_PYTHON, id(call))], call)


def _call_python(call: tuple[TaskGroup, Callable[[], object]], _b: int, _c: int) -> None:
    group, function = call
    _current.group = group
    try:
        check_cancelled()
        function()
    except BaseException as error:
        group._errors.append(error)
        group.cancelled = True
    _current.group = None


_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.py_object, WORD, WORD)(_call_python)
_CALL_PYTHON = address_of_function(_CALLBACK)


_pools: list[Pool] = []  # the one, once it has started
forks.in_child(_pools.clear)  # a child has none of the threads


def _start_pool() -> None:
    if _pools:
        return
    (pool := new_pool()).grow(thread_count())
    _pools.append(pool)
