"""Selects, joins and rewrites forests where they are, by loops. All of it needs `with backend:`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.backends import forests
from ptxexpr.backends.gpu.device_program import round_up
from ptxexpr.calls.read_trees import matrix_on, nothing
from ptxexpr.frontend.check_prefix import OUT_OF_RANGE, TOO_FEW_VALUES, describe
from ptxexpr.frontend.to_prefix import DROPPED, UNLISTED
from ptxexpr.ir.program import LITERAL, NUMBER, VARIABLE
from ptxexpr.ir.trees import ORIGIN, Counts, Forest, Grammar, Trees
from ptxexpr.jit import faults
from ptxexpr.jit.loops import helper
from ptxexpr.runtime.backend import LocalBackend
from ptxexpr.util.strided import Array, Shape, View

_INT64, _DOUBLE = np.dtype(np.int64), np.dtype(np.float64)


class _Choice(NamedTuple):
    """Says which trees to copy, and where to."""

    indices: Any  # (trees, 1); or if that is empty, the range that the next two give
    first: int
    step: int
    offset: int  # of the copies in their forest
    labelled: bool  # whether the trees have an ORIGIN yet


def take(backend: LocalBackend, forest: Forest, chosen: range | Array, labelled: bool) -> Forest:
    """Copy the chosen trees. Only indices on a GPU may be out of range.

    Each copy's ORIGIN is its tree's if that is `labelled`, and else its tree's index.
    """
    if isinstance(chosen, range):
        count, step = len(chosen), chosen.step if len(chosen) > 1 else 0
        choice = _Choice(nothing(backend, _INT64), chosen.start, step, 0, labelled)
    else:
        count, choice = chosen.shape[0], _Choice(matrix_on(chosen, backend), 0, 0, 0, labelled)
    counts, width = None, forest.width
    if forest.counts and not isinstance(chosen, View):
        indices = np.arange(count) * choice.step + choice.first if type(chosen) is range else chosen
        counts = Counts(forest.counts.sizes[indices], forest.counts.numbers[indices])
        if 2 * (needed := round_up(int(counts.sizes.max(initial=1)))) < width:
            width = needed
    out = forests.allocate(backend, count, width, forest.trees.values.dtype)
    _run(backend, _take_one, (count, width), choice, forests.on(forest, backend), out)
    return forests.adopt(out, forest.grammar, counts)


def concatenate(backend: LocalBackend, parts: Sequence[Forest]) -> Forest:
    """Join forests that have the same macros."""
    count, width = sum(part.count for part in parts), max(part.width for part in parts)
    dtypes = [part.trees.values.dtype for part in parts]
    out = forests.allocate(backend, count, width, _DOUBLE if _DOUBLE in dtypes else dtypes[0])
    grammar, offset = parts[0].grammar, 0
    for part in parts:
        choice = _Choice(nothing(backend, _INT64), 0, 1, offset, False)
        _run(backend, _take_one, (part.count, part.width), choice, forests.on(part, backend), out)
        offset += part.count
        if not part.grammar.codes <= grammar.codes:
            grammar = Grammar.of(grammar.codes | part.grammar.codes, grammar.macros)
    known = [part.counts for part in parts if part.counts]
    counts = (
        Counts(*map(np.concatenate, zip(*known, strict=True))) if len(known) == len(parts) else None
    )
    return forests.adopt(out, grammar, counts)


def _take_one(item: int, choice: _Choice, trees: Trees, out: Trees, record: Any) -> None:
    index, count = float(choice.first + item * choice.step), len(trees.sizes)
    if len(choice.indices):
        index = float(choice.indices[item, 0])
    at = choice.offset + item
    if not -count <= index < count:
        describe(out, at, 1, OUT_OF_RANGE, (index, float(count), 0.0), -1.0)
        faults.report(record, faults.NO_SUCH_FORMULA, item, count)
        return
    tree = int(index) + count * (index < 0)
    _describe_as(
        out, at, trees, tree, trees.details[tree, ORIGIN] if choice.labelled else float(tree)
    )
    for node in range(_length(trees, tree)):
        out.codes[at, node], out.values[at, node] = (
            trees.codes[tree, node],
            trees.values[tree, node],
        )


def with_numbers(backend: LocalBackend, forest: Forest, params: Array) -> Forest:
    """Replace the NUMBERs by those of `params`, which is (1, k) or (trees, k)."""
    dtype = params.dtype if params.dtype == forest.trees.values.dtype else _DOUBLE
    out = forests.allocate(backend, forest.count, forest.width, dtype)
    given = matrix_on(params, backend), params.shape[1]
    _run(backend, _replace_one, out.codes.shape, *given, forests.on(forest, backend), out)
    return forests.adopt(out, forest.grammar, forest.counts)


def _replace_one(tree: int, params: Any, k: int, trees: Trees, out: Trees, record: Any) -> None:
    numbers, origin = trees.numbers[tree], trees.details[tree, ORIGIN]
    if numbers > k:
        details = float(numbers), float(k), 0.0
        describe(out, tree, trees.sizes[tree], TOO_FEW_VALUES, details, origin)
        faults.report(record, faults.TOO_FEW_PARAMETERS, tree, numbers)
        return
    _describe_as(out, tree, trees, tree, origin)
    row, column = min(tree, len(params) - 1), 0
    for node in range(_length(trees, tree)):
        code, value = trees.codes[tree, node], trees.values[tree, node]
        if code == NUMBER:
            value, column = float(params[row, column]), column + 1
        out.codes[tree, node], out.values[tree, node] = code, value


def numbers(backend: LocalBackend, forest: Forest, k: int) -> Array:
    """Gather each tree's NUMBERs, of which it has at most k: (trees, k), padded with 0."""
    out = backend.empty((forest.count, k), _DOUBLE)
    if k:
        trees = forests.on(forest, backend)
        forests.for_each_tree(backend, _gather_one, trees.codes.shape, trees, out, k)
    return out


def _gather_one(tree: int, trees: Trees, out: Any, k: int) -> None:
    column = 0
    for node in range(_length(trees, tree)):
        if trees.codes[tree, node] == NUMBER:
            out[tree, column], column = trees.values[tree, node], column + 1
    for padding in range(column, k):
        out[tree, padding] = 0.0


def widen(backend: LocalBackend, counts: Array, limit: int) -> Array:
    """Return `Trees.sizes` or `Trees.numbers` in int64, clipped to the range from 0 to `limit`."""
    out = backend.empty(counts.shape, _INT64)
    forests.for_each_tree(backend, _widen_one, (*counts.shape, 1), counts, limit, out)
    return out


def _widen_one(tree: int, counts: Any, limit: int, out: Any) -> None:
    out[tree] = min(max(counts[tree], 0), limit)


def to_prefix(
    backend: LocalBackend, forest: Forest, table: NDArray[np.int64], width: int
) -> tuple[Array, Array, Array]:
    """Do as `frontend.to_prefix.to_arrays`, given the caller's code for each opcode.

    A tree that is malformed, or that these arrays cannot hold, becomes the number NaN.
    """
    shape = forest.count, width
    codes, values = backend.empty(shape, _INT64), backend.empty(shape, _DOUBLE)
    out = codes, values, backend.empty(shape[:1], _INT64)
    inputs = forests.on(forest, backend), forests.table_on(table, backend), width
    _run(backend, _write_one, shape, *inputs, out)
    return out


def _write_one(tree: int, trees: Trees, table: Any, width: int, out: Any, record: Any) -> None:
    codes, values, lengths = out
    size, valid = 0, trees.numbers[tree] >= 0
    for node in range(_length(trees, tree)):
        code = trees.codes[tree, node]
        if table[code] == UNLISTED:
            faults.report(record, faults.UNLISTED_OPERATOR, tree, node)
            valid = False
        elif table[code] != DROPPED:
            if size < width:
                value = trees.values[tree, node] if code in (VARIABLE, LITERAL, NUMBER) else 0.0
                codes[tree, size], values[tree, size] = table[code], value
            size += 1
    if valid and size > width:
        faults.report(record, faults.TOO_LONG, tree, size)
    if not valid or size > width:
        codes[tree, 0], values[tree, 0], size = table[LITERAL], math.nan, 1
    lengths[tree] = size
    for padding in range(size, width):
        codes[tree, padding], values[tree, padding] = table[NUMBER], 0.0


def _run(backend: LocalBackend, function: Any, shape: Shape, *arguments: object) -> None:
    """Queue a loop whose last argument is the fault record."""
    forests.for_each_tree(backend, function, shape, *arguments, backend.fault_record())


@helper
def _length(trees: Trees, tree: int) -> int:
    """Return how many of a tree's nodes may be read."""
    return int(trees.sizes[tree] if trees.numbers[tree] >= 0 else 0)


@helper
def _describe_as(out: Trees, at: int, trees: Trees, tree: int, origin: float) -> None:
    details = trees.details[tree, 0], trees.details[tree, 1], trees.details[tree, 2]
    describe(out, at, trees.sizes[tree], trees.numbers[tree], details, origin)
