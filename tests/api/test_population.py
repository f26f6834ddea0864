"""Building, slicing, storing and printing populations, and evaluating them as a batch."""

import pickle
import random

import numpy as np
import pandas as pd
import pytest
import sympy
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import ptxexpr as px
from benchmarks import forms, workloads
from ptxexpr.frontend.dialects import DIALECTS
from ptxexpr.ops.registry import OPS, ORDERS
from ptxexpr.util.tuning import TUNING
from tests.api.test_random_formulas import to_sympy, with_error_bound

V, C = px.VARIABLE, px.CONSTANT
X = np.array([[1.0, 2.0, 4.0], [3.0, -5.0, 0.5], [7.0, 0.25, -2.0]])
A, B, D = X.T
TEXTS, VALUES = ["x0*x1", "2.5", "x2 - x0", "x1"], np.array([A * B, [2.5] * 3, D - A, B])
x0, x1 = sympy.symbols("x0 x1")


def on_cpu(formulas, data=X, **options):
    return px.evaluate(formulas, data, device="cpu", **options)


def test_every_form_of_the_same_trees(loops_run_by, monkeypatch):
    monkeypatch.setattr(TUNING, "nodes_per_thread", 100)
    trees, (table, _) = workloads.population(60), workloads.table(64, np.float64, seed=1)
    texts = px.Population(map(workloads.text, trees))
    arrays = px.Population.from_prefix(*forms.prefix_arrays(trees))
    expressions = px.Population([to_sympy(tree) for tree in trees])
    with np.errstate(all="ignore"):
        bounded = [with_error_bound(tree, table, np.finfo(float).eps) for tree in trees]
    expected, bounds = np.swapaxes(bounded, 0, 1)
    for population in texts, arrays, expressions:
        assert (abs(on_cpu(population, table) - expected) <= bounds).all()


@pytest.mark.parametrize("rows", [0, 1, 4, 33, 256, 257, 1028])
def test_a_batch_is_formulas_by_rows(rows, dtype, evaluate):
    table = np.random.default_rng(rows).normal(size=(rows, 3)).astype(dtype)
    a, b, d = table.T
    expected = np.array([a * b, np.full(rows, 2.5), d - a, b], dtype)
    assert_array_equal(evaluate(TEXTS, table), expected, strict=True)
    assert_array_equal(evaluate(TEXTS[:1], table), expected[:1], strict=True)
    assert evaluate([], table).shape == (0, rows)


def test_a_batch_broadcasts_and_fills_out(evaluate):
    data, out = {"a": A[:, None], "b": B, "k": 2}, np.zeros((3, 3, 2)).transpose(2, 0, 1)
    assert evaluate(["a*b", "k - b"], data, out=out) is out
    assert_array_equal(out, [A[:, None] * B, np.tile(2 - B, (3, 1))])


def test_a_mixture_keeps_its_order():
    mixture = [x0 * x1, 2.5, "x2 - x0", x1]
    for formulas in mixture, tuple(mixture), iter(mixture), pd.Series(mixture), np.array(TEXTS):
        assert_array_equal(on_cpu(formulas), VALUES)


@pytest.mark.parametrize(
    "index", [np.s_[1:], np.s_[::-2], np.s_[2:2], [3, 0, 0, -2], [True, False, False, True], []]
)
def test_indexing_is_numpys(index):
    part = px.Population(TEXTS)[index]
    assert len(part) == len(VALUES[index])
    assert_array_equal(on_cpu(part), VALUES[index])


def test_members_and_joins():
    population = px.Population(TEXTS)
    assert [each.to_text() for each in population] == [[text] for text in TEXTS]
    assert_array_equal(on_cpu(population[-1], {"x1": B}), [B])  # it needs no other's columns
    assert population.sizes.tolist() == [3, 1, 3, 1]
    arrays = px.Population.from_prefix([[0, V]], [[0, 2]], [2], ["neg"])
    assert_array_equal(on_cpu(arrays + population[:2] + arrays), [-D, *VALUES[:2], -D])
    with pytest.raises(IndexError, match="no formula 4"):
        population[4]
    for index in np.s_[::0], np.s_[1.0:], "x0", [4], True:
        with pytest.raises(px.PtxExprError):
            population[index]
    for other in {"dialect": "pysr"}, {"parameters": ["k"]}, {"variables": ["x0"]}:
        with pytest.raises(px.PtxExprError, match="cannot join"):
            population + px.Population(["x0"], **other)


def test_a_column_in_one_formula_is_never_a_constant_for_another():
    joined = px.Population(["E"]) + px.Population([sympy.Symbol("E")])
    with pytest.raises(px.PtxExprError, match="'E', which is neither"):
        on_cpu(joined)


@pytest.mark.parametrize("bad", ["x0 +", "foo(x0)", sympy.hankel1(0, x0), None, "y"], ids=str)
def test_a_bad_member(bad, evaluate):
    formulas, names = ["x0*x1", bad, x1], ["x0", "x1", "x2"]
    with pytest.raises(px.PtxExprError, match=r"^formula 1: "):
        px.Population(formulas, variables=names)
    population = px.Population(formulas, variables=names, errors="nan")
    assert_array_equal(evaluate(population, X), [A * B, [np.nan] * 3, B])
    assert list(population.errors) == [1]
    assert list((population[::-1] + population[1:]).errors) == [1, 3]


def test_a_missing_column_names_its_first_user():
    with pytest.raises(px.PtxExprError, match="formula 2 uses 'x7'"):
        on_cpu(["x0", "x1", "x7", "x7"])
    with pytest.raises(px.PtxExprError, match="formula 1 uses column 3, but the data has 3"):
        on_cpu(px.Population.from_prefix([[V], [V]], [[0], [3]], [1, 1], []))


@pytest.mark.parametrize(
    ("codes", "values", "length", "message"),
    [
        ([0, V, V], [0, 0, 0], 2, "lacks operands"),
        ([V, V, V], [0, 0, 0], 3, "whole after 1 of its 3"),
        ([0, V, 1], [0, 0, 0], 3, "node 2 has the code 1"),
        ([0, -4, V], [0, 0, 0], 3, "node 1 has the code -4"),
        ([0, 2**40, V], [0, 0, 0], 3, "node 1 has the code"),
        *(([0, V, V], [0, 0, bad], 3, "node 2 is a variable") for bad in (-1, 0.5, np.nan, 1e30)),
        *(([0, V, V], [0, 0, 0], bad, f"length is {bad}") for bad in (0, -1, 4)),
    ],
)
def test_a_malformed_member(codes, values, length, message, loops_run_by):
    good = [0, V, C], [0, 1, 2], 3
    arrays = zip(good, (codes, values, length), good, strict=True)
    arguments = *map(np.array, arrays), ["-"]
    with pytest.raises(px.PtxExprError, match=f"formula 1: .*{message}"):
        px.Population.from_prefix(*arguments)
    population = px.Population.from_prefix(*arguments, errors="nan")
    assert_array_equal(on_cpu(population), [B - 2, [np.nan] * 3, B - 2])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([V], [0], [1], []), "must have the shape"),
        (([[V]], [[0, 0]], [1], []), "must have the shape"),
        (([[V]], [[0]], [1, 1], []), "must have the shape"),
        (([[-1.0]], [[0]], [1], []), "codes must hold"),
        (([[V]], [[0]], [1.0], []), "lengths must hold"),
        (([[V]], [["0"]], [1], []), "values holds text"),
        (([[V]], [[0]], [1], ["sine"]), "did you mean 'sin'"),
        (([[V]], [[0]], [1], ["aq"]), "needs dialect='operon'"),
        (([[V]], [[0]], [1], {"sin"}), "in order"),
    ],
)
def test_malformed_arrays(arguments, message):
    with pytest.raises(px.PtxExprError, match=message):
        px.Population.from_prefix(*arguments, errors="nan")


def test_prefix_arrays_are_not_kept_and_count_columns():
    codes, values = np.array([[0, V, V, 99]], np.int8), np.array([[0, 2, 0, np.nan]])
    population = px.Population.from_prefix(codes, values, [3], ["div"])
    values[:] = codes[:] = 0
    for data in X, pd.DataFrame(X, columns=["c", "b", "a"]), {"x2": D, "x0": A}:
        assert_array_equal(on_cpu(population, data), [D / A])
        assert_array_equal(on_cpu(population, px.Dataset(data, device="cpu")), [D / A])
    with pytest.raises(px.PtxExprError, match="is column 0 to the formulas"):
        on_cpu(population, pd.DataFrame(X, columns=["x1", "x0", "x2"]))


def test_parameters_in_every_form(evaluate):
    population, k = px.Population(["a*x0", "b + x1", "a - b"], parameters=["b", "a"]), X[:, :2]
    expected = [k[0, 1] * A, k[1, 0] + B, [k[2, 1] - k[2, 0]] * 3]
    for params in k, k.tolist(), {"a": k[:, 1], "b": k[:, 0]}, pd.DataFrame(k, columns=["b", "a"]):
        assert_array_equal(evaluate(population, X, params=params), expected)
    assert_array_equal(evaluate(population, X, params=[1, 3]), [3 * A, 1 + B, [2] * 3])
    for params in k.T, [1, 2, 3], {"a": [1, 2], "b": 1}, None, [[1, None]] * 3:
        with pytest.raises(px.PtxExprError, match="param"):
            evaluate(population, X, params=params)


def test_constants_as_parameters(evaluate):
    formulas = ["1.5*x0 + -2.0*x1**2 + 1.5", x0 / 2, sympy.Float(0.5) * x1, "1.0*x0"]
    population = px.Population(formulas, parameters="constants")
    assert population.constant_counts.tolist() == [3, 0, 1, 1]
    assert population.constants.tolist() == [[1.5, -2, 1.5], [0] * 3, [0.5, 0, 0], [1, 0, 0]]
    assert_array_equal(evaluate(population, X), [1.5 * A - 2 * B * B + 1.5, A / 2, B / 2, A])
    params = np.arange(12).reshape(4, 3)
    assert_array_equal(evaluate(population, X, params=params), [B * B + 2, A / 2, 6 * B, 9 * A])
    assert_array_equal(evaluate("2.0*x0 - 1", X, parameters="constants", params=[3]), 3 * A - 1)


def test_a_part_takes_its_rows_of_the_whole_populations_constants():
    population = px.Population(["1.5*x0", "x0*2.5 + 3.5"], parameters="constants")
    assert_array_equal(on_cpu(population[:1], params=2 * population.constants[:1]), [3 * A])
    with pytest.raises(px.PtxExprError, match="no formula uses 'c0'"):
        on_cpu(population, params={"c0": 3})


def test_any_name_reads_back():
    names = ["a·b", "m²", "1a", "", "not", "sin", "π", "é", "a\u200bb", "Piecewise"]
    columns = {name: [float(i)] for i, name in enumerate(names)}
    texts = px.Population(map(sympy.Symbol, names)).to_text()
    assert on_cpu(texts, columns)[:, 0].tolist() == list(range(len(names)))


def test_sympy_can_print_and_lambdify_every_operator():
    operands = dict.fromkeys(ORDERS, ("2", "x0")) | {"lambertw": ("x0", "0")}
    usual = "x0", "x1", "2"
    texts = [
        f"plain_{op.name}({', '.join(operands.get(op.name, usual)[: op.arity])})" for op in OPS
    ]
    population = px.Population([*texts, "nan*x0 + x1**nan", "x0//-inf", "xor(x0, x0)"])
    table = np.array([[0.3, 2.0], [1.5, 0.7], [-0.6, 3.0]])
    # NumPy has no fma, and SciPy's factorial is 0 below 0, unlike sympy's.
    lacking = {"fma": lambda a, b, c: a * b + c, "factorial": lambda x: special.gamma(x + 1)}
    for expr, expected in zip(population.to_sympy(), on_cpu(population, table), strict=True):
        columns = table.T.copy()
        with np.errstate(all="ignore"):
            values = sympy.lambdify([x0, x1], expr, [lacking, "scipy", "numpy"])(*columns)
        real = np.isfinite(expected)
        assert_allclose((values + np.zeros(3))[real], expected[real], 1e-12, err_msg=str(expr))
        assert_array_equal(columns, table.T)


def test_a_dialects_own_numbers_are_no_parameters():
    population = px.Population(["div(X0, 0.5)"], dialect="gplearn", parameters="constants")
    assert population.constants.tolist() == [[0.5]]
    assert_array_equal(on_cpu(population, params=[1e-4]), [[1, 1, 1]])


def random_population(dialect, count=150):
    rng = random.Random(0)
    names = [f"plain_{op.name}" for op in OPS if op.name not in ORDERS]  # which text checks
    names += ["add", "sub", "mul", "div", "pow", "neg"] * 9
    names += [name for name, *_ in DIALECTS[dialect].signatures] * 3
    codes, values, lengths = np.zeros((count, 40), int), np.zeros((count, 40)), []
    for i in range(count):
        wanted, size = 1, 0
        while wanted:
            if size < 8 and rng.random() < 0.7:
                codes[i, size] = rng.randrange(len(names))
                wanted += DIALECTS[dialect].functions[names[codes[i, size]]].arity
            elif rng.random() < 0.7:
                codes[i, size], values[i, size] = V, rng.randrange(3)
            else:
                codes[i, size] = C
                values[i, size] = rng.choice([-0.0, 0, -2, 0.1, 1e-300, -1e22, np.inf, np.nan, 3])
            wanted, size = wanted - 1, size + 1
        lengths.append(size)
    return px.Population.from_prefix(codes, values, lengths, names, dialect=dialect)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_text_and_pickles_read_back_to_the_same_values(dialect):
    population = random_population(dialect)
    expected = on_cpu(population)
    assert 0.3 < np.isfinite(expected).mean() < 1
    assert_array_equal(on_cpu(population.to_text(), dialect=dialect), expected)
    assert_array_equal(on_cpu(pickle.loads(pickle.dumps(population))), expected)
    assert_allclose(on_cpu(population.to_sympy(), dialect=dialect), expected, rtol=1e-13)


def test_text_is_as_one_would_write_it():
    texts = ["a - (b - c)", "(-a)**b**c", "-(a*b)/(c*2.0)", "(a < b) < c", "`a b` + `pi` + E"]
    assert px.Population(texts).to_text() == [*texts[:1], "(-a)**(b**c)", *texts[2:]]
    assert px.Population(texts).to_text(-1) == texts[-1]


def test_sympy_is_ordinary_sympy():
    population = px.Population(["x0*sin(x1) - 2*x0 + pi", "div(x0, x1)"], dialect="gplearn")
    first, second = population.to_sympy()
    assert first.doit() == x0 * sympy.sin(x1) - 2 * x0 + sympy.pi
    assert sympy.lambdify([x0, x1], second)(np.array([6, 6]), np.array([2, 1e-4])).tolist() == [
        3,
        1,
    ]


def test_shared_nodes_are_not_written_out_without_bound():
    expr = x0
    for _ in range(40):
        expr = sympy.Add(sympy.sin(expr, evaluate=False), expr, evaluate=False)
    population = px.Population([expr])
    del expr  # a failure must not try to print it
    with pytest.raises(px.PtxExprError, match="as text"):
        population.to_text()


def test_prefix_arrays_come_back(loops_run_by):
    population = px.Population(["-x1/(2.5 + pi)", "+u", "where(u, 1, x1)"], variables=["u", "x1"])
    codes, values, lengths = population.to_prefix(["+", "div", "neg", "where"], max_len=7)
    assert lengths.tolist() == [6, 1, 4]
    assert codes.tolist() == [[1, 2, V, 0, C, C, C], [V, *[C] * 6], [3, V, C, V, C, C, C]]
    assert values.tolist() == [[0, 0, 1, 0, 2.5, np.pi, 0], [0] * 7, [0, 0, 1, 1, 0, 0, 0]]
    assert px.Population([]).to_prefix([])[0].shape == (0, 0)

    root = px.Population([sympy.cbrt(sympy.Symbol("X2") + 1)], dialect="operon")  # which shares
    names = ["where", "lt", "cbrt", "add"]
    again = px.Population.from_prefix(*root.to_prefix(names), names)
    assert again.to_text() == ["where(1.0 + x1 < 0.0, (1e999*0), cbrt(1.0 + x1))"]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("plain_div(X0, 2)", {}, "formula 1 uses 'plain_div', which is not among"),
        ("t", {}, "formula 1 uses 't', which has no column number"),
        ("X1", {}, "formula 1 uses 'X1', which has no column number"),
        ("X0/2", {"max_len": 2}, "formula 1 has 3 nodes; max_len is 2"),
        ("X0", {"max_len": 2.5}, "must be an integer"),
    ],
)
def test_what_prefix_arrays_cannot_hold(text, options, message):
    population = px.Population(["X0", text], dialect="gplearn", parameters=["X1"])
    with pytest.raises(px.PtxExprError, match=message):
        population.to_prefix(["div"], **options)


def test_the_first_stored_format_opens():
    formulas = {
        "version": 1,
        "operators": ["<variable>", "<number>", "gplearn.div", "<literal>"],
        "nodes": np.array([0, 1, 2, 3], np.uint8),
        "operands": np.array([[0, 0, 0], [0, 0, 0], [1, 0, 0], [0, 0, 0]], np.int32),
        "values": np.array([0, 3.0, 0, np.nan]),
        "starts": np.array([0, 3, 4]),
        "names": ("X1",),
        "constants": [],
        "dialect": "gplearn",
        "numbered": ["X1"],
        "errors": {1: "the formula is empty"},
    }
    state = {"version": 1, "formulas": formulas, "variables": None, "parameters": "constants"}
    population = px.Population.__new__(px.Population)
    population.__setstate__(state)
    assert_array_equal(on_cpu(population, [[9, 2], [9, 0]]), [[1.5, 1], [np.nan] * 2])
    assert population.errors == {1: "the formula is empty"}
    assert population.constants.tolist() == [[3], [0]]
    with pytest.raises(px.PtxExprError, match="newer ptxexpr"):
        population.__setstate__(state | {"version": 3})
