"""Cuts an array of any dimensions into runs of its elements that are arrays themselves."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ptxexpr.util.strided import Array, Shape, View


class Chunk(NamedTuple):
    corner: Shape
    shape: Shape
    first: int  # the corner's index in C order

    @staticmethod
    def at_origin(shape: Shape) -> "Chunk":
        return Chunk((0,) * len(shape), shape, 0)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple([slice(at, at + n) for at, n in zip(self.corner, self.shape, strict=True)])

    def with_axes(self, tail: Shape) -> "Chunk":
        """Extend it over the whole of further axes."""
        return Chunk((*self.corner, *[0] * len(tail)), (*self.shape, *tail), self.first)

    def of(self, array: Array) -> Array:
        """Return its part of an array's last axes."""
        if isinstance(array, np.ndarray):
            return array[(slice(None),) * (array.ndim - len(self.shape)) + self.slices]
        kept = len(array.shape) - len(self.shape)
        offset = sum(at * step for at, step in zip(self.corner, array.strides[kept:], strict=True))
        return array._replace(address=array.address + offset, shape=array.shape[:kept] + self.shape)


class Chunks:
    """Covers a shape, in C order, with chunks of up to `limit` elements.

    Each has the shape of the first or of the last.
    """

    def __init__(self, shape: Shape, limit: int) -> None:
        self._shape = shape
        # The axis that is cut. Those after it are whole, and those before it one at a time.
        self._axis = next((a for a in range(len(shape)) if math.prod(shape[a + 1 :]) <= limit), 0)
        self._inner = math.prod(shape[self._axis + 1 :])
        self._length = shape[self._axis] if shape else 1
        self._step = max(limit // max(self._inner, 1), 1)
        self._cuts = -(-self._length // self._step)

    def __len__(self) -> int:
        return 0 if 0 in self._shape else math.prod(self._shape[: self._axis]) * self._cuts

    def __iter__(self) -> Iterator[Chunk]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, number: int) -> Chunk:
        if not self._shape:
            return Chunk((), (), 0)
        outer, cut = divmod(number % len(self), self._cuts)
        start, inner = cut * self._step, self._shape[self._axis + 1 :]
        first = (outer * self._length + start) * self._inner
        corner = [start, *[0] * len(inner)]
        for length in reversed(self._shape[: self._axis]):
            outer, at = divmod(outer, length)
            corner.insert(0, at)
        shape = *[1] * self._axis, min(self._step, self._length - start), *inner
        return Chunk(tuple(corner), shape, first)


def broadcast_to(array: Array, shape: Shape) -> Array:
    """Do what `np.broadcast_to` does, for host and device arrays."""
    if array.shape == shape:
        return array
    if not isinstance(array, View):
        return np.broadcast_to(array, shape)
    own = (step if n > 1 else 0 for n, step in zip(array.shape, array.strides, strict=True))
    return array._replace(shape=shape, strides=(*[0] * (len(shape) - len(array.shape)), *own))
