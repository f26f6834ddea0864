"""Sparse linear regression: forward selection from many features, and then backward elimination.

Every function solves a batch of problems at once, which share their features.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ptxexpr.ir.program import Floats

Singles: TypeAlias = NDArray[np.float32]

_RIDGE = 1e-11  # on the Gram matrix of columns of length 1
_INDEPENDENT = 2e-5  # the least share of a feature's square that the others must leave, in float32


def unit(vectors: Floats) -> tuple[Floats, Floats]:
    """Scale the last axis to length 1, or to 0 where it is not finite. Also return the lengths."""
    largest = np.abs(vectors).max(axis=-1, keepdims=True)
    is_good = np.isfinite(largest) & (largest > 0)
    vectors = np.where(is_good, vectors, 0) / np.where(is_good, largest, 1)
    lengths = np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1)
    return vectors / lengths, (lengths * np.where(is_good, largest, 1))[..., 0]


def forward(
    features: Singles, penalties: Any, scales: Floats, targets: Floats, bases: Floats, steps: int
) -> Any:
    """Choose features by orthogonal least squares, and return their (problems, steps) indices.

    Args:
        features: (features, rows) in float32, each of length 1.
        penalties: What a sum of squares is multiplied by, to compare one feature with another.
        scales: (problems, rows), by which a problem multiplies every feature.
        targets: (problems, rows).
        bases: (problems, k, rows): the columns that each problem has in any case.
    """
    (problems, _, rows), scales = bases.shape, unit(scales)[0]
    spectrum, axes = np.linalg.eigh((bases := unit(bases)[0]) @ bases.mT)
    inverse_roots = np.where(spectrum > _RIDGE, np.maximum(spectrum, _RIDGE) ** -0.5, 0)
    basis = (axes.mT @ bases) * inverse_roots[..., None]

    def dots(vectors: Floats) -> Floats:
        return np.asarray(vectors.astype(np.float32) @ features.T)

    def remainder(vectors: Floats) -> Floats:
        return unit(vectors - (vectors[:, None] @ basis.mT @ basis)[:, 0])[0]

    squares = np.square(scales).astype(np.float32) @ np.square(features).T
    left, least = squares.copy(), _INDEPENDENT * squares + 1e-30
    which, axis = np.nonzero(inverse_roots)
    if len(which):
        explained = np.square(dots(basis[which, axis] * scales[which]))
        for problem in range(problems):
            left[problem] -= explained[which == problem].sum(axis=0)
    chosen, residuals = np.empty((problems, steps), int), remainder(targets)
    for step in range(steps):
        gains = np.square(dots(residuals * scales)) * (left > least) / np.maximum(left, least)
        chosen[:, step] = best = ((np.abs(1 - gains) + 1e-4) * penalties).argmin(axis=1)
        if step + 1 < steps:
            new = remainder(features[best] * scales)
            basis = np.concatenate([basis, new.reshape(problems, 1, rows)], axis=1)
            residuals = remainder(residuals)
            left -= np.square(dots(new * scales))
    return chosen


class Solution(NamedTuple):
    """Is a batch of least-squares solutions, in which coefficients can be fixed one at a time."""

    values: Floats  # (problems, k)
    inverse: Floats  # (problems, k, k), of the Gram matrix of the coefficients that are still free
    squares: Floats  # (problems,): the sums of squared residuals, as shares of the targets'

    @staticmethod
    def of(columns: Floats, targets: Floats) -> "Solution":
        """Regress (problems, rows) targets on (problems, k, rows) columns."""
        (columns, lengths), (targets, length) = unit(columns), unit(targets)
        inverse = np.linalg.inv(columns @ columns.mT + _RIDGE * np.eye(columns.shape[1]))
        values = (inverse @ (columns @ targets[..., None]))[..., 0]
        squares = np.square(targets - (values[:, None] @ columns)[:, 0]).sum(axis=1)
        units = length[:, None] / lengths
        return Solution(values * units, inverse * units[:, None] * units[..., None], squares)

    def costs(self, values: Any) -> Floats:
        """Return what fixing each coefficient alone at these values would add to `squares`."""
        variances = np.maximum(self.inverse.diagonal(axis1=1, axis2=2), 1e-300)
        return np.asarray(np.square(self.values - values) / variances)

    def fixed(self, which: Any, values: Any, where: Any = True) -> "Solution":
        """Fix one coefficient of each problem `where` at a value, and solve for the rest."""
        each = np.arange(len(self.values))
        column = self.inverse[each, which] * np.reshape(where, (-1, 1))
        pivot = np.maximum(self.inverse[each, which, which], 1e-300)
        change = (values - self.values[each, which]) * where
        ratios = column / pivot[:, None]
        solved = self.values + ratios * change[:, None]
        solved[each, which] = np.where(where, values, solved[each, which])
        inverse = self.inverse - ratios[..., None] * column[:, None]
        inverse[each, which] *= ~np.reshape(where, (-1, 1))
        inverse[each, :, which] = inverse[each, which]
        return Solution(solved, inverse, self.squares + np.square(change) / pivot)

    def where(self, mask: Any, other: "Solution") -> "Solution":
        """Take the other's solutions for the problems that a mask does not mark."""
        pairs = zip(self, other, strict=True)
        return Solution(*(np.where(mask.reshape(-1, *[1] * (a.ndim - 1)), a, b) for a, b in pairs))


def backward(solution: Solution, sizes: Floats, room: Floats, parsimony: Floats) -> Solution:
    """Drop columns one by one, and return the best solution on the way that fits its `room`.

    The best has the least log(squares) + parsimony·size. A column of size 0 is never dropped.
    """
    sizes, each = sizes.copy(), np.arange(len(sizes))
    best, least = solution, np.full(len(sizes), np.inf)
    while True:
        total = sizes.sum(axis=1)
        merit = np.where(
            total <= room, np.log(solution.squares + 1e-11) + parsimony * total, np.inf
        )
        best, least = solution.where(merit < least, best), np.minimum(merit, least)
        if not total.any():
            return best
        after = np.log(np.fmin(solution.squares[:, None] + solution.costs(0), 1) + 1e-11)
        which = np.where(sizes > 0, after - parsimony[:, None] * sizes, np.inf).argmin(axis=1)
        solution = solution.fixed(which, 0.0, total > 0)
        sizes[each, which] = 0
