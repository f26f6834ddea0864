"""Jacobians, gradients and fits under wait=False, of trees that the host has never seen."""

import functools
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ptxexpr as px
from benchmarks import forms, workloads
from ptxexpr.cuda import discovery
from ptxexpr.frontend.source import Source
from ptxexpr.passes.autodiff import Wrt
from ptxexpr.runtime.job import Job
from ptxexpr.util.tuning import TUNING
from tests.foreign import Foreign, Graph, busy, new_stream

OPERATORS, WIDTH = ["add", "mul", "exp", "pow"], 7
X = np.random.default_rng(0).uniform(0.5, 2, (40, 2))
X0, X1 = X.T
Y = 2.5 * np.exp(-0.8 * X0)
# In prefix order. A float is a constant, and an integer is fixed.
TREES = "mul 2.0 exp mul -1.0 x0", "add 0.5 pow x1 2.0", "x1", "add x0"
OTHERS = "mul x1 3.0", "x0", "mul 3.0 exp mul x0 -0.5", "add pow x0 -2 1.5"
FIELDS = "params", "loss", "status", "iterations"


def arrays(trees, width=WIDTH, operators=OPERATORS):
    codes, values = np.zeros((len(trees), width), np.int8), np.zeros((len(trees), width))
    for row, tree in enumerate(trees):
        for at, token in enumerate(tree.split()):
            if token in operators:
                codes[row, at] = operators.index(token)
            else:
                kind = px.VARIABLE if "x" in token else px.CONSTANT if "." in token else px.FIXED
                codes[row, at], values[row, at] = kind, float(token.lstrip("x"))
    return codes, values, np.array([len(tree.split()) for tree in trees])


def on_the(device, trees):
    return [Foreign(device, array) for array in arrays(trees)]


def unseen(given, **keywords):
    return px.Population.from_prefix(*given, OPERATORS, errors="nan", **keywords)


def without_waiting(device, call, stream=1):
    if device.name != "NumPy":  # as loading a kernel may wait
        call()
        with device:
            device.driver.cuCtxSynchronize()
    with busy(device, stream):
        return call()


def assert_padded(queued, waited):
    """Without a wait, k is the most constants that a tree of this width could have."""
    queued = queued.to_numpy()
    if queued.ndim > 1:
        assert not queued[..., waited.shape[-1] :].any()
        queued = queued[..., : waited.shape[-1]]
    assert queued.dtype == waited.dtype
    assert_array_equal(queued, waited)


def test_a_jacobian(device):
    data, given = px.Dataset(X, Y), on_the(device, TREES)
    queued, by_columns = without_waiting(
        device,
        lambda: [
            px.jacobian(unseen(given), data, wrt=wrt, wait=False)
            for wrt in ("parameters", "variables")
        ],
    )
    expected = np.zeros((4, 4, len(X)))
    expected[:2, :2] = [np.exp(-X0), 2 * X0 * np.exp(-X0)], [X1**0, X1**2 * np.log(X1)]
    assert_allclose(queued.to_numpy(), expected.swapaxes(1, 2), rtol=1e-14)
    assert_padded(queued, px.jacobian(unseen(given), data))
    assert_padded(by_columns, px.jacobian(unseen(given), data, wrt="variables"))


@pytest.mark.parametrize("keywords", [{}, {"loss": "pearson", "linear_scaling": True}])
def test_a_gradient_has_the_bits_of_one_that_waits(device, keywords):
    data, given = px.Dataset(X, Y), on_the(device, TREES)
    start = np.array([[1.5, -0.5], [1, 3], [9, 9], [9, 9]])
    params = Foreign(device, start)

    def gradient(**more):
        return px.gradient(unseen(given), data, return_score=True, **keywords, **more)

    queued = without_waiting(device, lambda: gradient(params=params, wait=False))
    assert queued[1].shape == start.shape
    for ours, waited in zip(queued, gradient(params=start), strict=True):
        assert_padded(ours, waited)


@pytest.mark.parametrize(
    ("parameters", "keywords"),
    [(None, {"restarts": 2, "seed": 1}), ("constants", {"linear_scaling": True})],
)
def test_a_fit_has_the_bits_of_one_that_waits(device, parameters, keywords, monkeypatch):
    monkeypatch.setattr(TUNING, "fit_batch_bytes", 7000)  # which splits a formula's restarts
    data, given = px.Dataset(X, Y), on_the(device, TREES)

    def fit(**more):
        return px.fit(unseen(given, parameters=parameters), data, iterations=2, **keywords, **more)

    queued, waited = without_waiting(device, lambda: fit(wait=False)), fit()
    for field in *FIELDS, *["slope", "intercept"] * (waited.slope is not None):
        assert_padded(getattr(queued, field), getattr(waited, field))
    assert queued.population.to_text() == waited.population.to_text()
    assert repr(queued) == repr(waited) and "NO_PARAMETERS, 1 NOT_FINITE" in repr(queued)
    assert_array_equal(pickle.loads(pickle.dumps(queued)).loss, waited.loss)


def test_a_graph_takes_new_trees(device):
    data, given, stream = px.Dataset(X, Y), on_the(device, TREES), new_stream(device)

    def queue():
        population, how = unseen(given, stream=stream), {"wait": False, "stream": stream}
        return px.gradient(population, data, **how), px.fit(population, data, iterations=2, **how)

    if device.name != "NumPy":
        queue()[1].loss.to_numpy()
    with Graph(device, stream) as graph:
        gradient, result = queue()
    graph.replay()
    assert "exp" in result.population.to_text()[0]
    for array, new in zip(given, arrays(OTHERS), strict=True):
        array.overwrite(new, stream)
    graph.replay()
    expected = [np.mean(2 * (3 * X1 - Y) * X1), 0, 0, 0]
    assert_allclose(gradient.to_numpy()[0], expected, rtol=1e-13)
    assert_allclose(result.params.to_numpy()[0, 0], X1 @ Y / (X1 @ X1), rtol=1e-9)
    assert_padded(gradient, px.gradient(unseen(arrays(OTHERS)), data))
    waited = px.fit(unseen(arrays(OTHERS)), data, iterations=2)
    for field in FIELDS:
        assert_padded(getattr(result, field), getattr(waited, field))
    assert result.population.to_text() == waited.population.to_text()
    graph.destroy()


@pytest.mark.parametrize("device", ["emulated"], indirect=True)
def test_one_formula_with_its_params_on_the_device(device):
    emulator = device.driver.bindings
    data, start = px.Dataset(X, Y), Foreign(device, np.array([2.49, -0.801]))
    emulator.moved.clear()
    one = px.fit("a*exp(b*x0)", data, parameters=["a", "b"], params=start, iterations=2, wait=False)
    assert not emulator.moved["down"]
    assert one.status.shape == one.iterations.shape == one.loss.shape == ()
    assert_allclose(one.params.to_numpy(), [2.5, -0.8], rtol=1e-6)
    assert repr(one).startswith("<FitResult: ITERATION_LIMIT, loss ") and "(a = 2." in repr(one)
    assert_allclose(px.evaluate(one.population, X, device="cpu"), [Y], rtol=1e-6)


@pytest.mark.parametrize(
    ("tree", "message"),
    [("mul 2.0 x5", "formula 1 uses column 5"), ("mul 2.0 add 1.0 x0", "formula 1 has 2 const")],
)
def test_what_a_tree_lacks_is_a_fault(device, tree, message):
    population, data = unseen(on_the(device, ["mul 2.0 x1", tree])), px.Dataset(X, Y)
    queued = px.jacobian(population, data, params=Foreign(device, np.ones((2, 1))), wait=False)
    with pytest.raises(px.PtxExprError, match=message):
        queued.to_numpy()
    assert_array_equal(queued.to_numpy()[..., 0], [X1, np.nan * X1])


@pytest.mark.parametrize("is_crowded", [False, True])
def test_a_fit_that_waits_makes_no_ir_if_there_is_room(
    device, read_on_the_gpu, is_crowded, monkeypatch
):
    population, data = unseen(on_the(device, OTHERS[:3])), px.Dataset(X, Y)
    room = 2**28 if is_crowded else 2**40
    monkeypatch.setattr(device.allocator, "room", lambda wanted, **_: min(wanted, room))
    result = px.fit(population, data, iterations=12)
    assert_allclose(result.params, [[X1 @ Y / (X1 @ X1), 0], [0, 0], [2.5, -0.8]], rtol=1e-6)
    assert (Source in population._formulas.forest.derived) is is_crowded


def test_only_the_warps_that_have_spill_slots_run(device, monkeypatch):
    defaults = Job._field_defaults | {"scratch": 1}
    monkeypatch.setattr(Job.__new__, "__defaults__", (*defaults.values(),))
    x = np.linspace(0.5, 2, 1030)
    given = [Foreign(device, array) for array in arrays(["mul 3.0 x0"] * 12, 3)]
    population = px.Population.from_prefix(*given, OPERATORS[:2], errors="nan")
    queued = px.gradient(population, px.Dataset(x, x), wait=False)
    assert_allclose(queued.to_numpy(), [[4 * np.mean(x * x), 0]] * 12, rtol=1e-13)


def test_a_tree_that_outgrows_the_usual_workspace(device, monkeypatch):
    monkeypatch.setattr(Wrt, "growth", 1)
    given = [Foreign(device, array) for array in arrays(["x0", "pow mul 1.0 x0 -15"], 5)]
    queued = px.jacobian(unseen(given), px.Dataset(X, Y), wait=False)
    assert_allclose(queued.to_numpy()[..., 0], [0 * X0, -15 * X0**-15], rtol=1e-13)


def test_strings_are_encoded_apart_from_the_stream(device, read_on_the_gpu):
    data, stream = px.Dataset(X, Y), new_stream(device)
    out = Foreign(device, np.zeros((2, 1)))

    def fit():
        population = px.Population(["1.5*x1", "x0"], parameters="constants")
        return px.fit(population, data, iterations=1, out=out, wait=False, stream=stream)

    result = without_waiting(device, fit, stream)
    assert result.status.to_numpy()[1] == px.FitStatus.NO_PARAMETERS and result.params is out
    assert_allclose(out.base(), [[X1 @ Y / (X1 @ X1)], [0]], rtol=1e-9)


@pytest.mark.parametrize("budget", [None, 1e6])
def test_undeclared_constants_of_strings_wait_to_be_folded(place, budget):
    data, texts = px.Dataset(X, Y, device=place), ["exp(0.25)*x1"]
    result = px.fit(texts, data, iterations=1, memory_budget=budget, wait=False)
    assert isinstance(result.loss, np.ndarray if place == "cpu" else px.DeviceArray)
    assert result.loss.tolist() == px.score(result.population, data).tolist()
    assert result.loss.item() < px.score(texts, data).item()


def test_a_graph_cannot_wait_for_them(device):
    data, stream = px.Dataset(X, Y), new_stream(device)
    with Graph(device, stream) as graph, pytest.raises(px.PtxExprError, match="'constants'"):
        px.fit("1.5*x1", data, wait=False, stream=stream)
    graph.destroy()


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "dialect"), [(128, None), (5000, None), (300, "gplearn")])
def test_the_standard_population(rows, dialect, dtype):
    codes, values, lengths, operators = forms.prefix_arrays(workloads.population(3000))
    given = [Foreign(discovery.SYSTEM.device(0), array) for array in (codes, values, lengths)]
    population = px.Population.from_prefix(*given, operators, dialect=dialect, errors="nan")
    data = px.Dataset(*workloads.table(rows, dtype))
    assert_padded(px.gradient(population, data, wait=False), px.gradient(population, data))
    jacobian = functools.partial(px.jacobian, population, data, rows=slice(50))
    assert_padded(jacobian(wait=False), jacobian())
    fit = functools.partial(px.fit, population, data, restarts=1, seed=0, linear_scaling=True)
    queued, waited = fit(wait=False), fit()
    for field in *FIELDS, "slope", "intercept":
        assert_padded(getattr(queued, field), getattr(waited, field))


def test_what_shares_a_graphs_trees_follows_its_replays(device):
    data, stream = px.Dataset(X, Y), new_stream(device)
    given = on_the(device, ["exp x0"])
    with Graph(device, stream) as graph:
        population = unseen(given, stream=stream)
        result = px.fit(
            population, data, iterations=1, linear_scaling=True, wait=False, stream=stream
        )
    same = population.with_params(None)
    for tree, f in ("exp x0", np.exp(X0)), ("mul x0 x1", X0 * X1):
        for array, new in zip(given, arrays([tree]), strict=True):
            array.overwrite(new, stream)
        graph.replay()
        line = np.polyval(np.polyfit(f, Y, 1), f)
        assert_allclose(px.evaluate(result.population, X, device="cpu"), [line], rtol=1e-9)
        assert_allclose(px.evaluate(same, X, device="cpu"), [f], rtol=1e-14)
    graph.destroy()
