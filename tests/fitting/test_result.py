"""A fit's result: predicting, scoring, indexing, printing and pickling."""

import gc
import pickle
import weakref

import numpy as np
import pandas as pd
import pytest
import sympy
from numpy.testing import assert_allclose, assert_array_equal

import ptxexpr as px

X = np.linspace(0.5, 3, 40)
Y = 2.5 * np.exp(-0.8 * X) + np.random.default_rng(0).normal(0, 0.02, len(X))
TEXTS = ["a*exp(-b*x)", "b/x + c", "log(-a*a*x)", "x"]


def fit_texts(device="cpu"):
    return px.fit(TEXTS, px.Dataset({"x": X}, Y, device=device), parameters="free", iterations=30)


@pytest.mark.parametrize("many", [False, True])
def test_other_rows_get_the_line_that_was_fitted(place, many):
    data = px.Dataset({"x": X}, X**3, device=place)
    result = px.fit(["x"] if many else "x", data, rows=slice(20), linear_scaling=True)
    line = np.polyval(np.polyfit(X[:20], X[:20] ** 3, 1), X)
    errors, shape = (line - X**3)[20:], (1,) * many
    assert_allclose(result.predict({"x": X}), line.reshape(*shape, -1), strict=True)
    rest = {"rows": slice(20, None)}
    assert_allclose(result.score(data, **rest), np.full(shape, np.mean(errors**2)), strict=True)
    assert_allclose(result.score(data, loss="mae", **rest), np.mean(abs(errors)))
    with pytest.raises(px.PtxExprError, match="takes no linear_scaling="):
        result.score(data, linear_scaling=True)


def test_an_array_has_the_columns_of_the_fit():
    table = np.column_stack([X, X**2])
    for data in pd.DataFrame(table, columns=["u", "v"]), table:
        data = px.Dataset(data, 3 * X**2, variables=["u", "v"] if data is table else None)
        result = pickle.loads(pickle.dumps(px.fit("1.0*v", data)))
        assert_allclose(result.predict(np.array([[5.0, 2]])), [6])
        assert_allclose(result.predict(pd.DataFrame({"v": [5.0], "u": [2]})), [15])
        assert_allclose(result.score(px.Dataset(table, 3 * X**2 + 2)), 4)


def test_indexing(place):
    result = fit_texts(place)
    assert len(result) == 4 and [each.status for each in result] == result.status.tolist()
    for index in slice(1, None, 2), [1, -1], np.array([False, True, False, True]):
        part = result[index]
        assert_array_equal(part.params, result.params[[1, 3]])
        assert_array_equal(part.predict({"x": X}), result.predict({"x": X})[[1, 3]])
        assert_allclose(part.stderr, fit_texts().stderr[[1, 3]], rtol=1e-6)
    one = result[::-1][2]
    assert one.status is px.FitStatus.CONVERGED and one.loss == result.loss[1] and one
    slope, intercept = np.polyfit(1 / X, Y, 1)
    assert_allclose(one.predict({"x": X}), slope / X + intercept, rtol=1e-6, strict=True)
    assert_allclose(one.covariance, np.polyfit(1 / X, Y, 1, cov=True)[1], strict=True)
    assert len(empty := result[:0]) == 0 and empty.stderr.shape == (0, 2) and empty.to_frame().empty
    with pytest.raises(IndexError, match="no formula 4"):
        result[4]
    with pytest.raises(TypeError, match="single formula"):
        one[0]


def test_the_frame_and_the_repr():
    data = px.Dataset({"x": X}, 2 * X - 0.125)
    texts = ["a*x + loss", "b*x**2 + a", "log(-x)"]
    result = px.fit(texts, data, parameters="free", iterations=30)
    b, a = np.polyfit(X**2, 2 * X - 0.125, 1)
    for each in result, pickle.loads(pickle.dumps(result)):
        frame = each.to_frame()
        assert list(frame) == ["formula", "size", "loss", "status", "iterations", "a", "loss_", "b"]
        assert frame.status.tolist() == ["CONVERGED", "CONVERGED", "NOT_FINITE"]
        wanted = [[2, -0.125, np.nan], [a, np.nan, b], [np.nan] * 3]
        assert_allclose(frame[["a", "loss_", "b"]], wanted, rtol=1e-6)
        assert_allclose(px.score(frame.formula, data), frame.loss, atol=1e-25)
        assert repr(each[0]).endswith("\n  2.0*x - 0.125  (a = 2, loss = -0.125)>")
        assert repr(each).splitlines()[::3] == [
            "<FitResult: 2 CONVERGED, 1 NOT_FINITE",
            "  [2] loss inf: log(-x)>",
        ]
    lines = repr(px.fit([f"x + {n}" for n in range(30, 0, -1)], data)).splitlines()
    assert len(lines) == 11 and lines[1].startswith("  [28] ") and lines[1].endswith("x + 2")
    assert "backtick" in repr(px.fit([sympy.Symbol("`")], px.Dataset({"`": X}, X)))


def test_a_pickle_has_the_statistics_that_were_asked_for():
    stderr = (result := fit_texts()).stderr
    stored = pickle.loads(pickle.dumps(result))
    assert_array_equal(stored[1].stderr, stderr[1])
    assert_array_equal(stored[1].predict({"x": X}), result[1].predict({"x": X}))
    with pytest.raises(px.PtxExprError, match="pickled FitResult has no data"):
        stored.bic  # noqa: B018


def test_a_result_lets_a_closed_dataset_go():
    with px.Dataset({"x": X}, Y, device="cpu") as data:
        asked, unasked = (px.fit("1.0*x", data) for _ in range(2))
        assert asked.rank == 1
        store = weakref.ref(data._store)
    gc.collect()
    assert store() is None and asked.stderr > 0 and unasked.predict({"x": X}).shape == X.shape
    with pytest.raises(px.PtxExprError, match="Dataset was closed; ask for uncertainties"):
        unasked.stderr  # noqa: B018


def test_huber_keeps_the_delta_of_the_fit():
    data = px.Dataset({"x": X}, Y, device="cpu")
    result = px.fit("1.0*x", data, loss="huber", delta=0.01)
    gaps = abs(result.params * X - Y)
    for given, delta in (None, 0.01), (0.5, 0.5):
        wanted = np.where(gaps < delta, gaps**2 / 2, delta * (gaps - delta / 2)).mean()
        assert_allclose(result.score(data, loss="huber", delta=given), wanted)
    assert_allclose(result.score(data, loss="mae"), gaps.mean())


def test_a_fitted_value_takes_the_sign_before_it():
    texts = ["-b*x", "x + -b*x", "x - -b", "(-b)**2*x", "x**-b", "-c*x"]
    data = px.Dataset({"x": X}, Y, device="cpu")
    result = px.fit(texts, data, params={"b": 0.8, "c": -0.8}, iterations=0)
    printed = result.population.to_text()
    assert printed == ["-0.8*x", "x - 0.8*x", "x + 0.8", "(-0.8)**2*x", "x**(-0.8)", "0.8*x"]
    assert_array_equal(px.evaluate(printed, data), result.predict(data))


def test_rounding_does_not_overflow():
    population = px.Population(["1.797e308*x", "-1.797e308*x", "1e999*x"])
    assert population.to_text(digits=3) == ["1.79e+308*x", "-1.79e+308*x", "1e999*x"]
