"""The numerical contract: every operator, on every engine, in both dtypes."""

import functools

import mpmath as mp
import numpy as np
import pytest
import sympy
from scipy import special

import ptxexpr as px
from ptxexpr.ops.registry import OP, OPS, SPECIAL_OPS
from tests import python_loops
from tests.reference import (
    REFERENCES,
    Expected,
    Reference,
    expect,
    samples,
    samples_for,
    special_values,
)

# The sign of a zero result is part of the contract, but for ties that IEEE 754 leaves open.
EITHER_ZERO = {"min", "max", "clip"}
# fmt: off
EXPONENTS = [
    0, 1, 2, 3, 4, 5, 7, 10, 31, 100, 511, 512, 513, -1, -2, -3, -4, -9, -64, -512,
    0.5, 1.5, 2.5, 3.5, 10.5, 511.5, -0.5, -1.5, -2.5, -7.5, -511.5,
]
# fmt: on


@functools.cache
def case(name, dtype):
    arguments = samples_for(
        name, OP[name].arity, dtype, count=4 if OP[name] in SPECIAL_OPS else 150
    )
    return arguments, expect(REFERENCES[name], arguments)


def check(result, arguments, expected, bound, *, signed_zeros=True):
    errors = expected.errors(result)
    worst = errors.argmax()
    assert errors[worst] <= bound, (
        f"{errors[worst]} ULP at {[x[worst] for x in arguments]}: "
        f"{result[worst]!r}, not {expected.nearest[worst]!r}"
    )
    if signed_zeros:
        special = np.any([~np.isfinite(x) | (x == 0) for x in arguments], axis=0)
        zeros = special & (expected.nearest == 0) & (result == 0)
        wrong = np.flatnonzero(zeros & (np.signbit(result) != np.signbit(expected.nearest)))
        assert not len(wrong), f"the wrong zero at {[x[wrong[0]] for x in arguments]}"


def formula_of(op):
    return f"{op.name}({', '.join('abc'[: op.arity])})"


def call(evaluate, op, arguments):
    text = {"and": "a and b", "or": "a or b"}.get(op.name) or formula_of(op)
    return evaluate(text, dict(zip("abc", arguments, strict=False)))


def test_every_operator_has_a_reference():
    assert list(REFERENCES) == [op.name for op in OPS]


@pytest.mark.parametrize("name", OP)
def test_operator(name, dtype, evaluate):
    arguments, expected = case(name, dtype)
    result = call(evaluate, OP[name], arguments)
    assert result.dtype == dtype
    bound = REFERENCES[name].ulps[dtype == np.float64]
    check(result, arguments, expected, bound, signed_zeros=name not in EITHER_ZERO)


@pytest.mark.parametrize("name", OP)
def test_operator_on_constants(name, monkeypatch):
    arguments, expected = case(name, np.dtype(np.float64))
    values = np.column_stack([np.zeros_like(arguments[0]), *arguments])
    codes = np.tile([0, *[px.CONSTANT] * len(arguments)], (len(values), 1))

    def fold(rows):
        lengths = [1 + len(arguments)] * len(values[rows])
        population = px.Population.from_prefix(codes[rows], values[rows], lengths, [name])
        return px.evaluate(population, np.zeros(1), device="cpu")[:, 0]

    result, some = fold(slice(None)), slice(None, None, 41)  # as Python takes up to 20 ms for each
    python_loops.install(monkeypatch)
    np.testing.assert_array_equal(fold(some), result[some])
    if name == "pow":  # a constant half power of -inf is NaN, as of any negative number
        halves = (arguments[0] == -np.inf) & (np.modf(abs(arguments[1]))[0] == 0.5)
        assert np.isnan(result[halves]).all()
        roots = (arguments[0] == 0) & (
            arguments[1] == 0.5
        )  # which are sqrt, and keep a zero's sign
        assert result[roots].tobytes() == arguments[0][roots].tobytes()
        result[halves | roots] = expected.nearest[halves | roots]
    check(
        result, arguments, expected, REFERENCES[name].ulps[1], signed_zeros=name not in EITHER_ZERO
    )


@functools.cache
def power_case(exponent, dtype):
    [x] = samples(1, dtype, count=40)
    info = np.finfo(dtype)
    # Also bases whose powers cover the whole range, the subnormal numbers included.
    logs = np.random.default_rng(1).uniform(info.minexp - info.nmant, info.maxexp, 600)
    logs = np.minimum(logs / np.copysign(max(abs(exponent), 1), exponent), info.maxexp - 0.001)
    x = np.concatenate([x, (2.0**logs).astype(dtype)])

    def ieee(x):
        if exponent == 0.5:
            return np.sqrt(x)
        return np.where(
            (x < 0) & (exponent % 1 != 0), np.nan, np.power(x, np.full_like(x, exponent))
        )

    return x, expect(Reference(lambda x: x ** mp.mpf(exponent), ieee), [x])


@pytest.mark.parametrize("exponent", EXPONENTS)
def test_literal_power(exponent, dtype, evaluate):
    x, expected = power_case(exponent, dtype)
    check(evaluate(f"x**{exponent}", x), [x], expected, 4)


@pytest.mark.parametrize("exponent", [e for e in EXPONENTS if abs(e) <= 512])
def test_whole_and_half_powers_need_no_pow(exponent):
    assert "call" not in px.to_ptx(f"x**{exponent}")


@pytest.mark.parametrize(("dtype", "fast"), [("f4", False), ("f4", True), ("f8", False)])
def test_whole_power_has_the_bits_of_the_expansion(device, dtype, fast):
    """The interpreters run the operator, and a compiled kernel has the multiplications."""
    exponents = 17, -18, 341, -512, 5.5, -170.5, 511.5
    x = np.concatenate([power_case(e, np.dtype(dtype))[0][:-50:8] for e in exponents[::3]])
    x, texts = np.append(x, special_values(dtype)), [f"x**{e}" for e in exponents]

    def bits(**where):
        result = px.evaluate(texts, x, fast_math=fast, **where)
        return np.where(np.isnan(result), np.nan, result).tobytes()

    expanded = bits(device="cuda", engine="compiled")
    assert bits(device="cuda", engine="interpreted") == expanded
    assert fast or bits(device="cpu") == expanded


X = sympy.Symbol("x")
REWRITTEN = {
    "cbrt": (sympy.cbrt(X), mp.cbrt, lambda x: np.where(x < 0, np.nan, np.cbrt(x))),
    "E**x": ("E**x", REFERENCES["exp"].precise, np.exp),
    "Pow(E, x)": (sympy.Pow(sympy.E, X, evaluate=False), REFERENCES["exp"].precise, np.exp),
    "base 2": ("log(x, 2)", REFERENCES["log2"].precise, np.log2),
    "base 10": ("log(x, 10)", mp.log10, np.log10),
    "base near 1": (
        "log(x, 1.0001)",
        lambda x: mp.log(x) / mp.log(1.0001),
        lambda x: np.log(x) / np.log(1.0001),
    ),
}


@pytest.mark.parametrize("name", REWRITTEN)
def test_forms_that_a_rounded_constant_would_spoil(name, dtype, evaluate):
    formula, precise, ieee = REWRITTEN[name]
    [x] = samples(1, dtype, count=50)
    check(evaluate(formula, x), [x], expect(Reference(precise, ieee), [x]), 4)


def test_values_that_must_be_exact(dtype, evaluate):
    def at(formula, *x):
        return evaluate(formula, np.array(x, dtype)).tolist()

    assert at("exp(x) + cos(x) + sec(x) + sech(x) + sinc(x)", 0) == [5]
    assert at("log(x) + asec(x) + asech(x)", 1) == [0]
    assert at("log(x, 2)", 8, 0.25, 2.0**100) == [3, -2, 100]
    assert at("log10(x)", *10.0 ** np.arange(11)) == list(range(11))
    assert at("log2(x)", *2.0 ** np.arange(-149, 128)) == list(range(-149, 128))
    assert at("exp2(x)", *range(-149, 128)) == (2.0 ** np.arange(-149, 128)).tolist()
    assert at("tanh(x)", 30, -np.inf) == [1, -1]
    assert at(sympy.log(X, 10), 1e3, 1e6, 1e9) == [3, 6, 9]
    assert at(2 * sympy.log(X, 2), 2**13, 2**29) == [26, 58]
    assert at(3 * X / 49, 49, 98) == [3, 6]
    assert at("x**-2", 10) == [dtype.type(0.01)]
    assert at("x**7", 3, -2) == [2187, -128]


def test_a_power_that_can_be_represented_is_exact_on_the_cpu(dtype):
    digits, least = np.finfo(dtype).nmant + 1, np.finfo(dtype).minexp
    cases = [(a, b, a**b) for a in range(-300, 300) for b in range(60) if abs(a**b) < 2**digits]
    cases += [(a * a, 1.5, a**3) for a in range(200)] + [
        (2, b, 2.0**b) for b in range(least, -least)
    ]
    a, b, expected = np.array(cases, dtype).T
    assert px.evaluate("a**b", {"a": a, "b": b}, device="cpu").tolist() == expected.tolist()


def test_erfc_where_libdevice_exceeds_its_float32_bound(evaluate):
    x = np.linspace(0.5, 10, 20_001, dtype=np.float32)
    true = special.erfc(x.astype(float))
    check(evaluate("erfc(x)", x), [x], Expected(true, np.zeros_like(true)), 1)


def test_sine_and_cosine_never_exceed_one(dtype, evaluate):
    x = (np.arange(200)[:, None] * np.pi / 2 + np.linspace(-1e-3, 1e-3, 21)).astype(dtype)
    assert evaluate("max(abs(sin(x)), abs(cos(x)))", {"x": x}).max() == 1


@pytest.mark.parametrize("name", OP)
def test_the_gpu_engines_give_the_same_bits(name, dtype, device):
    arguments = samples_for(name, OP[name].arity, dtype, count=20, seed=1)
    compiled, interpreted = (
        call(functools.partial(px.evaluate, device="cuda", engine=engine), OP[name], arguments)
        for engine in ("compiled", "interpreted")
    )
    numbers = ~np.isnan(compiled)
    np.testing.assert_array_equal(compiled, interpreted)
    assert compiled[numbers].tobytes() == interpreted[numbers].tobytes()


@pytest.mark.parametrize(
    "formula",
    [
        f"{name}(x)"
        for name in [
            "exp",
            "exp2",
            "log",
            "log2",
            "log10",
            "tanh",
            "sech",
            "sin",
            "cos",
            "tan",
            "cot",
            "sec",
            "csc",
        ]
    ]
    + ["x**7", "x**-2.5"],
)
def test_inline_functions_give_the_same_bits_on_the_cpu(formula, dtype, device):
    [x] = samples(1, dtype, count=100, seed=3)
    x = x[abs(x) <= (1e5 if dtype == np.float32 else 1e12)]
    on_cpu, on_gpu = (px.evaluate(formula, x, device=place) for place in ("cpu", "cuda"))
    np.testing.assert_array_equal(on_cpu, on_gpu)


def test_the_measure_of_error_sees_errors():
    x = np.array([1, 2, 0, np.inf, -1], np.float32)
    expected = expect(REFERENCES["sqrt"], [x])
    result = np.array([1 + 3 * 2.0**-23, np.nan, 2.0**-148, 1e38, 0], np.float32)
    assert expected.errors(result).tolist() == [3, np.inf, 2, np.inf, np.inf]
