"""Datasets and scores, against their definitions in long double."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ptxexpr as px
from benchmarks import forms, workloads
from ptxexpr.losses.builtin import LOSSES
from tests.foreign import Foreign

FORMULAS = ["x0*x1", "x1 - 3", "1.5"]  # which round correctly, so that NumPy has their bits
HIGHER_IS_BETTER = ["r2", "pearson"]


def sample(rows, dtype=np.float64):
    rng = np.random.default_rng(rows)
    table = rng.normal(size=(rows, 2)).astype(dtype)
    weights = rng.uniform(0.1, 3, rows) * (np.arange(rows) % 5 != 1)
    predictions = [table[:, 0] * table[:, 1], table[:, 1] - 3, np.full(rows, 1.5)]
    return table, rng.uniform(size=rows), weights, predictions


def defined(loss, p, y, w=None, scaled=False, delta=1):
    w = np.ones(len(y)) if w is None else w
    p, y, w = (np.asarray(each, np.longdouble)[w != 0] for each in (p, y, w))

    def mean(values):
        return np.average(values, weights=w)

    dp, dy = p - p[0] - mean(p - p[0]), y - mean(y)
    if scaled:
        dp = dp * mean(dp * dy) / mean(dp * dp) if dp.any() else dp
        p = dp + mean(y)
    r = abs(p - y)
    return float(
        {
            "mse": lambda: mean(r**2),
            "rmse": lambda: np.sqrt(mean(r**2)),
            "mae": lambda: mean(r),
            "max": r.max,
            "huber": lambda: mean(np.where(r <= delta, r**2 / 2, delta * (r - delta / 2))),
            "r2": lambda: 1 - mean(r**2) / mean(dy**2),
            "pearson": lambda: (
                mean(dp * dy) / np.sqrt(mean(dp**2) * mean(dy**2)) if dp.any() else 0
            ),
            "log_loss": lambda: mean(y * np.logaddexp(0, -p) + (1 - y) * np.logaddexp(0, p)),
            "poisson": lambda: mean(np.exp(p) - y * p),
        }[loss]()
    )


@pytest.mark.parametrize("loss", LOSSES)
def test_every_loss(loss, dtype, score):
    table, y, weights, predictions = sample(300, dtype)
    for w, scaled in [
        (None, False),
        (weights, False),
        (weights, loss not in ("log_loss", "poisson")),
    ]:
        result = score(FORMULAS, (table, y, w), loss=loss, linear_scaling=scaled)
        assert result.dtype == np.float64
        expected = [defined(loss, p, y, w, scaled) for p in predictions]
        assert_allclose(result, expected, rtol=1e-12, atol=1e-15)


@pytest.mark.parametrize("rows", [1, 31, 256, 257, 1024, 1025, 2100])
def test_any_number_of_rows(rows, dtype, score):
    table, y, _, predictions = sample(rows, dtype)
    for loss in "mse", "max":
        expected = [defined(loss, p, y) for p in predictions]
        assert_allclose(score(FORMULAS, (table, y), loss=loss), expected, rtol=1e-13)


@pytest.mark.parametrize("loss", LOSSES)
def test_a_formula_that_is_not_finite_is_worst_and_disturbs_no_other(loss, score):
    x, y, w = np.arange(40.0), np.arange(40) % 2, np.ones(40)
    formulas = ["1/(x - 39)", "-1/(x - 38)", "sqrt(x - 1)", "x", "1/(x - 7)"]
    w[7] = 0
    for scaled in False, loss not in ("log_loss", "poisson"):
        result = score(formulas, (x, y, w), loss=loss, linear_scaling=scaled)
        assert_array_equal(result[:3], -np.inf if loss in HIGHER_IS_BETTER else np.inf)
        expected = [defined(loss, p, y, w, scaled) for p in (x, 1 / np.where(w, x - 7, 1))]
        assert_allclose(result[3:], expected, rtol=1e-11)


def test_float32_residuals_are_squared_in_float64(score):
    x = np.float32([1e30, 1e-30])
    assert_allclose(score("x", (x, [0, 0])), float(x[0]) ** 2 / 2, rtol=1e-15)
    assert_allclose(score("x", (x, [0, 0]), rows=[1]), float(x[1]) ** 2, rtol=1e-15)


def test_huber_delta_and_extreme_logits(score):
    assert score("x", ([0.5, 10], [0, 0]), loss="huber", delta=2) == (0.125 + 18) / 2
    assert_allclose(score("x", ([50.0], [1]), loss="log_loss"), np.exp(-50), rtol=1e-14)
    assert score("x", ([-1e4], [1]), loss="log_loss") == 1e4


def test_a_constant_target(score):
    arrays = [1.0, 2, 3], [0.1] * 3, [1, 2, 4]
    assert score(["0.1", "x", "x/0"], arrays, loss="r2").tolist() == [1, 0, -np.inf]
    assert score(["0.1", "x", "x/0"], arrays, loss="pearson").tolist() == [0, 0, -np.inf]


@pytest.mark.parametrize(
    ("text", "function"),
    [
        ("x + 1e13", lambda x: x + 1e13),
        ("x*1e200", lambda x: x * 1e200),
        ("x*1e-200", lambda x: x * 1e-200),
        ("where(x == 0, 1e9, x)", lambda x: np.where(x == 0, 1e9, x)),
    ],
)
def test_linear_scaling_of_awkward_predictions(text, function, score):
    x, w = np.arange(100.0), np.ones(100)
    y, w[0] = 1e9 + 3 * x + np.sin(x), 1e-30
    p, w_long = function(x).astype(np.longdouble), w.astype(np.longdouble)
    dp, dy = p - np.average(p, weights=w_long), y - np.average(y, weights=w_long)
    slope = (w * dp * dy).sum() / (w * dp * dp).sum()
    result = score(text, (x, y, w), linear_scaling=True, return_scaling=True)
    assert_allclose(result.score, float(np.average((slope * dp - dy) ** 2, weights=w)), rtol=1e-9)
    assert_allclose(result.slope, float(slope), rtol=1e-12)
    assert_allclose(result.intercept, float((y - dy - slope * (p - dp))[1]), rtol=1e-12)


def test_linear_scaling_keeps_what_rounding_a_mean_would_lose(score):
    for loss in "mse", "mae":
        assert score("x", ([1, 1 + 2**-52], [0, 1]), loss=loss, linear_scaling=True) == 0
        assert score("x", ([0, 1], [1, 1 + 2**-52]), loss=loss, linear_scaling=True) == 0


def test_a_dataset_keeps_its_names():
    data = px.Dataset([[1.0, 2.0]], [0], variables=["a", "b"], device="cpu")
    assert px.score(px.Population(["a"], variables=["b", "a"]), data) == 1
    for call in px.score, px.evaluate:
        with pytest.raises(px.PtxExprError, match="already named"):
            call("a", data, variables=["b", "a"])


def test_linear_scaling_tells_close_fits_apart(score):
    x = np.linspace(0, 1, 50)
    formulas, y = ["x + 1e-9*x*x", "x + 1e-10*x*x"], 2 * x + 1
    expected = [defined("mse", x + k * x * x, y, scaled=True) for k in (1e-9, 1e-10)]
    assert_allclose(score(formulas, (x, y), linear_scaling=True), expected, rtol=1e-3)


@pytest.mark.parametrize(
    "rows", [np.s_[10:290], np.s_[::-7], [5, -1, 5, 1, 0], np.arange(300) % 3 == 0], ids=type
)
def test_a_minibatch(rows, score):
    table, y, w, predictions = sample(300, np.float32)
    expected = [defined("r2", p[rows], y[rows], w[rows]) for p in predictions]
    assert_allclose(score(FORMULAS, (table, y, w), loss="r2", rows=rows), expected, rtol=1e-12)


def test_new_params_cost_one_upload(emulator):
    table, y, _, _ = sample(40)
    data, population = (
        px.Dataset(table, y),
        px.Population(["a*x0", "x1 + b"], parameters=["a", "b"]),
    )
    px.score(population, data, params=[0, 0])
    before = emulator.calls.copy()
    result = px.score(population, data, params=[[2, 0], [0, 3]])
    assert_allclose(result, [defined("mse", p, y) for p in (2 * table[:, 0], table[:, 1] + 3)])
    calls = emulator.calls - before
    assert (calls["cuMemcpyHtoDAsync"], calls["cuLaunchKernel"], calls["cuLinkCreate"]) == (1, 1, 0)


def test_a_dataset_is_a_copy_that_evaluate_also_takes(where):
    table, y, _, predictions = sample(40)
    frame = pd.DataFrame({"x1": table[:, 1], "label": "text", "x0": table[:, 0]})
    expected = [defined("mse", p, y) for p in predictions]
    for columns in frame, table:
        own_y = y.copy()[:, None]
        data = px.Dataset(columns, own_y, device=where["device"])
        own_y[:] = 0
        assert_array_equal(px.evaluate(FORMULAS, data, **where), predictions)
        assert_array_equal(px.evaluate(FORMULAS[0], data, **where), predictions[0])
        assert_allclose(px.score(FORMULAS, data, **where), expected)
    table[:] = 0
    assert_allclose(px.score(FORMULAS, data, device="cpu"), expected)
    single = px.evaluate("x1 - 3", data, dtype="float32", **where)
    assert_array_equal(single, frame["x1"].to_numpy("f4") - 3, strict=True)
    with pytest.raises(px.PtxExprError, match="'label' holds text"):
        px.evaluate("label", px.Dataset(frame, device=where["device"]))


def test_device_data_gives_device_scores(device):
    table, y, w, predictions = sample(40, np.float32)
    data = px.Dataset(Foreign(device, table), Foreign(device, y), Foreign(device, w))
    expected, out = [defined("mse", p, y, w) for p in predictions], np.zeros(3)
    assert_allclose(px.score(FORMULAS, data).to_numpy(), expected)
    assert px.score(FORMULAS, data, out=out) is out
    assert_allclose(out, expected)
    assert_array_equal(px.evaluate(FORMULAS, data).to_numpy(), predictions)


def test_no_formulas(score):
    assert score([], ([1.0], [1.0]), linear_scaling=True).shape == (0,)


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ((None,), {}, "has no y"),
        (([1, 2],), {}, r"y has the shape \(2,\), but X has 3 rows"),
        (([1, np.nan, 3],), {}, "y is nan in row 1"),
        (([1, 2, 3], [1, -1, 1]), {}, "row 1 has -1"),
        (([1, 2, 3], [1, 1, np.inf]), {}, "row 2 has inf"),
        (([1, 2, 3], [0, 0, 0]), {}, "no row of nonzero weight"),
        (([1, 2, 3],), {"rows": [3]}, "out of range"),
        (([1, 2, 3],), {"rows": [0.0]}, "integers or booleans"),
        (([1, 2, 3],), {"rows": [True]}, "mask of length 1"),
        (([1, 2, 3],), {"rows": np.s_[2:2]}, "no row"),
        (([1, 2, 3],), {"loss": "MSE"}, "loss must be one of"),
        (([1, 2, 3],), {"loss": "log_loss"}, "y from 0 to 1"),
        (([1, 0, 1],), {"loss": "log_loss", "linear_scaling": True}, "logit"),
        (([1, -2, 3],), {"loss": "poisson"}, "y of 0 or more, but it goes from -2.0 to 3.0"),
        (([1, -2, 3],), {"loss": "poisson", "by_row": True}, "y of 0 or more"),
        (([1, 0, 1],), {"loss": "poisson", "linear_scaling": True}, "log of a rate"),
        (([0, 1e-170, 0],), {"loss": "r2"}, "too small to square"),
        (([0, 1e160, 0],), {"loss": "pearson"}, "too large"),
        (([1, 2, 3],), {"delta": 2}, "only for loss='huber'"),
        (([1, 2, 3],), {"loss": "huber", "delta": 0}, "above 0"),
        (([1, 2, 3],), {"return_scaling": True}, "needs linear_scaling"),
        (([1, 2, 3],), {"fast_math": "no"}, "True or False"),
        (([1, 2, 3],), {"out": np.zeros(1, "f4")}, "out holds float32"),
    ],
)
def test_bad_input(arrays, options, message):
    with pytest.raises(px.PtxExprError, match=message):
        px.score(["x"], px.Dataset([1.0, 2, 3], *arrays, device="cpu"), **options)


def test_many_formulas_on_many_rows_from_many_threads(hardware):
    trees, (table, y) = workloads.population(300), workloads.table(70_001, np.float64)
    population = px.Population.from_prefix(*forms.prefix_arrays(trees))
    data = px.Dataset(table, y, device=hardware)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: px.score(population, data, loss="mae"), range(4)))
    with np.errstate(all="ignore"):
        expected = [abs(workloads.reference(tree, table) - y).mean() for tree in trees]
    assert_allclose(results[0], np.nan_to_num(expected, nan=np.inf, posinf=np.inf), rtol=1e-4)
    assert_array_equal(results, [results[0]] * 4)
    assert_array_equal(px.score(population[::7], data, loss="mae"), results[0][::7])


def test_a_generation_leaves_nothing_behind(emulator):
    data = px.Dataset([1.0, 2.0], [0, 0])
    held = []
    for i in range(5):
        population = px.Population([f"x + {i}"])
        assert px.score(population, data) == ((1 + i) ** 2 + (2 + i) ** 2) / 2
        codes = weakref.ref(population._formulas.source.program)
        del population
        assert codes() is None
        held.append(len(emulator.memory.live))
    assert held[1:] == held[1:2] * 4


@pytest.mark.parametrize("scaled", [False, True])
def test_minibatches_of_changing_sizes_share_one_binding(emulator, scaled):
    table, y, _, _ = sample(40)
    data, population = px.Dataset(table, y), px.Population(["x0", "x0*x1"])
    for rows in np.arange(9), np.arange(20, 29), np.arange(3, 40), None, np.arange(9):
        x, target = (table, y) if rows is None else (table[rows], y[rows])
        predictions = [x[:, 0], x[:, 0] * x[:, 1]]
        if scaled:
            predictions = [np.polyval(np.polyfit(p, target, 1), p) for p in predictions]
        result = px.score(population, data, rows=rows, linear_scaling=scaled)
        assert_allclose(result, [np.mean((p - target) ** 2) for p in predictions])
