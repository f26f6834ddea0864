"""At zeros, poles and overflow a derivative is right or NaN, and a fit is not fooled by one."""

import collections
import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ptxexpr as px
from ptxexpr import FitStatus
from tests import limits


def slopes(cases, dtype, place, wrt):
    """Return each case's derivatives at its own x, with a = 2 and b = 1."""
    texts, points, *_ = zip(*cases, strict=True)
    data = {"x": np.array(points, dtype)}
    return px.jacobian(texts, data, params={"a": 2, "b": 1}, wrt=wrt, device=place).diagonal().T


@functools.cache
def judged(tree, row, dtype, name, result):
    """Ask mpmath once, as the devices mostly agree."""
    return limits.judge(tree, np.array(row, dtype), name, result)


def test_random_formulas_are_right_or_nan(dtype, place):
    trees, table = limits.sample(0, 100, 10, dtype)
    texts = list(map(limits.text, trees))
    result = px.jacobian(texts, table, variables=limits.NAMES, wrt="variables", device=place)
    verdicts = collections.defaultdict(list)
    for formula, row, column in np.argwhere(np.isfinite(result)):
        if f"({(name := limits.NAMES[column])})" in texts[formula]:
            slope = result[formula, row, column]
            verdict = judged(trees[formula], tuple(table[row]), dtype, name, slope)
            verdicts[verdict].append((texts[formula], name, table[row]))
    assert not verdicts["wrong"]
    assert len(verdicts["right"]) > max(700, 5 * len(verdicts["unknown"]))


def test_no_wrong_finite_number(dtype, place):
    largest = float(np.finfo(dtype).max)
    edge, huge = np.log(largest), largest**0.9
    through_poles = [
        ("a/(1 + b/x)", 0, 2),
        ("1/(1/x + 1/a)", 0, 1),
        ("a/(1 + x**-1)", 0, 2),
        ("exp(log(x))", 0, 1),
        ("1/log(1 + exp(1/x))", 0, 1),
        ("atan(1/x)", 0, -1),
        ("sqrt(abs(x))**2 + x", 0, 2),
        ("sign(x)*sqrt(abs(x))", 0, np.inf),
        ("cbrt(hypot(x, 0)**3)", 0, 1),
        ("exp(sqrt(x) - 10**4)", 0, np.inf),
    ]
    out_of_range = [
        ("log(1 + exp(a*x))", edge, 2),
        ("log(exp(-a*x))", edge, -2),
        ("log(1 - 1/(1 + exp(-a*x)))", edge, -2),
        ("1/log(1 + exp(a*x))", edge, -0.5 / edge**2),
        ("min(log(1 + exp(a*x)), 10**5)", edge, 2),
        ("(1 + exp(a*x))**-0.01", edge, -0.02 * np.exp(-0.02 * edge)),
        (f"{huge}*exp(-x)", 1.2 * edge, -(largest**-0.3)),
        (f"a/(1 + {largest**0.3}/x)", largest**-0.8, 2 * largest**-0.3),
    ]
    cases = through_poles + out_of_range
    for (text, _, true), [slope] in zip(cases, slopes(cases, dtype, place, ["x"]), strict=True):
        assert np.isnan(slope) or np.isclose(slope, true, rtol=1e-3, atol=0), text

    cases = [("log(a*x)", 0, 0.5), ("a + log(a*x)", 0, 1.5), ("log(a/x)", 0, 0.5)]
    for (text, _, true), [slope] in zip(cases, slopes(cases, dtype, place, ["a"]), strict=True):
        assert np.isnan(slope) or slope == true, text


def test_what_levels_off_or_is_stationary_has_0(dtype, place):
    level = ["1/(1 + exp(a*x))", "1/(1 + b/exp(-a*x))", "tanh(a*x)", "exp(-exp(a*x))"]
    level += ["atan(exp(a*x))", "exp(-a*x)**0.25", "10**30*exp(-(a*x)**2)", "max(exp(-a*x), 0)"]
    level += ["1/(1 + (b*x)**(500*a))", "erf(a*x)", "sech(a*x)"]
    stationary = ["a/(1 + b/x)", "sqrt(a*x/(a + x))", "sqrt(1/(a + b/x))", "exp(-a/x)"]
    stationary += ["sqrt(a*x + b*x*a)", "1/(1 + (b/x)**a)", "exp(b*log(a*x))", "sqrt(a*sin(a*x))"]
    cases = [(text, x) for text in level for x in (1e4, 1e30)] + [(text, 0) for text in stationary]
    result = slopes(cases, dtype, place, ["a", "b"])
    assert [case for case, slope in zip(cases, result, strict=True) if slope.any()] == []

    cases = [("a/(1 + b/x)", 0), ("sqrt(a*x)", 0), ("exp(-a/x**2)", 0)]
    result = slopes(cases, dtype, place, ["a", "b", "x"])
    assert not result[:, :2].any()
    assert result[1:, 2].tolist() == [np.inf, 0]


def test_a_sigmoid_has_a_derivative_on_every_row(dtype, place):
    x = np.linspace(-1.5, 1.5, 200, dtype=dtype) * np.log(np.finfo(dtype).max)
    texts = ["1/(1 + exp(-a*x))", "1/(1 + 1/exp(a*x))", "tanh(a*x/2)/2"]
    result = px.jacobian(texts, {"x": x}, params={"a": 1}, device=place)[..., 0]
    decay = np.exp(-abs(x.astype(float)))
    expected = np.tile(x * decay / (1 + decay) ** 2, (len(texts), 1))
    assert_allclose(result, expected, rtol=2e-3, atol=np.finfo(dtype).tiny ** 0.9)


def test_a_subnormal_factor_is_restored_to_its_own_size(dtype, place):
    small = float(np.finfo(dtype).smallest_subnormal) * 2
    x, u = np.array([[small], [np.finfo(dtype).max ** 0.9]], dtype)
    texts = ["a*hypot(x, x)*u", "a*erf(x)*u", "a*erfinv(x)*u"]
    result = px.jacobian(texts, {"x": x, "u": u}, params={"a": 1}, device=place).ravel()
    slopes = np.array([np.sqrt(2), 2 / np.sqrt(np.pi), np.sqrt(np.pi) / 2])
    assert_allclose(result, slopes * (small * float(u[0])), rtol=2e-3)


def test_paths_that_meet_at_a_shared_node(dtype, place):
    shared = px.Dialect({"level(u)": "u + 1/(1 + exp(u))", "soft(u)": "u + log(1 + exp(u))"})
    data, options = {"x": np.array([1e4], dtype)}, {"dialect": shared, "device": place}
    level, soft = px.jacobian(["level(a*x)", "soft(a*x)"], data, params={"a": 2}, **options).ravel()
    assert level == 1e4
    assert np.isnan(soft) or soft == 2e4


@pytest.mark.parametrize("loss", ["mse", "(prediction - target)**2"])
def test_a_row_that_no_parameter_moves(loss, place):
    x = np.linspace(0, 5, 20)
    p, y = np.sqrt(x / (1 + x)), np.sqrt(2 * x / (2 + x))
    data = px.Dataset({"x": x}, y, device=place)
    result = px.gradient("sqrt(a*x/(a + x))", data, params={"a": 1}, loss=loss)
    assert_allclose(result, [np.mean((p - y) * p * x / (1 + x))], rtol=1e-12)


def test_a_custom_loss_that_overflows_inside(place):
    data, loss = px.Dataset({"x": [1e3]}, [0.0], device=place), "1/log(1 + exp(prediction))"
    [slope] = px.gradient("a*x", data, params={"a": 1}, loss=loss)
    assert np.isnan(slope) or np.isclose(slope, -1e-3)


def test_a_fit_leaves_a_wrong_zero(dtype, place):
    x = np.linspace(0.5, 5, 20)
    data = px.Dataset({"x": x}, 1 / (1 / 2 + 1 / x), dtype=dtype, device=place)
    texts = ["1/(1/a + 1/x)", "1/(1/sqrt(-a)**2 + 1/x)"]
    result = px.fit(texts, data, params={"a": 0}, iterations=30)
    assert_allclose(result.params, [[2], [-2]], rtol=1e-3)


def test_a_zero_that_was_not_probed_is_not_convergence(place):
    x = np.linspace(0.5, 5, 20)
    data = px.Dataset({"x": x}, x, device=place)
    result = px.fit("1/(1/a + 1/x)", data, params={"a": 0}, iterations=0)
    assert result.status is FitStatus.ITERATION_LIMIT
    result = px.fit("x + 1 + a*(x - x)", data, params={"a": 3})
    assert (result.status, result.params) == (FitStatus.CONVERGED, [3])


@pytest.mark.parametrize("scaled", [False, True])
def test_a_whole_exponent_of_a_negative_base_is_held(scaled, place):
    x = np.arange(-4.0, 6)
    data = px.Dataset({"x": x}, 3 * x**2 + x, device=place)
    options = {"params": {"a": 1, "b": 2}, "iterations": 20, "linear_scaling": scaled}
    result = px.fit("a*x**b + x", data, **options)
    assert_allclose(result.params, [3, 2], rtol=1e-7)
    assert result.status is FitStatus.CONVERGED


def test_the_edge_of_a_domain_is_not_convergence(place):
    data = px.Dataset({"x": np.ones(4)}, np.zeros(4), device=place)
    assert px.fit("x + sqrt(a)", data, params={"a": 0}).status is FitStatus.NO_DERIVATIVE


def test_an_unmoved_row_adds_nothing_where_the_loss_has_no_slope(place):
    x = np.array([0.0, 1.0, 4.0])
    data, loss = px.Dataset(x, 2 * x, device=place), "sqrt(abs(prediction - target))"
    slope = px.gradient("a*x", data, params={"a": 3}, loss=loss)
    np.testing.assert_allclose(slope, [np.mean(np.sqrt(x)) / 2])  # of the mean of sqrt((a - 2)x)
    assert np.isnan(px.gradient("a*x", data, params={"a": 2}, loss=loss)).all()


def test_a_negative_base_has_no_derivative_by_its_exponent(place, dtype):
    data = {"a": np.array([-1, -1, -2, -0.5], dtype), "b": np.array([2, 0, 2, 100], dtype)}
    assert np.isnan(px.jacobian("a**b", data, wrt=["b"], device=place)).all()
