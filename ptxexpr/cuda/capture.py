"""Detects stream capture, and keeps what a CUDA graph uses alive until it is destroyed.

The functions need `with device:`.
"""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from ptxexpr.cuda.driver import Driver
from ptxexpr.cuda.timeline import LEGACY_STREAM, Timeline
from ptxexpr.errors import OptionError
from ptxexpr.util import forks

if TYPE_CHECKING:
    from ptxexpr.cuda.device import Device

_NO_DESTRUCTOR_SYNC = 1  # CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
_MOVE = 1  # CU_GRAPH_USER_OBJECT_MOVE


def _lock_function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((f"PyThread_{name}_lock", ctypes.pythonapi))


# A graph's destructor runs on a thread of the driver's, perhaps after the interpreter has shut
# down. So all that it does is release one of CPython's bare locks, which needs no interpreter.
_allocate_lock = _lock_function("allocate", ctypes.c_void_p)
_acquire_lock = _lock_function("acquire", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
_release_lock = _lock_function("release", None, ctypes.c_void_p)
_free_lock = _lock_function("free", None, ctypes.c_void_p)


class Capture:
    """Follows one capture, and then the graph that it makes."""

    def __init__(self, device: Device, stream: int, capture_id: int, graph: Any) -> None:
        driver = device.driver
        self.id, self.thread = capture_id, threading.get_ident()
        self.held: list[object] = []
        self._device, self._destroyed = device, False
        # A stream of ours joins the capture, as the user's may be gone by the time that we ask.
        self._witness = [witness := device.take_stream()]
        device.order(stream, witness.handle)
        device.order(witness.handle, stream)
        self._lock = [lock := _allocate_lock()]
        _acquire_lock(lock, 0)
        destructor = driver.bindings.CUhostFn(ctypes.cast(_release_lock, ctypes.c_void_p).value)
        user_object = driver.cuUserObjectCreate(lock, destructor, 1, _NO_DESTRUCTOR_SYNC)
        driver.cuGraphRetainUserObject(graph, user_object, 1, _MOVE)

    def is_open(self) -> bool:
        """Tell whether it is still recording."""
        if any(is_captured(self._device.driver, each.handle) for each in self._witness):
            return True
        with suppress(IndexError):
            self._device.idle_streams.append(self._witness.pop())
        return False

    def is_destroyed(self) -> bool:
        """Tell whether the graph and its executables are gone, and their launches done."""
        with suppress(IndexError):
            if not _acquire_lock(lock := self._lock.pop(), 0):
                self._lock.append(lock)
                return False
            _free_lock(lock)
            self._destroyed = True
        return self._destroyed


def capture_of(device: Device, stream: int) -> Capture:
    """Return the capture that a stream is part of. The thread must be `relaxed`."""
    status, capture_id, graph, *_ = device.driver.cuStreamGetCaptureInfo(stream)
    if status.name != "CU_STREAM_CAPTURE_STATUS_ACTIVE":
        raise OptionError("an earlier error has invalidated the stream's capture; end it")
    if (capture := device.captures.get(int(capture_id))) is None:
        capture = Capture(device, stream, int(capture_id), graph)
        device.captures[capture.id] = capture
    return capture


def is_captured(driver: Driver, stream: int) -> bool:
    """Tell whether a stream's work goes into a graph, instead of running."""
    return stream > LEGACY_STREAM and bool(driver.cuStreamIsCapturing(stream))


def bars_default_stream(driver: Driver) -> bool:
    """Tell whether a blocking stream is being captured, which any use of the default one ends."""
    status = driver.bindings.cuStreamIsCapturing(LEGACY_STREAM)[0]
    return bool(status) and status.name == "CUDA_ERROR_STREAM_CAPTURE_IMPLICIT"


def is_under_way(device: Device, *, on_this_thread: bool = False) -> bool:
    """Tell whether any capture that we can see is recording. The driver has no such query."""
    for capture in list(device.captures.values()) if device.captures else ():
        if (not on_this_thread or capture.thread == threading.get_ident()) and capture.is_open():
            return True
    driver = device.driver
    for stream in current_streams(device.ordinal):
        if is_captured(driver, stream):
            return True
    return bars_default_stream(driver)


def current_streams(ordinal: int) -> list[int]:
    """Return this thread's current streams in CuPy and PyTorch, if the program uses those."""
    handles = []
    if (torch := forks.imported("torch")) and torch.cuda.is_initialized():
        handles.append(torch_stream(torch)(ordinal) or LEGACY_STREAM)
    if cupy := forks.imported("cupy"):
        handles.append(cupy.cuda.get_current_stream(ordinal).ptr or LEGACY_STREAM)
    return handles


def is_current(timeline: Timeline) -> bool:
    """Tell whether its stream is a library's current one, and so still exists."""
    handle, driver = timeline.handle, timeline.device.driver
    return (
        handle != LEGACY_STREAM
        and handle in current_streams(timeline.device.ordinal)
        and not is_captured(driver, handle)
        and int(driver.cuStreamGetId(handle)) == timeline.stream_id
    )


@functools.cache
def torch_stream(torch: Any) -> Any:
    """Return a function from a GPU's ordinal to the handle of PyTorch's current stream there."""
    if raw := getattr(torch._C, "_cuda_getCurrentRawStream", None):  # which makes no Stream object
        return raw
    return lambda ordinal: torch.cuda.current_stream(ordinal).cuda_stream


@contextmanager
def relaxed(driver: Driver) -> Iterator[None]:
    """Let this thread allocate, load kernels and wait for other streams during a capture."""
    modes = driver.bindings.CUstreamCaptureMode
    before = driver.cuThreadExchangeStreamCaptureMode(modes.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        yield
    finally:
        driver.bindings.cuThreadExchangeStreamCaptureMode(before)


def cannot_wait() -> OptionError:
    return OptionError(
        "this has to wait for the GPU, which nothing may do while a CUDA graph is being captured; "
        "pass wait=False and the capturing stream as stream=, or do it outside the capture"
    )


def not_in_capture() -> OptionError:
    return OptionError(
        "a CUDA graph is being captured, but this call is not part of it; pass wait=False and the "
        "capturing stream as stream=, or do it outside the capture"
    )
