"""The late operators: hard arguments, every way in and out, and their cost to other formulas."""

import pickle

import mpmath
import numpy as np
import pytest
import sympy
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import ptxexpr as px
from ptxexpr.backends.cpu import intrinsics
from ptxexpr.ir.program import CODE, LATE, SHORTHANDS, late_group
from ptxexpr.ir.trees import Grammar
from ptxexpr.ops.registry import OP, ORDERS, SHORTHAND_OPS, SPECIAL_OPS
from ptxexpr.passes import capacity
from ptxexpr.passes.const_fold import fold_constants
from ptxexpr.ptx.interpreter import needs_complete
from tests.conftest import simplified
from tests.reference import REFERENCES, expect, samples_for

V = np.array([0.4, 1.3, 2.7])
x = sympy.Symbol("x")
# Where a method hands over to another, a result leaves the range, or large terms cancel.
HARD = {
    "factorial": [[170.6, 170.7, 127.99999999999999, -1 + 2.0**-53, -178.5, 1e-17]],
    "binomial": [
        [1e15, 1029, 1030, -3, -1, -2.5, 5, 1e-30, 1e300, -3, 0.5],
        [2, 514, 515, 4, 7, 1e9 + 0.25, 7, 1e20, 0.5, 1e-300, 1e10],
    ],
    "beta": [
        [1e300, 1e-308, 5e-324, 500, 1e8, -3, 2.5, -1e9 - 0.5],
        [0.5, 1e-300, 1e-323, 560, 30, 2, -3.5, 3.25],
    ],
    "lgamma": [[-1e-320, -2.4570247382208006, -1e15 - 0.5]],
    "digamma": [[1.4616321449683622, 1.46, -1e-300, 1e-310, -1e15 - 0.5, 1e308]],
    "polygamma": [[99, 99, 99, 2, 1, 2], [0.01, 217.9, 3e4, -7.5, 1e305, -1e-200]],
    "erfinv": [[1 - 2.0**-53, 2.0**-30, 1e-8, 0.999593, 0.9995931]],
    "erfcx": [[-26.62, -26.63, 2.5, 2.5000001, -2.5000001, 1e308]],
    "lambertw": [
        [-0.3678794411714423, -0.36787943, -0.3678794, -0.25, -0.2500001] * 2 + [-5e-324, 1.7e308],
        [0] * 5 + [-1] * 6 + [0],
    ],
    "Ei": [[-4, -3.9999, 48, 47.9999, 716.3, 716.4, -738, 0.3725074107813666, 0.372]],
    "besselj": [
        [0, 1, 999, 999, 999, 30, 2, 0],
        [24.99999, 25, 998.5, 1001, 355, 1e22, 1e-160, 2.404825557695773],
    ],
    "bessely": [[0, 1, 1, 99, 99, 999], [24.99999, 25, 3.6e-309, 0.056, 0.05, 1e6]],
    "besseli": [[0, 0, 999, 999, 999], [713.9, 714, 357, 1100, 1200]],
    "besselk": [[0, 1, 0, 1, 999, 999, 999], [3.99999, 4, 742, 6e-309, 375.5, 1150.5, 1200.5]],
}


def call_of(op):
    return f"{op.name}({', '.join('abc'[: op.arity])})"


@pytest.mark.parametrize("name", HARD)
def test_hard_arguments(name):
    arguments = np.array(HARD[name], float)
    result = px.evaluate(call_of(OP[name]), dict(zip("ab", arguments, strict=False)), device="cpu")
    errors = expect(REFERENCES[name], arguments).errors(result)
    assert not arguments.T[errors > REFERENCES[name].ulps[1]].tolist()


@pytest.mark.parametrize("op", SPECIAL_OPS, ids=lambda op: op.name)
def test_the_cpu_a_gpu_and_folding_give_the_same_bits(op, device):
    arguments = samples_for(op.name, op.arity, np.dtype(float), count=1, seed=4)
    data = dict(zip("ab", arguments, strict=False))
    folded = [
        fold_constants(CODE[op.name], *[*row, 0.0, 0.0][:3])
        for row in np.transpose(arguments).tolist()
    ]
    for place in "cpu", "cuda":
        assert_array_equal(px.evaluate(call_of(op), data, device=place), folded)


def test_whole_results_are_exact():
    n, k = (grid.ravel() for grid in np.mgrid[:57, :57].astype(float))
    exact = [special.comb(int(a), int(b), exact=True) for a, b in zip(n, k, strict=True)]
    assert px.evaluate("binomial(n, k)", {"n": n, "k": k}, device="cpu").tolist() == exact
    factorials = [float(sympy.factorial(i)) for i in range(171)]
    assert px.evaluate("factorial(x)", np.arange(171.0), device="cpu").tolist() == factorials


def test_constants_fold_in_float64(place):
    result = px.evaluate("x*(factorial(40)/factorial(39))", np.ones(1, "f4"), device=place)
    assert result.tolist() == [40]


def test_derivatives_where_the_textbook_forms_fail():
    def slopes(text, a, b):
        return px.jacobian(text, {"a": [a], "b": [b]}, wrt="variables", device="cpu")[0]

    # These are a·(a - 1)·(a - 2)/6 and 1/(a·(a + 1)).
    for a in 1.0, 0.0, -2.0, 1e9:
        assert_allclose(slopes("binomial(a, 3) + b", a, 0.0)[0], a * a / 2 - a + 1 / 3, 1e-14)
    assert_allclose(slopes("beta(a, b)", 1e9, 2.0)[0], -(2e9 + 1) / (1e9 * (1e9 + 1)) ** 2, 1e-14)
    assert_allclose(slopes("beta(a, b)", 0.5, -0.5), -2 * np.pi, 1e-14)  # gamma(½)·gamma(-½)
    assert_allclose(slopes("binomial(a, b)", 2.0, 3.0), [1 / 3, -1 / 3], 1e-14)
    assert_allclose(slopes("erfcx(a) + lambertw(b)", 1e9, 0.0), [-1e-18 / np.pi**0.5, 1], 1e-14)
    assert slopes("sigmoid(1/a) + clip(exp(b), 0, 1)", 0.0, 1000.0).tolist() == [0, 0]


@pytest.mark.parametrize(
    ("name", "a", "b"),
    [
        ("binomial", [60, 90, 40, 1e-6, -20.3, 3.1, 1e30], [1e-5, 1, 20.001, 3, 2.7, 25.1001, 0.5]),
        ("beta", [60, 90, 3, -4.3, 1e30], [1e-5, 1, 1e-20, 1e-5, 0.5]),
    ],
)
def test_derivatives_that_subtract_close_digammas(name, a, b, dtype, place):
    table = np.array([a, b], dtype).T
    with mpmath.workdps(100):
        expected = [
            [float(mpmath.diff(getattr(mpmath, name), row, order)) for order in ((1, 0), (0, 1))]
            for row in table.tolist()
        ]
    result = px.jacobian(f"{name}(x0, x1)", table, wrt="variables", device=place)
    with np.errstate(over="ignore"):
        expected = np.array(expected).astype(dtype)
    assert_allclose(result, expected, 4 * np.finfo(dtype).eps, np.finfo(dtype).tiny)


@pytest.mark.parametrize("op", SHORTHAND_OPS + SPECIAL_OPS, ids=lambda op: op.name)
def test_round_trips(op):
    operands = ["2", "x0"] if op.name in ORDERS else ["x0", "0" if op.default == 0 else "x1", "1.5"]
    population = px.Population([f"{op.name}({', '.join(operands[: op.arity])})"])
    table = np.array([[0.3, 1.2], [-0.25, 0.5], [2.5, -0.0], [-3.5, -2.0], [0.5, 3]])
    expected = px.evaluate(population, table, device="cpu")
    assert np.isfinite(expected).sum() >= 3
    for back in (
        population.to_text(),
        population.to_sympy(),
        px.Population.from_prefix(*population.to_prefix([op.name]), [op.name]),
        pickle.loads(pickle.dumps(population)),
    ):
        assert_allclose(px.evaluate(back, table, device="cpu"), expected, rtol=1e-14)


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("sigmoid(x) + softplus(800*x)", special.expit(V) + 800 * V),
        ("trunc(-x) + round(x) + fmod(-x, 2)", np.trunc(-V) + np.round(V) + np.fmod(-V, 2)),
        (sympy.factorial(x), special.gamma(V + 1)),
        (sympy.LambertW(x), special.lambertw(V).real),
        (sympy.LambertW(-x / 8, -1), special.lambertw(-V / 8, -1).real),
        (sympy.besselj(0, x), special.j0(V)),
        (sympy.besselk(0, x).diff(x, 2), special.kvp(0, V, 2)),
        (sympy.loggamma(x).diff(x, 3), special.polygamma(2, V)),
        (sympy.Ei(-x), special.expi(-V)),
    ],
    ids=str,
)
def test_against_scipy(formula, expected):
    assert_allclose(px.evaluate(formula, {"x": V}), expected, rtol=1e-13)


def test_fits(place):
    t = np.linspace(0.1, 4, 24)
    data = px.Dataset({"x": t}, 2 * special.j1(1.5 * t) + special.expit(3 * t - 4), device=place)
    text = "1.8*besselj(1, 1.4*x) + sigmoid(2.5*x - 3.5)"
    assert_allclose(px.fit(text, data).params, [2, 1.5, 3, 4], rtol=1e-6)


def test_in_a_loss(place):
    data = px.Dataset({"x": V}, V[::-1], device=place)
    score = px.score("x", data, loss="softplus(prediction) + besseli(0, prediction - target)")
    assert_allclose(score, np.mean(np.logaddexp(V, 0) + special.i0(V - V[::-1])))


@pytest.mark.parametrize(
    "formula",
    ["besselj(1/2, x)", "besselk(-1000, x)", "polygamma(-1, x)", sympy.bessely(sympy.pi, x)],
    ids=str,
)
def test_an_order_that_is_lacking_is_refused(formula):
    with pytest.raises(px.PtxExprError, match="must be a whole number from"):
        px.evaluate(formula, {"x": V})
    result = px.evaluate(px.Population([formula, "besselj(3 - 4, x)"], errors="nan"), {"x": V})
    assert_allclose(result, [V * np.nan, -special.j1(V)])


def test_their_names_stay_free_for_columns_and_parameters():
    data = dict.fromkeys(["beta", "square", "round"], V)
    result = px.evaluate("beta*square + clip*round(round)", data, params={"clip": 2})
    assert_allclose(result, V * V + 2 * np.round(V))


def test_a_dialect_may_take_their_names():
    own = {"sigmoid(x)": "x/(1 + abs(x))", "clip(x)": "min(x, 1)", "rint(a, b)": "a - b"}
    dialect = pickle.loads(pickle.dumps(px.Dialect(own)))
    texts = ["sigmoid(x)", "expit(x)", "plain_sigmoid(x)", "clip(x)", "rint(x, 1) + round(x)"]
    population = px.Population(texts, dialect=dialect)
    expected = [V / (1 + V), *[special.expit(V)] * 2, np.minimum(V, 1), V - 1 + np.round(V)]
    for formulas in population, px.Population(population.to_text(), dialect=dialect):
        assert_allclose(px.evaluate(formulas, {"x": V}), expected)
    score = px.score("x", px.Dataset({"x": V}, V), loss="sigmoid(prediction)", dialect=dialect)
    assert_allclose(score, np.mean(V / (1 + V)))


def test_only_those_in_use_are_compiled(monkeypatch):
    compiled = []
    monkeypatch.setattr(
        "ptxexpr.backends.cpu.launch.prepare_late",
        lambda *key: compiled.append(key[0]) or intrinsics.prepare_late(*key),
    )
    px.evaluate(["erf(x) + 7", "cube(x) + 7"], V, device="cpu")
    assert set(compiled) == {CODE["cube"]}
    groups = [simplified(f"{name}(x) + x").late for name in ("erf", "square", "factorial")]
    assert groups == [frozenset(), SHORTHANDS, LATE]


def test_the_shorthands_derivatives_need_no_special_function():
    grammar = Grammar.of(frozenset(CODE[op.name] for op in SHORTHAND_OPS), ())
    codes = capacity.of_derivatives(grammar, 9, True).codes.nonzero()[0].tolist()
    assert late_group(codes) == SHORTHANDS
    assert not needs_complete(codes, differentiated=True)


def test_prefix_arrays_fold_and_differentiate(place, read_on_the_gpu):
    """The tree is besselj(1, x)*digamma(2) + sigmoid(x)."""
    number, column = px.CONSTANT, px.VARIABLE
    codes = [[0, 1, 2, number, column, 3, number, 4, column]]
    values, names = [[0, 0, 0, 1, 0, 0, 2, 0, 0]], ["add", "mul", "besselj", "digamma", "sigmoid"]
    population, data = px.Population.from_prefix(codes, values, [9], names), V[:, None]
    scale, logistic = special.psi(2), special.expit(V)
    assert_allclose(px.evaluate(population, data, device=place), [special.j1(V) * scale + logistic])
    slopes = px.jacobian(population, data, wrt="variables", device=place).ravel()
    assert_allclose(slopes, special.jvp(1, V) * scale + logistic * (1 - logistic))


def test_a_derivative_where_a_bessel_function_is_out_of_range(dtype):
    x = np.array([1e-30, 1e-8, 0.5, 40], dtype)
    slopes = px.jacobian(["besselj(60, a*x)", "1/bessely(60, a*x)"], {"x": x}, params={"a": 1.0})
    with mpmath.workdps(30):
        expected = [
            [float(v * mpmath.besselj(60, v, 1)) for v in x.tolist()],
            [float(-v * mpmath.bessely(60, v, 1) / mpmath.bessely(60, v) ** 2) for v in x.tolist()],
        ]
    assert_allclose(slopes.reshape(2, -1), np.array(expected, dtype), rtol=1e-5)
