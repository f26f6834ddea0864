"""The array that holds a result on the GPU."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ptxexpr.cuda.device import Device
from ptxexpr.cuda.memory import CuPtr, to_host
from ptxexpr.errors import InputTypeError
from ptxexpr.strided import Shape, View

DLPACK_CUDA = 2


class DeviceArray:
    """A C-ordered array in GPU memory, as `evaluate` returns for device data.

    It can be passed back in as data or as `out`. Other libraries take it without a copy, through
    their `from_dlpack`.
    """

    __slots__ = ("__weakref__", "_device", "_view")

    def __init__(self, device: Device, view: View) -> None:
        self._device, self._view = device, view

    @property
    def shape(self) -> Shape:
        return self._view.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._view.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def device(self) -> str:
        return f"cuda:{self._view.device}"

    @property
    def ptr(self) -> CuPtr:
        """The pointer that owns the memory."""
        assert isinstance(self._view.owner, CuPtr)
        return self._view.owner

    def to_numpy(self) -> NDArray[Any]:
        """A copy on the host."""
        with self._device:
            return to_host(self._device, self._view)

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (self._view.address if self.size else 0, False),
            "strides": None,
            "stream": None,  # every call that writes an array waits for its kernel
        }

    def __dlpack__(self, **options: Any) -> object:
        from cuda.core.utils import StridedMemoryView

        with self._device:
            return StridedMemoryView.from_cuda_array_interface(self, -1).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CUDA, self._view.device

    def __array__(self, *_: object, **__: object) -> NDArray[Any]:
        raise InputTypeError("a DeviceArray is in GPU memory; copy it with .to_numpy()")

    def __reduce__(self) -> Any:
        return self.ptr.__reduce__()  # which refuses

    def __len__(self) -> int:
        if not self.shape:
            raise InputTypeError("a 0-dimensional array has no length")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device={self.device!r})"
