"""A repeated call skips the checks, so nothing that matters may escape its key."""

import functools
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter

import numpy as np
import pytest
import sympy
from numpy.testing import assert_array_equal

import ptxexpr as px
from ptxexpr.calls import bound
from ptxexpr.cuda import interop
from ptxexpr.errors import OutOfMemoryError
from tests.foreign import Foreign

X = np.arange(1, 41, dtype="f4")


class Plain(Foreign):
    """With the attributes of a CuPy array, by which its calls have a second key."""

    def __getattr__(self, name):
        interface = object.__getattribute__(self, "__cuda_array_interface__")
        data = types.SimpleNamespace(ptr=interface["data"][0], device_id=0)
        known = {"dtype": interface["typestr"], "strides": interface["strides"], "data": data}
        return known[name] if name in known else object.__getattribute__(self, name)


@pytest.fixture(params=[Foreign, Plain])
def put(request, device, monkeypatch):
    getters = interop.Getters(attrgetter("data.ptr"), attrgetter("dtype", "shape", "strides"))
    monkeypatch.setitem(interop.GETTERS, Plain, getters)
    return functools.partial(request.param, device)


def repeat(f, data, expected, **options):
    """After the first call, once by each key."""
    for _ in range(3):
        assert_array_equal(f(data, **options).to_numpy(), expected, strict=True)


def test_new_arrays_and_parameters_skip_the_binding(put, monkeypatch):
    f, x, c = px.compile("k*x - y + c"), sympy.Symbol("x"), np.float32(3)
    f({x: put(X), "y": put(X), "c": c, "unused": X}, params={"k": 1.0})
    g = px.compile("x1/x2")
    g(put(X.reshape(10, 4)))
    monkeypatch.setattr(bound.binding, "bind", None)
    repeat(f, {x: put(2 * X), "y": put(-X), "c": -c, "unused": X}, 11 * X - 3, params={"k": 5})
    repeat(f, {x: put(X), "y": put(X), "c": c, "unused": X}, X * np.inf, params={"k": 10**400})
    table = X[::-1].reshape(10, 4).copy()
    repeat(g, put(table), table[:, 1] / table[:, 2])


def test_whatever_else_changes_is_noticed(put):
    f, x, y = px.compile("x - E*y"), put(X), put(X * X)
    for _ in range(2):
        repeat(f, {"x": x, "y": y, "E": 2}, X - 2 * X * X)
        repeat(f, {"y": x, "x": y, "E": 2}, X * X - 2 * X)
        repeat(f, {"x": x, "y": y}, X - np.float32(np.e) * (X * X))
        repeat(f, {"x": x, "y": y}, X - 3 * X * X, params={"E": 3})
        repeat(f, {"x": x, "y": y, "E": np.float64(2)}, (X - 2 * X * X).astype("f8"))
        repeat(f, {"x": x, "y": 2, "E": x}, -X)
        repeat(f, {"x": x, "y": X, "E": 2}, -X)
        repeat(f, {"x": x, "y": x, "E": 2, "z": np.ones((2, 1))}, np.stack([-X, -X]))
        repeat(f, {"x": put(X.astype("i4")), "y": x, "E": 2}, -X.astype("f8"))
        for where in np.s_[:20], np.s_[1:21], np.s_[::2], np.s_[:19:-1], np.s_[:7], np.s_[:0]:
            repeat(f, {"x": put(X, lambda a, where=where: a[where]), "y": 1, "E": 2}, X[where] - 2)
        with pytest.raises(px.PtxExprError, match="both a column"):
            f({"x": x, "y": y, "E": 2}, params={"E": 3})
        with pytest.raises(px.PtxExprError, match="unequal"):
            f({"x": x, "y": y, "E": 2, "z": [1, 2]})


def test_arrays_alone_may_change_their_order_type_and_alignment(put):
    f, x, y = px.compile("x - k*y"), put(X), put(X * X)
    for k in 1, 2.0:
        options = {"params": {"unused": 7, "k": k}}
        repeat(f, {"x": x, "y": y}, X - k * X * X, **options)
        repeat(f, {"y": x, "x": y}, X * X - k * X, **options)
        repeat(f, {"x": x, "y": y}, X - 7 * X * X, params={"k": 7, "unused": k})
        repeat(f, {"x": x, "y": put(X.astype("i4"))}, (X - k * X).astype("f8"), **options)
        for where in np.s_[:20], np.s_[1:21], np.s_[::2], np.s_[4:24]:
            part = put(X, lambda a, where=where: a[where])
            repeat(f, {"x": part, "y": put(X[:20])}, X[where] - k * X[:20], **options)


def test_the_same_array_may_change_its_form_and_another_take_its_id(put):
    f, x = px.compile("2*x"), put(X)
    repeat(f, {"x": x}, 2 * X)
    x.shape = x.__cuda_array_interface__["shape"] = 4, 10
    repeat(f, {"x": x}, 2 * X.reshape(4, 10))
    for k in range(5):
        del x
        x = put(k * X)
        repeat(f, {"x": x}, 2 * k * X)


@pytest.mark.gpu
def test_cupy_arrays_by_their_second_key(cupy):
    f, x, y = px.compile("x - k*y"), cupy.asarray(X), cupy.asarray(X * X)
    for k, (a, b) in enumerate([(x, y), (y, x), (x[1:], y[1:]), (x[::2], y[:20]), (x, x[:1])]):
        repeat(f, {"x": a, "y": b}, (a - k * b).get(), params={"k": k})
    x.shape = y.shape = 4, 10
    repeat(f, {"x": x, "y": y}, (x - y).get(), params={"k": 1})
    repeat(f, {"x": x.view("i4"), "y": y}, (x.view("i4") - y).get(), params={"k": 1})
    for _ in range(3):
        expected = (x - y).get()
        assert_array_equal(f({"x": x, "y": y}, params={"k": 1}, out=x).get(), expected)


def test_columns_that_were_neighbours_need_not_be_again(put):
    f, table = px.compile("a - b"), X.reshape(10, 4)
    first, second = put(table), put(-table)
    repeat(f, {"a": first.column(0), "b": first.column(1)}, table[:, 0] - table[:, 1])
    repeat(f, {"a": first.column(0), "b": second.column(1)}, table[:, 0] + table[:, 1])


def test_nor_need_single_elements(put):
    f, row = px.compile("x + a - b"), put(X[:2].reshape(1, 2))
    a, b = row.column(0), row.column(1)
    for column in a, b:
        column.__cuda_array_interface__["strides"] = None
    repeat(f, {"x": put(X), "a": a, "b": b}, X + X[0] - X[1])
    repeat(f, {"x": put(X), "a": a, "b": put(X, lambda x: x[5:6])}, X + X[0] - X[5])


def test_out_may_come_to_overlap_the_data(put):
    f, out = px.compile("sin(x)"), put(X)
    angles = X * 1e6  # these take the rare path, which reads a row again after storing it
    for _ in range(2):
        assert f(put(angles), out=out) is out
    x = put(angles)
    f(x, out=x)
    assert_array_equal(x.base(), out.base())
    np.testing.assert_allclose(x.base(), np.sin(angles.astype(float)), rtol=1e-6)


def repeat_on_host(f, data, expected, **options):
    for _ in range(4):
        assert_array_equal(f(data, **options), expected, strict=True)


def test_host_arrays_skip_the_binding(monkeypatch):
    f, g = px.compile("k*x - y + c", device="cpu"), px.compile("x1/x2", device="cpu")
    f({"x": X, "y": X, "c": 1.0}, params={"k": 1.0})
    g(X.reshape(10, 4))
    monkeypatch.setattr(bound.binding, "bind", None)
    repeat_on_host(f, {"x": 2 * X, "y": -X, "c": -3.0}, 11 * X - 3, params={"k": 5})
    table = X[::-1].reshape(10, 4).copy()
    repeat_on_host(g, table, table[:, 1] / table[:, 2])


def test_whatever_changes_in_host_arrays_is_noticed():
    f, unaligned = px.compile("x - k", device="cpu"), np.zeros(161, "u1")[1:].view("f4")
    unaligned[:] = X
    forms = [X, X[1:], X[::2], X[::-1], X[:1], X.reshape(4, 10), X.reshape(4, 10).T, unaligned]
    forms += [X.astype(dtype) for dtype in ("f8", ">f4", "f2", "i4", "u1", "?", "O")]
    for k in 1, 2:
        for x in forms:
            for scale in x, x[::-1].copy():
                expected = px.evaluate([f"x - {k}"], {"x": scale}, device="cpu")[0]
                assert_array_equal(expected, scale.astype(float) - k)
                repeat_on_host(f, {"x": scale, "k": k}, expected)
        repeat_on_host(f, {"x": X, "k": np.array(k, "f4")}, X - k)


def test_a_host_out_may_come_to_overlap_the_data_or_be_read_only():
    f, out, x = px.compile("2*x", device="cpu"), np.empty(36, "f4"), X.copy()
    repeat_on_host(f, x[:36], 2 * X[:36], out=out)
    assert_array_equal(f(x[:36], out=x[4:]), 2 * X[:36])
    out.flags.writeable = False
    with pytest.raises(px.PtxExprError, match="read-only"):
        f(X[:36], out=out)


def test_threads_share_a_prepared_call():
    f = px.compile("k*x", device="cpu")
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda k: f({"x": X + k}, params={"k": float(k)}), range(400))
    assert_array_equal(list(results), [k * (X + k) for k in range(400)])


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("padding", ["i1", "i2", "i4"])
def test_a_packed_records_fields_are_not_read_as_if_they_were_aligned(dtype, padding):
    f, records = px.compile("x + 1", device="cpu"), np.zeros(40, [("x", dtype), ("id", padding)])
    records["x"] = X
    for data in records, {"x": records["x"]}, records["x"]:
        repeat_on_host(f, data, X.astype(dtype) + 1)


def test_records_of_one_size_may_change_their_fields():
    f = px.compile("x - y", device="cpu")
    repeat_on_host(f, {"x": X, "y": -X}, 2 * X)
    for names in "xy", "yx":
        records = np.zeros(40, [(name, "f4") for name in names])
        records["x"] = X
        repeat_on_host(f, records, X)


def test_host_columns_may_change_their_names_and_class():
    f, y = px.compile("x - y", device="cpu"), 3 * X
    references = sys.getrefcount(y)
    repeat_on_host(f, {"x": X, "y": y}, -2 * X)
    repeat_on_host(f, {"y": X, "x": y}, 2 * X)
    assert sys.getrefcount(y) == references
    with pytest.raises(px.PtxExprError, match="mask"):
        f({"x": X, "y": np.ma.array(y, mask=X > 3)})


def test_an_unused_dask_column_still_makes_the_result_lazy():
    da, f = pytest.importorskip("dask.array"), px.compile("x + 1", device="cpu")
    repeat_on_host(f, {"x": X, "u": X}, X + 1)
    assert_array_equal(f({"x": X, "u": da.ones(40)}).compute(), X + 1)


def test_a_call_that_takes_several_threads_skips_the_binding(monkeypatch):
    f, x = px.compile("k*x - y", device="cpu"), np.arange(1_100_001, dtype="f4")
    f({"x": x, "y": x}, params={"k": 1})
    monkeypatch.setattr(bound.binding, "bind", None)

    def check(k):
        repeat_on_host(f, {"x": x + k, "y": -x}, k * (x + k) + x, params={"k": k})

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(check, range(3)))


def test_a_repeated_call_that_has_no_room_for_its_result_says_so(monkeypatch):
    f, empty = px.compile("2*x", device="cpu"), np.empty

    def refuse(shape, *arguments, **keywords):
        if shape == X.shape:
            raise MemoryError
        return empty(shape, *arguments, **keywords)

    repeat_on_host(f, X, 2 * X)
    monkeypatch.setattr(np, "empty", refuse)
    with pytest.raises(OutOfMemoryError):
        f(X)
