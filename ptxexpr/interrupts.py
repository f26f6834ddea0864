"""Holds Ctrl-C back until it can do no harm.

Python raises KeyboardInterrupt between any two instructions. That can leave a module half imported
or a thread pool's lock held, and in a finaliser it is simply dropped.
"""

import ctypes
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

_ACTION_BYTES = 256  # more than any struct sigaction
# The program's own handler, bound to the signal that it is yet to be told of.
_pending: list[Callable[[], object]] = []
_deferring = False


@contextmanager
def deferred() -> Iterator[None]:
    """Inside, Ctrl-C takes effect at `check`, or else at the end. A second one does at once."""
    global _deferring
    if _deferring or not _is_main() or not callable(theirs := signal.getsignal(signal.SIGINT)):
        yield
        return

    def ours(number: int, frame: FrameType | None) -> None:
        if _pending:
            check()
        else:
            _pending.append(lambda: theirs(number, frame))

    restore = _saved_action()
    try:
        signal.signal(signal.SIGINT, ours)
    except ValueError:  # a subinterpreter, which gets no signals
        yield
        return
    try:
        _deferring = True
        yield
    finally:
        _deferring = False
        signal.signal(signal.SIGINT, theirs)
        restore()
        check()


def check() -> None:
    if _pending and _is_main():
        _pending.pop()()


def _is_main() -> bool:
    return threading.current_thread() is threading.main_thread()


def _saved_action() -> Callable[[], object]:
    """Libraries such as polars put a C handler before Python's, which `signal.signal` drops."""
    if os.name != "posix":
        return lambda: None
    action = ctypes.create_string_buffer(_ACTION_BYTES)
    _LIBC.sigaction(signal.SIGINT, None, action)
    return lambda: _LIBC.sigaction(signal.SIGINT, action, None)


if os.name == "posix":
    _LIBC = ctypes.CDLL(None)
