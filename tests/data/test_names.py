"""What a name means: a column, a parameter, a constant, a column's number or a call."""

import pickle

import numpy as np
import pandas as pd
import pytest
import sympy
from numpy.testing import assert_allclose

import ptxexpr as px

T = np.linspace(0.5, 5, 30)
w = sympy.Symbol("w")


def refused(message):
    return pytest.raises(px.PtxExprError, match=message)


def symbols(expr):
    return sorted(symbol.name for symbol in expr.free_symbols)


@pytest.mark.parametrize(("name", "other"), [("E", "e"), ("E", " E"), ("E", "e "), ("pi", "PI")])
def test_a_constant_that_may_be_a_slip_for_a_name(name, other):
    text, data = f"{name}*x", {"x": [1.0], other: [7.0]}
    for each in data, pd.DataFrame(data), px.Dataset(data):
        with refused(f"'{name}' could be the constant or a slip for '{other}'"):
            px.evaluate(text, each)
    with refused("could be the constant"):
        px.evaluate(text, {"x": [1.0]}, params={other: 7})
    assert px.evaluate(text, data | {name: [2.0]}) == 2
    assert_allclose(px.evaluate("exp(1)*x + acos(-1)", data), np.e + np.pi)
    assert_allclose(
        px.evaluate(getattr(sympy, name) * sympy.Symbol("x"), data), getattr(np, name.lower())
    )


@pytest.mark.parametrize("text", ["V*I", "I**2*V", "Abs(1/(1 + I*V))"])
def test_i_in_text_is_a_name(text):
    with refused("uses 'I', which is neither.*imaginary unit"):
        px.evaluate(text, {"V": [1.0], "current": [2.0]})
    assert symbols(px.Population([text]).to_sympy(0)) == ["I", "V"]
    assert px.evaluate("2*I", np.array([4.0])) == 8


def test_what_cannot_be_real_is_nan():
    formulas = [sympy.log(-2) * w, 1 / (w + sympy.I), sympy.Piecewise((w, w > 1), (sympy.I, True))]
    expected = [T * np.nan, T * np.nan, np.where(T > 1, T, np.nan)]
    assert_allclose(px.evaluate(formulas, {"w": T}), expected)


def test_the_cure_for_i_works():
    real = sympy.Symbol("w", real=True)
    magnitude = sympy.Abs(1 / (1 + 3 * sympy.I * real)).expand(complex=True)
    assert_allclose(px.evaluate(magnitude, {"w": T}), abs(1 / (1 + 3j * T)))


@pytest.mark.parametrize("scaled", [False, True])
def test_a_fit_records_the_roles(scaled):
    data = px.Dataset({"E": T, "I": T[::-1]}, 3 * T * T[::-1] + np.pi)
    fitted = px.fit(["1.5*E*I + pi"], data, linear_scaling=scaled, iterations=50).population
    for each in fitted, (fitted + fitted)[1], pickle.loads(pickle.dumps(fitted)):
        assert symbols(each.to_sympy(0)) == ["E", "I"] and each.to_sympy(0).has(sympy.pi)
        assert "*`E`*I + pi" in each.to_text(0)
        assert_allclose(px.evaluate(each, {"E": 2, "I": [5], "pi": 100}), [[30 + np.pi]])
        with refused("uses 'E'"):
            px.evaluate(each, {"I": [5]})


def test_declared_names_record_their_roles():
    population = px.Population(["E*pi*oo"], variables=["E"], parameters=["oo"])
    assert symbols(population.to_sympy(0)) == ["E", "oo"]
    with refused("'pi' is a constant, as it is not in variables"):
        px.evaluate(population, {"E": [1], "pi": [3]}, params=[1])
    with refused("uses 'E'"):
        px.evaluate(population, {"x": [1]}, params=[1])


@pytest.mark.parametrize("other", ["`pi`*x", sympy.Symbol("pi"), "pi*`pi`"], ids=str)
def test_one_member_never_changes_anothers_constants(other):
    declared = px.Population(["pi*x", other], variables=["x"], errors="nan")
    assert list(declared.errors) == [1]
    assert_allclose(px.evaluate(declared, [[2.0]]), [[2 * np.pi], [np.nan]])
    for both in px.Population(["pi*x", other]), px.Population(["pi*x"]) + px.Population([other]):
        assert [symbols(each)[0] for each in both.to_sympy()] == ["x", "pi"]
        assert both.to_text(0) == "pi*x" == both.to_text()[0]
        assert_allclose(px.evaluate(both[0], {"x": [2.0]}), [[2 * np.pi]])
        with refused("formula 1 uses 'pi'"):
            px.evaluate(both, {"x": [2.0]})


def test_one_member_never_numbers_anothers_columns():
    both = px.Population.from_prefix([[px.VARIABLE]], [[0]], [1], []) + px.Population(["2*x0"])
    frame = pd.DataFrame({"a": [3.0], "b": [5.0]})
    for each in both, pickle.loads(pickle.dumps(both)):
        assert px.evaluate(each, frame.to_numpy()).tolist() == [[3], [6]]
        assert px.evaluate(each[0], frame) == 3
        assert px.evaluate(each[1], frame.rename(columns={"b": "x0"})) == 10
        with refused("formula 1 uses 'x0'"):
            px.evaluate(each, frame)


def test_a_series_with_text_labels_is_one_row():
    frame = pd.DataFrame({"dose": [4.0, 5.0], "age": [30, 40], "name": ["a", "b"]})
    for row in frame.iloc[0], frame[["dose", "age"]].iloc[0], px.Dataset(frame.iloc[0]):
        assert px.evaluate("2*dose", row).tolist() == [8]
        assert px.evaluate(["dose + age", "1"], row).tolist() == [[34], [1]]
    with refused("'name' holds text"):
        px.evaluate("name", frame.iloc[0])

    column = frame.set_index("name").dose
    with refused(r"one row, so for a column pass its \.to_numpy"):
        px.evaluate("2*dose", column)
    assert px.evaluate("2*x", column, variables=["x"]).tolist() == [8, 10]
    assert px.evaluate("2*x", frame.dose).tolist() == px.evaluate("2*x", {"x": column}).tolist()


@pytest.mark.parametrize(
    ("dialect", "first", "second"),
    [
        ("gplearn", "X0", "X1"),
        ("deap", "ARG0", "ARG1"),
        ("operon", "X1", "X2"),
        ("pysr", "x0", "x1"),
    ],
)
def test_a_tools_numbered_columns(dialect, first, second):
    def evaluate(text, names, **options):
        frame = pd.DataFrame([[7.0, 2.0]], columns=names)
        values = [
            px.evaluate(text, x, dialect=dialect, **options) for x in (frame, px.Dataset(frame))
        ]
        assert values[0] == values[1]
        return values[0]

    text = f"{first} - {second}"
    assert evaluate(text, ["m", "r"]) == evaluate(text, [first, second]) == 5
    assert evaluate(text, ["m", "r"], params={second: 1}) == 6
    assert evaluate(text, [second, first], variables=[second, first]) == -5
    assert px.evaluate([text, "r"], pd.DataFrame({"m": [7], "r": [2]}), dialect=dialect).sum() == 7
    for formula, names in (second, [second, "r"]), (first, [second, "r"]), (text, [second, first]):
        with refused("to go by name, give"):
            evaluate(formula, names)
    with refused(f"uses '{first}'"):  # a tool that prints names does not also number the columns
        evaluate(f"{first} - r", ["m", "r"])
    with refused(f"uses '{first}'"):
        px.evaluate(text, {"m": [7], "r": [2]}, dialect=dialect)


def test_plain_names_are_no_places():
    with refused("uses 'x0'"):
        px.evaluate("x0", pd.DataFrame({"m": [7.0]}))
    assert px.evaluate("x", pd.DataFrame({"y": [7.0], "x": [2.0]}), dialect="esr") == 2


@pytest.mark.parametrize("text", ["gamma[3]*x", "gamma [ 3 ]*x", "x*exp(gamma[3])"])
def test_an_indexed_name_is_not_a_call(text):
    population = pickle.loads(pickle.dumps(px.Population(["x", text])))
    for data, params in (
        ({"x": [2.0]}, {"gamma[3]": 10}),
        ({"x": [2.0]}, {"gamma": [1, 2]}),
        (px.Dataset({"x": [2.0], "gamma[3]": [10]}), None),
    ):
        assert px.evaluate(["x", "x*gamma(3)"], data, params=params).tolist() == [[2], [4]]
        with refused(r"formula 1: gamma\[3\] would call gamma"):
            px.evaluate(population, data, params=params)
        assert px.evaluate(population[0], data, params=params) == 2


@pytest.mark.parametrize(("text", "name"), [("gamma[3]*x", "gamma[3]"), ("E*x", "e")])
def test_ambiguity_is_refused_where_there_is_no_data(text, name):
    for call in (
        lambda: px.Population([text], parameters=[name]).with_params([5.0]),
        lambda: px.Population([text]).with_params({name: 5.0}),
        lambda: px.Population([text], variables=["x", name]),
        lambda: px.to_ptx(text, variables=["x", name]),
    ):
        with refused("in backticks"):
            call()
    assert list(px.Population(["x", text], variables=["x", name], errors="nan").errors) == [1]


@pytest.mark.parametrize(("dialect", "names"), [(None, ["x1", "x2"]), ("gplearn", ["X1", "X2"])])
def test_a_fit_records_names_that_look_like_other_columns_numbers(dialect, names):
    table, text = np.column_stack([T, T * T]), [f"1.5*{names[0]}"]
    for data, variables in (
        (px.Dataset(table, T), names),
        (px.Dataset(table, T, variables=names), None),
        (px.Dataset(pd.DataFrame(table, columns=names), T), names),
        (px.Dataset(pd.DataFrame(table, columns=names), T, variables=names), None),
    ):
        fitted = px.fit(text, data, variables=variables, dialect=dialect).population
        assert_allclose([px.evaluate(fitted, each) for each in (data, table)], [[T], [T]])


def test_a_row_has_no_numbered_columns():
    with refused("one row, so for a column"):
        px.evaluate("X0*2", pd.Series([3.0, 1.0], index=["a", "b"]), dialect="gplearn")


def test_square_brackets_still_call():
    assert px.evaluate("gamma[3]*x", {"x": [2.0]}) == 4
    assert px.evaluate("gamma[gamma]", {"gamma": [4.0]}, device="cpu") == 6
    assert px.evaluate("`gamma[3]`*[x]", {"x": [2.0]}, params={"gamma[3]": 10}) == 20


@pytest.mark.parametrize(
    "equation", ["y == a*x", "((y) == a*x)", sympy.Eq(*sympy.sympify(["y", "a*x"]))], ids=str
)
def test_an_equation_is_no_prediction(equation):
    data, options = px.Dataset({"x": T, "y": 2 * T}, 2 * T), {"params": {"a": 2}}
    assert px.evaluate(equation, data, **options).all()
    population = px.Population(["a*x", equation])
    for function in px.score, px.fit, px.gradient:
        with refused("the formula is an equation; pass only the side"):
            function(equation, data, **options)
        for each in population, pickle.loads(pickle.dumps(population)), population.to_text():
            with refused("formula 1 is an equation"):
                function(each, data, **options)


def test_a_truth_value_can_be_scored():
    data = px.Dataset(T, T > 2)
    arrays = px.Population.from_prefix([[0, -1, -1]], [[0, 0, 0]], [3], ["=="])
    texts = [
        "eq(x0, x0)",
        "(eq(x0 == x0, 1))",
        "(x0 == x0)*1",
        "(x0 > 0) == (x0 < 9)",
        *arrays.to_text(),
    ]
    for each in texts, arrays:
        assert_allclose(px.score(each, data), np.mean(T <= 2))


def test_constants_is_no_phantom_parameter():
    data = px.Dataset({"x": T}, 2 * T)
    with refused("parameters='constants' goes alone"):
        px.fit("w*sin(1.5*x)", data, parameters=["w", "constants"])
    with refused("goes alone"):
        px.Population(["1.5*x"], parameters=["constants"])
    assert_allclose(px.fit("constants*x", data, parameters=["constants"]).params, [2])
