"""Runs formulas on one row of Python numbers, as an ODE solver asks for thousands of times."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ptxexpr.backends.cpu.launch import one_row_task
from ptxexpr.jit import compiler, frames
from ptxexpr.runtime.batch import Batch
from ptxexpr.runtime.job import Job
from ptxexpr.util.strided import Shape, host_address

# The way to a number in nested sequences: for each, an index and the length that it must have, or
# -1 for any.
Path: TypeAlias = tuple[tuple[int, int], ...]


class NumberCall:
    """One native call reads the numbers and computes. It holds the GIL, so threads may share it."""

    def __init__(self, job: Job, batch: Batch, paths: Sequence[tuple[str, Path]], shape: Shape):
        """The job has no columns. `paths` has each of its parameters, and any unused numbers."""
        task, words, self._memory = one_row_task(job, batch)
        slots = {name: slot for slot, name in enumerate(job.plan.resolver.parameters)}
        table = [task.function, task.a, host_address(words), len(paths)]
        for name, path in paths:
            table += slots.get(name, -1), len(path), *(word for step in path for word in step)
        self._table = np.array(table, np.int64)
        self._address, self._shape, self._dtype = (
            host_address(self._table),
            shape,
            batch.format.dtype,
        )
        self._call = compiler.with_gil(frames.call_on_numbers)

    def run(self, arguments: object) -> NDArray[Any] | None:
        """Return the formulas' values; or None unless every path leads to an int or a double."""
        box: list[Any] = [arguments, np.empty(self._shape, self._dtype)]
        try:
            self._call(box, self._address)
        except OverflowError:  # an int that no double holds
            return None
        return box[1] if box[0] is not arguments else None
