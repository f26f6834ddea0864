"""Covariances, ranks and information criteria, against SciPy, NIST and closed forms."""

import copy
import pickle

import numpy as np
import pytest
import sympy
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats

import ptxexpr as px
from benchmarks import nist
from tests.foreign import Foreign, Graph, new_stream

RNG = np.random.default_rng(0)
N = 60
X, NOISE, WEIGHTS = np.linspace(0.5, 3, N), RNG.normal(0, 0.05, N), RNG.uniform(1, 50, N)
Y = 2.5 * np.exp(-0.8 * X) + NOISE
FREE = {"parameters": "free", "iterations": 100}
INF, NAN = np.inf, np.nan


def decay(x, a, b):
    return a * np.exp(-b * x)


def line_covariance(x, y):
    """Return that of the slope and the intercept, by the textbook's formulas."""
    centred = x - x.mean()
    residuals = y - np.polyval(np.polyfit(centred, y, 1), centred)
    variance = residuals @ residuals / (len(x) - 2)
    slope = variance / (centred @ centred)
    cross = -x.mean() * slope
    return np.array([[slope, cross], [cross, variance / len(x) + x.mean() ** 2 * slope]])


def test_the_covariance_is_that_of_curve_fit(place, dtype):
    weights = WEIGHTS * (np.arange(N) % 7 > 0)
    rows = np.arange(10, N)
    data = px.Dataset({"x": X}, Y, weights, device=place, dtype=dtype)
    result = px.fit(["1.0*x", "1.0*exp(-1.0*x)"], data, rows=rows, iterations=30)
    kept, rows[:] = rows[weights[rows] > 0], 0  # which is the caller's to overwrite
    result.params[:] = result.loss[:] = 0
    sigma = weights[kept] ** -0.5
    best, wanted = optimize.curve_fit(decay, X[kept], Y[kept], sigma=sigma)
    assert_allclose(result.covariance[1], wanted * [[1, -1], [-1, 1]], rtol=1e-3)
    assert_allclose(result.stderr[1], np.sqrt(np.diag(wanted)), rtol=1e-3)
    assert result.rank.tolist() == [1, 2] and result.stderr[0, 1] == 0
    scaled = (decay(X[kept], *best) - Y[kept]) / sigma
    likelihood = stats.norm.logpdf(scaled * sigma, 0, sigma * np.sqrt(np.mean(scaled**2))).sum()
    assert_allclose(result.bic[1], 2 * np.log(len(kept)) - 2 * likelihood, rtol=1e-5)


@pytest.mark.parametrize(
    ("scale", "origin"), [(1e170, 0), (1e-170, 0), (1e-158, 1e8), (1e200, 1e8)]
)
def test_a_column_that_cannot_be_squared(place, scale, origin):
    x = X + origin
    line, data = np.polyfit(X, Y, 1), px.Dataset({"x": x * scale}, Y, device=place)
    start = {"a": line[0] / scale, "b": line[1] - line[0] * origin}
    result, wanted = px.fit("a*x + b", data, params=start, iterations=0), line_covariance(x, Y)
    assert_allclose(result.stderr, np.sqrt(wanted.diagonal()) / [scale, 1], 1e-5)
    assert_allclose(result.covariance[1], wanted[1] / [scale, 1], 1e-5)
    assert result.rank == 2


def test_residuals_that_cannot_be_squared_are_refused():
    result = px.fit("1e-170*x", px.Dataset({"x": X}, Y * 1e-170, device="cpu"))
    with pytest.raises(px.PtxExprError, match="rescale y"):
        _ = result.stderr


@pytest.mark.parametrize("scale", [1, 1e170, 1e-170])
def test_a_light_group_beside_a_heavy_one(scale):
    """The heavy group alone determines the shared slope, and each its own intercept."""
    groups, heavy = np.arange(N) % 2, np.s_[::2]
    weights = np.where(groups, 1e-200, 1e200)
    data = px.Dataset({"x": X * scale}, Y, weights, groups=groups, device="cpu")
    slope, _ = np.polyfit(X[heavy], Y[heavy], 1)
    offsets = (Y - slope * X).reshape(-1, 2).mean(0)
    start = {"params": {"a": slope / scale}, "group_params": offsets[:, None], "iterations": 0}
    start = {"params": {"a": 1}} if scale == 1 else start
    result = px.fit("a*x + b", data, per_group=["b"], **start)
    assert_allclose([result.params[0] * scale, *result.group_params[:, 0]], [slope, *offsets])
    squares = np.sum((Y - slope * X - offsets[0])[heavy] ** 2)
    assert_allclose(result.loss, squares / (N / 2))
    errors = np.sqrt(line_covariance(X[heavy], Y[heavy]).diagonal() * (N / 2 - 2) / (N - 3))
    light = np.sqrt(squares / (N - 3) / (N / 2)) * 1e200
    assert_allclose([result.stderr[0] * scale, *result.group_stderr[:, 0]], [*errors, light])


@pytest.mark.parametrize("budget", [None, 300_000])
def test_a_line_on_epoch_seconds(place, budget):
    t = 1.72e9 + np.linspace(0, 12, N)
    y = 0.75 * (t - 1.72e9) + NOISE
    slope, intercept = np.polyfit(t - 1.72e9, y, 1)
    start = {"a": slope, "b": intercept - 1.72e9 * slope}
    data = px.Dataset({"t": t}, y, device=place)
    result = px.fit("a*t + b", data, params=start, iterations=0, memory_budget=budget)
    assert_allclose(result.covariance, line_covariance(t, y), rtol=1e-5)


def test_a_quartic_in_calendar_years():
    x = np.arange(1990.0, 2025)
    powers, y = np.vander(x - 2007, 5), NOISE[: len(x)]
    centred, [squares], *_ = np.linalg.lstsq(powers, y)
    shift = np.array(
        [np.pad(np.atleast_1d(np.poly([2007] * k)), (4 - k, 0)) for k in range(4, -1, -1)]
    ).T
    wanted = shift @ np.linalg.inv(powers.T @ powers) @ shift.T * squares / (len(x) - 5)
    text, data = "a*x^4 + b*x^3 + c*x^2 + d*x + e", px.Dataset({"x": x}, y, device="cpu")
    result = px.fit(text, data, parameters="free", params=shift @ centred, iterations=0)
    assert result.rank == 5
    assert_allclose(result.covariance, wanted, rtol=1e-3)


def test_nist_certified_deviations(corpus):
    for problem in nist.problems(corpus / "nist"):
        names = [f"b{i + 1}" for i in range(len(problem.certified))]
        data = px.Dataset(problem.columns, problem.y, device="cpu")
        result = px.fit(problem.model, data, parameters=names, params=problem.certified)
        # Lanczos1's residuals are 1e-13, so float64 has only three of their digits.
        tolerance = 1e-2 if problem.name == "Lanczos1" else 1e-6
        assert_allclose(result.stderr, problem.deviations, rtol=tolerance, err_msg=problem.name)


def test_parameters_that_the_data_cannot_determine(place, dtype):
    data = px.Dataset({"x": X, "zero": 0 * X}, Y, device=place, dtype=dtype)
    texts = ["a*b*x + c", "c - exp(a + b)*x*2.1", "a*x + b*zero + c", "a*x + c", "log(-a*a*x)"]
    result = px.fit(texts, data, parameters=list("abc"), params=[-1, 0.5, 1], iterations=30)
    slope, intercept = np.sqrt(np.diag(line_covariance(X, Y)))
    wanted = [[INF, INF, intercept]] * 2 + [[slope, INF, intercept]] * 2
    assert_allclose(result.stderr[:4], wanted, rtol=1e-4)
    assert result.rank.tolist() == [2, 2, 2, 2, 0]
    assert np.isinf(result.covariance[0]).tolist() == [[True] * 3, [True] * 3, [True, True, False]]
    assert_allclose(result.bic[0], result.bic[3], rtol=1e-5)
    assert np.isnan(result.stderr[4, 0]) and result.bic[4] == result.description_length[4] == INF


def test_a_parameter_without_a_derivative_is_held():
    x = X - 2
    result = px.fit("1.0*x**2.0 + 1.0", px.Dataset({"x": x}, Y, device="cpu"), iterations=30)
    slope, intercept = np.sqrt(np.diag(line_covariance(x**2, Y)))
    assert_allclose(result.stderr, [slope, NAN, intercept])


def test_no_rows_to_spare():
    result = px.fit("a*x + b", px.Dataset({"x": [1.0, 2]}, [3, 5], device="cpu"), **FREE)
    assert result.rank == 2 and np.isinf(result.covariance).all()


def test_linear_scaling_has_two_more_parameters(place):
    data = px.Dataset({"x": X}, Y, device=place)
    result = px.fit(["exp(-b*x)", "a*exp(-b*x)", "x"], data, linear_scaling=True, **FREE)
    _, wanted = optimize.curve_fit(lambda x, a, b, c: decay(x, a, b) + c, X, Y, [2, 1, 0])
    error = np.sqrt(wanted[1, 1])
    assert_allclose(result.stderr, [[error, 0], [INF, error], [0, 0]], rtol=1e-4)
    assert result.rank.tolist() == [3, 3, 2]
    written = px.fit(["exp(-b*x)*a + c"], px.Dataset({"x": X}, Y, device="cpu"), **FREE)
    assert_allclose(result.bic[0], written.bic[0])
    assert_allclose(result.description_length[0], written.description_length[0], rtol=1e-6)


@pytest.mark.parametrize("loss", ["log_loss", "poisson"])
def test_a_likelihood_gives_its_inverse_information(place, loss):
    rng, weights = np.random.default_rng(1), np.round(WEIGHTS)
    is_count = loss == "poisson"
    y = rng.poisson(np.exp(3 * X - 7)) if is_count else rng.random(N) < special.expit(6 * X - 12)
    y[0], weights[0] = 1, 1  # an outlier, whose curvature the solver would raise
    data = px.Dataset({"x": X}, y, weights, device=place)
    result = px.fit("a*x + b", data, loss=loss, params=[3, -7], **FREE)
    f, rows = np.polyval(result.params, X), np.vander(X, 2)
    law = stats.poisson(np.exp(f)) if is_count else stats.bernoulli(special.expit(f))
    information = rows.T * weights * law.var() @ rows
    misfit = -weights @ law.logpmf(y)
    assert_allclose(result.covariance, np.linalg.inv(information))
    assert_allclose(result.bic, 2 * misfit + 2 * np.log(weights.sum()))
    parameters = np.log(abs(result.params) * np.sqrt(np.diag(information) / 3)).sum()
    assert_allclose(result.description_length, misfit + 5 * np.log(4) + parameters)
    assert_allclose(result.score(data), result.loss)


def test_a_robust_loss_has_no_statistics():
    data = px.Dataset({"x": X}, Y, device="cpu")
    result = px.fit("a*x + b", data, loss="huber", delta=0.01, **FREE)
    assert_allclose(pickle.loads(pickle.dumps(result)).score(data), result.loss)
    with pytest.raises(px.PtxExprError, match=r"need a likelihood.*fit again with rows="):
        result.stderr  # noqa: B018


def test_r2_is_least_squares():
    result = px.fit("a*x + b", px.Dataset({"x": X}, Y, device="cpu"), loss="r2", **FREE)
    assert_allclose(result.covariance, line_covariance(X, Y))


def test_each_formula_on_its_own_group(place):
    labels = np.array(["b", "c", "c", "a", "c"] * (N // 5))
    data = px.Dataset({"x": X}, Y, groups=labels, device=place)
    group = ["c", "a"]
    result = px.fit(["1.0*x + 1.0"] * 2, data, group=group, rows=slice(5, None))
    for i, label in enumerate(group):
        x, y = (each[5:][labels[5:] == label] for each in (X, Y))
        alone = px.fit("1.0*x + 1.0", px.Dataset({"x": x}, y, device="cpu"))
        assert_allclose(result[i].covariance, line_covariance(x, y))
        assert_allclose(result.description_length[i], alone.description_length)
    assert_allclose(result.score(data, group=group, rows=slice(5, None)), result.loss)


def test_groups_that_are_named_on_the_gpu(device):
    data = px.Dataset({"x": X}, Y, groups=np.arange(N) % 3 * 10)
    group = Foreign(device, np.array([20, 0]))
    result = px.fit(["1.0*x + 1.0"] * 2, data, group=group, iterations=4)
    group.overwrite([10, 10])
    assert_allclose(result.covariance, [line_covariance(X[i::3], Y[i::3]) for i in (2, 0)])


def test_the_description_length():
    y = 3 * X**2 + NOISE - np.polyval(np.polyfit(X**2, NOISE, 1), X**2)  # best at 3*x**2 + 0
    data = px.Dataset({"x": X}, y + 1e-4, device="cpu")
    texts = ["a*x**2", "a*x**2 + b", "3*x*x", "1.5*x*(x + x)"]
    lengths = px.fit(texts, data, **FREE).description_length

    def misfit(a):
        variance = np.mean((a * X**2 - y - 1e-4) ** 2)
        return N / 2 * (np.log(2 * np.pi * variance) + 1), variance

    def parameter(a, variance):
        return np.log(a) + np.log(np.sum(X**4) / variance) / 2 - np.log(3) / 2

    a = (y + 1e-4) @ X**2 / np.sum(X**4)
    wanted = [
        misfit(a)[0] + 5 * np.log(4) + np.log(2) + parameter(a, misfit(a)[1]),
        # Its b is far below its precision, and is sent as 0.
        misfit(3)[0] + 7 * np.log(5) + np.log(2) + parameter(3, np.var(y - 3 * X**2)),
        misfit(3)[0] + 5 * np.log(3) + np.log(3),
        misfit(3)[0] + 7 * np.log(4) + np.log(3 * 2),
    ]
    assert_allclose(lengths, wanted, rtol=1e-9)


def test_pi_is_a_symbol():
    data = px.Dataset({"x": X}, Y, device="cpu")
    result = px.fit(["pi*x", sympy.pi * sympy.Symbol("x")], data)
    assert_allclose(result.description_length, result.bic / 2 + 3 * np.log(3))


def test_exact_fits_are_told_apart_by_their_formulas():
    data = px.Dataset({"x": X}, 2 * X, device="cpu")
    result = px.fit(["x + x", "1.0*x", "1.0*x + 1.0"], data, iterations=50)
    for criterion in result.bic, result.description_length:
        assert np.isfinite(criterion).all() and (np.diff(criterion) > 0).all()


def test_a_streamed_dataset_that_has_changed_is_refused():
    x = np.tile(X, 1000)
    data = px.Dataset({"x": x}, np.tile(Y, 1000), device="cpu", memory_budget=400_000)
    before, after = (px.fit(["sin(1.0)*x + 1.0"], data, iterations=20) for _ in range(2))
    assert data.streamed
    assert_allclose(before.stderr[0, 1] ** 2, line_covariance(x, np.tile(Y, 1000))[1, 1])
    x *= 1.01
    with pytest.raises(px.PtxExprError, match="X has changed since the fit"):
        after.stderr  # noqa: B018


def test_a_graph_gives_the_statistics_of_its_last_launch(device):
    codes = np.array([[0, 1, px.CONSTANT, px.VARIABLE, px.CONSTANT], [px.VARIABLE, 0, 0, 0, 0]])
    arrays = codes, np.array([[0, 0, 1.0, 0, 1], [0] * 5]), np.array([5, 1])
    given = [Foreign(device, array) for array in arrays]
    data, stream = px.Dataset(X[:, None], Y), new_stream(device)
    rows = Foreign(device, np.arange(N), lambda array: array[::-2])

    def queue():
        trees = px.Population.from_prefix(*given, ["add", "mul"], errors="nan", stream=stream)
        return px.fit(trees, data, iterations=4, rows=rows, wait=False, stream=stream)

    queued, kept = queue(), np.arange(N)[::-2]
    queued.loss.to_numpy()
    with Graph(device, stream) as graph:
        result = queue()
    graph.replay()
    first, wanted = result[0], line_covariance(X[kept], Y[kept])
    assert_allclose(result.covariance[0, :2, :2], wanted, rtol=1e-6)
    rows.overwrite(np.arange(N) // 2, stream)
    graph.replay()
    assert_allclose(result.covariance[0, :2, :2], line_covariance(X[:30], Y[:30]), rtol=1e-6)
    for earlier in first, queued[0]:
        assert_allclose(earlier.covariance[:2, :2], wanted, rtol=1e-6)
    assert_array_equal(result[1].stderr, np.zeros(result.params.shape[1]))
    graph.destroy()


@pytest.mark.parametrize(("dtype", "unit"), [("float32", 1e-30), ("float64", 1e-70)])
def test_the_criteria_hold_in_any_unit(dtype, unit):
    data = px.Dataset({"x": X}, Y * unit, dtype=dtype, device="cpu")
    result = px.fit("a*x + b", data, params={"a": unit, "b": unit})
    residuals = (Y - np.polyval(np.polyfit(X, Y, 1), X)) * unit
    log_likelihood = stats.norm.logpdf(residuals, 0, residuals.std()).sum()
    assert_allclose(result.bic, 2 * np.log(N) - 2 * log_likelihood)
    zeros = px.fit(["0*x", "x"], px.Dataset({"x": X}, 0 * X, dtype=dtype, device="cpu"))
    assert -INF < zeros.description_length[0] < zeros.description_length[1] < INF


def test_parts_and_copies_keep_the_statistics():
    with px.Dataset({"x": X}, Y, device="cpu") as data:
        result = px.fit(["1.0*x", "x", "1.0*x + 1.0"], data)
        for other in copy.copy(result), copy.deepcopy(result):
            assert_allclose(other.covariance[2], line_covariance(X, Y))
        best = result.bic.argmin()
    assert_allclose(result[best].covariance, line_covariance(X, Y))
    part = copy.deepcopy(result)[[2, 1, 2, 0]][::-1]
    assert part.rank.tolist() == [1, 2, 0, 2]
    assert_allclose(part.covariance[[1, 3]], [line_covariance(X, Y)] * 2)


@pytest.mark.parametrize("scale", [1e-300, 1e306])
def test_only_the_ratios_of_weights_count_for_least_squares(scale):
    y, sigma = Y * 1e5, WEIGHTS**-0.5
    result = px.fit("1.0*x + 1.0", px.Dataset({"x": X}, y, WEIGHTS * scale, device="cpu"))
    residuals = y - np.polyval(np.polyfit(X, y, 1, w=1 / sigma), X)
    sigma *= np.sqrt(np.mean((residuals / sigma) ** 2))
    assert_allclose(result.bic, 2 * np.log(N) - 2 * stats.norm.logpdf(residuals, 0, sigma).sum())
