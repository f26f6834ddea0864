"""Owned device memory, and copies to and from the host. All need `with device:`."""

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ptxexpr.cuda.device import Device
from ptxexpr.errors import InputTypeError
from ptxexpr.strided import Shape, View, dense_strides, extent


class CuPtr:
    """A typed pointer to device memory, which is freed with the last reference to it.

    Its type keeps it apart from a host address; `int(ptr)` gives the bare number for C code.
    """

    __slots__ = ("__weakref__", "_address", "_device", "_dtype", "_size")

    def __init__(self, device: Device, dtype: np.dtype[Any], count: int) -> None:
        self._device, self._dtype, self._size = device, dtype, max(count, 1) * dtype.itemsize
        self._address = 0  # for `__del__`, should the next line fail
        self._address = device.allocator.allocate(self._size)

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        allocator = self._device.allocator
        if self._address and not exiting() and not allocator.keep(self._size, self._address):
            self._device.release(allocator.free, self._size, self._address)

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
        place = f"{self._address:#x} on cuda:{self._device.ordinal}"
        return f"<CuPtr to {self._dtype} at {place}>"


def allocate(device: Device, shape: Shape, dtype: np.dtype[Any]) -> View:
    """A new dense array, whose owner is a `CuPtr`."""
    pointer = CuPtr(device, dtype, math.prod(shape))
    strides = dense_strides(shape, dtype.itemsize)
    return View(pointer.address, dtype, shape, strides, device.ordinal, pointer)


def to_device(device: Device, array: NDArray[Any]) -> View:
    """A dense copy of a host array."""
    array = np.asarray(array, order="C")
    view = allocate(device, array.shape, array.dtype)
    upload(device, view.address, array.ctypes.data, array.nbytes)
    return view


def upload(device: Device, to: int, host_address: int, size: int) -> None:
    if size:
        device.driver.cuMemcpyHtoD(to, host_address, size)


def download(device: Device, into: NDArray[Any], address: int) -> None:
    """Fills a contiguous host array."""
    if into.size:
        device.driver.cuMemcpyDtoH(into.ctypes.data, address, into.nbytes)


def to_host(device: Device, view: View) -> NDArray[Any]:
    """A copy with the same strides."""
    if 0 in view.shape:
        return np.empty(view.shape, view.dtype)
    low, high = extent(view)
    data = np.empty(high - low, np.uint8)
    download(device, data, low)
    return np.ndarray(view.shape, view.dtype, data, view.address - low, view.strides)
