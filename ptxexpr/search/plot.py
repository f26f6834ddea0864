"""Draw a search's front, and how well one of its formulas fits."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import pyplot
from matplotlib.ticker import MaxNLocator

from ptxexpr.ir.program import Floats
from ptxexpr.search.model import Model

FORMATS = "png", "svg", "pdf"  # that the command writes


def draw(front: Sequence[Model], index: int, panels: int) -> Any:
    """Make a figure whose first panel has loss against size, with one formula marked."""
    figure, axes = pyplot.subplots(
        1, panels, figsize=(5 * panels, 4.5), layout="constrained", squeeze=False
    )
    figure.suptitle(textwrap.fill(front[index].formula, 50 * panels), parse_math=False)
    sizes, losses = [each.size for each in front], np.array([each.loss for each in front])
    axes = axes[0, 0]
    axes.step(sizes, losses, "o-", where="post")
    axes.plot(sizes[index], losses[index], "*", markersize=16)
    axes.set(xlabel="size", ylabel="loss")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if (losses > 0).all():
        axes.set_yscale("log")
    return figure


def draw_regression(axes: Any, predicted: Floats, measured: Floats) -> None:
    """Plot the measured values against the predicted ones, with the line on which they agree."""
    axes.plot(predicted, measured, ".", markersize=4)
    axes.axline((measured[0], measured[0]), slope=1, color="black", linewidth=0.5)
    axes.set(xlabel="predicted", ylabel="measured")


def draw_classes(axes: Any, probabilities: Floats, labels: Any, classes: Sequence[Any]) -> None:
    """Plot for each class a histogram of the predicted probability of the second."""
    for label in classes:
        axes.hist(probabilities[labels == label], 20, range=(0, 1), alpha=0.6)
    axes.set_xlabel(f"predicted probability of {classes[1]}", parse_math=False)
    axes.set_ylabel("rows")
    # The texts are set afterwards, as a legend leaves out a label that begins with an underscore.
    legend = axes.legend(axes.containers, ["a", "b"])
    for text, label in zip(legend.get_texts(), classes, strict=True):
        text.set(text=str(label), parse_math=False)
