"""Parameters, options, `out`, threads, processes and the command line."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import sympy
from numpy.testing import assert_array_equal

import ptxexpr as px
from tests.conftest import python

X = np.arange(1.0, 6.0)


def test_parameters(evaluate):
    for params in {"b": 3, sympy.Symbol("a"): 2.0}, [3, 2], pd.Series({"a": 2, "b": 3}):
        assert_array_equal(evaluate("a*x - b", X, params=params, parameters=["b", "a"]), 2 * X - 3)
    assert_array_equal(evaluate("a - b", X, params={"a": 1, "b": 3, "unused": 0}), [-2] * 5)
    assert_array_equal(evaluate("a", X, params={"a": 4}), [4] * 5)


def test_constants_that_differ_in_the_last_digit_or_dtype_share_nothing(evaluate):
    zero = np.zeros(1)
    assert evaluate("x + 1.0000000000000002", zero) == 1.0000000000000002
    assert evaluate("x + 1.0000000000000000", zero) == 1
    assert evaluate("x + 0.1", zero).item() == 0.1
    assert evaluate("x + 0.1", zero, dtype="float32").item() == float(np.float32(0.1))


def test_out(dtype, evaluate):
    x = np.arange(1000, dtype=dtype)
    out = np.full(2001, np.nan, dtype)
    for target in out[:1000], out[1:1001], out[:0:-2]:
        assert evaluate("x + 1", x, out=target) is target
        assert_array_equal(target, x + 1)
    assert_array_equal(evaluate("7", x, out=np.empty_like(x)), np.full(1000, 7))
    grid = np.empty((50, 20), dtype).T
    assert_array_equal(evaluate("-x", {"x": x.reshape(20, 50)}, out=grid), -x.reshape(20, 50))


def test_out_may_overlap_the_data(evaluate):
    x = np.arange(3000.0)
    evaluate("2*x", x[:-1], out=x[1:])
    assert_array_equal(x[1:], 2 * np.arange(2999))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"params": {"k": X}}, "'k' must be one number"),
        ({"params": {"k": "2"}}, "'k' holds text"),
        ({"params": {"k": 1j}}, "'k' holds complex"),
        ({"params": {"k": 1, "x0": 1}}, "'x0' is both a column"),
        ({"params": {0: 1}}, "keys of params"),
        ({"params": [1]}, "declare parameters"),
        ({"params": [1, 2], "parameters": ["k"]}, r"shape \(2,\), but there are 1"),
        ({"params": None, "parameters": ["k"]}, "'k' has no value"),
        ({"params": [None], "parameters": ["k"]}, "'k' has no value"),
        ({"device": ["cpu"]}, "device must be"),
        ({"params": {"K": 1}}, "did you mean 'K'"),
        ({"parameters": "k"}, "list of names"),
        ({"variables": {"x0"}}, "in order, not a set"),
        ({"variables": ["x0", "x0"]}, "more than once"),
        ({"variables": ["x0", "y"]}, "2 name.*1 column"),
        ({"variables": [0]}, "strings or symbols"),
        ({"dtype": "int32"}, "dtype must be"),
        ({"dtype": "nonsense"}, "dtype must be"),
        ({"device": "gpu"}, "device must be"),
        ({"device": "cuda:-1"}, "device must be"),
        ({"engine": "jit"}, "engine must be"),
        ({"out": [0.0] * 5}, "not a list"),
        ({"out": np.zeros(4)}, r"shape \(4,\)"),
        ({"out": np.zeros(5, "f4")}, "out holds float32"),
        ({"out": np.broadcast_to(0.0, 5)}, "read-only"),
        ({"out": np.lib.stride_tricks.as_strided(np.zeros(1), (5,), (0,))}, "share memory"),
    ],
)
def test_bad_option(options, message):
    out = np.zeros(5)
    with pytest.raises(px.PtxExprError, match=message):
        px.evaluate("k*x0", X[:, None], **{"params": {"k": 1}, "out": out} | options)
    assert not out.any()


def test_a_result_too_large_for_memory():
    data = {name: np.broadcast_to(1.0, shape) for name, shape in [("x", (10**8, 1)), ("y", 10**8)]}
    with pytest.raises(px.PtxExprError, match="no room") as caught:
        px.evaluate("x + y", data, device="cpu")
    assert isinstance(caught.value, MemoryError)


def test_a_compiled_formula_pickles():
    f = px.compile("k*t", variables=["t"], parameters=["k"], dtype="float32", device="cpu")
    result = pickle.loads(pickle.dumps(f))(X[:, None], params=[2])
    assert_array_equal(result, 2 * X.astype("f4"), strict=True)


def test_pickling_does_not_evaluate_or_recurse():
    expr = sympy.parse_expr("x/x", evaluate=False)
    for _ in range(2000):
        expr = sympy.Abs(expr, evaluate=False)
    for copied in pickle.loads(pickle.dumps(px.compile(expr))), copy.deepcopy(px.compile(expr)):
        assert_array_equal(copied([0, 2]), [np.nan, 1])


def test_a_formula_stored_in_format_1_still_loads():
    formula = {
        "version": 1,
        "operators": ["<literal>", "sub", "<variable>", "mul"],
        "nodes": np.array([2, 2, 3, 0, 1], "u1"),
        "operands": np.array([[0, 0, 0], [0, 0, 0], [0, 1, 0], [0, 0, 0], [2, 3, 0]], "i4"),
        "values": np.array([0, 1, 0, 0.5, 0]),
        "starts": np.array([0, 5]),
        "names": ("pi", "t"),
        "constants": ["pi"],
    }
    options = {"variables": None, "parameters": None, "dtype": None, "device": None}
    f = px.CompiledFormula.__new__(px.CompiledFormula)
    f.__setstate__({"formula": formula, "engine": "auto", **options})
    assert_array_equal(f(X), np.pi * X - 0.5)
    with pytest.raises(px.PtxExprError, match="newer ptxexpr"):
        f.__setstate__({"formula": formula | {"version": 3}, "engine": "auto", **options})


def test_threads_share_a_formula(hardware):
    f, x = px.compile("k*x + 1", device=hardware), np.arange(700_001.0)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda k: f(x, params={"k": k}), range(32)))
    for k, result in enumerate(results):
        assert_array_equal(result, k * x + 1)


def test_import_and_to_ptx_load_no_driver_and_nothing_slow():
    code = """if True:
        import sys, ptxexpr
        ptxexpr.to_ptx("sin(x)")
        print([name for name in ("cuda.bindings", "sympy") if name in sys.modules])
        print("libcuda" in open("/proc/self/maps").read())
    """
    assert python("-c", code).stdout.split() == ["[]", "False"]


def test_results_and_text_do_not_depend_on_the_hash_seed():
    code = """if True:
        import sympy, ptxexpr as px
        a, b, c = sympy.symbols("a b c")
        expr = sympy.Max(a, b) / c - sympy.erf(0 * a + b - 2) + sympy.tanh(a - 1)
        print(px.evaluate(expr, [[8, 1, 2]], variables=[c, a, b], device="cpu"), px.to_ptx(expr))
    """
    [output] = {python("-c", code, PYTHONHASHSEED=seed).stdout for seed in "123"}
    assert output.startswith("[0.25]")


def test_command_line():
    options = ["--dtype", "float32", "--arch", "sm_90", "--parameters", "k"]
    expected = px.to_ptx("-k*x**2", dtype="float32", arch="sm_90", parameters=["k"])
    assert python("-m", "ptxexpr", "ptx", "-k*x**2", *options).stdout == expected
    assert python("-m", "ptxexpr", "ptx", *options, "-", stdin="-k*x**2\n").stdout == expected
    failed = python("-m", "ptxexpr", "ptx", "sin(x")
    assert (failed.returncode, failed.stdout) == (1, "")
    assert failed.stderr.startswith("error: column 4: this '(' is never closed")
