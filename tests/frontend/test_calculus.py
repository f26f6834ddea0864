"""Derivatives, sums, orthogonal polynomials and complex values in sympy, against mpmath."""

import mpmath
import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose, assert_array_equal

import ptxexpr as px
from ptxexpr.frontend.orthogonal import FAMILIES
from ptxexpr.frontend.sympy_rules import CLASSES

x, y, k, n = sp.symbols("x y k n")
M = sp.MatrixSymbol("M", 2, 2)
I = sp.I  # noqa: E741
POINTS = np.array([-2.3, -0.9, 0.35, 0.8, 1.7])


def evaluate(expr, points=POINTS, **others):
    return px.evaluate(expr, {"x": points, **others}, device="cpu")


def by_mpmath(function, points=POINTS):
    with mpmath.workdps(40):
        values = [mpmath.mpmathify(function(mpmath.mpf(float(point)))) for point in points]
        return np.array([float(v.real) if abs(v.imag) < 1e-25 else np.nan for v in values])


def calls():
    """Yield a call of each supported function, on arguments that depend on x."""
    inner = x**2 / 3 + x / 5
    for op, kinds in CLASSES.items():
        for kind in kinds:
            if not (isinstance(kind, type) and issubclass(kind, sp.Expr)) or kind in (
                sp.Add,
                sp.Mul,
            ):
                continue
            if kind is sp.polygamma or op.name.startswith("bessel"):
                yield kind(1, inner)
            else:
                yield kind(*[inner, x + 3, x][: op.arity - (op.default is not None)])
    yield from (sp.arg(inner), sp.conjugate(inner), sp.DiracDelta(inner), sp.Abs(x + I * x**2))
    yield from (sp.sign(x - 1) * x, sp.Piecewise((x**3, x > 0), (sp.floor(2 * x) * x, True)))


@pytest.mark.parametrize("expr", list(calls()), ids=lambda expr: type(expr).__name__)
def test_every_function_is_closed_under_diff(expr):
    """Each derivative is compared with a difference quotient of the one before."""
    step, lower = 1e-6, expr
    for _ in range(1 if type(expr).__name__ in ("minimum", "maximum") else 2):  # sympy garbles more
        slope = (evaluate(lower, POINTS + step) - evaluate(lower, POINTS - step)) / (2 * step)
        known = np.isfinite(slope)
        assert known.any()
        for derivative in sp.Derivative(lower, x), lower.diff(x):
            assert_allclose(evaluate(derivative)[known], slope[known], rtol=1e-6, atol=1e-7)
        lower = derivative


def test_a_derivative_is_by_a_real_variable():
    assert evaluate(sp.Derivative(x * sp.Abs(x), x), np.array([-2.0, 0, 3])).tolist() == [4, 0, 6]
    mixed = sp.Derivative(sp.sin(x * y), x, (y, 2))
    assert_allclose(evaluate(mixed, y=0.5), sp.lambdify((x, y), mixed.doit())(POINTS, 0.5))
    assert_allclose(evaluate(sp.Subs(sp.Derivative(y**3, y), y, 2 * x)), 12 * POINTS**2)


def test_dirac_delta_is_zero_away_from_zero():
    points = np.array([-np.inf, -5e-324, 0, 2, np.nan])
    for expr in sp.DiracDelta(x), sp.DiracDelta(x, 2):
        assert_array_equal(evaluate(expr, points), [0, 0, np.nan, 0, np.nan])


@pytest.mark.parametrize(
    "expr",
    [
        sp.Sum(x**k / sp.factorial(k), (k, 0, 20)),
        sp.Sum(sp.sin(k * x) / n, (k, 1, n), (n, 1, 4)),
        sp.Sum(k * sp.Sum(x**k, (k, 0, k)), (k, 1, 3)),
        sp.Sum(sp.Derivative(x**k, x), (k, 1, 3)),
        sp.Derivative(sp.Product(x - k, (k, 1, 4)), x),
        sp.Sum(k**2, (k, x, x + 3)),
        sp.Sum(x * k, (k, 1, 0)) + sp.Product(x * k, (k, 1, 0)),
        sp.Sum(x * k, (k, 5, 1)) + sp.Product(x * k, (k, 5, 1)),
    ],
    ids=str,
)
def test_sums_and_products(expr):
    assert_allclose(evaluate(expr), by_mpmath(sp.lambdify(x, expr.doit(), "mpmath")), rtol=1e-13)


def test_a_sum_has_no_pole_where_its_closed_form_does():
    assert evaluate(sp.Sum(x**k, (k, 0, 499)), np.ones(1)) == 500


def test_a_limit_may_be_data_if_the_sum_has_a_closed_form():
    assert evaluate(sp.Sum(k**2, (k, 1, x)), np.array([3.0, 4])).tolist() == [14, 30]


@pytest.mark.parametrize("term", [x**k, k * x**k, sp.exp(x * k)])
def test_a_closed_form_that_could_cancel_is_refused(term):
    with pytest.raises(px.PtxExprError, match="polynomial in its limits"):
        evaluate(sp.Sum(term, (k, 0, n)), POINTS, n=4)


def test_indexed_symbols_are_names():
    c, matrix = sp.IndexedBase("c"), sp.MatrixSymbol("M", 2, 2)
    model = sp.Sum(c[k] * x**k, (k, 0, 1)) + sp.Derivative(matrix[0, 1] * c[2] ** 2, c[2])
    values = {"c[0]": 1, c[1]: 2, "c[2]": 3, "M[0, 1]": 4}
    assert_allclose(px.evaluate(model, {"x": POINTS}, params=values), 25 + 2 * POINTS)


def hermite_prob(degree, point):
    return mpmath.hermite(degree, point / mpmath.sqrt(2)) / mpmath.sqrt(2) ** degree


POLYNOMIALS = [
    (sp.chebyshevt, (), mpmath.chebyt),
    (sp.chebyshevu, (), mpmath.chebyu),
    (sp.legendre, (), mpmath.legendre),
    (sp.gegenbauer, (0.75,), mpmath.gegenbauer),
    (sp.jacobi, (0.5, -0.25), mpmath.jacobi),
    (sp.hermite, (), mpmath.hermite),
    (sp.hermite_prob, (), hermite_prob),
    (sp.laguerre, (), lambda degree, point: mpmath.laguerre(degree, 0, point)),
    (sp.assoc_laguerre, (1.5,), mpmath.laguerre),
]


@pytest.mark.parametrize(("family", "parameters", "reference"), POLYNOMIALS)
@pytest.mark.parametrize("degree", [0, 1, 2, 60])
def test_orthogonal_polynomials(family, parameters, reference, degree):
    def exact(point):
        return reference(degree, *parameters, point)

    points = np.array([-1 + 2**-50, -0.93, 0.31, 0.99, 1 - 2**-50, 7.5])
    expr = family(degree, *parameters, x, evaluate=False)
    assert_allclose(evaluate(expr, points), by_mpmath(exact, points), rtol=2e-12, atol=1e-29)
    slopes = by_mpmath(lambda point: mpmath.diff(exact, point), points)
    assert_allclose(evaluate(sp.Derivative(expr, x), points), slopes, rtol=2e-12, atol=1e-30)
    modulus = sp.Abs(family(degree, *parameters, x + I, evaluate=False), evaluate=False)
    assert_allclose(evaluate(modulus), by_mpmath(lambda point: abs(exact(point + 1j))), rtol=1e-12)


@pytest.mark.parametrize("degree", [2, 6, 7, 30])
def test_jacobi_where_its_usual_recurrence_has_poles(degree):
    def exact(a, b, at):
        a, b, at = map(sp.Rational, (a, b, at))
        return sum(
            sp.binomial(degree + a, degree - s) * sp.binomial(degree + b, s) / 2**degree
            * (at - 1) ** s * (at + 1) ** (degree - s)
            for s in range(degree + 1)
        )  # fmt: skip

    cases = [(-1, -1), (-3, 1), (-2.5, -1.5), (-4.75, -4.5), (0.5, 2)] + [(-20, 3)] * (degree < 7)
    for a, b in cases:
        expected = [float(exact(a, b, at)) for at in POINTS]
        calls = [sp.jacobi(degree, *pair, x, evaluate=False) for pair in ((a, b), (k, n))]
        calls.append(sp.re(sp.jacobi(degree, k, n, x + I * y, evaluate=False), evaluate=False))
        assert_allclose(evaluate(calls, k=a, n=b, y=0), [expected] * 3, rtol=1e-11)


def test_every_family_is_tested():
    assert {kind.__name__ for kind in FAMILIES} == {row[0].__name__ for row in POLYNOMIALS}


@pytest.mark.parametrize(("degree", "order"), [(3, 0), (5, 3), (40, 2), (6, -3), (2, 3)])
def test_associated_legendre(degree, order):
    points = np.array([-0.6, 0.35, 0.9])
    result = evaluate(sp.assoc_legendre(degree, order, x, evaluate=False), points)
    assert_allclose(result, by_mpmath(lambda v: mpmath.legenp(degree, order, v), points), 1e-12)


def test_a_series_of_polynomials_is_not_multiplied_out(evaluate):
    points, weights = np.float32([-0.97, 0.2, 0.99]), 1 / np.arange(1, 42)
    result = evaluate(sp.Sum(sp.legendre(k, x) / (k + 1), (k, 0, 40)), points)
    assert_allclose(result, np.polynomial.legendre.legval(points.astype(float), weights), 1e-5)


ELEMENTARY = """sqrt exp log sin cos tan cot sec csc sinc sinh cosh tanh coth sech csch asin acos
atan acot asec acsc asinh acosh atanh acoth asech acsch sign conjugate"""
# Every quadrant, both sides of each branch point on both axes, and a point near 0.
PLANE = [complex(a, b) for a in (-2.5, -0.5, 0, 0.3, 1.5) for b in (-3, -0.4, 0, 0.7, 2) if a or b]
PLANE.append(1e-9 - 2e-9j)


@pytest.mark.parametrize(
    "function",
    [
        *(getattr(sp, name) for name in ELEMENTARY.split()),
        *(lambda z, power=power: z**power for power in (-3, 5, sp.S(-3) / 2, sp.S(1) / 3, 1.7)),
        lambda z: z**z,
        lambda z: (z - 4) / (2 * z + 3 * I),
        lambda z: sp.Piecewise(
            (z, sp.re(z) > 0), (sp.floor(sp.Abs(z)) * I, sp.Ne(z, 2 * I)), (1, True)
        ),
    ],
    ids=lambda function: str(function(x))[:20],
)
def test_complex_functions(function):
    def exact(z):
        return complex(function(sp.Rational(z.real) + I * sp.Rational(z.imag)).evalf(30))

    with sp.evaluate(False):
        value = function(x + I * y)
        parts = [part(value) for part in (sp.re, sp.im, sp.Abs)]
    re, im, modulus = evaluate(parts, np.real(PLANE), y=np.imag(PLANE))
    expected = np.array([exact(z) for z in PLANE])
    assert_allclose(re + 1j * im, expected, rtol=1e-14)
    assert_allclose(modulus, abs(expected), rtol=1e-14)


@pytest.mark.parametrize(
    "expr",
    [
        sp.Abs(1 / (1 + 3 * I * x)),
        sp.arg((1 + I * x) / (2 - x**2 + I * x / 5)),
        (x + I) * sp.conjugate(x + I),
        (x + I) ** 2 - 2 * I * x,
        sp.exp(I * x) + sp.exp(-I * x),
        sp.im(sp.sqrt(x), evaluate=False) + sp.re(sp.asin(x), evaluate=False),
        sp.Abs(sp.log(x) + I, evaluate=False),
        sp.arg(x),
        sp.gamma(sp.Abs(x + I)) + sp.Max(sp.re(sp.exp(I * x), evaluate=False), 0, evaluate=False),
        I * sp.sqrt(x),
        x + I * sp.Rational(1, 10**20),
        (x + I) ** 40,
    ],
    ids=str,
)
def test_a_result_is_real_or_nan(expr, dtype, where):
    points = POINTS.astype(dtype)
    expected = by_mpmath(sp.lambdify(x, expr, "mpmath"), points)
    assert_allclose(px.evaluate(expr, points, **where), expected, rtol=20 * np.finfo(dtype).eps)


@pytest.mark.parametrize("function", [sp.acot, sp.acoth])
@pytest.mark.parametrize("z", [x, I * x, x + I * x])
def test_an_inverse_cotangent_at_zero(function, z):
    with sp.evaluate(False):
        parts = [part(function(z)) for part in (sp.re, sp.im)]
    assert complex(*evaluate(parts, np.zeros(1))[:, 0]) == complex(function(0))


def test_the_derivative_of_asech_on_its_branch_cut():
    slope = sp.Derivative(sp.im(sp.asech(x), evaluate=False), x)
    expected = by_mpmath(lambda point: mpmath.diff(lambda at: mpmath.asech(at).imag, point))
    assert_allclose(evaluate(slope), expected, rtol=1e-14)


def test_an_imaginary_part_may_cancel_to_within_rounding():
    """Cardano's formula reaches real roots through complex values."""
    roots = [
        root if root.has(I) else sp.re(root, evaluate=False)
        for root in sp.solve(y**3 - 3 * y + x, y)
    ]
    points = np.linspace(-1.9, 1.9, 40)
    expected = [np.sort(np.roots([1, 0, -3, point])) for point in points]
    assert_allclose(np.sort(evaluate(roots, points).T), expected, rtol=1e-13)
    assert_array_equal(evaluate(sp.exp(I * sp.pi * x), np.array([1, 2, 0.5])), [-1, 1, np.nan])


def test_complex_values_do_not_overflow_on_the_way():
    assert_allclose(evaluate(sp.Abs(1 / (1 + I * x)), np.array([1e300, np.inf])), [1e-300, 0])
    assert evaluate(sp.re(sp.tanh(x + I), evaluate=False), np.array([1e3])) == 1


def test_a_part_is_nan_if_the_other_is():
    parts = [sp.im(sp.erfinv(x) + I, evaluate=False), sp.re(I * sp.erfinv(x), evaluate=False)]
    assert_array_equal(evaluate(parts, np.array([2, 0.5])), [[np.nan, 1], [np.nan, 0]])


@pytest.mark.parametrize(
    "call",
    [sp.loggamma(x), sp.bessely(1, x), sp.bessely(2, x), sp.besselk(0, x), sp.besselk(3, x)]
    + [sp.LambertW(x, branch) for branch in (0, -1, 2)],
    ids=str,
)
def test_a_special_function_where_it_leaves_the_reals(call, dtype):
    points = np.array([-30.5, -2.3, -1.11, -1.1, -0.5, -0.37, -0.3, 1e-3, 0.8, 40], dtype)
    expected = np.array([complex(call.subs(x, sp.Float(float(at), 30)).n(30)) for at in points])
    re, im = evaluate([part(call, evaluate=False) for part in (sp.re, sp.im)], points)
    assert_allclose(re + 1j * im, expected, rtol=20 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("part", "value"),
    [
        (sp.Abs(sp.sqrt(x), evaluate=False), np.nan),
        (sp.sqrt(x) * sp.sqrt(x - 5), np.nan),
        (sp.floor(sp.sqrt(x) * sp.sqrt(x - 5)), np.nan),
        (sp.Piecewise((1, sp.Eq(sp.sqrt(x), sp.sqrt(2 * x + 4))), (2, True)), 2),
        (sp.re(sp.sqrt(x) * sp.sqrt(x - 5), evaluate=False), -6),
        (sp.Abs(sp.sqrt(x) + I, evaluate=False), 3),
        (sp.Abs(sp.conjugate(sp.sqrt(x)), evaluate=False), 2),
        (sp.conjugate(sp.sqrt(x), evaluate=False) * sp.sqrt(x), 4),
        (I * sp.sqrt(x), -2),
    ],
    ids=str,
)
def test_a_value_does_not_depend_on_the_rest_of_the_formula(part, value):
    with sp.evaluate(False):
        ones = sp.Abs(sp.exp(I * y)), sp.re(sp.exp(y)), sp.arg(y + 1) + 1
        formulas = [part, *(part * one for one in ones)]
    assert_allclose(evaluate(formulas, np.array([-4.0]), y=0.0), [[value]] * 4)


def test_a_fit_through_complex_values():
    gain, frequencies = sp.Abs(1.0 / (y * I * x + 1)), np.linspace(0.1, 3, 20)
    data = px.Dataset({"x": frequencies}, abs(1 / (2.5j * frequencies + 1)), device="cpu")
    assert_allclose(px.fit(gain, data, params={"y": 1.0}).params, [2.5])


@pytest.mark.parametrize(
    ("expr", "message"),
    [
        (sp.Abs(sp.gamma(1 + I * x)), "gamma of a complex value"),
        (sp.Derivative(sp.Function("f")(2 * x), x), "of an undefined function"),
        (sp.Derivative(sp.sin(x), (x, n)), "order of a Derivative"),
        (sp.Derivative(M[0, 0] ** 2, M[k, 0]), "indexes of M must be fixed"),
        (sp.Derivative(sp.Trace(M) + M[0, 0], M[0, 0]), "cannot hold a whole matrix"),
        (sp.Sum(x**k, (k, 0, sp.oo)), "Sum is infinite"),
        (sp.Sum(sp.sin(x * k**2), (k, 0, n)), "no closed form"),
        (sp.Product(x + k, (k, 0, 10**9)), "limit of 100,000 terms"),
        (sp.jacobi(40, -20.2, 3, x, evaluate=False), "needs a and b to be -5 or more"),
        (sp.legendre(n, x), "degree of legendre must be a fixed whole number"),
        (sp.Derivative(sp.gegenbauer(3, x, y, evaluate=False), x), "by its last argument"),
    ],
)
def test_refusal(expr, message):
    with pytest.raises(px.PtxExprError, match=message):
        evaluate(expr)
