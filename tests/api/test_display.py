"""What objects show of themselves, and a Dataset's y."""

import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import sympy

import ptxexpr as px
from tests.foreign import Foreign, Graph, new_stream

V = np.array([0.5, 1.5, 2.5])
MARKUP = r"<b>$\input{x}$ & 50%"


def cells(shown):
    """Read the HTML, which must be well formed and have all its text inside <code>."""
    root = ElementTree.fromstring(shown._repr_html_())
    assert all(each.tag == "code" or not each.text for each in root.iter())
    assert not any(each.tail for each in root.iter())
    return [[code.text for code in row.iter("code")] for row in root.find("table/tbody")]


def test_a_population_shows_its_first_formulas():
    pop = px.Population(["0.123456789*X0", "1 +", *["X1"] * 1000], dialect="gplearn", errors="nan")
    lines = repr(pop).splitlines()
    assert lines[:3] == [
        "<Population of 1,002 formulas in the gplearn dialect",
        "  [0] 0.123457*X0",
        "  [1] <column 4: the formula ends too early>",
    ]
    assert lines[10:] == ["  [9] X1", "  and 992 more>"]
    assert cells(pop)[0] == ["0", "0.123457*X0"]
    assert repr(pop[:0]) == "<Population of 0 formulas in the gplearn dialect>"


def test_trees_show_wherever_they_are(place):
    pop = px.Population.from_tokens([[0, 1], [0, 0]], ["sin", "x2"], errors="nan", device=place)
    assert repr(pop).startswith("<Population of 2 formulas\n  [0] sin(x2)\n  [1] <an operator")


def test_a_repr_does_not_end_a_capture(device):
    ids, stream = Foreign(device, np.array([[0]])), new_stream(device)
    with Graph(device, stream) as graph:
        pop = px.Population.from_tokens(ids, ["x2"], errors="nan", stream=stream)
        assert repr(pop) == "<Population of 1 formula>"
    graph.replay(stream)
    assert repr(pop).endswith("[0] x2>")


def test_a_long_formula_is_cut_short_even_if_its_text_would_never_end():
    shared = sympy.Symbol("x")
    for _ in range(60):
        shared = sympy.Add(sympy.sin(shared, evaluate=False), shared, evaluate=False)
        hash(shared)
    for formula in " + ".join(["x"] * 5000), shared:
        f = px.compile(formula)
        assert len(repr(f)) < 250 and repr(f).endswith("...>") and f._repr_latex_() is None


def test_a_compiled_formula_is_typeset():
    f = px.compile("sqrt(x)/theta")
    assert repr(f) == "<CompiledFormula: sqrt(x)/theta>"
    assert f._repr_latex_() == r"$\displaystyle \frac{\sqrt{x}}{\theta}$"


def test_a_name_stays_text():
    text, data = f"k*`{MARKUP}`", px.Dataset({MARKUP: V}, 2 * V)
    assert cells(px.Population([text])) == [["0", text]]
    [row] = cells(px.fit(text, data, parameters="free"))
    assert row[2:] == ["CONVERGED", f"2.0*`{MARKUP}`", "k = 2"]
    inside = px.compile(text)._repr_latex_()[1:-1]
    assert r"\input" not in inside and not re.search(r"(?<!\\)[$&%]", inside)
    assert "\x1b" not in repr(px.Population(["`\x1b[2J`"])) + repr(px.compile("`\x1b[2J`"))


def test_a_dataset_shows_its_columns():
    data = px.Dataset({f"c {i}": V for i in range(20)}, device="cpu")
    assert repr(data).startswith("<Dataset of 3 rows and 20 columns, float64, on cpu: 'c 0', 'c 1'")
    assert repr(data).endswith("'c 7', ...>") and data.y is None


@pytest.mark.parametrize(
    ("rows", "targets"), [((6,), ()), ((6,), (2,)), ((2, 3), ()), ((2, 3), (4,))]
)
def test_a_dataset_gives_back_its_y(rows, targets, place):
    y = np.random.default_rng(0).normal(size=rows + targets)
    data = px.Dataset(np.ones((*rows, 2), "f4"), y, device=place)
    np.testing.assert_array_equal(data.y, y, strict=True)
    assert not data.y.flags.writeable


def test_y_comes_back_from_a_gpu(device):
    y = np.random.default_rng(0).normal(size=(300, 2))
    for weights in None, np.arange(300) % 2:
        data = px.Dataset(Foreign(device, np.ones((300, 1), "f4")), Foreign(device, y), weights)
        np.testing.assert_array_equal(data.y, y)


@pytest.mark.parametrize("kind", ["dict", "pandas", "polars", "pyarrow", "records"])
def test_y_and_the_weights_may_be_named(kind):
    columns = {"target": 2 * V + [0, 0, 9], "w": np.array([1.0, 1, 0]), "x": V}
    table = {
        "dict": dict,
        "pandas": pd.DataFrame,
        "polars": lambda c: pytest.importorskip("polars").DataFrame(c),
        "pyarrow": lambda c: pytest.importorskip("pyarrow").table(c),
        "records": lambda c: pd.DataFrame(c).to_records(index=False),
    }[kind](columns)
    data = px.Dataset(table, "target", "w")
    assert px.score("2*x", data) == 0 and data.y.tolist() == [1, 3, 14]
    with pytest.raises(px.PtxExprError, match="The data has 'x'\n"):
        px.score("target", data)
    with pytest.raises(px.PtxExprError, match="did you mean 'target'"):
        px.Dataset(table, "Target")


def test_an_array_has_no_column_to_name():
    with pytest.raises(px.PtxExprError, match="no names of its own"):
        px.Dataset(np.ones((3, 2)), "x1")
