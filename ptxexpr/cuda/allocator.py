"""Allocates untyped device memory, from a stream-ordered memory pool if the GPU supports them."""

from __future__ import annotations

import collections
import threading
from typing import TYPE_CHECKING, Any, TypeAlias

from ptxexpr.cuda import capture
from ptxexpr.cuda.timeline import LEGACY_STREAM, Timeline, tick
from ptxexpr.errors import OutOfMemoryError

if TYPE_CHECKING:
    from ptxexpr.cuda.device import Device

# Freed memory: its address; the timelines whose work may still use it, of which the first is the
# one that may have it back; those of them on which other libraries used it; and the `tick` at which
# those libraries let it go.
Block: TypeAlias = tuple[int, tuple[Timeline, ...], tuple[Timeline, ...], int]

# The fraction of the GPU's memory that may stay cached after it is freed. Mapping memory anew for
# each result would take longer than computing the result.
_CACHED_FRACTION = 1 / 16
_MAX_FREE_BLOCKS = 256  # on the free list
_MAX_LOOP_BYTES = 32 * 2**20  # that stay on the free list while a loop allocates more
# Free memory that is left for the driver's kernels and stacks, and for the pool's rounding.
_HEADROOM_BYTES = 256 * 2**20


class Allocator:
    """Allocates and frees in stream order. Only `keep` needs no current context.

    A freed block goes on a free list, from which its stream takes it back with no driver call. A
    request that the list cannot meet empties it first, so that it does not raise the peak. But a
    request that has missed before is a loop's, which will want the other blocks again.
    """

    def __init__(self, device: Device, memory: int, *, pooled: bool) -> None:
        self._device, self._driver, self._memory = device, device.driver, memory
        self.max_cached_bytes = int(memory * _CACHED_FRACTION)
        # Finalisers change these from any thread at any time, so each step is one atomic operation.
        self._free_list = collections.defaultdict[tuple[Timeline, int], collections.deque[Block]](
            collections.deque
        )
        self._free_bytes = self._free_blocks = 0
        self._missed: set[tuple[Timeline, int]] = set()
        # A request whose block another thread is flushing waits for that, or both would be in use.
        self._flushing = threading.RLock()
        self._synchronized = 0  # the `tick` before which all the GPU's work is known to be done
        self._reaper: Timeline | None = None  # frees the blocks of streams that may be gone
        self.pool = self._create_pool() if pooled else None

    def allocate(self, size: int, timeline: Timeline) -> int:
        """Return the address of `size` bytes that work queued on `timeline` from now on may use."""
        if (blocks := self._free_list.get(key := (timeline, size))) and (
            block := self._take(blocks, size)
        ):
            for user in block[1][1:]:
                user.precede(timeline.handle)
            return block[0]
        device = self._device
        device.check_uncaptured()
        is_repeat = key in self._missed and self._free_bytes <= _MAX_LOOP_BYTES
        if len(self._missed) >= _MAX_FREE_BLOCKS:
            self._missed.clear()
        self._missed.add(key)
        device.collect()
        with self._flushing:
            if self._free_blocks and not (is_repeat or capture.is_under_way(device)):
                self._flush()
        return self._allocate(size, timeline.handle)

    def keep(self, size: int, block: Block) -> bool:
        """Put a block on the free list. Return False if the caller must `free` it instead."""
        if self._free_bytes + size > self.max_cached_bytes or self._free_blocks >= _MAX_FREE_BLOCKS:
            self._missed.clear()  # so that stale blocks make way
            return False
        self._free_bytes += size
        self._free_blocks += 1
        self._free_list[block[1][0], size].append(block)
        return True

    def free(self, size: int, block: Block, *, shared: bool = False, trim: bool = False) -> None:
        """Give a block to the driver, after all the GPU's work if it is `shared`.

        If it is too large to cache and is to be `trim`med, wait, as only then does a pool shrink.
        """
        for consumer in block[2]:
            if capture.is_current(consumer):
                consumer.record()
        if shared or not self._is_ordered(block):
            self._synchronize()
            block = block[0], (self._device.default,), (), 0
        stream = self._free(block)
        if trim and size > self.max_cached_bytes:
            self._driver.cuStreamSynchronize(stream)

    def release_cached(self) -> None:
        """Return all cached, unused memory to the driver."""
        device, driver = self._device, self._driver
        if not capture.is_under_way(device):
            driver.cuCtxSynchronize()
            device.collect()
            self._synchronize()
            self._flush()
            driver.cuCtxSynchronize()
        elif self.pool is not None and not capture.bars_default_stream(driver):
            self._flush()
            for timeline in filter(None, (device.default, self._reaper, device.timeline())):
                driver.cuStreamSynchronize(timeline.handle)
        if self.pool is not None:
            driver.cuMemPoolTrimTo(self.pool, 0)
        self._missed.clear()

    def room(self, wanted: int, *, budgeted: bool) -> int:
        """Return how many of the `wanted` bytes can be allocated now.

        For a call that is `budgeted`, earlier calls' blocks make way for whatever it allocates.
        """
        if budgeted:
            self._missed.clear()
        self._device.collect()
        idle = self.pool_attribute("RESERVED_MEM_CURRENT") - self.pool_attribute("USED_MEM_CURRENT")
        idle += self._free_bytes
        if wanted <= idle:
            return wanted
        free: int = self._driver.cuMemGetInfo()[0]
        return min(wanted, idle + max(free - _HEADROOM_BYTES, free // 2))

    def pool_attribute(self, name: str) -> int:
        """Return the pool's attribute CU_MEMPOOL_ATTR_<name>, in bytes; 0 if there is no pool."""
        if self.pool is None:
            return 0
        attribute = getattr(self._driver.bindings.CUmemPool_attribute, f"CU_MEMPOOL_ATTR_{name}")
        return int(self._driver.cuMemPoolGetAttribute(self.pool, attribute))

    def _allocate(self, size: int, stream: int) -> int:
        driver = self._driver
        for _ in range(2 if size <= self._memory else 0):
            try:
                if self.pool is None:
                    return int(driver.cuMemAlloc(size))
                return int(driver.cuMemAllocFromPoolAsync(size, self.pool, stream))
            except OutOfMemoryError:
                self.release_cached()
        available, total = driver.cuMemGetInfo()
        raise OutOfMemoryError(
            f"cannot allocate {size:,} bytes on cuda:{self._device.ordinal}, which has "
            f"{available:,} of {total:,} free; free some arrays, pass a host array as out=, or set "
            "memory_budget="
        )

    def _synchronize(self) -> None:
        now = tick()
        self._driver.cuCtxSynchronize()
        self._synchronized = now

    def _is_ordered(self, block: Block) -> bool:
        """Tell whether a block's next user can follow other libraries' use of it, with no wait.

        Their streams may be gone, so this takes an event that was recorded after they let it go.
        """
        _, _, consumers, freed = block
        return freed < self._synchronized or all(
            consumer.pins or consumer.recorded > freed for consumer in consumers
        )

    def _take(self, blocks: collections.deque[Block], size: int) -> Block | None:
        """Remove the oldest block, if its next user can be ordered after its last."""
        try:
            block = blocks.popleft()
        except IndexError:  # another thread may have taken it
            return None
        if block[2] and not self._is_ordered(block):
            blocks.appendleft(block)
            return None
        self._free_bytes -= size
        self._free_blocks -= 1
        return block

    def _flush(self) -> None:
        """Free the listed blocks, but for those that would take a wait."""
        for key in list(self._free_list):
            blocks = self._free_list.pop(key, collections.deque())
            try:
                while block := self._take(blocks, key[1]):
                    self._free(block)
            finally:
                if blocks:
                    self._free_list[key].extend(blocks)

    def _free(self, block: Block) -> int:
        """Queue the freeing of a block after its users' work, and return the stream that has it."""
        address, users, *_ = block
        if self.pool is None:
            self._driver.cuCtxSynchronize()  # as a queued kernel may still use it
            self._driver.cuMemFree(address)
            return LEGACY_STREAM
        timeline = users[0]
        if timeline is not self._device.default and timeline is not self._device.timeline():
            timeline = self._reaper = self._reaper or self._device.take_stream()
        for user in users:
            if user is not timeline:
                user.precede(timeline.handle)
        self._driver.cuMemFreeAsync(address, timeline.handle)
        return timeline.handle

    def _create_pool(self) -> Any:
        """Create a private pool, since the default pool's settings affect the whole process."""
        api = self._driver.bindings
        properties = api.CUmemPoolProps()
        properties.allocType = api.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = api.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self._device.ordinal
        pool = self._driver.cuMemPoolCreate(properties)
        threshold = api.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        self._driver.cuMemPoolSetAttribute(pool, threshold, api.cuuint64_t(self.max_cached_bytes))
        return pool
