"""Orders the readers of a `DeviceArray` after the queued work on its memory.

Memory that no such work has touched is complete, and its consumers may use it on any stream.
Otherwise a DLPack consumer is taken at its word, and nothing blocks the host.
"""

from ptxexpr.cuda import capture, streams
from ptxexpr.cuda.timeline import LEGACY_STREAM, Timeline, Tracked

_NO_STREAM = -1  # a DLPack consumer will synchronise by itself


def to_host(memory: Tracked) -> None:
    """Order a download on the current stream. It needs `with device:`."""
    device = memory._device
    device.check_uncaptured(waits=True)
    streams.follow(device.timeline(), list(memory._users))
    if memory._shared:
        device.driver.cuCtxSynchronize()
    elif memory._consumers:
        for stream in streams.foreign_streams(memory, device.timeline(), guess=False):
            device.order(stream, device.stream())


def by_address(memory: Tracked) -> None:
    """Wait for queued work, as whoever gets a bare address cannot know of it."""
    if memory._users:
        with memory._device:
            _finish(memory)
    memory._shared = True


def by_dlpack(memory: Tracked, stream: object) -> None:
    """Make the consumer's stream wait, and free the memory after what that stream then holds."""
    device, users = memory._device, memory._users
    handle = LEGACY_STREAM if stream is None else stream
    is_all_default = not memory._shared and {*users, *memory._consumers} == {device.default}
    if is_all_default and handle == LEGACY_STREAM:
        memory._consumers = (device.default,)
        return
    if handle == _NO_STREAM:
        by_address(memory)
        return
    with device:
        if capture.is_under_way(device):
            _during_capture(memory, [streams.handle_of(handle)])
        elif not users:
            _complete(memory)
        elif consumer := _order(memory, streams.handle_of(handle)):
            if consumer is not device.default:
                consumer.record()  # now that it is known to exist, for memory that it has let go
            if consumer not in memory._consumers:
                memory._consumers += (consumer,)


def by_interface(memory: Tracked) -> int | None:
    """Return the stream that a consumer of `__cuda_array_interface__` must follow, if any.

    PyTorch ignores it, so its current stream is made to wait as well.
    """
    with (device := memory._device):
        current = capture.current_streams(device.ordinal)
        if capture.is_under_way(device):
            _during_capture(memory, current)
            return None
        if not memory._users:
            _complete(memory)
            return None
        for stream in {LEGACY_STREAM, *current}:
            _order(memory, stream)
    memory._shared = True
    return LEGACY_STREAM


def _complete(memory: Tracked) -> None:
    if memory._shared:  # so an earlier consumer may be writing it
        memory._device.driver.cuCtxSynchronize()
    memory._shared = True


def _order(memory: Tracked, stream: int) -> Timeline | None:
    """Make a stream wait for all known work on the memory. Return its timeline, if it has one."""
    device = memory._device
    timeline = streams.timeline_of(stream)
    if timeline is None or timeline.device is not device or timeline.capture is not None:
        _during_capture(memory, [stream])
        return None
    streams.follow(timeline, list(memory._users))
    if memory._shared or memory._consumers:
        for other in streams.foreign_streams(memory, timeline, guess=True):
            device.order(other, timeline.handle)
    return timeline


def _during_capture(memory: Tracked, consumers: list[int]) -> None:
    """Order captured consumers within their graph, which keeps the memory; and wait otherwise."""
    device, memory._shared = memory._device, True
    captured = [each for each in consumers if capture.is_captured(device.driver, each)]
    for stream in captured:
        with capture.relaxed(device.driver):
            graph = capture.capture_of(device, stream)
        graph.held.append(memory)
        streams.follow(Timeline(device, stream, capture=graph), list(memory._users))
    if not captured:
        _finish(memory)


def _finish(memory: Tracked) -> None:
    for user in list(memory._users):
        if user.capture is None or not user.capture.is_open():
            streams.finish(user)
