"""What the engines total in place of storing derivatives: products of columns, in float64.

A formula's columns are its derivatives and then a few that come from its prediction and the
target. The weighted sums of their products form a symmetric matrix, of which the engines give the
lower triangle, a line after a line, or only the last line.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.ir import Floats, Integers
from ptxexpr.ops.machine import Real
from ptxexpr.ops.reductions import REDUCTIONS, Reduction, rescale


@dataclass(frozen=True, eq=False)
class Products:
    # Of a prediction, a target, a setting and the numbers that `rescale` takes.
    columns: Callable[[Real, Real, Real, Sequence[Real]], Sequence[Real]]
    count: int = 1
    whole: bool = True  # whether the whole triangle is wanted

    def sizes(self, widths: Integers) -> Integers:
        """How many sums formulas with so many derivatives have."""
        lines = widths + self.count
        return lines * (lines + 1) // 2 if self.whole else lines


def _with_line(p: Real, y: Real, _: Real, line: Sequence[Real]) -> list[Real]:
    (scaled, target), (_, centre, _, _) = rescale(p, y, *line), line
    return [Real(p.machine, p.machine.constant(1)), p - centre, scaled - target]


def _gradient(reduction: Reduction) -> Products:
    def columns(p: Real, y: Real, setting: Real, line: Sequence[Real]) -> list[Real]:
        assert reduction.d
        return [reduction.d(*rescale(p, y, *line), setting)]

    return Products(columns, whole=False)


# JᵀJ, Jᵀr and rᵀr; and the same with the two columns that a line through the predictions needs.
NORMAL = Products(lambda p, y, *_: [p - y])
SCALED_NORMAL = Products(_with_line, count=3)
# The gradient of a total, but for the factor of the line's slope.
GRADIENTS = {reduction: _gradient(reduction) for reduction in REDUCTIONS if reduction.d}
PRODUCTS = NORMAL, SCALED_NORMAL, *GRADIENTS.values()

WANTED = 1  # a member's status


class Members(NamedTuple):
    """Formulas to take products for. One may be there many times, with other parameters."""

    formulas: Integers  # their places in the plan
    widths: Integers  # how many derivatives each has
    offsets: Integers  # of each one's sums among them all, and last their number
    status: NDArray[np.int8]  # any but WANTED is passed over, and its sums are then undefined
    parameters: Floats  # (members, parameters)
    lines: Floats  # (members, 3), for `rescale`

    @staticmethod
    def of(
        products: Products, formulas: Integers, widths: Integers, parameters: Floats, lines: Floats
    ) -> "Members":
        offsets = np.concatenate([[0], np.cumsum(products.sizes(widths))])
        status = np.full(len(formulas), WANTED, np.int8)
        return Members(formulas, widths, offsets, status, parameters, lines)
