"""Fits by other losses than least squares, against SciPy and linear programming."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special

import ptxexpr as px
from benchmarks import fit_losses, forms, workloads
from ptxexpr import FitStatus
from ptxexpr.errors import DataError, OptionError
from tests.fitting.test_fit import standard
from tests.foreign import Foreign

RNG = np.random.default_rng(0)
X = RNG.uniform(0, 3, 300)
WEIGHTS = RNG.uniform(0.1, 5, len(X)) * (np.arange(len(X)) % 7 != 0)
CURVE = 3 * np.exp(-0.7 * X) - 1
OUTLYING = CURVE + 0.1 * RNG.standard_t(1.5, len(X))
LABELS, COUNTS = 1.0 * (RNG.random(len(X)) < special.expit(2 * CURVE)), RNG.poisson(np.exp(CURVE))
MODEL, NAMES = "a*exp(-b*x0) + c", list("abc")
CAUCHY, QUARTIC = "log(1 + (prediction - target)**2)", "(prediction - target)**4"
# For each loss: its targets, and a row's term.
SMOOTH = {
    "huber": (OUTLYING, lambda p, y: special.huber(0.2, p - y)),
    "log_loss": (LABELS, lambda p, y: np.logaddexp(0, p) - y * p),
    "poisson": (COUNTS + 9, lambda p, y: np.exp(p) - y * p),  # whose sum is negative
    CAUCHY: (OUTLYING, lambda p, y: np.log1p((p - y) ** 2)),
    "prediction + target*exp(-prediction)": (np.exp(OUTLYING / 9), lambda p, y: p + y / np.exp(p)),
}


def with_loss(loss):
    return {"loss": loss} | ({"delta": 0.2} if loss == "huber" else {})


@pytest.mark.parametrize("loss", SMOOTH)
def test_a_smooth_loss_ends_where_scipy_does(loss, dtype, place):
    (y, term), options = SMOOTH[loss], with_loss(loss) | {"parameters": NAMES}
    weights = WEIGHTS if dtype == np.float64 else None

    def mean(v):
        return np.average(term(v[0] * np.exp(-v[1] * X) + v[2], y), weights=weights)

    peer = optimize.minimize(mean, np.ones(3), jac="3-point", tol=1e-12)
    data = px.Dataset(X[:, None], y, weights, dtype=dtype, device=place)
    result = px.fit(MODEL, data, iterations=60, **options)
    assert result.status is FitStatus.CONVERGED
    assert_allclose(result.params, peer.x, rtol=1e-5 if dtype == np.float64 else 1e-2)
    assert_allclose(result.loss, peer.fun, rtol=1e-12 if dtype == np.float64 else 1e-6)
    assert result.loss == px.score(MODEL, data, params=result.params, **options)


@pytest.mark.parametrize(
    ("loss", "above", "below"),
    [("mae", 1, 1), ("max(0.9*(target - prediction), 0.1*(prediction - target))", 0.9, 0.1)],
)
def test_a_loss_with_a_kink_ends_where_linear_programming_does(loss, above, below, hardware):
    y, eye = OUTLYING.copy(), np.eye(len(X))
    y[:3] = X[:3] + 1  # so that these rows start on the kink
    costs = np.r_[0, 0, above * WEIGHTS, below * WEIGHTS] / WEIGHTS.sum()
    bounds = [(None, None)] * 2 + [(0, None)] * 2 * len(X)
    peer = optimize.linprog(costs, A_eq=np.c_[X, X**0, eye, -eye], b_eq=y, bounds=bounds)
    data = px.Dataset(X[:, None], y, WEIGHTS, device=hardware)
    result = px.fit("1.0*x0 + 1.0", data, loss=loss, iterations=200)
    assert_allclose(result.loss, peer.fun, rtol=1e-5)


@pytest.mark.parametrize(
    ("loss", "rtol"), [("mae", 1e-4), ("sqrt(abs(prediction - target))", 0.05)]
)
def test_reweighting_ignores_outliers_in_the_default_iterations(loss, rtol, place):
    data = px.Dataset(X[:, None], 7 * X - 40 + 300 * (np.arange(len(X)) % 10 == 0), device=place)
    assert_allclose(px.fit("1.0*x0 + 1.0", data, loss=loss).params, [7, -40], rtol=rtol)


@pytest.mark.parametrize(("loss", "y"), [("poisson", COUNTS), ("log_loss", LABELS)])
@pytest.mark.parametrize("start", [-900, 200])
def test_a_link_comes_back_from_far_away(loss, y, start, hardware):
    data = px.Dataset(X[:, None], y, device=hardware)
    result = px.fit("c", data, loss=loss, params={"c": start}, iterations=50)
    link = np.log if loss == "poisson" else special.logit
    assert_allclose(result.params, link(y.mean()), rtol=1e-6)


@pytest.mark.parametrize("loss", ["mae", "log_loss", "poisson", QUARTIC, "r2"])
def test_never_worse_than_the_start_and_as_score_says(loss, hardware):
    (_, population), (x, y) = standard(250), workloads.table(128)
    data = px.Dataset(x, special.expit(y), device=hardware)
    result, sign = px.fit(population, data, loss=loss), -1 if loss == "r2" else 1
    start = px.score(population, data, loss=loss)
    assert_array_equal(result.loss, px.score(population, data, loss=loss, params=result.params))
    assert (sign * result.loss <= sign * start).all()
    assert np.mean(sign * result.loss < sign * start) > 0.6
    assert_array_equal(result.status == FitStatus.NOT_FINITE, np.isinf(start))


@pytest.mark.parametrize("index", [1, 3, 4], ids=["huber", "log_loss", "poisson"])
def test_scipy_gains_little_where_the_standard_population_converged(index, hardware):
    (trees, population), (x, y) = standard(20), workloads.table(128, np.float64)
    case = fit_losses.cases(y)[index]
    data = px.Dataset(x, case.y, device=hardware)
    result = px.fit(population, data, loss=case.loss, iterations=500)
    converged = np.flatnonzero(result.status == FitStatus.CONVERGED)
    assert len(converged) >= 5
    with np.errstate(all="ignore"):
        for i in converged:
            end = result.params[i, : len(forms.constants(trees[i]))]
            assert not case.mean(trees[i], x, end) > 1.01 * case.by_scipy(trees[i], x, end)


@pytest.mark.parametrize(("loss", "y"), [("poisson", COUNTS), ("log_loss", LABELS)])
def test_a_link_has_the_covariance_of_its_likelihood(loss, y):
    data = px.Dataset(X[:, None], y, WEIGHTS)
    result = px.fit("1.0*x0 + 1.0", data, loss=loss, iterations=30)
    linear, design = np.polyval(result.params, X), np.c_[X, X**0]
    variance = np.exp(linear) / (1 if loss == "poisson" else (1 + np.exp(linear)) ** 2)
    assert_allclose(result.covariance, np.linalg.inv(design.T * WEIGHTS * variance @ design))
    assert_allclose(result.score(data), result.loss, rtol=1e-14)


@pytest.mark.parametrize(
    ("loss", "scaled"), [("rmse", False), ("r2", False), ("r2", True), ("pearson", True)]
)
def test_the_kin_of_least_squares_report_their_own_score(loss, scaled, hardware):
    data = px.Dataset(X[:, None], OUTLYING, WEIGHTS, device=hardware)
    texts, options = ["2.0*exp(-1.0*x0) + 1e9", "log(-1.0*x0)"], {"linear_scaling": scaled}
    squares, result = px.fit(texts, data, **options), px.fit(texts, data, loss=loss, **options)
    assert_array_equal(result.params, squares.params)
    assert_array_equal(result.status, squares.status)
    assert result.population.to_text(0) == squares.population.to_text(0)
    r2 = 1 - squares.loss[0] / np.cov(OUTLYING, aweights=WEIGHTS, ddof=0)
    expected = {"rmse": np.sqrt(squares.loss[0]), "r2": r2, "pearson": np.sqrt(abs(r2))}[loss]
    assert_allclose(result.loss, [expected, np.inf if loss == "rmse" else -np.inf], rtol=1e-6)


def test_r2_fits_a_constant_y():
    result = px.fit("1.0 + 1.0*x0**2", px.Dataset(X[:, None], np.full(len(X), 0.3)), loss="r2")
    assert_allclose(result.params, [0.3, 0], atol=1e-12)


def test_streamed_rows_and_groups(hardware):
    x, y, groups = np.tile(X, 40)[:, None], np.tile(COUNTS, 40), np.arange(40 * len(X)) % 2
    options = {"loss": "poisson", "parameters": NAMES, "iterations": 40}
    whole, odd = (
        px.fit(MODEL, px.Dataset(x[i], y[i]), **options) for i in (groups < 2, groups > 0)
    )
    streamed = px.Dataset(x, y, device=hardware, memory_budget=200_000)
    assert streamed.streamed
    assert_allclose(px.fit(MODEL, streamed, **options).params, whole.params, rtol=1e-6)
    data = px.Dataset(x, y, groups=groups, device=hardware)
    assert_allclose(px.fit([MODEL], data, group=[1], **options).params[0], odd.params, rtol=1e-6)


def test_without_waiting(device):
    trees = px.Population.from_prefix(
        *forms.prefix_arrays(workloads.population(3)), parameters="constants", device="cuda"
    )
    x, y = workloads.table(40)
    data, options = px.Dataset(x, y, device="cuda"), with_loss("huber") | {"iterations": 2}
    queued = px.fit(trees, data, wait=False, **options)
    assert_array_equal(queued.loss.to_numpy(), px.fit(trees, data, **options).loss)

    rows = Foreign(device, np.argsort(y)[:9])
    with pytest.raises(DataError, match="poisson needs y of 0 or more"):
        px.fit(trees, data, loss="poisson", rows=rows, iterations=0, wait=False).loss.to_numpy()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"loss": "max"}, OptionError, "cannot be fitted"),
        ({"loss": "pearson"}, OptionError, "only with linear_scaling=True"),
        ({"loss": "mae", "linear_scaling": True}, OptionError, "a slope and an intercept"),
        ({"loss": CAUCHY, "linear_scaling": True}, OptionError, "a slope and an intercept"),
        ({"delta": 2}, OptionError, "only for loss='huber'"),
        ({"loss": "l1"}, OptionError, "loss must be one of"),
        ({"loss": "log_loss"}, DataError, "y from 0 to 1"),
        ({"loss": "poisson"}, DataError, "y of 0 or more"),
    ],
)
def test_mistakes(options, error, message):
    with pytest.raises(error, match=message):
        px.fit("1.0*x0", px.Dataset(X[:, None], CURVE), **options)


@pytest.mark.parametrize("loss", ["prediction", "floor(prediction)", "0*prediction + target"])
def test_a_loss_without_curvature_is_no_worse_than_its_start(loss):
    data = px.Dataset(X[:, None], CURVE)
    assert px.fit("sin(1.0*x0)", data, loss=loss).loss <= px.score("sin(1.0*x0)", data, loss=loss)
