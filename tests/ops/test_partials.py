"""Every operator's derivatives, against mpmath's difference quotients in high precision."""

import dataclasses
import functools
import operator

import mpmath as mp
import numpy as np
import pytest
from scipy import special

import ptxexpr as px
from ptxexpr.frontend.dialects import DIALECTS
from ptxexpr.ops.registry import OP, OPS, SPECIAL_OPS
from ptxexpr.passes import autodiff
from tests.reference import REFERENCES, special_values, with_orders

LEVEL = {"floordiv", "sign", "floor", "ceil", "im", "and", "or", "xor", "not", "trunc", "round"}
LEVEL |= {"lt", "le", "gt", "ge", "eq", "ne"}
# Those for which the conformance suite needs only NumPy.
EXACT = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "mod": lambda a, b: a - b * mp.floor(a / b),
    "abs": abs,
    "frac": mp.frac,
    "min": min,
    "max": max,
    "heaviside": lambda x, at_zero: mp.mpf(x > 0),
    "re": lambda x: x,
    "square": lambda x: x * x,
    "clip": lambda x, low, high: min(max(x, low), high),
    "fmod": lambda a, b: a - b * int(a / b),
    "copysign": lambda a, b: abs(a) * mp.sign(b),
    "where": lambda condition, yes, no: yes if condition else no,
}
ULPS = 12
# What the bound is a share of, where that is not the derivative itself. The docs say so.
SCALES = {
    "pow": lambda d, y, a, b: abs(d) * (1 + abs((b - 1) * np.log(abs(a))) / ULPS),
    "erf": lambda d, y, x: abs(d) * (1 + x * x / ULPS),
    "erfc": lambda d, y, x: abs(d) * (1 + x * x / ULPS),
    "logaddexp": lambda d, y, a, b: abs(d) * (1 + abs(a - b) / ULPS),
    "sinc": lambda d, y, x: np.maximum(abs(d), np.minimum(abs(x), 1 / abs(x)) / 2),
    "gamma": lambda d, y, x: 2 * np.maximum(abs(d), abs(y)),
    "loggamma": lambda d, y, x: np.maximum(abs(d), 1),
    "factorial": lambda d, y, x: abs(y) * _digamma_size(x + 1),
    "beta": lambda d, y, a, b: np.maximum(
        abs(d), abs(y) * (np.minimum(a, b) < 0) * (1 + abs(np.nan_to_num(special.psi(a + b))))
    ),
    "erfinv": lambda d, y, x: abs(d) * (1 + 4 * y * y / ULPS),
    "erfcx": lambda d, y, x: np.maximum(abs(d), (x < 4) / 4),
    "lambertw": lambda d, y, x, _: abs(d) * (1 + 1 / abs(1 + y) / ULPS),
    "besselj": lambda d, y, n, x: np.maximum(abs(d), abs(y)),
    "bessely": lambda d, y, n, x: np.maximum(abs(d), abs(y)),
}


def _digamma_size(x):
    """Add the size of digamma, and what it makes of its argument's rounding error."""
    slope = np.pi**2 / np.sin(np.pi * (x % 1)) ** 2 * (x < 0.5)
    return 1 + abs(np.nan_to_num(special.psi(x))) + np.nan_to_num(slope) * abs(x)


def formula_of(op):
    return f"plain_{op.name}({', '.join('abc'[: op.arity])})"


def jacobian(op, arguments, place):
    data = dict(zip("abc", arguments, strict=False))
    return px.jacobian(formula_of(op), data, wrt="variables", device=place)


@functools.cache
def case(name, dtype):
    """Arguments; the values there, NaN if they are not real; and the derivatives."""
    rng, count, arguments = np.random.default_rng(0), 24, []
    for _ in range(OP[name].arity):
        near = rng.choice([-1, 1], count) * 2.0 ** rng.uniform(-20, -1, count)
        families = [2.0 ** rng.uniform(-25, 25, count), 1 + near]
        families += [rng.uniform(0, most, count) for most in (1, 4, 30)]
        sizes = rng.permutation(np.concatenate(families))
        arguments.append((sizes * rng.choice([-1, 1, 1], len(sizes))).astype(dtype))
    whole, arguments = REFERENCES[name].whole, with_orders(name, arguments)
    function = EXACT.get(name) or REFERENCES[name].precise
    values, slopes = np.full(len(sizes), np.nan), np.full((len(sizes), len(arguments)), np.nan)
    with mp.workprec(1300 if name in ("erf", "erfc") else 170 if OP[name] in SPECIAL_OPS else 400):
        for row, point in enumerate(
            zip(*(map(mp.mpf, x.tolist()) for x in arguments), strict=True)
        ):
            try:
                if mp.im(value := function(*point)) or mp.isnan(value):
                    continue
            except ValueError:  # a pole
                continue
            values[row] = float(mp.re(value))
            for i, x in enumerate(point):
                if i == whole:  # by which the derivative is 0, as for any step
                    slopes[row, i] = 0
                    continue
                step = min(abs(x), 1) * 2.0**-55 if OP[name] in SPECIAL_OPS else x * 2.0**-90
                ends = [function(*point[:i], x + h, *point[i + 1 :]) for h in (step, -step)]
                slopes[row, i] = float(mp.re(ends[0] - ends[1]) / (2 * step))
    return arguments, values, slopes


@pytest.mark.parametrize("name", sorted(OP.keys() - LEVEL))
def test_against_mpmath(name, dtype, place):
    (arguments, values, expected), info = case(name, dtype), np.finfo(dtype)
    result = jacobian(OP[name], arguments, place)
    assert result.dtype == dtype
    with np.errstate(all="ignore"):
        outside = np.isnan(REFERENCES[name].ieee(*arguments))
        outside &= np.isnan(values) | (OP[name] not in SPECIAL_OPS)  # their `ieee` is for the ends
        varying = [i for i in range(len(arguments)) if i != REFERENCES[name].whole]
        assert np.isnan(result[outside][:, varying]).all()
        columns = [column.astype(float)[:, None] for column in (values, *arguments)]
        scale = SCALES.get(name, lambda d, *_: abs(d))(expected, *columns)
        # mpmath's differences cannot see what is this far below the value.
        floor = np.maximum(info.tiny / info.eps, abs(columns[0]) * 1e-80)
        errors = abs(result - expected) / (info.eps * scale + floor)
    sizes = np.maximum(abs(expected), abs(columns[0]))
    compared = (sizes < info.max) & ((abs(columns[0]) > info.tiny) | (name in EXACT))
    assert compared.sum() >= 20
    errors = np.where(compared, np.nan_to_num(errors, nan=np.inf), 0)
    worst = np.unravel_index(errors.argmax(), errors.shape)
    assert errors[worst] <= ULPS, ([x[worst[0]] for x in arguments], result[worst], expected[worst])


@pytest.mark.parametrize("name", sorted(LEVEL))
def test_an_operator_that_only_jumps_has_none(name, place):
    arguments = [grid.ravel() for grid in np.meshgrid(*[special_values("f8")] * OP[name].arity)]
    assert not jacobian(OP[name], arguments, place).any()


def test_one_that_levels_off_at_an_infinity_has_0_there(dtype, place):
    unary = [op for op in OPS if op.arity == 1 and op.name != "frac"]
    ends = np.array([-np.inf, np.inf], dtype)
    with np.errstate(all="ignore"):
        level = np.isfinite([REFERENCES[op.name].ieee(ends) for op in unary])
    result = px.jacobian(list(map(formula_of, unary)), {"a": ends}, wrt=["a"], device=place)
    assert level.sum() > 30
    assert not result[level].any()


def test_conventions_at_kinks(place):
    expected = {
        "abs(a)": [0, 0],
        "max(a, b)": [0.5, 0.5],
        "min(a, b)": [0.5, 0.5],
        "hypot(a, b)": [0, 0],
        "heaviside(a, b)": [0, 1],
        "frac(a)": [1, 0],
        "sinc(a)": [0, 0],
        "where(a, 5*b, 7*b)": [0, 7],
        "sqrt(a) + sqrt(-b)": [np.inf, -np.inf],
        "log(a) + log(-b)": [np.inf, -np.inf],
        "a**2 + b**1": [0, 1],
        "a**0 + 0**(b + 1)": [0, 0],
        "a**1.5 + b**0.25": [0, np.inf],
    }
    result = px.jacobian(
        list(expected), np.zeros((1, 2)), variables=["a", "b"], wrt="variables", device=place
    )
    assert dict(zip(expected, result[:, 0].tolist(), strict=True)) == expected


@pytest.mark.parametrize("dialect", list(DIALECTS)[1:])
def test_every_protected_operator(dialect, place):
    """Against differences of its values, on both sides of its guards."""
    signatures = DIALECTS[dialect].signatures
    names = {"and": "(a and b)", "or": "(a or b)"}
    texts = [
        names.get(name) or f"{name}({', '.join('abc'[: len(own)])})" for name, *own in signatures
    ]
    population = px.Population(texts, dialect=dialect, variables=["a", "b", "c"])
    rng = np.random.default_rng(0)
    table = rng.uniform(0.2, 3, (120, 3)) * rng.choice([-1, 1, 1, 1e-4], (120, 3))
    result = px.jacobian(population, table, wrt="variables", device=place)
    values = px.evaluate(population, table, device="cpu")
    for column in range(3):
        step = 1e-6 * table * (np.arange(3) == column)
        above, below = (px.evaluate(population, table + h, device="cpu") for h in (step, -step))
        expected, real = (above - below) / (2 * step[:, column]), np.isfinite(values)
        noise = 1e-15 * (1 + abs(values)) / abs(step[:, column])
        assert (abs(result[..., column] - expected) <= 1e-6 * abs(expected) + noise)[real].all()


def test_a_missing_rule_is_an_error(monkeypatch):
    without = [dataclasses.replace(op, d=None) if op.name == "erf" else op for op in OPS]
    monkeypatch.setattr(autodiff, "OPS", tuple(without))
    with pytest.raises(px.PtxExprError, match="'erf' has no rule for its derivative"):
        px.jacobian("erf(x)", {"x": [1.0]}, wrt="variables", device="cpu")
