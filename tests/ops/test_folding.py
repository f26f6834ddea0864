"""Constant folding: against mpmath, and on a GPU against the host."""

import math

import mpmath as mp
import numpy as np
import pytest

import ptxexpr as px
from ptxexpr.backends.gpu.device_loop import DeviceLoop
from ptxexpr.cuda.copies import to_device, to_host
from ptxexpr.ir.program import CODE, SHORTHANDS, SPECIAL
from ptxexpr.ops.registry import ALL_OPS, COMMON_NAMES, OP
from ptxexpr.passes.autodiff import Wrt
from ptxexpr.passes.bind_names import Role
from ptxexpr.passes.const_fold import CORE, fold_constants, tier
from ptxexpr.passes.pipeline import EncodeOptions, encode
from tests.conftest import fold_row, simplified
from tests.reference import REFERENCES, expect, samples, with_orders

FLOAT64 = np.dtype(np.float64)
LIBRARY = """pow cbrt hypot exp expm1 exp2 log log1p log2 log10 sin cos tan asin acos atan atan2
sinh cosh tanh asinh acosh atanh erf erfc gamma loggamma mod"""
HARD = {
    "sin": [[6381956970095103 * 2.0**797, 1e22, np.nextafter(1e12, 2e12), 1e12]],
    "pow": [[1 + 2.0**-52, 1 - 2.0**-53, -1.5, -2, 2], [2.0**61, 2.0**62, 1001, -1073, 1023.99]],
    "gamma": [[171.6, 171.7, -170.5, -177.5, -201.5, -1e15 - 0.5, -1e-300, 1e-308]],
    "loggamma": [[1 + 2.0**-8, 2 - 2.0**-8, 2.5e305, 2.6e305]],
    "erfc": [[2.5, np.nextafter(2.5, 3), 26.5, 27.2]],
    "sinh": [[710.4, 710.5]],
    "atan2": [[3e-320, 1e308], [7e-321, -1.7e308]],
    "mod": [[1.7e308, 1e308], [1.5e-323, 3]],
}
HARD["cos"] = HARD["tan"] = HARD["sin"]


def on_the_host(code, rows):
    return np.array([fold_constants(code, *[*row, 0.0, 0.0][:3]) for row in rows.tolist()])


@pytest.mark.parametrize("name", LIBRARY.split())
def test_library_functions_are_all_but_correctly_rounded(name):
    arguments = samples(OP[name].arity, FLOAT64, count=25, seed=1)
    if name in HARD:
        arguments = [np.append(*both) for both in zip(arguments, HARD[name], strict=True)]
    expected = expect(REFERENCES[name], arguments)
    result = on_the_host(CODE[name], np.column_stack(arguments))
    bounds = np.where(abs(expected.nearest) < np.finfo(float).tiny, 1, 0.501)
    assert not np.column_stack(arguments)[expected.errors(result) > bounds].tolist()
    zeros = (result == 0) & np.any([~np.isfinite(x) | (x == 0) for x in arguments], axis=0)
    assert (np.signbit(result) == np.signbit(expected.nearest))[zeros].all()


def test_what_users_expect_to_be_exact():
    cases = {"2**10": 1024, "8**(1/3)": 2, "cbrt(-27)": -3, "4*atan(1)": math.pi, "hypot(3, 4)": 5}
    cases |= {"acos(-1)": math.pi, "2*asin(1)": math.pi, "log2(8)": 3, "exp2(-1074)": 5e-324}
    cases |= {"(-3)**33": -(3**33), "2.25**1.5": 3.375, "loggamma(1)": 0, "loggamma(2)": 0}
    cases |= {f"10**{n}": float(f"1e{n}") for n in range(-307, 309)}
    cases |= {f"log10(1e{n})": n for n in range(-307, 309)}
    cases |= {f"gamma({n + 1})": float(math.factorial(n)) for n in range(171)}
    assert dict(zip(cases, simplified(*cases).nodes.values, strict=True)) == cases


def test_an_angle_of_every_exponent_is_reduced():
    """Each one uses other digits of 2/π."""
    angles = np.ldexp(np.random.default_rng(0).uniform(1, 2, 984), np.arange(40, 1024))
    with mp.workprec(200):
        expected = [float(mp.sin(x)) for x in angles]
    assert on_the_host(CODE["sin"], angles[:, None]).tolist() == expected


@pytest.mark.parametrize(
    "codes",
    [CORE, tier([]), SHORTHANDS, *(frozenset([code]) for code in sorted(SPECIAL))],
    ids=["core", "common", "shorthands", *(ALL_OPS[code].name for code in sorted(SPECIAL))],
)
def test_a_gpu_has_the_bits_of_the_host(device, codes):
    parts, expected = [], []
    for code in sorted(codes):
        op = ALL_OPS[code]
        rows = samples(min(op.arity, 2), FLOAT64, count=4)
        rows = np.column_stack(with_orders(op.name, rows) if code in SPECIAL else rows)
        expected.append(on_the_host(code, rows := np.hstack([rows, rows[::-1], rows])[:, :3]))
        parts.append(np.insert(rows, 0, code, axis=1))
    table, expected = np.concatenate(parts), np.concatenate(expected)
    with device:
        there = to_device(device, table)
        DeviceLoop(device, fold_row, threads=128, folds=codes).queue(len(table), None, there)
        result = to_host(device, there)[:, 0]
    same = (result.view("i8") == expected.view("i8")) | (np.isnan(result) & np.isnan(expected))
    assert not table[~same].tolist()


@pytest.mark.parametrize("strict", [True, False])
def test_the_passes_keep_within_the_common_tier(strict):
    texts = [f"{OP[n].spellings[-1]}({', '.join('xyz'[: OP[n].arity])})" for n in COMMON_NAMES]
    texts += ["log(x, y)", "log(x, 2)", "x**-37", "x**3.5", f"{math.e}**x", "2**x"]
    formulas = px.Population([f"exp(x*{text})" for text in texts])._formulas
    program, resolver = formulas.source.program, formulas.plan((Role.VARIABLE,) * 3).resolver
    code = encode(program, EncodeOptions(resolver, (0, 1, 2), Wrt((0, 1, 2), (), 3, strict))).code
    common = tier(program.nodes.codes.tolist())
    assert tier(np.flatnonzero(code.codes).tolist()) == common != tier([CODE["erf"]])
