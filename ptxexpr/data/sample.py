"""The rows that a score is taken over, and what the losses need to know of their targets."""

import numpy as np
from numpy.typing import NDArray

from ptxexpr.data.params import on_host
from ptxexpr.engines.job import Table
from ptxexpr.engines.targets import Observed
from ptxexpr.errors import DataError, InputTypeError
from ptxexpr.forks import lazy
from ptxexpr.ir import Integers

_SMALLEST, _LARGEST = 1e-140, 1e140


class Sample:
    """Every row has some weight."""

    def __init__(
        self, y: NDArray[np.float64], weights: NDArray[np.float64] | None, places: Integers | None
    ) -> None:
        if (
            weights is not None
        ):  # scaled exactly, so that no weight makes a total overflow or vanish
            weights = np.ldexp(weights, -np.frexp(weights.max())[1])
        self.y, self.observed = y, Observed(y, weights, places)
        self._weights = np.broadcast_to(1.0, y.shape) if weights is None else weights
        self.mass = float(len(y) if weights is None else weights.sum())
        # Once it is resident: a table of just these rows, and the bytes that this has taken.
        self.table: Table | None = None
        self.size = 0

    @lazy
    def moments(self) -> tuple[float, float, float]:
        """A level at the targets' mean; the sum of what is left of them; their sum of squares.

        The sums are weighted, and for equal targets they are exactly 0.
        """
        weights = self._weights
        with np.errstate(all="ignore"):
            level = self.y[weights.argmax()]
            level += np.sum(weights * (self.y - level)) / self.mass
            rest = self.y - level
            if (size := abs(rest).max()) and not _SMALLEST < size < _LARGEST:
                raise DataError(
                    f"y varies by {size:.3g}, which is too large or too small to square in "
                    "float64; rescale it"
                )
            left = np.sum(weights * rest)
            return (
                float(level),
                float(left),
                float(np.sum(weights * rest * rest) - left**2 / self.mass),
            )

    @lazy
    def squares(self) -> float:
        """The targets' weighted sum of them."""
        with np.errstate(all="ignore"):
            return float(np.einsum("i,i,i", self._weights, self.y, self.y))

    @lazy
    def bounds(self) -> tuple[float, float]:
        return float(self.y.min()), float(self.y.max())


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
