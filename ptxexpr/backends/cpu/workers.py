"""Runs a kernel on several threads, which share its queue of tasks."""

from collections.abc import Sequence

from ptxexpr.ir.program import Integers
from ptxexpr.jit.pool_runtime import Task
from ptxexpr.jit.thread_pool import TaskGroup, check_cancelled, fork_join
from ptxexpr.util.progress import Progress


def work_through(
    taken: Integers, number: int, calls: Sequence[Task], done: Integers, progress: Progress
) -> None:
    """Run all `number` tasks, which `taken` counts, with a call for each thread.

    The caller is thread 0. It works in time slices, so that it can handle Ctrl-C. The threads count
    the values that they have computed in `done`.
    """
    reported = 0

    def report() -> None:
        nonlocal reported
        before, reported = reported, sum(done[:, 0].tolist())
        progress.advance(reported - before)

    def body(group: TaskGroup) -> None:
        try:
            if group.is_parallel:
                group.submit(calls[1:], None)
            while taken.item() < number:
                check_cancelled()
                calls[0].run()
                report()
        finally:
            taken[0] = number  # after an interrupt, leaves the workers no more to take

    fork_join(body, threads=len(calls))
    if len(calls) > 1:
        report()
