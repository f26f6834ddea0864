"""Borrows other libraries' device arrays, through DLPack or `__cuda_array_interface__`."""

import functools
import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ptxexpr.cuda import capture, discovery, dlpack, streams
from ptxexpr.cuda.array import DeviceArray
from ptxexpr.cuda.pointers import allocation_of
from ptxexpr.cuda.timeline import CALL
from ptxexpr.errors import DataError, InputTypeError, PtxExprError
from ptxexpr.util import forks
from ptxexpr.util.strided import STORAGE, Shape, View, dense_strides, extent, new_view

# Takes a device ordinal, and orders the call after the producer's pending writes to the array.
Wait: TypeAlias = Callable[[int], None]
# An array's metadata: the element type as `np.dtype` takes it, the shape, the strides in bytes
# (None if C-contiguous), the device ordinal, whether it is read-only, and how to wait for it.
Form: TypeAlias = tuple[Any, Shape, Shape | None, int, bool, Wait | None]
# A borrowed array: its address, its metadata, and the owner that keeps its memory alive.
BorrowedArray: TypeAlias = tuple[int, Form, object]
ArrayReader: TypeAlias = Callable[[Any, str], BorrowedArray | None]


class Getters(NamedTuple):
    """Reads an array's attributes without running Python code.

    It suits only types whose arrays keep the same memory for life.
    """

    address: Callable[[Any], int]
    form: Callable[[Any], Hashable]  # a key that determines the array's `Form`


_STORABLE = frozenset(STORAGE)
GETTERS: dict[type, Getters] = {}  # filled by `reader_for` as it meets array types


def borrow(value: object, label: str) -> View | None:
    """Return a validated view of a device array, ordered after pending writes; else None."""
    loan = reader_for(type(value))(value, label)
    return loan and view_of(loan, label)


def view_of(loan: BorrowedArray, label: str) -> View:
    """Do the rest of `borrow`, for what an `ArrayReader` has returned."""
    address, (element, shape, strides, device, read_only, wait), owner = loan
    dtype = _to_dtype(element, label)
    strides = strides or dense_strides(shape, dtype.itemsize)
    if math.gcd(address, *strides) % dtype.itemsize:
        raise DataError(f"{label} is not aligned to its {dtype} elements; pass a copy")
    take_loans(owner, (wait,), device)
    return new_view((address, dtype, shape, strides, device, owner, not read_only))


def take_loans(owner: object, waits: Iterable[Wait | None], ordinal: int) -> None:
    """Order the call after borrowed arrays' pending writes, and let a graph keep their owner."""
    for wait in waits:
        if wait:
            wait(ordinal)
    if (graph := CALL.get().capture) is not None:
        graph.held.append(owner)


def _reader_for(array_type: type) -> ArrayReader:
    """Return the function that describes arrays of this type.

    That function runs on every call, so it validates little.
    """
    if issubclass(array_type, DeviceArray):
        return _from_device_array
    if issubclass(array_type, np.ndarray):
        return lambda value, label: None
    if (cupy := forks.imported("cupy")) and issubclass(array_type, cupy.ndarray):
        form = attrgetter("dtype", "shape", "strides", "data.device_id")
        GETTERS[cupy.ndarray] = Getters(attrgetter("data.ptr"), form)
        return _cupy_reader(cupy)
    if (torch := forks.imported("torch")) and issubclass(array_type, torch.Tensor):
        return _torch_reader(torch)
    if not hasattr(array_type, "__dlpack_device__"):
        return _from_interface
    # JAX arrays are immutable, though their capsules lack the read-only flag.
    immutable = array_type.__module__.partition(".")[0] in ("jax", "jaxlib")
    return functools.partial(_from_dlpack, immutable=immutable)


reader_for: Callable[[type], ArrayReader] = functools.lru_cache(maxsize=64)(_reader_for)


def _from_device_array(value: DeviceArray, label: str) -> BorrowedArray:
    (address, dtype, shape, _, device, _, _), pointer = value._open(label)
    streams.acquire(pointer)
    return address, (dtype, shape, None, device, False, None), pointer


def _cupy_reader(cupy: Any) -> ArrayReader:
    """Read CuPy's attributes: its DLPack garbles negative strides, and its interface is slow."""

    def wait(ordinal: int) -> None:
        streams.wait_for(cupy.cuda.get_current_stream(ordinal).ptr, ordinal)

    def read(value: Any, label: str) -> BorrowedArray:
        memory, strides = value.data, None if value.flags.c_contiguous else value.strides
        return memory.ptr, (value.dtype, value.shape, strides, memory.device_id, False, wait), value

    return read


def _torch_reader(torch: Any) -> ArrayReader:
    """Read PyTorch's attributes: DLPack costs several small kernels, and drops a lazy negation."""
    dtypes = {getattr(torch, dtype.name, None): dtype for dtype in STORAGE}
    current_stream = capture.torch_stream(torch)

    def wait(ordinal: int) -> None:
        streams.wait_for(current_stream(ordinal), ordinal)

    def read(value: Any, label: str) -> BorrowedArray | None:
        if not value.is_cuda:
            return None
        if value.is_neg():
            raise InputTypeError(f"{label} is negated lazily; pass its .resolve_neg()")
        if (dtype := dtypes.get(value.dtype)) is None:
            raise _unsupported_dtype(value.dtype, label)
        try:
            address, shape, strides = value.data_ptr(), tuple(value.shape), None
            if not value.is_contiguous():
                strides = tuple([step * dtype.itemsize for step in value.stride()])
            if not (value.untyped_storage().data_ptr() or 0 in shape):
                raise RuntimeError("its storage has no memory")
        except RuntimeError as error:  # sparse, say
            raise InputTypeError(f"{label} is not a plain strided tensor: {error}") from None
        return (
            address,
            (dtype, shape, strides, value.get_device(), value.requires_grad, wait),
            value,
        )

    return read


def _from_dlpack(value: Any, label: str, *, immutable: bool = False) -> BorrowedArray | None:
    try:
        kind, ordinal = value.__dlpack_device__()
    except (BufferError, RuntimeError, TypeError, ValueError):  # it may still be a host array
        return None
    if kind not in (dlpack.CUDA, dlpack.CUDA_MANAGED):
        return None
    device = discovery.SYSTEM.device(ordinal)
    try:
        with device:
            tensor = dlpack.read(value, ordinal, device.stream())
    except PtxExprError:
        raise
    except (BufferError, NotImplementedError, RuntimeError, TypeError, ValueError) as error:
        raise InputTypeError(f"{label} cannot be read through DLPack: {error}") from error
    dtype, shape = _to_dtype(tensor.element, label), tensor.shape
    strides = None if tensor.strides == dense_strides(shape, dtype.itemsize) else tensor.strides
    form = dtype, shape, strides or None, ordinal, immutable or tensor.read_only, None
    streams.keep(owner := (tensor.capsule, value), ordinal)
    return tensor.address, form, owner


@dataclass(frozen=True)
class _StreamWait:
    """Waits for a producer's stream. Unlike closures, two for the same stream compare equal."""

    stream: int

    def __call__(self, ordinal: int) -> None:
        streams.wait_for(self.stream, ordinal)


def _from_interface(value: Any, label: str) -> BorrowedArray | None:
    interface = getattr(value, "__cuda_array_interface__", None)
    if interface is None:
        return None
    try:
        (address, read_only), element = interface["data"], interface["typestr"]
        address, shape = int(address or 0), tuple(map(int, interface["shape"]))
        given, stream = interface.get("strides"), interface.get("stream")
        strides = None if given is None else tuple(map(int, given))
        if min((address, *shape)) < 0 or (strides is not None and len(strides) != len(shape)):
            raise ValueError("its address, shape and strides make no array")
    except (KeyError, TypeError, ValueError) as error:
        raise InputTypeError(f"{label} has a broken __cuda_array_interface__: {error!r}") from None
    if interface.get("mask") is not None:
        raise InputTypeError(f"{label} is masked; fill the masked elements first")
    dtype, ordinal = _to_dtype(element, label), 0
    if 0 not in shape:  # the interface may be wrong, so check the address with the driver
        view = View(address, dtype, shape, strides or dense_strides(shape, dtype.itemsize), 0, None)
        ordinal = allocation_of(*extent(view), label).device
        streams.keep(value, ordinal)
    wait = None if stream is None else _StreamWait(streams.handle_of(stream))
    return address, (dtype, shape, strides, ordinal, bool(read_only), wait), value


def _to_dtype(element: Any, label: str) -> np.dtype[Any]:
    try:
        dtype: np.dtype[Any] = np.dtype(element)
    except TypeError:
        raise InputTypeError(f"{label} holds {element}, which NumPy does not know") from None
    if dtype not in _STORABLE:
        raise _unsupported_dtype(dtype, label)
    return dtype


def _unsupported_dtype(dtype: object, label: str) -> InputTypeError:
    return InputTypeError(
        f"{label} holds {dtype}; on the GPU a column must be a float16, float32, float64, "
        "integer or boolean array"
    )
