"""Allocates untyped device memory, from a stream-ordered memory pool if the GPU supports them."""

from collections.abc import Callable
from typing import Any

from ptxexpr.cuda.driver import Driver
from ptxexpr.errors import OutOfMemoryError

# The handle of the legacy default stream, in the driver, DLPack and `__cuda_array_interface__`.
LEGACY_STREAM = 1

# The fraction of the GPU's memory that may stay cached after it is freed. Mapping memory anew for
# each result would take longer than computing the result.
_CACHED_FRACTION = 1 / 16
_MAX_FREE_BLOCKS = 8  # on the free list
# Free memory that is left for the driver's kernels and stacks, and for the pool's rounding.
_HEADROOM_BYTES = 256 * 2**20


class Allocator:
    """Allocates and frees in stream order on `stream()`. Only `keep` needs no current context."""

    def __init__(
        self, driver: Driver, ordinal: int, memory: int, stream: Callable[[], int], *, pooled: bool
    ) -> None:
        self._driver, self._ordinal, self._memory, self._stream = driver, ordinal, memory, stream
        self.max_cached_bytes = int(memory * _CACHED_FRACTION)
        # Size -> address of blocks freed on the default stream, which a repeated call reuses with
        # no driver call. The list is flushed before any other allocation, so it never raises the
        # peak.
        self._free_list: dict[int, int] = {}
        self.pool = self._create_pool() if pooled else None

    def allocate(self, size: int) -> int:
        if self._stream() == LEGACY_STREAM and (address := self._free_list.pop(size, 0)):
            return address
        self._flush_free_list()
        return self._allocate(size)

    def keep(self, size: int, address: int) -> bool:
        """Put a block on the free list. Return False if the caller must `free` it instead."""
        if (
            size + sum(self._free_list.copy()) > self.max_cached_bytes
            or self._stream() != LEGACY_STREAM
        ):
            return False
        return (
            len(self._free_list) < _MAX_FREE_BLOCKS
            and self._free_list.setdefault(size, address) == address
        )

    def free(self, size: int, address: int) -> None:
        self._free_on(self._stream(), size, address)

    def release_cached(self) -> None:
        """Return all cached, unused memory to the driver."""
        self._flush_free_list()
        self._driver.cuCtxSynchronize()
        if self.pool is not None:
            self._driver.cuMemPoolTrimTo(self.pool, 0)

    def room(self, wanted: int) -> int:
        """Return how many of the `wanted` bytes can be allocated now."""
        idle = self.pool_attribute("RESERVED_MEM_CURRENT") - self.pool_attribute("USED_MEM_CURRENT")
        idle += sum(self._free_list.copy())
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

    def _flush_free_list(self) -> None:
        for size in self._free_list.copy():
            if address := self._free_list.pop(size, 0):  # another thread may have taken it
                self._free_on(LEGACY_STREAM, size, address)

    def _free_on(self, stream: int, size: int, address: int) -> None:
        if self.pool is None:
            self._driver.cuCtxSynchronize()  # as a queued kernel may still use it
            self._driver.cuMemFree(address)
        else:
            self._driver.cuMemFreeAsync(address, stream)
            if size > self.max_cached_bytes:  # a pool releases memory only on synchronisation
                self._driver.cuStreamSynchronize(stream)

    def _create_pool(self) -> Any:
        """Create a private pool, since the default pool's settings affect the whole process."""
        api = self._driver.bindings
        properties = api.CUmemPoolProps()
        properties.allocType = api.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = api.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self._ordinal
        pool = self._driver.cuMemPoolCreate(properties)
        threshold = api.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        self._driver.cuMemPoolSetAttribute(pool, threshold, api.cuuint64_t(self.max_cached_bytes))
        return pool
