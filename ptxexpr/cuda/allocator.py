"""Untyped device memory, from a pool where the GPU has pools."""

from collections.abc import Callable
from typing import Any

from ptxexpr.cuda.driver import Driver
from ptxexpr.errors import OutOfMemoryError

# The default stream, under the number that the driver and both array protocols give it.
LEGACY_STREAM = 1

# The share of the GPU's memory that we may hold on to once it is free. Mapping memory anew for
# each result would take longer than computing the result.
_KEPT_SHARE, _MOST_SPARES = 1 / 16, 8
# Of the free memory, left for the driver's kernels and stacks, and for the pool's rounding.
_HEADROOM = 256 * 2**20


class Allocator:
    """Allocates and frees in the order of `stream()`. All but `keep` need a current context."""

    def __init__(
        self, driver: Driver, ordinal: int, memory: int, stream: Callable[[], int], *, pooled: bool
    ) -> None:
        self._driver, self._ordinal, self._memory, self._stream = driver, ordinal, memory, stream
        self.max_cached_bytes = int(memory * _KEPT_SHARE)
        # The addresses of blocks freed on the default stream, by size. A loop's next call there
        # takes them with no driver call. All are freed before any other block is allocated, so
        # they never add to the peak.
        self._spares: dict[int, int] = {}
        self.pool = self._create_pool() if pooled else None

    def allocate(self, size: int) -> int:
        if self._stream() == LEGACY_STREAM and (address := self._spares.pop(size, 0)):
            return address
        self._free_spares()
        return self._allocate(size)

    def keep(self, size: int, address: int) -> bool:
        """Takes a block back as a spare. If it says no, the block must be freed."""
        if (
            size + sum(self._spares.copy()) > self.max_cached_bytes
            or self._stream() != LEGACY_STREAM
        ):
            return False
        return (
            len(self._spares) < _MOST_SPARES and self._spares.setdefault(size, address) == address
        )

    def free(self, size: int, address: int) -> None:
        self._free_on(self._stream(), size, address)

    def release_cached(self) -> None:
        """All that we hold and do not use."""
        self._free_spares()
        self._driver.cuCtxSynchronize()
        if self.pool is not None:
            self._driver.cuMemPoolTrimTo(self.pool, 0)

    def room(self, wanted: int) -> int:
        """How many of these bytes are to be had."""
        idle = self.statistic("RESERVED_MEM_CURRENT") - self.statistic("USED_MEM_CURRENT")
        idle += sum(self._spares.copy())
        if wanted <= idle:
            return wanted
        free: int = self._driver.cuMemGetInfo()[0]
        return min(wanted, idle + max(free - _HEADROOM, free // 2))

    def statistic(self, name: str) -> int:
        """One of the pool's, in bytes."""
        if self.pool is None:
            return 0
        attribute = getattr(self._driver.bindings.CUmemPool_attribute, f"CU_MEMPOOL_ATTR_{name}")
        return int(self._driver.cuMemPoolGetAttribute(self.pool, attribute))

    def _allocate(self, size: int) -> int:
        driver = self._driver
        for _ in range(2 if size <= self._memory else 0):
            try:
                if self.pool is None:
                    return int(driver.cuMemAlloc(size))
                return int(driver.cuMemAllocFromPoolAsync(size, self.pool, self._stream()))
            except OutOfMemoryError:
                self.release_cached()
        available, total = driver.cuMemGetInfo()
        raise OutOfMemoryError(
            f"cannot allocate {size:,} bytes on cuda:{self._ordinal}, which has {available:,} of "
            f"{total:,} free; free some arrays, pass a host array as out=, or set memory_budget="
        )

    def _free_spares(self) -> None:
        for size in self._spares.copy():
            if address := self._spares.pop(size, 0):  # unless another thread was first
                self._free_on(LEGACY_STREAM, size, address)

    def _free_on(self, stream: int, size: int, address: int) -> None:
        if self.pool is None:
            self._driver.cuCtxSynchronize()  # as a queued kernel may still use it
            self._driver.cuMemFree(address)
        else:
            self._driver.cuMemFreeAsync(address, stream)
            if size > self.max_cached_bytes:  # a pool only gives memory back at a synchronise
                self._driver.cuStreamSynchronize(stream)

    def _create_pool(self) -> Any:
        """A pool of our own, since the default one's settings belong to the whole process."""
        api = self._driver.bindings
        properties = api.CUmemPoolProps()
        properties.allocType = api.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = api.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self._ordinal
        pool = self._driver.cuMemPoolCreate(properties)
        threshold = api.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        self._driver.cuMemPoolSetAttribute(pool, threshold, api.cuuint64_t(self.max_cached_bytes))
        return pool
