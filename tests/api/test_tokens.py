"""`Population.from_tokens`. The reference is a stack machine over NumPy's functions."""

import numpy as np
import pytest

import ptxexpr as px
from ptxexpr.cuda import discovery
from tests.foreign import Foreign

X = np.random.default_rng(0).uniform(-1, 1, (9, 2))
OPERATORS = {"-": np.subtract, "mul": np.multiply, "sin": np.sin, "where": np.where}
ARITY = {"-": 2, "mul": 2, "sin": 1, "where": 3}
LEAVES = {"x0": X[:, 0], "x1": X[:, 1], "2": 2.0, "-0.1": -0.1, "pi": np.pi}
VOCABULARY = ["<pad>", "<eos>", None, "C", *OPERATORS, *LEAVES]
SPECIAL = {"end": "<eos>", "skip": ["<pad>"], "placeholder": "C"}


def encode(*sequences):
    rows = [[VOCABULARY.index(token) for token in each.split()] for each in sequences]
    return np.array([row + [0] * (max(map(len, rows)) - len(row)) for row in rows])


def run(ids, values, order):
    """Return a sequence's values and its constants, or None if it is malformed."""
    ids = ids.tolist()
    if 1 not in ids or not all(0 <= i < len(VOCABULARY) and i != 2 for i in ids[: ids.index(1)]):
        return None
    nodes = [(VOCABULARY[i], v) for i, v in zip(ids[: ids.index(1)], values, strict=False) if i]
    step, stack = 1 if order == "postfix" else -1, []
    for token, value in nodes[::step]:
        if (arity := ARITY.get(token, 0)) > len(stack):
            return None
        operands = [stack.pop() for _ in range(arity)][::-step]
        leaf = np.full(len(X), LEAVES.get(token, value), float)
        stack.append(OPERATORS[token](*operands) if arity else leaf)
    constants = [LEAVES.get(token, v) for token, v in nodes if token in ("C", "-0.1")]
    return (stack[0], constants) if len(stack) == 1 else None


def sequences(order, count=200, width=24):
    """Write random trees among padding, and spoil a token in a third of them."""
    rng = np.random.default_rng(1)

    def tree(depth):
        token = rng.choice([*ARITY] if depth and rng.random() < 0.8 else ["C", *LEAVES])
        operands = [i for _ in range(ARITY.get(token, 0)) for i in tree(depth - 1)]
        own = [VOCABULARY.index(token)] + [0] * (rng.random() < 0.1)
        return own + operands if order == "prefix" else operands + own

    ids = rng.integers(-1, len(VOCABULARY) + 1, (count, width))
    for row in ids:
        whole = [*tree(3), 1][:width]
        row[: len(whole)] = whole
        if rng.random() < 1 / 3:
            row[rng.integers(len(whole))] = rng.integers(-1, len(VOCABULARY) + 1)
    return ids, rng.uniform(-2, 2, ids.shape).astype("f4")


def check(population, ids, values, order):
    wanted = [run(*row, order) for row in zip(ids, values, strict=True)]
    assert list(population.errors) == [i for i, each in enumerate(wanted) if each is None]
    assert 30 < len(population.errors) < 120
    found = px.evaluate(population, X)
    for want, row, constants in zip(wanted, found, population.constants, strict=True):
        np.testing.assert_allclose(row, want[0] if want else np.nan, rtol=1e-13, atol=1e-15)
        assert not want or constants[: len(want[1])].tolist() == want[1]


@pytest.mark.usefixtures("loops_run_by")
@pytest.mark.parametrize("order", ["prefix", "postfix"])
def test_random_sequences_on_the_host(order):
    ids, values = sequences(order)
    options = SPECIAL | {"order": order, "errors": "nan"}
    check(px.Population.from_tokens(ids, VOCABULARY, values=values, **options), ids, values, order)


@pytest.mark.parametrize(
    ("order", "kind"), [("prefix", "i8"), ("postfix", "i8"), ("postfix", "i2")]
)
def test_random_sequences_on_a_gpu(order, kind, device):
    ids, values = sequences(order)
    options = SPECIAL | {"order": order, "errors": "nan"}
    for step in 1, -1:  # The second call takes the first one's launch.
        rows, numbers = ids[::step].astype(kind), values[::step].copy()
        given = Foreign(device, rows), Foreign(device, numbers)
        population = px.Population.from_tokens(given[0], VOCABULARY, values=given[1], **options)
        assert population._is_on_gpu()
        check(population, rows, numbers, order)
    population = px.Population.from_tokens(Foreign(device, ids), VOCABULARY, **options)
    check(population, ids, np.ones(ids.shape), order)


def test_a_batch_on_a_gpu_takes_no_copy(emulator):
    ids = Foreign(discovery.SYSTEM.device(0), encode(*["sin x0 <eos>"] * 500))
    px.Population.from_tokens(ids, VOCABULARY, **SPECIAL)
    before = dict(emulator.moved)
    px.Population.from_tokens(ids, VOCABULARY, **SPECIAL, errors="nan")
    assert dict(emulator.moved) == before


@pytest.mark.parametrize(
    ("order", "sequence", "message"),
    [
        ("prefix", "sin x0", "it is unfinished"),
        ("postfix", "x0 sin", "it is unfinished"),
        ("prefix", "<pad> <eos> x0", "it is empty"),
        ("prefix", "mul x0 <eos> x1", "an operator lacks operands"),
        ("prefix", "sin x0 <pad> x1 <eos>", "it is whole before token 3"),
        ("postfix", "x0 mul x1 <eos>", r"token 1 takes 2 operand\(s\), and follows 1"),
        ("postfix", "x0 x1 sin <eos>", "its 3 nodes leave 2 values"),
    ],
)
def test_a_bad_member_says_why(order, sequence, message, place):
    ids = encode("x0 <eos>", sequence)
    with pytest.raises(px.PtxExprError, match=f"formula 1: {message}"):
        px.Population.from_tokens(ids, VOCABULARY, order=order, device=place, **SPECIAL)


def test_a_tokenizer_s_mapping_with_named_columns_and_no_end():
    vocabulary = {"_": 0, "div": 7, "gamma": 3, "fixed(0.5)": 4, "Log": 5}
    ids = np.array([[7, 3, 4, 0], [0, 5, 0, 3], [5, 6, 0, 0]], np.uint32)
    options = {"variables": ["t", "gamma"], "dialect": "gplearn", "parameters": "constants"}
    pop = px.Population.from_tokens(ids, vocabulary, skip=["_"], errors="nan", **options)
    assert px.evaluate(pop[:2], [[5.0, -1.0]]).tolist() == [[-2], [0]]
    assert pop.errors == {2: "token 1 has the id 6, which the vocabulary lacks"}
    assert not pop.constant_counts.any()


@pytest.mark.parametrize("shape", [(0, 3), (2, 0)])
def test_no_tokens(shape, place):
    pop = px.Population.from_tokens(np.zeros(shape, int), ["x0"], errors="nan", device=place)
    assert len(pop) == len(pop.errors) == shape[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"vocabulary": ["x0", "sinn"]}, "'sinn' is no operator.*did you mean 'sin'"),
        ({"vocabulary": ["x0", "x0 + 1"]}, "is no operator"),
        ({"vocabulary": ["x0", 2]}, "a token is a string"),
        ({"vocabulary": "x0"}, "list of tokens"),
        ({"vocabulary": {"x0": 0, "x1": 0}}, "the same id"),
        ({"end": "<eos>"}, "not in the vocabulary"),
        ({"skip": "x0"}, "list of tokens"),
        ({"skip": ["x0"], "placeholder": "x0"}, "another meaning"),
        ({"order": "infix"}, "'prefix' or 'postfix'"),
        ({"values": [[1.0]]}, "placeholder="),
        ({"values": [1.0], "placeholder": "x0"}, "the shape of ids"),
        ({"ids": [0]}, "must have the shape"),
        ({"ids": [[0.0]]}, "must hold integers"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(px.PtxExprError, match=message):
        px.Population.from_tokens(**{"ids": [[0]], "vocabulary": ["x0"]} | change)


def test_postfix_operands_of_more_nodes_than_a_byte_counts(place):
    chains = [f"C{' x0 -' * count}{' sin' * odd}" for count in (126, 127, 150) for odd in (0, 1)]
    forms = "{0} x1 {0} mul - <eos>", "{0} {0} sin 2 where <eos>", "x0 {0} {0} sin where <eos>"
    ids = encode(*(form.format(chain) for form in forms for chain in chains))
    values = np.random.default_rng(0).uniform(-2, 2, ids.shape).astype("f4")
    population = px.Population.from_tokens(
        ids, VOCABULARY, values=values, order="postfix", device=place, **SPECIAL
    )
    expected = [run(*row, "postfix")[0] for row in zip(ids, values, strict=True)]
    np.testing.assert_allclose(px.evaluate(population, X, device="cpu"), expected, 1e-12)
