"""Proposes new trees, by choosing where to regress: at good trees' nodes, and for y as a whole."""

import contextlib

import numpy as np

from ptxexpr.search import sites
from ptxexpr.search.arrays import Trees
from ptxexpr.search.expressions import Expr
from ptxexpr.search.features import Features
from ptxexpr.search.normal_form import COLUMN, Monomial
from ptxexpr.search.policy import POLICY
from ptxexpr.search.regressions import Regressions
from ptxexpr.search.sample import Sample, Scored
from ptxexpr.search.simplify import FAILURES, Simplifier
from ptxexpr.search.sites import Site

_LINKS = 1.0, 1.0, 1.0, -1.0, -1.0, 2.0, -2.0, 0.0  # powers, with 0 for the logarithm
_FROM_TREES = 0.4  # the share of links whose factor is part of a good tree, and not of a power law
_TOLERANCES = 0.0, 0.05, 0.15, 0.25  # within which a power law's exponent is taken for a half


class Proposer:
    def __init__(
        self, sample: Sample, simplifier: Simplifier, features: Features, rng: np.random.Generator
    ) -> None:
        self._sample, self._simplifier = sample, simplifier
        self._features, self._rng = features, rng

    def propose(self, studied: Scored, front: Trees) -> list[Expr]:
        """Return variations of the `studied` trees, and new ones. The front supplies features."""
        rng, sample = self._rng, self._sample
        with np.errstate(all="ignore"):
            regressions = Regressions(sample, self._features.draw(front), rng)
            for_sums, for_products = sites.at_nodes(sample, studied, rng)
            wholes = [sites.under_link(sample, 1.0, 1.0, 1.0, rng) for _ in range(POLICY.logs)]
            links = self._links(studied, regressions.power_law(wholes[0]))
            proposals = [
                *regressions.products(for_products[: POLICY.products] + wholes),
                *regressions.sums(for_sums[: POLICY.sums] + links),
            ]
        self._features.served(regressions.used())
        return proposals

    def _links(self, studied: Scored, exponents: dict[int, float]) -> list[Site]:
        """Pose y as a factor times a power of a sum, which is linear in the sum's terms."""
        rng, sample = self._rng, self._sample
        trees, factors = sample.operators.decode(studied.trees), list[Expr]()
        for at in range(POLICY.links):
            factors.append(1.0)
            with contextlib.suppress(*FAILURES):
                if rng.random() < _FROM_TREES:
                    monomial = self._part_of(trees[rng.integers(len(trees))])
                else:
                    monomial = self._round_powers(exponents)
                factors[at] = self._simplifier.write(((monomial, 1.0),))
        values = sample.evaluate_in_float64(sample.operators.encode(factors))
        powers = rng.choice(_LINKS, len(factors)).tolist()
        return [
            sites.under_link(sample, *each, rng)
            for each in zip(factors, values, powers, strict=True)
        ]

    def _part_of(self, tree: Expr) -> Monomial:
        """Draw most of the factors of a tree, if it is a product."""
        terms = self._simplifier.algebra.normal(tree)
        factors = terms[0][0] if len(terms) == 1 else ()
        return tuple(factor for factor in factors if self._rng.random() < 0.7)

    def _round_powers(self, exponents: dict[int, float]) -> Monomial:
        """Draw most of the columns whose exponent is nearly round, and so may be exactly that."""
        tolerance, powers = self._rng.choice(_TOLERANCES), []
        for column, exponent in exponents.items():
            half = round(2 * exponent) / 2
            if half and abs(exponent - half) < tolerance and self._rng.random() < 0.9:
                powers.append(((COLUMN, column), half))
        return tuple(powers)
