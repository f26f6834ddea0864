"""Runs a building block's loops where its arrays lie, and hands the results back."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ptxexpr import options
from ptxexpr.backends import forests
from ptxexpr.calls.read_trees import backend_for, matrix_on
from ptxexpr.cuda import streams
from ptxexpr.cuda.array import DeviceArray
from ptxexpr.data.columns import to_column
from ptxexpr.errors import DataError, InputTypeError, host_memory
from ptxexpr.frontend.check_prefix import check_shapes
from ptxexpr.runtime.backend import LocalBackend
from ptxexpr.util.strided import Array, Shape, View


class Trees(NamedTuple):
    """Holds formulas as the prefix arrays of `Population.from_prefix`, on the host or a GPU."""

    codes: Any  # (trees, width)
    values: Any  # (trees, width)
    lengths: Any  # (trees,)


class Block:
    """Is one call of a building block. Its loops see every input as a matrix."""

    def __init__(self, backend: LocalBackend, arrays: dict[str, Array]) -> None:
        self.backend, self._arrays = backend, arrays

    def shape(self, label: str, axes: int) -> Shape:
        """Return an input's shape, after checking that it has so many axes."""
        if len(shape := self._arrays[label].shape) != axes:
            raise DataError(f"{label} must have {axes} dimension(s), not the shape {shape}")
        return shape

    def matrix(self, label: str) -> Array:
        return matrix_on(self._arrays[label], self.backend)

    def indices(self, label: str) -> Array:
        """Return a vector of integers, as one column."""
        if self.shape(label, 1)[0] and (dtype := self._arrays[label].dtype).kind not in "iu":
            raise InputTypeError(f"{label} must hold indices, not {dtype}")
        return self.matrix(label)

    def trees(self) -> Trees:
        check_shapes(*map(self._arrays.__getitem__, Trees._fields))
        return Trees(*map(self.matrix, Trees._fields))

    def losses(self, count: int) -> Array:
        """Return a loss for each of so many trees, as one column."""
        if (found := self.shape("losses", 1)[0]) != count:
            raise DataError(f"there are {found:,} losses for {count:,} trees")
        return self.matrix("losses")

    def empty(self, dtype: DTypeLike, *shape: int) -> Array:
        return self.backend.empty(shape, np.dtype(dtype))

    def run(self, loop: Callable[..., None], count: int, work: int, *arguments: object) -> None:
        """Queue `loop(item, *arguments)` for `count` items, each of which takes `work` steps."""
        forests.for_each_tree(self.backend, loop, (count, work), *arguments)

    def give(self, array: Array) -> Any:
        """Return a result. On the host, raise any fault that the loops have reported."""
        if isinstance(array, View):
            return DeviceArray(array)
        self.backend.synchronize()
        return array


@contextmanager
def block(given: Mapping[str, object], stream: object, device: object = None) -> Iterator[Block]:
    """Enter the GPU that has any of these arrays or is named, or else the host. Nothing waits."""
    with host_memory(), streams.using(stream, wait=False):
        arrays = {label: to_column(array, label) for label, array in given.items()}
        with (backend := backend_for([*arrays.values()], options.check_device(device), stream)):
            yield Block(backend, arrays)


def labelled(trees: object) -> dict[str, object]:
    """Name the three arrays of a `trees` argument."""
    if not (isinstance(trees, tuple | list) and len(trees) == len(Trees._fields)):
        kind = type(trees).__name__
        raise InputTypeError(f"trees must be the arrays (codes, values, lengths), not a {kind}")
    return dict(zip(Trees._fields, trees, strict=True))
