"""What the engines total in place of storing derivatives: products of columns, in float64.

A formula's columns are its derivatives and then a few that come from its prediction and the
target. The weighted sums of their products form a symmetric matrix, of which the engines give the
lower triangle, a line after a line, or only the last line.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.ir.program import Floats, Indices, Integers
from ptxexpr.losses.reductions import Reduction, rescale
from ptxexpr.ops.machine import Real

MAX_EXTRA_COLUMNS = 3


@dataclass(frozen=True)
class Gram:
    """By default JᵀJ, Jᵀr and rᵀr."""

    scaled: bool = False  # with the two columns that a line through the predictions needs
    gradient: Reduction | None = None  # that of this total, but for the factor of a line's slope

    @property
    def count(self) -> int:
        """Of `columns`."""
        return MAX_EXTRA_COLUMNS if self.scaled else 1

    @property
    def whole(self) -> bool:
        """Whether the whole triangle is wanted."""
        return self.gradient is None

    def columns(self, p: Real, y: Real, setting: Real, line: Sequence[Real]) -> list[Real]:
        """`line` is the numbers that `rescale` takes."""
        if self.gradient:
            assert self.gradient.d
            return [self.gradient.d(*rescale(p, y, *line), setting)]
        if not self.scaled:
            return [p - y]
        (scaled, target), (_, centre, _, _) = rescale(p, y, *line), line
        return [Real(p.machine, p.machine.constant(1)), p - centre, scaled - target]

    @property
    def skips_unmoved_rows(self) -> bool:
        """Whether a derivative of -0 adds nothing, as only a user's loss can have no slope."""
        return bool(self.gradient and self.gradient.codes)

    def sizes(self, widths: Integers) -> Integers:
        """How many sums formulas with so many derivatives have."""
        lines = widths + self.count
        return lines * (lines + 1) // 2 if self.whole else lines


ACTIVE = 1  # a member's status


class Problems(NamedTuple):
    """Formulas to take products for. One may be there many times, with other parameters."""

    formulas: Integers  # their places in the plan
    widths: Indices  # how many derivatives each has
    offsets: Integers  # of each one's sums among them all, and last their number
    status: NDArray[np.int8]  # any but WANTED is passed over, and its sums are then undefined
    parameters: Floats  # (members, parameters)
    lines: Floats  # (members, 4), for `rescale`

    @staticmethod
    def of(
        products: Gram, formulas: Integers, widths: Integers, parameters: Floats, lines: Floats
    ) -> "Problems":
        offsets = np.concatenate([[0], np.cumsum(products.sizes(widths))])
        status = np.full(len(formulas), ACTIVE, np.int8)
        return Problems(formulas, widths.astype(np.int32), offsets, status, parameters, lines)
