"""`lambdify`, against sympy's own."""

import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import sympy as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import solve_ivp
from scipy.optimize import curve_fit

import ptxexpr as px
from ptxexpr.backends.gpu import elementwise
from ptxexpr.util.tuning import TUNING
from tests.foreign import Foreign

t, x, y, z, a, b = sp.symbols("t x y z a b")
FIELD = sp.Matrix([x * sp.sin(y * z), sp.exp(-x * y) / z, sp.sqrt(x * y + z) * sp.sin(y * z)])
JACOBIAN = FIELD.jacobian([x, y, z])
LORENZ = [a * (y - x), x * (b - z) - y, x * y - 8 * z / 3]


def columns(rows, dtype=float):
    return np.random.default_rng(0).uniform(1, 2, (3, rows)).astype(dtype)


def jacobian(*arrays):
    return sp.lambdify((x, y, z), JACOBIAN)(*(np.asarray(each, float) for each in arrays))


def assert_close(result, expected, dtype=float):
    tolerance = 30 * np.finfo(dtype).eps
    assert_allclose(result, np.asarray(expected, dtype), tolerance, tolerance, strict=True)


@pytest.mark.parametrize("rows", [0, 1, 64, 1031])
def test_a_matrix(rows, dtype, where):
    function = px.lambdify((x, y, z), JACOBIAN, **where)
    for scale in 1, 0.5, 0.75:  # as a repeated call takes a shorter path
        arrays = [column * scale for column in columns(rows, dtype)]
        assert_close(function(*arrays), jacobian(*arrays), dtype)


def test_each_output_has_the_bits_of_its_formula_alone(where):
    """Some are leaves, equal, parts of others or constant, and one row needs a slow path."""
    wave = sp.sin(x * y)
    entries = [wave, x, wave, 2, wave * z + a, x * y, sp.cos(a), 2, wave / z, a, x**-7]
    data = dict(zip("xyz", columns(70), strict=True), a=0.3)
    data["x"][5] = 1e30
    result = px.lambdify((x, y, z, a), entries, **where)(*data.values())
    assert_array_equal(result, [px.evaluate(entry, data, **where) for entry in entries])
    assert_allclose(result[4], np.sin(data["x"] * data["y"]) * data["z"] + 0.3, atol=1e-15)


def test_quotients_and_roots_round_correctly_over_the_whole_range(where):
    special = np.float32([0, -0.0, 1e-44, 3e-31, -0.3, 1, 7, 3e38, np.inf, np.nan])
    u, v = np.hstack([np.reshape(np.meshgrid(special, special), (2, -1)), columns(400, "f4")[:2]])
    result = px.lambdify((x, y), [x / y, sp.sqrt(x)], **where)(u, v)
    with np.errstate(all="ignore"):
        assert_array_equal(result, [u / v, np.sqrt(u)], strict=True)


def test_arguments_broadcast_and_so_do_constant_entries(where):
    u, v = np.arange(4.0)[:, None], np.arange(10)[::2]
    result = px.lambdify((x, y, z), sp.Matrix([[x * y + z, 1], [y, z]]), **where)(u, v, 2.5)
    expected = np.broadcast_arrays(u * v + 2.5, 1.0, v, 2.5)
    assert_array_equal(result, np.reshape(expected, (2, 2, 4, 5)), strict=True)


def test_one_kernel_computes_what_is_shared_once(device, monkeypatch):
    kernels, load = [], elementwise.load
    monkeypatch.setattr(elementwise, "load", lambda *both: kernels.append(both[1]) or load(*both))
    px.lambdify((x, y, z), JACOBIAN, device="cuda")(*columns(8))
    [kernel] = kernels
    listing = str(kernel.program)
    assert [listing.count(f"= {name} ") for name in ("sin", "cos", "exp", "output")] == [1, 1, 1, 9]


@pytest.mark.parametrize("rows", [64, 67])
def test_device_arrays(device, rows, dtype):
    function = px.lambdify([(x, y, z), a], [a * x, JACOBIAN, {"last": z}])
    for scale in 1.0, 2.0, 3.0:
        table = columns(rows, dtype) / scale
        on_device = px.evaluate(["x0", "x1", "x2"], Foreign(device, table.T.copy()))
        first, matrix, rest = function(on_device, scale)
        assert_close(first.to_numpy(), scale * table[0], dtype)
        assert_close(matrix.to_numpy(), jacobian(*table), dtype)
        by_pointer = px.DeviceArray.from_pointer(int(rest["last"].ptr), rows, dtype)
        assert_array_equal(by_pointer.to_numpy(), table[2])


def test_rows_in_chunks_and_launches_in_parts(where, monkeypatch):
    monkeypatch.setattr(TUNING, "launch_seconds", 1e-12)
    monkeypatch.setattr(TUNING, "transferred_chunk_bytes", 2**21)
    monkeypatch.setattr(TUNING, "cpu_task_work", 10_000)
    table = columns(45_000)
    assert_close(px.lambdify((x, y, z), JACOBIAN, **where)(*table), jacobian(*table))


def test_dask_arrays():
    table = columns(50)
    lazy = pytest.importorskip("dask.array").from_array(table, chunks=(1, 20))
    matrix, last = px.lambdify([(x, y, z)], (JACOBIAN, z), device="cpu")(lazy)
    assert_close(matrix.compute(scheduler="sync"), jacobian(*table))
    assert_array_equal(last.compute(scheduler="sync"), table[2])


P, M, F = sp.IndexedBase("p"), sp.MatrixSymbol("M", 2, 2), sp.Function("f")(t)
DUMMY, VECTOR = sp.Dummy("x"), sp.DeferredVector("v")
SQUARE = np.array([[1.0, 2.0], [3.0, 5.0]])


@pytest.mark.parametrize(
    ("args", "expr", "values"),
    [
        (x, x / 3, [2]),
        ((), sp.pi, []),
        ("x, y", "x**y", [2.0, 3]),
        ((t, [x, (y, z)], a), (x - y, [z / a, [y]], {1: x}), [None, [1, np.array([2.0, 3])], 4]),
        ((t, sp.Matrix([x, y])), [x / y, t], [1.0, np.array([2.0, 3.0])]),
        ([(x, y)], [x / y, x], [SQUARE]),
        (sp.Matrix([x, y]), sp.Matrix([x, x * y]), [2.0, 3.0]),
        ((x, y), sp.Array([[[x, y]], [[y, x / y]]]), [2.0, 3.0]),
        ((x, P), P[0] + P[2] * x + P[-1], [SQUARE[0], [3.0, 4.0, 5.0, 6.0]]),
        ((P[1], P[0]), P[0] / P[1], [2.0, 3.0]),
        ((P, x), sp.Sum(P[1, z] * x**z, (z, 0, 1)), [SQUARE, 3.0]),
        ((M, x), x * M * M.T, [SQUARE, 3.0]),
        (VECTOR, VECTOR[0] / VECTOR[1], [SQUARE]),
        ((x, DUMMY), [x / DUMMY, 2], [2.0, 3.0]),
        ((t, F, F.diff(t)), (t * sp.sin(F)).diff(t), [1.5, 2.0, 3.0]),
        (sp.symbols("lambda E"), sp.Symbol("lambda") * sp.E / sp.Symbol("E"), [2.0, 3.0]),
        (x, [], [1.0]),
        ((x, P), sp.Matrix([P[0] * x + P[1]]).jacobian([P[0], P[1]]), [2.0, [3.0, 4.0]]),
        ((M, x, VECTOR), 2 * x, [SQUARE, SQUARE[0], np.ones(3)]),
        (M, M[0, 1] / 7, [{(0, 1): 3.0}]),
    ],
)
def test_forms_of_arguments_and_results(args, expr, values):
    def check(result, expected):
        if isinstance(expected, list | tuple | dict):
            assert type(result) is type(expected) and len(result) == len(expected)
            for key in expected if isinstance(expected, dict) else range(len(expected)):
                check(result[key], expected[key])
        else:
            assert_close(result, expected)

    function = px.lambdify(args, expr)
    for each in function, function, pickle.loads(pickle.dumps(function)):
        check(each(*values), sp.lambdify(args, expr)(*values))


def test_a_frame_is_not_taken_for_its_labels_or_its_transpose():
    for args, expr in ([(x, y)], x + y), (M, M[0, 1]):
        with pytest.raises(px.PtxExprError, match=r"not a DataFrame|no such element"):
            px.lambdify(args, expr)(pd.DataFrame(SQUARE))


def test_unevaluated_derivatives_of_arguments():
    function = px.lambdify((t, F, F.diff(t)), [sp.Derivative(F**2, t), sp.Derivative(F**3, F)])
    assert function(1.0, 2.0, 5.0) == [20, 12]
    assert px.lambdify(x, sp.Derivative(sp.Matrix([x**2, x]), x))(3).tolist() == [[6], [1]]


def test_solve_ivp():
    args, options = (t, (x, y, z), a, b), {"args": (10, 28), "method": "Radau"}
    jac = sp.Matrix(LORENZ).jacobian([x, y, z])
    ours, theirs = (
        solve_ivp(make(args, LORENZ), (0, 1), [1, 1, 1], jac=make(args, jac), **options)
        for make in (px.lambdify, sp.lambdify)
    )
    assert ours.nfev == theirs.nfev and ours.njev
    assert_allclose(ours.y, theirs.y, rtol=1e-8)
    batched = px.lambdify(args, LORENZ)
    result = solve_ivp(batched, (0, 1), [1, 1, 1], vectorized=True, **options)
    assert_allclose(result.y[:, -1], theirs.y[:, -1], rtol=1e-5)


def test_curve_fit_finds_the_parameters_in_the_signature():
    model, points = px.lambdify((x, a, b), a * sp.exp(-b * x)), np.linspace(0, 2, 30)
    assert_allclose(curve_fit(model, points, 3 * np.exp(-0.7 * points))[0], [3, 0.7])
    assert list(inspect.signature(model).parameters) == ["x", "a", "b"]
    assert model(0, b=1, a=4) == 4


def test_numbers_of_any_kind_give_results_of_their_own():
    function = px.lambdify((x, y), sp.Matrix([x / y, x]))
    first, second = function(1, 2), function(np.float64(3), 4.0)
    assert (first.tolist(), second.tolist()) == ([[0.5], [1]], [[0.75], [3]])
    assert function(10**400, 1).tolist() == [[np.inf], [np.inf]]
    assert function(np.array(1.0), sp.Rational(1, 4)).tolist() == [[4], [1]]
    assert function(np.float32(1), 2).dtype == np.float32
    assert function(np.ones(1), 2).shape == (2, 1, 1)


def test_unpacked_doubles_make_the_result_double():
    function = px.lambdify((x, (a, b)), a * x + b)
    assert function(np.float32([1]), np.array([1, 1e-12])).tolist() == [1 + 1e-12]


@pytest.mark.parametrize(
    "pair",
    [
        np.array([2.0, 0, -1])[::2],
        np.array([-1.0, 2])[::-1],
        np.array([2, -1]),
        np.array([2, -1], ">f8"),
        np.array([2, -1], object),
        (np.float64(2), -1),
        range(2, -2, -3),
    ],
    ids=repr,
)
def test_numbers_are_found_in_any_sequence(pair):
    function = px.lambdify((t, (x, y), P), [x / y, P[-1, 0] * t])
    for given in [4.0, 5.0], pair:
        assert function(3.0, given, [pair, given]) == [given[0] / given[1], 3 * given[0]]
    assert np.shape(function(np.ones(5), pair, SQUARE)) == (2, 5)
    assert np.shape(function(1.0, SQUARE, SQUARE)) == (2, 2)


def test_threads_share_a_function():
    function = px.lambdify((x, y), [x + y, x * y])
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(function, range(2000), range(2000)))
    assert results == [[2 * i, i * i] for i in range(2000)]


@pytest.mark.parametrize(
    ("args", "expr", "message"),
    [
        (x, [x, x + y], "uses 'y', which is not in args"),
        (x, DUMMY + 1, r"uses '_x_\d+', which is not in args"),
        ("x", "x[:, 1]", r"uses 'x\[:, 1\]'"),
        ("x", "x + x[0]", "'x' holds elements"),
        (x, P[0], r"uses 'p\[0\]'"),
        ((x, (y, x)), x, "'x' more than once"),
        ({x, y}, x, "fix their order, not a set"),
        (x + 1, x, "not a Add"),
        (F, sp.besselj(sp.S(1) / 3, F), "order"),
        (x, [x, None], "not a NoneType"),
        ((t, F), sp.Derivative(F**2, t), "Derivative; it is of an undefined function"),
        ((P, x), P[x], "indexes of p must be fixed"),
        (x, sp.MatrixSymbol("A", x, x), "shape of a matrix must be fixed"),
    ],
)
def test_a_bad_function_is_refused_at_once(args, expr, message):
    with pytest.raises(px.PtxExprError, match=message):
        px.lambdify(args, expr)


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        ([1, [1, 2]], TypeError, "missing a required argument: 'p'"),
        ([1, np.ones(3), [1, 2]], px.PtxExprError, r"for \(x, y\) has 3 items"),
        ([1, 2, [1, 2]], px.PtxExprError, r"for \(x, y\) must be a sequence"),
        ([1, {1: 5, 2: 6}, [1, 2]], px.PtxExprError, "not a dict"),
        ([1, [1, 2], [1]], px.PtxExprError, r"uses p\[1\]"),
        ([1j, [1, 2], [1, 2]], px.PtxExprError, "complex"),
        ([np.ones(2), [np.ones(3), 2], [1, 2]], px.PtxExprError, "unequal lengths"),
    ],
)
def test_a_bad_call(values, error, message):
    function = px.lambdify((t, (x, y), P), [t * x, y * P[1]])
    assert function(2, [3, 4], [0, 5]) == [6, 20]
    with pytest.raises(error, match=message):
        function(*values)


def test_a_matrix_of_another_shape_is_refused():
    matrix, good = sp.MatrixSymbol("M", 2, 2), np.array([[1.0, 2], [3, 4]])
    square = px.lambdify(matrix, matrix * matrix, device="cpu")
    for _ in range(2):  # the second time it has learnt the way to the numbers
        for value in good, good.tolist():
            assert_array_equal(square(value), good @ good)
        for value in np.eye(3), np.eye(3).tolist(), np.ones((5, 2, 2)):
            with pytest.raises(px.PtxExprError, match=r"of the shape \(2, 2\), not"):
                square(value)
