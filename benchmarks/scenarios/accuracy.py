"""Measures how far results are from the true values."""

import itertools
from typing import Any

import numpy as np

import ptxexpr as px
from benchmarks import checks
from benchmarks.results import Results
from benchmarks.work import Work
from tests.reference import REFERENCES, ROUNDED, Expected, expect, samples_for

_DTYPES = "float32", "float64"


def accuracy(work: Work) -> Results:
    """Measure the largest error of each function in ULP, for the table in docs/numerics.md.

    Both dtypes are sampled against the test suite's references in mpmath. With a GPU and CuPy,
    core functions of one argument are also run on every float32 there is, against float64.
    """
    from ptxexpr.ops.registry import (
        CORE_OP,
        OP,
    )  # here, so that the other scenarios run on any release

    names = [name for name, reference in REFERENCES.items() if reference.ulps != ROUNDED]
    keys = list(itertools.product(names[:: work.size(1, 10)], _DTYPES))
    cupy = work.gpu and not work.quick and work.installed("cupy")
    with work.process_pool() as pool:
        count = work.size(5000, 5)
        cases = [pool.submit(_sample, name, OP[name].arity, dtype, count) for name, dtype in keys]
        for (name, dtype), case in zip(keys, cases, strict=True):
            bound = REFERENCES[name].ulps[_DTYPES.index(dtype)]
            for device in reversed(work.devices):
                error = _sampled_error(name, *case.result(), device)
                if (
                    cupy
                    and name in CORE_OP
                    and (device, dtype, OP[name].arity) == ("cuda", "float32", 1)
                ):
                    error = max(error, _exhaustive_error(name, cupy))
                where = {"function": name, "device": device, "dtype": dtype}
                yield where | {"bound": bound, "ulps": error}
                with work.apart():
                    checks.require(error <= bound, f"{where} is off by {error} ULP")


def _sample(name: str, arity: int, dtype: str, count: int) -> tuple[list[Any], Expected]:
    """Draw `count` arguments from each family; return them with their expected values."""
    arguments = samples_for(name, arity, np.dtype(dtype), count, seed=2)
    return arguments, expect(REFERENCES[name], arguments)


def _sampled_error(name: str, arguments: list[Any], expected: Expected, device: str) -> float:
    data = dict(zip("ab", arguments, strict=False))
    found = px.evaluate(f"{name}({', '.join(data)})", data, device=device)
    return float(expected.errors(found).max())


def _exhaustive_error(name: str, cupy: Any) -> float:
    worst, step = 0.0, 2**28
    for start in range(0, 2**32, step):
        x = (cupy.arange(step, dtype="u4") + np.uint32(start)).view("f4")
        result = px.evaluate(f"{name}(x)", x)
        # CuPy flushes float32 subnormals, so the widening is ours; the tests show it exact.
        x, result = (cupy.asarray(px.evaluate("x", a, dtype="f8")) for a in (x, result))
        true = REFERENCES[name].ieee(x)
        ulp = cupy.ldexp(1.0, cupy.frexp(cupy.maximum(abs(true), 2.0**-126))[1] - 24)
        # An overflow counts as the first number past the largest.
        result, true = (cupy.clip(a, -(2.0**128), 2.0**128) for a in (result, true))
        errors = cupy.where(cupy.isnan(result) & cupy.isnan(true), 0, abs(result - true) / ulp)
        worst = max(worst, float(cupy.where(cupy.isnan(errors), np.inf, errors).max()))
    return worst
