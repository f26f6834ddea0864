"""Targets, weights and `rows=` that are on the GPU stay there."""

import math
import pickle
from fractions import Fraction

import numpy as np
import pytest

import ptxexpr as px
from ptxexpr.backends import scheduling
from ptxexpr.backends.cpu.backend import CPU
from ptxexpr.backends.transfer import to_host
from ptxexpr.cuda import discovery, streams
from ptxexpr.errors import DataError
from ptxexpr.losses import statistics
from ptxexpr.losses.reductions import PROBABILITIES
from ptxexpr.util.chunks import Chunks
from tests.foreign import Foreign, Graph, busy, new_stream

ROWS = 300
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(ROWS, 2)), RNG.normal(size=(ROWS, 2))
WEIGHTS = RNG.uniform(1, 9, ROWS) * (RNG.random(ROWS) < 0.8)
UNUSED = np.flatnonzero(WEIGHTS == 0)
INDICES, MASK = RNG.integers(-ROWS, ROWS, 270), RNG.random(ROWS) < 0.6
FORMULAS = ["x0*x1", "x0 - 1"]


def mse(rows, y, weights=None, dtype="f8"):
    x0, x1 = X.astype(dtype)[rows].T
    errors = np.array([x0 * x1, x0 - 1]) - y[rows]
    weights = np.ones(len(x0)) if weights is None else weights[rows]
    return np.average(np.where(weights > 0, errors**2, 0), 1, weights)


def queued(data, rows, *, probabilities=False):
    """Select rows as a call that may not wait does; return the sample and its statistics."""
    store = data._open()
    with streams.using(None, wait=False), store.backend:
        sample = store.sample(rows, None)
        if probabilities:
            sample.check_targets(PROBABILITIES)
        return sample, sample.statistics(store.backend)


def wait(data):
    with (backend := data._open().backend):
        backend.synchronize()


@pytest.mark.parametrize("weighted", [False, True])
def test_device_targets_and_rows_give_the_bits_of_the_hosts(device, dtype, weighted):
    x, y, weights = X.astype(dtype), Y[:, 0].copy(), WEIGHTS if weighted else None
    if weighted:
        x[UNUSED[::2]], y[UNUSED[1::2]] = np.nan, np.nan
    given = Foreign(device, y[::-1].copy(), lambda a: a[::-1])
    on_device = px.Dataset(x, given, Foreign(device, WEIGHTS) if weighted else None, device="cuda")
    on_host, population = px.Dataset(x, y, weights, device="cuda"), px.Population(FORMULAS)
    for rows in INDICES.astype("i2"), MASK, slice(250, 3, -2), slice(None):
        w = weights[rows] if weighted else None
        expected = px.score(population, px.Dataset(x[rows], y[rows], w, device="cuda"), loss="r2")
        counted = y[rows][w > 0] if weighted else y[rows]
        w = w[w > 0] if weighted else None
        variance = np.average((counted - np.average(counted, weights=w)) ** 2, weights=w)
        np.testing.assert_allclose(expected, 1 - mse(rows, y, weights, dtype) / variance, 1e-12)
        there = rows if isinstance(rows, slice) else Foreign(device, rows)
        for data, chosen in (on_device, rows), (on_device, there), (on_host, there):
            assert px.score(population, data, loss="r2", rows=chosen).tolist() == expected.tolist()
    assert px.score(population, on_device, loss="r2").tolist() == expected.tolist()
    assert "host_targets" not in vars(on_device._open())

    loaded = pickle.loads(pickle.dumps(on_device))._open().host_targets
    np.testing.assert_array_equal(loaded.y, y)
    np.testing.assert_array_equal(loaded.weights, weights)


def test_several_targets_of_any_type_and_shape(device):
    x, y = X[:, 0].reshape(20, 15), (Y * 50).astype("i1").reshape(15, 20, 2)
    given = Foreign(device, y, lambda a: a.transpose(1, 0, 2))
    data = px.Dataset({"x": x}, given, WEIGHTS.reshape(20, 15), device="cuda")
    errors = (x[..., None] - y.transpose(1, 0, 2)).reshape(ROWS, 2) ** 2
    for rows in np.arange(ROWS, dtype="u8"), INDICES:
        expected = np.average(errors[rows], 0, WEIGHTS[rows])
        np.testing.assert_allclose(px.score("x", data, rows=Foreign(device, rows)), expected, 1e-13)
    np.testing.assert_allclose(px.score("x", data, device="cpu"), np.average(errors, 0, WEIGHTS))


@pytest.mark.parametrize(
    ("y", "weight", "message"),
    [
        (np.nan, 1, "y is nan in row 7"),
        (-np.inf, 1, "y is -inf in row 7"),
        (0, -1, "row 7 has -1.0"),
        (0, np.inf, "row 7 has inf"),
        (0, np.nan, "row 7 has nan"),
    ],
)
def test_bad_targets_on_the_device_are_named(device, y, weight, message):
    values, weights = Y[:, 0].copy(), WEIGHTS.copy()
    values[7], weights[7] = y, weight
    with pytest.raises(DataError, match=message):
        px.Dataset(X, Foreign(device, values), Foreign(device, weights), device="cuda")


@pytest.mark.parametrize("scale", [1, 2.0**-1060, 2.0**1020])
def test_statistics_have_the_same_bits_wherever_the_rows_were_chosen(device, dtype, scale):
    """With two segments, and with the padding of a mask that was not counted."""
    rng, count = np.random.default_rng(1), statistics.SEGMENT_ROWS + 700
    y, weights = 1e6 + rng.normal(size=count), rng.integers(0, 9, count) * scale
    data = px.Dataset(y.astype(dtype), y, weights, device="cuda")
    for mask in weights > 0, np.arange(count) % 97 == 0:
        mask[:8000] |= mask.sum() > 100
        sample, found = queued(data, Foreign(device, mask))
        assert sample.rows == count
        on_host = data._open().select(mask).statistics(CPU)
        assert to_host(found).tolist() == on_host.tolist()
    w, values = weights[mask] / scale, [*map(Fraction, y[mask])]
    mean = sum(int(a) * b for a, b in zip(w, values, strict=True)) / int(w.sum())
    variance = sum(int(a) * (b - mean) ** 2 for a, b in zip(w, values, strict=True)) / int(w.sum())
    [(weight_sum, found_mean, _, variation, squares)] = on_host
    assert found_mean == float(mean)
    assert math.isclose(variation / weight_sum, variance, rel_tol=1e-14)
    assert math.isclose(squares / weight_sum, variance + mean**2, rel_tol=1e-14)


@pytest.mark.parametrize(
    ("rows", "weights", "size", "message"),
    [
        (np.int32([0, -ROWS - 1, 2]), None, 1, "element 1 of rows is out of range"),
        (np.int64([0, 1, ROWS]), WEIGHTS, 1, "element 2 of rows is out of range"),
        (np.uint64([2**64 - 1]), None, 1, "element 0 of rows is out of range"),
        (UNUSED, WEIGHTS, 1, "no row of nonzero weight"),
        (np.zeros(ROWS, bool), None, 1, "no row of nonzero weight"),
        (INDICES, None, 1e-200, "too large or too small to square"),
        (INDICES, None, 2, "log_loss needs y from 0 to 1"),
    ],
)
def test_what_only_the_gpu_sees_is_a_fault(device, rows, weights, size, message):
    data = px.Dataset(X, size * (Y[:, 0] > 0), weights, device="cuda")
    rows, loss = Foreign(device, rows), "log_loss" if size == 2 else "r2"
    _, found = queued(data, rows, probabilities=True)
    with pytest.raises(DataError, match=message):
        wait(data)
    assert np.isnan(to_host(found)).all()
    with pytest.raises(DataError, match=message):
        px.score("x0", data, rows=rows, loss=loss)
    assert math.isfinite(px.score("x0", data))


def test_targets_that_only_the_gpu_has_can_be_cut_into_chunks(device, monkeypatch):
    x, y = X.astype("f4"), Foreign(device, Y).column(0)
    datasets = [(w, px.Dataset(x, y, w, device="cuda")) for w in (None, WEIGHTS)]
    cut = scheduling.Schedule(Chunks((ROWS,), 256), 1, 2**20)
    monkeypatch.setattr(scheduling, "schedule", lambda *_, **__: cut)
    rows = np.resize(np.flatnonzero(WEIGHTS), ROWS)
    for weights, data in datasets:
        scores = px.score(FORMULAS, data, rows=Foreign(device, rows), memory_budget=10**7)
        np.testing.assert_allclose(scores, mse(rows, Y[:, 0], weights, "f4"), 1e-13)


@pytest.mark.parametrize("loss", ["max", "pearson", "abs(prediction)"])
def test_a_row_that_does_not_exist_gives_the_worst_score(device, loss):
    data, rows = px.Dataset(X, Y[:, 0], device="cuda"), Foreign(device, np.array([3, ROWS, 4]))
    scores = px.score(["x0", "1"], data, loss=loss, rows=rows, wait=False)
    with pytest.raises(DataError, match="element 1 of rows is out of range"):
        scores.to_numpy()
    assert scores.to_numpy().tolist() == [-np.inf if loss == "pearson" else np.inf] * 2


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["unweighted", "weighted"])
def test_a_graph_replays_on_new_rows(device, weights):
    """The Dataset is first used in the capture, so what it caches must be computed beside that."""
    y, population, stream = Y[:, 0], px.Population(FORMULAS), new_stream(device)
    indices, mask = Foreign(device, INDICES), Foreign(device, MASK)

    def calls(data):
        how = {"wait": False, "stream": stream}
        return [
            *(px.score(population, data, rows=rows, **how) for rows in (indices, mask, None)),
            px.score(population, data, rows=indices, by_row=True, **how),
            px.evaluate(population, data, rows=indices, dtype="float32", **how),
        ]

    calls(other := px.Dataset(X, y, weights, device="cuda"))[-1].to_numpy()
    with busy(device, stream):
        queued_results = calls(other)
    queued_results[-1].to_numpy()
    data = px.Dataset(X, y, weights, device="cuda")
    with Graph(device, stream) as graph:
        results = calls(data)
    np.testing.assert_allclose(px.score(population, data), mse(slice(None), y, weights), 1e-13)
    rows = INDICES[::-1] // 2
    indices.overwrite(rows, stream)
    mask.overwrite(~MASK, stream)
    graph.replay()
    *scores, terms, values = (result.to_numpy() for result in results)
    graph.destroy()
    expected = [mse(each, y, weights) for each in (rows, ~MASK, slice(None))]
    np.testing.assert_allclose(scores, expected, 1e-13)
    chosen = None if weights is None else weights[rows]
    np.testing.assert_allclose(np.average(terms, 1, chosen), expected[0], 1e-13)
    np.testing.assert_array_equal(values[1], X.astype("f4")[rows, 0] - 1)


def test_only_a_few_numbers_cross_the_bus(emulator, monkeypatch):
    device, sizes, launches = discovery.SYSTEM.device(0), [], []
    x, y, weights, rows = (Foreign(device, each) for each in (X, Y[:, 0].copy(), WEIGHTS, INDICES))

    def spy(name, seen):
        real = getattr(device.driver, name)
        monkeypatch.setattr(device.driver, name, lambda *a: seen.append(a[2]) or real(*a))

    spy("cuMemcpyDtoHAsync", sizes)
    spy("cuMemcpyHtoDAsync", sizes)
    spy("cuLaunchKernel", launches)
    px.Dataset(x, y, weights)
    data, population = px.Dataset(x, y), px.Population(FORMULAS)
    assert max(sizes) < 100

    def counts(**how):
        px.score(population, data, wait=False, **how)
        before = np.array([len(launches), len(sizes), emulator.waits])
        px.score(population, data, wait=False, **how)
        return ([len(launches), len(sizes), emulator.waits] - before).tolist()

    whole, *_ = counts()
    assert counts(rows=rows) == [whole + 1, 0, 0]
