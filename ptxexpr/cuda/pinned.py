"""Lends out page-locked host buffers, which the GPU copies from and to without the host's help."""

import collections
import functools

import numpy as np
from numpy.typing import NDArray

from ptxexpr.cuda.device import Device
from ptxexpr.errors import OutOfMemoryError
from ptxexpr.util.strided import address_of, bytes_at

_MAX_BYTES = 256 * 2**20  # beyond which a new buffer waits for queued copies to return one


def allocate(device: Device, size: int) -> NDArray[np.uint8]:
    """Pin `size` bytes for good, as freeing them would wait for the whole GPU.

    Under unified addressing, a kernel sees them at the host's address.
    """
    with device:
        device.check_uncaptured()
        return bytes_at(int(device.driver.cuMemHostAlloc(size, 0)), size)


class _Pool:
    def __init__(self) -> None:
        self.idle = collections.defaultdict[int, list[NDArray[np.uint8]]](list)  # by size
        self.pinned_bytes = 0


@functools.cache
def _pool(device: Device) -> _Pool:
    return _Pool()


class Lease:
    """Holds a buffer of at least `size` bytes, until its last reference goes.

    One that is `mapped` is for kernels to use. Any other is for copies, and may be ordinary memory.
    """

    _idle: list[NDArray[np.uint8]] | None = None

    def __init__(self, device: Device, size: int, *, mapped: bool = False) -> None:
        pool, size = _pool(device), 1 << (size - 1).bit_length()
        idle = pool.idle[size]
        if not (idle or mapped):
            device.retire()
            while not idle and pool.pinned_bytes + size > _MAX_BYTES and device.retire(wait=True):
                pass
        try:
            self.buffer = idle.pop()
        except IndexError:
            try:
                self.buffer = allocate(device, size)
                pool.pinned_bytes += size
            except OutOfMemoryError:
                if mapped:
                    raise
                self.buffer = np.empty(size, np.uint8)  # which only costs time
        self.address = address_of(self.buffer)
        if self.buffer.base is not None:
            self._idle = idle

    def __del__(self) -> None:
        if self._idle is not None:
            self._idle.append(self.buffer)
