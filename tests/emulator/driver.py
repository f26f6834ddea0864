"""Stands in for `cuda.bindings.driver`: its "cubin" is the PTX text, which the executor runs."""

import collections
import ctypes
import struct
import threading
import types

from cuda.bindings import driver as real

from tests.emulator.executor import Program
from tests.emulator.memory import Fault, Memory

OK = real.CUresult.CUDA_SUCCESS


class EmulatedBindings:
    def __init__(self, *, pools=True, capability=(9, 0)):
        self.memory = Memory(capacity=2**30)
        self.calls = collections.Counter()
        self.failures = {}  # a call's name -> the status that it returns instead of running
        self.link_log = ""
        self.modules = {}
        self._attributes = {
            "MEMORY_POOLS_SUPPORTED": pools,
            "COMPUTE_CAPABILITY_MAJOR": capability[0],
            "COMPUTE_CAPABILITY_MINOR": capability[1],
        }
        self._thread = threading.local()
        self._lock = threading.RLock()

    @property
    def contexts(self):
        return self._thread.__dict__.setdefault("contexts", [])

    def __getattr__(self, name):
        if not name[2:3].isupper() or not name.startswith("cu"):
            return getattr(real, name)  # a type or an enumeration
        method = getattr(type(self), f"_{name}")

        def call(*arguments):
            if name.startswith(("cuMem", "cuLink", "cuMod", "cuLaunch")) and not self.contexts:
                raise Fault(f"{name} without a current context")
            with self._lock:
                self.calls[name] += 1
                if name in self.failures:
                    return self.failures[name], None
                result = method(self, *arguments)
            if isinstance(result, real.CUresult):
                return result, None
            return (OK, *result) if isinstance(result, tuple) else (OK, result)

        return call

    def _cuGetErrorString(self, status):
        return status.name.lower().encode()

    def _cuDriverGetVersion(self):
        return 99_000

    def _cuDeviceGetCount(self):
        return 2

    def _cuDeviceGet(self, ordinal):
        return ordinal

    _cuDevicePrimaryCtxRetain = _cuDeviceGet

    def _cuDeviceGetName(self, size, device):
        return b"NumPy".ljust(size, b"\0")

    def _cuDeviceGetAttribute(self, attribute, device):
        return self._attributes[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def _cuDeviceTotalMem(self, device):
        return self.memory.capacity

    def _cuCtxPushCurrent(self, context):
        self.contexts.append(context)

    def _cuCtxPopCurrent(self):
        return self.contexts.pop()

    def _cuStreamSynchronize(self, *_):
        pass

    _cuMemPoolSetAttribute = _cuStreamSynchronize

    def _cuMemPoolCreate(self, properties):
        return object()

    def _cuMemGetInfo(self):
        return self.memory.capacity - self.memory.used, self.memory.capacity

    def _cuMemAlloc(self, size, *_):
        if self.memory.used + size > self.memory.capacity:
            return real.CUresult.CUDA_ERROR_OUT_OF_MEMORY
        return self.memory.allocate(size)

    def _cuMemFree(self, address, *_):
        self.memory.free(address)

    _cuMemAllocFromPoolAsync, _cuMemFreeAsync = _cuMemAlloc, _cuMemFree

    def _cuMemcpyHtoD(self, to, host, size):
        self.memory.copy_in(to, ctypes.string_at(host, size))

    def _cuMemcpyDtoH(self, host, address, size):
        ctypes.memmove(host, self.memory.copy_out(address, size), size)

    def _cuPointerGetAttribute(self, attribute, address):
        try:
            self.memory.find(address, 1)
        except Fault:
            return real.CUresult.CUDA_ERROR_INVALID_VALUE
        return 0

    def _cuLinkCreate(self, count, options, values):
        log = values[options.index(real.CUjit_option.CU_JIT_ERROR_LOG_BUFFER)]
        return types.SimpleNamespace(log=log, inputs=[], output=None)

    def _cuLinkAddData(self, state, kind, data, size, *_):
        assert size == len(data)
        assert kind != real.CUjitInputType.CU_JIT_INPUT_PTX or data.endswith(b"\0")
        if self.link_log:
            state.log[: len(self.link_log)] = self.link_log.encode()
            return real.CUresult.CUDA_ERROR_INVALID_PTX
        return state.inputs.append(data)

    def _cuLinkComplete(self, state):
        text, *library = state.inputs
        for symbol in Program(text.decode()).imports:
            assert any(symbol.encode() in member for member in library), symbol
        state.output = ctypes.create_string_buffer(text)
        return ctypes.addressof(state.output), len(text)

    def _cuLinkDestroy(self, state):
        if state.output is not None:
            ctypes.memset(state.output, 0, len(state.output))

    def _cuModuleLoadData(self, image):
        handle = self.calls["cuModuleLoadData"]
        self.modules[handle] = Program(image.decode())
        return handle

    def _cuModuleUnload(self, handle):
        del self.modules[handle]

    def _cuModuleGetFunction(self, handle, name):
        assert self.modules[handle].entry == name.decode()
        return handle

    def _cuOccupancyMaxPotentialBlockSize(self, function, shared, size, limit):
        return 1, min(limit, 128)

    def _cuLaunchKernel(self, function, blocks, gy, gz, threads, by, bz, shared, stream, _, extra):
        pointer_tag, data, size_tag, size, end = struct.unpack("5Q", ctypes.string_at(extra, 40))
        assert (pointer_tag, size_tag, end, gy, gz, by, bz) == (1, 2, 0, 1, 1, 1, 1)
        arguments = ctypes.string_at(data, ctypes.c_size_t.from_address(size).value)
        self.modules[function].launch(self.memory, blocks, threads, arguments)
