"""Copies arrays between the host and a GPU. Every function needs `with device:`.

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
from ptxexpr.jit.host_copies import submit_copy
from ptxexpr.jit.thread_pool import TaskGroup, fork_join
from ptxexpr.util.chunks import Chunks
from ptxexpr.util.strided import View, address_of, bytes_at, extent
from ptxexpr.util.tuning import TUNING

# A device address, and the host array whose elements lie there in C order.
Pair: TypeAlias = tuple[int, NDArray[Any]]

_SLOTS = 8  # of a staging buffer: one for each piece that is under way
_MAX_IDLE_BUFFERS = 4  # that are kept for a device


class _Piece(NamedTuple):
    address: int  # on the device
    array: NDArray[Any]
    staged: NDArray[Any]  # a slot, in the array's shape
    pinned: int  # and its address


def to_device(device: Device, array: NDArray[Any]) -> View:
    """Return a dense copy of a host array on the device."""
    view = allocate(device, array.shape, array.dtype)
    upload(device, [(view.address, array)])
    return view


def to_device_together(device: Device, *arrays: NDArray[Any]) -> list[View]:
    """Return dense copies of host arrays, in one allocation on the device."""
    views = allocate_together(device, *((array.shape, array.dtype) for array in arrays))
    upload(device, [(view.address, array) for view, array in zip(views, arrays, strict=True)])
    return views


def to_host(device: Device, view: View) -> NDArray[Any]:
    """Return a host copy of a device array, with the same strides."""
    if 0 in view.shape:
        return np.empty(view.shape, view.dtype)
    low, high = extent(view)
    data = np.empty(high - low, np.uint8)
    download(device, low, data)
    return np.ndarray(view.shape, view.dtype, data, view.address - low, view.strides)


def upload(device: Device, pairs: Sequence[Pair]) -> None:
    """Queue the copies. The arrays may be freed at once, unless the caller has pinned them."""
    copy, stream = device.driver.cuMemcpyHtoDAsync, device.stream()
    staging = sum(array.nbytes for _, array in pairs) >= TUNING.min_staged_bytes
    large = []
    for address, array in pairs:
        if staging and array.nbytes >= TUNING.min_staged_bytes // _SLOTS:
            large.append((address, array))
        elif array.size:
            dense = np.ascontiguousarray(array)
            copy(address, address_of(dense), dense.nbytes, stream)

    def send(group: TaskGroup, pieces: Sequence[_Piece]) -> None:
        tickets = [submit_copy(group, piece.staged, piece.array) for piece in pieces]
        for ticket, (address, array, _, pinned) in zip(tickets, pieces, strict=True):
            group.wait(ticket)
            copy(address, pinned, array.nbytes, stream)
        device.synchronize()

    if large:
        _stage(device, large, send)


def download(device: Device, address: int, array: NDArray[Any]) -> None:
    """Fill a host array of any strides, and wait for the copy."""

    def fetch(start: int, address: int, size: int) -> None:
        try:
            device.driver.cuMemcpyDtoHAsync(start, address, size, device.stream())
        finally:
            device.synchronize()

    def receive(group: TaskGroup, pieces: Sequence[_Piece]) -> None:
        for address, part, staged, pinned in pieces:
            fetch(pinned, address, part.nbytes)
            submit_copy(group, part, staged)
        group.wait()

    if array.nbytes >= TUNING.min_staged_bytes:
        _stage(device, [(address, array)], receive)
    elif array.size:
        dense = array if array.flags.c_contiguous else np.empty(array.shape, array.dtype)
        fetch(address_of(dense), address, dense.nbytes)
        if dense is not array:
            np.copyto(array, dense)


def _stage(
    device: Device, pairs: Sequence[Pair], move: Callable[[TaskGroup, Sequence[_Piece]], None]
) -> None:
    """Cut the arrays into pieces, and call `move` with as many at a time as a buffer holds."""
    slot_bytes = TUNING.staging_slot_bytes
    idle = _idle_buffers(device, slot_bytes)
    try:
        buffer = idle.pop()
    except IndexError:
        buffer = _new_buffer(device)

    def move_all(group: TaskGroup) -> None:
        start, pieces = address_of(buffer), list[_Piece]()
        for address, array in pairs:
            array = np.atleast_1d(array)
            for chunk in Chunks(array.shape, slot_bytes // array.itemsize):
                if len(pieces) == _SLOTS:
                    move(group, pieces)
                    pieces = []
                offset, on_device = len(pieces) * slot_bytes, address + chunk.first * array.itemsize
                staged = np.ndarray(chunk.shape, array.dtype, buffer, offset)
                pieces.append(_Piece(on_device, array[chunk.slices], staged, start + offset))
        move(group, pieces)

    fork_join(move_all)
    idle.append(buffer)  # and not after an error, when the device may still be copying


@functools.cache
def _idle_buffers(device: Device, slot_bytes: int) -> collections.deque[NDArray[np.uint8]]:
    return collections.deque(maxlen=_MAX_IDLE_BUFFERS)


def _new_buffer(device: Device) -> NDArray[np.uint8]:
    size = _SLOTS * TUNING.staging_slot_bytes
    try:
        address = int(device.driver.cuMemHostAlloc(size, 0))
    except OutOfMemoryError:  # no more can be pinned, which only costs time
        return np.empty(size, np.uint8)
    buffer = bytes_at(address, size)
    weakref.finalize(buffer, device.release, device.driver.cuMemFreeHost, address).atexit = False
    return buffer
