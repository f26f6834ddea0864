"""Gives each row's term of a loss: it stores the predictions, and evaluates the term over them."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from ptxexpr.backends.chunked import Chunked
from ptxexpr.calls.bound import Outcome, bind
from ptxexpr.calls.formulas import Formulas
from ptxexpr.calls.scorer import Scorer
from ptxexpr.calls.scores import scores
from ptxexpr.data.chosen_rows import ChosenRows, bytes_per_row
from ptxexpr.ir.program import Program
from ptxexpr.losses.builtin import LOSSES, Objective
from ptxexpr.losses.reductions import UNSCALED, Reduction, rescale
from ptxexpr.ops.machine import FLOAT64, Real, where
from ptxexpr.options import Settings
from ptxexpr.passes.bind_names import Resolver, Role
from ptxexpr.passes.tracing import trace
from ptxexpr.runtime.batch import Batch
from ptxexpr.runtime.job import Arguments, Job
from ptxexpr.runtime.plan import Plan
from ptxexpr.runtime.sinks import Store
from ptxexpr.util.strided import Array, Shape, View, dense_strides, reshaped, with_leading_axis


def first_pass(objective: Objective, scorer: Scorer, *unused: object) -> tuple[Array, ...]:
    """Do what needs all the rows: check the targets' domain, or fit the lines of linear scaling.

    For those, return the slopes, the intercepts, and `rescale`'s (formulas, targets, 4).
    """
    if domain := objective.loss.reduction.domain:
        with scorer.backend:
            scorer.sample.check_targets(domain)
            scorer.statistics(moments=False)  # which reports the fault, if only a GPU can see it
        return ()
    (_, *line), lines = scores(scorer, objective._replace(loss=LOSSES["mse"]))
    assert lines
    shape = scorer.job.count, math.prod(scorer.sample.target_shape), len(UNSCALED)
    return *line, reshaped(lines.scaling, shape)


def needs_first_pass(objective: Objective) -> bool:
    return objective.scaled or objective.loss.reduction.domain is not None


def store_terms(
    formulas: Formulas,
    objective: Objective,
    scaling: Array | None,
    variables: tuple[str, ...] | None,
    many: bool,
    data: object,
    params: object,
    settings: Settings,
    out: object,
    rows: object,
) -> Outcome:
    """Fill `out` or a new array with the terms: (formulas, *rows, *targets) in float64."""
    job, batch, arguments, store, *_ = bound = bind(formulas, data, params, variables, settings)
    assert store and store.target_shape is not None
    chosen, tail, count = ChosenRows.of(rows, batch.shape), store.target_shape, job.count
    shape = (count, *chosen.shape, *tail)[0 if many else 1 :]
    result, backend = bound.output(settings, out, shape, FLOAT64)
    if 0 in shape:
        return Outcome(result, backend, job, batch)

    whole, targets = result if many else with_leading_axis(result), math.prod(tail)
    row_bytes = bytes_per_row(batch) + count * batch.format.dtype.itemsize + 8 * (targets + 2)
    setting = Arguments(np.full((1, 1), objective.setting))
    arguments.progress.expect(count * math.prod(chosen.shape))
    with backend:
        for chunk, part, budget in bound.parts(chosen, row_bytes, whole):
            own, ones = part.narrow(batch, backend), (1,) * len(chunk.shape)
            predictions = backend.empty((count, *own.shape), batch.format.dtype)
            bound.fill(backend, own, budget, predictions)
            y, weights = store.targets_at(part)
            columns = [reshaped(predictions, (count, *chunk.shape, *[1] * len(tail)))]
            columns.append(_by_row(y, chunk.shape, tail))
            if weights is not None:
                columns.append(reshaped(weights, (*chunk.shape, *[1] * len(tail))))
            if scaling is not None:
                columns += _coefficients(reshaped(scaling, (count, *ones, *tail, len(UNSCALED))))
            plan = _plan(objective.loss.reduction, weights is not None, scaling is not None)
            terms = Batch.of(FLOAT64, (count, *chunk.shape, *tail), columns)
            executable = Chunked(backend).prepare(
                Job(plan, Store(), False, "compiled", budget), terms
            )
            executable(terms, setting, with_leading_axis(chunk.with_axes(tail).of(whole)))
        backend.synchronize()
    return Outcome(result, backend, job, batch)


def checked_term(reduction: Reduction, value: Real, y: Real) -> Real:
    """Return a row's term, or +inf if that is not finite or y is outside the loss's domain."""
    domain = reduction.domain
    is_valid = (y >= domain.low) & (y <= domain.high) if domain else abs(y) < math.inf
    return where(is_valid & (abs(value) < math.inf), value, math.inf)


@functools.lru_cache(maxsize=64)
def _plan(reduction: Reduction, is_weighted: bool, is_scaled: bool) -> Plan:
    """Trace a row's term. The columns are the prediction, the target, any weight and any line."""

    def term(setting: Real, prediction: Real, y: Real, *rest: Real) -> Real:
        both = rescale(prediction, y, *rest[is_weighted:]) if is_scaled else (prediction, y)
        [value] = reduction.terms(*both, setting)
        value = checked_term(reduction, value, y)
        return where(rest[0] == 0, 0, value) if is_weighted else value

    names = [f"x{i}" for i in range(3 + is_weighted + is_scaled * len(UNSCALED))]
    roles = [Role.PARAMETER, *[Role.VARIABLE] * (len(names) - 1)]
    return Plan(Program.of(trace(term, len(names)), names), Resolver(names, roles))


def _by_row(y: Array, shape: Shape, tail: Shape) -> Array:
    """View (targets, rows), whose rows are dense, as (*shape, *tail)."""
    if isinstance(y, View):
        strides = dense_strides(shape, y.dtype.itemsize) + y.strides[: len(tail)]
        return y._replace(shape=shape + tail, strides=strides)
    return y.T.reshape(shape + tail)


def _coefficients(scaling: Array) -> Sequence[Array]:
    """Split an array along its last axis."""
    if isinstance(scaling, View):
        first = scaling._replace(shape=scaling.shape[:-1], strides=scaling.strides[:-1])
        step = scaling.strides[-1]
        return [first._replace(address=first.address + i * step) for i in range(scaling.shape[-1])]
    return [*np.moveaxis(scaling, -1, 0)]
