"""Poses linear regressions whose solutions would improve a tree, or give a whole new one.

Near a tree, the prediction is linear in the value of any one node. So the best subtree to put
there, among thousands, is found by least squares, weighted by the prediction's derivative.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import ptxexpr as px
from ptxexpr.search.arrays import Trees
from ptxexpr.search.expressions import Expr, Free, nodes, replaced
from ptxexpr.search.likelihood import Floats
from ptxexpr.search.sample import Sample, Scored, is_constant

_STEP = 1e-7  # by which a node's value is changed, for the derivative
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


def at_nodes(sample: Sample, elite: Scored, rng: np.random.Generator) -> Iterator[tuple[str, Site]]:
    """Yield, for every node of these trees, sites that would add to it, multiply and replace it."""
    trees, y = elite.trees, sample.rows.y
    which, places = np.nonzero(
        (trees.codes != px.FIXED) & (np.arange(trees.codes.shape[1]) < trees.lengths[:, None])
    )
    subtrees = sample.operators.subtrees(trees, which, places)
    values = sample.evaluate(subtrees, "float64")
    nudged = sample.evaluate(
        _nudged(trees, which, places, sample.operators.codes["mul"]), "float64"
    )
    for tree, expression in enumerate(sample.operators.decode(trees)):
        own, (slope, intercept) = np.flatnonzero(which == tree), elite.lines[tree]
        if not len(own) or places[own[0]]:
            continue
        predictions = slope * values[own[0]] + intercept
        if not np.isfinite(predictions).all():
            continue
        residuals, curvatures = sample.likelihood.linearised(predictions, y)
        roots = np.sqrt(curvatures * sample.rows.weights)
        effects = slope * (nudged[own] - values[own[0]]) / _STEP  # the value times the derivative
        refitted = effects[is_constant(trees)[tree, places[own]]][:_MAX_CONSTANTS]
        nuisance = [roots, roots * predictions, *(roots * refitted)]
        parts, spare = nodes(expression), sample.grammar.max_size - int(trees.lengths[tree])
        for at in rng.permutation(len(own))[:6].tolist():
            node, effect, place = values[own[at]], effects[at], int(places[own[at]])
            put, old = partial(replaced, expression, place), parts[place]
            slopes, room = effect / node, spare + int(subtrees.lengths[own[at]])
            change, ratio = residuals / slopes, 1 + residuals / effect
            yield "replace", Site(node + change, roots * slopes, [roots], room + 2, put)
            yield (
                "multiply",
                Site(ratio, roots * effect, nuisance, spare + 2, partial(_around, put, "mul", old)),
            )
            if type(old) is not Free:
                yield (
                    "add",
                    Site(
                        change,
                        roots * slopes,
                        nuisance,
                        spare + 2,
                        partial(_around, put, "add", old),
                    ),
                )
                yield (
                    "scale",
                    Site(
                        ratio, roots * effect, [roots], spare + 2, partial(_around, put, "mul", old)
                    ),
                )


def _around(put: Callable[[Expr], Expr], tag: str, old: Expr, new: Expr) -> Expr:
    return put((tag, old, new))


def _nudged(trees: Trees, which: Any, places: Any, mul: int) -> Trees:
    """Copy the trees `which`, with the node at each of `places` multiplied by 1 + `_STEP`."""
    columns, each = np.arange(trees.codes.shape[1] + 2), np.arange(len(which))
    sources = which[:, None], np.where(columns < places[:, None], columns, columns - 2)
    codes, values = trees.codes[sources], trees.values[sources]
    codes[each, places], codes[each, places + 1] = mul, px.FIXED
    values[each, places + 1] = 1 + _STEP
    return Trees(codes, values, trees.lengths[which] + 2)


def under_link(sample: Sample, factor: Expr, values: Floats, power: float, evenness: float) -> Site:
    """Ask for the f with y = factor·f^(1/power), or y = factor·exp(f) if `power` is 0.

    With an `evenness` of 0 errors count as they do in y, and with 1 as in the logarithm of y.
    """
    y = sample.targets
    ratio = y / values
    desired = ratio**power if power else np.log(np.abs(ratio))
    slopes = y / desired if power else y

    def build(f: Expr) -> Expr:
        return "mul", factor, ("pow", f, 1 / power) if power else ("exp", f)

    scale = np.sqrt(sample.weights) * slopes / (np.abs(y) + 0.1 * np.abs(y).mean()) ** evenness
    return Site(desired, scale, [], sample.grammar.max_size, build)
