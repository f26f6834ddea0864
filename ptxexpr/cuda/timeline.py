"""Tracks queued work: the streams that it is on, the memory that it uses, and the current call."""

from __future__ import annotations

import itertools
import threading
import weakref
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ptxexpr.cuda.capture import Capture
    from ptxexpr.cuda.device import Device

# The handle of the legacy default stream, in the driver, DLPack and `__cuda_array_interface__`.
LEGACY_STREAM = 1
DISABLE_TIMING = 2  # CU_EVENT_DISABLE_TIMING
_RECORD_EXTERNAL = 1  # CU_EVENT_RECORD_EXTERNAL: a graph records the event at each launch

# Returns a number that is greater than any before it.
tick = itertools.count(1).__next__


class Timeline:
    """Stands for a stream, which its owner may destroy whenever no call is running on it.

    So each call that does not wait ends by recording an event, which outlives the stream. The
    default stream is never destroyed, and its event is recorded only when another has to wait.
    A captured call has a timeline of its own, whose event each launch of the graph records.

    The methods need `with device:`.
    """

    def __init__(
        self, device: Device, handle: int, stream_id: int = 0, capture: Capture | None = None
    ) -> None:
        self.device, self.handle, self.stream_id, self.capture = device, handle, stream_id, capture
        self.pins = int(handle == LEGACY_STREAM)  # while there are any, the stream exists
        self.recorded = 0  # the `tick` before which all its work is covered by the event
        self.held: dict[int, object] = {}  # by id, what lives until the event has passed
        self.lock = threading.RLock()  # over `pins`, and the emptying of `held`
        self._event: Any = None
        self._edge: Any = None  # an event that orders other streams within the same capture

    def record(self) -> None:
        """Make the event cover all that the stream now holds. The stream must exist."""
        driver, now = self.device.driver, tick()
        if self._event is None:
            self._event = self._new_event()
        if self.capture is None:
            driver.cuEventRecord(self._event, self.handle)
        else:
            driver.cuEventRecordWithFlags(self._event, self.handle, _RECORD_EXTERNAL)
            self._edge = self._new_event()
            driver.cuEventRecord(self._edge, self.handle)
        self.recorded = now

    def precede(self, stream: int) -> None:
        """Make a stream that is not being captured wait for this one's work."""
        if (event := self._latest()) is not None:
            self.device.driver.cuStreamWaitEvent(stream, event, 0)

    def precede_in_capture(self, stream: int) -> None:
        """Make a stream of the same capture wait for this one's work."""
        if stream != self.handle and self._edge is not None:
            self.device.driver.cuStreamWaitEvent(stream, self._edge, 0)

    def finish(self) -> None:
        """Block the host until the work is done."""
        if (event := self._latest()) is not None:
            self.device.driver.cuEventSynchronize(event)

    def is_finished(self) -> bool:
        """Tell whether no work is left, and none will be added by a call or a graph."""
        if self.capture:
            return self.capture.is_destroyed()
        return not self.pins and (self._event is None or self.device.has_passed(self._event))

    def _latest(self) -> Any:
        with self.lock:
            if self.pins and self.capture is None:
                self.record()
            return self._event

    def _new_event(self) -> Any:
        device = self.device
        event = device.driver.cuEventCreate(DISABLE_TIMING)
        weakref.finalize(self, device.release, device.driver.cuEventDestroy, event).atexit = False
        return event


class Tracked:
    """Is device memory that knows which queued work may still use it."""

    __slots__ = ("_consumers", "_device", "_ordered", "_shared", "_users")

    _device: Device
    # The timelines of calls that did not wait, and whether each may write it. Empty if none did.
    _users: dict[Timeline, bool]
    _ordered: tuple[Timeline, ...]  # those of them that already follow every writer
    _consumers: tuple[Timeline, ...]  # on which other libraries may use it until it is freed
    _shared: bool  # whether other code has the address, to use on streams that we do not know


class Call:
    """Describes how the current thread's work is run. The defaults are those of a plain call."""

    wait = True
    detached = False  # whether it is on a private stream, apart from the call around it
    capture: Capture | None = None  # that records its work
    graph: Capture | None = None  # that keeps its memory, which is also so for detached work


PLAIN = Call()
CALL: ContextVar[Call] = ContextVar("call", default=PLAIN)
