"""A small cache for which a hit costs one dict lookup."""

import threading
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class FifoCache(dict[K, V]):
    """Holds the entries that were `put` last."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._lock = threading.Lock()

    def put(self, key: K, value: V) -> None:
        # Never waiting means that a lock inherited through a fork cannot hang us.
        if self._lock.acquire(blocking=False):
            try:
                self[key] = value
                if len(self) > self._most:
                    del self[next(iter(self))]
            finally:
                self._lock.release()
