"""Deals out runs of formulas over segments of the rows, to threads that stay in native code."""

from typing import NamedTuple

from ptxexpr.cpu.intrinsics import count_up
from ptxexpr.ir import Integers
from ptxexpr.jit.loops import helper


class Tasks(NamedTuple):
    taken: Integers  # one number, which the threads share
    formulas: int
    group: int  # the formulas of a task
    rows: int
    span: int  # the rows of a task
    unpadded: int  # the rows that count as progress
    most: int  # of the tasks that a thread takes before it goes back to Python


@helper
def take(tasks: Tasks) -> tuple[int, tuple[int, int], tuple[int, int], int]:
    """A segment, its formulas and its rows, and its values. One past the last has no rows."""
    groups = -(-tasks.formulas // tasks.group)
    segment, number = divmod(count_up(tasks.taken), groups)
    first, stop = number * tasks.group, min((number + 1) * tasks.group, tasks.formulas)
    row, end = segment * tasks.span, min((segment + 1) * tasks.span, tasks.rows)
    return (
        segment,
        (first, stop),
        (row, end),
        (stop - first) * max(min(end, tasks.unpadded) - row, 0),
    )
