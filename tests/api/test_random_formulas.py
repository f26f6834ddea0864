"""Seeded random formulas, against NumPy."""

import random

import numpy as np
import pytest
import sympy

from benchmarks import workloads

# Operators that round correctly, so that NumPy's result is owed to the last bit.
EXACT = {
    "({} + {})": np.add,
    "({} - {})": np.subtract,
    "({} * {})": np.multiply,
    "({} / {})": np.divide,
    "({} % {})": np.mod,
    "(-{})": np.negative,
    "({})**2": np.square,
    "sqrt({})": np.sqrt,
    "abs({})": np.abs,
    "floor({})": np.floor,
    "sign({})": np.sign,
    "(max({}, {}) + 0)": lambda a, b: np.maximum(a, b) + 0,
    "({} < {})": lambda a, b: (a < b).astype(a.dtype),
    "where({}, {}, {})": lambda a, b, c: np.where(a != 0, b, c),
}


@pytest.mark.parametrize("seed", range(20))
def test_exact_operators_with_sharing(seed, dtype, evaluate):
    rng = random.Random(seed)
    table = np.random.default_rng(seed).normal(0, 3, (rng.randrange(1, 300), 4)).astype(dtype)
    table[:: rng.randrange(5, 30), 0] = rng.choice([0.0, -0.0, np.inf, np.nan])
    pool = [(f"x{i}", table[:, i]) for i in range(4)]
    pool.append(("k", np.full(len(table), 0.3, dtype)))
    for _ in range(40):
        template, function = rng.choice(list(EXACT.items()))
        operands = [rng.choice([each for each in pool if len(each[0]) < 300])]
        for _ in range(template.count("{}") - 1):
            literal = rng.choice([1.0, -1.0, 2.0, 0.1, 3.0])
            constant = repr(literal), np.full(len(table), literal, dtype)
            operands.append(
                constant if rng.random() < 0.2 and "where" not in template else rng.choice(pool)
            )
        texts, values = zip(*operands, strict=True)
        with np.errstate(all="ignore"):
            pool.append((template.format(*texts), function(*values)))
    for text, expected in pool[-3:]:
        np.testing.assert_array_equal(evaluate(text, table, params={"k": 0.3}), expected, text)


def with_error_bound(tree, table, epsilon):
    """A tree's value in long double, and a first-order bound on its error under the contract."""
    op, *children = tree
    if op in ("x", "c"):
        value = workloads.reference(tree, table.astype(np.longdouble))
        return value, epsilon * abs(value) * (op == "c")
    (a, da), *rest = (with_error_bound(child, table, epsilon) for child in children)
    if not rest:
        value = workloads.UNARY[op](a)
        slope = {"exp": value, "log": 1 / a, "sqrt": 0.5 / value}.get(op, 1)
        return value, abs(slope) * da + 4 * epsilon * abs(value)
    [(b, db)] = rest
    value = workloads.BINARY[op](a, b)
    inherited = {"mul": abs(b) * da + abs(a) * db, "div": (da + abs(value) * db) / abs(b)}
    return value, inherited.get(op, da + db) + epsilon * abs(value)


def to_sympy(tree):
    op, *children = tree
    if op in ("x", "c"):
        return sympy.Symbol(f"x{children[0]}") if op == "x" else sympy.Float(children[0])
    a, *b = map(to_sympy, children)
    with sympy.evaluate(False):
        if op in workloads.UNARY:
            return getattr(sympy, op)(a)
        if op in ("sub", "div"):
            b = [sympy.Mul(-1, *b) if op == "sub" else sympy.Pow(*b, -1)]
        return (sympy.Add if op in ("add", "sub") else sympy.Mul)(a, *b)


@pytest.mark.parametrize("form", [workloads.text, to_sympy])
@pytest.mark.parametrize("seed", range(20))
def test_formulas_like_a_search_makes(seed, form, dtype, evaluate):
    [tree] = workloads.population(1, seed)
    table, _ = workloads.table(101, dtype, seed)
    with np.errstate(all="ignore"):
        expected, bound = with_error_bound(tree, table, np.finfo(dtype).eps)
    # A first-order bound says nothing where it is not small.
    rows = bound <= 1e-2 * abs(expected)
    assert rows.mean() > 0.5
    assert (abs(evaluate(form(tree), table) - expected)[rows] <= bound[rows]).all()
