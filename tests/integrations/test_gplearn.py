"""The gplearn integration, against stock gplearn."""

import inspect
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ptxexpr as px

gplearn = pytest.importorskip("gplearn")

from gplearn import genetic  # noqa: E402
from gplearn.fitness import make_fitness  # noqa: E402
from gplearn.functions import _function_map, make_function  # noqa: E402
from sklearn.base import clone  # noqa: E402
from sklearn.model_selection import GridSearchCV  # noqa: E402
from sklearn.pipeline import make_pipeline  # noqa: E402
from sklearn.preprocessing import StandardScaler  # noqa: E402

from ptxexpr.integrations.gplearn import SymbolicRegressor  # noqa: E402

RNG = np.random.default_rng(0)
X = RNG.uniform(-2, 2, (200, 3))
Y = X[:, 0] ** 2 - np.sin(X[:, 1]) * X[:, 2] + RNG.normal(0, 0.1, 200)
WEIGHTS = RNG.uniform(0, 2, 200) * (np.arange(200) % 7 > 0)
SMALL = {"population_size": 200, "generations": 5, "random_state": 0}


def nodes(program):
    return [getattr(node, "name", node) for node in program.program]


def both(weights=None, X=X, ours=(), **options):
    options = SMALL | options
    stock = genetic.SymbolicRegressor(**options).fit(X, Y, weights)
    return stock, SymbolicRegressor(**options, **dict(ours)).fit(X, Y, weights)


def assert_same_search(stock, ours):
    """The winner and every program of the last generation, with its exact constants."""
    assert nodes(ours._program) == nodes(stock._program)
    assert len(ours._programs) == len(stock._programs)
    for one, other in zip(stock._programs[-1], ours._programs[-1], strict=True):
        assert type(one) is type(other) and vars(one).keys() == vars(other).keys()
        assert nodes(one) == nodes(other) and one.parents == other.parents
        for name in "raw_fitness_", "fitness_", "oob_fitness_":
            assert_allclose(getattr(other, name, 0), getattr(one, name, 0), rtol=1e-9, atol=1e-13)
    assert_array_equal(ours._program.indices_, stock._program.indices_)
    assert_array_equal(ours.predict(X), stock.predict(X))


def median_error(y, predictions, weights):
    return float(np.median(abs(y - predictions)[weights > 0]))


@pytest.mark.parametrize(
    ("weights", "options"),
    [
        (None, {}),
        (None, {"function_set": list(_function_map), "metric": "mse"}),
        (None, {"metric": "spearman", "stopping_criteria": 1}),
        (None, {"metric": make_fitness(function=median_error, greater_is_better=False)}),
        (None, {"max_samples": 0.7, "low_memory": True}),
        (None, {"parsimony_coefficient": "auto", "const_range": None, "generations": 2}),
        (WEIGHTS, {"metric": "rmse"}),
        (WEIGHTS, {"max_samples": 0.5}),
        (WEIGHTS - 0.1, {}),
    ],
)
def test_it_finds_what_stock_gplearn_finds(weights, options, hardware):
    assert_same_search(*both(weights, ours={"device": hardware}, **options))


def test_under_pearson_the_winner_is_one_of_those_that_tie(hardware):
    """There f and f + 1 have the same fitness, but for rounding."""
    stock, ours = both(
        ours={"device": hardware}, metric="pearson", stopping_criteria=1, generations=2
    )
    twin = stock._programs[-1][ours._programs[-1].index(ours._program)]
    assert_allclose(twin.raw_fitness_, stock._program.raw_fitness_, rtol=1e-14)
    stock._program = twin
    assert_same_search(stock, ours)


def test_small_integers_do_not_wrap_around():
    table = RNG.integers(100, 255, (50, 2), np.uint8)
    model = SymbolicRegressor(**SMALL).fit(table, product := table.prod(1, float))
    assert_allclose(model.predict(table), product)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("weights", [None, np.arange(200) > 0])
def test_overflows_are_judged_as_gplearn_does(weights):
    huge = X.copy()
    huge[0] = 1e200
    stock, ours = both(weights, huge, generations=1)
    expected, result = ([p.raw_fitness_ for p in each._programs[0]] for each in (stock, ours))
    assert np.isnan(expected).any()
    assert_allclose(result, expected, rtol=1e-12)


def test_it_has_the_stock_arguments_and_defaults():
    stock, ours = (
        inspect.signature(c).parameters for c in (genetic.SymbolicRegressor, SymbolicRegressor)
    )
    assert {name: ours[name].default for name in stock} == {n: p.default for n, p in stock.items()}


def test_it_pickles_clones_and_starts_warm():
    stock, ours = both(generations=2, warm_start=True)
    assert not hasattr(clone(ours), "_program") and clone(ours).get_params() == ours.get_params()
    ours = pickle.loads(pickle.dumps(ours))
    for each in stock, ours:
        each.set_params(generations=4).fit(X, Y)
    assert_same_search(stock, ours)
    with pytest.raises(px.PtxExprError, match="newer ptxexpr"):
        clone(ours).__setstate__(ours.__getstate__() | {"_ptxexpr_version": 3})


def test_in_a_pipeline_and_a_grid_search():
    searches = [
        GridSearchCV(
            make_pipeline(StandardScaler(), kind(**SMALL | {"generations": 2})),
            {"symbolicregressor__tournament_size": [2, 20]},
            cv=2,
            n_jobs=jobs,
        ).fit(X, Y)
        for kind, jobs in [(genetic.SymbolicRegressor, 1), (SymbolicRegressor, 2)]
    ]
    assert_allclose(*(search.cv_results_["mean_test_score"] for search in searches))


def test_stock_gplearn_is_untouched_even_during_a_fit():
    before, seen = (dict(vars(genetic)), dict(vars(genetic._Program))), []

    def spy(y, predictions, weights):
        seen.append((dict(vars(genetic)), dict(vars(genetic._Program))) == before)
        return 1.0

    metric = make_fitness(function=spy, greater_is_better=False)
    SymbolicRegressor(population_size=5, generations=2, metric=metric).fit(X, Y)
    assert len(seen) == 11 and all(seen)


def capped_exp(x):
    return np.where(abs(x) < 100, np.exp(np.minimum(x, 100)), 0.0)


def guarded_div(a, b):
    with np.errstate(all="ignore"):
        return np.where(abs(b) > 0.0011, a / b, 1.0)


def test_functions_of_the_users_own():
    own = make_function(function=capped_exp, name="exp", arity=1)
    hypot = make_function(function=np.hypot, name="length", arity=2)
    options = {"function_set": ["add", "div", own, hypot], "generations": 2}
    dialect = px.Dialect({"exp(x)": "where(abs(x) < 100, exp(x), 0)"}, base="gplearn")
    stock, ours = both(ours={"dialect": dialect}, **options)
    assert_same_search(stock, ours)
    assert clone(pickle.loads(pickle.dumps(ours))).dialect == dialect


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"function_set": [make_function(function=capped_exp, name="cap", arity=1)]},
            r"cannot translate the function 'cap'.*px.Dialect\({'cap\(a\)'",
        ),
        (
            {"function_set": [make_function(function=capped_exp, name="exp", arity=1)]},
            r"exp\(.*\) is 0.0, but",
        ),
        (
            {"function_set": [make_function(function=lambda a, b, c, d: a, name="f", arity=4)]},
            "from 1 to 3 operands",
        ),
        (
            {"function_set": [make_function(function=capped_exp, name="x^2", arity=1)]},
            "cannot define it",
        ),
        ({"function_set": [make_function(function=np.less, name="lt", arity=2)]}, "booleans"),
        (
            {"function_set": [make_function(function=guarded_div, name="div", arity=2)]},
            "the function div",
        ),
        (
            {
                "function_set": [make_function(function=capped_exp, name="exp", arity=1)],
                "dialect": px.Dialect({"exp(x)": "where(abs(x) < 101, exp(x), 0)"}, base="gplearn"),
            },
            r"exp\(100.99\) is 0.0",
        ),
        ({"dialect": px.Dialect({"div(a, b)": "a"}, base="gplearn")}, "the function div"),
        ({"dialect": px.Dialect({})}, 'base="gplearn"'),
        ({"dtype": "int8"}, "dtype must be"),
    ],
)
def test_what_it_cannot_take(options, message):
    with pytest.raises(px.PtxExprError, match=message):
        SymbolicRegressor(**SMALL, **options).fit(X, Y)


def test_an_untested_release_is_refused(monkeypatch):
    monkeypatch.setattr(gplearn, "__version__", "0.5.0")
    with pytest.raises(px.PtxExprError, match=r"0\.5\.0 is installed"):
        SymbolicRegressor().fit(X, Y)


def test_on_the_cpu_it_leaves_an_open_gpu_alone(emulator, read_on_the_gpu):
    x = np.arange(20.0).reshape(10, 2)
    px.Dataset(x, device="cuda")
    emulator.calls.clear()
    settings = {"population_size": 5, "generations": 1, "init_depth": (2, 2), "random_state": 0}
    SymbolicRegressor(device="cpu", **settings).fit(x, x[:, 0])
    assert not emulator.calls["cuLaunchKernel"]
