"""Formulas in PyTorch's autograd. `make test-torch` runs this where PyTorch is installed."""

import array
import functools
import gc
import math
import runpy
import weakref

import numpy as np
import pytest
import sympy

import ptxexpr as px
from benchmarks.scenarios.training import training
from benchmarks.work import Work
from ptxexpr.cuda import discovery
from tests import test_docs
from tests.conftest import ROOT, lacking
from tests.foreign import busy

torch = pytest.importorskip("torch")
from torch.autograd import gradcheck  # noqa: E402

from ptxexpr.integrations.torch import evaluate, score  # noqa: E402

TEXTS = ["a*sin(b*x0) + x2", "exp(-a*x0*x2)", "b*x0"]
LOSSES = ["mse", "rmse", "mae", "huber", "r2", "pearson", "log_loss", "poisson"]
LOSSES += ["log(cosh(prediction - target))"]


@pytest.fixture
def new(hardware):
    """Return what makes a tensor that requires grad: of given values, or of a shape."""
    if hardware == "cuda" and not torch.cuda.is_available():
        lacking("PyTorch is built without CUDA")
    rng = np.random.default_rng(0)

    def make(*shape, of=None, dtype=torch.float64):
        values = rng.uniform(0.1, 0.9, shape) if of is None else of
        return torch.tensor(values, dtype=dtype, device=hardware, requires_grad=True)

    return make


@pytest.fixture
def population():
    return px.Population(TEXTS, parameters=["a", "b"])


def eager(X, params):
    (x, _, z), (a, b) = X.T, params.expand(3, 2).T
    return torch.stack([a[0] * torch.sin(b[0] * x) + z, torch.exp(-a[1] * x * z), b[2] * x])


def host(tensor):
    return tensor.detach().cpu().numpy()


@pytest.mark.parametrize("kind", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(3, 2), (2,)])
def test_values_and_gradients_are_eager_pytorchs(new, population, kind, shape):
    X, params, cotangent = (new(*each, dtype=kind) for each in [(1100, 3), shape, (1100, 3)])
    found, expected = evaluate(population, X, params=params), eager(X, params)
    torch.testing.assert_close(found, expected)
    for each in cotangent.T, cotangent[0, 0].expand(3, 1100):
        torch.testing.assert_close(
            *(
                torch.autograd.grad(y, (X, params), each, retain_graph=True)
                for y in (found, expected)
            )
        )


@pytest.mark.parametrize(
    "call",
    [f"{name}(a)" for name in ("relu", "abs", "sign", "frac", "round", "floor", "sinc")]
    + [f"{name}(a, b)" for name in ("maximum", "minimum", "fmax", "fmin", "clamp", "copysign")]
    + ["clamp(a, max=b)", "clip(a, b, b + 1)", "clamp(a, 0.5, 0.5)", "where(a > b, a, 2*b)"],
)
def test_slopes_at_kinks_are_pytorchs(new, call):
    a, b = (new(of=each.ravel()) for each in np.meshgrid(*[[-1, 0, 0.5, 1]] * 2))
    data, text = {"a": a, "b": b}, f"torch.{call}"
    found, expected = (
        torch.autograd.grad(y.sum(), (a, b), materialize_grads=True)
        for y in (evaluate(text, data), eval(text, {"torch": torch}, data))
    )
    torch.testing.assert_close(found, expected)


def test_gradcheck_of_every_form_of_data(new, population):
    assert gradcheck(lambda X, p: evaluate(population, X, params=p), (new(5, 3), new(3, 2)))
    assert gradcheck(lambda X: evaluate(["u*v", "u"], X.T, variables=["v", "u"]), new(2, 4))
    assert gradcheck(lambda t: evaluate(sympy.sympify("t*sin(t)"), t), new(4))
    assert gradcheck(lambda t: evaluate("t*t", {"t": t}), new())

    def broadcast(x, y, z, unused):
        data = {3: None, "unused": unused, "x": x, sympy.Symbol("y"): y, "z": z, "k": 2}
        return evaluate(["x*y*z*k", "x/y + w"], data | {"w": np.arange(3.0)})

    assert gradcheck(broadcast, (new(2, 1), new(3), new(), new(3)))


@pytest.mark.parametrize("on", ["tensors", "dataset"])
def test_gradcheck_of_every_form_of_parameters(new, hardware, on):
    X, y = new(5, 1).detach(), new(5).detach()
    data = px.Dataset(X, y, device=hardware)

    def check(formulas, arrange, *tensors, **keywords):
        def call(*given):
            function, over = (evaluate, X) if on == "tensors" else (score, data)
            return function(formulas, over, params=arrange(*given), **keywords)

        assert gradcheck(call, tensors)

    def named(a, b):
        return {"b": b, "a": a}

    mixed, constants = ["a*x0 + b*b", "sin(b*x0)*a"], ["1.5*x0 + 2.5", "sin(0.5*x0)"]
    check(mixed, named, new(), new(2))
    check(mixed, named, new(2), new(), parameters=["a", "b"])
    check(mixed, named, new(), new(2), parameters="free")
    check(mixed[0], named, new(), new(), parameters="free")
    check(mixed[0], lambda a: {"a": a, "b": 2.0, "unused": a}, new())
    check(mixed, lambda p: p, new(2, 3), parameters="free")
    check(constants, lambda p: p, new(2, 3), parameters="constants")
    check(constants[0], lambda p: p, new(2), parameters="constants")
    arrays = [[0, px.CONSTANT, px.VARIABLE]], [[0, 2.0, 0]], [3], ["div"]
    check(px.Population.from_prefix(*arrays, parameters="constants"), lambda p: p, new(1, 1))


def test_a_dataset_and_a_modules_parameters(new, hardware):
    params = torch.nn.ParameterDict({"a": torch.nn.Parameter(new(of=3.0))})
    evaluate("a*a*x0", px.Dataset([[1.0], [4.0]], device=hardware), params=params).sum().backward()
    assert params["a"].grad == 30


@pytest.mark.parametrize(
    ("loss", "scaled"),
    [(loss, False) for loss in [*LOSSES, "max"]] + [(x, True) for x in ("mse", "pearson", "mae")],
)
def test_scores_of_tensors(new, population, loss, scaled):
    tensors = X, y, weights, params = new(6, 3), new(6), new(6), new(3, 2)
    how = {"loss": loss, "linear_scaling": scaled, "delta": 0.3 if loss == "huber" else None}

    def call(X, y, weights, params):
        return score(population, X, y, weights, params=params, **how)

    assert gradcheck(call, tensors, fast_mode=True, atol=1e-7, rtol=1e-6)
    with torch.no_grad():
        X[0], y[0], weights[0], params[2, 1] = math.nan, math.nan, 0, 0
    data = px.Dataset(host(X), host(y), host(weights), device="cpu")
    expected = px.score(population, data, params=host(params), **how)
    np.testing.assert_allclose(host(found := call(*tensors)), expected, 1e-12)
    assert all(each.isfinite().all() for each in torch.autograd.grad(found.sum(), tensors))


@pytest.mark.parametrize("loss", LOSSES)
def test_scores_of_a_dataset(new, hardware, population, loss):
    X, y, params = new(9, 3).detach(), new(9).detach(), new(3, 2)
    data, how = px.Dataset(X, y, device=hardware), {"loss": loss, "rows": slice(2, 8)}
    assert gradcheck(lambda p: score(population, data, params=p, **how), params)
    expected = score(population, X[2:8], y[2:8], params=params, loss=loss)
    torch.testing.assert_close(score(population, data, params=params, **how), expected)
    torch.testing.assert_close(score(population, data, params=params.detach(), **how), expected)


@pytest.mark.parametrize(
    ("loss", "y", "slope"), [("log_loss", 1.0, -1), ("rmse", 0.0, 0), ("mae", 0.0, 0)]
)
def test_a_prediction_of_zero(new, loss, y, slope):
    a = new(of=0.0)
    score("a*x0", new(of=[[2.0]]), [y], params={"a": a}, loss=loss).backward()
    assert a.grad == slope


def test_a_nan_formula_spoils_only_what_it_is_asked_for(new):
    X, a = new(of=[[1.0, 4], [2, -1]]), new(of=[1.0, 1])
    values = evaluate(["a*x0", "sqrt(a*x1)"], X, params={"a": a})
    by_x, by_a = torch.autograd.grad(values.sum(), (X, a), retain_graph=True)
    np.testing.assert_equal([host(by_x), host(by_a)], [[[1, 0.25], [1, np.nan]], [3, np.nan]])
    by_x, by_a = torch.autograd.grad(values[values.isfinite()].sum(), (X, a))
    assert (by_x.tolist(), by_a.tolist()) == ([[1, 0.25], [1, 0]], [3, 1])


@pytest.mark.parametrize("loss", ["mse", "rmse", "r2", "pearson", "poisson"])
def test_a_score_that_is_not_finite_adds_to_no_gradient(new, hardware, loss):
    tensors = X, y, weights, a = new(5, 1), new(5), new(5), new()
    good, bad = ["sin(a*x0)"], ["sqrt(-a*x0)", "a/(x0 - x0)"]
    bad += [] if loss == "pearson" else ["1e200*a*x0"]
    data = px.Dataset(X.detach(), y.detach(), device=hardware)
    for given, by in ((X, y, weights), tensors), ((data,), a):
        alone, together = (score(f, *given, params={"a": a}, loss=loss) for f in (good, good + bad))
        assert together[1:].isinf().all()
        torch.testing.assert_close(*(torch.autograd.grad(s.sum(), by) for s in (together, alone)))


def test_a_zero_cotangent_hides_an_infinite_gradient_of_a_score(new, hardware):
    data, a = px.Dataset([[1.0]], [1.0], device=hardware), new(of=0.0)
    score(["a*x0", "sqrt(a)*x0"], data, params={"a": a})[0].backward()
    assert a.grad == -2


def test_second_derivatives_are_refused(new, hardware):
    a, data = new(), px.Dataset([[1.0]], [1.0], device=hardware)
    for function in evaluate, score:
        with pytest.raises(px.PtxExprError, match="no second derivatives"):
            torch.autograd.grad(function("a**3", data, params={"a": a}).sum(), a, create_graph=True)


def test_no_gradient_is_dropped_in_silence(new):
    X, a = new(3, 1), new()
    with pytest.raises(px.PtxExprError, match="params cannot be read"):
        evaluate("a*x0", X, params=[a], parameters=["a"])
    with pytest.raises(px.PtxExprError, match="must be among the declared"):
        evaluate("2.5*a*x0", X, params={"a": a}, parameters="constants").sum().backward()
    values = evaluate("x0*x0", inner := X + 0)
    inner += 1
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        values.sum().backward()


def test_what_changes_before_the_backward_pass_does_not_matter(new):
    formulas, data = ["x*x"], {"x": (x := new(of=[3.0]))}
    values = evaluate(formulas, data)
    formulas[0], data["x"] = "x", None
    values.mul_(2).sum().backward()
    assert x.grad == 12


@pytest.mark.parametrize("kind", [np.array, list, functools.partial(array.array, "d")])
def test_an_array_may_be_refilled_before_the_backward_pass(new, kind):
    batch, scale, a = kind([1.0, 2.0]), np.array(10.0), new()
    values = evaluate("a*b*x", {"x": batch}, params={"a": a, "b": scale})
    batch[0] = scale[...] = 0.0
    values.sum().backward()
    assert a.grad == 30


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_so_may_the_array_under_a_frame(new, library):
    module, x, a = pytest.importorskip(library), np.array([1.0, 2.0]), new()
    keywords = {"copy": False} if library == "pandas" else {}
    make = module.table if library == "pyarrow" else module.DataFrame
    values = evaluate("a*x", make({"x": x}, **keywords), params={"a": a})
    x[:] = 0
    values.sum().backward()
    assert a.grad == 3


@pytest.mark.parametrize("kind", [torch.float32, torch.float64])
def test_so_may_what_a_dataset_streams(new, kind):
    X, a = np.ones((50_000, 8)), new()
    data = px.Dataset(X, memory_budget=2e6, device=a.device)
    values = evaluate("a*x5", data, params={"a": a}, dtype=kind)
    X[:] = 0
    values.sum().backward()
    assert data.streamed and a.grad == len(X)


def test_the_backward_pass_frees_the_inputs(new):
    values = evaluate("x*x", {"x": (inner := new(3) + 1)})
    alive = weakref.ref(inner)
    del inner
    values.sum().backward()
    gc.collect()
    assert alive() is None


def test_inside_a_compiled_function(new):
    x = new(of=[3.0])
    torch.compile(lambda x: evaluate("x*x", {"x": 2 * x}), backend="eager")(x).sum().backward()
    assert x.grad == 24


def test_nothing_to_evaluate(new):
    X, a = new(0, 1), new()
    evaluate(["a*x0"], X, params={"a": a}).sum().backward()
    assert X.grad.shape == (0, 1) and a.grad == 0
    assert score([], new(2, 1), new(2)).shape == (0,)


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ((), {}, "there is no y"),
        (([1.0],), {}, "y has the shape"),
        ((np.ones((2, 2)),), {}, "one at a time"),
        (([1, math.nan],), {}, "y is nan in row 1"),
        (([1, 2], [1, -1]), {}, "not negative"),
        (([1, 2], [0, 0]), {}, "no row of nonzero weight"),
        (([1, 2],), {"loss": "log_loss"}, "from 0 to 1"),
        (([0, 1e-200],), {"loss": "r2"}, "rescale it"),
        (([1, 2],), {"rows": [0]}, "need a Dataset"),
    ],
)
def test_bad_targets(arguments, keywords, message):
    with pytest.raises(px.PtxExprError, match=message):
        score("x0", torch.ones(2, 1), *arguments, **keywords)


def test_dtypes_devices_and_out_elsewhere():
    keywords = {"dtype": torch.float32, "device": torch.device("cpu")}
    data, out = px.Dataset([[1.0], [2.0]], [0, 0], **keywords), torch.zeros(2, 2)[:, 1]
    assert (data.dtype, data.device) == (np.float32, "cpu")
    for _ in range(3):  # as a repeated call takes a short cut
        assert px.evaluate("3*x0", np.array([[1.0], [2]], "f4"), out=out.zero_(), **keywords) is out
        assert out.tolist() == [3, 6]
    saved = out * torch.ones(2, requires_grad=True)
    px.evaluate("3*x0", np.array([[1.0], [2]], "f4"), out=out, **keywords)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        saved.sum().backward()
    assert px.score(["x0"], data, out=torch.zeros(1, dtype=torch.float64)).tolist() == [2.5]
    for wrong, message in [
        ({"dtype": torch.bfloat16}, "dtype must be"),
        ({"device": torch.device("meta")}, "device must be"),
        ({"out": torch.zeros(2, requires_grad=True)}, "requires grad"),
        ({"out": torch.zeros(1).expand(2)}, "share memory"),
    ]:
        with pytest.raises(px.PtxExprError, match=message):
            px.evaluate("x0", data, **wrong)


@pytest.mark.gpu
@pytest.mark.parametrize("hardware", ["cuda"])
def test_nothing_waits_for_the_current_stream(new, population):
    X, y, params, stream = new(300, 3), new(300), new(3, 2), torch.cuda.Stream()
    data = px.Dataset(X.detach(), y.detach())

    def step():
        total = evaluate(population, 2 * X, params=params).sum()
        total = total + score(population, X, y, params=params).sum()
        total = total + score(population, data, params=params).sum()
        return torch.autograd.grad(total, (X, params))

    total = eager(2 * X, params).sum()
    for each in X, X.detach():
        total = total + (eager(each, params) - y).square().mean(1).sum()
    expected = torch.autograd.grad(total, (X, params))
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):  # which load the kernels
            step()
        with busy(discovery.SYSTEM.device(0), stream.cuda_stream):
            found = step()
        torch.testing.assert_close(found, expected)


def test_the_example_recovers_its_law():
    found = runpy.run_path(str(ROOT / "docs" / "examples" / "training.py"))
    assert found["best"] == 0 and found["losses"][0] < 0.01 * found["y"].var()


def test_the_manual():
    test_docs.run_samples(ROOT / "docs" / "pytorch.md", gpu=False)
    found = test_docs.documented_signatures(test_docs.read("pytorch.md"))
    assert found == {each.__name__: test_docs.arguments(each) for each in (evaluate, score)}


def test_the_benchmark():
    results = list(training(work := Work(quick=True)))
    assert not work.errors and len(results) >= 4
