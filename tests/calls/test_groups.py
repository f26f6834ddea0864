"""`by_group` and `group=`, against NumPy on each group's own rows."""

import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ptxexpr as px
from ptxexpr.errors import DataError
from ptxexpr.runtime import batch
from ptxexpr.util.tuning import TUNING
from tests.backends.test_chunks import within
from tests.foreign import Foreign, Graph, busy, new_stream

FORMULAS = ["1.5*x0 + 0.5*x1", "2.5*log(x0)", "1000.5 + 0.5*x1*x0", "0.25"]
LABELS = np.array([-7, 3, 10**15, 10**15 + 1])


def predict(x):
    with np.errstate(all="ignore"):
        a, b = x[..., 0], x[..., 1]
        return np.stack([1.5 * a + 0.5 * b, 2.5 * np.log(a), 1000.5 + 0.5 * b * a, 0.25 + 0 * a])


def sample(sizes=(5, 300, 33, 2)):
    """The logarithm is NaN in the second group alone."""
    rng = np.random.default_rng(sum(sizes))
    labels = rng.permutation(np.repeat(LABELS, sizes))
    x = rng.uniform(1, 2, (len(labels), 2)).astype("f4").astype("f8")
    x[np.flatnonzero(labels == LABELS[1])[[0, -1]], 0] = -1
    y = rng.uniform(0, 1, len(labels)) + 10 * LABELS.searchsorted(labels)
    return x, y, rng.uniform(1, 9, len(labels)), labels


def loss_of(name, p, y, w, scaled=False):
    if not (len(y) and np.isfinite(p).all()):
        return -np.inf if name in ("r2", "pearson") else np.inf
    if scaled:
        p = p - p.mean()
        p = np.polyval(np.polyfit(p, y, 1 if np.ptp(p) else 0, w=np.sqrt(w)), p)
    mse, covariance = np.average((p - y) ** 2, weights=w), np.cov(p, y, aweights=w, ddof=0)
    if name == "pearson":
        return covariance[0, 1] / np.sqrt(np.prod(np.diag(covariance))) if np.ptp(p) else 0
    mae, r2 = np.average(abs(p - y), weights=w), 1 - mse / covariance[1, 1]
    return {"mse": mse, "mae": mae, "max": abs(p - y).max(), "r2": r2}[name]


def expected(name, x, y, w, labels, scaled=False):
    masks = [(labels == label) & (w > 0) for label in LABELS]
    return np.array([[loss_of(name, p[m], y[m], w[m], scaled) for m in masks] for p in predict(x)])


def forest(**options):
    arrays = px.Population(FORMULAS).to_prefix(operators := ["add", "mul", "log"])
    return px.Population.from_prefix(*arrays, operators, **options)


@pytest.mark.parametrize(
    ("loss", "scaled"),
    [
        ("mse", False),
        ("max", False),
        ("r2", False),
        ("pearson", False),
        ("r2", True),
        ("mae", True),
    ],
)
def test_each_group_is_scored_by_itself(place, loss, scaled):
    x, y, w, labels = sample()
    w[::9], y[::9], x[::9] = 0, np.nan, np.nan
    data, want = (
        px.Dataset(x, y, w, groups=labels, device=place),
        expected(loss, x, y, w, labels, scaled),
    )
    options = {"loss": loss, "linear_scaling": scaled}
    assert_allclose(px.score(FORMULAS, data, by_group=True, **options), want, 1e-8, 1e-11)
    got = px.score(forest(), data, group=LABELS[[1, 2, 0, 1]], **options)
    assert_allclose(got, want[range(4), [1, 2, 0, 1]], 1e-8, 1e-11)


@pytest.mark.parametrize("how", ["segments", "launches", "skewed", "budget", "streamed"])
def test_long_groups_and_several_targets(place, how, monkeypatch):
    x, y, w, labels = sample((5, 4200 if place == "cpu" else 1100, 33, 2))
    if how == "launches":
        monkeypatch.setattr(TUNING, "max_tasks", 8)
    if how == "skewed":
        monkeypatch.setattr(batch, "_FEW_SEGMENTS", 1)
        monkeypatch.setattr(batch, "_MAX_SEGMENTS_PER_FULL_ONE", 1)
    both, budget = np.c_[y, y**2], 60_000 if how == "streamed" else None
    data = px.Dataset(x, both, w, groups=labels, dtype="f4", device=place, memory_budget=budget)
    assert data.streamed == (how == "streamed")
    want = np.stack([expected("r2", x, each, w, labels) for each in both.T], -1)
    options = {"loss": "r2", "memory_budget": 50_000 if how == "budget" else None}
    population = px.Population(FORMULAS, parameters="constants")
    assert_allclose(px.score(population, data, by_group=True, **options), want, 1e-4)
    got = px.score(population, data, group=LABELS[[1, 3, 1, 0]], **options)
    assert_allclose(got, want[range(4), [1, 3, 1, 0]], 1e-4)


@pytest.mark.parametrize("loss", ["mse", "max", "pearson"])
def test_a_group_that_rows_leaves_empty_has_the_worst_score(place, loss):
    x, y, w, labels = sample()
    rows = np.flatnonzero(labels != LABELS[2]).repeat(2)[::-1]
    data = px.Dataset(x, y, w, groups=labels, device=place)
    got = px.score(FORMULAS, data, by_group=True, rows=rows, loss=loss)
    assert_allclose(got, expected(loss, x[rows], y[rows], w[rows], labels[rows]), 1e-8, 1e-11)
    assert np.isinf(got[:, 2]).all()


@pytest.mark.parametrize("budget", [None, 60_000])
def test_gradients_and_fits_on_each_formulas_own_group(place, budget):
    x, y, w, labels = sample((5, 4200 if place == "cpu" else 1100, 33, 3))
    data = px.Dataset(x, y, w, groups=labels, device=place, memory_budget=budget)
    population = px.Population(["a*x1 + b", "a*log(x0) + b"] * 2, parameters=["a", "b"])
    chosen, start = LABELS[[1, 2, 3, 0]], [0.5, 2.0]
    gradient = px.gradient(population, data, params=start, group=chosen, loss="r2")
    result = px.fit(population, data, params=start, group=chosen, restarts=1, iterations=4)
    curve, options = "x1*x1 + 0.5*x1", {"linear_scaling": True, "iterations": 2}
    scaled = px.fit([curve] * 2, data, group=chosen[1::2], **options)
    for i, label in enumerate(chosen):
        own, own_y, own_w = (array[labels == label] for array in (x, y, w))
        columns = np.c_[np.log(own[:, 0]) if i % 2 else own[:, 1], np.ones(len(own))]
        variation = own_w @ (own_y - np.average(own_y, weights=own_w)) ** 2
        assert_allclose(gradient[i], -2 * own_w * (columns @ start - own_y) @ columns / variation)
        line = np.polyfit(columns[:, 0], own_y, 1, w=np.sqrt(own_w))
        assert_allclose(result.params[i], line, 1e-6)
        assert_allclose(result.loss[i], loss_of("mse", columns @ line, own_y, own_w), 1e-8)
        if i % 2:
            alone = px.fit(curve, px.Dataset(own, own_y, own_w, device="cpu"), **options)
            assert_allclose(scaled.loss[i // 2], alone.loss, 1e-6)
            assert_allclose(scaled.slope[i // 2], alone.slope, 1e-6)


@pytest.mark.parametrize("budget", [None, 50_000])
def test_outputs_on_each_formulas_own_table(place, budget, dtype):
    x = np.random.default_rng(0).uniform(1, 2, (5, 301, 2)).astype(dtype)
    x[1] = np.nan
    data, chosen = px.Dataset(x, device=place), [4, 0, 2, 0]
    options = {"group": chosen, "memory_budget": budget}
    want = predict(x.astype("f8"))[range(4), chosen]
    assert_allclose(px.evaluate(FORMULAS, data, **options), want, 1e-6)
    px.evaluate(forest(), data, out=(out := np.empty((301, 4), dtype).T), **options)
    assert_allclose(out, want, 1e-6)
    got = px.jacobian(["x0*x1"] * 4, data, wrt="variables", **options)
    assert_array_equal(got, x[chosen][..., ::-1])
    rows = np.arange(5 * 301).reshape(5, 301)[:, [7, 3]].T.ravel()
    assert_array_equal(px.evaluate("x1", data, group=2, rows=rows), x[2, [7, 3], 1])


def test_a_budget_holds(device):
    x = np.random.default_rng(0).uniform(1, 2, (12, 100, 2))
    data, chosen = px.Dataset(x, x[..., 0], device="cuda"), np.arange(8)
    population = px.Population(["1.5*x0"] * 8, parameters="constants")
    for call in px.score, px.evaluate, px.jacobian, px.gradient:
        with within(30_000, {"device": "cuda"}):
            got = call(population, data, group=chosen, memory_budget=30_000)
        assert_allclose(got, call(population, data, group=chosen, device="cpu"))


def test_only_the_chosen_groups_must_be_equally_long():
    x, y, w, labels = sample((5, 9, 5, 2))
    w[labels == LABELS[0]] = 0
    data = px.Dataset(x, y, w, groups=labels, device="cpu")
    got = px.evaluate(["x0", "x1"], data, group=LABELS[[2, 0]])
    assert_array_equal(got, [x[labels == LABELS[2], 0], x[labels == LABELS[0], 1]])
    with pytest.raises(DataError, match="equally long, but they have from 5 to 9"):
        px.evaluate(["x0", "x1"], data, group=LABELS[:2])
    assert_array_equal(px.evaluate("x0", data), x[:, 0])


def test_labels_on_the_device_need_no_wait_and_follow_a_graph(device):
    x, y, _, labels = sample((40, 40, 40, 40))
    want, stream = expected("mse", x, y, np.ones(len(y)), labels), new_stream(device)
    data = px.Dataset(*(Foreign(device, each) for each in (x, y)), groups=Foreign(device, labels))
    chosen = Foreign(device, LABELS[[0, 2, 2, 3]].repeat(2), lambda a: a[::2])
    population = forest(device="cuda", parameters="constants")
    options = {"group": chosen, "wait": False, "stream": stream}

    def queue():
        calls = px.score, px.evaluate, lambda *a, **k: px.fit(*a, iterations=2, **k).loss
        return [call(population, data, **options) for call in calls]

    assert_allclose(queue()[0].to_numpy(), want[range(4), [0, 2, 2, 3]])
    with busy(device, stream):
        queue()
    with Graph(device, stream) as graph:
        scores, values, losses = queue()
    chosen.overwrite(LABELS[order := [3, 0, 1, 2]].repeat(2), stream)
    graph.replay()
    assert_allclose(scores.to_numpy(), want[range(4), order])
    assert_allclose(
        values.to_numpy(), [p[labels == g] for p, g in zip(predict(x), LABELS[order], strict=True)]
    )
    assert_allclose(losses.to_numpy()[3], y[labels == LABELS[2]].var())
    graph.destroy()

    wrong = Foreign(device, np.array([3, 4, -7, 3], "i1"))
    for call, shape, worst in (px.score, (4,), np.inf), (px.evaluate, (4, 40), np.nan):
        out = Foreign(device, np.zeros(shape))
        with pytest.raises(DataError, match="element 1 of group is not among"):
            call(population, data, group=wrong, out=out)
        assert_array_equal(out.base()[1], worst)
    one = px.score(population, data, group=Foreign(device, np.array(3, "u2")))
    assert_allclose(one.to_numpy(), want[:, 1])


@pytest.mark.parametrize(
    "names",
    [
        ["b", "c", "a"],
        [2**60 + 1, 2**60 + 2, 2**60],
        [0.5, np.inf, -1.0],
        [("a", 2), ("b", 1), ("a", 1)],
        np.array(["2021", "2022", "2020"], "M8[ns]"),
        pd.array([2**60 + 1, 2**60 + 2, 2**60], "Int64"),
        pd.Categorical(["b", "c", "a"], ["c", "unused", "b", "a"]),
    ],
    ids=["text", "integers", "floats", "tuples", "dates", "nullable", "categories"],
)
def test_any_labels(names):
    labels = pd.Series(names).iloc[[0, 1, 2, 0]].reset_index(drop=True)
    frame = pd.DataFrame({"x": [1.0, 2, 4, 3], "subject": labels})
    for groups in "subject", labels:
        data = pickle.loads(
            pickle.dumps(px.Dataset(frame, np.zeros(4), groups=groups, device="cpu"))
        )
        assert list(data.groups) == list(labels.to_numpy()[[2, 0, 1]])
        assert px.score("x", data, by_group=True).tolist() == [16, 5, 4]
        assert px.score(["x", "x"], data, group=labels.to_numpy()[1:3]).tolist() == [4, 16]
        assert px.score("x", data) == 7.5


def test_a_3d_array_has_a_table_for_each_group():
    x, y = np.arange(24.0).reshape(3, 4, 2), np.arange(12.0).reshape(3, 4)
    want = np.mean((x[..., 1] - y) ** 2, 1)
    assert px.Dataset(x[0]).groups is None
    assert_array_equal(px.score("x1", px.Dataset(x, y, device="cpu"), by_group=True), want)
    data = px.Dataset(x, y, groups=["c", "a", "b"], variables=["u", "v"], device="cpu")
    assert_array_equal(px.score(["v"] * 2, data, group="c"), want[[0, 0]])
    assert_array_equal(px.evaluate("u", data), x[..., 0])
    assert px.score([], data, by_group=True).shape == (0, 3)
    assert px.score([], data, group=[]).shape == (0,)


def test_ten_thousand_small_groups(hardware):
    rng = np.random.default_rng(0)
    x, y = rng.uniform(1, 2, (10_000, 20, 2)), rng.normal(size=(10_000, 20))
    got = px.score(FORMULAS, px.Dataset(x, y, device=hardware), by_group=True)
    assert_allclose(got, np.mean((predict(x) - y) ** 2, -1))


@pytest.mark.parametrize(
    ("groups", "call", "message"),
    [
        ([1, 2], {}, r"groups has the shape \(2,\), but X has 3 rows"),
        ([1, np.nan, 2], {}, "missing value"),
        (["a", None, "b"], {}, "missing value"),
        ([1, "1", 2], {}, "cannot be sorted"),
        ("who", {}, "names the column 'who'"),
        (pd.Series([1, 1, 2], [2, 1, 0]), {}, "in another order"),
        (None, {"by_group": True}, "by_group needs a Dataset that has groups"),
        (None, {"group": 1}, "group needs a Dataset that has groups"),
        ([0, 1, 1], {"group": [0, 2**32]}, "holds 4294967296, which is not among"),
        ([0, 1, 1], {"group": [0, -1]}, "holds -1, which is not among"),
        ([0, 1, 1], {"group": [0, "1"]}, "holds '1', which is not among"),
        ([0, 1, 1], {"group": [0, 1, 1]}, "one for each of the 2 formula"),
        ([0, 1, 1], {"group": pd.Series([0, 1], [1, 0])}, "in another order"),
        ([0, 1, 1], {"group": 0, "by_group": True}, "only one of"),
        ([0, 1, 1], {"by_row": True, "by_group": True}, "only one of"),
    ],
)
def test_bad_groups(groups, call, message):
    frame = pd.DataFrame({"x": [1.0, 2, 3]})
    with pytest.raises(px.PtxExprError, match=message):
        px.score(["x", "x"], px.Dataset(frame, np.ones(3), groups=groups, device="cpu"), **call)


DAYS = pd.to_datetime(["2020-01-02", "2020-01-03", "2020-01-01"])
GAPS = DAYS - DAYS[2]


@pytest.mark.parametrize(
    ("labels", "aliases"),
    [
        ([("a", 2), ("b", 1), ("a", 1)], [("a", 2), [("a", 2)]]),
        ([(1, 2), (2, 1), (1, 1)], [(1, 2)]),
        (DAYS.as_unit("ns"), [DAYS[0], DAYS[0].date(), DAYS[0].to_pydatetime()]),
        (DAYS.as_unit("ns") + pd.Timedelta(1), [DAYS[0] + pd.Timedelta(1)]),
        (list(DAYS), [DAYS[0], np.datetime64("2020-01-02", "ns"), np.datetime64("2020-01-02")]),
        (GAPS.as_unit("ns"), [GAPS[0], GAPS[0].to_pytimedelta()]),
    ],
)
def test_a_label_is_found_in_any_of_its_forms(labels, aliases):
    data = px.Dataset({"x": [1.0, 2, 4]}, np.zeros(3), groups=labels, device="cpu")
    assert px.score("x", data, by_group=True).tolist() == [16, 1, 4]
    assert px.score(["x"] * 3, data, group=list(labels)).tolist() == [1, 4, 16]
    assert [px.score("x", data, group=alias) for alias in aliases] == [1] * len(aliases)


def test_labels_that_are_unknown_or_partly_missing_are_refused():
    data = px.Dataset({"x": [1.0, 2, 4]}, np.zeros(3), groups=DAYS.as_unit("ns"), device="cpu")
    with pytest.raises(DataError, match=r"holds 2021-01-01.*groups: 2020-01-01"):
        px.score("x", data, group=pd.Timestamp("2021-01-01"))
    with pytest.raises(DataError, match="missing value"):
        px.Dataset({"x": [1.0, 2]}, groups=[(1, float("nan")), (1, float("nan"))])


def check_far_apart_weights(make):
    x, y, weights, labels = sample((5, 300, 33, 4))
    factors = np.array([1e200, 1e-200, 1, 1e-300])[LABELS.searchsorted(labels)]
    data = make(x, y, weights * factors, groups=labels)
    want = expected("mse", x, y, weights, labels)
    assert_allclose(px.score(FORMULAS, data, by_group=True), want)
    assert_allclose(px.score(FORMULAS, data, group=LABELS[::-1]), want[:, ::-1].diagonal())
    result = px.fit(["1.5*x1 + 0.5"] * 4, data, group=LABELS[::-1])
    for label, each in zip(LABELS[::-1], result, strict=True):
        own = label == labels
        line, covariance = np.polyfit(x[own, 1], y[own], 1, w=np.sqrt(weights[own]), cov=True)
        assert_allclose(each.params, line, 1e-6)
        assert_allclose(each.covariance, covariance, 1e-6)


def test_a_group_has_its_own_scale_of_weights(place):
    check_far_apart_weights(partial(px.Dataset, device=place))
