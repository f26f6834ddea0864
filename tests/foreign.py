"""Stands for another library: its device arrays, its streams and its kernels."""

import copy
import functools

import numpy as np

from ptxexpr.cuda import copies
from ptxexpr.cuda.kernel import Kernel, Linked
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

    def fill_slowly(self, stream, value):
        """Queues a wait on a stream, and then a float32 for every element of the base."""
        device, bits = self._device, int(np.float32(value).view("u4"))
        with device:
            dawdle(device, stream)
            device.driver.cuMemsetD32Async(self._copy.address, bits, self._copy.shape[0], stream)


def new_stream(device):
    """One that does not wait for the default stream, nor that for it."""
    with device:
        return int(device.driver.cuStreamCreate(1))


def dawdle(device, stream, seconds=0.3):
    """An emulated stream needs no help: it does nothing until it is waited for."""
    if device.name != "NumPy":
        token = device._stream.set(stream)
        with device:
            handwritten(device, SPIN).launch(1, {"argument": int(1e9 * seconds)})
        device._stream.reset(token)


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
