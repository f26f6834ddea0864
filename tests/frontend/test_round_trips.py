"""Which numbers are parameters: every float, and the same ones after any round trip."""

import pickle
import random

import numpy as np
import pytest
import sympy
from numpy.testing import assert_allclose, assert_array_equal

import ptxexpr as px
from ptxexpr.ops.registry import OPS, ORDERS
from tests.foreign import Foreign

CONSTANTS = {"parameters": "constants"}
NAMES = [f"plain_{op.name}" for op in OPS]
X = np.random.default_rng(0).uniform(0.5, 2, (5, 2))
T = np.linspace(0.5, 5, 100)
x0, x1 = sympy.symbols("x0 x1")

WAYS = {
    "text": lambda p: px.Population(p.to_text(), dialect=p.dialect, **CONSTANTS),
    "sympy": lambda p: px.Population(p.to_sympy(), dialect=p.dialect, **CONSTANTS),
    "prefix": lambda p: px.Population.from_prefix(*p.to_prefix(NAMES), NAMES, **CONSTANTS),
    "pickle": lambda p: pickle.loads(pickle.dumps(p)),
}
# Each with its constants.
FORMULAS = [
    ("x0**2.0*3.5 + 2*x0 - 0.5", [2, 3.5, 0.5]),
    ("neg(1.5) - -2.5*x0 - neg(+3.5)", [1.5, -2.5, 3.5]),
    ("1/(1.5 + x0)*2.5 + (3.5 + x0)**-2*4.5", [1.5, 2.5, 3.5, 4.5]),
    ("x0**-1.5*2.5/x1**-3.0", [-1.5, 2.5, -3]),
    ("-1.5**x0 + (-2.0)**2", [1.5, -2]),
    ("fixed(9.81)*x0*1.5 + fixed(-1e-30) + 100000000000000000000*fixed(0.25)", [1.5]),
    ("min(x0, 1e999, fixed(1e999), 2.5) + where(x0 < 0, 0/0, pi)", [np.inf, 2.5]),
    ("where(0.5 < x0 < 1.5, 2.5, 3.5)", [0.5, 1.5, 2.5, 3.5]),
    (2 * x0 / 3 + sympy.pi + sympy.sqrt(x1) + sympy.Rational(1, 1001) + sympy.Heaviside(x0), []),
    (2.5 * x0**-1.5, [2.5, -1.5]),
    (sympy.Piecewise((1.5, x0 > 2.5), (3.5, True)), [2.5, 1.5, 3.5]),
]


def assert_same(back, population):
    assert_array_equal(back.constant_counts, population.constant_counts)
    assert_array_equal(back.constants, population.constants)
    params = np.random.default_rng(1).uniform(0.5, 2, population.constants.shape)
    values = [px.evaluate(each, X, params=params, device="cpu") for each in (back, population)]
    assert_allclose(*values, rtol=1e-12)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("formula", "constants"), FORMULAS, ids=lambda each: str(each)[:30])
def test_a_round_trip_keeps_the_parameters(formula, constants, way):
    population = px.Population([formula], **CONSTANTS)
    assert population.constants.tolist() == [constants]
    assert_same(WAYS[way](population), population)


@pytest.mark.parametrize("way", WAYS)
def test_random_formulas_keep_their_parameters(way):
    rng, codes = random.Random(0), [i for i, op in enumerate(OPS) if op.name not in ORDERS]
    codes += [i for i in codes if OPS[i].name in ("add", "sub", "mul", "div", "pow", "neg")] * 15

    def grow(depth):
        if depth and rng.random() < 0.8:
            code = rng.choice(codes)
            return [(code, 0), *(n for _ in range(OPS[code].arity) for n in grow(depth - 1))]
        leaf = rng.choice([px.VARIABLE, px.CONSTANT, px.FIXED])
        return [(leaf, rng.choice([0, 1] if leaf == px.VARIABLE else [-2, -1, 1, 3, 0.1, -1.75]))]

    trees = [grow(3) for _ in range(300)]
    padded = np.array([tree + [(0, 0)] * (40 - len(tree)) for tree in trees])
    arrays = padded[..., 0].astype(int), padded[..., 1], list(map(len, trees))
    population = px.Population.from_prefix(*arrays, NAMES, **CONSTANTS)
    for row, tree in zip(population.constants, trees, strict=True):
        free = [value for code, value in tree if code == px.CONSTANT]
        assert row[: len(free)].tolist() == free
    assert_same(WAYS[way](population), population)


def test_piecewise_text_keeps_its_order():
    population = px.Population(["Piecewise((1.5, x0 > 2.5), (3.5*x0, x1 < 4.5))"], **CONSTANTS)
    assert population.constants.tolist() == [[1.5, 2.5, 3.5, 4.5]]
    for way in "text", "sympy":
        assert_same(WAYS[way](population), population)
    with pytest.raises(px.PtxExprError, match="in an order that prefix arrays cannot keep"):
        population.to_prefix(NAMES)


@pytest.mark.parametrize("way", ["text", "prefix"])
def test_a_constant_that_is_used_twice_is_not_written_as_two(way):
    with pytest.raises(px.PtxExprError, match="formula 1 uses one of its constants twice"):
        WAYS[way](px.Population(["1.5", "x0 < 1.5 < x1"], **CONSTANTS))


@pytest.mark.parametrize("way", ["text", "sympy", "pickle"])
def test_a_dialects_operators_keep_their_operands_parameters(way):
    dialect = px.Dialect({"second(a, b)": "b*1.5"}, base="gplearn")
    texts = ["div(1.5, 2.5*X0) + log(3.5)", "second(4.5, X0*5.5)", "sqrt(X1*-0.0 + 6.5)"]
    population = px.Population(texts, dialect=dialect, **CONSTANTS)
    assert_same(WAYS[way](population), population)
    function = sympy.lambdify(sympy.Symbol("X0"), population.to_sympy(0))
    assert_allclose(function(T), 1.5 / (2.5 * T) + np.log(3.5))


def test_fixed_numbers_in_a_dialect_that_replaces_division():
    dialect = px.Dialect({"div(a, b)": "a - b"})
    population = px.Population([x0 + sympy.Rational(1, 3)], dialect=dialect, **CONSTANTS)
    assert_allclose(px.evaluate(WAYS["text"](population), X), [X[:, 0] + 1 / 3])


def test_prefix_arrays_mark_fixed_numbers_only_for_declared_constants():
    for options, fixed in ({}, px.CONSTANT), (CONSTANTS, px.FIXED):
        codes, _, _ = px.Population(["2*1.5 + pi"], **options).to_prefix(["+", "*"])
        assert codes.tolist() == [[0, 1, fixed, px.CONSTANT, fixed]]


def test_a_gpu_reads_fixed_numbers(device, read_on_the_gpu):
    arrays = [[0, px.FIXED, 0, px.CONSTANT, px.VARIABLE]] * 3, [[0, 2, 0, 3, 1]] * 3, [5] * 3
    there = (Foreign(device, np.array(array)) for array in arrays)
    population = px.Population.from_prefix(*there, ["*"], **CONSTANTS)
    assert device in population._formulas.source.program.copies
    assert_allclose(px.evaluate(population, X, params=[7]), [14 * X[:, 1]] * 3)


@pytest.mark.parametrize("declared", [{}, CONSTANTS])
def test_a_whole_float_exponent_is_fitted(declared, place):
    data = px.Dataset({"x": T}, 2 * T**2.6, device=place)
    assert_allclose(px.fit("1.0*x**1.0", data, iterations=100, **declared).params, [2, 2.6])
    assert px.fit("1.0*x**2", data, **declared).params.shape == (1,)


@pytest.mark.parametrize("options", [{}, {"linear_scaling": True}, {"restarts": 3, "seed": 0}])
def test_a_whole_exponent_stays_where_the_base_is_negative(options, place):
    data = px.Dataset({"x": T - 3}, (T - 2.5) ** 2, device=place)
    result = px.fit("(x + 1.0)**2.0", data, iterations=30, **options)
    assert result.params[1] == 2 and result.loss < 1e-20


def test_restarts_leave_a_whole_exponent_whole():
    data = px.Dataset({"x": T - 3}, np.sqrt(2 + (T - 3) ** 2))
    result = px.fit("sqrt(x**2.0 + -1.0)", data, restarts=20, seed=0, iterations=30)
    assert_allclose(result.params, [2, 2])


UNPRINTABLE = """cot(-0) coth(0.0) gamma(-1) 1%0 exp(exp(exp(100.0))) 9**9**9**9 x0//0.0 nan/0.0
hypot(nan*0.0,0) log(nan,-1) atan2(erf(pi),sec(-2.5)) Or(x0,nan) (1<2)**x0 floor(sinh(1e999)/0.0)
coth(0**0.0)"""


@pytest.mark.parametrize("part", UNPRINTABLE.split())
def test_sympy_can_print_what_it_cannot_evaluate(part):
    population = px.Population([f"x0 - {part}", f"x0 + sin({part})*2"])
    for expr in population.to_sympy():
        assert all("x" in show(expr) for show in (str, sympy.latex, sympy.pretty))
    assert_array_equal(px.evaluate(population.to_sympy(), X), px.evaluate(population, X))


@pytest.mark.parametrize(
    ("formula", "text"),
    [
        ("x0 + -0.13", "x0 - 0.13"),
        ("x0 - -0.13*x1/x0 + -2*x1", "x0 + 0.13*x1/x0 - 2*x1"),
        ("x0 + x1*-0.13", "x0 + x1*-0.13"),
        ("x0 + (-0.13)**2*x1", "x0 + (-0.13)**2*x1"),
        ("x0 - (-0.13 + x1)*x0", "x0 - (-0.13 + x1)*x0"),
        ("x0 + fixed(-9.81)*(x1 + -1e-30)", "x0 - fixed(9.81)*(x1 - 1e-30)"),
    ],
)
def test_a_sum_takes_the_sign_of_a_negative_number(formula, text):
    [printed] = px.Population([formula]).to_text()
    assert printed == text
    assert_array_equal(*(px.evaluate(each, X, device="cpu") for each in (formula, printed)))


def test_signs_stay_where_moving_them_would_change_something():
    declared = px.Population(["x0 + -0.5 + -2*x1"], **CONSTANTS)
    assert declared.to_text() == ["x0 + -0.5 - 2*x1"]
    for operator in "sub", "mul":
        dialect = px.Dialect({f"{operator}(a, b)": "hypot(a, b)"})
        assert px.Population(["x0 + -0.5*x1"], dialect=dialect).to_text() == ["x0 + -0.5*x1"]


def test_text_with_fewer_digits():
    formulas = ["1234.5*x0**2 + -0.126789 + 98765*fixed(9.80665)", "x0 < 1.99999e-7 < x1"]
    population = px.Population(formulas, **CONSTANTS)
    assert population.to_text(0, digits=3) == "1230.0*x0**2 - 0.127 + 98765*fixed(9.81)"
    assert population.to_text(digits=2)[1].startswith("x0 < 2e-07")
    for digits in 0, 2.5, True:
        with pytest.raises(px.PtxExprError, match="digits must be"):
            population.to_text(digits=digits)
