"""Has several threads work through a kernel's queue of tasks."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ptxexpr.backends.cpu.work_queue import Tasks
from ptxexpr.ir.program import Integers
from ptxexpr.jit import crew
from ptxexpr.jit.threads import share
from ptxexpr.util import interrupts
from ptxexpr.util.progress import Progress

_BRIEF_TURNS = 4  # for each thread


class Call(NamedTuple):
    """Of a kernel, by one thread."""

    task: crew.Task
    memory: object  # all that it uses, as any signal's handler may raise and leave it running
    done: Integers  # as in `Scratch`


def work_through(
    tasks: Tasks, number: int, threads: int, prepare: Callable[[Tasks], Call], progress: Progress
) -> None:
    """This thread takes turns, so that it sees Ctrl-C. For brief work it hires one of the few
    crews, which start soonest. Otherwise Python's threads take turns too."""

    def take_turns(own: Iterator[object]) -> None:
        call = prepare(tasks)
        for _ in own:
            call.done[0] = 0
            call.task.run()
            progress.advance(call.done.item())

    def while_any_is_left() -> Iterator[None]:
        while tasks.taken.item() < number:
            interrupts.check()
            yield

    def with_crew(workers: crew.Crew) -> None:
        calls = []
        try:
            for _ in range(min(threads, number) - 1):
                calls.append(call := prepare(tasks._replace(most=number)))
                workers.post([call.task], call)
            take_turns(while_any_is_left())
        finally:
            tasks.taken[0] = number  # after an interrupt, takes the rest away
        workers.wait()
        progress.advance(sum(call.done.item() for call in calls))

    turns = math.ceil(number / tasks.most)
    if threads > 1 and turns <= _BRIEF_TURNS * threads:
        with interrupts.deferred(), crew.hired() as workers:
            if workers.has_helpers:
                with_crew(workers)
                return
    share(take_turns, range(min(turns + threads - 1, number)))
