"""Text as people and language models write it. Python's own evaluation is the reference."""

import math
import pickle
import runpy

import numpy as np
import pandas as pd
import pytest
import sympy

import ptxexpr as px
from tests.conftest import ROOT

TABLE = np.random.default_rng(0).uniform(1, 2, (50, 2))
V = np.array([0.4, 1.3, 2.7])


def python_code(rng, depth):
    """Write an expression at random, with brackets only here and there."""
    if not depth:
        return rng.choice(["x[0]", "x[ 1 ]", "1.5", "2", "math.e", "-np.pi", "-0.25"])
    forms = ["{} + {}", "{}*{}", "({})", "np.sinc({})", "np.fmax({}, {})", "({} < {})*1"]
    form = rng.choice([*forms, *["{} if ({}) > 2 else {}", "({} if not ({}) > 1 else {})"] * 2])
    return form.format(*(python_code(rng, rng.integers(depth)) for _ in range(3)))


@pytest.mark.usefixtures("loops_run_by")
def test_random_python_means_what_it_does_to_python_and_prints_so():
    rng = np.random.default_rng(1)
    texts = [python_code(rng, 4) for _ in range(150)]
    want = [[eval(t, {"x": row, "np": np, "math": math}) for row in TABLE[:6]] for t in texts]
    pop = px.Population(texts)
    for each in pop, pop.to_text(), pickle.loads(pickle.dumps(pop)):
        np.testing.assert_allclose(px.evaluate(each, TABLE[:6], device="cpu"), want, atol=1e-14)


def test_a_conditional_keeps_the_order_of_its_constants():
    text = "1.5*x if x > 2.5 else 3.5 if x > 0.5 else 4.5"
    pop = px.Population([text], parameters="constants")
    assert pop.to_text() == [text]
    for each in pop, px.Population(pop.to_sympy(), parameters="constants"):
        assert each.constants.tolist() == [[1.5, 2.5, 3.5, 0.5, 4.5]]
        np.testing.assert_allclose(px.evaluate(each, V), [[4.5, 3.5, 1.5 * 2.7]])


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ("sqr(x) + cube(x)", V**2 + V**3),
        ("Exp(x) + Log[x] + ArcTan(x) + Log[2]", np.exp(V) + np.log(V) + np.arctan(V) + np.log(2)),
        ("lgamma(-x) + gammaln(x)", [math.lgamma(-v) + math.lgamma(v) for v in V]),
        ("x**Rational(1, 3)", np.cbrt(V)),
    ],
)
def test_other_tools_spellings(text, want):
    np.testing.assert_allclose(px.evaluate(text, {"x": V}), want, rtol=1e-13)


def test_a_spelling_yields_to_an_operator_of_one_s_own():
    dialect = px.Dialect({"sqr(x)": "sqrt(x)"})
    assert px.evaluate("sqr(x) + square(x)", [4.0], dialect=dialect) == 18


def test_indexed_names_are_parameters_and_columns():
    data = px.Dataset(TABLE, 2 * TABLE[:, 0] - 0.5 * TABLE[:, 1] ** 3)
    result = px.fit("beta[1]*X[:,0] + beta[0]*x[:, 1]**3", data, parameters="free")
    assert result.parameters == ("beta[0]", "beta[1]")
    np.testing.assert_allclose(result.params, [-0.5, 2])
    np.testing.assert_allclose(result.predict(TABLE), data.y)


def test_an_indexed_name_is_that_of_the_data_first():
    data = {"x[1]": V, "A[0, 2]": 2 * V}
    np.testing.assert_allclose(px.evaluate("x[1] + A[0,2]*k[3]", data, params={"k[3]": 2}), 5 * V)
    assert px.Population(["x[:,1]*`exp[1]`"]).to_text() == ["x[:, 1]*`exp[1]`"]


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        ("a*x[:, 2]", TABLE, "looks like a column"),
        ("a*x[2]", TABLE, "looks like a column"),
        ("a*inputs[:, 0]", TABLE, "part of the data"),
        ("a*x[:, 0]", pd.DataFrame(TABLE, columns=["t", "u"]), "part of the data"),
        ("a*(t - t[0])", {"t": TABLE[:, 0]}, "one row at a time"),
        ("gamma[1]*x0", TABLE, "free parameter or a call"),
        ("a*x[-1]", TABLE, "whole number from 0"),
        ("a*x[0, :]", TABLE, "whole number from 0"),
    ],
)
def test_a_subscript_is_never_a_parameter_by_mistake(text, columns, message):
    with pytest.raises(px.PtxExprError, match=message):
        px.fit(text, px.Dataset(columns, TABLE[:, 0]), parameters="free")


@pytest.mark.parametrize("text", ["x[1]", "x[:, 1]"])
def test_a_subscript_is_not_all_of_a_vector(text):
    with pytest.raises(px.PtxExprError, match="the data is 1-D"):
        px.evaluate(text, V)


def test_an_array_of_parameters_is_told_to_name_its_elements():
    with pytest.raises(px.PtxExprError, match="each element by its own name"):
        px.evaluate("p[0]*x0", TABLE, params={"p": [1, 2]})


def test_julia_s_subscripts_are_not_taken_for_python_s():
    with pytest.raises(px.PtxExprError, match="neither a column"):
        px.evaluate("x[1]", TABLE, dialect="pysr")


def test_a_placeholder_is_a_new_constant_each_time():
    pop = px.Population(["C*x + C", "x", "C*x**2 - C1*0.5"], placeholder="C")
    assert pop.constants.tolist() == [[1, 1], [0, 0], [1, 0.5]]
    result = px.fit(pop[:1], px.Dataset({"x": V}, 3 * V + 7))
    np.testing.assert_allclose(result.params, [[3, 7]])


@pytest.mark.parametrize(
    ("formula", "keywords", "message"),
    [
        ("C*x", {"parameters": "free"}, "can only be 'constants'"),
        ("C*x", {"variables": ["C", "x"]}, "both the placeholder"),
        (sympy.Symbol("C") + 1, {}, "give a string"),
    ],
)
def test_mistakes_with_a_placeholder(formula, keywords, message):
    with pytest.raises(px.PtxExprError, match=message):
        px.Population([formula], placeholder="C", **keywords)


def test_pysr_s_printed_forms(place):
    texts = ["y = x₀ - x₁", "y₁ = -1.5 ^ 2", "x₁", "y", "y == x0", "x0 = 1", "y =", ""]
    pop = px.Population(texts, dialect="pysr", errors="nan")
    assert list(pop.errors) == [5, 6, 7]
    for data in [[5.0, 3.0]], pd.DataFrame({"x0": [5.0], "x1": [3.0]}), {"x1": [3.0], "x0": [5.0]}:
        assert px.evaluate(pop[:3], data, device=place).tolist() == [[2], [2.25], [3]]


def test_pysr_s_underscores_stand_for_spaces():  # github.com/astroautomata/PySR/issues/690
    frame, text = pd.DataFrame({"t": V, "wind speed": 2 * V}), "wind_speed + t"
    f = px.compile(text, dialect="pysr")
    for data in frame, px.Dataset(frame), *[{"t": V, "wind speed": 2 * V}] * 3:
        np.testing.assert_allclose(f(data), 3 * V)
    pop = px.Population([text], dialect="pysr", variables=list(frame))
    np.testing.assert_allclose(px.evaluate(pop, frame.to_numpy()), [3 * V])
    with pytest.raises(px.PtxExprError, match="could be the column"):
        px.evaluate("a_b_c", {"a b_c": V, "a_b c": V}, dialect="pysr")


@pytest.mark.parametrize(
    ("text", "keywords", "cure"),
    [
        ("2*wind speed", {}, "holds a space in `backticks`"),
        ("2*wind_speed", {}, "write `wind speed`, in backticks"),
        ("k*`wind speed`", {}, "parameters='free'"),
        ("k*`wind speed`", {"variables": ["wind speed"]}, "parameters='free'"),
    ],
)
def test_a_message_names_the_cure(text, keywords, cure):
    with pytest.raises(px.PtxExprError, match=cure):
        px.fit(px.Population([text], **keywords), px.Dataset({"wind speed": V}, V))


def test_the_example_finds_the_law_among_the_skeletons(capsys):
    example = runpy.run_path(str(ROOT / "docs" / "examples" / "skeletons.py"))
    best = example["result"][example["best"]]
    np.testing.assert_allclose(best.params, [-1.5, -0.3, 0.8], rtol=0.02)
    assert "np.mean can combine rows" in capsys.readouterr().out
