"""The rows that a score is taken over, and what the losses need to know of their targets."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from ptxexpr.backends.targets import HostTargets
from ptxexpr.data.params import on_host
from ptxexpr.errors import DataError, InputTypeError
from ptxexpr.ir.program import Floats, Integers
from ptxexpr.runtime.job import Table
from ptxexpr.util.lazy import lazy
from ptxexpr.util.strided import Shape

_SMALLEST, _LARGEST = 1e-140, 1e140


class Moments(NamedTuple):
    """Of each target. The sums are weighted, and for equal values they are exactly 0."""

    level: Floats  # at the mean
    left: Floats  # the sum of what is left of the values without it
    spread: Floats  # their sum of squares about the mean


class Summary(ABC):
    """What the losses need to know of the rows' targets. Every row has some weight."""

    rows: int
    targets: Shape  # () for a y with one value in each row
    exponent: int  # the weights were divided by this power of 2, so that no total overflows
    weight_sum: float  # their sum

    @property
    @abstractmethod
    def unchecked_moments(self) -> Moments: ...

    @property
    @abstractmethod
    def squares(self) -> Floats:
        """Each target's weighted sum of them."""

    @property
    @abstractmethod
    def bounds(self) -> tuple[Floats, Floats]: ...

    @lazy
    def moments(self) -> Moments:
        moments, (low, high) = self.unchecked_moments, self.bounds
        with np.errstate(all="ignore"):
            sizes = np.maximum(high - moments.level, moments.level - low)
        for size in sizes.flat:
            if size and not _SMALLEST < size < _LARGEST:
                raise DataError(
                    f"y varies by {size:.3g}, which is too large or too small to square in "
                    "float64; rescale it"
                )
        return moments


class Sample(Summary):
    def __init__(self, y: Floats, weights: Floats | None, places: Integers | None) -> None:
        self.exponent = 0 if weights is None else int(np.frexp(weights.max())[1])
        weights = None if weights is None else np.ldexp(weights, -self.exponent)
        self.y, self.observed = y, HostTargets(y, weights, places)
        self.rows, self.targets = y.shape[-1], y.shape[:-1]
        self._weights = np.broadcast_to(1.0, self.rows) if weights is None else weights
        self.weight_sum = float(self.rows if weights is None else weights.sum())
        # Once it is resident: a table of just these rows, and the bytes that this has taken.
        self.table: Table | None = None
        self.size = 0

    @lazy
    def unchecked_moments(self) -> Moments:
        weights = self._weights
        with np.errstate(all="ignore"):
            level = self.y[..., weights.argmax()]
            level = level + np.sum(weights * (self.y - level[..., None]), -1) / self.weight_sum
            rest = self.y - level[..., None]
            left = np.sum(weights * rest, -1)
            return Moments(
                level, left, np.sum(weights * rest * rest, -1) - left**2 / self.weight_sum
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


def to_places(index: object, count: int, label: str) -> Integers:
    """The places, from 0, that NumPy would take for a slice, indices or a mask."""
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
    places = chosen.astype(np.int64)
    return np.where(places < 0, places + count, places)
