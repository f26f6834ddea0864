"""What release 0.1.0 pickled opens, whole. `format1/make.py` shows how each object was made."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ptxexpr as px
from tests.format1.make import LINE, A, B, X

FOLDER = Path(__file__).parents[1] / "format1"
NAN = np.full(len(X), np.nan)
POWERS = [1.5 * A**2 - 0.5, A**1.5 + 2 * B]
VALUES = {
    "text": [A * B + np.pi, np.where(B > 0, 1.5, A), np.exp(B)],
    "sympy": [2 * A / 3 + np.pi, np.cbrt(A) * np.sin(1.5 * B)],
    "prefix": [B * np.sin(2.5), np.sin(A)],
    "joined": [np.sin(A), B * np.sin(2.5), 2.5 + 0 * A, A - B],
    "empty": np.empty((0, len(X))),
    "constants": POWERS,
    "undeclared": POWERS,
    "bad": [NAN, A, NAN, NAN],
    "custom": [np.exp(-((A / B) ** 2))],
    "gplearn": [np.log(abs(B - 0.5))],
    "deap": [1 + 0 * A],
    "operon": [A / np.hypot(1, B) + np.maximum(A, B)],
    "pysr": [A**3 + np.sin(A) / A],  # as that release read it
    "evogp": [np.where(B > 0, A, np.sqrt(abs(B)))],
    "esr": [np.sqrt(A)],
}


@pytest.fixture(params=["as stored", "stored again"])
def load(request):
    def call(name):
        value = pickle.loads((FOLDER / f"{name}.pickle").read_bytes())
        return value if request.param == "as stored" else pickle.loads(pickle.dumps(value))

    return call


@pytest.mark.parametrize("name", VALUES)
def test_a_population_has_its_values(name, load):
    assert_allclose(px.evaluate(load(f"population-{name}"), X), VALUES[name], 1e-13, 1e-300)


def test_a_population_keeps_its_names(load):
    named = load("population-named")
    assert_allclose(px.evaluate(named, X, params=[5, 2]), [2 * A + 5, 5 - B])
    assert list(load("population-bad").errors) == [0, 2]
    assert "ends too early" in load("population-bad").errors[0]
    frame = pd.DataFrame(X, columns=["u", "v"])
    assert_allclose(px.evaluate(load("population-prefix"), frame), VALUES["prefix"])
    assert_allclose(
        px.evaluate(load("population-text")[0], {"x0": A, "x1": B, "pi": 3}), [A * B + 3]
    )
    with pytest.raises(px.PtxExprError, match="'pi'"):
        px.evaluate(load("population-quoted"), X)


def test_a_population_keeps_its_parameters(load):
    """In that release a whole exponent was never one."""
    assert load("population-constants").constants.tolist() == [[1.5, 0.5], [1.5, 0]]
    for name in "constants", "undeclared":
        changed = load(f"population-{name}").with_params([[2, 7], [3, 0]])
        assert_allclose(px.evaluate(changed, X), [2 * A**2 - 7, A**3 + 2 * B], 1e-13)


def test_a_dialect(load):
    dialect = load("dialect")
    assert dialect == px.Dialect({"sq(x)": "x*x", "gauss(x)": "exp(-sq(x))"}, base="gplearn")
    assert dialect == load("population-custom").dialect
    assert_allclose(px.evaluate("gauss(X0) + div(X0, 0)", X, dialect=dialect), np.exp(-A * A) + 1)


def test_datasets(load):
    error = (A - LINE) ** 2
    assert_allclose(px.score("x0", load("dataset-array")), error.mean())
    assert_allclose(px.score("u", load("dataset-targets")), [np.mean((A - B) ** 2), 0])
    assert_array_equal(px.evaluate("k*u + v", load("dataset-mapping")), 2 * A[:3, None] + B[:2])

    streamed, frame = load("dataset-streamed"), load("dataset-frame")
    assert streamed.streamed and len(streamed) == 1200
    assert_allclose(px.score("x0", streamed), error.mean())
    assert frame.dtype == np.float32
    assert_allclose(px.score("u", frame), np.average(error, weights=np.arange(40)), 1e-6)
    with pytest.raises(TypeError, match="'label' holds text"):
        px.evaluate("label", frame)


def test_compiled_formulas(load):
    line = load("compiled-named")(np.arange(3), params=[1, 2])
    assert_array_equal(line, np.float32([1, 3, 5]), strict=True)
    assert_allclose(load("compiled-constants")(X, params=[4]), 4 * A**2)
    assert_allclose(load("compiled-dialect")(X), B * B)


def test_fit_results(load):
    one, many, scaled = (load(f"fit-{name}") for name in ("one", "many", "scaled"))
    assert one.parameters == ("a", "b") and one.status is px.FitStatus.CONVERGED
    assert_allclose(one.params, [3, 1])
    assert many.parameters == "constants" and many.slope is None
    assert_allclose(many.params, [[3, 1], [-1, 0], [0, 0]])
    assert_allclose(many.loss, [0, np.inf, np.mean((A - LINE) ** 2)], atol=1e-20)
    assert many.status[1:].tolist() == [px.FitStatus.NOT_FINITE, px.FitStatus.NO_PARAMETERS]
    assert many.population.with_params(many.params).to_text() == many.population.to_text()
    assert_allclose([scaled.params[0, 0], scaled.slope[0], scaled.intercept[0]], [2, 3, 1])
    for result in one, many, scaled:
        assert_allclose(px.evaluate(result.population[0], X), [LINE])


def test_gplearn_estimators(load):
    new, fitted = load("gplearn-new"), load("gplearn-fitted")
    assert (new.dialect, new.dtype, new.generations) == (load("dialect"), "float32", 3)
    assert_allclose(fitted.predict(X), A * B + A + B)  # the program that its search ended with
    fitted.set_params(generations=3, warm_start=True).fit(X, A * B)
    assert fitted.run_details_["generation"] == [0, 1, 2]
