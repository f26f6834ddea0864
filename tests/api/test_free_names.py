"""parameters="free", which makes a parameter of each name that is no column."""

import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
import sympy
from numpy.testing import assert_allclose

import ptxexpr as px

FREE = {"parameters": "free"}
X = np.linspace(0.5, 3, 20)
TEXTS = ["b*x + a", "a*exp(-c*x)*a + 2.5*b", "pi*x"]  # so the columns are b a, and a c b
TABLE = np.array([[2, 3, 0], [4, 5, 6], [0, 0, 0]])
VALUES = [2 * X + 3, 16 * np.exp(-5 * X) + 15, np.pi * X]


def test_each_formula_numbers_its_own_names(place):
    data = px.Dataset({"x": X}, X, device=place)
    population = pickle.loads(pickle.dumps(px.Population(TEXTS, **FREE)))
    assert_allclose(px.evaluate(population, data, params=TABLE), VALUES)
    assert_allclose(px.evaluate(population[:1], data, params=TABLE[:1]), VALUES[:1])
    assert_allclose(px.score(population, data, params=TABLE), np.mean((VALUES - X) ** 2, 1))
    derivatives = px.jacobian(TEXTS, data, params=TABLE, **FREE)
    assert_allclose(derivatives[0].T, [X, X**0, 0 * X])
    assert_allclose(derivatives[1].T, [8 * np.exp(-5 * X), -16 * X * np.exp(-5 * X), 2.5 * X**0])
    wanted = 2 * np.einsum("fr,frk->fk", VALUES - X, derivatives) / len(X)
    assert_allclose(px.gradient(population, data, params=TABLE), wanted)


def test_names_are_1_unless_they_are_given():
    wanted = [7 * X + 1, np.exp(-X) + 2.5 * 8, np.pi * X]
    assert_allclose(px.evaluate(TEXTS, {"x": X}, params={"b": [7, 8, 9]}, **FREE), wanted)
    assert_allclose(px.evaluate(TEXTS[0], {"x": X}, params={"a": 3}, **FREE), X + 3)
    assert_allclose(px.evaluate(sympy.sympify("a*x + b"), {"x": X}, **FREE), X + 1)
    with pytest.raises(px.PtxExprError, match="no formula has a free name 'd'"):
        px.evaluate(TEXTS, {"x": X}, params={"d": 1}, **FREE)


@pytest.mark.parametrize("compiled", [False, True])
def test_the_columns_of_each_call_decide(compiled):
    text = "a*x0 + b"
    function = px.compile(text, **FREE) if compiled else partial(px.evaluate, text, **FREE)
    assert_allclose(function(X[:, None], params=[2, 3]), 2 * X + 3)
    assert_allclose(function(pd.DataFrame({"a": X, "b": X}), params=[5]), 6 * X)
    assert_allclose(function({"b": X}), 1 + X)


def test_without_data_the_variables_decide():
    population = px.Population(TEXTS, variables=["x"], **FREE)
    assert_allclose(px.evaluate(population.with_params(TABLE), X), VALUES)
    assert px.Population(TEXTS[:1], **FREE).with_params({"a": 3}).to_text() == ["b*x + 3.0"]
    named = px.to_ptx(TEXTS[0], variables=["x"], parameters=["b", "a"])
    assert px.to_ptx(TEXTS[0], variables=["x"], **FREE) == named
    with pytest.raises(px.PtxExprError, match="name the columns with variables"):
        px.to_ptx(TEXTS[0], **FREE)


def test_a_fit_of_free_names():
    data = px.Dataset({"x": X}, 2 * np.exp(-3 / X))
    result = px.fit(["A*exp(-k/x)", "exp(-A/x)*k"], data, iterations=50, **FREE)
    assert_allclose(result.params, [[2, 3], [3, 2]])
    assert_allclose(px.evaluate(result.population, {"x": [3]}), [[2 / np.e]] * 2)
    with pytest.raises(px.PtxExprError, match="parameters='free'"):
        px.fit("A*exp(-k/x)", data)
    with pytest.raises(px.PtxExprError, match="'E' could be Euler's number or a free parameter"):
        px.fit("A*exp(-E/x)", data, **FREE)
    assert_allclose(
        px.fit("A*exp(-E/x)", data, params={"E": 2}, iterations=50, **FREE).params, [2, 3]
    )


def test_derivatives_by_name_need_one_order():
    assert_allclose(px.jacobian(TEXTS[0], {"x": X}, wrt=["a", "b"], **FREE).T, [X**0, X])
    with pytest.raises(px.PtxExprError, match="names in the same order"):
        px.jacobian(TEXTS, {"x": X}, wrt=["a"], **FREE)


def test_a_result_has_the_parameters_to_go_on_from():
    data, texts = px.Dataset({"x": X}, 2 * X + 3), ["a*x + b", "c + a*x"]
    assert px.fit(texts[:1], data, **FREE).parameters == ("a", "b")
    result = px.fit(texts, data, **FREE)
    assert result.parameters == "free"
    again = px.evaluate(texts, data, parameters=result.parameters, params=result.params)
    assert_allclose(again, [2 * X + 3] * 2)


@pytest.mark.parametrize("name", ["x", "x2", "X1"])
def test_a_column_that_an_array_lacks_is_no_parameter(name):
    data = px.Dataset(np.c_[X, X], X)
    with pytest.raises(
        px.PtxExprError, match=f"'{name}' looks like a column, but the data has 'x0'"
    ):
        px.fit(f"a*x1 + {name}", data, **FREE)
    assert_allclose(px.evaluate(f"x1 + {name}", data, params={name: 2}, **FREE), X + 2)


def test_an_element_is_read_at_its_index(place):
    texts = ["p[1]*x + p[0]", "p[0]*x + p[2]", "p[4]", "a*x + p[2]", "q[1]*x - p[1]"]
    vector, data = 10.0 ** np.arange(5), px.Dataset({"x": [2.0]}, device=place)
    found = px.evaluate(texts, data, params=vector, **FREE)
    assert found.tolist() == [[21], [102], [10_000], [2100], [20 - 1000]]
    for text, expected in zip(texts[:3], found, strict=False):
        assert px.evaluate(text, data, params=vector, **FREE) == expected
    assert px.jacobian(texts[1], data, params=vector, **FREE).tolist() == [[2, 0, 1, 0, 0]]
    assert px.evaluate(texts[1], data, params={"p[2]": 5, "p[1]": 9}, **FREE) == 7
    with pytest.raises(px.PtxExprError, match="there are 3 parameter"):
        px.evaluate(texts[1], data, params=[1, 2], **FREE)
    with pytest.raises(px.PtxExprError, match="number the elements from 0"):
        px.evaluate("p[10000000000000000000000]*x", data, **FREE)


@pytest.mark.parametrize(
    ("other", "width"), [("params[3]*x + params[1]", 10), ("a*x + params[1]", 3)]
)
def test_a_fit_leaves_the_elements_that_a_formula_skips(other, width):
    y = 2 * X + 3 + 0.01 * np.sin(9 * X)
    data, (line, covariance) = px.Dataset({"x": X}, y), np.polyfit(X, y, 1, cov=True)
    texts, start = ["params[0]*x + params[2]", other], np.arange(width)
    result = px.fit(texts, data, params=start, **FREE)
    assert_allclose(result.params[0, :3], [line[0], 1, line[1]])
    assert_allclose(result.params[1, 1], line[1])
    assert_allclose(result.covariance[0][np.ix_([0, 2], [0, 2])], covariance, rtol=1e-5)
    assert_allclose(result.bic[0], px.fit("a*x + b", data, **FREE).bic)
    again = px.evaluate(texts, data, parameters=result.parameters, params=result.params)
    assert_allclose(again, [np.polyval(line, X)] * 2)
    assert "params[2]" in str(result[0]) and "params[1]" not in str(result[0])
    assert result.stderr[0, 1] == 0
    assert px.fit(texts, data, params=start, bounds=(1.5, 9), **FREE).params[0, 1] == 1.5
