"""Keeps a fork or Ctrl-C from leaving one-time setup half done.

Imports, compiles and the opening of a GPU hold locks for a long time, and a forked child would
inherit those without their holder. So they happen inside `with setup():`, which a fork waits for.
"""

import _thread
import atexit
import concurrent.futures.thread  # noqa: F401  (see the last lines)
import functools
import importlib
import logging  # noqa: F401  (likewise)
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

R = TypeVar("R")

_SETUP: Any = threading.RLock()


def setup() -> Any:
    """Return the lock itself, as an interrupt can skip an `__exit__` that is written in Python."""
    return _SETUP


def shielded(function: Callable[[], R]) -> R:
    """Return `function()`, called inside `setup` and where no signal's handler can cut it short.

    Only the main thread runs handlers, so it leaves the call to another. Ctrl-C ends its wait at
    once, and the call finishes in the background.
    """
    results: list[R] = []
    errors: list[BaseException] = []
    (finished := threading.Lock()).acquire()

    def call() -> None:
        try:
            with _SETUP:
                results.append(function())
        except BaseException as error:
            errors.append(error)
        finished.release()

    is_main = threading.get_ident() == threading.main_thread().ident
    if not is_main or _SETUP._is_owned() or sys.is_finalizing() or not _start_thread(call):
        call()
    while not finished.acquire(timeout=0.05):  # not every system's wait ends at a signal
        pass
    if errors:
        raise errors.pop()
    return results.pop()


def _start_thread(function: Callable[[], None]) -> bool:
    try:
        _thread.start_new_thread(function, ())  # `Thread.start` can be interrupted half way
    except RuntimeError as error:  # at exit, or at the system's limit on threads
        if error.__traceback__ and error.__traceback__.tb_next:
            raise  # it came from a signal's handler
        return False
    return True


@functools.cache
def load(name: str) -> Any:
    """Import a module that is slow to import. One that was cut short could not be tried again."""
    return shielded(lambda: importlib.import_module(name))


def imported(name: str) -> Any:
    """Return a module that the program has imported, and has finished importing; or None."""
    module = sys.modules.get(name)
    return None if getattr(getattr(module, "__spec__", None), "_initializing", False) else module


def before(call: Callable[[], object]) -> None:
    """Have `call` run before each fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=call)


def in_child(call: Callable[[], object]) -> None:
    """Have `call` run in each forked child."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=call)


@atexit.register
def _finish_setup() -> None:
    """Wait for a call in the background, which the interpreter's end could crash."""
    with _SETUP:
        pass


# `concurrent.futures.thread` and `logging` take locks of their own at a fork. As they were imported
# first, they do so only after this wait.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_SETUP.acquire, after_in_parent=_SETUP.release)
in_child(_SETUP.release)
