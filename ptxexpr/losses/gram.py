"""The Gram matrix that the engines sum in float64, instead of storing derivatives.

A formula's columns are its derivatives, and then a few extra ones that come from its prediction
and the target. The weighted sums of their products form a symmetric matrix. The engines give its
lower triangle, packed row by row, or only its last row.

A fit by any other loss than least squares keeps that layout. With l a row's term, g half its
derivative by the prediction and h half its curvature, the sums are those of h·JJᵀ, then of g·J, and
last of l. For least squares these would be 1, the residual and its square.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.ir.program import Floats, Indices, Integers
from ptxexpr.losses.builtin import Objective
from ptxexpr.losses.reductions import L2, Reduction, rescale
from ptxexpr.ops.machine import Real

MAX_EXTRA_COLUMNS = 3  # under linear scaling: 1, the centred prediction and the residual


@dataclass(frozen=True)
class Gram:
    """Says which products to sum: by default JᵀJ, Jᵀr and rᵀr, for the normal equations."""

    scaled: bool = False  # whether to add the two columns that linear scaling needs
    # If given, only this reduction's gradient is summed, without the factor of the scaling's slope.
    gradient: Reduction | None = None
    loss: Reduction | None = None  # that a fit minimises, unless that is least squares

    @staticmethod
    def fitting(objective: Objective) -> "Gram":
        """Return the sums from which a fit takes its steps."""
        reduction = objective.loss.reduction
        return Gram(objective.scaled, loss=reduction if reduction.newton else None)

    @property
    def reduction(self) -> Reduction:
        return self.gradient or self.loss or L2

    @property
    def count(self) -> int:
        """Return the number of extra columns."""
        return MAX_EXTRA_COLUMNS if self.scaled else 1

    @property
    def whole(self) -> bool:
        """Return whether the whole triangle is summed, and not only its last row."""
        return self.gradient is None

    def columns(self, p: Real, y: Real, setting: Real, scaling: Sequence[Real]) -> list[Real]:
        """Compute the extra columns. `scaling` is the four coefficients that `rescale` takes.

        For a `loss` they are g, l and h, of which only the first is multiplied by the derivatives.
        """
        if self.loss:
            assert self.loss.newton
            slope, curvature = self.loss.newton(p, y, setting)
            return [0.5 * slope, *self.loss.terms(p, y, setting), 0.5 * curvature]
        if self.gradient:
            assert self.gradient.d
            return [self.gradient.d(*rescale(p, y, *scaling), setting)]
        if not self.scaled:
            return [p - y]
        (scaled, target), (_, centre, _, _) = rescale(p, y, *scaling), scaling
        return [Real(p.machine, p.machine.constant(1)), p - centre, scaled - target]

    @property
    def skips_dead_rows(self) -> bool:
        """Return whether a derivative of -0, the mark of a dead path, must add nothing.

        Only a user's loss needs this, as only it can lack a derivative where it is finite.
        """
        return bool(self.gradient and self.gradient.codes)

    def sizes(self, widths: Integers) -> Integers:
        """Return how many sums each formula has, given its number of derivatives."""
        order = widths + self.count
        return order * (order + 1) // 2 if self.whole else order

    def offsets(self, widths: Integers) -> Integers:
        """Lay out, one after another, the sums of formulas with up to so many derivatives."""
        return np.concatenate([[0], np.cumsum(self.sizes(widths))])


ACTIVE = 1  # the status of a problem whose sums are wanted


class Problems(NamedTuple):
    """Lists the Gram matrices to sum. A formula may occur many times, with other parameters.

    A problem that is transformed has each row's derivatives j replaced by L⁻¹j before a whole
    triangle is summed. The forward substitution is in float64, and skips the zeros of L, so that a
    derivative that is not finite need not spoil the others. Each result takes its derivative's
    place, and later ones are computed from it as it is rounded there, which adds no more error than
    rounding j once. Under linear scaling the row that follows L is first subtracted from j.
    """

    formulas: Integers  # (problems,): each one's index in the plan
    widths: Indices  # (problems,): each one's number of derivatives
    offsets: Integers  # (problems + 1,): where each one's sums start, with any room to spare
    status: NDArray[np.int8]  # (problems,): any but ACTIVE is skipped, and its sums are undefined
    parameters: Floats  # (problems, parameters)
    lines: Floats  # (problems, 4): the coefficients for `rescale`
    is_transformed: NDArray[np.int8]  # (problems,)
    factors: Floats  # at `offsets`: each L as a packed lower triangle, with its diagonal inverted
    groups: Indices  # (problems,): whose rows each one takes, if the batch has groups; else (0,)

    @staticmethod
    def of(
        gram: Gram, formulas: Integers, widths: Integers, parameters: Floats, lines: Floats
    ) -> "Problems":
        """Lay the problems' sums out one after another, and make every problem active."""
        offsets, status = gram.offsets(widths), np.full(len(formulas), ACTIVE, np.int8)
        plain = np.zeros(len(formulas), np.int8), np.zeros(offsets[-1]), np.zeros(0, np.int32)
        return Problems(
            formulas, widths.astype(np.int32), offsets, status, parameters, lines, *plain
        )
