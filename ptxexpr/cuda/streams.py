"""Handles the caller's `stream=`, and synchronises with other libraries' streams."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from ptxexpr.cuda import discovery
from ptxexpr.cuda.allocator import LEGACY_STREAM
from ptxexpr.cuda.device import Device
from ptxexpr.cuda.pointers import is_readable
from ptxexpr.errors import InputTypeError, OptionError
from ptxexpr.util.strided import View

_DEFAULT_STREAMS = range(3)  # the handles 0 (null), 1 (legacy) and 2 (per-thread)

# The device of the current call's `stream=`, or None if it has none.
STREAM_DEVICE: ContextVar[Device | None] = ContextVar("given", default=None)


_MAY_WAIT: ContextVar[bool] = ContextVar("may_wait", default=True)

# Tells whether the current call may block until the GPU has done something.
may_wait = _MAY_WAIT.get


def use(view: View) -> None:
    """Order the current call after queued work on our own array, and its freeing after the call."""


def hold(*objects: object) -> None:
    """Keep objects that own device memory alive until the current call's work is done."""


@contextmanager
def detached(device: Device) -> Iterator[None]:
    """Do work that needs nothing from the call's stream, and finish it without waiting for that."""
    token = _MAY_WAIT.set(True)
    try:
        with device.private_stream():
            yield
    finally:
        _MAY_WAIT.reset(token)


@contextmanager
def using(stream: object, *, wait: bool = True) -> Iterator[None]:
    """Run a call on `stream`. Unless it is to `wait`, nothing in here blocks."""
    token = _MAY_WAIT.set(wait)
    try:
        with _on(stream):
            yield
    finally:
        _MAY_WAIT.reset(token)


@contextmanager
def _on(stream: object) -> Iterator[None]:
    if stream is None or (found := _resolve(stream)) is None:
        yield
        return
    device, handle = found
    with device:
        device.driver.cuStreamSynchronize(handle)
    token = STREAM_DEVICE.set(device)
    try:
        # On a worker thread, the per-thread stream's handle would name a different stream.
        with device.on(LEGACY_STREAM if handle in _DEFAULT_STREAMS else handle):
            yield
    finally:
        STREAM_DEVICE.reset(token)


def wait_for(stream: int, ordinal: int) -> None:
    """Wait for another library's stream, unless stream order already puts our work after it."""
    if not stream and STREAM_DEVICE.get() is None:
        return
    device = discovery.SYSTEM.device(ordinal)
    if (stream or LEGACY_STREAM) != device.stream():
        with device:
            device.driver.cuStreamSynchronize(stream)


def wait_for_all(ordinal: int) -> None:
    """Wait for memory that other code may be writing on any stream, by synchronising the context.

    If the caller gave `stream=`, which `using` has waited for, wait only for the default stream.
    """
    device = discovery.SYSTEM.device(ordinal)
    with device:
        if STREAM_DEVICE.get() is device:
            device.driver.cuStreamSynchronize(LEGACY_STREAM)
        else:
            device.driver.cuCtxSynchronize()


def _resolve(stream: object) -> tuple[Device, int] | None:
    """Return a stream's device and handle.

    Return None for a default stream on a thread that has no context, and so has queued nothing.
    """
    handle, driver = handle_of(stream), discovery.SYSTEM.driver()
    if handle in _DEFAULT_STREAMS and not int(driver.cuCtxGetCurrent()):
        return None
    context = driver.cuStreamGetCtx(handle)
    driver.cuCtxPushCurrent(context)
    try:
        ordinal = int(driver.cuCtxGetDevice())
    finally:
        driver.cuCtxPopCurrent()
    device = discovery.SYSTEM.device(ordinal)
    if int(context) != int(device.context):
        raise OptionError(
            "the stream belongs to a CUDA context of its own; make it in the primary context"
        )
    return device, handle


def handle_of(stream: object) -> int:
    """Return a stream's handle, checked to be readable, as the driver just dereferences it."""
    try:
        value = _raw_handle(stream)
        handle = int(getattr(value, "value", value) or 0)
    except (LookupError, TypeError, ValueError):
        raise InputTypeError(
            "stream must be a stream of CuPy, PyTorch, Numba or cuda.core, or a cudaStream_t as an "
            f"integer, not a {type(stream).__name__}"
        ) from None
    if handle not in _DEFAULT_STREAMS and not (0 < handle < 2**63 and is_readable(handle)):
        raise OptionError(f"stream={handle:#x} is not the handle of a stream")
    return handle


def _raw_handle(stream: Any) -> Any:
    if (protocol := getattr(stream, "__cuda_stream__", None)) is not None:
        return (protocol() if callable(protocol) else protocol)[1]
    for name in "cuda_stream", "handle":  # PyTorch's and Numba's, before they had the protocol
        if hasattr(stream, name) and hasattr(stream, "synchronize"):
            return getattr(stream, name)
    if hasattr(stream, "ptr") and hasattr(stream, "wait_event"):  # CuPy's likewise
        return stream.ptr
    if type(stream) is int or type(stream).__name__ in ("c_void_p", "CUstream", "cudaStream_t"):
        return stream
    raise TypeError
