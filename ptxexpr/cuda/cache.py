"""The disk cache of compiled code. Whatever goes wrong with it is only a miss."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ptxexpr import forks
from ptxexpr.errors import OptionError

_DEFAULT_MEGABYTES = 256
_DIGEST_BYTES = 32


def cached(key: tuple[object, ...], build: Callable[[], bytes]) -> bytes:
    """What `build` returned for this key before, in any process; or else what it returns now."""
    name = hashlib.sha256(repr(key).encode()).digest()
    place = settings()
    with contextlib.suppress(OSError, KeyError):
        entry: bytes = _open(*place)[name]
        # The driver trusts a cubin, so a damaged one could crash it or compute something else.
        if entry[:_DIGEST_BYTES] == _digest(name, entry[_DIGEST_BYTES:]):
            return entry[_DIGEST_BYTES:]
    data = build()
    with contextlib.suppress(OSError):
        _open(*place)[name] = _digest(name, data) + data
    return data


def _digest(name: bytes, data: bytes) -> bytes:
    return hashlib.sha256(name + data).digest()


def settings() -> tuple[Path, int]:
    """Its folder, and the most bytes that it may hold."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    directory = Path(os.environ.get("PTXEXPR_CACHE_DIR") or Path(home, "ptxexpr"))
    size = os.environ.get("PTXEXPR_CACHE_MB") or str(_DEFAULT_MEGABYTES)
    if not size.isdecimal():
        raise OptionError(f"PTXEXPR_CACHE_MB must be a whole number of megabytes, not {size!r}")
    # Eviction deletes whatever it finds, so it gets a folder that only we would have made.
    return directory / "ptxexpr-kernels", int(size) * 2**20


@functools.lru_cache(maxsize=1)
def _open(directory: Path, size: int) -> Any:
    """A mapping whose writes are atomic and which evicts what was read longest ago."""
    if size == 0:
        raise OSError("the disk cache is turned off")
    return forks.load("cuda.core.utils").FileStreamProgramCache(directory, max_size_bytes=size)
