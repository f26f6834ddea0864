"""Chooses among trees by their losses, of which lower is better and NaN is the worst.

Each function runs where its arrays are, gives a result whose shape does not depend on their
contents, and never waits. The CPU and a GPU give the same result.
"""

import math
from typing import Any, Literal, NamedTuple

import numpy as np

from ptxexpr import options
from ptxexpr.errors import DataError, OptionError
from ptxexpr.jit.loops import atomic_add, helper
from ptxexpr.search.arrays import Trees, block, labelled
from ptxexpr.search.draws import Seed, below, item_key, key_for, mix, uniform
from ptxexpr.util.scalars import is_real, to_float

_TOURNAMENT, _LEXICASE = range(2, 4)  # the purposes of keys
_MAX_WORKSPACE_BYTES = 64 * 2**20  # of one launch of lexicase selection
_WORD_BITS = 30  # of a set of formulas, so that a word is a positive int32
_PARTS = 256  # of the trees, in each of which one thread looks for the best


def tournament(
    losses: object,
    count: int,
    *,
    size: int = 4,
    lengths: object = None,
    parsimony: float = 0.0,
    seed: Seed = None,
    stream: object = None,
) -> Any:
    """Return the indices of `count` winners, each the best of `size` trees drawn at random.

    With `lengths`, each node adds the share `parsimony` of a loss's magnitude to it, and the
    shorter tree wins a tie.
    """
    count, size = options.check_count(count, "count"), options.check_count(size, "size")
    if not size:
        raise OptionError("a tournament's size must be at least 1")
    if _check_number(parsimony, "parsimony") and lengths is None:
        raise OptionError("parsimony needs the trees' lengths")
    given = {"losses": losses, "lengths": np.empty(0, np.int32) if lengths is None else lengths}
    with block(given, stream) as call:
        trees = call.shape("losses" if lengths is None else "lengths", 1)[0]
        _check_some(trees, count)
        rule = call.losses(trees), call.indices("lengths"), to_float(parsimony)
        out = call.empty("i4", count)
        call.run(_hold_tournament, count, 4 * size, rule, size, key_for(seed, _TOURNAMENT), out)
        return call.give(out)


def _hold_tournament(item: int, rule: Any, size: int, key: Any, out: Any) -> None:
    losses, lengths, parsimony = rule
    own, least, shortest = item_key(key, item), math.inf, math.inf
    for entrant in range(size):
        tree = below(own, entrant, len(losses))
        loss, length = _loss(losses, tree), float(lengths[tree, 0]) if len(lengths) else 0.0
        if math.isfinite(loss):
            loss += abs(loss) * parsimony * length
        if entrant == 0 or loss < least or (loss == least and length < shortest):
            out[item], least, shortest = tree, loss, length


def lexicase(
    errors: object,
    count: int,
    *,
    epsilon: float | None = None,
    seed: Seed = None,
    stream: object = None,
) -> Any:
    """Return the indices of `count` trees chosen by epsilon-lexicase selection.

    Each choice takes the rows in a random order. At each it keeps those of the remaining trees
    whose error is within epsilon of their best, until one is left or the rows end.

    Args:
        errors: (trees, rows), as `score(..., by_row=True)` gives them.
        epsilon: By default each row's median absolute deviation, among its finite errors. Of an
            even count the median is the upper one.
    """
    count = options.check_count(count, "count")
    margin = -1.0 if epsilon is None else _check_number(epsilon, "epsilon")
    with block({"errors": errors}, stream) as call:
        trees, rows = call.shape("errors", 2)
        _check_some(trees, count)
        out, words = call.empty("i4", count), -(-trees // _WORD_BITS)
        if count:
            cases = call.empty("f8", rows, trees), call.empty("f8", rows)
            call.run(_prepare_row, rows, 8 * trees, call.matrix("errors"), margin, *cases)
            step = min(max(_MAX_WORKSPACE_BYTES // (4 * (words + rows)), 1), count)
            memory = call.empty("i4", step, words), call.empty("i4", step, max(rows, 1))
            key = key_for(seed, _LEXICASE)
            for first in range(0, count, step):
                items = min(step, count - first)
                call.run(_choose_one, items, 2 * trees, first, trees, cases, memory, key, out)
        return call.give(out)


def _prepare_row(row: int, errors: Any, margin: float, by_row: Any, epsilons: Any) -> None:
    """Find a row's epsilon, and lay its errors side by side."""
    own, finite = by_row[row], 0
    for tree in range(len(errors) if margin < 0 else 0):
        if math.isfinite(errors[tree, row]):
            own[finite], finite = float(errors[tree, row]), finite + 1
    epsilons[row] = max(margin, 0.0)
    if finite:
        median = _median(own, finite)
        for at in range(finite):
            own[at] = abs(own[at] - median)
        epsilons[row] = _median(own, finite)
    for tree in range(len(errors)):
        error = float(errors[tree, row])
        own[tree] = error if error == error else math.inf


@helper
def _median(values: Any, count: int) -> float:
    """Return the upper median, by Hoare's selection, which reorders the values."""
    low, high, middle = 0, count - 1, count // 2
    while low < high:
        pivot, left, right = values[middle], low, high
        while left <= right:
            while values[left] < pivot:
                left += 1
            while pivot < values[right]:
                right -= 1
            if left <= right:
                values[left], values[right] = values[right], values[left]
                left, right = left + 1, right - 1
        low, high = left if right < middle else low, right if middle < left else high
    return float(values[middle])


def _choose_one(
    item: int, first: int, trees: int, cases: Any, memory: Any, key: Any, out: Any
) -> None:
    (by_row, epsilons), own = cases, item_key(key, first + item)
    pool, order, rows = memory[0][item], memory[1][item], len(epsilons)
    words, left = (trees + _WORD_BITS - 1) // _WORD_BITS, trees
    for word in range(words):
        pool[word] = (1 << min(trees - word * _WORD_BITS, _WORD_BITS)) - 1
    for row in range(rows):
        order[row] = row
    for step in range(rows):
        if left == 1:
            break
        other = step + below(own, step + 1, rows - step)
        row, order[other] = order[other], order[step]
        left = _filter(pool, words, by_row[row], epsilons[row])
    skipped = below(own, 0, left)
    for word in range(words):
        bits, tree = pool[word], word * _WORD_BITS
        while bits:
            if bits & 1:
                if skipped == 0:
                    out[first + item] = tree
                skipped -= 1
            bits, tree = bits >> 1, tree + 1


@helper
def _filter(pool: Any, words: int, errors: Any, epsilon: float) -> int:
    """Keep the trees whose error is within epsilon of the pool's least, and count them."""
    least, left = math.inf, 0
    for word in range(words):
        bits, tree = pool[word], word * _WORD_BITS
        while bits:
            least = min(least, errors[tree] if bits & 1 else math.inf)
            bits, tree = bits >> 1, tree + 1
    limit = max(least, least + epsilon)  # which is the first if that sum is NaN
    for word in range(words):
        bits, tree, bit, kept = pool[word], word * _WORD_BITS, 1, 0
        while bits:
            stays = bits & 1 & (errors[tree] <= limit)
            kept, left = kept + bit * stays, left + stays
            bits, tree, bit = bits >> 1, tree + 1, bit * 2
        pool[word] = kept
    return left


class _Buckets(NamedTuple):
    """Is a hash table with a bucket for each tree, which a counting sort fills."""

    of_tree: Any
    rank: Any  # of each tree within its bucket
    sizes: Any  # with one more element, which counts the members that have been placed
    starts: Any
    members: Any


def drop_duplicates(
    trees: Trees, losses: object, *, by: Literal["nodes", "loss"] = "nodes", stream: object = None
) -> Any:
    """Return the losses, with +inf for each tree that repeats another, so that none is selected.

    Args:
        by: "nodes" keeps the first of trees that are the same, node for node. "loss" also finds
            other spellings of a function: of trees whose losses are equal in float32, it keeps the
            first of the shortest.
    """
    if not (isinstance(by, str) and by in ("nodes", "loss")):
        raise OptionError(f"by must be 'nodes' or 'loss', not {by!r}")
    with block(labelled(trees) | {"losses": losses}, stream) as call:
        count, width = (given := call.trees()).codes.shape
        inputs = given, call.losses(count), width if by == "nodes" else 0
        table = _Buckets(*(call.empty("i4", count + 1) for _ in _Buckets._fields))
        call.run(_clear_bucket, count + 1, 1, table)
        call.run(_enter_tree, count, width, inputs, table)
        call.run(_place_bucket, count, 1, table)
        call.run(_place_tree, count, 1, table)
        call.run(_drop_repeat, count, width, inputs, table, out := call.empty("f8", count))
        return call.give(out)


def _clear_bucket(bucket: int, table: _Buckets) -> None:
    table.sizes[bucket] = 0


def _enter_tree(tree: int, inputs: Any, table: _Buckets) -> None:
    trees, losses, width = inputs
    total = 0.0 if width else float(np.float32(_loss(losses, tree)))
    for node in range(_length(trees, tree, width)):
        code = trees.codes[tree, node]
        total += uniform(node, 1) * code + (
            uniform(node, 2) * trees.values[tree, node] if code < 0 else 0.0
        )
    root = math.sqrt(math.sqrt(math.sqrt(abs(total)))) if math.isfinite(total) else 0.0
    bucket = below(mix(int(root / (1 + root) * 2e9)), 0, len(losses))
    table.of_tree[tree], table.rank[tree] = bucket, atomic_add(table.sizes, bucket, 1)


def _place_bucket(bucket: int, table: _Buckets) -> None:
    table.starts[bucket] = atomic_add(table.sizes, len(table.sizes) - 1, table.sizes[bucket])


def _place_tree(tree: int, table: _Buckets) -> None:
    table.members[table.starts[table.of_tree[tree]] + table.rank[tree]] = tree


def _drop_repeat(tree: int, inputs: Any, table: _Buckets, out: Any) -> None:
    bucket, loss = table.of_tree[tree], _loss(inputs[1], tree)
    at, stop = table.starts[bucket], table.starts[bucket] + table.sizes[bucket]
    while at < stop and loss < math.inf:
        if _repeats(tree, table.members[at], inputs):
            loss = math.inf
        at += 1
    out[tree] = loss


@helper
def _repeats(tree: int, other: int, inputs: Any) -> bool:
    """Tell whether the other tree is the same as this one, and is the one to keep."""
    trees, losses, width = inputs
    ours, theirs = trees.lengths[tree, 0], trees.lengths[other, 0]
    if not width:
        loss = np.float32(_loss(losses, tree))
        is_equal = math.isfinite(loss) and loss == np.float32(_loss(losses, other))
        return is_equal and (theirs < ours or (theirs == ours and other < tree))
    if other >= tree or ours != theirs:
        return False
    for node in range(_length(trees, tree, width)):
        code = trees.codes[tree, node]
        if code != trees.codes[other, node]:
            return False
        if code < 0 and trees.values[tree, node] != trees.values[other, node]:
            return False
    return True


def pareto_front(trees: Trees, losses: object, *, stream: object = None) -> Any:
    """For each size from 0 to the arrays' width, return the index of its first best tree.

    That is -1 unless the tree's loss is finite, and lower than that of every shorter one.
    """
    with block(labelled(trees) | {"losses": losses}, stream) as call:
        count, width = (given := call.trees()).codes.shape
        inputs, out = (given, call.losses(count), width), call.empty("i4", width + 1)
        best = call.empty("i4", _PARTS, width + 1)
        call.run(_best_of_part, _PARTS, count // _PARTS + width, inputs, best)
        call.run(_best_of_size, width + 1, _PARTS, inputs[1], best, out)
        call.run(_drop_dominated, 1, width, inputs[1], out)
        return call.give(out)


def _best_of_part(part: int, inputs: Any, best: Any) -> None:
    (trees, losses, width), share = inputs, (len(inputs[1]) + _PARTS - 1) // _PARTS
    for size in range(width + 1):
        best[part, size] = -1
    for tree in range(part * share, min((part + 1) * share, len(losses))):
        size = _length(trees, tree, width)
        if size and _beats(losses, tree, best[part, size]):
            best[part, size] = tree


def _best_of_size(size: int, losses: Any, best: Any, out: Any) -> None:
    winner = -1
    for part in range(_PARTS):
        if _beats(losses, best[part, size], winner):
            winner = best[part, size]
    out[size] = winner


def _drop_dominated(item: int, losses: Any, out: Any) -> None:
    winner = -1
    for size in range(len(out)):
        if _beats(losses, out[size], winner):
            winner = out[size]
        else:
            out[size] = -1


@helper
def _beats(losses: Any, tree: int, other: int) -> bool:
    """Tell whether a tree has a finite loss, and a lower one. Either index may be -1, for none."""
    if tree < 0 or not math.isfinite(losses[tree, 0]):
        return False
    return bool(other < 0 or losses[tree, 0] < losses[other, 0])


@helper
def _loss(losses: Any, tree: int) -> float:
    loss = float(losses[tree, 0])
    return loss if loss == loss else math.inf


@helper
def _length(trees: Trees, tree: int, width: int) -> int:
    """Return a tree's length, or 0 if its arrays cannot hold that."""
    length = float(trees.lengths[tree, 0])
    return int(length) if 0 <= length <= width else 0


def _check_number(value: object, keyword: str) -> float:
    if not (is_real(value) and 0 <= (number := to_float(value)) < math.inf):
        raise OptionError(f"{keyword} must be a finite number of 0 or more, not {value!r}")
    return number


def _check_some(trees: int, count: int) -> None:
    if count and not trees:
        raise DataError("there are no trees to select from")
