"""Chooses where a job runs, and runs it."""

import numpy as np
from numpy.typing import NDArray

from ptxexpr.cuda import discovery
from ptxexpr.cuda.device import Device
from ptxexpr.cuda.memory import allocate
from ptxexpr.engines import compiled, interpreted, results, tiled, transfer
from ptxexpr.engines.choice import should_compile
from ptxexpr.engines.job import Job, Request
from ptxexpr.engines.results import is_direct
from ptxexpr.errors import DataError
from ptxexpr.options import Engine, Place
from ptxexpr.strided import Array, Shape, View, dense_strides


def choose_device(place: Place | None, home: int | None) -> Device | None:
    """The GPU to run on, or None for the CPU. `home` is the GPU that has the data, if one has."""
    system = discovery.SYSTEM
    if place is None:
        return system.default_device() if home is None else system.device(home)
    if place.kind == "cpu":
        return None
    if home is not None and place.ordinal not in (None, home):
        raise DataError(f"the data is on cuda:{home}, not on cuda:{place.ordinal}; copy it there")
    return system.device(place.ordinal or home or 0)


def predict(
    job: Job, device: Device | None, engine: Engine, shape: Shape, out: Array | None
) -> Array:
    """The predictions, in this shape. They are in `out` if the engine could write to it."""
    if 0 in shape:
        return results.empty_on_host(shape, job.format.dtype)
    if device is None:
        return _on_cpu(job, shape, out)
    compiles = should_compile(job, engine)
    with device:
        if not (isinstance(out, View) and is_direct(out, job.columns)):
            out = allocate(device, shape, job.format.dtype)
        if compiles and job.plan.count == 1:
            columns = transfer.device_columns(device, job.columns, job.format.dtype)
            strides = dense_strides(job.shape, out.dtype.itemsize)
            compiled.run(device, job, columns, out._replace(shape=job.shape, strides=strides))
        else:
            tiled.predict(device, job, compiled.pieces if compiles else interpreted.pieces, out)
    return out


def total(job: Job, device: Device | None, engine: Engine, request: Request) -> NDArray[np.float64]:
    """(formulas, totals), on the host. The job must have a table, of one row or more."""
    if device is None:
        from ptxexpr.engines import cpu  # Numba is slow to import, and the GPU does without it

        return cpu.total(job, request)
    pieces = compiled.pieces if should_compile(job, engine, request) else interpreted.pieces
    with device:
        return tiled.total(device, job, pieces, request)


def _on_cpu(job: Job, shape: Shape, out: Array | None) -> Array:
    from ptxexpr.engines import cpu

    columns = transfer.host_columns(job.columns, job.format.dtype)
    if not (isinstance(out, np.ndarray) and out.flags.aligned and is_direct(out, columns)):
        out = results.empty_on_host(shape, job.format.dtype)
    cpu.predict(job, columns, out)
    return out
