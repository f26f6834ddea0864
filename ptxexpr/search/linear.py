"""Finds linear models, which anyone would try first and a search must therefore not lose to."""

import numpy as np

from ptxexpr.search import stepwise
from ptxexpr.search.expressions import Expr, Free, combined
from ptxexpr.search.likelihood import Likelihood
from ptxexpr.search.problem import Rows
from ptxexpr.search.stepwise import Solution

_MAX_ROWS = 4096
_GROWTH = 1.25  # of the count of terms, from one model to the next
_TERM_SIZE = 4  # in nodes: + c*x


def linear_models(rows: Rows, likelihood: Likelihood, max_size: int) -> list[Expr]:
    """Return models of more and more columns, by forward selection, with rough constants."""
    X, y, weights = rows.take(np.s_[:_MAX_ROWS])
    start, models = likelihood.start, list[Expr]()
    residuals, curvatures = likelihood.linearised(np.full(len(y), start), y)
    steps = min(X.shape[1], (max_size - 1) // _TERM_SIZE, len(y) // 2)
    with np.errstate(all="ignore"):
        roots, means = np.sqrt(weights * curvatures)[None], X.mean(axis=0)
        columns, targets = (X - means).T, roots * (residuals + start)
        features = stepwise.unit(columns)[0].astype(np.float32)
        [order] = stepwise.forward(features, 1.0, roots, targets, roots[None], steps).tolist()
        most = len(set(order))
        for count in sorted({min(round(_GROWTH**power), most) for power in range(20)} - {0}):
            chosen = order[:count]
            design = np.vstack([roots, roots * columns[chosen]])
            intercept, *slopes = Solution.of(design[None], targets).values[0].tolist()
            terms = [("mul", Free(slope), at) for slope, at in zip(slopes, chosen, strict=True)]
            first = Free(intercept - means[chosen] @ slopes)
            models.append(combined("add", first, *terms))
    return models


def linear_terms(expression: Expr) -> int | None:
    """Count the columns of an expression that is linear in them as written, or return None."""
    if type(expression) is not tuple:
        return int(type(expression) is int)
    if expression[0] not in ("add", "sub", "mul"):
        return None
    left, right = map(linear_terms, expression[1:])
    if left is None or right is None or (expression[0] == "mul" and left and right):
        return None
    return left + right
