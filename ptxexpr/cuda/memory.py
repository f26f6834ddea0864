"""Defines owning pointers to device memory, and allocates arrays."""

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ptxexpr.cuda.device import Device
from ptxexpr.cuda.pointers import Allocation, allocation_of
from ptxexpr.errors import DataError, InputTypeError
from ptxexpr.util.strided import Shape, View, dense_strides

_BYTE = np.dtype(np.uint8)
_ALIGNMENT = 128  # bytes, a cache line: of each array within a joint allocation


class CuPtr:
    """A typed pointer to device memory, which is freed with the last reference to it.

    Its type keeps it apart from a host address; `int(ptr)` gives the bare number for C code.
    """

    __slots__ = ("__weakref__", "_address", "_device", "_dtype", "_shared", "_size")

    def __init__(self, device: Device, dtype: np.dtype[Any], count: int) -> None:
        self._device, self._dtype, self._size = device, dtype, (count or 1) * dtype.itemsize
        self._shared = False  # whether other code has the address, to use on streams of its own
        self._address = 0  # for `__del__`, should the next line fail
        self._address = device.allocator.allocate(self._size)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._address and not is_finalizing():
            device = self._device
            if self._shared:  # as cudaFree does, since another stream may still be using it
                device.release(device.driver.cuCtxSynchronize)
            if self._shared or not device.allocator.keep(self._size, self._address):
                device.release(device.allocator.free, self._size, self._address)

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
    return View(pointer._address, dtype, shape, strides, device.ordinal, pointer)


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
