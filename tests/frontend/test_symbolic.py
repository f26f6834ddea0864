"""Sympy expressions, against sympy's own `evalf`."""

import numpy as np
import pytest
import sympy as sp
from sympy.codegen import cfunctions

import ptxexpr as px
from ptxexpr.ops.registry import SYMPY_CONSTANTS

x, y = sp.symbols("x y")
POINTS = [(0.25, 3.0), (1.5, -0.5), (-2.5, 2.0), (3.0, 3.0)]
DATA = dict(zip((x, y), np.transpose(POINTS), strict=True))

UNARY = """sqrt cbrt exp log sin cos tan cot sec csc sinc asin acos atan acot asec acsc sinh cosh
tanh coth sech csch asinh acosh atanh acoth asech acsch erf erfc gamma loggamma Abs sign floor
ceiling frac Heaviside re im"""
EXPRESSIONS = [
    *(getattr(sp, name)(x) for name in UNARY.split()),
    *(getattr(cfunctions, name)(x) for name in ["expm1", "exp2", "log1p", "log2", "log10"]),
    *(f(x, y) for f in (sp.atan2, sp.Mod, sp.Min, sp.Max, sp.Pow, cfunctions.hypot)),
    *(f(x, y) for f in (sp.Lt, sp.Le, sp.Gt, sp.Ge, sp.Eq, sp.Ne)),
    *(f(x > 0, y > 0, x > y) for f in (sp.And, sp.Or, sp.Xor, sp.ITE, sp.Nand)),
    *(x + getattr(sp, name) for name in SYMPY_CONSTANTS if name not in ("true", "false", "zoo")),
    sp.Piecewise((x, (x > 1) & (y > 0)), (y, x > 0), (-1, True)),
    sp.Max(x, y, 2),
    sp.real_root(x, 3),
    sp.log(y**2, 3),
    sp.log(x**2) * sp.log(y**2) / (x * sp.log(10) * sp.log(2)),
    sp.log(x**2) / sp.log(10) ** 2,
    sp.log(3) / sp.log(y**2),
    x / y - 3 * x / (7 * y**2) + 1 / (x * y) - x ** sp.Rational(-3, 1) + 2**-x,
    y / sp.sqrt(x) + y * x**-1.5 + y / sp.cbrt(x),
    x - sp.oo,
    x * sp.Rational(10**400 + 1, 3 * 10**400),
    sp.true,
    sp.Integer(3),
    sp.Add(x, x, 1, 2, evaluate=False),
    sp.Mul(2, 3, x, sp.Pow(4, -1, evaluate=False), sp.Rational(1, 3), evaluate=False),
    sp.Pow(sp.Pow(x, 2, evaluate=False), sp.S.Half, evaluate=False),
    sp.log(y**2, 10, evaluate=False),
    sp.sin(sp.pi / 6, evaluate=False) * x,
    sp.UnevaluatedExpr(x + 1) * y,
    sp.parse_expr("(x - 1)/(y + 2)/3 - -x", evaluate=False),
]


def expected(expr, point):
    exact = expr.doit().subs(dict(zip((x, y), map(sp.Rational, point), strict=True)))
    if isinstance(exact, sp.logic.boolalg.BooleanAtom):
        return float(bool(exact))
    number = exact.evalf(30)
    return float(number) if number.is_extended_real else np.nan


@pytest.mark.parametrize("expr", EXPRESSIONS, ids=lambda expr: str(expr)[:40])
def test_expression(expr):
    result = px.evaluate(expr, DATA, device="cpu")
    np.testing.assert_allclose(result, [expected(expr, point) for point in POINTS], rtol=2e-15)


def test_a_quotient_is_one_correctly_rounded_division(dtype, evaluate):
    a, b = np.random.default_rng(0).uniform(1, 100, (2, 500)).astype(dtype)
    np.testing.assert_array_equal(evaluate(x / y, {"x": a, "y": b}), a / b)
    np.testing.assert_array_equal(evaluate(x / 49, a), a / 49)


def test_a_fraction_does_not_overflow_on_the_way():
    result = px.evaluate(sp.Rational(999_999, 10**6) * x, np.float32([3e38]))
    np.testing.assert_allclose(result, 0.999999 * 3e38, rtol=2e-7)


def test_a_long_float_is_rounded_once():
    assert px.evaluate(sp.pi.evalf(50) * x, np.ones(1)) == np.pi


@pytest.mark.parametrize("value", [0.0, -0.1, 5e-324, -3.3e-310, 1.7e308, "1e-400", "-1e400"])
def test_a_float_of_any_size(value):
    assert px.evaluate(sp.Float(value), np.ones(1), device="cpu") == float(value)


def test_a_mistake_leaves_the_other_formulas_as_they_are():
    formulas = [2.5 * x, 1.5 * x + sp.hankel1(0, y), sp.Dummy("x") + 1, 0.5 - y / x]
    population, (a, b) = px.Population(formulas, errors="nan"), DATA.values()
    result = px.evaluate(population, DATA, device="cpu")
    np.testing.assert_array_equal(result, [2.5 * a, a * np.nan, a * np.nan, 0.5 - b / a])


def test_a_plain_number_is_a_formula():
    assert px.evaluate(2.5, np.zeros((3, 2))).tolist() == [2.5] * 3


@pytest.mark.parametrize(
    ("expr", "message"),
    [
        (sp.hankel1(0, x), "hankel1"),
        (sp.Function("sin")(x), "sin; it is an undefined function"),
        (sp.Integral(sp.sin(x), x), r"Integral; call \.doit\(\)"),
        (sp.Poly(x + 1), r"as_expr"),
        (sp.ImmutableMatrix([x]), "Matrix"),
        (sp.Dummy("x") + x, "Dummy"),
        (sp.Dummy("x") - sp.Dummy("x"), "Dummy"),
        (sp.sin, "not a FunctionClass"),
        (None, "not a NoneType"),
        (b"x", "not a bytes"),
    ],
)
def test_refusal(expr, message):
    with pytest.raises(px.PtxExprError, match=message):
        px.evaluate(expr, DATA)
