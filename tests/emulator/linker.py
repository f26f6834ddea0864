"""Plays cuLink with nvJitLink, which has the same compiler and linker and needs no driver."""

import ctypes
import types

from cuda.bindings import driver as real
from cuda.bindings import nvjitlink

from tests.emulator.driver import EmulatedBindings

_INPUTS = {
    real.CUjitInputType.CU_JIT_INPUT_PTX: nvjitlink.InputType.PTX,
    real.CUjitInputType.CU_JIT_INPUT_CUBIN: nvjitlink.InputType.CUBIN,
}


class LinkingBindings(EmulatedBindings):
    """Makes real cubins for a compute capability such as 75, and so cannot run them."""

    def __init__(self, capability, driver_version):
        super().__init__(capability=divmod(capability, 10))
        self._arch, self._version = f"sm_{capability}", driver_version

    def _cuDriverGetVersion(self):
        return self._version

    def _cuLinkCreate(self, count, options, values):
        given = dict(zip(options, values, strict=True))
        flags = [f"-arch={self._arch}", "-no-cache"]
        if limit := given.get(real.CUjit_option.CU_JIT_MAX_REGISTERS):
            flags.append(f"-maxrregcount={limit}")
        log = given[real.CUjit_option.CU_JIT_ERROR_LOG_BUFFER]
        return types.SimpleNamespace(handle=nvjitlink.create(len(flags), flags), log=log)

    def _cuLinkAddData(self, state, kind, data, size, name, *_):
        try:
            return nvjitlink.add_data(state.handle, _INPUTS[kind], data, size, name.decode())
        except nvjitlink.nvJitLinkError:
            return _failure(state)

    def _cuLinkComplete(self, state):
        try:
            nvjitlink.complete(state.handle)
        except nvjitlink.nvJitLinkError:
            return _failure(state)
        state.output = bytearray(nvjitlink.get_linked_cubin_size(state.handle))
        nvjitlink.get_linked_cubin(state.handle, state.output)
        return ctypes.addressof(ctypes.c_char.from_buffer(state.output)), len(state.output)

    def _cuLinkDestroy(self, state):
        nvjitlink.destroy(state.handle)


def _failure(state):
    log = bytearray(nvjitlink.get_error_log_size(state.handle))
    nvjitlink.get_error_log(state.handle, log)
    size = min(len(log), len(state.log))
    state.log[:size] = log[:size]
    return real.CUresult.CUDA_ERROR_INVALID_PTX
