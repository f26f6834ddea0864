"""Counts how often a fit by each loss ends as low as SciPy's: `python -m benchmarks.fit_losses`."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

import ptxexpr as px
from benchmarks import forms, workloads

_FORMULAS, _ROWS, _ITERATIONS, _SEED = 200, 256, 2000, 7


class Case(NamedTuple):
    loss: str
    y: np.ndarray
    term: Callable[[np.ndarray, np.ndarray], np.ndarray]  # less its least value, so from 0
    # The `loss` of SciPy's `least_squares`; "roots" for the terms' roots; or "BFGS" for `minimize`.
    peer: str

    def mean(self, tree: workloads.Tree, x: np.ndarray, values: np.ndarray) -> float:
        value = float(self.term(_predict(tree, x, values), self.y).mean())
        return value if np.isfinite(value) else np.inf

    def by_scipy(self, tree: workloads.Tree, x: np.ndarray, start: np.ndarray) -> float:
        """Return the mean term at which SciPy's defaults end, or NaN if they cannot start."""

        def residuals(values: np.ndarray) -> np.ndarray:
            p = _predict(tree, x, values)
            return np.sqrt(abs(self.term(p, self.y))) if self.peer == "roots" else p - self.y

        if not len(start) or self.mean(tree, x, start) == np.inf:
            return np.nan
        if self.peer == "BFGS":
            return float(optimize.minimize(lambda v: self.mean(tree, x, v), start).fun)
        try:
            loss = "linear" if self.peer == "roots" else self.peer
            return self.mean(tree, x, optimize.least_squares(residuals, start, loss=loss).x)
        except ValueError:  # a difference quotient was not finite
            return np.nan


def cases(y: np.ndarray) -> list[Case]:
    """Draw targets about y for each loss: with heavy tails, labels, or counts."""
    rng, z = np.random.default_rng(_SEED), (y - y.mean()) / y.std()
    outlying = y + 0.3 * rng.standard_t(2, len(y))
    labels, counts = rng.binomial(1, special.expit(2 * z)), rng.poisson(np.exp(0.5 + 0.6 * z))
    cauchy = "log(1 + (prediction - target)**2)"
    return [
        Case("mse", outlying, lambda p, y: (p - y) ** 2, "linear"),
        Case("huber", outlying, lambda p, y: special.huber(1, p - y), "huber"),
        Case("mae", outlying, lambda p, y: abs(p - y), "BFGS"),
        Case("log_loss", labels, lambda p, y: np.logaddexp(0, (1 - 2 * y) * p), "roots"),
        Case(
            "poisson", counts, lambda p, y: np.exp(p) - y * (p + 1) + special.xlogy(y, y), "roots"
        ),
        Case(cauchy, outlying, lambda p, y: np.log1p((p - y) ** 2), "cauchy"),
    ]


def _predict(tree: workloads.Tree, x: np.ndarray, values: np.ndarray) -> np.ndarray:
    return workloads.reference(forms.with_constants(tree, iter(values)), x)


def main() -> None:
    trees, (x, y) = workloads.population(_FORMULAS, _SEED), workloads.table(_ROWS, np.float64)
    population = px.Population.from_prefix(*forms.prefix_arrays(trees), parameters="constants")
    for case in cases(y):
        peer = np.array([case.by_scipy(tree, x, np.array(forms.constants(tree))) for tree in trees])
        line, known = f"{case.loss}: of {np.isfinite(peer).sum()} formulas", np.isfinite(peer)
        for dtype in "float64", "float32":
            data = px.Dataset(x, case.y, dtype=dtype)
            ends = px.fit(population, data, loss=case.loss, iterations=_ITERATIONS).params
            ours = np.array([case.mean(tree, x, v) for tree, v in zip(trees, ends, strict=True)])
            level, lower = (ours <= 1.01 * peer)[known].mean(), (1.01 * ours < peer)[known].mean()
            line += f"; {dtype} {level:.1%} within 1% or lower, {lower:.1%} lower by more"
        print(line, flush=True)


if __name__ == "__main__":
    with np.errstate(all="ignore"):
        main()
