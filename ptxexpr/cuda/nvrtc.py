"""Compiles the math library's functions from libdevice, on the user's machine.

libdevice's licence does not let us ship code derived from it, so nothing of it is in the package.
"""

import functools
import re
from typing import Any

from ptxexpr.cuda import packages
from ptxexpr.errors import DeviceError, LinkError
from ptxexpr.ptx.module import Import
from ptxexpr.ptx.types import F32
from ptxexpr.util import forks

_PTX_OF_CUDA_12 = b".version 8.0"
# erfcf is up to 4.5 ULP off, beyond its documented 4. The float64 function is rounded instead.
_SUBSTITUTES = {"erfcf": "[](double x) { return erfc(x); }"}


def _call(name: str, *arguments: object) -> Any:
    status, *results = getattr(forks.load("cuda.bindings.nvrtc"), name)(*arguments)
    if status:
        raise DeviceError(f"{name} failed with {status.name}")
    return results[0] if len(results) == 1 else tuple(results)


@functools.cache
def version() -> tuple[int, int]:
    try:
        major, minor = _call("nvrtcVersion")
    except (ImportError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        # An ImportError means that the bindings are at fault, not NVRTC.
        broken = isinstance(error, ImportError)
        advice = packages.advice_for_bindings() if broken else packages.advice_for_nvrtc()
        raise DeviceError(f"NVRTC did not load ({cause}); {advice}") from None
    return major, minor


def check_support(capability: int) -> None:
    major, _ = version()
    if capability < min(_call("nvrtcGetSupportedArchs")):
        raise DeviceError(
            f"CUDA {major} has dropped sm_{capability}; install ptxexpr with its [cu12] extra"
        )


def is_widened(function: Import) -> bool:
    """Return whether a float32 function is computed in float64."""
    return function.type is F32 and f"{function.name}f" in _SUBSTITUTES


def source(function: Import) -> str:
    """Return the CUDA C++ source of a wrapper that exports one libdevice function."""
    real, suffix = ("float", "f") if function.type is F32 else ("double", "")
    names = "xyz"[: function.arity]
    parameters = ", ".join(f"{real} {name}" for name in names)
    name = function.name + suffix
    body = f"return {_SUBSTITUTES.get(name, name)}({', '.join(names)});"
    return f'extern "C" __device__ {real} {function.symbol}({parameters}) {{ {body} }}'


def compile_function(
    function: Import, capability: int, driver_version: int, max_registers: int | None = None
) -> bytes:
    """Compile a function to a relocatable cubin, which links fastest, or else to PTX.

    A cubin would not link if the GPU is newer than NVRTC, or NVRTC is newer than the driver, as it
    often is after a plain `pip install`. A driver also rejects PTX whose `.version` is newer than
    itself. Code for NVRTC's oldest architecture needs no new features, so its `.version` is
    lowered.

    A cubin respects `max_registers`. PTX can state a register limit only for a kernel, so for PTX
    the caller must pass the limit to the linker.
    """
    known = _call("nvrtcGetSupportedArchs")
    driver = driver_version // 1000, driver_version % 1000 // 10
    if capability in known and version() <= driver:
        limit = [f"--maxrregcount={max_registers}".encode()] if max_registers else []
        return _compile(function, f"sm_{capability}", "CUBIN", *limit)
    text = _compile(function, f"compute_{min(known)}", "PTX")
    return re.sub(rb"(?m)^\.version .*$", _PTX_OF_CUDA_12, text, count=1)


def _compile(function: Import, arch: str, output: str, *extra: bytes) -> bytes:
    options = [f"--gpu-architecture={arch}".encode(), b"--relocatable-device-code=true", *extra]
    program = _call("nvrtcCreateProgram", source(function).encode(), b"math.cu", 0, [], [])
    try:
        try:
            _call("nvrtcCompileProgram", program, len(options), options)
        except DeviceError as error:
            log = _read(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise LinkError(f"{error} for {function.symbol}:\n{log}") from None
        return _read(program, output)
    finally:
        _call("nvrtcDestroyProgram", program)


def _read(program: Any, what: str) -> bytes:
    buffer = bytearray(_call(f"nvrtcGet{what}Size", program))
    _call(f"nvrtcGet{what}", program, buffer)
    return bytes(buffer)
