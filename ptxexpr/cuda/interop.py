"""Borrows other libraries' device arrays, through DLPack or `__cuda_array_interface__`."""

import functools
import math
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
    # CuPy's DLPack export garbles negative strides.
    if any(base.__module__.partition(".")[0] == "cupy" for base in kind.__mro__):
        return _from_interface
    return _from_dlpack if hasattr(kind, "__dlpack_device__") else _from_interface


def _own(value: DeviceArray, label: str) -> Loan:
    view = value._view
    return view.address, (view.dtype, view.shape, None, view.device, False), view.owner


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
    if hasattr(value, "__dlpack_device__"):
        ordinal = value.__dlpack_device__()[1]
    else:
        ordinal = 0 if 0 in shape else _holder(address, label)
    if (stream := interface.get("stream")) not in (None, STREAM):
        device = discovery.SYSTEM.device(ordinal)
        with device:
            device.driver.cuStreamSynchronize(stream)
    form = interface["typestr"], shape, strides and tuple(strides), ordinal, read_only
    return address, form, value


def _holder(address: int, label: str) -> int:
    """The GPU whose memory this is."""
    driver = discovery.SYSTEM.driver()
    attribute = driver.bindings.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    try:
        return int(driver.cuPointerGetAttribute(attribute, address))
    except DriverError:
        raise DataError(f"{label} points to {address:#x}, which is not device memory") from None
