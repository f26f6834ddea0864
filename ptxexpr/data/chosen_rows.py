"""Narrows a batch to the rows that `rows=` names, for results that have a value for each row."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ptxexpr.backends import transfer
from ptxexpr.backends.gpu import gather
from ptxexpr.backends.gpu.rows import Selection
from ptxexpr.cuda import discovery
from ptxexpr.cuda.device import Device
from ptxexpr.data.sample import Index, host_indices, to_index
from ptxexpr.ir.program import Integers
from ptxexpr.runtime.backend import LocalBackend
from ptxexpr.runtime.batch import PADDING, Batch, Table
from ptxexpr.util.chunks import Chunk, Chunks, broadcast_to
from ptxexpr.util.strided import Shape, View, device_of, with_leading_axis
from ptxexpr.util.tuning import TUNING


class ChosenRows(NamedTuple):
    """Lists rows in any order, with repeats. Rows of several axes are numbered in C order."""

    indices: Index  # which is no mask
    source_rows: int
    shape: Shape  # that they have in a result
    first: int = 0  # their position in `rows=`, if they are a part of it

    @staticmethod
    def of(rows: object, shape: Shape) -> "ChosenRows":
        """Check `rows=` for data of this shape. A GPU's mask is counted, which takes a wait."""
        count = math.prod(shape)
        if rows is None:
            return ChosenRows(range(count), count, shape)
        index = to_index(rows, count, "rows")
        if isinstance(index, View) and index.dtype.kind == "b":
            with (device := discovery.SYSTEM.device(index.device)):
                found, _ = (
                    Selection.of(device, index, count).compacted(device, None).counted(device)
                )
            assert found.kept
            index = found.kept._replace(shape=(found.rows,))
        return ChosenRows(index, count, index.shape if isinstance(index, View) else (len(index),))

    def parts(
        self, row_bytes: int, budget: int | None
    ) -> Iterator[tuple[Chunk, "ChosenRows", int | None]]:
        """Cut them into parts whose copies take half a budget; yield each with what is left."""
        usual = TUNING.local_chunk_bytes
        limit = (usual if budget is None else min(usual, budget // 2)) // max(row_bytes, 1)
        for chunk in Chunks(self.shape, limit - limit % PADDING or max(limit, 1)):
            index, first, stop = self.indices, chunk.first, chunk.first + chunk.size
            own = chunk.of(index) if isinstance(index, View) else index[first:stop]
            left = budget and max(budget - chunk.size * row_bytes, 1)
            yield chunk, ChosenRows(own, self.source_rows, chunk.shape, first), left

    def on_host(self) -> Integers:
        return host_indices(self.indices, self.source_rows, "rows")

    def on_device(self, device: Device) -> Selection:
        is_elsewhere = isinstance(self.indices, View) and self.indices.device != device.ordinal
        index = self.on_host() if is_elsewhere else self.indices
        return Selection.of(device, index, self.source_rows)._replace(first=self.first)

    def narrow(self, batch: Batch, backend: LocalBackend) -> Batch:
        """Return a batch of these rows. A table stays a table, with the same column indices."""
        index, fmt, rows, table = self.indices, batch.format, math.prod(self.shape), batch.table
        if isinstance(index, range) and index == range(batch.rows) and self.shape == batch.shape:
            return batch
        if table and isinstance(table.array, View):
            return batch.in_table(
                self._take([table.array], batch, table.array.device), batch.column_indices
            )
        if table:
            columns = table.columns((table.rows,), range(table.array.shape[0]))
            own = backend.pack(columns, (table.rows,), fmt, self.on_host())
            return batch.in_table(own, batch.column_indices)

        columns = [broadcast_to(column, batch.shape) for column in batch.columns]
        if len(batch.shape) == 1 and isinstance(index, range) and index.step == 1:
            return batch.part(Chunk((index.start,), (rows,), 0))
        ordinal = backend.ordinal
        if (
            len(batch.shape) == 1
            and ordinal is not None
            and {*map(device_of, columns)} <= {ordinal}
        ):
            sources = [with_leading_axis(column) for column in columns]
            own = self._take([s for s in sources if isinstance(s, View)], batch, ordinal)
            return batch.in_table(own, batch.column_indices)
        return Batch.of(fmt, (rows,), transfer.take_rows(columns, batch.shape, fmt, self.on_host()))

    def _take(self, sources: list[View], batch: Batch, ordinal: int) -> Table:
        """Queue a copy of these rows of some (columns, rows) arrays, into one table."""
        device = discovery.SYSTEM.device(ordinal)
        selection, width = self.on_device(device), sum(source.shape[0] for source in sources)
        table = gather.empty_table(device, width, selection.rows, batch.format)
        rest = table.array
        assert isinstance(rest, View)
        for source in sources or [rest]:  # with no columns, the indices are still checked
            selection.take(device, source, Table(rest, table.rows))
            rest = rest._replace(address=rest.address + source.shape[0] * rest.strides[0])
        return table


def bytes_per_row(batch: Batch) -> int:
    """Bound what `ChosenRows.narrow` takes for a row: an index, and two copies of its columns."""
    width = batch.table.array.shape[0] if batch.table else len(batch.columns)
    return np.dtype(np.int64).itemsize * (1 + 2 * width)
