"""Proposes new trees by sparse regression on the features: as sums of terms, and as products."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np

from ptxexpr.search import sites, stepwise
from ptxexpr.search.arrays import Trees
from ptxexpr.search.expressions import Expr, Free, take
from ptxexpr.search.features import Features
from ptxexpr.search.likelihood import Floats
from ptxexpr.search.normal_form import COLUMN
from ptxexpr.search.policy import POLICY
from ptxexpr.search.sample import Sample, Scored
from ptxexpr.search.simplify import FAILURES, Simplifier
from ptxexpr.search.sites import Site
from ptxexpr.search.stepwise import Solution

_LINKS = 1.0, 1.0, 1.0, -1.0, -1.0, 2.0, -2.0, 0.0  # powers, with 0 for the logarithm
_MAX_COLUMNS = 12  # whose exponents a product's regression fits in any case
_MAX_EXPONENT = 8
_NEAR = 0.08  # to a whole or a half exponent, within which it is taken for that


class Proposer:
    def __init__(
        self, sample: Sample, simplifier: Simplifier, features: Features, rng: np.random.Generator
    ) -> None:
        self._sample, self._simplifier, self._features, self._rng = (
            sample,
            simplifier,
            features,
            rng,
        )
        self._operators, X = sample.operators, sample.rows.X
        self._columns = np.flatnonzero((X != 0).all(axis=0) & (np.ptp(X, axis=0) > 0))
        self._exponents: dict[int, float] = {}  # of the power law that is nearest to y

    def propose(self, studied: Scored, elite: Trees) -> list[Expr]:
        """Return variations of the `studied` trees, and new ones. `elite` gives features."""
        rng = self._rng
        with np.errstate(all="ignore"):
            trees = self._features.draw(elite)
            values = self._sample.evaluate(trees).astype(np.float32, copy=False)
            found = list(sites.at_nodes(self._sample, studied, rng))
            found = [found[i] for i in rng.permutation(len(found))]
            sums = [site for kind, site in found if kind != "multiply"][: POLICY.sums]
            products = [site for kind, site in found if kind in ("multiply", "replace")]
            products = products[: POLICY.products]
            wholes = [self._link(1.0, 1.0, 1.0) for _ in range(POLICY.logs)]
            proposals = [*self._products(products + wholes, trees, values)]
            return [*proposals, *self._sums(sums + self._links(studied), trees, values)]

    def _link(self, factor: Expr, values: Any, power: float) -> Site:
        return sites.under_link(self._sample, factor, values, power, self._rng.random())

    def _links(self, studied: Scored) -> list[Site]:
        """Pose y as some factor times a power of a sum. The factor is part of a known product."""
        rng, factors = self._rng, list[Expr]()
        for _ in range(POLICY.links):
            factor: Expr = 1.0
            with contextlib.suppress(*FAILURES):
                if rng.random() < 0.4 and len(studied.misfits):
                    [tree] = self._operators.decode(
                        take(studied.trees, [rng.integers(len(studied.misfits))])
                    )
                    normal = self._simplifier.algebra.normal(tree)
                    powers = (
                        [pair for pair in normal[0][0] if rng.random() < 0.7]
                        if len(normal) == 1
                        else []
                    )
                else:
                    within = rng.choice([0, 0.05, 0.15, 0.25])
                    powers = [
                        ((COLUMN, column), half)
                        for column, exponent in self._exponents.items()
                        if (half := round(2 * exponent) / 2)
                        and abs(exponent - half) < within
                        and rng.random() < 0.9
                    ]
                factor = self._simplifier.write(((tuple(powers), 1.0),))
            factors.append(factor)
        values = self._sample.evaluate(self._operators.encode(factors), "float64")
        return [
            self._link(*pair, _LINKS[rng.integers(len(_LINKS))])
            for pair in zip(factors, values, strict=True)
        ]

    def _sums(self, posed: list[Site], trees: Trees, values: Floats) -> Iterator[Expr]:
        terms, lengths, indices = _normalised(values, ~self._has_root(trees, "add", "sub"))
        if not len(indices):
            return
        sizes = trees.lengths[indices] + 3.0
        scales = _finite([site.scale for site in posed])
        targets = _finite(scales * [site.desired for site in posed])
        own = scales[:, None]
        chosen, solution = self._regress(
            posed, terms, sizes, scales, targets, own, [2.0], POLICY.terms
        )
        picked = self._picked(trees, indices[chosen], solution.values[:, -POLICY.terms :])
        for site, row, features, divisors in zip(
            posed, solution.values, picked, lengths[chosen], strict=True
        ):
            coefficients = (row[-POLICY.terms :] / divisors).tolist()
            parts = [("mul", Free(c), f) for c, f in zip(coefficients, features, strict=True) if c]
            if parts:
                yield site.build(
                    reduce(lambda a, b: ("add", a, b), parts, Free(row[-POLICY.terms - 1]))
                )

    def _products(self, posed: list[Site], trees: Trees, values: Floats) -> Iterator[Expr]:
        """Regress logarithms on those of the columns and of features, and on features for exp."""
        X, steps = self._sample.rows.X, POLICY.factors
        columns = np.sort(self._rng.permutation(self._columns)[:_MAX_COLUMNS])
        is_factor = ~self._has_root(trees, "mul", "div", "pow", "sqrt", "exp")
        factors = np.flatnonzero(is_factor)
        logs, log_lengths, kept = _normalised(np.log(np.abs(values[factors])), True, centred=True)
        is_term = ~self._has_root(trees, "add", "sub", "log") & ("exp" in self._operators)
        is_term &= self._rng.random(len(is_term)) < 0.5
        terms, term_lengths, others = _normalised(values, is_term, centred=True)
        indices, lengths = np.r_[factors[kept], others], np.r_[log_lengths, term_lengths]
        if not len(indices):
            return
        sizes = trees.lengths[indices] + np.where(np.arange(len(indices)) < len(kept), 1.0, 4.0)

        desired = _finite([site.desired for site in posed])
        typical = np.median(np.abs(desired), axis=1, keepdims=True)
        scales = _finite([site.scale for site in posed] * np.minimum(np.abs(desired), 3 * typical))
        targets = _finite(scales * np.log(np.abs(desired)))
        own = scales[:, None] * np.vstack([np.ones(len(X)), np.log(np.abs(X[:, columns].T))])
        self._exponents = dict(
            zip(
                columns.tolist(),
                Solution.of(own[-1:], targets[-1:]).values[0, 1:].tolist(),
                strict=True,
            )
        )
        own_sizes = [0.0] + [2.0] * len(columns)
        chosen, solution = self._regress(
            posed, np.vstack([logs, terms]), sizes, scales, targets, own, own_sizes, steps
        )

        k = len(columns) + steps
        divisors = np.c_[np.ones((len(posed), len(columns))), lengths[chosen]]
        is_power = np.c_[np.ones((len(posed), len(columns)), bool), chosen < len(kept)]
        bases = np.concatenate(
            [
                np.broadcast_to(X[:, columns].T, (len(posed), len(columns), len(X))),
                values[indices[chosen]],
            ],
            axis=1,
        )
        picked = self._picked(trees, indices[chosen], solution.values[:, -steps:])
        loose, rounded = solution.values[:, -k:] / divisors, _rounded(solution, divisors, is_power)
        for at, site in enumerate(posed):
            features = [*columns.tolist(), *picked[at]]
            for exponents in dict.fromkeys(
                [tuple(rounded[at].tolist()), tuple(loose[at].tolist())]
            ):
                if product := _product(site, features, bases[at], exponents, is_power[at]):
                    yield site.build(product)

    def _regress(
        self,
        posed: list[Site],
        features: Floats,
        sizes: Floats,
        scales: Floats,
        targets: Floats,
        own: Floats,
        own_sizes: list[float],
        steps: int,
    ) -> tuple[Any, Solution]:
        """Return the chosen features, and coefficients for the nuisance, `own` and those."""
        count, rows = targets.shape
        nuisance = np.zeros((count, max(len(site.nuisance) for site in posed), rows))
        for at, site in enumerate(posed):
            nuisance[at, : len(site.nuisance)] = np.reshape(site.nuisance, (-1, rows))
        bases = np.concatenate([_finite(nuisance), own], axis=1)
        parsimony = max(2 * POLICY.parsimony * 128 / rows, 0.01)
        penalties = np.exp(parsimony * sizes).astype(np.float32)
        chosen = stepwise.forward(features, penalties, scales, targets, bases, steps)
        columns = np.concatenate([bases, features[chosen] * scales[:, None]], axis=1)
        all_sizes = np.c_[
            np.zeros(nuisance.shape[:2]), np.tile(own_sizes, (count, 1)), sizes[chosen]
        ]
        room = np.array([site.room for site in posed])
        strictness = parsimony * np.exp(self._rng.uniform(-0.5, 2, count))
        return chosen, stepwise.backward(Solution.of(columns, targets), all_sizes, room, strictness)

    def _picked(self, trees: Trees, chosen: Any, coefficients: Floats) -> list[list[Expr]]:
        """Decode (problems, steps) features, and remember those that have a part in a solution."""
        self._features.served(take(trees, chosen[coefficients != 0]))
        flat, steps = self._operators.decode(take(trees, chosen.ravel())), chosen.shape[1]
        return [flat[first : first + steps] for first in range(0, len(flat), steps)]

    def _has_root(self, trees: Trees, *tags: str) -> Any:
        return np.isin(trees.codes[:, 0], [self._operators.codes.get(tag, -9) for tag in tags])


def _finite(vectors: Any) -> Floats:
    vectors = np.asarray(vectors)
    return np.where(np.isfinite(vectors), vectors, 0.0)


def _normalised(
    values: Floats, wanted: Any, *, centred: bool = False
) -> tuple[Floats, Floats, Any]:
    """Scale the wanted features that are finite to length 1. Also return lengths and indices."""
    lengths = np.sqrt(np.einsum("ij,ij->i", values, values))
    indices = np.flatnonzero(wanted & (lengths > 1e-15) & (lengths < 1e15))
    values = values[indices]
    if centred:
        values -= values[:, :1].copy()
        lengths = np.sqrt(np.einsum("ij,ij->i", values, values)) + 0.01 * lengths[indices]
    else:
        lengths = lengths[indices]
    values *= 1 / lengths[:, None]
    return values, lengths, indices


def _rounded(solution: Solution, divisors: Floats, is_power: Any) -> Floats:
    """Round the last coefficients to halves where they are exponents, the surest first."""
    k, each = divisors.shape[1], np.arange(len(divisors))
    is_open, first = is_power & (solution.values[:, -k:] != 0), solution.values.shape[1] - k
    while is_open.any():
        exponents = solution.values[:, -k:] / divisors
        halves = np.round(2 * exponents) / 2
        which = np.where(is_open, np.abs(exponents - halves), np.inf).argmin(axis=1)
        solution = solution.fixed(
            first + which, (halves * divisors)[each, which], is_open[each, which]
        )
        is_open[each, which] = False
    exponents = solution.values[:, -k:] / divisors
    return np.where(is_power, np.round(2 * exponents) / 2, exponents)


def _product(
    site: Site, features: list[Expr], bases: Floats, exponents: Sequence[float], is_power: Any
) -> Expr | None:
    """Write a product, with the coefficient that brings it nearest to what the site desires."""
    factors, values = list[Expr](), np.ones(bases.shape[1])
    for feature, base, exponent, is_base in zip(features, bases, exponents, is_power, strict=True):
        if not exponent:
            continue
        if not is_base:
            factors.append(("exp", ("mul", Free(exponent), feature)))
            values = values * np.exp(exponent * base)
            continue
        if not abs(exponent) <= _MAX_EXPONENT:
            return None
        if base.max() < 0:
            feature, base = ("neg", feature), -base
        half = round(2 * exponent) / 2
        exponent = (
            float(round(exponent))
            if base.min() < 0
            else half
            if abs(exponent - half) < _NEAR
            else Free(exponent)
        )
        factors.append(("pow", feature, exponent))
        values = values * base**exponent
    weighted, desired = _finite(site.scale * values), _finite(site.scale * site.desired)
    coefficient = float(weighted @ desired / (weighted @ weighted))
    if not factors or not 0 < abs(coefficient) < np.inf:
        return None
    return reduce(lambda a, b: ("mul", a, b), factors, Free(coefficient))
