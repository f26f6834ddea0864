"""Judges whole formulas in the user's units and in float64, and polishes their constants."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import ptxexpr as px
from ptxexpr.ir.program import Floats
from ptxexpr.search import numbers
from ptxexpr.search.expressions import Expr, Free, constants, nodes, with_constants
from ptxexpr.search.likelihood import Likelihood
from ptxexpr.search.linear import linear_terms
from ptxexpr.search.probes import Behaviour, Probes
from ptxexpr.search.problem import Language, Rows
from ptxexpr.search.simplify import Simplifier
from ptxexpr.search.stepwise import Solution

# The nats that each adds, in all and for each row. A wild formula pays as for twice the squares.
_CHARGES = {
    Behaviour.TAME: (0, 0),
    Behaviour.STEEP: (6, 0),
    Behaviour.WILD: (6, 0.35),
    Behaviour.SPIKED: (math.inf, 0),
}
_OUTLYING = 20  # times the 90th percentile of the rows' losses
_NUMBER_PRICE, _LINEAR_PRICE = math.log(6), 0.5  # of a node that is a number, and of a linear term
_FREE_PRICE, _EXACT_PRICE = 4, 25  # of a constant that is yet to be rounded, besides its √n
_MAX_SNAPPED = 16  # constants of one formula, as fixing them in turn takes their square
_CURVATURE_ROWS = 1024
_WORTHWHILE = 1.5  # the nats that a number must save to be fixed before the others are fitted again


class Verdict(NamedTuple):
    expression: Expr
    size: int
    loss: float
    misfit: float  # in nats, for the residuals
    price: float  # in nats, for the formula

    @property
    def description_length(self) -> float:
        return self.misfit + self.price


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
        self._operators, self.observations = language.operators, observations
        self.max_size = self._grammar.max_size
        self._data, self._few = rows.on(device, "float64"), rows.take(np.s_[:_CURVATURE_ROWS])
        self._probes, self._weights = Probes(rows, language), rows.weights
        # Half of the nodes are operators, and a third of the leaves are numbers.
        total = sum(language.odds.values())
        self._prices: dict[object, float] = {int: math.log(3 * self._grammar.columns)}
        self._prices |= {tag: math.log(2 * total / odds) for tag, odds in language.odds.items()}

    def tree_price(self, expression: Expr) -> float:
        """Return the nats that it takes to write a formula, but for its numbers' values."""
        if (terms := linear_terms(expression)) is not None:  # each is one choice among columns
            return _LINEAR_PRICE * terms
        kinds = (node[0] if type(node) is tuple else type(node) for node in nodes(expression))
        return sum(self._prices.get(kind, _NUMBER_PRICE) for kind in kinds)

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
                tolerance=1e-3 / self.observations,
                **options,
            )
            losses = result.loss
            pairs = zip(expressions, result.params.tolist(), strict=True)
            expressions = [with_constants(each, [*map(Free, row)]) for each, row in pairs]
        else:
            losses = px.score(population, self._data, **options)
        misfits = self._misfits(expressions, losses).tolist()
        behaviours = self._probes.behaviours(expressions)
        return [*map(self._verdict, expressions, losses.tolist(), misfits, behaviours)]

    def is_exact(self, verdict: Verdict) -> bool:
        return self._likelihood.is_exact(verdict.loss) and verdict.price < math.inf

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
            exact = [each for each in rivals if self.is_exact(each)]
            best.append(min(exact or rivals, key=lambda each: (each.description_length, each.loss)))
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
            estimates = constants(verdict.expression)
            if not (0 < len(estimates) <= _MAX_SNAPPED and math.isfinite(verdict.loss)):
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
            np.nan_to_num(columns, posinf=0, neginf=0) * np.sqrt(self.observations * weights)
        )

    def _fix_in_turn(
        self, estimates: list[Free], information: Floats, least_saving: float
    ) -> list[list[float]]:
        solution = Solution.of(information[None], np.eye(1, information.shape[1]))
        solution = solution._replace(values=np.array([estimates]))
        strictness, free, steps = max(1, 400 / self.observations), [*range(len(estimates))], []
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

    def _misfits(self, expressions: Sequence[Expr], losses: Floats) -> Any:
        """Return the misfits. Under a loss that resists outliers, one costs only its logarithm."""
        likelihood = self._likelihood
        if likelihood.is_squares or not likelihood.power or likelihood.least:
            return likelihood.misfit(losses)
        terms = px.score(self._read(expressions), self._data, by_row=True, **likelihood.options)
        with np.errstate(all="ignore"):
            caps = np.maximum(
                _OUTLYING * np.quantile(terms, 0.9, axis=1)[:, None], likelihood.exact
            )
            capped = likelihood.misfit(np.average(np.minimum(terms, caps), 1, self._weights))
            beyond = np.average(np.log(np.maximum(terms / caps, 1)), 1, self._weights)
        return np.where(np.isfinite(losses), capped + 2 * likelihood.power * beyond, math.inf)

    def _verdict(
        self, expression: Expr, loss: float, misfit: float, behaviour: Behaviour
    ) -> Verdict:
        parts, count = nodes(expression), self.observations
        reals = [part for part in parts if isinstance(part, float)]
        is_exact = self._likelihood.is_exact(loss)
        free = math.log(count) / 2 + (_EXACT_PRICE if is_exact else _FREE_PRICE)
        price = self.tree_price(expression)
        price += sum(free if type(real) is Free else numbers.spelling(real)[0] for real in reals)
        once, for_each = _CHARGES[Behaviour.TAME if is_exact else behaviour]
        fitted = sum(type(real) is Free or real not in (1, 2, -1, 0.5) for real in reals)
        if len(parts) > 1 and 2 * fitted >= count:  # so it could pass through the rows by chance
            price = math.inf
        return Verdict(expression, len(parts), loss, once + count * (misfit + for_each), price)

    def _read(self, expressions: Sequence[Expr]) -> px.Population:
        return self._grammar.read(self._operators.encode(expressions))
