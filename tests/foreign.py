"""A device array that only speaks `__cuda_array_interface__`."""

import copy

from ptxexpr.cuda import memory


class Foreign:
    """Another library's device array: a view of a copy of `base`, taken as `select` takes one."""

    def __init__(self, device, base, select=lambda a: a, **overrides):
        with device:
            self._copy = memory.to_device(device, base)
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
            return memory.to_host(self._device, self._copy)
