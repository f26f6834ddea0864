"""Tables in host memory."""

from collections.abc import Sequence

import numpy as np

from ptxexpr.backends import transfer
from ptxexpr.jit.thread_pool import parallel_for
from ptxexpr.ops.machine import Format
from ptxexpr.runtime.batch import Table, padded
from ptxexpr.util.chunks import Chunk, Chunks, broadcast_to
from ptxexpr.util.strided import Array, address_of

# So many rows of every column are copied at a time, while a row-major array's are in cache.
_ROWS_AT_A_TIME = 65536
_CACHE_LINE = 64


def empty_table(columns: int, rows: int, fmt: Format) -> Table:
    """Allocate one that starts on a cache line."""
    size, itemsize = columns * padded(rows), fmt.dtype.itemsize
    memory = np.empty(size + _CACHE_LINE // itemsize, fmt.dtype)
    skip = -address_of(memory) % _CACHE_LINE // itemsize
    return Table(memory[skip : skip + size].reshape(columns, padded(rows)), rows)


def fill_table(table: Table, columns: Sequence[Array], chunk: Chunk) -> None:
    """Copy a chunk's columns into its rows of the table; and pad it, after the last."""
    array, rows = table
    assert isinstance(array, np.ndarray)
    sources = list(map(transfer.to_host, columns))
    own = array[:, chunk.first : chunk.first + chunk.size].reshape(len(columns), *chunk.shape)

    def copy(part: Chunk) -> None:
        whole, where = part.shape == chunk.shape, part.slices or ...
        with np.errstate(all="ignore"):
            for i, source in enumerate(sources):
                own[i, ...][where] = source if whole else part.of(broadcast_to(source, chunk.shape))

    parallel_for(copy, list(Chunks(chunk.shape, _ROWS_AT_A_TIME)))
    if chunk.first + chunk.size == rows:
        array[:, rows:] = array[:, rows - 1 : rows]
