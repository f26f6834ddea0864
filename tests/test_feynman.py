"""The 100 formulas of Udrescu and Tegmark's AI Feynman, against NumPy."""

import csv

import numpy as np
import pytest
import sympy

NUMPY = {name: getattr(np, name) for name in ["exp", "sqrt", "sin", "cos", "tanh", "arcsin", "pi"]}
SYMPY = {"ln": sympy.log, "arcsin": sympy.asin}


@pytest.mark.parametrize("as_sympy", [False, True], ids=["text", "sympy"])
def test_all_match_numpy(corpus, as_sympy, dtype, evaluate):
    with open(corpus / "FeynmanEquations.csv", encoding="utf-8-sig", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["Formula"]]
    assert len(rows) == 100
    rng, epsilon = np.random.default_rng(0), np.finfo(dtype).eps
    for row in rows:
        data = {
            name: rng.uniform(float(row[f"v{i}_low"]), float(row[f"v{i}_high"]), 70).astype(dtype)
            for i in range(1, 11)
            if (name := row[f"v{i}_name"])
        }

        def by_numpy(columns, text=row["Formula"]):
            return eval(text, {"__builtins__": {}, "ln": np.log, **NUMPY}, columns)

        wide = {name: column.astype(np.longdouble) for name, column in data.items()}
        expected = by_numpy(wide)
        # Where terms cancel, the result is only as good as its sensitivity to each input.
        sensitivity = sum(
            abs(by_numpy(wide | {name: wide[name] * (1 + 1e-9)}) - expected) / 1e-9 for name in wide
        )
        formula = row["Formula"]
        if as_sympy:
            formula = sympy.parse_expr(formula, SYMPY | {name: sympy.Symbol(name) for name in data})
        errors = abs(evaluate(formula, data) - expected) / (epsilon * (abs(expected) + sensitivity))
        assert errors.max() < 16, row["Filename"]
