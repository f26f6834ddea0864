"""A linked module, loaded on a device and ready to launch."""

import functools
import json
import pickle
import struct
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ptxexpr.cuda.copies import to_device
from ptxexpr.cuda.device import Device
from ptxexpr.cuda.linker import link, toolchain
from ptxexpr.cuda.timeline import CALL
from ptxexpr.ptx.architectures import arch_for
from ptxexpr.ptx.module import Module, Signature
from ptxexpr.ptx.types import BY_PREFIX
from ptxexpr.util import notices, sources
from ptxexpr.util.cache import cached
from ptxexpr.util.strided import View, address_of

MAX_KERNELS = 256
_MAX_BLOCK_THREADS = 256
# cuLaunchKernel's `extra`: BUFFER_POINTER, where, BUFFER_SIZE, where, END. The size follows.
_EXTRA = struct.Struct("6Q")


class Linked(NamedTuple):
    cubin: bytes
    entry: str
    signature: Signature
    threads: int | None

    @staticmethod
    def of(device: Device, module: Module) -> "Linked":
        return Linked(link(device, module), module.entry, module.signature, module.threads)

    def dump(self) -> bytes:
        types = {name: of.prefix for name, of in self.signature.parameters.items()}
        return json.dumps([self.entry, types, self.threads]).encode() + b"\n" + self.cubin

    @staticmethod
    def load(data: bytes) -> "Linked":
        header, _, cubin = data.partition(b"\n")
        entry, types, threads = json.loads(header)
        return Linked(cubin, entry, Signature({n: BY_PREFIX[p] for n, p in types.items()}), threads)


class Kernel:
    """Holds a loaded module until its last reference goes. Use it inside `with device:`."""

    def __init__(self, device: Device, module: Linked) -> None:
        driver = device.driver
        self._device = device
        self._signature = module.signature
        device.check_uncaptured()
        handle = driver.cuModuleLoadData(module.cubin)
        self._was_queued = [False]  # by a call that did not wait
        unload = functools.partial(_unload, device, handle, self._was_queued)
        weakref.finalize(self, device.dispose, unload).atexit = False
        self._function = driver.cuModuleGetFunction(handle, module.entry.encode())
        no_shared_memory = driver.bindings.CUoccupancyB2DSize(0)
        blocks, threads = driver.cuOccupancyMaxPotentialBlockSize(
            self._function, no_shared_memory, 0, module.threads or _MAX_BLOCK_THREADS
        )
        self.resident_blocks: int = blocks  # as many as the GPU runs at once
        self.block_threads: int = module.threads or threads
        self._idle_extras: list[tuple[memoryview, int]] = []

    def blocks_for(self, threads: int, limit: int) -> int:
        return max(1, min(-(-threads // self.block_threads), limit))

    def launch(self, blocks: int, arguments: Mapping[str, float | View]) -> None:
        """Queue it. Our own memory may be dropped at once, as it is freed in stream order."""
        self._queue(blocks, self._signature.pack(arguments))

    def launch_in_order(self, blocks: int, arguments: Sequence[float]) -> None:
        """Queue a kernel whose parameters were generated from the same list as these arguments."""
        self._queue(blocks, self._signature.pack_in_order(*arguments))

    def bind(
        self, blocks: int, fixed: Mapping[str, float], rest: Sequence[str]
    ) -> Callable[..., None]:
        """Return what queues it, given the arguments that `rest` names. They are checked once."""
        pack, queue = self._signature.packer(fixed, rest), self._queue
        return lambda *arguments: queue(blocks, pack(*arguments))

    def _queue(self, blocks: int, packed: bytes) -> None:
        device, call = self._device, CALL.get()
        if call.capture is not None:
            call.capture.held.append(self)
        elif not call.wait:
            self._was_queued[0] = True
        if self._signature.indirect:
            block = to_device(device, np.frombuffer(packed, np.uint8))
            packed = struct.pack("Q", block.address)
        try:
            buffer, start = extra = self._idle_extras.pop()
        except IndexError:
            buffer, start = extra = _new_extra(len(packed))
        buffer[:] = packed
        stream = device.timeline().handle
        device.driver.cuLaunchKernel(
            self._function, blocks, 1, 1, self.block_threads, 1, 1, 0, stream, 0, start
        )
        self._idle_extras.append(extra)


def _unload(device: Device, module: Any, was_queued: list[bool]) -> None:
    if was_queued[0]:
        device.driver.cuCtxSynchronize()
    device.driver.cuModuleUnload(module)


def _new_extra(size: int) -> tuple[memoryview, int]:
    """Allocate a buffer for arguments; return it, and the address of the `extra` that has it."""
    memory = np.empty(_EXTRA.size + size, np.uint8)
    start = address_of(memory)
    _EXTRA.pack_into(memory.data, 0, 1, start + _EXTRA.size, 2, start + _EXTRA.size - 8, 0, size)
    return memory.data[_EXTRA.size :], start


class Generator(Hashable, Protocol):
    """Writes a kernel. Its pickle must hold all that the text depends on, besides our source."""

    def generate(self, arch: str) -> Module: ...


@functools.lru_cache(maxsize=MAX_KERNELS, typed=True)
def load(device: Device, generator: Generator) -> Kernel:
    """Load a kernel from the disk cache; or generate, link and cache it."""

    def build() -> bytes:
        with notices.compiling():
            return Linked.of(device, generator.generate(arch_for(device.capability))).dump()

    key = *toolchain(device), sources.DIGEST, pickle.dumps(generator)
    return Kernel(device, Linked.load(cached(key, build)))
