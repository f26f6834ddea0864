"""The caller's `stream=`, and the streams on which other libraries fill their arrays."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from ptxexpr.cuda import discovery
from ptxexpr.cuda.allocator import LEGACY_STREAM
from ptxexpr.cuda.device import Device
from ptxexpr.cuda.pointers import is_readable
from ptxexpr.errors import InputTypeError, OptionError

_DEFAULT_STREAMS = range(3)  # the null one, the legacy one and the thread's own

# The GPU of the stream that the call in progress was given.
GIVEN: ContextVar[Device | None] = ContextVar("given", default=None)


@contextmanager
def using(stream: object) -> Iterator[None]:
    """Runs a call on this stream, after the work that is there: it may be filling host memory."""
    if stream is None or (found := _find(stream)) is None:
        yield
        return
    device, handle = found
    with device:
        device.driver.cuStreamSynchronize(handle)
    token = GIVEN.set(device)
    try:
        # To our helper threads, the handle of a thread's own stream would mean another.
        with device.on(LEGACY_STREAM if handle in _DEFAULT_STREAMS else handle):
            yield
    finally:
        GIVEN.reset(token)


def wait_for(stream: int, ordinal: int) -> None:
    """Until the work on another library's stream is done, unless ours is to follow it there."""
    if not stream and GIVEN.get() is None:
        return
    device = discovery.SYSTEM.device(ordinal)
    if (stream or LEGACY_STREAM) != device.stream():
        with device:
            device.driver.cuStreamSynchronize(stream)


def wait_for_all(ordinal: int) -> None:
    """For memory that others may fill on any stream. If the caller has named one, only that and
    the default stream count."""
    device = discovery.SYSTEM.device(ordinal)
    with device:
        if GIVEN.get() is device:
            device.driver.cuStreamSynchronize(LEGACY_STREAM)
        else:
            device.driver.cuCtxSynchronize()


def _find(stream: object) -> tuple[Device, int] | None:
    """None for a default stream of a thread that has no context, and so has queued nothing."""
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
    """A handle points into the driver's memory, and the driver follows it without a check."""
    try:
        value = _value_of(stream)
        handle = int(getattr(value, "value", value) or 0)
    except (LookupError, TypeError, ValueError):
        raise InputTypeError(
            "stream must be a stream of CuPy, PyTorch, Numba or cuda.core, or a cudaStream_t as an "
            f"integer, not a {type(stream).__name__}"
        ) from None
    if handle not in _DEFAULT_STREAMS and not (0 < handle < 2**63 and is_readable(handle)):
        raise OptionError(f"stream={handle:#x} is not the handle of a stream")
    return handle


def _value_of(stream: Any) -> Any:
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
