"""Provides host memory that kernels write directly: small results, and the records of faults."""

import math
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ptxexpr.cuda import pinned
from ptxexpr.cuda.device import Device
from ptxexpr.cuda.timeline import CALL
from ptxexpr.jit import faults
from ptxexpr.util.fifo_cache import FifoCache
from ptxexpr.util.strided import Shape, View, dense_strides

MAX_BYTES = 2**20
_WORD = np.dtype(np.int64)
_EARLIER = "It was found by an earlier call that did not wait; this is the first wait since."


class _Record:
    """Holds the word that kernels `faults.report` to."""

    def __init__(self, device: Device) -> None:
        self._lease = pinned.Lease(device, _WORD.itemsize, mapped=True)
        self.word = self._lease.buffer.data.cast("q")
        self.word[0] = 0
        self.view = View(self._lease.address, _WORD, (1,), (8,), device.ordinal, None)

    def take(self) -> int:
        with _taking:
            word, self.word[0] = self.word[0], 0
        return word


class _Thread(threading.local):
    """Holds a thread's memory on each device, which goes back to the pool when the thread ends."""

    def __init__(self) -> None:
        self.records: dict[Device, _Record] = {}
        self.scratch: dict[Device, pinned.Lease] = {}
        self.arrays: FifoCache[object, tuple[View, NDArray[Any]]] = FifoCache(16)  # over that


_thread = _Thread()
_queued: dict[Device, _Record] = {}  # for all the calls that do not wait, and for graphs
_taking = threading.Lock()


def scratch(device: Device, shape: Shape, dtype: np.dtype[Any]) -> tuple[View, NDArray[Any]]:
    """Return this thread's mapped array, as a kernel sees it and as the host does.

    It holds up to `MAX_BYTES`, and the thread's next call overwrites it. So wait, and then copy.
    """
    if (arrays := _thread.arrays.get(key := (device, shape, dtype))) is None:
        assert math.prod(shape) * dtype.itemsize <= MAX_BYTES
        if (lease := _thread.scratch.get(device)) is None:
            lease = _thread.scratch[device] = pinned.Lease(device, MAX_BYTES, mapped=True)
        strides = dense_strides(shape, dtype.itemsize)
        view = View(lease.address, dtype, shape, strides, device.ordinal, None)
        _thread.arrays.put(key, arrays := (view, np.ndarray(shape, dtype, lease.buffer)))
    return arrays


def fault_record(device: Device) -> View:
    """Return where the current call's kernels `faults.report`."""
    records = _thread.records if CALL.get().wait else _queued
    return (records.get(device) or records.setdefault(device, _Record(device))).view


def raise_fault(device: Device) -> None:
    """Raise a fault that has been reported, once. Call it after waiting."""
    word = own.take() if (own := _thread.records.get(device)) and own.word[0] else 0
    queued = _queued.get(device)
    if queued and queued.word[0] and not CALL.get().detached and (earlier := queued.take()):
        error = faults.to_error(earlier)
        error.add_note(_EARLIER)
        try:
            raise error
        finally:
            del error  # or this frame and its callers, with their memory, would be in a cycle
    if word:
        raise faults.to_error(word)


def recording_devices() -> list[Device]:
    """Return the devices on which this thread has a record."""
    return list(_thread.records)


def discard_fault(device: Device) -> None:
    """Forget what this thread's call has reported. Call it after waiting."""
    if own := _thread.records.get(device):
        own.take()
