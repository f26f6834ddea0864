"""Asks what a bare address is, before anything follows it."""

import ctypes
import os
import sys
from typing import NamedTuple

from ptxexpr.cuda import discovery
from ptxexpr.errors import DataError

_ATTRIBUTES = "MEMORY_TYPE DEVICE_ORDINAL RANGE_START_ADDR RANGE_SIZE BUFFER_ID CONTEXT IS_MANAGED"
_HOST = 1


class Allocation(NamedTuple):
    device: int
    serial: int  # which no later allocation has, even at the same address
    pinned: bool  # whether it is host memory that a GPU can reach


def allocation_of(low: int, high: int, label: str) -> Allocation:
    """The live allocation that holds all of these bytes."""
    if not low:
        raise DataError(f"{label} is a null pointer")
    kind, ordinal, start, size, serial, context, managed = _ask(low)
    if not kind:
        what = "host memory" if is_readable(low) else "freed, or was never allocated"
        raise DataError(f"{label} points to {low:#x}, which is not device memory: it is {what}")
    # A range may be a reservation, of which only the beginning has memory.
    if high > start + size or not _ask(high - 1)[0]:
        has = f"only {start + size - low:,}" if high > start + size else "fewer"
        raise DataError(
            f"{label} is too small for its shape, which takes {high - low:,} bytes: its "
            f"allocation has {has} from {low:#x} on"
        )
    pinned = kind == _HOST and not managed
    if context and not (pinned or managed) and context != _primary_context(ordinal):
        raise DataError(
            f"{label} belongs to a CUDA context of its own; allocate it in the primary context, "
            "as cudaMalloc does"
        )
    return Allocation(max(ordinal, 0), serial, pinned)


def is_readable(address: int) -> bool:
    """Whether the host can read it. A write to a pipe reports what would be a fault for us."""
    if sys.platform == "win32":
        return not ctypes.windll.kernel32.IsBadReadPtr(ctypes.c_void_p(address), 1)
    ends = os.pipe()
    try:
        return os.write(ends[1], ctypes.c_char.from_address(address)) == 1
    except OSError:
        return False
    finally:
        for end in ends:
            os.close(end)


def _ask(address: int) -> list[int]:
    """The `_ATTRIBUTES`. The first is 0 for an address that the driver does not know."""
    driver = discovery.SYSTEM.driver()
    names = driver.bindings.CUpointer_attribute
    attributes = [getattr(names, f"CU_POINTER_ATTRIBUTE_{name}") for name in _ATTRIBUTES.split()]
    return list(map(int, driver.cuPointerGetAttributes(len(attributes), attributes, address)))


def _primary_context(ordinal: int) -> int:
    return int(discovery.SYSTEM.device(ordinal).context)
