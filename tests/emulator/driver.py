"""Stands in for `cuda.bindings.driver`: its "cubin" is the PTX text, which the executor runs.

Every stream is as slow as it may be: its work is done only when something waits for that stream.
So a missing wait gives a stale value or a `Fault`.
"""

import collections
import ctypes
import functools
import struct
import threading
import types

import numpy as np
from cuda.bindings import driver as real

from tests.emulator.executor import Program
from tests.emulator.memory import Block, Fault, Memory
from tests.emulator.streams import Refusal, Streams

OK = real.CUresult.CUDA_SUCCESS
NEED_A_CONTEXT = "cuMem", "cuLink", "cuMod", "cuLaunch", "cuCtxSync", "cuStreamSync", "cuStreamCre"
NEED_A_CONTEXT += "cuEvent", "cuStreamWait", "cuUser", "cuGraph"
INLINE_BYTES = 2**16  # a larger copy from ordinary memory may wait for its stream


def _parse(text):
    return Program(text.decode())


# The formulas' many small kernels must not push out the interpreters and the loops.
_parse_small, _parse_large = functools.lru_cache(64)(_parse), functools.lru_cache(128)(_parse)


def _parsed(text):
    return (_parse_small if len(text) < 50_000 else _parse_large)(text)


class EmulatedBindings(Streams):
    def __init__(self, *, pools=True, capability=(9, 0), capacity=2**30, **attributes):
        """Make an H100, but for the `attributes`, which are named as in cuda.h."""
        super().__init__()
        self.memory = Memory(capacity)
        self.launched_on = []
        self.pinned = {}  # address -> buffer
        self.moved = collections.Counter()  # bytes, by the call
        self.calls = collections.Counter()
        self.failures = {}  # a call's name -> the status that it returns instead of running
        self.link_log = ""
        self.modules = {}
        self.profile = None  # a `Profile`, to count the instructions that are issued
        self._attributes = {
            "MEMORY_POOLS_SUPPORTED": pools,
            "COMPUTE_CAPABILITY_MAJOR": capability[0],
            "COMPUTE_CAPABILITY_MINOR": capability[1],
            "MULTIPROCESSOR_COUNT": 132,
            "CLOCK_RATE": 1_980_000,
            "SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO": 2,
            "MAX_BLOCKS_PER_MULTIPROCESSOR": 32,
            "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": 228 * 1024,
        } | attributes
        self._lock = threading.RLock()

    @property
    def contexts(self):
        return self._thread.__dict__.setdefault("contexts", [])

    def __getattr__(self, name):
        if not name[2:3].isupper() or not name.startswith("cu"):
            return getattr(real, name)  # a type or an enumeration
        method = getattr(type(self), f"_{name}")

        def call(*arguments):
            if name.startswith(NEED_A_CONTEXT) and not self.contexts:
                raise Fault(f"{name} without a current context")
            with self._lock:
                self.calls[name] += 1
                if name in self.failures:
                    return self.failures[name], None
                try:
                    result = method(self, *arguments)
                except Refusal as refusal:
                    result = refusal.status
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

    def _cuDevicePrimaryCtxRetain(self, device):
        return 100 + device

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

    def _cuCtxGetCurrent(self):
        return self.contexts[-1] if self.contexts else 0

    def _cuCtxGetDevice(self):
        return self.contexts[-1] % 100

    def _cuMemPoolSetAttribute(self, pool, attribute, value):
        self.memory.peak = 0

    def _cuMemPoolTrimTo(self, *_):
        pass

    def _cuMemPoolGetAttribute(self, pool, attribute):
        return self.memory.peak if attribute.name.endswith("HIGH") else self.memory.used

    def _cuMemsetD32Async(self, address, bits, count, stream):
        data = struct.pack("I", bits) * count
        self._enqueue(stream, lambda: self.memory.copy_in(address, data))

    def _cuMemcpyDtoDAsync(self, to, source, size, stream):
        self._enqueue(stream, lambda: self.memory.move(to, source, size))

    def _cuMemPoolCreate(self, properties):
        self._unsafe()
        return object()

    def _cuMemGetInfo(self):
        return self.memory.capacity - self.memory.used, self.memory.capacity

    def _outside_graphs(self, stream):
        if stream is not None and self._stream(stream).capture:
            raise Fault("a graph would get a memory node")
        self._unsafe()

    def _cuMemAlloc(self, size, pool=None, stream=None):
        self._outside_graphs(stream)
        if self.memory.used + size > self.memory.capacity:
            return real.CUresult.CUDA_ERROR_OUT_OF_MEMORY
        if stream is None:
            return self.memory.allocate(size, self._cuCtxGetDevice())
        address = self.memory.reserve(size, self._cuCtxGetDevice())
        self._enqueue(stream, lambda: self.memory.map(address, size))
        return address

    _cuMemAllocFromPoolAsync = _cuMemAlloc

    def _cuMemFree(self, address):
        self._unsafe()
        self.waits += 1
        del self.memory.live[address], self.memory.blocks[address]

    def _cuMemFreeAsync(self, address, stream):
        self._outside_graphs(stream)
        self._enqueue(stream, lambda: self.memory.blocks.pop(address))
        del self.memory.live[address]

    def _cuMemHostAlloc(self, size, flags):
        self._unsafe()
        buffer = ctypes.create_string_buffer(size)
        self.pinned[address := ctypes.addressof(buffer)] = buffer
        data, written = np.frombuffer(buffer, np.uint8), np.ones(size, bool)
        self.memory.blocks[address] = Block.of(address, data, written, "host")
        return address

    def _is_pinned(self, address):
        return any(0 <= address - start < len(buffer) for start, buffer in self.pinned.items())

    def _cuMemcpyHtoDAsync(self, to, host, size, stream):
        """Ordinary memory is read at once, and pinned memory only when the copy's turn comes."""
        self.moved["up"] += size
        early = None if self._is_pinned(host) else ctypes.string_at(host, size)
        if early and self._stream(stream).capture:
            raise Fault("a graph would read ordinary host memory at each launch")
        if early and size > INLINE_BYTES:
            self._cuStreamSynchronize(stream)
        self._enqueue(
            stream, lambda: self.memory.copy_in(to, early or ctypes.string_at(host, size))
        )

    def _cuMemcpyDtoHAsync(self, host, address, size, stream):
        self.moved["down"] += size
        self._enqueue(
            stream, lambda: ctypes.memmove(host, self.memory.copy_out(address, size), size)
        )
        if not self._is_pinned(host):
            self._cuStreamSynchronize(stream)

    def _cuPointerGetAttributes(self, count, attributes, address):
        known = {"DEVICE_ORDINAL": -2}
        live = {start: (size, device, 2) for start, (size, device) in self.memory.live.items()}
        live |= {start: (len(buffer), 0, 1) for start, buffer in self.pinned.items()}
        for start, (size, device, kind) in live.items():
            if start <= address < start + size:
                known = {"MEMORY_TYPE": kind, "DEVICE_ORDINAL": device, "CONTEXT": 100 + device}
                known |= {"RANGE_START_ADDR": start, "RANGE_SIZE": size, "BUFFER_ID": start}
        return [known.get(a.name.removeprefix("CU_POINTER_ATTRIBUTE_"), 0) for a in attributes]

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
        for symbol in _parsed(text.rstrip(b"\0")).imports:
            assert any(symbol.encode() in member for member in library), symbol
        state.output = ctypes.create_string_buffer(text)
        return ctypes.addressof(state.output), len(text)

    def _cuLinkDestroy(self, state):
        if state.output is not None:
            ctypes.memset(state.output, 0, len(state.output))

    def _cuModuleLoadData(self, image):
        self._unsafe()
        handle = self.calls["cuModuleLoadData"]
        self.modules[handle] = _parsed(image.rstrip(b"\0"))
        return handle

    def _cuModuleUnload(self, handle):
        self._invalidate(self._captures)
        del self.modules[handle]

    def _cuModuleGetFunction(self, handle, name):
        assert self.modules[handle].entry == name.decode()
        return handle

    def _cuOccupancyMaxPotentialBlockSize(self, function, shared, size, limit):
        return 24 * 32 // limit if limit <= 64 else 1, min(limit, 128)

    def _cuLaunchKernel(self, function, blocks, gy, gz, threads, by, bz, shared, stream, _, extra):
        pointer_tag, data, size_tag, size, end = struct.unpack("5Q", ctypes.string_at(extra, 40))
        assert (pointer_tag, size_tag, end, gy, gz, by, bz) == (1, 2, 0, 1, 1, 1, 1)
        arguments = ctypes.string_at(data, ctypes.c_size_t.from_address(size).value)
        program = self.modules[function]
        self.launched_on.append(stream)
        if graph := self._stream(stream).capture:
            graph.modules.add(function)
        issued = self.profile and self.profile.counters(program)
        launch = self.memory, blocks, threads, arguments, issued
        self._enqueue(stream, lambda: program.launch(*launch))
