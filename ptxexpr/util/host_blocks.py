"""Recycles the large host blocks that each generation of a search allocates.

`malloc` may give such a block back to the system, and in a virtual machine the page faults of a new
one take longer than filling it does.
"""

import collections
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from ptxexpr.util.strided import bytes_at, host_address

_MIN_BYTES, _MAX_BYTES = 2**18, 2**24
_MAX_IDLE = 2  # of each size, which is a power of 2. So less than 64 MiB is kept.

# Finalisers change these from any thread at any time, so each step is one atomic operation.
_idle = {
    2**bits: collections.deque[NDArray[np.uint8]](maxlen=_MAX_IDLE)
    for bits in range(_MIN_BYTES.bit_length() - 1, _MAX_BYTES.bit_length())
}


class _Lease:
    """Holds a block for as long as any array views it."""

    def __init__(self, size: int) -> None:
        self._idle = _idle[size]
        try:
            self.block = self._idle.pop()
        except IndexError:
            self.block = np.empty(size, np.uint8)

    def __del__(self) -> None:
        with suppress(AttributeError):  # if the allocation failed
            self._idle.append(self.block)


def empty(size: int) -> NDArray[np.uint8]:
    """Allocate so many uninitialised bytes."""
    if not _MIN_BYTES <= size <= _MAX_BYTES:
        return np.empty(size, np.uint8)
    lease = _Lease(1 << (size - 1).bit_length())
    return bytes_at(host_address(lease.block), size, lease)
