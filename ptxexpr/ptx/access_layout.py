"""How a formula's kernel reaches its columns. A kernel is generated for one `Layout`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ptxexpr.util.strided import Shape, View

VECTOR_BYTES = 16


class Access(NamedTuple):
    """Describes one pointer, and what a thread loads or stores through it."""

    storage: np.dtype[Any]
    # One column, or neighbours in a row of a table that one vector load fetches together,
    # with None for any between them that the formula does not use.
    columns: tuple[int | None, ...]
    # Rows are adjacent and aligned, so one vector holds a thread's rows. Otherwise the kernel
    # takes a stride for each axis.
    packed: bool

    @property
    def first(self) -> int:
        """Return the column that the pointer points to."""
        assert self.columns[0] is not None
        return self.columns[0]


class Layout(NamedTuple):
    """Describes all of a kernel's loads and its store."""

    axes: int
    lanes: int  # the consecutive rows that a thread takes at a time
    accesses: tuple[Access, ...]  # the loads, and last the store

    @staticmethod
    def dense(columns: int, dtype: np.dtype[Any], lanes: int) -> "Layout":
        """Make the layout of separate, contiguous and aligned columns."""
        accesses = (Access(dtype, (column,), lanes > 1) for column in range(columns + 1))
        return Layout(1, lanes, tuple(accesses))

    @staticmethod
    def of(views: Sequence[View], strides: Sequence[Shape], lanes: int) -> "Layout":
        """Choose a layout for the columns and, last, the output, given their collapsed strides.

        A thread takes `lanes` rows if some column is contiguous. Otherwise it takes one, so
        that a warp's loads from a table fall in as few cache lines as they can.
        """
        dtype = views[-1].dtype
        contiguous = [steps == (v.dtype.itemsize,) for v, steps in zip(views, strides, strict=True)]
        if not any(contiguous[:-1] or contiguous):
            lanes = 1
        accesses = [
            Access(view.dtype, (column,), lanes > 1 and adjacent and _fills_vectors(view, dtype))
            for column, (view, adjacent) in enumerate(zip(views, contiguous, strict=True))
        ]
        if not all(contiguous[:-1]):
            accesses[:-1] = _merge_adjacent_loads(accesses[:-1], views, strides)
        return Layout(len(strides[-1]), lanes, tuple(accesses))


def _fills_vectors(view: View, dtype: np.dtype[Any]) -> bool:
    return view.dtype == dtype and view.address % VECTOR_BYTES == 0


def _merge_adjacent_loads(
    loads: Sequence[Access], views: Sequence[View], strides: Sequence[Shape]
) -> list[Access]:
    """Merge the loads of columns that share an aligned vector in every row.

    A vector must begin and end with a column in use, so that it never reaches past an array.
    Contiguous arrays are never merged, those of one element included, so where they lie relative
    to each other has no bearing on a layout.
    """
    locations = [(views[i].address, strides[i], load.storage) for i, load in enumerate(loads)]
    unmerged = {
        location: column for column, location in enumerate(locations) if any(strides[column])
    }
    merged: dict[int, Access | None] = {}
    for count in 4, 2:
        for address, steps, storage in locations:
            size = count * storage.itemsize
            if size > VECTOR_BYTES or any(offset % size for offset in (address, *steps)):
                continue
            span = [(address + i * storage.itemsize, steps, storage) for i in range(count)]
            if span[0] in unmerged and span[-1] in unmerged:
                first = unmerged[span[0]]
                columns = tuple(unmerged.pop(location, None) for location in span)
                merged |= {column: None for column in columns if column is not None}
                merged[first] = Access(storage, columns, packed=False)
    return [access for i, load in enumerate(loads) if (access := merged.get(i, load))]
