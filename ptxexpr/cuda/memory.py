"""Defines owning pointers to device memory, and allocates arrays."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ptxexpr.cuda.allocator import Block
from ptxexpr.cuda.device import Device
from ptxexpr.cuda.pointers import Allocation, allocation_of
from ptxexpr.cuda.timeline import CALL, Timeline, Tracked, tick
from ptxexpr.errors import DataError, InputTypeError
from ptxexpr.util.strided import Shape, View, dense_strides, new_view

_BYTE = np.dtype(np.uint8)
_ALIGNMENT = 128  # bytes, a cache line: of each array within a joint allocation


class CuPtr(Tracked):
    """A typed pointer to device memory, which is freed with the last reference to it.

    Its type keeps it apart from a host address; `int(ptr)` gives the bare number for C code.
    """

    __slots__ = ("__weakref__", "_address", "_call", "_dtype", "_size")

    def __init__(self, device: Device, dtype: np.dtype[Any], count: int) -> None:
        self._address, self._shared = 0, False  # for `__del__`, should the allocation fail
        self._device, self._dtype, self._size = device, dtype, (count or 1) * dtype.itemsize
        self._consumers = ()
        self._call = call = CALL.get()
        timeline = device.timeline()
        if timeline.capture is None:
            self._users, self._ordered = ({}, ()) if call.wait else ({timeline: True}, (timeline,))
            self._address = device.allocator.allocate(self._size, timeline)
        else:  # a graph's own memory nodes would allow it only one executable, and no early read
            self._users, self._ordered = {timeline: True}, ()
            with device.private_stream(detached=True):
                self._address = device.allocator.allocate(self._size, device.timeline())
        if call.graph is not None:
            call.graph.held.append(self)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not self._address or is_finalizing():
            return
        device, consumers, known = self._device, self._consumers, self._users
        current = device.timeline()
        is_alone = len(known) == 1 and current in known if known else current is device.default
        if is_alone and not consumers and current.capture is None:
            block: Block = self._address, (current,), (), 0
        else:
            block = self._address, self._last_users(current), consumers, tick() if consumers else 0
        if self._shared or not device.allocator.keep(self._size, block):
            trim = not self._users and CALL.get().wait
            free = device.allocator.free
            device.dispose(
                functools.partial(free, self._size, block, shared=self._shared, trim=trim)
            )

    def _last_users(self, current: Timeline) -> tuple[Timeline, ...]:
        """Return the timelines that may have work on it. A graph that had any is gone by now."""
        default = self._device.default
        users = [each for each in (*self._users, *self._consumers) if each.capture is None]
        if not users and (current is default or self._call is not CALL.get()):
            users.append(default)  # where a call that does not wait leaves no trace
        if current is not default and current.capture is None:
            users.append(current)
        return (*dict.fromkeys(users or [default]),)

    @property
    def address(self) -> int:
        return self._address

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    def __int__(self) -> int:
        return self._address

    def __reduce__(self) -> Any:
        raise InputTypeError(
            "device memory cannot be pickled or copied; use DeviceArray.to_numpy()"
        )

    def __repr__(self) -> str:
        location = f"{self._address:#x} on cuda:{self._device.ordinal}"
        return f"<CuPtr to {self._dtype} at {location}>"

    def _check_alive(self, label: str) -> None:
        """Raise if the memory has been freed. Memory that this object owns cannot have been."""


class ForeignPtr(CuPtr):
    """Points to memory that other code allocated, and may free at any time."""

    __slots__ = ("_allocation", "_owner")

    def __init__(
        self, device: Device, view: View, allocation: Allocation | None, owner: object
    ) -> None:
        self._device, self._dtype, self._address = device, view.dtype, view.address
        self._size, self._shared = math.prod(view.shape) * view.dtype.itemsize, True
        self._allocation, self._owner = allocation, owner
        self._users, self._consumers, self._ordered = {}, (), ()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """Do nothing: the memory belongs to other code."""

    def _check_alive(self, label: str) -> None:
        if self._allocation is None:  # there are no elements
            return
        try:
            now = allocation_of(self._address, self._address + self._size, label)
        except DataError:
            now = None
        if now != self._allocation:
            raise DataError(
                f"{label} is at {self._address:#x}, which was freed after from_pointer wrapped "
                "it; pass what keeps it alive as owner="
            )


def allocate(device: Device, shape: Shape, dtype: np.dtype[Any]) -> View:
    """Allocate a C-contiguous array, owned by a `CuPtr`. Call it inside `with device:`."""
    pointer = CuPtr(device, dtype, math.prod(shape))
    strides = dense_strides(shape, dtype.itemsize)
    return new_view((pointer._address, dtype, shape, strides, device.ordinal, pointer, True))


def allocate_together(device: Device, *specs: tuple[Shape, np.dtype[Any]]) -> list[View]:
    """Allocate arrays of these (shape, dtype) pairs as parts of a single allocation."""
    offsets = [0]
    for shape, dtype in specs:
        offsets.append(
            offsets[-1] + -(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        )
    pointer = CuPtr(device, _BYTE, offsets[-1])
    return [
        View(
            pointer._address + offset,
            dtype,
            shape,
            dense_strides(shape, dtype.itemsize),
            device.ordinal,
            pointer,
        )
        for offset, (shape, dtype) in zip(offsets, specs, strict=False)
    ]


def zeros(device: Device, shape: Shape, dtype: np.dtype[Any]) -> View:
    return clear(device, allocate(device, shape, dtype))


def clear(device: Device, view: View) -> View:
    """Queue a memset to 0 of a contiguous array, whose size must be a multiple of 4 bytes."""
    device.driver.cuMemsetD32Async(view.address, 0, view.nbytes // 4, device.stream())
    return view
