"""The driver API, with every return code checked."""

import os
from typing import Any

from ptxexpr.errors import DeviceError, OutOfMemoryError

# The legacy default stream, under the number that the driver and both array protocols give it.
STREAM = 1
FORKED = (
    "CUDA does not work in a process forked after its parent used it; start workers with "
    "multiprocessing's 'spawn' method, or use host data and device='cpu'"
)


class DriverError(DeviceError):
    """A driver call failed with `code`, such as "CUDA_ERROR_INVALID_VALUE"."""

    code = ""


class Driver:
    """`driver.cuXxx(...)` calls the binding of that name, checks it and returns its results."""

    def __init__(self, bindings: Any) -> None:
        self.bindings = bindings
        self.forked = False  # whether this process inherited the driver, and must not call it
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: setattr(self, "forked", True))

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
        failed, description = self.bindings.cuGetErrorString(status)
        message = f"{call} failed with {status.name}" + (
            "" if failed else f": {description.decode()}"
        )
        if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
            return OutOfMemoryError(message)
        error = DriverError(message)
        error.code = status.name
        return error
