"""Estimates how well the data determine fitted parameters, and how well formulas compress it."""

import math
from collections.abc import Mapping
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ptxexpr.backends.transfer import to_host
from ptxexpr.calls.formulas import Formulas
from ptxexpr.calls.sampled import Sampled
from ptxexpr.calls.scores import scores
from ptxexpr.fitting import information
from ptxexpr.fitting.information import Block, Flags
from ptxexpr.fitting.likelihoods import Likelihood, Totals
from ptxexpr.fitting.options import MAX_PARAMETERS
from ptxexpr.frontend.source import Source, named_leaves
from ptxexpr.frontend.text.printer import simple_fraction
from ptxexpr.ir.program import LITERAL, NUMBER, Floats, Integers
from ptxexpr.losses.builtin import Objective

_NUM_CODES = 256  # that a node's uint8 can have


class Model(NamedTuple):
    """Holds fitted formulas in which every parameter has a name, and the values of the names."""

    formulas: Formulas  # whose declared parameters were fitted
    params: Mapping[str, Floats]  # (formulas,) for each name, be it fitted or held

    @staticmethod
    def of(formulas: Formulas, names: list[str], parameters: Floats) -> "Model":
        """Take formulas with declared parameters, and their `Fits.names` and `Fits.parameters`."""
        model = Model(formulas, dict(zip(names, parameters.T, strict=False)))
        if formulas.named is not None:
            return model
        program = formulas.source.program
        leaves: Integers = np.flatnonzero(program.nodes.codes == NUMBER)
        owners = program.owners(leaves)
        slots = np.arange(len(leaves)) - np.searchsorted(owners, owners)
        return model._naming(formulas.source, leaves, slots, parameters[:, len(names) :])

    def with_line(self, line: Floats) -> "Model":
        """Append a slope and an intercept, (formulas, 2), as two more parameters."""
        always = np.ones(len(line), np.bool_)
        steps = ("mul", NUMBER, line[:, 0], always), ("add", NUMBER, line[:, 1], always)
        source = self.formulas.source.append_operations(steps)
        leaves = (source.program.starts[1:, None] - np.array([4, 2], np.int64)).ravel()
        return self._naming(source, leaves, np.tile([0, 1], len(line)), line)

    def _naming(self, source: Source, leaves: Integers, slots: Integers, values: Floats) -> "Model":
        known = self.formulas.named or ()
        source, names = source.with_slots(leaves, len(known) + slots, len(known) + values.shape[1])
        params = dict(zip(names := names[len(known) :], values.T, strict=True))
        formulas = Formulas(source, self.formulas.variables, (*known, *names))
        return Model(formulas, {**self.params, **params})

    def values(self) -> Floats:
        """Return the fitted values as (formulas, k), with NaN for a name that none has."""
        return self.formulas.values(self.params)

    def holding(self, values: Floats) -> "Model":
        fitted = zip(self.formulas.named or (), values.T, strict=True)
        return self._replace(params={**self.params, **dict(fitted)})

    def score(self, sampled: Sampled, objective: Objective) -> Floats:
        found = sampled.run(
            lambda each, *_: scores(each, objective)[0], self.params or None, self.formulas
        )
        return to_host(found[0])


def usage(formulas: Formulas) -> Flags:
    """Tell which of its declared parameters each formula has: (formulas, k)."""
    if formulas.named is None:
        return np.arange(formulas.width) < formulas.constant_counts[:, None]
    source, column = formulas.source, {name: i for i, name in enumerate(formulas.named)}
    columns = np.array([column.get(name, -1) for name in source.program.variables], np.intp)
    users, indices = source.uses(formulas.named)
    is_used = np.zeros((formulas.count, formulas.width), np.bool_)
    is_used[users, columns[indices]] = True
    return is_used


class Evidence(NamedTuple):
    """Holds what is known of a fit before the passes that its statistics take."""

    likelihood: Likelihood
    totals: Totals
    epsilon: float  # of the dtype
    at_bound: Flags  # (formulas, k)
    is_padded: bool  # whether a column that a formula lacks is padding, and not a name

    def misfit(self, loss: Floats) -> tuple[Floats, Floats]:
        return self.likelihood.evaluate(loss, self.totals, self.epsilon)


class Estimates(NamedTuple):
    """Holds the statistics of `FitResult`. Each array has a row for each formula."""

    blocks: list[Block]
    width: int  # k, without any line's two parameters
    is_nan: Flags
    is_padding: Flags
    norms: Floats  # as in `Block`
    factor: Floats  # as `Likelihood.variance` gives it
    rank: Integers
    bic: Floats
    description_length: Floats | None = None
    group_stderr: Floats | None = None

    @staticmethod
    def of(
        evidence: Evidence, blocks: list[Block], loss: Floats, is_known: Flags, is_used: Flags
    ) -> "Estimates":
        """Gather the blocks of the formulas that `is_known` marks."""
        likelihood, totals, _, at_bound, is_padded = evidence
        rank, norms = np.zeros(len(loss), np.int64), np.zeros(is_used.shape)
        is_held = np.zeros_like(is_used)
        is_held[:, : at_bound.shape[1]] = at_bound
        for block in blocks:
            cells, rank[block.formulas] = (block.formulas[:, None], block.columns), block.rank
            norms[cells], is_held[cells] = block.norms, block.is_held
        marks = is_used & (is_held | ~is_known[:, None]), ~is_used & is_padded
        bic = 2 * evidence.misfit(loss)[0] + rank * np.log(likelihood.observations(totals))
        factor, bic = likelihood.variance(loss, totals, rank), np.where(is_known, bic, np.inf)
        return Estimates(blocks, at_bound.shape[1], *marks, norms, factor, rank, bic)

    def take(self, indices: Integers) -> "Estimates":
        """Select formulas, without another pass."""
        blocks = []
        for block in self.blocks:
            places = block.formulas.searchsorted(indices)
            [found] = (block.formulas.take(places, mode="clip") == indices).nonzero()
            if len(found):
                blocks.append(Block(found, *(each[places[found]] for each in block[1:])))
        rest: Any = (each[indices] if isinstance(each, np.ndarray) else each for each in self[1:])
        return Estimates(blocks, *rest)

    @property
    def stderr(self) -> Floats:
        variances = np.full(self.norms.shape, np.inf)
        for block in self.blocks:
            variances[block.formulas[:, None], block.columns] = block.inverse.diagonal(0, 1, 2)
        return self._finish(self.errors(variances, self.norms), self.is_nan, self.is_padding)

    @property
    def covariance(self) -> Floats:
        count, width = self.norms.shape
        matrices = np.full((count, width, width), np.inf)
        for formulas, columns, *_, inverse, _ in self.blocks:
            matrices[formulas[:, None, None], columns[..., None], columns[:, None]] = inverse
        units = self.errors(np.ones((count, width)), self.norms)
        with np.errstate(all="ignore"):
            scaled = matrices * (units[:, None] * units[..., None])
        scaled[np.isinf(matrices)] = scaled[np.isinf(self.factor)] = np.inf
        return self._finish(scaled, *map(information.either, (self.is_nan, self.is_padding)))

    def errors(self, variances: Floats, norms: Floats) -> Floats:
        """Return standard errors, given the inverse's diagonal for columns divided by `norms`."""
        with np.errstate(all="ignore"):
            errors = (np.sqrt(variances).T * np.sqrt(self.factor)).T / norms
        return np.where(np.isinf(variances), np.inf, errors)

    def _finish(self, entries: Floats, is_nan: Flags, is_padding: Flags) -> Floats:
        """Mark the entries that have no value, and drop those of any line."""
        entries[is_nan], entries[is_padding] = np.nan, 0
        index: Any = (slice(None), *[slice(self.width)] * (entries.ndim - 1))
        return np.ascontiguousarray(entries[index])


def estimate(sampled: Sampled, model: Model, line: Floats | None, evidence: Evidence) -> Estimates:
    """Make the passes. `line` has any slope and intercept: (formulas, 2)."""
    likelihood, at_bound = evidence.likelihood, evidence.at_bound
    loss = model.score(sampled, Objective.of(likelihood.loss, None, line is not None))
    is_known = np.isfinite(loss) & (usage(model.formulas).sum(1) <= MAX_PARAMETERS)
    if line is not None:
        model, at_bound = model.with_line(line), np.pad(at_bound, [(0, 0), (0, 2)])
    (formulas, params), is_used = model, usage(model.formulas)
    stabilised = formulas.like(likelihood.stabilised(formulas.source), formulas.parameters)
    blocks = sampled.run(partial(information.blocks, is_known, at_bound), params, stabilised)
    found = Estimates.of(evidence, blocks, loss, is_known, is_used)

    # A parameter takes log(2·|value|/step) nats, for the step that makes the total least. One
    # that is smaller than its step is sent as 0, unless the formula is then not finite.
    (misfit, precision), values, is_coded = evidence.misfit(loss), model.values(), found.norms > 0
    steps = abs(values) * found.norms * np.sqrt(precision[:, None] / 12)
    if (is_small := is_coded & (steps < 1)).any():
        zeroed = model.holding(np.where(is_small, 0, values))
        loss = zeroed.score(sampled, Objective.of(likelihood.loss, None, False))
        is_small &= np.isfinite(loss)[:, None]
        misfit = np.where(is_small.any(1), evidence.misfit(loss)[0], misfit)
    nats = np.where(is_coded & ~is_small, np.log(2 * np.maximum(steps, 1)), 0)
    is_exact = is_used & ~is_coded & is_known[:, None]  # as the data say nothing of its step
    nats[is_exact] = _number_lengths(values[is_exact])
    length = misfit + nats.sum(1) + _tree_lengths(formulas)
    return found._replace(description_length=np.where(is_known, length, np.inf))


def _tree_lengths(formulas: Formulas) -> Floats:
    """Return the nats for each formula's symbols, and for the values of its fixed numbers.

    All numbers and parameters are one symbol, and each operator and other name is another.
    """
    program, fitted = formulas.source.program, frozenset(formulas.named or ())
    codes, _, values, _ = program.nodes
    names = [NUMBER if n in fitted else _NUM_CODES + i for i, n in enumerate(program.variables)]
    symbols, leaves = codes.astype(np.int64), named_leaves(program.nodes)
    symbols[leaves] = np.array(names, np.int64)[values[leaves].astype(np.intp)]
    symbols[is_fixed := (codes == LITERAL) | (codes == NUMBER)] = NUMBER
    sizes, kinds = program.sizes(), _NUM_CODES + len(names)
    for constant in math.pi, math.e:  # which have lost their names if they come from sympy
        is_constant = (codes == LITERAL) & (values == constant)
        symbols[is_constant], is_fixed[is_constant], kinds = kinds, False, kinds + 1
    owners = np.arange(len(sizes)).repeat(sizes)
    distinct = np.bincount(np.unique(owners * kinds + symbols) // kinds, minlength=len(sizes))
    numbers = np.bincount(owners[is_fixed], _number_lengths(values[is_fixed]), len(sizes))
    return np.asarray(sizes * np.log(distinct) + numbers, np.float64)


def _number_lengths(values: Floats) -> Floats:
    """Return the nats for exact numbers: log|p| + log q, for the fraction p/q that prints so."""

    def length(value: float) -> float:
        if not (value and math.isfinite(value)):
            return 0.0
        fraction = simple_fraction(value) or Fraction(repr(value))
        return math.log(abs(fraction.numerator) * fraction.denominator)

    distinct, inverse = np.unique(values, return_inverse=True)
    return np.array([*map(length, distinct.tolist())], np.float64)[inverse]
