"""The fused vector-Jacobian product, on the CPU and on a GPU. It needs no PyTorch."""

import numpy as np
import pytest

import ptxexpr as px
from ptxexpr.api.call import Call
from ptxexpr.backends.transfer import to_host
from ptxexpr.calls import vjp as module
from ptxexpr.cuda import discovery, streams
from ptxexpr.data.columns import to_array
from ptxexpr.util.tuning import TUNING
from tests.foreign import Foreign, busy, new_stream

TEXTS = ["a*sin(b*x0) + x2", "exp(-a*x0*x2)", "b", "x2/x0", "7"]


def jacobians(X, params):
    """Return those of TEXTS in turn, by (a, b) and by (x0, x2), each as (formulas, 2, rows)."""
    x, _, z = X.T.astype(float)
    zero, found = 0 * x, []
    for i, (a, b) in enumerate(params):
        decay, wave = np.exp(-a * x * z), a * np.cos(b * x)
        found.append(
            [
                [np.sin(b * x), x * wave, b * wave, zero + 1],
                [-x * z * decay, zero, -a * z * decay, -a * x * decay],
                [zero, zero + 1, zero, zero],
                [zero, zero, -z / x**2, 1 / x],
                [zero] * 4,
            ][i % len(TEXTS)]
        )
    return np.split(np.array(found), 2, 1)


def queue(population, data, cotangents, width, wanted, **keywords):
    held, _, variables, params, _, scope = Call.of("vjp", population, data, keywords)
    with scope as settings:
        given = to_array(cotangents, "cotangents")
        source = data._open() if isinstance(data, px.Dataset) else data
        return module.vjp(held, source, params, variables, settings, given, width, wanted)


def product(place, population, data, base, width, wanted, select=lambda a: a, **keywords):
    there = Foreign(discovery.SYSTEM.device(0), base, select) if place == "cuda" else select(base)
    found = queue(population, data, there, width, wanted, device=place, **keywords)
    return to_host(found.by_parameter), to_host(found.by_column)[:, : there.shape[1]], found.columns


def case(count, rows, dtype=np.float64):
    rng = np.random.default_rng(rows)
    population = px.Population((TEXTS * count)[:count], parameters=["a", "b"])
    X, cotangents = rng.uniform(1, 2, (rows, 3)), rng.normal(size=(count, rows))
    return population, X.astype(dtype), rng.uniform(0.5, 1, (count, 2)), cotangents.astype(dtype)


def check(found, X, params, cotangents):
    """Allow each term a few roundings, of numbers that are about 1 or as large as itself."""
    for sums, jacobian, axis in zip(found, jacobians(X, params), (2, 0), strict=False):
        error = sums - (jacobian * cotangents[:, None]).sum(axis)
        size = ((1 + abs(jacobian)) * abs(cotangents[:, None])).sum(axis)
        assert sums.shape == size.shape and (abs(error) <= 4 * np.finfo(X.dtype).eps * size).all()


@pytest.mark.parametrize(("count", "rows"), [(5, 1), (19, 300), (9, 1101)])
def test_it_is_the_product(place, dtype, count, rows):
    population, X, params, cotangents = case(count, rows, dtype)
    found = product(place, population, X, cotangents, 2, range(3), params=params)
    assert found[2] == [0, 2]
    check(found, X, params, cotangents)


def test_long_tasks_and_short_launches(place, monkeypatch):
    for name in "_CPU_TASKS", "_GPU_TASKS":
        monkeypatch.setattr(module, name, (4, 1280))
    monkeypatch.setattr(TUNING, "launch_seconds", 1e-12)
    population, X, params, cotangents = case(19, 2500)
    check(
        product(place, population, X, cotangents, 2, [0, 2], params=params), X, params, cotangents
    )


def test_either_part_alone_and_neither(place):
    population, X, params, cotangents = case(10, 40)
    both = product(place, population, X, cotangents, 2, [0, 2], params=params)
    with px.Dataset(X, device=place) as data:
        by_parameter, nothing, _ = product(
            place, population, data, cotangents, 2, [], params=params
        )
    assert np.array_equal(by_parameter, both[0]) and nothing.shape == (0, 40)
    nothing, by_column, _ = product(place, population, X, cotangents, 0, [2], params=params)
    assert np.array_equal(by_column, both[1][1:]) and nothing.shape == (10, 0)
    assert product(place, population, X, cotangents, 0, [1], params=params)[2] == []


@pytest.mark.parametrize(
    "select", [lambda a: a.reshape(70, 5).T, lambda a: np.broadcast_to(a[0, 0, ...], a.shape)]
)
def test_strided_cotangents(place, select):
    population, X, params, base = case(5, 70)
    found = product(place, population, X, base, 2, [0, 2], select, params=params)
    check(found, X, params, select(base))


def test_nan_reaches_only_what_depends_on_it(place):
    population = px.Population(["a*x0", "sqrt(a*x1) + x0", "a*x2"], parameters=["a"])
    X, keywords = np.array([[1.0, 4, 0], [2, -1, 3]]), {"params": [1.0]}
    by_parameter, by_column, _ = product(
        place, population, X, np.ones((3, 2)), 1, range(3), **keywords
    )
    np.testing.assert_equal(by_parameter, [[3], [np.nan], [3]])
    np.testing.assert_equal(by_column, [[2, 2], [0.25, np.nan], [1, 1]])

    # The first zero hides a NaN derivative, and x2 = 0 leaves nothing for the infinity to change.
    cotangents = np.array([[1, 1], [1, 0], [np.inf, 1]])
    by_parameter, by_column, _ = product(place, population, X, cotangents, 1, range(3), **keywords)
    np.testing.assert_equal(by_parameter, [[3], [1], [3]])
    np.testing.assert_equal(by_column, [[2, 1], [0.25, 0], [np.inf, 1]])


def test_trees_on_a_gpu_are_queued_on_a_stream(device):
    codes = [[0, px.CONSTANT, px.VARIABLE], [0, px.VARIABLE, px.VARIABLE], [0, 0, 0]]
    arrays = np.array(codes), np.array([[0, 2.0, 1], [0, 0, 1], [0, 0, 0]]), np.array([3, 3, 3])
    there = [Foreign(device, array) for array in arrays]
    trees = px.Population.from_prefix(*there, ["mul"], parameters="constants", errors="nan")
    X, cotangents = np.array([[1.0, 2], [3, 4]]), np.array([[1.0, 10], [100, 1000], [0, 0]])
    data, given, params = (Foreign(device, each) for each in (X, cotangents, np.full((3, 1), 5.0)))
    keywords = {"params": params, "wait": False, "stream": (stream := new_stream(device))}
    to_host(queue(trees, data, given, 1, range(2), **keywords).by_column)
    with busy(device, stream):
        found = queue(trees, data, given, 1, range(2), **keywords)
    assert to_host(found.by_parameter).tolist() == [[42], [0], [0]]
    assert to_host(found.by_column)[:, :2].tolist() == [[200, 4000], [105, 3050]]


def test_text_is_queued_on_a_stream(device):
    population, X, params, cotangents = case(19, 300)
    data, given, there = (Foreign(device, each) for each in (X, cotangents, params))
    keywords = {"params": there, "wait": False, "stream": (stream := new_stream(device))}
    to_host(queue(population, data, given, 2, range(3), **keywords).by_column)
    with busy(device, stream):
        found = queue(population, data, given, 2, range(3), **keywords)
    check((to_host(found.by_parameter), to_host(found.by_column)[:, :300]), X, params, cotangents)


def test_public_calls_follow_an_enclosing_stream(device):
    """The PyTorch integration enters the stream once, and passes neither `stream` nor `wait`."""
    X, params = Foreign(device, np.array([[1.0], [2]])), {"a": Foreign(device, np.array(3.0))}
    data, stream = px.Dataset([[1.0], [2]], [0, 0], device="cuda"), new_stream(device)

    def calls():
        with streams.using(stream, wait=False):
            values = px.evaluate("a*x0", X, params=params, device="cuda:0")
            return values, *px.gradient("a*x0", data, params=params, return_score=True)

    for _ in range(3):  # which load the kernels
        [each.tolist() for each in calls()]
    with busy(device, stream):
        found = calls()
    assert [each.tolist() for each in found] == [[3, 6], 22.5, [15]]
