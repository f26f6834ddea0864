"""Checks results against NumPy in float64. Nothing here computes with ptxexpr."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from benchmarks import forms, workloads
from benchmarks.harness import Check
from benchmarks.workloads import Tree

# Beyond this a benchmark's rows repeat, so that NumPy can check a score in a second.
DISTINCT_ROWS = 131_072
# The share that must agree, where approximate instructions or rewriting give a few large errors.
MIN_SHARE = 0.9
_SCORES_CHECKED = 50  # formulas, spread over the population
_FITS_CHECKED = 200  # formulas, from the population's start

# Maps (formulas, rows) predictions and the targets to each formula's score.
Loss = Callable[[np.ndarray, np.ndarray], np.ndarray]


class WrongResultError(Exception):
    """Signals that a call that was to be timed gave a wrong result."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise WrongResultError(message)


def agree(found: Any, expected: Any, rtol: float, atol: Any = 0.0, share: float = 1.0) -> None:
    """Require that at least this share of the elements are close. A NaN is close to nothing."""
    found, expected = np.asarray(found), np.asarray(expected)
    require(found.shape == expected.shape, f"the shape is {found.shape}, not {expected.shape}")
    require(expected.size, "there is nothing to check the result against")
    with np.errstate(all="ignore"):
        close = np.isclose(found, expected, rtol, atol)
    require(
        close.mean() >= share,
        f"{close.sum():,} of {close.size:,} values are right, and {share:.0%} must be; "
        f"found {found[~close][:3]} for {expected[~close][:3]}",
    )


def predictions(trees: Sequence[Tree], x: np.ndarray) -> np.ndarray:
    """Return the trees' values as (trees, rows), in x's dtype."""
    x = np.asfortranarray(x)
    with np.errstate(all="ignore"):
        return np.array([workloads.reference(tree, x) for tree in trees])


def mse(predicted: np.ndarray, y: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.mean((predicted - y.astype(float)) ** 2, axis=-1)


def huber(predicted: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the mean of Huber's loss with a delta of 1."""
    with np.errstate(all="ignore"):
        size = abs(predicted - y.astype(float))
        return np.mean(np.where(size < 1, size**2 / 2, size - 0.5), axis=-1)


def scaled_mse(predicted: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the mean squared error after each formula's least-squares linear scaling."""
    with np.errstate(all="ignore"):
        centred = predicted - predicted.mean(-1, keepdims=True)
        squares = np.sum(centred**2, -1, keepdims=True)
        slope = np.sum(centred * y, -1, keepdims=True) / np.where(squares == 0, 1, squares)
        return mse(slope * centred + y.mean(dtype=float), y)


class Reference:
    """Builds checks from a sample of a population's formulas, on the standard table.

    It omits ill-conditioned formulas, whose values move when X is perturbed or in float32.
    """

    def __init__(self, trees: Sequence[Tree], rows: int) -> None:
        self._count = len(trees)
        members = np.linspace(0, len(trees) - 1, min(len(trees), _SCORES_CHECKED)).astype(int)
        chosen = [trees[i] for i in members]
        single, y = workloads.table(rows)
        self._x, self._y = single.astype(float), y.astype(float)
        perturbed = self._x * (1 + 1e-6 * np.arange(1, 1 + workloads.COLUMNS))
        exact, *moved = (predictions(chosen, x) for x in (self._x, perturbed, single))
        stable = np.max([mse(each, exact) for each in moved], axis=0) < 1e-8 * mse(exact, y)
        self._members, self._exact = members[stable], exact[stable]
        self._trees = [trees[i] for i in self._members]

    def losses(self, loss: Loss = mse, share: float = 1.0) -> Check:
        """Return a check of (formulas,) scores."""
        expected = loss(self._exact, self._y)
        return lambda found: agree(self._chosen(found), expected, 1e-3, share=share)

    def stored(self, share: float = 1.0) -> Check:
        """Return a check of (formulas, rows) predictions."""

        def check(found: np.ndarray) -> None:
            errors = mse(self._chosen(found)[:, : len(self._y)], self._exact)
            agree(errors, np.zeros_like(errors), 0, 1e-6 * mse(self._exact, self._y), share)

        return check

    def gradient(self, width: int) -> Check:
        """Return a check of the (formulas, width) gradient of the MSE by the constants."""
        jacobian = self._jacobian(width)
        expected = 2 * np.einsum("fr,frk->fk", self._exact - self._y, jacobian) / len(self._y)
        needed = expected != 0
        return lambda found: agree(
            self._chosen(found)[needed], expected[needed], 1e-3, 1e-6, MIN_SHARE
        )

    def jacobian(self, width: int) -> Check:
        """Return a check of the (formulas, rows, width) derivatives by the constants."""
        expected = self._jacobian(width)
        needed, floor = expected != 0, 1e-5 * abs(expected).mean(1, keepdims=True)
        floors = np.broadcast_to(floor, expected.shape)[needed]
        return lambda found: agree(
            self._chosen(found)[needed], expected[needed], 1e-3, floors, MIN_SHARE
        )

    def _chosen(self, found: Any) -> Any:
        require(len(found) == self._count, f"{len(found)} results for {self._count} formulas")
        return found[self._members]

    def _jacobian(self, width: int) -> np.ndarray:
        """Differentiate by complex steps, which lose no digits; return (trees, rows, width)."""
        step, x = 1e-30, self._x.astype(complex)
        found = np.zeros((len(self._trees), len(x), width))
        for k, offset in enumerate(1j * step * np.eye(width)):
            starts = (np.array(forms.constants(tree)) for tree in self._trees)
            moved = (iter(start + offset[: len(start)]) for start in starts)
            values = predictions(list(map(forms.with_constants, self._trees, moved)), x)
            found[..., k] = values.imag / step
        return found


def fitted(
    trees: Sequence[Tree], rows: int, params: Sequence[Any], losses: Any, loss: Loss = mse
) -> None:
    """Require that NumPy finds these losses at these constants, and that most have improved."""
    x, y = (array.astype(float) for array in workloads.table(rows))
    trees = trees[:_FITS_CHECKED]
    ends = list(map(forms.with_constants, trees, map(iter, params)))
    before, after = (loss(predictions(each, x), y) for each in (trees, ends))
    finite = np.isfinite(before)
    agree(np.asarray(losses)[: len(trees)][finite], after[finite], 1e-2, share=MIN_SHARE)
    improved(before, after)


def improved(before: np.ndarray, after: np.ndarray) -> None:
    share = np.mean((after < before)[np.isfinite(before)])
    require(share > 0.7, f"only {share:.0%} of the fits lowered their loss")


def repeats(expected: np.ndarray, xp: Any = np) -> Check:
    """Return a check that a float32 result is `expected` tiled, in any array that `xp` takes."""
    expected = xp.asarray(expected)

    def check(found: Any) -> None:
        found = xp.asarray(found)
        require(found.dtype == np.float32, f"the result is in {found.dtype}")
        close = xp.isclose(found.reshape(-1, len(expected)), expected, rtol=2e-5, atol=2e-5)
        require(close.size and close.all(), "the result is not NumPy's")

    return check
