"""Jacobians and gradients of whole formulas, against sympy, complex steps and differences."""

import numpy as np
import pandas as pd
import pytest
import sympy
from numpy.testing import assert_allclose, assert_array_equal

import ptxexpr as px
from benchmarks import forms, workloads
from ptxexpr.util.tuning import TUNING
from tests.api.test_score import defined
from tests.backends.test_chunks import within
from tests.foreign import Foreign

X, Y = workloads.table(300, np.float64)
TREES = workloads.population(40)
NUDGE = 1 + 1e-13 * np.arange(1, 1 + X.shape[1])


def complex_step(tree, table):
    """By its constants and then the columns. It has no cancellation, so it is good to rounding."""
    start, step = np.array(forms.constants(tree)), 1e-100j
    lines = [
        workloads.reference(
            forms.with_constants(tree, iter(start + nudge[: len(start)])),
            table + nudge[len(start) :],
        )
        for nudge in step * np.eye(len(start) + table.shape[1])
    ]
    return np.imag(lines).T / abs(step)


@pytest.mark.parametrize(
    ("place", "loops_run_by", "size"),
    [
        ("cpu", "python", len(TREES)),
        ("cpu", "native", len(TREES)),
        ("emulated", "native", 16),
        pytest.param("gpu", "native", len(TREES), marks=pytest.mark.gpu),
    ],
    indirect=["place", "loops_run_by"],
)
def test_random_formulas_by_constants_and_by_variables(place, loops_run_by, size):
    trees = TREES[:size]
    population = px.Population.from_prefix(*forms.prefix_arrays(trees), parameters="constants")
    by_constants = px.jacobian(population, X, device=place)
    by_variables = px.jacobian(population, X, wrt="variables", device=place)
    assert by_constants.shape == (len(trees), len(X), population.constant_counts.max())
    assert by_constants.flags.c_contiguous
    compared = 0
    for i, (tree, count) in enumerate(zip(trees, population.constant_counts, strict=True)):
        with np.errstate(all="ignore"):
            expected, nudged = complex_step(tree, X), complex_step(tree, X * NUDGE)
            size = abs(expected).max(1, keepdims=True)
            tame = (abs(nudged - expected) <= 1e-9 * size).all(1)  # unlike cos(exp(40))
        tame &= np.isfinite(px.evaluate(population[i], X, device="cpu")[0])
        result = np.hstack([by_constants[i, :, :count], by_variables[i]])
        assert (abs(result - expected) <= 1e-10 * size)[tame].all(), workloads.text(tree)
        compared += tame.sum()
        assert not by_constants[i, :, count:].any()
    assert compared > 0.9 * len(trees) * len(X)


@pytest.mark.parametrize("rows", [1, 31, 256, 257, 1100])
def test_shared_subexpressions_and_every_length(rows, dtype, place):
    x, a, b = sympy.symbols("x a b")
    inner = sympy.exp(-a * x) + b
    expressions = [
        inner**3 / (1 + inner**2),
        a * a * b + x,
        x**a * b**-2,
        a,
        sympy.Integer(3),
        inner**7,
    ]
    values = np.linspace(0.5, 2, rows).astype(dtype)
    result = px.jacobian(expressions, values, wrt=[b, x, a], params={a: 1.5, b: 2}, device=place)
    expected = [
        [
            0 * values + sympy.lambdify(x, e.diff(by).subs({a: 1.5, b: 2}))(values.astype(float))
            for by in (b, x, a)
        ]
        for e in expressions
    ]
    assert result.dtype == dtype
    assert_allclose(result, np.transpose(expected, (0, 2, 1)), rtol=60 * np.finfo(dtype).eps)


FINITE = [
    ("where(x > 0, sqrt(a*x), a)", -1, 1),
    ("where(x > 0, sqrt(a*x), a)", 0, 1),
    ("where(x == 0, 3*a, a/x)", 0, 3),
    ("where(x > 0, a*log(x)/x + exp(a/x), a*a)", 0, 4),
    ("sqrt(where(x > 0, a*x, 0))", -1, 0),
    ("sqrt(max(a*x, 0))", -1, 0),
    ("min(a, exp(a*x))", 1e4, 1),
    ("a + sqrt(x)", 0, 1),
    ("a + log(x)", 0, 1),
    ("a + log(x)", -1, 1),
    ("sqrt(a*x)", 0, 0),
    ("sqrt((a*x)**2)", 0, 0),
    ("sqrt(x/a)", 0, 0),
    ("(x/a)**(a/4)", 0, 0),
    ("x**a", 0, 0),
    ("sqrt(x**a)", 0, 0),
    ("exp(a*log(x))", 0, 0),
    ("(a*x)**2", -3, 36),
    ("(a - x)**1.5", 2, 0),
    ("1/(1 + exp(a*x))", 1e4, 0),
    ("(1 + exp(a*x))**-2", 1e4, 0),
    ("exp(-exp(a*x))", 1e4, 0),
    ("sqrt(exp(-a*x))", 1e4, 0),
    ("atan(a/x)", 0, 0),
    ("a*floor(sqrt(a*x))", 0, 0),
    ("asin(cos(a*x))", 0, 0),
]


def test_what_carries_no_change_cannot_spoil_a_derivative(dtype, place):
    texts, points, expected = zip(*FINITE, strict=True)
    data = {"x": np.array(points, dtype)}
    result = px.jacobian(texts, data, params={"a": 2}, device=place)[..., 0].diagonal()
    assert dict(zip(FINITE, result, strict=True)) == dict(zip(FINITE, expected, strict=True))
    assert not np.signbit(result).any()


def test_a_divisor_whose_square_is_out_of_range(dtype, place):
    x = np.linspace(0.4, 0.95, 12, dtype=dtype) * np.log(np.finfo(dtype).max)
    texts = ["log(1/(1 + exp(a*x)))", "log(1/exp(-a*x))"]
    result = px.jacobian(texts, {"x": x}, params={"a": 1}, device=place)
    assert_allclose(result[..., 0], [-x, x], rtol=8 * np.finfo(dtype).eps)


def test_protected_operators_where_they_protect(place):
    texts = ["div(a, X0) + a", "log(a*X0)", "inv(a*X0)", "sqrt(a*X0)", "sqrt(a*(X0 - X0))"]
    result = px.jacobian(texts, [[0.0]], params={"a": 2}, dialect="gplearn", device=place)
    assert result.ravel().tolist() == [1, 0, 0, 0, 0]


def test_zero_times_infinity_is_not_guessed(place):
    """They are 1, 1, -1/2, 1 and 1, which first derivatives alone cannot tell."""
    texts = ["sqrt(x)**2", "sqrt(x)*sqrt(x)", "cos(sqrt(x))", "cbrt(x**3)", "cbrt(x)**3"]
    assert np.isnan(px.jacobian(texts, {"x": [0.0]}, wrt="variables", device=place)).all()


def test_the_order_of_the_columns():
    def by(data, **options):
        return px.jacobian("2*u + 3*v", data, **{"wrt": "variables"} | options)[0].tolist()

    frame = pd.DataFrame({"v": [1.0], "label": ["text"], "u": [1.0]})
    assert by(frame) == by(px.Dataset(frame)) == [3, 0, 2]
    assert by(frame, variables=["u", "v"]) == by(frame, wrt=["u", "v"]) == [2, 3]
    assert by({"v": 5, "w": [1], "u": [1]}) == [3, 0, 2]
    assert by([[1, 1, 1]], variables=["w", "v", "u"]) == [0, 3, 2]
    assert by({"u": [1]}, params={"w": 0, "v": 1}, wrt=["v", "w", "u"]) == [3, 0, 2]
    assert by(frame, wrt=[]) == []
    assert px.jacobian("5*x2", np.ones((1, 4)), wrt="variables").tolist() == [[0, 0, 5, 0]]
    prefix = px.Population.from_prefix([[px.VARIABLE]], [[2]], [1], [])
    assert px.jacobian(prefix, frame, wrt="variables").tolist() == [[[0, 0, 1]]]
    assert px.jacobian(prefix, frame, wrt=["u", "v"]).tolist() == [[[1, 0]]]
    assert px.jacobian(prefix, frame, wrt=["x2"]).tolist() == [[[1]]]
    named = px.jacobian(prefix, np.ones((1, 3)), variables=["a", "b", "c"], wrt="variables")
    assert named.tolist() == [[[0, 0, 1]]]
    assert px.jacobian("x + x0", [[1]], dialect="esr", wrt=["x"]).tolist() == [[2]]
    with pytest.raises(px.PtxExprError, match="'x2' and 'u' are the same column"):
        px.jacobian(prefix, frame, wrt=["u", "x2"])


def test_which_parameters_are_meant():
    def by(text, **options):
        return px.jacobian(text, {"x": [2.0]}, **options)[0].tolist()

    assert by("1.5*x + 3*x**2 + 0.5") == [2, 1]
    assert by("3*x**2.0") == pytest.approx([12 * np.log(2)], rel=1e-15)
    assert by("1.5*x*0.5", params=[3, 4]) == [8, 6]
    assert by("b*x + 1.5*a", params={"a": 1, "b": 1}) == [1.5, 2]
    assert by("b*x + g*a", parameters=["b", "c", "a"], params={"a": 1, "b": 1, "g": 7}) == [2, 0, 7]
    assert by("g*x*1.5", parameters="constants", params={"g": 7}) == [14]
    assert by("g*x*1.5", parameters="constants", params={"g": 7}, wrt=["g"]) == [3]
    assert by("x") == []


def test_shapes_strides_and_budgets(place):
    data = {"u": np.arange(3.0)[:, None], "v": np.arange(700.0)}
    expected = np.stack(np.broadcast_arrays(data["v"], data["u"]), -1)
    for budget in None, 40_000:
        options = {"wrt": "variables", "device": place, "memory_budget": budget}
        assert_array_equal(px.jacobian("u*v", data, **options), expected)
        out = np.empty((2, 700, 3, 2)).T
        assert px.jacobian(["u*v", "-u*v"], data, out=out, **options) is out
        assert_array_equal(out, [expected, -expected])
    with within(40_000, options):
        px.jacobian("u*v", data, **options)

    table = np.arange(4000.0).reshape(2, -1).T
    expected, out = table[:, ::-1].copy(), table.T.reshape(-1, 2)
    assert_array_equal(px.jacobian("x0*x1", table, out=out, **options), expected)
    assert px.jacobian("u*v", {"u": 2, "v": 3}, **options).tolist() == [3, 2]
    assert px.jacobian([], X, **options).shape == (0, *X.shape)
    assert px.jacobian("x0", X[:0], **options).shape == (0, X.shape[1])


def test_device_data_gives_device_results(device):
    table = X[:, :2].copy()
    result = px.jacobian(["x0*x1", "x1"], Foreign(device, table), wrt="variables")
    assert_array_equal(result.to_numpy(), [table[:, ::-1], np.tile([0, 1], (len(X), 1))])
    gradient = px.gradient("1.0*x0", px.Dataset(Foreign(device, table), Y))
    assert_allclose(gradient.to_numpy(), [2 * np.mean((X[:, 0] - Y) * X[:, 0])])


def test_deep_and_wide_formulas(hardware):
    depth, x = 10_000, np.linspace(0.1, 1, 40)
    value, expected = x, 1
    for _ in range(depth):
        value, expected = np.sin(value), expected * np.cos(value)
    result = px.jacobian("sin(" * depth + "x" + ")" * depth, x, wrt="variables", device=hardware)
    assert_allclose(result[:, 0], expected, rtol=1e-9)

    result = px.jacobian(" + ".join(f"0.5*cos({i}*x)" for i in range(300)), x, device=hardware)
    assert_allclose(result, np.cos(np.outer(x, range(300))), atol=1e-15)

    heavy = ["gamma(" * 40 + "x" + ")" * 40, "x"]  # which outgrows the first room for it
    result = px.jacobian(heavy, np.ones(1), wrt="variables", device=hardware)
    assert_allclose(result.ravel(), [np.euler_gamma**40, 1], rtol=1e-12)


def test_new_formulas_compile_nothing(emulator):
    def use(population):
        data = px.Dataset(X[:8], Y[:8])
        for function in px.jacobian, px.gradient, px.fit:
            function(population, data, engine="compiled")
        return emulator.calls["cuLinkCreate"]

    assert use(["1.5*x0"]) == use(["sin(0.5*x1)/exp(1.1*x2)", "x3**0.3 + 2.5"])


GRADIENTS = [(loss, False) for loss in ("mse", "rmse", "mae", "huber", "r2", "pearson", "log_loss")]
GRADIENTS += [("poisson", False)]
GRADIENTS += [(loss, True) for loss in ("mse", "rmse", "r2", "pearson")]


@pytest.mark.parametrize(("loss", "scaled"), GRADIENTS)
def test_the_gradient_of_every_loss(loss, scaled, place):
    models = {
        "a*sin(b*x0) - x1/4": lambda a, b: a * np.sin(b * X[:, 0]) - X[:, 1] / 4,
        "-(x2**b)": lambda a, b: -(X[:, 2] ** b),
        "x0": lambda a, b: X[:, 0],
    }
    y, weights = 1 / (1 + np.exp(Y)), np.arange(len(Y)) % 4 * 0.7
    point, extra = np.array([1.3, 0.6]), {"delta": 0.8} if loss == "huber" else {}
    for w in None, weights:
        score, gradient = px.gradient(
            list(models),
            px.Dataset(X, y, w, device=place),
            **{"loss": loss, "linear_scaling": scaled, "return_score": True} | extra,
            params=dict(zip("ab", point, strict=True)),
        )

        def exact(model, step=0, w=w):
            return defined(loss, model(*(point + step)), y, w, scaled, **extra)

        steps = 1e-6 * np.eye(2)
        expected = [[(exact(m, h) - exact(m, -h)) / 2e-6 for h in steps] for m in models.values()]
        assert_allclose(gradient, expected, rtol=1e-6, atol=2e-9)
        assert_allclose(score, list(map(exact, models.values())), rtol=1e-10)


def test_gradients_in_segments_runs_and_chunks(dtype, place, monkeypatch):
    table = np.random.default_rng(0).integers(-9, 9, (5000, 2)).astype(dtype)
    (u, v), texts = table.T.astype(float), ["2.0*x0 + 1.0", "x1", "log(-3.0*x0*x0)", "x1*0.5"] * 3
    r, s = 2 * u + 1 - v, -0.5 * v
    lines = [[r * u, r], [0 * u, 0 * u], [np.nan * u, 0 * u], [s * v, 0 * u]] * 3
    monkeypatch.setattr(TUNING, "max_partial_bytes", 200)
    for budget, rows in (None, slice(None)), (None, slice(7, None, 3)), (60_000, slice(None)):
        data = px.Dataset(table, v, device=place, memory_budget=budget)
        out = np.empty((len(texts), 2))
        assert px.gradient(texts, data, rows=rows, out=out) is out
        assert_allclose(out, 2 * np.array(lines)[..., rows].mean(-1), rtol=1e-14)
    assert data.streamed


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: px.jacobian("x0", d, wrt="x0"), "or a list of names, not 'x0'"),
        (lambda d: px.jacobian("x0", d, wrt=sympy.Symbol("x0")), "or a list of names"),
        (lambda d: px.jacobian("x0", d, wrt={"x0", "x1"}), "in order"),
        (lambda d: px.jacobian("x0", d, wrt=["x0", "x0"]), "more than once"),
        (lambda d: px.jacobian("x0", d, wrt=["X0"]), "'X0' is neither.*did you mean 'x0'"),
        (lambda d: px.jacobian("pi*x0", d, wrt=["pi"]), "'pi' is neither"),
        (lambda d: px.jacobian("a*x0", d, parameters=["a"]), "'a' has no value"),
        (lambda d: px.jacobian("1.5*x0", d, out=np.empty(300)), r"shape \(300, 1\)"),
        (lambda d: px.gradient("1.5*x0", d, out=np.empty(2)), r"shape \(1,\)"),
        (lambda d: px.gradient("x0", d, loss="max"), "no gradient"),
        (lambda d: px.gradient("x0", d, loss="mae", linear_scaling=True), "under linear_scaling"),
        (lambda d: px.gradient("x0", X), "must be a px.Dataset"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(px.PtxExprError, match=message):
        call(px.Dataset(X, Y))
