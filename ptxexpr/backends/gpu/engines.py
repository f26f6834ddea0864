"""The two engines that run formulas over tiles: one interpreter, or a kernel for each formula."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from ptxexpr.backends.gpu import device_encoder, tree_derivatives, tree_encoder
from ptxexpr.backends.gpu.tree_encoder import DeviceTreeEncoder
from ptxexpr.cuda import streams
from ptxexpr.cuda.copies import to_device, to_device_together, to_host
from ptxexpr.cuda.device import Device
from ptxexpr.cuda.kernel import Kernel, load
from ptxexpr.cuda.memory import allocate, zeros
from ptxexpr.ir.bytecode import NUM_SHARED_SLOTS, Bytecode
from ptxexpr.ir.program import Integers, late_in_kernel
from ptxexpr.jit.thread_pool import parallel_for
from ptxexpr.losses.gram import Gram
from ptxexpr.passes.pipeline import Encoding
from ptxexpr.ptx.builder import WARP
from ptxexpr.ptx.interpreter import SLOT_BYTES, InterpreterKernel, needs_complete
from ptxexpr.ptx.straight_line import StraightLineKernel
from ptxexpr.runtime.batch import PADDING, Batch
from ptxexpr.runtime.job import Arguments, Job
from ptxexpr.runtime.plan import ColumnIndices, TreePlan
from ptxexpr.runtime.sinks import Reduce, Store, Vjp
from ptxexpr.util.lazy import lazy
from ptxexpr.util.strided import Array, View
from ptxexpr.util.tuning import TUNING

# Each warp of the grid has spill slots of its own, so formulas that need any get a smaller grid.
_MAX_SPILLING_WORKERS = 8192
# Beyond so many times the tasks that run at once, workers stay and take them from a queue.
_WAVES = 16
_COUNTER, _BYTE = np.dtype(np.uint32), np.dtype(np.uint8)
_NO_OUTPUTS = np.empty((0, 0), np.int32)


class Stage(NamedTuple):
    """A kernel, and the range of the job's formulas that it runs."""

    kernel: Kernel
    first: int
    stop: int
    max_workers: int
    warps: int = 1  # of a worker; see `ptx.tile_loop`


class KernelSet(Protocol):
    code: Bytecode  # from which the formulas' times are estimated
    stages: Sequence[Stage]

    @property
    def word_counts(self) -> Integers:
        """The length of each formula's bytecode."""

    def arguments(self, call: Arguments) -> dict[str, int | View]:
        """Return its kernels' own arguments, with new scratch memory for one call."""


def engine_for(device: Device, job: Job, batch: Batch) -> KernelSet:
    if isinstance(job.plan, TreePlan) and job.plan.wrt:
        return _DifferentiatedTrees(device, job, batch)
    return (_Compiled if job.engine == "compiled" else _Interpreted)(device, job, batch)


def output_map(device: Device, job: Job, batch: Batch, arguments: Arguments) -> Array:
    """Do what `Backend.output_map` says."""
    if isinstance(job.plan, TreePlan):
        return tree_derivatives.encode(device, job.plan, batch.column_indices, arguments).outputs
    outputs = encode(device, job, batch.column_indices).outputs
    if isinstance(outputs, View):
        streams.use(outputs)
    return outputs


def encode(device: Device, job: Job, column_indices: ColumnIndices) -> Encoding:
    """Encode the plan; on the device if that is faster and no budget forbids its memory."""
    plan = job.plan
    if isinstance(plan, TreePlan):
        outline = tree_derivatives.outline if plan.wrt else tree_encoder.outline
        return plan.cached(Encoding, lambda: Encoding(outline(plan), _NO_OUTPUTS))
    if job.budget or plan.outputs:
        return plan.encoding(column_indices)

    def on_either() -> Encoding:
        encoded = device_encoder.encode(device, plan.source, plan.options(column_indices))
        return encoded or plan.encoding(column_indices)

    return plan.cached((Encoding, column_indices, device), on_either)


def code_bytes(device: Device, job: Job, column_indices: ColumnIndices) -> int:
    if job.engine == "compiled":
        return 0
    if isinstance(job.plan, TreePlan):
        return (tree_derivatives.code_bytes if job.plan.wrt else tree_encoder.code_bytes)(job.plan)
    code = encode(device, job, column_indices).code
    return 0 if isinstance(code.words, View) else int(code.words.nbytes + code.spans.nbytes)


def workspace_bytes(device: Device, job: Job, batch: Batch) -> int:
    """Bound the memory of `KernelSet.arguments`."""
    if job.engine == "compiled":
        return 0
    code, outputs = encode(device, job, batch.column_indices)
    size = _COUNTER.itemsize + (outputs.nbytes if isinstance(job.sink, Store | Vjp) else 0)
    return size + (_spill_bytes(code) and _spill_bytes(code) * _spilling_workers(job, batch, code))


class _Interpreted(KernelSet):
    def __init__(self, device: Device, job: Job, batch: Batch) -> None:
        self._device, (self.code, outputs) = device, encode(device, job, batch.column_indices)
        self._outputs = outputs if job.sink in (Store(several=True), Vjp()) else None
        self._bytecode: Callable[[Arguments], tuple[View, View]]
        if isinstance(job.plan, TreePlan):
            self._bytecode = DeviceTreeEncoder(device, job.plan, batch.column_indices)
        else:
            uploaded = job.plan.cached((Bytecode, device, batch.column_indices), self._upload)
            self._bytecode = lambda _: uploaded
        kernel = load(device, _interpreter(device, job, batch, self.code))
        self._spill_bytes, workers = _spill_bytes(self.code), _resident_warps(kernel)
        if self._spill_bytes:
            workers = min(_spilling_workers(job, batch, self.code), workers)
        # A block of several workers would keep its place until the slowest had ended.
        waves = 1 if self._spill_bytes or device.limits.few_blocks else _WAVES
        self._workers, self._queues = workers, _max_tasks(job, batch) > workers * waves
        self.stages = [Stage(kernel, 0, job.count, workers if self._queues else TUNING.max_tasks)]

    def _upload(self) -> tuple[View, View]:
        words, spans, *_ = self.code
        if not isinstance(words, View):
            # The call's own stream can reuse the last population's block.
            with self._device if (waits := streams.may_wait()) else streams.detached(self._device):
                words, spans = to_device_together(self._device, words, spans)
                if waits:
                    self._device.synchronize()  # as other streams will read them
        return words, spans

    @lazy
    def word_counts(self) -> Integers:
        spans = self.code.spans
        if isinstance(spans, View):  # which the encoder has waited for
            with self._device if streams.may_wait() else streams.detached(self._device):
                spans = to_host(self._device, spans)
        return np.asarray(np.diff(spans)[:, 0])

    def arguments(self, call: Arguments) -> dict[str, int | View]:
        device, size, (words, spans) = self._device, self._spill_bytes, self._bytecode(call)
        arguments: dict[str, int | View] = {
            "words": words,
            "spans": spans,
            "spill": allocate(device, (self._workers, size), _BYTE) if size else 0,
            "spill_bytes": size,
            "queue": zeros(device, (1,), _COUNTER) if self._queues else 0,
        }
        if (outputs := self._outputs) is not None:
            outputs = outputs if isinstance(outputs, View) else to_device(device, outputs)
            arguments |= {"outputs": outputs, "width": outputs.shape[1]}
        return arguments


class _DifferentiatedTrees(KernelSet):
    """Leaves the kernel to share its spill memory out, as a bound on the slots is far too high."""

    def __init__(self, device: Device, job: Job, batch: Batch) -> None:
        assert isinstance(job.plan, TreePlan)
        self._device, self._plan, self._columns = device, job.plan, batch.column_indices
        self.code = encode(device, job, batch.column_indices).code
        generator = _interpreter(device, job, batch, self.code)._replace(shares_spill=True)
        kernel = load(device, generator)
        self._spill_bytes = _spill_bytes(self.code) * _spilling_workers(job, batch, self.code)
        self.stages = [Stage(kernel, 0, job.count, _resident_warps(kernel))]

    @property
    def word_counts(self) -> Integers:
        return np.asarray(self.code.spans[:, 1] - self.code.spans[:, 0])

    def arguments(self, call: Arguments) -> dict[str, int | View]:
        assert call.forest
        device, spills, size = self._device, call.forest.derived.of(View), self._spill_bytes
        encoded = tree_derivatives.encode(device, self._plan, self._columns, call)
        if size not in spills:  # a fit's batches share it, as a graph frees nothing
            spills[size] = allocate(device, (size,), _BYTE)
        return {
            "words": encoded.code.words,
            "spans": encoded.code.spans,
            "slots": encoded.slots,
            "spill": spills[size],
            "spill_slots": size // SLOT_BYTES,
            "queue": zeros(device, (1,), _COUNTER),
            "outputs": encoded.outputs,
            "width": encoded.outputs.shape[1],
        }


class _Compiled(KernelSet):
    def __init__(self, device: Device, job: Job, batch: Batch) -> None:
        assert not isinstance(job.sink, Gram | Vjp)
        plan, is_weak = job.ir_plan, device.limits.weak_float64
        form = batch.column_indices, batch.format, job.fast, job.sink, is_weak
        self.code = plan.encoding().code

        def link(formula: int) -> Stage:
            generator = StraightLineKernel(plan.program.between(formula, formula + 1), *form)
            with device:
                kernel = load(device, generator)
            warps = kernel.block_threads // WARP
            return Stage(kernel, formula, formula + 1, TUNING.max_tasks, warps)

        key = Stage, device, form
        self.stages = plan.cached(key, lambda: parallel_for(link, range(plan.count)))

    @property
    def word_counts(self) -> Integers:
        return np.asarray(self.code.spans[:, 1] - self.code.spans[:, 0])

    def arguments(self, call: Arguments) -> dict[str, int | View]:
        return {"queue": 0}


def _interpreter(device: Device, job: Job, batch: Batch, code: Bytecode) -> InterpreterKernel:
    sink, several = job.sink, bool(job.plan.output_shape)
    reduction = sink.reduction if isinstance(sink, Gram | Reduce) else None
    codes = code.codes.nonzero()[0].tolist()
    complete = needs_complete(codes, differentiated=several)
    # A rare operator in the loss needs the larger kernel's registers as well.
    complete |= reduction is not None and needs_complete(reduction.codes, differentiated=False)
    late, grouped = late_in_kernel(codes), bool(batch.groups)
    return InterpreterKernel(
        batch.format, job.fast, sink, complete, grouped=grouped, late=late, limits=device.limits
    )


def _resident_warps(kernel: Kernel) -> int:
    return kernel.resident_blocks * kernel.block_threads // WARP


def _spill_bytes(code: Bytecode) -> int:
    """Return the global memory that one warp needs."""
    return max(code.slots - NUM_SHARED_SLOTS, 0) * SLOT_BYTES


def _spilling_workers(job: Job, batch: Batch, code: Bytecode) -> int:
    fitting = job.scratch // _spill_bytes(code)
    return max(1, min(fitting, _MAX_SPILLING_WORKERS, _max_tasks(job, batch)))


def _max_tasks(job: Job, batch: Batch) -> int:
    return job.tasks * math.ceil(batch.task_rows / PADDING)
