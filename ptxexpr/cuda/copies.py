"""Copies between the host and a GPU. All need `with device:`.

The driver copies ordinary memory through a buffer of its own, on one thread and at a fraction of
the bus's speed. So large copies go in pieces through our pinned buffers, on several threads.
"""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ptxexpr.boxes import Boxes
from ptxexpr.cuda.device import Device
from ptxexpr.cuda.memory import allocate
from ptxexpr.errors import OutOfMemoryError
from ptxexpr.jit.threads import share
from ptxexpr.strided import View, address_of, bytes_at, extent

# A device address, and the host array whose elements lie there in C order.
Pair: TypeAlias = tuple[int, NDArray[Any]]

# From `python -m benchmarks.runtime`: less than this is not worth waking a thread for.
_LEAST_STAGED, _LEAST_PIECE = 2**21, 2**19
_BUFFER_BYTES, _MOST_BUFFERS, _MOST_THREADS = 2**22, 24, 8


def to_device(device: Device, array: NDArray[Any]) -> View:
    """A dense copy of a host array."""
    view = allocate(device, array.shape, array.dtype)
    upload(device, [(view.address, array)])
    return view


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
    driver, stream = device.driver, device.stream()
    if sum(array.nbytes for _, array in pairs) < _LEAST_STAGED:
        for address, array in pairs:
            if array.size:
                dense = np.ascontiguousarray(array)
                driver.cuMemcpyHtoDAsync(address, address_of(dense), dense.nbytes, stream)
        return

    def move(address: int, piece: NDArray[Any], staged: NDArray[Any], pinned: int) -> None:
        np.copyto(staged, piece)
        driver.cuMemcpyHtoDAsync(address, pinned, piece.nbytes, stream)
        driver.cuStreamSynchronize(stream)

    _stage(device, pairs, move)


def download(device: Device, address: int, array: NDArray[Any]) -> None:
    """Fills a host array of any strides, and waits for that."""
    driver, stream = device.driver, device.stream()

    def move(address: int, piece: NDArray[Any], staged: NDArray[Any], start: int) -> None:
        try:
            driver.cuMemcpyDtoHAsync(start, address, piece.nbytes, stream)
        finally:
            driver.cuStreamSynchronize(stream)
        if staged is not piece:
            np.copyto(piece, staged)

    if array.nbytes >= _LEAST_STAGED:
        _stage(device, [(address, array)], move)
    elif array.size:
        dense = array if array.flags.c_contiguous else np.empty(array.shape, array.dtype)
        move(address, array, dense, address_of(dense))


def _stage(
    device: Device,
    pairs: Sequence[Pair],
    move: Callable[[int, NDArray[Any], NDArray[Any], int], None],
) -> None:
    """Calls `move` for each piece, with a buffer of its shape and that buffer's address."""
    total = sum(array.nbytes for _, array in pairs)
    size = min(max(total // (2 * _MOST_THREADS) + 64, _LEAST_PIECE), _BUFFER_BYTES)
    pieces: list[Pair] = []
    for address, array in pairs:
        array = np.atleast_1d(array)
        for box in Boxes(array.shape, size // array.itemsize):
            pieces.append((address + box.first * array.itemsize, array[box.slices]))
    idle = _idle_buffers(device)

    def work(places: Iterator[int]) -> None:
        with device:
            try:
                buffer = idle.pop()
            except IndexError:
                buffer = _new_buffer(device)
            start = address_of(buffer)
            for address, piece in map(pieces.__getitem__, places):
                move(address, piece, np.ndarray(piece.shape, piece.dtype, buffer), start)
            idle.append(buffer)  # and not after an error, when a copy may still be under way

    share(work, range(len(pieces)), _MOST_THREADS)


@functools.cache
def _idle_buffers(device: Device) -> collections.deque[NDArray[np.uint8]]:
    return collections.deque(maxlen=_MOST_BUFFERS)


def _new_buffer(device: Device) -> NDArray[np.uint8]:
    try:
        address = int(device.driver.cuMemHostAlloc(_BUFFER_BYTES, 0))
    except OutOfMemoryError:  # no more can be pinned, which only costs time
        return np.empty(_BUFFER_BYTES, np.uint8)
    buffer = bytes_at(address, _BUFFER_BYTES)
    weakref.finalize(buffer, device.release, device.driver.cuMemFreeHost, address).atexit = False
    return buffer
