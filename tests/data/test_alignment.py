"""Which rows belong together, where pandas objects label them."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import ptxexpr as px
from ptxexpr.integrations.gplearn import SymbolicRegressor

LABELS = {
    "numbers": pd.RangeIndex(4),
    "text": pd.Index(list("abcd")),
    "dates": pd.date_range("2020-01-01", periods=4),
    "repeated": pd.Index([0, 0, 1, 2]),
    "mixed": pd.Index([1, "b", None, 2.5]),
    "pairs": pd.MultiIndex.from_product([[1, 2], ["a", "b"]]),
}


def refused():
    return pytest.raises(px.PtxExprError, match=r"in another order.*\.loc\[.*\.to_numpy\(\)")


@pytest.mark.parametrize("index", LABELS.values(), ids=LABELS)
def test_the_same_labels_in_another_order(index):
    frame = pd.DataFrame({"x": [3.0, 1, 4, 2], "z": 1.0}, index)
    shuffled, y = frame.sort_values("x"), 3 * frame.x
    for arguments in (
        (shuffled, y),
        (shuffled, y.to_frame()),
        (frame, y, shuffled.z),
        (frame.to_numpy(), y, shuffled.z),
        ({"x": frame.x, "z": shuffled.z},),
        ({"k": 1, "x": shuffled.x}, y),
    ):
        with refused():
            px.Dataset(*arguments)
    with refused():
        px.evaluate("x*z", {"x": frame.x, "z": shuffled.z})
    with refused():
        SymbolicRegressor().fit(shuffled, y)
    with refused():
        px.score("x", px.Dataset(frame, y), rows=shuffled.x > 2)
    assert px.score("3*x", px.Dataset(shuffled, 3 * shuffled.x), rows=shuffled.x > 2) == 0
    assert_array_equal(px.evaluate("x", {"x": frame.x, "unused": shuffled.z}), frame.x)


def test_both_cures_and_unrelated_labels():
    frame = pd.DataFrame({"x": [3.0, 1, 4, 2]})
    shuffled, y = frame.sort_values("x"), 3 * frame.x
    assert px.score("3*x", px.Dataset(shuffled, y.loc[shuffled.index])) == 0
    by_position = np.mean((3 * np.sort(frame.x) - y.to_numpy()) ** 2)
    for other in (
        y.to_numpy(),
        *(y.set_axis(LABELS[kind]) for kind in ("text", "pairs", "repeated")),
    ):
        assert px.score("3*x", px.Dataset(shuffled, other)) == by_position


def test_equal_labels_of_other_dtypes_are_in_order():
    hours, x = pd.date_range("2020", periods=3, freq="h", tz="UTC"), np.arange(3.0)
    for one, other in (
        *(
            (pd.RangeIndex(3), pd.Index(range(3), dtype=kind))
            for kind in ("Int64", "int64[pyarrow]")
        ),
        (hours, hours.tz_convert("Asia/Tokyo")),
    ):
        assert px.score("x", px.Dataset(pd.Series(x, one), pd.Series(x, other))) == 0
        with refused():
            px.Dataset(pd.Series(x, one), pd.Series(x, other[::-1]))


def test_a_population_keeps_its_labels():
    population, data = px.Population(pd.Series(["a", "10*a"], ["p", "q"])), np.ones((1, 1))
    params = pd.DataFrame({"a": [1.0, 2.0]}, ["p", "q"])
    for each in pickle.loads(pickle.dumps(population)), population[0] + population[1]:
        assert px.evaluate(each, data, params=params).tolist() == [[1], [20]]
        with refused():
            px.evaluate(each, data, params=params[::-1])


def test_a_frame_of_params():
    table = pd.DataFrame({"formula": ["a", "10*a", "100*a"], "a": [3.0, 1, 2], "b": 0.0})
    shuffled, data = table.sort_values("a"), px.Dataset(np.ones(1), [0])
    population = px.Population(table.formula)
    for formulas, params in (
        (table.formula, shuffled[["a"]]),
        (table.formula.tolist(), shuffled[["a"]]),
        (shuffled.formula, table[["a"]]),
        (population, {"a": shuffled.a}),
        (population, {"a": table.a, "b": shuffled.b}),
        (population[::-1], table[["a"]]),
    ):
        for function in px.evaluate, px.score, px.fit, px.jacobian, px.gradient:
            with refused():
                function(formulas, data, params=params)
    with refused():
        population.with_params(shuffled[["a"]])
    with refused():
        population[shuffled.a > 1]

    taken = px.Population(table.formula.tolist())[[1, 2, 0]]
    for formulas, params in (
        (shuffled.formula, shuffled[["a"]]),
        (population[[1, 2, 0]], shuffled[["a"]]),
        (taken, shuffled[["a"]]),
        (taken, shuffled[["a"]].reset_index(drop=True)),
        (shuffled.formula.tolist(), shuffled.set_index("formula")),
    ):
        assert px.evaluate(formulas, data, params=params).tolist() == [[10], [200], [3]]
