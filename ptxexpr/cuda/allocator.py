"""Untyped device memory, from a pool where the GPU has pools."""

import contextlib
from typing import Any

from ptxexpr.cuda.driver import STREAM, Driver
from ptxexpr.errors import OutOfMemoryError

# The share of the GPU's memory that we may hold on to once it is free. Mapping memory anew for
# each result would take longer than computing the result.
_KEPT_SHARE = 1 / 16


class Allocator:
    """Every method but `keep` needs the device's context to be current."""

    def __init__(self, driver: Driver, ordinal: int, memory: int, *, pooled: bool) -> None:
        self._driver, self._ordinal, self._memory = driver, ordinal, memory
        self._most_kept = int(memory * _KEPT_SHARE)
        self._stream = driver.bindings.CUstream(STREAM)
        # The size and address of a freed block. A loop's next result takes it with no driver call.
        self._spare: list[tuple[int, int]] = []
        self.pool = self._create_pool() if pooled else None

    def allocate(self, size: int) -> int:
        try:
            spare_size, address = self._spare.pop()
        except IndexError:
            return self._allocate(size)
        if spare_size == size:
            return address
        self.free(spare_size, address)
        return self._allocate(size)

    def keep(self, size: int, address: int) -> bool:
        """Takes a block back as the spare. If it says no, the block must be freed."""
        if self._spare or size > self._most_kept:
            return False
        self._spare.append((size, address))
        return True

    def free(self, size: int, address: int) -> None:
        if self.pool is None:
            self._driver.cuMemFree(address)
        else:
            self._driver.cuMemFreeAsync(address, self._stream)
            if size > self._most_kept:  # a pool only gives memory back at a synchronise
                self._driver.cuStreamSynchronize(self._stream)

    def _allocate(self, size: int) -> int:
        driver = self._driver
        if size <= self._memory:
            with contextlib.suppress(OutOfMemoryError):
                if self.pool is None:
                    return int(driver.cuMemAlloc(size))
                return int(driver.cuMemAllocFromPoolAsync(size, self.pool, self._stream))
        available, total = driver.cuMemGetInfo()
        raise OutOfMemoryError(
            f"cannot allocate {size:,} bytes on cuda:{self._ordinal}, which has {available:,} of "
            f"{total:,} free; evaluate fewer rows at a time, or pass device='cpu'"
        )

    def _create_pool(self) -> Any:
        """A pool of our own, since the default one's settings belong to the whole process."""
        api = self._driver.bindings
        properties = api.CUmemPoolProps()
        properties.allocType = api.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = api.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self._ordinal
        pool = self._driver.cuMemPoolCreate(properties)
        threshold = api.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        self._driver.cuMemPoolSetAttribute(pool, threshold, api.cuuint64_t(self._most_kept))
        return pool
