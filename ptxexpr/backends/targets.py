"""Puts targets and weights where an engine reads them."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.backends.packing import padded
from ptxexpr.cuda.copies import upload
from ptxexpr.cuda.device import Device
from ptxexpr.cuda.memory import allocate
from ptxexpr.ir.program import Integers
from ptxexpr.ops.machine import Format
from ptxexpr.ptx.tile_loop import PADDING, interleave
from ptxexpr.runtime.job import PackedTargets

_DOUBLE = np.dtype(np.float64)
# So few rows are sooner copied once more than uploaded in parts.
_FEW = 16384


class HostTargets(NamedTuple):
    """The rows to take totals over. The arrays are dense, and on the host."""

    y: NDArray[np.float64]  # (rows,) or (targets, rows)
    weights: NDArray[np.float64] | None
    places: Integers | None = None  # among the job's rows, if these are not all of them
    placed: PackedTargets | None = None  # if the job has a table of just these rows

    @property
    def rows(self) -> int:
        return int(self.y.shape[-1])

    @property
    def targets(self) -> int:
        return math.prod(self.y.shape[:-1])

    def between(self, first: int, stop: int) -> "HostTargets":
        weights = None if self.weights is None else self.weights[first:stop]
        return HostTargets(self.y[..., first:stop], weights)


def bytes_for(rows: int, targets: int) -> int:
    return (1 + targets) * padded(rows) * _DOUBLE.itemsize


def place(
    device: Device | None, fmt: Format, y: NDArray[np.float64], weights: NDArray[np.float64] | None
) -> PackedTargets:
    """Needs `with device:`, if there is one."""
    count, rows = (y := np.atleast_2d(y)).shape
    plain_rows = rows if weights is None else 0
    # The body goes to a GPU as it is, and without weights if they are all 1. The end is padded.
    body = rows - rows % PADDING if device and rows > _FEW else 0
    end = np.zeros((count + 1, padded(rows) - body))
    end[:count, : rows - body], end[:count, rows - body :] = y[:, body:], y[:, -1:]
    end[count, : rows - body] = 1 if weights is None else weights[body:]
    if device is None:
        return PackedTargets(end[:count], end[count], plain_rows)

    lines = allocate(device, (count + 1, padded(rows)), _DOUBLE)
    starts = [lines.address + line * lines.strides[0] for line in range(count + 1)]
    parts = [(lines.address, end)]
    if body:
        parts = [(at + body * _DOUBLE.itemsize, line) for at, line in zip(starts, end, strict=True)]
        bodies = [*y, *([] if weights is None else [weights])]
        parts += [(at, line[:body]) for at, line in zip(starts, bodies, strict=False)]
    upload(device, [(address, interleave(values, fmt)) for address, values in parts])
    return PackedTargets(lines, lines._replace(address=starts[count]), plain_rows)
