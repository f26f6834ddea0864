"""Puts targets and weights where an engine reads them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.cuda.copies import upload
from ptxexpr.cuda.device import Device
from ptxexpr.cuda.memory import allocate
from ptxexpr.engines.job import Targets
from ptxexpr.engines.packing import padded
from ptxexpr.ir import Integers
from ptxexpr.ops.machine import Format
from ptxexpr.ptx.tiles import PADDING, interleave

_DOUBLE = np.dtype(np.float64)
# So few rows are sooner copied once more than uploaded in parts.
_FEW = 16384


class Observed(NamedTuple):
    """The rows to take totals over. The arrays are dense, and on the host."""

    y: NDArray[np.float64]
    weights: NDArray[np.float64] | None
    places: Integers | None = None  # among the job's rows, if these are not all of them
    placed: Targets | None = None  # if the job has a table of just these rows

    def between(self, first: int, stop: int) -> "Observed":
        weights = None if self.weights is None else self.weights[first:stop]
        return Observed(self.y[first:stop], weights)


def bytes_for(rows: int) -> int:
    return 2 * padded(rows) * _DOUBLE.itemsize


def place(
    device: Device | None, fmt: Format, y: NDArray[np.float64], weights: NDArray[np.float64] | None
) -> Targets:
    """Needs `with device:`, if there is one."""
    rows = len(y)
    plain_rows = rows if weights is None else 0
    # The body goes to a GPU as it is, and without weights if they are all 1. The end is padded.
    body = rows - rows % PADDING if device and rows > _FEW else 0
    end = np.zeros((2, padded(rows) - body))
    end[0, : rows - body], end[0, rows - body :] = y[body:], y[-1]
    end[1, : rows - body] = 1 if weights is None else weights[body:]
    if device is None:
        return Targets(end[0], end[1], plain_rows)

    first = allocate(device, (2, padded(rows)), _DOUBLE)
    second = first._replace(address=first.address + first.strides[0])
    parts = [(first.address, end)]
    if body:
        skip = body * _DOUBLE.itemsize
        parts = [(first.address + skip, end[0]), (second.address + skip, end[1])]
        parts.append((first.address, y[:body]))
        parts += [] if weights is None else [(second.address, weights[:body])]
    upload(device, [(address, interleave(values, fmt)) for address, values in parts])
    return Targets(first, second, plain_rows)
