"""Copies arrays between the host and a GPU. Every function needs `with device:`.

The driver copies ordinary memory through a buffer of its own, on one thread and at a fraction of
the bus's speed. So large copies go in pieces through our pinned buffers, on several threads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ptxexpr.cuda.device import Device
from ptxexpr.cuda.memory import allocate, allocate_together
from ptxexpr.cuda.pinned import Lease
from ptxexpr.cuda.timeline import CALL
from ptxexpr.jit.host_copies import submit_copy
from ptxexpr.jit.thread_pool import TaskGroup, fork_join
from ptxexpr.util.chunks import Chunks
from ptxexpr.util.strided import View, address_of, extent
from ptxexpr.util.tuning import TUNING

# A device address, and the host array whose elements lie there in C order.
Pair: TypeAlias = tuple[int, NDArray[Any]]

_SLOTS = 8  # pieces that are under way at once
_MAX_INLINE_BYTES = 2**16  # from ordinary memory, which the driver sends without waiting
_MIN_PARALLEL_BYTES = 2**19  # fewer do not repay waking a thread


class _Piece(NamedTuple):
    address: int  # on the device
    array: NDArray[Any]
    staged: NDArray[Any]  # a pinned buffer, in the array's shape
    lease: Lease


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
    """Queue the copies. The arrays may be changed at once, unless pinned in a call that waits."""
    timeline, wait = device.timeline(), CALL.get().wait
    if timeline.capture is not None:
        _freeze(device, pairs)
        return
    copy, stream = device.driver.cuMemcpyHtoDAsync, timeline.handle
    least: float = _MAX_INLINE_BYTES + 1
    if wait:
        is_large = sum(array.nbytes for _, array in pairs) >= TUNING.min_staged_bytes
        least = TUNING.min_staged_bytes // _SLOTS if is_large else math.inf
    large = []
    for address, array in pairs:
        if array.nbytes >= least:
            large.append((address, array))
        elif array.size:
            dense = np.ascontiguousarray(array) if wait else array.copy()
            copy(address, address_of(dense), dense.nbytes, stream)

    def send(group: TaskGroup, pieces: Sequence[_Piece]) -> None:
        tickets = [submit_copy(group, piece.staged, piece.array) for piece in pieces]
        try:
            for ticket, (address, array, _, lease) in zip(tickets, pieces, strict=True):
                group.wait(ticket)
                copy(address, lease.address, array.nbytes, stream)
        finally:
            device.keep([piece.lease for piece in pieces], stream)
        if wait:
            device.synchronize()

    if large:
        _stage(device, large, send)


def copy_within(device: Device, source: int, target: int, size: int) -> None:
    """Queue a copy of `size` bytes between disjoint device addresses."""
    if size:
        device.driver.cuMemcpyDtoDAsync(target, source, size, device.stream())


def _freeze(device: Device, pairs: Sequence[Pair]) -> None:
    """Upload now, and capture a copy from there, since the graph may change the target."""
    with device.private_stream(detached=True):
        frozen = to_device_together(device, *(array for _, array in pairs))
    for view, (address, _) in zip(frozen, pairs, strict=True):
        copy_within(device, view.address, address, view.nbytes)


def download(device: Device, address: int, array: NDArray[Any]) -> None:
    """Fill a host array of any strides, and wait for the copy."""
    device.check_uncaptured(waits=True)

    def fetch(start: int, address: int, size: int) -> None:
        try:
            device.driver.cuMemcpyDtoHAsync(start, address, size, device.stream())
        finally:
            device.synchronize()

    def receive(group: TaskGroup, pieces: Sequence[_Piece]) -> None:
        for address, part, staged, lease in pieces:
            fetch(lease.address, address, part.nbytes)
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
    """Cut the arrays into pieces, and call `move` with a few at a time."""
    pieces: list[_Piece] = []  # whose buffers must outlast the group's tasks, even after an error

    def move_all(group: TaskGroup) -> None:
        for address, array in pairs:
            array = np.atleast_1d(array)
            for chunk in Chunks(array.shape, TUNING.staging_slot_bytes // array.itemsize):
                if len(pieces) == _SLOTS:
                    move(group, pieces)
                    pieces.clear()
                on_device, part = address + chunk.first * array.itemsize, array[chunk.slices]
                lease = Lease(device, part.nbytes)
                staged = np.ndarray(chunk.shape, array.dtype, lease.buffer)
                pieces.append(_Piece(on_device, part, staged, lease))
        move(group, pieces)

    if sum(array.nbytes for _, array in pairs) < _MIN_PARALLEL_BYTES:
        move_all(TaskGroup())
    else:
        fork_join(move_all)
