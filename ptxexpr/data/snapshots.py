"""Copy a caller's arrays, for a pass that reads them after the call has returned."""

import copy
import math
import pickle

import numpy as np

from ptxexpr.backends.gpu import gather
from ptxexpr.cuda import discovery, streams
from ptxexpr.cuda.array import DeviceArray
from ptxexpr.data.adapters import column_keys
from ptxexpr.data.columns import to_column
from ptxexpr.errors import InputTypeError
from ptxexpr.ops.machine import FLOAT64, FORMATS
from ptxexpr.util.scalars import is_real
from ptxexpr.util.strided import Array, View


def snapshot(value: object) -> object:
    """Return a table, a column or a parameter that reads as this one does now, on its device."""
    if is_real(value):
        return value
    if isinstance(value, np.ndarray) or hasattr(type(value), "iloc"):
        return copy.deepcopy(value)
    if column_keys(value) is not None:
        return pickle.loads(pickle.dumps(value))  # as a clone of polars' shares its buffers
    try:
        array = copy_of(to_column(value, "an array"))
    except InputTypeError:  # so no formula has used it
        return value
    return DeviceArray(array) if isinstance(array, View) else array


def copy_of(array: Array) -> Array:
    """Copy reals where they lie. A GPU makes floats of them, and waits only if the call may."""
    if not isinstance(array, View):
        return array.copy("K")
    if 0 in array.shape:
        return array
    with (device := discovery.SYSTEM.device(array.device)):
        streams.use(array)
        fmt, rows = FORMATS.get(array.dtype, FLOAT64), math.prod(array.shape)
        table = gather.empty_table(device, 1, rows, fmt)
        gather.fill(device, table, [array], array.shape, 0)
        if streams.may_wait():
            device.synchronize()
    return table.columns(array.shape, [0])[0]
