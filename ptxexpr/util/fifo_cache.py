"""Provide a bounded cache in which a hit costs one dict lookup."""

import threading
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class FifoCache(dict[K, V]):
    """Holds up to `capacity` entries, and evicts the oldest first. Read it as a dict."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._lock = threading.Lock()

    def put(self, key: K, value: V) -> None:
        """Insert an entry, or drop it if another thread is inserting one."""
        # Never block: a lock that was held during a fork stays held in the child.
        if self._lock.acquire(blocking=False):
            try:
                self[key] = value
                if len(self) > self._capacity:
                    del self[next(iter(self))]
            finally:
                self._lock.release()
