"""Fits within bounds, against SciPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize

import ptxexpr as px
from benchmarks import forms, workloads
from ptxexpr import FitStatus
from ptxexpr.fitting import lm_loop
from tests.fitting.test_fit import DECAY, T, decay, standard
from tests.foreign import Foreign

TIGHT = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15}


def by_scipy(low, high):
    return optimize.least_squares(
        lambda p: decay(T, *p) - DECAY, np.clip([1.0, 1], low, high), bounds=(low, high), **TIGHT
    ).x


@pytest.mark.parametrize("budget", [None, 1e6])
def test_by_name(budget, dtype, place):
    data = px.Dataset(T, DECAY, dtype=dtype, device=place, memory_budget=budget)
    bounds = {"a": (None, [1.7, 9]), "b": (0, None)}
    result = px.fit(["a*exp(-b*t)"] * 2, data, parameters=["a", "b"], bounds=bounds, iterations=20)
    expected = [by_scipy([-np.inf, 0], [high, np.inf]) for high in (1.7, 9)]
    assert_allclose(result.params, expected, rtol=10 * np.finfo(dtype).eps ** 0.5)
    assert (result.status == FitStatus.CONVERGED).all()


def test_a_parameter_at_its_bound_has_no_standard_error(dtype):
    data = px.Dataset({"t": T}, DECAY, dtype=dtype, device="cpu")
    result = px.fit("a*exp(-b*t)", data, parameters="free", bounds={"a": (0, 1.7)}, iterations=20)
    held = px.fit("1.7*exp(-b*t)", data, parameters="free", iterations=20)
    assert not np.isfinite(result.stderr[0])
    assert_allclose(result.stderr[1], held.stderr[0], rtol=1e-2)


def test_each_formulas_free_names():
    data, texts = px.Dataset({"t": T}, 3 * T + 2, device="cpu"), ["a*t + b", "b*t + c + 0*t"]
    result = px.fit(texts, data, parameters="free", bounds={"b": (None, 1)})
    assert_allclose(result.params, [[3 + T.sum() / (T @ T), 1], [1, 2 + 2 * T.mean()]])


@pytest.mark.parametrize("offset", [0, 2000])
def test_linear_formulas_end_as_bounded_least_squares_does(offset, hardware):
    rng, t = np.random.default_rng(1), T + offset
    columns = np.column_stack([t**2, t, t**0, np.sin(T), np.cos(2 * T)])
    best = np.linalg.lstsq(columns, DECAY)[0]
    low = best + abs(best) * rng.uniform(-1, 0.3, (40, 5))
    high = low + abs(best) * rng.uniform(0.1, 2, low.shape)
    text, data = "1.0*t**2 + 1.0*t + 1.0 + 1.0*sin(u) + 1.0*cos(2*u)", {"t": t, "u": T}
    result = px.fit([text] * 40, px.Dataset(data, DECAY, device=hardware), bounds=(low, high))
    norms = np.linalg.norm(columns, axis=0)
    for loss, *sides in zip(result.loss, low * norms, high * norms, strict=True):
        peer = optimize.lsq_linear(columns / norms, DECAY, sides, "bvls", tol=1e-15)
        assert loss <= 2 * peer.cost / len(T) * (1 + 1e-6)
    assert (result.status == FitStatus.CONVERGED).all()
    assert ((low <= result.params) & (result.params <= high)).all()


@pytest.mark.parametrize("sign", [1, -1])
def test_linear_scaling_leaves_a_bound_where_the_formula_is_constant(sign, dtype, hardware):
    data = px.Dataset(T, sign * 3 * T + 1, dtype=dtype, device=hardware)
    bounds = [[0], [-np.inf]], [[np.inf], [0]]
    result = px.fit(["0.0*t", "0.0*t"], data, bounds=bounds, linear_scaling=True)
    assert_allclose(result.params[:, 0] * result.slope, sign * 3, rtol=1e-5)


def test_a_redundant_parameter_takes_over_from_one_at_its_bound(dtype, hardware):
    data = px.Dataset(T, 6 * T, dtype=dtype, device=hardware)
    result = px.fit(["1.0*t + 1.0*t", "1.0*t*1.0"], data, bounds=(0, [2, 9]), iterations=30)
    assert_allclose(result.loss, 0, atol=1e3 * np.finfo(dtype).eps ** 2)


@pytest.mark.parametrize("scaled", [False, True])
def test_no_point_that_is_evaluated_is_outside(scaled, dtype, monkeypatch):
    """Neither a start, a restart, a step nor a probe, even once it is rounded to float32."""
    low, high, points = 0.7, 1.1, []

    def minimize(scorer, job, solver, passes, real=lm_loop.minimize):
        problems = solver.problems
        is_used = np.arange(problems.parameters.shape[1]) < problems.widths[:, None]
        for _ in range(passes):
            points.append(problems.parameters[is_used].astype(dtype).astype(float))
            real(scorer, job, solver, 1)

    monkeypatch.setattr(lm_loop, "minimize", minimize)
    population = standard(250)[1] + px.Population(["floor(2.0)*x0"], parameters="constants")
    data = px.Dataset(*workloads.table(64, dtype), device="cpu")
    px.fit(population, data, bounds=(low, high), restarts=2, linear_scaling=scaled)
    points = np.concatenate(points)
    assert low <= points.min() < low + 1e-6 and high - 1e-6 < points.max() <= high


def test_a_start_outside_is_moved_in_though_it_was_better(place):
    data = px.Dataset(T, 3 * T, device=place)
    result = px.fit(["3.0*t", "t"], data, bounds=(None, 2), iterations=0)
    assert_array_equal(result.params, [[2], [0]])
    assert_allclose(result.loss, [np.mean(T**2), np.mean(4 * T**2)])
    named = px.fit("a*t", data, parameters=["a", "unused"], bounds=(4, 5))
    assert named.params.tolist() == [4, 4] and named.status is FitStatus.CONVERGED


def test_equal_bounds_fix_a_parameter(dtype, hardware):
    data = px.Dataset(T, DECAY, dtype=dtype, device=hardware)
    result = px.fit("a*t + b", data, parameters=["a", "b"], bounds={"a": (0.1, 0.1)})
    assert result.params[0] == 0.1 and result.status is FitStatus.CONVERGED
    assert_allclose(result.params[1], np.mean(DECAY - 0.1 * T), rtol=1e-6)


def test_restarts_spread_out_within_the_bounds(hardware):
    data = px.Dataset(T, np.sin(25 * T), device=hardware)
    result = px.fit("sin(1.0*t)", data, bounds=(20, 30), restarts=20, seed=0, iterations=30)
    assert_allclose(result.params, [25])


@pytest.mark.parametrize("wait", [True, False])
def test_bounds_on_the_device(wait, device):
    data, texts = px.Dataset(Foreign(device, T), 3 * T + 2), ["a*t + b"] * 2
    high = np.array([[1, 1.5], [9, 9]], np.float32)
    by_name = {name: (0, Foreign(device, high[:, i].copy())) for i, name in enumerate("ab")}
    for bounds in (0, Foreign(device, high)), by_name:
        result = px.fit(texts, data, parameters=["a", "b"], bounds=bounds, iterations=3, wait=wait)
        assert_allclose(result.params.to_numpy(), [[1, 1.5], [3, 2]])
    with pytest.raises(px.PtxExprError, match="no number is within the bounds"):
        bounds = 2, Foreign(device, high)
        px.fit(texts, data, parameters=["a", "b"], bounds=bounds, wait=wait).loss.to_numpy()


def test_the_standard_population_ends_as_well_as_with_scipy(hardware):
    (trees, population), (x, y) = standard(250), workloads.table(64, np.float64)
    loss = px.fit(population, px.Dataset(x, y, device=hardware), bounds=(0, 4), iterations=500).loss
    peer = np.array([forms.least_squares(tree, x, y, bounds=(0, 4)) for tree in trees[:80]])
    assert np.mean((loss[:80] <= 1.01 * peer)[np.isfinite(peer)]) >= 0.9


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ((2, 1), r"no number is within the bounds \(2, 1\)"),
        ((np.nan, 1), "no number is within"),
        ((np.inf, None), "no number is within"),
        (([0, None], 1), "-inf or inf"),
        ([(0, 1), (2, 3)], "not a list of a pair for each"),
        (1, r"must be one \(low, high\)"),
        ({"a": 1}, r"bounds\['a'\] must be one"),
        ({"aa": (0, 1)}, "'aa', which is not fitted"),
        ({1: (0, 1)}, "keys of bounds"),
        ((np.zeros(3), 1), r"the shape \(2,\) or \(1, 2\), not \(3,\)"),
        (("low", 1), "bounds"),
    ],
    ids=str,
)
def test_mistakes(bounds, message):
    with pytest.raises(px.PtxExprError, match=message):
        px.fit("a*t + b", px.Dataset(T, DECAY), parameters=["a", "b"], bounds=bounds)


def test_constants_have_no_names():
    with pytest.raises(px.PtxExprError, match="the constants are what is fitted"):
        px.fit("1.5*t", px.Dataset(T, DECAY), bounds={"a": (0, 1)})


def test_a_negative_loss_within_bounds(hardware):
    counts = np.random.default_rng(2).poisson(np.exp(3 + T))
    peer = optimize.minimize_scalar(lambda b: np.mean(np.exp(T / 2 + b) - counts * (T / 2 + b)))
    data, options = px.Dataset(T, counts, device=hardware), {"loss": "poisson", "iterations": 30}
    result = px.fit("1.0*t + 1.0", data, bounds=(None, [0.5, 9]), **options)
    assert_allclose(result.params, [0.5, peer.x], rtol=1e-6)
    assert result.status is FitStatus.CONVERGED
