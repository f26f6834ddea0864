"""Deals out runs of formulas over segments of the rows, to threads that stay in native code."""

from typing import NamedTuple

from ptxexpr.ir.program import Integers
from ptxexpr.jit.loops import atomic_add, helper


class Tasks(NamedTuple):
    taken: Integers  # one number, which the threads share
    cuts: Integers  # between the runs of formulas, from 0 to their number
    rows: int
    span: int  # the rows of a task
    unpadded: int  # the rows that count as progress
    most: int  # of the tasks that a thread takes before it goes back to Python


@helper
def take(tasks: Tasks) -> tuple[int, tuple[int, int], tuple[int, int], int]:
    """Return the next task's segment, formulas, rows and count of values; no rows at the end."""
    task, runs = atomic_add(tasks.taken, 0, 1), len(tasks.cuts) - 1
    segment, number = task // runs, task % runs
    first, stop = tasks.cuts[number], tasks.cuts[number + 1]
    row, end = segment * tasks.span, min((segment + 1) * tasks.span, tasks.rows)
    return (
        segment,
        (first, stop),
        (row, end),
        (stop - first) * max(min(end, tasks.unpadded) - row, 0),
    )
