"""Copies between the host and a GPU. All need `with device:`.

The driver copies ordinary memory through a buffer of its own, on one thread and at a fraction of
the bus's speed. So large copies go in pieces through our pinned buffers, on several threads.
"""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ptxexpr.cuda.device import Device
from ptxexpr.cuda.memory import allocate, allocate_together
from ptxexpr.errors import OutOfMemoryError
from ptxexpr.jit import crew
from ptxexpr.util.chunks import Chunks
from ptxexpr.util.strided import View, address_of, bytes_at, extent

# A device address, and the host array whose elements lie there in C order.
Pair: TypeAlias = tuple[int, NDArray[Any]]

# Less than this is sooner copied by the driver than by threads that must be woken.
_LEAST_STAGED = 6 * 2**20
# A buffer has a slot for each piece that is under way.
_SLOT_BYTES, _SLOTS, _MOST_BUFFERS = 2**22, 8, 4


class _Piece(NamedTuple):
    address: int  # on the device
    array: NDArray[Any]
    staged: NDArray[Any]  # a slot, in the array's shape
    pinned: int  # and its address


def to_device(device: Device, array: NDArray[Any]) -> View:
    """A dense copy of a host array."""
    view = allocate(device, array.shape, array.dtype)
    upload(device, [(view.address, array)])
    return view


def to_device_together(device: Device, *arrays: NDArray[Any]) -> list[View]:
    views = allocate_together(device, *((array.shape, array.dtype) for array in arrays))
    upload(device, [(view.address, array) for view, array in zip(views, arrays, strict=True)])
    return views


def to_host(device: Device, view: View) -> NDArray[Any]:
    """A copy with the same strides."""
    if 0 in view.shape:
        return np.empty(view.shape, view.dtype)
    low, high = extent(view)
    data = np.empty(high - low, np.uint8)
    download(device, low, data)
    return np.ndarray(view.shape, view.dtype, data, view.address - low, view.strides)


def upload(device: Device, pairs: Sequence[Pair]) -> None:
    """Queues the copies. Arrays may be let go at once, but for any that the caller has pinned."""
    copy, stream = device.driver.cuMemcpyHtoDAsync, device.stream()
    staging = sum(array.nbytes for _, array in pairs) >= _LEAST_STAGED
    large = []
    for address, array in pairs:
        if staging and array.nbytes >= _LEAST_STAGED // _SLOTS:
            large.append((address, array))
        elif array.size:
            dense = np.ascontiguousarray(array)
            copy(address, address_of(dense), dense.nbytes, stream)

    def send(workers: crew.Crew, pieces: Sequence[_Piece]) -> None:
        tickets = [workers.copy(piece.staged, piece.array) for piece in pieces]
        for ticket, (address, array, _, pinned) in zip(tickets, pieces, strict=True):
            workers.wait(ticket)
            copy(address, pinned, array.nbytes, stream)
        device.synchronize()

    if large:
        _stage(device, large, send)


def download(device: Device, address: int, array: NDArray[Any]) -> None:
    """Fills a host array of any strides, and waits for that."""

    def fetch(start: int, address: int, size: int) -> None:
        try:
            device.driver.cuMemcpyDtoHAsync(start, address, size, device.stream())
        finally:
            device.synchronize()

    def receive(workers: crew.Crew, pieces: Sequence[_Piece]) -> None:
        for address, part, staged, pinned in pieces:
            fetch(pinned, address, part.nbytes)
            workers.copy(part, staged)
        workers.wait()

    if array.nbytes >= _LEAST_STAGED:
        _stage(device, [(address, array)], receive)
    elif array.size:
        dense = array if array.flags.c_contiguous else np.empty(array.shape, array.dtype)
        fetch(address_of(dense), address, dense.nbytes)
        if dense is not array:
            np.copyto(array, dense)


def _stage(
    device: Device, pairs: Sequence[Pair], move: Callable[[crew.Crew, Sequence[_Piece]], None]
) -> None:
    """Calls `move` with a bufferful of pieces at a time."""
    idle = _idle_buffers(device)
    try:
        buffer = idle.pop()
    except IndexError:
        buffer = _new_buffer(device)
    start, pieces = address_of(buffer), list[_Piece]()
    with crew.hired() as workers:
        for address, array in pairs:
            array = np.atleast_1d(array)
            for box in Chunks(array.shape, _SLOT_BYTES // array.itemsize):
                if len(pieces) == _SLOTS:
                    move(workers, pieces)
                    pieces = []
                offset, there = len(pieces) * _SLOT_BYTES, address + box.first * array.itemsize
                staged = np.ndarray(box.shape, array.dtype, buffer, offset)
                pieces.append(_Piece(there, array[box.slices], staged, start + offset))
        move(workers, pieces)
    idle.append(buffer)  # and not after an error, when a copy may still be under way


@functools.cache
def _idle_buffers(device: Device) -> collections.deque[NDArray[np.uint8]]:
    return collections.deque(maxlen=_MOST_BUFFERS)


def _new_buffer(device: Device) -> NDArray[np.uint8]:
    size = _SLOTS * _SLOT_BYTES
    try:
        address = int(device.driver.cuMemHostAlloc(size, 0))
    except OutOfMemoryError:  # no more can be pinned, which only costs time
        return np.empty(size, np.uint8)
    buffer = bytes_at(address, size)
    weakref.finalize(buffer, device.release, device.driver.cuMemFreeHost, address).atexit = False
    return buffer
