"""Runs the host's loops on a GPU. All of it needs `with device:`."""

import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from ptxexpr.cuda import streams
from ptxexpr.cuda.copies import to_device
from ptxexpr.cuda.device import Device
from ptxexpr.cuda.kernel import Kernel, load
from ptxexpr.cuda.memory import CuPtr
from ptxexpr.jit.builder import map_leaves
from ptxexpr.passes.const_fold import EVERY_OPERATOR
from ptxexpr.ptx.parallel_for import LoopKernel, Own, flatten
from ptxexpr.util.fifo_cache import FifoCache
from ptxexpr.util.strided import View, address_of
from ptxexpr.util.tuning import TUNING

_BYTE, _ALIGNMENT = np.dtype(np.uint8), 32
_THREADS = 4  # of a block. Each takes another formula, so small blocks limit warp divergence.
_UNIFORM_THREADS = 64  # of a block, where all the items take much the same path
_MAX_OWN_BYTES = 4 * 2**20  # for each multiprocessor
# What an item costs is not known, so launches are sized by measured time.
_FIRST_BLOCKS = 64  # for each multiprocessor, in the first launch
_MAX_GROWTH = 8  # from one launch to the next

_loops: "FifoCache[tuple[object, ...], DeviceLoop]" = FifoCache(256)


class DeviceLoop:
    """Calls `function(item, *kept, *arguments)` for many items, with arguments of one form.

    Of the host's arrays in `kept`, the read-only ones are copied to the device. In place of each
    of the others, every thread gets memory of its own, which may hold anything. If the function
    folds constants, `folds` is the `const_fold.tier` that it needs.
    """

    def __init__(
        self,
        device: Device,
        function: Callable[..., Any],
        *kept: object,
        threads: int = _THREADS,
        paced: bool = True,
        folds: frozenset[int] = EVERY_OPERATOR,
    ) -> None:
        """`paced` is for items that may take long: many are then launched in parts, with waits."""
        self._device, self._function, self._threads = device, function, threads
        self._folds = folds
        self._kernel: Kernel | None = None
        self._own_bytes, self._is_paced, offsets = 0, paced, dict[int, int]()

        def on_device(leaf: Any) -> Any:
            if not isinstance(leaf, np.ndarray):
                return leaf
            if not leaf.flags.writeable:
                return to_device(device, leaf)
            offset = offsets.setdefault(address_of(leaf), self._own_bytes)  # as views share one
            self._own_bytes = max(self._own_bytes, offset + leaf.nbytes + -leaf.nbytes % _ALIGNMENT)
            return Own(offset, leaf.dtype, leaf.shape, leaf.strides, device.ordinal, None)

        self._kept: tuple[Any, ...] = ()
        if kept:
            with streams.detached(device):  # as other streams will read them
                self._kept = map_leaves(on_device, kept)
        self._flat = flatten(self._kept)

    def queue(self, count: int, failed: View | None, *arguments: object) -> None:
        """Queue it. `failed` begins with an int32, which is set if an item is left undone."""
        if count:
            self._queue(count, failed.address if failed else 0, arguments, flatten(arguments))

    def bind(self, count: int, *arguments: object) -> Callable[..., None]:
        """Return what queues it on `View`s of these forms, given their addresses in order."""

        def blank(leaf: Any) -> Any:
            return View._make((None, *leaf[1:])) if isinstance(leaf, View) else leaf

        kernel, blocks = self._load(count, arguments)
        fixed = (
            0,
            count,
            0,
            None,
            self._own_bytes,
            *self._flat,
            *flatten(map_leaves(blank, arguments)),
        )
        given = itertools.count(len(fixed))
        merge = itemgetter(*(next(given) if x is None else i for i, x in enumerate(fixed)))

        def queue(*addresses: int) -> None:
            own = self._begin(blocks)
            kernel.launch_in_order(blocks, merge((*fixed, own._address if own else 0, *addresses)))

        return queue

    def _queue(self, count: int, failed: int, arguments: tuple[Any, ...], flat: list[Any]) -> None:
        kernel, blocks = self._load(count, arguments)
        own = self._begin(blocks)
        rest = failed, own._address if own else 0, self._own_bytes, *self._flat, *flat
        if not (self._is_paced and streams.may_wait()):
            kernel.launch_in_order(blocks, (0, count, *rest))
            return
        least = min(blocks, _FIRST_BLOCKS * self._device.speed.multiprocessors) * self._threads
        for first, stop in _paced(self._device, count, least):
            kernel.launch_in_order(kernel.blocks_for(stop - first, blocks), (first, stop, *rest))

    def _load(self, count: int, arguments: tuple[Any, ...]) -> tuple[Kernel, int]:
        """Return the kernel, and its number of blocks."""
        if self._kernel is None:
            forms = *self._kept, *arguments
            generator = LoopKernel.of(self._function, forms, self._threads, self._folds)
            self._kernel = load(self._device, generator)
        room = _MAX_OWN_BYTES * self._device.speed.multiprocessors
        limit = room // (self._own_bytes * self._threads or 1)
        return self._kernel, self._kernel.blocks_for(count, limit)

    def _begin(self, blocks: int) -> CuPtr | None:
        """Keep the tables for the current call, and allocate its threads' own memory."""
        if self._flat:
            streams.hold(self)
        size = blocks * self._threads * self._own_bytes
        return CuPtr(self._device, _BYTE, size) if size else None


def light(device: Device, function: Callable[..., Any]) -> DeviceLoop:
    """Make a loop whose items are brief, and take much the same path."""
    return DeviceLoop(device, function, threads=_UNIFORM_THREADS, paced=False)


def parallel_for(
    device: Device,
    function: Callable[..., Any],
    count: int,
    arguments: tuple[Any, ...],
    divergent: bool,
) -> Callable[[], None]:
    """Do what `LocalBackend.parallel_for` says."""
    forms: list[object] = [device, function, divergent]
    flat = flatten(arguments, forms)
    if (loop := _loops.get(key := tuple(forms))) is None:
        _loops.put(key, loop := (DeviceLoop if divergent else light)(device, function))
    return partial(loop._queue, count, 0, arguments, flat) if count else lambda: None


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
