"""Sinks: what becomes of a tile of a formula's outputs. A sink is part of a kernel's cache key."""

import math
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from ptxexpr.losses.builtin import Loss
from ptxexpr.losses.gram import Gram
from ptxexpr.losses.reductions import Reduction
from ptxexpr.util.strided import Array, Shape, block_part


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


@dataclass(frozen=True, slots=True)
class Vjp:
    """Sums derivatives times cotangents: a parameter's over the rows, a column's over the formulas.

    It gives the partial sums of a `VjpLayout`, in float64.
    """


class VjpLayout(NamedTuple):
    """Cuts a `Vjp` into tasks: a bundle of consecutive formulas over a segment of the rows.

    The result is (segments, formulas, parameters), and then (bundles, columns, pitch). No two tasks
    add to the same sum, so the order of every sum is fixed.
    """

    formulas: int
    parameters: int  # the plan's first derivatives
    columns: int  # and the rest
    pitch: int  # the rows, with a table's padding
    span: int  # the rows of a segment
    bundle: int  # the formulas of a bundle

    @property
    def by_parameter(self) -> Shape:
        return math.ceil(self.pitch / self.span), self.formulas, self.parameters

    @property
    def by_column(self) -> Shape:
        return math.ceil(self.formulas / self.bundle), self.columns, self.pitch

    @property
    def size(self) -> int:
        return math.prod(self.by_parameter) + math.prod(self.by_column)

    def split(self, sums: Array) -> tuple[Array, Array]:
        """View a result's two parts."""
        second = block_part(sums, math.prod(self.by_parameter), self.by_column)
        return block_part(sums, 0, self.by_parameter), second


# A `Gram` sums products of the outputs: (sums,) in float64, laid out as `Problems.offsets` says.
Sink: TypeAlias = Store | Reduce | Gram | Vjp
