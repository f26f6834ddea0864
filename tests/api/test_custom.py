"""The user's own operators and losses, and several targets, against NumPy and sympy."""

import pickle

import numpy as np
import pytest
import sympy
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import ptxexpr as px
from ptxexpr.frontend import macros
from ptxexpr.losses.builtin import LOSSES
from tests.api.test_score import FORMULAS, defined, sample

A, B, P, Y = sympy.symbols("a b prediction target")
MINE = px.Dialect(
    {
        "gauss(x)": "exp(-x^2/2)",
        "bump(x, centre, width)": "gauss((x - centre)/width)/sqrt(2*pi)",
        "aq": sympy.Lambda((A, B), A / sympy.sqrt(1 + B**2)),
        "second(a, b)": B,
        "pow3(x)": "x*x*x",
        "raised(n, x)": "abs(x)**n",
    }
)
X = np.random.default_rng(0).uniform(-2, 2, (70, 2))


def bump(x, centre, width):
    return np.exp(-(((x - centre) / width) ** 2) / 2) / np.sqrt(2 * np.pi)


def test_an_operator_runs_from_every_form_on_every_engine(evaluate):
    x0, x1 = sympy.symbols("x0 x1")
    f, g, h = (sympy.Function(name) for name in ("bump", "aq", "second"))
    codes = [[0, px.VARIABLE, px.CONSTANT, 1, px.CONSTANT, 2, px.VARIABLE, px.VARIABLE]]
    values, names = [[0, 0, 0.5, 0, 3, 0, 0, 1]], ["bump", "aq", "second"]
    expected = bump(X[:, 0], 0.5, 3 / np.hypot(1, X[:, 1]))
    for formula in (
        "bump(x0, 0.5, aq(3, second(x0, x1)))",
        f(x0, 0.5, g(3, h(x0, x1))),
        px.Population.from_prefix(codes, values, [8], names, dialect=MINE),
    ):
        assert_allclose(evaluate(formula, X, dialect=MINE).ravel(), expected, rtol=1e-14)


def test_it_differentiates_and_fits(place):
    result = px.jacobian("bump(x0, 0.5, 1.5)", X, dialect=MINE, device=place)
    steps = [bump(X[:, 0], 0.5 + 1e-30j, 1.5), bump(X[:, 0], 0.5, 1.5 + 1e-30j)]
    assert_allclose(result, np.imag(steps).T * 1e30, rtol=1e-13)
    data = px.Dataset(X, bump(X[:, 0], 0.3, 0.8), device=place)
    assert_allclose(px.fit("bump(x0, 0.5, 1.5)", data, dialect=MINE).params, [0.3, 0.8], 1e-9)


def test_every_float_operand_is_a_constant():
    texts = ["pow3(2.0)", "raised(2.0, 3.0)", "raised(2.5, x0)", "second(4.0, 5.0)"]
    population = px.Population(texts, dialect=MINE, parameters="constants")
    assert population.constants.tolist() == [[2, 0], [2, 3], [2.5, 0], [4, 5]]


def test_it_belongs_to_its_dialect_alone():
    other = px.Dialect({"gauss(x)": "2*x"})
    for _ in range(2):  # as `evaluate` remembers formulas
        assert px.evaluate("gauss(x)", [0.0], dialect=MINE, device="cpu") == 1
        assert px.evaluate("gauss(x)", [0.0], dialect=other, device="cpu") == 0
    with pytest.raises(px.PtxExprError, match="unsupported function 'gauss'"):
        px.evaluate("gauss(x)", [0.0])
    ours, theirs = (px.Population(["x"], dialect=d) for d in (other, px.Dialect({"gauss(x)": "x"})))
    with pytest.raises(px.PtxExprError, match="defined differently"):
        ours + theirs


def test_a_replacement_takes_the_signs_and_other_names_and_is_made_of_what_it_replaces():
    safe = px.Dialect({"div(a, b)": "a/b + 1", "ln(x)": "7", "mul(a, b)": "5"}, base="gplearn")
    texts = ["X0/X1", "div(X0, 2)", "plain_div(X0, X1)", "log(X0)", "sqrt(-4)", "("]
    population = px.Population(texts, dialect=safe, errors="nan")
    for each in population, px.Population(population.to_text(), dialect=population.dialect):
        result = px.evaluate(each, [[6.0, 0.0]], device="cpu").ravel()
        assert_array_equal(result, [2, 4, np.inf, 7, 2, np.nan])


def test_it_pickles_and_exports():
    population = px.Population(["bump(x0, 0.5, 1.5)", "second(x1, x0)"], dialect=MINE)
    copy, dialect = pickle.loads(pickle.dumps((population, MINE)))
    assert px.Dialect({"f(a, b)": "a - b"}) == px.Dialect({"f(b, x)": "b - x"})
    assert dialect == copy.dialect == MINE and hash(dialect) == hash(MINE)
    assert (copy + population).to_text() == 2 * ["bump(x0, 0.5, 1.5)", "second(x1, x0)"]
    expected = [bump(X[:, 0], 0.5, 1.5), X[:, 0]]
    assert_allclose(px.evaluate(copy, X, dialect=MINE, device="cpu"), expected, 1e-14)
    assert_allclose(sympy.lambdify("x0", copy.to_sympy(0))(X[:, 0]), expected[0], 1e-14)


def test_an_operator_that_is_a_number_pickles():
    dialect = px.Dialect({"two(a)": "2", "turn(a, b)": "pi"})
    population = px.Population(["x0*two(x1)", "turn(x0, x1)"], dialect=dialect)
    copy = pickle.loads(pickle.dumps(population))
    assert copy.dialect == dialect
    assert px.evaluate(copy, [[3.0, 5.0]], device="cpu").tolist() == [[6], [np.pi]]


def test_the_first_stored_dialect_opens():
    body = {
        "version": 1,
        "dialect": "plain",
        "custom": [],
        "operators": ["mul", "<variable>"],
        "nodes": np.array([1, 0], np.uint8),
        "operands": np.zeros((2, 3), np.int32),
        "values": np.zeros(2),
        "starts": np.array([0, 2]),
        "names": ("x",),
        "constants": [],
    }
    dialect = px.Dialect.__new__(px.Dialect)
    dialect.__setstate__({"version": 1, "dialect": "gplearn", "custom": [("sq", body)]})
    assert px.evaluate("sq(X0)/0", [[3.0]], dialect=dialect, device="cpu") == 1
    assert px.evaluate("sq(X0)", [[3.0]], dialect=dialect, device="cpu") == 9


@pytest.mark.parametrize(
    ("operators", "message"),
    [
        ({"f(x)": "x + y"}, r"operator 'f\(x\)': 'y' is not one of its operands"),
        ({"f(x)": "f(x)"}, "unsupported function 'f'"),
        ({"f(x)": "x +"}, "ends too early"),
        ({"f(x)": lambda x: x}, "one string or one sympy expression"),
        ({"f(x, x)": "x"}, "more than once"),
        ({"f()": "1"}, "names of its operands"),
        ({"f": "1"}, "names of its operands"),
        ({"f(a, b, c, d)": "a"}, "1 to 3 operands"),
        ({"f(a)": sympy.Lambda((A, B), A)}, "2 argument"),
        ({"2f(x)": "x"}, "no name"),
        ({"f;exit(x)": "x"}, "no name"),
        ({"plain_div(a, b)": "a"}, "no name"),
        ({"div(a)": "a"}, "must have 2"),
        ({"neg(a)": "a"}, "sign of a number"),
        ({1: "x"}, "named by a string"),
        (["f(x)"], "must map"),
        ({f"f{i}(x)": "x" for i in range(101)}, "up to 100"),
        ({"f0(x)": "x*x"} | {f"f{i + 1}(x)": f"f{i}(f{i}(x))" for i in range(40)}, "1,000 nodes"),
    ],
)
def test_bad_definitions(operators, message):
    with pytest.raises(px.PtxExprError, match=message):
        px.Dialect(operators)


def test_a_sympy_call_is_checked():
    with pytest.raises(px.PtxExprError, match="gauss takes 1 argument, not 2"):
        px.compile(sympy.Function("gauss")(A, B), dialect=MINE)
    with pytest.raises(px.PtxExprError, match=r"define it in a px\.Dialect"):
        px.compile(sympy.Function("gauss")(A))


TERMS = {
    "abs(prediction - target)^1.5": lambda p, y: abs(p - y) ** 1.5,
    "max(0.9*(target - prediction), 0.1*(prediction - target))": lambda p, y: np.maximum(
        0.9 * (y - p), 0.1 * (p - y)
    ),
    sympy.exp(P) - Y * P + sympy.loggamma(Y + 1): lambda p, y: (
        np.exp(p) - y * p + special.loggamma(y + 1)
    ),
    sympy.Lambda((B, A), sympy.atan(B) * A): lambda p, y: np.arctan(p) * y,
}


@pytest.mark.parametrize("loss", TERMS, ids=range(len(TERMS)))
def test_a_loss_is_the_weighted_mean_of_its_formula(loss, score):
    table, y, weights, predictions = sample(300, np.float32)
    predictions = np.array(predictions, float)
    result = score(FORMULAS, (table, y, weights), loss=loss)
    assert_allclose(result, np.average(TERMS[loss](predictions, y), 1, weights), rtol=1e-13)


def test_a_loss_sees_scaled_predictions_with_their_offset(score):
    table, y, _, predictions = sample(100)
    lines = [np.polyval(np.polyfit(p, y + 9, 1), p) for p in predictions[:2]]
    result = score(FORMULAS[:2], (table, y + 9), loss="prediction^2/target", linear_scaling=True)
    assert_allclose(result, np.mean(np.square(lines) / (y + 9), 1), rtol=1e-13)


def test_a_bounded_loss_hides_no_bad_prediction(score):
    arrays = [[1.0], [0.0]], [5, 7]
    result = score(["1/x0", "0/x0", "x0"], arrays, loss="abs(prediction - target) > 5")
    assert result.tolist() == [np.inf, np.inf, 0.5]
    assert score(["x0", "x0 + 1"], arrays, loss="log(prediction)")[0] == np.inf


def test_a_loss_is_plain_but_may_use_added_operators():
    data, dialect = px.Dataset([[-4.0]], [0.0], device="cpu"), px.Dialect({}, base="gplearn")
    assert px.score("sqrt(X0)", data, dialect=dialect, loss="prediction") == 2
    assert px.score("X0", data, dialect=dialect, loss="sqrt(prediction)") == np.inf
    assert px.score("x0", data, dialect=MINE, loss="pow3(prediction)") == -64


def test_a_loss_has_its_gradient(place):
    y, loss = X[:, 1] ** 2, "log(cosh(prediction - target))*target"
    result = px.gradient("0.5*x0 + 0.25", px.Dataset(X, y, device=place), loss=loss)
    slopes = np.tanh(0.5 * X[:, 0] + 0.25 - y) * y
    assert_allclose(result, [np.mean(slopes * X[:, 0]), slopes.mean()], rtol=1e-13)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "msee"}, "one of 'mse'.*or a formula"),
        ({"loss": np.abs}, "one of 'mse'"),
        ({"loss": "prediction - traget"}, "loss: 'traget'.*did you mean 'target'"),
        ({"loss": sympy.Lambda((Y, P), Y - P)}, "'target' in the place of 'prediction'"),
        ({"loss": A - B}, "loss: 'a' is not"),
        ({"loss": "prediction", "delta": 1}, "only for loss='huber'"),
        ({"loss": "+".join(f"sin({i}*prediction)" for i in range(99))}, "the limit is 200"),
    ],
)
def test_bad_losses(options, message):
    with pytest.raises(px.PtxExprError, match=message):
        px.score("x0", px.Dataset(X, X[:, 0], device="cpu"), **options)


def targets(y, count):
    return np.stack([np.roll(y, k) ** (1 + k % 3) for k in range(count)], axis=1)


@pytest.mark.parametrize("loss", ["mse", "max", "r2", "pearson", "log_loss"])
def test_several_targets(loss, score):
    table, y, weights, predictions = sample(300, np.float32)
    several = targets(y, 3)
    for w, scaled in [(None, False), (weights, loss not in ("log_loss", "poisson"))]:
        result = score(FORMULAS, (table, several, w), loss=loss, linear_scaling=scaled)
        expected = [[defined(loss, p, y, w, scaled) for y in several.T] for p in predictions]
        assert_allclose(result, expected, rtol=1e-12, atol=1e-15)


@pytest.mark.parametrize(("count", "scaled"), [(66, False), (18, True)])
def test_more_targets_than_one_pass_takes(count, scaled, score):
    table, y, _, predictions = sample(40)
    several = targets(y, count) + 1e6 * np.arange(count)
    result = score(FORMULAS[:2], (table, several), linear_scaling=scaled)
    expected = [[defined("mse", p, y, None, scaled) for y in several.T] for p in predictions[:2]]
    assert_allclose(result, expected, rtol=1e-11)


@pytest.mark.parametrize("loss", [*LOSSES, "cos(prediction*target)"])
def test_each_target_gets_the_bits_that_it_would_alone(loss, dtype, hardware):
    table, y, weights, _ = sample(40_001, dtype)
    several, formulas = targets(y, 3), [*FORMULAS, "log(x0)"]
    options = {"loss": loss, "linear_scaling": loss not in ("log_loss", "poisson")}
    for more in {}, {"rows": slice(5, 3000, 2)}:
        together = px.Dataset(table, several, weights, device=hardware)
        alone = [px.Dataset(table, y, weights, device=hardware) for y in several.T]
        expected = np.transpose([px.score(formulas, data, **options, **more) for data in alone])
        assert_array_equal(px.score(formulas, together, **options, **more), expected)


def test_several_targets_in_chunks_and_every_form_of_result(place):
    table, y, _, predictions = sample(5000)
    several = targets(y, 2)
    data = pickle.loads(pickle.dumps(px.Dataset(table, several, device=place, memory_budget=1e5)))
    assert data.streamed
    out = np.empty(2)
    result = px.score(FORMULAS[0], data, linear_scaling=True, return_scaling=True, out=out)
    assert result.score is out
    assert_allclose(out, [defined("mse", predictions[0], y, None, True) for y in several.T], 1e-12)
    assert_allclose(result[1:], np.polyfit(predictions[0], several, 1), rtol=1e-10)
    assert px.score([], data).shape == (0, 2)


def test_what_several_targets_refuse():
    data = px.Dataset(X, X, device="cpu")
    for function in px.fit, px.gradient:
        with pytest.raises(px.PtxExprError, match="takes one target"):
            function("1.5*x0", data)
    with pytest.raises(px.PtxExprError, match="y is nan in row 1"):
        px.Dataset([1, 2, 3], [[0, 0], [0, np.nan], [0, 0]])
    with pytest.raises(px.PtxExprError, match="weights has the shape"):
        px.Dataset(X, X, X**2)


def test_a_loss_is_read_once(monkeypatch):
    data, losses = px.Dataset(X, X[:, 1], device="cpu"), ["prediction*target", P * Y]
    for loss in losses:
        px.score("x0", data, loss=loss)
    monkeypatch.delattr(macros, "read_body")
    for loss in losses:
        assert_allclose(px.score("x0", data, loss=loss), X.prod(1).mean())


def test_a_loss_is_never_taken_for_an_earlier_one():
    data, mean = px.Dataset(X, X[:, 1], device="cpu"), X[:, 0].mean()
    for loss in "f(prediction)", sympy.Function("f")(P):
        for k in 2, 3:
            dialect = px.Dialect({"f(a)": f"{k}*a"})
            assert_allclose(px.score("x0", data, loss=loss, dialect=dialect), k * mean)
        with pytest.raises(px.PtxExprError, match="loss: "):
            px.score("x0", data, loss=loss)
    for k in range(2, 300):  # each is dropped at once, and its id is free for the next
        assert_allclose(
            px.score("x0", data, loss=sympy.Basic.__new__(sympy.Add, P, sympy.S(k))), k + mean
        )
