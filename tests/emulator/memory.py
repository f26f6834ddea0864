"""Device memory in which every access is checked."""

import numpy as np


class Fault(AssertionError):
    """What would be an illegal instruction or address on a GPU, or silent corruption."""


class Memory:
    def __init__(self, capacity):
        self.capacity = capacity
        # As the host has asked, address -> (size, device); and the most that they came to.
        self.live, self.peak = {}, 0
        # As the streams have got, address -> (bytes, which of them were written).
        self.blocks = {}
        self.mapped = set()  # the blocks of host memory, where threads may race to report faults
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
        self.blocks[address] = np.zeros(size, np.uint8), np.zeros(size, bool)

    def find(self, address, size):
        for base in self._candidates(address >> 12):
            data, written = self.blocks.get(base, (None, None))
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

    def load(self, addresses, size):
        """Return (threads, size) bytes. Different threads may read different allocations."""
        low, high = _extent(addresses, size)
        base, data, written = self.find(low, size)
        if high > base + len(data):
            beyond = addresses > base + len(data) - size
            values = np.empty((len(addresses), size), np.uint8)
            for some in beyond, ~beyond:
                values[some] = self.load(addresses[some], size)
            return values
        index = (addresses.view(np.int64) - base) // size
        if np.count_nonzero(_rows(written, size).take(index, 0)) < size * len(index):
            raise Fault("a load reads memory that nothing wrote")
        return _rows(data, size).take(index, 0)

    def store(self, addresses, values):
        """Write (threads, size) bytes, all to one allocation."""
        size = values.shape[1]
        low, high = _extent(addresses, size)
        base, data, written = self.find(low, high - low)
        index = (addresses.view(np.int64) - base) // size
        ordered, is_flag = np.sort(index), size == 1 and (values == 1).all()
        is_report = base in self.mapped and len(data) == size
        if np.count_nonzero(ordered[1:] == ordered[:-1]) and not (is_flag or is_report):
            raise Fault("two threads store to one address")
        _rows(data, size)[index], _rows(written, size)[index] = values, True


def _extent(addresses, size):
    """Return the range of bytes that aligned accesses span. `size` is a power of two."""
    if int(np.bitwise_or.reduce(addresses)) % size:
        raise Fault(f"a misaligned access of {size} bytes")
    return int(addresses[addresses.argmin()]), int(addresses[addresses.argmax()]) + size


def _rows(block, size):
    """View an allocation, whose address is a multiple of 256, as aligned rows of `size` bytes."""
    return block[: len(block) - len(block) % size].reshape(-1, size)
