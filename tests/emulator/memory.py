"""Device memory in which every access is checked."""

import struct
from typing import NamedTuple

import numpy as np

SPACES = "global", "host", "shared", "local", "const"  # as machine.c numbers them


class Fault(AssertionError):
    """What would be an illegal instruction or address on a GPU, or silent corruption."""


class Block(NamedTuple):
    data: np.ndarray
    written: np.ndarray  # whether each byte was
    packed: bytes  # as machine.c takes it

    @staticmethod
    def of(address, data, written, space="global", size=None):
        """Give `size` if the data has a copy of an array for each of several threads or blocks."""
        pointers = data.ctypes.data, written.ctypes.data
        packed = struct.pack("5Q", address, size or len(data), *pointers, SPACES.index(space))
        return Block(data, written, packed)


class Memory:
    def __init__(self, capacity):
        self.capacity = capacity
        # As the host has asked, address -> (size, device); and the most that they came to.
        self.live, self.peak = {}, 0
        self.blocks = {}  # as the streams have got, address -> Block
        self._last_in_page = {}  # the block that `find` tries first
        self._next = 1 << 40  # beyond 32 bits, so that a truncated pointer faults

    @property
    def used(self):
        return sum(size for size, _ in list(self.live.values()))

    def allocate(self, size, device=0):
        self.map(address := self.reserve(size, device), size)
        return address

    def reserve(self, size, device):
        address = self._next
        self._next += size + 4096 - size % 256
        self.live[address] = size, device
        self.peak = max(self.peak, self.used)
        return address

    def map(self, address, size):
        self.blocks[address] = Block.of(address, np.zeros(size, np.uint8), np.zeros(size, bool))

    def find(self, address, size):
        for base in self._candidates(address >> 12):
            data, written, _ = self.blocks.get(base, (None, None, None))
            if data is not None and base <= address and address + size <= base + len(data):
                self._last_in_page[address >> 12] = base
                return base, data, written
        raise Fault(f"{size} bytes at {address:#x} are outside every allocation")

    def _candidates(self, page):
        yield self._last_in_page.get(page)
        yield from reversed(list(self.blocks))

    def copy_in(self, address, data):
        base, block, written = self.find(address, len(data))
        where = slice(address - base, address - base + len(data))
        block[where], written[where] = np.frombuffer(data, np.uint8), True

    def copy_out(self, address, size):
        """Return the bytes. Padding that nothing wrote comes as 0xFF, which is NaN or -1."""
        base, block, written = self.find(address, size)
        where = slice(address - base, address - base + size)
        if not written[where].any():
            raise Fault(f"a copy from {address:#x} reads memory that nothing wrote")
        return np.where(written[where], block[where], np.uint8(0xFF)).tobytes()

    def move(self, to, source, size):
        """Copy bytes, and with them which were written."""
        (start, *sources), (base, *targets) = self.find(source, size), self.find(to, size)
        for target, values in zip(targets, sources, strict=True):
            target[to - base :][:size] = values[source - start :][:size]
