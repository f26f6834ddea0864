"""Estimates the uncertainties of a fit under `per_group=`, at a cost linear in the groups.

The whole information matrix is a block arrow. The shared parameters' covariance is the inverse of
the sum of the groups' Schur complements. A group's own parameters have the inverse of their block,
and what they inherit from the shared ones.
"""

from functools import partial
from typing import Any

import numpy as np

from ptxexpr.backends.transfer import to_host
from ptxexpr.calls.derivatives import by_parameters
from ptxexpr.calls.formulas import Formulas
from ptxexpr.calls.problems import OutputMap
from ptxexpr.calls.sampled import Sampled
from ptxexpr.calls.scorer import Scorer
from ptxexpr.fitting import information, per_group
from ptxexpr.fitting.group_options import PerGroup
from ptxexpr.fitting.information import Block, Flags
from ptxexpr.fitting.likelihoods import Likelihood, Totals
from ptxexpr.fitting.options import MAX_PARAMETERS
from ptxexpr.fitting.uncertainty import Estimates, Model, usage
from ptxexpr.ir.program import Floats, Integers
from ptxexpr.losses.builtin import Objective
from ptxexpr.losses.statistics import WEIGHT_SUM


def score(sampled: Sampled, model: Model, own: PerGroup, objective: Objective) -> Floats:
    """Score the model on all the groups together, each with the values in `own`."""
    given: Any = model.params or None, model.formulas, own
    return to_host(*sampled.by_group().run(partial(per_group.score, objective, False), *given))


class GroupEstimates(Estimates):
    """Holds the statistics but for `description_length`, and also `group_stderr`."""

    def __init__(
        self,
        sampled: Sampled,
        model: Model,
        own: PerGroup,
        likelihood: Likelihood,
        totals: Totals,
        *,
        at_bound: Flags,
        group_at_bound: Flags,
        is_padded: bool,
    ) -> None:
        """Make the passes. `at_bound` is (formulas, k); `group_at_bound` is like `own.starts`."""
        (formulas, params), is_used = model, usage(model.formulas)
        loss = score(sampled, model, own, Objective.of(likelihood.loss, None, False))
        is_known = np.isfinite(loss) & (is_used.sum(1) <= MAX_PARAMETERS)
        assert isinstance(own.starts, np.ndarray)
        held = at_bound[:, None].repeat(own.starts.shape[1], 1)
        held[..., own.columns] = group_at_bound
        stabilised = formulas.like(likelihood.stabilised(formulas.source), formulas.parameters)
        given: Any = params or None, stabilised, own
        self._blocks, variances = sampled.by_group().run(partial(_blocks, is_known, held), *given)

        self._width, self.rank = is_used.shape[1], np.zeros(len(loss), np.int64)
        is_held = np.zeros_like(is_used)
        for block in self._blocks:
            is_held[block.formulas[:, None], block.columns] = block.is_held
            self.rank[block.formulas] = block.rank
        self._factor = likelihood.variance(loss, totals, self.rank)
        self._is_nan = is_used & (is_held | ~is_known[:, None])
        self._is_padding = ~is_used & is_padded

        variances, factor = variances[..., own.columns], self._factor[:, None, None]
        is_free = np.isinf(variances) | (np.isinf(factor) & ~np.isnan(variances))
        stderr = np.where(is_free, np.inf, np.sqrt(variances * factor))
        self.group_stderr = np.where(np.isnan(own.starts), np.nan, stderr)
        epsilon = float(np.finfo(sampled.store.under(sampled.settings).format.dtype).eps)
        misfit, _ = likelihood.evaluate(loss, totals, epsilon)
        bic = 2 * misfit + self.rank * np.log(likelihood.observations(totals))
        self.bic = np.where(is_known, bic, np.inf)


def _blocks(
    wanted: Flags, held: Flags, scorer: Scorer, params: object, formulas: Formulas, own: PerGroup
) -> tuple[list[Block], Floats]:
    """Do as `information.blocks` for the shared parameters; `held` is (formulas, groups, k).

    Also return the own parameters' variances, in that shape. A block marks those as held.
    """
    (count, groups), dtype = scorer.shape, scorer.batch.format.dtype
    found, variances = [], np.full(held.shape, np.nan)
    with scorer.backend:
        given = to_host(per_group.spread(scorer, params, formulas, own)[0])
        given = given.reshape(count, groups, given.shape[1])
        plan = by_parameters(formulas, scorer, params, strict=False)
        scorer = scorer.under(plan, scorer.arguments.parameters)
        on_local, widths = OutputMap.of(scorer, read_back=True)
        outputs = to_host(on_local)
        weight = np.nansum(to_host(scorer.statistics(moments=False))[:, WEIGHT_SUM])
        for chosen, width in information.by_width(scorer, widths * wanted, groups):
            columns = np.argsort(outputs[chosen], axis=1)[:, -width:]
            cells = chosen[:, None, None], np.arange(groups)[:, None], columns[:, None]
            is_held, is_own = np.ascontiguousarray(held[cells]), np.isin(columns, own.columns)
            problems = chosen.repeat(groups), given[chosen].reshape(-1, given.shape[2])
            numbers = np.tile(np.arange(groups, dtype=np.int32), len(chosen))
            roots = information.roots_of(scorer, *problems, is_held.reshape(-1, width), numbers)
            roots = roots.reshape(-1, groups, width, width) / np.sqrt(weight)
            is_left_out = is_own | is_held.any(1)
            inverse, rank, own_variances = _invert(roots, is_own, ~is_left_out, dtype)
            variances[cells] = np.where(is_held, np.nan, own_variances)
            found.append(Block(chosen, columns, is_left_out, (roots**2).sum((1, 2)), inverse, rank))
    return found, variances


def _invert(
    roots: Floats, is_own: Flags, is_shared: Flags, dtype: np.dtype[Any]
) -> tuple[Floats, Integers, Floats]:
    """Return the shared parameters' inverse, the whole rank, and the own ones' variances.

    `roots` is (n, groups, width, width), with each group's R. The flags are (n, width).
    """
    (count, groups, width, _), noise = roots.shape, information.NOISE[dtype.itemsize]
    own, shared = roots * is_own[:, None, None], roots * is_shared[:, None, None]
    own_inverse, own_rank = information.invert(own.reshape(-1, width, width), dtype)
    norms = np.linalg.norm(own, axis=2)
    norms[norms == 0] = 1
    left, values, right = np.linalg.svd(own / norms[:, :, None])
    is_kept = (values > noise)[..., None]
    parts = left.swapaxes(2, 3) @ shared  # along the own columns, and then across them
    slopes = right.swapaxes(2, 3) @ np.where(is_kept, parts / values[..., None], 0)

    reduced = np.linalg.qr(np.where(is_kept, 0, parts).reshape(count, -1, width))[1]
    sizes = np.sqrt((shared**2).sum((1, 2)))
    inverse, rank = information.invert(reduced, dtype, sizes)
    is_free = np.isinf(inverse.diagonal(0, 1, 2))
    inherited = (slopes @ np.where(np.isinf(inverse), 0, inverse)[:, None] * slopes).sum(3)
    group_sizes = np.linalg.norm(shared, axis=2)[:, :, None]
    follows_free = (abs(slopes) > np.sqrt(noise) * group_sizes) & is_free[:, None, None]
    variances = own_inverse.diagonal(0, 1, 2).reshape(norms.shape) + inherited / norms**2
    rank += own_rank.reshape(count, groups).sum(1)
    return inverse, rank, np.where(follows_free.any(3), np.inf, variances)
