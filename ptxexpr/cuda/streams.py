"""Runs a call on the caller's `stream=`, and orders it after other streams' work on its arrays.

A call that waits blocks the host until its inputs are ready. One that does not wait orders streams
by events instead, and has no need of those while everything is on the default stream.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

from ptxexpr.cuda import capture, discovery, mapped
from ptxexpr.cuda.device import Device
from ptxexpr.cuda.pointers import is_readable
from ptxexpr.cuda.timeline import CALL, LEGACY_STREAM, Call, Timeline, Tracked
from ptxexpr.errors import InputTypeError, OptionError
from ptxexpr.util.fifo_cache import FifoCache
from ptxexpr.util.strided import View

_DEFAULT_STREAMS = range(3)  # the handles 0 (null), 1 (legacy) and 2 (per-thread)
_MAX_HELD = 8  # objects that share a timeline's event, which each call moves on
_MAX_USERS = 8  # timelines of one allocation, beyond which the finished ones are forgotten

# The device of the current call's `stream=`, or None if it has none.
STREAM_DEVICE: ContextVar[Device | None] = ContextVar("given", default=None)

_timelines: FifoCache[int, Timeline] = FifoCache(256)  # by the stream's handle


class using(Call):
    """Runs a call on `stream`, or on the enclosing call's if that is None.

    Unless it is to `wait`, nothing in here blocks, and the stream may be one that is captured.
    """

    _timeline: Timeline | None = None
    _relaxed: ExitStack | None = None
    _producers: frozenset[tuple[Device, int]] = frozenset()  # streams that are to wait for it
    _kept: tuple[tuple[Device, object], ...] = ()  # other libraries' memory

    def __init__(self, stream: object, *, wait: bool = True) -> None:
        self._stream, self.wait = stream, wait

    def __enter__(self) -> None:
        if self._stream is not None and (timeline := self._open()):
            with timeline.lock:
                timeline.pins += 1
            self._timeline, device = timeline, timeline.device
            self._tokens = STREAM_DEVICE.set(device), device.current.set(timeline)
        elif (outer := CALL.get()).graph or outer.detached:
            self.capture, self.graph, self.detached = outer.capture, outer.graph, outer.detached
        self._token = CALL.set(self)

    def __exit__(self, kind: object, *_: object) -> None:
        try:
            if kind:
                abandon()
            if self._producers or self._kept:
                self._hand_back()
        finally:
            CALL.reset(self._token)
            del self._token, self._stream  # as memory refers to the call that allocated it
            if self._timeline is not None:
                self._close(self._timeline)

    def _open(self) -> Timeline | None:
        handle = handle_of(self._stream)
        if (timeline := timeline_of(handle)) is None:
            return None
        device = timeline.device
        if timeline.capture is not None:
            if self.wait:
                raise capture.cannot_wait()
            self.capture = self.graph = timeline.capture
            self.capture.held.append(timeline)  # for its event
            self._relaxed = ExitStack()
            with device:
                self._relaxed.enter_context(capture.relaxed(device.driver))
        elif self.wait:
            with device:
                device.check_uncaptured(waits=True)
                device.driver.cuStreamSynchronize(handle)
        return timeline

    def _hand_back(self) -> None:
        """Let the borrowed arrays' owners free or overwrite them at once."""
        for device, stream in self._producers:
            with device:
                device.order(device.stream(), stream)
        for device in {device for device, _ in self._kept}:
            with device:
                device.retire()
                device.keep(self._kept, device.stream())
        self._producers, self._kept = frozenset(), ()

    def _close(self, timeline: Timeline) -> None:
        device = timeline.device
        STREAM_DEVICE.reset(self._tokens[0])
        device.current.reset(self._tokens[1])
        try:
            if self.wait:
                device.release(device.driver.cuStreamSynchronize, timeline.handle)
            elif timeline is not device.default:
                with device:
                    timeline.record()
                    if len(timeline.held) > _MAX_HELD:
                        _set_apart(timeline)
        finally:
            with timeline.lock:
                timeline.pins -= 1
            if self._relaxed is not None:
                device.release(self._relaxed.close)


def _set_apart(timeline: Timeline) -> None:
    """Give what a timeline holds an event of its own, unless another call on it is under way."""
    with timeline.lock:
        if timeline.pins > 1:
            return
        held, timeline.held = timeline.held, {}
    timeline.device.retire()
    timeline.device.keep(held, timeline.handle)


def may_wait() -> bool:
    """Tell whether the current call may block until the GPU has done something."""
    return CALL.get().wait


def is_capturing() -> bool:
    """Tell whether the current call's work goes into a graph, and so is not computed yet."""
    return CALL.get().capture is not None


@contextmanager
def detached(device: Device) -> Iterator[None]:
    """Do work that needs nothing from the call's stream, and finish it without waiting for that."""
    with device, capture.relaxed(device.driver), device.private_stream(detached=True):
        yield


def abandon(device: Device | None = None) -> None:
    """End a call that is failing. If it may wait, finish its work and discard its fault."""
    if (call := CALL.get()).wait and call.capture is None:
        for each in [device] if device else mapped.recording_devices():
            each.release(each.synchronize)
            mapped.discard_fault(each)


def use(view: View) -> None:
    """Order the current call's reads of our own array after its writes, and before its freeing."""
    memory = view.owner
    if not isinstance(memory, Tracked):
        keep(memory, view.device)
    elif memory._shared or memory._consumers:
        acquire(memory)
    elif (timeline := memory._device.timeline()) not in memory._ordered:
        if not memory._users and CALL.get().wait:
            return
        writers = [user for user, writes in list(memory._users.items()) if writes]
        follow(timeline, writers)
        if timeline.capture is not None:
            timeline.capture.held.append(memory)
            return
        _add_user(memory, timeline, writes=False)
        if not any(writer.capture for writer in writers):  # which may write it again at any time
            memory._ordered += (timeline,)


def acquire(memory: Tracked) -> None:
    """Order the current call after all work on a `DeviceArray`'s memory, which it may write."""
    device, call = memory._device, CALL.get()
    users, timeline = memory._users, device.timeline()
    if (users or not call.wait) and not (len(users) == 1 and users.get(timeline)):
        follow(timeline, list(users))
        _add_user(memory, timeline, writes=True)
        memory._ordered = ()
        if call.capture is not None:
            call.capture.held.append(memory)
    if call.capture is not None or not (memory._shared or memory._consumers):
        return
    with device:
        if memory._shared and call.wait:
            device.check_uncaptured(waits=True)
            if STREAM_DEVICE.get() is device:  # which `using` has waited for
                device.driver.cuStreamSynchronize(LEGACY_STREAM)
            else:
                device.driver.cuCtxSynchronize()
        for stream in foreign_streams(memory, timeline, guess=not call.wait):
            wait_for(stream, device.ordinal)
    if memory._shared:
        keep(memory, device.ordinal)


def hold(*objects: object) -> None:
    """Keep objects that own our device memory alive until the current call's work is done.

    The default stream needs nothing, as memory that no call is known to use is freed in its order.
    """
    if (call := CALL.get()).graph is not None:
        call.graph.held.append(objects)
        return
    device = STREAM_DEVICE.get()
    if device and not call.wait and (timeline := device.timeline()) is not device.default:
        timeline.held.update(zip(map(id, objects), objects, strict=True))
        device.holding.add(timeline)


def keep(owner: object, ordinal: int) -> None:
    """Keep another library's memory alive until the current call's work on a GPU is done."""
    if (call := CALL.get()).capture is not None:
        call.capture.held.append(owner)
    elif not call.wait and owner is not None:
        assert isinstance(call, using)
        device = discovery.SYSTEM.device(ordinal)
        if device.captures:
            with device:
                device.check_uncaptured()
        call._kept += ((device, owner),)


def wait_for(stream: int, ordinal: int) -> None:
    """Order the call after another library's stream, and if it does not wait, that after it."""
    if not stream and STREAM_DEVICE.get() is None:
        return
    device, call, stream = discovery.SYSTEM.device(ordinal), CALL.get(), stream or LEGACY_STREAM
    if stream == device.stream():
        return
    with device:
        if capture.is_captured(device.driver, stream):
            if call.capture is None or capture.capture_of(device, stream) is not call.capture:
                raise capture.not_in_capture()
        elif call.capture is not None:
            return  # as whoever launches the graph orders that
        elif call.wait:
            device.check_uncaptured(waits=True)
            device.driver.cuStreamSynchronize(stream)
            return
        assert isinstance(call, using)
        device.order(stream, device.stream())
        call._producers |= {(device, stream)}


def follow(timeline: Timeline, others: Iterable[Timeline]) -> None:
    """Order a timeline's next work after what the others hold."""
    device, ours = timeline.device, timeline.capture
    for other in others:
        if other is timeline:
            continue
        with device:
            if other.capture is not None and other.capture.is_open():
                if other.capture is not ours:
                    raise capture.not_in_capture()
                other.precede_in_capture(timeline.handle)
            elif ours is None:
                if device.default in (timeline, other) and capture.bars_default_stream(
                    device.driver
                ):
                    raise capture.not_in_capture()
                other.precede(timeline.handle)
            elif other.capture is None:  # a graph cannot depend on work outside it
                finish(other)


def finish(timeline: Timeline) -> None:
    """Block during a capture until a timeline's work is done.

    The default stream is out of reach if the capturing stream is a blocking one, but then a launch
    on that stream follows it anyway.
    """
    device = timeline.device
    if timeline is not device.default or not capture.bars_default_stream(device.driver):
        with capture.relaxed(device.driver):
            timeline.finish()


def foreign_streams(memory: Tracked, timeline: Timeline, *, guess: bool) -> set[int]:
    """Return the streams, other than a timeline's, on which other libraries may be using memory.

    If they have its bare address, `guess` their current streams. If a stream that they named may
    have been destroyed, which leaves no other way to follow it, wait for the whole GPU.
    """
    device = memory._device
    streams = set()
    if memory._shared and guess:
        streams = {LEGACY_STREAM, *capture.current_streams(device.ordinal)}
    for consumer in memory._consumers:
        if consumer in (timeline, device.default) or capture.is_current(consumer):
            streams.add(consumer.handle)
        else:
            device.check_uncaptured(waits=True)
            device.driver.cuCtxSynchronize()
    return streams - {timeline.handle}


def _add_user(memory: Tracked, timeline: Timeline, *, writes: bool) -> None:
    users, device = memory._users, memory._device
    if len(users) >= _MAX_USERS and timeline not in users:
        memory._ordered = ()
        with device, capture.relaxed(device.driver):
            for user in list(users):
                if user.is_finished():
                    users.pop(user, None)
    users[timeline] = writes or users.get(timeline, False)


def timeline_of(handle: int) -> Timeline | None:
    """Return a live stream's timeline, or a new one for a call if the stream is being captured.

    Return None for a default stream on a thread that has no context, and so has queued nothing.
    """
    driver = discovery.SYSTEM.driver()
    if (known := _timelines.get(handle)) and known.device.driver is driver:
        with known.device:  # a new stream may have the handle of one that was destroyed
            is_captured = capture.is_captured(driver, handle)
            if not is_captured and int(driver.cuStreamGetId(handle)) == known.stream_id:
                return known
    if handle in _DEFAULT_STREAMS and not int(driver.cuCtxGetCurrent()):
        return None
    driver.cuCtxPushCurrent(context := driver.cuStreamGetCtx(handle))
    try:
        with capture.relaxed(driver):
            device = discovery.SYSTEM.device(int(driver.cuCtxGetDevice()))
            if int(context) != int(device.context):
                raise OptionError(
                    "the stream belongs to a CUDA context of its own; make it in the primary "
                    "context"
                )
            if capture.is_captured(driver, handle):
                return Timeline(device, handle, capture=capture.capture_of(device, handle))
        # On a worker thread, the per-thread stream's handle would name a different stream. The
        # legacy stream waits for it, and it for the legacy stream.
        if handle in _DEFAULT_STREAMS:
            return device.default
        _timelines.put(handle, known := Timeline(device, handle, int(driver.cuStreamGetId(handle))))
        return known
    finally:
        driver.cuCtxPopCurrent()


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
    is_known = handle in _DEFAULT_STREAMS or _timelines.get(handle)
    if not is_known and not (0 < handle < 2**63 and is_readable(handle)):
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
