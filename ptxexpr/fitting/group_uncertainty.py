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
from ptxexpr.data.grouped_sample import GroupSummary
from ptxexpr.fitting import information, per_group
from ptxexpr.fitting.group_options import PerGroup
from ptxexpr.fitting.information import Block, Flags
from ptxexpr.fitting.options import MAX_PARAMETERS
from ptxexpr.fitting.uncertainty import Estimates, Evidence, Model, usage
from ptxexpr.ir.program import Floats, Integers
from ptxexpr.losses.builtin import Objective


def score(sampled: Sampled, model: Model, own: PerGroup, objective: Objective) -> Floats:
    """Score the model on all the groups together, each with the values in `own`."""
    given: Any = model.params or None, model.formulas, own
    return to_host(*sampled.by_group().run(partial(per_group.score, objective, False), *given))


def estimate(
    sampled: Sampled, model: Model, own: PerGroup, group_at_bound: Flags, evidence: Evidence
) -> Estimates:
    """Make the passes, for all but `description_length`. The flags are like `own.starts`."""
    (formulas, params), is_used, likelihood = model, usage(model.formulas), evidence.likelihood
    loss = score(sampled, model, own, Objective.of(likelihood.loss, None, False))
    is_known = np.isfinite(loss) & (is_used.sum(1) <= MAX_PARAMETERS)
    assert isinstance(own.starts, np.ndarray)
    held = evidence.at_bound[:, None].repeat(own.starts.shape[1], 1)
    held[..., own.columns] = group_at_bound
    stabilised = formulas.like(likelihood.stabilised(formulas.source), formulas.parameters)
    given: Any = params or None, stabilised, own
    blocks, variances, norms = sampled.by_group().run(partial(_blocks, is_known, held), *given)
    found = Estimates.of(evidence, blocks, loss, is_known, is_used)
    stderr = found.errors(variances, norms)[..., own.columns]
    return found._replace(group_stderr=np.where(np.isnan(own.starts), np.nan, stderr))


def _blocks(
    wanted: Flags, held: Flags, scorer: Scorer, params: object, formulas: Formulas, own: PerGroup
) -> tuple[list[Block], Floats, Floats]:
    """Do as `information.blocks` for the shared parameters; `held` is (formulas, groups, k).

    Also return the own parameters' variances as for columns of length 1, and the columns' norms,
    both in that shape. A block marks those parameters as held.
    """
    (count, groups), dtype = scorer.shape, scorer.batch.format.dtype
    found, variances, all_norms = [], np.full(held.shape, np.nan), np.zeros(held.shape)
    sample = scorer.sample
    assert isinstance(sample, GroupSummary)
    # The roots of `sample.scales`, which may themselves underflow, for a total weight of 1.
    shares = np.exp2((sample.totals.exponents - sample.exponent) / 2) / np.sqrt(sample.weight_sum)
    with scorer.backend:
        given = to_host(per_group.spread(scorer, params, formulas, own)[0])
        given = given.reshape(count, groups, given.shape[1])
        plan = by_parameters(formulas, scorer, params, strict=False)
        scorer = scorer.under(plan, scorer.arguments.parameters)
        on_local, widths = OutputMap.of(scorer, read_back=True)
        outputs = to_host(on_local)
        for chosen, width in information.by_width(scorer, widths * wanted, groups):
            columns = np.argsort(outputs[chosen], axis=1)[:, -width:]
            cells = chosen[:, None, None], np.arange(groups)[:, None], columns[:, None]
            is_held, is_own = np.ascontiguousarray(held[cells]), np.isin(columns, own.columns)
            problems = chosen.repeat(groups), given[chosen].reshape(-1, given.shape[2])
            numbers = np.tile(np.arange(groups, dtype=np.int32), len(chosen))
            roots, norms = information.roots_of(
                scorer, *problems, is_held.reshape(-1, width), numbers
            )
            norms = norms.reshape(is_held.shape) * shares[:, None]
            norms[np.isnan(norms).any((1, 2))] = np.nan
            all_norms[cells], whole = norms, np.hypot.reduce(norms, 1)
            parts = np.where(is_own[:, None], 1, np.nan_to_num(norms / whole[:, None]))
            roots = roots.reshape(-1, groups, width, width) * parts[:, :, None]
            is_left_out = is_own | is_held.any(1)
            inverse, rank, own_variances = _invert(roots, is_own, ~is_left_out, dtype)
            variances[cells] = np.where(is_held, np.nan, own_variances)
            found.append(Block(chosen, columns, is_left_out, whole, inverse, rank))
    return found, variances, all_norms


def _invert(
    roots: Floats, is_own: Flags, is_shared: Flags, dtype: np.dtype[Any]
) -> tuple[Floats, Integers, Floats]:
    """Return the shared parameters' inverse, the whole rank, and the own ones' variances.

    `roots` is (n, groups, width, width), with each group's R. An own column has length 1 in each
    group, and a shared one in all together. The flags are (n, width).
    """
    (count, groups, width, _), noise = roots.shape, information.NOISE[dtype.itemsize]
    own, shared = roots * is_own[:, None, None], roots * is_shared[:, None, None]
    own_inverse, own_rank = information.invert(own.reshape(-1, width, width), dtype)
    left, values, right = np.linalg.svd(own)
    is_kept = (values > noise)[..., None]
    parts = left.swapaxes(2, 3) @ shared  # along the own columns, and then across them
    slopes = right.swapaxes(2, 3) @ np.where(is_kept, parts / values[..., None], 0)

    reduced = np.linalg.qr(np.where(is_kept, 0, parts).reshape(count, -1, width))[1]
    inverse, rank = information.invert(reduced, dtype)
    is_free = np.isinf(inverse.diagonal(0, 1, 2))
    inherited = (slopes @ np.where(np.isinf(inverse), 0, inverse)[:, None] * slopes).sum(3)
    group_sizes = np.linalg.norm(shared, axis=2)[:, :, None]
    follows_free = (abs(slopes) > np.sqrt(noise) * group_sizes) & is_free[:, None, None]
    variances = own_inverse.diagonal(0, 1, 2).reshape(inherited.shape) + inherited
    rank += own_rank.reshape(count, groups).sum(1)
    return inverse, rank, np.where(follows_free.any(3), np.inf, variances)
