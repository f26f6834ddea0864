"""Defines what a search finds."""

import math
from collections.abc import Iterable
from typing import NamedTuple


class Model(NamedTuple):
    """Is a formula, with how well it does on all the rows. The text itself is what predicts."""

    formula: str  # over the problem's names, in its dialect and its units
    size: int  # in nodes, of which a number is one however it is spelt
    loss: float  # lower is better, so under "r2" and "pearson" it is 1 - the score
    description_length: float  # in nats. The model to choose has the least.


def pareto(models: Iterable[Model]) -> list[Model]:
    """Return the models that beat every shorter one, by size.

    Of each size the one with the least description length stands, and it may win by that too.
    """
    front: list[Model] = []
    for model in sorted(models, key=lambda each: (each.size, each.description_length, each)):
        least = min((each.description_length for each in front), default=math.inf)
        is_better = not front or (model.size > front[-1].size and model.loss < front[-1].loss)
        if is_better or model.description_length < least:
            front.append(model)
    return front
