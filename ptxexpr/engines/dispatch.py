"""Chooses where and how a job runs, and runs it."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ptxexpr.cuda import discovery
from ptxexpr.cuda.device import Device
from ptxexpr.cuda.memory import allocate
from ptxexpr.engines import compiled, interpreted, transfer
from ptxexpr.engines.job import Job, Plan
from ptxexpr.errors import DataError, LimitError
from ptxexpr.options import Engine, Place
from ptxexpr.strided import Array, View, is_dense, may_overlap

GpuEngine: TypeAlias = Callable[[Device, Job, Sequence[View], View], None]

# In instructions, as `Plan.compile_cost` counts them. docs/performance.md has the compile times.
_WORTH_COMPILING = 10_000
MOST_TO_COMPILE = 30_000


def choose_engine(plan: Plan, engine: Engine) -> GpuEngine:
    if engine == "auto":
        return compiled.run if plan.compile_cost <= _WORTH_COMPILING else interpreted.run
    if engine == "interpreted":
        return interpreted.run
    if plan.compile_cost > MOST_TO_COMPILE:
        raise LimitError(
            f"the formula's kernel would have about {plan.compile_cost:,} instructions, and the "
            f"limit for engine='compiled' is {MOST_TO_COMPILE:,}; engine='auto' will interpret it"
        )
    return compiled.run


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


def execute(
    job: Job, device: Device | None, engine: Engine, out: Array | None, home: int | None
) -> Array:
    """The job's result: in `out` if there is one, else in a new array on GPU `home` or the host."""
    if 0 in job.shape:
        return _empty(job, home) if out is None else out
    result = _on_cpu(job, out) if device is None else _on_gpu(job, device, engine, out)
    if out is None and isinstance(result, View) != (home is not None):
        out = _empty(job, home)
    if out is None or out is result:
        return result
    transfer.copy(result, out)
    return out


def _on_cpu(job: Job, out: Array | None) -> Array:
    from ptxexpr.engines import cpu  # Numba is slow to import, and the GPU does without it

    columns = transfer.host_columns(job.columns, job.format.dtype)
    if not (isinstance(out, np.ndarray) and out.flags.aligned and is_direct(out, columns)):
        out = _empty_on_host(job)
    cpu.run(job, columns, out)
    return out


def _on_gpu(job: Job, device: Device, engine: Engine, out: Array | None) -> Array:
    run = choose_engine(job.plan, engine)
    with device:
        columns = transfer.device_columns(device, job.columns, job.format.dtype)
        if not (isinstance(out, View) and is_direct(out, columns)):
            out = allocate(device, job.shape, job.format.dtype)
        run(device, job, columns, out)
    return out


def is_direct(out: Array, columns: Sequence[Array]) -> bool:
    """Whether an engine can write straight to `out`, and not over rows that it has yet to read."""
    return is_dense(out) and not may_overlap(out, columns)


def _empty(job: Job, home: int | None) -> Array:
    if home is None:
        return _empty_on_host(job)
    device = discovery.SYSTEM.device(home)
    with device:
        return allocate(device, job.shape, job.format.dtype)


def _empty_on_host(job: Job) -> NDArray[Any]:
    try:
        return np.empty(job.shape, job.format.dtype)
    except ValueError as error:  # more bytes than NumPy can count
        raise MemoryError(error) from None
