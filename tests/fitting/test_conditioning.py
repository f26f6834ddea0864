"""Fits that the normal equations get wrong, and starts where derivatives mislead."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ptxexpr as px
from ptxexpr import FitStatus

YEARS, X = np.arange(1990.0, 2025), np.linspace(0, 3, 50)
POLYNOMIALS = {
    "a line on epoch seconds": (1.72e9 + np.linspace(0, 12, 60), 1, "float64", 1e-5),
    "a quartic in years": (YEARS, 4, "float64", 1e-4),
    "a parabola in Julian days": (2459000 + np.linspace(0, 100, 80), 2, "float64", 1e-4),
    "degree 12": (np.linspace(0, 1, 60), 12, "float64", 1e-7),
    "a parabola in float32": (YEARS, 2, "float32", 0.03),
}


def polynomial(t, degree):
    """Return its terms, a noisy y, and the least loss, which is found on centred columns."""
    rng, columns = np.random.default_rng(degree), np.vander((t - t.mean()) / t.std(), degree + 1)
    y = columns @ (rng.normal(size=degree + 1) / np.arange(degree + 1, 0, -1))
    y += rng.normal(0, 0.1, len(t))
    loss = np.mean((columns @ np.linalg.lstsq(columns, y)[0] - y) ** 2)
    return [f"1.0*t**{power}" for power in range(degree, 0, -1)], y, loss


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("name", POLYNOMIALS)
def test_polynomials_far_from_0(name, scaled, hardware):
    t, degree, dtype, rounding = POLYNOMIALS[name]
    terms, y, loss = polynomial(t, degree)
    forms = [[*terms, "1.0"], ["1.0", *terms[::-1]], [*terms, "1.0", "2.0*t"]]
    forms += [terms, [f"t**{degree}", *terms[1:], "1.0"]] * scaled
    data = px.Dataset({"t": t}, y, dtype=dtype, device=hardware)
    result = px.fit([" + ".join(form) for form in forms], data, linear_scaling=scaled)
    assert_allclose(result.loss, loss, rtol=rounding)
    assert (result.status == FitStatus.CONVERGED).all()


@pytest.mark.parametrize("scaled", [False, True])
def test_the_gpu_and_chunks_precondition_too(scaled, place):
    terms, y, loss = polynomial(t := np.repeat(2459000 + np.linspace(0, 100, 50), 30), 2)
    text, results = " + ".join(terms + ["1.0"] * (not scaled)), []
    for budget in None, 45_000:
        data = px.Dataset({"t": t}, y, device=place, memory_budget=budget)
        results.append(px.fit(text, data, linear_scaling=scaled).loss)
    assert_allclose(results, loss, rtol=1e-4)


@pytest.mark.parametrize("scaled", [False, True])
def test_any_scales_and_any_start(scaled, dtype, hardware):
    rng, digits = np.random.default_rng(0), np.finfo(dtype).precision
    x, weights = rng.normal(size=(70, 5)) + 3, rng.uniform(0.1, 2, 70)
    y, root = x @ rng.normal(size=5) + rng.normal(size=70), np.sqrt(weights)
    loss = np.linalg.lstsq(np.c_[x, np.ones(70)] * root[:, None], y * root)[1] / weights.sum()
    scales = 10.0 ** (digits * np.array([1, -2, 0, 2, -1]))
    starts = rng.normal(size=(60, 6)) * 10 ** rng.uniform(-digits, digits, (60, 6))
    starts[0] = 0
    population = px.Population(
        ["a*x0 + b*x1 + c*x2 + d*x3 + e*x4 + f"] * 60, parameters=[*"abcdef"]
    )
    data = px.Dataset(x * scales, y, weights, dtype=dtype, device=hardware)
    result = px.fit(population, data, params=starts, linear_scaling=scaled)
    assert_allclose(result.loss, loss[0], rtol=1e3 * np.finfo(dtype).eps)


def test_redundant_terms_do_not_end_by_cancelling_each_other(hardware):
    terms, y, loss = polynomial(t := 1e5 + np.arange(30.0), 1)
    rng, texts = np.random.default_rng(0), [" + ".join([*terms, "1.0", "2.0*t"])] * 100
    starts = rng.normal(size=(100, 3)) * 10 ** rng.uniform(-6, 6, (100, 3))
    data = px.Dataset({"t": t}, y, dtype="float32", device=hardware)
    result = px.fit(texts, data, parameters="constants", params=starts)
    assert_allclose(result.loss, loss, rtol=0.03)


@pytest.mark.parametrize("bounds", [None, (-9, 9)])
def test_redundant_terms_that_start_far_too_large(bounds, hardware):
    terms, y, loss = polynomial(t := X + 100, 1)
    starts = np.random.default_rng(0).uniform(0.5, 2, (20, 3))
    data = px.Dataset({"t": t}, y * 1e-29, device=hardware)
    result = px.fit([f"{terms[0]} + 1.0 + 2.0*t"] * 20, data, params=starts, bounds=bounds)
    assert_allclose(result.loss, loss * 1e-58, rtol=1e-6)


def test_a_start_that_only_a_lost_direction_improves_has_not_converged(hardware):
    terms, y, loss = polynomial(t := POLYNOMIALS["a parabola in Julian days"][0], 2)
    slope, mean = np.polyfit(t - t.mean(), y, 1)
    data, start = px.Dataset({"t": t}, y, device=hardware), [0, slope, mean - slope * t.mean()]
    for iterations in range(8):
        result = px.fit(" + ".join([*terms, "1.0"]), data, params=start, iterations=iterations)
        assert result.status is FitStatus.ITERATION_LIMIT or result.loss < 1.0001 * loss
    assert result.status is FitStatus.CONVERGED


def test_a_wave_on_epoch_seconds(hardware):
    data = px.Dataset({"t": 1.72e9 + 4 * X}, np.sin(4.2 * X), device=hardware)
    result = px.fit("sin(w*t + p)", data, params={"w": 1, "p": -1.72e9}, iterations=50)
    assert_allclose(result.params[0], 1.05, rtol=1e-6)


def test_a_column_that_is_not_finite_spoils_no_other(hardware):
    terms, y, loss = polynomial(YEARS, 4)
    data = px.Dataset({"t": YEARS, "u": -np.ones(len(y))}, y, device=hardware)
    result = px.fit(" + ".join(["u**2.0", *terms, "1.0"]), data)
    assert_allclose(result.loss, loss, rtol=1e-4)
    assert_array_equal(result.params[0], 2)


@pytest.mark.parametrize(
    ("text", "start", "y"),
    [
        ("sqrt(t + c)", {"c": 0}, np.sqrt(X + 0.8)),
        ("asin(c)*t", {"c": 1}, X),
        ("(t + c)**(3/2) + a", {"c": 0, "a": 0}, (X + 0.3) ** 1.5 - 9),
        ("abs(c)*t", {"c": 0}, 1.7 * X),
        ("c**2*t", {"c": 0}, 170 * X),
        ("cos(c)*t", {"c": 0}, 0.5 * X),
        ("a*c*t", {"a": 0, "c": 0}, -1.7 * X),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_start_on_an_edge_a_kink_or_a_saddle(text, start, y, dtype, hardware):
    data = px.Dataset({"t": X}, y, dtype=dtype, device=hardware)
    result = px.fit(text, data, params=start, iterations=30)
    assert result.loss < (10 * np.finfo(dtype).eps) ** 2 * np.mean(y**2)
    assert result.status is FitStatus.CONVERGED


@pytest.mark.parametrize("size", [1e-170, 1e170])
def test_a_derivative_that_cannot_be_squared_has_not_converged(size, hardware):
    data = px.Dataset({"x": X * size}, 2 * X + 1, device=hardware)
    result = px.fit("a*x + b", data, params={"a": min(1, 1 / size), "b": 1}, iterations=50)
    assert result.status is FitStatus.NO_DERIVATIVE or result.loss < 1e-20


def test_the_rounding_of_terms_that_cancel_does_not_excuse_a_miss():
    for seed in 53, 71, 140:
        rng = np.random.default_rng(seed)
        z = rng.normal(size=(50, 2))
        y = z @ rng.normal(size=2) + 0.3 * rng.normal(size=50)
        least = np.linalg.lstsq(np.c_[z, np.ones(50)], y)[1][0] / 50
        data = px.Dataset(z * [1, 1e-4], y, dtype="float32", device="cpu")
        result = px.fit("a*x0 + b*x1 + c*x0", data, parameters=list("abc"), linear_scaling=True)
        assert result.status is not FitStatus.CONVERGED or result.loss < 1.0005 * least
