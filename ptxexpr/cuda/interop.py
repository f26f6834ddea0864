"""Borrows other libraries' device arrays, through DLPack or `__cuda_array_interface__`."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from ptxexpr.cuda import discovery
from ptxexpr.cuda.array import DLPACK_CUDA, DeviceArray
from ptxexpr.cuda.driver import STREAM, DriverError
from ptxexpr.errors import DataError, InputTypeError
from ptxexpr.strided import STORAGE, Shape, View, dense_strides

# All that there is to an array but its address: the element type as `np.dtype` takes it, the
# shape, the strides in bytes (None if dense), the GPU, and whether it is read-only.
Form: TypeAlias = tuple[Any, Shape, Shape | None, int, bool]
# The address, the form, and what keeps the memory alive.
Loan: TypeAlias = tuple[int, Form, object]

_DLPACK_MANAGED = 13


def lend(value: object, label: str) -> Loan | None:
    """A device array as its library describes it, ordered after the work that fills it.

    None for anything else. This is on the path of every call, so the checks are left to `borrow`.
    """
    return _protocol(type(value))(value, label)  # type: ignore[arg-type]


def borrow(value: object, label: str) -> View | None:
    """A checked view of a device array; None for anything else."""
    if (loan := lend(value, label)) is None:
        return None
    address, (element, shape, strides, device, read_only), owner = loan
    try:
        dtype = np.dtype(element)
    except TypeError:
        raise InputTypeError(f"{label} holds {element}, which NumPy does not know") from None
    if dtype not in STORAGE:
        raise InputTypeError(
            f"{label} holds {dtype}; on the GPU a column must be a float16, float32, float64, "
            "integer or boolean array"
        )
    strides = strides or dense_strides(shape, dtype.itemsize)
    if math.gcd(address, *strides) % dtype.itemsize:
        raise DataError(f"{label} is not aligned to its {dtype} elements; pass a copy")
    return View(address, dtype, shape, strides, device, owner, not read_only)


@functools.lru_cache(maxsize=64)
def _protocol(kind: type) -> Callable[[Any, str], Loan | None]:
    if issubclass(kind, DeviceArray):
        return _own
    if issubclass(kind, np.ndarray):
        return lambda value, label: None
    if (cupy := sys.modules.get("cupy")) and issubclass(kind, cupy.ndarray):
        return functools.partial(_from_cupy, cupy.cuda.get_current_stream)
    return _from_dlpack if hasattr(kind, "__dlpack_device__") else _from_interface


def _own(value: DeviceArray, label: str) -> Loan:
    view = value._view
    return view.address, (view.dtype, view.shape, None, view.device, False), view.owner


def _from_cupy(current_stream: Callable[[int], Any], value: Any, label: str) -> Loan:
    """Directly: its DLPack export garbles negative strides, and its interface is slow to build."""
    memory = value.data
    ordinal = memory.device_id
    if stream := current_stream(ordinal).ptr:
        _wait_for(stream, ordinal)
    strides = None if value.flags.c_contiguous else value.strides
    return memory.ptr, (value.dtype, value.shape, strides, ordinal, False), value


def _from_dlpack(value: Any, label: str) -> Loan | None:
    try:
        kind, ordinal = value.__dlpack_device__()
    except (BufferError, TypeError, ValueError):  # a host array that DLPack cannot describe
        return None
    if kind not in (DLPACK_CUDA, _DLPACK_MANAGED):
        return None
    if getattr(value, "is_neg", bool)():  # PyTorch's lazy negation, which DLPack would drop
        raise InputTypeError(f"{label} is negated lazily; pass its .resolve_neg()")
    device = discovery.SYSTEM.device(ordinal)
    try:
        with device:
            memory = _memory_view().from_dlpack(value, STREAM)
        dtype, steps = memory.dtype, memory.strides
        strides = None
        if steps and steps != dense_strides(memory.shape, 1):
            strides = tuple([step * dtype.itemsize for step in steps])
    except (BufferError, NotImplementedError, RuntimeError, TypeError, ValueError) as error:
        raise InputTypeError(f"{label} cannot be read through DLPack: {error}") from error
    return memory.ptr, (dtype, memory.shape, strides, ordinal, memory.readonly), (memory, value)


@functools.cache
def _memory_view() -> Any:
    from cuda.core.utils import StridedMemoryView

    return StridedMemoryView


def _from_interface(value: Any, label: str) -> Loan | None:
    interface = getattr(value, "__cuda_array_interface__", None)
    if interface is None:
        return None
    if interface.get("mask") is not None:
        raise InputTypeError(f"{label} is masked; fill the masked elements first")
    address, read_only = interface["data"]
    shape, strides = tuple(interface["shape"]), interface.get("strides")
    ordinal = 0 if 0 in shape else _holder(address, label)
    if (stream := interface.get("stream")) not in (None, STREAM):
        _wait_for(stream, ordinal)
    form = interface["typestr"], shape, strides and tuple(strides), ordinal, read_only
    return address, form, value


def _wait_for(stream: int, ordinal: int) -> None:
    device = discovery.SYSTEM.device(ordinal)
    with device:
        device.driver.cuStreamSynchronize(stream)


def _holder(address: int, label: str) -> int:
    """The GPU whose memory this is."""
    driver = discovery.SYSTEM.driver()
    attribute = driver.bindings.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    try:
        return int(driver.cuPointerGetAttribute(attribute, address))
    except DriverError:
        raise DataError(f"{label} points to {address:#x}, which is not device memory") from None
