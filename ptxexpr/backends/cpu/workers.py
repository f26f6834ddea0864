"""Runs a kernel on several threads, which share its queue of tasks."""

from collections.abc import Callable
from typing import NamedTuple

from ptxexpr.ir.program import Integers
from ptxexpr.jit.pool_runtime import Task
from ptxexpr.jit.thread_pool import TaskGroup, check_cancelled, fork_join
from ptxexpr.util.progress import Progress


class ThreadCall(NamedTuple):
    """Describes one thread's call of a kernel."""

    task: Task
    memory: object  # all that it uses
    done: Integers  # one number: the values computed so far


def work_through(
    taken: Integers,
    number: int,
    threads: int,
    prepare: Callable[[int], ThreadCall],
    progress: Progress,
) -> None:
    """Run all `number` tasks, which `taken` counts, with the calls that `prepare(thread)` gives.

    The caller is thread 0. It works in time slices, so that it can handle Ctrl-C.
    """
    calls: list[ThreadCall] = []
    reported = 0

    def report() -> None:
        nonlocal reported
        before, reported = reported, sum(call.done.item() for call in calls)
        progress.advance(reported - before)

    def body(group: TaskGroup) -> None:
        try:
            for thread in range(1, min(threads, number) if group.is_parallel else 1):
                calls.append(call := prepare(thread))
                group.submit([call.task], call)
            calls.append(own := prepare(0))
            while taken.item() < number:
                check_cancelled()
                own.task.run()
                report()
        finally:
            taken[0] = number  # after an interrupt, leaves the workers no more to take

    fork_join(body, threads=min(threads, number))
    if len(calls) > 1:
        report()
