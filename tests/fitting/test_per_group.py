"""`per_group=`, against SciPy and NumPy on the problem with a column for each group's parameter."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize

import ptxexpr as px
from ptxexpr import FitStatus
from ptxexpr.errors import DataError, InputTypeError, OptionError
from ptxexpr.util.tuning import TUNING
from tests.foreign import Foreign, Graph, new_stream

DECAY = "a*exp(-b*x) + c"
OPTIONS = {"parameters": ["a", "b", "c"], "iterations": 100}


def sample(groups=8, rows=25, baseline=0.5):
    """Return x, y, weights and group numbers, in no order and with groups of different sizes."""
    rng = np.random.default_rng(groups)
    g = rng.permutation(np.arange(groups).repeat(rows + np.arange(groups) % 3))
    x, (a, b) = rng.uniform(0, 3, len(g)), rng.uniform([2, 0.6], [5, 2], (groups, 2)).T
    y = a[g] * np.exp(-b[g] * x) + baseline + rng.normal(0, 0.05, len(g))
    return x, y, rng.uniform(1, 4, len(g)), g


def dataset(x, y, w, g, device="cpu", **options):
    return px.Dataset({"x": x}, y, w, groups=g, device=device, **options)


def expanded(own, x, y, w, g, bounds=((-np.inf,) * 3, (np.inf,) * 3), **options):
    """Fit DECAY with SciPy; return its result, and each name's places in the vector."""
    sizes = [g.max() + 1 if name in own else 1 for name in "abc"]
    places = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:2])

    def residuals(p):
        a, b, c = (p[each][g % len(each)] for each in places)
        return np.sqrt(w) * (a * np.exp(-b * x) + c - y)

    low, high = (np.repeat(side, sizes) for side in bounds)
    start, tolerances = np.ones(len(low)).clip(low, high), dict.fromkeys(["ftol", "xtol"], 1e-14)
    found = optimize.least_squares(residuals, start, "cs", (low, high), **tolerances, **options)
    return found, dict(zip("abc", places, strict=True))


def check(own, shared_values, own_values, want, places, tolerance):
    for i, name in enumerate("abc"):
        got = own_values[:, own.index(name)] if name in own else shared_values[i]
        assert_allclose(got, want[places[name]], tolerance)
        assert np.isnan(shared_values[i]) == (name in own)


@pytest.mark.parametrize("own", ["a", "b", "ba", "ac", "abc"])
def test_values_and_uncertainties_are_those_of_the_expanded_problem(own, hardware):
    x, _, w, _ = arrays = sample()
    result = px.fit(DECAY, dataset(*arrays, hardware), per_group=list(own), **OPTIONS)
    want, places = expanded(own, *arrays)
    assert result.status is FitStatus.CONVERGED and result.per_group == tuple(own)
    check(own, result.params, result.group_params, want.x, places, 1e-5)
    assert_allclose(result.loss, 2 * want.cost / w.sum(), 1e-10)

    n, k = len(x), len(want.x)
    covariance = np.linalg.inv(want.jac.T @ want.jac) * 2 * want.cost / (n - k)
    check(own, result.stderr, result.group_stderr, np.diag(covariance) ** 0.5, places, 1e-4)
    shared = [i for i, name in enumerate("abc") if name not in own]
    cells = [places["abc"[i]][0] for i in shared]
    assert_allclose(result.covariance[shared][:, shared], covariance[cells][:, cells], 1e-4)
    misfit = n * (np.log(2 * np.pi * 2 * want.cost / n) + 1) - np.log(w).sum()
    assert result.rank == k and np.isclose(result.bic, misfit + k * np.log(n))


@pytest.mark.parametrize("budget", [None, 60_000])
def test_on_each_back_end(place, budget):
    x, y, w, g = sample(3, 6)
    data = dataset(1.72e9 + x, y, w, g, place, memory_budget=budget)
    result = px.fit("a + b*x", data, params={"b": 1}, per_group=["a"], iterations=2)
    centred = np.c_[np.eye(3)[g], 1.72e9 + x - 1.72e9] * np.sqrt(w)[:, None]
    want, [squares], *_ = np.linalg.lstsq(centred, y * np.sqrt(w), rcond=None)
    assert_allclose(result.params[0], want[3], 1e-4)
    assert_allclose(result.loss, squares / w.sum(), 1e-5)


def test_ten_thousand_groups(hardware):
    x, _, _, g = sample(10_000, 2)
    heights = np.random.default_rng(0).uniform(1, 5, 10_000)
    data = dataset(x, heights[g] * np.exp(-0.8 * x), None, g, hardware)
    result = px.fit("a*exp(-b*x)", data, params={"b": 1}, per_group=["a"])
    assert result.status is FitStatus.CONVERGED and result.loss < 1e-25
    assert_allclose(result.group_params[:, 0], heights, 1e-12)
    assert_allclose(result.predict(data), heights[g] * np.exp(-0.8 * x), 1e-12)


def test_a_quartic_in_years_with_an_offset_for_each_group(hardware):
    x, y, _, g = sample()
    text, years = "a + b*x + c*x^2 + d*x^3 + e*x^4", 2000 + 10 * x
    data = dataset(years, y, None, g, hardware)
    result = px.fit(text, data, parameters="free", per_group=["a"])
    columns = np.c_[np.eye(8)[g], np.vander(years - 2015, 5)[:, :4]]
    want, [squares], *_ = np.linalg.lstsq(columns, y, rcond=None)
    assert result.status is FitStatus.CONVERGED and result.rank == 12
    assert_allclose([result.loss, result.params[4]], [squares / len(y), want[8]], 1e-4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_parameters_of_very_different_sizes(dtype, hardware):
    _, _, w, _ = arrays = sample()
    data, text = dataset(*arrays, hardware, dtype=dtype), "a*1e-9*exp(-b*1e6*x) + c"
    result = px.fit(text, data, params=[1, 2e-6, 1], per_group=["a"], **OPTIONS)
    assert result.status is FitStatus.CONVERGED
    assert_allclose(result.loss, 2 * expanded("a", *arrays)[0].cost / w.sum(), 1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_shared_parameter_that_the_own_ones_make_redundant(dtype):
    arrays = sample()
    data, text = dataset(*arrays, dtype=dtype), "d*a*exp(-b*x) + c"
    result = px.fit(text, data, params=dict.fromkeys("abcd", 1.3), per_group=["a"], iterations=50)
    want, places = expanded("a", *arrays)
    assert result.status is FitStatus.CONVERGED and result.params[3] == 1.3
    assert_allclose(1.3 * result.group_params[:, 0], want.x[places["a"]], 1e-3)
    assert result.rank == 10 and np.isinf(result.group_stderr).all()
    assert np.isinf(result.stderr[3]) and np.isfinite(result.stderr[1:3]).all()


def test_a_poor_start_of_the_shared_parameters_leads_no_group_astray():
    _, _, w, _ = arrays = sample(baseline=-3)
    result = px.fit(DECAY, dataset(*arrays), per_group=["a", "b"], **OPTIONS)
    assert_allclose(result.loss, 2 * expanded("ab", *arrays)[0].cost / w.sum(), 1e-9)


def test_bounds_on_both_kinds(hardware):
    arrays, bounds = sample(), {"a": (3, 4), "c": (None, 0.4)}
    options = {"per_group": ["a"], "bounds": bounds, **OPTIONS}
    result = px.fit(DECAY, dataset(*arrays, hardware), restarts=2, seed=0, **options)
    want, places = expanded("a", *arrays, ((3, -np.inf, -np.inf), (4, np.inf, 0.4)))
    check("a", result.params, result.group_params, want.x, places, 1e-5)
    assert result.status is FitStatus.CONVERGED and result.params[2] == 0.4
    assert (result.group_params.min(), result.group_params.max()) == (3, 4)
    assert_array_equal(np.isnan(result.group_stderr), np.isin(result.group_params, [3, 4]))
    starts = np.arange(8.0)[:, None]
    unmoved = px.fit(DECAY, dataset(*arrays), group_params=starts, **options | {"iterations": 0})
    assert_array_equal(unmoved.group_params, starts.clip(3, 4))


def test_another_loss(hardware):
    x, y, _, g = sample()
    y[::17] += 5
    data = dataset(x, y, None, g, hardware)
    result = px.fit(DECAY, data, per_group=["a", "b"], loss="huber", delta=0.1, **OPTIONS)
    want, places = expanded("ab", x, y, 1, g, loss="huber", f_scale=0.1)
    check("ab", result.params, result.group_params, want.x, places, 1e-4)
    assert_allclose([result.loss, result.score(data)], want.cost / len(y), 1e-9)


def test_each_group_takes_its_own_restart_or_start():
    x, _, _, g = sample(20)
    rates = np.linspace(1, 5, 20)
    data, options = dataset(x, 2 * np.sin(rates[g] * x), None, g), {"per_group": ["a"]}
    options |= {"params": {"a": 1.5, "b": 1}, "iterations": 30}
    assert px.fit("b*sin(a*x)", data, **options).loss > 0.1
    for starts in {"restarts": 40, "seed": 1}, {"group_params": rates[:, None] + 0.2}:
        result = px.fit("b*sin(a*x)", data, **options, **starts)
        assert_allclose(result.group_params[:, 0] * result.params[1], 2 * rates, 1e-9)


def test_rows_and_an_empty_group():
    x, y, w, g = sample()
    kept = (g < 7) & (x > 0.1)
    data = dataset(x, y, w, g)
    result = px.fit(DECAY, data, per_group=["a"], rows=kept, **OPTIONS)
    want, places = expanded("a", x[kept], y[kept], w[kept], g[kept])
    check("a", result.params, result.group_params[:7], want.x, places, 1e-5)
    assert result.status is FitStatus.CONVERGED and result.rank == 9
    assert np.isnan([result.group_params[7], result.group_stderr[7]]).all()
    assert result.score(data, rows=kept) == result.loss and result.score(data) == np.inf
    assert_array_equal(np.isnan(result.predict(data)), g == 7)


def test_no_formula_disturbs_another(monkeypatch, hardware):
    arrays = sample(40, 5)
    texts = [DECAY, "a*x", "b*x + c", "x", "log(-a - x)*b", "a/(x + b)", "sqrt(a - 1)*x + b"]
    population = px.Population(texts, parameters=["a", "b", "c"])
    data, options = dataset(*arrays, hardware), {"per_group": ["a"], "restarts": 1, "seed": 3}
    whole = px.fit(population, data, **options)
    assert whole.group_params.shape == (7, 40, 1) and np.isnan(whole.group_params[2:4]).all()
    assert whole.status[1:4].tolist() == [0, 0, FitStatus.NO_PARAMETERS]
    assert_allclose(whole.params[2, 1:], np.polyfit(*arrays[:2], 1, w=arrays[2] ** 0.5))
    assert (whole.loss <= px.score(population, data, params=np.ones(3)) * (1 + 1e-14)).all()
    monkeypatch.setattr(TUNING, "fit_batch_bytes", 1)
    apart = px.fit(population, data, **options)
    for name in "params", "group_params", "loss", "status", "iterations":
        assert_array_equal(getattr(apart, name), getattr(whole, name))


def test_the_status_is_that_of_the_worst_group():
    x, y, _, g = sample()
    data, starts = dataset(x, y, None, g), np.ones((8, 1))
    options = {"per_group": True, "group_params": starts, "params": {"a": 1}}
    starts[:] = px.fit("4*exp(-a*x)", data, iterations=100, **options).group_params
    assert px.fit("4*exp(-a*x)", data, iterations=2, **options).status is FitStatus.CONVERGED
    starts[5] = -20
    assert px.fit("4*exp(-a*x)", data, iterations=2, **options).status is FitStatus.ITERATION_LIMIT
    starts[5] = -1e6
    result = px.fit("4*exp(-a*x)", data, **options)
    assert (result.status, result.loss) == (FitStatus.NOT_FINITE, np.inf)
    assert_array_equal(result.group_params, starts)


def test_the_result_matches_groups_by_label():
    x, y, w, g = sample()
    names = np.array([*"hgfedcba"])
    formulas = ["2.0*exp(-1.0*x) + 0.5", "1.0*x"]
    everything = dataset(x, y, w, names[g])
    fitted = px.fit(formulas, everything, per_group=[0], iterations=50)
    want, places = expanded("a", x, y, w, g)
    a, b, c = (want.x[places[name]] for name in "abc")
    some = g % 2 == 1
    x, y, g, predicted = x[some], y[some], g[some], (a[g] * np.exp(-b * x) + c)[some]
    data = dataset(x, y, None, names[g])
    for result in fitted, pickle.loads(pickle.dumps(fitted)):
        one = result[0]
        assert result.per_group == (0,) and "c0*x" in repr(result)
        assert_allclose(one.group_params[::-1, 0], a, 1e-5)
        assert_allclose(one.predict({"x": x}, groups=names[g]), predicted, 1e-5)
        assert_allclose(result.predict(data, rows=[5, 0, 5])[0], predicted[[5, 0, 5]], 1e-5)
        assert_allclose(one.predict({"x": 0.0}, groups=["h"]), a[0] + c, 1e-5)
        errors = predicted - y
        assert_allclose(one.score(data, loss="r2"), 1 - np.mean(errors**2) / y.var(), 1e-5)
        assert_allclose(result.score(data, loss="max")[0], abs(errors).max(), 1e-5)
        by_group = [np.mean(errors[g == each] ** 2) for each in (7, 5, 3, 1)]
        assert_allclose(one.score(data, by_group=True), by_group, 1e-5)
    assert_array_equal(fitted.score(everything), fitted.loss)
    named = px.fit(DECAY, data, per_group=["a"], **OPTIONS)
    assert named.to_frame().columns[-3:].tolist() == ["iterations", "b", "c"]
    for error, message, call in [
        (DataError, "groups it had.*'z'", lambda: one.predict({"x": [1, 2]}, groups=["a", "z"])),
        (DataError, "groups it had", lambda: one.score(dataset(x, y, None, 0 * g))),
        (DataError, "pass groups=", lambda: one.predict({"x": x})),
        (
            DataError,
            "needs a Dataset that has groups",
            lambda: one.score(dataset(x, y, None, None)),
        ),
        (DataError, "'a' has no value", lambda: px.score(named.population, data)),
        (OptionError, "only with by_group", lambda: one.score(data, loss="pearson")),
        (OptionError, "no description_length", lambda: named.description_length),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_a_forest_is_fitted_without_a_wait_and_in_a_graph(device):
    x, y, _, g = sample(2, 4)
    data, stream = dataset(x, y, None, g, "cuda"), new_stream(device)
    arrays = px.Population(["0.5*x0 + 1.5"]).to_prefix(operators := ["add", "mul"])
    options = {"device": "cuda", "parameters": "constants", "variables": ["x"]}
    population = px.Population.from_prefix(*arrays, operators, **options)
    starts = Foreign(device, np.ones((2, 1)))

    def queue():
        options = {"per_group": [1], "group_params": starts, "wait": False, "stream": stream}
        return px.fit(population, data, iterations=1, **options)

    queue()
    with Graph(device, stream) as graph:
        result = queue()
    want = np.linalg.lstsq(np.c_[x, np.eye(2)[g]], y, rcond=None)[0]
    starts.overwrite(want[1:, None], stream)
    graph.replay()
    got = [result.params.to_numpy()[0, 0], *result.group_params.to_numpy().ravel()]
    assert_allclose(got, want, 1e-6)
    graph.destroy()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"per_group": "a"}, InputTypeError, "list of names"),
        ({"per_group": False}, InputTypeError, "list of names"),
        ({"per_group": {"a": 1}}, InputTypeError, "names only"),
        ({"per_group": []}, OptionError, "no parameter"),
        ({"per_group": ["a", "a"]}, OptionError, "more than once"),
        ({"per_group": ["x"]}, OptionError, "not among the parameters"),
        ({"per_group": [0]}, OptionError, "must list those"),
        ({"per_group": ["aa"], "parameters": None}, DataError, "no formula uses"),
        ({"per_group": ["a"], "parameters": "constants"}, OptionError, "list their numbers"),
        ({"per_group": [-1], "parameters": "constants"}, OptionError, "numbered from 0"),
        ({"per_group": ["a"], "group": 0}, OptionError, "choose one"),
        ({"per_group": ["a"], "linear_scaling": True}, OptionError, "no linear_scaling"),
        ({"per_group": ["a"], "group_params": np.ones(8)}, DataError, r"shape \(8, 1\)"),
        ({"group_params": np.ones((8, 1))}, OptionError, "needs per_group"),
    ],
)
def test_what_has_no_meaning_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        px.fit(DECAY, dataset(*sample()), **OPTIONS | options)


def test_a_shared_derivative_that_is_too_small_to_square_is_not_taken_for_0():
    x, _, w, g = sample(3)
    line = {"parameters": ["a", "b"], "per_group": ["b"]}
    result = px.fit("a*x + b", dataset(x * 1e-170, 2 * x + g, w, g), **line)
    assert result.status is FitStatus.NO_DERIVATIVE
    one_group = px.fit(
        "a*x + b", dataset(np.where(g, x, x * 1e-170), 2 * x * (g > 0) + g, w, g), **line
    )
    assert one_group.status is FitStatus.CONVERGED
    assert_allclose(one_group.params[0], 2)
