"""Eliminates a group's own parameters from its Gram matrix.

A group's columns of J are those of its own parameters, and then those of the shared ones. If JᵀJ
is CCᵀ, the Schur complement of the own block is the product of C's trailing block with its own
transpose. Unlike a difference of sums, that is as accurate as `precondition` makes C.
"""

import math
from typing import NamedTuple

from ptxexpr.fitting import precondition
from ptxexpr.fitting.triangles import back_substitute, drop_dependent, forward_substitute, packed
from ptxexpr.ir.program import Floats
from ptxexpr.jit.loops import helper
from ptxexpr.losses.gram import Problems


class Blocks(NamedTuple):
    """Holds a Gram matrix for each formula and group, and its factor."""

    problems: Problems
    sums: Floats  # overwritten
    factors: Floats  # at the same offsets: the extended factors, as `drop_dependent` leaves them
    # (problems, derivatives): the diagonal of JᵀJ, which is not finite for a column to leave out.
    squares: Floats
    temp: Floats  # (problems, derivatives + 1)
    error: float  # the relative error assumed in a derivative


@helper
def factorise(problem: int, blocks: Blocks) -> bool:
    """Factorise a problem's sums; return False if it has set up a pass that will do better."""
    problems, squares, temp = blocks.problems, blocks.squares[problem], blocks.temp[problem]
    width, offset = problems.widths[problem], problems.offsets[problem]
    sums, factor, lower = blocks.sums[offset:], blocks.factors[offset:], problems.factors[offset:]
    is_transformed = problems.is_transformed[problem] != 0
    for i in range(width):
        temp[i] = sums[packed(i, i)] if math.isfinite(squares[i]) else math.nan
    precondition.factorise(sums, width, width, temp, lower, is_transformed, factor)
    drop_dependent(factor, width, squares, blocks.error, sums)
    if precondition.is_resolved(factor, width, temp, lower, is_transformed):
        return True
    precondition.set_preconditioner(factor, width, squares, lower)
    problems.is_transformed[problem] = 1
    return False


@helper
def complement(problem: int, blocks: Blocks, shared: Problems, fit: int, out: Floats) -> None:
    """Add a factorised problem's JᵀJ and Jᵀr for the shared parameters to `out`.

    The columns of its factor's trailing block stand in for the rows of J. Each is transformed as an
    engine would transform a row of problem `fit` of `shared`. An element that is only rounding is
    taken as 0, or a shared parameter that the own ones make redundant would seem to have an effect.
    """
    problems, squares, row = blocks.problems, blocks.squares[problem], blocks.temp[problem]
    width, count = problems.widths[problem], shared.widths[fit]
    own, factor = width - count, blocks.factors[problems.offsets[problem] :]
    for k in range(own, width):
        for i in range(own, width):
            value = factor[packed(i, k)] if i >= k else 0.0
            value = 1 / value if i == k and value != 0 else value
            row[i - own] = value if abs(value) > blocks.error * math.sqrt(squares[i]) else 0.0
        if shared.is_transformed[fit]:
            forward_substitute(shared.factors[shared.offsets[fit] :], row, row, count)
        for i in range(count):
            out[packed(count, i)] += factor[packed(width, k)] * row[i]
            for j in range(i + 1):
                out[packed(i, j)] += row[i] * row[j]
    for i in range(count):
        if not math.isfinite(squares[own + i]):
            out[packed(i, i)] = math.nan


@helper
def follow(factor: Floats, own: int, width: int, step: Floats) -> None:
    """Given the shared parameters' step in `step[own:width]`, put the own ones' answer before it.

    That is the step which keeps the model's gradient by the own parameters as it is.
    """
    for j in range(own):
        step[j] = 0
        for i in range(own, width):
            step[j] += factor[packed(i, j)] * step[i]
    back_substitute(factor, step, own)
