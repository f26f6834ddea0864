"""Links a PTX module with the math functions that it imports, through cuLink."""

import ctypes
import re
from functools import partial

from ptxexpr.cuda import nvrtc
from ptxexpr.cuda.device import Device
from ptxexpr.cuda.driver import DriverError
from ptxexpr.errors import LinkError
from ptxexpr.ptx.module import Import, Module
from ptxexpr.util.cache import cached

_LOG_BYTES = 16384
_MAX_LINES_SHOWN = 10


def toolchain(device: Device) -> tuple[object, ...]:
    """Return the versions that a cubin depends on, for use in cache keys."""
    return device.capability, device.driver_version, nvrtc.version()


def _math_function(device: Device, function: Import, max_registers: int | None) -> bytes:
    target = device.capability, device.driver_version, max_registers
    build = partial(nvrtc.compile_function, function, *target)
    return cached((*toolchain(device), max_registers, nvrtc.source(function)), build)


def link(device: Device, module: Module) -> bytes:
    """Return the module's cubin.

    Linking fails if a function uses more registers than its calling kernel's limit, and libdevice's
    usage varies with the GPU and the release. So its functions are compiled under that limit too.
    """
    driver, api, limit = device.driver, device.driver.bindings, module.max_registers
    inputs = {module.entry: module.text.encode("ascii") + b"\0"}
    inputs |= {each.symbol: _math_function(device, each, limit) for each in module.imports}

    # The driver writes to `log` for as long as the state lives, and the bindings do not hold it.
    log = bytearray(_LOG_BYTES)
    options = {
        api.CUjit_option.CU_JIT_ERROR_LOG_BUFFER: log,
        api.CUjit_option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES: len(log),
    }
    if limit:  # for the inputs that the driver compiles from PTX
        options[api.CUjit_option.CU_JIT_MAX_REGISTERS] = limit
    state = driver.cuLinkCreate(len(options), list(options), list(options.values()))
    try:
        for name, data in inputs.items():
            kind = "CUBIN" if data.startswith(b"\x7fELF") else "PTX"
            input_type = getattr(api.CUjitInputType, f"CU_JIT_INPUT_{kind}")
            driver.cuLinkAddData(state, input_type, data, len(data), name.encode(), 0, [], [])
        address, size = driver.cuLinkComplete(state)
        return ctypes.string_at(address, size)  # a copy: the state owns the original
    except DriverError as error:
        message = log.partition(b"\0")[0].decode(errors="replace").strip()
        raise LinkError(
            "\n".join([str(error), message, *_offending_lines(module.text, message)])
        ) from None
    finally:
        driver.cuLinkDestroy(state)


def _offending_lines(text: str, log: str) -> list[str]:
    """Return the lines of PTX that the linker's log refers to, by line number or by symbol."""
    numbers = {int(number) for number in re.findall(r"line (\d+)", log)}
    symbols = re.findall(r"reference to '(\w+)'", log)
    return [
        f"{number:6} | {line}"
        for number, line in enumerate(text.splitlines(), start=1)
        if number in numbers or any(symbol in line for symbol in symbols)
    ][:_MAX_LINES_SHOWN]
