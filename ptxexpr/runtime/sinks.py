"""Sinks: what becomes of a tile of a formula's outputs. A sink is part of a kernel's cache key."""

from dataclasses import dataclass
from typing import TypeAlias

from ptxexpr.losses.builtin import Loss
from ptxexpr.losses.gram import Gram
from ptxexpr.losses.reductions import Reduction


@dataclass(frozen=True, slots=True)
class Store:
    """Stores every row's value: (formulas, *rows), or (formulas, *rows, outputs) if `several`."""

    several: bool = False


@dataclass(frozen=True, slots=True)
class Reduce:
    """Sums a reduction's terms over the rows: (formulas, targets, totals) in float64."""

    reduction: Reduction
    scaled: bool = False  # whether predictions and targets first go through `rescale`
    several: bool = False  # whether it takes any number of targets
    loss: Loss | None = None  # that turns the totals into scores


# A `Gram` sums products of the outputs: (sums,) in float64, laid out as `Problems.offsets` says.
Sink: TypeAlias = Store | Reduce | Gram
