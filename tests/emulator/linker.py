"""Plays cuLink with nvJitLink, which has the same compiler and linker and needs no driver."""

import ctypes
import types

from cuda.bindings import driver as real
from cuda.bindings import nvjitlink

from tests.cuda_tools import kept
from tests.emulator.driver import EmulatedBindings

_INPUTS = {
    real.CUjitInputType.CU_JIT_INPUT_PTX: nvjitlink.InputType.PTX,
    real.CUjitInputType.CU_JIT_INPUT_CUBIN: nvjitlink.InputType.CUBIN,
}
# The optimiser doubles the time, so it runs for these targets alone.
_OPTIMISED = 75, 90, 120


class LinkingBindings(EmulatedBindings):
    """Makes real cubins for a compute capability such as 75, and so cannot run them."""

    def __init__(self, capability, driver_version):
        super().__init__(capability=divmod(capability, 10))
        self._flags, self._version = [f"-arch=sm_{capability}", "-no-cache"], driver_version
        if capability not in _OPTIMISED:
            self._flags.append("-O0")

    def _cuDriverGetVersion(self):
        return self._version

    def _cuLinkCreate(self, count, options, values):
        given, flags = dict(zip(options, values, strict=True)), list(self._flags)
        if limit := given.get(real.CUjit_option.CU_JIT_MAX_REGISTERS):
            flags.append(f"-maxrregcount={limit}")
        log = given[real.CUjit_option.CU_JIT_ERROR_LOG_BUFFER]
        return types.SimpleNamespace(flags=flags, inputs=[], log=log)

    def _cuLinkAddData(self, state, kind, data, size, name, *_):
        state.inputs.append((_INPUTS[kind], data, size, name.decode()))

    def _cuLinkComplete(self, state):
        try:
            state.output = ctypes.create_string_buffer(cubin := _link(state.flags, state.inputs))
        except _Refused as error:
            log = error.args[0][: len(state.log)]
            state.log[: len(log)] = log
            return real.CUresult.CUDA_ERROR_INVALID_PTX
        return ctypes.addressof(state.output), len(cubin)

    def _cuLinkDestroy(self, state):
        pass


class _Refused(Exception):
    """Carries the linker's log."""


@kept
def _link(flags, inputs):
    handle = nvjitlink.create(len(flags), flags)
    try:
        for each in inputs:
            nvjitlink.add_data(handle, *each)
        nvjitlink.complete(handle)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(handle))
        nvjitlink.get_linked_cubin(handle, cubin)
        return bytes(cubin)
    except nvjitlink.nvJitLinkError:
        nvjitlink.get_error_log(handle, log := bytearray(nvjitlink.get_error_log_size(handle)))
        raise _Refused(log) from None
    finally:
        nvjitlink.destroy(handle)
