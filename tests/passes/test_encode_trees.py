"""The one-scan encoder gives the bits of the full passes, within the bounds that it promises."""

import itertools
import math
import pickle
import random

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ptxexpr as px
from benchmarks import forms, workloads
from ptxexpr.api.dialect import check_dialect
from ptxexpr.frontend.dialects import DIALECTS
from ptxexpr.ir.bytecode import GLOBAL_SLOT, OPCODE_STRIDE
from ptxexpr.ops.registry import OPS
from ptxexpr.passes import encode_trees, expansions
from ptxexpr.passes.tabulate import Tabulated
from ptxexpr.util.tuning import TUNING
from tests import python_loops

# Those that rewrites and powers treat specially, and some that float32 rounds to such a number.
NUMBERS = [0.0, -0.0, 1, -1, 2, 10, 0.25, 0.5, -0.5, 1.5, 2.5, 3, 4, -2, 5, 3.5, 17, -20.5, 600]
NUMBERS += [math.e, math.inf, math.nan, 1e-50, 1e50, 1 + 1e-10, 0.1, -0.7, 2.0**-140]
X = np.array([[0.3, -1.7, 2.0], [1.9, 0.0, -0.4], [-0.0, 1e-40, 7.5], [1.0, 0.6, 3e30]] * 2)
X[4:] = np.random.default_rng(0).uniform(0.1, 3, (4, 3))
NESTED = px.Dialect(
    {
        "pick(a, b, c)": "where(a, b, c)",
        "twice(x)": "x*x + x**3",
        "mix(a, b, c)": "twice(a - b)/twice(c) + log(a, b)*pick(c, a**b, 2) + a**1.5",
        "second(a, b)": "b*1",
    }
)
ARITHMETIC = ["add", "sub", "mul", "div", "neg", "pow", "where", "logbase", "re", "fma"]


def operators_of(dialect):
    """Name and arity of the dialect's own operators, with some arithmetic; or of all built in."""
    vocabulary = check_dialect(dialect)
    own = [name for name, *_ in vocabulary.signatures] or [op.name for op in OPS]
    return {name: vocabulary.functions[name].arity for name in [*own, *ARITHMETIC]}


def grow(rng, arities, nodes, numbers=0.4):
    if nodes < 2:
        if rng.random() < numbers:
            return [(rng.choice([px.CONSTANT, px.CONSTANT, px.FIXED]), rng.choice(NUMBERS))]
        return [(px.VARIABLE, rng.randrange(3))]
    code = rng.choice([i for i, arity in enumerate(arities) if arity < nodes])
    cuts = [0, *sorted(rng.sample(range(1, nodes - 1), arities[code] - 1)), nodes - 1]
    parts = (grow(rng, arities, b - a, numbers) for a, b in itertools.pairwise(cuts))
    return [(code, 0), *(node for part in parts for node in part)]


def arrays_of(trees):
    codes = np.zeros((len(trees), max(map(len, trees))), np.int8)
    values = np.zeros(codes.shape)
    for i, tree in enumerate(trees):
        codes[i, : len(tree)], values[i, : len(tree)] = zip(*tree, strict=True)
    return codes, values, list(map(len, trees))


def random_population(dialect, count, longest, **keywords):
    operators, rng = operators_of(dialect), random.Random(count)
    arities = list(operators.values())
    trees = [grow(rng, arities, rng.randint(1, longest)) for _ in range(count)]
    return px.Population.from_prefix(*arrays_of(trees), operators, dialect=dialect, **keywords)


def assert_same_bits(population, data, **keywords):
    """A pickle holds IR, and so takes the full passes."""
    found = px.evaluate(population, data, **keywords)
    expected = px.evaluate(pickle.loads(pickle.dumps(population)), data, **keywords)
    differs = (found != expected) | (np.signbit(found) != np.signbit(expected))
    differs &= ~(np.isnan(found) & np.isnan(expected))
    assert not [population.to_text(i) for i in np.flatnonzero(differs.any(1))[:5]]
    assert np.isfinite(expected).mean() > 0.2


@pytest.fixture
def encodings(monkeypatch):
    """The bytecode that the host's encoder has made."""
    made, describe = [], encode_trees.describe
    monkeypatch.setattr(encode_trees, "describe", lambda *a: made.append(describe(*a)) or made[-1])
    return made


@pytest.mark.parametrize("dialect", [*DIALECTS, NESTED], ids=[*DIALECTS, "nested"])
@pytest.mark.parametrize("parameters", [None, "constants"])
def test_every_operator_has_the_bits_of_the_full_passes(
    hardware, dialect, parameters, dtype, encodings
):
    population = random_population(dialect, 4000, 14, parameters=parameters)
    data = px.Dataset(X, dtype=dtype, device=hardware)
    assert_same_bits(population, data)
    assert encodings or hardware != "cpu"
    if parameters:
        assert_same_bits(population, data, params=population.constants * 0.5)
    if hardware == "cuda" and dtype == "float32":
        assert_same_bits(population, data, fast_math=True)


@pytest.mark.parametrize("fast_math", [False, True])
def test_the_emulated_encoder_has_the_bits_of_the_full_passes(device, fast_math):
    operators, rng = {"add": 2, "mul": 2, "div": 2, "pow": 2, "sin": 1, "if": 3}, random.Random(1)
    trees = [grow(rng, list(operators.values()), rng.randint(3, 9)) for _ in range(40)]
    population = px.Population.from_prefix(*arrays_of(trees), operators, dialect="evogp")
    assert_same_bits(population, px.Dataset(X, dtype="float32", device="cuda"), fast_math=fast_math)


def test_the_standard_population_agrees_with_numpy(place):
    trees, (x, y) = workloads.population(20), workloads.table(300, np.float64)
    population = px.Population.from_prefix(*forms.prefix_arrays(trees))
    expected = [np.mean((workloads.reference(tree, x) - y) ** 2) for tree in trees]
    assert_allclose(px.score(population, px.Dataset(x, y, device=place)), expected, rtol=1e-9)


def complete_tree(code, arity, depth, leaf):
    return [(code, 0), *complete_tree(code, arity, depth - 1, leaf) * arity] if depth else leaf


@pytest.mark.parametrize(("name", "depth"), [("sub", 7), ("fma", 4), ("mix", 3), ("twice", 30)])
def test_the_neediest_trees_stay_within_the_bounds(name, depth, encodings, monkeypatch):
    """The loops run as Python, in which an index beyond a buffer raises."""
    arity, leaf = operators_of(NESTED).get(name), [(1, 0), (px.VARIABLE, 1)]
    trees = [complete_tree(0, arity, depth, leaf)]
    population = px.Population.from_prefix(*arrays_of(trees), [name, "sin"], dialect=NESTED)
    forest = population._formulas.forest
    with monkeypatch.context() as patch:
        python_loops.install(patch)
        code = encode_trees.encode_on_host(
            forest, encode_trees.Columns((0, 1, 2)), encode_trees.FOLDED, np.zeros(1, int)
        )
    [(start, stop)] = code.spans.tolist()
    heads, operands = code.words[start:stop].T
    assert operands[heads % OPCODE_STRIDE == GLOBAL_SLOT].max(initial=-4) + 3 < code.slots
    assert stop <= encode_trees.words_for(forest.grammar, len(trees[0]))
    data = px.Dataset(X / 4, device="cpu")
    assert_array_equal(
        px.evaluate(population, data),
        px.evaluate(population.to_text(), X / 4, dialect=NESTED, device="cpu"),
    )


def test_short_arithmetic_needs_no_slot_in_global_memory():
    population = px.Population.from_prefix(*forms.prefix_arrays(workloads.population(2)))
    grammar = population._formulas.forest.grammar
    assert [expansions.bounds(grammar, width).slots for width in (4, 5, 94, 95)] == [0, 1, 4, 5]


def test_a_macro_that_is_huge_as_a_tree_takes_the_full_passes(encodings):
    squares = {f"f{i + 1}(x)": f"f{i}(f{i}(x))" for i in range(4)}
    dialect = px.Dialect({"f0(x)": "x*x", **squares})
    population = px.Population.from_prefix(
        [[0, px.VARIABLE]], [[0, 0]], [2], ["f4"], dialect=dialect
    )
    x = np.array([1.00001, 0.9999])
    assert_allclose(px.evaluate(population, px.Dataset(x, device="cpu")), [x**65536], rtol=1e-10)
    assert not encodings


@pytest.mark.parametrize("dialect", [None, "gplearn", "evogp"])
def test_tabulated_columns_change_no_bit(place, dialect, monkeypatch):
    operators = {"add": 2, "mul": 2, "div": 2, "sin": 1, "log": 1, "sqrt": 1}
    rng, (x, y) = random.Random(2), workloads.table(40)
    trees = [grow(rng, list(operators.values()), rng.randint(2, 7), 0.1) for _ in range(30)]
    population = px.Population.from_prefix(*arrays_of(trees), operators, dialect=dialect)
    data, widths = px.Dataset(x[:, :3], y, device=place), []
    expected = px.score(pickle.loads(pickle.dumps(population)), data)
    program = Tabulated.program
    monkeypatch.setattr(Tabulated, "program", lambda *a: widths.append(len(p := program(*a))) or p)
    monkeypatch.setattr(TUNING, "cse_time_share", 1e9)
    monkeypatch.setattr(TUNING, "cse_nodes_per_column", 0)
    larger = px.Population.concatenate([population] * 5)
    assert_array_equal(px.score(larger, data), np.tile(expected, 5))
    assert widths == [3 + 3 * 3 + 3 * 3]
    assert np.isfinite(expected).sum() > 20


def test_a_tree_that_overflows_shared_memory_is_encoded_again(device):
    trees = [complete_tree(0, 1, 70, [(px.VARIABLE, 0)]), [(0, 0), (px.VARIABLE, 1)]]
    population = px.Population.from_prefix(*arrays_of(trees), ["sin"])
    expected = X[4:, 0]
    for _ in range(70):
        expected = np.sin(expected)
    found = px.evaluate(population, px.Dataset(X[4:], device="cuda"))
    assert_allclose(found, [expected, np.sin(X[4:, 1])], rtol=1e-13)
