"""The building blocks, against plain Python on nested lists, on the CPU and on a GPU."""

import collections
import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ptxexpr as px
from ptxexpr.search import (
    Grammar,
    Trees,
    drop_duplicates,
    lexicase,
    pareto_front,
    selection,
    tournament,
)
from tests.foreign import Foreign

ARITIES = {"add": 2, "mul": 2, "pow": 2, "sin": 1, "exp": 1, "where": 3}
GRAMMAR = Grammar(ARITIES.keys(), 3, max_size=15)
TREES = GRAMMAR.random(300, sizes=(1, 15), seed=0)
RNG = np.random.default_rng(0)
PARENTS, MATES = RNG.integers(300, size=(2, 600))
LOSSES = RNG.choice([*RNG.uniform(1, 2, 60), np.inf, np.nan], 300)


def nested(trees):
    """Parse each tree, and fail unless it is whole."""

    def parse(nodes):
        code, value = next(nodes)
        operands = [parse(nodes) for _ in range([*ARITIES.values()][code] if code >= 0 else 0)]
        return (code if code >= 0 else (code, value)), *operands

    parsed = []
    for codes, values, length in zip(*(array.tolist() for array in trees), strict=True):
        parsed.append(parse(nodes := zip(codes[:length], values, strict=False)))
        assert next(nodes, None) is None
    return parsed


def subtrees(tree):
    return [tree, *(part for operand in tree[1:] for part in subtrees(operand))]


def splices(parent, child):
    """Yield each pair of subtrees whose exchange would turn the parent into the child."""
    yield parent, child
    if parent[0] == child[0]:
        for i in range(1, len(parent)):
            if parent[:i] + parent[i + 1 :] == child[:i] + child[i + 1 :]:
                yield from splices(parent[i], child[i])


def test_random_trees_have_the_sizes_and_the_odds_that_were_asked_for():
    assert len(nested(TREES)) == 300
    grammar = Grammar({"add": 3, "mul": 1, "div": 0, "sin": 1}, 4, constants=0.1)
    codes, values, lengths = grammar.random(20_000, sizes=(5, 24), seed=1)
    assert_allclose(np.bincount(lengths)[5:], np.full(20, 1000), rtol=0.12)
    used = np.arange(30) < lengths[:, None]
    counts = collections.Counter(codes[used].tolist())
    assert counts[2] == 0 and counts[0] / counts[1] == pytest.approx(3, rel=0.03)
    assert counts[px.VARIABLE] / counts[px.CONSTANT] == pytest.approx(9, rel=0.03)
    columns = np.bincount(values[codes == px.VARIABLE].astype(int))
    assert_allclose(columns, np.full(4, columns.mean()), rtol=0.03)
    assert set(Grammar(["add"], 1).random(99, sizes=(4, 4)).lengths) == {3}


def test_a_new_exponent_is_a_number():
    powers = [part for tree in nested(TREES) for part in subtrees(tree) if part[0] == 2]
    assert {power[2][0][0] for power in powers} == {px.CONSTANT, px.FIXED}


RULES = {
    "crossover": lambda old, new, mate: new in subtrees(mate),
    "subtree": lambda old, new, mate: len(subtrees(new)) <= 7,
    "insert": lambda old, new, mate: old in new[1:],
    "delete": lambda old, new, mate: new in subtrees(old)[1:],
    "point": lambda old, new, mate: old[1:] == new[1:],
    "constant": lambda old, new, mate: len(old) == 1 and old[0][0] == new[0][0] == px.CONSTANT,
}


@pytest.mark.parametrize("kind", RULES)
def test_each_kind_of_change(kind):
    children = GRAMMAR.breed(TREES, PARENTS, MATES, odds={kind: 1}, seed=2)
    trees, changed = nested(TREES), 0
    for parent, mate, child in zip(PARENTS, MATES, nested(children), strict=True):
        if child != trees[parent]:
            changed += 1
            assert any(RULES[kind](*pair, trees[mate]) for pair in splices(trees[parent], child))
    assert changed > 250 and not GRAMMAR.read(children).errors


def test_copies_and_the_elite():
    trees = nested(TREES)
    copies = GRAMMAR.mutate(TREES, PARENTS, odds={"copy": 1})
    assert nested(copies) == [trees[i] for i in PARENTS]
    plain = nested(GRAMMAR.breed(TREES, PARENTS, MATES, seed=3))
    kept = nested(GRAMMAR.breed(TREES, PARENTS, MATES, elite=[7, -1, 9], seed=3))
    assert kept == [trees[7], plain[1], trees[9], *plain[3:]]


def test_seeds():
    def children(seed):
        return nested(GRAMMAR.crossover(TREES, PARENTS, MATES, seed=seed))

    rng = np.random.default_rng(4)
    assert children(4) == children(4) != children(5)
    assert children(np.random.default_rng(4)) == children(rng) != children(rng)
    assert children(None) != children(None)


def test_a_tournament_favours_each_rank_as_the_theory_says():
    losses, count = np.array([3, 0, np.nan, 1, 2]), 200_000
    worse = 5 - np.array([3, 0, 4, 1, 2])
    shares = np.bincount(tournament(losses, count, size=3, seed=0)) / count
    assert_allclose(shares, (worse**3 - (worse - 1) ** 3) / 125, atol=0.004)
    for parsimony, winner in (0, 1), (0.1, 2):
        options = {"lengths": [9, 8, 2], "parsimony": parsimony, "size": 99, "seed": 0}
        assert set(tournament([1, 1, 1.2], 50, **options)) == {winner}


@pytest.mark.parametrize("epsilon", [None, 0, 1.5])
def test_lexicase_chooses_as_often_as_over_every_order_of_the_rows(epsilon, monkeypatch):
    errors = np.random.default_rng(1).integers(0, 9, (67, 4)).astype("f4")
    errors[5, 0], errors[6], errors[66] = np.nan, np.inf, [0, 0, 8, 1]
    clean, expected = np.nan_to_num(errors, nan=np.inf, posinf=np.inf), np.zeros(67)
    for order in itertools.permutations(clean.T):
        pool = np.arange(67)
        for row in order:
            finite = np.sort(row[np.isfinite(row)])
            deviation = np.sort(abs(finite - finite[len(finite) // 2]))[len(finite) // 2]
            pool = pool[row[pool] <= row[pool].min() + (deviation if epsilon is None else epsilon)]
        expected[pool] += 1 / len(pool) / math.factorial(4)
    chosen = lexicase(errors, 100_000, epsilon=epsilon, seed=0)
    shares = np.bincount(chosen, minlength=67) / len(chosen)
    assert_allclose(shares, expected, atol=0.005)
    assert_array_equal(shares > 0, expected > 0)
    monkeypatch.setattr(selection, "_MAX_WORKSPACE_BYTES", 200)
    assert_array_equal(lexicase(errors, 50, epsilon=epsilon, seed=0), chosen[:50])


def test_lexicase_with_errors_that_overflow():
    errors = [[-np.inf, np.nan], [1e308, np.inf], [-1e308, np.inf], [-1e308, np.inf], [1e308, 1]]
    assert set(lexicase(errors, 99, seed=0)) == {0, 4}


def test_duplicates():
    trees = Trees(*(array[PARENTS[:300]] for array in TREES))
    parsed, losses = nested(trees), np.nan_to_num(LOSSES, nan=np.inf, posinf=np.inf)
    firsts = np.array([parsed.index(tree) for tree in parsed])
    expected = np.where(firsts == np.arange(300), losses, np.inf)
    trees.values[trees.codes >= 0] = RNG.random((trees.codes >= 0).sum())  # which means nothing
    assert_array_equal(drop_duplicates(trees, LOSSES), expected)

    best = {losses[i]: i for i in sorted(range(300), key=lambda i: (-trees.lengths[i], -i))}
    expected = [loss if best[loss] == i else np.inf for i, loss in enumerate(losses)]
    assert_array_equal(drop_duplicates(trees, LOSSES, by="loss"), expected)


def test_the_front():
    losses, expected, least = LOSSES / TREES.lengths**0.1, [], np.inf
    for size in range(16):
        better = [i for i in range(300) if TREES.lengths[i] == size and losses[i] < least]
        expected.append(min(better, key=losses.__getitem__, default=-1))
        least = losses[expected[-1]] if better else least
    assert 3 < np.count_nonzero(np.array(expected) >= 0) < 15
    assert_array_equal(pareto_front(TREES, losses), expected)


def generation(trees, losses, errors):
    parents, mates = tournament(losses, 40, lengths=trees[2], seed=1), lexicase(errors, 40, seed=1)
    elite = pareto_front(trees, drop_duplicates(trees, losses, by="loss"))
    children = GRAMMAR.breed(trees, parents, mates, elite=elite, seed=1)
    return parents, mates, elite, drop_duplicates(trees, losses), *children


@pytest.mark.parametrize("dtypes", [("i1", "f4", "i4"), ("i8", "f8", "i8")])
def test_a_gpu_gives_what_the_cpu_does(dtypes, device):
    trees = [array[:50].astype(dtype) for array, dtype in zip(TREES, dtypes, strict=True)]
    scores = LOSSES[:50], RNG.random((50, 5), np.float32)
    there = generation([Foreign(device, a) for a in trees], *(Foreign(device, a) for a in scores))
    for found, expected in zip(there, generation(trees, *scores), strict=True):
        assert_array_equal(found.to_numpy(), expected, strict=True)
    for found, expected in zip(
        GRAMMAR.random(40, seed=0, dtype=dtypes[1], device="cuda"),
        GRAMMAR.random(40, seed=0, dtype=dtypes[1]),
        strict=True,
    ):
        assert_array_equal(found.to_numpy(), expected, strict=True)


def test_a_generation_on_a_gpu_never_waits(emulator, monkeypatch):
    grammar, x = Grammar(["add", "mul"], 1, max_size=7), np.linspace(1, 2, 8, dtype="f4")

    def evolve(data):
        trees = grammar.random(16, seed=0, dtype="f4", device=data.device)
        for seed in range(2):
            losses = px.score(grammar.read(trees), data, wait=False)
            parents = tournament(drop_duplicates(trees, losses), 16, seed=seed)
            trees = grammar.breed(
                trees, parents, parents, elite=pareto_front(trees, losses), seed=0
            )
        return trees.codes

    evolve(data := px.Dataset(x, x * x + x, device="cuda"))  # which loads the kernels
    with monkeypatch.context() as patch:
        for name in "cuStreamSynchronize", "cuCtxSynchronize", "cuEventSynchronize":
            patch.setattr(px.cuda.discovery.SYSTEM.device(0).driver, name, None)
        codes = evolve(data)
    assert_array_equal(codes.to_numpy(), evolve(px.Dataset(x, x * x + x, device="cpu")))


def damaged(field, index, value):
    trees = Trees(*(array[:4].copy() for array in TREES))
    getattr(trees, field)[index] = value
    return trees


@pytest.mark.parametrize(
    "trees, parent, message",
    [
        (damaged("codes", (2, 0), 6), 2, "tree 2 is not a whole formula"),
        (damaged("codes", (2, 0), -4), 2, "tree 2 is not a whole formula"),
        (damaged("codes", 2, 0), 2, "tree 2 is not a whole formula"),
        (damaged("lengths", 2, 16), 2, "tree 2 is not a whole formula"),
        (damaged("lengths", 2, 0), 2, "tree 2 is not a whole formula"),
        (TREES, 300, "element 1 of the index is out of range for 300"),
        (TREES, -1, "element 1 of the index is out of range for 300"),
    ],
)
def test_a_bad_parent_is_reported(trees, parent, message, place):
    if place == "cuda":
        trees = [Foreign(px.cuda.discovery.SYSTEM.device(0), array) for array in trees]
    with pytest.raises(px.PtxExprError, match=message):
        GRAMMAR.mutate(trees, [0, parent]).codes.tolist()
    assert len(GRAMMAR.mutate(trees, [0]).codes.tolist()) == 1


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: Grammar([], 1), "from 1 to 127 operators"),
        (lambda: Grammar(["sinn"], 1), "unsupported operator 'sinn'"),
        (lambda: Grammar({"add": -1}, 1), "0 or more"),
        (lambda: Grammar(["add"], 0), "variables"),
        (lambda: GRAMMAR.random(1, sizes=(1, 16)), "at most max_size"),
        (lambda: GRAMMAR.random(1, seed=-1), "seed must be"),
        (lambda: GRAMMAR.mutate(TREES, [0.0]), "parents must hold indices"),
        (lambda: GRAMMAR.mutate(TREES, [0], odds={"pont": 1}), "did you mean 'point'"),
        (lambda: GRAMMAR.mutate(TREES, [0], odds={"crossover": 1}), "needs mates"),
        (lambda: GRAMMAR.crossover(TREES, [0], [0, 1]), "1 parents, 2 mates"),
        (lambda: Grammar(["add"], 1).mutate(TREES, [0]), "15 wide, and max_size 30"),
        (lambda: pareto_front(TREES, LOSSES[1:]), "299 losses for 300 trees"),
        (lambda: pareto_front(GRAMMAR.read(TREES), LOSSES), "not a Population"),
        (lambda: tournament([], 1), "no trees"),
        (lambda: tournament([1], 1, parsimony=0.1), "needs the trees' lengths"),
        (lambda: lexicase(LOSSES, 1), "2 dimension"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(px.PtxExprError, match=message):
        call()
