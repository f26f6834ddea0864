"""Chooses the local back end that a call runs on."""

import numpy as np

from ptxexpr.backends.cpu.backend import CPU
from ptxexpr.backends.gpu.backend import backend_of
from ptxexpr.cuda import discovery, streams
from ptxexpr.errors import DataError
from ptxexpr.ir.program import CODE
from ptxexpr.jit.thread_pool import thread_count
from ptxexpr.options import DeviceSpec
from ptxexpr.passes.inline import expand
from ptxexpr.ptx.cost import is_portable, node_instructions
from ptxexpr.runtime.backend import LocalBackend
from ptxexpr.runtime.batch import Batch
from ptxexpr.runtime.job import Job
from ptxexpr.runtime.plan import Plan
from ptxexpr.util.tuning import TUNING

# By the benchmarks `small_calls` and `bus`, a round trip takes 300 µs, and data moves at 14 GB/s.
_ROUND_TRIP_BYTES = 4 * 2**20
_INSTRUCTIONS_PER_NODE = 20
_MIN_THREADED_WORK = 2_000_000  # in nodes × rows
# These call a library only for huge angles, where they may then differ in the last place.
_CIRCULAR = frozenset(CODE[name] for name in ("sin", "cos", "tan", "cot", "sec", "csc", "sinc"))


def choose_backend(asked: DeviceSpec | None, data_device: int | None) -> LocalBackend:
    """Follow `device=`, else the GPU that has the data, else the stream's, else the first GPU."""
    if asked and asked.kind == "cpu":
        return CPU
    system, named = discovery.SYSTEM, asked.ordinal if asked else None
    if data_device is not None and named not in (None, data_device):
        raise DataError(f"the data is on cuda:{data_device}, not on cuda:{named}; copy it there")
    if (ordinal := named if data_device is None else data_device) is not None:
        return backend_at(ordinal)
    device = streams.STREAM_DEVICE.get() or (system.device(0) if asked else system.default_device())
    return backend_of(device) if device else CPU


def is_best_on_host(job: Job, batch: Batch) -> bool:
    """Tell whether the CPU has the values of host data sooner than a GPU could, with its bits.

    That is so if it computes them in less time than they and their columns take to cross the bus.
    """
    plan = job.ir_plan
    if job.engine != "auto" or job.fast or job.budget or plan.output_shape:
        return False
    if streams.STREAM_DEVICE.get():
        return False
    itemsize = batch.format.dtype.itemsize
    work = batch.rows * plan.cached(_work, lambda: _work(plan)) * itemsize / 4
    size = itemsize * batch.rows * plan.count + sum(column.nbytes for column in batch.columns)
    threads = thread_count() if work > _MIN_THREADED_WORK else 1
    if work / threads >= TUNING.min_transferred_work * (1 + size / _ROUND_TRIP_BYTES):
        return False
    codes = plan.encoding().code.codes.nonzero()[0].tolist()
    return all(code in _CIRCULAR or is_portable(code, batch.format) for code in codes)


def _work(plan: Plan) -> float:
    """Estimate the time of one float32 row, in nodes of the usual mix."""
    counts = np.bincount(expand(plan.source).nodes.codes).tolist()
    total: int = sum(count * node_instructions(code) for code, count in enumerate(counts) if count)
    return total / _INSTRUCTIONS_PER_NODE


def backend_at(ordinal: int | None) -> LocalBackend:
    """Return the back end that owns the memory of this GPU, or for None the host's."""
    return CPU if ordinal is None else backend_of(discovery.SYSTEM.device(ordinal))
