"""The largest error of each function, in ULP: `python -m benchmarks.accuracy`.

The references are the test suite's. Both dtypes are sampled against mpmath. With a GPU and CuPy,
functions of one argument are also run on every float32 there is, against float64.
"""

import argparse
import multiprocessing
from typing import Any

import numpy as np

import ptxexpr as px
from benchmarks.harness import installed, print_table, processor
from ptxexpr.cuda import discovery
from ptxexpr.ops.table import OP
from tests.reference import REFERENCES, ROUNDED, Expected, expect, samples

DTYPES = np.dtype(np.float32), np.dtype(np.float64)
NAMES = [name for name, reference in REFERENCES.items() if reference.ulps != ROUNDED]


def sample(name: str, dtype: np.dtype[Any], count: int) -> tuple[list[Any], Expected]:
    arguments = samples(OP[name].arity, dtype, count, seed=2)
    return arguments, expect(REFERENCES[name], arguments)


def sampled_error(name: str, arguments: list[Any], expected: Expected, device: str) -> float:
    data = dict(zip("ab", arguments, strict=False))
    return expected.errors(px.evaluate(f"{name}({', '.join(data)})", data, device=device)).max()


def exhaustive_error(name: str, cupy: Any) -> float:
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=5000, help="for each of 11 families")
    count = parser.parse_args().samples
    keys = [(name, dtype, count) for name in NAMES for dtype in DTYPES]
    with multiprocessing.get_context("spawn").Pool() as pool:
        cases = dict(zip(keys, pool.starmap(sample, keys, chunksize=1), strict=True))

    gpu = discovery.SYSTEM.default_device()
    cupy = gpu and installed("cupy")
    devices = ["cpu", "cuda"] if gpu else ["cpu"]
    rows = []
    for name in NAMES:
        errors = {
            (device, dtype.name): sampled_error(name, *cases[name, dtype, count], device)
            for device in devices
            for dtype in DTYPES
        }
        if cupy and OP[name].arity == 1:
            errors["cuda", "float32"] = max(errors["cuda", "float32"], exhaustive_error(name, cupy))
        bounds = " / ".join(map(str, REFERENCES[name].ulps))
        rows.append([name, bounds, *(f"{error:.2f}" for error in errors.values())])
    header = ["", "bound", *(f"{device} {dtype}" for device in devices for dtype in DTYPES)]
    print_table(f"{processor()}; {gpu.name if gpu else 'no GPU'}", header, rows)


if __name__ == "__main__":
    main()
