"""Keeps the best formula of each size that any evolution has found, as the judge sees them."""

import copy
import math
from collections.abc import Iterable, Sequence
from itertools import accumulate

from ptxexpr.search.expressions import Expr, Free, constants, map_leaves, size
from ptxexpr.search.judge import Judge, Verdict
from ptxexpr.search.simplify import Simplifier

_MAX_WORK = 2500  # nodes × constants of the formulas in one round of polishing
_MAX_FORMS = 10  # of one formula that are tried
_MANY_ROWS, _CLEAN = 3000, 2.3  # observations; and nats explained in each, as for an R² of 0.99
_LONGER_FORM = 1.5  # the nats that its numbers must save, for a longer form of the same function


class Hall:
    def __init__(self, judge: Judge, simplifier: Simplifier, constant: Verdict) -> None:
        self._judge, self._simplifier = judge, simplifier
        self._best, self._constant = {constant.size: constant}, constant
        self._polished: frozenset[Expr] = frozenset()

    def copy(self) -> "Hall":
        return copy.copy(self)  # as no member is ever changed in place

    @property
    def champion(self) -> Verdict:
        return shortest(self._best.values())

    def enter(self, verdicts: Iterable[Verdict]) -> None:
        best = dict(self._best)
        for verdict in verdicts:
            held = best[verdict.size].description_length if verdict.size in best else math.inf
            if verdict.description_length < held:
                best[verdict.size] = verdict
        self._best = best

    def standing(self) -> list[Verdict]:
        """Return the champion and the formulas that beat every shorter one, up to an exact one."""
        standing, champion = list[Verdict](), self.champion
        for _, verdict in sorted(self._best.items()):
            if not standing or verdict.loss < standing[-1].loss or verdict is champion:
                standing.append(verdict)
            if verdict is champion and self._judge.is_exact(champion):
                break
        return standing

    def polish(self) -> None:
        """Snap the champion's constants and try its other forms, for as long as that gains."""
        while (champion := self.champion).expression not in self._polished:
            self._polished |= {champion.expression}
            self.enter(self._judge.snap([champion, *self._other_forms(champion)]))

    def final(self) -> list[Verdict]:
        """Fit and polish the standing formulas, and fix all their constants."""
        judge = self._judge
        standing = sorted(self.standing(), key=lambda each: each.description_length)
        count = sum(work <= _MAX_WORK for work in accumulate(map(_work, standing)))
        self.enter(judge.snap(judge.fit([each.expression for each in standing[: count or 1]], 5)))
        self.polish()
        standing, champion = self.standing(), self.champion
        rounded = judge.round([*standing, *self._other_forms(champion)])
        # Forms of one function are as likely as each other, so their numbers choose among them.
        forms = [
            each._replace(
                price=each.price
                + min(judge.tree_price(champion.expression) - judge.tree_price(each.expression), 0)
                + _LONGER_FORM
            )
            for each in rounded[len(standing) :]
            if each.size > champion.size
        ]
        final, weight = [*rounded[: len(standing)], shortest(rounded + forms)], self._weight()
        return [each._replace(price=weight * each.price) for each in final]

    def _weight(self) -> float:
        """Return the share of its price that a formula pays in the final choice.

        The whole price finds a law and nothing more. Few noisy rows hold no law that could be
        found, and there half of it gives the better predictions.
        """
        count = self._judge.observations
        explained = (self._constant.misfit - self.champion.misfit) / count
        return min(max(0.5, count / _MANY_ROWS, explained / _CLEAN), 1)

    def _other_forms(self, verdict: Verdict) -> Sequence[Verdict]:
        forms = self._simplifier.equivalents(map_leaves(_freed, verdict.expression))
        forms = [form for form in forms if size(form) <= self._judge.max_size]
        return self._judge.fit(forms[: min(_MAX_FORMS, _MAX_WORK // _work(verdict))], 2)


def shortest(verdicts: Iterable[Verdict]) -> Verdict:
    return min(verdicts, key=lambda each: each.description_length)


def _work(verdict: Verdict) -> int:
    return verdict.size * (1 + len(constants(verdict.expression)))


def _freed(leaf: Expr) -> Expr:
    """Free a number that is neither small and whole nor a half, as its digits suit one form."""
    return Free(leaf) if type(leaf) is float and (2 * leaf % 1 or abs(leaf) > 4) else leaf
