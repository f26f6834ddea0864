"""Lays out the `Problems` of a gradient or a fit, in the memory where loops then fill them in."""

from typing import Any, NamedTuple

import numpy as np

from ptxexpr.backends import transfer
from ptxexpr.calls.scorer import Scorer
from ptxexpr.ir.program import Indices, Integers
from ptxexpr.ir.trees import Counts
from ptxexpr.jit.loops import helper
from ptxexpr.losses.gram import Gram, Problems
from ptxexpr.runtime.job import Job
from ptxexpr.util.strided import Array, View

_INT8, _INT32 = np.dtype(np.int8), np.dtype(np.int32)


class OutputMap(NamedTuple):
    """Says which derivatives each formula of a differentiated plan has."""

    outputs: Array  # (formulas, columns) in local memory; see `autodiff.differentiate`
    max_widths: Integers  # (formulas,) on the host: their number, or else a bound

    @staticmethod
    def of(scorer: Scorer, *, read_back: bool) -> "OutputMap":
        """Encode the plan. `read_back` waits for the numbers, if only a GPU has them."""
        shape = scorer.job.count, *scorer.job.plan.output_shape
        if 0 in shape:
            return OutputMap(scorer.local.empty(shape, _INT32), np.zeros(shape[0], np.int64))
        given = scorer.backend.output_map(scorer.job, scorer.batch, scorer.arguments)
        outputs = to_local(scorer, given)
        if isinstance(given, View) and outputs is given and not read_back:
            counts = known_counts(scorer)
            most = counts.numbers if counts else np.full(shape[0], shape[1])
            return OutputMap(outputs, most.astype(np.int64).clip(0, shape[1]))
        has_output = transfer.to_host(given if isinstance(outputs, View) else outputs) > 0
        # A sum, but faster over a short axis.
        return OutputMap(outputs, np.einsum("ij->i", has_output, dtype=np.int64))


def known_counts(scorer: Scorer) -> Counts | None:
    """Return the counts of a forest that the host has checked. Its constants bound the widths."""
    return scorer.arguments.forest.counts if scorer.arguments.forest else None


@helper
def width_of(outputs: Any, columns: int) -> int:
    """Count the derivatives in a row of the output map."""
    width = 0
    for column in range(columns):
        width += outputs[column] > 0
    return width


def to_local(scorer: Scorer, array: Array) -> Array:
    """Return a dense array in the scorer's local memory, which is the same one if it is there."""
    if scorer.local.ordinal is None:
        return transfer.to_host(array)
    return array if isinstance(array, View) else scorer.local.upload(array)[0]


def lay_out(
    scorer: Scorer,
    gram: Gram,
    formulas: Integers,
    max_widths: Integers,
    *given: Array,
    groups: Indices | None = None,
) -> tuple[Job, Problems]:
    """Return the job of summing these formulas' products, and its problems in local memory.

    `given` are their parameters and their lines. None is transformed, and their widths, statuses
    and factors are uninitialised. Each has its formula's rows, unless `groups` gives it a group's.
    """
    local, count, offsets = scorer.local, len(formulas), gram.offsets(max_widths)
    on_local, offsets_on_local, flags = local.upload(formulas, offsets, np.zeros(count, _INT8))
    factors = scorer.empty((offsets.item(-1) if gram.whole else 0,))
    widths, status = local.empty((count,), _INT32), local.empty((count,), _INT8)
    rest = flags, factors, scorer.groups_of(on_local) if groups is None else local.upload(groups)[0]
    problems = Problems._make((on_local, widths, offsets_on_local, status, *given, *rest))
    layout = problems._replace(formulas=formulas, offsets=offsets)
    return scorer.job._replace(sink=gram, problems=layout), problems
