"""Which back end gets host data, when no device is named."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ptxexpr as px
from ptxexpr.backends import selection
from ptxexpr.ir.program import CODE
from ptxexpr.ops.machine import FORMATS
from ptxexpr.ops.registry import ALL_OPS, OPS
from ptxexpr.ptx.cost import is_portable
from ptxexpr.util.tuning import TUNING

X = np.linspace(1, 2, 100)


@pytest.fixture(autouse=True)
def small_data_stays(monkeypatch):
    monkeypatch.setattr(TUNING, "min_transferred_work", 1000)


def test_small_data_opens_no_gpu(emulator):
    assert_allclose(px.evaluate("exp(x)/2", X), np.exp(X) / 2, rtol=1e-15)
    assert_array_equal(px.evaluate(["x*x", "x - 1"], X), [X * X, X - 1])
    assert_allclose(px.evaluate("sin(x)", X), np.sin(X), rtol=1e-15)
    assert not emulator.calls


def test_large_data_stays_if_the_bus_would_take_longer(emulator, monkeypatch):
    monkeypatch.setattr(selection, "_ROUND_TRIP_BYTES", 4000)
    x = np.tile(X, 40)
    assert_array_equal(px.evaluate("x*x", x), x * x)
    assert not emulator.calls
    assert_allclose(px.evaluate("sin(cos(exp(log(tanh(x)))))", x), np.sin(np.cos(np.tanh(x))))
    assert emulator.calls["cuLaunchKernel"]


@pytest.mark.parametrize(
    ("text", "x", "options"),
    [
        ("x*x", np.tile(X, 40), {}),
        ("cbrt(x)", X[:3], {}),
        ("x*x", X, {"device": "cuda"}),
        ("x*x", X, {"engine": "interpreted"}),
        ("x*x", X.astype("f4"), {"fast_math": True}),
    ],
)
def test_the_gpu_gets_the_rest(emulator, text, x, options):
    assert_allclose(px.evaluate(text, x, **options), eval(text, {"x": x, "cbrt": np.cbrt}), 1e-15)
    assert emulator.calls["cuLaunchKernel"]


def test_what_may_stay_has_the_gpus_bits(device, dtype):
    edges = [0, -0.0, 1, -1, 0.5, 2.5, -7.25, 1e-40, 1e30, 88.5, -740, np.inf, -np.inf, np.nan]
    values = np.append(edges, np.random.default_rng(0).normal(0, 3, 10)).astype(dtype)
    data = {"x": values[:, None], "y": values, "z": values[::-1]}
    ops = [op for op in OPS if is_portable(CODE[op.name], FORMATS[np.dtype(dtype)])]
    assert {"div", "sqrt", "exp", "log", "tanh"} <= {op.name for op in ops}
    texts = [f"plain_{op.name}({', '.join('xyz'[: op.arity])})" for op in ops]
    texts += [f"{ALL_OPS[code].name}(max(min(x*y, 1e5), -1e5))" for code in selection._CIRCULAR]
    here, there = (px.evaluate(texts, data, device=name) for name in ("cpu", "cuda"))
    assert_array_equal(here, there)
    assert_array_equal(np.signbit(here[here == here]), np.signbit(there[here == here]))
