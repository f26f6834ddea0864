"""Judges whole formulas in the user's units and in float64, and polishes their constants."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import ptxexpr as px
from ptxexpr.search import numbers
from ptxexpr.search.expressions import Expr, Free, constants, nodes, with_constants
from ptxexpr.search.likelihood import Floats, Likelihood
from ptxexpr.search.policy import POLICY
from ptxexpr.search.problem import Language, Rows
from ptxexpr.search.simplify import Simplifier
from ptxexpr.search.stepwise import Solution

_PROBES = 1024  # rows near the training rows, on which a model should stay finite and moderate
_REACH = 0.1  # of the way to another row, by which a probe may lie on the far side of a row
_MARGIN = 2  # times the range of its predictions, by which a model may leave that on a probe
_WILD = 0.35  # the misfit that a model is charged if it leaves that, as for twice the squared error
_NUMBER_PRICE = math.log(6)
_CURVATURE_ROWS = 1024
_WORTHWHILE = 1.5  # the nats that a number must save to be fixed before the others are fitted again


class Verdict(NamedTuple):
    expression: Expr
    size: int
    loss: float
    description_length: float


class Judge:
    def __init__(
        self,
        rows: Rows,
        observations: float,
        language: Language,
        likelihood: Likelihood,
        simplifier: Simplifier,
        device: str | None,
    ) -> None:
        """Take rows in a random order, which stand for so many observations."""
        self._grammar, self._likelihood, self._simplifier = language.trees, likelihood, simplifier
        self._operators, self._observations = language.operators, observations
        self.max_size = self._grammar.max_size
        self._data, self._few = rows.on(device, "float64"), rows.take(np.s_[:_CURVATURE_ROWS])
        extremes = np.r_[
            rows.X.argmin(axis=0), rows.X.argmax(axis=0), rows.y.argmin(), rows.y.argmax()
        ]
        self._known = np.vstack([rows.X[extremes], rows.X[: _PROBES // 2]])
        self._probed = px.Dataset(np.vstack([self._known, _probes(self._known)]), device="cpu")
        # Half of the nodes are operators, and a third of the leaves are numbers.
        total = sum(language.odds.values())
        self._prices: dict[object, float] = {int: math.log(3 * self._grammar.columns)}
        self._prices |= {tag: math.log(2 * total / odds) for tag, odds in language.odds.items()}

    def tree_price(self, expression: Expr) -> float:
        """Return the nats that it takes to write a formula, but for its numbers' values."""
        kinds = (node[0] if type(node) is tuple else type(node) for node in nodes(expression))
        return POLICY.node_weight * sum(self._prices.get(kind, _NUMBER_PRICE) for kind in kinds)

    def fit(self, expressions: Sequence[Expr], iterations: int) -> list[Verdict]:
        """Fit the free constants, and judge the results."""
        if not expressions:
            return []
        population, options = self._read(expressions), self._likelihood.options
        if iterations and population.constant_counts.any():
            result = px.fit(
                population,
                self._data,
                iterations=iterations,
                tolerance=1e-3 / self._observations,
                **options,
            )
            losses, population = result.loss, population.with_params(result.params)
            pairs = zip(expressions, result.params.tolist(), strict=True)
            expressions = [with_constants(each, [*map(Free, row)]) for each, row in pairs]
        else:
            losses = px.score(population, self._data, **options)
        values = px.evaluate(population, self._probed)
        known, probed = np.split(values, [len(self._known)], axis=1)
        with np.errstate(all="ignore"):
            low, high = known.min(axis=1, keepdims=True), known.max(axis=1, keepdims=True)
            is_tame = (np.abs(probed - (low + high) / 2) <= (_MARGIN + 0.5) * (high - low)).all(
                axis=1
            )
        return [*map(self._verdict, expressions, losses.tolist(), is_tame.tolist())]

    def is_exact(self, verdict: Verdict) -> bool:
        return (
            verdict.loss - self._likelihood.least <= self._likelihood.exact
            and verdict.description_length < math.inf
        )

    def snap(self, verdicts: Sequence[Verdict]) -> list[Verdict]:
        """Fix the constants that are near a cheap number, and fit the rest again."""
        proposals = self._snapped(verdicts, _WORTHWHILE)
        return self._best_of(verdicts, proposals, 8)

    def round(self, verdicts: Sequence[Verdict]) -> list[Verdict]:
        """Fix every constant, with no more digits than the data warrant."""
        proposals = self._snapped(verdicts, -math.inf)
        for verdict, own in zip(verdicts, proposals, strict=True):
            values = constants(verdict.expression)
            own[:-1] = [
                with_constants(
                    verdict.expression, [float(f"{value:.{digits}g}") for value in values]
                )
                for digits in ((4, 7, 11, 17) if values else (17,))
            ]
        return self._best_of([None] * len(verdicts), proposals, 0)

    def _best_of(
        self, verdicts: Sequence[Verdict | None], proposals: list[list[Expr]], iterations: int
    ) -> list[Verdict]:
        judged, best = iter(self.fit([each for own in proposals for each in own], iterations)), []
        for verdict, own in zip(verdicts, proposals, strict=True):
            rivals = [*filter(None, [verdict]), *(next(judged) for _ in own)]
            best.append(min(rivals, key=lambda each: (each.description_length, each.loss)))
        return best

    def _snapped(self, verdicts: Sequence[Verdict], least_saving: float) -> list[list[Expr]]:
        """For each formula, propose some with more and more of its constants fixed.

        Each is fixed in turn in the quadratic model of the misfit, which moves the others.
        """
        rows, proposals = self._few, list[list[Expr]]()
        if not verdicts:
            return proposals
        population = self._read([verdict.expression for verdict in verdicts])
        predictions = px.evaluate(population, rows.X, device="cpu")
        jacobians = (
            px.jacobian(population, rows.X, device="cpu")
            if population.constant_counts.any()
            else predictions
        )
        for verdict, values, jacobian in zip(verdicts, predictions, jacobians, strict=True):
            proposals.append(own := [])
            if not (estimates := constants(verdict.expression)) or not math.isfinite(verdict.loss):
                continue
            with np.errstate(all="ignore"):
                steps = self._fix_in_turn(
                    estimates, self._information(verdict, values, jacobian), least_saving
                )
            for step in steps[:1] + steps[1:][-1:]:
                own.append(self._simplifier.shorter(with_constants(verdict.expression, step)))
        return proposals

    def _information(self, verdict: Verdict, predictions: Floats, jacobian: Floats) -> Floats:
        """Return the (constants, rows) matrix whose Gram matrix is the Fisher information."""
        likelihood, rows = self._likelihood, self._few
        weights = likelihood.linearised(predictions, rows.y)[1] * rows.weights / rows.weights.sum()
        if likelihood.power:
            weights *= likelihood.power / max(verdict.loss - likelihood.least, likelihood.exact)
        columns = jacobian.T[: len(constants(verdict.expression))]
        return np.asarray(
            np.nan_to_num(columns, posinf=0, neginf=0) * np.sqrt(self._observations * weights)
        )

    def _fix_in_turn(
        self, estimates: list[Free], information: Floats, least_saving: float
    ) -> list[list[float]]:
        solution = Solution.of(information[None], np.eye(1, information.shape[1]))
        solution = solution._replace(values=np.array([estimates]))
        strictness, free, steps = max(1, 200 / self._observations), [*range(len(estimates))], []
        while free:
            values, errors = (
                solution.values[0].tolist(),
                np.sqrt(np.abs(solution.inverse[0].diagonal())).tolist(),
            )
            choices = [(*numbers.simplest(values[i], errors[i], strictness), i) for i in free]
            value, saving, which = max(choices, key=lambda choice: choice[1])
            if not saving >= least_saving:
                break
            solution = solution.fixed(np.array([which]), value, np.True_)
            free.remove(which)
            steps.append(
                [Free(v) if i in free else v for i, v in enumerate(solution.values[0].tolist())]
            )
        return steps

    def _verdict(self, expression: Expr, loss: float, is_tame: bool) -> Verdict:
        parts, count, likelihood = nodes(expression), self._observations, self._likelihood
        reals = [part for part in parts if isinstance(part, float)]
        fitted = sum(type(real) is Free or real not in (1, 2, -1, 0.5) for real in reals)
        misfit = float(likelihood.misfit(loss))
        is_exact = loss - likelihood.least <= likelihood.exact
        length = count * (misfit + _WILD * (not is_tame and not is_exact)) + self.tree_price(
            expression
        )
        free_price = math.log(count) / 2 + (25 if is_exact else 4)
        length += sum(
            free_price if type(real) is Free else numbers.spelling(real)[0] for real in reals
        )
        if len(parts) > 1 and 2 * fitted >= count:
            length = math.inf
        return Verdict(expression, len(parts), loss, length)

    def _read(self, expressions: Sequence[Expr]) -> px.Population:
        return self._grammar.read(self._operators.encode(expressions))


def _probes(X: Floats) -> Any:
    """Make rows between the given ones, and a little beyond them. No column changes its sign."""
    rng = np.random.default_rng(0)
    near, far = X[np.arange(_PROBES) % len(X)], X[rng.integers(len(X), size=_PROBES)]
    shares = rng.uniform(-_REACH, 3 * _REACH, near.shape)
    with np.errstate(all="ignore"):
        moved = np.where(
            (X > 0).all(axis=0) | (X < 0).all(axis=0),
            near * (far / near) ** shares,
            near + shares * (far - near),
        )
    return np.where(X.min(axis=0) == 0, np.abs(moved), moved)
