"""Copies arrays between the host and any GPU, and waits for the copies."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ptxexpr.backends.gpu import elementwise, gather
from ptxexpr.cuda import copies, discovery
from ptxexpr.cuda.memory import allocate
from ptxexpr.ir.program import Integers
from ptxexpr.ops.machine import FORMATS, Format
from ptxexpr.util.strided import MAX_WASTE, Array, Shape, View, extent, is_dense
from ptxexpr.util.tuning import TUNING


def to_host(array: Array) -> NDArray[Any]:
    """Return a host array as it is, and a copy of any other."""
    if isinstance(array, np.ndarray):
        return array
    device, size = discovery.SYSTEM.device(array.device), array.nbytes
    with device:
        if is_dense(array):
            copies.download(device, array.address, result := np.empty(array.shape, array.dtype))
            return result
        low, high = extent(array)
        if (
            size
            and array.dtype in FORMATS
            and high - low > MAX_WASTE * size + TUNING.min_gathered_bytes
        ):
            scattered, array = array, allocate(device, array.shape, array.dtype)
            elementwise.copy(device, scattered, array)
        return copies.to_host(device, array)


def copy(source: Array, target: Array) -> None:
    """Copy a dense array to any other of its shape and dtype."""
    if not math.prod(source.shape):
        return
    if isinstance(target, View):
        with (device := discovery.SYSTEM.device(target.device)):
            if isinstance(source, np.ndarray) and is_dense(target):
                copies.upload(device, [(target.address, source)])
            else:
                view = source if isinstance(source, View) else copies.to_device(device, source)
                elementwise.copy(device, view, target)
            device.synchronize()
    elif isinstance(source, View):
        with (device := discovery.SYSTEM.device(source.device)):
            copies.download(device, source.address, target)
    else:
        np.copyto(target, source)


def take_rows(
    columns: Sequence[Array], shape: Shape, fmt: Format, indices: Integers
) -> list[Array]:
    """Select these rows of each column, on the side of the bus where it is."""
    index = np.unravel_index(indices, shape) if len(shape) > 1 else indices
    views = {i: column for i, column in enumerate(columns) if isinstance(column, View)}
    taken: dict[int, Array] = {}
    if views:
        with (device := discovery.SYSTEM.device(next(iter(views.values())).device)):
            table = gather.empty_table(device, len(views), len(indices), fmt)
            gather.fill(device, table, list(views.values()), shape, 0, indices)
        taken = dict(zip(views, table.columns(indices.shape, range(len(views))), strict=True))
    return [
        taken[i] if isinstance(column, View) else np.broadcast_to(column, shape)[index]
        for i, column in enumerate(columns)
    ]
