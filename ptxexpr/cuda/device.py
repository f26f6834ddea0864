"""A GPU and its primary context, which we share with CuPy, PyTorch and JAX."""

from collections.abc import Callable

from ptxexpr.cuda import nvrtc
from ptxexpr.cuda.allocator import Allocator
from ptxexpr.cuda.driver import FORKED, STREAM, Driver
from ptxexpr.errors import DeviceError
from ptxexpr.ptx.targets import OLDEST_CAPABILITY


class Device:
    """Driver calls belong inside `with device:`, which restores the caller's context after."""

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
        self.driver_version: int = driver.cuDriverGetVersion()
        self.stream = driver.bindings.CUstream(STREAM)
        self._context = driver.cuDevicePrimaryCtxRetain(self._handle)
        with self:
            memory = driver.cuDeviceTotalMem(self._handle)
            pooled = bool(self._attribute("MEMORY_POOLS_SUPPORTED"))
            self.allocator = Allocator(driver, ordinal, memory, pooled=pooled)

    def __enter__(self) -> None:
        if self.driver.forked:
            raise DeviceError(FORKED)
        self.driver.cuCtxPushCurrent(self._context)

    def __exit__(self, *_: object) -> None:
        self.driver.cuCtxPopCurrent()

    def synchronize(self) -> None:
        self.driver.cuStreamSynchronize(self.stream)

    def release(self, call: Callable[..., object], *arguments: object) -> None:
        """Makes a driver call for a finaliser. If the context is lost, so is the resource."""
        try:
            with self:
                call(*arguments)
        except DeviceError:
            return

    def _attribute(self, name: str) -> int:
        attribute = getattr(self.driver.bindings.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self.driver.cuDeviceGetAttribute(attribute, self._handle))
