"""Wraps the CUDA driver API, and checks every return code."""

from typing import Any

from ptxexpr.errors import DeviceError, DeviceLostError, OutOfMemoryError
from ptxexpr.util import forks

_FORKED = (
    "CUDA does not work in a process forked after its parent used it; start workers with "
    "multiprocessing's 'spawn' method, or use host data and device='cpu'"
)
_RESTART = "The process must be restarted to use the GPU again; device='cpu' still works"
# The errors after which every call fails, by their numbers in cuda.h.
_STICKY = frozenset({214, 226, 700, 702, 709, 710, *range(714, 720), 721, 810, 911})


class DriverError(DeviceError):
    """Reports a failed driver call. `code` is its status, such as "CUDA_ERROR_INVALID_VALUE"."""

    code = ""


class Driver:
    """Forwards `driver.cuXxx(...)` to that binding, checks its status and returns its results."""

    def __init__(self, bindings: Any) -> None:
        self.bindings = bindings
        self.usable = True
        self._fault: str | None = None  # the message of the first sticky error
        forks.in_child(lambda: vars(self).update(usable=False, _fault=None))

    def unusable_error(self) -> DeviceError:
        """Return the error that says why the driver is not `usable`: a fork, or a sticky error."""
        if self._fault is None:
            return DeviceError(_FORKED)
        return DeviceLostError(f"the GPU was lost earlier, when {self._fault}. {_RESTART}")

    def __getattr__(self, name: str) -> Any:
        function = getattr(self.bindings, name)

        def checked(*arguments: object) -> Any:
            returned = function(*arguments)
            if returned[0]:
                raise self._error(name, returned[0])
            return returned[1] if len(returned) == 2 else returned[1:]

        setattr(self, name, checked)
        return checked

    def _error(self, call: str, status: Any) -> Exception:
        if not self.usable:
            return self.unusable_error()
        failed, description = self.bindings.cuGetErrorString(status)
        message = f"{call} failed with {status.name}" + (
            "" if failed else f": {description.decode()}"
        )
        if status in _STICKY:
            self._fault, self.usable = message, False
            return DeviceLostError(
                f"{message}. A kernel of any library in this process can cause that, and it ends "
                f"all their work on the GPU. {_RESTART}"
            )
        if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
            return OutOfMemoryError(message)
        error = DriverError(message)
        error.code = status.name
        return error
