"""Strided arrays in host or device memory, and the geometry that all engines share."""

import ctypes
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Shape: TypeAlias = tuple[int, ...]

# The element types that kernels read from device memory as they are.
STORAGE = tuple(
    np.dtype(code)
    for code in ["f4", "f8", "f2", "?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]
)
_word_at = ctypes.c_size_t.from_address

# Gathering a strided array costs about as much as sending this many times its bytes over the bus.
MAX_WASTE = 4


class View(NamedTuple):
    """An array in device memory, described as NumPy would. It keeps the memory's owner alive."""

    address: int
    dtype: np.dtype[Any]
    shape: Shape
    strides: Shape  # in bytes
    device: int
    owner: object
    writable: bool = True

    def __index__(self) -> int:
        """Stand for the address among a kernel's arguments."""
        return self.address

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def part(self, first: int, dtype: np.dtype[Any], length: int) -> "View":
        """View a dense array's memory, from element `first` on, as a vector of another type."""
        address = self.address + first * self.dtype.itemsize
        return new_view((address, dtype, (length,), (dtype.itemsize,), *self[4:]))


Array: TypeAlias = NDArray[Any] | View
# Makes one from a tuple of all its fields, in half the time of the constructor.
new_view: Callable[[tuple[Any, ...]], View] = functools.partial(tuple.__new__, View)
addresses: Callable[[Iterable[View]], Iterator[int]] = functools.partial(map, attrgetter("address"))


def address_of(array: Array) -> int:
    return array.address if isinstance(array, View) else host_address(array)


def host_address(array: NDArray[Any]) -> int:
    """Read the first field of the `PyArrayObject`, which is five times faster than `.ctypes`."""
    return _word_at(id(array) + object.__basicsize__).value


def device_of(array: Array) -> int | None:
    """Return the ordinal of the GPU that has the array, or None for the host."""
    return array.device if isinstance(array, View) else None


def is_aligned_as(array: Array, dtype: np.dtype[Any]) -> bool:
    """Tell whether it is a host array that native code can read as elements of this dtype."""
    return isinstance(array, np.ndarray) and array.dtype == dtype and array.flags.aligned


def converted(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return an aligned array of this dtype. Elements that broadcasting repeats are copied once."""
    if is_aligned_as(array, dtype):
        return array
    distinct = array[..., *(slice(None if stride else 1) for stride in array.strides)]
    with np.errstate(all="ignore"):
        return np.broadcast_to(distinct.astype(dtype), array.shape)


def bytes_at(address: int, size: int, owner: object = None) -> NDArray[np.uint8]:
    """View host memory as an array, which keeps `owner` alive."""
    interface = {"version": 3, "typestr": "|u1", "shape": (size,), "data": (address, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


def with_leading_axis(array: Array) -> Array:
    if isinstance(array, View):
        address, dtype, shape, strides, device, owner, writable = array
        return new_view((address, dtype, (1, *shape), (0, *strides), device, owner, writable))
    return array[None]


def without_leading_axis(array: Array) -> Array:
    """Return `array[0]`."""
    if isinstance(array, View):
        address, dtype, shape, strides, device, owner, writable = array
        return new_view((address, dtype, shape[1:], strides[1:], device, owner, writable))
    return array[0, ...]


def unstack(array: Array) -> list[Array]:
    """Return `array[0]`, `array[1]` and so on."""
    if not isinstance(array, View):
        return [array[i, ...] for i in range(len(array))]
    address, dtype, shape, strides = array[:4]
    form = (dtype, shape[1:], strides[1:], *array[4:])
    return [new_view((address + i * strides[0], *form)) for i in range(shape[0])]


def reshaped(array: Array, shape: Shape) -> Array:
    """Return a dense array in another shape."""
    if isinstance(array, View):
        address, dtype, _, _, device, owner, writable = array
        strides = dense_strides(shape, dtype.itemsize)
        return new_view((address, dtype, shape, strides, device, owner, writable))
    return array.reshape(shape)


def block_part(block: Array, first: int, shape: Shape) -> Array:
    """View a dense array's elements, from number `first` on, as a dense array of this shape."""
    if isinstance(block, View):
        address, dtype, _, _, device, owner, writable = block
        address, strides = address + first * dtype.itemsize, dense_strides(shape, dtype.itemsize)
        return new_view((address, dtype, shape, strides, device, owner, writable))
    return block.reshape(-1)[first : first + math.prod(shape)].reshape(shape)


@functools.lru_cache(maxsize=256)
def dense_strides(shape: Shape, itemsize: int) -> Shape:
    """Return the strides of a C-ordered array."""
    strides: Shape = ()
    for length in reversed(shape):
        strides = (itemsize, *strides)
        itemsize *= length
    return strides


def is_dense(array: Array) -> bool:
    wanted = dense_strides(array.shape, array.dtype.itemsize)
    return array.strides == wanted or all(
        length == 1 or a == b
        for length, a, b in zip(array.shape, array.strides, wanted, strict=True)
    )


def extent(array: Array) -> tuple[int, int]:
    """Return the address of a non-empty array's lowest byte, and the one past its highest."""
    low = high = address_of(array)
    for length, stride in zip(array.shape, array.strides, strict=True):
        if stride < 0:
            low += (length - 1) * stride
        else:
            high += (length - 1) * stride
    return low, high + array.dtype.itemsize


def may_overlap(array: Array, others: Sequence[Array]) -> bool:
    low, high = extent(array)
    return any(low < stop and start < high for start, stop in map(extent, others))


def collapse(shape: Shape, arrays: Sequence[Array]) -> tuple[Shape, list[Shape]]:
    """Find the fewest axes that walk `shape` in C order, and each array's strides along them.

    The arrays are broadcast to `shape`. There is always at least one axis.
    """
    if len(shape) == 1:
        return shape, [array.strides if array.shape == shape else (0,) for array in arrays]

    lengths: list[int] = []
    axes: list[list[int]] = []
    for axis, length in enumerate(shape, start=-len(shape)):
        if length == 1:
            continue
        strides = [
            array.strides[axis] if len(array.shape) >= -axis and array.shape[axis] > 1 else 0
            for array in arrays
        ]
        if axes and axes[-1] == [stride * length for stride in strides]:
            length *= lengths.pop()
            axes.pop()
        lengths.append(length)
        axes.append(strides)
    if not lengths:
        return (1,), [(0,)] * len(arrays)
    return tuple(lengths), list(zip(*axes, strict=True))
