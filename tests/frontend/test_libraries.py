"""Names such as np.sinc. The reference is the library itself, wherever it is installed."""

import importlib
import itertools
import math
import re

import numpy as np
import pytest

import ptxexpr as px
from ptxexpr.frontend.text import lexicon, libraries
from tests.conftest import ROOT

POINTS = [-2.5, -1.0, -0.3, 0.0, 0.5, 1.0, 1.5, 3.25, math.inf, -math.inf, math.nan]


def calling(library):
    """Return the module, and what turns a column into its kind of array."""
    module = pytest.importorskip({"np": "numpy", "jnp": "jax.numpy"}.get(library, library))
    if library == "jnp":
        importlib.import_module("jax").config.update("jax_enable_x64", True)
    return module, module.tensor if library == "torch" else module.asarray


def by_math(function, *row):
    try:
        return float(function(*row))
    except (ValueError, OverflowError, ZeroDivisionError):
        return None


def expected(library, name, columns):
    """Return the library's results, and a mask of the rows on which it has one."""
    if library == "math":
        results = [by_math(getattr(math, name), *row) for row in columns.T.tolist()]
        return np.array(results, float), np.array([each is not None for each in results])
    module, convert = calling(library)
    first, *others = map(convert, columns)
    with np.errstate(all="ignore"):
        results = getattr(module, name)(first != 0 if name == "where" else first, *others)
    has_result = np.ones(columns.shape[1], bool)
    if name == "sinc":  # whose limit they lose
        has_result = ~np.isinf(columns[0])
    return np.asarray(results, float), has_result


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("library", ["math", "np", "torch", "jnp"])
def test_every_function_is_the_library_s(library):
    wrong = []
    for name in libraries.LIBRARIES[library]:
        entry = lexicon.lookup(f"{library}.{name}", lexicon.PLAIN)
        for arity in lexicon.arities_of(entry):
            if (library, name, arity) == ("np", "clip", 2):  # which NumPy takes only as min=
                continue
            columns = np.array(list(itertools.product(POINTS, repeat=arity))).T
            want, rows = expected(library, name, columns)
            text = f"{library}.{name}({', '.join(f'x{i}' for i in range(arity))})"
            found = px.evaluate([text], columns.T, device="cpu")[0]
            bad = rows & ~np.isclose(found, want, rtol=1e-13, atol=1e-15, equal_nan=True)
            assert rows.sum() > 3
            wrong += [(text, columns.T[bad].tolist(), found[bad], want[bad])] * int(bad.any())
    assert wrong == []


@pytest.mark.parametrize("library", ["math", "np", "torch", "jnp"])
def test_every_constant_is_the_library_s_whatever_the_columns(library):
    module = math if library == "math" else calling(library)[0]
    data = {name: np.array([7.0]) for name in ("pi", "e", "E", "inf", "nan", library)}
    pop = px.Population([f"{library}.{name}" for name in libraries.CONSTANTS])
    want = [[getattr(module, name)] for name in libraries.CONSTANTS]
    np.testing.assert_array_equal(px.evaluate(pop, data), want)
    np.testing.assert_array_equal(px.evaluate(pop.to_text(), data), want)


@pytest.mark.parametrize(
    ("text", "slopes"),
    [
        ("torch.relu(a)", [0, 0]),
        ("torch.relu(a + 1) + torch.relu(b - 1)", [1, 0]),
        ("torch.clamp(a, b)", [1, 0]),
        ("torch.clamp(a, max=b)", [1, 0]),
        ("torch.clip(a, b, b)", [1, 0]),
        ("torch.clamp(a - 1, b, 1)", [0, 1]),
        ("torch.clamp(a, 1, b)", [0, 1]),
        ("torch.maximum(a, b)", [0.5, 0.5]),
        ("torch.fmax(a, b)", [1, 0]),
        ("jnp.fmax(a, b)", [0, 1]),
        ("jnp.clip(a, b, 1)", [0.5, 0.5]),
    ],
)
def test_a_slope_at_a_kink_is_the_library_s(text, slopes, place):
    found = px.jacobian(text, {"a": [0.0], "b": [0.0]}, wrt=["a", "b"], device=place)
    assert found.tolist() == [slopes]


def test_a_kink_keeps_its_slope_and_its_constants_in_text():
    pop = px.Population(["torch.relu(2.0*x - 4.0)", "torch.clamp(0.5*x, 1.0)"], placeholder="C")
    again = px.Population(pop.to_text(), parameters="constants")
    assert px.jacobian(again, {"x": [2.0]}).tolist() == [[[0, 0]], [[2, 0]]]


def test_a_dialect_does_not_change_a_library():
    x, own = np.array([-4.0, 0.0]), px.Dialect({"mul(a, b)": "0", "sinc(x)": "0"})
    assert np.isnan(px.evaluate("numpy.sqrt(X0)", x, dialect="gplearn")[0])
    np.testing.assert_allclose(px.evaluate("np.sinc(x/8)", x, dialect=own), np.sinc(x / 8))


@pytest.mark.parametrize(
    ("bounds", "low", "high"),
    [
        ("1, None", 1, None),
        ("None, 2", None, 2),
        ("min=1", 1, None),
        ("max = 1 + 1", None, 2),
        ("a_min=1, a_max=None", 1, None),
        ("1, max=max(2, 0)", 1, 2),
        ("min=None, max=2", None, 2),
    ],
)
def test_bounds_may_be_named_or_left_out(bounds, low, high):
    x = np.array(POINTS)
    for function in "np.clip", "jnp.clip", "torch.clamp":
        found = px.evaluate(f"{function}(x, {bounds})", x)
        np.testing.assert_array_equal(found, np.clip(x, low, high))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("np.max(x, 0)", "can combine rows.*write np.maximum"),
        ("torch.min(x, x)", "write torch.minimum"),
        ("x/np.mean(x)", "one row at a time"),
        ("np.log(x, 2)", "np.log takes 1 argument"),  # whose second is `out`
        ("np.maximum(x, 1, 2)", "takes 2 arguments"),
        ("np.heaviside(x)", "takes 2 arguments"),
        ("np.round(x, 2)", "takes 1 argument"),
        ("math.remainder(x, 2)", "unsupported function 'math.remainder'"),  # which is no `mod`
        ("torch.equal(x, x)", "unsupported function"),  # which compares whole tensors
        ("np.gamma(x)", "unsupported function"),
        ("np.euler", "unsupported name"),
        ("np.sin*x", "needs its arguments"),
        ("np.pi(x)", "no function"),
        ("os.system(x)", "the libraries are"),
        ("np.clip(x, max=2, min=1)", "lower one first"),
        ("np.clip(None, 1, 2)", "come after the value"),
        ("np.sin(x, out=x)", "unexpected '='"),
        ("Log(2, x)", "Log takes 1 argument"),  # whose base Mathematica has first
    ],
)
def test_what_would_be_another_function_is_refused(text, message):
    with pytest.raises(px.PtxExprError, match=message):
        px.compile(text)


@pytest.mark.parametrize("library", ["math", "np", "torch", "jnp"])
def test_the_manual_lists_them(library):
    page = (ROOT / "docs" / "formulas.md").read_text(encoding="utf-8")
    rows = re.findall(r"(?m)^\| (.*) \| (`.*) \|$", page.split("### Libraries")[1].split("\n#")[0])
    listed = [names for whose, names in rows if whose == "All" or f"`{library}`" in whose]
    assert sorted(re.findall(r"\w+", " ".join(listed))) == sorted(libraries.LIBRARIES[library])
