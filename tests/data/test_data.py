"""The forms that data comes in: layouts, shapes, element types and tables."""

import decimal
import fractions
import importlib
import itertools
import sys
import threading
import types

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import sympy
from numpy.testing import assert_array_equal

import ptxexpr as px

RNG = np.random.default_rng(0)


def same(result, expected):
    assert_array_equal(result, expected, strict=True)


def unaligned(array):
    records = np.zeros(array.shape, [("flag", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


LAYOUTS = {
    "c": lambda a: a,
    "fortran": np.asfortranarray,
    "reversed": lambda a: a[::-1, ::-1],
    "every third row": lambda a: a[::3],
    "offset": lambda a: a[1:, 1:],
    "few of many columns": lambda a: np.tile(a, 20)[:, ::21],
    "odd width": lambda a: a[:, :7].copy(),
    "one row repeated": lambda a: np.broadcast_to(a[0], a.shape),
    "big-endian": lambda a: a.astype(a.dtype.newbyteorder(">")),
    "unaligned": unaligned,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_memory_layout(layout, dtype, evaluate):
    table = LAYOUTS[layout](RNG.normal(size=(203, 8)).astype(dtype))
    table.flags.writeable = False
    before = table.copy()
    x = np.array(table.T, dtype)
    expected = x[0] - x[1] * x[3] + x[4] / x[5] - x[6]
    formula = "x0 - x1*x3 + x4/x5 - x6"
    same(evaluate(formula, table), expected)
    same(evaluate(formula, {f"x{i}": column for i, column in enumerate(table.T)}), expected)
    same(evaluate("2*x", table[:, 1]), 2 * x[1])
    same(evaluate("x - y", {"x": table[:, 1], "y": x[2]}), x[1] - x[2])
    same(table, before)


@pytest.mark.parametrize("used", range(1, 16))
def test_any_columns_of_a_row(used, dtype, evaluate):
    table = RNG.normal(size=(9, 4)).astype(dtype)
    columns = [i for i in (2, 0, 3, 1) if used >> i & 1]
    expected = sum((i + 2) * table[:, i] for i in columns)
    same(evaluate(" + ".join(f"{i + 2}*x{i}" for i in columns), table), expected)


def test_one_array_under_several_names(dtype, evaluate):
    t = RNG.normal(size=(9, 4)).astype(dtype)
    data = {"a": t[:, 0], "b": t[:, 1], "c": t[:, 0], "d": t[:, 1]}
    same(evaluate("a*b - c/d", data), t[:, 0] * t[:, 1] - t[:, 0] / t[:, 1])
    x = t.ravel()
    same(evaluate("b - a", {"a": x[:-1], "b": x[1:]}), np.diff(x))


@pytest.mark.parametrize("rows", [0, 1, 2, 3, 4, 5, 31, 32, 33, 255, 256, 257, 1025, 40_003])
def test_every_row_is_filled(rows, dtype, evaluate):
    x = np.arange(rows + 1, dtype=dtype)
    for column in x[:rows], x[1:]:
        same(evaluate("2*x + 1", column), 2 * column + 1)
    same(evaluate("x", x[:rows]), x[:rows])
    same(evaluate("7", x[:rows]), np.full(rows, 7, dtype))


def test_more_rows_than_threads(dtype, hardware):
    table = RNG.normal(size=(3_000_001, 3)).astype(dtype)
    x, y, z = table.T
    same(px.evaluate("x0*x1 - x2", table, device=hardware), x * y - z)
    same(px.evaluate("x*y", {"x": x.copy(), "y": y.copy()}, device=hardware), x * y)


SHAPES = [(), (1,), (5,), (4, 1), (4, 5), (3, 1, 1), (3, 4, 5), (1, 1, 5), (0, 1, 1, 1)]


@pytest.mark.parametrize(
    ("a", "b"), list(itertools.combinations_with_replacement(SHAPES, 2)), ids=str
)
def test_broadcasting(a, b, evaluate):
    x, y = RNG.normal(size=a), RNG.normal(size=b[::-1]).T
    same(evaluate("x - 2*y", {"x": x, "y": y}), np.asarray(x - 2 * y))


def test_a_grid_larger_than_a_block(evaluate):
    x, y = np.ogrid[:37.0, :101.0]
    same(evaluate("1000*x + y", {"x": x, "y": y}), 1000 * x + y)


def test_the_rows_do_not_depend_on_the_columns_used(evaluate):
    data = {"x": np.ones(1), "k": 3, "label": ["a", "b", "c"], "note": "unused", "nothing": None}
    for formula in "3*x", "k", "3":
        same(evaluate(formula, data), np.full(3, 3.0))


def test_columns_bind_by_place_and_never_by_sorting(evaluate):
    table = np.arange(24.0).reshape(2, 12)
    same(evaluate("x10 - 100*x9 + x2", table), table[:, 10] - 100 * table[:, 9] + table[:, 2])
    a, b = sympy.symbols("a b")
    same(evaluate(a / b, table[:, 1:3], variables=[b, "a"]), table[:, 2] / table[:, 1])
    with pytest.raises(px.PtxExprError, match=r"variables=\["):
        evaluate(a / b, table[:, :2])


def test_a_1d_array_binds_to_the_only_variable(evaluate):
    t = np.arange(3.0)
    same(evaluate("k*pi*t", t, params={"k": 2}), 2 * np.pi * t)
    same(evaluate("2*E", t, variables=["E"]), 2 * t)
    same(evaluate("t + 1", [0, 1, 2]), t + 1)


ELEMENTS = "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 g >i4 O"


@pytest.mark.parametrize("element", ELEMENTS.split())
def test_elements_become_floats_before_any_arithmetic(element, dtype, evaluate):
    kind = np.dtype(element).kind
    values = [np.iinfo(element).min, np.iinfo(element).max] if kind in "iu" else [-0.1, 0]
    x = np.array([*values, 1, 100] * 3, element)
    expected = x.astype(dtype)
    same(evaluate("x*3 - x", x, dtype=dtype), expected * 3 - expected)
    same(evaluate("x0 - 2*x1", x.reshape(-1, 2), dtype=dtype), expected[::2] - 2 * expected[1::2])
    assert evaluate("x", x).dtype == ("f4" if element == "f4" else "f8")


def test_integers_do_not_wrap(evaluate):
    assert evaluate("x**10", np.array([1000])) == 1e30


def test_the_dtype_follows_the_columns_used(evaluate):
    single = np.ones(2, np.float32)
    data = {"x": single, "id": np.arange(2), "a": 0.1, "n": 3, "b": np.float64(0.1)}
    same(evaluate("x*a*n + 0.1 + k", data, params={"k": np.float64(1)}), single * 0.1 * 3 + 0.1 + 1)
    assert [evaluate(f, data).dtype for f in ("x + id", "x*b")] == [np.float64] * 2
    assert evaluate("a", {"x": single, "a": 0.1}).dtype == np.float32


def test_the_ends_of_float32(evaluate):
    def at(formula, x, **options):
        return evaluate(formula, np.array([x], np.float32), **options).item()

    assert at("x/2", 2.0**-126) == 2.0**-127
    assert at("exp(x)", 89) == at("x*1e40", 1) == at("x*k", 1, params={"k": 1e40}) == np.inf
    assert at("x*1e-50", 1) == 0
    assert evaluate("x", np.array([1e300]), dtype="float32") == np.inf


def test_python_numbers_of_every_kind():
    values = [
        10**30,
        fractions.Fraction(1, 4),
        decimal.Decimal("0.5"),
        sympy.sqrt(4),
        None,
        -(10**400),
    ]
    same(px.evaluate("x", {"x": values}), np.array([1e30, 0.25, 0.5, 2, np.nan, -np.inf]))
    assert px.evaluate("x*k", {"x": 10**30}, params={"k": sympy.Rational(1, 2)}) == 5e29


def structured(columns):
    return np.rec.fromarrays(list(columns.values()), names=list(columns))


def polars(columns):
    return pytest.importorskip("polars").DataFrame(columns)


def shuffled(columns):
    return pd.DataFrame(columns, index=[2, 0, 1])


@pytest.mark.parametrize("frame", [shuffled, polars, pa.table, pa.record_batch, structured, dict])
def test_tables(frame, dtype, evaluate):
    x, y = np.array([[1, 2, 3], [10, 20, 40]], dtype)
    table = frame({"label": ["a", "b", "c"], "y": y, "x": x})
    same(evaluate("x - y", table), x - y)
    same(evaluate("1", table), np.ones(3, dtype))
    with pytest.raises(px.PtxExprError, match="column 'label' holds text"):
        evaluate("x + label", table)


def test_a_frame_with_numbered_columns_is_an_array():
    frame = pd.DataFrame(np.array([[1.0, 10], [2, 30]]))
    assert px.evaluate("x1 - x0", frame).tolist() == [9, 28]
    assert px.evaluate("b - a", frame, variables=["a", "b"]).tolist() == [9, 28]


@pytest.mark.parametrize("kind", ["Int64", "UInt8", "Float32", "boolean", "int32[pyarrow]"])
def test_pandas_missing_values_are_nan(kind):
    result = px.evaluate("2*x", pd.DataFrame({"x": pd.array([1, None, 0], kind)}))
    same(result, np.array([2, np.nan, 0], "f4" if kind == "Float32" else "f8"))


@pytest.mark.parametrize("frame", [polars, pa.table])
@pytest.mark.parametrize("values", [[1, None, 0], [1.0, None, 0.0], [True, None, False]])
def test_nulls_are_nan(frame, values):
    same(px.evaluate("2*x", frame({"x": values})), np.array([2, np.nan, 0]))


def test_nulls_in_an_arrow_dictionary():
    table = pa.table({"x": pa.array([10, None, 20]).dictionary_encode()})
    frames = table.to_pandas(), table.to_pandas(types_mapper=pd.ArrowDtype)
    for data in table, *frames, {"x": table["x"].chunk(0)}:
        same(px.evaluate("x", data), np.array([10, np.nan, 20]))


@pytest.mark.parametrize("kind", ["Int16", "UInt8", "Int128"])
def test_polars_integers_are_float64_with_or_without_nulls(kind):
    pl = pytest.importorskip("polars")
    for last in 2, None:
        column = pl.Series([1, last], dtype=getattr(pl, kind))
        same(px.evaluate("x", {"x": column}), np.array([1, last], float))


def test_a_boolean_is_one_for_any_byte_but_zero(evaluate):
    same(evaluate("x", np.array([0, 2, 255], "u1").view(bool)), np.array([0.0, 1, 1]))


def test_a_declared_variable_is_never_a_constant():
    with pytest.raises(px.PtxExprError, match="uses 'E'"):
        px.evaluate("E*x", pd.DataFrame({"energy": [1], "x": [2]}), variables=["E", "x"])


def test_a_repeated_name_is_refused_only_if_used():
    frame = pd.DataFrame([[1, 2, 3]], columns=["x", "y", "y"])
    assert px.evaluate("x", frame) == 1
    with pytest.raises(px.PtxExprError, match="more than one column named 'y'"):
        px.evaluate("y", frame)


ONES = np.ones(3)
REFUSALS = [
    ({"xx": ONES, "velocity": ONES}, "Velocity", ValueError, "did you mean 'velocity'"),
    ({"x": ONES}, "e**x", ValueError, "write E"),
    ({"x": ONES, "y": np.ones(4)}, "x + y", ValueError, "'x' has 3 rows, but 'y' has 4 rows"),
    ({"x": ONES, "y": np.ones((3, 2))}, "x", ValueError, r"'y' has shape \(3, 2\)"),
    ({"x": ONES + 0j}, "x", TypeError, "column 'x' holds complex"),
    ({"x": [1, None, 2j]}, "x", TypeError, "column 'x' holds complex"),
    ({"x": 1j}, "x", TypeError, "column 'x' holds complex"),
    ({"x": ["1", "2"]}, "x", TypeError, "column 'x' holds text"),
    ({"x": np.array([1, "2"], object)}, "x", TypeError, "column 'x' holds text"),
    ({"x": ONES.astype("M8[s]")}, "x", TypeError, "column 'x' holds dates"),
    ({"x": ONES.astype("m8[s]")}, "x", TypeError, "column 'x' holds durations"),
    ({"x": np.ma.array(ONES, mask=[0, 1, 0])}, "x", TypeError, "column 'x' is a masked array"),
    (np.ma.array(np.ones((3, 2))), "x0", TypeError, "masked array"),
    (np.ma.array(structured({"x": ONES})), "x", TypeError, "masked array"),
    ({"x": [[1, 2], [3]]}, "x", TypeError, "column 'x' cannot be read"),
    ({"x": None, "y": ONES}, "x", TypeError, "column 'x' is None"),
    ({"x": {1, 2}}, "x", TypeError, "holds a set"),
    ({"x": ONES, sympy.Symbol("x"): ONES}, "x", ValueError, "more than one column"),
    (np.ones((3, 2)), "x2", ValueError, "'x0', 'x1'"),
    (np.ones((3, 2)), "x01", ValueError, "'x01'"),
    (np.ones((3, 2, 2)), "x0", TypeError, "3-D array"),
    (np.zeros(2, [("x", "f8", 2)]), "x", ValueError, "several values"),
    (ONES, "x0 + x1", ValueError, "a 1-D array is one column"),
    (ONES, "E/2", ValueError, "the constant or the 1-D array"),
    ([[np.ma.array(ONES, mask=[0, 1, 0])]], "x0", TypeError, "masked array"),
    (pd.DataFrame(np.eye(3)).drop(columns=0), "x1", ValueError, "labels or their places"),
    ({"x": np.broadcast_to(np.int32(1), 10**15)}, "x", MemoryError, "no room|cannot allocate"),
    (None, "x", TypeError, "not a NoneType"),
    ("data.csv", "x", TypeError, "not a str"),
]


@pytest.mark.parametrize(("data", "formula", "builtin", "message"), REFUSALS)
def test_refusal(data, formula, builtin, message):
    with pytest.raises(px.PtxExprError, match=message) as caught:
        px.evaluate(formula, data)
    assert isinstance(caught.value, builtin)


@pytest.mark.parametrize("library", ["pandas", "torch", "cupy", "distributed"])
def test_a_library_that_another_thread_is_importing(library, place, monkeypatch, tmp_path):
    gate = types.SimpleNamespace(entered=threading.Event(), opened=threading.Event())
    (tmp_path / f"{library}.py").write_text("import gate\ngate.entered.set()\ngate.opened.wait(60)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "gate", gate)
    monkeypatch.setitem(sys.modules, library, None)  # so that whatever was there comes back
    del sys.modules[library]
    (thread := threading.Thread(target=importlib.import_module, args=[library])).start()
    try:
        assert gate.entered.wait(60)
        data = px.Dataset({"x": [1.0, 2.0]}, [1.0, 2.0], device=place)
        assert px.score("2*x", data) == 2.5
    finally:
        gate.opened.set()
        thread.join()
