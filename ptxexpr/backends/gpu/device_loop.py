"""Runs the host's loops on a GPU. All of it needs `with device:`."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ptxexpr.cuda.copies import to_device
from ptxexpr.cuda.device import Device
from ptxexpr.cuda.kernel import Kernel, load
from ptxexpr.cuda.memory import allocate
from ptxexpr.jit.builder import map_leaves
from ptxexpr.ptx.parallel_for import LoopKernel, Own, flatten
from ptxexpr.util.strided import View, address_of
from ptxexpr.util.tuning import TUNING

_BYTE, _ALIGNMENT = np.dtype(np.uint8), 32
_THREADS = 4  # of a block. Each takes another formula, so small blocks limit warp divergence.
_MAX_OWN_BYTES = 256 * 2**20
# What an item costs is not known, so launches are sized by measured time.
_FIRST_BLOCKS = 64  # for each multiprocessor, in the first launch
_MAX_GROWTH = 8  # from one launch to the next


class DeviceLoop:
    """Calls `function(item, *kept, *arguments)` for many items, with arguments of one form.

    Of the host's arrays in `kept`, the read-only ones are copied to the device. In place of each
    of the others, every thread gets memory of its own, which may hold anything.
    """

    def __init__(
        self, device: Device, function: Callable[..., Any], *kept: object, threads: int = _THREADS
    ) -> None:
        self._device, self._function, self._threads = device, function, threads
        self._kernel: Kernel | None = None
        self._own_bytes, offsets = 0, dict[int, int]()

        def on_device(leaf: Any) -> Any:
            if not isinstance(leaf, np.ndarray):
                return leaf
            if not leaf.flags.writeable:
                return to_device(device, leaf)
            offset = offsets.setdefault(address_of(leaf), self._own_bytes)  # as views share one
            self._own_bytes = max(self._own_bytes, offset + leaf.nbytes + -leaf.nbytes % _ALIGNMENT)
            return Own(offset, leaf.dtype, leaf.shape, leaf.strides, device.ordinal, None)

        self._kept = map_leaves(on_device, kept)
        self._flat = flatten(self._kept)
        if kept:
            device.synchronize()  # as other streams will read them

    def queue(self, count: int, failed: View | None, *arguments: object) -> None:
        """Queue it. `failed` begins with an int32, which is set if an item is left undone."""
        self.bound(count, failed, *arguments)()

    def bound(self, count: int, failed: View | None, *arguments: object) -> Callable[[], None]:
        """Return a function that queues it each time that it is called."""
        if self._kernel is None:
            generator = LoopKernel.of(self._function, (*self._kept, *arguments), self._threads)
            self._kernel = load(self._device, generator)
        kernel, size = self._kernel, self._own_bytes * self._threads
        blocks = kernel.blocks_for(count, _MAX_OWN_BYTES // (size or 1))
        own = allocate(self._device, (blocks * size,), _BYTE) if size else None
        values = *self._flat, *flatten(arguments)
        named = {f"argument{i}": value for i, value in enumerate(values)}
        named["own_bytes"] = self._own_bytes
        least = min(blocks, _FIRST_BLOCKS * self._device.speed.multiprocessors) * self._threads

        def queue() -> None:
            pointers = {"failed": failed.address if failed else 0, "own": own.address if own else 0}
            for first, stop in _paced(self._device, count, least):
                grid = kernel.blocks_for(stop - first, blocks)
                kernel.launch(grid, {"first": first, "stop": stop, **pointers, **named})

        return queue


def _paced(device: Device, count: int, least: int) -> Iterator[tuple[int, int]]:
    """Yield ranges of items to launch. Each but the last is waited for, and timed."""
    first, size = 0, least
    while first + size < count:
        start = time.perf_counter()
        yield first, first + size
        device.synchronize()
        seconds = max(time.perf_counter() - start, TUNING.launch_seconds / _MAX_GROWTH)
        first, size = first + size, max(int(size * TUNING.launch_seconds / seconds), least)
    yield first, count
