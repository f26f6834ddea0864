"""Keeps the small formulas from which regressions choose their terms and factors."""

from collections.abc import Iterator, Sequence

import numpy as np

import ptxexpr as px
from ptxexpr.ir.program import Floats
from ptxexpr.search.arrays import Trees
from ptxexpr.search.expressions import Free, Operators, in_use, join, take
from ptxexpr.search.policy import POLICY
from ptxexpr.search.problem import Language
from ptxexpr.search.units import Units

_CHEAP = "add", "sub", "mul", "div", "sqrt", "pow"  # any other operator costs two nodes
_PROBE_ROWS = 16
_GENERIC = 0.7319  # the value of an enumerated constant, at which no two formulas agree by chance


def applied(code: int, *operands: Trees) -> Trees:
    """Apply an operator to sets of trees that are equally many."""
    count, width = (
        len(operands[0].lengths),
        1 + sum(int(each.lengths.max(initial=0)) for each in operands),
    )
    codes, values = np.full((count, width), code, np.int8), np.zeros((count, width))
    lengths = np.ones(count, np.int32)
    for operand in operands:
        trees, places = np.nonzero(used := in_use(operand))
        where = trees, places + lengths[trees]
        codes[where], values[where] = operand.codes[used], operand.values[used]
        lengths += operand.lengths
    return Trees(codes, values, lengths)


def enumerated(language: Language, X: Floats, rng: np.random.Generator) -> Trees:
    """List the formulas of the columns and 1, the simplest first, and one for each function.

    The last level is a random part of those of its cost.
    """
    operators, grammar, width = language.operators, language.features, language.features.max_size
    X = Units.of(X, 30, rng).apply(X[:_PROBE_ROWS])
    mixture, seen = rng.normal(size=len(X)), np.empty(0, np.float32)
    levels = {1: operators.encode([*range(grammar.columns), 1.0], width)}
    room = POLICY.enumerated
    for cost in range(1, width + 1):
        if cost > 1:
            levels[cost] = join(
                [take(levels[1], np.s_[:0]), *_level(operators, levels, cost, room, rng)], width
            )
            room -= len(levels[cost].lengths)
        with np.errstate(all="ignore"):
            values = px.evaluate(grammar.read(levels[cost]), X, device="cpu")
            keys = (np.arcsinh(values) @ mixture).astype(np.float32)
            is_kept = np.isfinite(keys) & (np.ptp(values, axis=1) > 1e-9 * np.abs(values[:, 0]))
        firsts = np.zeros(len(keys), bool)
        firsts[np.unique(keys, return_index=True)[1]] = True
        if cost > 1:
            levels[cost] = take(levels[cost], is_kept & firsts & ~np.isin(keys, seen))
        seen = np.concatenate([seen, keys])
        if room <= 0:
            break
    return join(list(levels.values()), width)


def _level(
    operators: Operators, levels: dict[int, Trees], cost: int, room: int, rng: np.random.Generator
) -> Iterator[Trees]:
    """Yield the formulas of one cost, or about `room` of them. Squaring costs as one node does."""
    recipes: list[tuple[int, list[Trees]]] = []
    for code, (tag, arity) in enumerate(zip(operators.tags, operators.arities, strict=True)):
        rest = cost - (1 if tag in _CHEAP else 2)
        if tag == "mul" and cost == 2:
            recipes.append((code, [operators.encode([Free(_GENERIC)]), levels[1]]))
        elif tag == "pow":
            recipes.append((code, [levels[rest], operators.encode([2.0])]))
        elif arity == 1 and rest:
            recipes.append((code, [levels[rest]]))
        elif arity == 2:
            last = rest // 2 if tag in ("add", "sub", "mul") else rest - 1
            recipes += [(code, [levels[left], levels[rest - left]]) for left in range(1, last + 1)]
    shapes = [[len(each.lengths) for each in operands] for _, operands in recipes]
    share = min(1, room / max(sum(int(np.prod(shape)) for shape in shapes), 1))
    for (code, operands), shape in zip(recipes, shapes, strict=True):
        if count := int(np.prod(shape)):
            chosen = np.unravel_index(
                rng.choice(count, int(np.ceil(share * count)), replace=False), shape
            )
            yield applied(code, *map(take, operands, chosen))


class Features:
    """Draws each generation's features: the simplest ones, and variations on those that served."""

    def __init__(self, language: Language, simplest: Trees, rng: np.random.Generator) -> None:
        self._grammar, self._operators = language.features, language.operators
        self._simplest, self._rng, self._width = simplest, rng, self._grammar.max_size
        self._useful = take(simplest, np.s_[: self._grammar.columns])

    def served(self, trees: Trees) -> None:
        self._useful = take(
            join([trees, self._useful], self._width), np.s_[: POLICY.useful_features]
        )

    def draw(self, elite: Trees) -> Trees:
        rng, count, simplest = self._rng, POLICY.features, self._simplest
        parts = self._operators.subtrees(elite, *np.nonzero((elite.codes >= 0) & in_use(elite)))
        parts = take(parts, rng.permutation(len(parts.lengths))[: POLICY.useful_features])
        parents = join([self._useful, parts], self._width)

        def some(trees: Trees, share: float, stop: int | None = None) -> Trees:
            return take(trees, rng.integers(stop or len(trees.lengths), size=int(share * count)))

        children = self._grammar.breed(
            parents, *rng.integers(len(parents.lengths), size=(2, int(0.25 * count))), seed=rng
        )
        products: Sequence[Trees] = [
            applied(
                self._operators.codes[tag],
                some(parents, 0.07),
                some(simplest, 0.07, self._grammar.columns),
            )
            for tag in ("mul", "div")
            if tag in self._operators
        ]
        first = take(simplest, np.s_[: int(0.3 * count)])
        others = self._with_constants(some(simplest, 0.25), 0.6)
        return join(
            [self._with_constants(first, 0.3), parents, children, *products, others], self._width
        )

    def _with_constants(self, trees: Trees, share: float) -> Trees:
        """Draw new values for the enumerated constants, and for a share of the 1s."""
        rng, (codes, values, lengths) = self._rng, trees
        is_one = (codes == px.FIXED) & (values == 1) & (rng.random(len(lengths)) < share)[:, None]
        where, values = is_one | (values == _GENERIC), values.copy()
        count = np.count_nonzero(where)
        values[where] = rng.lognormal(0, 1.3, count) * rng.choice([-1, 1], count)
        return Trees(np.where(is_one, np.int8(px.CONSTANT), codes), values, lengths)
