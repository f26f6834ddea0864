"""Validates raw addresses before anything dereferences them."""

import ctypes
import os
import sys
from typing import NamedTuple

from ptxexpr.cuda import discovery
from ptxexpr.errors import DataError

_ATTRIBUTES = "MEMORY_TYPE DEVICE_ORDINAL RANGE_START_ADDR RANGE_SIZE BUFFER_ID CONTEXT IS_MANAGED"
_MEMORYTYPE_HOST = 1


class Allocation(NamedTuple):
    device: int
    buffer_id: int  # unique: a later allocation at the same address has another
    pinned: bool  # whether it is page-locked host memory


def allocation_of(low: int, high: int, label: str) -> Allocation:
    """Return the live allocation that contains the bytes [low, high), or raise a DataError."""
    if not low:
        raise DataError(f"{label} is a null pointer")
    kind, ordinal, start, size, buffer_id, context, managed = _pointer_attributes(low)
    if not kind:
        what = "host memory" if is_readable(low) else "freed, or was never allocated"
        raise DataError(f"{label} points to {low:#x}, which is not device memory: it is {what}")
    # The range may be a virtual address reservation that is only partly mapped.
    if high > start + size or not _pointer_attributes(high - 1)[0]:
        has = f"only {start + size - low:,}" if high > start + size else "fewer"
        raise DataError(
            f"{label} is too small for its shape, which takes {high - low:,} bytes: its "
            f"allocation has {has} from {low:#x} on"
        )
    pinned = kind == _MEMORYTYPE_HOST and not managed
    if context and not (pinned or managed) and context != _primary_context(ordinal):
        raise DataError(
            f"{label} belongs to a CUDA context of its own; allocate it in the primary context, "
            "as cudaMalloc does"
        )
    return Allocation(max(ordinal, 0), buffer_id, pinned)


def is_readable(address: int) -> bool:
    """Return whether the host can read an address, without risking a segmentation fault.

    Writing from a bad address to a pipe fails with EFAULT instead.
    """
    if sys.platform == "win32":
        return not ctypes.windll.kernel32.IsBadReadPtr(ctypes.c_void_p(address), 1)
    pipe = os.pipe()
    try:
        return os.write(pipe[1], ctypes.c_char.from_address(address)) == 1
    except OSError:
        return False
    finally:
        for end in pipe:
            os.close(end)


def _pointer_attributes(address: int) -> list[int]:
    """Return the values of `_ATTRIBUTES`. The first is 0 for an address unknown to the driver."""
    driver = discovery.SYSTEM.driver()
    names = driver.bindings.CUpointer_attribute
    attributes = [getattr(names, f"CU_POINTER_ATTRIBUTE_{name}") for name in _ATTRIBUTES.split()]
    return list(map(int, driver.cuPointerGetAttributes(len(attributes), attributes, address)))


def _primary_context(ordinal: int) -> int:
    return int(discovery.SYSTEM.device(ordinal).context)
