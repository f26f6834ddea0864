"""Borrows other libraries' device arrays, through DLPack or `__cuda_array_interface__`."""

from typing import Any

import numpy as np

from ptxexpr.cuda import discovery
from ptxexpr.cuda.array import DeviceArray
from ptxexpr.cuda.driver import STREAM, DriverError
from ptxexpr.errors import DataError, InputTypeError
from ptxexpr.strided import STORAGE, View, dense_strides

_DLPACK_CUDA = (2, 13)  # device memory and managed memory


def borrow(value: Any, label: str) -> View | None:
    """A view of a device array, ordered after the work that fills it; None for anything else."""
    if isinstance(value, DeviceArray):
        return value._view
    if _dlpack_device(value) in _DLPACK_CUDA:
        view = _from_dlpack(value, label)
    elif (interface := getattr(value, "__cuda_array_interface__", None)) is not None:
        view = _from_interface(value, interface, label)
    else:
        return None
    if view.dtype not in STORAGE:
        raise InputTypeError(
            f"{label} holds {view.dtype}; on the GPU a column must be a float16, float32, float64, "
            "integer or boolean array"
        )
    if any(offset % view.dtype.itemsize for offset in (view.address, *view.strides)):
        raise DataError(f"{label} is not aligned to its {view.dtype} elements; pass a copy")
    return view


def _dlpack_device(value: Any) -> int | None:
    try:
        return int(value.__dlpack_device__()[0])
    except (AttributeError, BufferError, TypeError, ValueError):  # Arrow's, for one with nulls
        return None


def _from_dlpack(value: Any, label: str) -> View:
    discovery.SYSTEM.device(value.__dlpack_device__()[1])  # says what is missing, if anything is
    from cuda.core.utils import StridedMemoryView

    try:
        memory = StridedMemoryView.from_dlpack(value, STREAM)
        dtype, shape, steps = np.dtype(memory.dtype), memory.shape, memory.strides
    except (BufferError, NotImplementedError, RuntimeError, TypeError, ValueError) as error:
        raise InputTypeError(f"{label} cannot be read through DLPack: {error}") from error
    size = dtype.itemsize
    strides = dense_strides(shape, size) if steps is None else tuple([n * size for n in steps])
    return View(memory.ptr, dtype, shape, strides, memory.device_id, memory, not memory.readonly)


def _from_interface(value: Any, interface: dict[str, Any], label: str) -> View:
    if interface.get("mask") is not None:
        raise InputTypeError(f"{label} is masked; fill the masked elements first")
    dtype, shape = np.dtype(interface["typestr"]), tuple(interface["shape"])
    strides = tuple(interface.get("strides") or dense_strides(shape, dtype.itemsize))
    address, read_only = interface["data"]
    ordinal = 0 if 0 in shape else _holder(address, label)
    if (stream := interface.get("stream")) not in (None, STREAM):
        device = discovery.SYSTEM.device(ordinal)
        with device:
            device.driver.cuStreamSynchronize(stream)
    return View(address, dtype, shape, strides, ordinal, value, not read_only)


def _holder(address: int, label: str) -> int:
    """The GPU whose memory this is."""
    driver = discovery.SYSTEM.driver()
    attribute = driver.bindings.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    try:
        return int(driver.cuPointerGetAttribute(attribute, address))
    except DriverError:
        raise DataError(f"{label} points to {address:#x}, which is not device memory") from None
