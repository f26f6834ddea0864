"""The executable that sums a vector-Jacobian product."""

import math

import numpy as np

from ptxexpr.backends.gpu import engines, pacing
from ptxexpr.backends.gpu.pacing import Pacer
from ptxexpr.backends.gpu.tile_launch import DOUBLE, Run, common_arguments
from ptxexpr.cuda.device import Device
from ptxexpr.cuda.memory import allocate, clear
from ptxexpr.runtime.batch import Batch
from ptxexpr.runtime.job import Arguments, Job
from ptxexpr.util.strided import Array, View


class TiledVjp:
    def __init__(self, device: Device, job: Job, batch: Batch) -> None:
        assert job.layout
        self._device, self._layout = device, job.layout
        self._engine = engine = engines.engine_for(device, job, batch)
        words = np.add.reduceat(engine.word_counts, np.arange(0, job.count, job.layout.bundle))
        seconds = batch.rows * pacing.word_seconds(device, batch.format, engine.code) * words
        [stage] = engine.stages
        self._runs = [
            Run.of(device, stage._replace(first=first, stop=stop), batch, job.layout.span, time)
            for first, stop, time in pacing.split(seconds)
        ]

    @staticmethod
    def workspace_bytes(job: Job, batch: Batch, arguments: Arguments) -> int:
        return math.prod(job.result_shape(batch)) * DOUBLE.itemsize

    def __call__(self, batch: Batch, arguments: Arguments, out: Array | None = None) -> Array:
        device, layout, cotangents = self._device, self._layout, arguments.cotangents
        out = allocate(device, (layout.size,), DOUBLE) if out is None else out
        assert isinstance(out, View) and isinstance(cotangents, View)
        by_parameter, by_column = layout.split(clear(device, out))
        code = self._engine.arguments(arguments)
        named, _ = common_arguments(device, code, batch, arguments.parameters, None)
        named |= {
            "by_parameter": by_parameter,
            "by_column": by_column,
            "segment_stride": by_parameter.strides[0],
            "bundle_stride": by_column.strides[0],
            "column_stride": by_column.strides[1],
            "cotangents": cotangents,
            "formula_stride": cotangents.strides[0],
            "row_stride": cotangents.strides[1],
            "parameter_count": layout.parameters,
            "formula_count": layout.formulas,
            "bundle": layout.bundle,
        }
        pacer = Pacer(device, arguments.progress)
        for run in self._runs:
            run.queue(pacer, named | {"first_bundle": run.first}, {})
        pacer.finish()
        return out
