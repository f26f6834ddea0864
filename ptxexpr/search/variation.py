"""The loops that make trees: at random, by crossover and by mutation. A thread makes one tree.

Every change is a splice. A child is its parent up to a cut, a new subtree, and the parent's rest.
"""

import math
from typing import Any, NamedTuple

from ptxexpr.frontend.check_prefix import CONSTANT_CODE, FIXED_CODE, VARIABLE_CODE
from ptxexpr.jit import faults
from ptxexpr.jit.loops import helper
from ptxexpr.search.arrays import Trees
from ptxexpr.search.draws import bell, below, choose, item_key, mix, uniform

KINDS = "crossover", "subtree", "insert", "delete", "point", "constant", "copy"
_CROSSOVER, _SUBTREE, _INSERT, _DELETE, _POINT, _CONSTANT, _COPY = range(len(KINDS))
MAX_ARITY = 3
_MAX_OPEN = 60  # operands that a growing tree may lack, each of which has a bit in one integer
_MAX_NEW_NODES = 7  # of a mutation's random subtree
_SQUARES = 0.6  # the share of new powers whose exponent is a fixed 2


class Symbols(NamedTuple):
    """Holds what a grammar's trees are made of."""

    arities: Any  # by code, from FIXED_CODE up
    odds: Any  # (MAX_ARITY, operators): running sums of the odds of the operators of each arity
    power: int  # the code of "pow", whose new exponents are numbers; or a code that none has
    columns: int
    constants: float  # the share of new leaves that are numbers
    max_size: int


class Matings(NamedTuple):
    """Says what becomes of each child. The first three are columns of indices."""

    elite: Any  # of trees that are copied to the first children, unless they are negative
    parents: Any
    mates: Any  # the donors for crossover
    odds: Any  # running sums over KINDS


def grow_one(tree: int, symbols: Symbols, sizes: Any, key: Any, out: Trees) -> None:
    """Make a random tree, whose size is drawn from between `sizes`."""
    own, row = item_key(key, tree), (out.codes[tree], out.values[tree])
    size = sizes[0] + below(own, 0, sizes[1] - sizes[0] + 1)
    _close(out, tree, _grow(symbols, own, size, row, 0), symbols.max_size)


def breed_one(
    child: int, trees: Trees, matings: Matings, symbols: Symbols, key: Any, out: Trees, record: Any
) -> None:
    """Make a child. It is the number NaN if an index or a tree is bad, which is reported."""
    own, row = item_key(key, child), (out.codes[child], out.values[child])
    kind, index = choose(own, 0, matings.odds, len(matings.odds)), float(matings.parents[child, 0])
    if child < len(matings.elite) and matings.elite[child, 0] >= 0:
        kind, index = _COPY, float(matings.elite[child, 0])
    parent, size = _find(trees, index, symbols, child, record)
    mate, mate_size = parent, size
    if kind == _CROSSOVER:
        mate, mate_size = _find(trees, float(matings.mates[child, 0]), symbols, child, record)
    if size == 0 or mate_size == 0:
        out.codes[child, 0], out.values[child, 0] = FIXED_CODE, math.nan
        _close(out, child, 1, symbols.max_size)
        return
    host, donor = (
        (trees.codes[parent], trees.values[parent]),
        (trees.codes[mate], trees.values[mate]),
    )

    cut = _pick(host[0], size, own, 1)
    while kind == _DELETE and cut > 0 and host[0][cut] < 0:
        cut -= 1
    end = subtree_end(host[0], cut, symbols.arities)
    room, at = symbols.max_size - size + end - cut, _copy(host, 0, cut, row, 0)
    if kind == _INSERT:
        at = _insert(symbols, own, host, (cut, end), room, row)
    elif kind == _SUBTREE:
        at = _grow(symbols, own, 1 + below(own, 2, min(room, _MAX_NEW_NODES)), row, cut)
    else:
        start = cut
        if kind == _CROSSOVER:
            start = _pick(donor[0], mate_size, own, 2)
        elif kind == _DELETE and end - cut > 1:
            start = cut + 1 + _pick(host[0][cut + 1 :], end - cut - 1, own, 2)
        stop = subtree_end(donor[0], start, symbols.arities)
        while stop - start > room:  # so take its first operand
            start += 1
            stop = subtree_end(donor[0], start, symbols.arities)
        at = _copy(donor, start, stop, row, cut)
    size = _copy(host, end, size, row, at)
    if kind == _POINT:
        _replace_node(symbols, own, row, cut)
    elif kind == _CONSTANT:
        _perturb(own, row, size)
    _close(out, child, size, symbols.max_size)


@helper
def subtree_end(codes: Any, start: int, arities: Any) -> int:
    """Return the place after the subtree that begins at `start`, in a well-formed tree."""
    missing = 1
    while missing:
        missing, start = missing + arities[codes[start] - FIXED_CODE] - 1, start + 1
    return start


@helper
def _find(trees: Trees, index: float, symbols: Symbols, child: int, record: Any) -> tuple[int, int]:
    """Return the tree at an index, and its size. That is 0 if either is bad."""
    count = len(trees.lengths)
    if not 0 <= index < count:
        faults.report(record, faults.NO_SUCH_FORMULA, child, count)
        return 0, 0
    tree = int(index)
    length, missing, size = float(trees.lengths[tree, 0]), 1, 0
    while missing > 0 and size < length <= symbols.max_size:
        code = trees.codes[tree, size]
        if not FIXED_CODE <= code < len(symbols.arities) + FIXED_CODE:
            break
        missing, size = missing + symbols.arities[code - FIXED_CODE] - 1, size + 1
    if missing or size != length:
        faults.report(record, faults.NOT_OF_GRAMMAR, tree, symbols.max_size)
        return 0, 0
    return tree, size


@helper
def _pick(codes: Any, size: int, key: int, counter: int) -> int:
    """Draw a node. A fixed number, which is usually an exponent, yields to the node before it."""
    node = below(key, counter, size)
    return node - (node > 0 and codes[node] == FIXED_CODE)


@helper
def _copy(source: Any, start: int, stop: int, row: Any, at: int) -> int:
    """Copy a range of nodes to `at`, and return the place after them."""
    for node in range(start, stop):
        row[0][at], row[1][at] = source[0][node], float(source[1][node])
        at += 1
    return at


@helper
def _close(out: Trees, tree: int, size: int, width: int) -> None:
    out.lengths[tree] = size
    for node in range(size, width):
        out.codes[tree, node], out.values[tree, node] = CONSTANT_CODE, 0.0


@helper
def _grow(symbols: Symbols, key: int, size: int, row: Any, at: int) -> int:
    """Write a random subtree at `at`, of `size` nodes if the arities allow. Return its end."""
    missing, left, exponents = 1, size, key & 0  # a bit for each missing operand, the next lowest
    while missing:
        own, is_exponent = mix(key + at + 1), exponents & 1
        missing, left, exponents = missing - 1, left - 1, exponents >> 1
        code, most = VARIABLE_CODE, min(left - missing, _MAX_OPEN - missing)
        if not is_exponent and (missing == 0 or uniform(own, 0) * (left + 1) < most * 0.7):
            code = _operator(symbols, own, 1, most)
        if code < 0:
            _write_leaf(symbols, own, is_exponent != 0, row, at)
        else:
            row[0][at], row[1][at], arity = code, 0.0, symbols.arities[code - FIXED_CODE]
            missing, exponents = missing + arity, exponents << arity | 2 * (code == symbols.power)
        at += 1
    return at


@helper
def _operator(symbols: Symbols, key: int, least: int, most: int) -> int:
    """Draw an operator with an arity in this range, or return VARIABLE_CODE if there is none."""
    count, total, arity = len(symbols.arities) + FIXED_CODE, 0.0, 0
    for each in range(least, min(most, MAX_ARITY) + 1):
        odds = symbols.odds[each - 1, count - 1]
        total += odds
        if uniform(key, 8 + each) * total < odds:
            arity = each
    return choose(key, 8, symbols.odds[arity - 1], count) if arity else VARIABLE_CODE


@helper
def _write_leaf(symbols: Symbols, key: int, is_exponent: bool, row: Any, at: int) -> None:
    draw = uniform(key, 4)
    if is_exponent and draw < _SQUARES:
        row[0][at], row[1][at] = FIXED_CODE, 2.0
    elif is_exponent or draw < symbols.constants:
        scale = 1.0 if is_exponent or uniform(key, 5) < 0.8 else 4.0
        row[0][at], row[1][at] = CONSTANT_CODE, 1 + scale * bell(key, 6)
    else:
        row[0][at], row[1][at] = VARIABLE_CODE, float(below(key, 5, symbols.columns))


@helper
def _insert(symbols: Symbols, key: int, host: Any, span: Any, room: int, row: Any) -> int:
    """Make a subtree an operand of a new operator, if there is room. Return the end of that."""
    cut, end = span
    spare = room - (end - cut)
    code = _operator(symbols, key, 1, spare)
    if code < 0:
        return _copy(host, cut, end, row, cut)
    row[0][cut], row[1][cut], arity = code, 0.0, symbols.arities[code - FIXED_CODE]
    at, spare = cut + 1, spare - arity
    kept = 0 if code == symbols.power else below(key, 2, arity)
    for operand in range(arity):
        if operand == kept:
            at = _copy(host, cut, end, row, at)
        elif code == symbols.power:
            _write_leaf(symbols, key, True, row, at)
            at += 1
        else:
            extra = min(max(below(key, 12 + operand, 7) - 3, 0), spare)
            at, spare = _grow(symbols, key, 1 + extra, row, at), spare - extra
    return int(at)


@helper
def _replace_node(symbols: Symbols, key: int, row: Any, at: int) -> None:
    """Draw another node of the same arity."""
    arity = symbols.arities[row[0][at] - FIXED_CODE]
    if arity == 0:
        _write_leaf(symbols, key, False, row, at)
    else:
        code = _operator(symbols, key, arity, arity)
        if code >= 0:  # or else all operators of that arity have odds of 0
            row[0][at] = code


@helper
def _perturb(key: int, row: Any, size: int) -> None:
    """Move one constant by about its own size, or by a tenth of that."""
    chosen, count = -1, 0
    for node in range(size):
        if row[0][node] == CONSTANT_CODE:
            count += 1
            if below(key, 16 + node, count) == 0:
                chosen = node
    if chosen >= 0:
        value, scale = float(row[1][chosen]), 1.0 if uniform(key, 2) < 0.5 else 0.1
        row[1][chosen] = value + scale * bell(key, 3) * (abs(value) if value != 0 else 1.0)
