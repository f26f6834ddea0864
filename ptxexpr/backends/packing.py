"""Makes tables of data of any size, within a back end's memory."""

import math
from collections.abc import Sequence

from ptxexpr.backends import scheduling
from ptxexpr.backends.gpu.upload import COLUMN_SLACK
from ptxexpr.ops.machine import Format
from ptxexpr.runtime.backend import LocalBackend
from ptxexpr.runtime.batch import Table, padded
from ptxexpr.util.chunks import Chunk, broadcast_to
from ptxexpr.util.progress import Progress
from ptxexpr.util.strided import Array, Shape, View

_UNSCHEDULED_ELEMENTS = 50_000  # so few need no look at the free memory


def bytes_to_take(columns: Sequence[Array], rows: int) -> int:
    """Bound what `LocalBackend.pack` takes besides its table, if it has this many indices."""
    return 8 * (len(columns) + 1) * padded(rows) + len(columns) * COLUMN_SLACK


def pack_in_chunks(
    backend: LocalBackend,
    columns: Sequence[Array],
    shape: Shape,
    fmt: Format,
    budget: int | None,
    progress: Progress,
) -> Table:
    """Make a table of all the rows, and wait for it."""
    rows = math.prod(shape)
    progress.expect(elements := rows * len(columns))
    if elements <= _UNSCHEDULED_ELEMENTS and (budget is None or not elements):
        table = backend.pack(columns, shape, fmt)
        backend.synchronize()
        progress.advance(elements)
        return table

    def part(chunk: Chunk) -> list[Array]:
        return [chunk.of(broadcast_to(column, shape)) for column in columns]

    def need(lengths: Shape, _: int) -> int:
        return backend.bytes_to_fill(part(Chunk.at_origin(lengths)), fmt)

    def fill(chunk: Chunk) -> None:
        backend.fill_table(table, part(chunk), chunk)
        progress.advance(chunk.size * len(columns))

    schedule = scheduling.schedule(
        backend,
        shape,
        need,
        budget,
        uses_host=not all(isinstance(column, View) for column in columns),
        fixed_bytes=Table.bytes_for(len(columns), rows, fmt),
    )
    table = backend.empty_table(len(columns), rows, fmt)
    schedule.run(backend, fill)
    return table
