"""Takes the noise out of y, so that a small sample can tell good formulas from the best.

A linear combination of k formulas, fitted to n rows, has about k/n of the noise's variance. If the
formulas are many good approximations, it is nearer to the law than any one of them.
"""

import numpy as np

from ptxexpr.ir.program import Floats
from ptxexpr.search.stepwise import unit

_SIGNIFICANT = 5.0  # the χ² that a formula must explain to be taken
_MAX_TERMS = 40
_INDEPENDENT = 1e-11  # the least share of its square that the earlier terms must leave of one


def smoothed(values: Floats, y: Floats, weights: Floats) -> tuple[Floats, float, int]:
    """Regress y on some of the (formulas, rows) values, by forward selection.

    Return the fitted values, their mean squared error, and the number of terms.
    """
    roots, mean = np.sqrt(weights / weights.sum()), np.average(y, weights=weights)
    with np.errstate(all="ignore"):
        values = values * roots
        values -= np.outer(values @ roots, roots)
        columns, target = unit(values)[0], (y - mean) * roots
    gram, dots, squares = columns @ columns.T, columns @ target, target @ target
    chosen: list[int] = []
    while len(chosen) < _MAX_TERMS:
        left = gram.diagonal()
        gains = np.where(left > _INDEPENDENT, dots**2 / np.maximum(left, _INDEPENDENT), 0)
        if not gains[best := int(gains.argmax())] * len(y) > _SIGNIFICANT * squares > 0:
            break
        chosen.append(best)
        ratios, squares = gram[best] / left[best], squares - gains[best]
        gram, dots = gram - np.outer(ratios, gram[best]), dots - ratios * dots[best]
    fitted = np.linalg.lstsq(columns[chosen].T, target)[0] @ columns[chosen]
    return fitted / roots + mean, float(np.square(target - fitted).sum()), len(chosen) + 1
