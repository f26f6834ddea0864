"""Makes room for results, and brings them to where the caller wants them."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ptxexpr.cuda import discovery
from ptxexpr.cuda.memory import allocate, download, to_device, upload
from ptxexpr.engines import compiled
from ptxexpr.engines.job import Job, Plan
from ptxexpr.engines.transfer import fetched
from ptxexpr.ir import VARIABLE, Program
from ptxexpr.ops.machine import FORMATS
from ptxexpr.passes.resolve import Resolver, Role
from ptxexpr.strided import Array, Shape, View, address_of, is_dense, may_overlap


def is_direct(out: Array, columns: Sequence[Array]) -> bool:
    """Whether an engine can write straight to `out`, and not over rows that it has yet to read."""
    return is_dense(out) and not may_overlap(out, columns)


def empty(shape: Shape, dtype: np.dtype[Any], home: int | None) -> Array:
    """On GPU `home`, or on the host."""
    if home is None:
        return empty_on_host(shape, dtype)
    device = discovery.SYSTEM.device(home)
    with device:
        return allocate(device, shape, dtype)


def empty_on_host(shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
    try:
        return np.empty(shape, dtype)
    except ValueError as error:  # more bytes than NumPy can count
        raise MemoryError(error) from None


def deliver(result: Array, out: Array | None, home: int | None) -> Array:
    """A dense result: in `out` if there is one, else on GPU `home` or on the host."""
    if out is None and isinstance(result, View) != (home is not None):
        out = empty(result.shape, result.dtype, home)
    if out is None or out is result:
        return result
    if 0 not in result.shape:
        _copy(result, out)
    return out


def _copy(source: Array, target: Array) -> None:
    if isinstance(target, View):
        device = discovery.SYSTEM.device(target.device)
        with device:
            if isinstance(source, np.ndarray) and is_dense(target):
                upload(device, target.address, address_of(source), source.nbytes)
                device.synchronize()  # as the copy may only have been staged
                return
            view = source if isinstance(source, View) else to_device(device, source)
            job = Job(_identity(), FORMATS[view.dtype], view.shape, [view], (0,), np.empty((1, 0)))
            compiled.run(device, job, [view], target)
    elif isinstance(source, View) and is_dense(target):
        device = discovery.SYSTEM.device(source.device)
        with device:
            download(device, target, source.address)
    else:
        np.copyto(target, fetched(source) if isinstance(source, View) else source)


@functools.cache
def _identity() -> Plan:
    names = ["result"]
    return Plan(Program.of([[(VARIABLE, (), 0)]], names), Resolver(names, [Role.VARIABLE]))
