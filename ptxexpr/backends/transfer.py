"""Copies arrays between the host and any GPU."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ptxexpr.backends.gpu import elementwise, gather
from ptxexpr.cuda import copies, discovery, mapped, streams
from ptxexpr.cuda.memory import allocate
from ptxexpr.ir.program import Integers
from ptxexpr.ops.machine import FORMATS, Format
from ptxexpr.util.strided import MAX_WASTE, Array, Shape, View, extent, is_dense
from ptxexpr.util.tuning import TUNING


def to_host(array: Array) -> NDArray[Any]:
    """Return a host array as it is, and wait for a copy of any other. Raise any fault."""
    if isinstance(array, np.ndarray):
        return array
    if 0 in array.shape:
        return np.empty(array.shape, array.dtype)
    with (device := discovery.SYSTEM.device(array.device)):
        device.check_uncaptured(waits=True)
        streams.use(array)
        if is_dense(array):
            copies.download(device, array.address, result := np.empty(array.shape, array.dtype))
        else:
            if _is_scattered(array):
                scattered, array = array, allocate(device, array.shape, array.dtype)
                elementwise.copy(device, scattered, array)
            result = copies.to_host(device, array)
    mapped.raise_fault(device)
    return result


def _is_scattered(view: View) -> bool:
    """Tell whether gathering it on the GPU is cheaper than downloading all that it spans."""
    (low, high), size = extent(view), view.nbytes
    limit = MAX_WASTE * size + TUNING.min_gathered_bytes
    return view.dtype in FORMATS and high - low > limit


def copy(source: Array, target: Array) -> None:
    """Copy a dense array to any other of its shape and dtype. Only floats may be strided on a GPU.

    A copy to a GPU is only queued, if the call may not wait.
    """
    if not math.prod(source.shape):
        return
    if isinstance(source, View):
        streams.use(source)
    if isinstance(target, View):
        with (device := discovery.SYSTEM.device(target.device)):
            if isinstance(source, np.ndarray):
                if is_dense(target):
                    copies.upload(device, [(target.address, source)])
                else:
                    elementwise.copy(device, copies.to_device(device, source), target)
            elif is_dense(source) and is_dense(target):
                copies.copy_within(device, source.address, target.address, source.nbytes)
            else:
                elementwise.copy(device, source, target)
            if streams.may_wait():
                device.synchronize()
                mapped.raise_fault(device)
    elif isinstance(source, View):
        with (device := discovery.SYSTEM.device(source.device)):
            copies.download(device, source.address, target)
        mapped.raise_fault(device)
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
