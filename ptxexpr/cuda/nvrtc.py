"""Compiles the math library's functions from libdevice, on the user's machine.

libdevice's licence does not let us ship code derived from it, so nothing of it is in the package.
"""

import functools
import importlib
from typing import Any

from ptxexpr.errors import DeviceError, LinkError
from ptxexpr.ptx.module import Import
from ptxexpr.ptx.types import F32


def _call(name: str, *arguments: object) -> Any:
    status, *results = getattr(importlib.import_module("cuda.bindings.nvrtc"), name)(*arguments)
    if status:
        raise DeviceError(f"{name} failed with {status.name}")
    return results[0] if len(results) == 1 else tuple(results)


@functools.cache
def version() -> tuple[int, int]:
    try:
        major, minor = _call("nvrtcVersion")
    except (ImportError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise DeviceError(
            f"NVRTC did not load ({cause}); install ptxexpr with its [cu12] or [cu13] extra"
        ) from None
    return major, minor


def check_support(capability: int) -> None:
    major, _ = version()
    if capability < min(_call("nvrtcGetSupportedArchs")):
        raise DeviceError(
            f"CUDA {major} has dropped sm_{capability}; install ptxexpr with its [cu12] extra"
        )


def source(function: Import) -> str:
    real, suffix = ("float", "f") if function.type is F32 else ("double", "")
    names = "xyz"[: function.arity]
    parameters = ", ".join(f"{real} {name}" for name in names)
    body = f"return {function.name}{suffix}({', '.join(names)});"
    return f'extern "C" __device__ {real} {function.symbol}({parameters}) {{ {body} }}'


def compile_function(function: Import, capability: int) -> bytes:
    """A relocatable cubin; or PTX, if the GPU is newer than NVRTC.

    A cubin is preferred because a driver refuses PTX from any toolkit newer than itself.
    """
    known = _call("nvrtcGetSupportedArchs")
    if capability in known:
        arch, output = f"sm_{capability}", "CUBIN"
    else:
        arch, output = f"compute_{max(arch for arch in known if arch < capability)}", "PTX"
    options = [f"--gpu-architecture={arch}".encode(), b"--relocatable-device-code=true"]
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
