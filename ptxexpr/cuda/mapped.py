"""Provides host memory that kernels write directly, which saves a small result its copy."""

import functools
import math
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ptxexpr.cuda.device import Device
from ptxexpr.jit import faults
from ptxexpr.util.strided import Shape, View, bytes_at, dense_strides

MAX_BYTES = 2**20
_WORD = np.dtype(np.int64)


@functools.cache
def _block(device: Device, thread: int) -> tuple[int, NDArray[np.uint8]]:
    address = int(device.driver.cuMemHostAlloc(MAX_BYTES + 16, 0))
    (memory := bytes_at(address, MAX_BYTES + 16))[:] = 0
    return address, memory


def scratch(device: Device, shape: Shape, dtype: np.dtype[Any]) -> tuple[View, NDArray[Any]]:
    """Return this thread's mapped array, as a kernel sees it and as the host does.

    It holds up to `MAX_BYTES`, and the thread's next call overwrites it. So wait, and then copy.
    """
    address, memory = _block(device, threading.get_ident())
    assert math.prod(shape) * dtype.itemsize <= MAX_BYTES
    view = View(
        address + 16, dtype, shape, dense_strides(shape, dtype.itemsize), device.ordinal, None
    )
    return view, np.ndarray(shape, dtype, memory, 16)


def fault_record(device: Device) -> View:
    """Return where the current call's kernels `faults.report`."""
    return View(_block(device, threading.get_ident())[0], _WORD, (1,), (8,), device.ordinal, None)


def raise_fault(device: Device) -> None:
    """Raise a fault that has been reported, once."""
    record = _block(device, threading.get_ident())[1][:8].view(_WORD)
    if word := record.item():
        record[0] = 0
        raise faults.to_error(word)
