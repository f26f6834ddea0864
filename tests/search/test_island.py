"""Whole searches of a few generations, on laws that each need another part of the policy."""

import numpy as np
import pytest
import sympy
import threadpoolctl
from numpy.testing import assert_allclose

import ptxexpr as px
from ptxexpr.search import texts
from ptxexpr.search.island import Island
from ptxexpr.search.model import Model, pareto
from ptxexpr.search.policy import POLICY
from ptxexpr.search.probes import Probes
from ptxexpr.search.problem import DEFAULT_OPERATORS, Language, Problem, distinct_rows
from ptxexpr.search.simplify import Simplifier

NAMES = "x", "y", "z"


def table(rows=300):
    return np.random.default_rng(0).uniform(1, 4, (rows, 3))


def values(formula, X):
    return sympy.lambdify(NAMES, sympy.sympify(formula))(*X.T) + 0 * X[:, 0]


def search(X, y, generations=12, device="cpu", **options):
    problem = Problem(X, y, None, NAMES, DEFAULT_OPERATORS, None, 30, "mse", None)
    island = Island(problem._replace(**options), 0, device)
    for _ in range(generations):
        if not island.is_finished:
            island.step()
    return island, min(island.front(), key=lambda model: model.description_length)


def assert_same(found, law):
    assert (
        sympy.simplify(sympy.sympify(found, rational=True) - sympy.sympify(law, rational=True)) == 0
    )


@pytest.mark.parametrize(
    "law",
    [
        "x*y/(4*pi*z**2)",
        "2.45*x**1.37*exp(-0.62*z)",
        "x*y - 0.37*sin(z) + 12.5",
        "x/sqrt(y**2 + z**2)",
    ],
)
def test_an_exact_law_has_its_own_constants(law, hardware):
    island, model = search(table(), values(law, table()), device=hardware)
    assert_same(model.formula, law)
    assert island.is_finished


def test_noise_is_not_fitted():
    X, law = table(4000), "3.6*x/(0.74*y + 1)"
    y = values(law, X) + np.random.default_rng(1).normal(0, 0.02, len(X))
    assert_same(search(X, y)[1].formula, law)
    assert search(X[:200], np.random.default_rng(2).normal(size=200), 4)[1].size == 1


def test_columns_of_any_magnitude_give_a_formula_in_their_own_units():
    X = table() * [1e-30, 1e25, 3e3] + [0, 0, 1.7e9]
    y = 6.6e-11 * X[:, 0] / X[:, 1] ** 2 * (X[:, 2] - 1.7e9)
    model = search(X, y)[1]
    beyond = X * [7, 0.1, 1.001]
    expected = 6.6e-11 * beyond[:, 0] / beyond[:, 1] ** 2 * (beyond[:, 2] - 1.7e9)
    assert_allclose(values(model.formula, beyond), expected, rtol=1e-8)


def test_formulas_that_blow_up_near_the_rows_are_told_from_the_others():
    X = table(40)
    problem = Problem(X, X[:, 1], None, NAMES, DEFAULT_OPERATORS, None, 30, "mse", None)
    language, edge = Language.of(problem), float(X[:, 0].min()) - 1e-3
    tame = ["y/x", "exp(x/2)*sin(z)", "1/(x - 0.2)", "log(x - 0.2)"]
    wild = [f"y + 1e-9/(x - {np.median(X[:, 0])})", f"y + 1e-9*sqrt(x - {edge})", "exp(x**2.4)"]
    steep = ["y + 1e-5*exp(3.3*x)"]
    spiked = [f"y + 1e-9/(x - {edge + 9e-4})**2"]
    expressions = texts.read(
        problem, Simplifier(language.operators, X), tame + steep + wild + spiked
    )
    found = Probes(distinct_rows(problem), language).behaviours(expressions)
    assert [each.name for each in found] == ["TAME"] * 4 + ["STEEP"] + ["WILD"] * 3 + ["SPIKED"]


@pytest.mark.parametrize(("loss", "outlier"), [("mse", 100), ("mae", 1e5), ("huber", 1e3)])
def test_an_outlier_gets_no_pole(loss, outlier):
    X, law = table(120), "x*y + sin(z)"
    y = values(law, X) + np.random.default_rng(0).normal(0, 0.1, len(X))
    y[0] = outlier
    model, new = search(X, y, 6, loss=loss)[1], table(20_000)
    assert abs(values(model.formula, new) - values(law, new)).max() < (20 if loss == "mse" else 0.5)


def test_a_fit_is_exact_only_if_it_is_on_every_row(monkeypatch):
    monkeypatch.setattr(POLICY, "judged_rows", (100, 100))
    X = table(3000)
    y = X[:, 0] * X[:, 1] + 1e-3 * (np.arange(3000) == 1)
    assert not search(X, y, 5)[0].is_finished
    assert not search(X[:99], (5e6 + 0.6 * X[:99, 0]).astype("f4").astype("f8"), 1)[0].is_finished
    assert search(X[:1], y[:1])[1].loss == 0


def test_likelihoods_with_large_counts_and_with_weights_that_sum_to_1():
    X, weights = table(120), np.full(120, 1 / 120)
    counts = np.random.default_rng(0).poisson(300 * X[:, 0]).astype(float)
    model = search(X, counts, 3, loss="poisson", weights=weights)[1]
    assert_allclose(np.exp(values(model.formula, X)), 300 * X[:, 0], rtol=0.03)
    labels = X[:, 0] > X[:, 1]
    model = search(X, 1.0 * labels, 3, loss="log_loss", weights=weights)[1]
    assert ((values(model.formula, X) > 0) == labels).all()


def test_a_formula_of_one_node():
    assert search(table(), table()[:, 2], 2, max_size=1)[1].formula == "z"


def test_a_search_is_the_same_with_any_number_of_blas_threads():
    X, fronts = table(2000), []
    y = values("x*y + sin(z)", X) + np.random.default_rng(0).normal(0, 0.5, len(X))
    for threads in 1, 2:
        with threadpoolctl.threadpool_limits(threads, "blas"):
            fronts.append(search(X, y, 7)[0].front())
    assert fronts[0] == fronts[1]


def test_a_pole_that_fits_one_row_is_not_chosen():
    X = table(4000)
    y = X[:, 1] + np.random.default_rng(0).normal(0, 0.3, len(X))
    y[0] += 8  # which is worth some hundreds of nats
    island = search(X, y, 0)[0]
    island.admit([f"y + 8e-9/(x - {float(X[0, 0]) - 1e-9!r})"])
    assert min(island.front(), key=lambda model: model.description_length).formula == "y"


def test_the_operators_and_the_size_are_kept_to():
    operators = "sub", "div", "tanh"
    island, model = search(
        table(), values("tanh(x/y) - z", table()), operators=operators, max_size=7
    )
    assert_same(model.formula, "tanh(x/y) - z")
    front = px.Population([model.formula for model in island.front()], variables=NAMES)
    assert front.to_prefix(operators)[2].max() <= 7


def test_looking_at_a_search_does_not_change_it():
    X, fronts = table(), []
    y = values("x*y", X) + np.random.default_rng(0).normal(0, 0.5, len(X))
    for looks in False, True:
        island = search(X, y, 0)[0]
        for _ in range(3):
            island.step()
            assert not looks or (island.best and island.front())
        fronts.append(island.front())
    assert fronts[0] == fronts[1]


def test_a_search_on_a_gpu(device, monkeypatch):
    small = {
        "rows": (32, 32),
        "children": (40, 40),
        "fitted": (6, 6),
        "enumerated": 60,
        "features": 30,
    }
    for name, count in small.items():
        monkeypatch.setattr(POLICY, name, count)
    island, model = search(table(60), values("2.5*x/y**2", table(60)), 3, "cuda")
    assert_same(model.formula, "2.5*x/y**2")
    assert island.is_finished


def test_the_chosen_model_is_on_a_front_whose_loss_falls():
    rows = [
        (1, 9, 90),
        (3, 2, 50),
        (3, 1, 60),
        (4, 5, 70),
        (5, 0.9, 45),
        (7, 1, 40),
        (9, 1.5, 41),
        (11, 0.5, 44),
    ]
    front = pareto(Model(str(at), *row) for at, row in enumerate(rows))
    assert [model.formula for model in front] == ["0", "1", "5", "7"]
