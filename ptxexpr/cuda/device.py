"""Manages a GPU and its primary context, which is shared with CuPy, PyTorch and JAX."""

import collections
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

from ptxexpr.cuda import capture, nvrtc
from ptxexpr.cuda.allocator import Allocator
from ptxexpr.cuda.driver import Driver
from ptxexpr.cuda.timeline import CALL, DISABLE_TIMING, LEGACY_STREAM, Call, Timeline
from ptxexpr.errors import DeviceError, PtxExprError
from ptxexpr.ptx.architectures import OLDEST_CAPABILITY, Limits

_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING
# A multiprocessor has 64 float32 units at these compute capabilities, and 128 at the others.
_CAPABILITIES_WITH_64_CORES = frozenset({60, 70, 72, 75, 80})
_WEAK_FLOAT64_RATIO = 16
# Of the interpreter: so many blocks of one warp fill the registers. The driver adds 1 KB to each.
_BLOCKS, _BLOCK_SHARED_BYTES = 32, 5 * 1024


class Throughput(NamedTuple):
    """Holds a GPU's peak arithmetic throughput."""

    multiprocessors: int
    float32_rate: float  # thread-level instructions per second, over the whole GPU
    float64_ratio: int  # how many times slower float64 is: 2 on an H100, and 64 on a recent GeForce


class Device:
    """Represents one GPU. `with device:` pushes its context, and driver calls belong inside that.

    A thread's copies, launches and frees are all queued on `stream()`. Synchronise before sharing
    their results with another thread, which may be on another stream, or see `streams.use`.
    """

    def __init__(self, driver: Driver, ordinal: int) -> None:
        count = driver.cuDeviceGetCount()
        if not 0 <= ordinal < count:
            raise DeviceError(f"there is no cuda:{ordinal}; the driver sees {count} GPU(s)")
        self.driver = driver
        self.ordinal = ordinal
        self._handle = driver.cuDeviceGet(ordinal)
        self.name: str = driver.cuDeviceGetName(128, self._handle).partition(b"\0")[0].decode()
        major, minor = (
            self._attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR")
        )
        self.capability = 10 * major + minor
        if self.capability < OLDEST_CAPABILITY:
            raise DeviceError(f"{self.name} has compute capability {major}.{minor}; 6.0 is needed")
        nvrtc.check_support(self.capability)
        self.speed = self._speed()
        self.limits = self._limits()
        self.driver_version: int = driver.cuDriverGetVersion()
        self.default = Timeline(self, LEGACY_STREAM)
        self.current = ContextVar("timeline", default=self.default)
        self.timeline: Callable[[], Timeline] = self.current.get
        self.idle_streams: list[Timeline] = []
        self.captures: dict[int, capture.Capture] = {}  # by id, until their graphs are destroyed
        self.holding: set[Timeline] = set()  # those that hold something
        self._idle_events: list[Any] = []
        self._kept = collections.deque[tuple[Any, object]]()  # what lives until an event has passed
        self._deferred = collections.deque[Callable[[], object]]()  # until captures have ended
        self.context = driver.cuDevicePrimaryCtxRetain(self._handle)
        with self:
            memory = driver.cuDeviceTotalMem(self._handle)
            pooled = bool(self._attribute("MEMORY_POOLS_SUPPORTED"))
            self.allocator = Allocator(self, memory, pooled=pooled)

    def __enter__(self) -> None:
        if not self.driver.usable:
            raise self.driver.unusable_error()
        self.driver.cuCtxPushCurrent(self.context)

    def __exit__(self, *_: object) -> None:
        self.driver.bindings.cuCtxPopCurrent()  # unchecked, so as not to mask a pending exception

    def stream(self) -> int:
        return self.timeline().handle

    def synchronize(self) -> None:
        """Wait for the current stream, even in a call that otherwise does not wait."""
        self.check_uncaptured(waits=True)
        self.driver.cuStreamSynchronize(self.timeline().handle)
        self.collect()

    def check_uncaptured(self, *, waits: bool = False) -> None:
        """Raise before a driver call that would invalidate a capture on this thread.

        A captured call has relaxed the driver's rules, and so may do anything that never `waits`.
        """
        call = CALL.get()
        if call.capture is not None:
            if waits:
                raise capture.cannot_wait()
        elif not call.detached and capture.is_under_way(self, on_this_thread=True):
            raise capture.cannot_wait() if waits else capture.not_in_capture()

    def order(self, first: int, then: int) -> None:
        """Make the stream `then` wait for the work that `first` now holds."""
        self.driver.cuStreamWaitEvent(then, event := self._record(first), 0)
        self._idle_events.append(event)

    def keep(self, objects: object, stream: int) -> None:
        """Keep objects alive until the work that a stream now holds is done."""
        self._kept.append((self._record(stream), objects))

    def retire(self, *, wait: bool = False) -> bool:
        """Drop kept objects whose work is done, after a `wait` for the oldest; tell if any were."""
        count, dropped = 0, []  # whose finalisers run on return, under no lock
        with suppress(IndexError), capture.relaxed(self.driver):
            for timeline in list(self.holding):
                with timeline.lock:
                    if timeline.is_finished():
                        self.holding.discard(timeline)
                        dropped.append(timeline.held)
                        timeline.held = {}
            while True:
                event, _ = entry = self._kept.popleft()
                is_done = False
                try:
                    if wait and not count:
                        self.driver.cuEventSynchronize(event)
                    is_done = self.has_passed(event)
                finally:
                    if not is_done:
                        self._kept.appendleft(entry)
                if not is_done:
                    break
                self._idle_events.append(event)
                count += 1
        return count > 0

    def has_passed(self, event: Any) -> bool:
        return not self.driver.bindings.cuEventQuery(event)[0]

    def collect(self) -> None:
        """Drop what finished work and destroyed graphs held, and do what captures had put off."""
        if self._kept or self.holding:
            self.retire()
        for each in list(self.captures.values()) if self.captures else ():
            if each.is_destroyed() and not each.is_open():
                self.captures.pop(each.id, None)
                each.held.clear()
        if self._deferred and CALL.get().wait and not capture.is_under_way(self):
            with suppress(IndexError):
                while True:
                    self.release(self._deferred.popleft())

    def take_stream(self) -> Timeline:
        """Return a non-blocking stream that nothing else is using. It goes to `idle_streams`."""
        try:
            return self.idle_streams.pop()
        except IndexError:
            return Timeline(self, int(self.driver.cuStreamCreate(_NON_BLOCKING)))

    @contextmanager
    def private_stream(self, *, detached: bool = False) -> Iterator[None]:
        """Enter the device on a stream of its own, and synchronise that on exit, even on error."""
        call, outer = Call(), CALL.get()
        call.detached, call.graph = detached or outer.detached, outer.graph
        with self:
            timeline = self.take_stream()
            tokens = CALL.set(call), self.current.set(timeline)
            timeline.pins = 1
            try:
                yield
                self.driver.cuStreamSynchronize(timeline.handle)
            except BaseException:
                self.release(self.driver.cuStreamSynchronize, timeline.handle)
                raise
            finally:
                CALL.reset(tokens[0])
                self.current.reset(tokens[1])
                timeline.pins = 0
                self.idle_streams.append(timeline)

    def dispose(self, free: Callable[[], object]) -> None:
        """Free a resource from a finaliser: now, or else once no capture is left to be ruined."""

        def attempt() -> None:
            if capture.is_under_way(self):
                self._deferred.append(free)
            else:
                with capture.relaxed(self.driver):  # for a capture that we cannot see
                    free()

        self.release(attempt)

    def release(self, call: Callable[..., object], *arguments: object) -> None:
        """Make a driver call for clean-up, ignoring errors: a lost context frees its resources."""
        try:
            with self:
                call(*arguments)
        except PtxExprError:
            return

    def _record(self, stream: int) -> Any:
        try:
            event = self._idle_events.pop()
        except IndexError:
            event = self.driver.cuEventCreate(DISABLE_TIMING)
        self.driver.cuEventRecord(event, stream)
        return event

    def _speed(self) -> Throughput:
        multiprocessors = self._attribute("MULTIPROCESSOR_COUNT")
        cores = multiprocessors * (64 if self.capability in _CAPABILITIES_WITH_64_CORES else 128)
        hertz = 1e3 * self._attribute("CLOCK_RATE") or 1e9  # if the driver does not know it
        ratio = self._attribute("SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO")
        return Throughput(multiprocessors, cores * hertz, max(ratio, 1))

    def _limits(self) -> Limits:
        fitting = self._attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR") // _BLOCK_SHARED_BYTES
        blocks = min(self._attribute("MAX_BLOCKS_PER_MULTIPROCESSOR"), fitting)
        return Limits(self.speed.float64_ratio >= _WEAK_FLOAT64_RATIO, blocks < _BLOCKS)

    def _attribute(self, name: str) -> int:
        attribute = getattr(self.driver.bindings.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self.driver.cuDeviceGetAttribute(attribute, self._handle))
