"""Answers sites by sparse regression on features: with sums of terms, and with products.

A product is a sum of logarithms, of the columns and of features. A feature may also enter that sum
as it is, which gives an exponential factor.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ptxexpr.ir.program import Floats
from ptxexpr.search import stepwise
from ptxexpr.search.arrays import Trees
from ptxexpr.search.expressions import Expr, Free, combined, take
from ptxexpr.search.policy import POLICY
from ptxexpr.search.sample import Sample
from ptxexpr.search.sites import Site
from ptxexpr.search.stepwise import Singles, Solution

_MAX_COLUMNS = 12  # whose exponents a product's regression fits in any case
_MAX_EXPONENT = 8
_NEAR = 0.08  # to a whole or a half exponent, within which it is taken for that


class _Candidates(NamedTuple):
    """Holds the regressors that forward selection chooses from."""

    columns: Singles  # (candidates, rows), which are about 1 long
    divisors: Floats  # that made them so
    features: Any  # from which each comes
    sizes: Floats  # the nodes that each would add


class _System(NamedTuple):
    """Holds a batch of regressions. Each multiplies every regressor by its row of `scales`."""

    scales: Floats  # (sites, rows)
    targets: Floats  # (sites, rows)
    own: Floats  # (sites, k, rows): regressors that need no selection
    sizes: list[float]  # of those


class Regressions:
    def __init__(self, sample: Sample, features: Trees, rng: np.random.Generator) -> None:
        self._trees, self._operators, self._rng = features, sample.operators, rng
        self._values = sample.evaluate(features).astype(np.float32, copy=False)
        self._used = [np.empty(0, int)]
        X = sample.rows.X
        usable = np.flatnonzero((X != 0).all(axis=0) & (np.ptp(X, axis=0) > 0))
        self._columns: list[int] = sorted(rng.permutation(usable)[:_MAX_COLUMNS].tolist())
        self._X = X[:, self._columns].T

    def used(self) -> Trees:
        """Return the features that have had a part in a solution."""
        return take(self._trees, np.concatenate(self._used))

    def power_law(self, site: Site) -> dict[int, float]:
        """Return the columns' exponents in the product of their powers that best answers a site."""
        system = self._in_logarithms([site])
        exponents = _finite(Solution.of(system.own, system.targets).values[0, 1:])
        return dict(zip(self._columns, exponents.tolist(), strict=True))

    def sums(self, sites: Sequence[Site]) -> Iterator[Expr]:
        candidates = self._candidates(self._values, self._without_root("add", "sub"), 3)
        if not len(candidates.features):
            return
        scales, steps = _finite([site.scale for site in sites]), POLICY.terms
        targets = _finite(scales * [site.desired for site in sites])
        system = _System(scales, targets, scales[:, None], [2.0])
        chosen, features, solution = self._solve(sites, system, candidates, steps)
        intercepts = solution.values[:, -steps - 1]
        slopes = (solution.values[:, -steps:] / candidates.divisors[chosen]).tolist()
        for site, intercept, *row in zip(sites, intercepts, slopes, features, strict=True):
            if terms := [("mul", Free(c), f) for c, f in zip(*row, strict=True) if c]:
                yield site.build(combined("add", Free(intercept), *terms))

    def products(self, sites: Sequence[Site]) -> Iterator[Expr]:
        """Yield two answers to each site: with exponents that are round, and with any."""
        is_factor = self._without_root("mul", "div", "pow", "sqrt", "exp")
        logs = self._candidates(np.log(np.abs(self._values)), is_factor, 1, centred=True)
        is_angle = self._without_root("add", "sub", "log") & ("exp" in self._operators)
        is_angle &= self._rng.random(len(is_angle)) < 0.5
        angles = self._candidates(self._values, is_angle, 4, centred=True)
        candidates = _Candidates._make(np.r_[a, b] for a, b in zip(logs, angles, strict=True))
        if not len(candidates.features):
            return
        system = self._in_logarithms(sites)
        chosen, features, solution = self._solve(sites, system, candidates, POLICY.factors)
        ones = np.ones((len(sites), len(self._columns)), bool)
        divisors = np.c_[ones, candidates.divisors[chosen]]
        is_power = np.c_[ones, chosen < len(logs.features)]
        loose = (solution.values[:, -divisors.shape[1] :] / divisors).tolist()
        rounded = _rounded(solution, divisors, is_power).tolist()
        for at, site in enumerate(sites):
            values = [*self._X, *self._values[candidates.features[chosen[at]]]]
            bases = [*zip([*self._columns, *features[at]], values, is_power[at], strict=True)]
            for exponents in dict.fromkeys([tuple(rounded[at]), tuple(loose[at])]):
                if product := _product(site, bases, exponents):
                    yield site.build(product)

    def _in_logarithms(self, sites: Sequence[Site]) -> _System:
        sizes = np.abs(_finite([site.desired for site in sites]))
        weights = np.minimum(sizes, 3 * np.median(sizes, axis=1, keepdims=True))
        scales = _finite(weights * [site.scale for site in sites])
        own = scales[:, None] * np.vstack([np.ones(sizes.shape[1]), np.log(np.abs(self._X))])
        return _System(scales, _finite(scales * np.log(sizes)), own, [0.0] + [2.0] * len(self._X))

    def _solve(
        self, sites: Sequence[Site], system: _System, candidates: _Candidates, steps: int
    ) -> tuple[Any, list[list[Expr]], Solution]:
        """Return the (sites, steps) candidates chosen, their features, and the solutions.

        Those have coefficients for the nuisance, the system's own regressors and the chosen ones.
        """
        (scales, targets, own, own_sizes), (count, rows) = system, system.targets.shape
        nuisance = np.zeros((count, max(len(site.nuisance) for site in sites), rows))
        for at, site in enumerate(sites):
            nuisance[at, : len(site.nuisance)] = np.reshape(site.nuisance, (-1, rows))
        bases = np.concatenate([_finite(nuisance), own], axis=1)
        parsimony = max(2 * POLICY.parsimony * 128 / rows, 0.01)  # on the log of the squares
        penalties = np.exp(parsimony * candidates.sizes).astype(np.float32)
        chosen = stepwise.forward(candidates.columns, penalties, scales, targets, bases, steps)

        columns = np.concatenate([bases, candidates.columns[chosen] * scales[:, None]], axis=1)
        fixed = np.tile([0.0] * nuisance.shape[1] + own_sizes, (count, 1))
        solution = stepwise.backward(
            Solution.of(columns, targets),
            np.c_[fixed, candidates.sizes[chosen]],
            np.array([site.room for site in sites]),
            parsimony * np.exp(self._rng.uniform(-0.5, 2, count)),
        )
        indices = candidates.features[chosen]
        self._used.append(indices[solution.values[:, -steps:] != 0])
        return chosen, [self._operators.decode(take(self._trees, row)) for row in indices], solution

    def _candidates(
        self, values: Singles, wanted: Any, extra_nodes: int, *, centred: bool = False
    ) -> _Candidates:
        """Take the wanted values that are finite. Centring helps float32 to tell them apart."""
        lengths = np.sqrt(np.einsum("ij,ij->i", values, values))
        features = np.flatnonzero(wanted & (lengths > 1e-15) & (lengths < 1e15))
        values, lengths = values[features], lengths[features]
        if centred:
            values -= values[:, :1].copy()
            lengths = np.sqrt(np.einsum("ij,ij->i", values, values)) + 0.01 * lengths
        values *= 1 / lengths[:, None]
        sizes = self._trees.lengths[features] + float(extra_nodes)
        return _Candidates(values, lengths, features, sizes)

    def _without_root(self, *tags: str) -> Any:
        """Mark the features that the regression could not have made itself, by these operators."""
        codes = [self._operators.codes[tag] for tag in tags if tag in self._operators]
        return ~np.isin(self._trees.codes[:, 0], codes)


def _finite(vectors: Any) -> Floats:
    return np.where(np.isfinite(vectors := np.asarray(vectors)), vectors, 0.0)


def _rounded(solution: Solution, divisors: Floats, is_power: Any) -> Floats:
    """Round the last coefficients to halves where they are exponents, the surest first."""
    k, each = divisors.shape[1], np.arange(len(divisors))
    is_open, first = is_power & (solution.values[:, -k:] != 0), solution.values.shape[1] - k
    for _ in range(is_open.sum(axis=1).max()):
        exponents = solution.values[:, -k:] / divisors
        halves = np.round(2 * exponents) / 2
        which = np.where(is_open, np.abs(exponents - halves), np.inf).argmin(axis=1)
        values = (halves * divisors)[each, which]
        solution = solution.fixed(first + which, values, is_open[each, which])
        is_open[each, which] = False
    exponents = solution.values[:, -k:] / divisors
    return np.where(is_power, np.round(2 * exponents) / 2, exponents)


def _product(
    site: Site, bases: Sequence[tuple[Expr, Floats, bool]], exponents: Sequence[float]
) -> Expr | None:
    """Write a product, with the coefficient that brings it nearest to what the site desires.

    Each base is a feature, its values, and whether it has a power rather than an exponential.
    """
    factors, product = list[Expr](), np.ones(len(site.scale))
    for (feature, values, is_power), exponent in zip(bases, exponents, strict=True):
        if exponent and not is_power:
            factors.append(("exp", ("mul", Free(exponent), feature)))
            product *= np.exp(exponent * values)
        elif exponent:
            if not abs(exponent) <= _MAX_EXPONENT:
                return None
            if values.max() < 0:
                feature, values = ("neg", feature), -values
            if values.min() < 0:
                exponent = float(round(exponent))
            elif abs(exponent - (half := round(2 * exponent) / 2)) < _NEAR:
                exponent = half
            else:
                exponent = Free(exponent)
            factors.append(("pow", feature, exponent))
            product *= values**exponent
    weighted, desired = _finite(site.scale * product), _finite(site.scale * site.desired)
    coefficient = float(weighted @ desired / (weighted @ weighted))
    if not (factors and 0 < abs(coefficient) < math.inf):
        return None
    return combined("mul", Free(coefficient), *factors)
