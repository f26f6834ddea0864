"""The simplifier, the sparse regressions and the prices of numbers."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ptxexpr as px
from ptxexpr.search import numbers, stepwise, texts
from ptxexpr.search.expressions import nodes
from ptxexpr.search.problem import DEFAULT_OPERATORS, Language, Problem
from ptxexpr.search.simplify import Simplifier
from ptxexpr.search.smoothing import smoothed

RNG = np.random.default_rng(0)
X = np.column_stack([RNG.uniform(0.5, 2, (40, 2)), RNG.uniform(-2, 2, 40)])  # only z is signed


def setting(operators=DEFAULT_OPERATORS):
    problem = Problem(X, X[:, 0], None, ("x", "y", "z"), operators, None, 30, "mse", None)
    language = Language.of(problem)
    return problem, language, Simplifier(language.operators, X)


@pytest.mark.parametrize(
    "operators",
    [DEFAULT_OPERATORS, ("+", "*", "pow", "neg", "sin", "tanh"), ("add", "mul", "div", "sqrt")],
)
def test_every_form_of_a_random_tree_has_its_values(operators):
    _, language, simplifier = setting(operators)
    trees, forms = language.operators.decode(language.trees.random(1500, seed=0)), []
    for tree in trees:
        forms += [
            (tree, form) for form in [simplifier.shorter(tree), *simplifier.equivalents(tree)]
        ]
    old, new = (
        language.trees.read(language.operators.encode(each)) for each in zip(*forms, strict=True)
    )
    expected, found = (px.evaluate(each, X, device="cpu") for each in (old, new))
    with np.errstate(all="ignore"):
        nudged = px.evaluate(old, X * (1 + 1e-13), device="cpu")
        is_stable = abs(nudged - expected) < 1e-10 * abs(expected)
    is_stable &= is_stable.all(axis=1, keepdims=True) & (abs(expected) > 1e-9)
    assert is_stable.mean() > 0.5 and len(forms) > 2 * len(trees)
    assert_allclose(found[is_stable], expected[is_stable], rtol=1e-6)


@pytest.mark.parametrize(
    ("text", "simple"),
    [
        ("x*y/x + y", "2*y"),
        ("2.5*(x*4.0) - 3.0*x", "7*x"),
        ("exp(2*log(x))*exp(y)/exp(y)", "x**2"),
        ("x*z + y*z", "z*(x + y)"),
        ("0.3*x + 0.3*y", "0.3*(x + y)"),
        ("sqrt(x*x*y)", "x*sqrt(y)"),
        ("sqrt(z*z)", "sqrt(z**2)"),
        ("sin(z + pi/2) - cos(-z) + x", "x"),
        ("x/(4*pi)", "(1/(4*pi))*x"),
        ("exp(-x)", "1/exp(x)"),
    ],
)
def test_what_simplifies(text, simple):
    problem, language, simplifier = setting()
    [expression] = texts.read(problem, simplifier, [text])
    assert texts.write(problem, language.operators, simplifier.simplified(expression)) == simple


def test_a_guess_is_rewritten_in_the_operators_that_there_are():
    problem, _, simplifier = setting(("add", "mul"))
    [expression] = texts.read(problem, simplifier, ["x**3 - y"])
    assert {node[0] for node in nodes(expression) if type(node) is tuple} == {"add", "mul"}
    with pytest.raises(px.PtxExprError, match="guess 1 cannot be written"):
        texts.read(problem, simplifier, ["x", "x/y"])


def test_stepwise_regression_finds_the_few_columns_and_their_least_squares():
    features, scales = RNG.normal(size=(500, 60)), RNG.uniform(1, 3, (2, 60))
    truths, features = [[7, 99, 300], [4, 5]], stepwise.unit(features)[0].astype("f4")
    targets = scales * [1 + features[each].sum(axis=0) for each in truths] + RNG.normal(
        0, 1e-3, (2, 60)
    )
    chosen = stepwise.forward(features, 1.0, scales, targets, scales[:, None], 6)
    columns = np.concatenate([scales[:, None], features[chosen] * scales[:, None]], axis=1)
    sizes = np.tile([0.0] + [1] * 6, (2, 1))
    solution = stepwise.backward(
        stepwise.Solution.of(columns, targets), sizes, np.full(2, 9), np.ones(2)
    )
    for at, truth in enumerate(truths):
        kept = solution.values[at] != 0
        assert sorted(chosen[at, kept[1:]]) == truth
        assert_allclose(
            solution.values[at, kept], np.linalg.lstsq(columns[at, kept].T, targets[at])[0]
        )


def test_smoothing_is_nearer_to_the_law_than_any_of_its_formulas():
    x = RNG.uniform(0, 2, 5000)
    law, rivals = np.exp(x), np.array([1 + 1.5 * x**power for power in np.linspace(0.5, 4, 15)])
    y, error, terms = smoothed(
        np.vstack([rivals, x * np.nan]), law + RNG.normal(0, 0.1, 5000), 1 + 0 * x
    )
    assert error == pytest.approx(0.01, rel=0.06) and 2 < terms < 9
    assert np.std(y - law) < 0.01 < min(np.std(rivals - law, axis=1))


@pytest.mark.parametrize(
    ("estimate", "error", "expected"),
    [
        (0.3702, 3e-4, 0.37),
        (0.3712, 5e-5, 0.3712),
        (-0.33329, 1e-4, -1 / 3),
        (6.283187, 2e-6, 2 * math.pi),
        (0.002, 1e-3, 0),
        (1.002, 1e-3, 1),
        (6.67431e-11, 1e-16, 6.6743e-11),
    ],
)
def test_a_constant_gets_the_digits_that_its_error_warrants(estimate, error, expected):
    assert numbers.simplest(estimate, error, 1)[0] == expected
