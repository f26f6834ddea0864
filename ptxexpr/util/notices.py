"""Tells someone at a terminal why a first call is slow."""

import contextlib
import math
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

_MESSAGE = "ptxexpr: compiling for this machine; later runs will use the cache"
_MAX_SILENT_SECONDS = 1.0
_MAX_GAP_SECONDS = 0.25  # between two compiles that are felt as one wait


@dataclass
class _Wait:
    start: float = -math.inf
    end: float = -math.inf
    announced: bool = False


_wait = _Wait()


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Say on stderr, once in a process, that compiling has taken a second, if it is a terminal."""
    if _wait.announced or not _is_terminal():
        yield
        return
    if (now := time.monotonic()) - _wait.end > _MAX_GAP_SECONDS:
        _wait.start = now
    _wait.end = math.inf
    timer = threading.Timer(_wait.start + _MAX_SILENT_SECONDS - now, _announce)
    timer.daemon = True
    with contextlib.suppress(RuntimeError):  # there are no new threads at exit
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
        _wait.end = time.monotonic()


def _is_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # it may be None, or closed
        return False


def _announce() -> None:
    announced, _wait.announced = _wait.announced, True
    if not announced:
        with contextlib.suppress(OSError, ValueError):
            print(_MESSAGE, file=sys.stderr, flush=True)
