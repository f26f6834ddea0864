"""Runs one search: evolutions on one sample after another, whose best are judged on all rows."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, ParamSpec, TypeVar

import numpy as np
import threadpoolctl

import ptxexpr as px
from ptxexpr.ir.program import Floats
from ptxexpr.search import features, texts
from ptxexpr.search.evolution import Evolution
from ptxexpr.search.expressions import Expr, Free, constants, join, size
from ptxexpr.search.hall import Hall, shortest
from ptxexpr.search.judge import Judge, Verdict
from ptxexpr.search.likelihood import Likelihood
from ptxexpr.search.linear import linear_models
from ptxexpr.search.model import Model, pareto
from ptxexpr.search.policy import POLICY
from ptxexpr.search.problem import Language, Problem, Rows, distinct_rows
from ptxexpr.search.proposals import Proposer
from ptxexpr.search.sample import Sample, Scored
from ptxexpr.search.simplify import Simplifier
from ptxexpr.search.smoothing import smoothed
from ptxexpr.search.units import Units

P = ParamSpec("P")
R = TypeVar("R")

_thread_pools = functools.cache(threadpoolctl.ThreadpoolController)
_TOLERATED_SCALES = 30, 1e4, 30  # of columns that are left as they are, which keeps their ratios
_WORST_ROWS = 64
_WIDE_RANGE = 1000  # of the targets' sizes
_NOISE_SHARE = 0.5  # of the champion's loss, which must remain after smoothing if it is noise


def _on_one_thread(method: Callable[P, R]) -> Callable[P, R]:
    """Keep NumPy's linear algebra to one thread, as its last bits depend on how many it has."""

    @functools.wraps(method)
    def limited(*arguments: P.args, **keywords: P.kwargs) -> R:
        with _thread_pools().limit(limits=1, user_api="blas"):
            return method(*arguments, **keywords)

    return limited


class _Run(NamedTuple):
    """Is an evolution, with how it sees the data."""

    evolution: Evolution
    units: Units
    is_smoothed: bool


class Island:
    """Searches a generation at a time. Its course depends on the seed and the device alone."""

    _smooth: tuple[Floats, float] | None  # the judged y without its noise, and what noise is left

    @_on_one_thread
    def __init__(self, problem: Problem, seed: int, device: str | None) -> None:
        self._problem, self._language = problem, Language.of(problem)
        self._rng, self._rows = np.random.default_rng(seed), distinct_rows(problem)
        self._likelihood = likelihood = Likelihood.of(problem, self._rows)
        self._data = self._rows.on(device, "float64")
        self._on_gpu = self._data.device != "cpu"
        self._simplifier = Simplifier(self._language.operators, self._rows.X)
        linear = linear_models(self._rows, likelihood, problem.max_size)
        linear = [*map(self._simplifier.shorter, linear)] if self._language.has_lines else []
        self._judge_on(self._rows.take(np.s_[: POLICY.judged_rows[self._on_gpu]]), linear)
        self.is_finished = self._hall.champion.size == 1 and self._is_exact(self._hall.champion)

        self._sample_rows = self._at_least(POLICY.rows)
        self._dtype = "float32" if self._language.has_lines else "float64"
        self._simplest = features.enumerated(self._language, self._rows.X, self._rng)
        self._run: _Run | None = None
        self._restarts = 0
        self._arrivals: list[Expr] = []  # for the next generation, in the user's units
        self._shown: tuple[float, Model] | None = None

    @_on_one_thread
    def admit(self, formulas: Sequence[object]) -> None:
        """Take in guesses, an earlier front or another island's."""
        admitted = texts.read(self._problem, self._simplifier, formulas)
        self._hall.enter(self._judge.fit(admitted, 10))
        self._arrivals += admitted

    @_on_one_thread
    def step(self) -> None:
        """Run one generation."""
        run = self._run = self._run or self._start()
        run.evolution.admit(map(run.units.from_user, self._arrivals))
        self._arrivals = []
        run.evolution.step()
        is_old = run.evolution.age >= POLICY.lifetime * (1 + self._restarts / 4)
        if is_old or run.evolution.idle >= (1 if run.evolution.is_at_floor else POLICY.patience):
            self._restart(run)

    @property
    def best(self) -> Model:
        """Return the best model so far, roughly polished."""
        best, judge = self._hall.champion, self._judge
        if run := self._run:
            best = shortest([best, *judge.fit(self._whole(run, run.evolution.best()), 0)])
        if not self._shown or self._shown[0] != best.description_length:
            self._shown = best.description_length, self._models(judge.round([best]))[0]
        return self._shown[1]

    @_on_one_thread
    def front(self) -> list[Model]:
        """Polish the best formulas of each size, and return those on the Pareto front."""
        hall = self._hall.copy()
        if self._run:
            self._harvest(self._run, hall)
        return pareto(self._models(hall.final()))

    def _judge_on(self, rows: Rows, formulas: Sequence[Expr]) -> None:
        """Take these as the judged rows, and begin a hall with a constant and these formulas."""
        likelihood, simplifier, device = self._likelihood, self._simplifier, self._data.device
        count = likelihood.observations * len(rows.y) / len(self._rows.y)
        judge = Judge(rows, count, self._language, likelihood, simplifier, device)
        hall = Hall(judge, simplifier, *judge.fit([Free(likelihood.start)], 20))
        hall.enter(judge.fit(formulas, 3))
        self._judged, self._judge, self._hall, self._smooth = rows, judge, hall, None

    def _is_exact(self, verdict: Verdict) -> bool:
        """Tell whether it is so on all the rows. If not, judge the worst of them from now on."""
        if not self._judge.is_exact(verdict) or len(self._judged.y) == len(self._rows.y):
            return self._judge.is_exact(verdict)
        population = self._language.trees.read(
            self._language.operators.encode([verdict.expression])
        )
        [terms] = px.score(population, self._data, by_row=True, **self._likelihood.options)
        if self._likelihood.is_exact(float(np.average(terms, weights=self._rows.weights))):
            return True
        kept, worst = np.arange(len(self._judged.y) - _WORST_ROWS), terms.argsort()[-_WORST_ROWS:]
        rows = self._rows.take(np.r_[kept, worst])
        self._judge_on(rows, [each.expression for each in self._hall.standing()])
        return False

    def _start(self) -> _Run:
        """Begin an evolution. Of each three, the first sees y as it is, and the last the hall."""
        rng, language, turn = self._rng, self._language, self._restarts % 3
        smooth = self._smooth if turn else None
        rows, likelihood = self._draw_rows(smooth)
        units = Units.same(rows.X)
        if language.has_lines:
            units = Units.of(self._judged.X, _TOLERATED_SCALES[turn], rng)
        simplifier = Simplifier(language.operators, self._judged.X - units.offsets)
        rows = rows._replace(X=units.apply(rows.X))
        sample = Sample(rows, language, likelihood, self._data.device, self._dtype)
        proposer = None
        if language.has_lines:
            drawn = features.Features(language, self._simplest, rng)
            proposer = Proposer(sample.head(POLICY.regression_rows), simplifier, drawn, rng)
        first = [language.trees.random(POLICY.children[self._on_gpu], seed=rng)]
        if self._restarts == 0:
            first.append(self._simplest)
        if turn == 2:
            self._arrivals += [verdict.expression for verdict in self._hall.standing()]
        trees = join(first, language.trees.max_size)
        return _Run(Evolution(sample, simplifier, proposer, trees, rng), units, bool(smooth))

    def _draw_rows(self, smooth: tuple[Floats, float] | None) -> tuple[Rows, Likelihood]:
        rows, likelihood, count = self._judged, self._likelihood, self._sample_rows
        sizes = np.abs(rows.y)
        if smooth:
            rows, count = rows._replace(y=smooth[0]), self._at_least(POLICY.smooth_rows)
            likelihood = likelihood._replace(exact=smooth[1], rounding=smooth[1])
        elif likelihood.is_squares and self._restarts % 2:
            # Where a few huge targets hide the rest, every other evolution weighs relative errors.
            small, large = np.quantile(sizes, [0.1, 0.99])
            if 0 < _WIDE_RANGE * small < large:
                rows = rows._replace(weights=rows.weights * (small / np.hypot(sizes, small)) ** 2)
                likelihood = Likelihood.of(self._problem, rows)
        return rows.take(self._rng.permutation(len(sizes))[:count]), likelihood

    def _at_least(self, rows: tuple[int, int]) -> int:
        """Return the device's number of rows, or more if the columns are many."""
        needed = POLICY.rows_per_column * len(self._problem.names)
        return max(rows[self._on_gpu], min(needed, POLICY.regression_rows))

    def _restart(self, run: _Run) -> None:
        """End an evolution, and settle what the next one is to see."""
        before, likelihood = self._hall.champion, self._likelihood
        latest = self._harvest(run, self._hall)
        self._run, self._restarts, champion = None, self._restarts + 1, self._hall.champion
        if self._is_exact(champion):
            # One with odd constants may have a plainer form, so it gets one more evolution.
            self.is_finished = champion is before or not constants(champion.expression)
            self._arrivals.append(champion.expression)
        elif run.evolution.is_at_floor and not run.is_smoothed:
            self._dtype = "float64"
        elif likelihood.is_squares and len(self._judged.y) >= POLICY.min_smoothed_rows:
            self._smooth = self._without_noise(run)
        # Where the sample's best does much worse on all the rows, the sample was too small.
        if likelihood.misfit(latest.loss) - run.evolution.best().misfits[0] > POLICY.overfit:
            self._sample_rows = min(2 * self._sample_rows, POLICY.max_rows[self._on_gpu])

    def _without_noise(self, run: _Run) -> tuple[Floats, float] | None:
        """Smooth y by an evolution's best trees and the hall's, if they leave only noise."""
        archive, rows, language = run.evolution.archive, self._judged, self._language
        trees = archive.take(archive.misfits.argsort()[: POLICY.smoothers]).trees
        known = language.operators.encode([each.expression for each in self._hall.standing()])
        values = [
            px.evaluate(language.trees.read(each), X, device=self._data.device)
            for each, X in ((trees, run.units.apply(rows.X)), (known, rows.X))
        ]
        y, error, terms = smoothed(np.vstack(values), rows.y, rows.weights)
        is_noise = error > _NOISE_SHARE * self._hall.champion.loss
        return (y, error * terms / len(y)) if is_noise else None

    def _harvest(self, run: _Run, hall: Hall) -> Verdict:
        """Judge an evolution's front on all the rows, and polish the best. Return its own best."""
        evolution, judge = run.evolution, self._judge
        verdicts = judge.fit(self._whole(run, evolution.front()), 0)
        verdicts.sort(key=lambda each: each.description_length)
        best = [*self._whole(run, evolution.best()), *(each.expression for each in verdicts[:2])]
        fitted = judge.fit([*dict.fromkeys(best)], 30 if evolution.is_at_floor else 5)
        hall.enter(verdicts + judge.snap(fitted))
        if evolution.is_at_floor and not run.is_smoothed:
            hall.polish()
        return fitted[0] if fitted else hall.champion

    def _whole(self, run: _Run, scored: Scored) -> list[Expr]:
        """Write trees in the user's units, with as much of their lines as there is room for."""
        found, language = [], self._language
        lines = scored.lines.tolist()
        for tree, line in zip(language.operators.decode(scored.trees), lines, strict=True):
            forms = [tree]
            if language.has_lines and all(map(math.isfinite, line)):
                scaled = "mul", Free(line[0]), tree
                forms = [("add", scaled, Free(line[1])), scaled, tree]
            shorter = map(self._simplifier.shorter, map(run.units.to_user, forms))
            found += [form for form in shorter if size(form) <= language.trees.max_size][:1]
        return found

    def _models(self, verdicts: Sequence[Verdict]) -> list[Model]:
        """Print formulas, and score that text on all the rows."""
        problem, operators = self._problem, self._language.operators
        formulas = [texts.write(problem, operators, each.expression) for each in verdicts]
        population = px.Population(formulas, variables=problem.names, dialect=problem.dialect)
        losses = px.score(population, self._data, loss=problem.loss, delta=problem.delta)
        if isinstance(problem.loss, str) and problem.loss in ("r2", "pearson"):
            losses = 1 - losses
        return [
            Model(formula, verdict.size, loss, verdict.description_length)
            for formula, verdict, loss in zip(formulas, verdicts, losses.tolist(), strict=True)
        ]
