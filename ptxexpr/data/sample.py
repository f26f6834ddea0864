"""The rows that a score is taken over, and what the losses need to know of their targets."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ptxexpr.cuda.device import Device
from ptxexpr.cuda.memory import to_device
from ptxexpr.data.params import on_host
from ptxexpr.engines.job import Table, Targets
from ptxexpr.errors import DataError, InputTypeError
from ptxexpr.ir import Integers
from ptxexpr.ops.machine import FORMATS
from ptxexpr.ptx.tiles import interleave

_SMALLEST, _LARGEST = 1e-140, 1e140


class Sample:
    """Every row has some weight. Needs `with device:` to be made, if there is a device."""

    def __init__(
        self,
        device: Device | None,
        table: Table,
        y: NDArray[np.float64],
        weights: NDArray[np.float64] | None,
    ) -> None:
        self.table, self.y, rows = table, y, table.rows
        lines = np.zeros((2, table.array.shape[1]))
        lines[0, :rows], lines[0, rows:] = y, y[-1]
        # Scaled exactly, so that no weight makes a total overflow or vanish.
        lines[1, :rows] = 1 if weights is None else np.ldexp(weights, -np.frexp(weights.max())[1])
        self._weights = lines[1, :rows]
        self.mass = float(rows if weights is None else self._weights.sum())

        plain_rows = rows if weights is None else 0
        if device is None:
            self.targets = Targets(lines[0], lines[1], plain_rows)
        else:
            both = to_device(device, interleave(lines, FORMATS[table.array.dtype]))
            second = both._replace(address=both.address + both.strides[0])
            self.targets = Targets(both, second, plain_rows)

    @cached_property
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

    @cached_property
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
