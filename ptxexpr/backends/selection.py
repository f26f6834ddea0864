"""Chooses the local back end that a call runs on."""

from ptxexpr.backends.cpu.backend import CPU
from ptxexpr.backends.gpu.backend import backend_of
from ptxexpr.cuda import discovery, streams
from ptxexpr.errors import DataError
from ptxexpr.options import DeviceSpec
from ptxexpr.ptx.cost import is_portable
from ptxexpr.runtime.backend import LocalBackend
from ptxexpr.runtime.batch import Batch
from ptxexpr.runtime.job import Job
from ptxexpr.util.tuning import TUNING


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
    """Tell whether the CPU has the values of host data sooner than a GPU could, with its bits."""
    plan = job.plan
    if job.engine != "auto" or job.fast or job.budget or plan.output_shape:
        return False
    if batch.rows * plan.nodes >= TUNING.min_transferred_work or streams.STREAM_DEVICE.get():
        return False
    codes = job.ir_plan.encoding().code.codes.nonzero()[0].tolist()
    return all(is_portable(code, batch.format) for code in codes)


def backend_at(ordinal: int | None) -> LocalBackend:
    """Return the back end that owns the memory of this GPU, or for None the host's."""
    return CPU if ordinal is None else backend_of(discovery.SYSTEM.device(ordinal))
