"""Stands for another library: its device arrays, its streams and its kernels."""

import contextlib
import copy
import functools
import gc

import numpy as np

from ptxexpr.cuda import copies, pinned
from ptxexpr.cuda.kernel import Kernel, Linked
from ptxexpr.cuda.timeline import Timeline
from ptxexpr.ptx.module import Module, Signature
from ptxexpr.ptx.types import U64


class Foreign:
    """Another library's device array: a view of a copy of `base`, taken as `select` takes one."""

    def __init__(self, device, base, select=lambda a: a, **overrides):
        with device:
            self._copy = copies.to_device(device, base)
            device.synchronize()
        view = select(base)
        self._device, self.shape = device, view.shape
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": view.shape,
            "strides": None if view.flags.c_contiguous else view.strides,
            "typestr": view.dtype.str,
            "data": (self._copy.address + view.ctypes.data - base.ctypes.data, False),
        } | overrides

    def column(self, i):
        """Of a C-ordered table, sharing its memory."""
        other, interface = copy.copy(self), self.__cuda_array_interface__
        (rows, columns), size = self.shape, self._copy.dtype.itemsize
        other.shape = (rows,)
        other.__cuda_array_interface__ = interface | {
            "shape": (rows,),
            "strides": (columns * size,),
            "data": (interface["data"][0] + i * size, False),
        }
        return other

    def base(self):
        with self._device:
            return copies.to_host(self._device, self._copy)

    def overwrite(self, values, stream=1):
        """Queues a copy of new values for the whole base, and does not wait."""
        device, values = self._device, np.ascontiguousarray(values, self._copy.dtype)
        assert values.shape == self._copy.shape
        with device:
            staged = pinned.allocate(device, values.nbytes)
            staged[:] = values.reshape(-1).view(np.uint8)
            device.driver.cuMemcpyHtoDAsync(
                self._copy.address, staged.ctypes.data, staged.size, stream
            )

    def fill_slowly(self, stream, value):
        """Queues a wait on a stream, and then a float32 for every element of the base."""
        device, bits = self._device, int(np.float32(value).view("u4"))
        with device:
            dawdle(device, stream)
            device.driver.cuMemsetD32Async(self._copy.address, bits, self._copy.shape[0], stream)


def new_stream(device, *, blocking=False):
    """Unless it is `blocking`, it does not wait for the default stream, nor that for it."""
    with device:
        return int(device.driver.cuStreamCreate(int(not blocking)))


@contextlib.contextmanager
def busy(device, stream=1, seconds=1.0):
    """Queues slow work on a stream, and fails if the block waits for it.

    On a real GPU, loading a kernel may wait: make the same calls once beforehand.
    """
    driver, is_emulated = device.driver, device.name == "NumPy"
    if is_emulated:
        emulated = driver.bindings.streams[stream]
        emulated.stalled_at = emulated.mark()[1]
        emulated.queue.append(lambda: None)
    else:
        dawdle(device, stream, seconds)
    with device:
        driver.cuEventRecord(event := driver.cuEventCreate(2), stream)
    gc.disable()  # as freeing an earlier test's exported array would wait
    try:
        yield
    finally:
        gc.enable()
        if is_emulated:
            emulated.stalled_at = None
    with device:
        assert not device.has_passed(event)
        driver.cuEventDestroy(event)


class Graph:
    """Captures a stream's work in a `with` block, in the global mode, as PyTorch does."""

    def __init__(self, device, stream):
        self._device, self._driver, self._stream = device, device.driver, stream

    def __enter__(self):
        mode = self._driver.bindings.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
        with self._device:
            self._driver.cuStreamBeginCapture(self._stream, mode)
        return self

    def __exit__(self, *_):
        with self._device:
            graph = self._driver.cuStreamEndCapture(self._stream)
            self._executable = self._driver.cuGraphInstantiate(graph, 0)
            self._driver.cuGraphDestroy(graph)

    def replay(self, stream=None):
        with self._device:
            self._driver.cuGraphLaunch(self._executable, stream or self._stream)

    def destroy(self):
        with self._device:
            self._driver.cuGraphExecDestroy(self._executable)


def dawdle(device, stream, seconds=0.3):
    """An emulated stream needs no help: it does nothing until it is waited for."""
    if device.name != "NumPy":
        token = device.current.set(Timeline(device, stream))
        with device:
            handwritten(device, SPIN).launch(1, {"argument": int(1e9 * seconds)})
        device.current.reset(token)


SPIN = """
    .reg .u64 %stop, %now;
    .reg .pred %early;
    ld.param.u64 %stop, [argument];
    mov.u64 %now, %globaltimer;
    add.u64 %stop, %stop, %now;
again:
    mov.u64 %now, %globaltimer;
    setp.lt.u64 %early, %now, %stop;
    @%early bra again;
"""


def module_of(body):
    text = f""".version 7.0\n.target sm_60\n.address_size 64
        .visible .entry handwritten(.param .u64 argument) {{ {body} ret; }}"""
    return Module(text, "handwritten", Signature({"argument": U64}), (), 32)


@functools.cache
def handwritten(device, body):
    return Kernel(device, Linked.of(device, module_of(body)))
