"""Checks a Dataset's y and weights, and converts them to float64 on the host or on a GPU."""

import math
from typing import NamedTuple

import numpy as np

from ptxexpr.backends.gpu import gather
from ptxexpr.backends.gpu.rows import SourceTargets
from ptxexpr.backends.transfer import to_host
from ptxexpr.cuda import copies
from ptxexpr.cuda.device import Device
from ptxexpr.data.columns import to_column
from ptxexpr.errors import DataError
from ptxexpr.ir.program import Floats
from ptxexpr.ops.machine import FLOAT32, FLOAT64
from ptxexpr.ptx.sinks.targets import deinterleave
from ptxexpr.util.strided import Array, Shape, View


class HostTargets(NamedTuple):
    """Holds checked, dense float64 arrays of our own."""

    y: Floats | None = None  # (rows,) or (targets, rows)
    weights: Floats | None = None

    @property
    def target_shape(self) -> Shape | None:
        return None if self.y is None else self.y.shape[:-1]

    @staticmethod
    def download(source: SourceTargets, target_shape: Shape, rows: int) -> "HostTargets":
        y = deinterleave(to_host(source.y), FLOAT32 if source.interleaved else FLOAT64)
        y = np.ascontiguousarray(y[:, :rows]).reshape(*target_shape, rows)
        return HostTargets(y, source.weights and to_host(source.weights))


class GivenTargets(NamedTuple):
    """Holds the caller's arrays, of which only the shapes have been checked."""

    y: Array | None
    weights: Array | None
    shape: Shape  # of the rows. Each array has it, and maybe one more axis.
    target_shape: Shape | None

    @staticmethod
    def of(y: object, weights: object, shape: Shape) -> "GivenTargets":
        values = None if y is None else _per_row(y, "y", shape, several=True)
        factors = None if weights is None else _per_row(weights, "weights", shape)
        if values is None:
            return GivenTargets(None, factors, shape, None)
        extra = values.shape[len(shape) :]
        return GivenTargets(values, factors, shape, () if extra == (1,) else extra)

    def is_on(self, ordinal: int | None) -> bool:
        """Tell whether there is a y, and it or the weights are on this GPU."""
        devices = [array.device for array in (self.y, self.weights) if isinstance(array, View)]
        return self.y is not None and ordinal in devices

    def to_host(self) -> HostTargets:
        """Copy them to the host, and check their values."""
        y = None if self.y is None else self._on_host(self.y, self.target_shape or ())
        weights = None if self.weights is None else self._on_host(self.weights, ())
        if weights is not None and len(
            bad := np.flatnonzero(~np.isfinite(weights) | (weights < 0))
        ):
            raise DataError(
                f"weights must be finite and not negative, but row {bad[0]} has {weights[bad[0]]}"
            )
        counted = True if weights is None else weights != 0
        if y is not None and len(bad := np.flatnonzero(~np.isfinite(y) & counted)):
            value, row = y.flat[bad[0]], bad[0] % y.shape[-1]
            raise DataError(f"y is {value} in row {row}; drop that row, or give it weight 0")
        return HostTargets(y, weights)

    def to_device(self, device: Device) -> SourceTargets:
        """Queue a copy on a GPU. Its values are not checked."""
        assert self.y is not None
        y = self._on_device(device, self.y)
        if self.weights is None:
            return SourceTargets(y, False)
        weights = self._on_device(device, self.weights)
        return SourceTargets(y, False, weights.part(0, weights.dtype, math.prod(self.shape)))

    def _on_host(self, array: Array, targets: Shape) -> Floats:
        with np.errstate(all="ignore"):
            rows = to_host(array).reshape(math.prod(self.shape), *targets)
            return rows.T.astype(np.float64, order="C")

    def _on_device(self, device: Device, array: Array) -> View:
        """Return it as (targets, padded rows)."""
        shape = self.shape
        if not (isinstance(array, View) and array.device == device.ordinal):
            with np.errstate(all="ignore"):
                array = copies.to_device(device, to_host(array).astype(np.float64))
        first = array._replace(shape=shape, strides=array.strides[: len(shape)])
        columns = [first]
        for i in range(1, math.prod(array.shape[len(shape) :])):
            columns.append(first._replace(address=first.address + i * array.strides[-1]))
        table = gather.empty_table(device, len(columns), math.prod(shape), FLOAT64)
        gather.fill(device, table, columns, shape, 0)
        assert isinstance(table.array, View)
        return table.array


def _per_row(values: object, label: str, shape: Shape, *, several: bool = False) -> Array:
    """Check that it has a value for each row; or if `several` may be, two or more."""
    array = to_column(values, label)
    has_several = array.shape[:-1] == shape and math.prod(array.shape[-1:]) > 1
    if array.shape not in (shape, (*shape, 1)) and not (several and has_several):
        rows = f"{shape[0]} rows" if len(shape) == 1 else f"the shape {shape}"
        raise DataError(f"{label} has the shape {array.shape}, but X has {rows}")
    return array
