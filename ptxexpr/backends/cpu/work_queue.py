"""Deals out runs of formulas over segments of the rows, to threads that stay in native code."""

from typing import NamedTuple

from ptxexpr.ir.program import Indices, Integers
from ptxexpr.jit.loops import atomic_add, helper


class GroupRows(NamedTuple):
    """Gives each formula the rows of one group, from which `Tasks` then counts."""

    starts: Integers  # as in `GroupRanges`; or none, if the formulas share all the rows
    chosen: Indices  # each formula's group; or none, if they take the groups in turn
    is_relative: bool  # whether the sink counts rows from the group's first


class Tasks(NamedTuple):
    taken: Integers  # one number, which the threads share
    cuts: Integers  # between the runs of formulas, from 0 to their number
    rows: int
    span: int  # the rows of a task
    unpadded: int  # the rows that count as progress
    most: int  # of the tasks that a thread takes before it goes back to Python
    groups: GroupRows


@helper
def rows_of(groups: GroupRows, formula: int, first: int, stop: int) -> tuple[int, int, int]:
    """Move a segment's rows into the formula's group; also return where the sink counts from."""
    origin, count = 0, len(groups.starts) - 2
    if count > 0:
        group = groups.chosen[formula] if len(groups.chosen) else formula % count
        origin = groups.starts[group]
        stop = min(origin + stop, groups.starts[group + 1])
    return origin + first, stop, origin * groups.is_relative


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
