"""Runs the host's loops on a GPU. All of it needs `with device:`."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from ptxexpr.cuda import streams
from ptxexpr.cuda.copies import to_device
from ptxexpr.cuda.device import Device
from ptxexpr.cuda.kernel import Kernel, load
from ptxexpr.cuda.memory import allocate
from ptxexpr.jit.builder import map_leaves
from ptxexpr.passes.const_fold import EVERY_OPERATOR
from ptxexpr.ptx.parallel_for import LoopKernel, Own, flatten
from ptxexpr.util.fifo_cache import FifoCache
from ptxexpr.util.strided import View, address_of
from ptxexpr.util.tuning import TUNING

_BYTE, _ALIGNMENT = np.dtype(np.uint8), 32
_THREADS = 4  # of a block. Each takes another formula, so small blocks limit warp divergence.
_UNIFORM_THREADS = 64  # of a block, where all the items take much the same path
_NAMES = [f"argument{i}" for i in range(512)]
_MAX_OWN_BYTES = 256 * 2**20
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
        device, size = self._device, self._own_bytes * self._threads
        if (kernel := self._kernel) is None:
            generator = LoopKernel.of(
                self._function, (*self._kept, *arguments), self._threads, self._folds
            )
            kernel = self._kernel = load(device, generator)
        if not count:
            return
        if self._flat:
            streams.hold(self)
        blocks = kernel.blocks_for(count, _MAX_OWN_BYTES // (size or 1))
        own = allocate(device, (blocks * size,), _BYTE) if size else None
        named = dict(zip(_NAMES, self._flat + flatten(arguments), strict=False))
        named["own"], named["own_bytes"] = own.address if own else 0, self._own_bytes
        named["failed"] = failed.address if failed else 0
        ranges: Iterable[tuple[int, int]] = [(0, count)]
        if self._is_paced and streams.may_wait():
            least = min(blocks, _FIRST_BLOCKS * device.speed.multiprocessors) * self._threads
            ranges = _paced(device, count, least)
        for first, stop in ranges:
            named["first"], named["stop"] = first, stop
            kernel.launch(kernel.blocks_for(stop - first, blocks), named)


def parallel_for(
    device: Device,
    function: Callable[..., Any],
    count: int,
    arguments: tuple[Any, ...],
    divergent: bool,
) -> Callable[[], None]:
    """Do what `LocalBackend.parallel_for` says."""
    key = device, function, divergent, _form(arguments)
    if (loop := _loops.get(key)) is None:
        threads = _THREADS if divergent else _UNIFORM_THREADS
        _loops.put(key, loop := DeviceLoop(device, function, threads=threads, paced=divergent))
    return partial(loop.queue, count, None, *arguments)


def bind(
    device: Device, function: Callable[..., Any], count: int, arguments: tuple[Any, ...]
) -> Callable[..., None]:
    """Return what queues a light loop on `View`s of these forms, given their addresses in order."""
    kernel = load(device, LoopKernel.of(function, arguments, _UNIFORM_THREADS))

    def blank(leaf: Any) -> Any:
        return View._make((None, *leaf[1:])) if isinstance(leaf, View) else leaf

    fixed = tuple(flatten(map_leaves(blank, arguments)))
    addresses = itertools.count(len(fixed))
    merge = itemgetter(*(next(addresses) if x is None else i for i, x in enumerate(fixed)))
    first = {"first": 0, "stop": count, "failed": 0, "own": 0, "own_bytes": 0}
    queue = kernel.bind(kernel.blocks_for(count, count), first, _NAMES[: len(fixed)])
    return lambda *given: queue(*merge(fixed + given))


def _form(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return all that a kernel depends on, of `View`s and numbers in nested tuples."""
    return tuple(
        [
            (x.dtype, len(x.shape))
            if type(x) is View
            else _form(x)
            if isinstance(x, tuple)
            else type(x)
            for x in arguments
        ]
    )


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
