"""The 100 formulas of Udrescu and Tegmark's AI Feynman, against NumPy."""

import numpy as np
import pytest
import sympy

from benchmarks.laws import feynman

SYMPY = {"ln": sympy.log, "arcsin": sympy.asin}
NUMPY = {name: getattr(np, name) for name in ["exp", "sqrt", "sin", "cos", "tanh", "arcsin", "pi"]}


def by_numpy(law, columns):
    return eval(law.formula, {"__builtins__": {}, "ln": np.log, **NUMPY}, columns)


@pytest.mark.parametrize("as_sympy", [False, True], ids=["text", "sympy"])
def test_all_match_numpy(corpus, as_sympy, dtype, evaluate):
    laws = list(feynman(corpus / "FeynmanEquations.csv"))
    assert len(laws) == 100
    rng, epsilon = np.random.default_rng(0), np.finfo(dtype).eps
    for law in laws:
        data = {name: rng.uniform(*ends, 70).astype(dtype) for name, ends in law.ranges.items()}
        wide = {name: column.astype(np.longdouble) for name, column in data.items()}
        expected = by_numpy(law, wide)
        # Where terms cancel, the result is only as good as its sensitivity to each input.
        sensitivity = sum(
            abs(by_numpy(law, wide | {name: wide[name] * (1 + 1e-9)}) - expected) / 1e-9
            for name in wide
        )
        formula = law.formula
        if as_sympy:
            formula = sympy.parse_expr(formula, SYMPY | {name: sympy.Symbol(name) for name in data})
        errors = abs(evaluate(formula, data) - expected) / (epsilon * (abs(expected) + sensitivity))
        assert errors.max() < 16, law.name
