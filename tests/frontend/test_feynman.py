"""The 100 formulas of Udrescu and Tegmark's AI Feynman, against NumPy."""

import numpy as np
import pytest
import sympy

from benchmarks import feynman

SYMPY = {"ln": sympy.log, "arcsin": sympy.asin}


@pytest.mark.parametrize("as_sympy", [False, True], ids=["text", "sympy"])
def test_all_match_numpy(corpus, as_sympy, dtype, evaluate):
    laws = feynman.laws(corpus)
    assert len(laws) == 100
    rng, epsilon = np.random.default_rng(0), np.finfo(dtype).eps
    for law in laws:
        data = {name: column.astype(dtype) for name, column in law.sample(70, rng).items()}
        wide = {name: column.astype(np.longdouble) for name, column in data.items()}
        expected = law.by_numpy(wide)
        # Where terms cancel, the result is only as good as its sensitivity to each input.
        sensitivity = sum(
            abs(law.by_numpy(wide | {name: wide[name] * (1 + 1e-9)}) - expected) / 1e-9
            for name in wide
        )
        formula = law.formula
        if as_sympy:
            formula = sympy.parse_expr(formula, SYMPY | {name: sympy.Symbol(name) for name in data})
        errors = abs(evaluate(formula, data) - expected) / (epsilon * (abs(expected) + sensitivity))
        assert errors.max() < 16, law.name
