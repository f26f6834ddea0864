"""`rows=` for `evaluate` and `jacobian`, and `score(by_row=True)`."""

import numpy as np
import pandas as pd
import pytest
from scipy import special

import ptxexpr as px
from ptxexpr.errors import DataError, OptionError
from ptxexpr.util.tuning import TUNING
from tests.foreign import Foreign

ROWS = 600
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(ROWS, 3)), RNG.random((ROWS, 2))
WEIGHTS = RNG.integers(0, 4, ROWS).astype(float)
INDICES, MASK = RNG.integers(-ROWS, ROWS, 530), RNG.random(ROWS) < 0.3
SELECTIONS = INDICES, MASK, slice(7, 300), slice(None, None, -3), INDICES[:0]
FORMULAS = ["x0*x2", "sqrt(x2)", "2"]
with np.errstate(invalid="ignore"):
    VALUES = np.array([X[:, 0] * X[:, 2], np.sqrt(X[:, 2]), np.full(ROWS, 2)])
LOSSES = {
    "mse": lambda p, y: (p - y) ** 2,
    "r2": lambda p, y: (p - y) ** 2,
    "max": lambda p, y: abs(p - y),
    "huber": lambda p, y: special.huber(0.5, p - y),
    "log_loss": lambda p, y: np.logaddexp(0, p) - y * p,
    "poisson": lambda p, y: np.exp(p) - y * p,
    "gamma(1 + target) * (prediction % 0.7)": lambda p, y: special.gamma(1 + y) * (p % 0.7),
}


def host(array):
    return array.to_numpy() if isinstance(array, px.DeviceArray) else array


def terms(loss, predictions, y):
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(LOSSES[loss](predictions, y), nan=np.inf, posinf=np.inf)


def test_evaluate_takes_rows_of_any_data(place):
    resident = px.Dataset(X, Y, WEIGHTS, device=place)
    streamed = px.Dataset(X, device=place, memory_budget=25_000)
    assert streamed.streamed
    for data in resident, streamed, X:
        for rows in SELECTIONS:
            values = px.evaluate(FORMULAS, data, rows=rows, device=place)
            np.testing.assert_array_equal(values, VALUES[:, rows])
    slopes = px.jacobian("x0*x2", resident, wrt="variables", rows=INDICES)
    np.testing.assert_array_equal(slopes, X[INDICES, ::-1] * [1, 0, 1])


def test_evaluate_takes_rows_on_the_device(device, monkeypatch):
    small = (X * 10).astype("i2")
    for data in px.Dataset(small, dtype="f4", device="cuda"), Foreign(device, small), small:
        for rows in INDICES.astype("i4"), MASK, np.zeros(ROWS, bool):
            values = px.compile("x0*x2", device="cuda")(data, rows=Foreign(device, rows))
            np.testing.assert_array_equal(host(values), (small[:, 0] * small[:, 2])[rows])
    monkeypatch.setattr(TUNING, "local_chunk_bytes", 20_000)
    wrong = Foreign(device, np.append(INDICES, ROWS))
    for formula in "x0", "1":
        with pytest.raises(DataError, match="element 530 of rows is out of range"):
            px.evaluate(formula, px.Dataset(X, device="cuda"), rows=wrong)


def test_out_may_be_a_column_whose_rows_are_chosen(monkeypatch):
    monkeypatch.setattr(TUNING, "local_chunk_bytes", 8000)
    x, order = X[:, 0].copy(), RNG.permutation(ROWS)
    px.evaluate("-x", {"x": x}, rows=order, out=x, device="cpu")
    np.testing.assert_array_equal(x, -X[order, 0])


def test_rows_are_checked():
    with pytest.raises(DataError, match="one axis of rows"):
        px.evaluate("x", {"x": X}, rows=[0])
    with pytest.raises(DataError, match="rows holds 600"):
        px.evaluate("x0", X, rows=[ROWS])
    frame = pd.DataFrame({"x": X[:, 0]})
    with pytest.raises(DataError, match="order"):
        px.evaluate("x", frame, rows=(frame.x > 0)[::-1])
    with pytest.raises(OptionError, match="pearson"):
        px.score("x0", px.Dataset(X, Y), loss="pearson", by_row=True)


@pytest.mark.parametrize("loss", LOSSES)
def test_by_row_gives_each_rows_term(place, loss):
    data, how = px.Dataset(X, Y[:, 0], device=place), {"delta": 0.5} if loss == "huber" else {}
    found = px.score(FORMULAS, data, loss=loss, by_row=True, **how)
    np.testing.assert_allclose(found, terms(loss, VALUES, Y[:, 0]), 1e-12)


@pytest.mark.parametrize("budget", [None, 40_000])
def test_by_row_with_weights_targets_and_rows(place, budget, dtype):
    y = np.where(WEIGHTS[:, None] > 0, Y, np.nan)
    data = px.Dataset(X.astype(dtype), y, WEIGHTS, device=place, memory_budget=budget)
    expected = np.where(WEIGHTS[:, None] > 0, terms("mse", VALUES[..., None], y), 0)
    close = {"rtol": 1e-5, "atol": 1e-6} if dtype == "f4" else {"rtol": 1e-12}
    for rows in None, INDICES, INDICES[:0]:
        found = px.score(FORMULAS, data, by_row=True, rows=rows)
        np.testing.assert_allclose(found, expected[:, ... if rows is None else rows, :], **close)
    out = np.empty((2, MASK.sum())).T
    assert px.score(FORMULAS[0], data, by_row=True, rows=MASK, out=out) is out
    np.testing.assert_allclose(out, expected[0, MASK], **close)


def test_by_row_follows_the_line_of_the_chosen_rows(place):
    data, p, w = px.Dataset(X, Y, WEIGHTS, device=place), VALUES[0, INDICES], WEIGHTS[INDICES]
    slope, intercept = np.polyfit(p, Y[INDICES], 1, w=np.sqrt(w))
    scaled = {"linear_scaling": True, "return_scaling": True, "by_row": True, "rows": INDICES}
    residuals = (p[:, None] * slope + intercept - Y[INDICES]) * (w > 0)[:, None]
    for loss in "mae", "abs(prediction - target)":
        found = px.score(FORMULAS[:2], data, loss=loss, **scaled)
        np.testing.assert_allclose(found.score[0], abs(residuals), atol=1e-13)
        np.testing.assert_allclose([found.slope[0], found.intercept[0]], [slope, intercept], 1e-11)
        assert np.isinf(found.score[1, w > 0]).all()


def test_by_row_keeps_the_shape_of_the_rows(place, monkeypatch):
    monkeypatch.setattr(TUNING, "local_chunk_bytes", 30_000)
    data = px.Dataset({"x": X[:, 0].reshape(20, 30)}, Y.reshape(20, 30, 2), device=place)
    expected = ((X[:, :1] - Y) ** 2).reshape(20, 30, 2)
    np.testing.assert_allclose(px.score("x", data, by_row=True), expected, 1e-14)


def test_by_row_refuses_targets_that_are_no_probabilities(place):
    with pytest.raises(DataError, match="log_loss needs y from 0 to 1"):
        px.score("x0", px.Dataset(X, 2 * Y, device=place), loss="log_loss", by_row=True)


def test_by_row_on_the_device(device, dtype):
    x = X.astype(dtype)
    expected = (x[:, 0] - Y[:, 0]) ** 2
    for weights in None, Foreign(device, WEIGHTS):
        data = px.Dataset(Foreign(device, x), Foreign(device, Y).column(0), weights)
        found = px.score("x0", data, by_row=True, rows=Foreign(device, INDICES)).to_numpy()
        np.testing.assert_array_equal(found, (expected * (not weights or WEIGHTS > 0))[INDICES])
        assert "host_targets" not in vars(data._open())


def test_a_forest_takes_rows_without_a_wait(device):
    codes, values = [[0, px.VARIABLE, px.VARIABLE]] * 2, [[0, 0, 2.0], [0, 1, 1]]
    arrays = (Foreign(device, np.array(each)) for each in (codes, values, [3, 3]))
    population, rows = px.Population.from_prefix(*arrays, ["mul"]), Foreign(device, INDICES)
    data, expected = px.Dataset(X, Y[:, 0], device="cuda"), np.array([VALUES[0], X[:, 1] ** 2])
    for each in data, Foreign(device, X):
        found = px.evaluate(population, each, rows=rows, wait=False)
        np.testing.assert_array_equal(found.to_numpy(), expected[:, INDICES])
    found = px.score(population, data, loss="max", rows=rows, by_row=True, wait=False)
    np.testing.assert_array_equal(found.to_numpy(), abs(expected - Y[:, 0])[:, INDICES])
