"""Poses linear regressions whose solutions would improve a tree, or give a whole new one.

Near a tree, the prediction is linear in the value of any one node. So the best subtree to put
there, among thousands, is found by least squares, weighted by the prediction's derivative.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import ptxexpr as px
from ptxexpr.ir.program import Floats
from ptxexpr.search.arrays import Trees
from ptxexpr.search.expressions import Expr, Free, in_use, nodes, replaced, size
from ptxexpr.search.sample import Sample, Scored, is_constant

_STEP = 1e-7  # by which a node's value is changed, for the derivative
_NODES = 6  # of a tree, that get sites
_MAX_CONSTANTS = 8  # whose refitting a regression allows for


class Site(NamedTuple):
    """Asks for a formula f that is near `desired`, as measured by the norm of scale·(f - desired).

    The `nuisance` vectors may be subtracted from that difference at no cost.
    """

    desired: Floats  # (rows,)
    scale: Floats  # (rows,)
    nuisance: list[Floats]
    room: int  # about the most nodes that f may have
    build: Callable[[Expr], Expr]  # makes the whole tree of f


def at_nodes(
    sample: Sample, studied: Scored, rng: np.random.Generator
) -> tuple[list[Site], list[Site]]:
    """Return sites at random nodes of these trees, shuffled: for sums, and for products."""
    trees, (_, y, weights) = studied.trees, sample.rows
    which, places = np.nonzero((trees.codes != px.FIXED) & in_use(trees))
    values = sample.evaluate_in_float64(sample.operators.subtrees(trees, which, places))
    nudged = sample.evaluate_in_float64(
        _nudged(trees, which, places, sample.operators.codes["mul"])
    )
    sums, products = list[Site](), list[Site]()
    for tree, expression in enumerate(sample.operators.decode(trees)):
        own, (slope, intercept) = np.flatnonzero(which == tree), studied.lines[tree]
        if not len(own) or not np.isfinite(predictions := slope * values[own[0]] + intercept).all():
            continue
        residuals, curvatures = sample.likelihood.linearised(predictions, y)
        roots, parts = np.sqrt(curvatures * weights), nodes(expression)
        # For each node, its value times the weighted prediction's derivative by it.
        effects = roots * slope * (nudged[own] - values[own[0]]) / _STEP
        refitted = effects[is_constant(trees)[tree, places[own]]][:_MAX_CONSTANTS]
        nuisance = [roots, roots * predictions, *refitted]
        room = sample.grammar.max_size - len(parts) + 2  # as simplifying may save some
        for at in rng.permutation(len(own))[:_NODES].tolist():
            value, effect, place = values[own[at]], effects[at], int(places[own[at]])
            put, old = partial(replaced, expression, place), parts[place]
            plus, times = partial(_around, put, "add", old), partial(_around, put, "mul", old)
            ratio, derivative = 1 + roots * residuals / effect, effect / value
            instead = Site(value * ratio, derivative, [roots], room + size(old), put)
            sums.append(instead)
            products += instead, Site(ratio, effect, nuisance, room, times)
            if type(old) is not Free:
                sums.append(Site(value * (ratio - 1), derivative, nuisance, room, plus))
                sums.append(Site(ratio, effect, [roots], room, times))
    return _shuffled(sums, rng), _shuffled(products, rng)


def _around(put: Callable[[Expr], Expr], tag: str, old: Expr, new: Expr) -> Expr:
    return put((tag, old, new))


def _shuffled(sites: list[Site], rng: np.random.Generator) -> list[Site]:
    return [sites[at] for at in rng.permutation(len(sites))]


def _nudged(trees: Trees, which: Any, places: Any, mul: int) -> Trees:
    """Copy the trees `which`, with the node at each of `places` multiplied by 1 + `_STEP`."""
    columns, each = np.arange(trees.codes.shape[1] + 2), np.arange(len(which))
    sources = (
        which[:, None],
        np.where(columns < places[:, None], columns, np.maximum(columns - 2, 0)),
    )
    codes, values = trees.codes[sources], trees.values[sources]
    codes[each, places], codes[each, places + 1] = mul, px.FIXED
    values[each, places + 1] = 1 + _STEP
    return Trees(codes, values, trees.lengths[which] + 2)


def under_link(
    sample: Sample, factor: Expr, values: Any, power: float, rng: np.random.Generator
) -> Site:
    """Ask for the f with y = factor·f^(1/power), or y = factor·exp(f) if `power` is 0.

    `values` are the factor's. Errors count somewhere between as they do in y, and in its logarithm.
    """
    y, evenness = sample.targets, rng.random()
    ratio = y / values
    desired = ratio**power if power else np.log(np.abs(ratio))
    slopes = y / desired if power else y

    def build(f: Expr) -> Expr:
        return "mul", factor, ("pow", f, 1 / power) if power else ("exp", f)

    scale = np.sqrt(sample.weights) * slopes / (np.abs(y) + 0.1 * np.abs(y).mean()) ** evenness
    return Site(desired, scale, [], sample.grammar.max_size, build)
