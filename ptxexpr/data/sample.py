"""The rows that a score is taken over, and what the losses need to know of their targets."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from ptxexpr.data.params import on_host
from ptxexpr.errors import DataError, InputTypeError
from ptxexpr.ir.program import Floats, Integers
from ptxexpr.losses.statistics import MEAN, NUM_STATISTICS, RESIDUE, SQUARES, VARIATION, WEIGHT_SUM
from ptxexpr.runtime.backend import LocalBackend
from ptxexpr.runtime.batch import Table, Targets
from ptxexpr.util.lazy import lazy
from ptxexpr.util.strided import Array, Shape

_SMALLEST, _LARGEST = 1e-140, 1e140


class Moments(NamedTuple):
    """Holds each target's weighted moments. For equal values the sums are exactly 0."""

    mean: Floats  # rounded
    residue: Floats  # the sum of the values less that mean
    variation: Floats  # their sum of squares about the exact mean


class Summary(ABC):
    """Gives what the losses need to know of the rows' targets. Every row has some weight."""

    rows: int
    target_shape: Shape  # () for a y with one value in each row
    exponent: int  # the weights were divided by this power of 2, so that no total overflows
    weight_sum: float  # their sum

    @property
    @abstractmethod
    def unchecked_moments(self) -> Moments: ...

    @property
    @abstractmethod
    def squares(self) -> Floats:
        """Each target's weighted sum of squares."""

    @property
    @abstractmethod
    def bounds(self) -> tuple[Floats, Floats]: ...

    def statistics(self, backend: LocalBackend, *, moments: bool = True) -> Array:
        """Return `losses.statistics` in a back end's memory; without `moments` only WEIGHT_SUM."""
        table = np.zeros((math.prod(self.target_shape), NUM_STATISTICS))
        table[:, WEIGHT_SUM] = self.weight_sum
        if moments:
            table[:, MEAN], table[:, RESIDUE], table[:, VARIATION] = self.moments
        table[:, SQUARES] = self.squares
        return backend.upload(table)[0]

    def check_probabilities(self) -> None:
        """Refuse targets outside [0, 1]: now, or as a fault if only a GPU has them."""
        low, high = np.min(self.bounds), np.max(self.bounds)
        if low < 0 or high > 1:
            raise DataError(f"log_loss needs y from 0 to 1, but it goes from {low} to {high}")

    @lazy
    def moments(self) -> Moments:
        moments, (low, high) = self.unchecked_moments, self.bounds
        with np.errstate(all="ignore"):
            sizes = np.maximum(high - moments.mean, moments.mean - low)
        for size in sizes.flat:
            if size and not _SMALLEST < size < _LARGEST:
                raise DataError(
                    f"y varies by {size:.3g}, which is too large or too small to square in "
                    "float64; rescale it"
                )
        return moments


class Sample(Summary):
    """Holds the targets of some of a store's rows: those at `indices`, or else all."""

    def __init__(self, y: Floats, weights: Floats | None, indices: Integers | None) -> None:
        self.exponent = 0 if weights is None else int(np.frexp(weights.max())[1])
        weights = None if weights is None else np.ldexp(weights, -self.exponent)
        self.y, self.targets = y, Targets(y, weights, indices)
        self.rows, self.target_shape = y.shape[-1], y.shape[:-1]
        self._weights = np.broadcast_to(1.0, self.rows) if weights is None else weights
        self.weight_sum = float(self.rows if weights is None else weights.sum())
        # Once it is resident: a table of just these rows, and the bytes that this has taken.
        self.table: Table | None = None
        self.size = 0

    @lazy
    def unchecked_moments(self) -> Moments:
        weights = self._weights
        with np.errstate(all="ignore"):
            mean = self.y[..., weights.argmax()]
            mean = mean + np.sum(weights * (self.y - mean[..., None]), -1) / self.weight_sum
            rest = self.y - mean[..., None]
            residue = np.sum(weights * rest, -1)
            return Moments(
                mean, residue, np.sum(weights * rest * rest, -1) - residue**2 / self.weight_sum
            )

    @lazy
    def squares(self) -> Floats:
        with np.errstate(all="ignore"):
            return np.asarray(np.einsum("i,...i,...i", self._weights, self.y, self.y))

    @lazy
    def bounds(self) -> tuple[Floats, Floats]:
        return self.y.min(-1), self.y.max(-1)


def no_rows() -> DataError:
    return DataError("there is no row of nonzero weight to score")


def to_indices(index: object, count: int, label: str) -> Integers:
    """Return the indices, from 0, that NumPy would take for a slice, indices or a mask."""
    if isinstance(index, slice):
        try:
            return np.arange(*index.indices(count))
        except (TypeError, ValueError) as error:
            raise DataError(f"{label} is not a usable slice: {error}") from None
    chosen = on_host(index, label)
    if chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "iub"):
        raise InputTypeError(
            f"{label} must be a slice, or a 1-D array of integers or booleans, not a "
            f"{chosen.ndim}-D array of {chosen.dtype}"
        )
    if chosen.dtype.kind == "b":
        if len(chosen) != count:
            raise DataError(f"{label} is a mask of length {len(chosen)}, and not {count}")
        return chosen.nonzero()[0]
    for extreme in (int(chosen.min()), int(chosen.max())) if chosen.size else ():
        if not -count <= extreme < count:
            raise DataError(f"{label} holds {extreme}, which is out of range for {count}")
    indices = chosen.astype(np.int64)
    return np.where(indices < 0, indices + count, indices)
