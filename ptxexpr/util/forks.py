"""Keeps a forked child from inheriting a lock whose holder it does not inherit.

Imports, compiles and the opening of a GPU all hold locks for a long time. They happen inside
`with setup():`, and a fork waits for them to end.
"""

# These two take locks of their own at a fork. Imported first, they do so only after our wait.
import concurrent.futures.thread  # noqa: F401
import functools
import importlib
import logging  # noqa: F401
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ptxexpr.util import interrupts

_SETUP = threading.RLock()
# What a fork waits for, in the order in which a thread may take them.
LOCKS: list[Any] = [_SETUP]
_held: list[Any] = []


@contextmanager
def setup() -> Iterator[None]:
    """Ctrl-C waits for it too, as an import that was cut short cannot be made again."""
    with _SETUP, interrupts.deferred_once():
        yield


@functools.cache
def load(name: str) -> Any:
    """A module that is too slow to import for those who may not need it."""
    with setup():
        return importlib.import_module(name)


def before(call: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=call)


def in_child(call: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=call)


def _acquire() -> None:
    for lock in LOCKS:
        lock.acquire()
        _held.append(lock)


def _release() -> None:
    held, _held[:] = _held[::-1], []
    for lock in held:
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_acquire, after_in_parent=_release, after_in_child=_release)
in_child(interrupts.abandon)
