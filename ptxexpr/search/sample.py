"""Scores and fits trees on a sample of the rows, each tree with a slope and an intercept."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import ptxexpr as px
from ptxexpr.ir.program import Floats
from ptxexpr.search.arrays import Trees
from ptxexpr.search.expressions import in_use, take
from ptxexpr.search.likelihood import Likelihood
from ptxexpr.search.problem import Language, Rows


class Scored(NamedTuple):
    trees: Trees
    misfits: Floats  # (trees,)
    lines: Floats  # (trees, 2): the slope and the intercept that make a tree a model

    def take(self, chosen: Any) -> "Scored":
        return Scored(take(self.trees, chosen), self.misfits[chosen], self.lines[chosen])

    @staticmethod
    def join(parts: Sequence["Scored"]) -> "Scored":
        trees, misfits, lines = zip(*parts, strict=True)
        joined = Trees(*map(np.concatenate, zip(*trees, strict=True)))
        return Scored(joined, np.concatenate(misfits), np.concatenate(lines))


class Sample:
    """Holds rows on the device.

    Linear scaling serves only least squares. Under another loss, trees are screened on the
    least-squares problem that stands for it, and fitted with their lines written in.
    """

    def __init__(
        self, rows: Rows, language: Language, likelihood: Likelihood, device: str, dtype: str
    ) -> None:
        self.rows, self.language, self.likelihood = rows, language, likelihood
        self.operators, self.grammar = language.operators, language.trees
        self.has_lines, self.on_gpu, self._place = (
            language.has_lines,
            device != "cpu",
            (device, dtype),
        )
        self._data = self._screen = rows.on(device, dtype)
        self.is_exact_screen = likelihood.is_squares or not self.has_lines
        self.centre_on(np.full(len(rows.y), likelihood.start))

    def head(self, count: int) -> "Sample":
        """Return the sample of at most so many of the first rows."""
        if len(self.rows.y) <= count:
            return self
        return Sample(self.rows.take(np.s_[:count]), self.language, self.likelihood, *self._place)

    def centre_on(self, predictions: Floats) -> None:
        """Make the screen stand for the loss near these predictions."""
        self.targets, self.weights = self.rows.y, self.rows.weights
        if not self.is_exact_screen:
            residuals, curvatures = self.likelihood.linearised(predictions, self.rows.y)
            self.targets, self.weights = predictions + residuals, self.weights * curvatures
            self._screen = Rows(self.rows.X, self.targets, self.weights).on(*self._place)

    def screen(self, trees: Trees) -> Scored:
        """Score trees as they are. Unless `is_exact_screen`, the misfits only rank them."""
        population = self.grammar.read(trees)
        if not self.has_lines:
            losses = px.score(population, self._data, **self.likelihood.options)
            return Scored(trees, self.misfit(losses), np.tile([1.0, 0.0], (len(losses), 1)))
        losses, *line = px.score(population, self._screen, linear_scaling=True, return_scaling=True)
        misfits = self.misfit(losses) if self.is_exact_screen else np.log(losses + 1e-300) / 2
        return Scored(trees, misfits, np.column_stack(line))

    def fit(self, scored: Scored, iterations: int) -> Scored:
        trees, lines, data = scored.trees, scored.lines, self._data
        options: dict[str, Any] = self.likelihood.options | {"iterations": iterations}
        if not self.is_exact_screen:
            result = px.fit(self.grammar.read(self._with_lines(trees, lines)), data, **options)
            params = np.pad(result.params, [(0, 0), (0, 2)])
            lines, params = params[:, 1::-1], params[:, 2:]
        else:
            result = px.fit(
                self.grammar.read(trees), data, linear_scaling=self.has_lines, **options
            )
            params = result.params
            lines = np.column_stack([result.slope, result.intercept]) if self.has_lines else lines
        return Scored(with_params(trees, params), self.misfit(result.loss), lines)

    def evaluate(self, trees: Trees) -> Floats:
        """Return (trees, rows) values, without the lines."""
        return np.asarray(px.evaluate(self.grammar.read(trees), self._data))

    def evaluate_in_float64(self, trees: Trees) -> Floats:
        """Do as `evaluate` for a few trees, on the host."""
        return np.asarray(px.evaluate(self.grammar.read(trees), self.rows.X, device="cpu"))

    def misfit(self, losses: Any) -> Any:
        return self.likelihood.misfit(losses, in_float32=self._place[1] == "float32")

    def _with_lines(self, trees: Trees, lines: Floats) -> Trees:
        """Write each tree as intercept + slope·tree."""
        add, mul = self.operators.codes["add"], self.operators.codes["mul"]
        codes = np.tile(np.array([add, px.CONSTANT, mul, px.CONSTANT], "i1"), (len(lines), 1))
        values = np.zeros(codes.shape)
        values[:, 3:0:-2] = lines
        return Trees(
            np.hstack([codes, trees.codes]), np.hstack([values, trees.values]), trees.lengths + 4
        )


def is_constant(trees: Trees) -> Any:
    return (trees.codes == px.CONSTANT) & in_use(trees)


def with_params(trees: Trees, params: Floats) -> Trees:
    """Write a fit's (trees, k) values into the trees' constants."""
    values, where = trees.values.copy(), is_constant(trees)
    values[where] = params[np.arange(params.shape[1]) < where.sum(axis=1)[:, None]]
    return trees._replace(values=values)
