"""Defines what a search finds."""

from collections.abc import Iterable
from typing import NamedTuple


class Model(NamedTuple):
    """Is a formula, with how well it does on all the rows. The text itself is what predicts."""

    formula: str  # over the problem's names, in its dialect and its units
    size: int  # in nodes, of which a number is one however it is spelt
    loss: float  # lower is better, so under "r2" and "pearson" it is 1 - the score
    description_length: float  # in nats. The model to choose has the least.


def pareto(models: Iterable[Model]) -> list[Model]:
    """Return a front, on which the loss falls as the size grows.

    The model with the least description length is on it, even at the cost of a shorter one.
    """
    ranked = sorted(models, key=lambda each: (each.size, each.description_length, each))
    chosen, front = min(ranked, key=lambda each: each.description_length), list[Model]()
    for model in ranked:
        is_in_the_way = model.size == chosen.size or (
            model.size < chosen.size and model.loss <= chosen.loss
        )
        is_better = not front or (model.size > front[-1].size and model.loss < front[-1].loss)
        if model is chosen or (is_better and not is_in_the_way):
            front.append(model)
    return front
