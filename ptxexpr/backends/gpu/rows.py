"""Selects rows of a GPU's arrays, and summarises their targets. All of it needs `with device:`."""

from typing import Any, NamedTuple

import numpy as np

from ptxexpr.cuda import copies, mapped
from ptxexpr.cuda.device import Device
from ptxexpr.cuda.kernel import load
from ptxexpr.cuda.memory import allocate, allocate_together
from ptxexpr.losses.statistics import NUM_STATISTICS, SEGMENT_ROWS
from ptxexpr.ops.machine import FLOAT64, FORMATS, Format
from ptxexpr.ptx.statistics import TOTALS, StatisticsKernel
from ptxexpr.ptx.take import CompactKernel, TakeKernel
from ptxexpr.runtime.batch import PADDING, Table, padded
from ptxexpr.util.strided import Array, View

_DOUBLE, _INDEX = FLOAT64.dtype, np.dtype(np.uint64)
_MAX_TALLIES = 2048  # as each block of `CompactKernel` reads them all
_WAVES = 16


class SourceTargets(NamedTuple):
    """The targets and weights of every row of a table, as they were given but in float64."""

    y: View  # (targets, rows or more), with dense rows
    interleaved: bool  # whether `y` is in the order that float32's `PackedTargets` have
    weights: View | None = None  # (rows,), dense


class Selection(NamedTuple):
    """Some of `source_rows` rows, in order. Each is named by one of the `candidates`."""

    candidates: View | range  # a view has indices, which may be negative or wrong, or is a mask
    source_rows: int
    rows: int  # at most, unless it `is_counted`
    is_counted: bool = True
    tally: View | None = None  # see `ptx.take`, if it is compacted
    kept: View | None = None
    first: int = 0  # the position of `candidates` in the caller's array

    @staticmethod
    def of(device: Device, index: Array | range, source_rows: int) -> "Selection":
        """Upload an index that is on the host. A mask must then be `compacted`."""
        if isinstance(index, range):
            return Selection(index, source_rows, len(index))
        view = index if isinstance(index, View) else copies.to_device(device, index)
        return Selection(view, source_rows, view.shape[0])

    @property
    def is_mask(self) -> bool:
        return type(self.candidates) is View and self.candidates.dtype.kind == "b"

    def compacted(self, device: Device, weights: View | None) -> "Selection":
        """Queue the dropping of the candidates that a mask, or a weight of 0, excludes."""
        span = padded(max(-(-self.rows // _MAX_TALLIES), PADDING))
        blocks = max(-(-self.rows // span), 1)
        tally, tallies, kept = allocate_together(
            device, ((2,), _DOUBLE), ((blocks, 2), _DOUBLE), ((self.rows,), _INDEX)
        )
        result = self._replace(is_counted=False, tally=tally, kept=kept)
        dtype, arguments = result._arguments(weights)
        arguments |= {"candidates": self.rows, "span": span, "tallies": tallies.address}
        for scatter in 0, 1:
            load(device, CompactKernel(dtype)).launch(blocks, arguments | {"scatter": scatter})
        return result

    def counted(self, device: Device) -> tuple["Selection", float]:
        """Wait for a compaction; return the selection with its length, and its largest weight."""
        assert self.tally
        rows, largest = copies.to_host(device, self.tally).tolist()
        return self._replace(rows=int(rows), is_counted=True), largest

    def take(
        self, device: Device, source: View, table: Table, targets: SourceTargets | None = None
    ) -> View:
        """Queue a copy of these rows of `source`, which is (columns, rows) of any type and strides.

        Return the packed targets and then the weights, as (targets + 1, padded rows).
        """
        dtype, arguments = self._arguments(targets.weights if targets else None)
        array = table.array
        assert isinstance(array, View)
        y, packed, pitch = source, array, array.shape[1]
        if targets:
            packed = allocate(device, ((y := targets.y).shape[0] + 1, pitch), _DOUBLE)
        arguments |= {
            "compacted": self.tally is not None,
            "rows": self.rows,
            "pitch": pitch,
            "columns": source.shape[0],
            "source": source.address,
            "column_stride": source.strides[0],
            "row_stride": source.strides[1],
            "table": array.address,
            "targets": y.shape[0] if targets else 0,
            "y": y.address,
            "y_stride": y.strides[0],
            "y_interleaved": targets.interleaved if targets else False,
            "packed": packed.address,
            "fault": mapped.fault_record(device).address,
        }
        if self.is_mask:  # whose candidates are the rows themselves
            dtype, arguments["step"] = None, 1
        kernel = load(device, TakeKernel(FORMATS[array.dtype], source.dtype, dtype))
        kernel.launch(kernel.blocks_for(pitch, _WAVES * kernel.resident_blocks), arguments)
        return packed

    def _arguments(self, weights: View | None) -> tuple[np.dtype[Any] | None, dict[str, float]]:
        """Return the type of the index, and the arguments that both kernels take."""
        index, source_rows, _, _, tally, kept, first = self
        if isinstance(index, range):
            dtype, address, first, step = None, 0, index.start, index.step if index[1:] else 0
        else:
            dtype, address, step = index.dtype, index.address, index.strides[0]
        return dtype, {
            "index": address,
            "first": first,
            "step": step,
            "source_rows": source_rows,
            "weighted": weights is not None,
            "weights": weights.address if weights else 0,
            "tally": tally.address if tally else 0,
            "kept": kept.address if kept else 0,
        }


def statistics(
    device: Device, packed: View, fmt: Format, passes: int, checks: int = 0
) -> tuple[View, View]:
    """Queue so many passes over what `take` has packed; return the statistics and the bounds."""
    targets, pitch = packed.shape[0] - 1, packed.shape[1]
    segments = -(-pitch // SEGMENT_ROWS)
    shapes = (targets, NUM_STATISTICS), (targets, 2), (targets, segments, TOTALS)
    out, bounds, parts = allocate_together(device, *[(shape, _DOUBLE) for shape in shapes])
    arguments = {
        "packed": packed.address,
        "targets": targets,
        "pitch": pitch,
        "segments": segments,
        "parts": parts.address,
        "out": out.address,
        "bounds": bounds.address,
        "checks": checks,
        "fault": mapped.fault_record(device).address,
        "last_pass": passes - 1,
    }
    launches = [(0, passes, 0)]
    if segments > 1:
        launches = [(i, i + 1, merging) for i in range(passes) for merging in (0, 1)]
    kernel = load(device, StatisticsKernel(fmt))
    for first, stop, merging in launches:
        arguments |= {"first": first, "stop": stop, "merging": merging}
        kernel.launch(targets if merging else targets * segments, arguments)
    return out, bounds
