"""The estimators: on real searches where the search matters, and else on a front that is given."""

import io
import pickle
import sys

import numpy as np
import pandas as pd
import pytest
import sympy
from matplotlib import pyplot
from matplotlib.mathtext import MathTextParser
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.utils.estimator_checks import parametrize_with_checks

import ptxexpr as px
from ptxexpr.search import SymbolicClassifier, SymbolicRegressor, estimators, run
from ptxexpr.search.island import Island
from ptxexpr.search.model import Model
from ptxexpr.search.policy import POLICY
from tests.conftest import python

RNG = np.random.default_rng(0)
X = RNG.uniform(1, 5, (80, 2))
FRAME = pd.DataFrame(X, columns=["m", "v"])
LAW = 3 * X[:, 0] / X[:, 1]
NOISY = LAW + RNG.normal(0, 0.05, 80)
QUICK = {"generations": 2, "time_limit": None, "random_state": 0, "device": "cpu"}


@pytest.fixture(autouse=True)
def no_figures():
    yield
    pyplot.close("all")


@pytest.fixture
def finding(monkeypatch):
    """Make every search end with these formulas, of which the last is chosen."""

    def arrange(*formulas):
        front = [Model(text, 2 * i + 1, 1 / (i + 1), -i) for i, text in enumerate(formulas)]
        outcome = run.Outcome(front, 1, "generations")
        monkeypatch.setattr(estimators._Search, "_search", lambda *_: outcome)

    return arrange


@pytest.fixture
def small_generations(monkeypatch):
    """For easy problems that are fitted many times."""
    counts = {"children": (60, 60), "fitted": (8, 8), "enumerated": 100, "features": 40}
    for name, count in (counts | {"studied": 1, "sums": 1, "products": 1, "links": 1}).items():
        monkeypatch.setattr(POLICY, name, count)


@parametrize_with_checks(
    [kind(**QUICK | {"generations": 1}) for kind in (SymbolicRegressor, SymbolicClassifier)]
)
def test_scikit_learns_checks(estimator, check, small_generations):
    check(estimator)


def test_an_exact_law_ends_the_search(hardware):
    model = SymbolicRegressor(**QUICK | {"generations": 50, "device": hardware}).fit(FRAME, LAW)
    m, v = sympy.symbols("m v")
    assert (model.stop_reason_, model.sympy()) == ("exact", 3 * m / v)
    assert model.n_generations_ < 50


def test_the_table_is_what_predicts_and_a_seed_repeats_it(hardware):
    weights, options = RNG.uniform(0, 2, 80), QUICK | {"device": hardware}
    model = SymbolicRegressor(**options).fit(FRAME, NOISY, weights)
    front = model.equations_
    assert list(front) == ["size", "loss", "description_length", "formula"]
    assert model.best_index_ == front["description_length"].idxmin()
    for index, loss in front["loss"].items():
        predicted = model.predict(FRAME, index)
        assert_allclose(np.average((predicted - NOISY) ** 2, weights=weights), loss, rtol=1e-6)
        assert_allclose(sympy.lambdify(["m", "v"], model.sympy(index))(*X.T), predicted, 1e-6)
    assert front.equals(SymbolicRegressor(**options).fit(FRAME, NOISY, weights).equations_)


def test_a_dialects_operator_a_guess_and_a_warm_start():
    dialect = px.Dialect({"bump(x)": "exp(-x^2)"})
    y = np.exp(-((X[:, 0] - np.exp(-((X[:, 0] * X[:, 1] - 4.5) ** 2)) - X[:, 1]) ** 2))
    options = QUICK | {"dialect": dialect, "operators": ["+", "-", "*", "bump"], "generations": 1}
    assert SymbolicRegressor(**options).fit(FRAME, y).stop_reason_ != "exact"

    model = SymbolicRegressor(guesses=["bump(m - bump(m*v - 4.4) - v)"], **options).fit(FRAME, y)
    assert_allclose(model.predict(FRAME), y, atol=1e-7)
    model.set_params(guesses=(), warm_start=True).fit(FRAME[:50], y[:50])
    assert_allclose(model.set_params(dialect=None).predict(FRAME), y, atol=1e-7)
    with pytest.raises(ValueError, match="same order"):
        model.fit(FRAME[["v", "m"]], y)


def test_a_robust_loss_ignores_outliers():
    y = LAW + 100 * (np.arange(80) % 16 == 0)
    model = SymbolicRegressor(loss="huber", delta=0.1, **QUICK).fit(X, y)
    assert np.median(abs(model.predict(X) - LAW)) < 0.1


@pytest.mark.parametrize(
    ("loss", "mean"), [("poisson", np.exp), ("log_loss", lambda x: 1 / (1 + np.exp(-x)))]
)
def test_a_regressor_predicts_y_under_a_loss_with_a_link(loss, mean, finding):
    finding("m - v")
    model = SymbolicRegressor(loss=loss, dialect="gplearn").fit(FRAME, LAW / 20)
    assert_allclose(model.predict(FRAME), mean(X[:, 0] - X[:, 1]))
    assert_allclose(sympy.lambdify(["m", "v"], model.sympy())(*X.T), mean(X[:, 0] - X[:, 1]))


def test_the_link_is_plain_in_a_dialect_that_replaces_addition(finding):
    finding("0")
    model = SymbolicRegressor(loss="log_loss", dialect=px.Dialect({"add(a, b)": "a + 2*b"}))
    assert (model.fit(X, X[:, 0] / 5).predict(X) == 0.5).all()


def test_a_frame_of_numbered_columns_or_of_times(small_generations):
    frame = pd.DataFrame(X, columns=[1, 0])
    assert str(SymbolicRegressor(**QUICK).fit(frame, 2 * frame[0]).sympy()) == "2*x0"
    with pytest.raises(px.PtxExprError, match="'when' holds times"):
        SymbolicRegressor().fit(FRAME.assign(when=pd.Timestamp(0)), LAW)


def test_the_classifiers_formula_is_the_logit_of_the_later_label(finding):
    finding("1", "log(m - 1/2) - log(v)")
    model = SymbolicClassifier().fit(FRAME, np.where(X[:, 0] > X[:, 1], "yes", "_no$"))
    odds = (X[:, 0] - 0.5) / X[:, 1]
    assert_allclose(model.decision_function(FRAME), np.log(odds))
    assert_allclose(model.predict_proba(FRAME), np.c_[1 / (1 + odds), odds / (1 + odds)])
    assert_array_equal(model.predict(FRAME), np.where(odds > 1, "yes", "_no$"))
    assert set(model.predict(FRAME, 0)) == {"yes"}
    assert [text.get_text() for text in model.plot().axes[1].get_legend().texts] == ["_no$", "yes"]
    with pytest.raises(ValueError, match="NaN on the rows 1, so they have no label"):
        model.predict(pd.DataFrame({"m": [1, 0], "v": [1, 1]}))
    with pytest.raises(ValueError, match="labels of the last fit"):
        model.set_params(warm_start=True).fit(FRAME, X[:, 0] > 3)


def test_sympy_is_evaluated_and_exact(finding):
    finding("2*pi*sqrt(m*m*m/v)*(1/3) + 0.25")
    m, v = sympy.symbols("m v")
    model = SymbolicRegressor().fit(FRAME, LAW)
    assert model.sympy() == 2 * sympy.pi * sympy.sqrt(m**3 / v) / 3 + 0.25


@pytest.mark.parametrize(
    ("name", "latex"),
    [
        ("E", "E"),
        ("theta_1", r"\theta_{1}"),
        ("sin", r"\mathrm{sin}"),
        ("form", r"\mathrm{form}"),
        ("a`b", r"\mathrm{a\text{`}b}"),
        ("$ per m^2_ $", r"\mathrm{\$\ per\ m{\wedge}2\_\ \$}"),
        (r"\bad{ 5%", r"\mathrm{\backslash{}bad\{\ 5\%}"),
    ],
)
def test_a_column_may_have_any_name(name, latex, small_generations):
    frame = FRAME.rename(columns={"m": name})
    model = SymbolicRegressor(**QUICK).fit(frame, X[:, 0])
    assert (model.sympy(), model.latex()) == (sympy.Symbol(name), latex)
    assert_array_equal(model.predict(frame), X[:, 0])
    MathTextParser("path").parse(f"${latex}$")
    if "$" in name:
        model.plot().savefig(io.BytesIO(), dpi=20)


def test_reordered_columns_and_rows_are_refused(finding):
    finding("x0")
    numbered = pd.DataFrame(X)
    for fitted in X, numbered:
        with pytest.raises(ValueError, match="order in fit: 0, 1"):
            SymbolicRegressor().fit(fitted, LAW).predict(numbered[[1, 0]])
    with pytest.raises(ValueError, match="same order"):
        SymbolicRegressor().fit(FRAME, LAW).predict(FRAME[["v", "m"]])
    with pytest.raises(ValueError, match="row labels of X in another order"):
        SymbolicRegressor().fit(FRAME, pd.Series(LAW)[::-1])


def test_a_failed_fit_leaves_no_formula_over_the_new_columns(finding):
    finding("m")
    model = SymbolicRegressor().fit(FRAME, LAW)
    with pytest.raises(ValueError, match="negative weight"):
        model.fit(FRAME[["v", "m"]], LAW, -LAW)
    with pytest.raises(NotFittedError):
        model.predict(FRAME[["v", "m"]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time_limit": 0}, "time_limit must be"),
        ({"time_limit": float("nan")}, "time_limit must be"),
        ({"generations": 0}, "generations must be"),
        ({"max_size": 2.5}, "max_size must be"),
        ({"operators": "add"}, "operators must be a list"),
        ({"operators": ["add", "sinn"]}, "sinn"),
        ({"guesses": "m*v"}, "must be a list"),
        ({"guesses": ["m*w"]}, "guesses: .*'w'"),
        ({"loss": "mean"}, "loss must be"),
        ({"progress": "yes"}, "progress must be"),
        ({"device": "gpu"}, "device must be"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(px.PtxExprError, match=message):
        SymbolicRegressor(**QUICK | options).fit(FRAME, LAW)


def test_bad_rows_of_the_front_and_a_loss_that_is_not_for_a_logit(finding):
    finding("1", "m")
    model = SymbolicRegressor().fit(FRAME, LAW)
    assert model.sympy(-2) == 1
    with pytest.raises(IndexError, match="has 2 rows, and no row 2"):
        model.predict(FRAME, 2)
    with pytest.raises(ValueError, match="not for a logit"):
        SymbolicClassifier(loss="mse").fit(X, LAW > 3)


def test_the_time_limit_leaves_room_for_the_front(monkeypatch):
    class Slow:
        """Takes 2 s to compile, 0.05 s a generation and 0.2 s to polish, on a clock of its own."""

        now, best, is_finished = 0.0, None, False

        def __init__(self, *_): ...
        def admit(self, _): ...

        def step(self):
            Slow.now += 0.05 if Slow.now else 2

        def front(self):
            Slow.now += 0.2
            return [Model("x0", 1, 1.0, 1.0)]

    monkeypatch.setattr(estimators, "Island", Slow)
    monkeypatch.setattr(run.time, "monotonic", lambda: Slow.now)
    assert SymbolicRegressor(time_limit=5).fit(X, LAW).stop_reason_ == "time_limit"
    assert 4.9 < Slow.now <= 5
    with pytest.warns(ConvergenceWarning, match="after 1 of its generations"):
        assert SymbolicRegressor(time_limit=1e-9, generations=9).fit(X, LAW).n_generations_ == 1


@pytest.mark.parametrize("method", ["step", "front"])
def test_ctrl_c_keeps_the_front(method, monkeypatch):
    real, steps = getattr(Island, method), iter(range(1 if method == "step" else 0, -9, -1))

    def interrupted(self):
        if next(steps) == 0:
            raise KeyboardInterrupt
        return real(self)

    monkeypatch.setattr(Island, method, interrupted)
    model = SymbolicRegressor(**QUICK).fit(X, NOISY)
    assert model.stop_reason_ == "interrupt" and model.score(X, NOISY) > 0.9


@pytest.mark.parametrize(
    ("progress", "is_terminal", "is_shown"),
    [(None, False, False), (None, True, True), (True, False, True), (False, True, False)],
)
def test_the_bar_shows_the_best_formula(progress, is_terminal, is_shown, monkeypatch):
    class Stream(io.StringIO):
        def isatty(self):
            return is_terminal

    monkeypatch.setattr(sys, "stderr", stream := Stream())
    with run.progress_bar(run.Limits(np.inf, 4), progress) as report:
        report(1, lambda: Model("m*{v}", 3, 0.125, 0))
    assert ("generation 1, loss 0.125: m*{v}" in stream.getvalue()) == is_shown
    assert bool(stream.getvalue()) == is_shown


def test_the_plot_shows_the_front_and_the_fit(finding):
    finding("2", "m*v")
    model = SymbolicRegressor().fit(FRAME, LAW, np.arange(80) % 2)
    front, fit = model.plot().axes
    assert front.lines[0].get_xydata().tolist() == [[1, 1], [3, 0.5]]
    expected = np.c_[X[:, 0] * X[:, 1], LAW][1::2]
    assert sorted(fit.lines[0].get_xydata().tolist()) == sorted(expected.tolist())

    stored = pickle.loads(pickle.dumps(model))
    assert len(stored.plot().axes) == 1
    assert_array_equal(stored.plot(FRAME, LAW, index=0).axes[1].lines[0].get_xdata(), 2)


def test_a_pickle_is_small_checked_and_needs_no_gpu(finding):
    finding("half(m)*v")
    options = {"device": "cuda:7", "dialect": px.Dialect({"half(x)": "x/2"})}
    data = pickle.dumps(SymbolicRegressor(**options).fit(FRAME, LAW))
    assert X[0, 0].tobytes() not in data and len(data) < 2000
    assert b"ptxexpr.search" in data and b"ptxexpr.search." not in data
    assert_array_equal(pickle.loads(data).predict(FRAME), X[:, 0] / 2 * X[:, 1])
    with pytest.raises(px.PtxExprError, match="checksum"):
        pickle.loads(data.replace(b"half(m)*v", b"half(m)/v"))


WITHOUT_THE_EXTRA = """
import sys
sys.modules.update(dict.fromkeys(["sklearn", "pandas", "duckdb", "matplotlib", "scipy"]))
import ptxexpr
assert "ptxexpr.search" not in sys.modules
from ptxexpr.search import Grammar
from ptxexpr.__main__ import main
assert main(["search", "a.csv", "--target", "y"]) == 1
from ptxexpr.search import SymbolicRegressor
"""


def test_without_the_extra_only_the_estimators_are_missing():
    command, *_, last = python("-c", WITHOUT_THE_EXTRA).stderr.splitlines()
    assert command.startswith("error: ") and "MissingExtraError" in last
    assert all("pip install 'ptxexpr[search]'" in line for line in (command, last))
