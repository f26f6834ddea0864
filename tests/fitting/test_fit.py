"""Fits, against NIST's certified answers, SciPy and linear least squares."""

import functools
import pickle
import re
import signal

import numpy as np
import pytest
import sympy
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize

import ptxexpr as px
from benchmarks import forms, nist, workloads
from benchmarks.harness import device_peak
from ptxexpr import FitStatus
from ptxexpr.cuda import discovery
from ptxexpr.fitting.options import MAX_PARAMETERS
from ptxexpr.util import progress
from ptxexpr.util.tuning import TUNING
from tests.backends.test_chunks import within
from tests.conftest import ROOT, python
from tests.foreign import Foreign

RNG = np.random.default_rng(0)
T = RNG.uniform(0, 3, 90)
DECAY = 2 * np.exp(-0.7 * T) + RNG.normal(0, 0.05, len(T))
WEIGHTS = RNG.uniform(0.1, 5, len(T)) * (np.arange(len(T)) % 7 != 0)


def by_scipy(model, start, t=T, y=DECAY, weights=1):
    """The parameters and the loss."""
    weights = np.broadcast_to(weights, y.shape)
    tight = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15, "jac": "cs"}
    fit = optimize.least_squares(lambda p: np.sqrt(weights) * (model(t, *p) - y), start, **tight)
    return fit.x, 2 * fit.cost / weights.sum()


def decay(t, a, b, c=0):
    return a * np.exp(-b * t) + c


@functools.cache
def standard(count):
    trees = workloads.population(count)
    return trees, px.Population.from_prefix(*forms.prefix_arrays(trees), parameters="constants")


def test_nist(corpus, hardware):
    problems = nist.problems(corpus / "nist")
    assert len(problems) == 27
    for problem in problems:
        result = problem.fit(hardware)
        assert problem.digits(result.params).min() >= 5, problem.name
        assert (result.status == FitStatus.CONVERGED).all(), problem.name


def test_the_standard_population_ends_as_well_as_with_scipy(hardware):
    (trees, population), (x, y) = standard(250), workloads.table(256, np.float64)
    peer = np.array([forms.least_squares(tree, x, y) for tree in trees])
    for dtype in "float64", "float32":
        data = px.Dataset(x, y, dtype=dtype, device=hardware)
        loss = px.fit(population, data, iterations=500).loss
        assert np.mean((loss <= 1.01 * peer)[np.isfinite(peer)]) >= 0.9


@pytest.mark.parametrize("rows", [None, slice(5, 70), [3, 3, 8, 40, 41, 42, 60]], ids=str)
def test_weights_and_rows(rows, dtype, place):
    data, some = px.Dataset(T, DECAY, WEIGHTS, dtype=dtype, device=place), rows or slice(None)
    params, loss = by_scipy(decay, [1, 1], T[some], DECAY[some], WEIGHTS[some])
    result = px.fit("a*exp(-b*t)", data, parameters=["a", "b"], rows=rows, iterations=30)
    assert result.status is FitStatus.CONVERGED
    assert_allclose(result.params, params, rtol=3 * np.finfo(dtype).eps ** 0.5)
    assert_allclose(result.loss, loss, rtol=100 * np.finfo(dtype).eps)


def test_linear_scaling_is_two_more_parameters(dtype, place):
    (a, b, c), loss = by_scipy(decay, [1, 1, 0], weights=WEIGHTS)
    data = px.Dataset(T, DECAY, WEIGHTS, dtype=dtype, device=place)
    result = px.fit(["exp(-1.5*t)", "3.0*exp(-1.5*t) + 4.0"], data, linear_scaling=True)
    close = functools.partial(assert_allclose, rtol=30 * np.finfo(dtype).eps ** 0.5)
    close(result.params, [[-b, 0, 0], [3, -b, 4]])  # what the line can do is left to it
    close([result.slope, result.intercept], [[a, a / 3], [c, c - 4 * a / 3]])
    assert_allclose(
        [result.loss, px.score(result.population, data)], loss, 1e3 * np.finfo(dtype).eps
    )


def test_linear_scaling_far_from_0(hardware):
    data = px.Dataset(T, 1e9 - 1e3 * np.exp(-0.7 * T), device=hardware)
    result = px.fit("10**7 + exp(-1.5*t)", data, linear_scaling=True, iterations=30)
    assert_allclose([*result.params, result.slope], [-0.7, -1e3], rtol=1e-7)


def test_redundant_parameters_converge(dtype, hardware):
    texts = [
        "1.0*1.0*exp(-1.0*t)",
        "(0.5 + 0.5 + 0.5)*exp(-(1.0 + 1.0)*t/1.5)",
        "1.0*exp(0.3 - 1.0*t)/2.0 + 1.0*(t - t)",
        "exp(0.1 - 1.0*t) + 0*1.5 + 0*floor(2.5*t)",
    ]
    result = px.fit(texts, px.Dataset(T, DECAY, dtype=dtype, device=hardware), iterations=100)
    assert (result.status == FitStatus.CONVERGED).all()
    assert_allclose(result.loss, by_scipy(decay, [1, 1])[1], rtol=100 * np.finfo(dtype).eps)


@pytest.mark.parametrize("count", [32, MAX_PARAMETERS])
def test_many_parameters(count, dtype, hardware):
    t, y = np.linspace(0, np.pi, 3000).astype(dtype), RNG.normal(size=3000)
    expected, *_ = np.linalg.lstsq(np.cos(np.outer(t, np.arange(count, dtype=dtype))), y)
    texts = [" + ".join(f"0.5*cos({i}*t)" for i in range(n)) for n in (count, 129)]
    result = px.fit(texts, px.Dataset(t, y, device=hardware))
    assert_allclose(result.params[0, :count], expected, atol=np.finfo(dtype).eps ** 0.5)
    assert result.status.tolist() == [FitStatus.CONVERGED, FitStatus.TOO_MANY_PARAMETERS]
    assert (result.params[1] == 0.5).all()


@pytest.mark.parametrize("size", [1e-12, 1e-6, 1e6, 1e12])
def test_answers_far_from_the_start(size, dtype, hardware):
    data = px.Dataset(T, size * (3 * T - 2), dtype=dtype, device=hardware)
    result = px.fit("a*t + b", data, parameters=["a", "b"])
    assert_allclose(result.params, [3 * size, -2 * size], rtol=100 * np.finfo(dtype).eps)

    data = px.Dataset(T * size, size * DECAY, dtype=dtype, device=hardware)
    result = px.fit("a*exp(-b*t)", data, params={"a": size, "b": 1 / size}, iterations=200)
    assert_allclose(result.params / [size, 1 / size], by_scipy(decay, [1, 1])[0], rtol=1e-3)


@pytest.mark.parametrize(
    ("size", "options"),
    [(1e9, {"dtype": "float32"}), (1e4, {"tolerance": 1e-3}), (1e12, {})],
    ids=str,
)
def test_a_short_step_that_gains_little_is_not_the_end(size, options, hardware):
    for text, power in ("1.0*(t + 1)**1.1", (T + 1) ** 2), ("1.0*exp(1.5*t)", np.exp(2 * T)):
        data = px.Dataset(T, size * power, device=hardware)
        result = px.fit(text, data, iterations=1000, **options)
        assert_allclose(result.params, [size, 2], rtol=1e-5)
        assert result.status is FitStatus.CONVERGED


def test_a_fit_that_cannot_go_on_says_so(hardware):
    """One at the edge of its domain, and one whose gains are lost in rounding, unless linear."""
    edge = px.fit(
        "sqrt(t - a)", px.Dataset(T, -T, device=hardware), params={"a": -1}, iterations=500
    )
    assert_allclose(edge.params, [T.min()])
    assert edge.status in (FitStatus.STALLED, FitStatus.NO_DERIVATIVE)
    data = px.Dataset(T, 1e25 * DECAY, device=hardware)
    result = px.fit(["exp(1.0 - t)", "1.0*exp(-1.0*t)"], data, iterations=500)
    assert result.status.tolist() == [FitStatus.STALLED, FitStatus.CONVERGED]
    assert_allclose(result.params[1] / [1e25, -1], by_scipy(decay, [1, 1])[0], rtol=1e-6)


def test_linear_scaling_from_a_constant_start(hardware):
    data = px.Dataset(T, 1 + 2 * np.exp(-0.7 * T), device=hardware)
    result = px.fit("exp(b*t)", data, params={"b": 0}, linear_scaling=True, iterations=50)
    assert_allclose([*result.params, result.slope, result.intercept], [-0.7, 2, 1], rtol=1e-9)


def test_statuses_and_company(place):
    texts = ["1.0*exp(-1.0*t)", "t", "log(-1.0*t)", "1/(t - t)", "t +", "(-t)**2 + (-t)**(2.0*1)"]
    population = px.Population(texts, parameters="constants", errors="nan")
    data = px.Dataset(T, DECAY, device=place)
    result = px.fit(population, data, iterations=2)
    assert [FitStatus(code).name for code in result.status] == [
        "ITERATION_LIMIT",
        "NO_PARAMETERS",
        *["NOT_FINITE"] * 3,
        "CONVERGED",
    ]
    assert result.iterations.tolist() == [2, 0, 0, 0, 0, 2]
    assert_array_equal(result.params[1:], population.constants[1:])
    assert_array_equal(result.loss[1:], px.score(population, data)[1:])
    assert_array_equal(result.params[0], px.fit(texts[0], data, iterations=2).params)
    assert result.population.errors == population.errors
    assert_array_equal(px.fit(population, data, iterations=0).params, population.constants)
    assert px.fit([], data).params.shape == (0, 0)


def test_a_parameter_without_a_derivative_does_not_hold_back_the_rest(place):
    data = px.Dataset(T - 1, 3 * (T - 1) ** 2, device=place)
    result = px.fit("a*t**b", data, params={"a": 1, "b": 2})
    assert_allclose(result.params, [3, 2], rtol=1e-12)

    data = px.Dataset(np.arange(5.0), abs(np.arange(5) - 2.25), device=place)
    assert_allclose(px.fit("sqrt((t - 2.0)**2)", data).params, [2.25], rtol=1e-12)


@pytest.mark.parametrize("parameters", ["constants", None])
@pytest.mark.parametrize("options", [{}, {"linear_scaling": True}, {"fast_math": True}], ids=str)
def test_never_worse_than_the_start_and_as_score_says(parameters, options, dtype, hardware):
    population = px.Population.from_prefix(
        *forms.prefix_arrays(standard(250)[0]), parameters=parameters
    )
    data = px.Dataset(*workloads.table(1500, dtype), device=hardware)
    loss = px.score(population, data, **options)
    for _ in range(3):
        result = px.fit(population, data, iterations=30, **options)
        assert (result.loss <= loss).all()
        population, loss = population.with_params(result.params), result.loss
        assert_array_equal(px.score(population, data, **options), loss)


def test_restarts(hardware, monkeypatch):
    data = px.Dataset(T, 2 * np.sin(6 * T), device=hardware)
    texts, options = ["1.0*sin(1.0*t)", "sqrt(-1.0*t)", "t", "1.0*t"], {"iterations": 30, "seed": 1}
    plain, result = (px.fit(texts, data, restarts=n, **options) for n in (0, 60))
    assert plain.loss[0] > 1 and plain.status[1] == FitStatus.NOT_FINITE
    assert_allclose(abs(result.params[0]), [2, 6], rtol=1e-12)
    assert np.isfinite(result.loss[1])
    assert_array_equal(result.params[2:], plain.params[2:])

    again = px.fit(texts[::-1], data, restarts=60, **options | {"seed": np.random.default_rng(1)})
    assert_array_equal(again.params[::-1], result.params)
    monkeypatch.setattr(TUNING, "fit_batch_bytes", 3000)
    assert_array_equal(px.fit(texts, data, restarts=60, **options).params, result.params)
    draws = [px.fit(texts[0], data, restarts=3, iterations=0, seed=n).params for n in range(9)]
    assert len(np.unique(draws, axis=0)) > 3


def test_which_parameters_are_fitted():
    fit = functools.partial(px.fit, data=px.Dataset({"t": T}, 6 * T + 1))
    close = functools.partial(assert_allclose, rtol=1e-12)
    close(fit("0.5*t*2 + 3.0").params, [3, 1])
    close(fit("0.5*t + 3.0", params=[7, 7], iterations=0).params, [7, 7])
    close(fit("a*2.0*t + b", params={"b": 0, "a": 0}).params, [1, 3])
    close(fit("a*g*t + 1", parameters=["unused", "a"], params={"a": 1, "g": 3}).params, [np.nan, 2])
    close(fit("0.5*g*t + 1", parameters="constants", params={"g": 3}).params, [2])
    starts = np.array([[1.0, 2], [3, 4]])
    close(
        fit(["a*t + 1", "6*t + b"], parameters=["a", "b"], params=starts).params, [[6, 2], [3, 1]]
    )
    assert starts.tolist() == [[1, 2], [3, 4]]


def test_the_fitted_population():
    t, a, b = sympy.symbols("t a b")
    data = px.Dataset({"t": T}, 3 * T**2)
    result = px.fit([a * t**b, a * t * t], data, parameters=[a, b], iterations=50)
    result.params[:] = 0  # the caller's to change
    for expression in result.population.to_sympy():
        assert expression.free_symbols == {t}
        assert_allclose(float(expression.subs(t, 2)), 12, rtol=1e-12)

    stored = pickle.loads(pickle.dumps(result))
    assert stored.population.to_text() == result.population.to_text()
    assert_array_equal(stored.loss, result.loss)
    assert repr(stored).startswith("<FitResult: 2 CONVERGED\n")

    assert stored.parameters == ("a", "b")

    for text, free, params in (
        ("a*E*t*t", ["a"], {"a": 1, "E": 30}),
        ("1.0*E*t*t", "constants", {"E": 30}),
    ):
        held = px.fit(text, data, parameters=free, params=params).population
        assert_allclose(px.evaluate(held, {"t": [2]}), [[12]])
    assert_allclose(held.constants, [[0.1]])

    # An exponent that lands on a whole number is still a constant.
    whole = px.Population(["1.5*t**1.5"], parameters="constants").with_params([3, 2])
    for each in whole, whole[0], whole + whole, pickle.loads(pickle.dumps(whole)):
        assert each.constants[0].tolist() == [3, 2]
    named = px.Population(["div(a, X0) + g", "a"], parameters=["a"], dialect="gplearn")
    assert named.with_params([[1.5], [2.5]]).to_text() == ["1.5/X0 + g", "2.5"]


@pytest.mark.parametrize(
    "text",
    ["exp(t - 95)", "exp(t + 83)", "t + 1000000", "1/(t + 3000)", "(t + 50000)*1e-44", "t", "2"],
)
def test_a_scaled_population_has_the_reported_loss(text, place):
    data = px.Dataset({"t": T.astype("float32")}, 3 * T + np.sin(9 * T) / 100, device=place)
    result = px.fit([text, "log(-t)"], data, parameters=[], linear_scaling=True)
    assert np.isfinite(result.loss[0])
    for each in result.population, result.population.to_text():
        assert_allclose(px.score(each, data), result.loss, rtol=1e-3)


@pytest.mark.parametrize(("text", "size"), [("t*1e-44", 1e35), ("(t + 2)*3", 1e37)])
def test_a_line_reaches_the_end_of_the_dtypes_range(text, size):
    data = px.Dataset({"t": T.astype("float32")}, size * T**2)
    result = px.fit([text], data, linear_scaling=True, parameters=[])
    assert np.isfinite(result.loss)
    assert_allclose(px.score(result.population, data), result.loss, rtol=1e-3)


@pytest.mark.parametrize(("text", "size"), [("exp(-t - 720)", 1), ("1e300*t", 1e-30)])
def test_a_slope_beyond_float64_gets_the_worst_loss(text, size):
    result = px.fit([text], px.Dataset({"t": T}, size * T**2), linear_scaling=True, parameters=[])
    assert result.loss == np.inf and result.status == px.FitStatus.NOT_FINITE


def test_a_line_is_centred_only_where_that_matters():
    data = px.Dataset({"t": T}, 3 * T + 1)
    result = px.fit(["t + 100", "t + 10000000000000"], data, linear_scaling=True)
    assert result.population.sizes.tolist() == [7, 9]
    assert_allclose(px.score(result.population, data), result.loss, rtol=1e-6, atol=1e-25)
    free = px.Population(result.population.to_text(), parameters="constants")
    assert free.constant_counts.tolist() == [2, 2]


@pytest.mark.parametrize(
    ("text", "dialect"),
    [("sin(a*b*t)", None), ("sqrt(t - a/b)", "gplearn"), ("a + b - a + t", None)],
)
def test_parameters_that_are_written_in_keep_their_rounding(text, dialect, where):
    """Folded in float64, these constant parts would differ from what the fit saw."""
    data = px.Dataset({"t": T.astype("float32")}, np.sin(T), device=where["device"])
    options = {"params": {"a": 1234567.1, "b": 3210.3}, "iterations": 0, "dialect": dialect}
    for parameters in ["a", "b"], ["a"]:
        result = px.fit([text], data, parameters=parameters, **options)
        for each in result.population, pickle.loads(pickle.dumps(result)).population:
            assert px.score(each, data, **where) == result.loss


def test_device_data_gives_device_results(device):
    data, out = px.Dataset(Foreign(device, T), 3 * T), np.empty((1, 1))
    result = px.fit(["1.0*t"], data, iterations=3)
    assert_allclose(result.params.to_numpy(), [[3]])
    assert result.status.to_numpy().dtype == np.int8
    assert (
        px.score(["1.0*t"], data, parameters="constants", params=result.params).to_numpy() < 1e-20
    )
    assert px.fit(["1.0*t"], data, iterations=3, out=out).params is out


def test_the_solver_has_the_same_bits_on_the_gpu_and_the_host(device, dtype, monkeypatch):
    data = px.Dataset(T, DECAY, dtype=dtype, device="cuda")
    texts = ["5.0*exp(-3.0*t)", "1.0*t/(1.0 + 2.0*t*t) + 1.0", "sqrt(3.0 - 0.9*t)", "1e-9*t"]
    for scaled in False, True:
        fit = functools.partial(px.fit, texts, data, iterations=6, linear_scaling=scaled)
        there = fit()
        with monkeypatch.context() as patch:
            patch.setattr("ptxexpr.backends.chunked.Chunked.resident", lambda *_: None)
            here = fit(memory_budget=1e9)
        for other in here, fit(memory_budget=1e9):  # the second moves the state to the GPU
            for field in "params", "status", "iterations":
                assert_array_equal(getattr(there, field), getattr(other, field))


def test_only_statuses_leave_the_gpu_between_steps(emulator, monkeypatch):
    monkeypatch.setattr(TUNING, "max_unpolled_passes", 1)
    data, population = px.Dataset(T, DECAY), px.Population(["9.0*sin(5.0*t + 1.0)**3"] * 5)
    moved = []
    for iterations in 1, 1, 4:
        emulator.moved.clear()
        assert px.fit(population, data, iterations=iterations).iterations.min() == iterations
        moved.append(emulator.moved.copy())
    assert moved[2] - moved[1] == {"down": 3 * len(population)}


def test_segments_runs_and_chunks(place, monkeypatch, capsys):
    t = RNG.uniform(0, 3, 2500)
    y = decay(t, 2, 0.7) + RNG.normal(0, 0.05, len(t))
    params, loss = by_scipy(decay, [1, 1], t, y)
    monkeypatch.setattr(TUNING, "max_partial_bytes", 300)
    for budget in None, 45_000:
        data = px.Dataset(t, y, device=place, memory_budget=budget)
        with within(budget or 1e6, {"device": place}):
            result = px.fit(
                ["1.9*exp(-0.8*t)", "t", "1.0"] * 2, data, tolerance=1e-9, progress=True
            )
        assert_allclose(result.params[3], params * [1, -1], rtol=1e-4)
        assert_allclose(result.loss[3::2], [loss, y.var()], rtol=1e-8)
        assert "195k/195k" in capsys.readouterr().err.split("\r")[-1]
    assert data.streamed
    with pytest.raises(MemoryError, match="memory_budget leaves"):
        px.fit("1.5*t", data, memory_budget=1000)


@pytest.mark.gpu
def test_device_memory_does_not_grow_with_the_rows():
    population, peaks = px.Population.concatenate([standard(250)[1]] * 20), []
    for rows in 65_536, 655_360:
        data = px.Dataset(*workloads.table(rows))
        with device_peak(discovery.SYSTEM.device(0)) as peak:
            px.fit(population, data, iterations=1)
        peaks += peak
    assert peaks[1] < 1.1 * peaks[0] < 4 * 65_536 * population.constant_counts.sum() / 10


def test_ctrl_c_stops_a_fit(place, monkeypatch, handlers):
    data, passes = px.Dataset(T, DECAY, device=place), []

    def advance(*_):
        passes.append(1)
        if len(passes) == 2:
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(progress.Progress, "advance", advance)
        px.fit("9.0*exp(-5.0*t)", data, iterations=1000)
    assert len(passes) == 2
    assert_allclose(px.fit("1.0", data).params, [DECAY.mean()])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"iterations": -1}, "iterations must be from 0"),
        ({"iterations": 2.5}, "iterations must be an integer"),
        ({"restarts": True}, "restarts must be an integer"),
        ({"tolerance": -1}, "tolerance must be"),
        ({"tolerance": float("nan")}, "tolerance must be"),
        ({"seed": "one"}, "seed must be"),
        ({"seed": -1, "restarts": 1}, "seed must be"),
        ({"params": [1, 2]}, "params has shape"),
        ({"out": np.empty(3)}, "out has shape"),
        ({"rows": []}, "no row"),
        ({"data": T}, "must be a px.Dataset"),
        ({"formulas": "a*t + b", "parameters": ["a", "b"], "params": {"a": 1}}, "'b' has no value"),
        ({"formulas": "1.5*t", "params": {"a": 1}}, "no formula uses 'a'"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(px.PtxExprError, match=message):
        px.fit(**{"formulas": "1.5*t", "data": px.Dataset(T, DECAY)} | options)


def search(*arguments):
    done = python(ROOT / "docs" / "examples" / "exhaustive.py", *arguments)
    assert done.returncode == 0, done.stderr
    lines = [line.split(maxsplit=3) for line in done.stdout.splitlines()]
    return {int(line[0]): (float(line[2]), line[3]) for line in lines if line[0].isdigit()}


def test_the_exhaustive_search_finds_its_law():
    _, text = search("--size", "6")[6]
    x = np.linspace(0.5, 5, 20)
    assert_allclose(px.evaluate(text, {"x": x}), 2.5 * np.exp(-0.8 * x), atol=0.01)


def test_the_exhaustive_search_reads_a_csv(tmp_path):
    table = RNG.uniform(1, 2, (50, 2))
    columns = np.column_stack([table, 3 * table[:, 0] / table[:, 1]])
    np.savetxt(tmp_path / "a.csv", columns, delimiter=",", header="E,r (m),y", comments="")
    best = search(tmp_path / "a.csv", "--size", "5")
    assert list(best) == [1, 2, 3, 4, 5]
    assert_allclose(px.evaluate(best[5][1], table, variables=["E", "r (m)"]), columns[:, 2], 1e-4)


def test_the_statuses_have_their_documented_codes():
    page = (ROOT / "docs" / "fitting.md").read_text(encoding="utf-8")
    listed = re.findall(r"(?m)^\| `([A-Z_]+)` \| (\d) \|", page)
    assert listed == [(status.name, str(status.value)) for status in FitStatus]


def test_a_results_population_can_be_replaced():
    result = px.fit("1.5*t", px.Dataset(T, DECAY, device="cpu"))
    result.population = other = px.Population(["t"])
    assert result.population is other
