"""Defines `DeviceArray`, which holds a result on the GPU or wraps memory that C code allocated."""

import ctypes
import math
import operator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ptxexpr import options
from ptxexpr.cuda import discovery, dlpack, exports, mapped
from ptxexpr.cuda.copies import download
from ptxexpr.cuda.device import Device
from ptxexpr.cuda.memory import CuPtr, ForeignPtr
from ptxexpr.cuda.pointers import allocation_of
from ptxexpr.errors import (
    ClosedError,
    DataError,
    InputTypeError,
    OptionError,
    PtxExprError,
    host_memory,
)
from ptxexpr.util import forks
from ptxexpr.util.strided import STORAGE, Shape, View, dense_strides

_LABEL = "the DeviceArray"
_MAX_PRINTED_BYTES = 2**16  # that are downloaded in one piece, only for most to be left out


class DeviceArray:
    """A C-ordered array in GPU memory, as `evaluate` returns for device data.

    It can be passed back in as data or as `out`. Other libraries take it without a copy, and
    their views keep its memory alive. If queued work is still to fill it, readers follow that.
    """

    __slots__ = ("__weakref__", "_exported", "_view")

    def __init__(self, view: View) -> None:
        if type(view) is not View:
            raise InputTypeError("a DeviceArray comes from a call or from DeviceArray.from_pointer")
        self._view = view  # its owner is a CuPtr, or None once the array is closed

    @classmethod
    def from_pointer(
        cls,
        address: object,
        shape: object,
        dtype: DTypeLike,
        owner: object = None,
        *,
        device: str | None = None,
    ) -> "DeviceArray":
        """Wraps C-ordered device memory that other code allocated. It is never freed here.

        Args:
            address: An integer or a ctypes pointer, as from cudaMalloc.
            shape: A length, or a tuple of them.
            dtype: A float, integer or boolean type.
            owner: Anything. It is kept alive for as long as the array or a view of it is.
            device: Such as "cuda:1", to refuse memory on any other GPU.

        Raises:
            PtxExprError: If the pointer is null, misaligned, freed, of the host or of another
                device, or its allocation is too small for the shape.
        """
        start, lengths, element = _to_address(address), _to_shape(shape), _to_dtype(dtype)
        spec = options.check_device(device) or options.DeviceSpec("cuda")
        if spec.kind == "cpu":
            raise OptionError("a DeviceArray is on a GPU; np.ctypeslib.as_array wraps host memory")
        size, allocation, ordinal = math.prod(lengths) * element.itemsize, None, spec.ordinal or 0
        if size:
            allocation = allocation_of(start, start + size, "the pointer")
            if allocation.pinned:
                raise DataError(f"the pointer {start:#x} is to pinned host memory, not to a GPU's")
            if start % element.itemsize:
                raise DataError(
                    f"the pointer {start:#x} is misaligned: {element} needs a multiple of "
                    f"{element.itemsize}"
                )
            if spec.ordinal not in (None, ordinal := allocation.device):
                raise DataError(f"the pointer is on another device: cuda:{ordinal}, not {spec}")
        view = View(
            start, element, lengths, dense_strides(lengths, element.itemsize), ordinal, None
        )
        pointer = ForeignPtr(discovery.SYSTEM.device(ordinal), view, allocation, (owner, address))
        return cls(view._replace(owner=pointer))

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
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def device(self) -> str:
        return f"cuda:{self._view.device}"

    @property
    def ptr(self) -> CuPtr:
        """Return the pointer, which keeps the memory alive. This waits for queued work on it."""
        view, pointer = self._open(_LABEL)
        exports.by_address(pointer)
        if view.address != pointer.address:  # as it is a part of an allocation
            return ForeignPtr(pointer._device, view, None, pointer)
        return pointer

    def to_numpy(self) -> NDArray[Any]:
        """Wait for the array, and copy it to the host."""
        view, pointer = self._open(_LABEL)
        with host_memory(), pointer._device:
            exports.to_host(pointer)
            download(pointer._device, view.address, result := np.empty(view.shape, view.dtype))
        mapped.raise_fault(pointer._device)
        return result

    def tolist(self) -> Any:
        """Return the values as nested lists, or as a number if it has no axis."""
        return self.to_numpy().tolist()

    def item(self) -> Any:
        """Return its only element as a Python number."""
        return self._single(DataError).item()

    def __float__(self) -> float:
        return float(self._single(InputTypeError))

    def __int__(self) -> int:
        return int(self._single(InputTypeError))

    def __bool__(self) -> bool:
        return bool(self._single(DataError))

    def __eq__(self, other: object) -> bool:
        """Refuse a number, as comparing identities would call every loss unequal to it."""
        if isinstance(other, int | float):
            raise InputTypeError("a DeviceArray is in GPU memory; compare .item() or .to_numpy()")
        return NotImplemented

    __hash__ = object.__hash__

    def close(self) -> None:
        """Release the memory, which is freed once no view or pointer refers to it either.

        Views made from `__cuda_array_interface__` cannot be counted, so once that has been read,
        the memory lasts as long as this object.
        """
        self._view = self._view._replace(owner=None)

    def __enter__(self) -> "DeviceArray":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        view, pointer = self._open(_LABEL)
        # A consumer of this interface references only this object, so keep the memory past `close`.
        self._exported = pointer
        return {
            "version": 3,
            "shape": view.shape,
            "typestr": view.dtype.str,
            "data": (view.address if self.size else 0, False),
            "strides": None,
            "stream": exports.by_interface(pointer),
        }

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """Export the array without a copy. The consumer's `stream` waits for queued work on it."""
        view, pointer = self._open(_LABEL)
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError(
                f"a DeviceArray is exported only in place, on {self.device}; copy the view that "
                "you get, or use .to_numpy()"
            )
        exports.by_dlpack(pointer, stream)
        return dlpack.export(view, max_version)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._view.device

    def __jax_array__(self) -> Any:
        """Convert by DLPack, since JAX would use the interface and not keep this array alive."""
        return forks.load("jax.dlpack").from_dlpack(self)

    def __array__(self, *_: object, **__: object) -> NDArray[Any]:
        raise InputTypeError("a DeviceArray is in GPU memory; copy it with .to_numpy()")

    def __reduce__(self) -> Any:
        return self._open(_LABEL)[1].__reduce__()  # CuPtr raises

    def __len__(self) -> int:
        if not self.shape:
            raise InputTypeError("a 0-dimensional array has no length")
        return self.shape[0]

    def __repr__(self) -> str:
        details = f"dtype={self.dtype}, device={self.device!r}"
        if (shown := self._shown()) is None:
            state = ", closed" if self._view.owner is None else ""
            return f"DeviceArray(shape={self.shape}, {details}{state})"
        if self._is_long() or (self.ndim > 1 and not self.size):
            details = f"shape={self.shape}, {details}"
        return f"DeviceArray({self._text(shown, ', ', 'DeviceArray(')}, {details})"

    def __str__(self) -> str:
        if (shown := self._shown()) is None:
            return repr(self)
        return self._text(shown, " ", "") if self.shape else str(shown)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec and not self.shape else super().__format__(spec)

    def _single(self, error: type[PtxExprError]) -> NDArray[Any]:
        if self.size != 1:
            raise error(f"an array of shape {self.shape} is not one number; use .to_numpy()")
        return self.to_numpy().reshape(())

    def _is_long(self) -> bool:
        return bool(self.size > np.get_printoptions()["threshold"])

    def _text(self, shown: NDArray[Any], separator: str, prefix: str) -> str:
        threshold = 0 if self._is_long() else None
        return np.array2string(shown, separator=separator, prefix=prefix, threshold=threshold)

    def _shown(self) -> NDArray[Any] | None:
        """Download what NumPy would print, and leave any fault. Return None if that cannot be."""
        edge = np.get_printoptions()["edgeitems"] if self._is_long() else self.size
        try:
            view, pointer = self._open(_LABEL)
            with pointer._device:
                exports.to_host(pointer)
                return _corners(pointer._device, view, edge)
        except PtxExprError:
            return None

    def _open(self, label: str) -> tuple[View, CuPtr]:
        """Return the view and its pointer, which keep the memory even if a thread calls `close`."""
        view = self._view
        if not isinstance(pointer := view.owner, CuPtr):
            raise ClosedError(f"{label} was closed, and its memory is gone")
        pointer._check_alive(label)
        return view, pointer


def _corners(device: Device, view: View, edge: int) -> NDArray[Any]:
    """Download a dense array, with each long axis cut to its ends and one element between them."""
    kept = [
        range(length) if length <= 2 * edge else [*range(edge + 1), *range(length - edge, length)]
        for length in view.shape
    ]
    if view.nbytes <= _MAX_PRINTED_BYTES or max(view.shape) <= 2 * edge:
        download(device, view.address, whole := np.empty(view.shape, view.dtype))
        return whole[np.ix_(*kept)] if whole.size and kept else whole
    first = view._replace(shape=view.shape[1:], strides=view.strides[1:])
    parts = [first._replace(address=view.address + i * view.strides[0]) for i in kept[0]]
    return np.stack([_corners(device, part, edge) for part in parts])


def _to_address(address: Any) -> int:
    if isinstance(address, ctypes.c_void_p | ctypes._Pointer):
        address = ctypes.cast(address, ctypes.c_void_p).value
    if isinstance(address, ctypes.c_uint64 | ctypes.c_int64):
        address = address.value
    if address is None:  # as ctypes gives a null pointer
        return 0
    if isinstance(address, CuPtr) or type(address).__name__ == "CUdeviceptr":
        return int(address)
    if isinstance(address, bool) or not isinstance(address, int | np.integer):
        kind = type(address).__name__
        raise InputTypeError(f"the address must be an integer or a ctypes pointer, not a {kind}")
    if not 0 <= address < 2**63:
        raise DataError(
            f"{address:#x} is no address; if ctypes returned it, set the function's restype to "
            "ctypes.c_void_p"
        )
    return int(address)


def _to_shape(shape: Any) -> Shape:
    try:
        lengths = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    except TypeError:
        raise InputTypeError(f"shape must be a length or a tuple of them, not {shape!r}") from None
    if min(lengths, default=0) < 0:
        raise DataError(f"the shape {lengths} has a negative length")
    if len(lengths) > 64 or math.prod(filter(None, lengths)) >= 2**60:  # as for NumPy
        raise DataError(f"no array can have the shape {lengths}")
    return lengths


def _to_dtype(dtype: Any) -> np.dtype[Any]:
    try:
        return STORAGE[STORAGE.index(options.to_dtype(object if dtype is None else dtype))]
    except (SyntaxError, TypeError, ValueError):
        raise OptionError(f"dtype must be a float, integer or boolean, not {dtype!r}") from None
