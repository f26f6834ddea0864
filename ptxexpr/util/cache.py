"""The disk cache of compiled code. Whatever goes wrong with it is only a miss.

cuda.core has one, but importing that takes longer than all else in a first result.
"""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from ptxexpr.errors import OptionError

# The folders. Eviction deletes whatever it finds, so they have names that only we would give.
KERNELS, HOST_CODE = "ptxexpr-kernels", "ptxexpr-host"

_DEFAULT_MEGABYTES = 256  # for each folder
_DIGEST_BYTES = 32
_SLACK = 16  # eviction frees one part in so many of the limit
_room: dict[tuple[Path, int], int] = {}  # the bytes that this process may yet add unseen


def cached(key: tuple[object, ...], build: Callable[[], bytes], kind: str = KERNELS) -> bytes:
    """Return what `build` returned for this key before, in any process, or else call it."""
    name = hashlib.sha256(repr(key).encode()).digest()
    folder, limit = settings(kind)
    path = folder / name.hex()
    with contextlib.suppress(OSError):
        entry = path.read_bytes() if limit else b""
        # Loaders trust their input, so damaged code could crash or compute something else.
        if entry[:_DIGEST_BYTES] == _digest(name, entry[_DIGEST_BYTES:]):
            with contextlib.suppress(OSError):
                os.utime(path)
            return entry[_DIGEST_BYTES:]
    data = build()
    if limit:
        with contextlib.suppress(OSError):
            _write(path, _digest(name, data) + data)
            _keep_within(folder, limit, _DIGEST_BYTES + len(data))
    return data


def _write(path: Path, data: bytes) -> None:
    """Write a file atomically."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.urandom(8).hex()}")
    try:
        draft.write_bytes(data)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _keep_within(folder: Path, limit: int, added: int) -> None:
    """Evict with slack for some more entries, as listing the folder takes a while."""
    _room[folder, limit] = room = _room.get((folder, limit), 0) - added
    if room < 0:
        _evict(folder, limit - limit // _SLACK)
        _room[folder, limit] = limit // _SLACK


def _evict(folder: Path, limit: int) -> None:
    """Delete the least recently used entries. Other processes may be doing so too."""
    files = []
    for entry in os.scandir(folder):
        with contextlib.suppress(OSError):
            files.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    for _, size, path in sorted(files, reverse=True):
        if (limit := limit - size) < 0:
            with contextlib.suppress(OSError):
                os.unlink(path)


def _digest(name: bytes, data: bytes) -> bytes:
    return hashlib.sha256(name + data).digest()


def settings(kind: str = KERNELS) -> tuple[Path, int]:
    """Return the folder for this kind of code, and its limit in bytes."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    directory = Path(os.environ.get("PTXEXPR_CACHE_DIR") or Path(home, "ptxexpr"))
    size = os.environ.get("PTXEXPR_CACHE_MB") or str(_DEFAULT_MEGABYTES)
    if not size.isdecimal():
        raise OptionError(f"PTXEXPR_CACHE_MB must be a whole number of megabytes, not {size!r}")
    return directory / kind, int(size) * 2**20
