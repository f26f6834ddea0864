"""A linked module, loaded on a device and ready to launch."""

import ctypes
import functools
import struct
import weakref
from collections.abc import Hashable, Sequence
from typing import Protocol

import numpy as np

from ptxexpr.cuda.device import Device
from ptxexpr.cuda.linker import link
from ptxexpr.cuda.memory import to_device
from ptxexpr.ptx.module import Module
from ptxexpr.ptx.targets import arch_for

MOST_KERNELS = 256
_MOST_BLOCK_THREADS = 256
# cuLaunchKernel's `extra`: BUFFER_POINTER, where, BUFFER_SIZE, where, END. The size follows.
_EXTRA = struct.Struct("6Q")


class Kernel:
    """Must be made and launched inside `with device:`. It is unloaded with its last reference."""

    def __init__(self, device: Device, module: Module) -> None:
        driver = device.driver
        self._device = device
        self._signature = module.signature
        handle = driver.cuModuleLoadData(link(device, module))
        weakref.finalize(self, device.release, driver.cuModuleUnload, handle).atexit = False
        self._function = driver.cuModuleGetFunction(handle, module.entry.encode())
        no_shared_memory = driver.bindings.CUoccupancyB2DSize(0)
        blocks, threads = driver.cuOccupancyMaxPotentialBlockSize(
            self._function, no_shared_memory, 0, module.threads or _MOST_BLOCK_THREADS
        )
        self.resident_blocks: int = blocks  # as many as the GPU runs at once
        self.block_threads: int = module.threads or threads

    def blocks_for(self, threads: int, most: int) -> int:
        return max(1, min(-(-threads // self.block_threads), most))

    def run(self, blocks: int, arguments: Sequence[float]) -> None:
        """Launches the kernel and waits for it, so that its inputs can then be let go."""
        self.launch(blocks, arguments)
        self._device.synchronize()

    def launch(self, blocks: int, arguments: Sequence[float]) -> None:
        """Does not wait. Our own memory may be let go at once, as it is freed in stream order."""
        device = self._device
        packed = self._signature.pack(arguments)
        if self._signature.indirect:
            block = to_device(device, np.frombuffer(packed, np.uint8))
            packed = struct.pack("Q", block.address)

        extra = (ctypes.c_char * (_EXTRA.size + len(packed)))()
        start = ctypes.addressof(extra)
        data = start + _EXTRA.size
        extra.raw = _EXTRA.pack(1, data, 2, data - 8, 0, len(packed)) + packed
        device.driver.cuLaunchKernel(
            self._function, blocks, 1, 1, self.block_threads, 1, 1, 0, device.stream, 0, start
        )


class Generator(Hashable, Protocol):
    def generate(self, arch: str) -> Module: ...


@functools.lru_cache(maxsize=MOST_KERNELS)
def load(device: Device, generator: Generator) -> Kernel:
    return Kernel(device, generator.generate(arch_for(device.capability)))
