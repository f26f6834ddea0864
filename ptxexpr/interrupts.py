"""Holds Ctrl-C back until it can do no harm.

Python raises KeyboardInterrupt between any two instructions. That can leave a module half imported
or a thread pool's lock held, and in a finaliser it is simply dropped.
"""

import ctypes
import importlib
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

# The module `signal` wraps this one in enumerations, which take 10 µs a call.
signal = importlib.import_module("_signal")

# An alarm too, since searches use one to raise a timeout. It is the first to be held and the last
# to be let go, as it may repeat fast enough to strike while the other's handler is changed.
_SIGNALS = [getattr(signal, name) for name in ("SIGALRM", "SIGINT") if hasattr(signal, name)]
_LIBC = ctypes.CDLL(None) if os.name == "posix" else None
_ACTION_BYTES = 256  # more than any struct sigaction

# The program's own handlers, bound to the signals that they are yet to be told of.
_pending: list[Callable[[], object]] = []
_deferring: list[None] = []
_escapable: list[None] = []


@contextmanager
def deferred() -> Iterator[None]:
    """Inside, Ctrl-C takes effect at `check`, or else at the end."""
    if _deferring or not _is_main():
        yield
        return
    try:
        _deferring.append(None)
        with ExitStack() as undo:
            for number in _SIGNALS:
                if callable(theirs := signal.getsignal(number)):
                    _intercept(number, theirs, undo)
            yield
    finally:
        _deferring.clear()
        check()


@contextmanager
def deferred_once() -> Iterator[None]:
    """A second Ctrl-C takes effect at once. Never wait in here for threads that use our memory."""
    if _escapable or not _is_main():
        yield
        return
    with deferred():
        try:
            _escapable.append(None)
            yield
        finally:
            _escapable.clear()


def check() -> None:
    if _pending and _is_main():
        handlers, _pending[:] = _pending[:], []
        for handler in handlers:
            handler()


def _intercept(number: int, theirs: Callable[..., Any], undo: ExitStack) -> None:
    def ours(*arguments: object) -> None:
        _pending.append(partial(theirs, *arguments))
        if not _deferring:
            check()
        elif _escapable and len(_pending) > 1:
            _escapable.clear()  # so that a third cannot strike while this one unwinds
            check()
            _escapable.append(None)

    if _LIBC:  # libraries such as polars put a C handler first, which `signal.signal` drops
        action = ctypes.create_string_buffer(_ACTION_BYTES)
        _LIBC.sigaction(number, None, action)
        undo.callback(_LIBC.sigaction, number, action, None)
    with suppress(ValueError):  # in a subinterpreter, which gets no signals
        signal.signal(number, ours)
        undo.callback(signal.signal, number, theirs)


def _is_main() -> bool:
    return threading.current_thread() is threading.main_thread()
