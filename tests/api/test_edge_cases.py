"""Formulas that other evaluators are known to have got wrong."""

from math import inf, nan

import numpy as np
import pytest
from sympy import (
    And,
    Eq,
    Float,
    Heaviside,
    Max,
    Min,
    Mod,
    Piecewise,
    Rational,
    Symbol,
    acot,
    diff,
    exp,
    log,
    sign,
    sin,
    sinc,
    sqrt,
    symbols,
    zeta,
)

import ptxexpr as px

x, y, z = symbols("x y z")

# A formula, its columns, and its float64 values. Columns of integers are passed as integers.
CASES = {
    "constant-keeps-length": (diff(7 * x + 2, x), {"x": [1.0, -2.0, nan]}, [7.0, 7.0, 7.0]),
    "piecewise-bad-unused-branch": (
        Piecewise((5, Eq(x, 0)), (log(x) / x, x > 0), (sqrt(-x), True)),
        {"x": [-9.0, 0.0, 2.0]},
        [3.0, 5.0, 0.34657359027997264],
    ),
    "piecewise-three-way-and": (
        Piecewise((x + y + z, And(x > 0, y < 2, z >= 3)), (-1, True)),
        {"x": [1.0, -1.0, 1.0, 1.0], "y": [1.0, 1.0, 2.0, 1.0], "z": [3.0, 3.0, 3.0, 2.5]},
        [5.0, -1.0, -1.0, -1.0],
    ),
    "piecewise-no-default": (
        Piecewise((1, x < -1), (2, x > 1)),
        {"x": [-2.0, 0.0, 3.0, nan]},
        [1.0, nan, 2.0, nan],
    ),
    "clamp-with-constants": (
        Min(Max(x, -1), 2),
        {"x": [-5.0, 0.5, 9.0, inf]},
        [-1.0, 0.5, 2.0, 2.0],
    ),
    "max-propagates-nan": (
        Max(x, y, z),
        {"x": [nan, 1.0, 1.0, 1.0], "y": [2.0, nan, 2.0, 2.0], "z": [3.0, 3.0, nan, 3.0]},
        [nan, nan, nan, 3.0],
    ),
    "mod-takes-divisor-sign": (
        Mod(x, y),
        {"x": [7, -7, 7, -7, -6], "y": [3, 3, -3, -3, 3]},
        [1.0, 2.0, -2.0, -1.0, 0.0],
    ),
    "mod-is-exact": (
        Mod(x, y),
        {"x": [7.0, 1.0, 1.1805916207174113e21, -1.1805916207174113e21], "y": [5.5, 0.1, 7.0, 7.0]},
        [1.5, 0.09999999999999995, 2.0, 5.0],
    ),
    "mod-by-zero": (Mod(x, y), {"x": [4, 0, 9], "y": [0, 0, 4]}, [nan, nan, 1.0]),
    "negative-base-rational-power": (
        x ** Rational(1, 3),
        {"x": [27.0, 0.0, -27.0]},
        [3.0, 0.0, nan],
    ),
    "cbrt-in-text": ("cbrt(x)", {"x": [64.0, 0.0, -64.0]}, [4.0, 0.0, -4.0]),
    "negative-base-whole-float-exponent": (
        x**y,
        {"x": [-3.0, -3.0, -2.0, -3.0, 0.0], "y": [2.0, 3.0, -2.0, 0.5, 0.0]},
        [9.0, -27.0, 0.25, nan, 1.0],
    ),
    "integer-beyond-int64": (
        sqrt(10**24 * x**2 + 9) / 10**12 + log(10**30),
        {"x": [0.0, 2.0, -0.5]},
        [69.07755278982437, 71.07755278982137, 69.57755278982137],
    ),
    "float-needs-17-digits": (
        x - Float(1 + 2.0**-52),
        {"x": [1.0, 1.0000000000000002]},
        [-2.220446049250313e-16, 0.0],
    ),
    "complex-infinity": ((x + 2) / 0, {"x": [1.0, -4.0]}, [nan, nan]),
    "imaginary-unit-from-folding": (x + log(-2), {"x": [1.0, -3.0]}, [nan, nan]),
    "sinc-unnormalised": (
        sinc(x),
        {"x": [0.0, 2.0, -0.5, 7.888609052210118e-31]},
        [1.0, 0.45464871341284085, 0.958851077208406, 1.0],
    ),
    "heaviside-at-zero": (
        Heaviside(x) + 10 * Heaviside(x, 1) + 100 * Heaviside(x, 0),
        {"x": [-1.0, 0.0, -0.0, 2.0, nan]},
        [0.0, 10.5, 10.5, 111.0, nan],
    ),
    "sign-of-zero-and-nan": (
        sign(x),
        {"x": [-3.0, 0.0, -0.0, inf, nan]},
        [-1.0, 0.0, 0.0, 1.0, nan],
    ),
    "acot-zero-and-negative": (
        acot(x),
        {"x": [-2.0, 0.0, -0.0, 2.0, inf]},
        [-0.4636476090008061, 1.5707963267948966, 1.5707963267948966, 0.4636476090008061, 0.0],
    ),
    "large-argument-trig": (
        sin(x),
        {"x": [355.0, 1048576.0, 3.777893186295716e22, inf]},
        [-3.014435335948845e-05, 0.3304931400217347, 0.9357378532015473, nan],
    ),
    "logistic-overflow": (
        1 / (1 + exp(-x)),
        {"x": [-1000.0, 0.0, 1000.0, -inf]},
        [0.0, 0.5, 1.0, 0.0],
    ),
    "columns-named-E-I-S-N": (
        "E*I + S/N",
        {"E": [2.0, 10.0], "I": [3.0, 0.5], "S": [1.0, -1.0], "N": [4.0, 8.0]},
        [6.25, 4.875],
    ),
    "column-named-lambda": (
        "lambda*exp(-lambda*x)",
        {"lambda": [2.0, 0.5], "x": [1.0, 4.0]},
        [0.2706705664732254, 0.06766764161830635],
    ),
    "names-that-are-not-identifiers": (
        Symbol("\\omega_{0}") ** 2 - Symbol("flow rate (m/s)"),
        {"\\omega_{0}": [2.0, 3.0], "flow rate (m/s)": [5.0, -1.0]},
        [-1.0, 10.0],
    ),
    "x1-x2-x10": (
        "x1 + 10*x2 + 100*x10",
        {"x10": [3.0, 6.0], "x2": [2.0, 5.0], "x1": [1.0, 4.0]},
        [321.0, 654.0],
    ),
    "two-symbols-one-name": (3 * Symbol("x", positive=True) - x, {"x": [1.0, 4.0]}, [2.0, 8.0]),
    "caret-is-power": ("-x^2 + 2*y^3 + 1", {"x": [2.0, -1.5], "y": [3.0, 0.5]}, [51.0, -1.0]),
    "comparison-used-as-number": (
        "(x > 0.25) - 2*y",
        {"x": [1.0, 0.25, -2.0], "y": [3.0, 3.0, 1.0]},
        [-5.0, -6.0, -2.0],
    ),
    "lowercase-min-max-ceil": (
        "min(12.0, ceil(max(0.5*x + -1.25, 2.5 - y)) + -0.25)",
        {"x": [1.0, 40.0, -3.0], "y": [0.5, 0.0, 9.0]},
        [1.75, 12.0, -2.25],
    ),
}
INEXACT_IN_FLOAT32 = {"mod-is-exact", "float-needs-17-digits"}


@pytest.mark.parametrize(
    ("name", "precision"),
    [(name, "float64") for name in CASES]
    + [(name, "float32") for name in CASES if name not in INEXACT_IN_FLOAT32],
)
def test_edge_case(name, precision, evaluate):
    formula, columns, expected = CASES[name]
    data = {key: np.array(values) for key, values in columns.items()}
    data = {key: a.astype(precision) if a.dtype.kind == "f" else a for key, a in data.items()}
    result = evaluate(formula, data, dtype=precision)
    assert (result.dtype, result.shape) == (precision, (len(expected),))
    np.testing.assert_allclose(result, expected, rtol=4 * np.finfo(precision).eps, atol=0)


@pytest.mark.parametrize(
    ("formula", "cause"),
    [(zeta(x), "zeta"), (x + Symbol("speed"), "speed")],
)
def test_clear_refusal(formula, cause, evaluate):
    with pytest.raises(px.PtxExprError, match=cause):
        evaluate(formula, {"x": np.array([1.0, 2.0])})
