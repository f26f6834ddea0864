"""Find the GPUs, or the reason why none is usable."""

import ctypes
import importlib
import os
import sys
import warnings

from ptxexpr.cuda import packages
from ptxexpr.cuda.device import Device
from ptxexpr.cuda.driver import Driver, DriverError
from ptxexpr.errors import DeviceError, DeviceLostError, OutOfMemoryError
from ptxexpr.util import forks

LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_DEVICE_FILE = "/dev/nvidiactl"


class NoGpuError(DeviceError):
    """Signal that no NVIDIA GPU is visible. Unlike a broken GPU, this causes no warning."""


class System:
    """Hold this process's driver and devices, loading each on first use."""

    def __init__(self, driver: Driver | None = None) -> None:
        self._driver = driver
        self._devices: dict[int, Device] = {}
        self._has_default = True

    def driver(self) -> Driver:
        if self._driver is None:
            self._driver = forks.shielded(self._load)
        if not self._driver.usable:
            raise self._driver.unusable_error()
        return self._driver

    def _load(self) -> Driver:
        self._driver = self._driver or _load_driver()
        return self._driver

    def device(self, ordinal: int) -> Device:
        driver = self.driver()
        if ordinal not in self._devices:
            with forks.setup():
                if ordinal not in self._devices:
                    self._devices[ordinal] = Device(driver, ordinal)
        return self._devices[ordinal]

    def default_device(self) -> Device | None:
        """Return the first GPU, or None. Warn once if a GPU is present but unusable."""
        if self._has_default:
            try:
                return self.device(0)
            except DeviceLostError:
                raise
            except NoGpuError:
                self._has_default = False
            except (DeviceError, OutOfMemoryError) as error:
                self._has_default = False
                message = f"ptxexpr is using the CPU because the GPU is unusable: {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        return None


SYSTEM = System()


def cuda_version(library: ctypes.CDLL) -> int:
    """Return the driver library's CUDA version, such as 12040, or 0 if the query fails."""
    version = ctypes.c_int()
    return 0 if library.cuDriverGetVersion(ctypes.byref(version)) else version.value


def _load_driver() -> Driver:
    """Load and initialise the CUDA driver, or raise an error that names the cause and the fix."""
    try:
        library = ctypes.CDLL(LIBRARY)
    except OSError as error:
        if os.path.exists(_DEVICE_FILE):
            raise DeviceError(
                f"the NVIDIA driver is running, but its library did not load ({error}); add its "
                "folder to LD_LIBRARY_PATH, or start the container with the driver's libraries"
            ) from None
        raise NoGpuError(
            "no NVIDIA driver is installed; for a GPU, install release 525 or later"
        ) from None

    if not (version := cuda_version(library)):
        raise DeviceError(
            f"{LIBRARY} does not give its version, so it may be the CUDA toolkit's stub; take any "
            "stubs folder out of LD_LIBRARY_PATH"
        )
    if version < 12000:
        raise DeviceError("the NVIDIA driver is too old; install release 525 or later")
    cuda = version // 1000
    try:
        bindings = importlib.import_module("cuda.bindings.driver")
    except ImportError as error:
        if library.cuInit(0) == 100:  # CUDA_ERROR_NO_DEVICE
            raise NoGpuError("the NVIDIA driver sees no GPU") from None
        raise DeviceError(f"{error}; {packages.advice_for_bindings(cuda)}") from None
    if cuda < bindings.CUDA_VERSION // 1000:
        raise DeviceError(
            f"the driver is for CUDA {cuda}, which is older than cuda-bindings; "
            f"update the driver, or install ptxexpr with its [cu{cuda}] extra"
        )

    driver = Driver(bindings)
    try:
        driver.cuInit(0)
    except DriverError as error:
        if error.code == "CUDA_ERROR_NO_DEVICE":
            raise NoGpuError("the NVIDIA driver sees no GPU; check CUDA_VISIBLE_DEVICES") from None
        raise DeviceError(
            f"{error}; check that nvidia-smi works, and that this process was not forked from one "
            "that had used CUDA"
        ) from None
    return driver
