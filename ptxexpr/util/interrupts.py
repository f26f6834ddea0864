"""Holds Ctrl-C back until it can do no harm.

Python raises KeyboardInterrupt between any two instructions. That can leave a module half imported
or a thread pool's lock held, and in a finaliser it is simply dropped.
"""

import ctypes
import importlib
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

# The module `signal` wraps this one in enumerations, which take 10 µs a call.
signal = importlib.import_module("_signal")

# An alarm too, since searches use one to raise a timeout. It is the first to be held and the last
# to be let go, as it may repeat fast enough to strike while the other's handler is changed.
_SIGNALS = [getattr(signal, name) for name in ("SIGALRM", "SIGINT") if hasattr(signal, name)]
_LIBC = ctypes.CDLL(None) if os.name == "posix" else None
_ACTION_BYTES = 256  # more than any struct sigaction

# The signals that the program is yet to be told of, each with the call that tells it.
_pending: list[tuple[int, Callable[[], object]]] = []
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
        try:
            _hold()
            yield
        finally:
            _let_go()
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
    """Calls the program's handlers. Ctrl-C's is last, so that no timeout takes its place."""
    if not _pending or not _is_main():
        return
    due, _pending[:] = _pending[:], []
    try:
        for number, tell in due:
            if number != signal.SIGINT:
                tell()
    finally:
        for number, tell in due:
            if number == signal.SIGINT:
                tell()
    if _deferring:
        _hold()  # any handler that those have installed


def abandon() -> None:
    """For a forked child, which may never come to the end of its parent's call."""
    _let_go()
    for state in _deferring, _escapable, _pending:
        state.clear()


class _Holder:
    """Stands in for a handler of the program's."""

    def __init__(self, theirs: Callable[..., Any]) -> None:
        self._theirs = theirs
        self._action = ctypes.create_string_buffer(_ACTION_BYTES)

    def __call__(self, number: int, frame: object) -> None:
        _pending.append((number, partial(self._theirs, number, frame)))
        if not _deferring:
            check()
        elif _escapable and len(_pending) > 1:
            _escapable.clear()  # so that a third cannot strike while this one unwinds
            check()
            _escapable.append(None)

    def step_in(self, number: int) -> None:
        if _LIBC:  # libraries such as polars put a C handler first, which `signal.signal` drops
            _LIBC.sigaction(number, None, self._action)
        self._theirs = signal.signal(number, self)  # their handler may just have installed another
        if not callable(self._theirs):
            signal.signal(number, self._theirs)

    def step_down(self, number: int) -> None:
        try:
            signal.signal(number, self._theirs)
        finally:
            if _LIBC:
                _LIBC.sigaction(number, self._action, None)


def _hold() -> None:
    for number in _SIGNALS:
        # A signal that struck in `_let_go` may have left a holder behind.
        if callable(theirs := signal.getsignal(number)) and not isinstance(theirs, _Holder):
            with suppress(ValueError):  # in a subinterpreter, which gets no signals
                _Holder(theirs).step_in(number)


def _let_go() -> None:
    for number in reversed(_SIGNALS):
        if isinstance(holder := signal.getsignal(number), _Holder):
            holder.step_down(number)


def _is_main() -> bool:
    return threading.current_thread() is threading.main_thread()
