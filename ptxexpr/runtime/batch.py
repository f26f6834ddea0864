"""The rows that an executable runs over."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ptxexpr.ir.program import Floats, Integers
from ptxexpr.ops.machine import Format
from ptxexpr.runtime.plan import ColumnIndices
from ptxexpr.util.chunks import Chunk, broadcast_to
from ptxexpr.util.strided import Array, Shape, View, dense_strides, new_view

PADDING = 256  # a table's rows are a multiple of this
_MAX_SEGMENTS_PER_FULL_ONE, _FEW_SEGMENTS = 8, 1024  # over all the groups


def padded(rows: int) -> int:
    return rows + -rows % PADDING


class Table(NamedTuple):
    """Columns in one block of a back end's memory, each padded by repeating its last row."""

    array: Array  # (columns, padded rows)
    rows: int

    @staticmethod
    def bytes_for(columns: int, rows: int, fmt: Format) -> int:
        return columns * padded(rows) * fmt.dtype.itemsize

    def columns(self, shape: Shape, column_indices: Iterable[int]) -> list[Array]:
        """Return views of these columns, without their padding."""
        array = self.array
        if isinstance(array, np.ndarray):
            return [array[index, : self.rows].reshape(shape) for index in column_indices]
        address, dtype, _, (pitch, _), device, owner, writable = array
        strides = dense_strides(shape, dtype.itemsize)
        return [
            new_view((address + i * pitch, dtype, shape, strides, device, owner, writable))
            for i in column_indices
        ]


class PackedTargets(NamedTuple):
    """Targets and weights for each row of a table, in float64. The padding has weight 0."""

    values: Array  # (targets, padded rows)
    weights: Array
    unweighted_rows: int  # the first rows, whose weights are all 1

    @staticmethod
    def bytes_for(rows: int, targets: int) -> int:
        return 8 * (1 + targets) * padded(rows)


class Targets(NamedTuple):
    """The rows to sum over, with their targets and weights as dense host arrays.

    Those that a GPU has selected are only in `packed`, and `y` gives no more than their shape.
    """

    y: Array  # (rows,) or (targets, rows)
    weights: Floats | None
    indices: Integers | None = None  # among the batch's rows, if these are not all of them
    packed: PackedTargets | None = None  # if the batch has a table of just these rows

    @staticmethod
    def on_device(packed: View, target_shape: Shape, rows: int, unweighted_rows: int) -> "Targets":
        """Describe a dense array of (targets + 1, padded rows), which ends with the weights."""
        address, dtype, (height, pitch), strides, device, owner, _ = packed
        shape = *target_shape, rows
        y = View(address, dtype, shape, strides[-len(shape) :], device, owner)
        weights = packed.part((height - 1) * pitch, dtype, rows)
        return Targets(y, None, None, PackedTargets(packed, weights, unweighted_rows))

    @property
    def rows(self) -> int:
        return int(self.y.shape[-1])

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.y.shape[:-1])

    def between(self, first: int, stop: int) -> "Targets":
        """Select a range of the rows, which starts at a multiple of `PADDING`."""
        if isinstance(self.y, View):
            assert self.packed
            chunk, (values, factors, plain) = Chunk((first,), (stop - first,), first), self.packed
            plain = min(max(plain - first, 0), chunk.size)
            packed = PackedTargets(chunk.of(values), chunk.of(factors), plain)
            return Targets(chunk.of(self.y), None, None, packed)
        weights = None if self.weights is None else self.weights[first:stop]
        return Targets(self.y[..., first:stop], weights)

    def padded_from(self, first: int) -> Floats:
        """Return the targets and then the weights from this row on: (count + 1, padded rows)."""
        assert not isinstance(self.y, View)
        y, length = np.atleast_2d(self.y), self.rows - first
        end = np.zeros((len(y) + 1, padded(self.rows) - first))
        end[:-1, :length], end[:-1, length:] = y[:, first:], y[:, -1:]
        end[-1, :length] = 1 if self.weights is None else self.weights[first:]
        return end

    @property
    def unweighted_rows(self) -> int:
        return self.rows if self.weights is None else 0


class GroupRanges(NamedTuple):
    """Where each group is among rows that are sorted by group. One more group is always empty.

    Each starts at a multiple of `LocalBackend.tile_bytes`, and is padded up to the next.
    """

    starts: Integers  # (groups + 2,)
    longest: int  # with its padding; but without, for a `Store`, whose groups are equally long
    local: Array  # `starts`, on the host or in the back end's memory

    @staticmethod
    def of(starts: Integers) -> "GroupRanges":
        return GroupRanges(starts, int(np.diff(starts).max()), starts)

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(self.starts) - 2

    def on(self, local: Array) -> "GroupRanges":
        return self._replace(local=local)

    def between(self, first: int, stop: int) -> "GroupRanges":
        """Select a range of the rows, in which most groups may be empty."""
        return GroupRanges.of(self.starts.clip(first, stop) - first)


class Batch(NamedTuple):
    """Checked columns, wherever they are; and for a sum over the rows, their targets."""

    format: Format  # to compute in
    shape: Shape
    columns: Sequence[Array]  # one for each variable; they broadcast to `shape`
    column_indices: (
        ColumnIndices  # of the columns in `table`, or in the one that they will be copied to
    )
    table: Table | None = None  # that holds the columns, if one does already
    targets: Targets | None = None
    groups: GroupRanges | None = None  # among its targets' rows, if a task takes just one group's

    @staticmethod
    def of(fmt: Format, shape: Shape, columns: Sequence[Array]) -> "Batch":
        """Make one of columns that are in no table."""
        return Batch(fmt, shape, columns, tuple(range(len(columns))))

    @property
    def rows(self) -> int:
        return math.prod(self.shape)

    @property
    def task_rows(self) -> int:
        """The most rows that one task goes through."""
        return min(self.groups.longest, self.rows) if self.groups else self.rows

    @property
    def mean_task_rows(self) -> int:
        return (
            min(max(self.rows // self.groups.count, 1), self.task_rows)
            if self.groups
            else self.rows
        )

    def span(self, usual: int) -> int:
        """Lengthen segments, if one long group would give the others too many empty ones."""
        if not self.groups:
            return usual
        allowed = max(_MAX_SEGMENTS_PER_FULL_ONE * self.rows // usual, _FEW_SEGMENTS)
        return max(usual, padded(-(-self.task_rows // max(allowed // self.groups.count, 1))))

    def in_table(self, table: Table, column_indices: ColumnIndices) -> "Batch":
        """Replace its rows by those of a table, as one axis."""
        columns = table.columns(shape := (table.rows,), column_indices)
        return Batch(self.format, shape, columns, column_indices, table, self.targets, self.groups)

    def part(self, chunk: Chunk) -> "Batch":
        """Select some of the rows, without their targets."""
        if chunk.shape == self.shape:
            return self
        columns = [chunk.of(broadcast_to(column, self.shape)) for column in self.columns]
        return Batch.of(self.format, chunk.shape, columns)

    def first_row(self) -> "Batch":
        """Select the first row that has a target."""
        if self.table:
            table, chosen = Table(self.table.array, 1), self.column_indices
            return Batch(self.format, (1,), table.columns((1,), chosen), chosen, table)
        indices = self.targets and self.targets.indices
        corner = np.unravel_index(0 if indices is None else indices[0], self.shape)
        return self.part(Chunk(tuple(map(int, corner)), (1,) * len(corner), 0))
