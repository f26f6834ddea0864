"""Evolves one population on one sample of the rows, until it stops improving."""

import math
from collections.abc import Iterable

import numpy as np

from ptxexpr.ir.program import Floats, Integers
from ptxexpr.search.arrays import Trees
from ptxexpr.search.expressions import Expr, Free, constants, join, size, take, with_constants
from ptxexpr.search.policy import POLICY
from ptxexpr.search.proposals import Proposer
from ptxexpr.search.sample import Sample, Scored, is_constant
from ptxexpr.search.selection import drop_duplicates, pareto_front, tournament
from ptxexpr.search.simplify import Simplifier

_SAME = 2e-4  # the difference in misfit below which two trees count as one function
_NEAR = 0.06  # of its size, within which a constant is tried as a whole number or a half


class Evolution:
    """Keeps the best few trees of each size, and breeds from those that are near the front."""

    def __init__(
        self,
        sample: Sample,
        simplifier: Simplifier,
        proposer: Proposer | None,
        first: Trees,
        rng: np.random.Generator,
    ) -> None:
        self._sample, self._simplifier, self._proposer = sample, simplifier, proposer
        self._grammar, self._operators = sample.grammar, sample.operators
        self._rng, self._on_gpu = rng, sample.on_gpu
        self.age = 0
        self._tidied: set[tuple[int, float]] = set()
        self.parsimony = POLICY.parsimony * min(128 / len(sample.rows.y), 1) ** 0.5
        self._record, self.idle = math.inf, 0  # generations since the last progress
        self.archive = self._judged(join([self._operators.encode([1.0])], self._grammar.max_size))
        self._breed_from(join([first], self._grammar.max_size))

    def step(self) -> None:
        archive, self.age = self.archive, self.age + 1
        if self._proposer:
            studied = archive.take(np.unique(self._select(POLICY.studied, 3 * POLICY.tournament)))
            self.admit(self._proposer.propose(studied, self.front().trees))
        for _ in range(POLICY.broods[self._on_gpu]):
            self._breed_from(self._children())
        self.admit(self._tidier())

        best = self.best()
        merit = float(best.misfits[0] + self.parsimony * best.trees.lengths[0])
        self.idle = 0 if merit < self._record - POLICY.progress else self.idle + 1
        self._record = min(merit, self._record) if self.idle == 0 else self._record
        if not self._sample.is_exact_screen:
            [[slope, intercept]], [values] = best.lines, self._sample.evaluate(best.trees)
            self._sample.centre_on(slope * values.astype(float) + intercept)

    def admit(self, expressions: Iterable[Expr]) -> None:
        """Simplify whole formulas, fit them, and keep those that earn a place."""
        simplifier, width = self._simplifier, self._grammar.max_size
        simplify = simplifier.without_line if self._sample.has_lines else simplifier.simplified
        simple = [
            each for each in map(simplify, expressions) if each is not None and size(each) <= width
        ]
        if simple:
            self._keep(self._judged(self._operators.encode(simple, width)))

    @property
    def is_at_floor(self) -> bool:
        """Tell whether the best tree fits as well as the sample can show."""
        likelihood = self._sample.likelihood
        if likelihood.power:
            return bool(self.best().misfits[0] <= self._sample.misfit(likelihood.least) + 0.5)
        return bool(self.best().misfits[0] <= likelihood.exact)

    def front(self) -> Scored:
        indices = pareto_front(self.archive.trees, self.archive.misfits)
        return self.archive.take(indices[indices >= 0] if indices.max() >= 0 else [0])

    def best(self) -> Scored:
        merits = self.archive.misfits + self.parsimony * self.archive.trees.lengths
        return self.archive.take([merits.argmin()])

    def _judged(self, trees: Trees) -> Scored:
        return self._sample.fit(self._sample.screen(trees), 2 * POLICY.iterations)

    def _children(self) -> Trees:
        rng, count = self._rng, POLICY.children[self._on_gpu]
        parents, mates = self._select(2 * count, POLICY.tournament).reshape(2, count)
        children = self._grammar.breed(self.archive.trees, parents, mates, seed=rng)
        again = self._grammar.mutate(children, np.arange(count // 4), seed=rng)
        return join([take(children, np.s_[count // 4 :]), again], self._grammar.max_size)

    def _breed_from(self, children: Trees) -> None:
        """Score children, and fit those that are nearest to the front as they are."""
        sample = self._sample
        scored = sample.screen(children)
        misfits = drop_duplicates(children, scored.misfits, by="loss")
        is_open = is_constant(children).any(axis=1) | (not sample.is_exact_screen)
        gaps = _gaps(children.lengths, misfits) + self._rng.exponential(0.3, len(misfits))
        chosen = np.argsort(np.where(is_open, gaps, np.inf), kind="stable")[
            : POLICY.fitted[self._on_gpu]
        ]
        chosen = chosen[is_open[chosen] & np.isfinite(misfits[chosen])]
        parts = [sample.fit(scored.take(chosen), POLICY.iterations)] if len(chosen) else []
        if sample.is_exact_screen:
            parts.append(scored.take(~is_open & np.isfinite(misfits)))
        self._keep(*parts)

    def _keep(self, *parts: Scored) -> None:
        pool = Scored.join([self.archive, *parts])
        misfits = drop_duplicates(pool.trees, np.round(pool.misfits / _SAME), by="loss")
        order = np.lexsort((pool.misfits, pool.trees.lengths))
        order = order[np.isfinite(misfits[order])]
        lengths = pool.trees.lengths[order]
        ranks = np.arange(len(order)) - np.searchsorted(lengths, lengths)
        if len(order):
            self.archive = pool.take(order[ranks < POLICY.kept[self._on_gpu]])

    def _select(self, count: int, entrants: int) -> Integers:
        lengths, misfits = self.archive.trees.lengths, self.archive.misfits
        gaps = _gaps(lengths, misfits + self.parsimony * lengths)
        return np.asarray(tournament(gaps, count, size=entrants, seed=self._rng))

    def _tidier(self) -> list[Expr]:
        """Return the front's new trees, to be simplified: as they are, and with rounder numbers."""
        front, found = self.front(), list[Expr]()
        keys = zip(front.trees.lengths.tolist(), front.misfits.round(2).tolist(), strict=True)
        for key, tree in zip(keys, self._operators.decode(front.trees), strict=True):
            if key not in self._tidied:
                self._tidied.add(key)
                found.append(tree)
                if numbers := constants(tree):
                    found.append(with_constants(tree, [*map(_rounder, numbers)]))
                found += self._simplifier.equivalents(tree)[:1]
        return found


def _gaps(lengths: Integers, misfits: Floats) -> Floats:
    """Return how far each misfit is above the best of any tree that is no longer."""
    least = np.full(lengths.max(initial=0) + 1, 1e300)
    np.minimum.at(least, lengths, misfits)
    return np.asarray(misfits - np.minimum.accumulate(least)[lengths])


def _rounder(number: Free) -> float:
    half = round(2 * number) / 2 if abs(number) < 10 else math.inf
    return half if abs(number - half) < _NEAR * max(abs(half), 0.1) else number
