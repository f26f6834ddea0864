"""Manages a GPU and its primary context, which is shared with CuPy, PyTorch and JAX."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from ptxexpr.cuda import nvrtc
from ptxexpr.cuda.allocator import LEGACY_STREAM, Allocator
from ptxexpr.cuda.driver import Driver
from ptxexpr.errors import DeviceError, PtxExprError
from ptxexpr.ptx.architectures import OLDEST_CAPABILITY

_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING
# A multiprocessor has 64 float32 units at these compute capabilities, and 128 at the others.
_CAPABILITIES_WITH_64_CORES = frozenset({60, 70, 72, 75, 80})


class Throughput(NamedTuple):
    """Holds a GPU's peak arithmetic throughput."""

    multiprocessors: int
    float32_rate: float  # thread-level instructions per second, over the whole GPU
    float64_ratio: int  # how many times slower float64 is: 2 on an H100, and 64 on a recent GeForce


class Device:
    """Represents one GPU. `with device:` pushes its context, and driver calls belong inside that.

    A thread's copies, launches and frees are all queued on `stream()`. Synchronise before sharing
    their results with another thread, which may be on another stream.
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
        self.driver_version: int = driver.cuDriverGetVersion()
        self._stream = ContextVar("stream", default=LEGACY_STREAM)
        self.stream: Callable[[], int] = self._stream.get
        self._idle_streams: list[int] = []
        self.context = driver.cuDevicePrimaryCtxRetain(self._handle)
        with self:
            memory = driver.cuDeviceTotalMem(self._handle)
            pooled = bool(self._attribute("MEMORY_POOLS_SUPPORTED"))
            self.allocator = Allocator(driver, ordinal, memory, self.stream, pooled=pooled)

    def __enter__(self) -> None:
        if not self.driver.usable:
            raise self.driver.unusable_error()
        self.driver.cuCtxPushCurrent(self.context)

    def __exit__(self, *_: object) -> None:
        self.driver.bindings.cuCtxPopCurrent()  # unchecked, so as not to mask a pending exception

    def synchronize(self) -> None:
        self.driver.cuStreamSynchronize(self.stream())

    @contextmanager
    def on(self, stream: int) -> Iterator[None]:
        """Make `stream` this thread's current stream, and synchronise it on exit, even on error."""
        token = self._stream.set(stream)
        try:
            yield
        finally:
            self._stream.reset(token)
            self.release(self.driver.cuStreamSynchronize, stream)

    @contextmanager
    def private_stream(self) -> Iterator[None]:
        """Enter the device on a non-blocking stream that no other thread is using."""
        with self:
            try:
                stream = self._idle_streams.pop()
            except IndexError:
                stream = int(self.driver.cuStreamCreate(_NON_BLOCKING))
            try:
                with self.on(stream):
                    yield
            finally:
                self._idle_streams.append(stream)

    def release(self, call: Callable[..., object], *arguments: object) -> None:
        """Make a driver call for clean-up, ignoring errors: a lost context frees its resources."""
        try:
            with self:
                call(*arguments)
        except PtxExprError:
            return

    def _speed(self) -> Throughput:
        multiprocessors = self._attribute("MULTIPROCESSOR_COUNT")
        cores = multiprocessors * (64 if self.capability in _CAPABILITIES_WITH_64_CORES else 128)
        hertz = 1e3 * self._attribute("CLOCK_RATE") or 1e9  # if the driver does not know it
        ratio = self._attribute("SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO")
        return Throughput(multiprocessors, cores * hertz, max(ratio, 1))

    def _attribute(self, name: str) -> int:
        attribute = getattr(self.driver.bindings.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self.driver.cuDeviceGetAttribute(attribute, self._handle))
