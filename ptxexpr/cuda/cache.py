"""The disk cache of compiled code. Whatever goes wrong with it is only a miss.

cuda.core has one, but importing that takes longer than all else in a first result.
"""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from ptxexpr.errors import OptionError

_DEFAULT_MEGABYTES = 256
_DIGEST_BYTES, _SLACK = 32, 16
_room: dict[tuple[Path, int], int] = {}  # the bytes that this process may yet add unseen


def cached(key: tuple[object, ...], build: Callable[[], bytes]) -> bytes:
    """What `build` returned for this key before, in any process; or else what it returns now."""
    name = hashlib.sha256(repr(key).encode()).digest()
    folder, most = settings()
    path = folder / name.hex()
    with contextlib.suppress(OSError):
        entry = path.read_bytes() if most else b""
        # The driver trusts a cubin, so a damaged one could crash it or compute something else.
        if entry[:_DIGEST_BYTES] == _digest(name, entry[_DIGEST_BYTES:]):
            with contextlib.suppress(OSError):
                os.utime(path)
            return entry[_DIGEST_BYTES:]
    data = build()
    if most:
        with contextlib.suppress(OSError):
            _write(path, _digest(name, data) + data)
            _keep_within(folder, most, _DIGEST_BYTES + len(data))
    return data


def _write(path: Path, data: bytes) -> None:
    """Others see all of it or none."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.urandom(8).hex()}")
    try:
        draft.write_bytes(data)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _keep_within(folder: Path, most: int, added: int) -> None:
    """Listing the folder takes a while, so that makes room for some more entries."""
    _room[folder, most] = room = _room.get((folder, most), 0) - added
    if room < 0:
        _evict(folder, most - most // _SLACK)
        _room[folder, most] = most // _SLACK


def _evict(folder: Path, most: int) -> None:
    """What was read longest ago. Other processes may be at it too."""
    files = []
    for entry in os.scandir(folder):
        with contextlib.suppress(OSError):
            files.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    for _, size, path in sorted(files, reverse=True):
        if (most := most - size) < 0:
            with contextlib.suppress(OSError):
                os.unlink(path)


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
