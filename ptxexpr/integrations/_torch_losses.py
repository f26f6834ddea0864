"""Scores a tensor of predictions, so that gradients reach it, the targets and the weights.

A loss's term and its finish are traced into formulas, which are differentiated as any other is.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ptxexpr.backends.cpu.backend import CPU
from ptxexpr.calls.row_terms import checked_term
from ptxexpr.data.params import on_host
from ptxexpr.data.sample import HostSample, no_rows
from ptxexpr.data.targets import GivenTargets
from ptxexpr.errors import DataError
from ptxexpr.frontend.source import Source
from ptxexpr.ir.program import Program
from ptxexpr.losses.builtin import Loss, Objective
from ptxexpr.losses.reductions import L2, LOGISTIC, MOMENTS
from ptxexpr.ops.machine import Real, where
from ptxexpr.passes.tracing import trace

_NAMES = "x0", "x1", "x2"


def check_targets(
    objective: Objective, predictions: Tensor, y: object, weights: object, *, many: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the predictions, y and the weights in float64, each with one axis of rows.

    Their values are checked only on the host. On a GPU a bad one gives the worst score.
    """
    shape, device = tuple(predictions.shape[many:]), predictions.device
    targets = _to_tensor(y, "y", device)
    factors = predictions.new_ones(shape).double()
    factors = factors if weights is None else _to_tensor(weights, "weights", device)
    given = GivenTargets.of(targets.detach(), factors.detach(), shape)
    if given.target_shape:
        raise DataError(f"y has {given.target_shape[0]} columns; score against one at a time")
    if not math.prod(shape):
        raise no_rows()
    if predictions.is_cpu:
        values, counts = given.to_host()
        assert values is not None and counts is not None
        if not counts.any():
            raise no_rows()
        sample = HostSample(values[counts != 0], counts[counts != 0], None)
        sample.statistics(CPU, moments=_needs_moments(objective), squares=False)
        if domain := objective.loss.reduction.domain:
            sample.check_targets(domain)
    flat = predictions.reshape(*predictions.shape[:many], math.prod(shape)).double()
    return flat, targets.reshape(-1), factors.reshape(-1)


def score(
    evaluate: Callable[..., Tensor], objective: Objective, p: Tensor, y: Tensor, weights: Tensor
) -> Tensor:
    """Score predictions of (formulas, rows) or (rows,).

    PyTorch's own operators turn a zero cotangent into NaN wherever they meet a value that is not
    finite, so they are only given finite ones.
    """
    loss, reduction = objective.loss, objective.loss.reduction

    def apply(formula: Source, *operands: Tensor) -> Tensor:
        return evaluate(formula, dict(zip(_NAMES, operands, strict=True)))

    is_dropped = weights == 0
    is_usable = (weights > 0) & weights.isfinite() & y.isfinite() & p.isfinite()
    is_finite = (is_usable | is_dropped).all(-1) & ~is_dropped.all()
    p = torch.where(is_finite[..., None] & p.isfinite(), p, 0)
    y, weights = y.nan_to_num(0, 0, 0), weights.nan_to_num(0, 0, 0)
    weights = weights / _largest(weights)
    weight_sum = variation = weights.sum()
    if _needs_moments(objective):
        mean, deviation, unit_y = _standardised(y, weights)
        variation = deviation.square()
        is_finite = is_finite & ((deviation == 0) | ((variation > 0) & variation.isfinite()))
    if objective.scaled or reduction is MOMENTS:
        unit_p = _standardised(p, weights)[2]
        total = (weights * unit_p * unit_y).sum(-1)  # the correlation
        p = mean + (deviation * total)[..., None] * unit_p

    if reduction is MOMENTS:
        total = total.abs() if objective.scaled else total
    else:
        terms = apply(_term(loss, objective.setting), p, y, weights)
        total = terms.amax(-1) if reduction.is_max else terms.sum(-1)
    if reduction is L2:  # which is then at its least, where a root would make the gradient NaN
        total = torch.where(total == 0, 0, total)
    total = torch.where(is_finite & total.isfinite(), total, math.nan)
    operands = torch.atleast_1d(total, weight_sum, variation)
    return apply(_finish(loss), *operands).reshape(total.shape)


def _needs_moments(objective: Objective) -> bool:
    return objective.scaled or objective.loss.reduction is MOMENTS or objective.loss.uses_variation


def _standardised(values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Split rows into mean + deviation·unit, where unit's weighted squares add up to 1 or to 0."""
    scale = _largest(torch.where(weights != 0, values, 0))
    values = (values / scale).nan_to_num(0, 0, 0)
    origin = values.detach().index_select(-1, weights.argmax()[None])  # so equal values cancel
    mean = (weights * (values - origin)).sum(-1, keepdim=True) / weights.sum()
    centred = values - origin - mean
    squares = (weights * centred * centred).sum(-1, keepdim=True)
    root = torch.where(squares > 0, squares, 1).sqrt()
    deviation, unit = (torch.where(squares > 0, each, 0) for each in (root * scale, centred / root))
    return ((origin + mean) * scale)[..., 0], deviation[..., 0], unit


def _largest(values: Tensor) -> Tensor:
    """Return a constant by which to divide each row, so that no sum overflows."""
    largest = values.detach().abs().amax(-1, keepdim=True)
    return torch.where(largest > 0, largest, 1)


@functools.lru_cache(maxsize=64)
def _term(loss: Loss, setting: float) -> Source:
    """Trace a row's weighted term, from its prediction, its target and its weight."""
    reduction = loss.reduction

    def term(p: Real, y: Real, weight: Real) -> Real:
        delta = Real(p.machine, p.machine.constant(setting))
        [value] = reduction.terms(p, y, delta)
        if reduction is LOGISTIC:  # which is smooth at 0, but is written with two kinks there
            value = where(p == 0, math.log(2) + p * (0.5 - y), value)
        value = checked_term(reduction, value, y)
        weighted = where(weight == 0, 0, value) if reduction.is_max else weight * value
        return where((weight == 0) & (value == math.inf), 0, weighted)

    return _traced(term)


@functools.lru_cache(maxsize=64)
def _finish(loss: Loss) -> Source:
    return _traced(loss.score)


def _traced(function: Callable[[Real, Real, Real], Real]) -> Source:
    return Source(Program.of(trace(function, len(_NAMES)), _NAMES))


def _to_tensor(values: Any, label: str, device: torch.device) -> Tensor:
    if not isinstance(values, Tensor):
        values = torch.from_numpy(np.array(on_host(values, label), np.float64))
    if values.is_complex():
        raise DataError(f"{label} holds complex numbers; pass its .real or its .imag")
    return values.to(device, torch.float64)
