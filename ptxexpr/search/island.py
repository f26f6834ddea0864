"""Runs one search: evolutions on one sample after another, whose best are judged on all rows."""

import math
from collections.abc import Sequence

import numpy as np

import ptxexpr as px
from ptxexpr.errors import FormulaError, OptionError
from ptxexpr.search import features, texts
from ptxexpr.search.evolution import Evolution
from ptxexpr.search.expressions import Expr, Free, Operators, constants, join, nodes, size
from ptxexpr.search.grammar import Grammar
from ptxexpr.search.judge import Judge, Verdict
from ptxexpr.search.likelihood import Likelihood
from ptxexpr.search.model import Model, pareto
from ptxexpr.search.policy import POLICY
from ptxexpr.search.problem import Problem
from ptxexpr.search.proposals import Proposer
from ptxexpr.search.sample import Rows, Sample, Scored
from ptxexpr.search.simplify import Simplifier
from ptxexpr.search.units import Units

_ODDS = {"add": 4, "sub": 4, "mul": 6, "div": 5, "pow": 2.5, "sqrt": 1.5}  # any other has 1
_MAX_FORMS = 12
_MAX_SIZE = 200  # which keeps the recursion over expressions shallow


class Island:
    def __init__(self, problem: Problem, seed: int, device: str | None) -> None:
        self._problem = problem = _distinct(problem)
        self._rng, self._likelihood = np.random.default_rng(seed), Likelihood.of(problem)
        X, names = (
            problem.X,
            Grammar(
                problem.operators,
                problem.X.shape[1],
                max_size=problem.max_size,
                dialect=problem.dialect,
            ).operators,
        )
        if problem.max_size > _MAX_SIZE:
            raise OptionError(f"max_size must be at most {_MAX_SIZE}, not {problem.max_size}")
        self._operators = Operators(names, problem.dialect)
        odds = {
            name: _ODDS.get(tag, 1) for name, tag in zip(names, self._operators.tags, strict=True)
        }
        self._grammar, self._feature_grammar = (
            Grammar(odds, X.shape[1], max_size=width, dialect=problem.dialect)
            for width in (problem.max_size, features.WIDTH)
        )
        self._has_lines = "add" in self._operators and "mul" in self._operators
        assert problem.weights is not None
        self._rows = Rows(X, problem.y, problem.weights)
        self._all = self._rows.on(device, "float64")
        self._device, self._on_gpu = self._all.device, self._all.device != "cpu"
        self._simplifier = Simplifier(self._operators, (X > 0).all(axis=0).tolist())
        judged = self._rows.take(np.s_[: POLICY.polished_rows[self._on_gpu]])
        share = len(judged.y) / len(X)
        self._judge = Judge(
            judged,
            share * self._likelihood.observations,
            self._grammar,
            self._likelihood,
            self._simplifier,
            self._device,
        )
        self._hall: dict[int, Verdict] = {}  # the best of each size
        self._polished: set[Expr] = set()
        self._enter(
            self._judge.fit([Free(np.median(problem.y) if self._likelihood.power else 0)], 20)
        )
        self._sample_rows, self._dtype = (
            POLICY.rows[self._on_gpu],
            "float32" if self._has_lines else "float64",
        )
        self._evolution: Evolution | None = None
        self._simplest = None
        self._restarts, self._arrivals = 0, list[Expr]()
        self.is_finished = self._judge.is_exact(self._champion())
        self._shown: tuple[float, Model] | None = None

    def admit(self, formulas: Sequence[object]) -> None:
        """Take in guesses, an earlier front or another island's."""
        admitted = []
        for index, expression in enumerate(texts.read(self._problem, formulas)):
            forms = [self._simplifier.simplified(expression)]
            if all(
                type(node) is not tuple or node[0] in self._operators for node in nodes(expression)
            ):
                forms.append(expression)
            if not (forms := [form for form in forms if form is not None]):
                raise FormulaError(f"guess {index} cannot be written with the search's operators")
            if (least := size(form := min(forms, key=size))) > self._problem.max_size:
                raise FormulaError(f"guess {index} has {least} nodes, which is more than max_size")
            admitted.append(form)
        self._enter(self._judge.fit(admitted, 10))
        self._arrivals += admitted

    def step(self) -> None:
        """Run one generation."""
        evolution = self._evolution = self._evolution or self._start()
        if self._arrivals:
            evolution.admit(map(self._units.from_user, self._arrivals))
            self._arrivals = []
        evolution.step()
        is_at_floor = evolution.best().misfits[0] <= self._floor + 0.5
        if evolution.idle >= (1 if is_at_floor else POLICY.patience):
            before = self._champion()
            self._harvest(evolution, is_at_floor)
            self._evolution, self._restarts = None, self._restarts + 1
            # An exact formula with odd constants may have a plainer form, so it gets one more try.
            if self._judge.is_exact(champion := self._champion()):
                self.is_finished = champion is before or not constants(champion.expression)
                self._arrivals.append(champion.expression)
            if is_at_floor:
                self._dtype = "float64"
            gain = self._likelihood.misfit(before.loss) - self._likelihood.misfit(self._latest.loss)
            if abs(gain) < 0.05:
                self._sample_rows = min(2 * self._sample_rows, POLICY.max_rows[self._on_gpu])

    @property
    def best(self) -> Model:
        """Return the best model so far, roughly polished. It does not affect the search."""
        rivals = [self._champion()]
        if self._evolution:
            rivals += self._judge.fit(self._in_user_units(self._evolution.best()), 0)
        best = min(rivals, key=lambda each: each.description_length)
        if not self._shown or self._shown[0] != best.description_length:
            self._shown = best.description_length, self._models(self._judge.round([best]))[0]
        return self._shown[1]

    def front(self) -> list[Model]:
        """Polish the best formulas of each size, and return those on the Pareto front."""
        hall, polished = dict(self._hall), set(self._polished)
        try:
            if self._evolution:
                self._harvest(self._evolution, False)
            self._enter(
                self._judge.snap(
                    self._judge.fit([each.expression for each in self._unpolished()], 5)
                )
            )
            self._polish()
            return pareto(self._models(self._judge.round(self._standing())))
        finally:
            self._hall, self._polished = hall, polished

    def _start(self) -> Evolution:
        rng, X = self._rng, self._rows.X
        rows = self._rows.take(rng.permutation(len(X))[: self._sample_rows])
        self._units = Units([0.0] * X.shape[1], [1.0] * X.shape[1])
        if self._has_lines:
            self._units = Units.of(X[:4096], 1e4 if self._restarts % 3 == 1 else 30, rng)
        rows = rows._replace(X=self._units.apply(rows.X))
        sample = Sample(rows, self._grammar, self._likelihood, self._device, self._dtype)
        self._floor = (
            sample.misfit(self._likelihood.least) if self._likelihood.exact > 0 else -math.inf
        )
        simplifier = Simplifier(self._operators, ((self._units.offsets < X).all(axis=0)).tolist())
        if self._simplest is None:
            self._simplest = features.enumerated(self._feature_grammar, rows.X, rng)
        proposer = None
        if self._has_lines:
            few = sample
            if len(rows.y) > POLICY.regression_rows:
                few = Sample(
                    rows.take(np.s_[: POLICY.regression_rows]),
                    self._grammar,
                    self._likelihood,
                    self._device,
                    self._dtype,
                )
            proposer = Proposer(
                few, simplifier, features.Features(self._feature_grammar, self._simplest, rng), rng
            )
        first = [self._grammar.random(POLICY.children[self._on_gpu], seed=rng)]
        if self._restarts == 0:
            first.append(self._simplest)
        if self._restarts % 3 == 2:
            self._arrivals += [verdict.expression for verdict in self._standing()]
        return Evolution(
            sample, simplifier, proposer, join(first, self._problem.max_size), rng, self._on_gpu
        )

    def _harvest(self, evolution: Evolution, is_at_floor: bool) -> None:
        """Judge an evolution's front on all the rows, and polish the best."""
        verdicts = self._judge.fit(self._in_user_units(evolution.front()), 0)
        verdicts.sort(key=lambda each: each.description_length)
        best = self._in_user_units(evolution.best())
        fitted = self._judge.fit(
            [*dict.fromkeys([*best, *(each.expression for each in verdicts[:2])])],
            30 if is_at_floor else 5,
        )
        self._latest = min(
            fitted, key=lambda each: each.description_length, default=self._champion()
        )
        self._enter(verdicts + self._judge.snap(fitted) if fitted else verdicts)
        if is_at_floor:
            self._polish()

    def _polish(self) -> None:
        """Snap the best formula's constants and try its other forms, for as long as that gains."""
        while (champion := self._champion()).expression not in self._polished:
            self._polished.add(champion.expression)
            forms = self._simplifier.equivalents(champion.expression)
            forms = [form for form in forms if size(form) <= self._problem.max_size][:_MAX_FORMS]
            self._enter(self._judge.snap([champion, *self._judge.fit(forms, 0)]))

    def _in_user_units(self, scored: Scored) -> list[Expr]:
        """Write trees with their lines. One that is then too long goes without its intercept."""
        found = []
        for tree, (slope, intercept) in zip(
            self._operators.decode(scored.trees), scored.lines.tolist(), strict=True
        ):
            forms = [tree]
            if self._has_lines:
                forms = [
                    ("add", scaled := ("mul", Free(slope), tree), Free(intercept)),
                    scaled,
                    tree,
                ]
            for form in map(self._units.to_user, forms):
                simple = self._simplifier.simplified(form)
                form = form if simple is None or size(simple) > size(form) else simple
                if size(form) <= self._problem.max_size:
                    found.append(form)
                    break
        return found

    def _enter(self, verdicts: Sequence[Verdict]) -> None:
        for verdict in verdicts:
            held = self._hall.get(verdict.size)
            if not self._hall or verdict.description_length < (
                held.description_length if held else math.inf
            ):
                self._hall[verdict.size] = verdict

    def _champion(self) -> Verdict:
        return min(self._hall.values(), key=lambda each: each.description_length)

    def _standing(self) -> list[Verdict]:
        """Return the formulas that have a lower loss than every shorter one, and the champion."""
        standing, champion = list[Verdict](), self._champion()
        for _, verdict in sorted(self._hall.items()):
            if not standing or verdict.loss < standing[-1].loss or verdict is champion:
                standing.append(verdict)
            if self._judge.is_exact(champion) and verdict is champion:
                break
        return standing

    def _unpolished(self) -> list[Verdict]:
        return [each for each in self._standing() if each.expression not in self._polished]

    def _models(self, verdicts: Sequence[Verdict]) -> list[Model]:
        """Print formulas, and score that text on all the rows."""
        problem = self._problem
        formulas = [texts.write(problem, self._operators, each.expression) for each in verdicts]
        population = px.Population(formulas, variables=problem.names, dialect=problem.dialect)
        losses = px.score(population, self._all, loss=problem.loss, delta=problem.delta)
        if isinstance(problem.loss, str) and problem.loss in ("r2", "pearson"):
            losses = 1 - losses
        return [
            Model(formula, verdict.size, loss, verdict.description_length)
            for formula, verdict, loss in zip(formulas, verdicts, losses.tolist(), strict=True)
        ]


def _distinct(problem: Problem) -> Problem:
    """Drop rows of weight 0, and merge equal rows. The rest go in the order of their hashes."""
    weights = np.ones(len(problem.y)) if problem.weights is None else problem.weights
    table = np.column_stack([problem.X, problem.y])[weights > 0] + 0.0
    hashes = np.zeros(len(table), np.uint64)
    for column in table.view(np.uint64).T:
        hashes = (hashes ^ column ^ (column >> 32)) * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> 29
    table, weights = table[order := hashes.argsort(kind="stable")], weights[weights > 0][order]
    firsts = np.flatnonzero(np.r_[True, (table[1:] != table[:-1]).any(axis=1)])
    X, y = np.ascontiguousarray(table[firsts, :-1]), table[firsts, -1]
    return problem._replace(X=X, y=y, weights=np.add.reduceat(weights, firsts))
